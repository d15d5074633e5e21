"""Private range sums over weighted cells: the paper's DPTree, and the matrix mechanism."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.attention import factorisation, tree
from dpjax.attention.blocks import check_size, grid_step, to_grid
from dpjax.attention.budgeting import Noise, spread
from dpjax.attention.spec import Budget, checked_budget
from dpjax.errors import InputError, check_type, count, positive, unknown
from dpjax.privacy import Guarantee, Mechanism, calibrate, clip_value
from dpjax.privacy.arrays import Sizes, as_array, as_float, as_pair
from dpjax.privacy.exact_sum import from_grid
from dpjax.privacy.exactness import mark_exact
from dpjax.privacy.noise import with_noise
from dpjax.privacy.release import EXACT, Release
from dpjax.privacy.secure_keys import is_strong
from dpjax.pytrees import Static, static_field


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ranges(Release):
    """A tree's noisy nodes, or noisy prefix sums that start with zero."""

    sums: jax.Array
    cells: int = static_field()
    is_tree: bool = static_field()

    def between(self, start: ArrayLike, stop: ArrayLike) -> jax.Array:
        return range_query(self, start, stop)


def range_mechanism(
    method: str = "tree",
    *,
    cells: int,
    weight_bound: float,
    epsilon: float,
    delta: float,
    noise: str | None = None,
    group: int = 1,
) -> Mechanism:
    """Set up a private release of the total weight in any range of cells.

    Each record has a cell and a weight. Cells are clipped to 0..cells − 1, and weights to
    ±weight_bound. The guarantee protects one record, or `group` of them.

    Args:
        method: "tree" for the DPTree of arXiv 2407.14717, or "matrix" for the matrix mechanism
            with the square-root factorisation.
        cells: The number of cells, which are a tree's leaves.
        weight_bound: The public bound on a weight's size.
        epsilon: The budget. `inf` means no noise and no guarantee.
        delta: Between 0 and 1.
        noise: For a tree, "laplace" (the default) or "gaussian". With a fresh key both are
            exact. With a seeded one, Laplace noise is truncated as in the paper.
        group: How many records to protect at once.

    Returns:
        A mechanism: call it with a key and `(cell, weight)`, both (N,), for a release that
        `range_query` reads. Its `settings["variance"]` is that of one node of a tree, or of one
        entry of the matrix mechanism's independent noise z. For Laplace noise it is the paper's.
        Exact noise has no cut, which adds under 1% to that where ε/δ is above 10⁵.

    Examples:
        >>> import numpy as np
        >>> from dpjax import attention, privacy
        >>> sums = attention.range_mechanism(cells=4, weight_bound=1, epsilon=1, delta=1e-5)
        >>> release = sums(privacy.seeded_key(0), (np.arange(4000) % 4, np.ones(4000)))
        >>> round(attention.range_query(release, 1, 3).item(), -2)  # 1,000 in each cell
        2000.0
    """
    if method not in _NOISES:
        raise unknown("method", method, _NOISES)
    cells, bound = count("cells", cells), positive("weight_bound", weight_bound)
    budget, noise_for = checked_budget(epsilon, delta, group), _NOISES[method]
    check_size(f"a {method} of {cells:,} cells", 2 * cells, "use fewer cells")
    plan, guarantee = noise_for(cells, budget, noise)
    kernel = Partial(_build, Static((cells, noise_for is _tree_noise)), bound, plan)
    return Mechanism(kernel, guarantee, {"variance": float(plan.variance) * bound**2}, noise=EXACT)


def range_query(release: Ranges, start: ArrayLike, stop: ArrayLike) -> jax.Array:
    """Estimate the total weight in cells start..stop − 1, at no further cost in privacy.

    Both ends are clipped to 0..cells, so a negative one does not count from the end. A range with
    stop ≤ start is empty.

    Args:
        release: From a `range_mechanism`.
        start: The first cell: a whole number, or an array of them.
        stop: One past the last cell. It broadcasts with `start`.

    Returns:
        The noisy weights, in the ends' broadcast shape.
    """
    check_type("release", release, Ranges, "range_mechanism")
    return _range_query(release, start, stop)


@jax.jit
def _range_query(release: Ranges, start: ArrayLike, stop: ArrayLike) -> jax.Array:
    ends = [as_array("start", start), as_array("stop", stop)]
    try:
        ends = list(jnp.broadcast_arrays(*ends))
    except ValueError:
        shapes = " and ".join(str(end.shape) for end in ends)
        raise InputError(f"start and stop must broadcast together, got {shapes}") from None
    if not all(jnp.issubdtype(end.dtype, jnp.integer) for end in ends):
        raise InputError("a range's ends must be whole numbers")
    start, stop = (jnp.clip(end.astype(int), 0, release.cells) for end in ends)
    stop = jnp.maximum(start, stop)
    if not release.is_tree:
        return release.sums[stop] - release.sums[start]
    return tree.range_sum(release.sums, release.cells, start, stop)


def _tree_noise(cells: int, budget: Budget, noise: str | None) -> tuple[Noise, Guarantee | None]:
    return spread(noise or "laplace", budget, np.ones(()), len(tree.level_sizes(cells)))


def _matrix_noise(cells: int, budget: Budget, noise: str | None) -> tuple[Noise, Guarantee | None]:
    if noise not in (None, "gaussian"):
        raise InputError(f"the matrix mechanism takes Gaussian noise only, got noise={noise}")
    bound = 2 * budget.group * factorisation.gain(cells)
    std, guarantee = calibrate(bound, *budget[:2], unit=budget.unit)
    return Noise(np.asarray(std), None), guarantee


_NOISES = {"tree": _tree_noise, "matrix": _matrix_noise}


@jax.jit
def _build(layout: Static, bound: ArrayLike, noise: Noise, key: jax.Array, data: Any) -> Ranges:
    (cells, is_tree), (cell, weight), sizes = layout.value, as_pair(data, "(cell, weight)"), Sizes()
    cell, weight = sizes.check("cell", cell, "N"), sizes.check("weight", weight, "N")
    if not jnp.issubdtype(cell.dtype, jnp.integer):
        raise InputError(f"cells must be whole numbers, got {cell.dtype}")
    step = grid_step(len(cell))
    steps = to_grid(clip_value(as_float(weight) / bound, 1.0), step)
    leaves = jnp.zeros(cells, jnp.int32).at[jnp.clip(cell.astype(int), 0, cells - 1)].add(steps)
    if is_tree:
        sums = noise.add(key, tree.build_tree(leaves), step)
    elif is_strong(key):
        unused = jnp.zeros(cells, jnp.float32)
        _, sums = factorisation.extend(key, leaves, unused, 0, cells, step, noise.scale)
        sums = jnp.pad(mark_exact(sums, key, noise.scale, leaves), (1, 0))
    else:
        exact = from_grid(jnp.cumsum(leaves, dtype=jnp.int32), step)
        sums = jnp.pad(
            with_noise(exact, factorisation.prefix_noise(key, (cells,)), noise.scale), (1, 0)
        )
    return Ranges(sums * bound, cells, is_tree)
