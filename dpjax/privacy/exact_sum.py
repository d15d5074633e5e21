"""Sums over records whose rounding cannot pass the sensitivity, on any device and without x64.

In a running float32 sum one record can change how every later one rounds: at N = 10⁵, a sum of
sensitivity 2 can move by 25. There are four ways round that:

- A `Total` adds whole numbers. It does not depend on their order, so one record moves it by its
  own term alone. Prefer it.
- `to_grid` makes whole numbers so coarse that all N add up in one int32. It serves trees and
  running sums, since a scatter or a cumulative sum cannot carry into a second word.
- A `Split` keeps a sum as two floats, so that the noise is added before they are rounded to one.
- `pairwise_sum` of `in_blocks` rounds, but a record shares a running sum with its block alone, so
  `rounding_allowance` covers it. It serves matrix products, which never form a record's own term.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from dpjax.errors import InputError
from dpjax.privacy.arrays import einsum

_LOW_BITS = 24  # float32 holds whole numbers up to 2²⁴
_BLOCK = 128  # this many terms below 2²⁴ add up within an int32

Split = tuple[jax.Array, jax.Array]  # a sum as a large part and a small one

_FLOAT_BLOCK = 128
_ROUNDOFF = 2.0**-24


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


def add_totals(first: Total, second: Total) -> Total:
    """Add two totals. The result's two words depend on the sum alone, and not on its terms."""
    return add(Total(first.high + second.high, first.low), second.low)


def from_int64(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the two words of a `Total`, for whole numbers on the host that are below 2⁵⁴."""
    high = (numbers + 2 ** (_LOW_BITS - 1)) >> _LOW_BITS
    return high, numbers - (high << _LOW_BITS)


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


def add_exactly(total: Split, term: jax.Array) -> Split:
    """Add a term by Knuth's two-sum: the second float collects what the first rounds away."""
    high, low = total
    rounded = high + term
    taken = rounded - high
    return rounded, low + ((high - (rounded - taken)) + (term - taken))


def grid_step(size: jax.Array, bits: int) -> jax.Array:
    """Return the power of two in which a positive float is from 2^(bits−1) to under 2^bits steps.

    It is the float without its fraction's bits. `jnp.ldexp` takes a power, which a GPU may round.
    """
    kind = jnp.finfo(size.dtype)
    word = jax.lax.bitcast_convert_type(size, jnp.dtype(f"uint{kind.bits}"))
    power = jax.lax.bitcast_convert_type(word >> kind.nmant << kind.nmant, size.dtype)
    return power * 2.0 ** (1 - bits)


def inverse_of_power(power: jax.Array) -> jax.Array:
    """Return one over a power of two, from its bits. A GPU's division may round."""
    kind = jnp.finfo(power.dtype)
    word = jax.lax.bitcast_convert_type(power, jnp.dtype(f"uint{kind.bits}"))
    twice_the_bias = word.dtype.type(2 * (kind.maxexp - 1) << kind.nmant)
    return jax.lax.bitcast_convert_type(twice_the_bias - word, power.dtype)


def step_for_sum(N: int) -> float:
    """Return the step of the finest grid on which N numbers within ±1 add up in an int32."""
    if N >= 2**30:
        raise InputError(f"at most {2**30 - 1:,} rows are supported, got {N:,}")
    return 2.0 ** -min(23, 30 - math.ceil(math.log2(N)))


def to_grid(x: jax.Array, step: float) -> jax.Array:
    """Return numbers within ±1 as whole steps."""
    return jnp.round(jnp.clip(x, -1, 1) / step).astype(jnp.int32)


def from_grid(steps: jax.Array, step: float) -> Split:
    """Return an int32 count of steps as two floats, neither of which is rounded."""
    low = steps & 0xFF
    return (steps - low).astype(jnp.float32) * step, low.astype(jnp.float32) * step


def rounding_allowance(N: int, later_operations: int = 0) -> float:
    """Return the factor on a sensitivity of twice a term's bound that covers float32 rounding.

    Between neighbours only one block and its path to the root differ. Their partial sums add up to
    under block²/2 and 3N bounds, and each rounds once. So does each later operation on the total.
    """
    return 1 + _ROUNDOFF * (min(N, _FLOAT_BLOCK) ** 2 + (4 + later_operations) * N)


def pairwise_sum(terms: jax.Array) -> jax.Array:
    """Add terms along the first axis in pairs, and return their sum."""
    while len(terms) > 1:
        half = (len(terms) + 1) // 2
        padding = [(0, len(terms) % 2)] + [(0, 0)] * (terms.ndim - 1)
        terms = terms[:half] + jnp.pad(terms[half:], padding)
    return terms[0]


def in_blocks(records: jax.Array) -> jax.Array:
    """Return records (N, width) as (blocks, width, block), padded with zero records."""
    size = min(len(records), _FLOAT_BLOCK)
    padded = jnp.pad(records, ((0, -len(records) % size), (0, 0)))
    return padded.reshape(-1, size, records.shape[1]).swapaxes(1, 2)


def sum_of_products(left: jax.Array, right: jax.Array) -> jax.Array:
    """Return Σ left·rightᵀ over the records, for two results of `in_blocks`."""
    return pairwise_sum(einsum("bin,bjn->bij", left, right))


def sums_of(terms: Sequence[jax.Array]) -> list[jax.Array]:
    """Return each term's sum along its first axis, by one reduction, which a CPU does far faster.

    Its order is the compiler's, so `rounding_allowance` does not cover it.
    """
    zeros = [term.dtype.type(0) for term in terms]
    return jax.lax.reduce(list(terms), zeros, lambda a, b: list(map(jnp.add, a, b)), (0,))
