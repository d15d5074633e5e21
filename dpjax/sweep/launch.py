"""Handing jobs to a Hydra launcher, such as joblib's or Slurm's."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from dpjax import settings
from dpjax.errors import InputError
from dpjax.io.code import Provided, all_provided, looking_in, providing
from dpjax.sweep import devices
from dpjax.sweep.engine import composed
from dpjax.sweep.experiment import Experiment, load_experiment
from dpjax.sweep.grid import Request
from dpjax.sweep.jobs import Sweep
from dpjax.sweep.points import Failure, Point, code_hash, group_jobs, prepare_points
from dpjax.sweep.storage import Store

JobsFunction = Callable[[Experiment, Sequence[Sequence[Point]], Sweep], list[Failure]]

_Result = Callable[[], list[Failure]]  # waits for a task, and raises if it died

_FOR_ANY_CLUSTER = (  # submitit takes these settings under their plain names
    *("name", "timeout_min", "mem_gb", "nodes", "stderr_to_stdout"),
    *("cpus_per_task", "gpus_per_node", "tasks_per_node"),
)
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
    folder = Store(request.out).new_folder("launcher")  # empty, as submitit unpickles what it finds
    with composed(request.engine.overrides) as config, _following(work, advance):
        config.hydra.sweep.dir = str(folder.absolute()).replace("${", r"\${")
        try:
            if "submitit" in config.hydra.launcher._target_:
                results = _run_with_submitit(work, config)
            else:
                results = _run_with_hydra(work, config, request.engine.overrides)
        except Exception as error:  # joblib stops every worker when one dies
            return [Failure.of("a worker", error)]
        failures = []
        for number, (points, result) in enumerate(zip(packed, results, strict=True)):
            try:
                failures += result()
            except Exception as error:
                label = f"task {number}, of {len(points)} points from {points[0].label}"
                failures.append(Failure.of(label, error))
    return failures


def _run_with_hydra(work: _Work, config: DictConfig, overrides: Sequence[str]) -> list[_Result]:
    context = HydraContext(GlobalHydra.instance().config_loader(), Callback())  # type: ignore[arg-type]
    launcher = Plugins.instance().instantiate_launcher(
        hydra_context=context, task_function=lambda job: _run_task(work, job.job), config=config
    )
    each = [[*overrides, f"job={number}"] for number in range(len(work.tasks))]
    returns = launcher.launch(each, initial_job_idx=0)
    return [functools.partial(getattr, result, "return_value") for result in returns]


def _run_with_submitit(work: _Work, config: DictConfig) -> list[_Result]:
    """Submit the tasks as one array, with the settings of Hydra's launcher.

    That launcher itself stops waiting at the first task that dies, while the others still run.
    """
    import submitit  # an extra

    given = {key: config.hydra.launcher[key] for key in config.hydra.launcher}
    given = {k: OmegaConf.to_object(v) if OmegaConf.is_config(v) else v for k, v in given.items()}
    cluster = "slurm" if given.pop("_target_").endswith("SlurmLauncher") else "local"
    folder = given.pop("submitit_folder")
    named = {k if k in _FOR_ANY_CLUSTER else f"{cluster}_{k}": v for k, v in given.items()}
    requeuing = {key: named.pop(key) for key in ["slurm_max_num_timeout"] if key in named}
    executor = submitit.AutoExecutor(folder, cluster, **requeuing)
    executor.update_parameters(**named)
    variables = {name: str(value) for name, value in config.hydra.job.env_set.items()}
    jobs = executor.map_array(_RequeuedTask(work, variables), range(len(work.tasks)))
    return [lambda job=job: job.results()[0] for job in jobs]  # type: ignore[misc]


@dataclasses.dataclass(frozen=True)
class _RequeuedTask:
    """A task that submitit queues again after a pre-emption. It goes on from its saved trials."""

    work: _Work
    variables: dict[str, str]

    def __call__(self, number: int) -> list[Failure]:
        os.environ.update(self.variables)
        return _run_task(self.work, number)

    def checkpoint(self, number: int) -> object:
        import submitit

        return submitit.helpers.DelayedSubmission(self, number)


def stop_idle_workers() -> None:
    """Stop the processes that joblib keeps between sweeps, with the modules that they imported."""
    from joblib.externals.loky import get_reusable_executor  # type: ignore[import-untyped]

    get_reusable_executor(reuse=True).shutdown(wait=True)


def pack(jobs: Sequence[Sequence[Point]], tasks: int) -> list[list[Point]]:
    """Deal whole jobs out to the tasks in turn. With more tasks than jobs, halve the largest."""
    parts = list(jobs)
    while len(parts) < tasks and len(largest := max(parts, key=len)) > 1:
        parts = [*(part for part in parts if part is not largest), largest[::2], largest[1::2]]
    return [[p for part in parts[i::tasks] for p in part] for i in range(min(tasks, len(parts)))]


def _run_task(work: _Work, number: int) -> list[Failure]:
    os.chdir(work.folder)  # joblib keeps its workers from one sweep to the next
    if os.getpid() != work.caller:  # joblib runs a lone job in the caller's process
        devices.configure(cpu_devices=1)  # the launcher spreads the work over the cores
    with looking_in(work.config_dir), providing(work.provided):
        return _run_points(work, work.tasks[number])


def _run_points(work: _Work, task: dict[str, dict[str, Any]]) -> list[Failure]:
    experiment, source = load_experiment(work.module, work.config_dir)
    configs = [settings.build(experiment.config, values) for values in task.values()]
    points, failures = prepare_points(experiment, configs, code_hash(experiment, source))
    if any(point.id not in task for point in points):
        raise InputError("this worker's code or input differs from the launching process's")
    return failures + work.function(experiment, group_jobs(experiment, points), work.sweep)


@contextlib.contextmanager
def _following(work: _Work, advance: Callable[[int], None]) -> Iterator[None]:
    """Report the workers' progress from a thread, by counting the trials that they have saved."""
    store, trials, finished = Store(work.sweep.out), work.sweep.trials, threading.Event()
    seen = {point: store.count(point) for task in work.tasks for point in task}

    def follow() -> None:
        is_last = False
        while not is_last:
            is_last = finished.wait(1 + len(seen) / 1000)
            for point in [point for point, done in seen.items() if done < trials]:
                before, seen[point] = seen[point], store.count(point)
                advance(min(seen[point], trials) - before)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
