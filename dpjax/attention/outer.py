"""Noisy sums of outer products, which every step of `slots` and `centroids` is.

Both factors are rounded to whole numbers, so the sums are exact. The order of the rows, and a row
added before the others, then change nothing but that row's own term.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dpjax.attention.blocks import fold_rows
from dpjax.privacy import exact_sum
from dpjax.privacy.arrays import as_float, einsum
from dpjax.privacy.clipping import polar
from dpjax.privacy.exact_sum import Total
from dpjax.privacy.noise import with_gaussian_noise

LEFT, RIGHT = 255, 127  # the longest factors; the right one is stored in a byte
BLOCK = 512  # LEFT·RIGHT·BLOCK < 2²⁴, which float32 holds


def whole(rows: jax.Array, radius: int) -> jax.Array:
    """Rows of norm up to 1, as whole numbers of norm up to `radius`. Any other becomes zero."""
    # Rounding adds a twelfth to each square.
    scaled = rows.astype(jnp.float32) * math.sqrt((radius - 1) ** 2 - rows.shape[-1] / 12)

    def fits(x: jax.Array) -> jax.Array:
        return jnp.sum(x * x, -1, keepdims=True) <= radius**2

    near, cut = jnp.round(scaled), jnp.trunc(scaled)
    return jnp.where(fits(near), near, jnp.where(fits(cut), cut, 0))


def coded(rows: Any, turn: Callable[[jax.Array], jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The direction of each `turn(row)` as a right factor in bytes, and its length."""

    def write(done: Any, block: Any, _: jax.Array) -> Any:
        direction, length = polar(turn(as_float(block[0]).astype(jnp.float32)))
        new = whole(direction, RIGHT).astype(jnp.int8), length
        put = jax.lax.dynamic_update_slice_in_dim
        return tuple(put(x, part, block[1][0], 0) for x, part in zip(done, new, strict=True))

    start = jnp.zeros(rows.shape, jnp.int8), jnp.zeros((len(rows), 1), jnp.float32)
    return fold_rows(write, start, (rows, jnp.arange(len(rows))), BLOCK)


def noisy_sum(
    key: jax.Array, factors: Callable[[Any], tuple[jax.Array, jax.Array]], rows: Any, std: ArrayLike
) -> jax.Array:
    """Σ left ⊗ right with Gaussian noise, where one row's term has a norm of at most 1.

    `factors(block)` gives left, of norm up to 1, and right: the same, or the bytes from `coded`.
    """

    def product(block: Any, is_new: jax.Array) -> jax.Array:
        left, right = factors(block)
        right = right.astype(jnp.float32) if right.dtype == jnp.int8 else whole(right, RIGHT)
        left = whole(left, LEFT) * is_new[:, None]
        return einsum("ni,nj->ij", left, right).astype(jnp.int32)

    def add(total: Total, block: Any, is_new: jax.Array) -> Total:
        return exact_sum.add(total, product(block, is_new))

    shape = jax.eval_shape(product, jax.tree.map(lambda x: x[:1], rows), jnp.ones(1, bool)).shape
    total = exact_sum.as_floats(fold_rows(add, exact_sum.zeros(shape), rows, BLOCK))
    return with_gaussian_noise(key, total, jnp.float32(std) * (LEFT * RIGHT)) / (LEFT * RIGHT)
