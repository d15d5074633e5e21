"""Handing jobs to joblib or submitit, with the settings of Hydra's launcher for each."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import jax

from dpjax import settings
from dpjax.errors import InputError
from dpjax.io.code import Provided, all_provided, looking_in, providing
from dpjax.sweep import devices
from dpjax.sweep.engine import LOGS, Engine
from dpjax.sweep.experiment import Experiment, load_experiment
from dpjax.sweep.grid import Request
from dpjax.sweep.jobs import Advance, Sweep, ignore
from dpjax.sweep.points import Failure, Point, code_hash, group_jobs, prepare_points
from dpjax.sweep.storage import Store

if TYPE_CHECKING:
    import submitit

JobsFunction = Callable[[Experiment, Sequence[Sequence[Point]], Sweep, Advance], list[Failure]]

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

    def __call__(self, number: int, is_new_process: bool = False) -> list[Failure]:
        """Run one task. Its error comes back as a failure, since joblib would stop the others."""
        os.chdir(self.folder)  # joblib keeps its workers from one sweep to the next
        try:
            with (
                mock.patch.dict(os.environ, self.variables),  # with n_jobs=1, this is the caller
                looking_in(self.config_dir),
                providing(self.provided),
            ):
                if is_new_process:
                    devices.configure(cpu_devices=1)
                return self._run(self.tasks[number])
        except Exception as error:
            return [Failure.of(f"task {number}", error)]

    def checkpoint(self, *arguments: object) -> object:
        """Have submitit queue a pre-empted task again. It goes on from its saved trials."""
        import submitit

        return submitit.helpers.DelayedSubmission(self, *arguments)

    def _run(self, task: Mapping[str, Mapping[str, Any]]) -> list[Failure]:
        experiment, source = load_experiment(self.module, self.config_dir)
        configs = [settings.build(experiment.config, values) for values in task.values()]
        points, failures = prepare_points(experiment, configs, code_hash(experiment, source))
        if any(point.id not in task for point in points):
            raise InputError("this worker's code or input differs from the launching process's")
        jobs = group_jobs(experiment, points)
        return failures + self.function(experiment, jobs, self.sweep, ignore)


def check_launcher(engine: Engine) -> None:
    """Refuse to start several processes on this machine's TPU."""
    if engine.kind in ("joblib", "local") and jax.default_backend() == "tpu":
        raise InputError(
            "processes cannot share a TPU; leave out hydra/launcher, and the sweep uses every chip"
        )


def launch(
    request: Request,
    function: JobsFunction,
    jobs: Sequence[Sequence[Point]],
    sweep: Sweep,
    advance: Advance,
) -> list[Failure]:
    """Call `function` on the jobs in the launcher's processes, and return all their failures."""
    engine = request.engine
    folder = Store(request.out).new_folder("launcher")  # empty, as submitit unpickles what it finds
    given = {key: value for key, value in engine.launcher.items() if key != "_target_"}
    packed = pack(jobs, engine.tasks or min(len(jobs), _MOST_TASKS))
    work = _Work(
        folder=Path.cwd(),
        variables=engine.variables,
        module=str(request.spec.module),
        config_dir=request.config_dir,
        sweep=sweep,
        tasks=[{point.id: settings.plain(point.asked) for point in task} for task in packed],
        function=function,
        provided=dict(all_provided()),
    )
    failures = []
    with _following(work, advance):
        try:
            if engine.kind == "joblib":
                return _run_with_joblib(work, given, folder.parent.absolute())
            submitted = _submit(work, given, engine.kind, folder.absolute())
        except Exception as error:  # joblib stops every worker when one dies
            return [Failure.of("a worker", error)]
        # Hydra's own launcher stops waiting at the first task that dies, while the others run.
        for number, (points, task) in enumerate(zip(packed, submitted, strict=True)):
            try:
                failures += task.results()[0]
            except Exception as error:
                label = f"task {number}, of {len(points)} points from {points[0].label}"
                failures.append(Failure.of(label, error))
    return failures


def _run_with_joblib(work: _Work, given: Mapping[str, Any], locks: Path) -> list[Failure]:
    """Run the tasks in worker processes, each of which has one GPU if there are any."""
    import joblib  # slow to import

    # Hydra holds some numbers as text, since they may also be "auto" or "2*n_jobs".
    given = {k: int(v) if isinstance(v, str) and v.isdigit() else v for k, v in given.items()}
    cards = devices.gpu_cards()
    if cards and given["n_jobs"] == -1:
        given["n_jobs"] = len(cards)
    start = {"initializer": devices.start_worker, "initargs": (cards, locks)}
    parallel = joblib.Parallel(**given | start | {"backend": "loky"})
    done = parallel(joblib.delayed(work)(number) for number in range(len(work.tasks)))
    return [failure for failures in done for failure in failures]


def _submit(
    work: _Work, given: dict[str, Any], cluster: str, logs: Path
) -> "list[submitit.Job[list[Failure]]]":
    """Submit the tasks as one array."""
    import submitit  # an extra

    folder = given.pop("submitit_folder").replace(LOGS, str(logs))
    named = {k if k in _FOR_ANY_CLUSTER else f"{cluster}_{k}": v for k, v in given.items()}
    requeuing = {key: named.pop(key) for key in ["slurm_max_num_timeout"] if key in named}
    executor = submitit.AutoExecutor(folder, cluster, **requeuing)
    executor.update_parameters(**named)
    return executor.map_array(work, range(len(work.tasks)), [True] * len(work.tasks))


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


@contextlib.contextmanager
def _following(work: _Work, advance: Advance) -> Iterator[None]:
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
