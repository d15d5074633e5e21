"""Running a sweep: check everything, run what is missing, and publish the results."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpjax import settings
from dpjax.errors import InputError
from dpjax.io.atomic import write_atomic
from dpjax.io.progress import progress_bar
from dpjax.sweep import hosts
from dpjax.sweep.batches import forget_traces, trial_bytes
from dpjax.sweep.grid import Request, config_keys
from dpjax.sweep.jobs import Advance, Sweep, data_arguments, ignore, input_hashes, run_jobs
from dpjax.sweep.launch import JobsFunction, check_launcher, launch, stop_idle_workers
from dpjax.sweep.points import (
    Failure,
    Point,
    code_hash,
    code_names,
    group_jobs,
    label,
    prepare_points,
)
from dpjax.sweep.reuse import changed_points, set_aside_changed
from dpjax.sweep.storage import Store
from dpjax.sweep.wandb import may_name_users_data, track, warn_if_kept_offline

log = logging.getLogger("dpjax")


@dataclasses.dataclass(frozen=True)
class Checked:
    """A request whose input has passed every check. Nothing is written yet."""

    request: Request
    code: str
    points: list[Point]
    failures: list[Failure]


def check(request: Request, cells: Iterable[Mapping[str, Any]] | None = None) -> Checked:
    """Prepare the request's points, or those of these cells, and refuse any bad input."""
    store = Store(request.out)
    store.check_folder(request.name, request.search)
    store.check_links()
    check_launcher(request.engine)
    code = request.visit.code = request.visit.code or code_hash(request.experiment, request.source)
    configs = list(request.configs(cells))
    if request.is_users_experiment or any(map(code_names, configs)):
        _forget_old_code(request)
    points, failures = prepare_points(request.experiment, configs, code)
    if request.engine.kind != "slurm":  # whose nodes have other memory
        done = {point.id: store.count(point.id) for point in points}
        _check_memory(request, _unfinished(request, points, done))
    return Checked(request, code, points, failures)


def _forget_old_code(request: Request) -> None:
    """Drop, once in a command, what was compiled or imported before the user's latest edit."""
    if request.visit.has_fresh_caches:
        return
    request.visit.has_fresh_caches = True
    forget_traces()
    if request.engine.kind == "joblib":
        stop_idle_workers()


def complete(checked: Checked, command: str, quiet: bool = False) -> tuple[bool, list[Failure]]:
    """Run the missing trials. Return whether there were any, and every failure."""
    request, points, failures = checked.request, checked.points, list(checked.failures)

    def find_changes(stored: Sequence[Point]) -> list[Failure]:
        return _dispatch(checked, changed_points, group_jobs(request.experiment, stored), ignore)

    def open_store() -> list[int]:
        scan = Store(request.out).open(_manifest(request, command) | _hashes(checked))
        stale = set_aside_changed(request, points, scan, find_changes)
        return [0 if point.id in stale else scan.trials.get(point.id, 0) for point in points]

    done = dict(zip((point.id for point in points), hosts.from_first(open_store), strict=True))
    if not quiet:
        log.info("%s", _status(request, points, done))
        ours = [point for point in points if done[point.id] and not point.sources]
        if ours and not request.is_users_experiment:
            log.info("Reusing %d points whose settings, files and dpjax are unchanged.", len(ours))
    if missing := sum(max(request.trials - trials, 0) for trials in done.values()):
        bar = contextlib.nullcontext(ignore) if quiet else progress_bar(request.name, missing)
        with bar as advance:
            failures += _dispatch(checked, run_jobs, _unfinished(request, points, done), advance)
    if not hosts.cluster.number:
        save_tracebacks(request.out, failures)
    return missing > 0, failures


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a sweep or a search has left in its folder."""

    request: Request
    points: list[str]
    is_new: bool
    failures: list[Failure]


def run_sweep(checked: Checked, command: str) -> Outcome:
    """Run the missing trials, and return what the folder then holds for this request."""
    is_new, failures = complete(checked, command)
    return Outcome(checked.request, [point.id for point in checked.points], is_new, failures)


def reads_users_data(request: Request, points: Iterable[Point]) -> bool:
    """Return whether these points read a user's files, or run their code, which may read any."""
    return request.is_users_experiment or any(
        point.inputs or point.sources or may_name_users_data(vars(point.config)) for point in points
    )


def print_plan(checked: Checked) -> int:
    """Print each point with the trials that it has, and return 1 if any failed to prepare."""
    request = checked.request
    scan = Store(request.out).scan(_hashes(checked))
    done = scan.trials
    for point in checked.points:
        print(f"{done.get(point.id, 0):>7}/{request.trials}  {label(point.config)}")
    print(
        _status(request, checked.points, done),
        f"{len(scan.stale)} stored points are stale.",
    )
    if done and (request.is_users_experiment or any(point.sources for point in checked.points)):
        print("A run first checks that your code still gives the stored numbers.")
    return list_failures(checked.failures)


def check_agreement(checked: Checked) -> None:
    """Refuse to go on unless every host has the same points, trials and number of devices."""
    sizes = [checked.request.trials, jax.local_device_count()]
    mine = np.array([*map(str, sizes), *(point.id for point in checked.points)], bytes)
    if any(not np.array_equal(each["all"], mine) for each in hosts.together(lambda: {"all": mine})):
        raise InputError("the hosts differ in their settings, code, input or number of devices")


def _unfinished(
    request: Request, points: Sequence[Point], done: Mapping[str, int]
) -> list[Sequence[Point]]:
    """Return the jobs in which some point lacks trials."""
    jobs = group_jobs(request.experiment, points)
    return [job for job in jobs if any(done.get(point.id, 0) < request.trials for point in job)]


def _check_memory(request: Request, jobs: Sequence[Sequence[Point]]) -> None:
    """Refuse a point whose one trial cannot fit in memory, before any work is done."""
    for job in jobs:
        try:
            trial_bytes(request.experiment, job, data_arguments(request.experiment, job[0]))
        except InputError:
            raise
        except Exception:
            continue  # not bad input: it fails this job's points when they run


def _dispatch(
    checked: Checked, function: JobsFunction, jobs: Sequence[Sequence[Point]], advance: Advance
) -> list[Failure]:
    """Call `function` on the jobs, here or in a launcher's processes, and return its failures."""
    request = checked.request
    # Other seeds and a search's later rounds run the same code again, so optimising it pays.
    fast_compile = request.quick and not request.search and len(request.grid.get("seed", ())) < 2
    wandb = request.engine.wandb_options(reads_users_data(request, checked.points))
    sweep = Sweep(request.name, request.out, checked.code, request.trials, wandb, fast_compile)
    if request.engine.in_process:
        return function(request.experiment, jobs, sweep, advance)
    return launch(request, function, jobs, sweep, advance)


def _status(request: Request, points: Sequence[Point], done: Mapping[str, int]) -> str:
    finished = sum(done.get(point.id, 0) >= request.trials for point in points)
    return f"{len(points)} points of {request.trials} trials; {finished} are done in {request.out}."


def _hashes(checked: Checked) -> dict[str, Any]:
    """Return the hashes of what this command names. Names in the folder are never looked up."""
    sources = {name: digest for point in checked.points for name, digest in point.sources.items()}
    return {"code": checked.code, "inputs": input_hashes(checked.points), "sources": sources}


def _manifest(request: Request, command: str) -> dict[str, Any]:
    """Return the description of the sweep that its folder keeps as sweep.json."""
    config = request.experiment.config
    kinds = config_keys(request.experiment)
    single = {key: value for key, value in request.spec.grid.items() if not isinstance(value, list)}
    usual = {
        key: settings.coerce(key, value, *kinds[key])
        for key, value in (settings.defaults(config) | single).items()
        if key in kinds and kinds[key][0] is not Path
    }
    return {
        "experiment": request.name,
        "method_key": request.experiment.family and request.experiment.method_key,
        "commands": [command],
        "config_dir": request.config_dir and str(request.config_dir.absolute()),
        "keys": {key: kind.__name__ for key, (kind, _) in kinds.items()},
        "defaults": usual,
        "metrics": list(request.experiment.metrics),
        "has_summary": request.experiment.summary is not None,
        "search": request.search,
        "passed": isinstance(request.source, str),
        "data_keys": list(request.experiment.data_keys),
        "spec": dataclasses.asdict(request.spec),
    }


def save_tracebacks(out: Path, failures: Sequence[Failure]) -> None:
    """Write failures.log, or remove it if nothing failed."""
    if failures:
        text = "\n".join(
            f"failed: {failure.point}: {failure.message}\n{failure.trace}" for failure in failures
        )
        with contextlib.suppress(OSError):  # on a full disk, the list on stderr must still appear
            write_atomic(out / "failures.log", text.encode(errors="replace"))
    else:
        (out / "failures.log").unlink(missing_ok=True)


def list_failures(failures: Sequence[Failure], out: Path | None = None) -> int:
    """Log each failure, and return the exit status."""
    for failure in failures:
        log.error("failed: %s: %s", failure.point, failure.message)
    if failures and out:
        log.error("%d failed; the tracebacks are in %s", len(failures), out / "failures.log")
    return int(bool(failures))


def publish(outcome: Outcome, is_command: bool) -> int:
    """Write the folder's report, and log to W&B. Return 1 if the summary stage failed."""
    from dpjax.sweep.report import track_sweep, write_report  # matplotlib is slow to import
    from dpjax.sweep.results import Results

    request, store = outcome.request, Store(outcome.request.out)
    if not store.ids():
        return 0
    # W&B gets the whole folder, which may hold the points of earlier commands.
    has_users_data = request.is_users_experiment or _holds_users_data(store)
    options = request.engine.wandb_options(has_users_data)
    warn_if_kept_offline(request.engine.wandb, options)
    report = write_report(Results(store.out), request.experiment.summary)
    if is_command:
        print(report.text())
    content = functools.partial(track_sweep, report, outcome.points)
    track(request.out, options, outcome.is_new, content, is_command)
    return report.status


def _holds_users_data(store: Store) -> bool:
    headers = (stored[1] for stored in map(store.read, store.ids()) if stored)
    return any(
        header["inputs"] or header.get("sources") or may_name_users_data(header["config"])
        for header in headers
    )
