"""A trained head: using it, saving it and loading it."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError
from dpjax.noisyhead.detail import kept, with_enough
from dpjax.noisyhead.flax_model import is_module, restored
from dpjax.noisyhead.network import Transformer
from dpjax.noisyhead.prompts import Features, Prompts, apply, featurize
from dpjax.noisyhead.scaling import Columns
from dpjax.noisyhead.slopes import Mixed
from dpjax.privacy import Guarantee
from dpjax.privacy.mechanism import noise_field
from dpjax.privacy.own import OwnRelease, part, read_own, write_own
from dpjax.privacy.storage import read_release, write_release
from dpjax.pytrees import is_known, static_field

log = logging.getLogger("dpjax")

_FAMILY = "noisyhead"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    """A trained linear attention head. Under a guarantee, all of it may be published.

    Attributes:
        gamma: Its weights Γ, of shape (D, D).
        gram: The noisy ZᵀZ/N, (D², D²), only in a head that 0.1.0's `moments` saved.
        cross: The noisy Zᵀy/N, (D, D), likewise.
        guarantee: None if the head is not private.
        columns: The names and bounds of the table that it was fitted on, if any.
        noise: How its noise was made: "exact", "floating-point", "unstated" or "seeded".
    """

    gamma: jax.Array
    gram: jax.Array | None = None
    cross: jax.Array | None = None
    guarantee: Guarantee | None = static_field(None)
    columns: Columns | None = static_field(None)
    noise: str = noise_field()

    def predict(self, prompts: Prompts | Features) -> jax.Array:
        """Answer each prompt's query with ⟨Γ, Z⟩.

        Args:
            prompts: N prompts in the head's D dimensions. They are not protected.

        Returns:
            The answers, (N,).
        """
        features = featurize(prompts)
        if self.gamma.shape != 2 * features.query.shape[1:]:
            raise InputError(
                f"the head is {self.gamma.shape}, but the prompts have D={features.query.shape[1]}"
            )
        return apply(self.gamma, features)


_KINDS: dict[str, Any] = {"head": Head, "mixed": Mixed, "transformer": Transformer}
_FORMAT = 1  # of the last two
OURS = tuple(_KINDS.values())


def predict(head: Head | OwnRelease, prompts: Prompts | Features) -> jax.Array:
    """Predict the label of each prompt's query from that prompt's examples.

    A head answers ⟨Γ, Z⟩, with Z as in `featurize`. It costs the training prompts no more privacy.
    These prompts are not protected.

    Args:
        head: From `fit` or `load`. For one from `fit_table`, use `predict_table`.
        prompts: N prompts in the head's D dimensions. Their targets are not used.

    Returns:
        The answers, (N,).

    Examples:
        >>> import numpy as np
        >>> from dpjax import noisyhead
        >>> prompts = noisyhead.Prompts(x=[[[1.0], [-1.0]]], y=[[3.0, -3.0]], query=[[2.0]])
        >>> noisyhead.predict(noisyhead.Head(gamma=np.eye(1)), prompts).tolist()
        [6.0]
    """
    if getattr(head, "columns", None) is not None:
        raise InputError("this head was fitted on a table and scales its input; use predict_table")
    warn_if_empty(head)
    return with_enough(lambda reads: answers(head, kept(prompts, reads)))


def warn_if_empty(model: Head | Mixed | Transformer | OwnRelease) -> None:
    """Tell whoever uses a private model that all its weights are zero."""
    if not (isinstance(model, Head | Mixed) and model.guarantee):
        return
    weights = [model.gamma, model.slope] if isinstance(model, Mixed) else [model.gamma]
    if all(is_known(each) and not np.any(each) for each in weights):
        log.warning(
            "this model learnt nothing, as nothing in its data stood out from the noise; "
            "it always predicts %s",
            "each task's own mean" if model.columns else "zero",
        )


def answers(release: Any, features: Features) -> jax.Array:
    """From any release. It is not shown the targets, so no method can score by reading them."""
    hidden = dataclasses.replace(features, target=jnp.full_like(features.target, jnp.nan))
    predicted, wanted = part(release, "predict")(hidden), features.target.shape
    if jnp.shape(predicted) != wanted:
        raise InputError(f"predict must return shape {wanted}, got {jnp.shape(predicted)}")
    return predicted


def save(path: str | os.PathLike[str], head: Head | OwnRelease) -> None:
    """Write a private head and its guarantee to a new safetensors file.

    Args:
        path: Where to write. An existing file is never replaced.
        head: One head, with a guarantee.

    Raises:
        InputError: If the head has no guarantee, or holds several draws from vmap.
    """
    if not isinstance(head, (*OURS, OwnRelease)):
        raise InputError(f"only a head can be saved, got {type(head).__name__}")
    columns = head.columns and head.columns.as_json()
    if isinstance(head, OwnRelease):
        return write_own(path, _FAMILY, head, columns=columns)
    arrays = {place[0].name: array for place, array in jax.tree.leaves_with_path(head)}
    if jnp.ndim(head.values[0, 0] if isinstance(head, Transformer) else head.gamma) != 2:
        raise InputError("these are several draws, and the guarantee covers one; save one head")
    public: dict[str, Any] = {"columns": columns}
    if not isinstance(head, Head):
        static = {"attention": head.attention} if isinstance(head, Transformer) else {}
        public["model"] = {"format": _FORMAT, "kind": type(head).__name__.lower(), **static}
    write_release(path, _FAMILY, arrays, head, public)


def load(path: str | os.PathLike[str], *, into: Callable[..., Any] | None = None) -> Any:
    """Read the head that `save` or `dpjax release noisyhead` wrote.

    Args:
        path: The safetensors file.
        into: Only for a release of your own type: that type, or a function that takes the saved
            arrays by name. For a model from `train`, a Flax model of the same build.

    Returns:
        The `Head`, `Mixed` or `Transformer`, or an `OwnRelease` if `into` is given.
    """
    arrays, stamp, public = read_release(path, _FAMILY)
    if into is not None and is_module(into):
        into = functools.partial(restored, into)
    try:
        columns = public["columns"] and Columns.from_json(public["columns"])
        if (own := read_own(path, into, arrays, stamp, public)) is not None:
            return dataclasses.replace(own, columns=columns)
        tensors: dict[str, Any] = {name: jnp.asarray(array) for name, array in arrays.items()}
        static = dict(public.get("model", {}))
        if static.pop("format", _FORMAT) > _FORMAT:
            raise InputError(f"{path} has a newer format; upgrade dpjax")
        return _KINDS[static.pop("kind", "head")](**tensors, **static, **stamp, columns=columns)
    except (KeyError, TypeError):
        raise InputError(f"{path} is damaged: it does not hold a head") from None
