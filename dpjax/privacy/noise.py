"""Adding privacy noise: exact on the host for a strong key, and in floats for a seeded one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from dpjax.errors import InputError
from dpjax.privacy import audit_keys, discrete, strong
from dpjax.privacy.checks import as_array, as_scale, check_key, using
from dpjax.privacy.floats import snap, standard_laplace, standard_normal
from dpjax.privacy.flow import mark_exact
from dpjax.privacy.precision import as_float
from dpjax.pytrees import is_known

Parts = tuple[jax.Array, ...]  # floats that add up to a value, the smallest last

_IN_FLOATS: dict[discrete.Law, Callable[..., jax.Array]] = {
    discrete.GAUSSIAN: standard_normal,
    discrete.LAPLACE: standard_laplace,
}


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
            noise: over 2²⁴·std in float32. Under jit, a seeded key gives NaN there.
    """
    return _add(discrete.GAUSSIAN, key, value, "std", std, refuse=True)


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
    return _add(discrete.LAPLACE, key, value, "scale", scale, refuse=True)


def noisy_sums(key: jax.Array, value: Any, std: ArrayLike) -> Any:
    """`add_gaussian_noise` at any ε, for our own sums: they are rounded once the noise is in."""
    return _add(discrete.GAUSSIAN, key, value, "std", std, refuse=False)


def draws(key: jax.Array, uses: tuple[int, ...], size: int, dtype: DTypeLike) -> jax.Array:
    """For each of many uses of `with_noise` on `size` numbers, a strong key or its normals."""
    if strong.is_strong(key):
        return jax.random.split(key, uses)
    return standard_normal(key, (*uses, size), dtype)


def with_noise(total: Parts, draw: jax.Array, scale: ArrayLike) -> jax.Array:
    """Add exact Gaussian noise if `draw` is a strong key, and else `draw`, which has unit scale."""
    if not strong.is_strong(draw):
        # The noise meets the small part first. What rounds after that is free.
        return snap(sum(total[1:-1], total[0]) + (total[-1] + scale * draw), scale)
    return with_exact_noise(discrete.GAUSSIAN, draw, total, scale)


def with_gaussian_noise(key: jax.Array, total: Parts, std: ArrayLike) -> jax.Array:
    if strong.is_strong(key):
        return with_noise(total, key, std)
    return with_noise(total, standard_normal(key, total[-1].shape, total[-1].dtype), std)


def with_exact_noise(
    law: discrete.Law, key: jax.Array, total: Parts, scale: ArrayLike, most: ArrayLike | None = None
) -> jax.Array:
    """Add exact noise, with a strong key.

    The noise's grid shows its scale. So a scale that depends on private data needs a public upper
    limit, `most`, which then sets the grid.
    """
    scale = jnp.asarray(scale, total[-1].dtype)
    # The sampler takes up to 2²⁸ steps, which leaves room for a scale far below the limit.
    grid = scale if most is None else jnp.asarray(most, scale.dtype) / 256
    return _exact(law, key, [total], [scale], [grid], refuse=False)[0]


def _add(
    law: discrete.Law, key: jax.Array, value: Any, name: str, scale: ArrayLike, refuse: bool
) -> Any:
    given, tree = jax.tree.flatten(value)
    if strong.is_strong(key):
        check_key(key)
        scales = [_scale(name, scale, as_float(leaf, "value")) for leaf in given]
        parts = list(map(_parts, given))
        return jax.tree.unflatten(tree, _exact(law, key, parts, scales, scales, refuse))
    with using(key):
        keys = jax.random.split(key, len(given))
    leaves = []
    for leaf_key, leaf in zip(keys, (as_float(leaf, "value") for leaf in given), strict=True):
        size = _scale(name, scale, leaf)
        noisy = snap(leaf + size * _IN_FLOATS[law](leaf_key, leaf.shape, leaf.dtype), size)
        leaves.append(_held(noisy, size) if refuse else noisy)
    return jax.tree.unflatten(tree, leaves)


def _scale(name: str, scale: ArrayLike, leaf: jax.Array) -> jax.Array:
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
        raise InputError(
            f"value is too large for {noisy.dtype} to hold noise of this scale; "
            f"subtract a public offset first{wider}"
        )
    return noisy


def _parts(leaf: Any) -> tuple[Any, ...]:
    """Arrays that add up to `leaf`, and that reach the host unrounded when x64 is off."""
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
    law: discrete.Law,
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
    results = strong.on_host(_on_host, like, words, full, law=law, refuse=refuse, site=site)
    return [
        mark_exact(noisy, key, grid, *parts)
        for noisy, grid, parts in zip(results, grids, values, strict=True)
    ]


def _on_host(
    words: np.ndarray, leaves: list[list[np.ndarray]], law: discrete.Law, refuse: bool, site: str
) -> list[np.ndarray]:
    scales = [leaf[0] for leaf in leaves]
    values = [np.sum(leaf[2:], axis=0, dtype=float) for leaf in leaves]
    seeds, results = strong.claim(words, [*values, *scales], law.name), []
    for number, (value, (scale, grid, *_)) in enumerate(zip(values, leaves, strict=True)):
        own = [strong.stream(seed, ("leaf", number), 32) for seed in seeds]
        rows = (len(own), value.size // max(len(own), 1))
        value, wide_scale, grid = (np.asarray(x, float).reshape(rows) for x in (value, scale, grid))
        noisy = discrete.add(law, own, value, wide_scale, grid, site)
        with np.errstate(over="ignore"):
            noisy = noisy.reshape(scale.shape).astype(scale.dtype)
        results.append(_held(noisy, scale) if refuse else noisy)
    return results
