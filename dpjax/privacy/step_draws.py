"""The randomness of DP-SGD's steps: who is sampled, in what order, and the noise.

A fresh key draws all of it on the host, for many steps at once and before they run. The sums are
whole numbers, so the exact sampler's result for a sum is that sum plus its result for zero.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.privacy import audit_keys, exact_sum, secure_keys, whole_noise
from dpjax.privacy.exact_sum import Total
from dpjax.pytrees import is_known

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


class Noise(NamedTuple):
    """The noise of one step. Without `whole`, it is drawn from `key` once the sum is known."""

    key: jax.Array
    whole: Total | None = None
    is_audited: jax.Array | None = None  # only where tracing hides whose key it is


def draw_step(key: jax.Array, sizes: Sizes, threshold: ArrayLike) -> tuple[Sample, Noise]:
    """Draw for one step on the device, with a seeded key."""
    keys = jax.random.split(key, 4)
    sample = Sample(
        jax.random.bits(keys[0], (sizes.rows,), jnp.uint32) <= threshold,
        jax.random.bits(keys[1], (ORDER_WORDS, sizes.shuffled), jnp.uint32),
        jax.random.bits(keys[2], (sizes.rows, sizes.seed_words), jnp.uint32),
    )
    return sample, Noise(keys[3])


class Steps(NamedTuple):
    """The steps that a fresh key draws for at once. Its arrays have zeros for any other rows."""

    first: ArrayLike
    number: ArrayLike
    rows: int


def draw_samples(key: jax.Array, steps: Steps, sizes: Sizes, threshold: ArrayLike) -> Sample:
    """Draw some steps' samples on the host, with the fresh key of the whole run."""
    numbers = jax.random.key_data(key), steps.first, steps.number, threshold
    like = (
        jax.ShapeDtypeStruct((steps.rows, sizes.rows), bool),
        jax.ShapeDtypeStruct((steps.rows, ORDER_WORDS, sizes.shuffled), np.uint32),
        jax.ShapeDtypeStruct((steps.rows, sizes.rows, sizes.seed_words), np.uint32),
    )
    return Sample(*secure_keys.on_host(_samples, like, *numbers, each=True, shapes=like))


def draw_noise(key: jax.Array, steps: Steps, entries: int, scale: ArrayLike) -> Noise:
    """Draw some steps' noise on the host, for sums of whole numbers that have so many entries."""
    numbers = jax.random.key_data(key), steps.first, steps.number, scale
    like = (
        jax.ShapeDtypeStruct((steps.rows, secure_keys.WORDS), np.uint32),
        jax.ShapeDtypeStruct((steps.rows, entries), np.int32),
        jax.ShapeDtypeStruct((steps.rows, entries), np.int32),
        jax.ShapeDtypeStruct((steps.rows,), bool),
    )
    words, high, low, is_audited = secure_keys.on_host(
        _noise, like, *numbers, each=True, shapes=like
    )
    keys = secure_keys.wrap(words)
    if not is_known(is_audited):
        return Noise(keys, Total(high, low), is_audited)
    return Noise(keys) if np.asarray(is_audited).any() else Noise(keys, Total(high, low))


def _samples(
    words: np.ndarray, first: np.ndarray, number: np.ndarray, threshold: np.ndarray, shapes: _Shapes
) -> tuple[np.ndarray, ...]:
    """Return the arrays of a `Sample`, in NumPy."""
    taken, order, seeds = (np.zeros(like.shape, like.dtype) for like in shapes)
    (seed,), rate = secure_keys.seeds_of(words), np.array((int(threshold) + 1) / 2**32)
    for t in range(number):
        key = _random_words(seed, ("fold", "sample", int(first) + t), words.shape)
        drawn = _random_words(key.tobytes(), "taken", taken[t].shape) <= threshold
        taken[t] = audit_keys.watched_samples(key, rate, drawn)
        order[t] = _random_words(key.tobytes(), "order", order[t].shape)
        seeds[t] = _random_words(key.tobytes(), "seeds", seeds[t].shape)
    return taken, order, seeds


def _noise(
    words: np.ndarray, first: np.ndarray, number: np.ndarray, scale: np.ndarray, shapes: _Shapes
) -> tuple[np.ndarray, ...]:
    """Return the arrays of a `Noise`, in NumPy."""
    keys, high, low, is_audited = (np.zeros(like.shape, like.dtype) for like in shapes)
    (seed,) = secure_keys.seeds_of(words)
    keys[:] = _random_words(seed, ("split", "noise", int(first)), keys.shape)
    if audit_keys.listener_of(seed):  # an audit must see each sum, so it gets the keys alone
        is_audited[:] = True
    else:
        own = secure_keys.stream(seed, ("whole noise", int(first)), len(seed))
        noise = whole_noise.whole_numbers(own, low[:number].shape, float(scale))
        high[:number], low[:number] = exact_sum.from_int64(noise)
    return keys, high, low, is_audited


def _random_words(seed: bytes, purpose: object, shape: tuple[int, ...]) -> np.ndarray:
    size = 4 * math.prod(shape)
    return np.frombuffer(secure_keys.stream(seed, purpose, size), "<u4").reshape(shape)
