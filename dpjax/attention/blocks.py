"""Passes over many rows in bounded memory, and a grid on which they add up exactly."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from dpjax.errors import InputError
from dpjax.limits import memory_limit

Carry = TypeVar("Carry")


class TooLarge(InputError):
    """The request is sound, and too large for this method."""


def fold_rows(
    step: Callable[[Carry, Any, jax.Array], Carry], start: Carry, rows: Any, size: int
) -> Carry:
    """`step(carry, block, is_new)` over blocks of `rows`, a pytree, without copying it.

    The last block overlaps the one before, and `is_new` is False for the rows seen there.
    """
    N = len(jax.tree.leaves(rows)[0])
    size = max(1, min(size, N))

    def body(i: jax.Array, carry: Carry) -> Carry:
        first = jnp.minimum(i * size, N - size)
        block = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, size), rows)
        return step(carry, block, first + jnp.arange(size) >= i * size)

    return jax.lax.fori_loop(0, -(-N // size), body, start)


def grid_step(N: int) -> float:
    """The finest grid on which N numbers within ±1 add up in an int32."""
    if N >= 2**30:
        raise InputError(f"at most {2**30 - 1:,} rows are supported, got {N:,}")
    return 2.0 ** -min(23, 30 - math.ceil(math.log2(N)))


def to_grid(x: jax.Array, step: float) -> jax.Array:
    """Numbers within ±1 as whole steps."""
    return jnp.round(jnp.clip(x, -1, 1) / step).astype(jnp.int32)


def check_size(what: str, numbers: int, advice: str) -> None:
    """Building a release holds about six arrays of its size."""
    if 24 * numbers > memory_limit() or numbers >= 2**31:
        size = f"{24 * numbers / 2**30:,.0f} GiB"
        raise TooLarge(f"{what} cannot fit in memory: it needs about {size}; {advice}")
