"""The methods `ridge`, `least_squares` and `zero`, which have no guarantee."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import jax.scipy.sparse.linalg
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.noisyhead.detail import GRAM, gram_of
from dpjax.noisyhead.head import Head
from dpjax.noisyhead.neighbours import neighbours
from dpjax.noisyhead.problem import Problem, checked_scale, penalty
from dpjax.noisyhead.prompts import (
    Features,
    Prompts,
    Shape,
    apply,
    featurize,
    flatten,
    training_features,
)
from dpjax.privacy import Mechanism
from dpjax.privacy.arrays import einsum, matmul
from dpjax.privacy.clipping import polar
from dpjax.privacy.family import with_neighbours

_DIRECT_UP_TO = 12  # dimensions


@with_neighbours(neighbours, "opposite targets")
def ridge(problem: Problem, *, lam: float | None = None) -> Mechanism:
    """Ridge regression on the unclipped prompts, without noise: the reference.

    Args:
        problem: The public sizes.
        lam: The ridge penalty λ; by default next to none.
    """
    noiseless = Problem(N=problem.N, L=problem.L, D=problem.D, epsilon=math.inf, delta=0.5)
    lam = checked_scale("lam", lam) or penalty(noiseless, noiseless.bounds()[1])
    return Mechanism(Partial(_ridge, problem.shape, lam), None, {"lam": lam})


@with_neighbours(neighbours, "opposite targets")
def zero(problem: Problem) -> Mechanism:
    """Predict zero: what every method has to beat."""
    return Mechanism(Partial(_zero, problem.shape), None)


@with_neighbours(neighbours, "opposite targets")
def least_squares(problem: Problem) -> Mechanism:
    """Solve each prompt's own examples for a slope. It uses no training prompts at all."""
    return Mechanism(Partial(_least_squares, problem.shape), None, {"reads": GRAM})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _LeastSquares:
    ridge: jax.Array  # of the trace; it picks the shortest slope where examples are few

    def predict(self, prompts: Prompts | Features) -> jax.Array:
        gram, query = gram_of(prompts), featurize(prompts).query
        second = gram[:, :-1, :-1]
        level = self.ridge * jnp.trace(second, axis1=1, axis2=2)[:, None, None] + 1e-30
        slope = jnp.linalg.solve(second + level * jnp.eye(query.shape[1]), gram[:, :-1, -1:])
        return jnp.sum(query * slope[..., 0], axis=1)


def _least_squares(shape: Shape, key: jax.Array, prompts: Prompts | Features) -> _LeastSquares:
    return _LeastSquares(jnp.full((), 1e-6, training_features(prompts, shape).query.dtype))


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
    """A Z that outweighs all others would round them away in ZᵀZ, so it is a rank-one update."""
    features = training_features(prompts, shape)
    sizes = (polar(features.query)[1] * polar(features.context)[1])[:, 0]
    top = sizes.argmax()
    scale = jnp.maximum(sizes[top], 1e-15)
    apart = (jnp.sum((sizes / scale) ** 2) < 1.01) & (sizes[top] ** 2 > 100 * shape.N * lam)
    others = jax.tree.map(lambda x: x.at[top].set(jnp.where(apart, 0, x[top])), features)
    z = apart * matmul(features.query[top, :, None], features.context[top, None] / scale)
    gamma, direction = solve_ridge(others, lam), solve_ridge(others, lam, z)
    residual = features.target[top] / scale - jnp.sum(z * gamma)
    update = direction * residual / (scale**-2 + jnp.sum(z * direction))
    return Head(jnp.where(apart, gamma + update, gamma))


@jax.jit
def _zero(shape: Shape, key: jax.Array, prompts: Prompts | Features) -> Head:
    query = training_features(prompts, shape).query
    return Head(jnp.zeros(2 * query.shape[1:], query.dtype))


def _weighted_sum(weights: jax.Array, features: Features) -> jax.Array:
    return einsum("ni,nj->ij", features.query * weights[:, None], features.context)
