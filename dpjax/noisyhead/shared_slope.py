"""The methods `pooled`, one slope for all tasks, and `mixed`, which adds a head on what it leaves.

Both first release each column's usual size within a task, so they need no bounds.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.errors import InputError
from dpjax.noisyhead.least_squares import (
    GRADIENTS,
    STEPS,
    find_sizes,
    fit_head,
    fit_with_noise,
    head_shares,
    newton_solve,
    noisy_array,
    share_budget,
    sizes_share,
    whitening,
)
from dpjax.noisyhead.problem import Problem, crowded_neighbours
from dpjax.noisyhead.prompts import (
    UNSCALED,
    Features,
    Prompts,
    Shape,
    count_examples,
    featurize,
    gram_matrices,
    training_features,
)
from dpjax.noisyhead.scaling import Columns
from dpjax.privacy import Mechanism, clip_norm, clip_value, gaussian_multiplier
from dpjax.privacy.arrays import matmul
from dpjax.privacy.exact_sum import in_blocks, pairwise_sum
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.noise_ahead import Draws
from dpjax.privacy.release import EXACT, LAYOUT, Facts, Release
from dpjax.pytrees import static_field

_REACH = 8.0  # usual sizes; a value beyond it is more often a slip than a trend


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixed(Release):
    """What `pooled` and `mixed` release. Under a guarantee, all of it may be published.

    Attributes:
        slope: The shared slope, (D,), between columns that are divided by their `sizes`.
        gamma: The head on what the slope leaves, (D, D). It is zero from `pooled`.
        sizes: The usual size of each x and of y within a prompt, (D + 1,). It is 0 for a column
            without bounds that could not be told from a constant, which is then not used.
        columns: The names and bounds of the table that it was fitted on, if any.
        guarantee: None if it is not private.
        noise: How its noise was made: "exact", "floating-point", "unstated" or "seeded".
    """

    family = "noisyhead"

    slope: jax.Array
    gamma: jax.Array
    sizes: jax.Array
    columns: Columns | None = static_field(None)

    @property
    def is_batch(self) -> bool:
        """Whether it holds several draws from vmap."""
        return jnp.ndim(self.gamma) != 2

    @property
    def public_facts(self) -> Facts:
        """The columns, and the kind of model."""
        return super().public_facts | {"model": {"format": LAYOUT, "kind": "mixed"}}

    def predict(self, prompts: Prompts | Features) -> jax.Array:
        """Answer each prompt's query with the slope, and the head's correction from its examples.

        Args:
            prompts: N prompts in the same D dimensions. They are not protected.

        Returns:
            The answers, (N,).
        """
        if (D := (query := featurize(prompts).query).shape[1]) != len(self.slope):
            raise InputError(f"the head has D={len(self.slope)}, but the prompts have D={D}")
        shared, query, context = head_inputs(self.slope, self.sizes, query, gram_matrices(prompts))
        own = jnp.sum(matmul(query, self.gamma) * context, axis=1)
        return (shared + 2 * own) * self.sizes[-1]


def safe_inverse(sizes: jax.Array) -> jax.Array:
    """Return 1/size for each column, and 0 for one that is not used."""
    return jnp.where(sizes > 0, 1 / sizes, 0)


def residual_context(slope: jax.Array, sizes: jax.Array, gram: jax.Array) -> jax.Array:
    """Return the mean of x·(y − slope·x) over each prompt's examples, in the columns' sizes."""
    weights = jnp.append(-slope, 1) * safe_inverse(sizes)
    return jnp.sum(gram[:, :-1] * weights, axis=-1) * safe_inverse(sizes[:-1])


def head_inputs(
    slope: jax.Array, sizes: jax.Array, query: jax.Array, gram: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the slope's prediction, and the head's query and context, of about norm ½."""
    query, root = clip_value(query * safe_inverse(sizes[:-1]), _REACH), math.sqrt(len(slope))
    # A prompt whose x spreads widely has a large context for the same slope.
    spread = jnp.diagonal(gram, axis1=1, axis2=2)[:, :-1] * safe_inverse(sizes[:-1]) ** 2
    context = 2 * residual_context(slope, sizes, gram) / (1 + spread)
    return matmul(query, slope), clip_norm(query / (2 * root), 1.0), clip_norm(context / root, 1.0)


@with_neighbours(crowded_neighbours)
def pooled(problem: Problem) -> Mechanism:
    """One slope for all prompts, by private least squares on their examples.

    On a table it is a regression within tasks: the baseline that a head has to beat there.
    """
    return _mechanism(problem, 0)


@with_neighbours(crowded_neighbours)
def mixed(problem: Problem) -> Mechanism:
    """A slope that all tasks share, and a head that learns from a task's rows how it differs.

    It is the method for tables. The head gets up to half of the budget, and none where the tasks
    are too few for it.
    """
    noise = gaussian_multiplier(problem.epsilon, problem.delta) * math.sqrt(problem.D) / problem.N
    share = 0.5 / (1 + (100 * noise) ** 2)
    return _mechanism(problem, share if share > 0.05 else 0)


def _mechanism(problem: Problem, head: float) -> Mechanism:
    """Return the mechanism that gives the head this share of the budget."""
    shares = [sizes_share(problem, problem.D + 1)]
    slope = 1 - shares[0][1] - head
    shares += [((2.0, 1), 0.15 * slope), (GRADIENTS, 0.85 * slope)]
    stds, guarantee = share_budget(problem, shares + (head_shares(problem, head) if head else []))
    fit = Partial(_release, np.array(problem.bounded or 0, np.float32))
    kernel = Partial(fit_with_noise, fit, problem.shape, stds)
    return Mechanism(kernel, guarantee, {"reads": UNSCALED}, noise=EXACT)


def _release(usual: ArrayLike, shape: Shape, prompts: Prompts | Features, draws: Draws) -> Mixed:
    """Return the columns' sizes, the shared slope and, if it has a budget, the head."""
    features = training_features(prompts, shape)
    gram = gram_matrices(prompts).astype(features.query.dtype)
    # The query counts as one more example, or a task of two rows would teach nothing.
    last = jnp.concatenate([features.query, features.target[:, None]], axis=1)
    share = 1 / (1 + count_examples(prompts).astype(gram.dtype)[:, None, None])
    whole = (1 - share) * gram + share * last[:, :, None] * last[:, None]
    sizes = find_sizes(draws[0], jnp.diagonal(whole, axis1=1, axis2=2), usual)
    slope, rest = _fit_slope(draws[1 : 2 + STEPS], whole, sizes), draws[2 + STEPS :]
    if not len(rest.std):
        return Mixed(slope, jnp.zeros((shape.D, shape.D), slope.dtype), sizes)
    shared, query, context = head_inputs(slope, sizes, features.query, gram)
    left = (features.target * safe_inverse(sizes[-1]) - shared) / 2
    gamma = fit_head(rest, query, context, left, 2 * math.sqrt(shape.D))
    return Mixed(slope, gamma, sizes)


def _fit_slope(draws: Draws, gram: jax.Array, sizes: jax.Array) -> jax.Array:
    """Return the slope that all prompts share, by private least squares on their Gram matrices."""
    N, scale = len(gram), safe_inverse(sizes[:-1])
    used = scale > 0
    count = jnp.maximum(used.sum(), 1).astype(gram.dtype)
    radius = 2 * jnp.sqrt(count)
    # A Gram matrix that a caller made may be indefinite, so the noise allows for opposite ones.
    squares = (gram[:, :-1, :-1] * scale * scale[:, None] / radius).reshape(N, -1)
    total = noisy_array(draws[0], pairwise_sum(in_blocks(clip_norm(squares, 1.0)).sum(2)))
    total = total.reshape(2 * scale.shape) * radius / N
    curvature = jnp.where(used & used[:, None], (total + total.T) / 2, jnp.eye(len(scale)) * 0.7)
    _, white = whitening(curvature.astype(gram.dtype), draws.std[0, 0] * radius / N)

    def descent(theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        gradient = matmul(residual_context(matmul(white, theta[:, 0]), sizes, gram), white)
        return gradient, jnp.ones((N, 1), gram.dtype)

    theta = newton_solve(draws[1:], descent, np.ones((len(scale), 1), bool), radius / 4, 1.0)
    return matmul(white, theta[:, 0]) * used
