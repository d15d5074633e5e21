"""The methods `ridge` and `zero`, which have no guarantee."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import jax.scipy.sparse.linalg
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.noisyhead.head import Head
from dpjax.noisyhead.problem import Problem
from dpjax.noisyhead.prompts import Features, Prompts, Shape, apply, flatten, training_features
from dpjax.privacy import Mechanism
from dpjax.privacy.precision import einsum

_DIRECT_UP_TO = 12  # dimensions


def ridge(problem: Problem, *, lam: float | None = None) -> Mechanism:
    """The reference, on unclipped data."""
    noiseless = dataclasses.replace(problem, epsilon=math.inf)
    lam = noiseless.penalty(lam, problem.bounds(None, None)[1])
    return Mechanism(Partial(_ridge, problem.shape, lam), None, {"lam": lam})


def zero(problem: Problem) -> Mechanism:
    """Γ = 0: what a method has to beat."""
    return Mechanism(Partial(_zero, problem.shape), None)


def solve_ridge(features: Features, lam: ArrayLike, right: jax.Array | None = None) -> jax.Array:
    """(NλI + ZᵀZ)⁻¹ times `right`, by default Zᵀy. Conjugate gradients when D² is large."""
    N, D = features.query.shape
    right = _weighted_sum(features.target, features) if right is None else right
    if D <= _DIRECT_UP_TO:
        z = flatten(features)
        matrix = einsum("ni,nj->ij", z, z) + N * lam * jnp.eye(D * D, dtype=right.dtype)
        return jnp.linalg.solve(matrix, right.ravel()).reshape(D, D)

    def product(gamma: jax.Array) -> jax.Array:
        return _weighted_sum(apply(gamma, features), features) + N * lam * gamma

    return jax.scipy.sparse.linalg.cg(product, right, tol=10 * float(jnp.finfo(right.dtype).eps))[0]


@jax.jit
def _ridge(shape: Shape, lam: ArrayLike, key: jax.Array, prompts: Prompts | Features) -> Head:
    return Head(solve_ridge(training_features(prompts, shape), lam))


@jax.jit
def _zero(shape: Shape, key: jax.Array, prompts: Prompts | Features) -> Head:
    query = training_features(prompts, shape).query
    return Head(jnp.zeros(2 * query.shape[1:], query.dtype))


def _weighted_sum(weights: jax.Array, features: Features) -> jax.Array:
    return einsum("ni,nj->ij", features.query * weights[:, None], features.context)
