"""The method `dpsgd`: what a user would otherwise do, which is DP-SGD on the head itself."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from dpjax.noisyhead.head import Head
from dpjax.noisyhead.neighbours import neighbours
from dpjax.noisyhead.problem import Problem, checked_count, checked_scale, penalty
from dpjax.noisyhead.prompts import Features, Prompts, featurize
from dpjax.noisyhead.training import cosine_adam, train_on_prompts
from dpjax.privacy import Mechanism
from dpjax.privacy.arrays import matmul
from dpjax.privacy.family import with_neighbours


@with_neighbours(neighbours, "opposite targets")
def dpsgd(
    problem: Problem,
    *,
    lam: float | None = None,
    T: int | None = None,
    label_bound: float | None = None,
    feature_bound: float | None = None,
    gradient_bound: float | None = None,
    step_size: float | None = None,
) -> Mechanism:
    """Full-batch Adam on a linear-attention layer, with clipped and noised gradients.

    Args:
        problem: The public sizes and budget.
        lam: The ridge penalty λ; by default the size of the noise.
        T: The steps; 100 by default.
        label_bound: The targets' scale C, which only sets other defaults.
        feature_bound: The scale G of ‖Z‖, likewise.
        gradient_bound: Each prompt's gradient is clipped to this norm; CG/3 by default.
        step_size: Adam's first learning rate, which falls along a cosine.
    """
    C, G = problem.bounds(label_bound, feature_bound)
    lam = checked_scale("lam", lam) or penalty(problem, G)
    T = checked_count("T", T) or 100
    # By default, twice a typical gradient at the start.
    clip = checked_scale("gradient_bound", gradient_bound) or C * G / 3
    # Adam moves an entry by about this a step; the optimum's entries are below C/G or CG/λ.
    rate = checked_scale("step_size", step_size) or 10 / T * C * G / (G**2 + lam)
    made = train_on_prompts(
        problem,
        half_squared_error,
        jnp.zeros((problem.D, problem.D)),
        records=Partial(featurize),
        release=Partial(Head),
        optimizer=cosine_adam(rate, T, eps=1e-20, penalty=lam),
        T=T,
        batch_size=problem.N,
        gradient_bound=clip,
    )
    settings = {"lam": lam, "T": T, "label_bound": C, "feature_bound": G}
    settings |= {"gradient_bound": clip, "step_size": rate}
    return dataclasses.replace(made, kernel=Partial(_fit, made.kernel), settings=settings)


@jax.jit
def _fit(train: Partial, key: jax.Array, prompts: Prompts | Features) -> Head:
    """Return the trained head, in the prompts' own dtype."""
    return Head(train(key, prompts).gamma.astype(featurize(prompts).query.dtype))


def half_squared_error(gamma: jax.Array, prompt: Features) -> jax.Array:
    """Return the loss of the answer ⟨Γ, Z⟩ to one prompt."""
    return (jnp.sum(matmul(prompt.query, gamma) * prompt.context) - prompt.target) ** 2 / 2
