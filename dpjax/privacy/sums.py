"""The noisy sum of clipped records."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.errors import InputError
from dpjax.privacy import audit_keys, strong
from dpjax.privacy.checks import as_array, check_key
from dpjax.privacy.clipping import clip_norm
from dpjax.privacy.exact_sum import Total, as_floats, exact_sum
from dpjax.privacy.noise import with_gaussian_noise
from dpjax.privacy.precision import as_float
from dpjax.pytrees import is_known

_BITS = 23  # of a clipped record, in whole steps


def noisy_sum(key: jax.Array, records: Any, *, bound: ArrayLike, std: ArrayLike) -> Any:
    """Clip each record, add the records up exactly, and add Gaussian noise to the sum.

    A record is shortened to an L2 norm of `bound`, over all its leaves together. One with a NaN or
    an infinity counts as zero. Entries are rounded toward zero, by less than 2⁻²²·bound, and added
    as whole numbers. So the sensitivity is 2·bound, or `bound` under "add_remove", for any number
    of records. A float32 sum has no such bound.

    Args:
        key: A JAX key, used once. With `fresh_key()` the noise is exact.
        records: An array with a record in each row, (N, ...), or a pytree of such arrays.
        bound: The public limit on a record's norm.
        std: The noise's standard deviation, from `calibrate(2 * bound, ...)`.

    Returns:
        The noisy sum, shaped like one record, in float32 or wider. Its gradient is zero.

    Examples:
        >>> import numpy as np
        >>> from dpjax import privacy
        >>> rows = np.full((10_000, 2), [0.3, -0.4])
        >>> std, guarantee = privacy.calibrate(2.0, epsilon=1, delta=1e-5, unit="row")
        >>> total = privacy.noisy_sum(privacy.fresh_key(), rows, bound=1.0, std=std)
        >>> [round(x / len(rows), 1) for x in total.tolist()]
        [0.3, -0.4]
    """
    check_key(key)
    leaves, tree = _as_arrays(records)
    bound, std = _number("bound", bound), _number("std", std, allow_zero=True)
    site = audit_keys.call_site() if strong.is_strong(key) else ""
    return jax.tree.unflatten(tree, strong.settled(_noisy_sum, key, leaves, bound, std, site))


def clipped_total(rows: jax.Array, bound: ArrayLike) -> tuple[Total, jax.Array]:
    """Return the sum of the clipped rows in whole steps, and the step."""
    bits = min(_BITS, 53 - len(rows).bit_length())  # the sampler reads the sum as a float64
    bound = jnp.asarray(bound, rows.dtype)
    step = jnp.ldexp(jnp.ones_like(bound), jnp.frexp(bound)[1] - bits)
    # The barrier makes the compiler take the norm of the very numbers that are added.
    clipped = clip_norm(jax.lax.optimization_barrier(rows), bound)
    # A power of two divides exactly, and the cast rounds toward zero, so no row grows.
    return exact_sum((clipped / step).astype(jnp.int32)), step


# The trace records the caller's line for an audit, so `site` keeps each line's trace apart.
@functools.partial(jax.jit, static_argnames="site")
def _noisy_sum(
    key: jax.Array, leaves: list[jax.Array], bound: ArrayLike, std: ArrayLike, site: str
) -> list[jax.Array]:
    widths = [math.prod(leaf.shape[1:]) for leaf in leaves]
    columns = [leaf.reshape(len(leaf), width) for leaf, width in zip(leaves, widths, strict=True)]
    rows, bound = jax.lax.stop_gradient((jnp.concatenate(columns, axis=1), bound))
    total, step = clipped_total(rows, bound)
    scale = jnp.asarray(std, rows.dtype) / step
    noisy = with_gaussian_noise(key, as_floats(total, rows.dtype), scale) * step
    parts = jnp.split(noisy, np.cumsum(widths)[:-1])
    return [part.reshape(leaf.shape[1:]) for part, leaf in zip(parts, leaves, strict=True)]


def _as_arrays(records: Any) -> tuple[list[jax.Array], Any]:
    """Return the leaves as floats with one number of rows, and the pytree's structure."""
    if isinstance(records, list):
        if not all(map(np.isscalar, jax.tree.leaves(records))) or dict in map(type, records):
            raise InputError(
                "records is a list, which could hold records or their parts; stack the records "
                "into arrays, and give several arrays as a tuple or a dict"
            )
        records = as_array("records", records)
    given, tree = jax.tree.flatten(records)
    leaves = [as_float(leaf, "records") for leaf in given]
    lengths = {leaf.shape[:1] for leaf in leaves}
    if len(lengths) != 1 or () in lengths:
        shapes = ", ".join(str(leaf.shape) for leaf in leaves[:8]) or "none"
        raise InputError(f"records must be arrays with one row for each record, got {shapes}")
    return leaves, tree


def _number(name: str, value: ArrayLike, *, allow_zero: bool = False) -> jax.Array:
    array = as_array(name, value)
    if array.shape:
        raise InputError(f"{name} must be one number, got shape {array.shape}")
    number = as_float(array, name)
    if is_known(array):
        size = float(array)
        if not (1e-30 <= size <= 1e30 or (allow_zero and size == 0)):
            raise InputError(f"{name} must be from 1e-30 to 1e30, got {size:g}")
    return number
