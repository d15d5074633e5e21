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
from dpjax.sweep.define.experiment import Experiment

_TRIALS, _SHARED = PartitionSpec("trials"), PartitionSpec()


@jax.tree_util.register_static
class _Frozen(Static):
    """A kind of its own, so that thawing leaves a mechanism's static values wrapped."""


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """The keys of a config that the data stage declared. It can read no others."""

    values: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, experiment: Experiment, config: Any) -> "DataConfig":
        return cls(tuple((key, getattr(config, key)) for key in experiment.data_keys))

    def __getattr__(self, key: str) -> Any:
        try:
            return dict(vars(self).get("values", ()))[key]
        except KeyError:
            raise AttributeError(f"the data stage reads {key!r}; add it to data_keys") from None


def freeze(args: Any) -> Any:
    """`args` with every leaf that is not a number or an array made static."""
    dynamic = (jax.Array, np.ndarray, np.number, np.bool_, int, float)
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, dynamic) else _Frozen(leaf), args)


def thaw(args: Any) -> Any:
    def is_static(node: Any) -> bool:
        return isinstance(node, _Frozen)

    return jax.tree.map(
        lambda leaf: leaf.value if is_static(leaf) else leaf, args, is_leaf=is_static
    )


def _keys(words: jax.Array, trials: jax.Array) -> tuple[jax.Array, jax.Array]:
    root = jax.random.wrap_key_data(words, impl="threefry2x32")
    pairs = jax.vmap(lambda trial: jax.random.split(jax.random.fold_in(root, trial)))(trials)
    return pairs[:, 0], pairs[:, 1]


def trial_keys(seed: int, first: int, size: int) -> tuple[jax.Array, jax.Array]:
    """The data stage's keys and the trial stage's, from the seed and the trial's number alone."""
    return _quick_keys()(seed_words(seed), np.arange(first, first + size, dtype=np.uint32))


@functools.cache
def _quick_keys() -> Any:
    return jax.jit(
        _keys, compiler_options=hasty_options() if jax.default_backend() == "cpu" else {}
    )


@functools.cache
def stages(experiment: Experiment) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """One trial's data stage and trial stage, both as `(key, data, frozen args)`."""

    def data(key: jax.Array, _: None, args: Any) -> Any:
        return experiment.data(key, *thaw(args)) if experiment.data else None

    def trial(key: jax.Array, data: Any, args: Any, *workspace: Any) -> Any:
        return experiment.trial(key, data, thaw(args), *workspace)

    return (jax.jit(data), jax.jit(trial)) if experiment.jit else (data, trial)


@functools.cache
def _mesh(devices: int) -> Mesh:
    return Mesh(np.array(jax.local_devices()[:devices]), ("trials",))


@functools.cache
def batched(
    stage: Callable[..., Any], devices: int, in_turn: bool = False, fast_compile: bool = False
) -> Any:
    """`stage` over a batch of trials, each device running its share alone: at once, or in turn."""

    def one_by_one(keys: jax.Array, data: Any, args: Any) -> Any:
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


def replicate(args: Any, devices: int) -> Any:
    """`args` copied to the devices once, and not at every batch."""
    return jax.device_put(args, NamedSharding(_mesh(devices), _SHARED))
