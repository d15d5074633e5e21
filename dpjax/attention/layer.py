"""A Flax NNX layer that attends to a private release of its context."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from dpjax.attention.api import attend, release
from dpjax.attention.sketch import Sketch
from dpjax.attention.slots import Slots
from dpjax.errors import InputError, count
from dpjax.privacy import Method
from dpjax.privacy.arrays import Sizes, as_array
from dpjax.privacy.row_blocks import map_blocks

__all__ = ["PrivateCrossAttention"]


class PrivateCrossAttention(nnx.Module):
    """A Flax cross-attention layer that reads a private release of its context.

    It has `nnx.MultiHeadAttention`'s parameters and shapes, with the context replaced by a release.
    The guarantee takes the weights as public. Training reaches the query and output projections
    and the layer's input; no gradient passes through the release.

    Args:
        num_heads: The heads share one budget.
        in_features: The width of the queries' input, and of the output.
        qkv_features: The width of all heads together; by default `in_features`.
        in_kv_features: The width of the context; by default `in_features`.
        key_norm: Each head's keys are clipped to this norm.
        value_norm: Each head's values are clipped to this norm.
        query_norm: Each head's queries should stay within this norm; see `outside`.
        degree: Of the polynomial; by default the least within 1%.
        outside: What happens to a longer query, as in `attend`.
        rngs: For the initial weights only.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        in_kv_features: int | None = None,
        *,
        key_norm: float,
        value_norm: float,
        query_norm: float,
        degree: int | None = None,
        outside: str = "error",
        rngs: nnx.Rngs,
    ) -> None:
        depth, rest = divmod(qkv_features or in_features, count("num_heads", num_heads))
        if rest:
            raise InputError(
                f"{num_heads} heads do not divide {qkv_features or in_features} features"
            )
        heads, context = (num_heads, depth), in_kv_features or in_features
        self.query = nnx.LinearGeneral(in_features, heads, rngs=rngs)
        self.key = nnx.LinearGeneral(context, heads, rngs=rngs)
        self.value = nnx.LinearGeneral(context, heads, rngs=rngs)
        self.out = nnx.LinearGeneral(heads, in_features, axis=(-2, -1), rngs=rngs)
        self.norms, self.degree, self.outside = (key_norm, value_norm, query_norm), degree, outside
        self.scale = 1 / math.sqrt(depth)

    def release(
        self,
        key: jax.Array,
        context: jax.Array,
        *,
        epsilon: float,
        delta: float,
        mask: ArrayLike | None = None,
        group: int = 1,
        method: str | Method | None = None,
        **options: Any,
    ) -> Sketch | Slots:
        """Project a context to keys and values, and release them.

        The guarantee is for positions of this input. If earlier layers mix positions, one token
        may change many of them.

        Args:
            key: `dpjax.privacy.fresh_key()`, for a release that will be published.
            context: The private input, (batch..., length, in_kv_features).
            epsilon: The budget, for all heads together.
            delta: Between 0 and 1.
            mask: True for real positions: (batch..., length), or Flax's (batch..., 1, 1, length).
            group: How many positions to protect at once.
            method: `sketch` or `slots`. If none is named, it is `sketch` where that can serve.
            **options: The method's, such as `adjacency` for `slots`.

        Returns:
            The release to call the layer with, which carries its `guarantee`.
        """
        context = Sizes(features=self.key.in_features[0]).check(
            "context", context, "... length features"
        )
        rows, mask = context.shape[:-1], None if mask is None else as_array("mask", mask)
        if mask is not None and jnp.shape(mask) == (*rows[:-1], 1, 1, rows[-1]):
            mask = jnp.reshape(mask, rows)
        options |= dict(zip(("keys", "values", "queries"), self.norms, strict=True))
        options |= {"scale": self.scale, "degree": self.degree, "group": group, "mask": mask}
        K, V = _project((self.key, self.value), context)
        options |= {"heads": K.shape[-2], "method": method}
        return release(key, K, V, epsilon=epsilon, delta=delta, **options)  # type: ignore[return-value]

    def __call__(self, inputs_q: jax.Array, release: Sketch | Slots) -> jax.Array:
        """Attend to a released context, at no further cost in privacy.

        Args:
            inputs_q: The queries' input, (batch..., length, in_features). It is not protected.
            release: From this layer's `release`.

        Returns:
            The output, in the shape of `inputs_q`.
        """
        sizes = Sizes(features=self.query.in_features[0])
        inputs_q = sizes.check("inputs_q", inputs_q, "... length features", allow_empty=True)
        return self.out(attend(release, self.query(inputs_q), outside=self.outside))


@jax.jit
def _project(layers: tuple[nnx.LinearGeneral, ...], context: jax.Array) -> list[jax.Array]:
    """Return each layer's output, in which no position is rounded by how many there are."""
    positions = context.reshape(-1, context.shape[-1])
    outputs = map_blocks(lambda block: [layer(block) for layer in layers], positions)
    return [x.reshape(*context.shape[:-1], *x.shape[1:]) for x in outputs]
