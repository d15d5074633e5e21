"""Distributions of tasks. Each is a function `(key, N, L, D) -> Prompts`, as a user's may be.

All have E‖x‖² = 1 and E y² = 1, so predicting zero has a risk of 1.
"""

import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError, unknown
from dpjax.io.code import function_named
from dpjax.noisyhead.prompts import Prompts, checked
from dpjax.noisyhead.sampling import sample_prompts
from dpjax.privacy.arrays import einsum

Distribution = Callable[[jax.Array, int, int, int], Prompts]


def isotropic(key: jax.Array, N: int, L: int, D: int) -> Prompts:
    """The paper's: x is uniform on the unit sphere, w ~ N(0, I) and y = ⟨w, x⟩."""
    return sample_prompts(key, N, L, D)


def anisotropic(key: jax.Array, N: int, L: int, D: int) -> Prompts:
    """The sphere is stretched, so that x's variances fall evenly in logarithm by a factor of 25."""
    x, w, _ = _parts(key, N, L, D)
    stretch = np.geomspace(1, 0.2, D, dtype=np.float32)
    return _linear(x * (stretch / np.sqrt(np.mean(stretch**2))), w)


def shifted(key: jax.Array, N: int, L: int, D: int) -> Prompts:
    """The slopes have a mean: each entry of w is 0.8 + 0.6·normal."""
    x, w, _ = _parts(key, N, L, D)
    return _linear(x, 0.8 + 0.6 * w)


def sparse(key: jax.Array, N: int, L: int, D: int) -> Prompts:
    """A fifth of w's entries, rounded up and chosen for each task, are not zero."""
    x, w, key = _parts(key, N, L, D)
    k = math.ceil(D / 5)
    chosen = jax.random.permutation(key, jnp.tile(jnp.arange(D) < k, (N, 1)), 1, independent=True)
    return _linear(x, w * chosen * math.sqrt(D / k))


def noisy(key: jax.Array, N: int, L: int, D: int) -> Prompts:
    """Half of each label's variance is noise."""
    x, w, key = _parts(key, N, L, D)
    return _prompts(x, (_dot(x, w) + jax.random.normal(key, (N, L + 1))) / math.sqrt(2))


def relu(key: jax.Array, N: int, L: int, D: int) -> Prompts:
    """Not linear: y = √2·max(⟨w, x⟩, 0)."""
    x, w, _ = _parts(key, N, L, D)
    return _prompts(x, math.sqrt(2) * jnp.maximum(_dot(x, w), 0))


TASKS: Mapping[str, Distribution] = {
    each.__name__: each for each in (isotropic, anisotropic, shifted, sparse, noisy, relu)
}
"""Our distributions of tasks by name. Each is a function `(key, N, L, D) -> Prompts`."""


def distribution(name: str) -> Distribution:
    """One of ours, or `module:attr`."""
    if name in TASKS:
        return TASKS[name]
    if ":" not in name:
        raise InputError(f"{unknown('tasks', name, TASKS)} (yours is module:attr)")
    return function_named(name)


def draw_tasks(name: str, key: jax.Array, N: int, L: int, D: int, tau: float) -> Prompts:
    """With noise of deviation `tau` on every label."""
    key, first, second = jax.random.split(key, 3)
    made = distribution(name)(key, N, L, D)
    if not isinstance(made, Prompts) or made.target is None:
        raise InputError(f"{name} must return Prompts with targets")
    checked(made)
    if jnp.shape(made.x) != (N, L, D):
        raise InputError(f"{name} must return x of shape {(N, L, D)}, got {jnp.shape(made.x)}")
    y, target = (
        labels + tau * jax.random.normal(own, jnp.shape(labels)) if tau else labels
        for labels, own in ((made.y, first), (made.target, second))
    )
    return Prompts(made.x, y, made.query, target, made.mask)


def _parts(key: jax.Array, N: int, L: int, D: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The inputs with the query last, normal slopes, and a spare key."""
    x_key, w_key, spare = jax.random.split(key, 3)
    return (
        jnp.asarray(sample_prompts(x_key, N, L + 1, D).x),
        jax.random.normal(w_key, (N, D)),
        spare,
    )


def _dot(x: jax.Array, w: jax.Array) -> jax.Array:
    return einsum("nld,nd->nl", x, w)


def _linear(x: jax.Array, w: jax.Array) -> Prompts:
    return _prompts(x, _dot(x, w))


def _prompts(x: jax.Array, y: jax.Array) -> Prompts:
    return Prompts(x[:, :-1], y[:, :-1], x[:, -1], y[:, -1])
