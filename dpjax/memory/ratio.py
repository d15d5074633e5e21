"""The method `ratio`: release each gate's sum and count, and move by their ratio."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from dpjax.errors import InputError, fraction, unknown
from dpjax.memory import shared_pass
from dpjax.memory.gate import Gate, gate, reach_factor
from dpjax.memory.problem import (
    LONE_GATE,
    PAIRS_FOR_ALL,
    SMALL_GATES,
    UNIT,
    Plan,
    Problem,
    Retrieval,
    budget_of,
    neighbours,
    plan_for,
)
from dpjax.memory.walk import mechanism_of, over_queries
from dpjax.privacy import Mechanism, clip_norm, gaussian_multiplier
from dpjax.privacy.exact_sum import from_grid
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.mechanism import certify, low_signal_warning
from dpjax.privacy.noise import draws, with_noise

_TARGETS = ("step", "path")


@with_neighbours(neighbours, *PAIRS_FOR_ALL, *SMALL_GATES, f"{LONE_GATE}, three steps")
def ratio(problem: Problem) -> Mechanism:
    """Release each step's sum and count with Gaussian noise, and move by their ratio."""
    (epsilon, delta, queries), T = budget_of(problem), problem.T
    z = gaussian_multiplier(epsilon, delta, T * queries)
    sensitivity = 2 * (problem.r * reach_factor(problem.D))
    noise, guarantee = certify(sensitivity, z, delta, unit=UNIT, steps=T * problem.M)
    # With all the bank in its gate, a step's noise should still be shorter than the step.
    needed = float(noise) / problem.r * max(math.sqrt(problem.D), math.sqrt(3))
    advice = low_signal_warning(needed, problem.N, "fewer queries or steps, or a store")
    plan = plan_for(problem, method="ratio", run=_run, noise=noise)
    return mechanism_of(plan, guarantee, z=z, **advice)


def _run(plan: Plan, key: jax.Array, bank: jax.Array, queries: jax.Array) -> Any:
    each = draws(key, (len(queries), plan.T), plan.D + 1, queries.dtype)
    apart = functools.partial(over_queries, _walk, plan)
    if shared_pass.pays(plan.N, plan.D, len(queries), plan.T):
        # An accelerator is slow to add many rows to one bin.
        together = functools.partial(_walk_together, plan)
        walks = jax.lax.platform_dependent(bank, queries, each, cpu=together, default=apart)
    else:
        walks = apart(bank, queries, each)
    states, sums, counts = walks
    return states, {"sums": sums, "counts": counts, "std": jnp.asarray(plan.noise)}


def _walk(plan: Plan, blocks: jax.Array, query: jax.Array, each: jax.Array) -> Any:
    """One query's states, noisy sums and noisy counts. `each` has a draw for each step."""

    def step(state: jax.Array, draw: jax.Array) -> Any:
        return _step(plan, state, gate(blocks, state, plan.r), draw)

    return jax.lax.scan(step, query, each)[1]


def _walk_together(plan: Plan, bank: jax.Array, queries: jax.Array, each: jax.Array) -> Any:
    """The same for all queries, which share each step's pass over the bank."""
    gates = shared_pass.shared_gates(bank, queries, jnp.asarray(plan.r, bank.dtype))

    def step(states: jax.Array, draws: jax.Array) -> Any:
        return jax.vmap(_step, (None, 0, 0, 0))(plan, states, gates(states), draws)

    return [x.swapaxes(0, 1) for x in jax.lax.scan(step, queries, each.swapaxes(0, 1))[1]]


def _step(plan: Plan, state: jax.Array, here: Gate, draw: jax.Array) -> Any:
    count_std = _count_std(plan.noise, plan.r)
    high, low = map(jnp.append, here.total, from_grid(here.size, 1))
    noisy = with_noise((high, low), draw, jnp.append(jnp.full(plan.D, plan.noise), count_std))
    total, count = noisy[:-1], noisy[-1]
    moves = (count >= 3 * count_std) & (count > 0)
    state += jnp.where(moves, clip_norm(total / jnp.where(moves, count, 1), plan.r), 0)
    return state, [state, total, count]


def error_bars(
    retrieval: Retrieval, level: float = 0.95, *, of: str = "step"
) -> tuple[jax.Array, jax.Array]:
    """Put a confidence interval round each coordinate of each state of a retrieval.

    They are Fieller's intervals for a noisy sum over a noisy count.
    They are computed from the release alone, so they can be published with it.

    Args:
        retrieval: From the method `ratio`.
        level: The chance that one interval covers its target.
        of: "step" covers Φ(Y_{t−1}), the noiseless step from the state before, with at least that
            chance for any bank. "path" aims at the noiseless trajectory by adding up the steps'
            uncertainty. That has no proof, and fails where noise sends a query to another mode.

    Returns:
        The low ends and the high ends, each (M, T, D), for the states after the query.
    """
    if getattr(retrieval, "sums", None) is None:
        raise InputError("only a retrieval by the method ratio has error bars")
    level = fraction("level", level)
    if of not in _TARGETS:
        raise unknown("target", of, _TARGETS)
    k = float(scipy.special.ndtri((1 + level) / 2))
    if retrieval.trajectory.dtype != np.float64:
        return _intervals(retrieval, k, of)
    with jax.enable_x64(True):  # outside, JAX would round these to float32
        return jax.tree.map(np.asarray, _intervals(retrieval, k, of))


def _intervals(retrieval: Retrieval, k: float, of: str) -> tuple[jax.Array, jax.Array]:
    """Return Fieller's intervals at k deviations: at the true shift μ, sum − μ·count is normal."""
    sums, counts, std = (getattr(retrieval, name) for name in ("sums", "counts", "std"))
    r = retrieval.r[..., None, None, None]  # lengths are in units of r
    total, count, spread = sums / r, counts[..., None], k * std[..., None, None, None] / r
    lead = count**2 - spread**2 / 3
    half = spread * jnp.sqrt(total**2 / 3 + jnp.maximum(lead, 0))
    before, after = retrieval.trajectory[..., :-1, :], retrieval.trajectory[..., 1:, :]
    low, high = (
        before
        + r * jnp.where(lead > 0, jnp.clip((total * count + side * half) / lead, -1, 1), side)
        for side in (-1, 1)
    )
    low, high = jnp.nextafter(low, -jnp.inf), jnp.nextafter(high, jnp.inf)  # for states far from 0
    if of == "step":
        return low, high
    below, above = (jnp.sqrt(jnp.cumsum((end - after) ** 2, axis=-2)) for end in (low, high))
    return after - below, after + above


def _count_std(std: Any, r: Any) -> jax.Array:
    """A memory that enters the gate then costs r² + 3r², as much as one swapped inside it."""
    return std / (math.sqrt(3) * r)
