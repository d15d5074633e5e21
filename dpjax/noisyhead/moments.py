"""The method `moments`: release ZᵀZ and Zᵀy once, and solve."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.errors import InputError, positive
from dpjax.noisyhead.head import Head
from dpjax.noisyhead.problem import Problem
from dpjax.noisyhead.prompts import (
    Features,
    Prompts,
    clip_features,
    gram,
    training_features,
    weighted_sum,
)
from dpjax.privacy import Mechanism, add_gaussian_noise, compose, gaussian_multiplier
from dpjax.privacy.mechanism import certify
from dpjax.privacy.precision import matmul


def moments(
    problem: Problem,
    *,
    lam: float | None = None,
    label_bound: float | None = None,
    feature_bound: float | None = None,
) -> Mechanism:
    """Two Gaussian releases that share the budget. The solve costs D⁶, so it suits a small D."""
    C, G = problem.bounds(label_bound, feature_bound)
    lam = problem.penalty(lam, G)
    multiplier = gaussian_multiplier(problem.epsilon, problem.delta, steps=2)
    stds, guarantees = zip(
        *(certify(s, multiplier, problem.delta, unit=problem.unit) for s in sensitivities(C, G)),
        strict=True,
    )
    settings = {"lam": lam, "label_bound": C, "feature_bound": G}
    return Mechanism(Partial(_release, C, G, lam, stds), compose(*guarantees), settings)


def sensitivities(C: float, G: float) -> tuple[float, float]:
    """Of ZᵀZ and Zᵀy. ‖zzᵀ − z′z′ᵀ‖² = ‖z‖⁴ + ‖z′‖⁴ − 2⟨z, z′⟩² ≤ 2G⁴."""
    return math.sqrt(2) * G**2, 2 * C * G


def refit(head: Head, lam: float) -> Head:
    """A `moments` head solved again at another λ, at no cost in privacy."""
    if head.gram is None or head.cross is None:
        raise InputError("only a head from the method moments can be refitted")
    return dataclasses.replace(head, gamma=_solve(head.gram, head.cross, positive("lam", lam)))


@jax.jit
def _release(
    C: ArrayLike,
    G: ArrayLike,
    lam: ArrayLike,
    stds: tuple[ArrayLike, ArrayLike],
    key: jax.Array,
    prompts: Prompts | Features,
) -> Head:
    features = clip_features(training_features(prompts), C, G)
    N = len(features.target)
    gram_key, cross_key = jax.random.split(key)
    second = add_gaussian_noise(gram_key, gram(features), stds[0]) / N
    second = (second + second.T) / 2
    cross = add_gaussian_noise(cross_key, weighted_sum(features.target, features), stds[1]) / N
    return Head(_solve(second, cross, lam), second, cross)


@jax.jit
def _solve(second: jax.Array, cross: jax.Array, lam: ArrayLike) -> jax.Array:
    values, vectors = jnp.linalg.eigh(second)
    coordinates = matmul(cross.ravel(), vectors) / (jnp.maximum(values, 0) + lam)
    return matmul(vectors, coordinates).reshape(cross.shape)
