"""A trained head: using it, saving it and loading it."""

import dataclasses
import os

import jax
import jax.numpy as jnp

from dpjax.errors import InputError
from dpjax.noisyhead.prompts import Features, Prompts, apply, featurize
from dpjax.noisyhead.scaling import Columns
from dpjax.privacy import Guarantee
from dpjax.privacy.storage import read_release, write_release
from dpjax.pytrees import static_field

_FAMILY = "noisyhead"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    """The release. Under a guarantee, all of it may be published.

    Attributes:
        gamma: Γ, of shape (D, D).
        gram: The noisy ZᵀZ/N, from the method `moments` only.
        cross: The noisy Zᵀy/N, likewise.
        guarantee: None if the head is not private.
        columns: The names and bounds of the table that it was fitted on, if any.
    """

    gamma: jax.Array
    gram: jax.Array | None = None
    cross: jax.Array | None = None
    guarantee: Guarantee | None = static_field(None)
    columns: Columns | None = static_field(None)


def predict(head: Head, prompts: Prompts | Features) -> jax.Array:
    """The head's answer ⟨Γ, Z⟩ to each prompt's query. These prompts are not protected."""
    if head.columns is not None:
        raise InputError("this head was fitted on a table and scales its input; use predict_table")
    features = featurize(prompts)
    if head.gamma.shape != 2 * features.query.shape[1:]:
        raise InputError(
            f"the head is {head.gamma.shape}, but the prompts have D={features.query.shape[1]}"
        )
    return apply(head.gamma, features)


def save(path: str | os.PathLike[str], head: Head) -> None:
    """Write a private head and its guarantee to a new safetensors file."""
    arrays = {"gamma": head.gamma, "gram": head.gram, "cross": head.cross}
    present = {name: array for name, array in arrays.items() if array is not None}
    if head.gamma.ndim != 2:
        raise InputError("these are several draws, and the guarantee covers one; save one head")
    columns = head.columns and dataclasses.asdict(head.columns)
    write_release(path, _FAMILY, present, head.guarantee, {"columns": columns})


def load(path: str | os.PathLike[str]) -> Head:
    """The head that `save` or `dpjax release noisyhead` wrote."""
    arrays, guarantee, public = read_release(path, _FAMILY)
    try:
        columns = public["columns"] and Columns.from_json(public["columns"])
        tensors = {name: jnp.asarray(array) for name, array in arrays.items()}
        return Head(**tensors, guarantee=guarantee, columns=columns)
    except (KeyError, TypeError):
        raise InputError(f"{path} is damaged: it does not hold a head") from None
