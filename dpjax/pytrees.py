"""Working with jit: static values, tracers, and the size of what a traced function computes."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.tree_util import Partial


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A hashable value that passes through jit as it is."""

    value: Any


def static_field(default: Any = dataclasses.MISSING) -> Any:
    """Return a field of a registered dataclass that jit does not trace."""
    return dataclasses.field(default=default, metadata={"static": True})


def as_pytree(function: Callable[..., Any]) -> Partial:
    """Return a function that jit takes as an argument. A `Partial`'s arrays are then traced."""
    return function if isinstance(function, Partial) else Partial(function)


def is_known(value: Any) -> bool:
    """Return False for a value that jit or vmap is tracing."""
    return not isinstance(value, jax.core.Tracer)


def is_compiling() -> bool:
    """Return True under jit, where Python runs once for any number of calls."""
    return not is_known(jax.numpy.zeros(()) + 0)


def intermediate_bytes(jaxpr: Jaxpr) -> Iterator[int]:
    """Yield the size of every array that a traced function computes."""
    for equation in jaxpr.eqns:
        yield from map(variable_bytes, equation.outvars)
        for inner in jaxprs_in_params(equation.params):
            yield from intermediate_bytes(inner)


def variable_bytes(variable: Any) -> int:
    """Return the size of a jaxpr's variable, or 0 if it is no array."""
    aval = variable.aval
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0
