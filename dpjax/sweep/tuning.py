"""`tune`: search each method's options with Optuna, and score the best on other trials."""

import contextlib
import dataclasses
import itertools
import logging
import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import optuna

from dpjax import settings
from dpjax.errors import InputError, count, unknown
from dpjax.privacy.family import ANY_OTHER, Option, options_of
from dpjax.settings import Interval
from dpjax.sweep import search
from dpjax.sweep.grid import Request
from dpjax.sweep.intervals import mean_and_half_width
from dpjax.sweep.options import PREFIX, is_option
from dpjax.sweep.points import Failure
from dpjax.sweep.running import Outcome, check, run_sweep
from dpjax.sweep.search import Cell, Search, places
from dpjax.sweep.storage import Store

log = logging.getLogger("dpjax")

Space = dict[str, Interval | list[Any]]

_EDGE = 0.05  # of a range


SEED_OFFSET = 1_000_000  # the search's seed is this far from the final trials'
_SCORES = re.compile(r"(^|_)(acc|accuracy|em|f1|auc|reward|coverage|kept|recall|precision)($|_)")
_SHORTFALLS = re.compile("drop|loss|error|gap")
_NOT_PRIVATE = (
    "Tuning is not private: the options were chosen by reading your file without noise, so a "
    "release that uses them on the same data reveals more than its epsilon says."
)


def given_space(request: Request, named: Collection[str]) -> Space:
    """Return what to search: every interval, and every list for an option or a named key."""
    experiment, space = request.experiment, Space()
    shared = experiment.family.options if experiment.family else ()
    for key, values in (request.grid | request.vary).items():
        is_range = any(isinstance(value, Interval) for value in values)
        listed = key in request.given and (is_option(key) or key in shared or key in named)
        if is_range and (len(values) > 1 or key in ("seed", experiment.method_key)):
            raise InputError(f"{key} cannot be searched over {','.join(map(str, values))}")
        if is_range or (listed and len(values) > 1 and key not in ("seed", experiment.method_key)):
            space[key] = values[0] if is_range else values
    return space


def space_for(request: Request, cell: Cell, given: Space) -> tuple[Space, Cell | None]:
    """Return the space to search at this cell, and the candidate to try first."""
    experiment, space = request.experiment, Space()
    family, kinds = experiment.family, settings.field_types(experiment.config)
    method = cell.get(key := experiment.method_key) or settings.defaults(experiment.config).get(key)
    reads = options_of(family.method(str(method))) if family else {}
    for key, values in given.items():
        name = key.removeprefix(PREFIX)
        if not (is_option(key) or (family and key in family.options)):
            space[key] = _typed(key, values, kinds[key][0])
        elif reads.keys() & {name, ANY_OTHER}:  # as the method's own, so that the data stay put
            space[PREFIX + name] = _typed(key, values, reads[name].kind if name in reads else None)
    if space:
        return space, None
    config = next((point.config for point in check(request, [cell]).points), None)
    usual = {
        PREFIX + name: value
        for name, option in reads.items()
        if PREFIX + name not in cell and cell.get(name) is None
        if (value := _usual(option, getattr(config, name, None)))
    }
    span = {1: 100, 2: 30}.get(len(usual), 10)  # few candidates cannot cover many wide ranges
    return {k: Interval(v / span, v * span, log=True) for k, v in usual.items()}, usual


def first_of(values: Interval | list[Any]) -> Any:
    return values[0] if isinstance(values, list) else math.ceil(values.high)


def _usual(option: Option, derived: Any) -> float | None:
    """Return an option's value in use, if it is a positive real. A count may cost time."""
    value = option.default if option.has_default else derived
    is_real = option.kind is float and isinstance(value, (int, float))
    return float(value) if is_real and 0 < value < math.inf else None


def _typed(key: str, values: Interval | list[Any], kind: type | None) -> Interval | list[Any]:
    if isinstance(values, list):
        return [v if kind is None else settings.coerce(key, v, kind, True) for v in values]
    if kind not in (int, float, None):
        raise InputError(f"{key} is not a number; list its values, as in {key}=a,b")
    if kind is int or values.whole:
        ends = math.ceil(values.low), math.floor(values.high)
        return Interval(*ends, values.log, whole=True).checked(key)
    return values


def describe_space(space: Space) -> str:
    """Describe the ranges in words."""

    def one(values: Interval | list[Any]) -> str:
        if isinstance(values, list):
            return "one of " + ", ".join(map(str, values))
        scale = " (log)" if values.log else ""
        return f"from {values.low:.3g} to {values.high:.3g}{scale}"

    return "; ".join(f"{key.removeprefix(PREFIX)} {one(values)}" for key, values in space.items())


class Best(NamedTuple):
    cell: Cell
    space: Space
    values: Cell
    tried: int
    failed: int

    @property
    def winner(self) -> Cell:
        return {**self.cell, **self.values}


def save_tuned(
    request: Request, found: Sequence[Best], metric: str, aim: str, notes: list[str]
) -> None:
    """Store the winners. Other settings keep their answers, and a beaten winner is set aside."""
    store = Store(request.out)
    answers = [*(store.found() or {}).get("answers", []), *_answers(request, found, metric)]
    names = {key for answer in answers for key in answer["searched"]}
    tuned = sorted(names | {name.removeprefix(PREFIX) for name in names})

    def setting(answer: dict[str, Any]) -> str:
        return str(sorted((key, v) for key, v in answer["cell"].items() if key not in tuned))

    kept = list({setting(answer): answer for answer in answers}.values())
    keys = dict.fromkeys(key for answer in kept for key in answer["place"])
    shown = [k for k in keys if len({str(answer["place"].get(k)) for answer in kept}) > 1]
    for answer in kept:
        method = [key for key in keys if key == request.experiment.method_key]
        answer["row"] = {k: answer["place"].get(k) for k in method + shown} | answer["result"]
    most = max((answer["result"]["candidates"] for answer in kept), default=0)
    if fewer := {answer["result"]["candidates"] for answer in kept} - {0, most}:
        notes = [
            *notes,
            f"The effort is unequal: a method has only {min(fewer)} candidates, and another "
            f"{most}. Options that a method's ranges leave out keep their defaults.",
        ]
    notes = notes + list(dict.fromkeys(note for answer in kept for note in answer["notes"]))
    content = {
        "title": "Tuned options",
        "aim": aim,
        "notes": notes,
        "tuned": tuned,
        "answers": kept,
    }
    store.save_found(content, set(store.ids()) - {answer["point"] for answer in kept})


def _answers(request: Request, found: Sequence[Best], metric: str) -> Iterator[dict[str, Any]]:
    for best in found:
        for point in check(request, [best.winner]).points:
            if (stored := Store(request.out).read(point.id)) is None:
                continue
            mean, half = mean_and_half_width(stored[0][metric].drop_null().to_numpy())
            (place,) = places(request, [best.winner], list(best.cell))
            name = place.get(request.experiment.method_key, request.name)
            text = " ".join(f"{key}={_short(value)}" for key, value in best.values.items())
            result: dict[str, Any] = {metric: mean, "low": mean - half, "high": mean + half}
            result |= {"candidates": best.tried, "failed": best.failed, "best": text}
            notes = [] if best.space else [f"{name} has no option to tune, and runs as it is."]
            notes += [
                f"The best {key.removeprefix(PREFIX)} of {name} is at an end of its range."
                for key, value in best.values.items()
                if _at_edge(best.space[key], value)
            ]
            promise, budget = point.setup.guarantee, getattr(point.config, "epsilon", None)
            if best.space and promise and budget and promise.epsilon > budget * (1 + 1e-9):
                notes.append(f"At its best options, {name} spends more than the asked epsilon.")
            asked = settings.plain(point.asked) | {"options": None}
            untuned = asked | {
                key: value
                for key, value in place.items()
                if key.startswith(PREFIX) and value is not None
            }
            yield {
                "point": point.id,
                "cell": untuned,
                "place": place,
                "values": dict(best.values),
                "searched": {key: describe_space({key: each}) for key, each in best.space.items()},
                "result": result,
                "notes": notes,
            }


def _short(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _at_edge(span: Interval | list[Any], value: float) -> bool:
    if isinstance(span, list) or span.whole:
        return False
    low, at, high = (math.log(v) if span.log else v for v in (span.low, value, span.high))
    return min(at - low, high - at) < _EDGE * (high - low)


@dataclasses.dataclass(frozen=True)
class Plan:
    """None leaves a value to hydra/sweeper=optuna, or to its default."""

    metric: str | None = None
    maximize: bool | None = None
    candidates: int | None = None
    search_trials: int | None = None


def tune(request: Request, plan: Plan, command: str, named: Collection[str]) -> Outcome:
    """Search each method's options, and run the best. The lists in `named` are searched too."""
    metric, sign, candidates, sampler = _read_plan(request, plan)
    given = given_space(request, named)
    request = search.in_own_folder(request.without(given), "tune")
    aim = f"the {'highest' if sign < 0 else 'lowest'} {metric}"
    if (before := (Store(request.out).found() or {}).get("aim", aim)) != aim:
        raise InputError(f"{request.out} is tuned for {before}; choose another out")
    trials = request.trials if plan.search_trials is None else plan.search_trials
    on_search = dataclasses.replace(
        request, out=request.out / "search", search=None, trials=count("search_trials", trials)
    )
    # A searched key may have no default, and needs some value until the search gives it one.
    unset = given.keys() - settings.defaults(request.experiment.config).keys()
    some = {key: [first_of(given[key])] for key in unset if not is_option(key)}
    cells = search.distinct_cells(dataclasses.replace(request, grid=request.grid | some))
    spaces = [space_for(request, cell, given) for cell in cells]
    cells = [{key: v for key, v in cell.items() if key not in some} for cell in cells]
    if not any(space for space, _ in spaces):
        raise InputError("nothing to tune; give a range, as in 'options.NAME=interval(0.1,10)'")
    efforts = [min(candidates, _size(space)) if space else 0 for space, _ in spaces]
    searches = [
        _search_options(_on_search_seed(request, cell), *space, effort, sign, sampler)
        for cell, space, effort in zip(cells, spaces, efforts, strict=True)
    ]
    with _optuna_silenced():
        found, _ = search.run_in_step(on_search, searches, metric, command, sum(efforts))
    found = [best._replace(cell=cell) for cell, best in zip(cells, found, strict=True)]
    outcome = run_sweep(check(request, [best.winner for best in found]), command)
    notes = [
        f"Tuned for {aim}, on {trials} trials a candidate. "
        f"The scores are from {request.trials} trials that the search never saw."
    ]
    if (Store(request.out).manifest() or {}).get("inputs"):
        log.warning("%s", _NOT_PRIVATE)
        notes.append(_NOT_PRIVATE)
    save_tuned(request, found, metric, aim, notes)
    return outcome


def _read_plan(request: Request, plan: Plan) -> tuple[str, int, int, dict[str, Any]]:
    hydras = request.engine.search or {}
    if (direction := hydras.get("direction")) not in (None, "minimize", "maximize"):
        raise unknown("hydra.sweeper.direction", direction, ["minimize", "maximize"])
    theirs = Plan(
        hydras.get("metric"), direction and direction == "maximize", hydras.get("n_trials")
    )
    for name, value in vars(theirs).items():
        if None not in (value, getattr(plan, name)) and value != getattr(plan, name):
            raise InputError(f"hydra.sweeper sets {name} too, to {value}; give it once")
    metric = search.choose_metric(request, plan.metric or theirs.metric)
    ways = (plan.maximize, theirs.maximize, _is_score(metric.lower()))
    sizes = (plan.candidates, theirs.candidates, 20)
    maximize, candidates = (next(v for v in each if v is not None) for each in (ways, sizes))
    sampler = hydras.get("sampler", {"name": "tpe", "seed": 0})
    if not isinstance(sampler, dict) or sampler["name"] not in ("tpe", "random"):
        raise InputError("choose a sampler with hydra/sweeper/sampler=tpe or random")
    if count("hydra.sweeper.sampler.seed", sampler["seed"], least=0) >= 2**32:
        raise InputError("hydra.sweeper.sampler.seed must be below 2^32")
    if not isinstance(maximize, bool):
        raise InputError(f"maximize must be True or False, got {maximize!r}")
    return metric, -1 if maximize else 1, count("candidates", candidates), sampler


def _is_score(name: str) -> bool:
    return bool(_SCORES.search(name)) and not _SHORTFALLS.search(name)


def _on_search_seed(request: Request, cell: Cell) -> Cell:
    usual = settings.defaults(request.experiment.config)["seed"]
    return {**cell, "seed": settings.coerce("seed", cell.get("seed", usual), int) + SEED_OFFSET}


def _size(space: Space) -> int:
    sizes = (
        len(v) if isinstance(v, list) else int(v.high - v.low) + 1 if v.whole else 2**31
        for v in space.values()
    )
    return math.prod(sizes)


def _search_options(
    cell: Cell, space: Space, first: Cell | None, effort: int, sign: int, sampler: dict[str, Any]
) -> Search[Best]:
    scores, errors, study = [], [], optuna.create_study(sampler=_sampler(**sampler))
    if first:
        study.enqueue_trial(dict(first))
    if _size(space) == effort:  # few enough to try them all
        ranges = (range(*_ends(values)) for values in space.values())
        for indices in itertools.product(*ranges):
            study.enqueue_trial(dict(zip(space, indices, strict=True)))
    for number in range(effort):
        trial = study.ask()
        values = {key: _suggest(trial, key, each) for key, each in space.items()}
        values = dict(first) if first and not number else values  # the defaults, unrounded
        measured = yield {**cell, **values}
        mean = sign * float(measured.trials.mean())
        scores.append((mean if math.isfinite(mean) else math.inf, number, values))
        study.tell(trial, scores[-1][0])
        if not math.isfinite(mean):
            errors.append(measured.error or InputError(f"its mean is {sign * mean}"))
    if errors and len(errors) == effort:
        cause = errors[0].message if isinstance(errors[0], Failure) else errors[0]
        raise InputError(
            f"every candidate for {describe_space(space)} failed; the first with: {cause}"
        )
    return Best(cell, space, min(scores)[2] if scores else {}, effort, len(errors))


def _sampler(name: str, seed: int) -> optuna.samplers.BaseSampler:
    if name == "random":
        return optuna.samplers.RandomSampler(seed)
    return optuna.samplers.TPESampler(seed=seed, n_startup_trials=6)


def _ends(values: Interval | list[Any]) -> tuple[int, int]:
    return (0, len(values)) if isinstance(values, list) else (int(values.low), int(values.high) + 1)


def _suggest(trial: optuna.Trial, key: str, values: Interval | list[Any]) -> Any:
    if isinstance(values, list):
        if all(type(value) in (int, float) for value in values):  # neighbours score alike
            return sorted(values)[trial.suggest_int(key, 0, len(values) - 1)]
        return values[trial.suggest_categorical(key, range(len(values)))]
    if values.whole:
        return trial.suggest_int(key, int(values.low), int(values.high), log=values.log)
    value = trial.suggest_float(key, values.low, values.high, log=values.log)
    digits = 3 + max(0, round(math.log10(abs(value) / (values.high - values.low) + 1)))
    return min(max(float(f"{value:.{digits}g}"), values.low), values.high)  # short enough to type


@contextlib.contextmanager
def _optuna_silenced() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
