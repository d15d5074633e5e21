"""Passes over many rows in bounded memory: exact sums, and attention without privacy."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dpjax.errors import InputError
from dpjax.limits import memory_limit
from dpjax.privacy import exact_sum
from dpjax.privacy.arrays import as_float, einsum, matmul
from dpjax.privacy.clipping import polar
from dpjax.privacy.exact_sum import Total
from dpjax.privacy.noise import with_gaussian_noise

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


# Noisy sums of outer products, which every step of `slots` and `centroids` is.
#
# Both factors are rounded to whole numbers, so the sums are exact. The order of the rows, and a row
# added before the others, then change nothing but that row's own term.


LEFT_RADIUS, RIGHT_RADIUS = 255, 127  # of the factors; the right one is stored in a byte
_OUTER_BLOCK = 512  # this many products of factors add up to under 2²⁴, which float32 holds


def to_whole(rows: jax.Array, radius: int) -> jax.Array:
    """Rows of norm up to 1, as whole numbers of norm up to `radius`. Any other becomes zero."""
    # Rounding adds a twelfth to each square.
    scaled = rows.astype(jnp.float32) * math.sqrt((radius - 1) ** 2 - rows.shape[-1] / 12)

    def fits(x: jax.Array) -> jax.Array:
        return jnp.sum(x * x, -1, keepdims=True) <= radius**2

    near, cut = jnp.round(scaled), jnp.trunc(scaled)
    return jnp.where(fits(near), near, jnp.where(fits(cut), cut, 0))


def encode_directions(
    rows: Any, turn: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The direction of each `turn(row)` as a right factor in bytes, and its length."""

    def write(done: Any, block: Any, _: jax.Array) -> Any:
        direction, length = polar(turn(as_float(block[0]).astype(jnp.float32)))
        new = to_whole(direction, RIGHT_RADIUS).astype(jnp.int8), length
        put = jax.lax.dynamic_update_slice_in_dim
        return tuple(put(x, part, block[1][0], 0) for x, part in zip(done, new, strict=True))

    start = jnp.zeros(rows.shape, jnp.int8), jnp.zeros((len(rows), 1), jnp.float32)
    return fold_rows(write, start, (rows, jnp.arange(len(rows))), _OUTER_BLOCK)


def noisy_sum(
    key: jax.Array, factors: Callable[[Any], tuple[jax.Array, jax.Array]], rows: Any, std: ArrayLike
) -> jax.Array:
    """Σ left ⊗ right with Gaussian noise, where one row's term has a norm of at most 1.

    `factors(block)` gives left and right, each of norm up to 1. Right may be in bytes already.
    """

    def product(block: Any, is_new: jax.Array) -> jax.Array:
        left, right = factors(block)
        right = (
            right.astype(jnp.float32) if right.dtype == jnp.int8 else to_whole(right, RIGHT_RADIUS)
        )
        left = to_whole(left, LEFT_RADIUS) * is_new[:, None]
        return einsum("ni,nj->ij", left, right).astype(jnp.int32)

    def add(total: Total, block: Any, is_new: jax.Array) -> Total:
        return exact_sum.add(total, product(block, is_new))

    shape = jax.eval_shape(product, jax.tree.map(lambda x: x[:1], rows), jnp.ones(1, bool)).shape
    total = exact_sum.as_floats(fold_rows(add, exact_sum.zeros(shape), rows, _OUTER_BLOCK))
    return with_gaussian_noise(key, total, jnp.float32(std) * (LEFT_RADIUS * RIGHT_RADIUS)) / (
        LEFT_RADIUS * RIGHT_RADIUS
    )


@jax.jit
def exact_attention(Q: jax.Array, K: jax.Array, V: jax.Array, scale: ArrayLike) -> jax.Array:
    """softmax(scale·QKᵀ)V, with a running maximum so that no M×N matrix is formed."""

    def some(Q: jax.Array) -> jax.Array:
        def step(state: Any, block: Any, is_new: jax.Array) -> Any:
            peak, total = state
            scores = jnp.where(is_new[:, None], matmul(block[0], scale * Q.T), -jnp.inf)
            higher = jnp.maximum(peak, scores.max(0))
            values = jnp.pad(block[1].T, ((0, 1), (0, 0)), constant_values=1)
            return higher, total * jnp.exp(peak - higher) + matmul(values, jnp.exp(scores - higher))

        start = jnp.full(len(Q), -jnp.inf, Q.dtype), jnp.zeros((V.shape[1] + 1, len(Q)), Q.dtype)
        total = fold_rows(step, start, (K, V), 512)[1]
        return (total[:-1] / total[-1]).T

    size = min(len(Q), 256)
    padded = jnp.pad(Q, ((0, -len(Q) % size), (0, 0)))
    answers = jax.lax.map(some, padded.reshape(-1, size, Q.shape[1]))
    return answers.reshape(len(padded), -1)[: len(Q)]
