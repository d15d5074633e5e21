"""Exact draws of the discrete Gaussian and the discrete Laplace (arXiv 2004.00010), off centre.

An integer y has the weight exp(−γ(|y − f|)), for a real centre f. Both laws use one rejection
sampler. It proposes a side, a band k with chance 2^−(k+1), and a place among that band's w
integers. It accepts with chance 2^k·exp(−γ), and w is wide enough to keep that below 1.

float64 decides nearly every case, with a margin far above its rounding. The others are settled with
fractions and more bits, so the law is exact and its tails do not end.
"""

import decimal
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from dpjax.privacy import audit_keys
from dpjax.privacy.secure_keys import stream

CHUNK = 2**15  # draws for one key at a time, which stay in the processor's cache
_GRID_BITS = 20  # the noise's scale is 2¹⁹ to 2²⁰ steps
ROUND_UP = 1 + 2.0**-23  # in case a scale was rounded down to a float32


class Law(NamedTuple):
    """A distribution on the integers, as the rejection sampler needs it."""

    name: str
    exponent: Callable[[Any, Any], Any]  # γ, of a distance and the parameter
    width: Callable[[Any], Any]  # a w with γ(k·w) ≥ k·ln 2 for every k
    parameter: Callable[[Any], Any]  # at which it is as private as real noise of a given scale


# docs/privacy.md derives the 16 (17 covers this sum's rounding) and the 1.
GAUSSIAN = Law(
    "gaussian", lambda x, v: x * x / (2 * v), lambda v: 1.18 * np.sqrt(v), lambda s: s * s + 17
)
LAPLACE = Law("laplace", lambda x, t: x / t, lambda t: 0.7 * t, lambda s: s + 1)


def add(
    law: Law,
    seeds: Sequence[bytes],
    values: np.ndarray,
    scales: np.ndarray,
    grids: np.ndarray | None = None,
    site: str = "",
) -> np.ndarray:
    """Return noisy multiples of a public step, for float64 `values` with one row for each seed.

    The step is about 2⁻²⁰ of `grids`, which are by default the scales. `site` names the line that
    asked, for an audit.
    """
    if seeds and (listener := audit_keys.listener_of(seeds[0])):
        smooth = grids is not None and not np.array_equal(grids, scales, equal_nan=True)
        names = map(audit_keys.name_of, seeds)
        rows = zip(names, values, scales, strict=True)
        return np.array([listener.noise(n, law.name, v, s, site, smooth) for n, v, s in rows])
    scales, grids = map(_once_if_equal, (scales, scales if grids is None else grids))
    usable = np.isfinite(scales) & (scales != 0)
    scale, grid = (np.where(usable, np.abs(x), 1) * ROUND_UP for x in (scales, grids))
    step = np.ldexp(1.0, np.frexp(grid)[1] - _GRID_BITS)  # a power of two divides exactly
    with np.errstate(over="ignore", invalid="ignore"):
        in_steps = np.abs(values) / step
        whole = np.floor(in_steps)
        parameters = np.broadcast_to(law.parameter(scale / step), values.shape)
        noise = sample(law, seeds, np.fmax(in_steps - whole, 0), parameters)  # NaN becomes 0
        # The sum is rounded once, from its exact value. Adding zero hides the sign of a zero.
        noisy = np.copysign(step, values) * (whole + noise) + 0.0
        return np.where(usable, noisy, values + scales)


def _once_if_equal(x: np.ndarray) -> np.ndarray:
    """Return an array that broadcasts to `x`: one number if all are equal, as scales mostly are."""
    first = x[(slice(1),) * x.ndim]
    return first if (x == first).all() else x


def sample(
    law: Law, seeds: Sequence[bytes], centres: np.ndarray, parameters: np.ndarray, bits: int = 31
) -> np.ndarray:
    """Draw an integer for each centre in [0, 1). A row's draws depend on no other row's seed.

    `parameters` are variances for the Gaussian and scales for the Laplace. Fewer `bits` give the
    same law, and send more cases to the fractions.
    """
    drawn = np.empty(centres.shape, np.int64)
    for first in range(0, centres.shape[1], CHUNK):
        part = np.s_[:, first : first + CHUNK]
        own = [stream(seed, ("chunk", first), 32) for seed in seeds]
        drawn[part] = _rejection(law, own, centres[part], parameters[part], bits)
    return drawn


def _rejection(
    law: Law, seeds: list[bytes], centres: np.ndarray, parameters: np.ndarray, bits: int
) -> np.ndarray:
    """Draw the integers of one chunk, proposing again for those that were rejected."""
    size, drawn, todo = centres.shape[1], np.empty(centres.size, np.int64), np.arange(centres.size)
    centre, parameter = centres.ravel(), _once_if_equal(parameters).ravel()
    width = np.ceil(law.width(parameter))
    word = np.dtype("<u4" if width.max(initial=0) < 2**29 else "<u8")
    width, spare = width.astype(word), 8 * word.itemsize - bits
    for attempt in itertools.count():
        if not len(todo):
            break
        counts = np.diff(np.searchsorted(todo, size * np.arange(len(seeds) + 1))).tolist()
        raw = (stream(seeds[i], attempt, 3 * word.itemsize * n) for i, n in enumerate(counts) if n)
        first, second, third = np.frombuffer(b"".join(raw), word).reshape(-1, 3).T
        right, uniform = (first & 1).astype(np.int64), (third >> spare).astype(float)
        band = bits - np.frexp((first >> spare).astype(float))[1].astype(np.int64)
        place = second - second // width * width  # faster than %
        fair = second - place <= -width  # the last, partial run of places is left out
        away = band * width.astype(np.int64) + place.astype(np.int64)
        distance = away + np.abs(right - centre)
        chance = np.exp((band + bits) * math.log(2) - law.exponent(distance, parameter))
        accepted = uniform + 2 <= chance
        for i in np.flatnonzero((band == bits) | (~accepted & (uniform - 1 < chance))):
            more = more_bits(seeds[todo[i] // size], (attempt, int(todo[i] % size)))
            k = int(band[i])
            if k == bits:
                k += sum(1 for _ in itertools.takewhile(bool, more))
            own = i if len(parameter) > 1 else 0
            away[i] = k * int(width[own]) + int(place[i])
            offset = 1 - Fraction(centre[i]) if right[i] else Fraction(centre[i])
            exponent = law.exponent(int(away[i]) + offset, Fraction(parameter[own]))
            accepted[i] = is_below(int(uniform[i]), bits, more, 2**k, exponent)
        drawn[todo] = (2 * right - 1) * away + right
        again = np.flatnonzero(~(accepted & fair))
        todo, centre = todo[again], centre[again]
        if len(parameter) > 1:
            parameter, width = parameter[again], width[again]
    return drawn.reshape(centres.shape)


def more_bits(seed: bytes, place: tuple[int, int]) -> Iterator[int]:
    """Return an endless run of random bits, for a draw that float64 cannot settle."""
    return (stream(seed, (*place, i), 1)[0] & 1 for i in itertools.count())


def is_below(
    top: int, bits: int, more: Iterator[int], factor: Fraction | int, exponent: Fraction
) -> bool:
    """Say whether a uniform that starts with the bits of `top` is below factor·exp(−exponent)."""
    while True:
        digits = top.bit_length() + 10
        context = decimal.Context(prec=digits + 10, Emin=decimal.MIN_EMIN)
        # decimal's exp is correctly rounded.
        power = context.exp(context.divide(-exponent.numerator, exponent.denominator))
        chance = Fraction(power) * factor * 2**bits
        error = chance * (exponent + 1) / 10**digits
        if top + 1 <= chance - error or top >= chance + error:
            return top < chance
        top, bits = 2 * top + next(more), bits + 1
