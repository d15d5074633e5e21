"""The usual size of each of a few columns, found privately, so that no bounds are needed."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.noisyhead.newton import Part
from dpjax.noisyhead.problem import Problem
from dpjax.privacy import gaussian_multiplier
from dpjax.privacy.arrays import matmul
from dpjax.privacy.noise import noisy_sums

_LEAST, _OCTAVES = -32, 80  # sizes from 2⁻³² to 2⁴⁸ can be found
_BUMP = np.array([1, 2, 3, 2, 1])  # what a task adds to the octaves about its own
_BUMPS = np.array([np.convolve(row, _BUMP, "same") for row in np.eye(_OCTAVES)], np.int32)


def sizes_share(problem: Problem, columns: int) -> tuple[Part, float]:
    """The part of the budget for `find_sizes`: enough for a peak of about ten deviations."""
    # Bumps are never negative, so two prompts' differ by at most √2 times the norm of one's.
    bound = math.sqrt(2 * columns)
    noise = gaussian_multiplier(problem.epsilon, problem.delta) * bound / problem.N
    return (bound * float(np.linalg.norm(_BUMP)), 1), min(max((12 * noise) ** 2, 0.03), 0.3)


def find_sizes(key: jax.Array, squares: jax.Array, usual: ArrayLike, std: ArrayLike) -> jax.Array:
    """The peak of a noisy histogram of each column's size in octaves, or else `usual`."""
    octave = jnp.round(jnp.log2(squares) / 2) - _LEAST
    octave = jnp.where((octave >= 0) & (octave < _OCTAVES), octave, _OCTAVES).astype(jnp.int32)
    counts = jax.vmap(lambda x: jnp.bincount(x, length=_OCTAVES), in_axes=1)(octave)
    noisy = noisy_sums(key, (counts @ _BUMPS).astype(squares.dtype), std)
    match = matmul(noisy, _BUMPS.astype(noisy.dtype)) / np.float32(np.linalg.norm(_BUMP))
    top, octaves = match.max(1, keepdims=True), jnp.arange(_OCTAVES, dtype=noisy.dtype)
    near = jnp.abs(octaves - match.argmax(1, keepdims=True)) <= 3
    weights = jnp.maximum(match - top / 2, 0) * near
    centre = matmul(weights, octaves) / weights.sum(1)
    return jnp.where(top[:, 0] > 4 * std, 2 ** (centre + _LEAST), usual)
