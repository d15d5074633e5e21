"""Running searches side by side, so that the points of each round share their data.

A search is a generator. It yields the values of a point, and is sent that point's trials. It
decides from those alone, so a rerun retraces its steps through the stored rows: that is resuming.
"""

import dataclasses
import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from dpjax import settings
from dpjax.errors import InputError, unknown
from dpjax.io.progress import progress_bar
from dpjax.sweep.experiment import own_options
from dpjax.sweep.grid import PREFIX, Request
from dpjax.sweep.points import Failure
from dpjax.sweep.running import Checked, Outcome, check, complete
from dpjax.sweep.storage import Store

A = TypeVar("A")
Cell = Mapping[str, Any]


class Measured(NamedTuple):
    """What a search learns of one point."""

    point: str = ""
    trials: np.ndarray = np.full(1, np.nan)  # the metric's values
    error: InputError | Failure | None = None
    overspend: float = 1.0  # its certified ε over the asked one; inf if it has no guarantee


Search = Generator[Cell, Measured, A]


def choose_metric(request: Request, name: str | None) -> str:
    """Return the named metric, or by default that of the experiment's first plot."""
    metrics = request.experiment.metrics
    if name is not None and name not in metrics:
        raise unknown("metric", name, metrics)
    return name or next((plot.y for plot in request.spec.plots), metrics[0])


def in_own_folder(request: Request, kind: str) -> Request:
    """Give a search a folder of its own, since its points would spoil a sweep's plots."""
    out = request.out if "out" in request.given else request.out.with_name(f"{request.name}_{kind}")
    Store(out).check_folder(request.name, kind)
    Store(out).check_links()
    return dataclasses.replace(request, out=out, search=kind)


def run_in_step(
    request: Request, searches: Sequence[Search[A]], metric: str, command: str, most: int | None
) -> tuple[list[A], Outcome]:
    """Run the searches to their answers. `most` is how many points they need, if known."""
    answers: dict[int, A] = {}
    replies: dict[int, Any] = dict.fromkeys(range(len(searches)))
    points, is_new = dict[str, None](), False
    with progress_bar(request.name, most, "points", lazy=True) as advance:
        while replies:
            asked = {}
            for number, reply in replies.items():
                try:
                    asked[number] = searches[number].send(reply)
                except StopIteration as stop:
                    answers[number] = stop.value
            measured, computed = _measure(request, list(asked.values()), metric, command, advance)
            replies, is_new = dict(zip(asked, measured, strict=True)), is_new or computed
            points |= dict.fromkeys(each.point for each in measured if not each.error)
    return [answers[n] for n in sorted(answers)], Outcome(request, list(points), is_new, [])


def _measure(
    request: Request, cells: list[Cell], metric: str, command: str, advance: Callable[[int], None]
) -> tuple[list[Measured], bool]:
    """Run one round's cells together. Return what each gave, and whether any trial was new."""
    checked = [_check_alone(request, cell) for cell in cells]
    ready = [each for each in checked if isinstance(each, Checked)]
    if not ready:
        return [Measured(error=each) for each in checked if not isinstance(each, Checked)], False
    points = {point.id: point for each in ready for point in each.points}
    together = dataclasses.replace(ready[0], points=list(points.values()))
    computed, failures = complete(together, command, quiet=True)
    advance(len(cells))

    def read(each: Checked | InputError | Failure) -> Measured:
        if not isinstance(each, Checked):
            return Measured(error=each)
        point = each.points[0]
        stored = Store(request.out).read(point.id)
        if stored is None or stored[0].num_rows < request.trials:
            return Measured(
                error=next((f for f in failures if f.point == point.label), failures[0])
            )
        values = stored[0][metric][: request.trials]
        if values.null_count == len(values):
            return Measured(error=InputError(f"{point.label} does not measure {metric}"))
        return Measured(point.id, values.drop_null().to_numpy(), None, _overspend(stored[0]))

    return list(map(read, checked)), computed


def _overspend(rows: pa.Table) -> float:
    (first,) = rows.slice(0, 1).to_pylist()
    asked, certified = first.get("epsilon"), first["epsilon_certified"]
    if not isinstance(asked, float) or asked == math.inf:
        return 1.0
    return math.inf if certified is None else max(round(certified / asked, 8), 1.0)


def _check_alone(request: Request, cell: Cell) -> Checked | InputError | Failure:
    """Prepare one cell. A value that a method refuses fails that point, not the whole round."""
    try:
        checked = check(request, [cell])
    except InputError as error:
        return error
    return checked.failures[0] if checked.failures else checked


def distinct_cells(request: Request) -> list[Cell]:
    """Return one cell for each config, as options that a method lacks do not change it."""
    cells = list(request.cells())
    return list(dict(zip(request.configs(cells), cells, strict=True)).values())


def places(request: Request, cells: Sequence[Cell], keys: Iterable[str]) -> list[dict[str, Any]]:
    """Return each cell's method, and the values that its config has for these keys."""
    method, rows = request.experiment.method_key, []
    for config in request.configs(cells):
        values = settings.plain(config)
        if request.experiment.family:
            values |= {PREFIX + name: value for name, value in own_options(config).items()}
        shown = [method, *keys] if method in values else keys
        rows.append({key: values.get(key) for key in shown})
    return rows
