"""Retrieval without noise, by the LSR and LSE energies, and noise on the last state alone."""

from typing import Any

import jax
import jax.numpy as jnp

from dpjax.memory import kernel
from dpjax.memory.blocks import offset_sums, squared_distances
from dpjax.memory.neighbours import ANY, LONE, neighbours
from dpjax.memory.plan import UNIT, Plan
from dpjax.memory.problem import Problem, budget_of, plan_for
from dpjax.memory.walk import clean_walk
from dpjax.privacy import Mechanism, clip_norm, gaussian_multiplier
from dpjax.privacy.family import only
from dpjax.privacy.mechanism import certify
from dpjax.privacy.noise import draws, with_noise


@only(neighbours, *ANY)
def clean(problem: Problem) -> Mechanism:
    """Move to the mean of the memories within r, T times, without noise: the reference."""
    return kernel.planned(plan_for(problem, method="clean", run=_clean), None)


@only(neighbours, *ANY)
def lse(problem: Problem) -> Mechanism:
    """Move to the softmax-weighted mean of all memories, T times, without noise."""
    return kernel.planned(plan_for(problem, method="lse", run=_lse), None)


@only(neighbours, *ANY, LONE)
def endpoint(problem: Problem) -> Mechanism:
    """Walk without noise, and add Gaussian noise to the last state alone."""
    epsilon, delta, queries = budget_of(problem)
    z = gaussian_multiplier(epsilon, delta, queries)
    noise, guarantee = certify(2 * (problem.T * problem.r), z, delta, unit=UNIT, steps=problem.M)
    plan = plan_for(problem, method="endpoint", run=_endpoints, noise=noise)
    return kernel.planned(plan, guarantee, z=z)


def _clean(plan: Plan, key: jax.Array, bank: jax.Array, queries: jax.Array) -> Any:
    return kernel.over_queries(clean_walk, plan, bank, queries), {}


def _lse(plan: Plan, key: jax.Array, bank: jax.Array, queries: jax.Array) -> Any:
    def walk(plan: Plan, blocks: jax.Array, query: jax.Array) -> jax.Array:
        def step(state: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            state += _softmax_shift(blocks, state, plan.r)
            return state, state

        return jax.lax.scan(step, query, length=plan.T)[1]

    return kernel.over_queries(walk, plan, bank, queries), {}


def _endpoints(plan: Plan, key: jax.Array, bank: jax.Array, queries: jax.Array) -> Any:
    each = draws(key, (len(queries),), plan.D, queries.dtype)
    return kernel.over_queries(_endpoint, plan, bank, queries, each), {}


def _endpoint(plan: Plan, blocks: jax.Array, query: jax.Array, draw: jax.Array) -> jax.Array:
    """z_T, which is within T·r of the query, with one draw of noise."""
    journey = clip_norm(clean_walk(plan, blocks, query)[-1:] - query, plan.T * plan.r)
    noisy = with_noise((jnp.zeros_like(journey), journey), draw, plan.noise)
    return query + clip_norm(noisy, plan.T * plan.r)


def _softmax_shift(blocks: jax.Array, state: jax.Array, r: Any) -> jax.Array:
    """The mean offset under weights exp(−‖x − y‖²/r²), rescaled as nearer memories turn up."""
    far = jnp.finfo(state.dtype).max

    def add(carry: Any, block: jax.Array) -> Any:
        total, weight, before = carry
        squares = squared_distances(block, state)
        real = squares < far
        nearest = jnp.minimum(before, jnp.min(jnp.where(real, squares, far)))
        weights = jnp.where(real, jnp.exp((nearest - squares) / r**2), 0)
        sums, (more,) = offset_sums(
            block, state, lambda offset: jnp.where(real, weights * offset, 0), [weights]
        )
        kept = jnp.exp((nearest - before) / r**2)
        return (kept * total + sums, kept * weight + more, nearest), None

    zero = jnp.zeros((), state.dtype)
    total, weight, _ = jax.lax.scan(add, (jnp.zeros_like(state), zero, zero + far), blocks)[0]
    return total / jnp.maximum(weight, 1)
