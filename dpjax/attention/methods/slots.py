"""The method `slots`: a short context, fitted so that attention gives each row's value."""

import dataclasses
import functools
import math

import numpy as np

from dpjax.attention.descent import Schedule, fit_labels
from dpjax.attention.neighbours import labelled
from dpjax.attention.problem import Context, Problem
from dpjax.attention.regression import NARROW, fit_values
from dpjax.attention.short import short_mechanism
from dpjax.errors import count, positive
from dpjax.limits import check_limit
from dpjax.privacy import Mechanism, Neighbours
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.sampling import REPLACE

_scheduled = functools.cache(functools.partial)  # equal settings share their compiled code


def _hardest(
    epsilon: float, delta: float, N: int = 4, D: int | None = None, Dv: int | None = None
) -> dict[str, Neighbours]:
    """Return pairs with labels, and one with values, whose wide keys skip slow clustering."""
    pairs, wide = labelled(epsilon, delta, N, D or 2, Dv or 2), D or NARROW + 1
    problem = dataclasses.replace(pairs["opposite keys"].problem, D=wide, Dv=Dv or 1, labels=False)
    K, V = np.eye(N, 1) * np.eye(1, wide), 1e3 * np.eye(N, 1) * np.ones(problem.Dv)
    a, b = (Context.of(K, sign * V, K[:1]) for sign in (1, -1))
    return pairs | {"opposite values": pairs["opposite keys"]._replace(problem=problem, a=a, b=b)}


@with_neighbours(_hardest)
def slots(
    problem: Problem,
    *,
    adjacency: str = REPLACE,
    steps: int | None = None,
    sharpness: float | None = None,
) -> Mechanism:
    """Release a few keys and values, fitted so that attention gives each row's value at its key.

    It suits keys of any width, such as embeddings. Labels get a slot each, and other values at
    least two for each coordinate. The step size follows from the noise.

    Args:
        problem: The public sizes, bounds and budget.
        adjacency: "replace-one" or "add_remove", which halves the noise.
        steps: Of gradient descent, each on all the rows; by default 100 for narrow values and
            few labels, falling to 30 for many.
        sharpness: Stop early, where the slots match attention at this scale to first order. By
            default they go as far as the noise allows.
    """
    steps = min(max(1600 // problem.Dv, 30), 100) if steps is None else steps
    steps = check_limit("attention", "T", count("steps", steps))
    most = math.inf if sharpness is None else positive("sharpness", sharpness)
    schedule = Schedule(steps, most * problem.keys.largest_norm(problem.D, 2) ** 2)
    fit = _scheduled(fit_labels if problem.labels else fit_values, schedule)
    return short_mechanism(problem, fit, adjacency, steps=steps)
