"""Keeping the compiler from computing a value twice, where two roundings of it must never meet."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

A = TypeVar("A")
B = TypeVar("B")


def in_a_branch(is_needed: ArrayLike, function: Callable[[A], B], operand: A) -> B:
    """Return `function(operand)` if it is needed, with the operand and result computed only once.

    A compiler may compute a value again for each reader, and round it differently each time. On
    a CPU it ignores a barrier, and only a branch stops it.
    """
    function = jax.jit(function)  # so that it is traced once

    def zeros(operand: A) -> B:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, operand))

    operand = jax.lax.optimization_barrier(operand)
    return jax.lax.cond(_for_any(is_needed), function, zeros, operand)


@jax.custom_batching.custom_vmap
def _for_any(condition: ArrayLike) -> ArrayLike:
    """Return one condition for all the runs of a vmap, which would otherwise remove the branch."""
    return condition


@_for_any.def_vmap
def _for_any_run(_: int, __: list[bool], conditions: jax.Array) -> tuple[jax.Array, bool]:
    return _for_any(conditions.any()), False
