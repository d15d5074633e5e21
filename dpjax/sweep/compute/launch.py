"""Handing jobs to a Hydra launcher, such as joblib's or Slurm's."""

import contextlib
import dataclasses
import functools
import importlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig

from dpjax import settings
from dpjax.errors import InputError
from dpjax.files.code import Provided, all_provided, looking_in, providing
from dpjax.sweep.compute import devices
from dpjax.sweep.compute.share import Sweep
from dpjax.sweep.define import catalog
from dpjax.sweep.define.engine import composed
from dpjax.sweep.define.experiment import Experiment
from dpjax.sweep.define.fingerprint import code_hash
from dpjax.sweep.define.points import Failure, Point, group_jobs, prepare_points
from dpjax.sweep.define.request import Request
from dpjax.sweep.store.folder import Store

JobsFunction = Callable[[Experiment, Sequence[Sequence[Point]], Sweep], list[Failure]]

_MOST_TASKS = 64  # an empty Hydra job costs over 0.1 s, so many jobs share one


@dataclasses.dataclass(frozen=True)
class _Work:
    """What a new process needs, as plain values. It starts afresh: a fork of JAX would hang."""

    folder: Path  # that relative paths start from
    caller: int  # the launching process
    module: str
    config_dir: Path | None
    sweep: Sweep
    tasks: list[dict[str, dict[str, Any]]]  # each point's config as asked, by its id
    function: JobsFunction
    provided: dict[str, Provided]  # the launchers pickle a notebook's functions by value


def launch(
    request: Request,
    function: JobsFunction,
    jobs: Sequence[Sequence[Point]],
    sweep: Sweep,
    advance: Callable[[int], None] = lambda _: None,
) -> list[Failure]:
    """Call `function` on the jobs. Tasks return their failures, as Hydra shows only one."""
    packed = pack(jobs, request.engine.tasks or min(len(jobs), _MOST_TASKS))
    tasks = [{point.id: settings.plain(point.asked) for point in task} for task in packed]
    module, passed = str(request.spec.module), dict(all_provided())
    work = _Work(
        Path.cwd(), os.getpid(), module, request.config_dir, sweep, tasks, function, passed
    )
    finished = threading.Event()
    watcher = threading.Thread(target=_watch, args=(work, advance, finished), daemon=True)
    with composed(request.engine.overrides) as config:
        # Submitit unpickles the results that it finds, so each launch starts in an empty folder.
        config.hydra.sweep.dir = str(Store(request.out).new_folder("launcher").absolute()).replace(
            "${", r"\${"
        )
        context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=context, task_function=functools.partial(_run_task, work), config=config
        )
        overrides = [[*request.engine.overrides, f"job={i}"] for i in range(len(tasks))]
        watcher.start()
        try:
            with _outliving_a_dead_task(config.hydra.launcher._target_):
                returns = launcher.launch(overrides, initial_job_idx=0)
        except Exception as error:  # joblib stops every worker when one dies
            return [Failure.of("a worker", error)]
        finally:
            finished.set()
            watcher.join()
    failures = []
    for number, result in enumerate(returns):
        try:
            failures += result.return_value
        except Exception as error:
            points = packed[number]
            label = f"task {number}, of {len(points)} points from {points[0].label}"
            failures.append(Failure.of(label, error))
    return failures


def stop_idle_workers() -> None:
    """Stop the processes that joblib keeps between sweeps, with the modules that they imported."""
    from joblib.externals.loky import get_reusable_executor

    get_reusable_executor(reuse=True).shutdown(wait=True)


def pack(jobs: Sequence[Sequence[Point]], tasks: int) -> list[list[Point]]:
    """Whole jobs, dealt out in turn. With more tasks than jobs, the largest are halved."""
    parts = list(jobs)
    while len(parts) < tasks and len(largest := max(parts, key=len)) > 1:
        parts = [*(part for part in parts if part is not largest), largest[::2], largest[1::2]]
    return [[p for part in parts[i::tasks] for p in part] for i in range(min(tasks, len(parts)))]


@contextlib.contextmanager
def _outliving_a_dead_task(launcher: str) -> Iterator[None]:
    """Hydra's submitit launcher would stop waiting at the first one, while the others still run."""
    if "submitit" not in launcher:
        yield
        return
    job: Any = importlib.import_module("submitit").Job
    results = job.results

    def or_failure(task: Any) -> Any:
        try:
            return results(task)
        except Exception as error:
            return [JobReturn(status=JobStatus.FAILED, _return_value=error)]

    job.results = or_failure
    try:
        yield
    finally:
        job.results = results


def _run_task(work: _Work, config: DictConfig) -> list[Failure]:
    os.chdir(work.folder)  # joblib keeps its workers from one sweep to the next
    if os.getpid() != work.caller:  # joblib runs a lone job in the caller's process
        devices.configure(cpu_devices=1)  # the launcher spreads the work over the cores
    with looking_in(work.config_dir), providing(work.provided):
        return _run_points(work, work.tasks[config.job])


def _run_points(work: _Work, task: dict[str, dict[str, Any]]) -> list[Failure]:
    experiment, source = catalog.load(work.module, work.config_dir)
    configs = [settings.build(experiment.config, values) for values in task.values()]
    points, failures = prepare_points(experiment, configs, code_hash(experiment, source))
    if any(point.id not in task for point in points):
        raise InputError("this worker's code or input differs from the launching process's")
    return failures + work.function(experiment, group_jobs(experiment, points), work.sweep)


def _watch(work: _Work, advance: Callable[[int], None], finished: threading.Event) -> None:
    """Follow the workers through what they have saved."""
    store = Store(work.sweep.out)
    seen = {point: store.count(point) for task in work.tasks for point in task}
    last = False
    while not last:
        last = finished.wait(1 + len(seen) / 1000)
        for point in [point for point, done in seen.items() if done < work.sweep.trials]:
            before, seen[point] = seen[point], store.count(point)
            advance(min(seen[point], work.sweep.trials) - before)
