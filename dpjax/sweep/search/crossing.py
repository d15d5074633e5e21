"""Where a noisy, falling curve crosses a level, from its values at few points of a lattice.

The interval holds the x at which Student's test cannot tell the mean from the level. Its ends and
the estimate are each bracketed between neighbours on the lattice, and then interpolated.
"""

import math
from collections.abc import Generator, Sequence
from typing import NamedTuple

_STRIDE = 4.0  # the ratio between points until the level is bracketed


class Crossing(NamedTuple):
    """`value` is inf if the lattice ends before the level. `low` is 0 if it starts after it."""

    value: float
    low: float
    high: float
    rises: bool  # somewhere, beyond doubt: the curve is not monotone


Seen = dict[int, tuple[float, float]]  # by index: the mean, and half its interval's width


def lattice(low: float, high: float, resolution: float, whole: bool) -> list[float]:
    """Return the values to try: powers of one ratio, so that other ranges share them."""
    step = math.log1p(resolution)
    digits = max(3, math.ceil(-math.log10(resolution)) + 2)
    powers = range(math.ceil(math.log(low) / step), math.floor(math.log(high) / step) + 1)
    inner = (float(f"{math.exp(k * step):.{digits}g}") for k in powers)
    values = {round(x) if whole else x for x in (low, *inner, high)}
    return sorted(x for x in values if low <= x <= high)


def crossing(
    xs: Sequence[float], start: float, level: float
) -> Generator[float, tuple[float, float], Crossing]:
    """Find where a noisy, falling curve crosses a level, from its values at few of `xs`.

    It yields an x, and is sent the mean there with its half width. The interval holds the x at
    which Student's test cannot tell the mean from the level. Its ends and the estimate are each
    bracketed between neighbours in `xs`, and then interpolated.
    """
    seen: Seen = {}
    first = _nearest(xs, start)
    seen[first] = yield xs[first]
    for side in (0, -1, 1):
        for step in range(len(xs)):
            left, right = _bracket(seen, level, side, len(xs))
            if right - left == 1:
                break
            at = _next(xs, seen, level, side, left, right, halve=step % 3 == 2)
            seen[at] = yield xs[at]
    brackets = [_bracket(seen, level, side, len(xs)) for side in (0, -1, 1)]
    value, low, high = (
        _between(xs, seen, level, side, *ends)
        for side, ends in zip((0, -1, 1), brackets, strict=True)
    )
    left, right = brackets[1][0], brackets[2][1]
    if right - left == 1 and 0 <= left < right < len(xs):  # finer than the lattice can show
        low, high = math.nextafter(xs[left], math.inf), xs[right]
    bands = [(mean - half, mean + half) for _, (mean, half) in sorted(seen.items())]
    rises = any(
        top < level < bottom for i, (_, top) in enumerate(bands) for bottom, _ in bands[i + 1 :]
    )
    return Crossing(max(min(max(value, low), high), xs[0]), low, max(high, xs[0]), rises)


def _height(seen: Seen, at: int, side: int) -> float:
    mean, half = seen[at]
    return mean + side * half if math.isfinite(mean + half) else math.inf


def _bracket(seen: Seen, level: float, side: int, size: int) -> tuple[int, int]:
    """Return the seen points on either side of the level. An interval takes the outermost."""
    above = [at for at in seen if _height(seen, at, side) > level]
    if side > 0:
        left = max(above, default=-1)
        return left, min((at for at in seen if at > left), default=size)
    right = min(seen.keys() - above, default=size)
    return max((at for at in seen if at < right), default=-1), right


def _next(
    xs: Sequence[float], seen: Seen, level: float, side: int, left: int, right: int, halve: bool
) -> int:
    if left < 0:
        guess = xs[right] / _STRIDE
    elif right == len(xs):
        guess = xs[left] * _STRIDE
    elif halve:  # interpolation alone can creep
        guess = math.sqrt(xs[left] * xs[right])
    else:
        guess = _between(xs, seen, level, side, left, right)
    return min(max(_nearest(xs, guess), left + 1), right - 1)


def _between(
    xs: Sequence[float], seen: Seen, level: float, side: int, left: int, right: int
) -> float:
    """Interpolate the crossing between two points, as if the curve were a power of x."""
    if left < 0 or right == len(xs):
        return 0 if left < 0 else math.inf
    heights = [_height(seen, left, side), level, _height(seen, right, side)]
    above, at, below = map(math.log, heights) if min(heights) > 0 else heights
    share = (above - at) / (above - below) if math.isfinite(above) else 0.5
    return float(xs[left] * (xs[right] / xs[left]) ** share)


def _nearest(xs: Sequence[float], x: float) -> int:
    return min(range(len(xs)), key=lambda at: abs(math.log(xs[at] / x)))
