"""A binary tree of sums as one flat array, level by level from the leaves.

The root is left out: its two children answer for it, and it would take a share of the budget.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp


def level_sizes(cells: int) -> list[int]:
    return [-(-cells // 2**level) for level in range(max(1, (cells - 1).bit_length()))]


def build_tree(leaves: jax.Array) -> jax.Array:
    """Every node's sum, along the first axis."""
    levels = [leaves]
    for _ in level_sizes(len(leaves))[1:]:
        below = levels[-1]
        even = jnp.concatenate([below, jnp.zeros_like(below[: len(below) % 2])])
        levels.append(even[0::2] + even[1::2])
    return jnp.concatenate(levels)


def cover(cells: int, start: jax.Array, stop: jax.Array) -> Iterator[tuple[jax.Array, jax.Array]]:
    """The nodes that tile the leaves start..stop − 1: two a level, each used or not."""
    sizes, first = level_sizes(cells), 0
    for level, size in enumerate(sizes):
        low, high, top = -(-start >> level), stop >> level, level == len(sizes) - 1
        yield first + low, (low < high) & (top | (low & 1 == 1))
        yield first + high - 1, high - low == 2 if top else (low < high) & (high & 1 == 1)
        first += size


def range_sum(nodes: jax.Array, cells: int, start: jax.Array, stop: jax.Array) -> jax.Array:
    """For ends from 0 to `cells`. Level by level, which XLA fuses into one pass over the ranges."""
    total = jnp.zeros((), nodes.dtype)
    for index, used in cover(cells, start, stop):
        node = nodes.at[index * used].get(mode="promise_in_bounds", wrap_negative_indices=False)
        total += node * jnp.expand_dims(used, range(used.ndim, node.ndim))
    return total
