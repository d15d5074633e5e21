"""`privacy.dpsgd` on prompts, with defaults that follow from a problem's sizes and budget."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax import privacy
from dpjax.errors import positive
from dpjax.noisyhead.problem import Problem, checked_count, checked_scale
from dpjax.noisyhead.prompts import Features, Prompts, Shape, training_features
from dpjax.privacy import Mechanism
from dpjax.privacy.dpsgd import split_model
from dpjax.privacy.sampling import ADD_REMOVE, REPLACE
from dpjax.pytrees import Static

if TYPE_CHECKING:
    import optax

_STEPS = 600


def train_on_prompts(
    problem: Problem,
    loss: Callable[[Any, Any], jax.Array],
    params: Any,
    *,
    records: Partial,
    release: Partial,
    reads: str | None = None,
    usual_rate: float = 0.01,
    optimizer: "optax.GradientTransformation | None" = None,
    T: int | None,
    batch_size: int | None,
    gradient_bound: float | None,
    step_size: float | None = None,
    adjacency: str | None = None,
) -> Mechanism:
    """Return a mechanism that trains `params` on prompts. The options are `noisyhead.train`'s.

    `records` turns the prompts into the rows that `loss` takes, and `release` turns the trained
    parameters into the result. `usual_rate` suits the model where the noise is slight.
    """
    N, adjacency, T = problem.N, adjacency or REPLACE, checked_count("T", T) or _STEPS
    if batch_size is None:
        # About twenty passes. Fewer would need more noise in all, and more only cost time.
        batch_size = min(N, max(32, min(round(N * 19.2 / T), 4096)))
    clip = checked_scale("gradient_bound", gradient_bound) or 1.0
    rate = None
    if optimizer is None:
        # Adam's steps are of one size whatever the noise, so much noise calls for smaller ones.
        weights = sum(leaf.size for leaf in jax.tree.leaves(split_model(params).trained))
        noise = privacy.gaussian_multiplier(problem.epsilon, problem.delta) * math.sqrt(weights) / N
        rate = usual_rate / math.sqrt((1 + 400 * noise) * max(T / _STEPS, 1))
        rate = rate if step_size is None else positive("step_size", step_size)
        optimizer = cosine_adam(rate, T, eps=1e-8 * clip)
    train = privacy.dpsgd(
        loss,
        params,
        optimizer,
        N=N,
        steps=T,
        batch_size=batch_size,
        clip=clip,
        epsilon=problem.epsilon,
        delta=problem.delta,
        unit=problem.unit,
        adjacency=adjacency,
    )
    settings = {"T": T, "batch_size": batch_size, "gradient_bound": clip, "adjacency": adjacency}
    settings |= {"reads": reads, "step_size": rate}
    sizes = Static((problem.shape, adjacency == ADD_REMOVE))
    kernel = Partial(_train, sizes, records, train.kernel, release)
    return dataclasses.replace(train, kernel=kernel, settings=settings)


def cosine_adam(
    rate: float, steps: int, *, eps: float, penalty: float = 0.0
) -> "optax.GradientTransformation":
    """Return Adam with a cosine decay and a ridge penalty. Its numbers are traced, not compiled."""
    import optax  # it takes a second, which the other methods need not pay

    numbers = rate, steps, eps, penalty
    return optax.GradientTransformation(Partial(_init, numbers), Partial(_update, numbers))


def _adam(rate: ArrayLike, steps: ArrayLike, eps: Any, penalty: Any) -> Any:
    import optax

    return optax.chain(
        optax.add_decayed_weights(penalty),
        optax.adam(lambda t: rate * (1 + jnp.cos(jnp.pi * t / steps)) / 2, eps=eps),
    )


def _init(numbers: tuple[Any, ...], params: Any) -> Any:
    return _adam(*numbers).init(params)


def _update(numbers: tuple[Any, ...], gradient: Any, state: Any, params: Any) -> Any:
    return _adam(*numbers).update(gradient, state, params)


@jax.jit
def _train(
    sizes: Static,
    records: Partial,
    train: Partial,
    release: Partial,
    key: jax.Array,
    prompts: Prompts | Features,
) -> Any:
    shape, takes_any_number = sizes.value
    N = len(prompts.query) if takes_any_number and hasattr(prompts, "query") else shape.N  # type: ignore[arg-type]
    training_features(prompts, Shape(N, shape.D))  # for its checks
    return release(train(key, records(prompts)).value)
