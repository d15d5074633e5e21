"""The public facts of a retrieval, its plan, its release and its hardest neighbours."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dpjax.errors import InputError, count, positive
from dpjax.limits import check_limit
from dpjax.memory.gate import MOST_DIMENSIONS, MOST_MEMORIES
from dpjax.privacy import Neighbours
from dpjax.privacy.accounting import check_budget
from dpjax.privacy.noise_ahead import Sums
from dpjax.privacy.release import Arrays, Facts, Release, on_device
from dpjax.privacy.release import load as load_release
from dpjax.pytrees import static_field

UNIT = "memory"
_ZERO = np.float32(0)

Walked = tuple[jax.Array, dict[str, Any]]  # the states, and more fields for the release


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The public values of a retrieval. Its numbers are traced, so that sweeps share code."""

    method: str = static_field()  # the name that its releases carry
    run: Callable[..., Walked] = static_field()  # of (plan, key or draws, bank, queries)
    N: int = static_field()
    D: int = static_field()
    M: int = static_field()
    T: int = static_field()
    r: np.float32
    noise: np.float32 = _ZERO  # z where Δ depends on the bank, and else the standard deviation
    # Where the noise is drawn ahead: the sums of one query, as a function of the plan.
    sums: Callable[..., Sums] | None = static_field(None)

    # For BRACE's walk alone.
    bound: Callable[..., jax.Array] | None = static_field(None)  # Δ, of (plan, gate count)
    corrects: bool = static_field(False)  # whether the correction can fire at any step
    K: int = static_field(0)  # the certificate's levels, where it can
    tau: np.float32 = _ZERO
    decay: np.float32 = _ZERO  # γ, less a margin for rounding
    floor: np.float32 = _ZERO  # the least Δ


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Retrieval(Release):
    """The result of a retrieval. Under a guarantee, all of it may be published.

    Attributes:
        trajectory: (M, T + 1, D): each query, and its state after each step. `endpoint` has only
            the query and the last state.
        r: The gate's radius.
        sums: `ratio` only: each step's noisy Σ(x − y), (M, T, D).
        counts: `ratio` only: each step's noisy count, (M, T).
        std: `ratio` only: the standard deviation of the noise on a sum.
        method: The name of the method that made it.
        guarantee: For all M queries together, or None if it is not private.
        noise: How its noise was made: "exact", "floating-point", "unstated" or "seeded".
    """

    family = "memory"

    trajectory: jax.Array
    r: jax.Array
    sums: jax.Array | None = None
    counts: jax.Array | None = None
    std: jax.Array | None = None
    method: str = static_field("")

    @property
    def is_batch(self) -> bool:
        """Whether it holds several draws from vmap."""
        return self.trajectory.ndim != 3

    @property
    def answers(self) -> jax.Array:
        """The last states, (M, D)."""
        return self.trajectory[..., -1, :]


def load(path: str | os.PathLike[str], *, into: Callable[..., Any] | None = None) -> Any:
    """Read the retrieval that `save` or `dpjax release memory` wrote.

    Args:
        path: The safetensors file.
        into: Only for a release of your own type: that type, or a function that takes the saved
            arrays by name.

    Returns:
        The `Retrieval` with its guarantee, or an `OwnRelease` if `into` is given.
    """
    return load_release(path, Retrieval.family, _restore, into=into)


def _restore(arrays: Arrays, public: Facts) -> Retrieval:
    """Return the retrieval that a file holds. JAX would round float64, so that stays in NumPy."""
    is_wide = arrays["trajectory"].dtype == np.float64
    fields: dict[str, Any] = arrays if is_wide else on_device(arrays)
    return Retrieval(**fields, method=public["method"])


def radius(beta: float | None, r: float | None) -> float:
    """Return the gate's radius, r = √(2/β), from whichever is given."""
    if (beta is None) == (r is None):
        raise InputError("give one of beta and r, which are tied by r = sqrt(2/beta)")
    value = positive("r", r) if beta is None else math.sqrt(2 / positive("beta", beta))
    if not 1e-12 <= value <= 1e12:
        raise InputError(f"r = sqrt(2/beta) must be from 1e-12 to 1e12, got {value:g}; rescale")
    return value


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
    """Return ε, δ, and the number of queries that share them."""
    if problem.epsilon is None or problem.delta is None:
        raise InputError("this method needs epsilon and delta")
    return *check_budget(problem.epsilon, problem.delta), 1 if problem.per_query else problem.M


def plan_for(problem: Problem, **more: Any) -> Plan:
    """Return a plan with the problem's sizes and radius, and these other fields."""
    sizes = {name: getattr(problem, name) for name in "NDMT"}
    return Plan(**sizes, r=np.float32(problem.r), **more)


# The hardest neighbours: a memory on the gate's edge, at r=1 from a query at 0.


PAIRS_FOR_ALL = ("across a full gate", "a gate that empties")
SMALL_GATES = ("a gate of two, or one", "a small gate, three steps")  # where Δ changes most
FIRES, LONE_GATE = "the correction fires", "across a lone gate"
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
        PAIRS_FOR_ALL[0]: pair(N - 1, -1, steps=1),
        PAIRS_FOR_ALL[1]: pair(0, _OUT, steps=1),
        SMALL_GATES[0]: pair(1, _OUT, steps=1),
        SMALL_GATES[1]: pair(9, _OUT, steps=3),
        FIRES: pair(N - 1, -1, steps=2, kappa=0),
        LONE_GATE: pair(0, -1, steps=1),
        f"{LONE_GATE}, three steps": pair(0, -1, steps=3),
    }
