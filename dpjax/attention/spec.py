"""The public description of one attention problem, and the checks on its arrays."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.attention.domains import Domain, dual_order
from dpjax.errors import InputError, count, unknown
from dpjax.privacy.accounting import check_budget
from dpjax.privacy.precision import as_float
from dpjax.pytrees import is_known


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Spec:
    """softmax(scale·QKᵀ)V over rows within public bounds."""

    D: int
    Dv: int
    keys: Domain
    values: Domain
    queries: Domain
    scale: float
    degree: int = 0

    @property
    def reach(self) -> float:
        """The largest |scale·⟨q, k − centre⟩|. The centre cancels in the softmax."""
        largest = self.queries.largest_norm(self.D, dual_order(self.keys))
        return self.scale * self.keys.half * largest

    def reach_of(self, queries: jax.Array) -> jax.Array:
        """The same for each given query."""
        if dual_order(self.keys) == 1:
            norm = jnp.abs(queries).sum(-1, keepdims=True)
        else:
            norm = jnp.sqrt(jnp.sum(queries**2, -1, keepdims=True) + 1e-30)
        return self.scale * self.keys.half * norm

    def row_sensitivity(self, most: float, least: float) -> float:
        """Of φ(k)[v, 1]ᵀ for unit values, where least ≤ ⟨φ(k), φ(k′)⟩ ≤ most.

        With ‖v‖² ≤ s, two rows differ by ‖a‖² + ‖b‖² − 2⟨φ, φ′⟩(⟨v, v′⟩ + 1) when squared. For a
        kernel that is never negative this is at most 4·most·s: the column of ones is free.
        """
        s = self.values.unit_radius(self.Dv) ** 2
        return math.sqrt(2 * most * (s + 1) + 2 * max(most * (s - 1), -least * (s + 1)))


class Budget(NamedTuple):
    """`group` rows are protected at once."""

    epsilon: float
    delta: float
    group: int = 1

    @property
    def unit(self) -> str:
        return "row" if self.group == 1 else f"group of {self.group} × row"


def checked_budget(epsilon: float, delta: float, group: int) -> Budget:
    return Budget(*check_budget(epsilon, delta), count("group", group))


def check_context(spec: Spec, K: ArrayLike, V: ArrayLike, heads: int | None = None) -> None:
    """K and V are (N, D) and (N, Dv); with `heads`, (batch..., N, heads, D) as in Flax."""
    k, v = jnp.shape(K), jnp.shape(V)
    middle = () if heads is None else (heads,)
    tail = len(middle) + 1
    fits = k[-tail:] == (*middle, spec.D) and v[-tail:] == (*middle, spec.Dv) and k[:-1] == v[:-1]
    if not fits or len(k) <= tail or (heads is None and len(k) != 2):
        start = "N" if heads is None else f"batch..., N, {heads}"
        raise InputError(
            f"K and V must be ({start}, {spec.D}) and ({start}, {spec.Dv}), got {k} and {v}"
        )
    if 0 in k:
        raise InputError("K is empty: there is nothing to attend to")


def check_queries(spec: Spec, Q: ArrayLike) -> jax.Array:
    if jnp.shape(Q)[-1:] != (spec.D,):
        raise InputError(f"queries must have {spec.D} columns, as K does, got shape {jnp.shape(Q)}")
    return as_float(Q)


def within_reach(spec: Spec, Q: ArrayLike, outside: str) -> jax.Array:
    """Queries on which the polynomial holds.

    Any other is shortened if `outside` is "clip". If it is "error" it is refused, or under jit,
    where nothing can be raised, made NaN.
    """
    queries = check_queries(spec, Q)
    if outside not in ("error", "clip"):
        raise unknown("value of outside", outside, ("error", "clip"))
    excess = spec.reach_of(queries) / spec.reach
    if outside == "clip":
        return queries / jnp.maximum(excess, 1)
    holds = excess <= 1 + 1e-5
    if is_known(holds) and not holds.all():
        row = tuple(np.argwhere(~np.asarray(holds))[0, :-1].tolist())
        raise InputError(
            f"query {row[0] if len(row) == 1 else row} is not finite, or too large for a release "
            f"made for queries in {spec.queries}; widen that bound, or pass outside='clip'"
        )
    return jnp.where(holds, queries, jnp.nan)
