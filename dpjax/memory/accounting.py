"""Rényi accounting for Gaussian noise of scale z·Δ, where Δ is γ-smooth. On the host, in float64.

Neighbours' variances differ by a factor from e^{−2γ} to e^{2γ}, and a step's divergence is largest
at the lower end (docs/memory.md). Every admissible order gives a valid ε, so a search that
misses the best one only adds noise.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from dpjax.errors import InputError

LEAST_GAMMA = 2.0**-20  # float32 cannot keep Δ any steadier
_GAMMAS = np.geomspace(LEAST_GAMMA, 1, 81)


def step_divergence(order: np.ndarray, z: float, gamma: float, D: int) -> np.ndarray:
    """Return one step's Rényi divergence, for orders between 1 and 1/(1 − e^{−2γ})."""
    shift, spread = _terms(order, gamma, D)
    return shift / z**2 + spread


@functools.lru_cache(maxsize=4096)
def smooth_epsilon(z: float, gamma: float, D: int, steps: int, delta: float) -> float:
    """Return the ε that `steps` steps at z certify. At z=inf it is the floor that γ sets."""

    def cost(order: np.ndarray) -> np.ndarray:
        return steps * step_divergence(order, z, gamma, D) + _conversion(order, delta)

    return max(_least(cost, gamma), 0) * (1 + 1e-10)


def smooth_multiplier(epsilon: float, gamma: float, D: int, steps: int, delta: float) -> float:
    """Return the least z that certifies ε, or say what would."""
    if (z := _multiplier(epsilon, gamma, D, steps, delta)) < math.inf:
        return z
    usable = [g for g in _GAMMAS if smooth_epsilon(math.inf, g, D, steps, delta) < 0.9 * epsilon]
    fix = f"gamma={usable[-1]:.2g} or less, or leave it unset" if usable else "the method ratio"
    raise InputError(
        f"gamma={gamma:g} cannot certify epsilon={epsilon:g}: with any noise, {steps} steps in "
        f"D={D} cost over {smooth_epsilon(math.inf, gamma, D, steps, delta):.3g}; "
        f"raise epsilon, or use {fix}"
    )


@functools.lru_cache(maxsize=4096)
def choose_gamma(epsilon: float, N: int, D: int, steps: int, delta: float) -> float:
    """Return the γ whose noise has the least geometric mean over gate counts from 1 to N.

    A large γ lets Δ fall to 2r/m in smaller gates, and costs a larger z.
    """
    m = np.geomspace(1, N, 256)
    costs = [
        math.log(_multiplier(epsilon, gamma, D, steps, delta))
        - np.minimum(np.log(m), gamma * (m - 1)).mean()
        for gamma in _GAMMAS
    ]
    return float(_GAMMAS[np.argmin(costs)])


def paper_multiplier(epsilon: float, steps: int, delta: float) -> float:
    """Return the paper's z = √(T/2ρ), where ρ-zCDP converts to (ε, δ). It ignores γ."""
    log = -math.log(delta)
    return math.sqrt(steps / 2) * (math.sqrt(log + epsilon) + math.sqrt(log)) / epsilon


@functools.lru_cache(maxsize=4096)
def _multiplier(epsilon: float, gamma: float, D: int, steps: int, delta: float) -> float:
    """Return the least z that certifies ε, or infinity if none does."""

    def variance(order: np.ndarray) -> np.ndarray:
        shift, spread = _terms(order, gamma, D)
        left = epsilon - steps * spread - _conversion(order, delta)
        return np.where(left > 1e-3 * epsilon, steps * shift / left, np.inf)

    return math.sqrt(_least(variance, gamma)) * (1 + 1e-6)


def _terms(order: np.ndarray, gamma: float, D: int) -> tuple[np.ndarray, np.ndarray]:
    """Return what the gap between the means costs at z=1, and what that between variances costs."""
    log_w = np.log1p(order * math.expm1(-2 * gamma))
    spread = D * np.maximum(-2 * gamma * order - log_w, 0) / (2 * (order - 1))
    return order * np.exp(-2 * gamma - log_w) / 2, spread


def _conversion(order: np.ndarray, delta: float) -> np.ndarray:
    """Return what converting a Rényi divergence to (ε, δ) adds."""
    return np.log1p(-1 / order) - (math.log(delta) + np.log(order)) / (order - 1)


def _least(cost: Callable[[np.ndarray], np.ndarray], gamma: float) -> float:
    """Return the least cost over the admissible orders, on ever finer grids."""
    span = 1 / math.expm1(2 * gamma)
    low, high = math.log(1e-6 * min(1, 1 / span)), 14.0
    for _ in range(4):
        grid = np.linspace(low, high, 201)
        with np.errstate(divide="ignore"):
            values = cost(1 + span / (1 + np.exp(-grid)))
        best = int(np.argmin(values))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, 200)]
    return float(values[best])
