"""The family, and the short ways to use its methods."""

import logging
from typing import Any

import jax
from jax.typing import ArrayLike

from dpjax.attention.blocks import TooLarge
from dpjax.attention.methods.causal import causal
from dpjax.attention.methods.centroids import centroids
from dpjax.attention.methods.per_query import per_query
from dpjax.attention.methods.sketch import Sketch, sketch
from dpjax.attention.methods.slots import slots
from dpjax.attention.methods.trees import Trees, published, tree
from dpjax.attention.neighbours import neighbours
from dpjax.attention.problem import Bound, Problem
from dpjax.attention.short import Slots
from dpjax.errors import InputError
from dpjax.io.tables.matrix import from_python
from dpjax.privacy import Family, Mechanism, Method, OwnRelease
from dpjax.privacy.arrays import as_array
from dpjax.privacy.release import required_attribute

log = logging.getLogger("dpjax")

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


def attend(
    release: Sketch | Trees | Slots | OwnRelease, Q: ArrayLike, *, outside: str = "error"
) -> jax.Array:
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
