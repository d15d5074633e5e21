"""The method `dpsgd`: what a user would otherwise do, with Flax and optax."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.noisyhead.head import Head
from dpjax.noisyhead.neighbours import neighbours
from dpjax.noisyhead.problem import Problem, checked_count, checked_scale, penalty
from dpjax.noisyhead.prompts import Features, Prompts, Shape, training_features
from dpjax.privacy import Mechanism, calibrate
from dpjax.privacy.exact_sum import rounding_allowance
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.noise import noisy_sums
from dpjax.privacy.release import EXACT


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
    # Replacing a prompt removes one clipped gradient and adds another.
    bound = 2 * clip * rounding_allowance(problem.N)
    std, guarantee = calibrate(bound, problem.epsilon, problem.delta, unit=problem.unit, steps=T)
    settings = {"lam": lam, "T": T, "label_bound": C, "feature_bound": G}
    settings |= {"gradient_bound": clip, "step_size": rate}
    return Mechanism(
        Partial(_train, problem.shape, lam, T, clip, rate, std), guarantee, settings, noise=EXACT
    )


@jax.jit
def _train(
    shape: Shape,
    lam: ArrayLike,
    T: ArrayLike,
    clip: ArrayLike,
    rate: ArrayLike,
    std: ArrayLike,
    key: jax.Array,
    prompts: Prompts | Features,
) -> Head:
    # Flax and optax take a second to import, which the other methods need not pay.
    import optax
    from flax import nnx

    from dpjax.noisyhead.layer import LinearAttention, clipped_gradient_sum

    features = training_features(prompts, shape)
    (N, D), dtype = features.query.shape, features.query.dtype
    graph, params = nnx.split(LinearAttention(D, dtype))
    optimizer = optax.chain(
        optax.add_decayed_weights(lam),
        optax.scale_by_adam(eps=1e-20),
        optax.scale_by_schedule(lambda t: -(1 + jnp.cos(jnp.pi * t / T)) / 2 * rate),
    )

    def step(_: jax.Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        key, params, optimizer_state = state
        key, noise_key = jax.random.split(key)
        # optax's own private aggregate draws its noise from `jax.random.normal`.
        total = noisy_sums(noise_key, clipped_gradient_sum(graph, params, features, clip), std)
        mean = jax.tree.map(lambda leaf: leaf / N, total)
        updates, optimizer_state = optimizer.update(mean, optimizer_state, params)
        return key, optax.apply_updates(params, updates), optimizer_state

    _, params, _ = jax.lax.fori_loop(0, T, step, (key, params, optimizer.init(params)))
    return Head(nnx.merge(graph, params).gamma())
