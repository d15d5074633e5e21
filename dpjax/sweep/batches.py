"""Batches of trials: their keys, their stages under jit and sharding, and how many fit at once."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dpjax.compiler import check_sound, fast_compile_options
from dpjax.errors import InputError
from dpjax.limits import memory_limit
from dpjax.privacy.secure_keys import seed_words
from dpjax.pytrees import Static, intermediate_bytes, variable_bytes
from dpjax.sweep.devices import usable
from dpjax.sweep.experiment import Config, Experiment, Workspace
from dpjax.sweep.points import Point

PyTree = Any  # of arrays, numbers and static values
Stage = Callable[..., PyTree]

_TRIALS, _SHARED = PartitionSpec("trials"), PartitionSpec()

_CPU_SHARE = 2**25  # bytes a core: larger batches fall out of cache and run no faster
_CORE_CACHE = 2**20  # drawing several trials this large at once is up to half as slow again
_CPU_TOTAL = 2**31
_MOST_TRIALS = 4096  # on a device


@jax.tree_util.register_static
class _Frozen(Static):
    """A leaf that `freeze` made static. `thaw` unwraps these, and no other static values."""


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """The keys of a config that the data stage declared. It can read no others."""

    values: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, experiment: Experiment, config: Config) -> "DataConfig":
        return cls(tuple((key, getattr(config, key)) for key in experiment.data_keys))

    def __getattr__(self, key: str) -> Any:
        try:
            return dict(vars(self).get("values", ()))[key]
        except KeyError:
            raise AttributeError(f"the data stage reads {key!r}; add it to data_keys") from None


def freeze(args: PyTree) -> PyTree:
    """Return `args` with every leaf that is not a number or an array made static."""
    dynamic = (jax.Array, np.ndarray, np.number, np.bool_, int, float)
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, dynamic) else _Frozen(leaf), args)


def thaw(args: PyTree) -> PyTree:
    """Return the arguments that `freeze` was given."""

    def is_static(node: object) -> bool:
        return isinstance(node, _Frozen)

    return jax.tree.map(
        lambda leaf: leaf.value if is_static(leaf) else leaf, args, is_leaf=is_static
    )


@jax.jit
def _keys(words: jax.Array, trials: jax.Array) -> tuple[jax.Array, jax.Array]:
    root = jax.random.wrap_key_data(words, impl="threefry2x32")
    pairs = jax.vmap(lambda trial: jax.random.split(jax.random.fold_in(root, trial)))(trials)
    return pairs[:, 0], pairs[:, 1]


def trial_keys(seed: int, first: int, size: int) -> tuple[jax.Array, jax.Array]:
    """Return a batch's data keys and trial keys, made from the seed and trial numbers alone."""
    check_sound()
    return _keys(seed_words(seed), np.arange(first, first + size, dtype=np.uint32))


@functools.cache
def stages(experiment: Experiment) -> tuple[Stage, Stage]:
    """Return one trial's data stage and trial stage, each taking `(key, data, frozen args)`."""

    def data(key: jax.Array, _: None, args: PyTree) -> PyTree:
        return experiment.data(key, *thaw(args)) if experiment.data else None

    def trial(key: jax.Array, data: PyTree, args: PyTree, *workspace: Workspace) -> PyTree:
        return experiment.trial(key, data, thaw(args), *workspace)

    return (jax.jit(data), jax.jit(trial)) if experiment.jit else (data, trial)


@functools.cache
def _mesh(devices: int) -> Mesh:
    return Mesh(np.array(jax.local_devices()[:devices]), ("trials",))


@functools.cache
def batched(stage: Stage, devices: int, in_turn: bool = False, fast_compile: bool = False) -> Stage:
    """Return `stage` over a batch of trials. A device runs its share at once, or `in_turn`."""

    def one_by_one(keys: jax.Array, data: PyTree, args: PyTree) -> PyTree:
        return jax.lax.map(lambda own: stage(*own, args), (keys, data))

    each = one_by_one if in_turn else jax.vmap(stage, in_axes=(0, 0, None))
    mesh, specs = _mesh(devices), (_TRIALS, _TRIALS, _SHARED)
    sharded = jax.shard_map(each, mesh=mesh, in_specs=specs, out_specs=_TRIALS, check_vma=False)
    options: dict[str, Any] = {}
    if jax.default_backend() == "cpu":
        if devices > 1:  # trials fill the cores, and splitting loops too costs up to half again
            options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
        options |= fast_compile_options() if fast_compile else {}
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    return jax.jit(sharded, in_shardings=shardings, compiler_options=options)


def replicate(args: PyTree, devices: int) -> PyTree:
    """Copy `args` to the devices, so that this is not done again for every batch."""
    return jax.device_put(args, NamedSharding(_mesh(devices), _SHARED))


@dataclasses.dataclass(frozen=True)
class Batching:
    """How many trials run at once."""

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
    need, data = _needs(data_stage, *_shapes_of((None, data_args)))
    _check_fit(job[0], need)
    for point in job if need else ():
        own = _needs(trial_stage, *_shapes_of((data, freeze(point.setup.args)))).size
        _check_fit(point, own)
        need = max(need, own)
    return max(need, 1)


def _check_fit(point: Point, need: int) -> None:
    if need > 0.9 * memory_limit():
        raise InputError(
            f"{point.label} cannot fit in memory: one trial needs about {need / 2**30:,.0f} GiB, "
            f"and the device has {memory_limit() / 2**30:,.0f} GiB"
        )


def _shapes_of(args: PyTree) -> tuple[Any, tuple[jax.ShapeDtypeStruct, ...]]:
    """Return the structure and shapes of `args`, which are equal where compiled code is shared."""
    leaves, tree = jax.tree.flatten(args)
    types = map(jax.typeof, leaves)
    return tree, tuple(jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types)


def forget_traces() -> None:
    """Drop all compiled code, which may hold what a user's code read before an edit."""
    jax.clear_caches()
    _needs.cache_clear()


@functools.cache
def _needs(stage: Any, tree: Any, shapes: Sequence[jax.ShapeDtypeStruct]) -> Needs:
    """Trace a stage on arguments of these shapes, and estimate the memory that it needs."""
    try:
        key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
        traced = stage.trace(key, *jax.tree.unflatten(tree, shapes))
    except InputError:
        raise
    except Exception:
        return Needs()
    jaxpr, limit = traced.jaxpr.jaxpr, memory_limit()
    held = sum(map(variable_bytes, [*jaxpr.invars, *jaxpr.outvars]))
    largest = max(intermediate_bytes(jaxpr), default=0)
    need = 1 + held + 4 * largest
    if limit / 8 < need < 64 * limit:  # near enough to ask the compiler, which knows what it fuses
        # A GPU's compiler tries kernels on arrays of full size, and fails if those do not fit.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            usage = traced.lower().compile().memory_analysis()
            need = held + usage.temp_size_in_bytes if usage else need
    return Needs(need, traced.out_info)
