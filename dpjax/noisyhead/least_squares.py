"""Private least squares in a few shrunk Newton steps: the methods `scalar` and `shrunk`.

`pooled` and `mixed` are built from the same parts. Each noised sum adds one term a prompt, of norm
at most 1. What it is scaled by is public, or was released before it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.noisyhead.problem import Problem, crowded_neighbours
from dpjax.noisyhead.prompts import Features, Head, Prompts, Shape, training_features
from dpjax.privacy import Guarantee, Mechanism, clip_norm, compose, gaussian_multiplier
from dpjax.privacy.arrays import matmul
from dpjax.privacy.clipping import polar
from dpjax.privacy.exact_sum import in_blocks, rounding_allowance, sum_of_products
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.mechanism import certify
from dpjax.privacy.noise_ahead import Draws, Sums, add_noise, with_draws
from dpjax.privacy.release import EXACT
from dpjax.privacy.secure_keys import for_one_run

_HEADROOM = np.array([2, 3, 2.5, 2.5], np.float32)  # in usual sizes; longer tails need more

_LEAST, _OCTAVES = -32, 80  # sizes from 2⁻³² to 2⁴⁸ can be found
_BUMP = np.array([1, 2, 3, 2, 1])  # what a task adds to the octaves about its own
_BUMPS = np.array([np.convolve(row, _BUMP, "same") for row in np.eye(_OCTAVES)], np.int32)

STEPS = 4  # of Newton's method
_TALLY = 0.3  # the weight of two counts, each in [0, 1] a prompt, released with each gradient
_CUT = 0.3  # the mean share of a gradient that clipping aims to cut, where there is much noise

Part = tuple[float, int]  # a sensitivity, and how many releases have it
SQUARES: Part = (math.sqrt(2), 1)  # ‖A − B‖² ≤ ‖A‖² + ‖B‖² for positive semidefinite A and B
GRADIENTS: Part = (math.sqrt(4 + 2 * _TALLY**2), STEPS)


@with_neighbours(crowded_neighbours)
def scalar(
    problem: Problem, *, label_bound: float | None = None, feature_bound: float | None = None
) -> Mechanism:
    """The head Γ = cI, with c from one noisy 2×2 matrix: the baseline that a head has to beat.

    Args:
        problem: The public sizes and budget.
        label_bound: C, three times the targets' usual size; by default the problem's.
        feature_bound: G, twice the usual ‖Z‖; by default the problem's.
    """
    C, G = problem.bounds(label_bound, feature_bound)
    stds, guarantee = share_budget(problem, [(SQUARES, 1)])
    kernel = Partial(
        fit_with_noise, Partial(_scalar, G / math.sqrt(problem.D), C / 1.5), problem.shape, stds
    )
    return Mechanism(kernel, guarantee, {"label_bound": C, "feature_bound": G}, noise=EXACT)


@with_neighbours(crowded_neighbours)
def shrunk(
    problem: Problem, *, label_bound: float | None = None, feature_bound: float | None = None
) -> Mechanism:
    """A full head that departs from `scalar` only as far as the data outweigh the noise.

    It has nothing to tune, and suits any N. It finds the data's scale itself, and falls back on the
    bounds where the noise hides that.

    Args:
        problem: The public sizes and budget.
        label_bound: C, three times the targets' usual size; by default the problem's.
        feature_bound: G, twice the usual ‖Z‖; by default the problem's.
    """
    C, G = problem.bounds(label_bound, feature_bound)
    first = sizes_share(problem, 4)
    stds, guarantee = share_budget(problem, [first, *head_shares(problem, 1 - first[1])])
    norm = problem.input_norm
    units = np.float32([norm, G / 2 / norm, G / 2 / math.sqrt(problem.D), C / 3])  # type: ignore[arg-type]
    kernel = Partial(fit_with_noise, Partial(_shrunk, units), problem.shape, stds)
    return Mechanism(kernel, guarantee, {"label_bound": C, "feature_bound": G}, noise=EXACT)


def fit_with_noise(
    fit: Partial, shape: Shape, stds: jax.Array, key: jax.Array, prompts: Prompts | Features
) -> Any:
    """Return `fit(shape, prompts, draws)`, with a draw for each of `share_budget`'s stds."""
    dtype = jax.eval_shape(training_features, prompts, shape).target.dtype
    longest = max(max(shape.D + 1, 4) * _OCTAVES, shape.D**2 + 2)
    sums = Sums(stds[:, None], 1.0, shape.N)
    return with_draws(Partial(_fit, fit, shape, prompts), key, sums, (len(stds), longest), dtype)


@for_one_run
def _fit(fit: Partial, shape: Shape, prompts: Prompts | Features, draws: Draws) -> Any:
    return fit(shape, prompts, draws)


def _scalar(
    score_unit: ArrayLike, unit: ArrayLike, shape: Shape, prompts: Prompts | Features, draws: Draws
) -> Head:
    features = training_features(prompts, shape)
    score = jnp.sum(features.query * features.context, axis=1)
    c, _ = fit_scalar(draws[0], score / score_unit, features.target / unit)
    return Head(c * unit / score_unit * jnp.eye(shape.D, dtype=c.dtype))


def _shrunk(usual: ArrayLike, shape: Shape, prompts: Prompts | Features, draws: Draws) -> Head:
    """Find the data's scale privately, and return the head that is fitted in those units."""
    features = training_features(prompts, shape)
    q, c, y = features.query, features.context, features.target
    squares = jnp.stack([jnp.sum(q * q, 1), jnp.sum(c * c, 1), jnp.sum(q * c, 1) ** 2, y * y], 1)
    per_q, per_c, per_score, per_y = 1 / (find_sizes(draws[0], squares, usual) * _HEADROOM)
    gamma = fit_head(draws[1:], q * per_q, c * per_c, y * per_y, per_score / (per_q * per_c))
    return Head(gamma * (per_q * per_c / per_y))


def noisy_array(draw: Draws, total: jax.Array) -> jax.Array:
    """Return a sum of any shape with Gaussian noise."""
    return add_noise(draw, (total.ravel(),)).reshape(total.shape)


def sizes_share(problem: Problem, columns: int) -> tuple[Part, float]:
    """Return the part and share of the budget for `find_sizes`: a peak of about ten deviations."""
    # Bumps are never negative, so two prompts' differ by at most √2 times the norm of one's.
    bound = math.sqrt(2 * columns)
    noise = gaussian_multiplier(problem.epsilon, problem.delta) * bound / problem.N
    return (bound * float(np.linalg.norm(_BUMP)), 1), min(max((12 * noise) ** 2, 0.03), 0.3)


def find_sizes(draw: Draws, squares: jax.Array, usual: ArrayLike) -> jax.Array:
    """Return each column's usual size, from a noisy histogram. Without a peak it is `usual`."""
    octave = jnp.round(jnp.log2(squares) / 2) - _LEAST
    octave = jnp.where((octave >= 0) & (octave < _OCTAVES), octave, _OCTAVES).astype(jnp.int32)
    counts = jax.vmap(lambda x: jnp.bincount(x, length=_OCTAVES), in_axes=1)(octave)
    noisy = noisy_array(draw, (counts @ _BUMPS).astype(squares.dtype))
    match = matmul(noisy, _BUMPS.astype(noisy.dtype)) / np.float32(np.linalg.norm(_BUMP))
    top, octaves = match.max(1, keepdims=True), jnp.arange(_OCTAVES, dtype=noisy.dtype)
    near = jnp.abs(octaves - match.argmax(1, keepdims=True)) <= 3
    weights = jnp.maximum(match - top / 2, 0) * near
    centre = matmul(weights, octaves) / weights.sum(1)
    return jnp.where(top[:, 0] > 4 * draw.std, 2 ** (centre + _LEAST), usual)


def share_budget(
    problem: Problem, shares: Sequence[tuple[Part, float]]
) -> tuple[np.ndarray, Guarantee | None]:
    """Return the noise for each sum, given its part's share of the budget, and the guarantee."""
    whole = gaussian_multiplier(problem.epsilon, problem.delta)
    total, allowance = sum(share for _, share in shares), rounding_allowance(problem.N) ** 1.5
    made = [
        certify(
            bound * allowance,
            whole * math.sqrt(steps * total / share),
            problem.delta,
            unit=problem.unit,
            steps=steps,
        )
        for (bound, steps), share in shares
    ]
    stds = np.repeat([std for std, _ in made], [steps for (_, steps), _ in shares])
    return stds, compose(*(guarantee for _, guarantee in made))


def noisy_squares(draw: Draws, vectors: jax.Array) -> jax.Array:
    """Return the noisy mean of vvᵀ, with each v clipped to norm 1."""
    blocks = in_blocks(clip_norm(vectors, 1.0))
    noisy = noisy_array(draw, sum_of_products(blocks, blocks)) / len(vectors)
    return (noisy + noisy.T) / 2


def shrinkage(square: jax.Array, size: ArrayLike, variance: ArrayLike) -> jax.Array:
    """Return James and Stein's factor for `size` noisy numbers whose squares sum to `square`."""
    return jnp.maximum(1 - (size + 1) * variance / jnp.maximum(square, 1e-30), 0)


def whitening(second: jax.Array, std: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Return a noisy second moment's eigenvectors, and each over its size, erring high."""
    D = len(second)
    level = jnp.trace(second) / D * jnp.eye(D, dtype=second.dtype)
    factor = shrinkage(jnp.sum((second - level) ** 2), D * (D + 1) / 2 - 1, std**2)
    values, vectors = jnp.linalg.eigh(level + factor * (second - level))
    floor = std * math.sqrt(D / 2) + 1e-5 * jnp.abs(values).max() + 1e-12
    return vectors, vectors / jnp.sqrt(jnp.maximum(values, 0) + floor)


class _State(NamedTuple):
    """What one Newton step hands to the next."""

    theta: jax.Array
    radius: jax.Array  # the bound on a prompt's gradient
    weight: jax.Array  # of the estimates so far
    total: jax.Array  # their weighted sum
    scatter: jax.Array  # the variance of the noise in that sum


def newton_solve(
    draws: Draws,
    descent: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    groups: np.ndarray,
    radius: jax.Array,
    most: ArrayLike,
) -> jax.Array:
    """Return the matrix θ at which the mean gradient vanishes, for a curvature of about I.

    Each step adds the mean clipped gradient to θ, which gives a noisy estimate of the solution.
    θ is the average of those so far, shrunk to zero. So no step's share of the budget is lost.

    Args:
        draws: One for each of the `STEPS`, at the std for `GRADIENTS`.
        descent: From θ to two vectors a prompt, whose outer product is minus its gradient.
        groups: Booleans of θ's shape. The true entries are shrunk together, and so are the others.
        radius: The first bound on a gradient's norm. Later ones follow how much was clipped.
        most: About the most that ‖θ‖ can be: the size of what is left to explain.
    """
    std = draws.std[0, 0]
    # Clipping biases the solution where residuals are skewed, so clip less where noise allows.
    N = len(descent(jnp.zeros(groups.shape, radius.dtype))[0])
    room = jnp.clip(0.2 * N / (std * math.sqrt(groups.size) + 1e-9), 1, 25) ** 0.5
    radius, cut = radius * room, _CUT / room**2
    members = np.where(groups, groups.sum(), (~groups).sum()).astype(radius.dtype)

    def step(state: _State, turn: tuple[jax.Array, Draws]) -> tuple[_State, None]:
        (theta, radius, weight, total, scatter), (t, draw) = state, turn
        left, right = descent(theta)
        right, length = polar(right)
        left, size = polar(left * (length / radius))
        counts = jnp.concatenate([1 / jnp.maximum(size, 1), jnp.ones_like(size)], axis=1)
        left = jnp.concatenate(
            [left * jnp.minimum(size, 1), jnp.minimum(counts, size > 0) * _TALLY], axis=1
        )
        right = jnp.pad(right, ((0, 0), (0, 1)), constant_values=1)
        both = sum_of_products(in_blocks(left), in_blocks(right))  # one sum compiles faster
        noisy = noisy_array(draw, jnp.append(both[:-2, :-1], both[-2:, -1]))
        gradient, (kept, active) = noisy[:-2].reshape(theta.shape), noisy[-2:]
        prior = 3 * std  # a ratio of two noisy counts needs some weight on the usual value
        kept = jnp.clip(
            (kept + (1 - cut) * prior) / (jnp.maximum(active, 0) + prior + 1e-9), 0.1, 1
        )
        # Clipping shortens the mean gradient by about kept², as it falls on the steepest prompts.
        scale = radius / (N * kept**2)
        now = (t + 1) / scale**2  # later steps start nearer, so clipping misleads them less
        weight, total = weight + now, total + now * (theta + scale * gradient)
        scatter += (now * scale * std) ** 2
        estimate = total / weight
        variance = scatter / weight**2 + 0.5 * N * scale**2 / theta.size
        inside, outside = (jnp.sum(estimate**2, where=group) for group in (groups, ~groups))
        squares = jnp.where(groups, inside, outside)
        trust = most**2 / (most**2 + members * (scatter / weight**2))
        theta = jnp.minimum(shrinkage(squares, members, variance), trust) * estimate
        radius *= jnp.clip(((1.03 - kept) / (0.03 + cut)) ** 0.7, 0.4, 4)
        return _State(theta, radius, weight, total, scatter), None

    zero, theta = jnp.zeros_like(radius), jnp.zeros(groups.shape, radius.dtype)
    start = _State(theta, radius, zero, theta, zero)
    return jax.lax.scan(step, start, (jnp.arange(STEPS), draws))[0].theta


def fit_scalar(draw: Draws, score: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the c for target ≈ c·score, and the residuals' size, for inputs of about ½."""
    second = noisy_squares(draw, jnp.stack([score, target], axis=1))
    noise = draw.std[0] / len(score)
    (ss, _), (_, tt) = jnp.hypot(jnp.maximum(second, 0), 2 * noise) + 1e-12
    st = second[0, 1]
    c = st / ss * shrinkage(st**2, 1, noise**2 / 2 + ss * tt / len(score))
    return c, jnp.sqrt(jnp.maximum(tt - 2 * c * st + c**2 * ss, tt / 20))


def fit_head(
    draws: Draws, query: jax.Array, context: jax.Array, target: jax.Array, gain: ArrayLike
) -> jax.Array:
    """Return Γ = cI plus a shrunk correction, for vectors and targets whose usual size is ½.

    A query is independent of its context, so ZᵀZ is the Kronecker product of two D×D matrices.
    `gain` brings query·context to that size too.
    """
    N, D = query.shape
    score = jnp.sum(query * context, axis=1) * gain
    c, spread = fit_scalar(draws[0], score, target)
    left = target - c * score
    # One loop over the two sides compiles once.
    sides = draws[1:3], jnp.stack([query, context])
    (basis, other), (first, white) = jax.lax.map(
        lambda side: whitening(noisy_squares(*side), side[0].std[0] / N), sides
    )
    second = matmul(matmul(white, other.T), basis)
    query, context = matmul(query, first), matmul(context, second)

    def descent(theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        residual = left - jnp.sum(matmul(query, theta) * context, axis=1)
        return query * residual[:, None], context

    # In the queries' eigenvectors the best head is about diagonal.
    theta = newton_solve(draws[3:], descent, np.eye(D, dtype=bool), 0.5 * spread * D, spread)
    return c * gain * np.eye(D, dtype=c.dtype) + matmul(matmul(first, theta), second.T)


def head_shares(problem: Problem, share: float = 1.0) -> list[tuple[Part, float]]:
    """Return the shares of the budget for `fit_head`. The more noise, the more goes to c."""
    noise = gaussian_multiplier(problem.epsilon, problem.delta) / math.sqrt(share) / problem.N
    rest = share * (0.05 + 0.65 / (1 + (150 * noise) ** 2))
    others = [(SQUARES, 0.08 * rest), (SQUARES, 0.15 * rest), (GRADIENTS, 0.77 * rest)]
    return [(SQUARES, share - rest), *others]
