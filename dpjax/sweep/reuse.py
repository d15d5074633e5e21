"""Deciding whether stored rows are still what a user's code gives.

Their code may read variables, files and other modules, which no hash covers. So a point is reused
only if its first trials, run again, give the stored numbers.
"""

import contextlib
import dataclasses
import logging
import sys
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from dpjax import settings
from dpjax.errors import InputError
from dpjax.io.cache import file_states
from dpjax.io.code import PACKAGE, is_library
from dpjax.privacy.guarantee import as_json
from dpjax.sweep.experiment import Experiment
from dpjax.sweep.grid import Request
from dpjax.sweep.hosts import Arrays
from dpjax.sweep.jobs import Advance, BatchRunner, Sweep
from dpjax.sweep.points import Failure, Point, prepare_points, texts_of
from dpjax.sweep.storage import Scan, Store

log = logging.getLogger("dpjax")

# Compiled trials round differently in batches of another size.
_COMPILED_TOLERANCE, _PYTHON_TOLERANCE = 1e-4, 1e-6
# One trial can agree by chance, as a score of 0 or 1 does, so quick code is checked on more.
_CHECK_SECONDS = 2.0
_NO_WANDB = {"mode": "disabled", "name": None}
_module_states: dict[str, tuple[object, Hashable]] = {}  # by name: the spec, and the file's state


def set_aside_changed(
    request: Request,
    points: Sequence[Point],
    scan: Scan,
    find_changes: Callable[[Sequence[Point]], list[Failure]],
) -> set[str]:
    """Move aside the stored points that the user's code no longer gives, and return their ids.

    `find_changes` runs `changed_points` wherever the sweep's trials run.
    """
    trusted, store = request.visit.trusted, Store(request.out)
    doubtful = {
        point: header
        for point, header in scan.headers.items()
        if (request.is_users_experiment or header["sources"]) and (store.out, point) not in trusted
    }
    asked = [point for point in points if point.id in doubtful]
    others, changes = _other_points(request, points, doubtful)
    if asked or others:
        log.info("Running the first trials of %d stored points again.", len(asked) + len(others))
        changes += find_changes([*asked, *others])
    for change in changes:
        if change.point not in doubtful:  # a launcher's task died, which shows nothing
            raise OSError(f"cannot check the stored points: {change.point}: {change.message}")

    # One point may agree by chance, so a change counts against all that run the same code.
    sources = {point: header["sources"] for point, header in scan.headers.items()}
    sources |= {point.id: point.sources for point in points}  # these may have checkpoints
    edited = [doubtful[change.point]["sources"].keys() for change in changes if not change.trace]
    stale = {point for point, own in sources.items() if any(own.keys() >= each for each in edited)}
    stale |= {change.point for change in changes}
    if stale:
        moved, folder = len(stale & scan.headers.keys()), store.set_aside(stale)
        log.warning("%s: %d old points moved to %s", changes[0].message, moved, folder)

    checked = {point.id for point in (*asked, *others)}
    if reused := {point.id for point in asked} - stale:
        log.warning(  # so that a caller in Python sees it too
            "Reusing %d points that ran your code: its file is unchanged, and their first trials "
            "gave the same numbers again. A change elsewhere that touches only later trials would "
            "be missed; if you made one, choose another out.",
            len(reused),
        )
    if (unchecked := doubtful.keys() - checked - stale) and not request.search:
        log.warning(
            "%d other points in %s have code or settings that this command does not name. They "
            "were not checked, and the report shows them as they were stored.",
            len(unchecked),
            store.out,
        )
    trusted.update((store.out, point) for point in checked | {point.id for point in points})
    return stale


def changed_points(
    experiment: Experiment, jobs: Sequence[Sequence[Point]], sweep: Sweep, _: Advance
) -> list[Failure]:
    """Run each point's first trials again, and return those that differ or fail, named by id."""
    store, changes = Store(sweep.out), []
    for job in jobs:
        # In a folder of its own, where a long trial finds no checkpoint.
        with tempfile.TemporaryDirectory(prefix=".check-", dir=sweep.out) as folder:
            apart = dataclasses.replace(sweep, out=Path(folder), wandb=_NO_WANDB)
            changes += _changed_in_job(experiment, job, apart, store, _CHECK_SECONDS / len(jobs))
    return changes


def _changed_in_job(
    experiment: Experiment, job: Sequence[Point], sweep: Sweep, store: Store, seconds: float
) -> list[Failure]:
    """Check a job's first batch, and later ones for about `seconds`. Return what has changed."""
    deadline = time.monotonic() + seconds
    stored = {point: min(store.count(point.id), sweep.trials) for point in job}
    first, left, changes = 0, list(job), []
    try:
        runner = BatchRunner(experiment, job, sweep)
        while left:
            runner.draw(first)
            for point in left:
                try:
                    name = _first_difference(experiment, point, runner.run(point, 0), first, store)
                except Exception as error:
                    changes.append(Failure.of(point.id, error))
                    continue
                if name:
                    changes.append(Failure(point.id, f"your code now gives another {name}", ""))
            first += runner.batching.size
            changed, has_time = {each.point for each in changes}, time.monotonic() < deadline
            left = [p for p in left if has_time and first < stored[p] and p.id not in changed]
    except Exception as error:  # of the data stage, which all the points share
        changes += [Failure.of(point.id, error) for point in left]
    return changes


def _other_points(
    request: Request, points: Sequence[Point], headers: Mapping[str, Mapping[str, Any]]
) -> tuple[list[Point], list[Failure]]:
    """Prepare the stored points that were not asked for, since the report shows them too.

    A folder must not choose what code runs or which files are read. So this takes only the points
    whose every text and path is also in this command. The failures are those that have changed.
    """
    named = {text for point in points for text in texts_of(settings.plain(point.asked))}
    asked, experiment = {point.id for point in points}, request.experiment
    others, changes = [], []
    for point, header in headers.items():
        if point in asked or not texts_of(header["asked"]) <= named:
            continue
        try:
            config = settings.build(experiment.config, header["asked"])
            prepared, failures = prepare_points(experiment, [config], str(request.visit.code))
        except InputError as error:
            prepared, failures = [], [Failure.of(point, error)]
        if failures:
            changes.append(dataclasses.replace(failures[0], point=point))
        elif prepared[0].id != point:
            changes.append(Failure(point, "your code now derives other settings", ""))
        else:
            others += prepared
    return others, changes


def _first_difference(
    experiment: Experiment, point: Point, outputs: Arrays, first: int, store: Store
) -> str | None:
    """Return the name of something that is not as stored from trial `first` on, or else None."""
    if (stored := store.read(point.id)) is None:
        return None  # another process has just moved it aside
    (rows, header), guarantee = stored, point.setup.guarantee
    if header["guarantee"] != (guarantee and as_json(guarantee)):
        return "guarantee"
    old = {name: each[first:] for name, each in store.arrays(point.id, rows.num_rows).items()}
    rows = rows.slice(first)
    if experiment.array_trials == 0:
        outputs = {name: outputs[name] for name in experiment.metrics if name in outputs}
    size = min([rows.num_rows, *map(len, outputs.values())])
    for name in experiment.metrics:
        if rows[name][:size].null_count < size:
            old[name] = rows[name].to_numpy()
    # Times never repeat. They are left out, unless there is nothing else to go by.
    names = sorted(old.keys() | outputs.keys())
    names = [name for name in names if "seconds" not in name.split("_")] or names
    tolerance = _COMPILED_TOLERANCE if experiment.jit else _PYTHON_TOLERANCE
    for name in names:
        if (
            name not in old
            or name not in outputs
            or not _agree(outputs[name], old[name], tolerance)
        ):
            return name
    return None


def _agree(new: np.ndarray, old: np.ndarray, tolerance: float) -> bool:
    """Return whether the trials that both have are equal, up to rounding."""
    size, is_whole = min(len(new), len(old)), new.dtype.kind in "biu"
    new, old = new[:size].astype(float), old[:size].astype(float)
    if is_whole or new.shape != old.shape:
        return np.array_equal(new, old)
    # A value near zero may be the difference of larger ones, and have their rounding error.
    finite = np.abs(old[np.isfinite(old)])
    usual = float(np.median(finite)) if finite.size else 0.0
    return np.allclose(new, old, rtol=tolerance, atol=tolerance * usual, equal_nan=True)


@contextlib.contextmanager
def watching_modules() -> Iterator[None]:
    """Warn of a user's module that was edited since an earlier sweep, and not reloaded."""
    for name, (spec, state) in _users_modules().items():
        old_spec, old_state = _module_states.get(name, (None, None))
        if spec is old_spec and state != old_state:
            log.warning(
                "%s was edited after Python imported it, so this sweep runs its old code; "
                "reload it, or restart Python",
                name,
            )
    try:
        yield
    finally:
        for name, (spec, state) in _users_modules().items():
            if name not in _module_states or _module_states[name][0] is not spec:
                _module_states[name] = spec, state


def _users_modules() -> dict[str, tuple[object, Hashable]]:
    """Return the spec and the file's state of each imported module that is the user's own."""
    found = {}
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if isinstance(module, ModuleType) else None
        if spec and spec.has_location and not name.startswith("_dpjax_user_"):
            path = Path(spec.origin)
            if not (is_library(path) or path.is_relative_to(PACKAGE)):
                found[name] = spec, file_states(path)
    return found
