"""Attention without privacy, in blocks: the reference."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dpjax.attention.blocks import fold_rows
from dpjax.privacy.arrays import matmul


@jax.jit
def exact_attention(Q: jax.Array, K: jax.Array, V: jax.Array, scale: ArrayLike) -> jax.Array:
    """softmax(scale·QKᵀ)V, with a running maximum so that no M×N matrix is formed."""

    def some(Q: jax.Array) -> jax.Array:
        def step(state: Any, block: Any, is_new: jax.Array) -> Any:
            peak, total = state
            scores = jnp.where(is_new[:, None], matmul(block[0], scale * Q.T), -jnp.inf)
            higher = jnp.maximum(peak, scores.max(0))
            values = jnp.pad(block[1].T, ((0, 1), (0, 0)), constant_values=1)
            return higher, total * jnp.exp(peak - higher) + matmul(values, jnp.exp(scores - higher))

        start = jnp.full(len(Q), -jnp.inf, Q.dtype), jnp.zeros((V.shape[1] + 1, len(Q)), Q.dtype)
        total = fold_rows(step, start, (K, V), 512)[1]
        return (total[:-1] / total[-1]).T

    size = min(len(Q), 256)
    padded = jnp.pad(Q, ((0, -len(Q) % size), (0, 0)))
    answers = jax.lax.map(some, padded.reshape(-1, size, Q.shape[1]))
    return answers.reshape(len(padded), -1)[: len(Q)]
