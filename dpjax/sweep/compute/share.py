"""One host's share of a job: drawing a batch of trials' data, and running a point on it."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpjax.errors import InputError
from dpjax.sweep.compute import hosts, sharing
from dpjax.sweep.compute.batching import (
    Batching,
    choose_batching,
    key_shape,
    shapes_of,
    stage_needs,
    trial_bytes,
)
from dpjax.sweep.compute.compiling import Compiler, is_brief
from dpjax.sweep.compute.recorder import check_outputs
from dpjax.sweep.compute.trials import DataConfig, batched, freeze, replicate, stages, trial_keys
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
    shares: bool = True  # points that differ only in numbers share the first part of a trial
    hasty: bool = False  # a program with little work to do is not optimised


def data_arguments(experiment: Experiment, point: Point) -> Any:
    """What follows the key in a call of the data stage."""
    config = DataConfig.of(experiment, point.config)
    return freeze((config, experiment.load(config)) if experiment.load else (config,))


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    """What the points whose arguments have the same shapes run on a batch of trials."""

    own: Callable[..., Any]
    shared: Callable[..., Any] | None = None  # once a batch; `own` gets its result beside the data


class Share:
    """This host's trials of each batch, which is all of them if it is alone."""

    def __init__(self, experiment: Experiment, job: Sequence[Point], sweep: Sweep) -> None:
        self.experiment, self.job, self.sweep = experiment, job, sweep
        self.programs: dict[Point, _Program] = {}
        self.data_args, self.batching = data_arguments(experiment, job[0]), Batching()
        _check_inputs(job)
        if experiment.jit:
            need = trial_bytes(experiment, job, self.data_args)
            self.batching = choose_batching(need, -(-sweep.trials // hosts.total()))

    def compile(self, compiler: Compiler, points: Collection[Point]) -> None:
        """Begin to compile what these of its points run."""
        (draw, trial), sweep, devices = stages(self.experiment), self.sweep, self.batching.devices
        keys = jax.ShapeDtypeStruct((self.batching.size,), key_shape().dtype)

        def start(stage: Any, data: Any, args: Any, hasty: bool, in_turn: bool = False) -> Any:
            return compiler.start(batched(stage, devices, in_turn, hasty), keys, data, args)

        drawn = stage_needs(draw, None, self.data_args)
        hasty = sweep.hasty and is_brief(drawn.jaxpr, [self.data_args], sweep.trials)
        self.drawing, data = start(draw, None, self.data_args, hasty, self.batching.draws_in_turn)
        for alike in (each for each in _by_shapes(self.job) if any(p in points for p in each)):
            args = [freeze(point.setup.args) for point in alike]
            needs = stage_needs(trial, drawn.outputs, args[0])
            differs = sharing.differing(args) if sweep.shares else ()
            if sharing.pays(needs.jaxpr, differs, needs.size):
                first, rest = sharing.halves(trial, differs)
                shared, carried = start(first, data, args[0], False)
                own, _ = start(rest, (data, carried), args[0], False, self.batching.spills(carried))
                program = _Program(own, shared)
            else:
                hasty = sweep.hasty and is_brief(needs.jaxpr, args, sweep.trials)
                program = _Program(start(trial, data, args[0], hasty)[0])
            self.programs |= dict.fromkeys(alike, program)

    def draw(self, first: int) -> None:
        self.first, self.data, stage = first, None, stages(self.experiment)[0]
        self.shared: tuple[_Program | None, Any] = None, None
        self.begun: dict[Point, Any] = {}  # so that the devices work while the host saves
        data_keys, self.keys = trial_keys(self.job[0].config.seed, first, self.batching.size)
        if first >= self.sweep.trials:
            return
        if self.experiment.jit:
            self.data_args = replicate(self.data_args, self.batching.devices)
            self.data = self.drawing(data_keys, None, self.data_args)
        else:
            self.data = stage(data_keys[0], None, self.data_args)

    def run(self, point: Point, done: int, following: Point | None) -> hosts.Arrays:
        """The outputs with the trials along their first axis, or none if no trial is wanted."""
        if self.first >= self.sweep.trials or self.first + self.batching.size <= done:
            return {}
        if self.experiment.jit:
            outputs = self.begun.pop(point) if point in self.begun else self._begin(point)
            if following and self.batching.per_device > 1:  # so there is memory for both
                with contextlib.suppress(Exception):  # it is met again in that point's turn
                    self.begun[following] = self._begin(following)
            outputs = jax.device_get(outputs)
        else:
            stage, args = stages(self.experiment)[1], freeze(point.setup.args)
            outputs = self._run_one(functools.partial(stage, self.keys[0], self.data, args), point)
            if isinstance(outputs, Mapping):
                outputs = {name: np.asarray(value)[None] for name, value in outputs.items()}
        check_outputs(self.experiment, outputs)
        return outputs

    def _begin(self, point: Point) -> Any:
        """Only the last program's shared part is kept, so its points should run in a row."""
        program, args = self.programs[point], freeze(point.setup.args)
        if program.shared is None:
            return program.own(self.keys, self.data, args)
        if self.shared[0] is not program:
            self.shared = None, None
            self.shared = program, program.shared(self.keys, self.data, args)
        return program.own(self.keys, (self.data, self.shared[1]), args)

    def _run_one(self, trial: Callable[..., Any], point: Point) -> Any:
        gc.collect(0)  # the command line puts collecting off, and a trial's cycles may be large
        if not self.experiment.workspace:
            return trial()
        store, sweep = Store(self.sweep.out), self.sweep
        with open_workspace(store, point, self.first, sweep.name, sweep.wandb) as workspace:
            return trial(workspace)


def _by_shapes(job: Sequence[Point]) -> list[list[Point]]:
    alike: dict[Any, list[Point]] = {}
    for point in job:
        alike.setdefault(shapes_of(freeze(point.setup.args)), []).append(point)
    return list(alike.values())


def _check_inputs(job: Sequence[Point]) -> None:
    """A file edited since the sweep began must not give rows under its old hash."""
    for path, digest in {(getattr(p.config, k), h) for p in job for k, h in p.inputs.items()}:
        if input_hash(path) != digest:
            raise InputError(f"{path} changed during the sweep; run it again")
