"""MNIST images as tasks: from L of an image's pixels, predict the others.

A pixel's x is nine Gaussian bumps over its position, and its y is its brightness, from 0 to 1.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from dpjax import noisyhead, sweep
from dpjax.errors import InputError
from dpjax.experiments.common import Kernel, load_mnist, with_baselines
from dpjax.experiments.noisyhead import common
from dpjax.noisyhead import Features, Prompts
from dpjax.noisyhead.family import predict_without_targets
from dpjax.noisyhead.prompts import featurize_keeping
from dpjax.privacy import Mechanism
from dpjax.privacy.arrays import matmul

IMAGES, TEST_IMAGES, SIDE = 5000, 1000, 28
_ORDERS = 64  # of the pixels, in a trial; sorting one for each image would be most of its time


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.Config):
    N: int = 4000
    L: int = 392
    D: int = 9


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pixels(Features):
    """A test image's features, with every pixel as a query."""

    own_mean: jax.Array | None = None


class OwnMean(NamedTuple):
    """The model that predicts an image's mean over the pixels that it shows."""

    def predict(self, pixels: Pixels) -> jax.Array | None:
        return pixels.own_mean


def mean(problem: noisyhead.Problem) -> Mechanism:
    """Predict the mean of the pixels that the test image shows."""
    return Mechanism(Partial(_own_mean), None)


def _own_mean(key: jax.Array, prompts: Features) -> OwnMean:
    return OwnMean()


FAMILY = with_baselines(noisyhead.FAMILY, mean)


class Data(NamedTuple):
    """The training prompts, and the test images with the pixels that are held out."""

    train: Features
    test: Features  # with a query that is not used
    own_mean: jax.Array
    images: jax.Array
    held_out: jax.Array
    x: jax.Array  # of each pixel


def bumps(D: int) -> np.ndarray:
    """Return each pixel's x: a square grid of D bumps, each 0.6 of their gap wide."""
    side = round(D**0.5)
    centres = np.stack(np.divmod(np.arange(D), side), axis=1) + 1
    pixels = np.stack(np.divmod(np.arange(SIDE**2), SIDE), axis=1) * (side + 1) / (SIDE - 1)
    return np.exp(-np.sum((pixels[:, None] - centres) ** 2, axis=-1) / (2 * 0.6**2))


def prepare(config: Config) -> sweep.Setup:
    """Check the sizes against MNIST's, and set up the method with bounds that suit pixels."""
    if config.N > IMAGES - TEST_IMAGES or config.L >= SIDE**2 or not (config.D**0.5).is_integer():
        raise InputError(f"MNIST needs N ≤ {IMAGES - TEST_IMAGES}, L < {SIDE**2} and a square D")
    problem = noisyhead.Problem(
        N=config.N,
        L=config.L,
        D=config.D,
        epsilon=config.epsilon,
        delta=config.delta,
        unit="image",
        label_bound=1.0,
        feature_bound=0.45 / config.D,
    )
    # Most pixels are black, so the usual tight clip would pull every answer toward their median, 0.
    C, G = problem.bounds(config.label_bound, config.feature_bound)
    loose = {"dpsgd": {"gradient_bound": C * G}, "noisyhead": {"residual_bound": C / 2}}
    return common.setup(config, problem, FAMILY, loose.get(config.method))


def data(key: jax.Array, config: Config, images: jax.Array) -> Data:
    """Split the images, and choose the L pixels that each one shows."""
    shuffle_key, orders_key, choice_key = jax.random.split(key, 3)
    images = jax.random.permutation(shuffle_key, images)
    ranks = jnp.broadcast_to(jnp.arange(SIDE**2), (_ORDERS, SIDE**2))
    ranks = jax.random.permutation(orders_key, ranks, axis=1, independent=True)
    choice = jax.random.randint(choice_key, (IMAGES,), 0, _ORDERS)
    seen, query = (ranks < config.L)[choice], ranks.argmax(1)[choice]
    x, examples = jnp.asarray(bumps(config.D), images.dtype), jnp.where(seen, images, 0) / config.L
    prompts = Features(x[query], matmul(examples, x), images[jnp.arange(IMAGES), query], config.L)
    if config.reads:
        shown = jnp.argsort(ranks, axis=1)[:, : config.L][choice]
        whole = Prompts(x[shown], jnp.take_along_axis(images, shown, 1), x[query], prompts.target)
        prompts = featurize_keeping(whole, config.reads)
    test = slice(-TEST_IMAGES, None)
    own_mean = examples[test].sum(1, keepdims=True)
    return Data(
        prompts.take(slice(config.N)), prompts.take(test), own_mean, images[test], ~seen[test], x
    )


def trial(key: jax.Array, data: Data, kernel: Kernel) -> dict[str, jax.Array]:
    """Return the squared error on the held-out pixels.

    A method that reads whole prompts is slow to ask, so it gets two pixels of each image.
    """
    release, (images, held_out, x) = kernel(key, data.train), data[3:]

    def image(prompt: Features, own_mean: jax.Array, queries: jax.Array) -> jax.Array:
        one = jax.tree.map(lambda leaf: leaf[None], prompt)

        def pixel(query: jax.Array) -> jax.Array:
            examples = one.examples and dataclasses.replace(one.examples, query=query)
            parts = vars(one) | {"query": query, "examples": examples}
            return predict_without_targets(release, Pixels(**parts, own_mean=own_mean))[0]

        # Under vmap, what depends on the examples alone is worked out once for all the pixels.
        return jax.vmap(pixel)(queries[:, None])

    if data.test.examples is not None:
        scores = jax.random.uniform(jax.random.key(0), images.shape) + held_out
        asked = jax.lax.top_k(scores, 2)[1]
        predicted = jax.lax.map(lambda own: image(*own), (data.test, data.own_mean, x[asked]))
        images, held_out = (jnp.take_along_axis(a, asked, 1) for a in (images, held_out))
    elif data.test.gram is not None:
        predicted = jax.lax.map(lambda own: image(own[0], own[1], x), (data.test, data.own_mean))
    else:
        predicted = jax.vmap(image, (0, 0, None))(data.test, data.own_mean, x)
    return {"test_risk": jnp.mean((predicted - images) ** 2, where=held_out)}


experiment = sweep.Experiment(
    config=Config,
    family=FAMILY,
    prepare=prepare,
    load=lambda _: load_mnist()[0],
    data=data,
    data_keys=("N", "L", "D", "reads"),
    trial=trial,
    metrics=("test_risk",),
)
