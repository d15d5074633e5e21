"""The paper's 784-400-10 variational autoencoder, trained once and then read from the cache."""

import contextlib
import functools
import hashlib
import inspect
import logging
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors
import safetensors.numpy
from flax import nnx

from dpjax.io.atomic import write_atomic
from dpjax.io.cache import cache_folder
from dpjax.privacy import seeded_key

log = logging.getLogger("dpjax")

LATENT = 10
_PIXELS, _HIDDEN, _BATCH = 784, 400, 256
_WARM_UP = 3 / 15  # of the epochs


class VAE(nnx.Module):
    """An encoder and a decoder, each with one hidden layer."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        layer = functools.partial(nnx.Linear, rngs=rngs)
        self.encoder, self.moments = layer(_PIXELS, _HIDDEN), layer(_HIDDEN, 2 * LATENT)
        self.decoder, self.pixels = layer(LATENT, _HIDDEN), layer(_HIDDEN, _PIXELS)

    def encode(self, images: jax.Array | np.ndarray) -> list[jax.Array]:
        """Return each code's mean and log-variance."""
        return jnp.split(self.moments(nnx.relu(self.encoder(jnp.asarray(images)))), 2, axis=-1)

    def decode(self, codes: jax.Array | np.ndarray) -> jax.Array:
        """Return each pixel's logit."""
        return self.pixels(nnx.relu(self.decoder(jnp.asarray(codes))))


def trained_vae(images: np.ndarray, epochs: int) -> VAE:
    """Return the trained model, from the cache if it is there.

    The file's name is a hash of this code and its input, so no stale model is ever read.
    """
    recipe = f"{inspect.getsource(sys.modules[__name__])}{epochs}".encode() + images.tobytes()
    path = cache_folder() / f"vae-{hashlib.sha256(recipe).hexdigest()[:16]}.safetensors"
    graph, start = nnx.split(VAE(nnx.Rngs(seeded_key(0))))
    leaves, tree = jax.tree.flatten(start)
    with contextlib.suppress(OSError, KeyError, safetensors.SafetensorError):
        saved = safetensors.numpy.load(path.read_bytes())
        return nnx.merge(
            graph, jax.tree.unflatten(tree, [saved[str(i)] for i in range(len(leaves))])
        )
    log.info("training the VAE, once")
    weights = _train(graph, start, images, epochs)
    with contextlib.suppress(OSError):  # without a cache it is only trained again
        tensors = {str(i): np.asarray(leaf) for i, leaf in enumerate(jax.tree.leaves(weights))}
        write_atomic(path, safetensors.numpy.save(tensors))
    return nnx.merge(graph, weights)


def _train(graph: nnx.GraphDef, weights: Any, images: np.ndarray, epochs: int) -> Any:
    """Return the weights after Adam, with the KL term's weight rising over the warm-up."""
    optimiser, batches = optax.adam(1e-3), len(images) // _BATCH

    def loss(weights: Any, key: jax.Array, batch: jax.Array, kl_weight: jax.Array) -> jax.Array:
        model = nnx.merge(graph, weights)
        mean, log_variance = model.encode(batch)
        codes = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape, mean.dtype)
        misfit = optax.sigmoid_binary_cross_entropy(model.decode(codes), batch).sum()
        kl = jnp.sum(mean**2 + jnp.exp(log_variance) - 1 - log_variance) / 2
        return (misfit + kl_weight * kl) / len(batch)

    @jax.jit
    def step(
        weights: Any, state: optax.OptState, number: jax.Array, images: jax.Array, order: jax.Array
    ) -> Any:
        key, batch = jax.random.fold_in(seeded_key(1), number), images[order[number]]
        kl_weight = jnp.minimum((number + 1) / (_WARM_UP * epochs * batches), 1)
        updates, state = optimiser.update(jax.grad(loss)(weights, key, batch, kl_weight), state)
        return optax.apply_updates(weights, updates), state, number + 1

    state, rng = optimiser.init(weights), np.random.default_rng(0)
    order = [rng.permutation(len(images))[: batches * _BATCH] for _ in range(epochs)]
    number, data = jax.device_put((0, (images, np.reshape(order, (-1, _BATCH)))))
    for _ in range(epochs * batches):
        weights, state, number = step(weights, state, number, *data)
    return weights
