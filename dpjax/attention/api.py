"""The family of methods, and the calls that make, read and load a release."""

import dataclasses
import logging
import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.attention.blocks import TooLarge
from dpjax.attention.causal import causal
from dpjax.attention.labels import (
    PRIVATE,
    label_numbers,
    labels_as_strings,
    public_label_set,
    release_label_set,
)
from dpjax.attention.per_query import per_query
from dpjax.attention.problem import Bound, Problem, Spec, checked_budget, neighbours, same_rows
from dpjax.attention.sketch import Sketch, sketch
from dpjax.attention.slots import Slots, centroids, slots
from dpjax.attention.trees import Trees, published, tree
from dpjax.errors import InputError
from dpjax.io.tables.matrix import from_python, usable_rows
from dpjax.privacy import Family, Guarantee, Mechanism, Method, OwnRelease, compose
from dpjax.privacy.accounting import check_sampling
from dpjax.privacy.arrays import Sizes, as_array, check_key
from dpjax.privacy.ledger import check_delta
from dpjax.privacy.mechanism import make_release
from dpjax.privacy.release import FLOATS, Arrays, Facts, Release, on_device, required_attribute
from dpjax.privacy.release import load as load_release
from dpjax.privacy.sampling import REPLACE
from dpjax.privacy.secure_keys import is_strong
from dpjax.pytrees import is_known

log = logging.getLogger("dpjax")

Summary = Sketch | Trees | Slots

FAMILY = Family(
    name="attention",
    problem=Problem,
    methods={
        "sketch": sketch,
        "per_query": per_query,
        "causal": causal,
        "tree": tree,
        "published": published,
        "slots": slots,
        "centroids": centroids,
    },
    neighbours=neighbours,
)
"""Its problem, methods and hardest neighbours."""


def mechanism(
    method: str | Method | None = None,
    *,
    D: int,
    Dv: int,
    epsilon: float,
    delta: float,
    keys: Bound = (0, 1),
    values: Bound = (-1, 1),
    queries: Bound | None = None,
    scale: float | None = None,
    group: int = 1,
    heads: int | None = None,
    labels: bool = False,
    **options: Any,
) -> Mechanism:
    """Set up private cross-attention, from public values alone.

    K and V are private and queries are public (arXiv 2407.14717). The guarantee protects one row
    of K and V together, or `group` rows. A bound is a `Box`, a `Ball`, `(low, high)` or a radius.
    Another method's option is an error.

    Args:
        method: A name in `FAMILY.methods`, `module:attr`, or a function of your own. By default
            it is `sketch`, or `slots` for labels and for bounds that `sketch` cannot serve.
        D: The width of a key and a query.
        Dv: The width of a value.
        epsilon: The budget. `inf` means no noise and no guarantee.
        delta: Between 0 and 1.
        keys: Keys are clipped to this, except by `per_query`, which clips the logits.
        values: Values and answers are clipped to this.
        queries: Where queries will lie; by default the same as `keys`.
        scale: Of the logits; by default the paper's 1/D. Flax uses 1/√D.
        group: How many rows to protect at once.
        heads: If set, K and V are (batch..., N, heads, width), under one budget.
        labels: Whether each row of V is one-hot, for one of Dv labels.
        **options: The method's own, which `dpjax list attention_rates` describes. `sketch` has
            `degree` and `tolerance`. `causal` adds `max_length`. `tree` and `published` add
            `cells`, `noise`, `adaptive` and `failure_probability`. `per_query` has `max_queries`
            and `logits`. `slots` has `adjacency`, `steps` and `sharpness`.

    Returns:
        A mechanism: call it with a key and `(K, V)`, (N, D) and (N, Dv), for a release. `sketch`
        also takes `(K, V, mask)`. `per_query` takes `(Q, K, V)` and returns the answers.

    Examples:
        >>> from dpjax import attention
        >>> loose = attention.mechanism(D=2, Dv=1, epsilon=4, delta=1e-5)
        >>> strict = attention.mechanism(D=2, Dv=1, epsilon=1, delta=1e-5)
        >>> round(strict.settings["noise_std"] / loose.settings["noise_std"], 1)
        3.5
    """
    bounds: dict[str, Any] = {"keys": keys, "values": values, "queries": queries, "scale": scale}
    bounds |= {"group": group, "heads": heads, "labels": labels}
    problem = Problem(D=D, Dv=Dv, epsilon=epsilon, delta=delta, **bounds)
    if method is None:
        method, implied = default_method(problem)
        options = implied | options
    return FAMILY.build(method, problem, **options)


def default_method(problem: Problem) -> tuple[str, dict[str, float]]:
    """Choose a method from the public problem alone, and the options that make it stand in."""
    if problem.labels:
        return "slots", {}
    try:
        sketch(problem)
    except TooLarge as error:
        log.warning(
            "the sketch cannot serve, so slots does: %s. They follow attention at scale %g; "
            "to fit the values as closely as the noise allows, name the method slots",
            str(error).partition(";")[0],
            problem.scale,
        )
        return "slots", {"sharpness": problem.scale}
    return "sketch", {}


def attend(release: Summary | OwnRelease, Q: ArrayLike, *, outside: str = "error") -> jax.Array:
    """Answer attention queries from a release, at no further cost in privacy.

    It approximates softmax(scale·QKᵀ)V. Gradients flow to Q. The queries are not protected. See
    `release` for an example.

    Args:
        release: From `release`, `append` or `load`.
        Q: The queries, (..., D). With heads they are (batch..., length, heads, D), and a causal
            release takes one for each of its positions. A table's columns are matched to K's.
        outside: What happens to a query whose logits could leave the polynomial's range. With
            "error" it is refused, or under jit answered with NaN. With "clip" it is shortened
            until they cannot, which softens its attention.

    Returns:
        The answers, (..., Dv), within the bound on the values.
    """
    if len(getattr(release, "labels", None) or ()) == 1:
        log.warning("this release learnt nothing: too few of its labels were common enough")
    Q, _ = from_python("Q", Q, getattr(release, "columns", None))
    if isinstance(release, (Sketch, Trees, Slots)):
        return release.attend(Q, outside=outside)
    if outside != "error":
        raise InputError("outside= is for our releases; one of your own treats queries as it likes")
    return required_attribute(release, "attend")(as_array("Q", Q))


_NARROW = 16  # coordinates, of which a mean takes too large a share
_MANY = 2**25  # one-hot entries, from which each stays a byte


def release(
    key: jax.Array,
    K: ArrayLike,
    V: ArrayLike | Sequence[Any],
    *,
    epsilon: float,
    delta: float,
    method: str | Method | None = None,
    mask: ArrayLike | None = None,
    labels: Sequence[Any] | str | None = None,
    check_totals: bool = True,
    **options: Any,
) -> Summary:
    """Make a private summary of keys and values, which answers any number of queries.

    It builds `mechanism` for the arrays' shapes, which are public, and calls it once. Rows are
    clipped to the bounds `keys` and `values`, by default [0, 1] and [−1, 1] in each coordinate.
    In `sketch` and `slots`, a row with a gap or without one of the labels adds nothing.

    Args:
        key: `dpjax.privacy.fresh_key()`, for a release that will be published.
        K: The private keys, (N, D), or a table. `sketch` and `slots` also take Flax's (batch...,
            N, heads, D); with no batch axis, give `heads=` too.
        V: The private values: the same shape, with the width Dv. With `labels` it is each row's
            label, or one-hot rows.
        epsilon: The budget. `inf` means no noise and no guarantee.
        delta: Between 0 and 1.
        method: As for `mechanism`, except `per_query`, which has no release.
        mask: For `sketch` and `slots`: True for real rows and False for padding, (batch..., N).
        labels: The public set of labels, or "private" to release the common ones under the same
            budget. An answer then has a probability for each. Keys are bounded by a norm of 1
            unless `keys` is given.
        check_totals: False if no row of a table sums up others, whatever its numbers suggest.
        **options: As for `mechanism`.

    Returns:
        The release for `attend` and `save`, with its `guarantee`.

    Examples:
        >>> import numpy as np
        >>> from dpjax import attention, privacy
        >>> K, V = np.random.default_rng(0).random((2000, 1)), np.full((2000, 1), 0.5)
        >>> release = attention.release(privacy.seeded_key(0), K, V, epsilon=1, delta=1e-5)
        >>> release.guarantee.epsilon <= 1
        True
        >>> round(attention.attend(release, [[0.3]]).item(), 1)  # every value is 0.5
        0.5
    """
    K, columns = from_python("K", K, check_totals=check_totals)
    if labels is not None:
        budget = {"epsilon": epsilon, "delta": delta, "method": method, "mask": mask}
        return dataclasses.replace(
            _release_labels(key, K, V, labels, budget | options), columns=columns
        )
    V, _ = from_python("V", V, check_totals=check_totals)
    made = _release(key, K, V, epsilon, delta, method, mask, **options)
    if isinstance(made, Slots) and _is_one_hot(V):
        log.warning("V looks like one-hot labels; with labels=, the answers are more accurate")
    return dataclasses.replace(made, columns=columns)


def _is_one_hot(V: object) -> bool:
    """Tell whether the first rows of V are one-hot."""
    if not (isinstance(V, (np.ndarray, jax.Array)) and is_known(V)) or V.shape[-1] < 2:
        return False
    rows = np.asarray(V)[:1000]
    return bool(np.isin(rows, (0, 1)).all() and (rows.sum(-1) == 1).all())


def _release_labels(
    key: jax.Array, K: Any, V: Any, labels: object, options: dict[str, Any]
) -> Summary:
    """Return a release for labels, after releasing their set if that is private."""
    if options.get("values") is not None:
        raise InputError("labels need no bound; leave out values=")
    options |= {"values": 1.0, "keys": 1.0 if options.get("keys") is None else options["keys"]}
    spent: list[Guarantee] = []
    if isinstance(labels, str) and labels == PRIVATE:
        check_key(key)
        (first, key), cells = jax.random.split(key), labels_as_strings("V", V)
        if is_known(K) and np.ndim(K := as_array("K", K)) == 2 and len(K) == len(cells):
            V = cells = [x if used else "" for x, used in zip(cells, usable_rows(K), strict=True)]
        budget = checked_budget(options["epsilon"], options["delta"], options.get("group", 1))
        if budget.epsilon == math.inf or options["mask"] is not None:
            raise InputError("labels='private' needs a finite epsilon, and takes no mask")
        adjacency = check_sampling(1, options.get("adjacency") or REPLACE, budget.delta)[1]
        asked = Guarantee(budget.epsilon, budget.delta, budget.unit, adjacency)
        if is_strong(key):
            check_delta(asked, len(cells))
        names, spent, left = release_label_set(first, cells, asked, budget.group)
        options["epsilon"], options["delta"] = left
    else:
        names = public_label_set(labels)
    if spent or len(getattr(V, "shape", [0])) == 1:
        numbers = label_numbers(labels_as_strings("V", V), names)
        V = jax.nn.one_hot(numbers, len(names), dtype=bool)
        V = V.astype(jnp.float32) if V.size < _MANY else V
    elif np.shape(V)[1:] != (len(names),):
        raise InputError(f"V must be a list of labels, or one-hot rows of {len(names)}")
    made = _release(key, K, V, labelled=True, **options)
    if spent and made.guarantee:
        total = compose(*spent, made.guarantee)
        if not isinstance(made, (Sketch, Slots)) or total is None or total.epsilon > asked.epsilon:
            raise InputError("this method cannot share its budget with labels='private'")
        made = dataclasses.replace(made, guarantee=total)
    return dataclasses.replace(made, labels=names) if isinstance(made, (Sketch, Slots)) else made


def _release(
    key: jax.Array,
    K: Any,
    V: Any,
    epsilon: float,
    delta: float,
    method: str | Method | None,
    mask: ArrayLike | None,
    labelled: bool = False,
    **options: Any,
) -> Summary:
    """Read the problem from the arrays' shapes, and return the method's release."""
    K, mask = as_array("K", K), None if mask is None else as_array("mask", mask)
    K, V = same_rows(Sizes(), K, V, has_heads=jnp.ndim(K) > 2)
    shape = K.shape
    if mask is not None and is_known(mask) and not np.isin(mask, (0, 1)).all():
        raise InputError("the mask must be True or 1 for real rows and False or 0 for padding")
    if len(shape) == 3 and options.get("heads") is None:
        raise InputError(
            f"K of shape {shape} is ambiguous: give heads= if it is (N, heads, D), "
            "or add an axis for the heads if it is (batch, N, D)"
        )
    facts = {"N": shape[-3 if shape[2:] else 0], "heads": shape[-2] if shape[2:] else None}
    for name in ("keys", "values", "queries", "scale", "group", "heads"):
        facts |= {} if (value := options.pop(name, None)) is None else {name: value}
    sizes = {"D": shape[-1], "Dv": V.shape[-1]}
    facts["labels"] = labelled
    problem = Problem(epsilon=epsilon, delta=delta, masked=mask is not None, **sizes | facts)
    data = jax.device_put((K, V) if mask is None else (K, V, mask))  # asarray would copy twice
    if method is None:
        method, implied = default_method(problem)
        options = implied | options
    built = FAMILY.build(method, problem, **options)
    if is_strong(key):
        check_delta(built.guarantee, math.prod(shape[:-2] or shape[:1]))
    made = make_release(built, key, data, FAMILY.name)
    if isinstance(made, Slots) and shape[-1] <= _NARROW and is_known(K):
        rows = np.nan_to_num(np.asarray(K, float).reshape(-1, shape[-1])[:10_000].clip(-1e30, 1e30))
        if np.sum(rows.mean(0) ** 2) > rows.var(0).sum() and rows.var(0).all():
            log.warning("slots fit narrow keys badly off centre; subtract a public offset")
    return made


def load(path: str | os.PathLike[str], *, into: Callable[..., Any] | None = None) -> Any:
    """Read the release that `save` or `dpjax release attention` wrote.

    Args:
        path: The safetensors file.
        into: Only for a release of your own type: that type, or a function that takes the saved
            arrays by name.

    Returns:
        The release for `attend`, with its guarantee. It is an `OwnRelease` if `into` is given.
    """
    release = load_release(path, Sketch.family, _restore, into=into)
    if isinstance(release, Trees) and release.noise == FLOATS:
        warnings.warn(
            f"{path} has truncated Laplace noise drawn in floats, whose real delta can be far "
            "above the one that it states (7e-5 for 1e-6); a new release has exact noise",
            stacklevel=2,
        )
    return release


def _restore(arrays: Arrays, public: Facts) -> Release:
    """Return the slots, trees or sketch that a file holds."""
    kind = Slots if "slots" in public else Trees if "nodes" in arrays else Sketch
    facts = {name: value for name, value in public.items() if name != "slots"}
    facts |= {name: tuple(facts[name]) for name in facts.keys() & {"labels", "text"}}
    facts["spec"] = Spec.from_json(facts["spec"])
    return kind(**on_device(arrays), **facts)
