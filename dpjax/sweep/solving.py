"""`solve`: the least value of a key at which a metric's mean meets a target."""

import dataclasses
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpjax import settings
from dpjax.errors import InputError, count, positive, real, unknown
from dpjax.privacy.family import options_of
from dpjax.settings import Interval
from dpjax.sweep import search
from dpjax.sweep.grid import PREFIX, Request, config_keys, is_option
from dpjax.sweep.intervals import mean_and_half_width
from dpjax.sweep.points import Failure
from dpjax.sweep.running import Outcome, check
from dpjax.sweep.search import Cell, Search
from dpjax.sweep.storage import Store

_STRIDE = 4.0  # the ratio between points until the level is bracketed

_BELOW, _ABOVE = 16, 8  # how far past the experiment's own values it looks by default


class Crossing(NamedTuple):
    """Where a curve meets a level. `value` is inf beyond the lattice, and `low` 0 before it."""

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
    """Return a point's mean, or with `side` ±1 an end of its interval."""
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
    """Return the index to try next, strictly between `left` and `right`."""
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


@dataclasses.dataclass(frozen=True)
class Question:
    """What `solve` is asked."""

    key: str | None = None  # by default the one that is given as an interval
    metric: str | None = None
    at_most: float | None = None
    at_least: float | None = None
    resolution: float = 0.05


class _Answer(NamedTuple):
    crossing: Crossing | None
    points: list[str]
    error: InputError | Failure | None = None
    rare: bool = False  # some points' trials were all equal, and others' were not


def solve(request: Request, question: Question, command: str) -> Outcome:
    """Find the least value of the key that meets the target, at each point of the grid."""
    if request.engine.search:
        raise InputError("solve has its own search; hydra/sweeper must be basic")
    if (question.at_most is None) == (question.at_least is None):
        raise InputError("give the target as one of --at-most and --at-least (at_most, at_least)")
    sign, given = (1, question.at_most) if question.at_least is None else (-1, question.at_least)
    if not math.isfinite(target := real("the target", given)):
        raise InputError(f"the target must be finite, got {target}")
    if not 0.001 <= positive("resolution", question.resolution) <= 1:
        raise InputError(f"resolution must be from 0.001 to 1, got {question.resolution}")
    count("trials, for an interval,", request.trials, least=2)
    metric, key = search.choose_metric(request, question.metric), _choose_key(request, question.key)
    whole, (low, start, high) = _number_type(request, key) is int, _range(request, key)
    xs = lattice(math.ceil(low) if whole else low, high, question.resolution, whole)
    if len(xs) < 2:
        raise InputError(f"the range of {key}, {low:g} to {high:g}, holds fewer than two values")
    request = search.in_own_folder(request.without([key]), "solve")
    first = min(xs, key=lambda x: abs(math.log(x / start)))
    cells = search.distinct_cells(dataclasses.replace(request, grid=request.grid | {key: [first]}))
    check(request, cells)  # bad input stops it before any work
    searches = [_search_key(cell, key, xs, first, sign, target) for cell in cells]
    found, outcome = search.run_in_step(request, searches, metric, command, None)
    varied = [k for k, values in (request.grid | request.vary).items() if len(values) > 1]
    places = search.places(request, cells, varied)
    answers = [
        {"point": each.points[0], "row": place | _row(key, each.crossing, each.rare, whole, xs)}
        for place, each in zip(places, found, strict=True)
        if each.crossing
    ]
    aim = f"the mean {metric} is at {'most' if sign > 0 else 'least'} {target:g}"
    notes = [
        f"The least {key} at which {aim}, with a 95% interval. It took {len(outcome.points)} "
        f"points of {request.trials} trials; a grid as fine has {len(xs) * len(cells)}."
    ]
    if outcome.points:
        content = {"title": f"Least {key}", "notes": notes, "tuned": [], "answers": answers}
        Store(request.out).save_found(content)
    return dataclasses.replace(outcome, failures=list(_failures(places, found)))


def _search_key(
    cell: Cell, key: str, xs: list[float], start: float, sign: int, target: float
) -> Search[_Answer]:
    """Search one cell for the key's least value, and return the answer or what stopped it."""
    points, steps, spread, flat = list[str](), crossing(xs, start, sign * target), 0.0, False
    try:
        x = next(steps)
        while True:
            measured = yield {**cell, key: x}
            mean, half = mean_and_half_width(sign * measured.trials)
            error = measured.error or (InputError("the mean is NaN") if math.isnan(mean) else None)
            if isinstance(error, InputError):
                hint = f"at {key}={x:g}, {error}; try a range, as {key}=interval(LOW,HIGH)"
                return _Answer(None, points, InputError(hint))
            if error:
                return _Answer(None, points, error)
            points.append(measured.point)
            if math.isfinite(mean):
                spread, flat = max(spread, float(np.ptp(measured.trials))), flat or half == 0
            # Trials that all agree leave room for an event as rare as 3.7/n, at 97.5%.
            x = steps.send((mean, half or 3.7 * spread / len(measured.trials)))
    except StopIteration as stop:
        return _Answer(stop.value, points, rare=flat and spread > 0)


def _choose_key(request: Request, key: str | None) -> str:
    ranges = [k for k, values in request.grid.items() if isinstance(values[0], Interval)]
    if key is None and len(ranges) != 1:
        raise InputError("name the key to solve for: --for N, or 'N=interval(100,1e5)'")
    return key or ranges[0]


def _number_type(request: Request, key: str) -> type:
    """Return the key's type, and refuse one that is not a number."""
    family, kinds = request.experiment.family, config_keys(request.experiment)
    kind = kinds[key][0] if key in kinds else None
    if family and is_option(key):
        for method in request.methods():
            reads = options_of(family.method(method))
            if (name := key.removeprefix(PREFIX)) not in reads:
                raise unknown("option", name, reads, method)
            kind = reads[name].kind or float
    if kind not in (int, float) or key == "seed":
        numbers = [k for k, (kind, _) in kinds.items() if kind in (int, float) and k != "seed"]
        raise unknown("number to solve for", key, numbers)
    return kind


def _range(request: Request, key: str) -> tuple[float, float, float]:
    """Return the key's least value, the value to start at, and its greatest."""
    usual = settings.defaults(request.experiment.config).get(key)
    values = request.vary.get(key) or request.grid.get(key) or [usual]
    if isinstance(span := values[0], Interval):
        low, high = positive(f"the least {key}", span.low), span.high
        return low, math.sqrt(low * high), high
    numbers = [settings.coerce(key, value, float) for value in values if value is not None]
    if key in request.given or not (numbers := [x for x in numbers if 0 < x < math.inf]):
        raise InputError(f"{key} is what is solved for; give its range as {key}=interval(LOW,HIGH)")
    return min(numbers) / _BELOW, math.sqrt(min(numbers) * max(numbers)), max(numbers) * _ABOVE


def _row(key: str, found: Crossing, rare: bool, whole: bool, xs: list[float]) -> dict[str, Any]:
    """Return an answer's columns, with a note on anything that puts it in doubt."""
    ends = [math.ceil(x) if whole and math.isfinite(x) else x for x in found[:3]]
    remarks = {
        f"not met up to {xs[-1]:g}": found.value == math.inf,
        f"not surely met up to {xs[-1]:g}": found.value < found.high == math.inf,
        f"may be met below {xs[0]:g}": found.low == 0,
        "met, and then missed again": found.rises,
        "too few trials to see a rare event": rare,
    }
    note = "; ".join(text for text, holds in remarks.items() if holds)
    return dict(zip((key, "low", "high"), ends, strict=True)) | {"note": note}


def _failures(places: list[dict[str, Any]], found: list[_Answer]) -> Iterator[Failure]:
    for place, each in zip(places, found, strict=True):
        if isinstance(each.error, InputError):
            yield Failure(" ".join(f"{k}={v}" for k, v in place.items()), str(each.error), "")
        elif each.error:
            yield each.error
