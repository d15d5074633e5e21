"""A γ-smooth upper bound on the local sensitivity of a BRACE step. docs/memory.md proves it.

B_k bounds the local sensitivity of every bank within k replacements. Entry k of every array here
serves B_k, and so describes the banks within k + 1.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpjax.memory.gate import ROUNDOFF, Gate, gate, reach_factor
from dpjax.memory.problem import Plan

GAMMA_MARGIN = 2.0**-16  # covers the rounding of e^{−γk}
_MOST_LEVELS = 2**16


class Balls(NamedTuple):
    """Where nearby banks' clean paths can be. They depend on the query, and not on the noise."""

    centre: jax.Array  # (K, D)
    radius: jax.Array
    gap: jax.Array  # between the clean states of two neighbours among those banks


def levels(N: int, gamma: float) -> int:
    """Return K. Any is valid, but past this one e^{−γk} takes every bound under the floor 2r/N."""
    return max(1, min(N, math.ceil(math.log(N) / gamma), _MOST_LEVELS))


def first_balls(plan: Plan, query: jax.Array) -> Balls:
    """Return the balls before the first step, which all lie at the query."""
    zeros = jnp.zeros(plan.K, query.dtype)
    return Balls(jnp.tile(query, (plan.K, 1)), _pad(plan, query, zeros), zeros)


def next_balls(
    plan: Plan, blocks: jax.Array, query: jax.Array, balls: Balls, t: jax.Array
) -> Balls:
    """Return the balls after clean step t, from those before it."""
    core = jax.vmap(gate, (None, 0, None, 0))(blocks, balls.centre, plan.r, balls.radius)
    j, shell, dtype = _replaced(plan), core.outer - core.size, query.dtype
    others = jnp.where(t == 1, 1, shell + j).astype(dtype)
    shared = jnp.maximum(core.size - j, 0).astype(dtype)
    gap = (2 * plan.r + balls.gap) * others / (others + shared)
    radius = 2 * (plan.r + balls.radius) * _log_growth(shell + 3 * j, core.size - 2 * j, dtype)
    centre = balls.centre + jax.vmap(lambda each: each.shift)(core)
    return Balls(centre, _pad(plan, query, radius), _pad(plan, query, gap))


def level_bounds(
    plan: Plan, query: jax.Array, balls: Balls, state: jax.Array, here: Gate
) -> jax.Array:
    """Return B_0 to B_{K−1}, at a step where the correction can fire."""
    j = _replaced(plan)
    resting = mean_bound(plan, here.size - j + 1)
    middle = jnp.linalg.norm(balls.centre - state - here.shift, axis=-1)
    # At least a_0 + … + a_k, without the rounding of a long sum.
    drift = 2 * plan.r * _log_growth(2 * j, 2 * (here.size - j) + 1, query.dtype)
    width = _pad(plan, query, balls.radius + drift)
    bound = jnp.select(
        [middle + width <= plan.tau, middle - width > plan.tau],
        [resting, balls.gap],
        jnp.maximum(resting, balls.gap + plan.tau),
    )
    return jnp.fmin(bound, mean_bound(plan, 1))


def smooth_bound(plan: Plan, bounds: jax.Array) -> jax.Array:
    """Return max e^{−γk}·B_k, with 2r for every level from K on."""
    decays = jnp.exp(-plan.decay * jnp.arange(plan.K + 1, dtype=bounds.dtype))
    return jnp.max(decays * jnp.append(bounds, mean_bound(plan, 1)))


def resting_bound(plan: Plan, count: jax.Array) -> jax.Array:
    """Return the smooth bound where the correction cannot fire.

    e^{−γk}·a_k is log-convex in k, so one of its ends is largest.
    """
    emptied = jnp.exp(-plan.decay * jnp.maximum(count - 1, 0).astype(jnp.float32))
    return jnp.maximum(mean_bound(plan, count), emptied * mean_bound(plan, 1))


def mean_bound(plan: Plan, count: jax.Array | int) -> jax.Array:
    """Return how far one replacement can move a gate's mean: 2r/m, and the means' rounding."""
    m = jnp.maximum(count, 1).astype(jnp.float32)
    return plan.r * reach_factor(plan.D) * (2 / m + 8 * ROUNDOFF)


def _replaced(plan: Plan) -> jax.Array:
    """Return the number of replacements that each entry covers, 1 to K."""
    return jnp.arange(1, plan.K + 1, dtype=jnp.int32)


def _log_growth(more: jax.Array, base: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Return ln((base + more)/base), or infinity where the base is used up."""
    share = more.astype(dtype) / jnp.maximum(base, 1).astype(dtype)
    return jnp.where(base >= 1, jnp.log1p(share), jnp.inf)


def _pad(plan: Plan, query: jax.Array, length: jax.Array) -> jax.Array:
    """Add a margin for rounding. It grows with the level, so that neighbours' balls still nest."""
    error = (reach_factor(plan.D) - 1) * (2 * plan.T + 2) * plan.r  # of any one distance or mean
    error += 2 * ROUNDOFF * jnp.linalg.norm(query)
    j = _replaced(plan).astype(query.dtype)
    return (length + 4 * j * error) * (1 + 64 * ROUNDOFF * j)
