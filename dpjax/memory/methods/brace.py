"""The method `brace`, and those that differ from it only in Δ, z and the correction."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError, positive, real
from dpjax.memory import accountant, certificate, kernel
from dpjax.memory.neighbours import ANY, FIRES, LONE, SMALL, neighbours
from dpjax.memory.plan import UNIT, Plan
from dpjax.memory.problem import Problem, budget_of, plan_for
from dpjax.privacy import Guarantee, Mechanism, gaussian_multiplier
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.mechanism import certify

_MOST_EPSILON = 1e12
_LEAST_COUNT = 1e-6  # so that the largest Δ fits float32


@with_neighbours(neighbours, *ANY, *SMALL, FIRES)
def brace(
    problem: Problem,
    *,
    kappa: float = 128.0,
    gamma: float | None = None,
    max_count: float | None = None,
) -> Mechanism:
    """BRACE (arXiv 2610.11218): each step gets noise z·Δ, for a smooth bound Δ on its sensitivity.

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
        return kernel.planned(_plan(problem, "brace", certificate.resting_bound, max_count), None)
    epsilon, steps = min(epsilon, _MOST_EPSILON), problem.T * queries
    gamma = gamma or accountant.choose_gamma(epsilon, problem.N, problem.D, steps, delta)
    z = accountant.smooth_multiplier(epsilon, gamma, problem.D, steps, delta)
    return _certified(problem, "brace", z, gamma, kappa, max_count)


@with_neighbours(neighbours, *ANY, *SMALL, FIRES)
def published(
    problem: Problem, *, kappa: float = 128.0, gamma: float = 0.25, max_count: float | None = None
) -> Mechanism:
    """BRACE with the z = √(T/2ρ) of the paper's MNIST run, which takes no account of γ.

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
        plan = _plan(problem, "published", certificate.resting_bound, max_count)
        return kernel.planned(plan, None)
    z = accountant.paper_multiplier(min(epsilon, _MOST_EPSILON), problem.T * queries, delta)
    return _certified(problem, "published", z, gamma, kappa, max_count)


@with_neighbours(neighbours, *ANY, FIRES, LONE)
def global_bound(
    problem: Problem, *, kappa: float = 128.0, max_count: float | None = None
) -> Mechanism:
    """BRACE's walk with the worst case Δ = 2r at every step.

    Args:
        problem: The public sizes, radius and budget.
        kappa: The correction fires past τ = r√(κT). From (2T + 1)²/T on, it never does.
        max_count: Caps the effective count 2r/Δ, which only adds noise; N by default.
    """
    epsilon, delta, queries = budget_of(problem)
    z = gaussian_multiplier(epsilon, delta, problem.T * queries)
    noise, guarantee = certify(1, z, delta, unit=UNIT, steps=problem.T * problem.M)
    plan = _plan(problem, "global", _worst, max_count, noise=noise, **correction(problem, kappa))
    return kernel.planned(plan, guarantee, z=z)


@with_neighbours(neighbours, *ANY, *SMALL)
def naive(problem: Problem, *, max_count: float | None = None) -> Mechanism:
    """The paper's baseline: Δ = 2r/m, from the gate's own count m. It is not private.

    Args:
        problem: The public sizes, radius and budget.
        max_count: Caps the effective count 2r/Δ, which only adds noise; N by default.
    """
    epsilon, delta, queries = budget_of(problem)
    if epsilon == math.inf:
        return kernel.planned(_plan(problem, "naive", _own_count, max_count), None)
    noise = np.float32(accountant.paper_multiplier(epsilon, problem.T * queries, delta))
    plan = _plan(problem, "naive", _own_count, max_count, noise=noise)
    return kernel.planned(plan, None, z=float(noise))


def correction(problem: Problem, kappa: float) -> dict[str, Any]:
    """The parts of a plan that turn the correction on, if it can fire at all."""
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
    return max(float(gamma), accountant.LEAST_GAMMA)


def _certified(
    problem: Problem, name: str, z: float, gamma: float, kappa: float, max_count: float | None
) -> Mechanism:
    epsilon, delta, _ = budget_of(problem)
    if z > 1e12:
        raise InputError(f"epsilon={epsilon:g} needs noise that does not fit float32; raise it")
    noise, more = np.nextafter(np.float32(z), np.float32(np.inf)), correction(problem, kappa)
    spent = accountant.smooth_epsilon(float(noise), gamma, problem.D, problem.T * problem.M, delta)
    more["K"] = certificate.levels(problem.N, gamma) if more["corrects"] else 0
    more["decay"] = np.float32(max(gamma - certificate.GAMMA_MARGIN, 0))
    plan = _plan(problem, name, certificate.resting_bound, max_count, noise=noise, **more)
    return kernel.planned(plan, Guarantee(spent, delta, UNIT), z=float(noise), gamma=gamma)


def _plan(problem: Problem, name: str, bound: Any, max_count: float | None, **more: Any) -> Plan:
    most = problem.N if max_count is None else min(problem.N, positive("max_count", max_count))
    floor = np.float32(2 * problem.r / max(most, _LEAST_COUNT))
    return plan_for(problem, method=name, run=_run, bound=bound, floor=floor, **more)


def _run(plan: Plan, key: jax.Array, bank: jax.Array, queries: jax.Array) -> Any:
    return kernel.walks(plan, key, bank, queries)[0], {}


def _worst(plan: Plan, count: jax.Array) -> jax.Array:
    return certificate.mean_bound(plan, 1)


def _own_count(plan: Plan, count: jax.Array) -> jax.Array:
    return 2 * plan.r / jnp.maximum(count, 1).astype(jnp.float32)
