"""Prompts, and the rank-one feature Z that the head sees of each."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dpjax.errors import InputError
from dpjax.privacy.arrays import Sizes, as_float, einsum, matmul
from dpjax.privacy.clipping import clip_value, polar
from dpjax.privacy.exact_sum import in_blocks, sum_of_products
from dpjax.pytrees import static_field

_AXES = {"x": "N L D", "y": "N L", "query": "N D", "context": "N D"}
_OPTIONAL = {"target": "N", "mask": "N L", "clipped": "N D"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prompts:
    """N prompts of up to L examples in D dimensions.

    Attributes:
        x: The examples' inputs, (N, L, D).
        y: Their labels, (N, L).
        query: Each prompt's query, (N, D).
        target: The query's label, (N,). Not needed to predict.
        mask: True for the examples that are present, (N, L). None means all.
    """

    x: ArrayLike
    y: ArrayLike
    query: ArrayLike
    target: ArrayLike | None = None
    mask: ArrayLike | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Features:
    """Prompts reduced to the two factors of Z = query · contextᵀ, in O(ND) memory.

    Attributes:
        query: Each prompt's query, (N, D).
        context: The mean of y·x over each prompt's examples, (N, D).
        target: The query's label, (N,). NaN where the prompts had none.
        L: The prompts' public length, or None if there is none.
        clipped: `context` from labels that were clipped first, as the paper clips them, if known.
        gram: The mean of (x, y)(x, y)ᵀ over each prompt's examples, (N, D + 1, D + 1), if kept.
        examples: The whole prompts, without their targets, if kept. `as_prompts` returns them.
        count: The number of examples in each prompt, (N,), if it is kept with `gram`.
    """

    query: jax.Array
    context: jax.Array
    target: jax.Array
    L: int | None = static_field(None)
    clipped: jax.Array | None = None
    gram: jax.Array | None = None
    examples: Prompts | None = None
    count: jax.Array | None = None

    def take(self, index: jax.Array | slice) -> "Features":
        """Select some of the prompts.

        Args:
            index: A slice, or a vector of positions or of booleans.

        Returns:
            The features of the prompts at `index`.
        """
        return jax.tree.map(lambda leaf: leaf[index], self)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Shape:
    """The prompts that a mechanism was calibrated for."""

    N: int
    D: int


def featurize(prompts: Prompts | Features, label_bound: ArrayLike | None = None) -> Features:
    """Reduce each prompt to the feature Z that the head sees.

    Z = query · contextᵀ, where the context is the mean of y·x over the prompt's examples. Each Z
    comes from its prompt alone. No noise is added, so features are as sensitive as prompts.

    Args:
        prompts: N prompts in D dimensions, or features that were already made.
        label_bound: Clips the examples' labels to ± this first. `Features` have no labels left,
            so they use their `clipped` context if they have one, and else stay as they are.

    Returns:
        The two factors of each Z, both (N, D), with the targets.

    Examples:
        >>> from dpjax import noisyhead
        >>> prompts = noisyhead.Prompts(x=[[[1.0], [-1.0]]], y=[[3.0, -3.0]], query=[[2.0]])
        >>> noisyhead.featurize(prompts).context.tolist()
        [[3.0]]
    """
    prompts, (N, L, _) = checked(prompts)
    if isinstance(prompts, Features):
        prompts = dataclasses.replace(prompts, gram=None, examples=None, count=None)
        if label_bound is not None and prompts.clipped is not None:
            prompts = dataclasses.replace(prompts, context=prompts.clipped, clipped=None)
        return jax.tree.map(as_float, prompts)
    x, y = as_float(prompts.x), as_float(prompts.y)
    if label_bound is not None:
        y = clip_value(y, label_bound)
    size: ArrayLike = max(L or 1, 1)
    if prompts.mask is not None:
        mask = jnp.asarray(prompts.mask, bool)
        x, y = jnp.where(mask[..., None], x, 0), jnp.where(mask, y, 0)
        size = jnp.maximum(mask.sum(1, keepdims=True), 1).astype(x.dtype)
    target = jnp.full(N, jnp.nan, x.dtype) if prompts.target is None else as_float(prompts.target)
    return Features(as_float(prompts.query), einsum("nl,nld->nd", y, x) / size, target, L)


def training_features(
    prompts: Prompts | Features, shape: Shape, label_bound: ArrayLike | None = None
) -> Features:
    """`featurize` for prompts that must have targets and the planned shape, in one dtype."""
    features = featurize(prompts, label_bound)
    if prompts.target is None:
        raise InputError("training prompts need a target for each query")
    if features.query.shape != (shape.N, shape.D):
        raise InputError(
            f"the mechanism is for N={shape.N}, D={shape.D}; the prompts are {features.query.shape}"
        )
    dtype = jnp.result_type(*jax.tree.leaves(features))
    return jax.tree.map(lambda leaf: leaf.astype(dtype), features)


def checked(prompts: Prompts | Features) -> tuple[Prompts | Features, tuple[int, int | None, int]]:
    """The prompts as arrays whose shapes agree, and their N, L and D."""
    if not isinstance(prompts, (Prompts, Features)):
        raise InputError(f"prompts must be Prompts or Features, got {type(prompts).__name__}")
    sizes, axes = Sizes(), _AXES | _OPTIONAL
    parts = {
        name: sizes.check(name, part, axes[name], allow_empty=True)
        for name, part in vars(prompts).items()
        if name in _AXES or (name in _OPTIONAL and part is not None)
    }
    # With a mask the length is often the longest prompt's, which is not public.
    L = prompts.L if isinstance(prompts, Features) else None if "mask" in parts else sizes["L"]
    return dataclasses.replace(prompts, **parts), (sizes["N"], L, sizes["D"])


def clip_features(
    features: Features, label_bound: ArrayLike, feature_bound: ArrayLike, together: bool = True
) -> Features:
    """Targets within ±C and each ‖Z‖ within G. A prompt with a non-finite Z gets Z = 0.

    With `together`, a target shrinks with its Z. That only weights the prompt down, where
    shrinking Z alone inflates the head.
    """
    query, query_norm = polar(features.query)
    context, context_norm = polar(features.context)
    norm = query_norm * context_norm
    clipped, target = clip_value(norm, feature_bound), features.target
    if together:
        target = target * jnp.where(norm > clipped, clipped / norm, 1)[:, 0]
    return Features(query, context * clipped, clip_value(target, label_bound), features.L)


def apply(gamma: jax.Array, features: Features) -> jax.Array:
    """⟨Γ, Z⟩ for each prompt."""
    return jnp.sum(matmul(features.query, gamma) * features.context, axis=-1)


def flatten(features: Features) -> jax.Array:
    """Z, of shape (N, D²)."""
    products = features.query[:, :, None] * features.context[:, None, :]
    return products.reshape(len(products), -1)


def second_moments(clipped: Features) -> tuple[jax.Array, jax.Array]:
    """ZᵀZ, (D², D²), and Zᵀy, (D, D), with rounding that `rounding_allowance` covers."""
    z = in_blocks(flatten(clipped))
    cross = sum_of_products(z, in_blocks(clipped.target[:, None]))
    return sum_of_products(z, z), cross.reshape(2 * clipped.query.shape[1:])
