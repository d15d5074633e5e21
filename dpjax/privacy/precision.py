"""Floating-point rules that guarantees rest on."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from dpjax.errors import InputError

# GPUs and TPUs round a product's inputs by default, which could push a record past its bound.
matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def as_float(value: ArrayLike) -> jax.Array:
    """`value` as an array of float32 or wider."""
    array = jnp.asarray(value)
    if jnp.iscomplexobj(array):
        raise InputError("complex numbers are not supported")
    return array.astype(jnp.float64 if array.dtype == jnp.float64 else jnp.float32)


def norm_margin(size: int, dtype: DTypeLike) -> float:
    """A factor just under 1 that covers the worst rounding in a norm of `size` numbers."""
    return 1 / (1 + (size / 4 + 4) * float(jnp.finfo(dtype).eps))
