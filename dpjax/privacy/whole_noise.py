"""Exact draws of the discrete Gaussian about zero, for many whole numbers at one scale.

With one centre and one scale, a table can propose values that are nearly all accepted. That is
several times faster than `discrete_noise`, whose law this is.

Sizes are cut into bands of w integers. A proposal is a sign, one of the table's slots, and a place
in that slot's band. A band has n slots, where n ≥ c·exp(−γ) at its start, so a size is accepted
with the chance c·exp(−γ)/n. One last slot goes on to the j-th later band with the chance 2^−j, so
the tails do not end.
"""

import itertools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from dpjax.privacy.discrete_noise import CHUNK, GAUSSIAN, ROUND_UP, is_below, more_bits
from dpjax.privacy.secure_keys import stream

_SLOTS = 2**16
_BANDS = 512  # with w > σ/32, c·exp(−γ) is far below 2^−j in the j-th later band


class Table(NamedTuple):
    """The proposals for one variance."""

    variance: float
    width: int  # w, a power of two
    height: int  # c
    slots: np.ndarray  # n, for each band, and 1 for all the later ones
    bands: np.ndarray  # for each slot


def whole_numbers(seed: bytes, shape: tuple[int, ...], scale: float) -> np.ndarray:
    """Return Gaussian noise to add to whole numbers, and never to floats, which would show."""
    if scale == 0:
        return np.zeros(shape, np.int64)
    table = make_table(GAUSSIAN.parameter(scale * ROUND_UP))
    return sample(table, seed, math.prod(shape)).reshape(shape)


def make_table(variance: float) -> Table:
    """Return the table for a variance below 2⁹⁶, with every slot in use."""
    width = 2 ** max(0, math.frexp(math.sqrt(variance))[1] - 5)
    weights = np.exp(-GAUSSIAN.exponent(np.arange(_BANDS) * float(width), variance))
    height = int((_SLOTS - 2 * _BANDS) / weights.sum())
    slots = np.append((height * weights * (1 + 1e-9)).astype(np.int64) + 1, 1)
    slots[0] += _SLOTS - slots.sum()
    return Table(variance, width, height, slots, np.repeat(np.arange(_BANDS + 1), slots))


def sample(table: Table, seed: bytes, size: int, bits: int = 31) -> np.ndarray:
    """Draw so many integers. Fewer `bits` give the same law, and send more cases to fractions."""
    drawn, done = np.empty(size, np.int64), 0
    for attempt in itertools.count():
        if done == size:
            break
        accepted = _propose(table, seed, attempt, min(CHUNK, size - done), bits)
        drawn[done : done + len(accepted)] = accepted
        done += len(accepted)
    return drawn


def _propose(table: Table, seed: bytes, attempt: int, size: int, bits: int) -> np.ndarray:
    """Make so many proposals, and return those that are accepted."""
    raw = stream(seed, ("proposals", attempt), 12 * size)
    words = np.frombuffer(raw, "<i8", size)  # from the top: a sign, a place and a slot
    uniform = np.frombuffer(raw, "<u4", offset=8 * size) >> (32 - bits)
    band = table.bands.take(words & (_SLOTS - 1))
    away = band * table.width + ((words >> 16) & (table.width - 1))
    chance = np.exp(-GAUSSIAN.exponent(away.astype(float), table.variance))
    chance *= (table.height * 2.0**bits / table.slots).take(band)
    accepted = uniform + 2.0 <= chance
    for i in np.flatnonzero((band == _BANDS) | (~accepted & (uniform - 1.0 < chance))):
        more = more_bits(seed, (attempt, int(i)))
        factor = Fraction(table.height, int(table.slots[band[i]]))
        if band[i] == _BANDS:
            further = sum(1 for _ in itertools.takewhile(bool, more))
            away[i] += further * table.width
            factor *= 2 ** (further + 1)
        exponent = GAUSSIAN.exponent(int(away[i]), Fraction(table.variance))
        accepted[i] = is_below(int(uniform[i]), bits, more, factor, exponent)
    sign = (words >> 63) | 1
    # Zero would otherwise be proposed twice as often, once with each sign.
    return (sign * away)[accepted & ((away > 0) | (sign > 0))]
