"""The family's methods by name, and the calls that fit a model, use it and load it."""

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
from dpjax.noisyhead.baselines import dpsgd, least_squares, ridge, zero
from dpjax.noisyhead.gradient_descent import noisyhead, published
from dpjax.noisyhead.least_squares import scalar, shrunk
from dpjax.noisyhead.problem import Problem, neighbours
from dpjax.noisyhead.prompts import (
    Features,
    Head,
    Prompts,
    check_prompts,
    featurize_keeping,
    retry_with_more_detail,
)
from dpjax.noisyhead.scaling import Columns
from dpjax.noisyhead.shared_slope import Mixed, mixed, pooled
from dpjax.noisyhead.training import is_module, restore_model
from dpjax.noisyhead.transformer import Transformer, transformer
from dpjax.privacy import Family, Mechanism, Method
from dpjax.privacy.mechanism import make_release
from dpjax.privacy.release import Arrays, Facts, OwnRelease, Release, on_device, required_attribute
from dpjax.privacy.release import load as load_release
from dpjax.privacy.sampling import ADD_REMOVE
from dpjax.pytrees import is_known

_PRIVATE = (shrunk, noisyhead, transformer, mixed, scalar, pooled, dpsgd, published)

FAMILY = Family(
    name="noisyhead",
    problem=Problem,
    methods={each.__name__: each for each in (*_PRIVATE, ridge, least_squares, zero)},
    neighbours=neighbours,
)
"""Its problem, methods and hardest neighbours."""

log = logging.getLogger("dpjax")


_KINDS: dict[str, Callable[..., Release]] = {
    "head": Head,
    "mixed": Mixed,
    "transformer": Transformer,
}


def mechanism(
    method: str | Method = "shrunk",
    *,
    N: int,
    L: int | None,
    D: int,
    epsilon: float,
    delta: float,
    unit: str = "prompt",
    **options: Any,
) -> Mechanism:
    """Set up private training of a head, from public values alone.

    The guarantee protects one prompt, with its examples, query and target (arXiv 2504.16000). The
    prompts must have this N and D. L only chooses defaults; the guarantee holds at any length.
    Options left out or None are derived, and one that the method does not have is an error.

    Args:
        method: A name in `FAMILY.methods`, `module:attr`, or a function of your own.
        N: The number of prompts.
        L: Their length, or None if that is not public.
        D: Their dimension.
        epsilon: The budget. `inf` means no noise and no guarantee.
        delta: Between 0 and 1.
        unit: What the guarantee calls one prompt.
        **options: `lam` (λ), `T`, `label_bound` (C), `feature_bound` (G), `radius` (R),
            `step_size` (η), `step_factor` (f), `residual_bound`, `gradient_bound`, and for
            `transformer` also `layers`, `heads`, `attention`, `batch_size` and `adjacency`.

    Returns:
        A mechanism: call it with a key and prompts to get a `Head`. Its `guarantee` is None for a
        method that is not private, such as `ridge`.

    Examples:
        >>> from dpjax import noisyhead
        >>> train = noisyhead.mechanism("dpsgd", N=1000, L=10, D=2, epsilon=1, delta=1e-5, T=20)
        >>> print(train.settings["T"], train.guarantee)
        20 (epsilon=1, delta=1e-05)-DP per prompt, replace-one
    """
    problem = Problem(N=N, L=L, D=D, epsilon=epsilon, delta=delta, unit=unit)
    return dataclasses.replace(FAMILY.build(method, problem, **options), N=N)


def fit(
    key: jax.Array,
    prompts: Prompts | Features,
    *,
    epsilon: float,
    delta: float,
    method: str | Method = "shrunk",
    L: int | None = None,
    N: int | None = None,
    **options: Any,
) -> Head:
    """Train a linear attention head, or another method's model, on private prompts.

    It builds `mechanism` for the prompts' sizes, which are public, and calls it once. Under jit,
    every argument but the key and the prompts is static.

    Args:
        key: `dpjax.privacy.fresh_key()`, for a head that will be published.
        prompts: N prompts in D dimensions, with their targets.
        epsilon: The budget, for one prompt. `inf` means no noise and no guarantee.
        delta: Between 0 and 1.
        method: As for `mechanism`.
        L: The public length; by default the prompts' own. Prompts with a mask have none unless
            it is given here.
        N: Only with `adjacency="add_remove"`, which hides their number: a public estimate of it.
        **options: As for `mechanism`.

    Returns:
        The head, with its guarantee. A release of your own type comes in an `OwnRelease`.

    Examples:
        Each prompt's labels are y = w·x, for a w of its own.

        >>> import numpy as np
        >>> from dpjax import noisyhead, privacy
        >>> rng = np.random.default_rng(0)
        >>> x = rng.choice([-1.0, 1.0], (2000, 5, 1))
        >>> y = rng.normal(size=(2000, 1)) * x[..., 0]
        >>> prompts = noisyhead.Prompts(x[:, 1:], y[:, 1:], query=x[:, 0], target=y[:, 0])
        >>> head = noisyhead.fit(privacy.seeded_key(0), prompts, epsilon=1, delta=1e-5)
        >>> print(head.guarantee)
        (epsilon=1, delta=1e-05)-DP per prompt, replace-one
        >>> abs(head.gamma.item() - 1) < 0.1  # the best head here is Γ = 1
        True
    """
    prompts, (size, length, D) = check_prompts(prompts)
    if not (N or size) * D:
        raise InputError(f"prompts is empty: it has N={size} and D={D}")
    L = length if L is None else L
    built = mechanism(
        method, N=size if N is None else N, L=L, D=D, epsilon=epsilon, delta=delta, **options
    )
    check_public_size(built, N, size)
    return make_release(built, key, prompts, FAMILY.name)


def check_public_size(built: Mechanism, given: int | None, size: int) -> None:
    """Refuse an N that does not fit the adjacency: under add_remove, the true N is private."""
    if built.guarantee and built.guarantee.adjacency == ADD_REMOVE:
        if given is None:
            raise InputError("add_remove hides how many there are; give N, a public estimate")
    elif built.guarantee and given not in (None, size):
        raise InputError(f"N={given:,} is for adjacency=add_remove; the data has {size:,}")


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
    return retry_with_more_detail(
        lambda reads: predict_without_targets(head, featurize_keeping(prompts, reads))
    )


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


def predict_without_targets(release: Release, features: Features) -> jax.Array:
    """Return any release's answers. The targets are hidden, so no method can score by them."""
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
        into = functools.partial(restore_model, into)
    return load_release(path, Head.family, _restore, into=into, read_columns=Columns.from_json)


def _restore(arrays: Arrays, public: Facts) -> Release:
    """Return the model that a file holds. One that names no kind is a head."""
    model = {name: value for name, value in public.get("model", {}).items() if name != "format"}
    kind = _KINDS[model.pop("kind", "head")]
    return kind(**on_device(arrays), **model, columns=public.get("columns"))
