"""A Flax linear-attention layer, and its clipped per-prompt gradients."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike, DTypeLike

from dpjax.noisyhead.prompts import Features
from dpjax.privacy import clip_norm
from dpjax.privacy.arrays import matmul
from dpjax.privacy.exact_sum import pairwise_sum


class LinearAttention(nnx.Module):
    """The label entry of Σ_i e_i⟨e_i, W e_query⟩/L, for tokens e = (x, y) and a query (x, 0).

    The off-diagonal blocks are held at zero. On the paper's model their expected gradient is zero
    there, so training them would add only noise, and it makes the layer equal ⟨Γ, Z⟩.
    """

    def __init__(self, D: int, dtype: DTypeLike = jnp.float32) -> None:
        self.key_query = nnx.Param(jnp.zeros((D, D), dtype))

    def __call__(self, query: jax.Array, context: jax.Array) -> jax.Array:
        """`context` is Σ y_i x_i / L: without a softmax, values meet keys before the query."""
        return jnp.sum(context * matmul(self.key_query[...], query))

    def gamma(self) -> jax.Array:
        return self.key_query[...].T


def clipped_gradient_sum(graph: Any, params: Any, features: Features, clip: ArrayLike) -> Any:
    """The sum of each prompt's squared-error gradient, each clipped to norm `clip`."""

    def loss(params: Any, prompt: Features) -> jax.Array:
        return (nnx.merge(graph, params)(prompt.query, prompt.context) - prompt.target) ** 2 / 2

    gradients = jax.vmap(lambda prompt: ravel_pytree(jax.grad(loss)(params, prompt))[0])(features)
    return ravel_pytree(params)[1](pairwise_sum(clip_norm(gradients, clip)))
