"""MNIST images as tasks: from L of an image's pixels, predict the others.

A pixel's x is nine Gaussian bumps over its position, and its y is its brightness, from 0 to 1.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax import noisyhead, sweep
from dpjax.errors import InputError, unknown
from dpjax.experiments import noisyhead_common
from dpjax.experiments.mnist import load_mnist
from dpjax.noisyhead import Features
from dpjax.privacy.precision import matmul

IMAGES, TEST_IMAGES, SIDE = 5000, 1000, 28
_ORDERS = 64  # of the pixels, in a trial; sorting one for each image would be most of its time


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(noisyhead_common.Config):
    N: int = 4000
    L: int = 392
    D: int = 9


class Data(NamedTuple):
    train: Features
    context: jax.Array  # of each test image
    own_mean: jax.Array
    images: jax.Array
    held_out: jax.Array
    x: jax.Array  # of each pixel


def bumps(D: int) -> np.ndarray:
    """Each pixel's x: a square grid of D bumps, each as wide as 0.6 of the gap between them."""
    side = round(D**0.5)
    centres = np.stack(np.divmod(np.arange(D), side), axis=1) + 1
    pixels = np.stack(np.divmod(np.arange(SIDE**2), SIDE), axis=1) * (side + 1) / (SIDE - 1)
    return np.exp(-np.sum((pixels[:, None] - centres) ** 2, axis=-1) / (2 * 0.6**2))


def prepare(config: Config) -> sweep.Setup:
    if config.N > IMAGES - TEST_IMAGES or config.L >= SIDE**2 or not (config.D**0.5).is_integer():
        raise InputError(f"MNIST needs N ≤ {IMAGES - TEST_IMAGES}, L < {SIDE**2} and a square D")
    if config.method == "mean":
        return sweep.Setup(None)
    if config.method not in noisyhead.METHODS:
        raise unknown("method", config.method, [*noisyhead.METHODS, "mean"])
    scale = {"label_bound": 1.0, "feature_bound": 0.45 / config.D}
    defaults = {"published": {}, "ridge": {"lam": 1e-7}}.get(config.method, scale)
    public = {key: getattr(config, key) for key in ("N", "L", "D", "epsilon", "delta")}
    arguments: dict[str, Any] = public | defaults | config.options()
    mechanism = noisyhead.mechanism(config.method, unit="image", **arguments)
    return sweep.Setup(mechanism.kernel, mechanism.guarantee, mechanism.settings)


def data(key: jax.Array, config: Any, images: jax.Array) -> Data:
    shuffle_key, orders_key, choice_key = jax.random.split(key, 3)
    images = jax.random.permutation(shuffle_key, images)
    ranks = jnp.broadcast_to(jnp.arange(SIDE**2), (_ORDERS, SIDE**2))
    ranks = jax.random.permutation(orders_key, ranks, axis=1, independent=True)
    choice = jax.random.randint(choice_key, (IMAGES,), 0, _ORDERS)
    seen, query = (ranks < config.L)[choice], ranks.argmax(1)[choice]
    x, examples = jnp.asarray(bumps(config.D), images.dtype), jnp.where(seen, images, 0) / config.L
    prompts = Features(x[query], matmul(examples, x), images[jnp.arange(IMAGES), query], config.L)
    test = slice(-TEST_IMAGES, None)
    own_mean = examples[test].sum(1, keepdims=True)
    return Data(
        prompts.take(slice(config.N)), prompts.context[test], own_mean, images[test], ~seen[test], x
    )


def trial(key: jax.Array, data: Data, kernel: Any) -> dict[str, jax.Array]:
    predicted = data.own_mean
    if kernel is not None:
        predicted = matmul(matmul(data.context, kernel(key, data.train).gamma.T), data.x.T)
    return {"test_risk": jnp.mean((predicted - data.images) ** 2, where=data.held_out)}


experiment = sweep.Experiment(
    config=Config,
    prepare=prepare,
    load=lambda _: load_mnist()[0],
    data=data,
    data_keys=("N", "L", "D"),
    trial=trial,
    metrics=("test_risk",),
)
