"""A transformer on prompts: its layers, and the release that holds its weights.

A token is z = (x, y) in units where both are about 1, and the query's y is 0. Each layer adds to
every token what its heads read from the examples, and the answer is minus the query's last entry.
The layers' arrays have the prompt index last, weights too: a CPU then works on many prompts at
once, and one backward pass gives each prompt's own gradient.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from dpjax.errors import InputError
from dpjax.noisyhead.detail import as_prompts, gram_of
from dpjax.noisyhead.prompts import Features, Prompts, featurize
from dpjax.noisyhead.scaling import Columns
from dpjax.privacy.arrays import matmul
from dpjax.privacy.release import LAYOUT, Facts, Release
from dpjax.pytrees import static_field

Weights = tuple[jax.Array, jax.Array]  # the values and the keys

LINEAR, SOFTMAX = "linear", "softmax"
_WIDE = 12  # from this token width on, a matrix product for each prompt is faster


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Transformer(Release):
    """A trained transformer. Under a guarantee, all of it may be published.

    Attributes:
        values: Each head's matrix P, of shape (layers, heads, D + 1, D + 1).
        keys: Each head's matrix Q, likewise.
        units: What x's entries and y are divided by, (D + 1,).
        attention: "linear" or "softmax".
        columns: The names and bounds of the table that it was fitted on, if any.
        guarantee: None if it is not private.
        noise: How its noise was made: "exact", "floating-point", "unstated" or "seeded".
    """

    family = "noisyhead"

    values: jax.Array
    keys: jax.Array
    units: jax.Array
    attention: str = static_field(LINEAR)
    columns: Columns | None = static_field(None)

    @property
    def is_batch(self) -> bool:
        """Whether it holds several draws from vmap."""
        return jnp.ndim(self.values) != 4

    @property
    def public_facts(self) -> Facts:
        """The columns, and the kind of model."""
        facts = super().public_facts
        model = {"format": LAYOUT, "kind": "transformer", "attention": facts.pop("attention")}
        return facts | {"model": model}

    def predict(self, prompts: Prompts | Features) -> jax.Array:
        """Answer each prompt's query from its examples.

        Args:
            prompts: N prompts of any length, in the same D dimensions. They are not protected.

        Returns:
            The answers, (N,).
        """
        if (D := featurize(prompts).query.shape[1]) != len(self.units) - 1:
            raise InputError(f"the model has D={len(self.units) - 1}, but the prompts have D={D}")
        return _predict(self, records(self, prompts))


def records(model: Transformer, prompts: Prompts | Features) -> tuple[Any, ...]:
    """Return the queries, the targets, and the Gram matrices or examples, in the model's units."""
    features, units = featurize(prompts), model.units
    query = jnp.pad(features.query, ((0, 0), (0, 1))) / units
    if model.attention == LINEAR:
        return query, features.target / units[-1], gram_of(prompts) / units / units[:, None]
    whole: Any = as_prompts(prompts)
    tokens = jnp.concatenate([whole.x, whole.y[..., None]], axis=-1) / units
    return query, features.target / units[-1], tokens, whole.mask


@jax.custom_vjp
def squared_error(weights: Weights, record: tuple[jax.Array, ...]) -> jax.Array:
    """Return the loss on one row of `records`."""
    return _summed_errors(*jax.tree.map(lambda x: x[..., None], (weights, record)))


@jax.custom_batching.custom_vmap
def _gradient(weights: Weights, record: tuple[jax.Array, ...]) -> Weights:
    """Return the gradient of `squared_error`. Plain vmap would put the prompt index first."""
    return jax.tree.map(lambda x: x[0], _gradients(weights, tuple(x[None] for x in record)))


@_gradient.def_vmap
def _gradient_of_each(size: int, is_batched: Any, weights: Weights, rows: Any) -> Any:
    if any(is_batched[0]) or not all(is_batched[1]):
        raise NotImplementedError("only the prompts may be batched")
    return _gradients(weights, rows), (True, True)


squared_error.defvjp(
    lambda weights, record: (squared_error(weights, record), _gradient(weights, record)),
    lambda gradient, scale: (jax.tree.map(lambda x: scale * x, gradient), None),
)


def _gradients(weights: Weights, rows: tuple[jax.Array, ...]) -> Weights:
    """Return each prompt's gradient, as that of its own copy of the weights."""
    copies = [
        [
            [jnp.broadcast_to(w[..., None], (*w.shape, len(rows[0]))) for w in heads]
            for heads in each
        ]
        for each in weights
    ]
    found = jax.grad(_summed_errors)(copies, [jnp.moveaxis(x, 0, -1) for x in rows])
    values, keys = (jnp.moveaxis(jnp.array(each), -1, 0) for each in found)
    return values, keys


def _summed_errors(weights: Any, rows: Sequence[jax.Array]) -> jax.Array:
    query, target, *context = rows
    return jnp.sum((_answers(*weights, query, *context) - target) ** 2)


@jax.jit
def _predict(model: Transformer, rows: tuple[Any, ...]) -> jax.Array:
    N, block = len(rows[0]), max(1, min(len(rows[0]), 512))
    padded = (jnp.pad(x, [(0, -N % block)] + [(0, 0)] * (x.ndim - 1)) for x in rows)

    def answer(some: list[jax.Array]) -> jax.Array:
        query, _, *context = (jnp.moveaxis(x, 0, -1) for x in some)
        return _answers(model.values[..., None], model.keys[..., None], query, *context)

    blocks = [x.reshape(-1, block, *x.shape[1:]) for x in padded]
    return jax.lax.map(answer, blocks).ravel()[:N] * model.units[-1]


def _answers(values: Any, keys: Any, query: jax.Array, *context: jax.Array) -> jax.Array:
    layers = [list(zip(*layer, strict=True)) for layer in zip(values, keys, strict=True)]
    return -(_softmax if context[1:] else _linear)(layers, query[:, None], *context)[-1, 0]


def _linear(layers: list[Any], query: jax.Array, gram: jax.Array) -> jax.Array:
    """Return the query after layers z ← Mz, for M = I + ΣPGQ and G the mean of zzᵀ."""
    width = len(gram)
    for heads in layers:
        # Or a rare prompt overflows. A usual one has a norm of about √width.
        gram *= jax.lax.rsqrt(jnp.maximum(jnp.sum(gram**2, (0, 1)) / (9 * width), 1))
        move = jnp.eye(width, dtype=gram.dtype)[..., None]
        move += sum(_product(_product(P, gram), Q) for P, Q in heads)
        query, gram = _product(move, query), _product(_product(move, gram), move.swapaxes(0, 1))
    return query


def _softmax(layers: list[Any], query: jax.Array, tokens: jax.Array, mask: jax.Array) -> jax.Array:
    """Return the query after layers z ← z + ΣP·Σ softmax(exampleᵀQz)·example."""
    tokens = tokens.swapaxes(0, 1)
    for number, heads in enumerate(layers, 1):
        asking = query if number == len(layers) else jnp.concatenate([tokens, query], axis=1)
        moved = asking
        for P, Q in heads:
            scores = _product(tokens.swapaxes(0, 1), _product(Q, asking))
            scores = jnp.where(mask[:, None], scores, -1e30)
            weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(0))) * mask[:, None]
            moved += _product(P, _product(tokens, weights) / jnp.maximum(weights.sum(0), 1))
        tokens, query = moved[:, :-1], moved[:, -1:]
    return query


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    """Return each prompt's matrix product."""
    if min(*left.shape[:2], right.shape[1]) < _WIDE:
        return jnp.sum(left[:, :, None] * right[None], axis=1)
    return jnp.moveaxis(matmul(jnp.moveaxis(left, -1, 0), jnp.moveaxis(right, -1, 0)), 0, -1)
