"""Sums of whole numbers that never round, on any device and without x64.

A float32 sum of many records rounds by more than one record adds, and differently for neighbours.
A sum of whole numbers does not depend on their order, so one record moves it by its own term alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_LOW_BITS = 24  # float32 holds whole numbers up to 2²⁴
_BLOCK = 128  # this many terms below 2²⁴ add up within an int32


class Total(NamedTuple):
    """The whole number high·2²⁴ + low, in two int32s, with low within ±2²³."""

    high: jax.Array
    low: jax.Array


def zeros(shape: tuple[int, ...]) -> Total:
    """Return an empty total."""
    return Total(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.int32))


def add(total: Total, term: jax.Array) -> Total:
    """Add any int32 to a total."""
    # A term is (term >> 24)·2²⁴ plus its last 24 bits, whatever its sign. So nothing overflows.
    low = total.low + (term & (2**_LOW_BITS - 1))
    carry = (low + 2 ** (_LOW_BITS - 1)) >> _LOW_BITS
    return Total(total.high + (term >> _LOW_BITS) + carry, low - (carry << _LOW_BITS))


def exact_sum(terms: jax.Array) -> Total:
    """Add up int32s that are below 2²⁴ in size, along the first axis."""
    shape = terms.shape[1:]
    high = jnp.zeros(shape, jnp.int32)
    while len(terms) > _BLOCK:
        padded = jnp.pad(terms, [(0, -len(terms) % _BLOCK)] + [(0, 0)] * len(shape))
        sums = padded.reshape(len(padded) // _BLOCK, _BLOCK, *shape).sum(1, dtype=jnp.int32)
        carries, terms = add(zeros(sums.shape), sums)
        high += carries.sum(0, dtype=jnp.int32)
    return add(Total(high, jnp.zeros_like(high)), terms.sum(0, dtype=jnp.int32))


def as_floats(total: Total, dtype: DTypeLike = jnp.float32) -> tuple[jax.Array, ...]:
    """Return floats that add up to the total, the largest first. None of them is rounded."""
    middle = total.high & 0xFF
    large = (part.astype(dtype) * 2.0**_LOW_BITS for part in (total.high - middle, middle))
    return (*large, total.low.astype(dtype))
