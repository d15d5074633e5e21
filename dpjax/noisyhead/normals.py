"""Normal draws for synthetic data, faster than JAX's own. Never for privacy noise."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p

_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(6)]
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(7)]
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)

Pair = tuple[jax.Array, jax.Array]


def normal_pair(seed: jax.Array, shape: tuple[int, ...], true: jax.Array | None = None) -> Pair:
    """Return two independent arrays of float32 normals, from a seed of two random words.

    It is several times as fast as `jax.random.normal`, which uses one word of each hash. Box-Muller
    uses both, with series for the sine and cosine, which XLA does not vectorise on a CPU.

    `true` is a True whose value the compiler cannot know. With it, a CPU draws the same numbers a
    third faster.
    """

    def counter() -> jax.Array:
        return jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)

    def plainly() -> Pair:
        words = threefry2x32_p.bind(seed[0], seed[1], jnp.zeros(shape, jnp.uint32), counter())
        return _box_muller(*map(_uniform, words))

    def in_two_passes() -> Pair:
        # A loop has one output on a CPU, so two floats go in a complex number.
        both = _apart(true, lambda: jax.lax.complex(*map(_uniform, _threefry(seed, counter()))))
        both = _apart(true, lambda: jax.lax.complex(*_box_muller(both.real, both.imag)))
        return both.real, both.imag

    return (
        plainly()
        if true is None
        else jax.lax.platform_dependent(cpu=in_two_passes, default=plainly)
    )


def _apart(true: jax.Array | None, make: Callable[[], jax.Array]) -> jax.Array:
    """Return `make()`, computed once: XLA fuses nothing across a `cond` into its readers."""
    like = jax.eval_shape(make)
    return jax.lax.cond(true, make, lambda: jnp.zeros(like.shape, like.dtype))


def _threefry(key: jax.Array, counter: jax.Array) -> Pair:
    """`threefry2x32_p` of (0, counter). On a CPU that goes through memory every four rounds."""
    keys = key[0], key[1], key[0] ^ key[1] ^ jnp.uint32(0x1BD11BDA)
    left, right = keys[0], counter + keys[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            left = left + right
            right = left ^ (right << bits | right >> (32 - bits))
        left, right = left + keys[group % 3], right + (keys[(group + 1) % 3] + group)
    return left, right


def _uniform(word: jax.Array) -> jax.Array:
    """Return a uniform number in [1, 2) from each random word."""
    return jax.lax.bitcast_convert_type(word >> 9 | jnp.uint32(0x3F800000), jnp.float32)


def _box_muller(first: jax.Array, second: jax.Array) -> Pair:
    # Half a step keeps the radius off zero, so that x has a direction in one dimension too.
    """Return two normals from two uniform numbers in [1, 2)."""
    radius = jnp.sqrt(-2 * jnp.log(jnp.minimum(2 - first, 1 - 2.0**-24)))
    half_angle = (second - 1.5) * math.pi
    sine = half_angle * _series(_SINE, half_angle * half_angle)
    cosine = _series(_COSINE, half_angle * half_angle)
    return radius * (1 - 2 * sine * sine), 2 * radius * sine * cosine


def _series(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """Return the polynomial's value, by Horner's rule."""
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total
