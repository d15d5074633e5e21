"""A slope that all tasks share, with a head on what it leaves: the release and its predictions."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from dpjax.errors import InputError
from dpjax.noisyhead.detail import gram_of
from dpjax.noisyhead.prompts import Features, Prompts, featurize
from dpjax.noisyhead.scaling import Columns
from dpjax.privacy import clip_norm, clip_value
from dpjax.privacy.arrays import matmul
from dpjax.privacy.release import LAYOUT, Facts, Release
from dpjax.pytrees import static_field

_REACH = 8.0  # usual sizes; a value beyond it is more often a slip than a trend


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixed(Release):
    """What `pooled` and `mixed` release. Under a guarantee, all of it may be published.

    Attributes:
        slope: The shared slope, (D,), between columns that are divided by their `sizes`.
        gamma: The head on what the slope leaves, (D, D). It is zero from `pooled`.
        sizes: The usual size of each x and of y within a prompt, (D + 1,). It is 0 for a column
            without bounds that could not be told from a constant, which is then not used.
        columns: The names and bounds of the table that it was fitted on, if any.
        guarantee: None if it is not private.
        noise: How its noise was made: "exact", "floating-point", "unstated" or "seeded".
    """

    family = "noisyhead"

    slope: jax.Array
    gamma: jax.Array
    sizes: jax.Array
    columns: Columns | None = static_field(None)

    @property
    def is_batch(self) -> bool:
        """Whether it holds several draws from vmap."""
        return jnp.ndim(self.gamma) != 2

    @property
    def public_facts(self) -> Facts:
        """The columns, and the kind of model."""
        return super().public_facts | {"model": {"format": LAYOUT, "kind": "mixed"}}

    def predict(self, prompts: Prompts | Features) -> jax.Array:
        """Answer each prompt's query with the slope, and the head's correction from its examples.

        Args:
            prompts: N prompts in the same D dimensions. They are not protected.

        Returns:
            The answers, (N,).
        """
        if (D := (query := featurize(prompts).query).shape[1]) != len(self.slope):
            raise InputError(f"the head has D={len(self.slope)}, but the prompts have D={D}")
        shared, query, context = head_inputs(self.slope, self.sizes, query, gram_of(prompts))
        own = jnp.sum(matmul(query, self.gamma) * context, axis=1)
        return (shared + 2 * own) * self.sizes[-1]


def inverse(sizes: jax.Array) -> jax.Array:
    return jnp.where(sizes > 0, 1 / sizes, 0)


def leftover(slope: jax.Array, sizes: jax.Array, gram: jax.Array) -> jax.Array:
    """The mean of x·(y − slope·x) over each prompt's examples, in the columns' usual sizes."""
    weights = jnp.append(-slope, 1) * inverse(sizes)
    return jnp.sum(gram[:, :-1] * weights, axis=-1) * inverse(sizes[:-1])


def head_inputs(
    slope: jax.Array, sizes: jax.Array, query: jax.Array, gram: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The slope's prediction, and the head's query and context, bounded and of about norm ½."""
    query, root = clip_value(query * inverse(sizes[:-1]), _REACH), math.sqrt(len(slope))
    # A prompt whose x spreads widely has a large context for the same slope.
    spread = jnp.diagonal(gram, axis1=1, axis2=2)[:, :-1] * inverse(sizes[:-1]) ** 2
    context = 2 * leftover(slope, sizes, gram) / (1 + spread)
    return matmul(query, slope), clip_norm(query / (2 * root), 1.0), clip_norm(context / root, 1.0)
