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
from dpjax.privacy.release import Arrays, Facts, OwnRelease, Release, on_device, required_attribute
from dpjax.privacy.release import load as load_release
from dpjax.pytrees import is_known, static_field

log = logging.getLogger("dpjax")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head(Release):
    """A trained linear attention head. Under a guarantee, all of it may be published.

    Attributes:
        gamma: Its weights Γ, of shape (D, D).
        gram: The noisy ZᵀZ/N, (D², D²), only in a head that 0.1.0's `moments` saved.
        cross: The noisy Zᵀy/N, (D, D), likewise.
        columns: The names and bounds of the table that it was fitted on, if any.
        guarantee: None if the head is not private.
        noise: How its noise was made: "exact", "floating-point", "unstated" or "seeded".
    """

    family = "noisyhead"

    gamma: jax.Array
    gram: jax.Array | None = None
    cross: jax.Array | None = None
    columns: Columns | None = static_field(None)

    @property
    def is_batch(self) -> bool:
        """Whether it holds several draws from vmap."""
        return jnp.ndim(self.gamma) != 2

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


_KINDS: dict[str, Callable[..., Release]] = {
    "head": Head,
    "mixed": Mixed,
    "transformer": Transformer,
}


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
    predicted, wanted = required_attribute(release, "predict")(hidden), features.target.shape
    if jnp.shape(predicted) != wanted:
        raise InputError(f"predict must return shape {wanted}, got {jnp.shape(predicted)}")
    return predicted


def load(path: str | os.PathLike[str], *, into: Callable[..., Any] | None = None) -> Any:
    """Read the head that `save` or `dpjax release noisyhead` wrote.

    Args:
        path: The safetensors file.
        into: Only for a release of your own type: that type, or a function that takes the saved
            arrays by name. For a model from `train`, a Flax model of the same build.

    Returns:
        The `Head`, `Mixed` or `Transformer`, or an `OwnRelease` if `into` is given.
    """
    if into is not None and is_module(into):
        into = functools.partial(restored, into)
    return load_release(path, Head.family, _restore, into=into, read_columns=Columns.from_json)


def _restore(arrays: Arrays, public: Facts) -> Release:
    """Return the model that a file holds. One that names no kind is a head."""
    model = {name: value for name, value in public.get("model", {}).items() if name != "format"}
    kind = _KINDS[model.pop("kind", "head")]
    return kind(**on_device(arrays), **model, columns=public.get("columns"))
