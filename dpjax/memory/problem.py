"""What a method is told about a retrieval."""

import dataclasses
from typing import Any

import numpy as np

from dpjax.errors import InputError, count
from dpjax.limits import check_limit
from dpjax.memory.gate import MOST_DIMENSIONS, MOST_MEMORIES
from dpjax.memory.plan import UNIT, Plan, radius
from dpjax.privacy.accounting import check_budget


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """What is public about M queries to a private bank of N memories.

    A mechanism for it takes a key and `(bank, queries)`, of shapes (N, D) and (M, D). Its release
    has `answers`, (M, D), and its guarantee covers them all.

    Attributes:
        N: The number of memories.
        D: Their width.
        M: The most queries in one call.
        r: The gate's radius: a step reads the memories this near to the state.
        T: The steps.
        epsilon: The budget. `inf` asks for no noise, and None serves methods that add none.
        delta: Between 0 and 1.
        per_query: Each query may spend ε. A method may ignore this: an experiment then calls it
            on one query at a time.
    """

    N: int
    D: int
    M: int = 1
    r: float
    T: int = 3
    epsilon: float | None = None
    delta: float | None = None
    per_query: bool = False

    def __post_init__(self) -> None:
        facts = vars(self)
        facts |= {name: count(name, facts[name]) for name in "NDTM"}
        check_limit("memory", "T", self.T)
        facts["r"] = float(np.float32(radius(None, self.r)))
        if self.N > MOST_MEMORIES or self.D > MOST_DIMENSIONS:
            raise InputError(f"N may be up to {MOST_MEMORIES:,} and D up to {MOST_DIMENSIONS:,}")

    @property
    def unit(self) -> str:
        """What the guarantee calls one row of the bank."""
        return UNIT


def budget_of(problem: Problem) -> tuple[float, float, int]:
    """ε, δ, and the number of queries that share them."""
    if problem.epsilon is None or problem.delta is None:
        raise InputError("this method needs epsilon and delta")
    return *check_budget(problem.epsilon, problem.delta), 1 if problem.per_query else problem.M


def plan_for(problem: Problem, **more: Any) -> Plan:
    sizes = {name: getattr(problem, name) for name in "NDMT"}
    return Plan(**sizes, r=np.float32(problem.r), **more)
