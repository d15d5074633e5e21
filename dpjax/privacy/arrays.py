"""Checking keys and arrays, and the floating-point rules that guarantees rest on.

The checks read only types and shapes, so under jit they run once, while tracing. Their errors name
the argument and never show its values. NumPy's and JAX's own errors may quote the data, so those
are never chained.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from dpjax.errors import InputError
from dpjax.pytrees import is_known

# GPUs and TPUs round a product's inputs by default, which could push a record past its bound.
matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def check_key(key: object) -> None:
    """Refuse all but one JAX key, typed or raw."""
    try:
        jax.eval_shape(jax.random.split, key)
    except (TypeError, ValueError):
        raise InputError(
            "key must be one JAX key, such as privacy.fresh_key() or privacy.seeded_key(0), "
            f"got {_described(key)}"
        ) from None


@contextlib.contextmanager
def using(key: object, data: object = None) -> Iterator[None]:
    """Turn a failure in the block into an error about a wrong key, or data that is not numbers.

    It does not check beforehand: a method that draws no noise takes None, and a user's may take a
    NumPy seed.
    """
    try:
        yield
    except InputError:
        raise
    except (TypeError, ValueError, AttributeError):
        check_key(key)
        for leaf in jax.tree.leaves(data):
            as_array("data", leaf)
        raise


def as_array(name: str, value: Any) -> Any:
    """Return `value` as an array of numbers. A NumPy array stays one, and is not rounded."""
    if isinstance(value, jax.Array):
        return value
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            return jnp.asarray(value)
        array = value if isinstance(value, np.ndarray) else np.asarray(value)
        if array.dtype == object:
            array = np.asarray(array.tolist())
        if array.dtype.kind not in "OSUTMm":
            return array
    raise InputError(f"{name} must be a rectangular array of numbers, got {_described(value)}")


def as_scale(name: str, value: ArrayLike, x: jax.Array) -> jax.Array:
    """Return a bound or a noise scale for `x`, in its dtype. One that is traced goes unchecked."""
    try:
        scale = jnp.asarray(value, x.dtype)
        np.broadcast_shapes(scale.shape, x.shape)
    except (TypeError, ValueError):
        scale = None
    if scale is None:
        raise InputError(
            f"{name} must be a number, or broadcast with shape {x.shape}, got {_described(value)}"
        )
    if all(map(is_known, jax.tree.leaves(value))) and not (np.asarray(value, float) >= 0).all():
        raise InputError(f"{name} must be at least 0, and not NaN")
    return scale


def as_pair(data: Any, form: str, *, or_more: bool = False) -> Any:
    """Return a mechanism's data, after checking that it has the two parts that `form` names."""
    size = len(data) if isinstance(data, Sized) and getattr(data, "ndim", None) != 0 else 0
    if size < 2 or (size > 2 and not or_more):
        raise InputError(f"data must be {form}, got {_described(data)}")
    return data


class Sizes(dict[str, int]):
    """The lengths of named axes. The first array that has an axis sets it for the others.

    >>> sizes = Sizes(D=2)
    >>> K = sizes.check("K", [[0.0, 1.0]], "N D")
    >>> sizes.check("V", [[0.0], [1.0]], "N Dv")
    Traceback (most recent call last):
    dpjax.errors.InputError: V must have shape (1, Dv) for (N, Dv), got (2, 1)
    """

    def check(self, name: str, value: Any, axes: str, *, allow_empty: bool = False) -> Any:
        """Return `value` as an array with these axes. A leading "..." stands for any more."""
        array, names = as_array(name, value), axes.split()
        try:
            chex.assert_shape(array, [... if axis == "..." else self.get(axis) for axis in names])
            last = [axis for axis in names if axis != "..."]
            found = dict(zip(last, array.shape[array.ndim - len(last) :], strict=True))
        except (AssertionError, ValueError):
            found = None
        # Guarantees rest on the known sizes, so they hold after `chex.disable_asserts()` too.
        if found is None or found | self != self | found:
            known, general = _shown([self.get(axis, axis) for axis in names]), _shown(names)
            wanted = known if known == general else f"{known} for {general}"
            raise InputError(f"{name} must have shape {wanted}, got {array.shape}")
        if not (array.size or allow_empty):
            raise InputError(f"{name} is empty: its shape is {array.shape}")
        self.update(found)
        return array


def _shown(axes: Sequence[int | str]) -> str:
    return str(tuple(axes)).replace("'", "")


def _described(value: object) -> str:
    """Describe a value by its type and shape, and never by its content."""
    if isinstance(value, (jax.Array, np.ndarray)):
        return f"an array of {value.dtype} with shape {value.shape}"
    return type(value).__name__


def as_float(value: ArrayLike, name: str = "data") -> jax.Array:
    """Return `value` as an array of float32 or wider. Errors call it `name`."""
    value = as_array(name, value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        value = np.asarray(value, float)  # JAX would wrap a 64-bit integer round to 32 bits
    array = jnp.asarray(value)
    if jnp.iscomplexobj(array):
        raise InputError(f"{name} is complex, and complex numbers are not supported")
    wide = array.dtype == jnp.float64 or jnp.issubdtype(array.dtype, jnp.integer)
    return array.astype(float if wide else jnp.float32)  # `float` is as wide as x64 allows


def norm_margin(size: int, dtype: DTypeLike) -> float:
    """Return a factor just under 1 that covers the worst rounding in a norm of `size` numbers."""
    # In units of eps: the sum of squares costs size/4 after its root. A GPU's root and division
    # are each off by up to 2, and `clip_norm` takes one root. It divides by the length, and by a
    # scale, perhaps differently for two readers, and `noisy_sum` divides by a step: 10 in all.
    # Four products and casts cost a half each, and one more unit covers errors of errors.
    return 1 / (1 + (size / 4 + 13) * float(jnp.finfo(dtype).eps))
