"""The gate: the memories within r of a point, counted and summed exactly.

Each offset x − y is rounded to a whole number of steps of at most 2⁻²⁰·r, and those add up without
rounding. So one memory can never change what the others contribute.

Distances are taken directly. The matrix-product form cancels, so that its error grows with the
distance from the origin and no margin could cover it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.privacy import exact_sum
from dpjax.privacy.exact_sum import Split, sums_of

MOST_MEMORIES, MOST_DIMENSIONS = 2**27, 2**16  # beyond these the sums are no longer exact
ROUNDOFF = 2.0**-24
_ROUNDER = np.float32(1.5 * 2**23)  # adding it leaves the nearest whole number in the last bits


class Gate(NamedTuple):
    size: jax.Array
    total: Split  # Σ (x − centre)
    outer: jax.Array  # the count within r + margin

    @property
    def shift(self) -> jax.Array:
        """Φ(centre) − centre."""
        high, low = self.total
        return (high + low) / jnp.maximum(self.size, 1).astype(high.dtype)


def reach_factor(D: int) -> float:
    """An offset in the gate is, with its rounding, at most this times r long."""
    return 1 + (D + 8 + 8 * math.sqrt(D)) * ROUNDOFF


def gate(
    blocks: jax.Array, centre: jax.Array, r: ArrayLike, margin: ArrayLike | None = None
) -> Gate:
    """The closed ball of radius r − margin. A row that is not finite is in no gate."""
    r = jnp.asarray(r, centre.dtype)
    step = step_of(r)
    radii = [r] if margin is None else [r - margin, r + margin]
    limits = [jnp.where(radius >= 0, radius * radius, -1) for radius in radii]

    def add(carry: Any, block: jax.Array) -> Any:
        squares = squared_distances(block, centre)
        inside = [squares <= limit for limit in limits]

        def whole_steps(offset: jax.Array) -> jax.Array:
            return jnp.where(inside[0], nearest_whole(offset * (1 / step)), 0)

        steps, counts = offset_sums(
            block, centre, whole_steps, [mask.astype(jnp.int32) for mask in inside]
        )
        count, outer, total = carry
        return (count + counts[0], outer + counts[-1], exact_sum.add(total, steps)), None

    zero, zeros = jnp.int32(0), exact_sum.zeros(centre.shape)
    count, outer, total = jax.lax.scan(add, (zero, zero, zeros), blocks)[0]
    return Gate(count, as_lengths(total, step), outer)


def step_of(r: jax.Array) -> jax.Array:
    """The power of two that offsets are rounded to."""
    return exact_sum.grid_step(jnp.asarray(r), 21)


def nearest_whole(numbers: jax.Array) -> jax.Array:
    """As int32, for numbers within ±2²². Unlike a cast, it vectorises on a CPU."""
    return (numbers.astype(jnp.float32) + _ROUNDER).view(jnp.int32) - _ROUNDER.view(np.int32)


def as_lengths(total: exact_sum.Total, step: jax.Array) -> Split:
    """Return a total of steps as two floats, which hold it exactly up to `MOST_MEMORIES`."""
    high, middle, low = exact_sum.as_floats(total, step.dtype)
    return (high + middle) * step, low * step


BLOCK = 1008  # rows; as many as add up in an int32 at 2²¹ steps each
_NARROW = 32  # up to this D, one loop over the rows does everything, and nothing is stored
_GROUP = 16


def in_blocks(bank: jax.Array) -> jax.Array:
    """(N, D) as (blocks, D, rows), padded with NaN rows, which are in no gate."""
    N, D = bank.shape
    blocks = -(-N // BLOCK)
    rows = -(-N // (8 * blocks)) * 8
    padded = jnp.pad(bank, ((0, blocks * rows - N), (0, 0)), constant_values=jnp.nan)
    return padded.reshape(blocks, rows, D).swapaxes(1, 2)


def working_size(D: int) -> int:
    """The numbers held for each centre during a pass."""
    return D if D <= _NARROW else D + BLOCK


def squared_distances(block: jax.Array, centre: jax.Array) -> jax.Array:
    def add(total: jax.Array, part: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return sum((x * x for x in _offsets(*part)), total), None

    zero = jnp.zeros(block.shape[1], block.dtype)
    if len(centre) <= _NARROW:
        return add(zero, (block, centre))[0]
    return jax.lax.scan(add, zero, _groups(block, centre))[0]


def offset_sums(
    block: jax.Array,
    centre: jax.Array,
    term: Callable[[jax.Array], jax.Array],
    others: Sequence[jax.Array],
) -> tuple[jax.Array, list[jax.Array]]:
    """Over the rows: the sum of `term(x − centre)` for each coordinate, and of each of `others`."""
    D = len(centre)
    if D <= _NARROW:
        totals = sums_of([*map(term, _offsets(block, centre)), *others])
        return jnp.stack(totals[:D]), totals[D:]
    parts = jax.lax.map(
        lambda part: jnp.stack(sums_of([*map(term, _offsets(*part))])), _groups(block, centre)
    )
    return parts.reshape(-1)[:D], sums_of(others)


def _offsets(block: jax.Array, centre: jax.Array) -> list[jax.Array]:
    return [block[i] - centre[i] for i in range(len(centre))]


def _groups(block: jax.Array, centre: jax.Array) -> tuple[jax.Array, jax.Array]:
    spare = -len(centre) % _GROUP
    padded = jnp.pad(block, ((0, spare), (0, 0))).reshape(-1, _GROUP, block.shape[1])
    return padded, jnp.pad(centre, (0, spare)).reshape(-1, _GROUP)
