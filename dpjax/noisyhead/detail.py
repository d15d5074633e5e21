"""How much of each prompt a method reads: Z alone, the examples' Gram matrix, or all of them.

Keeping less is far faster, so experiments and tables keep what a mechanism's `settings["reads"]`
names, and else Z alone.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from dpjax.errors import InputError, unknown
from dpjax.noisyhead.prompts import Features, Prompts, checked, featurize
from dpjax.privacy import Mechanism
from dpjax.privacy.arrays import as_float, einsum

GRAM, EXAMPLES = "gram", "examples"
UNSCALED = "unscaled"  # the Gram matrix, and a table's columns in units that all tasks share

T = TypeVar("T")


class Lacks(InputError):
    def __init__(self, reads: str) -> None:
        super().__init__(
            f"this method reads more of a prompt than these Features hold; give it Prompts, "
            f"or in an experiment say reads={reads}"
        )
        self.reads = reads


def reads_of(mechanism: Mechanism, given: str | None = None) -> str | None:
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
            raise Lacks(EXAMPLES)
        prompts = dataclasses.replace(prompts.examples, target=prompts.target)
    whole, _ = checked(prompts)
    assert isinstance(whole, Prompts)
    x, y = as_float(whole.x), as_float(whole.y)
    mask = jnp.ones(y.shape, bool) if whole.mask is None else jnp.asarray(whole.mask, bool)
    target = None if whole.target is None else as_float(whole.target)
    x, y = jnp.where(mask[..., None], x, 0), jnp.where(mask, y, 0)
    return Prompts(x, y, as_float(whole.query), target, mask)


def gram_of(prompts: Prompts | Features) -> jax.Array:
    """The mean of (x, y)(x, y)ᵀ over each prompt's examples."""
    if isinstance(prompts, Features) and prompts.examples is None:
        if prompts.gram is None:
            raise Lacks(GRAM)
        return as_float(prompts.gram)
    whole = as_prompts(prompts)
    tokens = jnp.concatenate([jnp.asarray(whole.x), jnp.asarray(whole.y)[..., None]], axis=-1)
    size = jnp.maximum(jnp.asarray(whole.mask).sum(1), 1).astype(tokens.dtype)
    return einsum("nli,nlj->nij", tokens, tokens) / size[:, None, None]


def count_of(prompts: Prompts | Features) -> jax.Array:
    """The number of examples in each prompt."""
    if isinstance(prompts, Features) and prompts.examples is None:
        known = prompts.count
        return as_float(jnp.full(len(prompts.query), prompts.L or 1) if known is None else known)
    return as_float(jnp.asarray(as_prompts(prompts).mask).sum(1))


def kept(prompts: Prompts | Features, reads: str | None = EXAMPLES) -> Features:
    """`featurize`, keeping what `reads` names. Features keep what they have."""
    features = featurize(prompts)
    if isinstance(prompts, Features):
        return dataclasses.replace(
            features, gram=prompts.gram, examples=prompts.examples, count=prompts.count
        )
    if reads == EXAMPLES:
        return dataclasses.replace(features, examples=dataclasses.replace(prompts, target=None))
    more = {"gram": gram_of(prompts), "count": count_of(prompts)} if reads else {}
    return dataclasses.replace(features, **more)  # type: ignore[arg-type]


def with_enough(run: Callable[[str | None], T], reads: str | None = None) -> T:
    """`run(reads)`, and again with more for as long as it lacks something."""
    try:
        return run(reads)
    except Lacks as lack:
        if reads in (lack.reads, EXAMPLES):
            raise
        return with_enough(run, lack.reads)
