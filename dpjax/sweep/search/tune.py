"""`tune`: search each method's options with Optuna, and score the best on other trials."""

import contextlib
import dataclasses
import itertools
import logging
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

import optuna

from dpjax import settings
from dpjax.errors import InputError, count, unknown
from dpjax.settings import Interval
from dpjax.sweep.compute.sweep import Outcome, check, run_sweep
from dpjax.sweep.define.options import is_option
from dpjax.sweep.define.points import Failure
from dpjax.sweep.define.request import Request
from dpjax.sweep.search import rounds
from dpjax.sweep.search.rounds import Cell, Search
from dpjax.sweep.search.spaces import Space, describe_space, first_of, given_space, space_for
from dpjax.sweep.search.tuned import Best, save_tuned
from dpjax.sweep.store.folder import Store

log = logging.getLogger("dpjax")

SEED_OFFSET = 1_000_000  # the search's seed is this far from the final trials'
_SCORES = re.compile(r"(^|_)(acc|accuracy|em|f1|auc|reward|coverage|kept|recall|precision)($|_)")
_SHORTFALLS = re.compile("drop|loss|error|gap")
_NOT_PRIVATE = (
    "Tuning is not private: the options were chosen by reading your file without noise, so a "
    "release that uses them on the same data reveals more than its epsilon says."
)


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
    request = rounds.in_own_folder(request.without(given), "tune")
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
    cells = rounds.distinct_cells(dataclasses.replace(request, grid=request.grid | some))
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
        found, _ = rounds.run_in_step(on_search, searches, metric, command, sum(efforts))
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
    metric = rounds.choose_metric(request, plan.metric or theirs.metric)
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
