"""Passes over many rows in bounded memory: exact sums, and attention without privacy."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dpjax.errors import InputError
from dpjax.limits import memory_limit
from dpjax.privacy import exact_sum
from dpjax.privacy.arrays import as_float, einsum, matmul
from dpjax.privacy.clipping import polar
from dpjax.privacy.exact_sum import Total
from dpjax.privacy.noise_ahead import Noise, add_to_whole
from dpjax.privacy.row_blocks import pad_rows

Carry = TypeVar("Carry")
Block = TypeVar("Block")  # a pytree of arrays with the same rows
Pair = tuple[jax.Array, jax.Array]


class TooLarge(InputError):
    """Raised for a request that is sound, but too large for this method."""


def fold_rows(
    step: Callable[[Carry, Block, jax.Array], Carry], start: Carry, rows: Block, size: int
) -> Carry:
    """Fold `step(carry, block, is_new)` over blocks of `rows`, and return the last carry.

    The last block overlaps the one before, and `is_new` is False for the rows seen there.
    """
    N = len(jax.tree.leaves(rows)[0])
    size = max(1, min(size, N))

    def body(i: jax.Array, carry: Carry) -> Carry:
        first = jnp.minimum(i * size, N - size)
        block = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, size), rows)
        return step(carry, block, first + jnp.arange(size) >= i * size)

    return jax.lax.fori_loop(0, -(-N // size), body, start)


def check_size(what: str, numbers: int, advice: str) -> None:
    """Refuse a release of so many numbers that building it, with six such arrays, cannot fit."""
    if 24 * numbers > memory_limit() or numbers >= 2**31:
        size = f"{24 * numbers / 2**30:,.0f} GiB"
        raise TooLarge(f"{what} cannot fit in memory: it needs about {size}; {advice}")


# Noisy sums of outer products, which every step of `slots` and `centroids` is.
#
# Both factors are rounded to whole numbers, so the sums are exact. The order of the rows, and a row
# added before the others, then change nothing but that row's own term.


LEFT_RADIUS, RIGHT_RADIUS = 255, 127  # of the factors; the right one is stored in a byte
BLOCK = 512  # this many products of factors add up to under 2²⁴, which float32 holds


def to_whole(rows: jax.Array, radius: int) -> jax.Array:
    """Scale rows of norm up to 1 to whole numbers of norm up to `radius`. Others become zero."""
    # Rounding adds a twelfth to each square.
    scaled = rows.astype(jnp.float32) * math.sqrt((radius - 1) ** 2 - rows.shape[-1] / 12)

    def fits(x: jax.Array) -> jax.Array:
        return jnp.sum(x * x, -1, keepdims=True) <= radius**2

    near, cut = jnp.round(scaled), jnp.trunc(scaled)
    return jnp.where(fits(near), near, jnp.where(fits(cut), cut, 0))


def rows_per_pass(D: int, Dv: int) -> int:
    """Return how many rows an accelerator takes at once: up to 64 blocks, as the widths allow.

    It must not depend on N. Under add_remove, another shape could round every row differently.
    """
    return BLOCK * min(max(2**26 // (BLOCK * (D + Dv) + 2 * D * Dv), 1), 64)


def encode_directions(
    rows: jax.Array, turn: Callable[[jax.Array], jax.Array], pass_size: int
) -> tuple[jax.Array, jax.Array]:
    """Return the direction of each `turn(row)` as a right factor in bytes, and its length."""

    def encode(block: jax.Array) -> tuple[jax.Array, jax.Array]:
        direction, length = polar(turn(as_float(block).astype(jnp.float32)))
        return to_whole(direction, RIGHT_RADIUS).astype(jnp.int8), length

    def write(done: Pair, block: Pair, _: jax.Array) -> Pair:
        (code, length), first = encode(block[0]), block[1][0]
        put = jax.lax.dynamic_update_slice_in_dim
        return put(done[0], code, first, 0), put(done[1], length, first, 0)

    def encode_all(rows: jax.Array, size: int) -> Pair:
        start = jnp.zeros(rows.shape, jnp.int8), jnp.zeros((len(rows), 1), jnp.float32)
        return fold_rows(write, start, (rows, jnp.arange(len(rows))), size)

    def by_pass() -> Pair:
        code, length = encode_all(pad_rows(rows, pass_size), pass_size)
        return code[: len(rows)], length[: len(rows)]

    return jax.lax.platform_dependent(cpu=lambda: encode_all(rows, BLOCK), default=by_pass)


def noisy_sum(
    noise: Noise,
    factors: Callable[[Block], Pair],
    rows: Block,
    std: ArrayLike,
    pass_size: int,
) -> jax.Array:
    """Return Σ left ⊗ right with Gaussian noise, where one row's term has a norm of at most 1.

    `factors(block)` gives left and right, each of norm up to 1. Right may be in bytes already.
    A CPU takes one block at a time, which stays in its cache, and an accelerator `pass_size` rows.
    Noise that was drawn ahead must have the scale `in_steps(std)`.
    """
    N = len(jax.tree.leaves(rows)[0])
    first = jax.tree.map(lambda x: x[:BLOCK], rows)
    factors = jax.jit(factors)  # so that finding the shape traces nothing more
    left, right = jax.eval_shape(factors, first)
    zero = exact_sum.zeros((left.shape[1], right.shape[1]))

    def add(total: Total, block: Block, counted: jax.Array) -> Total:
        left, right = factors(block)
        left = to_whole(left, LEFT_RADIUS) * counted[:, None]
        is_coded = right.dtype == jnp.int8
        right = right.astype(jnp.float32) if is_coded else to_whole(right, RIGHT_RADIUS)
        if len(left) <= BLOCK:
            return exact_sum.add(total, einsum("ni,nj->ij", left, right).astype(jnp.int32))
        left, right = (x.reshape(-1, BLOCK, x.shape[1]) for x in (left, right))
        sums = einsum("bni,bnj->bij", left, right).astype(jnp.int32)
        return exact_sum.add(total, sums.sum(0, dtype=jnp.int32))

    def by_pass() -> Total:
        padded = pad_rows((rows, jnp.ones(N, bool)), pass_size)
        return fold_rows(
            lambda total, x, new: add(total, x[0], x[1] & new), zero, padded, pass_size
        )

    total = jax.lax.platform_dependent(
        cpu=lambda: fold_rows(add, zero, rows, BLOCK), default=by_pass
    )
    return add_to_whole(total, noise, in_steps(std), 1, jnp.float32) / (LEFT_RADIUS * RIGHT_RADIUS)


def in_steps(size: ArrayLike) -> jax.Array:
    """Return a size in the whole numbers that `noisy_sum` adds."""
    return jnp.float32(size) * (LEFT_RADIUS * RIGHT_RADIUS)


@jax.jit
def exact_attention(Q: jax.Array, K: jax.Array, V: jax.Array, scale: ArrayLike) -> jax.Array:
    """Return softmax(scale·QKᵀ)V, with a running maximum so that no M×N matrix is formed."""
    # A CPU's block stays in its cache, and an accelerator's is worth a launch.
    most_queries, rows = (256, 512) if jax.default_backend() == "cpu" else (4096, 8192)

    def some(Q: jax.Array) -> jax.Array:
        def step(state: Pair, block: Pair, is_new: jax.Array) -> Pair:
            peak, total = state
            scores = jnp.where(is_new[:, None], matmul(block[0], scale * Q.T), -jnp.inf)
            higher = jnp.maximum(peak, scores.max(0))
            values = jnp.pad(block[1].T, ((0, 1), (0, 0)), constant_values=1)
            return higher, total * jnp.exp(peak - higher) + matmul(values, jnp.exp(scores - higher))

        start = jnp.full(len(Q), -jnp.inf, Q.dtype), jnp.zeros((V.shape[1] + 1, len(Q)), Q.dtype)
        total = fold_rows(step, start, (K, V), rows)[1]
        return (total[:-1] / total[-1]).T

    size = min(len(Q), most_queries)
    padded = jnp.pad(Q, ((0, -len(Q) % size), (0, 0)))
    answers = jax.lax.map(some, padded.reshape(-1, size, Q.shape[1]))
    return answers.reshape(len(padded), -1)[: len(Q)]
