"""Saving and loading a retrieval."""

import os
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError
from dpjax.memory.plan import Retrieval
from dpjax.privacy.own import OwnRelease, read_own, write_own
from dpjax.privacy.storage import read_release, write_release

_FAMILY = "memory"
_ARRAYS = ("trajectory", "r", "sums", "counts", "std")


def save(path: str | os.PathLike[str], retrieval: Retrieval | OwnRelease) -> None:
    """Write a private retrieval and its guarantee to a new safetensors file.

    Args:
        path: Where to write. An existing file is never replaced.
        retrieval: One retrieval, with a guarantee.

    Raises:
        InputError: If the retrieval has no guarantee, or holds several draws from vmap.
    """
    if isinstance(retrieval, OwnRelease):
        return write_own(path, _FAMILY, retrieval)
    if not isinstance(retrieval, Retrieval):
        raise InputError(f"only a retrieval can be saved, got {type(retrieval).__name__}")
    if retrieval.trajectory.ndim != 3:
        raise InputError("these are several draws, and the guarantee covers one; save one release")
    arrays = {name: x for name in _ARRAYS if (x := getattr(retrieval, name)) is not None}
    write_release(path, _FAMILY, arrays, retrieval, {"method": retrieval.method})


def load(path: str | os.PathLike[str], *, into: Callable[..., Any] | None = None) -> Any:
    """Read the retrieval that `save` or `dpjax release memory` wrote.

    Args:
        path: The safetensors file.
        into: Only for a release of your own type: that type, or a function that takes the saved
            arrays by name.

    Returns:
        The `Retrieval` with its guarantee, or an `OwnRelease` if `into` is given.
    """
    arrays, stamp, public = read_release(path, _FAMILY)
    try:
        if (own := read_own(path, into, arrays, stamp, public)) is not None:
            return own
        tensors: dict[str, Any] = dict(arrays)
        if arrays["trajectory"].dtype != np.float64:  # which JAX would round to float32
            tensors = {name: jnp.asarray(array) for name, array in arrays.items()}
        return Retrieval(**tensors, method=public["method"], **stamp)
    except (KeyError, TypeError):
        raise InputError(f"{path} is damaged: it does not hold a retrieval") from None
