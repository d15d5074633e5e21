"""The trajectory's limit law, as regions for the population's path. Not private.

Let z be the clean path of the distribution that the bank was drawn from. To first order,
e_t = Y_t − z_t follows e_t = J_t·e_{t−1} + (the bank's sampling error in Φ) + noise, where J_t is
Φ's Jacobian. All three are estimated from the bank.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import scipy.special
from jax.typing import ArrayLike

from dpjax.errors import InputError, fraction
from dpjax.memory.problem import Plan
from dpjax.memory.walk import inspect_call, trace
from dpjax.privacy import Mechanism
from dpjax.privacy.arrays import as_float, einsum, matmul

_MOST_COORDINATES = 2048
_Arrays = tuple[jax.Array, ...]


class Regions(NamedTuple):
    """An ellipsoid round each query's states.

    Attributes:
        states: Y_1 to Y_T, (M, T, D).
        sampling: The covariance due to the bank's draw, (M, T·D, T·D).
        noise: The covariance due to the privacy noise.
    """

    states: jax.Array
    sampling: jax.Array
    noise: jax.Array

    def distance(self, path: ArrayLike) -> jax.Array:
        """Return the squared Mahalanobis distance to `path`, (M, T, D), whose limit is χ²(T·D)."""
        gap = (self.states - as_float(path)).reshape(self.noise.shape[:-1])
        return jnp.sum(
            gap * jnp.linalg.solve(self.sampling + self.noise, gap[..., None])[..., 0], -1
        )

    def contains(self, path: ArrayLike, level: float = 0.95) -> jax.Array:
        """Tell whether each query's region at this level holds its `path`, (M, T, D)."""
        level = fraction("level", level)
        return self.distance(path) <= scipy.special.chdtri(self.noise.shape[-1], 1 - level)


def limit_regions(
    mechanism: Mechanism, key: jax.Array, data: tuple[ArrayLike, ArrayLike]
) -> Regions:
    """Estimate confidence regions for the noiseless path of the bank's population. Not private.

    The population is the distribution that the bank was drawn from. The regions are a first-order
    limit, so they need full gates, far from any mode switch.

    Args:
        mechanism: Of the method `brace`, `published`, `global` or `naive`, with T·D ≤ 2,048.
        key: The key of the call `mechanism(key, data)` that the regions are for.
        data: `(bank, queries)`, of shapes (N, D) and (M, D).

    Returns:
        An ellipsoid round each query's `states`, (M, T, D), with the covariances `sampling` and
        `noise`, (M, T·D, T·D). Its `contains(path, level)` and `distance(path)` test a path.
    """
    return inspect_call(regions, mechanism, key, data)


@jax.jit
def regions(plan: Plan, key: jax.Array, data: tuple[ArrayLike, ArrayLike]) -> Regions:
    """Return the regions round the states that this key releases."""
    if plan.T * plan.D > _MOST_COORDINATES:
        raise InputError(f"the joint region needs T·D ≤ {_MOST_COORDINATES}, got {plan.T * plan.D}")
    seen, bank = trace(plan, key, data), as_float(data[0])
    covariances = jax.lax.map(
        functools.partial(_covariances, plan, bank), (seen.clean, seen.noise_std, seen.fired)
    )
    return Regions(seen.trajectory[:, 1:], *covariances)


def _covariances(plan: Plan, bank: jax.Array, seen: _Arrays) -> tuple[jax.Array, jax.Array]:
    """Return one query's covariances, due to the bank's draw and due to the noise."""
    (clean, stds, fired), T, D = seen, plan.T, plan.D

    def step(carry: _Arrays, now: _Arrays) -> tuple[_Arrays, _Arrays]:
        (influence, loading), (before, after, t) = carry, now
        offsets = jnp.where(jnp.isfinite(bank), bank - before, 3 * plan.r)
        distance, spread = jnp.linalg.norm(offsets, axis=1)[:, None], offsets + before - after
        m = jnp.maximum(jnp.sum(distance <= plan.r), 1).astype(bank.dtype)
        # Moving the gate takes in and drops memories at its edge, so a thin shell gives J.
        width = plan.r * m**-0.2 / (1 + math.sqrt(D))
        outward = jnp.where(jnp.abs(distance - plan.r) <= width, offsets / distance, 0)
        jacobian = matmul(spread.T, outward) / (2 * width * m)
        influence = matmul(influence, jacobian.T) + jnp.where(distance <= plan.r, spread / m, 0)
        # A correction returns to the clean path, and so forgets the earlier noise.
        loading = jnp.where(fired[t], 0, matmul(jacobian, loading))
        loading += stds[t] * jax.nn.one_hot(t * D + jnp.arange(D), T * D, dtype=bank.dtype)
        return (influence, loading), (influence, loading)

    start: _Arrays = (jnp.zeros_like(bank), jnp.zeros((D, T * D), bank.dtype))
    steps: _Arrays = (clean[:-1], clean[1:], jnp.arange(T))
    influence, loading = jax.lax.scan(step, start, steps)[1]
    sampling = einsum("sni,tnj->sitj", influence, influence).reshape(T * D, T * D)
    return sampling, matmul(loading.reshape(T * D, -1), loading.reshape(T * D, -1).T)
