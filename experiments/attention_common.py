"""The keys and stages that the softmax attention experiments share."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpjax import attention, sweep
from dpjax.attention.exact import exact_attention
from dpjax.errors import positive, unknown

_METHODS = ("sketch", "per_query", "tree", "published", "mean", "exact")
_MOST_CELLS = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Options of `attention.mechanism`."""

    scale: float | None = None
    degree: int | None = None
    group: int = 1
    cells: int | None = None
    noise: str = "laplace"
    adaptive: bool = False

    def options(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Options)}
        return {name: value for name, value in values.items() if value is not None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Options, sweep.Config):
    method: str = "sketch"
    epsilon: float = 1.0
    delta: float = 1e-5
    N: int | None = None
    D: int | None = None
    M: int | None = None  # queries


class Data(NamedTuple):
    Q: jax.Array
    K: jax.Array
    V: jax.Array
    exact: jax.Array

    @classmethod
    def of(cls, Q: jax.Array, K: jax.Array, V: jax.Array, scale: float) -> "Data":
        return cls(Q, K, V, exact_attention(Q, K, V, scale))


def setup(config: Config, N: int, D: int, Dv: int, M: int, **bounds: Any) -> sweep.Setup:
    if config.method not in _METHODS:
        raise unknown("method", config.method, _METHODS)
    scale = 1 / D if config.scale is None else positive("scale", config.scale)
    derived = {"N": N, "D": D, "M": M, "scale": scale}
    if config.method in ("mean", "exact"):
        return sweep.Setup((config.method, None), None, derived)
    # The paper takes N cells. Fewer only lower the tree's error, and let it fit in memory.
    options: dict[str, Any] = (
        {"cells": min(N, _MOST_CELLS), "max_queries": M} | bounds | config.options()
    )
    mechanism = attention.mechanism(
        config.method, D=D, Dv=Dv, epsilon=config.epsilon, delta=config.delta, **options
    )
    derived |= {
        key: mechanism.settings[key] for key in ("degree", "cells") if key in mechanism.settings
    }
    return sweep.Setup((config.method, mechanism.kernel), mechanism.guarantee, derived)


def answers(key: jax.Array, data: Data, args: tuple[str, Any]) -> jax.Array:
    method, kernel = args
    if method == "exact":
        return data.exact
    if method == "mean":
        return jnp.broadcast_to(data.V.mean(0), data.exact.shape)
    if method == "per_query":
        return kernel(key, (data.Q, data.K, data.V))
    return attention.attend(kernel(key, (data.K, data.V)), data.Q, outside="clip")


def rmse(estimate: jax.Array, truth: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.mean((estimate - truth) ** 2))


def trial(key: jax.Array, data: Data, args: tuple[str, Any]) -> dict[str, jax.Array]:
    return {"rmse": rmse(answers(key, data, args), data.exact)}
