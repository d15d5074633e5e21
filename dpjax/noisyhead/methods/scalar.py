"""The methods `scalar`, a head with one weight, and `shrunk`, a full head shrunk toward it."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.noisyhead.head import Head
from dpjax.noisyhead.neighbours import among_others
from dpjax.noisyhead.newton import SQUARES, fit_head, fit_scalar, head_shares, share_budget
from dpjax.noisyhead.problem import Problem
from dpjax.noisyhead.prompts import Features, Prompts, Shape, training_features
from dpjax.noisyhead.sizes import find_sizes, sizes_share
from dpjax.privacy import Mechanism
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.release import EXACT
from dpjax.privacy.secure_keys import for_one_run

_UNITS = np.array([2, 3, 2.5, 2.5], np.float32)  # usual sizes; longer tails need more room


@with_neighbours(among_others)
def scalar(
    problem: Problem, *, label_bound: float | None = None, feature_bound: float | None = None
) -> Mechanism:
    """The head Γ = cI, with c from one noisy 2×2 matrix: the baseline that a head has to beat.

    Args:
        problem: The public sizes and budget.
        label_bound: C, three times the targets' usual size; by default the problem's.
        feature_bound: G, twice the usual ‖Z‖; by default the problem's.
    """
    C, G = problem.bounds(label_bound, feature_bound)
    (std,), guarantee = share_budget(problem, [(SQUARES, 1)])
    kernel = Partial(_scalar, problem.shape, G / math.sqrt(problem.D), C / 1.5, std)
    return Mechanism(kernel, guarantee, {"label_bound": C, "feature_bound": G}, noise=EXACT)


@with_neighbours(among_others)
def shrunk(
    problem: Problem, *, label_bound: float | None = None, feature_bound: float | None = None
) -> Mechanism:
    """A full head that departs from `scalar` only as far as the data outweigh the noise.

    It has nothing to tune, and suits any N. It finds the data's scale itself, and falls back on the
    bounds where the noise hides that.

    Args:
        problem: The public sizes and budget.
        label_bound: C, three times the targets' usual size; by default the problem's.
        feature_bound: G, twice the usual ‖Z‖; by default the problem's.
    """
    C, G = problem.bounds(label_bound, feature_bound)
    first = sizes_share(problem, 4)
    stds, guarantee = share_budget(problem, [first, *head_shares(problem, 1 - first[1])])
    norm = problem.input_norm
    units = np.float32([norm, G / 2 / norm, G / 2 / math.sqrt(problem.D), C / 3])  # type: ignore[arg-type]
    kernel = Partial(_shrunk, problem.shape, units, stds)
    return Mechanism(kernel, guarantee, {"label_bound": C, "feature_bound": G}, noise=EXACT)


@for_one_run
def _scalar(
    shape: Shape,
    score_unit: ArrayLike,
    unit: ArrayLike,
    std: ArrayLike,
    key: jax.Array,
    prompts: Prompts | Features,
) -> Head:
    features = training_features(prompts, shape)
    score = jnp.sum(features.query * features.context, axis=1)
    c, _ = fit_scalar(key, score / score_unit, features.target / unit, std)
    return Head(c * unit / score_unit * jnp.eye(shape.D, dtype=c.dtype))


@for_one_run
def _shrunk(
    shape: Shape,
    usual: ArrayLike,
    stds: Sequence[ArrayLike],
    key: jax.Array,
    prompts: Prompts | Features,
) -> Head:
    features, (sizes_key, key) = training_features(prompts, shape), jax.random.split(key)
    q, c, y = features.query, features.context, features.target
    squares = jnp.stack([jnp.sum(q * q, 1), jnp.sum(c * c, 1), jnp.sum(q * c, 1) ** 2, y * y], 1)
    query, context, score, target = find_sizes(sizes_key, squares, usual, stds[0]) * _UNITS
    gamma = fit_head(key, q / query, c / context, y / target, score / query / context, stds[1:])
    return Head(gamma * target / query / context)
