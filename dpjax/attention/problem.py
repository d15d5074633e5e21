"""What a method is told about an attention problem, and the rows that its mechanism takes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.attention import polynomial
from dpjax.attention.domains import Ball, Box, Domain, as_domain
from dpjax.attention.spec import Budget, Spec, checked_budget
from dpjax.errors import InputError, count, positive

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
    """`(K, V)` in an experiment or an audit. It also knows the public queries, as `Q`."""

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
    return Budget(problem.epsilon, problem.delta, problem.group)


def spec_of(problem: Problem) -> Spec:
    return Spec(problem.D, problem.Dv, problem.keys, problem.values, problem.queries, problem.scale)


def polynomial_spec(
    problem: Problem, degree: int | None, tolerance: float
) -> tuple[Spec, dict[str, Any]]:
    """The spec with its degree chosen, and the settings that report it."""
    spec, degree = spec_of(problem), None if degree is None else count("degree", degree, least=0)
    degree = polynomial.choose_degree(spec, degree, positive("tolerance", tolerance))
    spec = dataclasses.replace(spec, degree=degree)
    return spec, {
        "degree": degree,
        "scale": spec.scale,
        "error_bound": polynomial.error_bound(spec),
    }


def require_plain_rows(problem: Problem, method: str) -> None:
    if problem.heads is not None:
        raise InputError(f"method {method} takes one head, with K of shape (N, D)")
    if problem.masked:
        raise InputError(f"method {method} takes no mask")


def needed(name: str, value: int | None, method: str) -> int:
    if value is None:
        raise InputError(f"method {method} needs {name}")
    return count(name, value)
