"""A transformer on prompts: its layers, and the release that holds its weights.

A token is z = (x, y) in units where both are about 1, and the query's y is 0. Each layer adds to
every token what its heads read from the examples, and the answer is minus the query's last entry.
The layers' arrays have the prompt index last, weights too: a CPU then works on many prompts at
once, and one backward pass gives each prompt's own gradient.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from dpjax.errors import InputError, unknown
from dpjax.noisyhead.problem import Problem, canary_neighbours, checked_count, checked_scale
from dpjax.noisyhead.prompts import (
    EXAMPLES,
    GRAM,
    Features,
    Prompts,
    as_prompts,
    featurize,
    gram_matrices,
)
from dpjax.noisyhead.scaling import Columns
from dpjax.noisyhead.training import train_on_prompts
from dpjax.privacy import Mechanism
from dpjax.privacy.arrays import matmul
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.release import LAYOUT, Facts, Release
from dpjax.pytrees import static_field

Weights = tuple[jax.Array, jax.Array]  # the values and the keys
Matrices = jax.Array | list[list[jax.Array]]  # one for each layer and head
Rows = tuple[jax.Array, ...]  # as `training_rows` returns them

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
        return _predict(self, training_rows(self, prompts))


def training_rows(model: Transformer, prompts: Prompts | Features) -> Rows:
    """Return the queries, the targets, and the Gram matrices or examples, in the model's units."""
    features, units = featurize(prompts), model.units
    query = jnp.pad(features.query, ((0, 0), (0, 1))) / units
    if model.attention == LINEAR:
        return query, features.target / units[-1], gram_matrices(prompts) / units / units[:, None]
    whole = as_prompts(prompts)
    tokens = jnp.concatenate([whole.x, jnp.expand_dims(whole.y, -1)], axis=-1) / units
    return query, features.target / units[-1], tokens, jnp.asarray(whole.mask)


@jax.custom_vjp
def squared_error(weights: Weights, record: Rows) -> jax.Array:
    """Return the loss on one row of `records`."""
    return _summed_errors(*jax.tree.map(lambda x: x[..., None], (weights, record)))


@jax.custom_batching.custom_vmap
def _gradient(weights: Weights, record: Rows) -> Weights:
    """Return the gradient of `squared_error`. Plain vmap would put the prompt index first."""
    return jax.tree.map(lambda x: x[0], _gradients(weights, tuple(x[None] for x in record)))


@_gradient.def_vmap
def _gradient_of_each(
    size: int, is_batched: Sequence[Sequence[bool]], weights: Weights, rows: Rows
) -> tuple[Weights, tuple[bool, bool]]:
    if any(is_batched[0]) or not all(is_batched[1]):
        raise NotImplementedError("only the prompts may be batched")
    return _gradients(weights, rows), (True, True)


squared_error.defvjp(
    lambda weights, record: (squared_error(weights, record), _gradient(weights, record)),
    lambda gradient, scale: (jax.tree.map(lambda x: scale * x, gradient), None),
)


def _gradients(weights: Weights, rows: Rows) -> Weights:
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


def _summed_errors(weights: Sequence[Matrices], rows: Sequence[jax.Array]) -> jax.Array:
    (values, keys), (query, target, *context) = weights, rows
    return jnp.sum((_answers(values, keys, query, *context) - target) ** 2)


@jax.jit
def _predict(model: Transformer, rows: Rows) -> jax.Array:
    """Return the answers in the labels' own unit, for a block of prompts at a time."""
    N, block = len(rows[0]), max(1, min(len(rows[0]), 512))
    padded = (jnp.pad(x, [(0, -N % block)] + [(0, 0)] * (x.ndim - 1)) for x in rows)

    def answer(some: list[jax.Array]) -> jax.Array:
        query, _, *context = (jnp.moveaxis(x, 0, -1) for x in some)
        return _answers(model.values[..., None], model.keys[..., None], query, *context)

    blocks = [x.reshape(-1, block, *x.shape[1:]) for x in padded]
    return jax.lax.map(answer, blocks).ravel()[:N] * model.units[-1]


def _answers(values: Matrices, keys: Matrices, query: jax.Array, *context: jax.Array) -> jax.Array:
    """Return the answer to each query, from Gram matrices or from tokens and their mask."""
    layers = [list(zip(*layer, strict=True)) for layer in zip(values, keys, strict=True)]
    return -(_softmax if context[1:] else _linear)(layers, query[:, None], *context)[-1, 0]


def _linear(layers: list[list[Weights]], query: jax.Array, gram: jax.Array) -> jax.Array:
    """Return the query after layers z ← Mz, for M = I + ΣPGQ and G the mean of zzᵀ."""
    width = len(gram)
    for heads in layers:
        # Limit the norm, or a rare prompt overflows. A usual one has a norm of about √width.
        gram *= jax.lax.rsqrt(jnp.maximum(jnp.sum(gram**2, (0, 1)) / (9 * width), 1))
        move = jnp.eye(width, dtype=gram.dtype)[..., None]
        move += sum(_product(_product(P, gram), Q) for P, Q in heads)
        query, gram = _product(move, query), _product(_product(move, gram), move.swapaxes(0, 1))
    return query


def _softmax(
    layers: list[list[Weights]], query: jax.Array, tokens: jax.Array, mask: jax.Array
) -> jax.Array:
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


@with_neighbours(canary_neighbours)
def transformer(
    problem: Problem,
    *,
    layers: int | None = None,
    heads: int | None = None,
    attention: str | None = None,
    T: int | None = None,
    batch_size: int | None = None,
    gradient_bound: float | None = None,
    step_size: float | None = None,
    label_bound: float | None = None,
    adjacency: str | None = None,
) -> Mechanism:
    """A transformer of attention layers alone, trained by DP-SGD with Adam.

    A linear layer sees a prompt only through its Gram matrix, so L does not slow a step.

    Args:
        problem: The public sizes and budget.
        layers: 3 by default.
        heads: In each layer; 1 by default.
        attention: "linear", the default, or "softmax".
        T: The steps; 600 by default.
        batch_size: The prompts in a step, on average; by default enough for about 20 passes.
        gradient_bound: Each prompt's gradient is clipped to this norm; 0.3 by default.
        step_size: Adam's first learning rate, which falls along a cosine.
        label_bound: Three times the labels' usual size. It sets their unit, and clips nothing.
        adjacency: "replace-one", the default, or "add_remove".
    """
    layers, heads = checked_count("layers", layers) or 3, checked_count("heads", heads) or 1
    attention, D = LINEAR if attention is None else attention, problem.D
    if attention not in (LINEAR, SOFTMAX):
        raise unknown("attention", attention, (LINEAR, SOFTMAX))
    C, _ = problem.bounds(label_bound)
    units = np.float32([problem.input_norm / math.sqrt(D)] * D + [C / 3])  # type: ignore[arg-type]
    weights = _initial_weights(layers, heads, D + 1)
    start = Transformer(*weights, units, attention)  # type: ignore[arg-type]
    made = train_on_prompts(
        problem,
        squared_error,
        weights,
        records=Partial(training_rows, start),
        release=Partial(_with_weights, start),
        reads=GRAM if attention == LINEAR else EXAMPLES,
        usual_rate=0.1 / math.sqrt(D + 1),
        T=T,
        batch_size=checked_count("batch_size", batch_size),
        gradient_bound=checked_scale("gradient_bound", gradient_bound) or 0.3,
        step_size=checked_scale("step_size", step_size),
        adjacency=adjacency,
    )
    own = {"layers": layers, "heads": heads, "attention": attention, "label_bound": C}
    return dataclasses.replace(made, settings={**made.settings, **own})


def _initial_weights(layers: int, heads: int, width: int) -> Weights:
    """Return a fixed start near P = −Q ∝ I. From a random one, one run in five has a wrong sign."""
    P, Q = 0.03 * np.random.default_rng(0).standard_normal((2, layers, heads, width, width), "f")
    diagonal = np.eye(width, dtype=P.dtype) * (0.3 / math.sqrt(heads))
    return P - diagonal, Q + diagonal


def _with_weights(start: Transformer, weights: Weights) -> Transformer:
    return Transformer(*weights, start.units, start.attention)
