"""The hardest neighbours: one row past a corner of the bounds, whose value or key flips."""

from typing import Any

import numpy as np

from dpjax.attention.problem import Context, Problem
from dpjax.privacy import Neighbours

_SMALLEST = {"cells": 2, "degree": 1}


def labelled(
    epsilon: float, delta: float, N: int = 4, D: int = 2, Dv: int = 2
) -> dict[str, Neighbours]:
    """Return pairs for `slots` and `centroids`. The other keys are zero, and add only a count."""
    facts: dict[str, Any] = {"epsilon": epsilon, "delta": delta, "keys": 1.0, "values": 1.0}
    problem = Problem(N=N, M=1, D=D, Dv=Dv, labels=True, **facts)
    K, labels, Q = 1e3 * np.eye(N, 1) * np.eye(1, D), np.arange(N) % Dv, np.eye(1, D)
    V, relabelled = np.eye(Dv)[labels], np.eye(Dv)[np.r_[Dv - 1, labels[1:]]]
    pair = Neighbours(problem, Context.of(K, V, Q), Context.of(-K, V, Q), options={"steps": 2})
    return {"opposite keys": pair, "another label": pair._replace(b=Context.of(K, relabelled, Q))}


def neighbours(
    epsilon: float, delta: float, N: int | None = None, M: int = 1, D: int = 1, Dv: int = 1
) -> dict[str, Neighbours]:
    """Return pairs in which the first row's value or key flips. The other values are zero."""

    def pair(K: np.ndarray, key_sign: int, value_sign: int) -> Neighbours:
        problem = Problem(N=len(K), M=M, D=D, Dv=Dv, epsilon=epsilon, delta=delta)
        V, Q = 1e3 * np.eye(len(K), 1) * np.ones(Dv), np.ones((M, D))
        a, b = Context.of(K, V, Q), Context.of(key_sign * K, value_sign * V, Q)
        return Neighbours(problem, a, b, options=_SMALLEST)

    lone = 1e3 * np.eye(N or 4, 1) * np.ones(D)
    full = np.ones((N or 64, D))  # so much weight that noise does not take an answer to its clip
    return {
        "opposite values": pair(lone, 1, -1),
        "opposite values among many": pair(full, 1, -1),
        "opposite keys": pair(lone, -1, 1),
    }
