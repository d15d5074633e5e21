"""The loop that trains a model on prompts by DP-SGD, and its defaults."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from dpjax.errors import InputError, count, positive
from dpjax.limits import check_limit
from dpjax.noisyhead.problem import Problem
from dpjax.noisyhead.prompts import Features, Prompts, Shape, training_features
from dpjax.privacy import Mechanism, gaussian_multiplier
from dpjax.privacy.exactness import mark_public
from dpjax.privacy.release import EXACT
from dpjax.privacy.sampling import ADD_REMOVE, REPLACE
from dpjax.privacy.training import Steps, noisy_gradient, plan_steps
from dpjax.pytrees import Static

_STEPS = 600


class Learner(NamedTuple):
    """What `train_learner` needs of a model. Each is a static function."""

    start: Callable[..., Any]  # (start, key) -> parameters
    records: Callable[..., Any]  # (start, prompts) -> a pytree with a row for each prompt
    gradients: Callable[
        ..., Any
    ]  # (parameters, some records, their keys) -> theirs, on the last axis
    release: Callable[..., Any]  # (start, parameters)


def train_learner(
    problem: Problem,
    learner: Learner,
    start: Any,
    reads: str,
    usual_rate: float,
    optimizer: Any = None,
    *,
    T: Any,
    batch_size: Any,
    gradient_bound: Any,
    step_size: Any,
    adjacency: Any,
) -> Mechanism:
    """`usual_rate` is the learning rate that suits the model where the noise is slight."""
    N, adjacency = problem.N, adjacency or REPLACE
    T = _STEPS if T is None else check_limit("noisyhead", "T", count("T", T))
    # About twenty passes. Fewer would need more noise in all, and more only cost time.
    size = min(N, max(32, min(round(N * 19.2 / T), 4096)))
    size = size if batch_size is None else count("batch_size", batch_size)
    clip = 1.0 if gradient_bound is None else positive("gradient_bound", gradient_bound)
    if not 1e-12 <= clip <= 1e12:
        raise InputError(f"gradient_bound must be from 1e-12 to 1e12, got {clip:g}")
    facts: dict[str, Any] = {"unit": problem.unit, "adjacency": adjacency, "clip": clip}
    plan, guarantee = plan_steps(
        N, problem.epsilon, problem.delta, steps=T, batch_size=size, **facts
    )
    # Adam's steps are of one size whatever the noise, so much noise calls for smaller ones.
    weights = sum(leaf.size for leaf in jax.tree.leaves(start))
    noise = gaussian_multiplier(problem.epsilon, problem.delta) * math.sqrt(weights) / N
    rate = usual_rate / math.sqrt((1 + 400 * noise) * max(T / _STEPS, 1))
    rate = rate if step_size is None else positive("step_size", step_size)
    settings = {"T": T, "batch_size": size, "gradient_bound": clip, "adjacency": adjacency}
    settings |= {"reads": reads, "step_size": None if optimizer else rate}
    fixed = Static((learner, optimizer, problem.shape, adjacency == ADD_REMOVE))
    return Mechanism(Partial(_descend, fixed, plan, rate, start), guarantee, settings, noise=EXACT)


@jax.jit
def _descend(
    fixed: Static, plan: Steps, rate: Any, start: Any, key: jax.Array, prompts: Prompts | Features
) -> Any:
    import optax

    learner, optimizer, shape, any_number = fixed.value
    N = len(prompts.query) if any_number and hasattr(prompts, "query") else shape.N  # type: ignore[arg-type]
    training_features(prompts, Shape(N, shape.D))  # for its checks
    records = learner.records(start, prompts)
    if not N:  # one prompt that adds nothing
        records = jax.tree.map(_with_blank_row, records)
    optimizer = optimizer or optax.adam(
        lambda t: rate * (1 + jnp.cos(jnp.pi * t / plan.count)) / 2, eps=1e-8 * plan.clip
    )
    start_key, model_key, key = jax.random.split(key, 3)
    model_key = _fast(model_key)

    def step(t: jax.Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        def gradients(params: Any, positions: jax.Array) -> Any:
            some = jax.tree.map(lambda x: x[positions], records)
            keys = jax.vmap(jax.random.fold_in, (None, 0))(
                jax.random.fold_in(model_key, t), positions
            )
            return learner.gradients(params, some, keys)

        params, memory = state
        mean = noisy_gradient(jax.random.fold_in(key, t), plan, gradients, params, max(N, 1))
        updates, memory = optimizer.update(mean, memory, params)
        return optax.apply_updates(params, updates), memory

    params = learner.start(start, _fast(start_key))
    params, _ = jax.lax.fori_loop(0, plan.count, step, (params, optimizer.init(params)))
    return learner.release(start, params)


def _with_blank_row(rows: jax.Array) -> jax.Array:
    """Pad the data itself, so that an empty data set is traced and labelled like any other."""
    widths = [(0, 1, 0)] + [(0, 0, 0)] * (rows.ndim - 1)
    return jax.lax.pad(rows, jnp.full((), jnp.nan, rows.dtype), widths)


def _fast(key: jax.Array) -> jax.Array:
    """For initial weights and dropout, on which no guarantee rests."""
    bits = mark_public(jax.random.bits(key, (2,), jnp.uint32))
    return jax.random.wrap_key_data(bits, impl="threefry2x32")
