"""The paper's mechanism: noise of density ∝ exp(−ε‖z‖) on the embedding, then the nearest token.

A fresh key draws exactly, by `exact_nearest`. A seeded key, which is for experiments, uses float32.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.privacy import Mechanism, strong
from dpjax.privacy.floats import exponential, standard_normal
from dpjax.privacy.precision import einsum
from dpjax.pytrees import is_known
from dpjax.text import exact_nearest
from dpjax.text.problem import Problem, perturbing
from dpjax.text.table import Table, to_host

_BLOCK = 512  # tokens at once
_PART = 2048  # rows at once


def laplace(problem: Problem) -> Mechanism:
    """Add noise to each token's embedding, and send the nearest token (arXiv 2610.13132)."""
    return perturbing(problem, perturb)


def unit_noise(key: jax.Array, size: int, dim: int) -> jax.Array:
    """At ε=1: a uniform direction, times a Gamma(dim) radius, which is a sum of exponentials."""
    direction_key, radius_key = jax.random.split(key)
    normal = standard_normal(direction_key, (size, dim), jnp.float32)
    radius = exponential(radius_key, (size, dim), jnp.float32).sum(1, keepdims=True)
    return normal * radius / jnp.maximum(jnp.linalg.norm(normal, axis=1, keepdims=True), 1e-20)


def nearest(table: Table, points: jax.Array) -> jax.Array:
    """Over the whole vocabulary, in parts whose scores stay in the processor's cache."""
    offsets = jnp.where(table.drawable, table.squares / 2, jnp.inf)
    V, size = len(offsets), min(len(offsets), _PART)

    def best_of(first: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows, shift = (jax.lax.dynamic_slice_in_dim(x, first, size) for x in (table.rows, offsets))
        scores = einsum("td,vd->tv", points, rows) - shift
        top = scores.max(1)
        # A maximum and a search vectorise on a CPU, and argmax does not.
        return top, first + jnp.where(scores >= top[:, None], jnp.arange(size), size - 1).min(1)

    tops, tokens = jax.lax.map(best_of, jnp.minimum(jnp.arange(0, V, size), V - size))
    return jnp.take_along_axis(tokens, tops.argmax(0)[None], 0)[0].astype(jnp.int32)


def perturb(
    table: Table,
    epsilon: ArrayLike,
    key: jax.Array,
    tokens: jax.Array,
    progress: Callable[[int], None] = lambda _: None,
) -> jax.Array:
    """Replace each token by a random one."""
    if strong.is_strong(key):
        key = strong.bind(key, tokens, epsilon, table.squares, table.drawable, label="laplace")
        arrays = table, epsilon, jax.random.key_data(key), tokens
        if all(map(is_known, jax.tree.leaves(arrays))):
            draw_now = functools.partial(_draw_exactly, progress=progress)
            return jnp.asarray(draw_now(*jax.tree.map(np.asarray, arrays)))
        like = jax.ShapeDtypeStruct(tokens.shape, jnp.int32)
        return strong.on_host(_draw_exactly, like, *arrays, each=True)

    size, parts = min(len(tokens), _BLOCK), []
    blocks = jnp.pad(tokens, (0, -len(tokens) % size)).reshape(-1, size)
    for number, block_key in enumerate(jax.random.split(key, len(blocks))):
        parts.append(jax.block_until_ready(_block(table, epsilon, block_key, blocks[number])))
        progress(min(size, len(tokens) - number * size))
    return jnp.concatenate(parts)[: len(tokens)]


def _draw_exactly(
    table: Table,
    epsilon: np.ndarray,
    words: np.ndarray,
    tokens: np.ndarray,
    progress: Callable[[int], None] = lambda _: None,
) -> np.ndarray:
    parts = []
    for first in range(0, len(tokens), _BLOCK):
        seed = strong.stream(strong.seeds_of(words)[0], ("block", first), 32)
        block = tokens[first : first + _BLOCK]
        parts.append(exact_nearest.draw(to_host(table), float(epsilon), seed, block))
        progress(len(block))
    return np.concatenate(parts)


@jax.jit
def _block(table: Table, epsilon: ArrayLike, key: jax.Array, tokens: jax.Array) -> jax.Array:
    noise = unit_noise(key, len(tokens), table.rows.shape[1])
    return nearest(table, table.rows[tokens] + noise / epsilon)
