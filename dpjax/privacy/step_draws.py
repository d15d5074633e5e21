"""The randomness of DP-SGD's steps: who is sampled, in what order, and the noise.

A fresh key draws all of it on the host, for many steps at once and before they run.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.privacy import audit_keys, secure_keys
from dpjax.privacy.noise_ahead import Noise, Steps
from dpjax.privacy.secure_keys import random_words

ORDER_WORDS = 4  # of 32 bits, for each place in the shuffle, so that no two tie

_Shapes = tuple[jax.ShapeDtypeStruct, ...]


class Sizes(NamedTuple):
    """How much one step draws."""

    rows: int
    shuffled: int
    seed_words: int  # for each record, if the model has random streams

    @property
    def words(self) -> int:
        """Return the number of random words, but for the noise's."""
        return self.rows * (1 + self.seed_words) + ORDER_WORDS * self.shuffled


class Sample(NamedTuple):
    """The records of one step."""

    taken: jax.Array  # for each row, independently, with the chance (threshold + 1)/2³²
    order: jax.Array
    seeds: jax.Array


def draw_step(key: jax.Array, sizes: Sizes, threshold: ArrayLike) -> tuple[Sample, Noise]:
    """Draw for one step on the device, with a seeded key."""
    keys = jax.random.split(key, 4)
    sample = Sample(
        jax.random.bits(keys[0], (sizes.rows,), jnp.uint32) <= threshold,
        jax.random.bits(keys[1], (ORDER_WORDS, sizes.shuffled), jnp.uint32),
        jax.random.bits(keys[2], (sizes.rows, sizes.seed_words), jnp.uint32),
    )
    return sample, Noise(keys[3])


def draw_samples(key: jax.Array, steps: Steps, sizes: Sizes, threshold: ArrayLike) -> Sample:
    """Draw some steps' samples on the host, with the fresh key of the whole run."""
    numbers = jax.random.key_data(key), steps.first, steps.number, threshold
    like = (
        jax.ShapeDtypeStruct((steps.rows, sizes.rows), bool),
        jax.ShapeDtypeStruct((steps.rows, ORDER_WORDS, sizes.shuffled), np.uint32),
        jax.ShapeDtypeStruct((steps.rows, sizes.rows, sizes.seed_words), np.uint32),
    )
    return Sample(*secure_keys.on_host(_samples, like, *numbers, each=True, shapes=like))


def _samples(
    words: np.ndarray, first: np.ndarray, number: np.ndarray, threshold: np.ndarray, shapes: _Shapes
) -> tuple[np.ndarray, ...]:
    """Return the arrays of a `Sample`, in NumPy."""
    taken, order, seeds = (np.zeros(like.shape, like.dtype) for like in shapes)
    (seed,), rate = secure_keys.seeds_of(words), np.array((int(threshold) + 1) / 2**32)
    for t in range(number):
        key = random_words(seed, ("fold", "sample", int(first) + t), words.shape)
        drawn = random_words(key.tobytes(), "taken", taken[t].shape) <= threshold
        taken[t] = audit_keys.watched_samples(key, rate, drawn)
        order[t] = random_words(key.tobytes(), "order", order[t].shape)
        seeds[t] = random_words(key.tobytes(), "seeds", seeds[t].shape)
    return taken, order, seeds
