"""`tune`: search each method's options, and score the best on other trials."""

import contextlib
import dataclasses
import logging
import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import optuna

from dpjax import settings
from dpjax.errors import InputError, count, unknown
from dpjax.limits import check_limit
from dpjax.sweep import search
from dpjax.sweep.candidates import (
    FAILED,
    Range,
    Score,
    Space,
    from_defaults,
    given_ranges,
    in_ranges,
    space_for,
)
from dpjax.sweep.grid import PREFIX, Request, is_option
from dpjax.sweep.intervals import mean_and_half_width
from dpjax.sweep.points import Failure
from dpjax.sweep.running import Outcome, check, run_sweep
from dpjax.sweep.search import Cell, Search, places
from dpjax.sweep.storage import Store

log = logging.getLogger("dpjax")

SEED_OFFSET = 1_000_000  # the search's seed is this far from the final trials'
_EDGE = 0.05  # of a range
_SCORES = re.compile(r"(^|_)(acc|accuracy|em|f1|auc|reward|coverage|kept|recall|precision)($|_)")
_SHORTFALLS = re.compile("drop|loss|error|gap")
_NOT_PRIVATE = (
    "Tuning is not private: the options were chosen by reading your file without noise, so a "
    "release that uses them on the same data reveals more than its epsilon says."
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to tune. None leaves a value to hydra/sweeper=optuna, or to its default."""

    metric: str | None = None
    maximize: bool | None = None
    candidates: int | None = None
    search_trials: int | None = None


class _Best(NamedTuple):
    """The outcome of one method's search at one point of the grid."""

    values: Cell
    score: Score
    tried: int
    failed: int
    is_unsettled: bool  # more candidates may well do better


def tune(request: Request, plan: Plan, command: str, named: Collection[str]) -> Outcome:
    """Search each method's options, and run the best. The lists in `named` are searched too."""
    metric, sign, most = _read_plan(request, plan)
    sampler, seed = _read_sampler(request)
    given = given_ranges(request, named)
    if sampler == "random" and not given:
        raise InputError("a sampler searches ranges; give one, as 'options.NAME=interval(0.1,10)'")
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
    some = {key: [_any_value(given[key])] for key in unset if not is_option(key)}
    cells = search.distinct_cells(dataclasses.replace(request, grid=request.grid | some))
    spaces = [space_for(request, cell, given) for cell in cells]
    cells = [{key: v for key, v in cell.items() if key not in some} for cell in cells]
    if not any(space.keys for space in spaces):
        raise InputError("nothing to tune; give a range, as in 'options.NAME=interval(0.1,10)'")
    searches = [
        _search_space(_on_search_seed(request, cell), space, most, sign, sampler, seed)
        for cell, space in zip(cells, spaces, strict=True)
    ]
    with _optuna_silenced():
        total = sum(space.effort(most) for space in spaces)
        found, _ = search.run_in_step(on_search, searches, metric, command, total)
    winners = [{**cell, **best.values} for cell, best in zip(cells, found, strict=True)]
    outcome = run_sweep(check(request, winners), command)
    notes = [
        f"Tuned for {aim}, on {trials} trials a candidate. "
        f"The scores are from {request.trials} trials that the search never saw."
    ]
    if (Store(request.out).manifest() or {}).get("inputs"):
        log.warning("%s", _NOT_PRIVATE)
        notes.append(_NOT_PRIVATE)
    answers = [_answer(request, metric, *each) for each in zip(cells, spaces, found, strict=True)]
    _save(request, [answer for answer in answers if answer], aim, notes)
    return outcome


def _read_plan(request: Request, plan: Plan) -> tuple[str, int, int | None]:
    """Return the metric, the sign that makes it a loss, and the most candidates if given."""
    hydras = request.engine.search or {}
    if (direction := hydras.get("direction")) not in (None, "minimize", "maximize"):
        raise unknown("hydra.sweeper.direction", direction, ["minimize", "maximize"])
    theirs = Plan(
        hydras.get("metric"), direction and direction == "maximize", hydras.get("n_trials")
    )
    for name, value in vars(theirs).items():
        if value is None:
            continue
        if getattr(plan, name) not in (None, value):
            raise InputError(f"hydra.sweeper sets {name} too, to {value}; give it once")
        plan = dataclasses.replace(plan, **{name: value})
    metric = search.choose_metric(request, plan.metric)
    maximize = _is_score(metric.lower()) if plan.maximize is None else plan.maximize
    if not isinstance(maximize, bool):
        raise InputError(f"maximize must be True or False, got {maximize!r}")
    most = None if plan.candidates is None else count("candidates", plan.candidates)
    check_limit("sweep", "candidates", most or 1)
    return metric, -1 if maximize else 1, most


def _read_sampler(request: Request) -> tuple[str, int]:
    """Return the name of Optuna's sampler, and the seed of the candidates."""
    sampler = (request.engine.search or {}).get("sampler", {"name": "tpe", "seed": 0})
    if not isinstance(sampler, dict) or sampler["name"] not in ("tpe", "random"):
        raise InputError("choose a sampler with hydra/sweeper/sampler=tpe or random")
    if count("hydra.sweeper.sampler.seed", sampler["seed"], least=0) >= 2**32:
        raise InputError("hydra.sweeper.sampler.seed must be below 2^32")
    return sampler["name"], sampler["seed"]


def _is_score(name: str) -> bool:
    return bool(_SCORES.search(name)) and not _SHORTFALLS.search(name)


def _any_value(values: Range) -> object:
    return values[0] if isinstance(values, list) else math.ceil(values.high)


def _on_search_seed(request: Request, cell: Cell) -> Cell:
    usual = settings.defaults(request.experiment.config)["seed"]
    return {**cell, "seed": settings.coerce("seed", cell.get("seed", usual), int) + SEED_OFFSET}


@contextlib.contextmanager
def _optuna_silenced() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)


def _search_space(
    cell: Cell, space: Space, most: int | None, sign: int, sampler: str, seed: int
) -> Search[_Best]:
    """Try the space's candidates at this cell, and return the best."""
    if not (effort := space.effort(most)):
        return _Best({}, Score(1.0, math.nan), 0, 0, False)
    if space.defaults:
        candidates = from_defaults(space.defaults, seed)
    else:
        candidates = in_ranges(space.ranges, effort == space.size, sampler, seed)
    tried: list[tuple[Score, float, Cell]] = []  # with half the width of the loss's interval
    errors = []
    values: Cell | None = next(candidates)
    while values is not None and len(tried) < effort:
        measured = yield {**cell, **values}
        loss, half = mean_and_half_width(sign * measured.trials)
        score = Score(measured.overspend, loss) if math.isfinite(loss) else FAILED
        tried.append((score, half, values))
        if score == FAILED:
            errors.append(measured.error or InputError(f"its mean is {sign * loss}"))
        try:
            values = candidates.send(score)
        except StopIteration:
            values = None
    if len(errors) == len(tried):
        cause = errors[0].message if isinstance(errors[0], Failure) else errors[0]
        searched = "; ".join(map(space.describe, space.keys))
        raise InputError(f"every candidate for {searched} failed; the first with: {cause}")
    score, half, best = min(tried, key=lambda each: each[0])
    earlier = min((each[0] for each in tried[: 3 * len(tried) // 4]), default=FAILED)
    is_improving = earlier.loss - score.loss > half
    is_unsettled = values is not None and (is_improving or effort < space.effort(None) / 2)
    return _Best(best, score, len(tried), len(errors), is_unsettled)


def _answer(
    request: Request, metric: str, cell: Cell, space: Space, best: _Best
) -> dict[str, Any] | None:
    """Return what is stored about a winner, or None if its final trials failed."""
    winner = {**cell, **best.values}
    points = check(request, [winner]).points
    if not points or (stored := Store(request.out).read(points[0].id)) is None:
        return None
    mean, half = mean_and_half_width(stored[0][metric].drop_null().to_numpy())
    (place,) = places(request, [winner], list(cell))
    text = " ".join(f"{key}={_short(value)}" for key, value in best.values.items())
    result: dict[str, Any] = {metric: mean, "low": mean - half, "high": mean + half}
    result |= {"candidates": best.tried, "failed": best.failed, "best": text}
    fixed = {key: value for key, value in place.items() if is_option(key) and value is not None}
    name = place.get(request.experiment.method_key, request.name)
    return {
        "point": points[0].id,
        "cell": settings.plain(points[0].asked) | {"options": None} | fixed,
        "place": place,
        "values": dict(best.values),
        "searched": {key: space.describe(key) for key in space.keys},
        "result": result,
        "notes": list(_caveats(name, space, best)),
    }


def _caveats(name: str, space: Space, best: _Best) -> Iterator[str]:
    """Yield each reason why this method's score may be unfair to it, or to the others."""
    if space.left_out:
        yield f"Not searched for {name}, and so at their defaults: {', '.join(space.left_out)}."
    elif not space.keys:
        yield f"{name} has no option to tune, and runs as it is."
    if best.is_unsettled:
        yield f"The search for {name} had not settled; give it more candidates."
    for key, span in space.ranges.items():
        if _at_edge(span, best.values[key]):
            yield f"The best {key.removeprefix(PREFIX)} of {name} is at an end of its range."
    if 1 < best.score.overspend < math.inf:
        yield f"At its best options, {name} spends more than the asked epsilon."


def _short(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _at_edge(span: Range, value: float) -> bool:
    if isinstance(span, list) or span.whole:
        return False
    low, at, high = (math.log(v) if span.log else v for v in (span.low, value, span.high))
    return min(at - low, high - at) < _EDGE * (high - low)


def _save(request: Request, new: Sequence[dict[str, Any]], aim: str, notes: list[str]) -> None:
    """Store the winners. Other settings keep their answers, and a beaten winner is set aside."""
    store = Store(request.out)
    answers = [*(store.found() or {}).get("answers", []), *new]
    names = {key for answer in answers for key in answer["searched"]}
    tuned = sorted(names | {name.removeprefix(PREFIX) for name in names})

    def setting(answer: dict[str, Any]) -> str:
        return str(sorted((key, v) for key, v in answer["cell"].items() if key not in tuned))

    kept = list({setting(answer): answer for answer in answers}.values())
    keys = dict.fromkeys(key for answer in kept for key in answer["place"])
    shown = [key for key in keys if key == request.experiment.method_key]
    shown += [k for k in keys if len({str(answer["place"].get(k)) for answer in kept}) > 1]
    for answer in kept:
        answer["row"] = {key: answer["place"].get(key) for key in shown} | answer["result"]
    caveats = dict.fromkeys(note for answer in kept for note in answer["notes"])
    content = {
        "title": "Tuned options",
        "aim": aim,
        "notes": [*notes, *caveats],
        "tuned": tuned,
        "answers": kept,
    }
    store.save_found(content, set(store.ids()) - {answer["point"] for answer in kept})
