"""Passes over many rows in bounded memory, and sums whose rounding cannot pass the sensitivity.

A float32 sum of a million rows rounds by more than one row adds, and differently for neighbours.
So sums are kept as whole numbers or as two floats, and noise is added before they are rounded.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dpjax.errors import InputError
from dpjax.memory_limit import memory_limit
from dpjax.privacy.noise import snap, standard_normal

Carry = TypeVar("Carry")
Split = tuple[jax.Array, jax.Array]  # a sum as a large part and a small one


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


def add_exactly(total: Split, term: jax.Array) -> Split:
    """Knuth's two-sum: the second float collects what the first rounds away."""
    high, low = total
    rounded = high + term
    taken = rounded - high
    return rounded, low + ((high - (rounded - taken)) + (term - taken))


def grid_step(N: int) -> float:
    """The finest grid on which N numbers within ±1 add up in an int32."""
    if N >= 2**30:
        raise InputError(f"at most {2**30 - 1:,} rows are supported, got {N:,}")
    return 2.0 ** -min(23, 30 - math.ceil(math.log2(N)))


def to_grid(x: jax.Array, step: float) -> jax.Array:
    """Numbers within ±1 as whole steps."""
    return jnp.round(jnp.clip(x, -1, 1) / step).astype(jnp.int32)


def from_grid(steps: jax.Array, step: float) -> Split:
    """Whole steps as two floats, both exact."""
    low = steps & 0xFF
    return (steps - low).astype(jnp.float32) * step, low.astype(jnp.float32) * step


def with_noise(total: Split, noise: jax.Array, scale: ArrayLike) -> jax.Array:
    """The noise, of unit scale, meets the small part first. What rounds after that is free."""
    return snap(total[0] + (total[1] + scale * noise), scale)


def with_gaussian_noise(key: jax.Array, total: Split, std: ArrayLike) -> jax.Array:
    return with_noise(total, standard_normal(key, total[1].shape, total[1].dtype), std)


def check_size(what: str, numbers: int, advice: str) -> None:
    """Building a release holds about six arrays of its size."""
    if 24 * numbers > memory_limit() or numbers >= 2**31:
        size = f"{24 * numbers / 2**30:,.0f} GiB"
        raise InputError(f"{what} cannot fit in memory: it needs about {size}; {advice}")
