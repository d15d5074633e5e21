"""The method `centroids`: the noisy class means that a user would write first."""

import jax
import jax.numpy as jnp

from dpjax.attention.neighbours import labelled
from dpjax.attention.outer import noisy_sum
from dpjax.attention.problem import Problem
from dpjax.attention.short import Rows, short_mechanism
from dpjax.attention.spec import Spec
from dpjax.errors import InputError
from dpjax.privacy import Mechanism
from dpjax.privacy.clipping import polar
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.sampling import REPLACE

_SHARPNESS = 20.0  # it shapes the probabilities, and never changes which label wins


@with_neighbours(labelled)
def centroids(problem: Problem, *, adjacency: str = REPLACE) -> Mechanism:
    """Release one slot for each label, whose key is the noisy mean of its centred keys.

    Args:
        problem: The public sizes, bounds and budget. Its values must be labels.
        adjacency: "replace-one" or "add_remove", which halves the noise.
    """
    if not problem.labels:
        raise InputError("method centroids is for labels; give labels=, or use the method slots")
    return short_mechanism(problem, _fit, adjacency)


def _fit(
    spec: Spec, key: jax.Array, rows: Rows, count: jax.Array, std: jax.Array
) -> tuple[jax.Array, jax.Array]:
    def factors(block: Rows) -> tuple[jax.Array, jax.Array]:
        return jax.nn.one_hot(block.value, spec.Dv, dtype=jnp.float32) * block.present, block.code

    means = polar(noisy_sum(key, factors, rows, std))[0]
    return _SHARPNESS * means, jnp.eye(spec.Dv, dtype=jnp.float32)
