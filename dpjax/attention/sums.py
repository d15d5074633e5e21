"""The paper's building blocks as a family of their own: sums over weighted points."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from dpjax.attention.distance import distance_mechanism
from dpjax.attention.ranges import range_mechanism
from dpjax.privacy import Family, Mechanism, Neighbours
from dpjax.pytrees import Static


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
    return jnp.minimum((jnp.clip(x[:, 0], 0, 1) * cells).astype(int), cells - 1)


def range_tree(problem: Problem, *, noise: str = "laplace") -> Mechanism:
    """Range sums from a binary tree of noisy sums.

    Args:
        problem: The public sizes and budget.
        noise: "laplace" or "gaussian". Only a seeded key truncates Laplace noise, as in the paper.
    """
    return _on_points(range_mechanism("tree", noise=noise, **_shared(problem)), problem.cells)


def range_matrix(problem: Problem) -> Mechanism:
    """Range sums by the matrix mechanism."""
    return _on_points(range_mechanism("matrix", **_shared(problem)), problem.cells)


def distance(problem: Problem, *, p: int = 1) -> Mechanism:
    """Weighted distances from trees of moments.

    Args:
        problem: The public sizes and budget.
        p: The distance's power, 1 or 2.
    """
    return distance_mechanism(p=p, D=problem.D, points=(0, 1), **_shared(problem))


def _shared(problem: Problem) -> dict[str, Any]:
    return {key: getattr(problem, key) for key in ("cells", "epsilon", "delta")} | {
        "weight_bound": 1
    }


def _on_points(built: Mechanism, cells: int) -> Mechanism:
    return dataclasses.replace(built, kernel=Partial(_in_cells, built.kernel, Static(cells)))


def _in_cells(kernel: Any, cells: Static, key: jax.Array, data: Any) -> Any:
    return kernel(key, (cell_of(data[0], cells.value), data[1]))


def _neighbours(
    epsilon: float, delta: float, N: int = 4, D: int = 1, cells: int = 4
) -> dict[str, Neighbours]:
    x = 1e3 * np.eye(N, 1) * np.ones(D)
    problem = Problem(N=N, D=D, cells=cells, epsilon=epsilon, delta=delta)
    return {"opposite values": Neighbours(problem, (x, x[:, 0]), (x, -x[:, 0]))}


FAMILY = Family(
    name="sums",
    problem=Problem,
    methods={each.__name__: each for each in (range_tree, range_matrix, distance)},
    neighbours=_neighbours,
)
