"""Who is in each of many gates: the direct routine's verdicts, at the price of a matrix product.

The product settles a pair only if it is further from the edge than both routines can round. The
direct routine takes the rest. So a verdict still depends on the memory and the centre alone.

Centres come in teams. Bit i of team t's number is the verdict for centre i·teams + t.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpjax.memory.blocks import squared_distances
from dpjax.memory.gate import ROUNDOFF
from dpjax.privacy.arrays import einsum

TEAM = 6
_ALL = 2**TEAM - 1
_FAR = 1e37  # a squared length past which the product could overflow


class Aim(NamedTuple):
    """The centres y, as the product needs them. ‖y‖² − r² is between `least` and `most`."""

    factors: jax.Array
    least: jax.Array
    most: jax.Array


def aim_at(centres: jax.Array, r: jax.Array) -> Aim:
    """For whole teams of centres, less an origin that is near them."""
    D = centres.shape[1]
    squares = _usable(jnp.square(centres).sum(1)).reshape(TEAM, -1, 1)
    doubt = _slack(D) * squares + _slack(D / 2) * r * r
    return Aim(-2 * centres, squares - r * r - doubt, squares - r * r + doubt)


def sift(rows: jax.Array, squares: jax.Array, aim: Aim) -> jax.Array:
    """(teams, rows), with a bit for "surely inside" and, TEAM places up, one for "surely outside".

    The rows are less the same origin. One whose square is NaN is outside every gate.
    """
    products = einsum("md,nd->mn", aim.factors, rows).reshape(TEAM, -1, len(rows))
    least, most = (_usable(squares) * (1 + side * _slack(rows.shape[1])) for side in (-1, 1))
    marks = sum(
        jnp.where(products[i] + aim.most[i] < -most, jnp.int32(1 << i), 0)
        + jnp.where(products[i] + aim.least[i] > -least, jnp.int32(1 << TEAM + i), 0)
        for i in range(TEAM)
    )
    return jnp.where(jnp.isnan(squares), _ALL << TEAM, marks)


def settle(
    marks: jax.Array, bank: jax.Array, start: jax.Array, columns: jax.Array, r: jax.Array
) -> jax.Array:
    """The verdicts on the marked rows, from `start` on. `columns` has the centres themselves."""
    size = marks.shape[1]
    sure = jax.lax.reduce(marks | marks >> TEAM, jnp.int32(_ALL), jax.lax.bitwise_and, (0,))
    unsure = jnp.where(sure == _ALL, size, jnp.arange(size, dtype=jnp.int32))

    def directly(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        verdicts, row = carry
        inside = (squared_distances(columns, bank[start + row]) <= r * r).reshape(TEAM, -1)
        bits = sum(inside[i].astype(jnp.int32) << i for i in range(TEAM))
        verdicts = jax.lax.dynamic_update_index_in_dim(verdicts, bits, row, 1)
        return verdicts, jnp.where(unsure > row, unsure, size).min()

    first = marks & _ALL, unsure.min()
    return jax.lax.while_loop(lambda carry: carry[1] < size, directly, first)[0]


def _slack(D: float) -> float:
    """Covers the rounding, as a share of S = ‖x‖² + ‖y‖².

    In roundoffs, moving the origin costs 4S, the squares D·S, the product D·S, and the sums here
    under 8(S + r²). At the edge, the direct routine costs (D + 3)·r².
    """
    return 1.01 * (2 * D + 16) * ROUNDOFF


def _usable(squares: jax.Array) -> jax.Array:
    """NaN is neither surely inside nor surely outside."""
    return jnp.where(squares < _FAR, squares, jnp.nan)
