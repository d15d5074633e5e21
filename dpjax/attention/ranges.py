"""Private range sums over weighted cells: the paper's DPTree, and the matrix mechanism."""

import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.attention.blocks import check_size
from dpjax.attention.problem import Budget, checked_budget
from dpjax.errors import InputError, check_type, count, positive, unknown
from dpjax.privacy import Guarantee, Mechanism, calibrate, clip_value, discrete_noise, secure_keys
from dpjax.privacy.arrays import Sizes, as_array, as_float, as_pair
from dpjax.privacy.discrete_noise import LAPLACE
from dpjax.privacy.exact_sum import from_grid, step_for_sum, to_grid
from dpjax.privacy.exactness import mark_exact
from dpjax.privacy.noise import (
    standard_normal,
    truncated_laplace,
    with_exact_noise,
    with_gaussian_noise,
    with_noise,
)
from dpjax.privacy.release import EXACT, Release
from dpjax.privacy.secure_keys import is_strong
from dpjax.pytrees import Static, static_field

# A binary tree of sums as one flat array, level by level from the leaves. The root is left out: its
# two children answer for it, and it would take a share of the budget.


def level_sizes(cells: int) -> list[int]:
    """Return the number of nodes in each level of a tree, from the leaves."""
    return [-(-cells // 2**level) for level in range(max(1, (cells - 1).bit_length()))]


def build_tree(leaves: jax.Array) -> jax.Array:
    """Return every node's sum, along the first axis."""
    levels = [leaves]
    for _ in level_sizes(len(leaves))[1:]:
        below = levels[-1]
        even = jnp.concatenate([below, jnp.zeros_like(below[: len(below) % 2])])
        levels.append(even[0::2] + even[1::2])
    return jnp.concatenate(levels)


def cover(cells: int, start: jax.Array, stop: jax.Array) -> Iterator[tuple[jax.Array, jax.Array]]:
    """Yield the nodes that tile the leaves start..stop − 1: two a level, each used or not."""
    sizes, first = level_sizes(cells), 0
    for level, size in enumerate(sizes):
        low, high, top = -(-start >> level), stop >> level, level == len(sizes) - 1
        yield first + low, (low < high) & (top | (low & 1 == 1))
        yield first + high - 1, high - low == 2 if top else (low < high) & (high & 1 == 1)
        first += size


def range_sum(nodes: jax.Array, cells: int, start: jax.Array, stop: jax.Array) -> jax.Array:
    """Return the sum of the leaves start..stop − 1, for ends from 0 to `cells`."""
    total = jnp.zeros((), nodes.dtype)
    for index, used in cover(cells, start, stop):
        node = nodes.at[index * used].get(mode="promise_in_bounds", wrap_negative_indices=False)
        total += node * jnp.expand_dims(used, range(used.ndim, node.ndim))
    return total


# One budget spread over many sums, each noised with Laplace or Gaussian noise.
#
# A seeded key draws the paper's truncated Laplace noise. In floats its tails have gaps, which cost
# far more than δ. So a fresh key draws exact Laplace noise of the same scale, which needs no δ.


_KINDS = ("laplace", "gaussian")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SumNoise:
    """The noise for sums of terms within ±1: Gaussian, or Laplace cut at `cut` scales."""

    scale: np.ndarray
    cut: np.ndarray | None

    def __getitem__(self, index: object) -> "SumNoise":
        return jax.tree.map(lambda leaf: leaf[index], self)

    def add(self, key: jax.Array, steps: jax.Array, step: float) -> jax.Array:
        """Return noisy sums, from exact ones that are held as whole steps."""
        total = from_grid(steps, step)
        if self.cut is None:
            return with_gaussian_noise(key, total, self.scale)
        if is_strong(key):
            return with_exact_noise(LAPLACE, key, total, self.scale)
        return with_noise(
            total, truncated_laplace(key, steps.shape, jnp.float32, self.cut), self.scale
        )

    @property
    def variance(self) -> np.ndarray:
        square = np.asarray(self.scale, float) ** 2
        if self.cut is None:
            return square
        cut = np.asarray(self.cut, float)
        return square * (2 - cut * (cut + 2) * np.exp(-cut) / -np.expm1(-cut))


def share_budget(
    kind: str, budget: Budget, importance: np.ndarray, levels: np.ndarray | int
) -> tuple[SumNoise, Guarantee | None]:
    """Return the noise and the guarantee for sums that are each released `levels` times.

    A replaced row takes up to 1 from one node of a level and adds up to 1 to another, so a level's
    sensitivity is 2. The shares minimise Σ (importance·noise)². A sum of importance 0 gets no
    noise, and then there is no guarantee.
    """
    if kind not in _KINDS:
        raise unknown("noise", kind, _KINDS)
    levels = np.broadcast_to(levels, importance.shape)
    noised, sensitivity = importance > 0, 2.0 * budget.group
    # A floor on the shares keeps every scale within float32.
    weight = np.maximum(importance / importance.max(), 1e-9)
    share = noised * (
        weight * np.sqrt(levels) if kind == "gaussian" else (weight * levels) ** (2 / 3)
    )
    share = np.where(noised, share / share.sum(), 1) / levels  # of one level

    if kind == "gaussian":
        std, guarantee = calibrate(sensitivity, *budget[:2], unit=budget.unit)
        scale, cut = float(std) / np.sqrt(share), None
    elif budget.epsilon == math.inf:
        scale, cut, guarantee = 0 * share, np.ones_like(share), None
    else:
        # A level is (ε_i, δ_i)-private at the cut ln(1 + (e^{ε_i} − 1)/(2δ_i)), and the levels add.
        epsilon, delta = budget.epsilon * share, budget.delta * share
        scale = sensitivity / epsilon
        cut = np.logaddexp(0, epsilon + np.log(-np.expm1(-epsilon)) - np.log(2 * delta))
        guarantee = Guarantee(budget.epsilon, budget.delta, budget.unit)
        if not (scale.min() > 1e-30 and scale.max() < 1e30 and cut.max() < 1e30):
            raise InputError(f"the noise for epsilon={budget.epsilon:g} does not fit float32")
    noise = SumNoise(_round_up(scale * noised), None if cut is None else _round_up(cut))
    return noise, guarantee if noised.all() else None


def _round_up(x: np.ndarray) -> np.ndarray:
    """Return float32 numbers that are at least x."""
    return np.asarray(x * (1 + 2.0**-22), np.float32)


# The matrix mechanism for prefix sums, by the square-root factorisation.
#
# The prefix-sum matrix is C·C, with C lower-triangular Toeplitz and c_k = binom(2k, k)/4^k. So
# C(Cx + z) = cumsum(x) + Cz, and it is as private as Cx + z.


def matrix_coefficients(length: int) -> np.ndarray:
    """Return c_0 to c_{length − 1}, the first column of C."""
    return np.cumprod(np.r_[1, 1 - 0.5 / np.arange(1, length)])


def matrix_gain(length: int) -> float:
    """Return the factor on a record's L2 sensitivity: C's largest column norm, √Σc_k²."""
    return math.sqrt(np.sum(matrix_coefficients(length) ** 2))


def prefix_noise(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Return Cz for standard normal z, along the first axis. Padding stops the FFT wrapping."""
    length = shape[0]
    z = standard_normal(key, (*shape[1:], length), jnp.float32)
    spectrum = jnp.fft.rfft(jnp.asarray(matrix_coefficients(length), jnp.float32), 2 * length)
    filtered = jnp.fft.irfft(jnp.fft.rfft(z, 2 * length) * spectrum, 2 * length)
    return jnp.moveaxis(filtered[..., :length], -1, 0)


def exact_prefix_sums(
    key: jax.Array,
    steps: jax.Array,
    noisy: jax.Array,
    start: ArrayLike,
    new: int,
    step: float,
    std: ArrayLike,
) -> tuple[jax.Array, jax.Array]:
    """Return `new` more rows of Cx + z with exact noise, and their prefix sums.

    Exact noise cannot be drawn ahead of its value. `steps` is x in whole steps, and `noisy` holds
    Cx + z for the rows before `start`. Rows past the last are NaN.
    """
    like = jax.ShapeDtypeStruct((new, *steps.shape[1:]), jnp.float32)
    words = jax.random.key_data(jax.random.fold_in(key, start))
    arrays = (words, steps, noisy, jnp.asarray(start), jnp.asarray(std))
    rows, sums = secure_keys.on_host(
        _draw_prefix_sums, (like, like), *arrays, each=True, new=new, step=step
    )
    return rows, sums


def _draw_prefix_sums(
    words: np.ndarray,
    steps: np.ndarray,
    noisy: np.ndarray,
    start: np.ndarray,
    std: np.ndarray,
    new: int,
    step: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Do the work of `exact_prefix_sums` on the host."""
    first, (rows, sums) = int(start), np.full((2, new, *steps.shape[1:]), np.nan, np.float32)
    known = steps[: first + new]
    if (size := len(known) - first) > 0:
        seeds, exact = (
            secure_keys.claim(words, [known, std], "prefix"),
            _times_c(known * step)[first:],
        )
        # A column's steps add up within an int32, which bounds what the FFT rounds in float64.
        scale = np.full((1, exact.size), float(std) * (1 + 2.0**-14 * step * math.sqrt(steps.size)))
        drawn = discrete_noise.add(
            discrete_noise.GAUSSIAN, seeds, exact.reshape(1, -1), scale, None, __name__
        )
        rows[:size] = drawn = drawn.reshape(exact.shape)
        sums[:size] = _times_c(np.concatenate([noisy[:first], drawn]))[first:]
    return rows, sums


def _times_c(x: np.ndarray) -> np.ndarray:
    """Return Cx, in float64."""
    padded = 2 ** (2 * len(x) - 1).bit_length()
    spectrum = np.fft.rfft(x.T, padded) * np.fft.rfft(matrix_coefficients(len(x)), padded)
    return np.fft.irfft(spectrum, padded).T[: len(x)]


# Range sums, by either structure.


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
    return range_sum(release.sums, release.cells, start, stop)


def _tree_noise(cells: int, budget: Budget, noise: str | None) -> tuple[SumNoise, Guarantee | None]:
    """Return the noise on a tree's nodes, and its guarantee."""
    return share_budget(noise or "laplace", budget, np.ones(()), len(level_sizes(cells)))


def _matrix_noise(
    cells: int, budget: Budget, noise: str | None
) -> tuple[SumNoise, Guarantee | None]:
    """Return the matrix mechanism's noise z, and its guarantee."""
    if noise not in (None, "gaussian"):
        raise InputError(f"the matrix mechanism takes Gaussian noise only, got noise={noise}")
    bound = 2 * budget.group * matrix_gain(cells)
    std, guarantee = calibrate(bound, *budget[:2], unit=budget.unit)
    return SumNoise(np.asarray(std), None), guarantee


_NOISES = {"tree": _tree_noise, "matrix": _matrix_noise}


@jax.jit
def _build(
    layout: Static, bound: ArrayLike, noise: SumNoise, key: jax.Array, data: object
) -> Ranges:
    """Release the noisy tree or prefix sums of `(cell, weight)`."""
    (cells, is_tree), (cell, weight), sizes = layout.value, as_pair(data, "(cell, weight)"), Sizes()
    cell, weight = sizes.check("cell", cell, "N"), sizes.check("weight", weight, "N")
    if not jnp.issubdtype(cell.dtype, jnp.integer):
        raise InputError(f"cells must be whole numbers, got {cell.dtype}")
    step = step_for_sum(len(cell))
    steps = to_grid(clip_value(as_float(weight) / bound, 1.0), step)
    leaves = jnp.zeros(cells, jnp.int32).at[jnp.clip(cell.astype(int), 0, cells - 1)].add(steps)
    if is_tree:
        sums = noise.add(key, build_tree(leaves), step)
    elif is_strong(key):
        unused = jnp.zeros(cells, jnp.float32)
        _, sums = exact_prefix_sums(key, leaves, unused, 0, cells, step, noise.scale)
        sums = jnp.pad(mark_exact(sums, key, noise.scale, leaves), (1, 0))
    else:
        exact = from_grid(jnp.cumsum(leaves, dtype=jnp.int32), step)
        sums = jnp.pad(with_noise(exact, prefix_noise(key, (cells,)), noise.scale), (1, 0))
    return Ranges(sums * bound, cells, is_tree)
