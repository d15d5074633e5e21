"""The method `transformer`: layers of linear or softmax attention, trained by DP-SGD."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from dpjax.errors import unknown
from dpjax.noisyhead import network
from dpjax.noisyhead.detail import EXAMPLES, GRAM
from dpjax.noisyhead.neighbours import canary
from dpjax.noisyhead.network import LINEAR, SOFTMAX, Transformer
from dpjax.noisyhead.problem import Problem, checked_count, checked_scale
from dpjax.noisyhead.training import Learner, train_learner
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
    blank: Any = np.zeros((layers, heads, D + 1, D + 1), np.float32)
    made = train_learner(
        problem,
        _LEARNER,
        Transformer(blank, blank, units, attention),  # type: ignore[arg-type]
        GRAM if attention == LINEAR else EXAMPLES,
        0.1 / math.sqrt(D + 1),
        T=T,
        batch_size=checked_count("batch_size", batch_size),
        gradient_bound=checked_scale("gradient_bound", gradient_bound) or 0.3,
        step_size=checked_scale("step_size", step_size),
        adjacency=adjacency,
    )
    own = {"layers": layers, "heads": heads, "attention": attention, "label_bound": C}
    return dataclasses.replace(made, settings={**made.settings, **own})


def _start(blank: Transformer, key: jax.Array) -> Any:
    """Near P = −Q ∝ I. From a start that is all random, one run in five learns a wrong sign."""
    _, heads, width, _ = shape = blank.values.shape
    P, Q = 0.03 * jax.random.normal(key, (2, *shape), blank.values.dtype)
    diagonal = np.eye(width, dtype=P.dtype) * (0.3 / math.sqrt(heads))
    return P - diagonal, Q + diagonal


def _release(blank: Transformer, weights: Any) -> Transformer:
    return Transformer(weights[0], weights[1], blank.units, blank.attention)


_LEARNER = Learner(_start, network.records, network.gradients, _release)
