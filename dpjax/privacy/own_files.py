"""Loading a release that no family made, such as a model from `privacy.dpsgd`."""

import dataclasses
import os
from typing import Any, NoReturn

import jax
import numpy as np

from dpjax.errors import InputError
from dpjax.privacy import release
from dpjax.privacy.release import NO_FAMILY, OwnRelease, is_flax_model, place_name, saved_part


def load(path: str | os.PathLike[str], *, like: Any) -> OwnRelease:
    """Read a release of `privacy.dpsgd`, or any other `OwnRelease` that no family made.

    Args:
        path: The file that `privacy.save` wrote.
        like: A pytree or a Flax NNX model of the same build, such as the one that the training
            started from. It is not changed.

    Returns:
        The release, with its guarantee. Its `value` is a copy of `like` with the file's arrays.

    Raises:
        InputError: If the names or shapes of the file's arrays are not those of `like`.
    """
    loaded: OwnRelease = release.load(path, NO_FAMILY, _no_type_of_ours, into=dict)
    leaves, tree = jax.tree.flatten_with_path(saved_part(like))
    wanted = {place_name(place): np.shape(leaf) for place, leaf in leaves}
    found = {name: array.shape for name, array in loaded.value.items()}
    for name in sorted(wanted | found):
        if wanted.get(name) != found.get(name):
            raise InputError(
                f"{path} is of another build than like=: the array {name!r} is "
                f"{found.get(name, 'missing')} in the file, and {wanted.get(name, 'missing')} there"
            )
    value = jax.tree.unflatten(tree, [loaded.value[name] for name in wanted])
    return dataclasses.replace(loaded, value=_filled(like, value) if is_flax_model(like) else value)


def _filled(model: Any, arrays: dict[Any, Any]) -> Any:
    """Return a copy of a Flax model with these values for its variables."""
    from flax import nnx

    graph, state, *streams = nnx.split(nnx.clone(model), nnx.Not(nnx.RngState), ...)
    nnx.replace_by_pure_dict(state, arrays)
    return nnx.merge(graph, state, *streams)


def _no_type_of_ours(*_: object) -> NoReturn:
    raise KeyError("own")  # which is reported as a damaged file
