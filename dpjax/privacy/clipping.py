"""Clipping that bounds every input: NaN, infinite, huge and zero records too."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.errors import InputError
from dpjax.privacy.arrays import as_float, as_scale, norm_margin


def clip_value(x: ArrayLike, bound: ArrayLike) -> jax.Array:
    """Limit each entry of an array to ±bound.

    NaN becomes 0. The limit lies a rounding step inside `bound`, so that no entry passes it.

    Args:
        x: An array of any shape.
        bound: A number of at least 0, or an array of them that broadcasts with `x`.

    Returns:
        The clipped array, in float32 or wider.

    Examples:
        >>> from dpjax import privacy
        >>> clipped = privacy.clip_value([-5.0, 0.5, float("nan")], 1.0)
        >>> [round(x, 3) for x in clipped.tolist()]
        [-1.0, 0.5, 0.0]
    """
    x = as_float(x, "x")
    limit = as_scale("bound", bound, x) * (1 - jnp.finfo(x.dtype).eps)  # the cast may round up
    return jnp.clip(jnp.where(jnp.isnan(x), 0, x), -limit, limit)


def clip_norm(x: ArrayLike, bound: ArrayLike, axis: int | tuple[int, ...] | None = -1) -> jax.Array:
    """Shorten each vector whose L2 norm is above a bound.

    A vector x becomes x·min(1, bound/‖x‖), less a margin so that the bound holds with rounding
    included. A vector with a NaN or an infinity becomes zero.

    Args:
        x: An array of vectors, such as (N, D).
        bound: A number, or one for each vector, such as (N, 1).
        axis: The axis or axes that a vector lies along. None treats `x` as one vector.

    Returns:
        The clipped array, of the same shape, in float32 or wider.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> from dpjax import privacy
        >>> rows = np.array([[3.0, 4.0], [0.3, 0.4], [0.0, np.nan]])
        >>> np.array(jax.jit(privacy.clip_norm)(rows, 1.0), float).round(3).tolist()
        [[0.6, 0.8], [0.3, 0.4], [0.0, 0.0]]
    """
    x = as_float(x, "x")
    if axis is not None and not all(-x.ndim <= each < x.ndim for each in np.ravel(axis)):
        raise InputError(f"x of shape {x.shape} has no axis {axis}; axis=None clips it whole")
    direction, norm = polar(x, axis)
    limit = jnp.maximum(as_scale("bound", bound, x), 0)
    # A zero norm stands for a non-finite vector too, so that one takes its zero direction.
    inside = (norm > 0) & (norm <= limit * norm_margin(x.size // max(norm.size, 1), x.dtype))
    inside |= _largest(x, axis) == 0  # so that the gradient there is the identity
    return jnp.where(inside, x, direction * jnp.where(norm > 0, limit, 0))


def polar(x: jax.Array, axis: int | tuple[int, ...] | None = -1) -> tuple[jax.Array, jax.Array]:
    """Return each vector's direction, of norm at most 1, and its norm, which may overflow to inf.

    Both are zero for a vector that is not finite.
    """
    largest = _largest(x, axis)
    x = jnp.where(largest < jnp.inf, x, 0)
    # Rescale so that the squares neither overflow nor vanish. The scale's own limits keep its
    # reciprocal a normal number: compilers multiply by that, and processors flush subnormals.
    reach = 2.0 ** (jnp.finfo(x.dtype).maxexp - 28)
    scale = jnp.clip(largest, 1 / reach, reach)
    scaled = x / scale
    square = jnp.sum(scaled * scaled, axis, keepdims=True)
    length = jnp.sqrt(jnp.where(square > 0, square, 1))  # the root has no gradient at zero
    margin = norm_margin(x.size // max(length.size, 1), x.dtype)
    direction = scaled * jnp.where(square > 0, margin / length, 0)
    return direction, jnp.where(square > 0, length, 0) * scale


def _largest(x: jax.Array, axis: int | tuple[int, ...] | None) -> jax.Array:
    """Return the size of each vector's largest entry, in which NaN counts as infinite."""
    sizes = jnp.abs(jax.lax.stop_gradient(x))  # no direction or norm depends on it
    return jnp.where(jnp.isnan(x), jnp.inf, sizes).max(axis, keepdims=True, initial=0)
