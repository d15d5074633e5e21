"""How many trials run at once, from the memory that one needs."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from dpjax.errors import InputError
from dpjax.memory_limit import intermediate_bytes, memory_limit, variable_bytes
from dpjax.sweep.compute.devices import usable
from dpjax.sweep.compute.trials import PyTree, freeze, stages
from dpjax.sweep.define.experiment import Experiment
from dpjax.sweep.define.points import Point

_CPU_SHARE = 2**25  # bytes a core: larger batches fall out of cache and run no faster
_CORE_CACHE = 2**20  # drawing several trials this large at once is up to half as slow again
_CPU_TOTAL = 2**31
_MOST_TRIALS = 4096  # on a device


@dataclasses.dataclass(frozen=True)
class Batching:
    devices: int = 1
    per_device: int = 1
    draws_in_turn: bool = False  # a device draws its trials' data one by one

    @property
    def size(self) -> int:
        return self.devices * self.per_device


def choose_batching(need: int, trials: int) -> Batching:
    """Choose how many trials run at once, given the bytes that one needs.

    Free memory plays no part, so that a resumed sweep batches and rounds as it did before.
    """
    devices, limit = min(usable(), trials), memory_limit()
    if on_cpu := jax.default_backend() == "cpu":
        devices, share = max(1, min(devices, min(_CPU_TOTAL, limit // 2) // need)), _CPU_SHARE
    else:
        share = limit // 4
    # Four batches or more, so that little is padded and the progress bar moves.
    wanted = min(share // need, trials // (4 * devices), _MOST_TRIALS)
    return Batching(devices, 2 ** int(math.log2(max(wanted, 1))), on_cpu and need > _CORE_CACHE)


class Needs(NamedTuple):
    """What tracing a stage shows. One that cannot be traced fails its points when it runs."""

    size: int = 0  # about the most bytes that it holds at once
    outputs: PyTree = None  # their shapes


def trial_bytes(experiment: Experiment, job: Sequence[Point], data_args: PyTree) -> int:
    """Estimate the most bytes that one trial of the job holds, and refuse one that cannot fit."""
    if not experiment.jit:
        return 1
    data_stage, trial_stage = stages(experiment)
    need, data = stage_needs(data_stage, None, data_args)
    _check_fit(job[0], need)
    for point in job if need else ():
        own = stage_needs(trial_stage, data, freeze(point.setup.args)).size
        _check_fit(point, own)
        need = max(need, own)
    return max(need, 1)


def stage_needs(stage: Any, data: PyTree, args: PyTree) -> Needs:
    return _needs(stage, *shapes_of((data, args)))


def _check_fit(point: Point, need: int) -> None:
    if need > 0.9 * memory_limit():
        raise InputError(
            f"{point.label} cannot fit in memory: one trial needs about {need / 2**30:,.0f} GiB, "
            f"and the device has {memory_limit() / 2**30:,.0f} GiB"
        )


def shapes_of(args: PyTree) -> tuple[Any, tuple[jax.ShapeDtypeStruct, ...]]:
    """Return the structure and shapes of `args`, which are equal where compiled code is shared."""
    leaves, tree = jax.tree.flatten(args)
    types = map(jax.typeof, leaves)
    return tree, tuple(jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types)


@functools.cache
def key_shape() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))


def forget_traces() -> None:
    jax.clear_caches()
    _needs.cache_clear()


@functools.cache
def _needs(stage: Any, tree: Any, shapes: Sequence[jax.ShapeDtypeStruct]) -> Needs:
    try:
        traced = stage.trace(key_shape(), *jax.tree.unflatten(tree, shapes))
    except InputError:
        raise
    except Exception:
        return Needs()
    jaxpr, limit = traced.jaxpr.jaxpr, memory_limit()
    held = sum(map(variable_bytes, [*jaxpr.invars, *jaxpr.outvars]))
    largest = max(intermediate_bytes(jaxpr), default=0)
    need = 1 + held + 4 * largest
    if limit / 8 < need < 64 * limit:  # near enough to ask the compiler, which knows what it fuses
        usage = traced.lower().compile().memory_analysis()
        need = held + usage.temp_size_in_bytes if usage else need
    return Needs(need, traced.out_info)
