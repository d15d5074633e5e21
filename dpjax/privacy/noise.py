"""Adding privacy noise: exact on the host for a fresh key, and in floats for a seeded one.

Floats also serve the laws that have no exact sampler. `jax.random.normal` never passes 5.42 in
float32, so two neighbours' outputs would have different supports. Here every float draw comes from
an exponential variable whose tail has no end.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from dpjax.errors import InputError
from dpjax.privacy import audit_keys, discrete_noise, secure_keys
from dpjax.privacy.arrays import as_array, as_float, as_scale, check_key, using
from dpjax.privacy.clipping import clip_norm
from dpjax.privacy.exact_sum import Total, as_floats, exact_sum, grid_step, inverse_of_power
from dpjax.privacy.exactness import mark_exact
from dpjax.privacy.row_blocks import map_blocks
from dpjax.pytrees import is_known

_BITS = 23  # of a clipped record, in whole steps
_MOST_RECORDS = 2 ** (53 - _BITS)  # the sampler reads the sum as a float64
_TAIL_BITS = 16

Parts = tuple[jax.Array, ...]  # floats that add up to a value, the smallest last


def noisy_sum(key: jax.Array, records: Any, *, bound: ArrayLike, std: ArrayLike) -> Any:
    """Clip each record, add the records up exactly, and add Gaussian noise to the sum.

    A record is shortened to an L2 norm of `bound`, over all its leaves together. One with a NaN or
    an infinity counts as zero. Entries are rounded toward zero, by less than 2⁻²²·bound, and added
    as whole numbers. So the sensitivity is 2·bound, or `bound` under "add_remove", for any number
    of records below 2³⁰. A float32 sum has no such bound.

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
    site = audit_keys.call_site() if secure_keys.is_strong(key) else ""
    return jax.tree.unflatten(tree, secure_keys.settled(_noisy_sum, key, leaves, bound, std, site))


def clipped_total(rows: jax.Array, bound: ArrayLike) -> tuple[Total, jax.Array]:
    """Return the sum of the clipped rows in whole steps, and the step."""
    if len(rows) >= _MOST_RECORDS:
        raise InputError(f"records may have up to {_MOST_RECORDS - 1:,} rows, got {len(rows):,}")
    bound = jnp.asarray(bound, rows.dtype)
    step = grid_step(bound, _BITS)

    def in_steps(block: jax.Array) -> jax.Array:
        # The cast rounds toward zero, and `clip_norm`'s margin covers the division, so none grows.
        return (clip_norm(block, bound) / step).astype(jnp.int32)

    # The barrier makes the compiler take the norm of the very numbers that are added.
    return exact_sum(map_blocks(in_steps, jax.lax.optimization_barrier(rows))), step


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
    """Return a bound or a scale as one float, and refuse one that float32 cannot work with."""
    array = as_array(name, value)
    if array.shape:
        raise InputError(f"{name} must be one number, got shape {array.shape}")
    number = as_float(array, name)
    if is_known(array):
        size = float(array)
        if not (1e-30 <= size <= 1e30 or (allow_zero and size == 0)):
            raise InputError(f"{name} must be from 1e-30 to 1e30, got {size:g}")
    return number


def add_gaussian_noise(key: jax.Array, value: Any, std: ArrayLike) -> Any:
    """Add independent N(0, std²) noise to every entry of a pytree.

    With `fresh_key()` the noise is an exact discrete Gaussian on a fine grid, which is at least as
    private. With a seeded key it is drawn in floating point.

    Give it the private value itself: noise that is drawn on zeros and added afterwards leaks. For
    a sum of records, use `noisy_sum`.

    Args:
        key: A JAX key, used once.
        value: Any pytree of arrays.
        std: The standard deviation, as from `calibrate`. It must broadcast with each leaf.

    Returns:
        The noisy pytree, in float32 or wider.

    Raises:
        InputError: If a fresh key has noised another value, or a result is too large to hold its
            noise: over 2²⁴·std in float32. Your own jitted function gives NaN instead.
    """
    return _add(discrete_noise.GAUSSIAN, key, value, "std", std, refuse=True)


def add_laplace_noise(key: jax.Array, value: Any, scale: ArrayLike) -> Any:
    """Add independent Laplace noise, of density ∝ exp(−|z|/scale), to every entry of a pytree.

    With `fresh_key()` the noise is an exact discrete Laplace on a fine grid, which is at least as
    private. With a seeded key it is drawn in floating point.

    Args:
        key: A JAX key, used once.
        value: Any pytree of arrays.
        scale: The L1 sensitivity over ε. It must broadcast with each leaf.

    Returns:
        The noisy pytree, in float32 or wider.

    Raises:
        InputError: As `add_gaussian_noise` does.
    """
    return _add(discrete_noise.LAPLACE, key, value, "scale", scale, refuse=True)


def noisy_sums(key: jax.Array, value: Any, std: ArrayLike) -> Any:
    """Add Gaussian noise to our own sums at any ε: they may be rounded once the noise is in."""
    return _add(discrete_noise.GAUSSIAN, key, value, "std", std, refuse=False)


def draws(key: jax.Array, uses: tuple[int, ...], size: int, dtype: DTypeLike) -> jax.Array:
    """Return a draw for each use of `with_noise` on `size` numbers: a strong key, or normals."""
    if secure_keys.is_strong(key):
        return jax.random.split(key, uses)
    return standard_normal(key, (*uses, size), dtype)


def with_noise(total: Parts, draw: jax.Array, scale: ArrayLike) -> jax.Array:
    """Add exact Gaussian noise if `draw` is a strong key, and else `draw`, which has unit scale."""
    if not secure_keys.is_strong(draw):
        # The noise meets the small part first. What rounds after that is free.
        return snap(sum(total[1:-1], total[0]) + (total[-1] + scale * draw), scale)
    return with_exact_noise(discrete_noise.GAUSSIAN, draw, total, scale)


def with_gaussian_noise(key: jax.Array, total: Parts, std: ArrayLike) -> jax.Array:
    """Return the sum of the parts with Gaussian noise, which goes in before they are rounded."""
    if secure_keys.is_strong(key):
        return with_noise(total, key, std)
    return with_noise(total, standard_normal(key, total[-1].shape, total[-1].dtype), std)


def with_exact_noise(
    law: discrete_noise.Law,
    key: jax.Array,
    total: Parts,
    scale: ArrayLike,
    most: ArrayLike | None = None,
) -> jax.Array:
    """Add exact noise, with a strong key.

    The noise's grid shows its scale. So a scale that depends on private data needs a public upper
    limit, `most`, which then sets the grid.
    """
    scale = jnp.asarray(scale, total[-1].dtype)
    # The limit is then 2²⁸ steps, which leaves room for a scale far below it.
    grid = scale if most is None else jnp.asarray(most, scale.dtype) / 256
    return _exact(law, key, [total], [scale], [grid], refuse=False)[0]


def _add(
    law: discrete_noise.Law, key: jax.Array, value: Any, name: str, scale: ArrayLike, refuse: bool
) -> Any:
    """Add noise to each leaf. With `refuse`, a result that is too large to hold it is an error."""
    given, tree = jax.tree.flatten(value)
    if secure_keys.is_strong(key):
        check_key(key)
        scales = [_scale(name, scale, as_float(leaf, "value")) for leaf in given]
        parts = list(map(_parts, given))
        return jax.tree.unflatten(tree, _exact(law, key, parts, scales, scales, refuse))
    with using(key):
        keys = jax.random.split(key, len(given))
    standard, leaves = standard_normal if law is discrete_noise.GAUSSIAN else standard_laplace, []
    for leaf_key, leaf in zip(keys, (as_float(leaf, "value") for leaf in given), strict=True):
        size = _scale(name, scale, leaf)
        noisy = snap(leaf + size * standard(leaf_key, leaf.shape, leaf.dtype), size)
        leaves.append(_held(noisy, size) if refuse else noisy)
    return jax.tree.unflatten(tree, leaves)


def _scale(name: str, scale: ArrayLike, leaf: jax.Array) -> jax.Array:
    """Return the noise's scale in the leaf's dtype, and refuse one that would round to zero."""
    cast, least = as_scale(name, scale, leaf), float(jnp.finfo(leaf.dtype).tiny)
    if all(map(is_known, jax.tree.leaves(scale))):
        size = np.abs(np.asarray(scale, float))
        if ((size > 0) & (size < least)).any():
            raise InputError(f"{name} is too small for {leaf.dtype}; rescale the value")
    return cast


def _held(noisy: Any, scale: Any) -> Any:
    """Refuse a result whose neighbouring floats are further apart than its noise is wide."""
    lost = (scale != 0) & (abs(noisy) * (jnp.finfo(noisy.dtype).eps / 2) > abs(scale))
    if not is_known(lost):
        return jnp.where(lost, jnp.nan, noisy)
    if lost.any():
        wider = ", or turn on jax_enable_x64 and use float64" if noisy.dtype == np.float32 else ""
        secure_keys.refuse(
            f"value is too large for {noisy.dtype} to hold noise of this scale; "
            f"subtract a public offset first{wider}"
        )
        return np.where(lost, np.nan, noisy)
    return noisy


def _parts(leaf: ArrayLike) -> tuple[Any, ...]:
    """Return arrays that add up to `leaf`, and that reach the host unrounded when x64 is off."""
    array = as_array("value", leaf)
    if isinstance(array, jax.Array) or jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return (array,)
    rest, parts = array.astype(float), []
    with np.errstate(over="ignore", invalid="ignore"):
        for _ in range(3):
            parts.append(rest.astype(np.float32))
            rest = np.where(np.isfinite(parts[-1]), rest - parts[-1], 0)
    return tuple(parts)


def _exact(
    law: discrete_noise.Law,
    key: jax.Array,
    values: list[Parts],
    scales: list[jax.Array],
    grids: list[jax.Array],
    refuse: bool,
) -> list[jax.Array]:
    """Noise each value on the host. A result has the dtype of its scale."""
    full = [
        jnp.broadcast_arrays(scale, grid, *parts)
        for scale, grid, parts in zip(scales, grids, values, strict=True)
    ]
    like = [jax.ShapeDtypeStruct(each[0].shape, each[0].dtype) for each in full]
    words = jax.random.key_data(key)
    site = audit_keys.call_site()
    results = secure_keys.on_host(_on_host, like, words, full, law=law, refuse=refuse, site=site)
    return [
        mark_exact(noisy, key, grid, *parts)
        for noisy, grid, parts in zip(results, grids, values, strict=True)
    ]


def _on_host(
    words: np.ndarray,
    leaves: list[list[np.ndarray]],
    law: discrete_noise.Law,
    refuse: bool,
    site: str,
) -> list[np.ndarray]:
    """Draw the noisy values in NumPy. A leaf is its scale, its grid, and then its parts."""
    scales = [leaf[0] for leaf in leaves]
    values = [np.sum(leaf[2:], axis=0, dtype=float) for leaf in leaves]
    seeds, results = secure_keys.claim(words, [*values, *scales], law.name), []
    for number, (value, (scale, grid, *_)) in enumerate(zip(values, leaves, strict=True)):
        own = [secure_keys.stream(seed, ("leaf", number), 32) for seed in seeds]
        rows = (len(own), value.size // max(len(own), 1))
        value, wide_scale, grid = (np.asarray(x, float).reshape(rows) for x in (value, scale, grid))
        noisy = discrete_noise.add(law, own, value, wide_scale, grid, site)
        with np.errstate(over="ignore"):
            noisy = noisy.reshape(scale.shape).astype(scale.dtype)
        noisy[np.reshape(list(map(secure_keys.is_refused, seeds)), words.shape[:-1]) > 0] = np.nan
        results.append(_held(noisy, scale) if refuse else noisy)
    return results


def snap(noisy: jax.Array, scale: ArrayLike) -> jax.Array:
    """Round to a public grid far below the noise's scale: 2⁻¹² of it in float32.

    Floats are denser near zero, so a sum's last bits would show how large its exact part was.
    """
    scale = jnp.asarray(scale, noisy.dtype)
    step = grid_step(scale, jnp.finfo(noisy.dtype).nmant // 2 + 2)
    rounded = jnp.round(noisy * inverse_of_power(step)) * step
    return jnp.where((step > 0) & jnp.isfinite(rounded), rounded, noisy)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _exponential_and_uniform(
    key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike, tail_bits: int, apart: bool
) -> tuple[jax.Array, jax.Array]:
    """Draw E = −ln U. Whenever U < 2^−k, add k·ln 2 and draw again, as E has no memory.

    The first round's bits also give a uniform. With `apart`, they serve that alone. One loop for
    both halves the time to compile a normal.
    """
    kind = jnp.finfo(dtype)
    word = jnp.dtype(f"uint{kind.bits}")
    edge = word.type(2 ** (kind.bits - tail_bits))

    def draw(state: tuple[Any, ...]) -> tuple[Any, ...]:
        key, done, first, bits, tails = state
        key, now = jax.random.split(key)
        new, in_tail = jax.random.bits(now, bits.shape, word), bits < edge
        bits = jnp.where(in_tail & (done >= apart), new, bits)
        return key, done + 1, jnp.where(done == 0, new, first), bits, tails + in_tail

    zeros = jnp.zeros(math.prod(shape), word)  # a CPU's compiler would unroll a short last axis
    start: tuple[Any, ...] = (key, 0, zeros, zeros, jnp.full_like(zeros, -1 - apart, dtype))
    *_, first, bits, tails = jax.lax.while_loop(lambda state: (state[3] < edge).any(), draw, start)
    size = tails * (tail_bits * math.log(2)) - jnp.log((bits.astype(dtype) + 0.5) * 2.0**-kind.bits)
    uniform = (first >> (kind.bits - kind.nmant)).astype(dtype) * 2.0**-kind.nmant
    return size.reshape(shape), uniform.reshape(shape)


def exponential(
    key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike, tail_bits: int = _TAIL_BITS
) -> jax.Array:
    """Draw exponential variables of mean 1, whose tail has no end."""
    return _exponential_and_uniform(key, shape, dtype, tail_bits, False)[0]


def standard_normal(
    key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike, tail_bits: int = _TAIL_BITS
) -> jax.Array:
    """Draw standard normals, as √(2E)·cos θ."""
    size, turn = _exponential_and_uniform(key, shape, dtype, tail_bits, True)
    return jnp.sqrt(2 * size) * jnp.cos(turn * math.pi)


def standard_laplace(
    key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike, tail_bits: int = _TAIL_BITS
) -> jax.Array:
    """Draw Laplace noise of scale 1, as ±E."""
    size_key, sign_key = jax.random.split(key)
    sign = jax.random.rademacher(sign_key, shape, dtype)
    return sign * exponential(size_key, shape, dtype, tail_bits)


def truncated_laplace(
    key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike, cut: ArrayLike
) -> jax.Array:
    """Draw Laplace noise within ±cut. An exponential modulo `cut` is one truncated there."""
    return jnp.fmod(standard_laplace(key, shape, dtype), jnp.asarray(cut, dtype))
