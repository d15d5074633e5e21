"""The hardest neighbours: one row past a corner of the bounds, whose value or key flips."""

from typing import Any

import numpy as np

from dpjax.attention.problem import Context, Problem
from dpjax.privacy import Neighbours

_SMALLEST = {"cells": 2, "degree": 1}


def labelled(epsilon: float, delta: float) -> dict[str, Neighbours]:
    """For `slots` and `centroids`. The other keys are zero, so they add nothing but a count."""
    facts: dict[str, Any] = {"epsilon": epsilon, "delta": delta, "keys": 1.0, "values": 1.0}
    problem = Problem(N=4, M=1, D=2, Dv=2, labels=True, **facts)
    K, V, Q = 1e3 * np.eye(4, 1) * [1, 0], np.eye(2)[[0, 1, 0, 1]], np.eye(1, 2)
    pair = Neighbours(problem, Context.of(K, V, Q), Context.of(-K, V, Q), options={"steps": 2})
    relabelled = Context.of(K, np.eye(2)[[1, 1, 0, 1]], Q)
    return {"opposite keys": pair, "another label": pair._replace(b=relabelled)}


def neighbours(epsilon: float, delta: float) -> dict[str, Neighbours]:
    def pair(K: np.ndarray, V: np.ndarray, *other: np.ndarray) -> Neighbours:
        problem = Problem(N=len(K), M=1, D=1, Dv=1, epsilon=epsilon, delta=delta)
        Q = np.ones((1, 1))
        a, b = Context.of(K, V, Q), Context.of(other[0], other[1], Q)
        return Neighbours(problem, a, b, options=_SMALLEST)

    few, many = 1e3 * np.eye(4, 1), 1e3 * np.eye(64, 1)  # the other rows are zero
    full = np.ones_like(many)  # so much weight that noise does not take an answer to its clip
    return {
        "opposite values": pair(few, few, few, -few),
        "opposite values among many": pair(full, many, full, -many),
        "opposite keys": pair(few, few, -few, few),
    }
