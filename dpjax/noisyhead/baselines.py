"""What a new method has to beat: `dpsgd`, and `ridge`, `least_squares` and `zero`.

Only `dpsgd` has a guarantee.
"""

import dataclasses
import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.sparse.linalg
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.noisyhead.problem import (
    Problem,
    allowed_drift,
    checked_count,
    checked_scale,
    default_clip,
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
    count_examples,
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

if TYPE_CHECKING:
    import optax

_DIRECT_UP_TO = 12  # dimensions


class Weights(NamedTuple):
    """What `dpsgd` trains: the two parts of Γ = gain·(√D/2)·I + rest."""

    gain: jax.Array
    rest: jax.Array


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
    """Train a linear attention layer by full-batch Adam, with clipped and noised gradients.

    The layer is Γ = cI + B, from zero. The gain c learns at any budget, and the steps of B shorten
    as the noise grows. So where B cannot be learnt, this is about as good as `scalar`.

    Args:
        problem: The public sizes and budget.
        lam: The ridge penalty λ on Γ; by default next to none.
        T: The steps; by default from 100 to 300, as the noise falls.
        label_bound: The targets' scale C, which only sets other defaults.
        feature_bound: The scale G of ‖Z‖, likewise.
        gradient_bound: Each prompt's gradient is clipped to this norm; CG/8 by default.
        step_size: Adam's first learning rate for B, which falls along a cosine. That of c is in
            proportion to it.
    """
    C, G = problem.bounds(label_bound, feature_bound)
    lam = checked_scale("lam", lam) or default_penalty(G)
    drift = allowed_drift(problem)
    # Where noise is slight, directions of little curvature can be learnt, and they take more steps.
    T = checked_count("T", T) or round(100 * min(max(drift, 1), 3))
    clip = checked_scale("gradient_bound", gradient_bound) or default_clip(C, G)
    # Adam moves a weight by about its rate at each step, so noise alone carries it √T times as far.
    # The gain's best value is about 2, and its rate lets it travel five times that.
    gain_rate, rest_rate = 20 / T, drift / math.sqrt(T)
    unit = (C / 3) * (G / 2) / ((G / 2) ** 2 + lam)  # the best head for one usual prompt
    rate = checked_scale("step_size", step_size) or unit * rest_rate
    adam = cosine_adam(rate, T, eps=1e-20)
    made = train_on_prompts(
        problem,
        half_squared_error,
        Weights(jnp.zeros(()), jnp.zeros((problem.D, problem.D))),
        records=Partial(featurize),
        release=Partial(_as_head),
        optimizer=adam._replace(update=Partial(_update, adam.update, lam, gain_rate / rest_rate)),
        T=T,
        batch_size=problem.N,
        gradient_bound=clip,
    )
    settings = {"lam": lam, "T": T, "label_bound": C, "feature_bound": G}
    settings |= {"gradient_bound": clip, "step_size": rate}
    return dataclasses.replace(made, kernel=Partial(_fit, made.kernel), settings=settings)


def _as_head(weights: Weights) -> Head:
    """Return the head Γ = cI + B. The gain's factor makes its gradient about half of B's."""
    D = len(weights.rest)
    identity = jnp.eye(D, dtype=weights.rest.dtype)
    return Head(weights.rest + weights.gain * (math.sqrt(D) / 2) * identity)


def _update(
    adam: Partial,
    lam: ArrayLike,
    gain_factor: ArrayLike,
    gradient: Weights,
    state: "optax.OptState",
    weights: Weights,
) -> tuple[Weights, "optax.OptState"]:
    """Return Adam's step and state, with the ridge penalty added and the gain's step lengthened."""
    penalty = jax.grad(lambda w: lam / 2 * jnp.sum(_as_head(w).gamma ** 2))(weights)
    step, state = adam(jax.tree.map(jnp.add, gradient, penalty), state, weights)
    return Weights(step.gain * gain_factor, step.rest), state


def _fit(train: Partial, key: jax.Array, prompts: Prompts | Features) -> Head:
    """Return the trained head, in the prompts' own dtype."""
    return Head(train(key, prompts).gamma.astype(featurize(prompts).query.dtype))


def half_squared_error(weights: Weights, prompt: Features) -> jax.Array:
    """Return the loss of the answer ⟨Γ, Z⟩ to one prompt."""
    # Γ is not formed, so that the trainer sees a dense layer and needs no gradient for each prompt.
    scaled = prompt.query * weights.gain * (math.sqrt(len(prompt.query)) / 2)
    answer = jnp.sum((matmul(prompt.query, weights.rest) + scaled) * prompt.context)
    return (answer - prompt.target) ** 2 / 2


@with_neighbours(neighbours, "opposite targets")
def ridge(problem: Problem, *, lam: float | None = None) -> Mechanism:
    """Ridge regression on the unclipped prompts, without noise: the reference.

    Args:
        problem: The public sizes.
        lam: The ridge penalty λ; by default next to none.
    """
    lam = checked_scale("lam", lam) or default_penalty(problem.bounds()[1])
    return Mechanism(Partial(_ridge, problem.shape, lam), None, {"lam": lam})


@with_neighbours(neighbours, "opposite targets")
def zero(problem: Problem) -> Mechanism:
    """Predict zero: what every method has to beat."""
    return Mechanism(Partial(_zero, problem.shape), None)


@with_neighbours(neighbours, "opposite targets")
def least_squares(problem: Problem) -> Mechanism:
    """Fit a slope to each prompt's own examples, shrunk as far as they are noisy."""
    return Mechanism(Partial(_least_squares, problem.shape), None, {"reads": GRAM})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _LeastSquares:
    least_ridge: jax.Array  # of the trace; it picks the shortest slope where examples are few

    def predict(self, prompts: Prompts | Features) -> jax.Array:
        """Answer each query by ridge regression on its own examples, with an empirical prior."""
        gram, query, n = gram_matrices(prompts), featurize(prompts).query, count_examples(prompts)
        xx, xy, yy, D = gram[:, :-1, :-1], gram[:, :-1, -1], gram[:, -1, -1], query.shape[1]
        trace = jnp.trace(xx, axis1=1, axis2=2)

        def slope(ridge: jax.Array) -> jax.Array:
            matrix = xx + (ridge * trace + 1e-30)[:, None, None] * jnp.eye(D, dtype=xx.dtype)
            return jnp.linalg.solve(matrix, xy[..., None])[..., 0]

        # For a normal slope, the best ridge is the noise's variance over n times the signal's.
        unexplained = jnp.maximum(yy - jnp.sum(slope(self.least_ridge) * xy, axis=1), 0)
        noise = unexplained * n / jnp.maximum(n - D, 1)
        signal = jnp.maximum(yy - noise, 0.01 * yy)
        return jnp.sum(query * slope(self.least_ridge + noise / (n * signal + 1e-30)), axis=1)


def _least_squares(shape: Shape, key: jax.Array, prompts: Prompts | Features) -> _LeastSquares:
    return _LeastSquares(jnp.full((), 1e-6, training_features(prompts, shape).query.dtype))


def solve_ridge(features: Features, lam: ArrayLike, right: jax.Array | None = None) -> jax.Array:
    """Return (NλI + ZᵀZ)⁻¹ times `right`, by default Zᵀy. A large D takes conjugate gradients."""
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
    """Return the ridge head, without losing the other prompts beside a huge one."""
    features = training_features(prompts, shape)
    # A Z that outweighs all others would round them away in ZᵀZ, so it is a rank-one update.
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
    """Return Σ weight·Z over the prompts."""
    return einsum("ni,nj->ij", features.query * weights[:, None], features.context)
