"""The paper's building blocks: range sums and weighted distances over N points in N cells.

Points are uniform on [0, 1]^D, and weights on [−1, 1]. Ranges use the first coordinate.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpjax import attention, sweep
from dpjax.attention.tree import cover
from dpjax.errors import count, unknown
from dpjax.experiments.attention_common import rmse

_RANGES = {
    "tree": ("tree", "laplace"),
    "gaussian_tree": ("tree", "gaussian"),
    "matrix": ("matrix", None),
}
_DISTANCES = {"distance_p1": 1, "distance_p2": 2}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config):
    method: str = "tree"
    epsilon: float = 1.0
    delta: float = 1e-5
    N: int = 4096
    D: int = 1
    M: int = 256  # queries


class Data(NamedTuple):
    x: jax.Array
    w: jax.Array
    cell: jax.Array
    ends: jax.Array
    y: jax.Array


def prepare(config: Config) -> sweep.Setup:
    count("M", config.M)
    shared: dict[str, Any] = {
        "cells": config.N,
        "weight_bound": 1,
        "epsilon": config.epsilon,
        "delta": config.delta,
    }
    if config.method in _RANGES:
        method, noise = _RANGES[config.method]
        mechanism = attention.range_mechanism(method, noise=noise, **shared)
    elif config.method in _DISTANCES:
        mechanism = attention.distance_mechanism(
            p=_DISTANCES[config.method], D=config.D, points=(0, 1), **shared
        )
    else:
        raise unknown("method", config.method, [*_RANGES, *_DISTANCES])
    args = (config.method, mechanism.kernel, mechanism.settings.get("variance"))
    return sweep.Setup(args, mechanism.guarantee)


def data(key: jax.Array, config: Any) -> Data:
    keys, N = jax.random.split(key, 4), config.N
    x = jax.random.uniform(keys[0], (N, config.D))
    ends = jnp.sort(jax.random.randint(keys[1], (2, config.M), 0, N + 1), axis=0)
    cell = jnp.minimum((x[:, 0] * N).astype(int), N - 1)
    w, y = (
        jax.random.uniform(keys[2], (N,), minval=-1),
        jax.random.uniform(keys[3], (config.M, config.D)),
    )
    return Data(x, w, cell, ends, y)


def trial(key: jax.Array, data: Data, args: tuple[str, Any, Any]) -> dict[str, jax.Array]:
    (method, kernel, variance), N = args, len(data.w)
    if method in _DISTANCES:
        exact = jax.lax.map(
            lambda y: data.w @ jnp.sum(jnp.abs(y - data.x) ** _DISTANCES[method], 1), data.y
        )
        return {
            "distance_rmse": rmse(
                attention.distance_query(kernel(key, (data.x, data.w)), data.y), exact
            )
        }
    prefixes = jnp.zeros(N + 1).at[data.cell + 1].add(data.w).cumsum()
    answers = attention.range_query(kernel(key, (data.cell, data.w)), *data.ends)
    metrics = {"rmse": rmse(answers, prefixes[data.ends[1]] - prefixes[data.ends[0]])}
    if method != "matrix":
        nodes = jnp.stack([used for _, used in cover(N, *data.ends)]).sum(0)
        metrics["variance_over_formula"] = metrics["rmse"] ** 2 / (variance * nodes.mean())
    return metrics


experiment = sweep.Experiment(
    config=Config,
    prepare=prepare,
    data=data,
    data_keys=("N", "D", "M"),
    trial=trial,
    metrics=("rmse", "distance_rmse", "variance_over_formula"),
)
