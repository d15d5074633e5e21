"""Running one job's trials on this host, a batch at a time."""

import dataclasses
import gc
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpjax.errors import InputError
from dpjax.sweep.compute import hosts
from dpjax.sweep.compute.batching import Batching, choose_batching, trial_bytes
from dpjax.sweep.compute.recorder import check_outputs
from dpjax.sweep.compute.trials import (
    DataConfig,
    PyTree,
    batched,
    freeze,
    replicate,
    stages,
    trial_keys,
)
from dpjax.sweep.compute.workspace import open_workspace
from dpjax.sweep.define.experiment import Experiment
from dpjax.sweep.define.fingerprint import input_hash
from dpjax.sweep.define.points import Point
from dpjax.sweep.store.folder import Store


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
            self.batching = choose_batching(need, math.ceil(sweep.trials / hosts.total()))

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
