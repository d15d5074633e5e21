"""Running a job: draw each batch of trials' data once, run every point on it, and save the rows."""

import contextlib
import dataclasses
import functools
import gc
import importlib.metadata
import math
import platform
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import numpy as np
import pyarrow as pa

from dpjax import settings
from dpjax.errors import InputError, unknown
from dpjax.privacy.guarantee import as_json
from dpjax.sweep import hosts
from dpjax.sweep.batches import (
    Batching,
    DataConfig,
    PyTree,
    batched,
    choose_batching,
    freeze,
    replicate,
    stages,
    trial_bytes,
    trial_keys,
)
from dpjax.sweep.experiment import Experiment, Workspace
from dpjax.sweep.points import Failure, Point, input_hash
from dpjax.sweep.storage import Store
from dpjax.sweep.wandb import is_address, live_curves
from dpjax.version import version

_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_()}  # any other key is text
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "scipy")

_SAVE_EVERY = 15.0  # seconds of work that a kill can cost

Advance = Callable[[int], None]  # hears of each number of trials that are done, or given up


def ignore(_: int) -> None:
    """Report no progress."""


class _Batch(NamedTuple):
    stop: int  # the trials that the point has, with these
    metrics: pa.Table
    arrays: dict[str, np.ndarray]


class Recorder:
    """Holds a point's finished trials until they are saved. Without a store it drops them."""

    def __init__(
        self, experiment: Experiment, point: Point, code: str, done: int, store: Store | None
    ) -> None:
        self.experiment, self.point, self.code, self.store = experiment, point, code, store
        self.saved = done
        self.batches: list[_Batch] = []

    @property
    def done(self) -> int:
        return self.batches[-1].stop if self.batches else self.saved

    def add(self, outputs: hosts.Arrays, first: int, stop: int) -> None:
        """Take the trials that are new from a batch that starts at trial `first`."""
        if stop <= self.done:
            return
        new = {name: values[self.done - first : stop - first] for name, values in outputs.items()}
        absent = pa.nulls(stop - self.done, pa.float64())
        metrics = {
            name: new.pop(name).astype(float) if name in new else absent
            for name in self.experiment.metrics
        }
        limit = self.experiment.array_trials
        wanted = None if limit is None else max(limit - self.done, 0)
        arrays = {name: values[:wanted].copy() for name, values in new.items()}
        self.batches.append(_Batch(stop, pa.table(metrics), arrays))

    def save(self) -> None:
        """Append the trials that it holds to the store."""
        if self.batches and self.store:
            held = [batch.arrays for batch in self.batches]
            arrays = {name: np.concatenate([each[name] for each in held]) for name in held[0]}
            self.store.append(self._header(), self._rows(), arrays)
        self.saved, self.batches = self.done, []

    def _rows(self) -> pa.Table:
        size, guarantee = self.done - self.saved, self.point.setup.guarantee
        kinds = settings.field_types(self.experiment.config)
        columns = {
            key: pa.repeat(pa.scalar(value, _TYPES.get(kinds[key][0], pa.string())), size)
            for key, value in settings.plain(self.point.config).items()
        }
        certified = pa.scalar(float(guarantee.epsilon) if guarantee else None, pa.float64())
        columns["epsilon_certified"] = pa.repeat(certified, size)
        columns["trial"] = pa.array(np.arange(self.saved, self.done), pa.int64())
        metrics = pa.concat_tables(batch.metrics for batch in self.batches)
        return pa.table(columns | {name: metrics[name] for name in self.experiment.metrics})

    def _header(self) -> dict[str, Any]:
        point, guarantee = self.point, self.point.setup.guarantee
        return {
            "id": point.id,
            "code": self.code,
            "config": settings.plain(point.config),
            "asked": settings.plain(point.asked),
            "derived": [key for key, value in vars(point.asked).items() if value is None],
            "inputs": input_hashes([point]),
            "sources": point.sources,
            "guarantee": guarantee and as_json(guarantee),
            **_environment(),
        }


def check_outputs(experiment: Experiment, outputs: object) -> None:
    """Refuse a batch's outputs unless metrics have one number a trial, and arrays more."""
    if not isinstance(outputs, Mapping):
        raise TypeError(f"a trial must return a dict, got {type(outputs).__name__}")
    for name, values in outputs.items():
        if name in experiment.metrics and values.ndim != 1:
            raise TypeError(f"metric {name} must be a scalar, got shape {values.shape[1:]}")
        if name not in experiment.metrics and values.ndim == 1:
            raise unknown("metric", name, experiment.metrics)
        if values.dtype.kind in "OUSc":
            raise TypeError(f"{name} must hold real numbers, got {values.dtype}")


def input_hashes(points: Iterable[Point]) -> dict[str, str]:
    """Return each input's hash under its path, both as typed and in full.

    The next command may name the file either way.
    """
    files = {(getattr(p.config, key), digest) for p in points for key, digest in p.inputs.items()}
    return {
        str(name): digest
        for path, digest in files
        for name in (path, Path(path).expanduser().resolve())
    }


@functools.cache
def _environment() -> dict[str, Any]:
    """Return the versions and the kind of device, which each point's header records."""
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {
        "versions": {"python": platform.python_version(), "dpjax": version()} | versions,
        "device": jax.local_devices()[0].device_kind,
    }


@contextlib.contextmanager
def open_workspace(
    store: Store, point: Point, trial: int, name: str, wandb: Mapping[str, Any]
) -> Iterator[Workspace]:
    """Lock a trial's folder and yield its workspace. Another process waits for its turn."""
    folder = store.work_path(point.id) / str(trial)
    folder.mkdir(parents=True, exist_ok=True)
    # Text and paths may be the user's data.
    config = {
        key: value
        for key, value in vars(point.config).items()
        if (key == "method" and not is_address(value)) or isinstance(value, (int, float))
    }
    title = f"{name}-{point.id[:6]}-{trial}"
    with filelock.FileLock(folder / ".lock"), live_curves(store.out, wandb, title, config) as log:
        yield Workspace(folder, log)


@dataclasses.dataclass(frozen=True)
class Sweep:
    """What a sweep's jobs share, as plain values that another process can take."""

    name: str
    out: Path
    code: str
    trials: int
    wandb: Mapping[str, Any]
    fast_compile: bool = False  # on a CPU, leave the compiled code unoptimised


def data_arguments(experiment: Experiment, point: Point) -> PyTree:
    """Return the arguments that follow the key in a call of the data stage."""
    config = DataConfig.of(experiment, point.config)
    return freeze((config, experiment.load(config)) if experiment.load else (config,))


class BatchRunner:
    """Draws the data of a batch of trials once, and runs each of a job's points on it."""

    def __init__(self, experiment: Experiment, job: Sequence[Point], sweep: Sweep) -> None:
        self.experiment, self.seed, self.sweep = experiment, job[0].config.seed, sweep
        self.data_args = data_arguments(experiment, job[0])
        _check_inputs(job)
        self.batching = Batching()
        if experiment.jit:
            need = trial_bytes(experiment, job, self.data_args)
            self.batching = choose_batching(need, math.ceil(sweep.trials / hosts.cluster.total))

    def draw(self, first: int) -> None:
        """Draw the data of the batch that starts at trial `first`."""
        self.first, self.data = first, None
        if first >= self.sweep.trials:  # the other hosts have the last trials
            return
        stage, _ = stages(self.experiment)
        data_keys, self.keys = trial_keys(self.seed, first, self.batching.size)
        if self.experiment.jit:
            devices, in_turn = self.batching.devices, self.batching.draws_in_turn
            self.data_args = replicate(self.data_args, devices)
            program = batched(stage, devices, in_turn, self.sweep.fast_compile)
            self.data = program(data_keys, None, self.data_args)
        else:
            self.data = stage(data_keys[0], None, self.data_args)

    def run(self, point: Point, done: int) -> hosts.Arrays:
        """Return the batch's outputs with trials on the first axis, or none if all are `done`."""
        if self.first >= self.sweep.trials or self.first + self.batching.size <= done:
            return {}
        _, stage = stages(self.experiment)
        if self.experiment.jit:
            program = batched(stage, self.batching.devices, False, self.sweep.fast_compile)
            outputs = jax.device_get(program(self.keys, self.data, freeze(point.setup.args)))
        else:
            outputs = self._run_as_python(point)
            if isinstance(outputs, Mapping):
                outputs = {name: np.asarray(value)[None] for name, value in outputs.items()}
        check_outputs(self.experiment, outputs)
        return outputs

    def _run_as_python(self, point: Point) -> PyTree:
        gc.collect(0)  # the command line puts collecting off, and a trial's cycles may be large
        _, stage = stages(self.experiment)
        arguments = self.keys[0], self.data, freeze(point.setup.args)
        if not self.experiment.workspace:
            return stage(*arguments)
        store, sweep = Store(self.sweep.out), self.sweep
        with open_workspace(store, point, self.first, sweep.name, sweep.wandb) as workspace:
            return stage(*arguments, workspace)


def _check_inputs(job: Sequence[Point]) -> None:
    """Refuse a file that was edited since the sweep began, whose rows would get its old hash."""
    for path, digest in {(getattr(p.config, k), h) for p in job for k, h in p.inputs.items()}:
        if input_hash(path) != digest:
            raise InputError(f"{path} changed during the sweep; run it again")


def run_jobs(
    experiment: Experiment, jobs: Sequence[Sequence[Point]], sweep: Sweep, advance: Advance = ignore
) -> list[Failure]:
    """Bring each point to the sweep's trials, and return the failures."""
    return [failure for job in jobs for failure in _run_job(experiment, job, sweep, advance)]


def _run_job(
    experiment: Experiment, job: Sequence[Point], sweep: Sweep, advance: Advance
) -> list[Failure]:
    """Run one job's missing trials batch by batch, saving as it goes, and return its failures."""
    store, trials, failures = Store(sweep.out), sweep.trials, []
    counts = hosts.from_first(lambda: [store.count(point.id) for point in job])
    active = dict.fromkeys(
        Recorder(experiment, point, sweep.code, done, None if hosts.cluster.number else store)
        for point, done in zip(job, counts, strict=True)
        if done < trials
    )

    def fail(failed: Sequence[Recorder], error: Exception) -> None:
        for recorder in failed:
            failures.append(Failure.of(recorder.point.label, error))
            advance(trials - recorder.done)
            recorder.save()
            del active[recorder]

    def save_all() -> None:
        for recorder in active:
            recorder.save()

    if not active:
        return []
    try:
        runner = hosts.on_each(lambda: BatchRunner(experiment, job, sweep))
        devices, each, in_turn = hosts.from_first(lambda: [*dataclasses.astuple(runner.batching)])
        runner.batching = Batching(devices, each, bool(in_turn))
    except Exception as error:
        fail(list(active), error)
        return failures

    # Batches start at multiples of their size, wherever an earlier run stopped.
    size = runner.batching.size * hosts.cluster.total
    first = min(recorder.done for recorder in active) // size * size
    next_save = time.monotonic() + _SAVE_EVERY
    try:
        while active:
            starts = range(first, first + size, runner.batching.size)  # one for each host
            stop = min(first + size, trials)
            try:
                hosts.on_each(functools.partial(runner.draw, starts[hosts.cluster.number]))
            except Exception as error:
                fail(list(active), error)
            for recorder in [recorder for recorder in active if recorder.done < stop]:
                before = recorder.done
                try:
                    results = hosts.together(functools.partial(runner.run, recorder.point, before))
                except Exception as error:
                    fail([recorder], error)
                    continue
                for start, outputs in zip(starts, results, strict=True):
                    recorder.add(outputs, start, min(start + starts.step, trials))
                advance(stop - before)
                if stop == trials:
                    recorder.save()
                    del active[recorder]
            first = stop
            if (now := time.monotonic()) > next_save:
                save_all()
                next_save = time.monotonic() + max(_SAVE_EVERY, 10 * (time.monotonic() - now))
    except (KeyboardInterrupt, SystemExit):  # the second is how a pre-empted job is stopped
        save_all()
        raise
    return failures
