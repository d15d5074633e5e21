"""Uniform numbers with endless digits, which make a sampler exact.

A sampler reads the first 53 bits of each, and decides in floating point where rounding cannot
change the outcome. In the rare other case it reads more bits, in interval arithmetic.
"""

import itertools
from collections.abc import Iterator, Sequence

import mpmath
import numpy as np
from mpmath.ctx_iv import MPIntervalContext, ivmpf

from dpjax.privacy.strong import stream

BITS = 53
_MORE_BYTES = 16


def leading_bits(seed: bytes, size: int) -> np.ndarray:
    """Return the first `BITS` bits of `size` uniform numbers, as whole numbers."""
    words = np.frombuffer(stream(seed, "leading", 8 * size), "<u8")
    return (words >> (64 - BITS)).astype(np.int64)


def narrowing(
    seed: bytes, leading: Sequence[int]
) -> Iterator[tuple[MPIntervalContext, list[ivmpf]]]:
    """Yield ever narrower intervals about the uniform numbers that start with these bits.

    Each list comes with an arithmetic that is precise enough for it, and rounds outwards.
    """
    arithmetic, known, bits = mpmath.MPIntervalContext(), list(leading), BITS
    for step in itertools.count():
        for i, start in enumerate(known):
            more = stream(seed, ("more", step, i), _MORE_BYTES)
            known[i] = start << 8 * _MORE_BYTES | int.from_bytes(more)
        bits += 8 * _MORE_BYTES
        arithmetic.prec = bits + 64
        yield arithmetic, [arithmetic.mpf([start, start + 1]) / 2**bits for start in known]


def rounding_error(dimensions: int, dtype: type[np.floating] = np.float64) -> float:
    """Bound the relative error of a sum of that many products, and of a few more operations."""
    return (dimensions + 16) * float(np.finfo(dtype).eps)
