"""Retrieval without noise, and with noise on the last state alone."""

from typing import Any

import jax
import jax.numpy as jnp

from dpjax.memory import kernel
from dpjax.memory.neighbours import ANY, LONE, neighbours
from dpjax.memory.plan import UNIT, Plan
from dpjax.memory.problem import Problem, budget_of, plan_for
from dpjax.memory.walk import clean_walk
from dpjax.privacy import Mechanism, clip_norm, gaussian_multiplier
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.mechanism import certify
from dpjax.privacy.noise import draws, with_noise


@with_neighbours(neighbours, *ANY)
def clean(problem: Problem) -> Mechanism:
    """Move to the mean of the memories within r, T times, without noise: the reference."""
    return kernel.planned(plan_for(problem, method="clean", run=_clean), None)


@with_neighbours(neighbours, *ANY, LONE)
def endpoint(problem: Problem) -> Mechanism:
    """Walk without noise, and add Gaussian noise to the last state alone."""
    epsilon, delta, queries = budget_of(problem)
    z = gaussian_multiplier(epsilon, delta, queries)
    noise, guarantee = certify(2 * (problem.T * problem.r), z, delta, unit=UNIT, steps=problem.M)
    plan = plan_for(problem, method="endpoint", run=_endpoints, noise=noise)
    return kernel.planned(plan, guarantee, z=z)


def _clean(plan: Plan, key: jax.Array, bank: jax.Array, queries: jax.Array) -> Any:
    return kernel.over_queries(clean_walk, plan, bank, queries), {}


def _endpoints(plan: Plan, key: jax.Array, bank: jax.Array, queries: jax.Array) -> Any:
    each = draws(key, (len(queries),), plan.D, queries.dtype)
    return kernel.over_queries(_endpoint, plan, bank, queries, each), {}


def _endpoint(plan: Plan, blocks: jax.Array, query: jax.Array, draw: jax.Array) -> jax.Array:
    """z_T, which is within T·r of the query, with one draw of noise."""
    journey = clip_norm(clean_walk(plan, blocks, query)[-1:] - query, plan.T * plan.r)
    noisy = with_noise((jnp.zeros_like(journey), journey), draw, plan.noise)
    return query + clip_norm(noisy, plan.T * plan.r)
