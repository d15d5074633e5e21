"""The sum of clipped gradients, which one record moves by at most the clip, rounding included.

A sample is worked through in blocks, as many as it needs, so it is never cut short. Sums are whole
numbers of steps. Only a `Product` is added in floats first, within a small group of records, and
the clip is lowered by the most that this can round. docs/private-training.md has the argument.
"""

import functools
import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.privacy import exact_sum
from dpjax.privacy.arrays import einsum
from dpjax.privacy.branches import in_a_branch
from dpjax.privacy.exact_sum import Total
from dpjax.privacy.gradient_factors import FactoredGradient, Factors, Product, Rows, Whole

A = TypeVar("A")

_ROUNDOFF = 2.0**-24
_ALLOWANCE = 0.01  # the most of the clip that is given up to rounding in groups
_LEAST_SQUARE = 2.0**-100  # added for each entry, so that underflow costs under one roundoff
_INEXACT = 4  # roundoffs in a GPU's square root or division, which are not correctly rounded
_CHUNK = 4096  # a longer sum is taken in two stages, which bounds its rounding far better
_MOST_BLOCK = 1024


class Blocks(NamedTuple):
    """How a sample is divided. All of it follows from public sizes."""

    size: int  # the records whose gradients are computed at once
    group: int  # the records whose `Product`s are added in floats; it divides `size`
    shuffled: int  # so many records may share groups, and any more get one each; 0 without groups
    devices: int
    steps_in_clip: int
    most_mass: float  # of a record, in clips
    allowance: float  # the share of the clip that covers rounding in groups


def plan_blocks(gradient: FactoredGradient, batch_size: int) -> Blocks:
    """Choose blocks that are fast and fit in memory, and groups whose rounding is slight."""
    tokens = gradient.tokens
    # Independent tokens have a mass of √tokens norms. One token has exactly one.
    most_mass = max(16, 2 * math.sqrt(tokens)) if tokens > 1 else 1.0
    most_group = math.isqrt(int(_ALLOWANCE / (4 * _ROUNDOFF * most_mass * max(tokens, 1))))

    launch, memory = (2**9, 2**28) if jax.default_backend() == "cpu" else (2**20, 2**31)
    per_block = gradient.shared_size / 4 + launch * gradient.operations
    per_record = 1 + gradient.own_size + gradient.product_size / most_group
    # Larger blocks share their fixed cost, and on average half of the last one is padding.
    fastest = math.sqrt(2 * batch_size * per_block / per_record)
    largest = min(memory / per_record, batch_size + 2 * math.sqrt(batch_size), _MOST_BLOCK)
    size = 2 ** max(0, min(round(math.log2(1 + fastest)), math.floor(math.log2(largest))))
    group = min(size, 2 ** (most_group.bit_length() - 1))
    steps_in_clip = min(2**23, 2**30 // size)  # a block's sum fits an int32

    # Under a sweep, each device already has trials of its own. A user may also have chosen one.
    is_placed = jax.sharding.get_abstract_mesh().manual_axes or jax.default_device.value
    devices = 1 if is_placed else max(1, min(jax.local_device_count(), batch_size // size, 64))
    if not tokens:
        return Blocks(size, group, 0, devices, steps_in_clip, most_mass, 0.0)
    in_floats = group * most_mass * _rounding(group * tokens + 2)
    to_steps = math.sqrt(gradient.product_size) / 2 / steps_in_clip
    # Two groups differ between neighbours, and each is rounded on both sides.
    allowance = 4 * (in_floats + to_steps)
    return Blocks(
        size, group, most_shuffled(batch_size), devices, steps_in_clip, most_mass, allowance
    )


def most_shuffled(batch_size: int) -> int:
    """Return how many records may share groups, which a sample seldom exceeds."""
    return 2 * batch_size + 16


def clipped_sum(
    factors_of: Partial,
    blocks: Blocks,
    clip: ArrayLike,
    sampled: jax.Array,
    order: jax.Array,
) -> Total:
    """Return the sum of the sampled records' clipped gradients, flat and in whole steps.

    Args:
        factors_of: Gives the gradient of the record at a position. Each device gets its arrays.
        blocks: From `plan_blocks`.
        clip: The limit on a gradient's norm.
        sampled: Whether each record is in the sample.
        order: Secret random words, with a column for each of `blocks.shuffled` or N places.
    """
    queue, count = _queue_sample(sampled, order[:, : blocks.shuffled])
    together = jnp.minimum(count, blocks.shuffled) if blocks.shuffled else count
    full_blocks = -(-together // blocks.size)
    slots = jnp.arange(blocks.size, dtype=jnp.int32)

    def sum_block(factors_of: Partial, number: jax.Array) -> list[jax.Array]:
        is_full = number < full_blocks
        first = jnp.where(is_full, number * blocks.size, together + number - full_blocks)
        present = slots < jnp.where(is_full, together - first, 1)
        positions = queue.at[first + slots].get(mode="clip")
        return _sum_block(jax.vmap(factors_of)(positions), present, clip, blocks)

    def sum_share(factors_of: Partial, start: jax.Array) -> Total:
        def add_block(state: tuple[jax.Array, list[Total]]) -> tuple[jax.Array, list[Total]]:
            number, totals = state
            sums = sum_block(factors_of, number)
            return number + blocks.devices, list(map(exact_sum.add, totals, sums))

        sizes = map(_count_entries, jax.eval_shape(factors_of, start))
        state = start, [exact_sum.zeros((size,)) for size in sizes]
        stop = full_blocks + count - together
        _, totals = jax.lax.while_loop(lambda state: state[0] < stop, add_block, state)
        return Total(*map(jnp.concatenate, zip(*totals, strict=True)))

    if blocks.devices == 1:
        return sum_share(factors_of, jnp.int32(0))

    def sum_shares(factors_of: Partial) -> Total:
        high, low = jax.lax.psum(sum_share(factors_of, jax.lax.axis_index("blocks")), "blocks")
        return exact_sum.add(Total(high, jnp.zeros_like(high)), low)

    mesh, whole = _mesh(blocks.devices), PartitionSpec()
    shared = jax.shard_map(sum_shares, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return shared(factors_of)


def on_devices(arrays: A, blocks: Blocks) -> A:
    """Return the arrays with a copy on each device that `clipped_sum` uses."""
    if blocks.devices == 1:
        return jax.device_put(arrays)
    return jax.device_put(arrays, NamedSharding(_mesh(blocks.devices), PartitionSpec()))


def _queue_sample(sampled: jax.Array, order: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the sampled positions, the first of them shuffled, and how many there are."""
    N, ranks = len(sampled), jnp.cumsum(sampled, dtype=jnp.int32)
    places, count = jnp.arange(N, dtype=jnp.int32), ranks[-1]
    queue = jnp.zeros_like(places).at[jnp.where(sampled, ranks - 1, N)].set(places, mode="drop")
    if not (length := min(order.shape[1], N)):
        return queue, count
    keys = (places[:length] >= count, *order[:, :length])
    shuffled = jax.lax.sort((*keys, queue[:length]), num_keys=len(keys))[-1]
    return queue.at[:length].set(shuffled), count


def _sum_block(
    factors: list[Factors], present: jax.Array, clip: ArrayLike, blocks: Blocks
) -> list[jax.Array]:
    """Return a block's sums in steps. A record whose norm is not finite counts as zero."""

    def clip_and_add(factors: list[Factors]) -> list[jax.Array]:
        squares, masses = zip(*map(_bound_norm, factors), strict=True)
        margin = 1 + _rounding(len(factors) + 3 * _INEXACT + 8)  # for all the lines below
        norm = jnp.sqrt(sum(squares)) * margin
        mass = jnp.sqrt(sum(each * each for each in masses)) * margin
        size = jnp.maximum(norm / (1 - blocks.allowance), mass / blocks.most_mass)
        scale = blocks.steps_in_clip / jnp.maximum(size, clip)
        counts = present & jnp.isfinite(norm) & jnp.isfinite(mass)
        return [_add_scaled(each, scale, counts, blocks.group) for each in factors]

    factors = [_merge_repeats(each) if isinstance(each, Rows) else each for each in factors]
    # The norm must be of the very numbers that are added.
    return in_a_branch(present[0], clip_and_add, factors)


def _merge_repeats(factors: Rows) -> Rows:
    """Return the same gradients, with the rows of a repeated token added into its first."""
    indices = factors.indices
    same = (indices[:, :, None] == indices[:, None]) & (indices >= 0)[:, None]
    is_first = same.any(2) & ~jnp.tril(same, -1).any(2)
    weights = (same & is_first[:, :, None]).astype(factors.rows.dtype)
    rows = einsum("bst,btp->bsp", weights, factors.rows)
    return Rows(jnp.maximum(indices, 0), rows, factors.layout)


def _bound_norm(factors: Factors) -> tuple[jax.Array, ArrayLike]:
    """Return upper bounds on each record's squared norm, and on its mass Σ‖left‖·‖right‖."""
    if isinstance(factors, Whole):
        return _bound_squares(factors.entries), 0.0
    if isinstance(factors, Rows):
        return _bound_squares(factors.rows.reshape(len(factors.rows), -1)), 0.0
    left, indices, right, _ = factors
    tokens = right.shape[1]
    left_squares = jnp.pad(_bound_squares(left), [(0, 0), (0, indices.shape[1])], constant_values=1)
    lengths = jnp.sqrt(left_squares) * jnp.sqrt(_bound_squares(right))
    mass = lengths.sum(1) * (1 + _rounding(tokens + 2 * _INEXACT + 8))
    if tokens == 1:
        return mass * mass, mass
    crossed = _gram_with_lookups(left, indices) * _gram(right)
    square = jax.lax.optimization_barrier(crossed.sum(2)).sum(1)
    # Tokens may cancel, so the error is a share of the mass, and not of the result.
    roundings = _depth(left.shape[2]) + _depth(right.shape[2]) + 2 * tokens + 8
    return square + _rounding(roundings) * mass * mass + _LEAST_SQUARE, mass


def _add_scaled(factors: Factors, scale: jax.Array, counts: jax.Array, group: int) -> jax.Array:
    """Return the flat sum of the scaled gradients that count, in whole steps."""

    def kept(x: jax.Array, weight: ArrayLike = 1) -> jax.Array:
        # Selected, not multiplied by zero, which would spread a NaN to the other records.
        axes = tuple(range(1, x.ndim))
        scaled = x * jnp.expand_dims(jnp.broadcast_to(weight, counts.shape), axes)
        return jnp.where(jnp.expand_dims(counts, axes), scaled, 0)

    # A cast rounds toward zero, so no record grows.
    if isinstance(factors, Whole):
        return _add_rows(kept(factors.entries, scale).astype(jnp.int32))
    if isinstance(factors, Rows):
        table = jnp.zeros(factors.layout.sides, jnp.int32)
        rows = kept(factors.rows, scale).astype(jnp.int32)
        return factors.layout.flatten(table.at[factors.indices].add(rows))
    layout, groups, dense = factors.layout, len(counts) // group, factors.left.shape[1]
    height, width = layout.sides
    left, right = kept(factors.left), kept(factors.right, scale)
    sums = einsum(
        "gtd,gtp->gdp",
        left.reshape(groups, -1, height),
        right[:, :dense].reshape(groups, -1, width),
    )
    if factors.indices.size:
        # With repeats merged, the order in which a device scatters rows cannot change the sum.
        rows = right[:, dense:].reshape(groups, -1, width)
        indices, rows, _ = _merge_repeats(Rows(factors.indices.reshape(groups, -1), rows, layout))
        sums = sums.at[jnp.arange(groups)[:, None], indices].add(rows)
    return layout.flatten(_add_rows(jnp.round(sums).astype(jnp.int32)))


def _add_rows(rows: jax.Array) -> jax.Array:
    """Return the sum along the first axis. A CPU adds a few rows far faster one by one."""
    return sum(rows[1:], rows[0]) if len(rows) <= 16 else rows.sum(0, dtype=jnp.int32)


def _bound_squares(x: jax.Array) -> jax.Array:
    """Return an upper bound on the sum of squares along the last axis."""
    chunks = _in_chunks(x)
    squares = jax.lax.optimization_barrier(jnp.sum(chunks * chunks, -1)).sum(-1)
    return (squares + _LEAST_SQUARE * x.shape[-1]) * (1 + _rounding(_depth(x.shape[-1]) + 4))


def _gram(x: jax.Array) -> jax.Array:
    """Return the inner products of each record's rows."""
    if x.shape[2] <= _CHUNK:
        return einsum("bsn,btn->bst", x, x)
    chunks = _in_chunks(x)
    return jax.lax.optimization_barrier(einsum("bscn,btcn->bcst", chunks, chunks)).sum(1)


def _gram_with_lookups(left: jax.Array, indices: jax.Array) -> jax.Array:
    """Return `_gram` of these rows followed by the one-hot rows that `indices` stand for."""
    if not indices.size:
        return _gram(left)
    columns = indices[:, None]
    crossed = jnp.take_along_axis(left, jnp.maximum(columns, 0), axis=2) * (columns >= 0)
    same = ((indices[:, :, None] == columns) & (columns >= 0)).astype(left.dtype)
    return jnp.block([[_gram(left), crossed], [crossed.mT, same]])


def _in_chunks(x: jax.Array) -> jax.Array:
    """Return `x` with its last axis cut into equal chunks, and padded with zeros."""
    chunks, length = _chunk_shape(x.shape[-1])
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, chunks * length - x.shape[-1])])
    return padded.reshape(*x.shape[:-1], chunks, length)


def _chunk_shape(size: int) -> tuple[int, int]:
    chunks = max(1, math.ceil(size / _CHUNK))
    return chunks, math.ceil(size / chunks)


def _depth(size: int) -> int:
    """Return the most roundings that a term meets in an inner product of this size."""
    return sum(_chunk_shape(size))


def _rounding(operations: int) -> float:
    """Return the most relative error of so many float32 operations in a row, or of undoing it."""
    return operations * _ROUNDOFF / (1 - 2 * operations * _ROUNDOFF)


def _count_entries(factors: Factors) -> int:
    if isinstance(factors, (Product, Rows)):
        return math.prod(factors.layout.shape)
    return factors.entries.shape[-1]


@functools.cache
def _mesh(devices: int) -> Mesh:
    return Mesh(np.array(jax.local_devices()[:devices]), ("blocks",))
