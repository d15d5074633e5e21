"""What `tune` searches for each method, and the candidates that it tries there.

Optuna searches the ranges that a user gives. Without any, a method's real-valued options are
searched outwards from their defaults, on a log scale, so that poor defaults do not confine it.
"""

import dataclasses
import itertools
import math
import types
from collections.abc import Callable, Collection, Generator, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optuna
import scipy.stats

from dpjax import settings
from dpjax.errors import InputError
from dpjax.privacy.family import ANY_OTHER, Option, options_of
from dpjax.settings import Interval
from dpjax.sweep.grid import PREFIX, Request, is_option
from dpjax.sweep.running import check
from dpjax.sweep.search import Cell

Range = Interval | list[Any]
Ranges = dict[str, Range]

_FOR_A_RANGE, _FOR_AN_OPTION = 20, 40  # candidates, by default

# Distances from the defaults, in powers of ten.
_SCANNED, _FURTHEST = 4, 8
_PASSES = ((-1, 0.2), (2, 0.1), (-2, 0.03), (1, 0.01))  # a simplex's first size and its last


class Score(NamedTuple):
    """How well a candidate did. Less is better, and keeping to the budget comes first."""

    overspend: float  # its certified ε over the asked one, and at least 1
    loss: float


FAILED = Score(math.inf, math.inf)

Candidates = Generator[Cell, Score, None]  # it yields values, and is sent their score


@dataclasses.dataclass(frozen=True)
class Space:
    """What is searched for one method at one point: ranges, or else options from their defaults."""

    ranges: Ranges
    defaults: dict[str, float]
    left_out: list[str]  # the method's options that keep their defaults

    @property
    def keys(self) -> list[str]:
        return [*self.ranges, *self.defaults]

    @property
    def size(self) -> float:
        """Return how many different candidates there are."""
        return math.inf if self.defaults else math.prod(map(_count, self.ranges.values()))

    def effort(self, asked: int | None) -> int:
        """Return the most candidates to try, which by default is the same for each option."""
        usual = _FOR_A_RANGE * len(self.ranges) + _FOR_AN_OPTION * len(self.defaults)
        return int(min(asked or usual, self.size)) if self.keys else 0

    def describe(self, key: str) -> str:
        """Return in words where one key is searched."""
        name = key.removeprefix(PREFIX)
        if key in self.defaults:
            return f"{name} around {self.defaults[key]:.3g}"
        if isinstance(span := self.ranges[key], list):
            return f"{name} one of {', '.join(map(str, span))}"
        return f"{name} from {span.low:.3g} to {span.high:.3g}{' (log)' if span.log else ''}"


def given_ranges(request: Request, named: Collection[str]) -> Ranges:
    """Return what the user asks to search: every interval, and lists for options or named keys."""
    experiment, ranges = request.experiment, Ranges()
    shared = experiment.family.options if experiment.family else ()
    for key, values in (request.grid | request.vary).items():
        is_range = any(isinstance(value, Interval) for value in values)
        listed = key in request.given and (is_option(key) or key in shared or key in named)
        if is_range and (len(values) > 1 or key in ("seed", experiment.method_key)):
            raise InputError(f"{key} cannot be searched over {','.join(map(str, values))}")
        if is_range or (listed and len(values) > 1 and key not in ("seed", experiment.method_key)):
            ranges[key] = values[0] if is_range else values
    return ranges


def space_for(request: Request, cell: Cell, given: Ranges) -> Space:
    """Return the space to search at this cell: the given ranges that its method reads, if any."""
    experiment, ranges = request.experiment, Ranges()
    family, kinds = experiment.family, settings.field_types(experiment.config)
    method = cell.get(key := experiment.method_key) or settings.defaults(experiment.config).get(key)
    reads = options_of(family.method(str(method))) if family else {}
    for key, values in given.items():
        name = key.removeprefix(PREFIX)
        if not (is_option(key) or (family and key in family.options)):
            ranges[key] = _typed(key, values, kinds[key][0])
        elif reads.keys() & {name, ANY_OTHER}:  # as the method's own, so that the data stay put
            ranges[PREFIX + name] = _typed(key, values, reads[name].kind if name in reads else None)
    free = [
        name
        for name in reads
        if name != ANY_OTHER and PREFIX + name not in (*cell, *ranges) and cell.get(name) is None
    ]
    if ranges:
        return Space(ranges, {}, free)
    in_use = next((vars(point.config) for point in check(request, [cell]).points), {})
    real = {
        PREFIX + name: value
        for name in free
        if (value := _positive_real(reads[name], in_use.get(name)))
    }
    redundant = set(_only_set_others(request, cell, real))
    defaults = {key: value for key, value in real.items() if key not in redundant}
    return Space({}, defaults, [name for name in free if PREFIX + name not in real])


def _typed(key: str, values: Range, kind: type | None) -> Range:
    if isinstance(values, list):
        return [v if kind is None else settings.coerce(key, v, kind, True) for v in values]
    if kind not in (int, float, None):
        raise InputError(f"{key} is not a number; list its values, as in {key}=a,b")
    if kind is int or values.whole:
        ends = math.ceil(values.low), math.floor(values.high)
        return Interval(*ends, values.log, whole=True).checked(key)
    return values


def _count(values: Range) -> float:
    if isinstance(values, list):
        return len(values)
    return values.high - values.low + 1 if values.whole else math.inf


def _positive_real(option: Option, derived: object) -> float | None:
    """Return an option's value in use, if it is a positive real. A count may cost any time."""
    value = option.default if option.has_default else derived
    if option.kind is float and isinstance(value, (int, float)) and 0 < value < math.inf:
        return float(value)
    return None


def _only_set_others(request: Request, cell: Cell, values: Mapping[str, float]) -> Iterator[str]:
    """Yield the options that change nothing that a trial gets, once the others have values."""

    def trial_gets(changed: Mapping[str, float]) -> object:
        try:
            (point,) = check(request, [{**cell, **values, **changed}]).points
            return _contents(point.setup.args, set())
        except (InputError, TypeError, ValueError):  # refused, or not comparable: so it is searched
            return object()

    usual = trial_gets({})
    for key, value in values.items():
        if all(trial_gets({key: value * 10.0**power}) == usual for power in (-_SCANNED, _SCANNED)):
            yield key


def _contents(value: object, inside: set[int]) -> object:
    """Return what a pytree of arrays and closures holds, in a form that `==` can compare."""
    leaves, structure = jax.tree.flatten(value)
    parts: list[object] = [structure]
    for leaf in leaves:
        if isinstance(leaf, (jax.Array, np.ndarray)):
            parts.append(np.asarray(leaf).tobytes())
        elif isinstance(leaf, types.FunctionType) and id(leaf) not in inside:
            held: list[object] = [leaf.__defaults__, leaf.__kwdefaults__]
            held += [variable.cell_contents for variable in leaf.__closure__ or ()]
            parts += [leaf.__code__, _contents(held, inside | {id(leaf)})]
        else:
            parts.append(leaf if isinstance(leaf, Hashable) else object())
    return parts


def from_defaults(defaults: Mapping[str, float], seed: int) -> Candidates:
    """Yield the defaults, then a wide scan, then Nelder and Mead's steps from the best so far.

    Far from its optimum a method learns nothing, and its score is flat. The scan leaves such a
    plateau, and a simplex follows the valley where one option makes up for another.
    """
    scores: dict[tuple[float, ...], Score] = {}
    start, axes = np.array(list(defaults.values())), np.eye(len(defaults))
    best, least = np.zeros(len(start)), FAILED

    def score_at(powers: np.ndarray) -> Generator[Cell, Score, Score]:
        nonlocal best, least
        powers = np.clip(powers, -_FURTHEST, _FURTHEST)
        values = tuple(
            float(f"{value * 10**power:.3g}") if power else float(value)  # short enough to type
            for value, power in zip(start, powers, strict=True)
        )
        if values not in scores:
            scores[values] = yield dict(zip(defaults, values, strict=True))
        if scores[values] < least:
            best, least = powers, scores[values]
        return scores[values]

    def along_each_axis(distance: float) -> Candidates:
        for axis in axes:
            for powers in (best - distance * axis, best + distance * axis):
                yield from score_at(powers)

    yield from score_at(best)
    yield from along_each_axis(0.5)  # so that a few candidates still improve on good defaults
    for shares in scipy.stats.qmc.Halton(len(start), rng=seed).random(4 * len(start)):
        yield from score_at(_SCANNED * (2 * shares - 1))
    for size, last_size in _PASSES:
        yield from along_each_axis(2)
        yield from _nelder_mead(score_at, [best, *(best + size * axes)], last_size)


def _nelder_mead(
    score_at: Callable[[np.ndarray], Generator[Cell, Score, Score]],
    places: list[np.ndarray],
    last_size: float,
) -> Candidates:
    """Move a simplex downhill from these corners, until it is smaller than `last_size`.

    SciPy's cannot pause between two scores, which running searches side by side needs.
    """
    for _ in range(100 * len(places)):
        scores = []
        for place in places:  # only a new corner costs a candidate
            score = yield from score_at(place)
            scores.append(score)
        order = sorted(range(len(places)), key=scores.__getitem__)
        places, scores = [places[i] for i in order], sorted(scores)
        if np.ptp(places, axis=0).max() < last_size:
            return
        centre = np.mean(places[:-1], axis=0)
        away = centre - places[-1]  # from the worst corner
        reflected = yield from score_at(centre + away)
        if reflected < scores[0]:
            expanded = yield from score_at(centre + 2 * away)
            places[-1] = centre + (2 if expanded < reflected else 1) * away
        elif reflected < scores[-2]:
            places[-1] = centre + away
        else:
            nearer = centre + (0.5 if reflected < scores[-1] else -0.5) * away
            contracted = yield from score_at(nearer)
            if contracted < min(reflected, scores[-1]):
                places[-1] = nearer
            else:
                places = [(places[0] + place) / 2 for place in places]


def in_ranges(ranges: Ranges, try_all: bool, sampler: str, seed: int) -> Candidates:
    """Yield the candidates that Optuna's sampler proposes, or every combination."""
    if try_all:
        lists = (
            span if isinstance(span, list) else range(int(span.low), int(span.high) + 1)
            for span in ranges.values()
        )
        for values in itertools.product(*lists):
            yield dict(zip(ranges, values, strict=True))
        return
    study = optuna.create_study(
        sampler=optuna.samplers.RandomSampler(seed)
        if sampler == "random"
        else optuna.samplers.TPESampler(seed=seed, n_startup_trials=6)
    )
    least_overspend = math.inf
    while True:
        trial = study.ask()
        score = yield {key: _suggest(trial, key, span) for key, span in ranges.items()}
        least_overspend = min(least_overspend, score.overspend)
        study.tell(trial, score.loss if score.overspend == least_overspend else math.inf)


def _suggest(trial: optuna.Trial, key: str, values: Range) -> object:
    if isinstance(values, list):
        if all(type(value) in (int, float) for value in values):  # neighbours score alike
            return sorted(values)[trial.suggest_int(key, 0, len(values) - 1)]
        return values[trial.suggest_categorical(key, range(len(values)))]
    if values.whole:
        return trial.suggest_int(key, int(values.low), int(values.high), log=values.log)
    value = trial.suggest_float(key, values.low, values.high, log=values.log)
    digits = 3 + max(0, round(math.log10(abs(value) / (values.high - values.low) + 1)))
    return min(max(float(f"{value:.{digits}g}"), values.low), values.high)  # short enough to type
