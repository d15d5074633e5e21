"""The methods `pooled`, one slope for all tasks, and `mixed`, which adds a head on what it leaves.

Both first release each column's usual size within a task, so they need no bounds.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.noisyhead import newton
from dpjax.noisyhead.detail import UNSCALED, count_of, gram_of
from dpjax.noisyhead.neighbours import among_others
from dpjax.noisyhead.problem import Problem
from dpjax.noisyhead.prompts import Features, Prompts, Shape, training_features
from dpjax.noisyhead.sizes import find_sizes, sizes_share
from dpjax.noisyhead.slopes import Mixed, head_inputs, inverse, leftover
from dpjax.privacy import Mechanism, clip_norm, gaussian_multiplier
from dpjax.privacy.arrays import matmul
from dpjax.privacy.exact_sum import in_blocks, pairwise_sum
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.noise import noisy_sums
from dpjax.privacy.release import EXACT
from dpjax.privacy.secure_keys import for_one_run


@with_neighbours(among_others)
def pooled(problem: Problem) -> Mechanism:
    """One slope for all prompts, by private least squares on their examples.

    On a table it is a regression within tasks: the baseline that a head has to beat there.
    """
    return _mechanism(problem, 0)


@with_neighbours(among_others)
def mixed(problem: Problem) -> Mechanism:
    """A slope that all tasks share, and a head that learns from a task's rows how it differs.

    It is the method for tables. The head gets up to half of the budget, and none where the tasks
    are too few for it.
    """
    noise = gaussian_multiplier(problem.epsilon, problem.delta) * math.sqrt(problem.D) / problem.N
    share = 0.5 / (1 + (100 * noise) ** 2)
    return _mechanism(problem, share if share > 0.05 else 0)


def _mechanism(problem: Problem, head: float) -> Mechanism:
    shares = [sizes_share(problem, problem.D + 1)]
    slope = 1 - shares[0][1] - head
    shares += [((2.0, 1), 0.15 * slope), (newton.GRADIENTS, 0.85 * slope)]
    stds, guarantee = newton.share_budget(
        problem, shares + (newton.head_shares(problem, head) if head else [])
    )
    kernel = Partial(_release, problem.shape, np.array(problem.bounded or 0, np.float32), stds)
    return Mechanism(kernel, guarantee, {"reads": UNSCALED}, noise=EXACT)


@for_one_run
def _release(
    shape: Shape,
    usual: ArrayLike,
    stds: Sequence[ArrayLike],
    key: jax.Array,
    prompts: Prompts | Features,
) -> Mixed:
    features, keys = training_features(prompts, shape), jax.random.split(key, 4)
    gram = gram_of(prompts).astype(features.query.dtype)
    # The query counts as one more example, or a task of two rows would teach nothing.
    last = jnp.concatenate([features.query, features.target[:, None]], axis=1)
    share = 1 / (1 + count_of(prompts).astype(gram.dtype)[:, None, None])
    whole = (1 - share) * gram + share * last[:, :, None] * last[:, None]
    sizes = find_sizes(keys[0], jnp.diagonal(whole, axis1=1, axis2=2), usual, stds[0])
    slope = _slope(keys[1], keys[2], whole, sizes, *stds[1:3])
    if not stds[3:]:
        return Mixed(slope, jnp.zeros((shape.D, shape.D), slope.dtype), sizes)
    shared, query, context = head_inputs(slope, sizes, features.query, gram)
    left = (features.target * inverse(sizes[-1]) - shared) / 2
    gamma = newton.fit_head(keys[3], query, context, left, 0.5 / math.sqrt(shape.D), stds[3:])
    return Mixed(slope, gamma, sizes)


def _slope(
    first: jax.Array,
    second: jax.Array,
    gram: jax.Array,
    sizes: jax.Array,
    squares_std: ArrayLike,
    std: ArrayLike,
) -> jax.Array:
    N, scale = len(gram), inverse(sizes[:-1])
    used = scale > 0
    count = jnp.maximum(used.sum(), 1).astype(gram.dtype)
    radius = 2 * jnp.sqrt(count)
    # A Gram matrix that a caller made may be indefinite, so the noise allows for opposite ones.
    squares = (gram[:, :-1, :-1] * scale * scale[:, None] / radius).reshape(N, -1)
    total = noisy_sums(first, pairwise_sum(in_blocks(clip_norm(squares, 1.0)).sum(2)), squares_std)
    total = total.reshape(2 * scale.shape) * radius / N
    curvature = jnp.where(used & used[:, None], (total + total.T) / 2, jnp.eye(len(scale)) * 0.7)
    basis, lengths = newton.whitening(curvature.astype(gram.dtype), squares_std * radius / N)
    white = basis / lengths

    def descent(theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        gradient = matmul(leftover(matmul(white, theta[:, 0]), sizes, gram), white)
        return gradient, jnp.ones((N, 1), gram.dtype)

    theta = newton.solve(second, descent, jnp.ones((len(scale), 1), bool), radius / 4, 1.0, std)
    return matmul(white, theta[:, 0]) * used
