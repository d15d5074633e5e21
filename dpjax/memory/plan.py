"""The public values that a retrieval runs with, and what it returns."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dpjax.errors import InputError, positive
from dpjax.privacy.release import Arrays, Facts, Release, on_device
from dpjax.privacy.release import load as load_release
from dpjax.pytrees import static_field

UNIT = "memory"
_ZERO = np.float32(0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """Its numbers are traced, so that sweeps over β, ε and κ share compiled code."""

    method: str = static_field()  # the name that its releases carry
    run: Callable[..., Any] = static_field()  # (plan, key, bank, queries) to states and extras
    N: int = static_field()
    D: int = static_field()
    M: int = static_field()
    T: int = static_field()
    r: np.float32
    noise: np.float32 = _ZERO  # z where Δ depends on the bank, and else the standard deviation

    # For BRACE's walk alone.
    bound: Callable[..., Any] | None = static_field(None)  # Δ, from the plan and the gate's count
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
    """The gate's radius, r = √(2/β), from whichever is given."""
    if (beta is None) == (r is None):
        raise InputError("give one of beta and r, which are tied by r = sqrt(2/beta)")
    value = positive("r", r) if beta is None else math.sqrt(2 / positive("beta", beta))
    if not 1e-12 <= value <= 1e12:
        raise InputError(f"r = sqrt(2/beta) must be from 1e-12 to 1e12, got {value:g}; rescale")
    return value
