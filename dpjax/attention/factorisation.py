"""The matrix mechanism for prefix sums, by the square-root factorisation.

The prefix-sum matrix is C·C, with C lower-triangular Toeplitz and c_k = binom(2k, k)/4^k. So
C(Cx + z) = cumsum(x) + Cz, and it is as private as Cx + z.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.privacy import discrete_noise, secure_keys
from dpjax.privacy.noise import standard_normal


def coefficients(length: int) -> np.ndarray:
    return np.cumprod(np.r_[1, 1 - 0.5 / np.arange(1, length)])


def gain(length: int) -> float:
    """The factor on a record's L2 sensitivity: C's largest column norm, √Σc_k²."""
    return math.sqrt(np.sum(coefficients(length) ** 2))


def prefix_noise(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Cz for standard normal z, along the first axis. The padding stops the FFT wrapping."""
    length = shape[0]
    z = standard_normal(key, (*shape[1:], length), jnp.float32)
    spectrum = jnp.fft.rfft(jnp.asarray(coefficients(length), jnp.float32), 2 * length)
    filtered = jnp.fft.irfft(jnp.fft.rfft(z, 2 * length) * spectrum, 2 * length)
    return jnp.moveaxis(filtered[..., :length], -1, 0)


def extend(
    key: jax.Array,
    steps: jax.Array,
    noisy: jax.Array,
    start: ArrayLike,
    new: int,
    step: float,
    std: ArrayLike,
) -> tuple[jax.Array, jax.Array]:
    """With a strong key, `new` more rows of Cx + z, and their prefix sums. NaN past the last row.

    Exact noise cannot be drawn ahead of its value. `steps` is x in whole steps, and `noisy` holds
    Cx + z for the rows before `start`.
    """
    like = jax.ShapeDtypeStruct((new, *steps.shape[1:]), jnp.float32)
    words = jax.random.key_data(jax.random.fold_in(key, start))
    arrays = (words, steps, noisy, jnp.asarray(start), jnp.asarray(std))
    rows, sums = secure_keys.on_host(_extend, (like, like), *arrays, each=True, new=new, step=step)
    return rows, sums


def _extend(
    words: np.ndarray,
    steps: np.ndarray,
    noisy: np.ndarray,
    start: np.ndarray,
    std: np.ndarray,
    new: int,
    step: float,
) -> tuple[np.ndarray, np.ndarray]:
    first, (rows, sums) = int(start), np.full((2, new, *steps.shape[1:]), np.nan, np.float32)
    known = steps[: first + new]
    if (size := len(known) - first) > 0:
        seeds, exact = (
            secure_keys.claim(words, [known, std], "prefix"),
            _times_c(known * step)[first:],
        )
        # A column's steps add up within an int32, which bounds what the FFT rounds in float64.
        scale = np.full((1, exact.size), float(std) * (1 + 2.0**-14 * step * math.sqrt(steps.size)))
        drawn = discrete_noise.add(
            discrete_noise.GAUSSIAN, seeds, exact.reshape(1, -1), scale, None, __name__
        )
        rows[:size] = drawn = drawn.reshape(exact.shape)
        sums[:size] = _times_c(np.concatenate([noisy[:first], drawn]))[first:]
    return rows, sums


def _times_c(x: np.ndarray) -> np.ndarray:
    padded = 2 ** (2 * len(x) - 1).bit_length()
    spectrum = np.fft.rfft(x.T, padded) * np.fft.rfft(coefficients(len(x)), padded)
    return np.fft.irfft(spectrum, padded).T[: len(x)]
