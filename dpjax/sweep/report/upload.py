"""What W&B gets of a finished sweep, once its results are safe on disk. Never a user's data."""

import dataclasses
import hashlib
import json
import logging
import math
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from dpjax.sweep.report.write import Report
from dpjax.sweep.store.wandb_client import (
    Process,
    is_address,
    is_awaited,
    launch,
    tolerated,
    wandb_run,
)

log = logging.getLogger("dpjax")


@dataclasses.dataclass(frozen=True)
class Tracked:
    """What one W&B run gets. Each row of the table `points` is also logged as a step."""

    name: str
    config: dict[str, Any]
    figures: list[Path]
    tables: dict[str, pd.DataFrame]


def track(
    out: Path,
    options: Mapping[str, Any],
    is_new: bool,
    content: Callable[[], Tracked],
    is_command: bool = True,
    process: Process | None = None,
) -> None:
    """Log a run to W&B, unless the same results were logged before. A failure is only a warning."""
    if options["mode"] == "disabled":
        return
    awaited = is_awaited(is_command)
    if awaited and "WANDB_SWEEP_ID" in os.environ and options["mode"] == "offline":
        log.warning("this run is offline, so wandb agent cannot see it; give wandb.mode=online")
    with tolerated():
        tracked = content()
        # Asking for other points, or under another name, is another run.
        asked = json.dumps([options, tracked.config], default=str).encode()
        logged = out / "wandb" / f"logged-{hashlib.sha256(asked).hexdigest()[:16]}"
        if is_new or awaited or not logged.exists():
            logged.unlink(missing_ok=True)  # so that a failure is tried again
            process = process or launch(options, options["name"] or tracked.name, is_command)
            _log_run(process, out, tracked)
            logged.parent.mkdir(exist_ok=True)
            logged.touch()


def track_sweep(report: Report, own: Collection[str]) -> Tracked:
    """Choose what W&B gets of a report. Its config and steps are of the points `own`."""
    results = report.results
    # With a user's file, paths and column names are their data, and a summary may show records.
    text = [key for key, kind in results.keys.items() if kind in ("str", "Path")]
    hidden = {key for key in text if any(map(is_address, results.points[key]))}
    if hidden:  # beside a server's address, `owner/name` may be a path on that server
        hidden |= {key for key in text if any("/" in str(value) for value in results.points[key])}
    may_hold_data = results.has_inputs or results.manifest.get("passed")  # a notebook's may
    if may_hold_data:
        hidden |= set(text) - {"method"}
    folder = results.points.drop(columns=list(hidden))
    points = folder[folder.index.isin(own)]
    config = {key: _distinct(points[key]) for key in results.keys if key not in hidden}
    figures, frames = (
        [],
        {"points": points} | ({"folder": folder} if len(folder) > len(points) else {}),
    )
    if not hidden.intersection(results.axes):
        figures, frames = list(report.plots), frames | {"slopes": report.slopes}
    if not hidden and not may_hold_data:
        figures, frames = figures + report.summary_figures, report.summary_tables | frames
    name = results.manifest["experiment"]
    return Tracked(name, {"experiment": name} | config, figures, frames)


def _distinct(column: pd.Series) -> object:
    values = column.dropna().drop_duplicates().tolist()
    return values if len(values) > 1 else next(iter(values), None)


def _log_run(process: Process, out: Path, tracked: Tracked) -> None:
    with wandb_run(process, out, tracked.config) as add:
        for record in tracked.tables["points"].to_dict("records"):
            add({key: value for key, value in record.items() if not pd.isna(value)})
        images = {f"figures/{path.stem}": path for path in tracked.figures}
        filled = {name: frame for name, frame in tracked.tables.items() if len(frame)}
        add({}, images, {f"tables/{k}": [list(map(str, v)), _cells(v)] for k, v in filled.items()})


def _cells(frame: pd.DataFrame) -> list[list[object]]:
    """Return a table's rows in a form that JSON can hold."""
    finite = frame.astype(object).where(frame.notna() & ~frame.isin([math.inf, -math.inf]), None)
    return list(finite.to_numpy().tolist())
