"""The gates of many centres in one pass over a large, wide bank.

A memory is added once for each team of centres, to the bin that its verdicts name, and a gate's sum
is that of half the bins. Each centre is first rounded to whole steps. Its gate is then that of
`gate`: the same members, and each offset rounded to the nearest step and summed exactly.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from dpjax.memory import sieve
from dpjax.memory.blocks import BLOCK
from dpjax.memory.gate import Gate, as_lengths, nearest_whole, step_of
from dpjax.memory.sieve import TEAM
from dpjax.privacy import exact_sum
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
        aim, columns, own = sieve.aim_at(teams - origin, r), teams.T, _whole_steps(teams * scale)

        def add_span(carry: Any, span: tuple[jax.Array, jax.Array]) -> Any:
            start, squares = span
            rows = _rows(bank, start, SPAN)
            marks, steps = sieve.sift(rows - origin, squares, aim), _whole_steps(rows * scale)

            def block(first: jax.Array) -> tuple[jax.Array, jax.Array]:
                part = jax.lax.dynamic_slice_in_dim(marks, first, BLOCK, 1)
                verdicts = sieve.settle(part, bank, start + first, columns, r)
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
