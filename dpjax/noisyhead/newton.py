"""Private least squares in a few Newton steps, shrunk so that noise cannot do harm.

`scalar`, `shrunk`, `pooled` and `mixed` are built from these parts. Each noised sum adds one term
a prompt, of norm at most 1. What it is scaled by is public, or was released before it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dpjax.noisyhead.problem import Problem
from dpjax.privacy import Guarantee, clip_norm, compose, gaussian_multiplier
from dpjax.privacy.arrays import matmul
from dpjax.privacy.exact_sum import in_blocks, rounding_allowance, sum_of_products
from dpjax.privacy.mechanism import certify
from dpjax.privacy.noise import noisy_sums

_STEPS = 4
_TALLY = 0.3  # the weight of two counts, in [0, 1] a prompt, that are released with each gradient
_CUT = 0.3  # the mean share of a gradient that clipping aims to cut, where there is much noise

Part = tuple[float, int]  # a sensitivity, and how many releases have it
SQUARES: Part = (math.sqrt(2), 1)  # ‖A − B‖² ≤ ‖A‖² + ‖B‖² for positive semidefinite A and B
GRADIENTS: Part = (math.sqrt(4 + 2 * _TALLY**2), _STEPS)


def share_budget(
    problem: Problem, shares: Sequence[tuple[Part, float]]
) -> tuple[list[Any], Guarantee | None]:
    """The noise for each part, given its share of the budget, and the guarantee of them all."""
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
    return [std for std, _ in made], compose(*(guarantee for _, guarantee in made))


def noisy_squares(key: jax.Array, vectors: jax.Array, std: ArrayLike) -> jax.Array:
    """The mean of vvᵀ, with each v clipped to norm 1."""
    blocks = in_blocks(clip_norm(vectors, 1.0))
    noisy = noisy_sums(key, sum_of_products(blocks, blocks), std) / len(vectors)
    return (noisy + noisy.T) / 2


def shrinkage(square: jax.Array, size: ArrayLike, variance: ArrayLike) -> jax.Array:
    """James and Stein's factor for `size` noisy numbers whose squares add up to `square`."""
    return jnp.maximum(1 - (size + 1) * variance / jnp.maximum(square, 1e-30), 0)


def whitening(second: jax.Array, std: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The eigenvectors of a noisy second moment, and generous sizes along them."""
    D = len(second)
    level = jnp.trace(second) / D * jnp.eye(D, dtype=second.dtype)
    factor = shrinkage(jnp.sum((second - level) ** 2), D * (D + 1) / 2 - 1, std**2)
    values, vectors = jnp.linalg.eigh(level + factor * (second - level))
    floor = std * math.sqrt(D / 2) + 1e-5 * jnp.abs(values).max() + 1e-12
    return vectors, jnp.sqrt(jnp.maximum(values, 0) + floor)


def solve(
    key: jax.Array,
    descent: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    groups: jax.Array,
    radius: jax.Array,
    most: ArrayLike,
    std: ArrayLike,
) -> jax.Array:
    """The matrix θ at which the prompts' mean gradient vanishes, where the curvature is about I.

    Each step adds the mean clipped gradient to θ, which gives a noisy estimate of the solution.
    θ is the average of those so far, shrunk to zero. So no step's share of the budget is lost.

    Args:
        key: Used once.
        descent: From θ to two vectors a prompt, whose outer product is minus its gradient.
        groups: Booleans of θ's shape. The true entries are shrunk together, and so are the others.
        radius: The first bound on a gradient's norm. Later ones follow how much was clipped.
        most: About the most that ‖θ‖ can be: the size of what is left to explain.
        std: For `GRADIENTS`.
    """

    # Clipping biases the solution where residuals are skewed, so clip less where noise allows.
    N = len(descent(jnp.zeros(groups.shape, radius.dtype))[0])
    room = jnp.clip(0.2 * N / (std * math.sqrt(groups.size) + 1e-9), 1, 25) ** 0.5
    radius, cut = radius * room, _CUT / room**2

    def step(state: Any, t: jax.Array) -> tuple[Any, None]:
        theta, radius, weight, total, noise = state
        left, right = descent(theta)
        length = jnp.linalg.norm(right, axis=1, keepdims=True)
        left, right = left * length / radius, clip_norm(right / jnp.maximum(length, 1e-15), 1.0)
        size = jnp.linalg.norm(left, axis=1)
        counts = jnp.where(size > 0, jnp.stack([1 / jnp.maximum(size, 1), size * 0 + 1]), 0)
        counts = jnp.clip(jnp.nan_to_num(counts), 0, 1)
        left = jnp.concatenate([clip_norm(left, 1.0), counts.T * _TALLY], axis=1)
        right = jnp.pad(right, ((0, 0), (0, 1)), constant_values=1)
        both = sum_of_products(in_blocks(left), in_blocks(right))  # one sum compiles faster
        exact, tally = both[:-2, :-1], both[-2:, -1]
        gradient, (kept, active) = noisy_sums(jax.random.fold_in(key, t), (exact, tally), std)
        prior = 3 * std  # a ratio of two noisy counts needs some weight on the usual value
        kept = jnp.clip(
            (kept + (1 - cut) * prior) / (jnp.maximum(active, 0) + prior + 1e-9), 0.1, 1
        )
        # Clipping shortens the mean gradient by about kept², as it falls on the steepest prompts.
        scale = radius / (N * kept**2)
        now = (t + 1) / scale**2  # later steps start nearer, so clipping misleads them less
        weight, total = weight + now, total + now * (theta + scale * gradient)
        noise += (now * scale * std) ** 2
        estimate = total / weight
        variance = noise / weight**2 + 0.5 * N * scale**2 / theta.size
        for group in (groups, ~groups):
            factor = shrinkage(jnp.sum(estimate**2, where=group), group.sum(), variance)
            factor = jnp.minimum(factor, most**2 / (most**2 + group.sum() * noise / weight**2))
            theta = jnp.where(group, factor * estimate, theta)
        radius *= jnp.clip(((1.03 - kept) / (0.03 + cut)) ** 0.7, 0.4, 4)
        return (theta, radius, weight, total, noise), None

    zero, theta = jnp.zeros_like(radius), jnp.zeros(groups.shape, radius.dtype)
    return jax.lax.scan(step, (theta, radius, zero, theta, zero), jnp.arange(_STEPS))[0][0]


def fit_scalar(
    key: jax.Array, score: jax.Array, target: jax.Array, std: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """The c for target ≈ c·score, and the size of what it leaves. Both are usually about ½."""
    (ss, st), (_, tt) = noisy_squares(key, jnp.stack([score, target], axis=1), std)
    noise = std / len(score)
    ss, tt = (jnp.hypot(jnp.maximum(x, 0), 2 * noise) + 1e-12 for x in (ss, tt))
    c = st / ss * shrinkage(st**2, 1, noise**2 / 2 + ss * tt / len(score))
    return c, jnp.sqrt(jnp.maximum(tt - 2 * c * st + c**2 * ss, tt / 20))


def fit_head(
    key: jax.Array,
    query: jax.Array,
    context: jax.Array,
    target: jax.Array,
    unit: ArrayLike,
    stds: Sequence[ArrayLike],
) -> jax.Array:
    """Γ = cI and a shrunk correction, for vectors and targets whose usual size is ½.

    A query is independent of its context, so ZᵀZ is the Kronecker product of two D×D matrices.
    `unit` is twice the usual size of query·context.
    """
    (N, D), keys = query.shape, jax.random.split(key, 4)
    c, spread = fit_scalar(keys[0], jnp.sum(query * context, axis=1) / unit, target, stds[0])
    left = target - c / unit * jnp.sum(query * context, axis=1)
    basis, sizes = whitening(noisy_squares(keys[1], query, stds[1]), stds[1] / N)
    other, lengths = whitening(noisy_squares(keys[2], context, stds[2]), stds[2] / N)
    first, second = basis / sizes, matmul(matmul(other / lengths, other.T), basis)
    query, context = matmul(query, first), matmul(context, second)

    def descent(theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        residual = left - jnp.sum(matmul(query, theta) * context, axis=1)
        return query * residual[:, None], context

    # In the queries' eigenvectors the best head is about diagonal.
    theta = solve(keys[3], descent, jnp.eye(D, dtype=bool), 0.5 * spread * D, spread, stds[3])
    return c / unit * jnp.eye(D, dtype=c.dtype) + matmul(matmul(first, theta), second.T)


def head_shares(problem: Problem, share: float = 1.0) -> list[tuple[Part, float]]:
    """For `fit_head`'s `stds`. The more noise there is, the more of the budget goes to c."""
    noise = gaussian_multiplier(problem.epsilon, problem.delta) / math.sqrt(share) / problem.N
    rest = share * (0.05 + 0.65 / (1 + (150 * noise) ** 2))
    others = [(SQUARES, 0.08 * rest), (SQUARES, 0.15 * rest), (GRADIENTS, 0.77 * rest)]
    return [(SQUARES, share - rest), *others]
