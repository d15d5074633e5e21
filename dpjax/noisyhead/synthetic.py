"""Synthetic prompts: the paper's, and five other kinds of task. None of this is privacy noise.

A kind of task is a function `(key, N, L, D) -> Prompts`, as a user's may be. Ours have E‖x‖² = 1
and E y² = 1, so predicting zero has a risk of 1.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError, count, unknown
from dpjax.io.code import function_named
from dpjax.noisyhead.normals import Pair, normal_pair
from dpjax.noisyhead.prompts import Features, Prompts, check_prompts
from dpjax.privacy.arrays import check_key, einsum, using
from dpjax.privacy.exact_sum import sums_of

T = TypeVar("T")

# Drawing is most of a trial's time. So examples are drawn two at a time for a block of prompts,
# with the prompt index last, and reduced while they are still in cache.
_BLOCK = 2**15  # numbers in one example of each of a block's prompts

Example = tuple[jax.Array, jax.Array, jax.Array]  # x/scale (D, n), scale (n,), y (n,)

Distribution = Callable[[jax.Array, int, int, int], Prompts]


@functools.partial(jax.jit, static_argnames=("N", "L", "D", "tau"))
def sample_prompts(key: jax.Array, N: int, L: int, D: int, tau: float = 0.0) -> Prompts:
    """Draw synthetic linear regression prompts, as in arXiv 2504.16000.

    Each prompt has its own w ~ N(0, I). Its inputs x are uniform on the unit sphere, and their
    labels are y = ⟨w, x⟩ + τ·normal. Every argument but the key is static under jit.

    Args:
        key: A JAX key.
        N: The number of prompts.
        L: The examples in each.
        D: Their dimension.
        tau: τ, the standard deviation of the labels' noise.

    Returns:
        Prompts with `x` (N, L, D), `y` (N, L), `query` (N, D) and `target` (N,).
    """

    def examples(w: jax.Array, seeds: jax.Array) -> tuple[jax.Array, jax.Array]:
        pairs = jax.lax.map(lambda seed: _two_examples(seed, w, tau), seeds)
        x = jnp.stack([direction * scale[:, None] for direction, scale, _ in pairs], axis=1)
        y = jnp.stack([label for _, _, label in pairs], axis=1)
        return x.reshape(-1, *w.shape)[:L].transpose(2, 0, 1), y.reshape(-1, w.shape[1])[:L].T

    (x, y), query, target = _in_blocks(examples, key, N, L, D, tau)
    return Prompts(x, y, query, target)


def sample_features(key: jax.Array, N: int, L: int, D: int, tau: float = 0.0) -> Features:
    """Draw the features of synthetic prompts, without holding their examples.

    It is `featurize(sample_prompts(...))` for the same key: faster, and in O(ND) memory.

    Args:
        key: A JAX key.
        N: The number of prompts.
        L: The examples in each.
        D: Their dimension.
        tau: The standard deviation of the labels' noise.

    Returns:
        Features with `query` (N, D), `context` (N, D) and `target` (N,).
    """
    with using(key):
        return sample_clipped(key, N, L, D, tau, (math.inf,))[0]


@functools.partial(jax.jit, static_argnames=("N", "L", "D", "tau", "label_bounds"))
def sample_clipped(
    key: jax.Array, N: int, L: int, D: int, tau: float, label_bounds: tuple[float, ...]
) -> list[Features]:
    """Draw prompts once, and return their features for each bound on the examples' labels."""

    def contexts(w: jax.Array, seeds: jax.Array) -> list[jax.Array]:
        def add_pair(sums: list[jax.Array], step: Pair) -> tuple[list[jax.Array], None]:
            seed, wanted = step
            for i, (direction, scale, y) in enumerate(_two_examples(seed, w, tau, wanted[0])):
                sums = [
                    total + jnp.clip(y, -bound, bound) * scale * wanted[i] * direction
                    for total, bound in zip(sums, label_bounds, strict=True)
                ]
            return sums, None

        wanted = (jnp.arange(2 * len(seeds)) < L).reshape(-1, 2)  # an odd L drops the last example
        sums, _ = jax.lax.scan(add_pair, [jnp.zeros_like(w)] * len(label_bounds), (seeds, wanted))
        return [total.T / L for total in sums]

    means, query, target = _in_blocks(contexts, key, N, L, D, tau)
    return [Features(query, context, target, L) for context in means]


def _in_blocks(
    examples: Callable[[jax.Array, jax.Array], T],
    key: jax.Array,
    N: int,
    L: int,
    D: int,
    tau: float,
) -> tuple[T, jax.Array, jax.Array]:
    """Draw each prompt's slope w, and return `examples(w, seeds)`, its query and its target."""
    check_key(key)
    N, L, D = count("N", N), count("L", L), count("D", D)
    blocks = min(-(-N * D // _BLOCK), N)
    size = -(-N // blocks)
    size += -size % 16 if size > 64 else 0  # whole vector registers

    def block(seeds: jax.Array) -> tuple[T, jax.Array, jax.Array]:
        w, direction = normal_pair(seeds[0, 0], (D, size))
        ((_, scale, target),) = _examples([direction], w, _noises(seeds[0, 1], size, tau)[:1])
        return examples(w, seeds[1:]), (direction * scale).T, target

    # For w and the query, then for each pair of examples: a seed for x, and one for the noise.
    seeds = jax.random.bits(key, (blocks, 1 + (L + 1) // 2, 2, 2), jnp.uint32)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:N], jax.lax.map(block, seeds))


def _two_examples(
    seed: jax.Array, w: jax.Array, tau: float, true: jax.Array | None = None
) -> list[Example]:
    """Draw two examples for each of a block's prompts."""
    return _examples(normal_pair(seed[0], w.shape, true), w, _noises(seed[1], w.shape[1], tau))


def _noises(seed: jax.Array, size: int, tau: float) -> Sequence[jax.Array | float]:
    """Draw the noise on two labels of each prompt."""
    return [tau * noise for noise in normal_pair(seed, (size,))] if tau else (0.0, 0.0)


def _examples(
    directions: Sequence[jax.Array], w: jax.Array, noises: Sequence[jax.Array | float]
) -> list[Example]:
    """Return each normal direction with the scale that puts it on the sphere, and its label."""
    sums = sums_of([direction * other for direction in directions for other in (direction, w)])
    scales = [jax.lax.rsqrt(square + 1e-30) for square in sums[::2]]
    parts = zip(directions, scales, sums[1::2], noises, strict=True)
    return [(x, scale, product * scale + noise) for x, scale, product, noise in parts]


def isotropic(key: jax.Array, N: int, L: int, D: int) -> Prompts:
    """Draw the paper's tasks: x is uniform on the unit sphere, w ~ N(0, I) and y = ⟨w, x⟩."""
    return sample_prompts(key, N, L, D)


def anisotropic(key: jax.Array, N: int, L: int, D: int) -> Prompts:
    """Draw x from a stretched sphere, whose variances fall geometrically by a factor of 25."""
    x, w, _ = _inputs_and_slopes(key, N, L, D)
    stretch = np.geomspace(1, 0.2, D, dtype=np.float32)
    return _linear_prompts(x * (stretch / np.sqrt(np.mean(stretch**2))), w)


def shifted(key: jax.Array, N: int, L: int, D: int) -> Prompts:
    """Draw slopes that have a mean: each entry of w is 0.8 + 0.6·normal."""
    x, w, _ = _inputs_and_slopes(key, N, L, D)
    return _linear_prompts(x, 0.8 + 0.6 * w)


def aligned(key: jax.Array, N: int, L: int, D: int) -> Prompts:
    """Draw slopes that all lie on one line: every entry of w is the same normal."""
    x, w, _ = _inputs_and_slopes(key, N, L, D)
    return _linear_prompts(x, jnp.broadcast_to(w[:, :1], w.shape))


def sparse(key: jax.Array, N: int, L: int, D: int) -> Prompts:
    """Draw slopes with a fifth of their entries not zero, rounded up and chosen for each task."""
    x, w, key = _inputs_and_slopes(key, N, L, D)
    k = math.ceil(D / 5)
    chosen = jax.random.permutation(key, jnp.tile(jnp.arange(D) < k, (N, 1)), 1, independent=True)
    return _linear_prompts(x, w * chosen * math.sqrt(D / k))


def noisy(key: jax.Array, N: int, L: int, D: int) -> Prompts:
    """Draw tasks in which half of each label's variance is noise."""
    x, w, key = _inputs_and_slopes(key, N, L, D)
    return _split_off_query(x, (_dot(x, w) + jax.random.normal(key, (N, L + 1))) / math.sqrt(2))


def relu(key: jax.Array, N: int, L: int, D: int) -> Prompts:
    """Draw tasks that are not linear: y = √2·max(⟨w, x⟩, 0)."""
    x, w, _ = _inputs_and_slopes(key, N, L, D)
    return _split_off_query(x, math.sqrt(2) * jnp.maximum(_dot(x, w), 0))


TASKS: Mapping[str, Distribution] = {
    each.__name__: each for each in (isotropic, anisotropic, shifted, aligned, sparse, noisy, relu)
}
"""Our distributions of tasks by name. Each is a function `(key, N, L, D) -> Prompts`."""


def find_distribution(name: str) -> Distribution:
    """Return the kind of task that `name` refers to: one of ours, or `module:attr`."""
    if name in TASKS:
        return TASKS[name]
    if ":" not in name:
        raise InputError(f"{unknown('tasks', name, TASKS)} (yours is module:attr)")
    return function_named(name)


def draw_tasks(name: str, key: jax.Array, N: int, L: int, D: int, tau: float) -> Prompts:
    """Draw prompts of the named kind, and add noise of deviation `tau` to every label."""
    key, first, second = jax.random.split(key, 3)
    made = find_distribution(name)(key, N, L, D)
    if not isinstance(made, Prompts) or made.target is None:
        raise InputError(f"{name} must return Prompts with targets")
    check_prompts(made)
    if jnp.shape(made.x) != (N, L, D):
        raise InputError(f"{name} must return x of shape {(N, L, D)}, got {jnp.shape(made.x)}")
    y, target = (
        labels + tau * jax.random.normal(own, jnp.shape(labels)) if tau else labels
        for labels, own in ((made.y, first), (made.target, second))
    )
    return Prompts(made.x, y, made.query, target, made.mask)


def _inputs_and_slopes(
    key: jax.Array, N: int, L: int, D: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return inputs on the sphere with the query last, normal slopes, and a spare key."""
    x_key, w_key, spare = jax.random.split(key, 3)
    return (
        jnp.asarray(sample_prompts(x_key, N, L + 1, D).x),
        jax.random.normal(w_key, (N, D)),
        spare,
    )


def _dot(x: jax.Array, w: jax.Array) -> jax.Array:
    return einsum("nld,nd->nl", x, w)


def _linear_prompts(x: jax.Array, w: jax.Array) -> Prompts:
    return _split_off_query(x, _dot(x, w))


def _split_off_query(x: jax.Array, y: jax.Array) -> Prompts:
    return Prompts(x[:, :-1], y[:, :-1], x[:, -1], y[:, -1])
