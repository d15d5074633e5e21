"""The method `ratio`: release each gate's sum and count, and move by their ratio."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from dpjax.errors import InputError, fraction, unknown
from dpjax.memory.gate import gate, reach_factor
from dpjax.memory.problem import (
    LONE_GATE,
    PAIRS_FOR_ALL,
    SMALL_GATES,
    UNIT,
    Plan,
    Problem,
    Retrieval,
    Walked,
    budget_of,
    neighbours,
    plan_for,
)
from dpjax.memory.walk import mechanism_of, over_queries
from dpjax.privacy import Mechanism, clip_norm, gaussian_multiplier
from dpjax.privacy.exact_sum import from_grid
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.mechanism import certify, low_signal_warning
from dpjax.privacy.noise_ahead import Draws, Sums, add_noise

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
    plan = plan_for(problem, method="ratio", run=_run, noise=noise, sums=_sums)
    return mechanism_of(plan, guarantee, z=z, **advice)


def _sums(plan: Plan) -> Sums:
    """Return the noise on one query's sum and count at each step."""
    # A memory that enters the gate then costs r² + 3r², as much as one swapped inside it.
    stds = jnp.append(jnp.full(plan.D, plan.noise), plan.noise / (math.sqrt(3) * plan.r))
    return Sums(jnp.tile(stds, (plan.T, 1)), jnp.append(jnp.full(plan.D, plan.r), 1), plan.N)


def _run(plan: Plan, each: Draws, bank: jax.Array, queries: jax.Array) -> Walked:
    states, sums, counts = over_queries(_walk, plan, bank, queries, each)
    return states, {"sums": sums, "counts": counts, "std": jnp.asarray(plan.noise)}


def _walk(plan: Plan, blocks: jax.Array, query: jax.Array, each: Draws) -> list[jax.Array]:
    """Return one query's states, noisy sums and noisy counts. `each` has a draw for each step."""

    def step(state: jax.Array, draw: Draws) -> tuple[jax.Array, list[jax.Array]]:
        here = gate(blocks, state, plan.r)
        high, low = map(jnp.append, here.total, from_grid(here.size, 1))
        noisy = add_noise(draw, (high, low))
        total, count = noisy[:-1], noisy[-1]
        moves = (count >= 3 * draw.std[-1]) & (count > 0)
        state += jnp.where(moves, clip_norm(total / jnp.where(moves, count, 1), plan.r), 0)
        return state, [state, total, count]

    return jax.lax.scan(step, query, each)[1]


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
