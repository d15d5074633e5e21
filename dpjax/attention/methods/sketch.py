"""The method `sketch`: release S = Σ P(k)[v, 1]ᵀ once, with Gaussian noise."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.attention import polynomial
from dpjax.attention.blocks import check_size, fold_rows
from dpjax.attention.domains import from_unit
from dpjax.attention.neighbours import neighbours
from dpjax.attention.problem import (
    Problem,
    budget_of,
    polynomial_spec,
)
from dpjax.attention.spec import Spec, check_context, within_reach
from dpjax.errors import InputError
from dpjax.privacy import Mechanism, calibrate
from dpjax.privacy.arrays import as_array, as_float, as_pair, einsum, matmul
from dpjax.privacy.exact_sum import add_exactly, in_blocks, rounding_allowance, sum_of_products
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.mechanism import low_signal_warning
from dpjax.privacy.noise import with_gaussian_noise
from dpjax.privacy.release import EXACT, Release
from dpjax.pytrees import Static, static_field

BLOCK = 16384  # rows that are summed in float32
ROUNDING = rounding_allowance(BLOCK) ** 1.5  # a row may be √2 times half the sensitivity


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
        """The answers to Q; see `attention.attend`."""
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
    size = polynomial.feature_count(spec) * (spec.Dv + 1) * (heads or 1)
    check_size("the sketch", size, "lower the degree, or use the method per_query")
    bound = polynomial.sensitivity(spec) * ROUNDING * budget.group
    std, guarantee = calibrate(bound, *budget[:2], unit=budget.unit, steps=heads or 1)
    settings |= {"noise_std": float(std)}
    if problem.N:
        # The noise on a query's sums, for rows of weight 1, against what the keys can change.
        noise = std * math.sqrt(polynomial.taylor(polynomial.largest_key_square(spec), spec.degree))
        signal = min(spec.reach, 1) / (spec.Dv if problem.labels else 1)
        settings |= low_signal_warning(float(noise) / signal, problem.N, "or the method slots")
    kernel = Partial(_build, spec, Static((heads, problem.labels)), std)
    return Mechanism(kernel, guarantee, settings, noise=EXACT)


def contributions(spec: Spec, K: jax.Array, V: jax.Array) -> tuple[jax.Array, jax.Array]:
    """P(k) and [v, 1] of rows (..., width), clipped. The width becomes the first axis."""
    values = spec.values.to_unit(jnp.moveaxis(as_float(V), -1, 0), axis=0)
    extended = jnp.concatenate([values, jnp.ones_like(values[:1])])
    return polynomial.key_features(spec, jnp.moveaxis(as_float(K), -1, 0)), extended


def answer(spec: Spec, sums: jax.Array, rows: ArrayLike, queries: jax.Array) -> jax.Array:
    """From each query's numerator and normaliser. The latter is floored at its least value."""
    least = jnp.exp(-spec.reach_of(queries)) * max(
        1 - polynomial.relative_error(spec.reach, spec.degree), 0.01
    )
    return from_unit(spec.values, sums[..., :-1] / jnp.maximum(sums[..., -1:], rows * least))


@jax.jit
def attend_sketch(release: Sketch, queries: jax.Array) -> jax.Array:
    spec, sums, rows = release.spec, release.sums, release.rows
    features = polynomial.query_features(spec, queries)
    if release.layout == "single":
        # Up to half of a file's rows may have a gap, and add nothing.
        return answer(spec, matmul(features, sums), rows / 2, queries)
    if release.layout == "causal":
        if queries.shape[:-1] != sums.shape[:-2]:
            raise InputError(
                f"Q must have one query for each of {len(sums)} positions, got {queries.shape}"
            )
        return answer(spec, einsum("tf,tfv->tv", features, sums), rows[:, None], queries)
    batch, heads = sums.shape[:-3], sums.shape[-3]
    if queries.ndim < 3 or queries.shape[-2] != heads or (batch and queries.shape[:-3] != batch):
        wanted = ", ".join(map(str, [*(batch or ["batch..."]), "length", heads, spec.D]))
        raise InputError(f"Q must have shape ({wanted}), got {queries.shape}")
    return answer(spec, einsum("...qhf,...hfv->...qhv", features, sums), rows, queries)


@jax.jit
def _build(spec: Spec, how: Static, std: ArrayLike, key: jax.Array, data: Any) -> Sketch:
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
    sums = with_gaussian_noise(key, total(K, V, mask), std)
    return Sketch(sums, least_rows, spec, "single" if heads is None else "heads")


def _total(
    spec: Spec, K: jax.Array, V: jax.Array, mask: Any, labelled: bool
) -> tuple[jax.Array, jax.Array]:
    F = polynomial.feature_count(spec)

    def step(total: Any, block: Any, is_new: jax.Array) -> Any:
        present = is_new if mask is None else is_new & block[2].astype(bool)
        present &= jnp.isfinite(block[0]).all(-1) & jnp.isfinite(block[1]).all(-1)
        if labelled:
            present &= block[1].any(-1)
        keys, values, present = (
            in_blocks(x).swapaxes(1, 2) for x in (*block[:2], present[:, None])
        )
        features, values = contributions(spec, keys, values)
        values = values * present[..., 0]
        return add_exactly(total, sum_of_products(features.swapaxes(0, 1), values.swapaxes(0, 1)))

    zero = jnp.zeros((F, spec.Dv + 1), jnp.result_type(as_float(K[:1]), as_float(V[:1])))
    size = min(BLOCK, 2 ** int(math.log2(2**22 / F)))
    return fold_rows(step, (zero, zero), (K, V, mask), size)
