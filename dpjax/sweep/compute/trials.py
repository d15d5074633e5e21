"""Running a batch of trials: their keys, and the stages under jit, vmap and sharding."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dpjax.compiler import hasty_options
from dpjax.privacy.keys import seed_words
from dpjax.pytrees import Static
from dpjax.sweep.define.experiment import Config, Experiment, Workspace

PyTree = Any  # of arrays, numbers and static values
Stage = Callable[..., PyTree]

_TRIALS, _SHARED = PartitionSpec("trials"), PartitionSpec()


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
    def is_static(node: object) -> bool:
        return isinstance(node, _Frozen)

    return jax.tree.map(
        lambda leaf: leaf.value if is_static(leaf) else leaf, args, is_leaf=is_static
    )


def _keys(words: jax.Array, trials: jax.Array) -> tuple[jax.Array, jax.Array]:
    root = jax.random.wrap_key_data(words, impl="threefry2x32")
    pairs = jax.vmap(lambda trial: jax.random.split(jax.random.fold_in(root, trial)))(trials)
    return pairs[:, 0], pairs[:, 1]


def trial_keys(seed: int, first: int, size: int) -> tuple[jax.Array, jax.Array]:
    """Return a batch's data keys and trial keys, made from the seed and trial numbers alone."""
    return _quick_keys()(seed_words(seed), np.arange(first, first + size, dtype=np.uint32))


@functools.cache
def _quick_keys() -> Stage:
    return jax.jit(
        _keys, compiler_options=hasty_options() if jax.default_backend() == "cpu" else {}
    )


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
        options["xla_cpu_prefer_vector_width"] = 512  # where there is AVX-512, a sixth faster
        if devices > 1:  # trials fill the cores, and splitting loops too costs up to half again
            options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
        options |= hasty_options() if fast_compile else {}
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    return jax.jit(sharded, in_shardings=shardings, compiler_options=options)


def replicate(args: PyTree, devices: int) -> PyTree:
    """Copy `args` to the devices, so that this is not done again for every batch."""
    return jax.device_put(args, NamedSharding(_mesh(devices), _SHARED))
