"""The hardest neighbours: a memory on the gate's edge, at r=1 from a query at 0."""

import numpy as np

from dpjax.memory.problem import Problem
from dpjax.privacy import Neighbours

ANY = ("across a full gate", "a gate that empties")
SMALL = ("a gate of two, or one", "a small gate, three steps")  # where Δ changes most
FIRES, LONE = "the correction fires", "across a lone gate"
_OUT = 50.0


def neighbours(
    epsilon: float, delta: float, N: int = 256, D: int = 2, M: int = 1, T: int | None = None
) -> dict[str, Neighbours]:
    """Return pairs in which the memory on the edge crosses the gate, or leaves it."""

    def pair(others: int, moved_to: float, steps: int, **options: float) -> Neighbours:
        """Return a pair with `others` memories at the query, and one that moves along its axis."""
        problem = Problem(N=N, D=D, M=M, r=1, T=T or steps, epsilon=epsilon, delta=delta)
        banks, query = np.zeros((2, N, D)), np.zeros((M, D))
        banks[:, 1 + others :, -1], banks[:, 0, 0] = _OUT, [1, moved_to]
        return Neighbours(problem, (banks[0], query), (banks[1], query), options=options)

    return {
        ANY[0]: pair(N - 1, -1, steps=1),
        ANY[1]: pair(0, _OUT, steps=1),
        SMALL[0]: pair(1, _OUT, steps=1),
        SMALL[1]: pair(9, _OUT, steps=3),
        FIRES: pair(N - 1, -1, steps=2, kappa=0),
        LONE: pair(0, -1, steps=1),
        f"{LONE}, three steps": pair(0, -1, steps=3),
    }
