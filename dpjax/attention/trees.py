"""The paper's softmax attention from distance trees: the methods `tree` and `published`.

Σ w⟨P(q), P(k)⟩ = ½(Σ w‖P(k)‖² + ‖P(q)‖² Σ w − Σ w‖P(q) − P(k)‖²), where w is each column of V,
and then 1 for the normaliser.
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

from dpjax.attention.blocks import Pair, check_size, fold_rows
from dpjax.attention.problem import (
    Problem,
    Spec,
    budget_of,
    check_context,
    neighbours,
    require_plain_rows,
    required_count,
    within_reach,
)
from dpjax.attention.ranges import SumNoise, level_sizes, share_budget
from dpjax.attention.sketch import (
    answers_from_sums,
    feature_bounds,
    feature_count,
    key_gain,
    largest_key_square,
    polynomial_spec,
    query_features,
    query_gain,
    row_factors,
    taylor,
)
from dpjax.attention.sums import distance_sums, moment_importance, moment_trees
from dpjax.errors import InputError
from dpjax.privacy import Mechanism, Method
from dpjax.privacy.arrays import as_pair
from dpjax.privacy.exact_sum import step_for_sum, to_grid
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.release import EXACT, Release
from dpjax.pytrees import Static, static_field

_MOST_CELLS = 1024  # more only raise the error, and may not fit in memory


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trees(Release):
    """Independent copies of the paper's structure. An answer is their median.

    Attributes:
        nodes: The distance trees, (copies, nodes, features − 1, 3, Dv + 1).
        sums: Σ w‖P(k)‖² over its bound, and Σ w: (copies, 2, Dv + 1).
        rows: N, which is public.
    """

    family = "attention"

    nodes: jax.Array
    sums: jax.Array
    rows: jax.Array
    spec: Spec = static_field()
    cells: int = static_field()
    columns: tuple[str, ...] | None = static_field(None)  # the keys' names, if they had any

    @property
    def is_batch(self) -> bool:
        """Whether it holds several draws from vmap."""
        return jnp.ndim(self.rows) > 0

    def attend(self, Q: ArrayLike, *, outside: str = "error") -> jax.Array:
        """Answer queries, as `attention.attend` does."""
        return attend_trees(self, within_reach(self.spec, Q, outside))


def copies_for(failure_probability: float) -> int:
    """Return the fewest copies whose median is within three of one copy's standard deviations.

    By Chebyshev a copy misses with probability 1/9 at most, and the median only if half do.
    """
    if not 1e-300 < failure_probability < 1:
        raise InputError(f"failure_probability must be between 0 and 1, got {failure_probability}")

    def failure(n: int) -> float:
        return sum(math.comb(n, k) * 8 ** (n - k) for k in range(n // 2 + 1, n + 1)) / 9**n

    return next(n for n in itertools.count(1, 2) if failure(n) <= failure_probability)


def _trees(
    leaky: bool,
    problem: Problem,
    *,
    degree: int | None = None,
    tolerance: float = 0.01,
    cells: int | None = None,
    noise: str = "laplace",
    adaptive: bool = False,
    failure_probability: float = 0.001,
) -> Mechanism:
    """Release the trees of arXiv 2407.14717: `published` is not private, and `tree` is our repair.

    As first published, the two plain sums and the normaliser get no noise. `tree` noises them too.

    Args:
        problem: The public sizes, bounds and budget.
        degree: Of the polynomial that stands for exp; by default the least within `tolerance`.
        tolerance: The polynomial's relative error.
        cells: The leaves of each tree; by default N, up to 1,024.
        noise: "laplace" or "gaussian". Only a seeded key truncates Laplace noise, as in the paper.
        adaptive: Answer with the median of independent copies.
        failure_probability: Sets the number of those copies.
    """
    require_plain_rows(problem, "tree")
    (spec, settings), budget = polynomial_spec(problem, degree, tolerance), budget_of(problem)
    most = problem.N and min(problem.N, _MOST_CELLS)
    cells = required_count("cells", most if cells is None else cells, "tree")
    copies = copies_for(failure_probability) if adaptive else 1
    if not spec.degree:
        raise InputError("trees need a degree of at least 1")
    levels, F, columns = level_sizes(cells), feature_count(spec) - 1, spec.Dv + 1
    advice = "use fewer cells, or the method sketch"
    check_size(f"a tree of {cells:,} cells", copies * sum(levels) * F * 3 * columns, advice)
    keys, queries = _bounds(spec)
    largest_query = query_gain(spec) * spec.queries.largest_norm(spec.D, 2)
    plain = [_square_bound(spec), taylor(largest_query**2, spec.degree)]
    # The last row stands for the two plain sums. A query adds up about `levels` nodes of a tree.
    moments = moment_importance(keys, queries, 2).ravel() * math.sqrt(len(levels))
    importance = np.r_[moments, plain][:, None] * np.ones(columns)
    importance[-1, -1] *= 1e-9  # Σ 1 is N, which is public: it is not read, and gets no budget
    if leaky:
        importance[-2:], importance[:, -1] = 0, 0
    releases = copies * np.r_[np.full(3 * F, len(levels)), 1, 1][:, None]
    plan, guarantee = share_budget(noise, budget, importance, releases)
    node_noise = jax.tree.map(lambda leaf: leaf.reshape(F, 3, columns), plan[:-2])
    kernel = Partial(_build, spec, Static((cells, copies)), node_noise, plan[-2:])
    settings |= {"cells": cells, "copies": copies, "noise": noise}
    return Mechanism(kernel, guarantee, settings, noise=EXACT)


_hardest = with_neighbours(neighbours, "opposite values")
tree: Method = _hardest(functools.partial(_trees, False))
published: Method = _hardest(functools.partial(_trees, True))


@jax.jit
def attend_trees(release: Trees, queries: jax.Array) -> jax.Array:
    """Return the median of the copies' answers to queries that are within reach."""
    spec = release.spec
    bounds = jnp.asarray(_bounds(spec)[0], queries.dtype)

    def one(nodes: jax.Array, sums: jax.Array, query: jax.Array) -> jax.Array:
        features = query_features(spec, query)
        distance = distance_sums(nodes, release.cells, features[1:] / bounds) * bounds[:, None] ** 2
        plain = sums[0] * _square_bound(spec) + jnp.sum(features**2) * sums[1].at[-1].set(
            release.rows
        )
        return answers_from_sums(spec, (plain - distance.sum(0)) / 2, release.rows, query)

    def median(query: jax.Array) -> jax.Array:
        return jnp.median(jax.vmap(one, (0, 0, None))(release.nodes, release.sums, query), axis=0)

    answers = jax.lax.map(median, queries.reshape(-1, spec.D), batch_size=64)
    return answers.reshape(*queries.shape[:-1], spec.Dv)


def _bounds(spec: Spec) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's largest size for a key and for a query, without the constant."""
    gain = key_gain(spec)
    query = query_gain(spec) * spec.queries.largest_norm(1, 2)
    keys, queries = (feature_bounds(spec.D, spec.degree, x) for x in (gain, query))
    return np.maximum(keys[1:], 1e-12), queries[1:]


def _square_bound(spec: Spec) -> float:
    """Return the largest ‖P(k)‖²."""
    return taylor(largest_key_square(spec), spec.degree)


@jax.jit
def _build(
    spec: Spec,
    layout: Static,
    node_noise: SumNoise,
    sum_noise: SumNoise,
    key: jax.Array,
    data: object,
) -> Trees:
    """Release the noisy trees and plain sums of `(K, V)`."""
    (cells, copies), (K, V) = layout.value, check_context(spec, *as_pair(data, "(K, V)"))
    bounds, step = _bounds(spec)[0].astype(np.float32), step_for_sum(len(K))

    def prepare(block: Pair) -> Pair:
        features, values = row_factors(spec, *block)
        return jnp.clip(features[1:].T / bounds, -1, 1), values.T

    def add(total: jax.Array, block: Pair, is_new: jax.Array) -> jax.Array:
        features, values = row_factors(spec, *block)
        square = jnp.sum(features**2, axis=0) / _square_bound(spec)
        terms = to_grid(jnp.stack([values * square, values]) * is_new, step)
        return total + terms.sum(-1, dtype=jnp.int32)

    nodes, _ = moment_trees(prepare, (K, V), cells, node_noise.scale.shape)
    sums = fold_rows(add, jnp.zeros((2, spec.Dv + 1), jnp.int32), (K, V), 2**19 // len(bounds))

    def noisy(key: jax.Array, exact: jax.Array, noise: SumNoise) -> jax.Array:
        return noise.add(key, jnp.broadcast_to(exact, (copies, *exact.shape)), step)

    nodes_key, sums_key = jax.random.split(key)
    return Trees(
        noisy(nodes_key, nodes, node_noise),
        noisy(sums_key, sums, sum_noise),
        jnp.float32(len(K)),
        spec,
        cells,
    )
