"""The hardest neighbours: one prompt far outside the bounds, among empty ones."""

import functools
import math

import numpy as np

from dpjax.noisyhead.problem import Problem
from dpjax.noisyhead.prompts import Prompts
from dpjax.privacy import Neighbours

# Small steps, so that no step is forgotten or projected, and a radius that leaves C to rule.
_TIGHT = {"label_bound": 1, "feature_bound": 1, "radius": 0.01, "step_size": 1e-4, "lam": 1, "T": 3}


def neighbours(
    epsilon: float, delta: float, N: int = 8, L: int = 1, D: int = 2
) -> dict[str, Neighbours]:
    """Return pairs in which the planted prompt's target, query or examples change."""
    prompts = functools.partial(_prompts, N, L, D)

    def pair(other: Prompts, **options: float) -> Neighbours:
        problem = Problem(N=N, L=L, D=D, epsilon=epsilon, delta=delta)
        return Neighbours(problem, prompts(), other, options=options)

    return {
        "opposite targets": pair(prompts(target=-1), **_TIGHT),
        # The angle at which ZᵀZ and Zᵀy move most, together.
        "turned features": pair(prompts(math.acos(0.25), target=-1)),
        "opposite examples": pair(prompts(example=-1)),
        "clipped residuals": pair(
            prompts(target=-1), **_TIGHT | {"radius": 10, "residual_bound": 0.5}
        ),
    }


def after_one_step(
    epsilon: float, delta: float, N: int = 8, L: int = 1, D: int = 2
) -> dict[str, Neighbours]:
    """For a descent from a random start, which one step at a large λ forgets."""
    pair = neighbours(epsilon, delta, N, L, D)["opposite targets"]
    return {"opposite targets": pair._replace(options=_TIGHT | {"lam": 5000, "T": 1})}


def among_others(
    epsilon: float, delta: float, N: int = 128, L: int = 2, D: int = 2
) -> dict[str, Neighbours]:
    """For methods that shrink to zero: among empty prompts they would release nothing at all."""
    rng = np.random.default_rng(0)
    x = rng.choice([-1.0, 1.0], (N, L + 1, D)) / math.sqrt(D)
    y = x.sum(-1) + np.einsum("nld,nd->nl", x, rng.normal(size=(N, D))) / 2
    problem = Problem(N=N, L=L, D=D, epsilon=epsilon, delta=delta)

    def planted(example: float, target: float) -> Prompts:
        x[0], y[0] = 1e3, [*[example] * L, target]
        return Prompts(*(part.copy() for part in (x[:, :L], y[:, :L], x[:, L], y[:, L])))

    return {
        "opposite targets": Neighbours(problem, planted(1e3, 3e9), planted(1e3, -3e9)),
        "opposite examples": Neighbours(problem, planted(1e6, 3e12), planted(-1e6, 3e12)),
    }


def canary(
    epsilon: float, delta: float, N: int = 8, L: int = 1, D: int = 2
) -> dict[str, Neighbours]:
    """For DP-SGD: a planted prompt whose gradient is clipped at every step, among empty ones."""

    def pair(T: int) -> Neighbours:
        # Steps large enough to stand out from the random start.
        options = {"T": T, "batch_size": max(N // 2, 1), "step_size": 0.4 / T, "layers": 1}
        problem = Problem(N=N, L=L, D=D, epsilon=epsilon, delta=delta)
        return Neighbours(problem, _prompts(N, L, D), _prompts(N, L, D, target=-1), options=options)

    return {"a canary in one step": pair(1), "a canary in four": pair(4)}


def _prompts(
    N: int, L: int, D: int, angle: float = 0, target: int = 1, example: int = 1
) -> Prompts:
    """Return empty prompts but for the first, whose query lies at `angle` to its examples."""
    x, y, query, targets = np.zeros((N, L, D)), np.zeros((N, L)), np.zeros((N, D)), np.zeros(N)
    x[0, :, 0], y[0], targets[0] = 1e3, example * 1e3, target * 1e9
    query[0, :2] = [math.cos(angle), math.sin(angle)][:D]
    return Prompts(x, y, query, targets)
