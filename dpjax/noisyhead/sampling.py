"""The paper's synthetic prompts: x uniform on the sphere, w ~ N(0, I), y = ⟨w, x⟩ + τ·normal.

Drawing is most of a trial's time. So examples are drawn two at a time for all prompts, with the
prompt index last, and reduced while they are still in cache. This is data, not privacy noise.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from dpjax.errors import count
from dpjax.noisyhead.prompts import Features, Prompts

_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(6)]
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(7)]

Example = tuple[jax.Array, jax.Array, jax.Array]  # x/scale (D, N), scale (N,), y (N,)


@functools.partial(jax.jit, static_argnames=("N", "L", "D", "tau"))
def sample_prompts(key: jax.Array, N: int, L: int, D: int, tau: float = 0.0) -> Prompts:
    """N prompts of L examples in D dimensions, with label noise `tau`."""
    w, query, target, keys = _start(key, N, L, D, tau)
    pairs = jax.lax.map(lambda key: _two_examples(key, w, tau), keys)
    x = jnp.stack([direction * scale[:, None] for direction, scale, _ in pairs], axis=1)
    y = jnp.stack([label for _, _, label in pairs], axis=1)
    return Prompts(
        x.reshape(-1, D, N)[:L].transpose(2, 0, 1), y.reshape(-1, N)[:L].T, query, target
    )


def sample_features(key: jax.Array, N: int, L: int, D: int, tau: float = 0.0) -> Features:
    """`featurize(sample_prompts(...))` for the same key: faster, and in O(ND) memory."""
    return sample_clipped(key, N, L, D, tau, (math.inf,))[0]


@functools.partial(jax.jit, static_argnames=("N", "L", "D", "tau", "label_bounds"))
def sample_clipped(
    key: jax.Array, N: int, L: int, D: int, tau: float, label_bounds: tuple[float, ...]
) -> list[Features]:
    """One draw of prompts, featurized once for each bound on the examples' labels."""
    w, query, target, keys = _start(key, N, L, D, tau)

    def add_pair(
        sums: list[jax.Array], step: tuple[jax.Array, ...]
    ) -> tuple[list[jax.Array], None]:
        key, wanted = step
        for i, (direction, scale, y) in enumerate(_two_examples(key, w, tau)):
            weights = [jnp.clip(y, -bound, bound) * scale * wanted[i] for bound in label_bounds]
            sums = [total + weight * direction for total, weight in zip(sums, weights, strict=True)]
        return sums, None

    wanted = (jnp.arange(2 * len(keys)) < L).reshape(-1, 2)  # an odd L drops the last example
    sums, _ = jax.lax.scan(add_pair, [jnp.zeros_like(w) for _ in label_bounds], (keys, wanted))
    return [Features(query, total.T / L, target, L) for total in sums]


def normal_pair(key: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Two independent float32 normal arrays, at about twice the rate of `jax.random.normal`.

    A split key is both words of one hash, where `jax.random.bits` yields one. Box-Muller turns
    them into two normals, with series for the sine and cosine, which a CPU does not vectorise.
    """
    words = jax.random.key_data(jax.random.split(key, shape))
    one_to_two = jax.lax.bitcast_convert_type(words >> 9 | jnp.uint32(0x3F800000), jnp.float32)
    # Half a step keeps the radius off zero, so that x has a direction in one dimension too.
    radius = jnp.sqrt(-2 * jnp.log(jnp.minimum(2 - one_to_two[..., 0], 1 - 2.0**-24)))
    half_angle = (one_to_two[..., 1] - 1.5) * math.pi
    sine = half_angle * _series(_SINE, half_angle * half_angle)
    cosine = _series(_COSINE, half_angle * half_angle)
    return radius * (1 - 2 * sine * sine), 2 * radius * sine * cosine


def _start(key: jax.Array, N: int, L: int, D: int, tau: float) -> tuple[jax.Array, ...]:
    """Each prompt's w, query and target, and a key for each pair of examples."""
    N, L, D = count("N", N), count("L", L), count("D", D)
    first_key, noise_key, examples_key = jax.random.split(key, 3)
    w, direction = normal_pair(first_key, (D, N))
    _, scale, target = _example(direction, w, tau and tau * normal_pair(noise_key, (N,))[0])
    return w, (direction * scale).T, target, jax.random.split(examples_key, (L + 1) // 2)


def _two_examples(key: jax.Array, w: jax.Array, tau: float) -> list[Example]:
    noises: Sequence[jax.Array | float] = (0.0, 0.0)
    if tau:
        key, noise_key = jax.random.split(key)
        noises = [tau * noise for noise in normal_pair(noise_key, w.shape[1:])]
    return [
        _example(d, w, noise) for d, noise in zip(normal_pair(key, w.shape), noises, strict=True)
    ]


def _example(direction: jax.Array, w: jax.Array, noise: jax.Array | float) -> Example:
    # One pass for both sums: on a CPU it is twice as fast as two calls of `jnp.sum`.
    square, product = jax.lax.reduce(
        (direction * direction, direction * w),
        (jnp.float32(0), jnp.float32(0)),
        lambda a, b: (a[0] + b[0], a[1] + b[1]),
        (0,),
    )
    scale = jax.lax.rsqrt(square + 1e-30)
    return direction, scale, product * scale + noise


def _series(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total
