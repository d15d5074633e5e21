"""The method `transformer`: layers of linear or softmax attention, trained by DP-SGD."""

import dataclasses
import math

import numpy as np
from jax.tree_util import Partial

from dpjax.errors import unknown
from dpjax.noisyhead import network
from dpjax.noisyhead.detail import EXAMPLES, GRAM
from dpjax.noisyhead.neighbours import canary
from dpjax.noisyhead.network import LINEAR, SOFTMAX, Transformer, Weights
from dpjax.noisyhead.problem import Problem, checked_count, checked_scale
from dpjax.noisyhead.training import train_on_prompts
from dpjax.privacy import Mechanism
from dpjax.privacy.family import with_neighbours


@with_neighbours(canary)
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
        network.squared_error,
        weights,
        records=Partial(network.records, start),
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
