"""The hardest neighbours: a memory on the gate's edge, at r=1 from a query at 0."""

import numpy as np

from dpjax.memory.problem import Problem
from dpjax.privacy import Neighbours

ANY = ("across a full gate", "a gate that empties")
SMALL = ("a gate of two, or one", "a small gate, three steps")  # where Δ changes most
FIRES, LONE = "the correction fires", "across a lone gate"
_N, _D = 256, 2
_OUT = 50.0


def neighbours(epsilon: float, delta: float) -> dict[str, Neighbours]:
    def pair(others: int, moved_to: float, T: int, **options: float) -> Neighbours:
        """`others` memories sit at the query, and the one on the edge moves along its axis."""
        problem = Problem(N=_N, D=_D, r=1, T=T, epsilon=epsilon, delta=delta)
        banks, query = np.zeros((2, _N, _D)), np.zeros((1, _D))
        banks[:, 1 + others :, 1], banks[:, 0, 0] = _OUT, [1, moved_to]
        return Neighbours(problem, (banks[0], query), (banks[1], query), options=options)

    return {
        ANY[0]: pair(_N - 1, -1, T=1),
        ANY[1]: pair(0, _OUT, T=1),
        SMALL[0]: pair(1, _OUT, T=1),
        SMALL[1]: pair(9, _OUT, T=3),
        FIRES: pair(_N - 1, -1, T=2, kappa=0),
        LONE: pair(0, -1, T=1),
        f"{LONE}, three steps": pair(0, -1, T=3),
    }
