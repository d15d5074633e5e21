"""The public facts of an attention problem: its bounds, sizes, budget and hardest neighbours."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.errors import InputError, count, positive, real, unknown
from dpjax.privacy import Neighbours, clip_norm, clip_value
from dpjax.privacy.accounting import check_budget
from dpjax.privacy.arrays import Sizes, as_float
from dpjax.pytrees import is_known


@dataclasses.dataclass(frozen=True)
class Box:
    """A public bound on rows: every coordinate lies from `low` to `high`.

    Attributes:
        low: The least value of a coordinate, at least −1e12.
        high: The greatest, above `low` and at most 1e12.

    Examples:
        >>> from dpjax import attention
        >>> box = attention.Box(0, 4)
        >>> box.centre, box.half, box.largest_norm(D=9, order=2)
        (2.0, 2.0, 12.0)
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        low, high = real("low", self.low), real("high", self.high)
        if not (high - low >= 1e-12 and max(-low, high) <= 1e12):
            raise InputError(f"a box needs low < high, within ±1e12, got [{low:g}, {high:g}]")
        object.__setattr__(self, "low", low)
        object.__setattr__(self, "high", high)

    @property
    def centre(self) -> float:
        """The midpoint of `low` and `high`."""
        return (self.low + self.high) / 2

    @property
    def half(self) -> float:
        """The most that a coordinate differs from the centre."""
        return (self.high - self.low) / 2

    def unit_radius(self, D: int) -> float:
        """Find the largest L2 norm of a row from `to_unit`.

        Args:
            D: The width of a row.

        Returns:
            √D.
        """
        return math.sqrt(D)

    def largest_norm(self, D: int, order: int) -> float:
        """Find the largest norm of a row in the box.

        Args:
            D: The width of a row.
            order: 1 for the L1 norm, or 2 for the L2 norm.

        Returns:
            max(|low|, |high|)·D^(1/order).
        """
        return max(-self.low, self.high) * D ** (1 / order)

    def to_unit(self, rows: jax.Array, axis: int = -1) -> jax.Array:
        """Rescale rows so that the box becomes [−1, 1], and clip them to it.

        Args:
            rows: An array of any shape. NaN counts as the centre.
            axis: Not used, as each coordinate is clipped alone.

        Returns:
            (rows − centre)/half, clipped, in the same shape.
        """
        return clip_value((rows - self.centre) / self.half, 1.0)


@dataclasses.dataclass(frozen=True)
class Ball:
    """A public bound on rows: each has an L2 norm of at most `radius`. It suits embeddings.

    Attributes:
        radius: From 1e-12 to 1e12.
    """

    radius: float

    def __post_init__(self) -> None:
        if not 1e-12 <= real("radius", self.radius) <= 1e12:
            raise InputError(f"a ball's radius must be from 1e-12 to 1e12, got {self.radius}")
        object.__setattr__(self, "radius", float(self.radius))

    @property
    def centre(self) -> float:
        """Each coordinate of the centre, which is 0."""
        return 0.0

    @property
    def half(self) -> float:
        """The most that a coordinate differs from the centre, which is the radius."""
        return self.radius

    def unit_radius(self, D: int) -> float:
        """Find the largest L2 norm of a row from `to_unit`.

        Args:
            D: The width of a row.

        Returns:
            1, at any width.
        """
        return 1.0

    def largest_norm(self, D: int, order: int) -> float:
        """Find the largest norm of a row in the ball.

        Args:
            D: The width of a row.
            order: 1 for the L1 norm, or 2 for the L2 norm.

        Returns:
            radius·D^(1/order − 1/2).
        """
        return self.radius * D ** (1 / order - 1 / 2)

    def to_unit(self, rows: jax.Array, axis: int = -1) -> jax.Array:
        """Rescale rows so that the radius becomes 1, and clip them to it.

        Args:
            rows: Such as (N, D). A row with a NaN or an infinity becomes zero.
            axis: The axis that a row lies along.

        Returns:
            rows/radius, clipped, in the same shape.
        """
        return clip_norm(rows / self.radius, 1.0, axis)


Domain = Box | Ball


def from_unit(domain: Domain, rows: jax.Array) -> jax.Array:
    """Undo `to_unit`, and clip estimates that noise has pushed outside the bound."""
    if isinstance(domain, Ball):
        rows = rows * jax.lax.rsqrt(jnp.maximum(jnp.sum(rows**2, -1, keepdims=True), 1))
    return domain.centre + domain.half * jnp.clip(rows, -1, 1)


def dual_order(domain: Domain) -> int:
    """Return the order of the norm of q that, times `half`, bounds |⟨q, k − centre⟩|."""
    return 1 if isinstance(domain, Box) else 2


def as_domain(name: str, value: object) -> Domain:
    """Return a Box or a Ball, from itself, from [low, high], or from a radius."""
    if isinstance(value, (Box, Ball)):
        return value
    if isinstance(value, (list, tuple)) and len(value) == 2:
        return Box(*value)
    if isinstance(value, (int, float, np.number)):
        return Ball(real(name, value))
    raise InputError(f"{name} must be [low, high] or a norm bound, got {value!r}")


_DOMAINS = ("keys", "values", "queries")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Spec:
    """The sizes, bounds and scale of softmax(scale·QKᵀ)V, as a release stores them."""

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
        fields: dict[str, Any] = {name: as_domain(name, saved[name]) for name in _DOMAINS}
        return cls(**saved | fields)

    @property
    def reach(self) -> float:
        """The largest |scale·⟨q, k − centre⟩|. The centre cancels in the softmax."""
        largest = self.queries.largest_norm(self.D, dual_order(self.keys))
        return self.scale * self.keys.half * largest

    def reach_of(self, queries: jax.Array) -> jax.Array:
        """Return `reach` for each of these queries."""
        if dual_order(self.keys) == 1:
            norm = jnp.abs(queries).sum(-1, keepdims=True)
        else:
            norm = jnp.sqrt(jnp.sum(queries**2, -1, keepdims=True) + 1e-30)
        return self.scale * self.keys.half * norm

    def row_sensitivity(self, most: float, least: float) -> float:
        """Return the sensitivity of φ(k)[v, 1]ᵀ for unit values, if least ≤ ⟨φ(k), φ(k′)⟩ ≤ most.

        With ‖v‖² ≤ s, two rows differ by ‖a‖² + ‖b‖² − 2⟨φ, φ′⟩(⟨v, v′⟩ + 1) when squared. For a
        kernel that is never negative this is at most 4·most·s: the column of ones is free.
        """
        s = self.values.unit_radius(self.Dv) ** 2
        return math.sqrt(2 * most * (s + 1) + 2 * max(most * (s - 1), -least * (s + 1)))


class Budget(NamedTuple):
    """A budget that protects `group` rows at once."""

    epsilon: float
    delta: float
    group: int = 1

    @property
    def unit(self) -> str:
        return "row" if self.group == 1 else f"group of {self.group} × row"


def checked_budget(epsilon: float, delta: float, group: int) -> Budget:
    """Return the budget, after refusing a bad ε, δ or group."""
    return Budget(*check_budget(epsilon, delta), count("group", group))


def check_context(
    spec: Spec, K: ArrayLike, V: ArrayLike, heads: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Return K and V as arrays: (N, D) and (N, Dv), or (batch..., N, heads, D) as in Flax."""
    return same_rows(Sizes(D=spec.D, Dv=spec.Dv, heads=heads or 1), K, V, heads is not None)


def same_rows(
    sizes: Sizes, K: ArrayLike, V: ArrayLike, has_heads: bool
) -> tuple[jax.Array, jax.Array]:
    """Return K and V as arrays, after checking that they have the same rows."""
    rows = "... N heads" if has_heads else "N"
    K, V = sizes.check("K", K, f"{rows} D"), sizes.check("V", V, f"{rows} Dv")
    if K.shape[:-1] != V.shape[:-1]:
        raise InputError(f"K and V must have the same batch axes, got {K.shape} and {V.shape}")
    return K, V


def check_queries(spec: Spec, Q: ArrayLike, axes: str = "... D") -> jax.Array:
    """Return the queries as floats, after checking their width."""
    return as_float(Sizes(D=spec.D).check("Q", Q, axes, allow_empty=True), "Q")


def check_outside(outside: str) -> None:
    """Refuse an unknown value of `outside`."""
    if outside not in ("error", "clip"):
        raise unknown("value of outside", outside, ("error", "clip"))


def within_reach(spec: Spec, Q: ArrayLike, outside: str) -> jax.Array:
    """Return queries on which the polynomial holds.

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


Bound = Box | Ball | tuple[float, float] | float
_STEPS = 1000  # that rounding must leave between the centre of a bound and its end


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """What is public about softmax(scale·QKᵀ)V, for private K and V.

    A mechanism for it takes a key and `(K, V)`. Its release has `attend(Q)`, which returns the
    answers, (M, Dv). A bound may be given as `(low, high)` or a radius, and is kept as a `Box` or
    a `Ball`. The data may pass it.

    Attributes:
        N: The number of rows, or None if any number may come.
        M: The number of queries, or None.
        D: The width of a key and a query.
        Dv: The width of a value.
        epsilon: The budget. `inf` asks for no noise.
        delta: Between 0 and 1.
        keys: The bound on a key.
        values: The bound on a value.
        queries: Where queries will lie; by default the same as `keys`.
        scale: Of the logits; by default 1/D.
        group: How many rows to protect at once.
        heads: If set, K and V are (batch..., N, heads, width).
        masked: Whether a padding mask follows K and V.
        labels: Whether each row of V is a label: one-hot, of Dv labels, or zero for none.
    """

    N: int | None = None
    M: int | None = None
    D: int
    Dv: int
    epsilon: float
    delta: float
    keys: Any = (0, 1)
    values: Any = (-1, 1)
    queries: Any = None
    scale: Any = None
    group: int = 1
    heads: int | None = None
    masked: bool = False
    labels: bool = False

    def __post_init__(self) -> None:
        facts = vars(self)
        facts |= checked_budget(self.epsilon, self.delta, self.group)._asdict()
        facts |= {k: count(k, facts[k]) for k in ("N", "M", "heads") if facts[k] is not None}
        facts |= {k: count(k, facts[k]) for k in ("D", "Dv")}
        facts["queries"] = self.keys if self.queries is None else self.queries
        facts |= {k: as_domain(k, facts[k]) for k in ("keys", "values", "queries")}
        check_precision("keys", self.keys)
        check_precision("values", self.values)
        facts["scale"] = 1 / self.D if self.scale is None else positive("scale", self.scale)

    @property
    def unit(self) -> str:
        """What the guarantee calls `group` rows."""
        return budget_of(self).unit


@jax.tree_util.register_pytree_node_class
class Context(tuple[Any, Any]):
    """The pair `(K, V)` in an experiment or an audit, which also has the public queries as `Q`."""

    Q: Any

    @classmethod
    def of(cls, K: Any, V: Any, Q: Any) -> "Context":
        context = cls((K, V))
        context.Q = Q
        return context

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (*self, self.Q), None

    @classmethod
    def tree_unflatten(cls, _: None, parts: Any) -> "Context":
        return cls.of(*parts)


def check_precision(name: str, bound: Domain) -> None:
    """Refuse a bound so far from 0 that rounding would blur the rows within it."""
    resolution = np.finfo(jnp.result_type(float)).eps
    if isinstance(bound, Box) and abs(bound.centre) * resolution > bound.half / _STEPS:
        raise InputError(
            f"{name} from {bound.low:.15g} to {bound.high:.15g} are too far from 0 for float32; "
            f"subtract a public offset, such as {bound.low:.15g}, from the {name} and their bound"
        )


def budget_of(problem: Problem) -> Budget:
    """Return the problem's ε, δ and group."""
    return Budget(problem.epsilon, problem.delta, problem.group)


def spec_of(problem: Problem) -> Spec:
    """Return the problem's sizes, bounds and scale."""
    return Spec(problem.D, problem.Dv, problem.keys, problem.values, problem.queries, problem.scale)


def require_plain_rows(problem: Problem, method: str) -> None:
    """Refuse heads and a mask, for a method that takes neither."""
    if problem.heads is not None:
        raise InputError(f"method {method} takes one head, with K of shape (N, D)")
    if problem.masked:
        raise InputError(f"method {method} takes no mask")


def required_count(name: str, value: int | None, method: str) -> int:
    """Return an option that is a count, or say that the method needs it."""
    if value is None:
        raise InputError(f"method {method} needs {name}")
    return count(name, value)


# The hardest neighbours: one row past a corner of the bounds, whose value or key flips.


_SMALLEST = {"cells": 2, "degree": 1}


def labelled_neighbours(
    epsilon: float, delta: float, N: int = 4, D: int = 2, Dv: int = 2
) -> dict[str, Neighbours]:
    """Return pairs for `slots` and `centroids`. The other keys are zero, and add only a count."""
    facts: dict[str, Any] = {"epsilon": epsilon, "delta": delta, "keys": 1.0, "values": 1.0}
    problem = Problem(N=N, M=1, D=D, Dv=Dv, labels=True, **facts)
    K, labels, Q = 1e3 * np.eye(N, 1) * np.eye(1, D), np.arange(N) % Dv, np.eye(1, D)
    V, relabelled = np.eye(Dv)[labels], np.eye(Dv)[np.r_[Dv - 1, labels[1:]]]
    pair = Neighbours(problem, Context.of(K, V, Q), Context.of(-K, V, Q), options={"steps": 2})
    return {"opposite keys": pair, "another label": pair._replace(b=Context.of(K, relabelled, Q))}


def neighbours(
    epsilon: float, delta: float, N: int | None = None, M: int = 1, D: int = 1, Dv: int = 1
) -> dict[str, Neighbours]:
    """Return pairs in which the first row's value or key flips. The other values are zero."""

    def pair(K: np.ndarray, key_sign: int, value_sign: int) -> Neighbours:
        problem = Problem(N=len(K), M=M, D=D, Dv=Dv, epsilon=epsilon, delta=delta)
        V, Q = 1e3 * np.eye(len(K), 1) * np.ones(Dv), np.ones((M, D))
        a, b = Context.of(K, V, Q), Context.of(key_sign * K, value_sign * V, Q)
        return Neighbours(problem, a, b, options=_SMALLEST)

    lone = 1e3 * np.eye(N or 4, 1) * np.ones(D)
    full = np.ones((N or 64, D))  # so much weight that noise does not take an answer to its clip
    return {
        "opposite values": pair(lone, 1, -1),
        "opposite values among many": pair(full, 1, -1),
        "opposite keys": pair(lone, -1, 1),
    }
