"""DP-SGD's noisy gradient: a Poisson sample, each record's gradient clipped, and Gaussian noise.

A sample is worked through in blocks, as many as it needs, so it is never cut short. Gradients are
rounded toward zero and summed as whole numbers, so neither their order nor the devices matter.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jax.typing import ArrayLike

from dpjax.errors import InputError
from dpjax.privacy import exact_sum
from dpjax.privacy.arrays import norm_margin
from dpjax.privacy.exact_sum import Total
from dpjax.privacy.guarantee import Guarantee
from dpjax.privacy.mechanism import calibrate
from dpjax.privacy.noise import with_gaussian_noise
from dpjax.privacy.sampling import ADD_REMOVE
from dpjax.pytrees import static_field

_BLOCK, _BITS = 128, 23  # a block's sum stays within 2³⁰
_MOST_BATCH = 2**22
_BLOCK_NUMBERS = 2**24

Gradients = Callable[[Any, jax.Array], Any]
"""From parameters and records' positions to each one's gradient, along the leaves' last axis."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Steps:
    """The public values of a private training run."""

    count: ArrayLike
    threshold: ArrayLike  # a record is sampled if its random word is at most this
    clip: ArrayLike
    std: ArrayLike  # in units of the clip
    batch_size: int = static_field()  # on average


def plan_steps(
    N: int,
    epsilon: float,
    delta: float,
    *,
    unit: str,
    steps: int,
    batch_size: int,
    clip: float,
    adjacency: str,
) -> tuple[Steps, Guarantee | None]:
    if not batch_size <= min(N, _MOST_BATCH):
        raise InputError(f"batch_size may be up to {min(N, _MOST_BATCH):,}, got {batch_size:,}")
    words = math.ceil(batch_size / N * 2**32)
    rate = words / 2**32  # the very rate that is drawn
    std, guarantee = calibrate(
        1.0 if adjacency == ADD_REMOVE else 2.0,
        epsilon,
        delta,
        unit=unit,
        steps=steps,
        sampling_rate=rate,
        adjacency=adjacency,
        row_bound=1.0 if rate < 1 else None,
    )
    return Steps(steps, np.uint32(words - 1), clip, std, batch_size), guarantee


def noisy_gradient(key: jax.Array, plan: Steps, gradients: Gradients, params: Any, N: int) -> Any:
    """One step's estimate of the mean gradient, shaped like `params`."""
    sample_key, noise_key = jax.random.split(key)
    sampled = jax.random.bits(sample_key, (N,), jnp.uint32) <= plan.threshold
    total = clipped_sum(plan, gradients, params, sampled)
    leaves, tree = jax.tree.flatten(params)
    dtype = jnp.result_type(jnp.float32, *leaves)
    parts = tuple(part * 2.0**-_BITS for part in exact_sum.as_floats(total, dtype))
    mean = with_gaussian_noise(noise_key, parts, plan.std) * (plan.clip / plan.batch_size)
    means = jnp.split(mean, np.cumsum([leaf.size for leaf in leaves])[:-1])
    pairs = zip(means, leaves, strict=True)
    return jax.tree.unflatten(tree, [x.reshape(to.shape).astype(to.dtype) for x, to in pairs])


def clipped_sum(plan: Steps, gradients: Gradients, params: Any, sampled: jax.Array) -> Total:
    """Return the sampled records' sum, flat, in steps of 2⁻²³ of the clip."""
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    # Under a sweep, each device already has trials of its own. A user may also have chosen one.
    placed = jax.sharding.get_abstract_mesh().manual_axes or jax.default_device.value
    devices = 1 if placed else jax.local_device_count()
    devices = min(devices, -(-plan.batch_size // 32), 64)
    block = max(1, min(_BLOCK, -(-plan.batch_size // devices), _BLOCK_NUMBERS // size))

    def share(params: Any, ranks: jax.Array, clip: jax.Array) -> Total:
        def add_block(state: tuple[jax.Array, Total]) -> tuple[jax.Array, Total]:
            first, total = state
            wanted = first + jnp.arange(block, dtype=jnp.int32)
            positions = jnp.minimum(jnp.searchsorted(ranks, wanted + 1), len(ranks) - 1)
            term = _block_sum(gradients(params, positions), wanted < ranks[-1], clip)
            return first + devices * block, exact_sum.add(total, term)

        first = jnp.int32(block) * (jax.lax.axis_index("records") if devices > 1 else 0)
        start = (first, exact_sum.zeros((size,)))
        total = jax.lax.while_loop(lambda state: state[0] < ranks[-1], add_block, start)[1]
        if devices == 1:
            return total
        high, low = jax.lax.psum(total, "records")
        return exact_sum.add(Total(high, jnp.zeros_like(high)), low)

    if devices > 1:
        whole = PartitionSpec()
        share = jax.shard_map(
            share, mesh=_mesh(devices), in_specs=whole, out_specs=whole, check_vma=False
        )
    return share(params, jnp.cumsum(sampled, dtype=jnp.int32), jnp.asarray(plan.clip))


def _block_sum(gradients: Any, present: jax.Array, clip: jax.Array) -> jax.Array:
    """A gradient that is not finite, or whose square overflows, counts as zero."""
    rows = [leaf.reshape(-1, len(present)) for leaf in jax.tree.leaves(gradients)]
    flat = jnp.concatenate(rows, dtype=jnp.result_type(jnp.float32, *rows))
    if jnp.iscomplexobj(flat):
        raise InputError("complex gradients cannot be clipped here")
    flat = jax.lax.optimization_barrier(flat)  # the norm must be of the very numbers that are added
    norm = jnp.sqrt(jnp.sum(flat * flat, axis=0))
    scale = 2.0**_BITS * norm_margin(len(flat), flat.dtype) / jnp.maximum(norm, clip)
    steps = jnp.where(present & jnp.isfinite(norm), flat * scale, 0).astype(jnp.int32)
    return steps.sum(1, dtype=jnp.int32)


@functools.cache
def _mesh(devices: int) -> Mesh:
    return Mesh(np.array(jax.local_devices()[:devices]), ("records",))
