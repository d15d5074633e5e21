"""The gate: the memories within r of a point, counted and summed exactly.

Each offset x − y is rounded to a whole number of steps of at most 2⁻²⁰·r, and those add up without
rounding. So one memory can never change what the others contribute.

Distances are taken directly. The matrix-product form cancels, so that its error grows with the
distance from the origin and no margin could cover it.

A CPU takes one block of the bank at a time, which stays in its cache. An accelerator takes as many
as its memory allows, since each small kernel would cost it a launch.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.privacy import exact_sum
from dpjax.privacy.exact_sum import Split, Total, sums_of

MOST_MEMORIES, MOST_DIMENSIONS = 2**27, 2**16  # beyond these the sums are no longer exact
ROUNDOFF = 2.0**-24
_BLOCK = 1008  # rows; as many as add up in an int32 at 2²¹ steps each
_NARROW = 32  # up to this D, one loop over the rows does everything, and nothing is stored
_GROUP = 16  # coordinates that a CPU takes at a time, in a wider bank
_ACCELERATOR_NUMBERS = 2**27  # that an accelerator holds for all centres together
_ROUNDER = np.float32(1.5 * 2**23)  # adding it leaves the nearest whole number in the last bits

_Tally = tuple[jax.Array, Total]  # the count within each radius, and the first's sum of steps


class Gate(NamedTuple):
    """The count and the sum of the memories near a centre."""

    size: jax.Array
    total: Split  # Σ (x − centre)
    outer: jax.Array  # the count within r + margin

    @property
    def shift(self) -> jax.Array:
        """Φ(centre) − centre."""
        high, low = self.total
        return (high + low) / jnp.maximum(self.size, 1).astype(high.dtype)


def reach_factor(D: int) -> float:
    """Return the most that an offset in the gate can be over r, with its rounding."""
    return 1 + (D + 8 + 8 * math.sqrt(D)) * ROUNDOFF


def in_blocks(bank: jax.Array, centres: int = 1) -> jax.Array:
    """Return the bank as (passes, blocks, D, rows), padded with NaN rows, which are in no gate.

    A pass is what an accelerator can hold when it finds the gates of this many centres at once.
    """
    N, D = bank.shape
    needed = -(-N // _BLOCK)
    passes = -(-needed // max(1, _ACCELERATOR_NUMBERS // (centres * (_BLOCK + D))))
    blocks = passes * -(-needed // passes)
    rows = -(-N // (8 * blocks)) * 8
    padded = jnp.pad(bank, ((0, blocks * rows - N), (0, 0)), constant_values=jnp.nan)
    # With the passes split off first, a CPU would copy the bank twice.
    return padded.reshape(blocks, rows, D).swapaxes(1, 2).reshape(passes, -1, D, rows)


def working_size(D: int) -> int:
    """Return how many numbers a CPU holds for each centre while it reads a block."""
    return D if D <= _NARROW else D + _BLOCK


def gate(
    blocks: jax.Array, centre: jax.Array, r: ArrayLike, margin: ArrayLike | None = None
) -> Gate:
    """Return the gate of the closed ball of radius r − margin. No row with a NaN is in it."""
    r = jnp.asarray(r, centre.dtype)
    step = exact_sum.grid_step(r, 21)
    radii = [r] if margin is None else [r - margin, r + margin]
    limits = [jnp.where(radius >= 0, radius * radius, -1) for radius in radii]
    counts, total = jax.lax.platform_dependent(
        blocks, centre, limits, 1 / step, cpu=tally_by_block, default=tally_by_pass
    )
    # Two floats hold the total exactly, up to `MOST_MEMORIES`.
    high, middle, low = exact_sum.as_floats(total, step.dtype)
    return Gate(counts[0], ((high + middle) * step, low * step), counts[-1])


def tally_by_pass(
    blocks: jax.Array, centre: jax.Array, limits: list[jax.Array], scale: jax.Array
) -> _Tally:
    """Count and sum a gate in a few large kernels. `limits` are the squared radii."""

    def add(tally: _Tally, many: jax.Array) -> tuple[_Tally, None]:
        offsets = many - centre[:, None]
        # The counts and the sums must read the same distances, however the compiler fuses them.
        squares = jax.lax.optimization_barrier(jnp.square(offsets).sum(1))
        counts = jnp.stack([jnp.sum(squares <= limit, dtype=jnp.int32) for limit in limits])
        steps = jnp.where(squares[:, None] <= limits[0], _nearest_whole(offsets * scale), 0)
        each = exact_sum.add(exact_sum.zeros(steps.shape[:2]), steps.sum(2, dtype=jnp.int32))
        high, low = exact_sum.exact_sum(each.low)
        total = Total(high + each.high.sum(0, dtype=jnp.int32), low)
        return (tally[0] + counts, exact_sum.add_totals(tally[1], total)), None

    empty = jnp.zeros(len(limits), jnp.int32), exact_sum.zeros(centre.shape)
    return jax.lax.scan(add, empty, blocks)[0]


def tally_by_block(
    blocks: jax.Array, centre: jax.Array, limits: list[jax.Array], scale: jax.Array
) -> _Tally:
    """Count and sum a gate one block at a time. `limits` are the squared radii."""

    def add(tally: _Tally, block: jax.Array) -> tuple[_Tally, None]:
        squares = _squared_distances(block, centre)
        inside = [squares <= limit for limit in limits]

        def whole_steps(offset: jax.Array) -> jax.Array:
            return jnp.where(inside[0], _nearest_whole(offset * scale), 0)

        steps, counts = _offset_sums(block, centre, whole_steps, inside)
        return (tally[0] + jnp.stack(counts), exact_sum.add(tally[1], steps)), None

    empty = jnp.zeros(len(limits), jnp.int32), exact_sum.zeros(centre.shape)
    return jax.lax.scan(add, empty, blocks.reshape(-1, *blocks.shape[2:]))[0]


def _nearest_whole(numbers: jax.Array) -> jax.Array:
    """Round numbers within ±2²² to int32. Unlike a cast, this vectorises on a CPU."""
    return (numbers.astype(jnp.float32) + _ROUNDER).view(jnp.int32) - _ROUNDER.view(np.int32)


def _squared_distances(block: jax.Array, centre: jax.Array) -> jax.Array:
    """Return the squared distance from the centre to each row of a block."""

    def add(total: jax.Array, part: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return sum((x * x for x in _offsets(*part)), total), None

    zero = jnp.zeros(block.shape[1], block.dtype)
    if len(centre) <= _NARROW:
        return add(zero, (block, centre))[0]
    return jax.lax.scan(add, zero, _groups(block, centre))[0]


def _offset_sums(
    block: jax.Array,
    centre: jax.Array,
    term: Callable[[jax.Array], jax.Array],
    masks: list[jax.Array],
) -> tuple[jax.Array, list[jax.Array]]:
    """Return each coordinate's sum of `term(x − centre)` over the rows, and each mask's count."""
    D, members = len(centre), [mask.astype(jnp.int32) for mask in masks]
    if D <= _NARROW:
        totals = sums_of([*map(term, _offsets(block, centre)), *members])
        return jnp.stack(totals[:D]), totals[D:]
    parts = jax.lax.map(
        lambda part: jnp.stack(sums_of([*map(term, _offsets(*part))])), _groups(block, centre)
    )
    return parts.reshape(-1)[:D], sums_of(members)


def _offsets(block: jax.Array, centre: jax.Array) -> list[jax.Array]:
    """Return x − centre as one array for each coordinate."""
    return [block[i] - centre[i] for i in range(len(centre))]


def _groups(block: jax.Array, centre: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Cut the coordinates of a block and a centre into equal groups, padded with zeros."""
    spare = -len(centre) % _GROUP
    padded = jnp.pad(block, ((0, spare), (0, 0))).reshape(-1, _GROUP, block.shape[1])
    return padded, jnp.pad(centre, (0, spare)).reshape(-1, _GROUP)
