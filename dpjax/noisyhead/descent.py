"""Noisy projected gradient descent on the ridge objective: `published` and `noisyhead`."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dpjax.noisyhead.head import Head
from dpjax.noisyhead.prompts import (
    Features,
    Prompts,
    Shape,
    clip_features,
    second_moments,
    training_features,
)
from dpjax.privacy import clip_norm, clip_value
from dpjax.privacy.arrays import einsum, matmul, norm_margin
from dpjax.privacy.exact_sum import in_blocks, rounding_allowance, sum_of_products
from dpjax.privacy.noise import noisy_sums
from dpjax.pytrees import static_field


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Descent:
    """One descent's public values. The numbers are traced, so they never recompile."""

    shape: Shape

    label_bound: ArrayLike  # C
    feature_bound: ArrayLike  # G
    radius: ArrayLike  # R
    step_size: ArrayLike  # η
    penalty: ArrayLike  # its gradient is penalty·Γ
    steps: ArrayLike
    noise_std: ArrayLike  # on the sum of the gradients
    residual_bound: ArrayLike | None = None
    gradient_bound: ArrayLike | None = None
    as_published: bool = static_field(False)
    use_gram: bool = static_field(False)


def sensitivity(
    C: float,
    G: float,
    R: float,
    residual_bound: float | None = None,
    gradient_bound: float | None = None,
) -> float:
    """How far replacing one prompt can move the sum of the gradients, while ‖Γ‖ ≤ R."""
    gradient = G * min(C + R * G, residual_bound or float("inf"))
    return 2 * min(gradient, gradient_bound or float("inf"))


def gram_pays(shape: Shape, T: int) -> bool:
    """Whether ZᵀZ once is cheaper than a pass over the prompts at each step, and rounds little."""
    return max(T, 36) >= shape.D**2 and allowance(shape, use_gram=True) < 1.01


def allowance(shape: Shape, use_gram: bool) -> float:
    """The factor on the sensitivity for rounding. ZᵀZ·Γ is D² more operations on the total."""
    return rounding_allowance(shape.N, shape.D**2 + 1 if use_gram else 0)


@jax.jit
def descend(plan: Descent, key: jax.Array, prompts: Prompts | Features) -> Head:
    """Γ ← Proj_R(Γ − η[(Σ(⟨Γ,Z⟩ − y)Z + noise)/N + penalty·Γ]), T times."""
    features = training_features(
        prompts, plan.shape, plan.label_bound if plan.as_published else None
    )
    features = clip_features(features, plan.label_bound, plan.feature_bound, not plan.as_published)
    (N, D), dtype = features.query.shape, features.query.dtype
    total = gradient_sum(plan, features)

    def step(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        key, gamma = state
        key, noise_key = jax.random.split(key)
        noisy = noisy_sums(noise_key, total(gamma), plan.noise_std)
        gradient = noisy / N + plan.penalty * gamma
        moved = (gamma - plan.step_size * gradient).astype(dtype)
        return key, clip_norm(moved, plan.radius, axis=None)

    key, start_key = jax.random.split(key)
    start = jnp.zeros((D, D), dtype)
    if plan.as_published:
        start = clip_norm(0.1 * jax.random.normal(start_key, (D, D), dtype), plan.radius, axis=None)
    return Head(jax.lax.fori_loop(0, plan.steps, step, (key, start))[1])


def gradient_sum(plan: Descent, clipped: Features) -> Callable[[jax.Array], jax.Array]:
    """Γ ↦ Σ(⟨Γ,Z⟩ − y)Z, with each residual or each gradient clipped if the plan says so."""
    if plan.use_gram:
        second, cross = second_moments(clipped)
        return lambda gamma: matmul(second, gamma.ravel()).reshape(gamma.shape) - cross

    # With the prompt index last, a step on a CPU is two to three times as fast.
    query, context, target = map(
        in_blocks, (clipped.query, clipped.context, clipped.target[:, None])
    )
    limit = plan.residual_bound
    if plan.gradient_bound is not None:
        norm = jnp.maximum(jnp.linalg.norm(context, axis=1, keepdims=True), 1e-15)  # ‖query‖ ≤ 1
        own = plan.gradient_bound * norm_margin(plan.shape.D, norm.dtype) / norm
        limit = own if limit is None else jnp.minimum(own, limit)

    def total(gamma: jax.Array) -> jax.Array:
        moved = einsum("bij,bjn->bin", jnp.broadcast_to(gamma, (len(query), *gamma.shape)), context)
        residual = jnp.sum(moved * query, axis=1, keepdims=True) - target
        if limit is not None:
            residual = clip_value(residual, limit)
        return sum_of_products(query * residual, context)

    return total
