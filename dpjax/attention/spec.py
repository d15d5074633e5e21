"""The public description of one attention problem, and the checks on its arrays."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.attention.domains import Box, Domain, as_domain, dual_order
from dpjax.errors import InputError, count, unknown
from dpjax.privacy.accounting import check_budget
from dpjax.privacy.arrays import Sizes, as_float
from dpjax.pytrees import is_known

_DOMAINS = ("keys", "values", "queries")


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

    def as_json(self) -> dict[str, Any]:
        """Return its fields for a file, with a box as [low, high] and a ball as its radius."""
        fields = dict(vars(self))
        for name in _DOMAINS:
            bound = fields[name]
            fields[name] = [bound.low, bound.high] if isinstance(bound, Box) else bound.radius
        return fields

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Spec":
        """Return the spec that `as_json` described."""
        return cls(**saved | {name: as_domain(name, saved[name]) for name in _DOMAINS})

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


def check_context(
    spec: Spec, K: ArrayLike, V: ArrayLike, heads: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """K and V as arrays, (N, D) and (N, Dv); with `heads`, (batch..., N, heads, D) as in Flax."""
    return same_rows(Sizes(D=spec.D, Dv=spec.Dv, heads=heads or 1), K, V, heads is not None)


def same_rows(sizes: Sizes, K: Any, V: Any, has_heads: bool) -> tuple[jax.Array, jax.Array]:
    rows = "... N heads" if has_heads else "N"
    K, V = sizes.check("K", K, f"{rows} D"), sizes.check("V", V, f"{rows} Dv")
    if K.shape[:-1] != V.shape[:-1]:
        raise InputError(f"K and V must have the same batch axes, got {K.shape} and {V.shape}")
    return K, V


def check_queries(spec: Spec, Q: ArrayLike, axes: str = "... D") -> jax.Array:
    return as_float(Sizes(D=spec.D).check("Q", Q, axes, allow_empty=True), "Q")


def check_outside(outside: str) -> None:
    if outside not in ("error", "clip"):
        raise unknown("value of outside", outside, ("error", "clip"))


def within_reach(spec: Spec, Q: ArrayLike, outside: str) -> jax.Array:
    """Queries on which the polynomial holds.

    Any other is shortened if `outside` is "clip". If it is "error" it is refused, or under jit,
    where nothing can be raised, made NaN.
    """
    queries = check_queries(spec, Q)
    check_outside(outside)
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
