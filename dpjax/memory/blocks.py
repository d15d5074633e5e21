"""The bank in blocks, and the one distance routine that retrieval and the certificate share.

Distances are taken directly. The matrix-product form cancels, so that its error grows with the
distance from the origin and no margin could cover it.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from dpjax.privacy.exact_sum import sums_of

BLOCK = 1008  # rows; as many as add up in an int32 at 2²¹ steps each
_NARROW = 32  # up to this D, one loop over the rows does everything, and nothing is stored
_GROUP = 16


def in_blocks(bank: jax.Array) -> jax.Array:
    """(N, D) as (blocks, D, rows), padded with NaN rows, which are in no gate."""
    N, D = bank.shape
    blocks = -(-N // BLOCK)
    rows = -(-N // (8 * blocks)) * 8
    padded = jnp.pad(bank, ((0, blocks * rows - N), (0, 0)), constant_values=jnp.nan)
    return padded.reshape(blocks, rows, D).swapaxes(1, 2)


def working_size(D: int) -> int:
    """The numbers held for each centre during a pass."""
    return D if D <= _NARROW else D + BLOCK


def squared_distances(block: jax.Array, centre: jax.Array) -> jax.Array:
    def add(total: jax.Array, part: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return sum((x * x for x in _offsets(*part)), total), None

    zero = jnp.zeros(block.shape[1], block.dtype)
    if len(centre) <= _NARROW:
        return add(zero, (block, centre))[0]
    return jax.lax.scan(add, zero, _groups(block, centre))[0]


def offset_sums(
    block: jax.Array,
    centre: jax.Array,
    term: Callable[[jax.Array], jax.Array],
    others: Sequence[jax.Array],
) -> tuple[jax.Array, list[jax.Array]]:
    """Over the rows: the sum of `term(x − centre)` for each coordinate, and of each of `others`."""
    D = len(centre)
    if D <= _NARROW:
        totals = sums_of([*map(term, _offsets(block, centre)), *others])
        return jnp.stack(totals[:D]), totals[D:]
    parts = jax.lax.map(
        lambda part: jnp.stack(sums_of([*map(term, _offsets(*part))])), _groups(block, centre)
    )
    return parts.reshape(-1)[:D], sums_of(others)


def _offsets(block: jax.Array, centre: jax.Array) -> list[jax.Array]:
    return [block[i] - centre[i] for i in range(len(centre))]


def _groups(block: jax.Array, centre: jax.Array) -> tuple[jax.Array, jax.Array]:
    spare = -len(centre) % _GROUP
    padded = jnp.pad(block, ((0, spare), (0, 0))).reshape(-1, _GROUP, block.shape[1])
    return padded, jnp.pad(centre, (0, spare)).reshape(-1, _GROUP)
