"""Sums over records whose rounding is bounded, so that the noise can cover it.

In a running float32 sum one record can change how every later one rounds: at N = 10⁵, a sum of
sensitivity 2 can move by 25. Here a record shares a running sum with its block alone, and the
blocks are added in pairs.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from dpjax.privacy.precision import einsum

_BLOCK = 128
_ROUNDOFF = 2.0**-24


def rounding_allowance(N: int, later_operations: int = 0) -> float:
    """The factor on a sensitivity of twice a term's bound that covers float32 rounding.

    Between neighbours only one block and its path to the root differ. Their partial sums add up to
    under block²/2 and 3N bounds, and each rounds once. So does each later operation on the total.
    """
    return 1 + _ROUNDOFF * (min(N, _BLOCK) ** 2 + (4 + later_operations) * N)


def pairwise_sum(terms: jax.Array) -> jax.Array:
    """Along the first axis."""
    while len(terms) > 1:
        half = (len(terms) + 1) // 2
        padding = [(0, len(terms) % 2)] + [(0, 0)] * (terms.ndim - 1)
        terms = terms[:half] + jnp.pad(terms[half:], padding)
    return terms[0]


def in_blocks(records: jax.Array) -> jax.Array:
    """(N, width) as (blocks, width, block), padded with zero records."""
    size = min(len(records), _BLOCK)
    padded = jnp.pad(records, ((0, -len(records) % size), (0, 0)))
    return padded.reshape(-1, size, records.shape[1]).swapaxes(1, 2)


def sum_of_products(left: jax.Array, right: jax.Array) -> jax.Array:
    """Σ left·rightᵀ over the records, for two results of `in_blocks`."""
    return pairwise_sum(einsum("bin,bjn->bij", left, right))


def sums_of(terms: Sequence[jax.Array]) -> list[jax.Array]:
    """One reduction of many operands. On a CPU it is 30 to 60 times as fast as a sum for each.

    Its order is the compiler's, so `rounding_allowance` does not cover it.
    """
    zeros = [term.dtype.type(0) for term in terms]
    return jax.lax.reduce(list(terms), zeros, lambda a, b: list(map(jnp.add, a, b)), (0,))
