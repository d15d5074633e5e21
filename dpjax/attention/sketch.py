"""The method `sketch`: release S = Σ P(k)[v, 1]ᵀ once, with Gaussian noise.

P gives Taylor features, with ⟨P(a), P(b)⟩ = Σ_{j ≤ degree} ⟨a, b⟩^j / j!.
"""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.attention.blocks import TooLarge, check_size, fold_rows
from dpjax.attention.problem import (
    Problem,
    Spec,
    budget_of,
    check_context,
    from_unit,
    neighbours,
    spec_of,
    within_reach,
)
from dpjax.errors import InputError, count, positive
from dpjax.privacy import Mechanism, calibrate
from dpjax.privacy.arrays import as_array, as_float, as_pair, einsum, matmul
from dpjax.privacy.exact_sum import (
    Split,
    add_exactly,
    in_blocks,
    rounding_allowance,
    sum_of_products,
)
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.mechanism import low_signal_warning
from dpjax.privacy.noise import with_gaussian_noise
from dpjax.privacy.release import EXACT, Release
from dpjax.privacy.secure_keys import is_strong
from dpjax.pytrees import Static, static_field

MOST_FEATURES = 100_000
MOST_REACH = 20.0
_MOST_DEGREE = 80


def taylor(t: float, degree: int) -> float:
    """Return the Taylor polynomial of e^t."""
    return math.fsum(t**j / math.factorial(j) for j in range(degree + 1))


def relative_error(reach: float, degree: int) -> float:
    """Return the most that the polynomial differs from e^t, as a share of it, for |t| ≤ reach.

    That share is ∫₀ᵗ u^degree e^{−u} du / degree!, which is largest in size at t = −reach.
    """
    terms = np.cumprod(-reach / np.arange(1, degree + 100))
    return abs(math.fsum(terms[degree:])) * math.exp(reach)


def rounding_error(reach: float) -> float:
    """Return the relative error of float32, as terms of size e^reach cancel down to e^−reach."""
    return 2.0**-22 * math.exp(2 * reach)


def error_bound(spec: Spec) -> float:
    """Return the most that a noiseless answer's coordinate differs from exact attention."""
    error = relative_error(spec.reach, spec.degree) + rounding_error(spec.reach)
    return spec.values.half * (min(2, error / (1 - error)) if error < 1 else 2)


def choose_degree(spec: Spec, degree: int | None, tolerance: float) -> int:
    """Return the given degree, or the least within `tolerance`. Refuse too many features."""
    advice = "tighten the bounds, lower the scale or the degree, or use slots or per_query"
    if spec.reach > MOST_REACH or (degree is None and rounding_error(spec.reach) >= tolerance):
        raise TooLarge(
            f"the bounds allow logits of ±{spec.reach:.3g}, too wide for the tolerance; {advice}"
        )
    if degree is None:
        tolerance -= rounding_error(spec.reach)
        fits = (s for s in range(_MOST_DEGREE) if relative_error(spec.reach, s) <= tolerance)
        degree = next(fits, _MOST_DEGREE)
    if degree > _MOST_DEGREE or (size := math.comb(spec.D + degree, degree)) > MOST_FEATURES:
        needs = f"{size:,} features" if degree <= _MOST_DEGREE else "too many features"
        raise TooLarge(f"D={spec.D} at degree {degree} needs {needs}; {advice}")
    return degree


def polynomial_spec(
    problem: Problem, degree: int | None, tolerance: float
) -> tuple[Spec, dict[str, object]]:
    """Return the spec with its degree chosen, and the settings that report it."""
    spec, degree = spec_of(problem), None if degree is None else count("degree", degree, least=0)
    degree = choose_degree(spec, degree, positive("tolerance", tolerance))
    spec = dataclasses.replace(spec, degree=degree)
    return spec, {
        "degree": degree,
        "scale": spec.scale,
        "error_bound": error_bound(spec),
    }


def feature_count(spec: Spec) -> int:
    """Return the number of Taylor features."""
    return math.comb(spec.D + spec.degree, spec.degree)


def taylor_features(x: jax.Array, degree: int) -> jax.Array:
    """Return x^α/√α! for every |α| ≤ degree, from (D, ...) to (features, ...)."""
    factors, coefficients = _monomials(len(x), degree)
    padded = jnp.concatenate([jnp.ones_like(x[:1]), x])
    product = coefficients.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1)) * padded[:1]
    # Each from its own factors: one fused loop, twice as fast as building on the degree below.
    for column in factors.T:
        product = product * padded[column]
    return product


def feature_bounds(D: int, degree: int, coordinate: float) -> np.ndarray:
    """Return each feature's largest size, when no coordinate passes `coordinate`."""
    factors, coefficients = _monomials(D, degree)
    return coefficients * coordinate ** np.count_nonzero(factors, axis=1)


def key_gain(spec: Spec) -> float:
    """Return the factor on a unit key before P is applied.

    Any gain gives the same answers. The noise on one grows as ‖P(key)‖·‖P(query)‖, which is least
    when both have the same norm.
    """
    product = spec.scale * spec.keys.half * spec.queries.largest_norm(spec.D, 2)
    return math.sqrt(product / spec.keys.unit_radius(spec.D))


def query_gain(spec: Spec) -> float:
    """Return the factor on a query that makes the product of P's inputs the centred logit."""
    return spec.scale * spec.keys.half / key_gain(spec)


def largest_key_square(spec: Spec) -> float:
    """Return the largest squared norm of a key as P takes it."""
    return (key_gain(spec) * spec.keys.unit_radius(spec.D)) ** 2


def key_features(spec: Spec, keys: jax.Array) -> jax.Array:
    """Return the features of keys (D, rows), which are clipped first."""
    return taylor_features(spec.keys.to_unit(keys, axis=0) * key_gain(spec), spec.degree)


def query_features(spec: Spec, queries: jax.Array) -> jax.Array:
    """Return the features of queries (..., D), as (..., features)."""
    scaled = jnp.moveaxis(queries, -1, 0) * query_gain(spec)
    return jnp.moveaxis(taylor_features(scaled, spec.degree), 0, -1)


def sketch_sensitivity(spec: Spec) -> float:
    """Return the L2 sensitivity of Σ P(k)[v, 1]ᵀ."""
    # A Taylor polynomial of e^t is positive or, at an odd degree, increasing.
    square = largest_key_square(spec)
    return spec.row_sensitivity(taylor(square, spec.degree), min(taylor(-square, spec.degree), 0))


@functools.cache
def _monomials(D: int, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each monomial's factors, with 0 for 1 and j for coordinate j − 1, and its 1/√α!."""
    factors = list(itertools.combinations_with_replacement(range(D + 1), degree))
    weights = [math.prod(math.factorial(m.count(j)) for j in set(m) - {0}) ** -0.5 for m in factors]
    return np.array(factors, np.int32).reshape(len(factors), degree), np.array(weights)


FLOAT_BLOCK = 16384  # rows that are summed in float32
ROUNDING = rounding_allowance(FLOAT_BLOCK) ** 1.5  # a row may be √2 times half the sensitivity


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sketch(Release):
    """A release whose size does not depend on N.

    Attributes:
        sums: The noisy S, (features, Dv + 1). With heads it is (batch..., heads, features, Dv + 1),
            and if causal it has one S for each position.
        rows: The public number of rows in each S, or 1 if a mask hides it.
    """

    family = "attention"

    sums: jax.Array
    rows: jax.Array
    spec: Spec = static_field()
    layout: str = static_field("single")  # or "heads", or "causal"
    columns: tuple[str, ...] | None = static_field(None)  # the keys' names, if they had any
    labels: tuple[str, ...] | None = static_field(None)  # these two as in `Slots`
    text: tuple[str, ...] | None = static_field(None)

    @property
    def is_batch(self) -> bool:
        """Whether it holds several draws from vmap."""
        return jnp.ndim(self.rows) > (1 if self.layout == "causal" else 0)

    def attend(self, Q: ArrayLike, *, outside: str = "error") -> jax.Array:
        """Answer queries, as `attention.attend` does."""
        return attend_sketch(self, within_reach(self.spec, Q, outside))


@with_neighbours(neighbours, "opposite values")
def sketch(problem: Problem, *, degree: int | None = None, tolerance: float = 0.01) -> Mechanism:
    """Release S = Σ P(k)[v, 1]ᵀ once with Gaussian noise, where P is a polynomial's features.

    It answers any number of queries. A row is in every head, so heads share the budget.

    Args:
        problem: The public sizes, bounds and budget.
        degree: Of the polynomial that stands for exp; by default the least within `tolerance`.
        tolerance: The polynomial's relative error.
    """
    (spec, settings), budget = polynomial_spec(problem, degree, tolerance), budget_of(problem)
    heads = problem.heads
    size = feature_count(spec) * (spec.Dv + 1) * (heads or 1)
    check_size("the sketch", size, "lower the degree, or use the method per_query")
    bound = sketch_sensitivity(spec) * ROUNDING * budget.group
    std, guarantee = calibrate(bound, *budget[:2], unit=budget.unit, steps=heads or 1)
    settings |= {"noise_std": float(std)}
    if problem.N:
        # The noise on a query's sums, for rows of weight 1, against what the keys can change.
        noise = std * math.sqrt(taylor(largest_key_square(spec), spec.degree))
        signal = min(spec.reach, 1) / (spec.Dv if problem.labels else 1)
        settings |= low_signal_warning(float(noise) / signal, problem.N, "or the method slots")
    kernel = Partial(_build, spec, Static((heads, problem.labels)), std)
    return Mechanism(kernel, guarantee, settings, noise=EXACT)


def row_factors(spec: Spec, K: jax.Array, V: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return P(k) and [v, 1] for clipped rows (..., width), with the width as the first axis."""
    values = spec.values.to_unit(jnp.moveaxis(as_float(V), -1, 0), axis=0)
    extended = jnp.concatenate([values, jnp.ones_like(values[:1])])
    return key_features(spec, jnp.moveaxis(as_float(K), -1, 0)), extended


def answers_from_sums(
    spec: Spec, sums: jax.Array, rows: ArrayLike, queries: jax.Array
) -> jax.Array:
    """Divide each query's numerator by its normaliser, which is floored at its least value."""
    least = jnp.exp(-spec.reach_of(queries)) * max(
        1 - relative_error(spec.reach, spec.degree), 0.01
    )
    return from_unit(spec.values, sums[..., :-1] / jnp.maximum(sums[..., -1:], rows * least))


@jax.jit
def attend_sketch(release: Sketch, queries: jax.Array) -> jax.Array:
    """Return a sketch's answers to queries that are within its reach."""
    spec, sums, rows = release.spec, release.sums, release.rows
    features = query_features(spec, queries)
    if release.layout == "single":
        # Up to half of a file's rows may have a gap, and add nothing.
        return answers_from_sums(spec, matmul(features, sums), rows / 2, queries)
    if release.layout == "causal":
        if queries.shape[:-1] != sums.shape[:-2]:
            raise InputError(
                f"Q must have one query for each of {len(sums)} positions, got {queries.shape}"
            )
        return answers_from_sums(spec, einsum("tf,tfv->tv", features, sums), rows[:, None], queries)
    batch, heads = sums.shape[:-3], sums.shape[-3]
    if queries.ndim < 3 or queries.shape[-2] != heads or (batch and queries.shape[:-3] != batch):
        wanted = ", ".join(map(str, [*(batch or ["batch..."]), "length", heads, spec.D]))
        raise InputError(f"Q must have shape ({wanted}), got {queries.shape}")
    return answers_from_sums(spec, einsum("...qhf,...hfv->...qhv", features, sums), rows, queries)


def _build(spec: Spec, how: Static, std: ArrayLike, key: jax.Array, data: object) -> Sketch:
    """Release the noisy sketch of `(K, V)` or `(K, V, mask)`."""
    (heads, _), (total, least_rows) = how.value, _add_up(spec, how, data)
    # Exact noise is drawn outside compiled code, which the compile cache can then keep.
    add_noise = with_gaussian_noise if is_strong(key) else _with_seeded_noise
    layout = "single" if heads is None else "heads"
    return Sketch(add_noise(key, total, std), least_rows, spec, layout)


_with_seeded_noise = jax.jit(with_gaussian_noise)


@jax.jit
def _add_up(spec: Spec, how: Static, data: object) -> tuple[Split, jax.Array]:
    """Return each head's S before its noise, and the public number of rows in it."""
    heads, labelled = how.value
    K, V, *rest = as_pair(data, "(K, V) or (K, V, mask)", or_more=True)
    mask = as_array("mask", rest[0]) if rest and rest[0] is not None else None
    K, V = check_context(spec, K, V, heads)
    rows = K.shape[:-1] if heads is None else K.shape[:-2]
    if mask is not None and jnp.shape(mask) != rows:
        raise InputError(f"the padding mask must have shape {rows}, got {jnp.shape(mask)}")
    # The mask stays private: a masked row adds zero, and the floor then counts on one row only.
    least_rows = jnp.float32(rows[-1] if mask is None else 1)
    # Gradients through K and V would be computed from the rows themselves, without noise.
    K, V = jax.lax.stop_gradient((K, V))

    def total(K: jax.Array, V: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        return _total(spec, K, V, mask, labelled)

    if heads is not None:
        total = jax.vmap(total, (1, 1, None))
        for _ in rows[:-1]:
            total = jax.vmap(total)
    return total(K, V, mask), least_rows


def _total(spec: Spec, K: jax.Array, V: jax.Array, mask: jax.Array | None, labelled: bool) -> Split:
    """Return one head's S as two floats. A masked row, or one with a gap, adds nothing."""
    F = feature_count(spec)

    def step(
        total: Split, block: tuple[jax.Array, jax.Array, jax.Array | None], is_new: jax.Array
    ) -> Split:
        present = is_new if block[2] is None else is_new & block[2].astype(bool)
        present &= jnp.isfinite(block[0]).all(-1) & jnp.isfinite(block[1]).all(-1)
        if labelled:
            present &= block[1].any(-1)
        keys, values, present = (
            in_blocks(x).swapaxes(1, 2) for x in (*block[:2], present[:, None])
        )
        features, values = row_factors(spec, keys, values)
        values = values * present[..., 0]
        return add_exactly(total, sum_of_products(features.swapaxes(0, 1), values.swapaxes(0, 1)))

    zero = jnp.zeros((F, spec.Dv + 1), jnp.result_type(as_float(K[:1]), as_float(V[:1])))
    size = min(FLOAT_BLOCK, 2 ** int(math.log2(2**22 / F)))
    return fold_rows(step, (zero, zero), (K, V, mask), size)
