"""The hardest neighbours: a lone token, and the one between it and a crowd."""

import numpy as np

from dpjax.privacy import Neighbours
from dpjax.text.problem import Problem

# A step towards the crowd lowers the lone token's weight and raises the normaliser.
_PLACES = np.r_[0, 1, 2 + np.arange(30) / 100]
_TABLE = np.stack([_PLACES, 0 * _PLACES], axis=1)


def neighbours(epsilon: float, delta: float) -> dict[str, Neighbours]:
    problem = Problem(table=_TABLE, epsilon=epsilon)
    pair = Neighbours(problem, np.array([0, 5]), np.array([1, 5]), 1.0, options={"cap": 2})
    return {"a step towards a crowd": pair}
