"""Working on rows so that none is rounded differently when others are added or removed.

The compiler chooses its arithmetic by the shapes, and so would round every row anew for another N.
Under add_remove all those changes would add to the sensitivity. So a row is worked on in a loop's
body, whose shapes do not depend on N. The loop needs two turns, or the compiler removes it.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def pad_rows(rows: T, least: int) -> T:
    """Add rows of zeros to each array of a pytree, until it has `least`."""

    def pad(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, max(least - len(x), 0))] + [(0, 0)] * (x.ndim - 1))

    return jax.tree.map(pad, rows)


def split_rows(rows: T, size: int) -> T:
    """Return each array as (blocks, size, ...), in two blocks or more, filled up with zeros."""
    blocks = max(2, -(-len(jax.tree.leaves(rows)[0]) // size))
    padded = pad_rows(rows, blocks * size)
    return jax.tree.map(lambda x: x.reshape(blocks, size, *x.shape[1:]), padded)


def map_blocks(function: Callable[[T], Any], rows: T) -> Any:
    """Return `function(rows)`, for a function that treats each row apart and keeps their order."""
    leaves = jax.tree.leaves(rows)
    N, width = len(leaves[0]), sum(math.prod(x.shape[1:]) for x in leaves)
    most_rows, most_entries = (2**7, 2**16) if jax.default_backend() == "cpu" else (2**10, 2**22)
    size = min(most_rows, 2 ** max(0, (most_entries // max(width, 1)).bit_length() - 1))
    results = jax.lax.map(function, split_rows(rows, size))
    return jax.tree.map(lambda x: x.reshape(len(x) * size, *x.shape[2:])[:N], results)
