"""Private weighted distances Σ w_i‖y − x_i‖_p^p, and the family of the paper's building blocks."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.attention.blocks import Pair, check_size, fold_rows
from dpjax.attention.problem import Box, as_domain, checked_budget
from dpjax.attention.ranges import (
    SumNoise,
    build_tree,
    level_sizes,
    range_mechanism,
    range_sum,
    share_budget,
)
from dpjax.errors import InputError, check_type, count, positive
from dpjax.privacy import Family, Mechanism, Neighbours, clip_value
from dpjax.privacy.arrays import Sizes, as_float, as_pair
from dpjax.privacy.exact_sum import step_for_sum, to_grid
from dpjax.privacy.release import EXACT, Release
from dpjax.pytrees import Static, static_field


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Distances(Release):
    """Noisy trees of Σ w·x^m for m = 0..p, as (nodes, D, p + 1, 1), with x and w within ±1."""

    nodes: jax.Array
    cells: int = static_field()
    points: Box = static_field()
    weight_bound: float = static_field()

    @property
    def p(self) -> int:
        return self.nodes.shape[-2] - 1

    def distances(self, y: ArrayLike) -> jax.Array:
        return distance_query(self, y)


def distance_mechanism(
    *,
    p: int,
    D: int,
    cells: int,
    points: Box | tuple[float, float],
    weight_bound: float,
    epsilon: float,
    delta: float,
    noise: str = "laplace",
    group: int = 1,
) -> Mechanism:
    """Set up a private release of the weighted distances from any query to a set of points.

    The release estimates Σ w_i‖y − x_i‖_p^p from noisy trees of moments (arXiv 2407.14717). The
    guarantee protects one point with its weight, or `group` of them.

    Args:
        p: The distance's power, 1 or 2.
        D: The points' dimension.
        cells: How many cells each coordinate is cut into; the paper takes N. For p=2 cells add
            only noise. For p=1, a point within half a cell of y may be off by a cell's width.
        points: The public box that points are clipped to.
        weight_bound: Weights are clipped to ± this.
        epsilon: The budget. `inf` means no noise and no guarantee.
        delta: Between 0 and 1.
        noise: "laplace" or "gaussian". Only a seeded key truncates Laplace noise, as in the paper.
        group: How many points to protect at once.

    Returns:
        A mechanism: call it with a key and `(x, w)`, of shapes (N, D) and (N,), for a release that
        `distance_query` reads.
    """
    box = as_domain("points", points)
    if p not in (1, 2) or not isinstance(box, Box):
        raise InputError(f"distances need p of 1 or 2 and a box of points, got p={p} and {box}")
    D, cells, bound = count("D", D), count("cells", cells), positive("weight_bound", weight_bound)
    levels = level_sizes(cells)
    check_size("the trees", sum(levels) * D * (p + 1), "use fewer cells")
    importance = moment_importance(np.ones(D), np.ones(D), int(p))
    plan, guarantee = share_budget(
        noise, checked_budget(epsilon, delta, group), importance, len(levels)
    )
    return Mechanism(Partial(_build, Static((cells, box, bound)), plan), guarantee, noise=EXACT)


def distance_query(release: Distances, y: ArrayLike) -> jax.Array:
    """Estimate the weighted distance from each query to the points, at no further cost in privacy.

    Args:
        release: From a `distance_mechanism`.
        y: The queries, (..., D). One outside the box is answered as it is.

    Returns:
        The noisy Σ w_i‖y − x_i‖_p^p for each y, (...).
    """
    check_type("release", release, Distances, "distance_mechanism")
    return _distance_query(release, y)


@jax.jit
def _distance_query(release: Distances, y: ArrayLike) -> jax.Array:
    _, D, moments, _ = release.nodes.shape
    y = Sizes(D=D).check("y", y, "... D", allow_empty=True)
    box = release.points
    unit = (as_float(y) - box.centre) / box.half
    sums = jax.vmap(lambda y: distance_sums(release.nodes, release.cells, y))(unit.reshape(-1, D))
    return (
        sums.sum((1, 2)).reshape(unit.shape[:-1]) * release.weight_bound * box.half ** (moments - 1)
    )


def moment_importance(x_bound: np.ndarray, y_bound: np.ndarray, p: int) -> np.ndarray:
    """Return the largest factor that each moment gets in (y − x)^p, as (D, p + 1, 1)."""
    terms = [math.comb(p, m) * y_bound ** (p - m) * x_bound**m for m in range(p + 1)]
    return np.stack(terms, axis=1)[..., None]


def moment_trees(
    prepare: Callable[[Pair], Pair],
    rows: Pair,
    cells: int,
    shape: tuple[int, ...],
) -> tuple[jax.Array, float]:
    """Return exact trees in whole steps, (nodes, *shape), and the step.

    `prepare` makes a block of `rows` into points (n, D) and weights (n, columns), within ±1.
    """
    D, moments, _ = shape
    step = step_for_sum(len(jax.tree.leaves(rows)[0]))

    def add(leaves: jax.Array, block: Pair, is_new: jax.Array) -> jax.Array:
        x, w = prepare(block)
        cell = jnp.clip(((x + 1) / 2 * cells).astype(int), 0, cells - 1)
        powers = jnp.stack([x**m for m in range(moments)], axis=-1)
        terms = to_grid(powers[..., None] * (w * is_new[:, None])[:, None, None], step)
        return leaves.at[cell, jnp.arange(D)].add(terms)

    leaves = fold_rows(add, jnp.zeros((cells, *shape), jnp.int32), rows, 2**19 // math.prod(shape))
    return build_tree(leaves), step


def distance_sums(nodes: jax.Array, cells: int, y: jax.Array) -> jax.Array:
    """Return Σ w|y − x|^p for each coordinate and column, from the sums on either side of y."""
    p = nodes.shape[2] - 1

    def coordinate(nodes: jax.Array, y: jax.Array) -> jax.Array:
        split = jnp.clip(jnp.round(jnp.clip((y + 1) / 2, 0, 1) * cells).astype(int), 0, cells)
        left = range_sum(nodes, cells, 0 * split, split)
        right = range_sum(nodes, cells, split, 0 * split + cells)
        both = left + (-1) ** p * right
        return jnp.stack(
            [math.comb(p, m) * y ** (p - m) * (-1) ** m * both[m] for m in range(p + 1)]
        ).sum(0)

    return jax.vmap(coordinate, (1, 0))(nodes, y)


@jax.jit
def _build(layout: Static, noise: SumNoise, key: jax.Array, data: object) -> Distances:
    """Release the noisy trees of moments of `(x, w)`."""
    (cells, box, bound), (x, w) = layout.value, as_pair(data, "(x, w)")
    sizes = Sizes(D=len(noise.scale))
    x, w = as_float(sizes.check("x", x, "N D")), as_float(sizes.check("w", w, "N"))

    def prepare(block: Pair) -> Pair:
        return box.to_unit(block[0]), clip_value(block[1] / bound, 1.0)[:, None]

    nodes, step = moment_trees(prepare, (x, w), cells, noise.scale.shape)
    return Distances(noise.add(key, nodes, step), cells, box, bound)


# The paper's building blocks as a family of their own: sums over weighted points.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """What is public about sums over N private points x in [0, 1]^D, with weights w within ±1.

    A mechanism for it takes a key and `(x, w)`, of shapes (N, D) and (N,). Its release has
    `between(start, stop)`, the weight in those cells of the first coordinate, or else `p` and
    `distances(y)`, which is Σ w‖y − x‖_p^p.

    Attributes:
        N: The number of points.
        D: Their dimension.
        cells: How many equal cells a coordinate is cut into.
        epsilon: The budget. `inf` asks for no noise.
        delta: Between 0 and 1.
    """

    N: int
    D: int
    cells: int
    epsilon: float
    delta: float


def cell_of(x: jax.Array, cells: int) -> jax.Array:
    """Return the cell of each point's first coordinate."""
    return jnp.minimum((jnp.clip(x[:, 0], 0, 1) * cells).astype(int), cells - 1)


def range_tree(problem: Problem, *, noise: str = "laplace") -> Mechanism:
    """Release range sums from a binary tree of noisy sums.

    Args:
        problem: The public sizes and budget.
        noise: "laplace" or "gaussian". Only a seeded key truncates Laplace noise, as in the paper.
    """
    return _on_points(range_mechanism("tree", noise=noise, **_shared(problem)), problem.cells)


def range_matrix(problem: Problem) -> Mechanism:
    """Release range sums by the matrix mechanism."""
    return _on_points(range_mechanism("matrix", **_shared(problem)), problem.cells)


def distance(problem: Problem, *, p: int = 1) -> Mechanism:
    """Release weighted distances from trees of moments.

    Args:
        problem: The public sizes and budget.
        p: The distance's power, 1 or 2.
    """
    return distance_mechanism(p=p, D=problem.D, points=(0, 1), **_shared(problem))


def _shared(problem: Problem) -> dict[str, Any]:
    """Return the arguments that the range and distance mechanisms share."""
    budget = {"epsilon": problem.epsilon, "delta": problem.delta}
    return {"cells": problem.cells, "weight_bound": 1, **budget}


def _on_points(built: Mechanism, cells: int) -> Mechanism:
    """Make a mechanism for cells take points."""
    return dataclasses.replace(built, kernel=Partial(_in_cells, built.kernel, Static(cells)))


def _in_cells(kernel: Callable[..., Release], cells: Static, key: jax.Array, data: Pair) -> Release:
    return kernel(key, (cell_of(data[0], cells.value), data[1]))


def _neighbours(
    epsilon: float, delta: float, N: int = 4, D: int = 1, cells: int = 4
) -> dict[str, Neighbours]:
    """Return a pair in which one point's weight flips."""
    x = 1e3 * np.eye(N, 1) * np.ones(D)
    problem = Problem(N=N, D=D, cells=cells, epsilon=epsilon, delta=delta)
    return {"opposite values": Neighbours(problem, (x, x[:, 0]), (x, -x[:, 0]))}


FAMILY = Family(
    name="sums",
    problem=Problem,
    methods={each.__name__: each for each in (range_tree, range_matrix, distance)},
    neighbours=_neighbours,
)
