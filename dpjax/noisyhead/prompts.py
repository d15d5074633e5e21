"""Prompts, the rank-one feature Z of each, and the head that answers from Z.

A method reads Z alone, the examples' Gram matrix, or the examples themselves. Keeping less is far
faster, so experiments and tables keep what a mechanism's `settings["reads"]` names.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dpjax.errors import InputError, unknown
from dpjax.privacy import Mechanism
from dpjax.privacy.arrays import Sizes, as_float, einsum, matmul
from dpjax.privacy.clipping import clip_value, polar
from dpjax.privacy.exact_sum import in_blocks, sum_of_products
from dpjax.privacy.release import Release
from dpjax.privacy.row_blocks import split_rows
from dpjax.pytrees import static_field

if TYPE_CHECKING:
    from dpjax.noisyhead.scaling import Columns

_AXES = {"x": "N L D", "y": "N L", "query": "N D", "context": "N D"}
_OPTIONAL = {"target": "N", "mask": "N L", "clipped": "N D", "count": "N", "gram": "N E E"}
_EXAMPLES_AT_ONCE = 16

GRAM, EXAMPLES = "gram", "examples"
UNSCALED = "unscaled"  # the Gram matrix, and a table's columns in units that all tasks share

T = TypeVar("T")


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
    prompts, (N, L, _) = check_prompts(prompts)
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
    total = _sum_over_examples("nl,nld->nd", y, x, prompts)
    return Features(as_float(prompts.query), total / size, target, L)


def has_private_length(prompts: Prompts | Features) -> bool:
    """Say whether the prompts have a mask. They are then often padded to the longest one."""
    return isinstance(prompts, Prompts) and prompts.mask is not None


def _sum_over_examples(
    subscripts: str, left: jax.Array, right: jax.Array, prompts: Prompts | Features
) -> jax.Array:
    """Return an einsum over each prompt's examples, which more padding does not round anew."""
    if not has_private_length(prompts):
        return einsum(subscripts, left, right)

    def in_turns(x: jax.Array) -> jax.Array:
        return split_rows(x.swapaxes(0, 1), _EXAMPLES_AT_ONCE).swapaxes(1, 2)

    def add(total: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + einsum(subscripts, *pair), None

    zero = einsum(subscripts, left[:, :0], right[:, :0])
    return jax.lax.scan(add, zero, (in_turns(left), in_turns(right)))[0]


def training_features(
    prompts: Prompts | Features, shape: Shape, label_bound: ArrayLike | None = None
) -> Features:
    """Return the features in one dtype, if the prompts have targets and the planned shape."""
    features = featurize(prompts, label_bound)
    if prompts.target is None:
        raise InputError("training prompts need a target for each query")
    if features.query.shape != (shape.N, shape.D):
        raise InputError(
            f"the mechanism is for N={shape.N}, D={shape.D}; the prompts are {features.query.shape}"
        )
    dtype = jnp.result_type(*jax.tree.leaves(features))
    return jax.tree.map(lambda leaf: leaf.astype(dtype), features)


def check_prompts(
    prompts: Prompts | Features,
) -> tuple[Prompts | Features, tuple[int, int | None, int]]:
    """Return the prompts as arrays whose shapes agree, and their N, L and D."""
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
    """Clip targets to ±C and each ‖Z‖ to G. A prompt with a non-finite Z gets Z = 0.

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


def apply_head(gamma: jax.Array, features: Features) -> jax.Array:
    """Return the answer ⟨Γ, Z⟩ for each prompt."""
    return jnp.sum(matmul(features.query, gamma) * features.context, axis=-1)


def flat_features(features: Features) -> jax.Array:
    """Return each Z as a row of D² numbers."""
    products = features.query[:, :, None] * features.context[:, None, :]
    return products.reshape(len(products), -1)


def second_moments(clipped: Features) -> tuple[jax.Array, jax.Array]:
    """Return ZᵀZ, (D², D²), and Zᵀy, (D, D), with rounding that `rounding_allowance` covers."""
    z = in_blocks(flat_features(clipped))
    cross = sum_of_products(z, in_blocks(clipped.target[:, None]))
    return sum_of_products(z, z), cross.reshape(2 * clipped.query.shape[1:])


class DetailMissing(InputError):
    """A method asked for more of each prompt than its `Features` have kept."""

    def __init__(self, reads: str) -> None:
        super().__init__(
            f"this method reads more of a prompt than these Features hold; give it Prompts, "
            f"or in an experiment say reads={reads}"
        )
        self.reads = reads


def detail_needed(mechanism: Mechanism, given: str | None = None) -> str | None:
    """Return how much of each prompt to keep: what was `given`, or else what the method reads."""
    reads = given or mechanism.settings.get("reads")
    if reads not in (None, GRAM, EXAMPLES, UNSCALED):
        raise unknown("reads", reads, (GRAM, EXAMPLES, UNSCALED))
    return reads


def as_prompts(prompts: Prompts | Features) -> Prompts:
    """Get the whole prompts, in a method of your own or in its release's `predict`.

    Give its mechanism the setting `{"reads": "examples"}`, so that experiments keep them.

    Args:
        prompts: What the kernel or `predict` was given.

    Returns:
        The prompts as arrays, with a mask. Examples that are absent are zero.

    Raises:
        InputError: For `Features` that have not kept their examples.
    """
    if isinstance(prompts, Features):
        if prompts.examples is None:
            raise DetailMissing(EXAMPLES)
        prompts = dataclasses.replace(prompts.examples, target=prompts.target)
    whole, _ = check_prompts(prompts)
    assert isinstance(whole, Prompts)
    x, y = as_float(whole.x), as_float(whole.y)
    mask = jnp.ones(y.shape, bool) if whole.mask is None else jnp.asarray(whole.mask, bool)
    target = None if whole.target is None else as_float(whole.target)
    x, y = jnp.where(mask[..., None], x, 0), jnp.where(mask, y, 0)
    return Prompts(x, y, as_float(whole.query), target, mask)


def gram_matrices(prompts: Prompts | Features) -> jax.Array:
    """Return the mean of (x, y)(x, y)ᵀ over each prompt's examples."""
    if isinstance(prompts, Features) and prompts.examples is None:
        if prompts.gram is None:
            raise DetailMissing(GRAM)
        return as_float(prompts.gram)
    whole = as_prompts(prompts)
    tokens = jnp.concatenate([jnp.asarray(whole.x), jnp.asarray(whole.y)[..., None]], axis=-1)
    size = jnp.maximum(jnp.asarray(whole.mask).sum(1), 1).astype(tokens.dtype)
    return _sum_over_examples("nli,nlj->nij", tokens, tokens, prompts) / size[:, None, None]


def count_examples(prompts: Prompts | Features) -> jax.Array:
    """Return the number of examples in each prompt."""
    if isinstance(prompts, Features) and prompts.examples is None:
        known = prompts.count
        return as_float(jnp.full(len(prompts.query), prompts.L or 1) if known is None else known)
    return as_float(jnp.asarray(as_prompts(prompts).mask).sum(1))


def featurize_keeping(prompts: Prompts | Features, reads: str | None = EXAMPLES) -> Features:
    """Return the features, with the detail that `reads` names. `Features` keep what they have."""
    features = featurize(prompts)
    if isinstance(prompts, Features):
        return dataclasses.replace(
            features, gram=prompts.gram, examples=prompts.examples, count=prompts.count
        )
    if reads == EXAMPLES:
        return dataclasses.replace(features, examples=dataclasses.replace(prompts, target=None))
    more = {"gram": gram_matrices(prompts), "count": count_examples(prompts)} if reads else {}
    return dataclasses.replace(features, **more)  # type: ignore[arg-type]


def retry_with_more_detail(run: Callable[[str | None], T], reads: str | None = None) -> T:
    """Return `run(reads)`, and call it again with more detail whenever it finds some missing."""
    try:
        return run(reads)
    except DetailMissing as lack:
        if reads in (lack.reads, EXAMPLES):
            raise
        return retry_with_more_detail(run, lack.reads)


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
    columns: "Columns | None" = static_field(None)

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
        return apply_head(self.gamma, features)
