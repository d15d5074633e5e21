"""An embedding table, and the distances that the guarantee is stated in."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.errors import InputError
from dpjax.privacy.checks import Sizes
from dpjax.privacy.precision import einsum

_NEAR = 0.01  # of two squared norms' sum; under it, the product form has cancelled too much


class Table(NamedTuple):
    rows: jax.Array  # (V, dim), less their mean, which changes no distance and rounds less
    squares: jax.Array  # of their norms
    drawable: jax.Array


class HostTable(NamedTuple):
    """A `Table` in NumPy arrays."""

    rows: np.ndarray
    squares: np.ndarray
    drawable: np.ndarray


def to_host(table: Table) -> HostTable:
    """Return the table in NumPy arrays, which share its memory on a CPU."""
    return HostTable(*map(np.asarray, table))


def make_table(embeddings: ArrayLike, drawable: ArrayLike | None = None) -> Table:
    rows = np.array(Sizes().check("embeddings", embeddings, "V dim"), np.float32)
    if not np.abs(rows).max() < 1e12:
        raise InputError("the embeddings must be finite, and within ±1e12")
    mask = np.ones(len(rows), bool) if drawable is None else np.asarray(drawable, bool)
    if mask.shape != (len(rows),) or mask.sum() < 2:
        raise InputError("at least two of the table's rows must be tokens that can be drawn")
    rows -= rows.mean(0, dtype=float).astype(np.float32)
    return Table(*map(jnp.asarray, (rows, np.einsum("vd,vd->v", rows, rows), mask)))


def is_own(table: Table, tokens: jax.Array) -> jax.Array:
    return tokens[:, None] == jnp.arange(len(table.rows), dtype=jnp.int32)


@jax.jit
def distances(table: Table, tokens: jax.Array) -> jax.Array:
    """From each token to every row, (tokens, V). A row with a near twin is taken directly."""
    own, (squares, margins) = is_own(table, tokens), by_product(table, tokens)
    twins = jnp.min(jnp.where(own, 1, margins), axis=1) <= 0
    order = jnp.argsort(~twins)

    def directly(i: jax.Array, squares: jax.Array) -> jax.Array:
        return squares.at[order[i]].set(
            jnp.sum((table.rows - table.rows[tokens[order[i]]]) ** 2, 1)
        )

    return jnp.sqrt(jnp.where(own, 0, jax.lax.fori_loop(0, twins.sum(), directly, squares)))


def by_product(table: Table, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Squared distances, and how far each is above that of a near twin."""
    sums = table.squares[tokens, None] + table.squares
    squares = sums - 2 * einsum("td,vd->tv", table.rows[tokens], table.rows)
    return squares, squares - _NEAR * sums


def typical_distance(table: Table) -> float:
    """The median, between tokens spread evenly over the vocabulary."""
    tokens = np.flatnonzero(table.drawable)
    rows = np.asarray(table.rows[tokens[:: -(-len(tokens) // 512)]], float)
    squares = np.sum(rows**2, axis=1)
    pairs = (squares[:, None] + squares - 2 * rows @ rows.T)[np.triu_indices(len(rows), 1)]
    return float(f"{np.sqrt(np.median(pairs)):.3g}")
