"""A binary tree of sums as one flat array, level by level from the leaves.

The root is left out: its two children answer for it, and it would take a share of the budget.
"""

import jax
import jax.numpy as jnp
import numpy as np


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


def cover(cells: int, start: jax.Array, stop: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The nodes that tile the leaves start..stop − 1: two slots a level, and which are used."""
    sizes = level_sizes(cells)
    level, first = np.arange(len(sizes)), np.cumsum([0, *sizes[:-1]])
    low, high = -(-start >> level), stop >> level
    top = level == level[-1]
    left = (low < high) & (top | (low % 2 == 1))
    right = jnp.where(top, high - low == 2, (low < high) & (high % 2 == 1))
    used = jnp.concatenate([left, right])
    return jnp.where(used, jnp.concatenate([first + low, first + high - 1]), 0), used


def range_sum(nodes: jax.Array, cells: int, start: jax.Array, stop: jax.Array) -> jax.Array:
    index, used = cover(cells, start, stop)
    return jnp.sum(nodes[index] * used.reshape(-1, *[1] * (nodes.ndim - 1)), axis=0)
