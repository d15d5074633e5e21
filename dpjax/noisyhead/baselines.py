"""What a new method has to beat: `dpsgd`, and `ridge`, `least_squares` and `zero`.

Only `dpsgd` has a guarantee.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import jax.scipy.sparse.linalg
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.noisyhead.problem import (
    Problem,
    checked_count,
    checked_scale,
    default_penalty,
    neighbours,
)
from dpjax.noisyhead.prompts import (
    GRAM,
    Features,
    Head,
    Prompts,
    Shape,
    apply_head,
    featurize,
    flat_features,
    gram_matrices,
    training_features,
)
from dpjax.noisyhead.training import cosine_adam, train_on_prompts
from dpjax.privacy import Mechanism
from dpjax.privacy.arrays import einsum, matmul
from dpjax.privacy.clipping import polar
from dpjax.privacy.family import with_neighbours

_DIRECT_UP_TO = 12  # dimensions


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
    lam = checked_scale("lam", lam) or default_penalty(problem, G)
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


@with_neighbours(neighbours, "opposite targets")
def ridge(problem: Problem, *, lam: float | None = None) -> Mechanism:
    """Ridge regression on the unclipped prompts, without noise: the reference.

    Args:
        problem: The public sizes.
        lam: The ridge penalty λ; by default next to none.
    """
    noiseless = Problem(N=problem.N, L=problem.L, D=problem.D, epsilon=math.inf, delta=0.5)
    lam = checked_scale("lam", lam) or default_penalty(noiseless, noiseless.bounds()[1])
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
        gram, query = gram_matrices(prompts), featurize(prompts).query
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
        z = flat_features(features)
        matrix = einsum("ni,nj->ij", z, z) + N * lam * jnp.eye(D * D, dtype=right.dtype)
        return jnp.linalg.solve(matrix, right.ravel()).reshape(D, D)

    def product(gamma: jax.Array) -> jax.Array:
        return _weighted_sum(apply_head(gamma, features), features) + N * lam * gamma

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
