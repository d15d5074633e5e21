"""Handing jobs to joblib or submitit, with the settings of Hydra's launcher for each."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from omegaconf import OmegaConf

from dpjax import settings
from dpjax.errors import InputError
from dpjax.io.code import Provided, all_provided, looking_in, providing
from dpjax.sweep import devices
from dpjax.sweep.engine import Engine, composed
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
_MOST_TASKS = 64  # each task has a cost of its own, so many jobs share one


@dataclasses.dataclass(frozen=True)
class _Work:
    """What a new process needs, as plain values. It starts afresh: a fork of JAX would hang."""

    folder: Path  # that relative paths start from
    variables: dict[str, str]  # from hydra.job.env_set and env_copy
    module: str
    config_dir: Path | None
    sweep: Sweep
    tasks: list[dict[str, dict[str, Any]]]  # each point's config as asked, by its id
    function: JobsFunction
    provided: dict[str, Provided]  # the launchers pickle a notebook's functions by value


def check_launcher(engine: Engine) -> None:
    """Refuse to start several processes on this machine's TPU."""
    if engine.on_this_machine and not engine.in_process and jax.default_backend() == "tpu":
        raise InputError(
            "processes cannot share a TPU; leave out hydra/launcher, and the sweep uses every chip"
        )


def launch(
    request: Request,
    function: JobsFunction,
    jobs: Sequence[Sequence[Point]],
    sweep: Sweep,
    advance: Callable[[int], None] = lambda _: None,
) -> list[Failure]:
    """Call `function` on the jobs in the launcher's processes, and return all their failures."""
    folder = Store(request.out).new_folder("launcher")  # empty, as submitit unpickles what it finds
    given, variables = _read_settings(request.engine, folder)
    packed = pack(jobs, request.engine.tasks or min(len(jobs), _MOST_TASKS))
    tasks = [{point.id: settings.plain(point.asked) for point in task} for task in packed]
    module, passed = str(request.spec.module), dict(all_provided())
    work = _Work(Path.cwd(), variables, module, request.config_dir, sweep, tasks, function, passed)
    with _following(work, advance):
        try:
            if request.engine.launcher == "JoblibLauncher":
                results = _run_with_joblib(work, given, folder.parent.absolute())
            else:
                cluster = "slurm" if request.engine.launcher == "SlurmLauncher" else "local"
                results = _run_with_submitit(work, given, cluster)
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


def _read_settings(engine: Engine, folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the launcher's settings, and the environment variables that its tasks get."""
    with composed(engine.overrides) as config:
        config.hydra.sweep.dir = str(folder.absolute()).replace("${", r"\${")
        launcher = config.hydra.launcher
        given = {key: launcher[key] for key in launcher if key != "_target_"}
        given = {
            k: OmegaConf.to_object(v) if OmegaConf.is_config(v) else v for k, v in given.items()
        }
        return given, {name: str(value) for name, value in config.hydra.job.env_set.items()}


def _run_with_joblib(work: _Work, given: Mapping[str, Any], locks: Path) -> list[_Result]:
    """Run the tasks in worker processes, each of which has one GPU if there are any."""
    import joblib  # slow to import

    # Hydra holds some numbers as text, since they may also be "auto" or "2*n_jobs".
    given = {k: int(v) if isinstance(v, str) and v.isdigit() else v for k, v in given.items()}
    cards = devices.gpu_cards()
    if cards and given["n_jobs"] == -1:
        given["n_jobs"] = len(cards)
    start = {"initializer": devices.start_worker, "initargs": (cards, locks)}
    parallel = joblib.Parallel(**given | start | {"backend": "loky"})
    done = parallel(joblib.delayed(_try_task)(work, number) for number in range(len(work.tasks)))
    return [failures.copy for failures in done]


def _try_task(work: _Work, number: int) -> list[Failure]:
    """Run a task, and return its error as a failure, since joblib would stop the other tasks."""
    try:
        return _run_task(work, number)
    except Exception as error:
        return [Failure.of(f"task {number}", error)]


def _run_with_submitit(work: _Work, given: dict[str, Any], cluster: str) -> list[_Result]:
    """Submit the tasks as one array, and return what waits for each.

    Hydra's own launcher stops waiting at the first task that dies, while the others still run.
    """
    import submitit  # an extra

    folder = given.pop("submitit_folder")
    named = {k if k in _FOR_ANY_CLUSTER else f"{cluster}_{k}": v for k, v in given.items()}
    requeuing = {key: named.pop(key) for key in ["slurm_max_num_timeout"] if key in named}
    executor = submitit.AutoExecutor(folder, cluster, **requeuing)
    executor.update_parameters(**named)
    jobs = executor.map_array(_RequeuedTask(work), range(len(work.tasks)))
    return [lambda job=job: job.results()[0] for job in jobs]  # type: ignore[misc]


@dataclasses.dataclass(frozen=True)
class _RequeuedTask:
    """A task that submitit queues again after a pre-emption. It goes on from its saved trials."""

    work: _Work

    def __call__(self, number: int) -> list[Failure]:
        os.environ.update(self.work.variables)
        devices.configure(cpu_devices=1)
        return _run_task(self.work, number)

    def checkpoint(self, number: int) -> object:
        import submitit

        return submitit.helpers.DelayedSubmission(self, number)


def stop_idle_workers() -> None:
    """Stop the processes that joblib keeps between sweeps, with the modules that they imported."""
    from joblib.externals.loky import get_reusable_executor

    get_reusable_executor(reuse=True).shutdown(wait=True)


def pack(jobs: Sequence[Sequence[Point]], tasks: int) -> list[list[Point]]:
    """Deal whole jobs out to the tasks in turn. With more tasks than jobs, halve the largest."""
    parts = list(jobs)
    while len(parts) < tasks and len(largest := max(parts, key=len)) > 1:
        parts = [*(part for part in parts if part is not largest), largest[::2], largest[1::2]]
    return [[p for part in parts[i::tasks] for p in part] for i in range(min(tasks, len(parts)))]


def _run_task(work: _Work, number: int) -> list[Failure]:
    os.chdir(work.folder)  # joblib keeps its workers from one sweep to the next
    task = work.tasks[number]
    with _environment(work.variables), looking_in(work.config_dir), providing(work.provided):
        experiment, source = load_experiment(work.module, work.config_dir)
        configs = [settings.build(experiment.config, values) for values in task.values()]
        points, failures = prepare_points(experiment, configs, code_hash(experiment, source))
        if any(point.id not in task for point in points):
            raise InputError("this worker's code or input differs from the launching process's")
        return failures + work.function(experiment, group_jobs(experiment, points), work.sweep)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables for one task. With n_jobs=1, joblib runs it in the caller's process."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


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
