"""The method `brace` (arXiv 2610.11218), and the paper's baselines."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError, positive, real
from dpjax.memory import accounting, sensitivity
from dpjax.memory.problem import (
    FIRES,
    LONE_GATE,
    PAIRS_FOR_ALL,
    SMALL_GATES,
    UNIT,
    Plan,
    Problem,
    Walked,
    budget_of,
    neighbours,
    plan_for,
)
from dpjax.memory.walk import clean_walk, mechanism_of, over_queries, walks
from dpjax.privacy import Guarantee, Mechanism, clip_norm, gaussian_multiplier
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.mechanism import certify
from dpjax.privacy.noise_ahead import Draws, Sums, add_noise

_MOST_EPSILON = 1e12
_LEAST_COUNT = 1e-6  # so that the largest Δ fits float32


@with_neighbours(neighbours, *PAIRS_FOR_ALL, *SMALL_GATES, FIRES)
def brace(
    problem: Problem,
    *,
    kappa: float = 128.0,
    gamma: float | None = None,
    max_count: float | None = None,
) -> Mechanism:
    """Run BRACE (arXiv 2610.11218): a step's noise is z·Δ, for a smooth sensitivity bound Δ.

    z and γ come from Rényi accounting, so the guarantee is the one asked for.

    Args:
        problem: The public sizes, radius and budget.
        kappa: The correction fires past τ = r√(κT). From (2T + 1)²/T on, it never does.
        gamma: How fast Δ may change between neighbours; by default that with the least noise.
        max_count: Caps the effective count 2r/Δ, which only adds noise; N by default.
    """
    epsilon, delta, queries = budget_of(problem)
    kappa, gamma = _checked_kappa(kappa), None if gamma is None else _checked_gamma(gamma)
    if epsilon == math.inf:
        return mechanism_of(_plan(problem, "brace", sensitivity.resting_bound, max_count), None)
    epsilon, steps = min(epsilon, _MOST_EPSILON), problem.T * queries
    gamma = gamma or accounting.choose_gamma(epsilon, problem.N, problem.D, steps, delta)
    z = accounting.smooth_multiplier(epsilon, gamma, problem.D, steps, delta)
    return _certified(problem, "brace", z, gamma, kappa, max_count)


@with_neighbours(neighbours, *PAIRS_FOR_ALL, *SMALL_GATES, FIRES)
def published(
    problem: Problem, *, kappa: float = 128.0, gamma: float = 0.25, max_count: float | None = None
) -> Mechanism:
    """Run BRACE with the z = √(T/2ρ) of the paper's MNIST run, which takes no account of γ.

    Its guarantee is what that noise is proved to give, and may be above the asked ε.

    Args:
        problem: The public sizes, radius and budget.
        kappa: The correction fires past τ = r√(κT). From (2T + 1)²/T on, it never does.
        gamma: How fast Δ may change between neighbours.
        max_count: Caps the effective count 2r/Δ, which only adds noise; N by default.
    """
    epsilon, delta, queries = budget_of(problem)
    kappa, gamma = _checked_kappa(kappa), _checked_gamma(gamma)
    if epsilon == math.inf:
        plan = _plan(problem, "published", sensitivity.resting_bound, max_count)
        return mechanism_of(plan, None)
    z = accounting.paper_multiplier(min(epsilon, _MOST_EPSILON), problem.T * queries, delta)
    return _certified(problem, "published", z, gamma, kappa, max_count)


@with_neighbours(neighbours, *PAIRS_FOR_ALL, FIRES, LONE_GATE)
def global_bound(
    problem: Problem, *, kappa: float = 128.0, max_count: float | None = None
) -> Mechanism:
    """Take BRACE's walk with the worst case Δ = 2r at every step.

    Args:
        problem: The public sizes, radius and budget.
        kappa: The correction fires past τ = r√(κT). From (2T + 1)²/T on, it never does.
        max_count: Caps the effective count 2r/Δ, which only adds noise; N by default.
    """
    epsilon, delta, queries = budget_of(problem)
    z = gaussian_multiplier(epsilon, delta, problem.T * queries)
    noise, guarantee = certify(1, z, delta, unit=UNIT, steps=problem.T * problem.M)
    plan = _plan(
        problem, "global", _worst_bound, max_count, noise=noise, **correction(problem, kappa)
    )
    return mechanism_of(plan, guarantee, z=z)


@with_neighbours(neighbours, *PAIRS_FOR_ALL, *SMALL_GATES)
def naive(problem: Problem, *, max_count: float | None = None) -> Mechanism:
    """Run the paper's baseline, with Δ = 2r/m for the gate's own count m. It is not private.

    Args:
        problem: The public sizes, radius and budget.
        max_count: Caps the effective count 2r/Δ, which only adds noise; N by default.
    """
    epsilon, delta, queries = budget_of(problem)
    if epsilon == math.inf:
        return mechanism_of(_plan(problem, "naive", _count_bound, max_count), None)
    noise = np.float32(accounting.paper_multiplier(epsilon, problem.T * queries, delta))
    plan = _plan(problem, "naive", _count_bound, max_count, noise=noise)
    return mechanism_of(plan, None, z=float(noise))


def correction(problem: Problem, kappa: float) -> dict[str, Any]:
    """Return the fields of a plan that turn the correction on, if it can fire at all."""
    T, kappa = problem.T, _checked_kappa(kappa)
    tau = np.float32(problem.r * min(math.sqrt(kappa * T), 4 * T))
    return {"corrects": T > 1 and kappa * T < (2 * T + 1) ** 2, "tau": tau}


def _checked_kappa(kappa: float) -> float:
    if not real("kappa", kappa) >= 0:
        raise InputError(f"kappa must be at least 0, got {kappa}")
    return float(kappa)


def _checked_gamma(gamma: float) -> float:
    if positive("gamma", gamma) > 4:
        raise InputError(f"gamma must be at most 4, got {gamma}")
    return max(float(gamma), accounting.LEAST_GAMMA)


def _certified(
    problem: Problem, name: str, z: float, gamma: float, kappa: float, max_count: float | None
) -> Mechanism:
    """Return BRACE at this z and γ, with the guarantee that the accounting proves for them."""
    epsilon, delta, _ = budget_of(problem)
    if z > 1e12:
        raise InputError(f"epsilon={epsilon:g} needs noise that does not fit float32; raise it")
    noise, more = np.nextafter(np.float32(z), np.float32(np.inf)), correction(problem, kappa)
    spent = accounting.smooth_epsilon(float(noise), gamma, problem.D, problem.T * problem.M, delta)
    more["K"] = sensitivity.levels(problem.N, gamma) if more["corrects"] else 0
    more["decay"] = np.float32(max(gamma - sensitivity.GAMMA_MARGIN, 0))
    plan = _plan(problem, name, sensitivity.resting_bound, max_count, noise=noise, **more)
    return mechanism_of(plan, Guarantee(spent, delta, UNIT), z=float(noise), gamma=gamma)


def _plan(
    problem: Problem,
    name: str,
    bound: Callable[..., jax.Array],
    max_count: float | None,
    **more: Any,
) -> Plan:
    """Return the plan of a walk whose Δ is `bound`, with the floor that `max_count` sets."""
    most = problem.N if max_count is None else min(problem.N, positive("max_count", max_count))
    floor = np.float32(2 * problem.r / max(most, _LEAST_COUNT))
    return plan_for(problem, method=name, run=_run_walk, bound=bound, floor=floor, **more)


def _run_walk(plan: Plan, key: jax.Array, bank: jax.Array, queries: jax.Array) -> Walked:
    return walks(plan, key, bank, queries)[0], {}


def _worst_bound(plan: Plan, count: jax.Array) -> jax.Array:
    """Return Δ = 2r, whatever the gate holds."""
    return sensitivity.mean_bound(plan, 1)


def _count_bound(plan: Plan, count: jax.Array) -> jax.Array:
    """Return Δ = 2r/m, which shows the gate's count."""
    return 2 * plan.r / jnp.maximum(count, 1).astype(jnp.float32)


@with_neighbours(neighbours, *PAIRS_FOR_ALL)
def clean(problem: Problem) -> Mechanism:
    """Move to the mean of the memories within r, T times, without noise: the reference."""
    return mechanism_of(plan_for(problem, method="clean", run=_run_clean), None)


@with_neighbours(neighbours, *PAIRS_FOR_ALL, LONE_GATE)
def endpoint(problem: Problem) -> Mechanism:
    """Walk without noise, and add Gaussian noise to the last state alone."""
    epsilon, delta, queries = budget_of(problem)
    z = gaussian_multiplier(epsilon, delta, queries)
    noise, guarantee = certify(2 * (problem.T * problem.r), z, delta, unit=UNIT, steps=problem.M)
    plan = plan_for(problem, method="endpoint", run=_run_endpoint, noise=noise, sums=_journey)
    return mechanism_of(plan, guarantee, z=z)


def _run_clean(plan: Plan, key: jax.Array, bank: jax.Array, queries: jax.Array) -> Walked:
    return over_queries(clean_walk, plan, bank, queries), {}


def _journey(plan: Plan) -> Sums:
    return Sums(jnp.full(plan.D, plan.noise), plan.T * plan.r, 1)


def _run_endpoint(plan: Plan, each: Draws, bank: jax.Array, queries: jax.Array) -> Walked:
    return over_queries(_endpoint, plan, bank, queries, each), {}


def _endpoint(plan: Plan, blocks: jax.Array, query: jax.Array, draw: Draws) -> jax.Array:
    """Return z_T, which is within T·r of the query, with one draw of noise."""
    journey = clip_norm(clean_walk(plan, blocks, query)[-1] - query, plan.T * plan.r)
    return query + clip_norm(add_noise(draw, (journey,))[None], plan.T * plan.r)
