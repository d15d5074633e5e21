"""The gates of many centres in one pass over a large, wide bank.

A memory is added once for each team of centres, to the bin that its verdicts name, and a gate's sum
is that of half the bins. Each centre is first rounded to whole steps. Its gate is then that of
`gate`: the same members, and each offset rounded to the nearest step and summed exactly.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpjax.memory.gate import (
    BLOCK,
    ROUNDOFF,
    Gate,
    as_lengths,
    nearest_whole,
    squared_distances,
    step_of,
)
from dpjax.privacy import exact_sum
from dpjax.privacy.arrays import einsum
from dpjax.privacy.exact_sum import sums_of

SPAN = 4 * BLOCK  # rows in a product: enough that handing it to other threads pays
_CROWD = 28  # teams in a pass, so that their bins stay in the cache


def pays(N: int, D: int, M: int, T: int) -> bool:
    """Whether it is faster than a pass for each query, by enough to make up for its compiling."""
    return N >= SPAN and D >= 16 and M >= 4 * TEAM and N * D * M * T >= 2**30


def shared_gates(bank: jax.Array, near: jax.Array, r: jax.Array) -> Callable[[jax.Array], Gate]:
    """From centres to their gates, in a bank of at least SPAN rows. It is fastest `near` these."""
    origin, step = jnp.nan_to_num(jnp.median(near, 0)), step_of(r)
    scale = 1 / step

    def survey(first: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The last span reaches back, and leaves out the rows of the one before."""
        start = jnp.minimum(first, len(bank) - SPAN)
        squares = jnp.square(_rows(bank, start, SPAN) - origin).sum(1)
        return start, jnp.where(start + jnp.arange(SPAN) >= first, squares, jnp.nan)

    spans = jax.lax.map(survey, jnp.arange(0, len(bank), SPAN, dtype=jnp.int32))

    def one_pass(teams: jax.Array) -> Gate:
        aim, columns, own = prepare_centres(teams - origin, r), teams.T, _whole_steps(teams * scale)

        def add_span(carry: Any, span: tuple[jax.Array, jax.Array]) -> Any:
            start, squares = span
            rows = _rows(bank, start, SPAN)
            marks, steps = sift(rows - origin, squares, aim), _whole_steps(rows * scale)

            def block(first: jax.Array) -> tuple[jax.Array, jax.Array]:
                part = jax.lax.dynamic_slice_in_dim(marks, first, BLOCK, 1)
                verdicts = settle(part, bank, start + first, columns, r)
                return verdicts, _sums(verdicts, _rows(steps, first, BLOCK))

            verdicts, sums = jax.lax.map(block, jnp.arange(0, SPAN, BLOCK, dtype=jnp.int32))
            counts = jax.vmap(_counts)(verdicts)
            # Both may wrap round. Their difference, the sum of a block's offsets, cannot.
            offsets = sums - counts[..., None] * own
            total = jax.lax.scan(lambda x, y: (exact_sum.add(x, y), None), carry[1], offsets)[0]
            return (carry[0] + _total(jnp.unstack(counts)), total), None

        empty = jnp.zeros_like(own[:, 0]), exact_sum.zeros(own.shape)
        count, total = jax.lax.scan(add_span, empty, spans)[0]
        return Gate(count, as_lengths(total, step), count)

    def gates(centres: jax.Array) -> Gate:
        (M, D), passes = centres.shape, -(-len(centres) // (_CROWD * TEAM))
        padded = jnp.pad(on_grid(centres, step), ((0, -M % (passes * TEAM)), (0, 0)), "edge")
        found = jax.lax.map(one_pass, padded.reshape(passes, -1, D))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:M], found)

    return gates


def on_grid(points: jax.Array, step: jax.Array) -> jax.Array:
    """The nearest whole steps. A number too large to count them in is on the grid already."""
    rounded = jnp.round(points * (1 / step)) * step
    return jnp.where(jnp.isfinite(rounded), rounded, points)


def _rows(array: jax.Array, start: jax.Array, size: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(array, start, size, allow_negative_indices=False)


def _whole_steps(steps: jax.Array) -> jax.Array:
    """The nearest whole numbers, modulo 2³². Every operation before the rounding is exact."""
    steps = jnp.clip(steps, -(2.0**100), 2.0**100)  # from there on, any float is 0 modulo 2³²
    high = jnp.round(steps * 2.0**-16)
    low = nearest_whole(steps - high * 2.0**16)
    return low + (nearest_whole(high - jnp.round(high * 2.0**-16) * 2.0**16) << 16)


def _counts(verdicts: jax.Array) -> jax.Array:
    """Each gate's members in a block. Three counts share an int32, with ten bits each."""
    spread = [(verdicts >> i & 7) * 0x40201 & 0x100401 for i in range(0, TEAM, 3)]
    totals = jax.vmap(sums_of)(spread)
    return jnp.concatenate([total >> place & 1023 for total in totals for place in (0, 10, 20)])


def _sums(verdicts: jax.Array, steps: jax.Array) -> jax.Array:
    """Each gate's sum of a block's `steps`."""
    teams, D, side = len(verdicts), steps.shape[1], 2 ** (TEAM // 2)
    places = verdicts + (jnp.arange(teams, dtype=jnp.int32) << TEAM)[:, None]

    def add(bins: jax.Array, at: jax.Array) -> tuple[jax.Array, None]:
        return bins.at[at].add(steps, mode="promise_in_bounds", wrap_negative_indices=False), None

    bins = jax.lax.scan(add, jnp.zeros((teams << TEAM, D), jnp.int32), places)[0]
    # As a square, a bin's low bits are its column and its high bits its row.
    square = bins.reshape(teams, side, side, D)
    lines = (_total(jnp.unstack(square, axis=axis)) for axis in (1, 2))
    halves = [
        _total([line[:, k] for k in range(side) if k >> bit & 1])
        for line in lines
        for bit in range(TEAM // 2)
    ]
    return jnp.concatenate(halves)


def _total(terms: Sequence[jax.Array]) -> jax.Array:
    """Term by term, which vectorises on a CPU where a reduction does not."""
    return functools.reduce(jnp.add, terms)


# Who is in each of many gates: the direct routine's verdicts, at the price of a matrix product.
#
# The product settles a pair only if it is further from the edge than both routines can round. The
# direct routine takes the rest. So a verdict still depends on the memory and the centre alone.
#
# Centres come in teams. Bit i of team t's number is the verdict for centre i·teams + t.


TEAM = 6
_ALL = 2**TEAM - 1
_FAR = 1e37  # a squared length past which the product could overflow


class Centres(NamedTuple):
    """The centres y, as the product needs them. ‖y‖² − r² is between `least` and `most`."""

    factors: jax.Array
    least: jax.Array
    most: jax.Array


def prepare_centres(centres: jax.Array, r: jax.Array) -> Centres:
    """For whole teams of centres, less an origin that is near them."""
    D = centres.shape[1]
    squares = _usable(jnp.square(centres).sum(1)).reshape(TEAM, -1, 1)
    doubt = _slack(D) * squares + _slack(D / 2) * r * r
    return Centres(-2 * centres, squares - r * r - doubt, squares - r * r + doubt)


def sift(rows: jax.Array, squares: jax.Array, aim: Centres) -> jax.Array:
    """(teams, rows), with a bit for "surely inside" and, TEAM places up, one for "surely outside".

    The rows are less the same origin. One whose square is NaN is outside every gate.
    """
    products = einsum("md,nd->mn", aim.factors, rows).reshape(TEAM, -1, len(rows))
    least, most = (_usable(squares) * (1 + side * _slack(rows.shape[1])) for side in (-1, 1))
    marks = sum(
        jnp.where(products[i] + aim.most[i] < -most, jnp.int32(1 << i), 0)
        + jnp.where(products[i] + aim.least[i] > -least, jnp.int32(1 << TEAM + i), 0)
        for i in range(TEAM)
    )
    return jnp.where(jnp.isnan(squares), _ALL << TEAM, marks)


def settle(
    marks: jax.Array, bank: jax.Array, start: jax.Array, columns: jax.Array, r: jax.Array
) -> jax.Array:
    """The verdicts on the marked rows, from `start` on. `columns` has the centres themselves."""
    size = marks.shape[1]
    sure = jax.lax.reduce(marks | marks >> TEAM, jnp.int32(_ALL), jax.lax.bitwise_and, (0,))
    unsure = jnp.where(sure == _ALL, size, jnp.arange(size, dtype=jnp.int32))

    def directly(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        verdicts, row = carry
        inside = (squared_distances(columns, bank[start + row]) <= r * r).reshape(TEAM, -1)
        bits = sum(inside[i].astype(jnp.int32) << i for i in range(TEAM))
        verdicts = jax.lax.dynamic_update_index_in_dim(verdicts, bits, row, 1)
        return verdicts, jnp.where(unsure > row, unsure, size).min()

    first = marks & _ALL, unsure.min()
    return jax.lax.while_loop(lambda carry: carry[1] < size, directly, first)[0]


def _slack(D: float) -> float:
    """Covers the rounding, as a share of S = ‖x‖² + ‖y‖².

    In roundoffs, moving the origin costs 4S, the squares D·S, the product D·S, and the sums here
    under 8(S + r²). At the edge, the direct routine costs (D + 3)·r².
    """
    return 1.01 * (2 * D + 16) * ROUNDOFF


def _usable(squares: jax.Array) -> jax.Array:
    """NaN is neither surely inside nor surely outside."""
    return jnp.where(squares < _FAR, squares, jnp.nan)
