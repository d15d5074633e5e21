"""The matrix mechanism for prefix sums, by the square-root factorisation.

The prefix-sum matrix is C·C, with C lower-triangular Toeplitz and c_k = binom(2k, k)/4^k. So
C(Cx + z) = cumsum(x) + Cz, and it is as private as Cx + z.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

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
