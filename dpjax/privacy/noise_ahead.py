"""Exact Gaussian noise that is drawn before its sums are known, so no compiled step calls the host.

The exact sampler's result for a whole number is that number plus its result for zero. So the host
draws whole numbers, the device adds them to whole sums, and only the result becomes a float. A sum
of floats is first rounded to a fine public grid, and its noise is widened to cover that.

Such noise does not depend on the data. So its key comes from `secure_keys.for_this_process`, and
what is made with it goes through `secure_keys.sealed`, which refuses a second use.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from dpjax.privacy import exact_sum, secure_keys, whole_noise
from dpjax.privacy.branches import in_a_branch
from dpjax.privacy.exact_sum import Total, inverse_of_power
from dpjax.privacy.exactness import mark_exact
from dpjax.privacy.noise import Parts, standard_normal, with_gaussian_noise, with_noise
from dpjax.pytrees import is_known

T = TypeVar("T")

MOST_STEPS, _MOST_WORDS = 64, 2**21  # that the host draws for in one round
_HIGH = 2.0**24  # steps in one of a `Total`'s high word


class Steps(NamedTuple):
    """The steps that a fresh key draws for at once. Its arrays have zeros for any other rows."""

    first: ArrayLike
    number: ArrayLike
    rows: int


class Noise(NamedTuple):
    """The noise of some sums. Without `whole`, it is drawn from `key` once a sum is known."""

    key: jax.Array
    whole: Total | None = None


class Sums(NamedTuple):
    """What is public about some sums of floats. Its arrays broadcast with the sums' entries."""

    std: ArrayLike
    unit: ArrayLike  # at most the sensitivity that `std` is for
    terms: ArrayLike  # an entry is cut off only beyond 4·terms·unit


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draws:
    """The noise for some sums of floats, which its leading axes count. Use each only once."""

    std: jax.Array
    noise: jax.Array | Noise  # standard normals, from a seeded key
    step: jax.Array | None = None  # of the grid, from a fresh one

    def __getitem__(self, place: Any) -> "Draws":
        """Return the draws for some of the sums."""
        return jax.tree.map(lambda x: x[place], self)


def with_draws(
    function: Partial, key: jax.Array, sums: Sums, shape: tuple[int, ...], dtype: DTypeLike
) -> Any:
    """Return `function(draws)`, for sums whose entries lie along the last axis of `shape`."""
    if not secure_keys.is_strong(key):
        return _with_normals(function, key, sums.std, shape, dtype)
    key = secure_keys.for_this_process(key)
    draws = draw_for(key, Steps(0, shape[0], shape[0]), shape[1:], sums)
    return secure_keys.sealed(key, function(draws))


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _with_normals(
    function: Partial, key: jax.Array, std: ArrayLike, shape: tuple[int, ...], dtype: DTypeLike
) -> Any:
    return function(from_normals(standard_normal(key, shape, dtype), std))


def from_normals(normals: jax.Array, std: ArrayLike) -> Draws:
    """Return a seeded key's draws."""
    return Draws(jnp.broadcast_to(std, _for_each_sum(normals.shape, std)), normals)


def in_rounds(
    take_steps: Callable[[Steps, T], T], key: jax.Array, steps: Any, words: int, state: T
) -> T:
    """Return the state after all the steps, each of which draws so many words of 32 bits.

    `take_steps` has the host draw for a round of them, and then runs compiled code. Outside jit
    that code never calls the host, so the compile cache can keep it.
    """
    room = max(1, min(MOST_STEPS, _MOST_WORDS // words))

    def take_round(number: Any, state: T) -> T:
        first = number * room
        return take_steps(Steps(first, jnp.minimum(room, steps - first), room), state)

    rounds = (steps + room - 1) // room
    if not (is_known(key) and is_known(rounds)):
        return jax.lax.fori_loop(0, rounds, take_round, state)
    for number in range(rounds):
        state, before = take_round(number, state), state
        jax.block_until_ready(before)  # so that the host draws only one round ahead
    return state


def draw_noise(key: jax.Array, steps: Steps, shape: tuple[int, ...], scale: ArrayLike) -> Noise:
    """Draw some steps' noise on the host, for whole numbers of this shape in each step."""
    numbers = jax.random.key_data(key), steps.first, steps.number, scale
    like: tuple[jax.ShapeDtypeStruct, ...] = (
        jax.ShapeDtypeStruct((steps.rows, *shape[:-1], secure_keys.WORDS), np.uint32),
    )
    if not (audited := secure_keys.is_audited(key)):  # an audit sees each sum, and so gets keys
        like += (jax.ShapeDtypeStruct((steps.rows, *shape), np.int32),) * 2
    words, *whole = secure_keys.on_host(_noise, like, *numbers, each=True, shapes=like)
    return Noise(secure_keys.wrap(words, audited=audited), Total(*whole) if whole else None)


def draw_for(key: jax.Array, steps: Steps, shape: tuple[int, ...], sums: Sums) -> Draws:
    """Draw some steps' noise on the host, for sums of floats of this shape in each step."""
    each = _for_each_sum((steps.rows, *shape), *sums)
    like = (jax.ShapeDtypeStruct(each, np.float32),) * 3
    std, step, scale = secure_keys.on_host(
        _grid, like, *sums, each=True, shape=each, entries=shape[-1]
    )
    return Draws(std, draw_noise(key, steps, shape, scale), step)


def add_to_whole(
    total: Total, noise: Noise, std: ArrayLike, steps_in_unit: int, dtype: DTypeLike
) -> jax.Array:
    """Return a sum of whole steps with its noise, in units. It is rounded once the noise is in.

    `std` is in units too, and a unit is a power of two of steps.
    """

    def in_units(total: Total) -> Parts:
        return tuple(x * (1 / steps_in_unit) for x in exact_sum.as_floats(total, dtype))

    if noise.whole is None:
        return with_gaussian_noise(noise.key, in_units(total), std)
    large, middle, small = in_units(exact_sum.add_totals(total, noise.whole))
    return mark_exact(large + middle + small, noise.key, std, *total)


def add_noise(draw: Draws, total: Parts) -> jax.Array:
    """Return a vector, given as one or two floats that add up to it, with the draw's noise."""
    noise, size, dtype = draw.noise, len(total[0]), total[-1].dtype
    first = functools.partial(jax.lax.slice_in_dim, start_index=0, limit_index=size)
    if not isinstance(noise, Noise):
        return with_noise((jnp.zeros_like(total[0]), *total), first(noise), draw.std[:size])
    if noise.whole is None:
        return with_noise(total, noise.key, draw.std[:size])
    assert draw.step is not None
    assert len(total) <= 2, "the noise covers the rounding of two parts"
    step, whole = draw.step[:size], Total(*map(first, noise.whole))

    def add(parts: Parts) -> Total:
        return functools.reduce(exact_sum.add_totals, (_in_steps(x, step) for x in parts), whole)

    # Two roundings of one sum must never meet the same noise. A GPU's host would wait at a branch.
    # The condition always holds. It reads the noise, since a known one would remove the branch.
    noisy = jax.lax.platform_dependent(
        cpu=lambda: in_a_branch(whole.low[0] < _HIGH, add, total),
        default=lambda: add(jax.lax.optimization_barrier(total)),
    )
    large, middle, small = exact_sum.as_floats(noisy, dtype)
    return mark_exact((large + middle + small) * step, noise.key, step, *total)


def _in_steps(value: jax.Array, step: jax.Array) -> Total:
    """Round to the nearest number of steps within ±2⁵³. No other operation here rounds."""
    high = value * (inverse_of_power(step) * (1 / _HIGH))
    high = jnp.clip(jnp.where(jnp.isnan(high), 0, high), -(2.0**29), 2.0**29)
    whole = jnp.round(high)
    return Total(whole.astype(jnp.int32), jnp.round((high - whole) * _HIGH).astype(jnp.int32))


def _for_each_sum(shape: tuple[int, ...], *arrays: ArrayLike) -> tuple[int, ...]:
    """Return the shape that has one number for each sum, or for each entry if an array has."""
    return np.broadcast_shapes((*shape[:-1], 1), *map(np.shape, arrays))


def _grid(
    std: np.ndarray, unit: np.ndarray, terms: np.ndarray, shape: tuple[int, ...], entries: int
) -> tuple[np.ndarray, ...]:
    """Return the std, the grid's step, and the noise's scale in steps, in NumPy."""
    std, unit = np.asarray(std, float), np.asarray(unit, float)
    least = np.maximum(std * 2.0**-44, terms * unit * 2.0**-51)
    step = np.ldexp(1.0, np.frexp(np.maximum(least, 2.0**-120))[1])
    # Rounding two parts moves an entry by up to a step on each neighbour. So the sensitivity grows
    # by at most 2·√entries·step, and the noise grows by a larger share, which covers the cast too.
    scale = std / step * (1 + 3 * math.sqrt(entries) * np.max(step / unit) + 2.0**-22)
    if not np.all(scale < 2.0**47):
        secure_keys.refuse("epsilon is too small: its noise is too wide to be drawn exactly")
        step, scale = np.full_like(step, np.nan), np.zeros_like(scale)
    return tuple(np.broadcast_to(x, shape).astype(np.float32) for x in (std, step, scale))


def _noise(
    words: np.ndarray,
    first: np.ndarray,
    number: np.ndarray,
    scale: np.ndarray,
    shapes: tuple[jax.ShapeDtypeStruct, ...],
) -> tuple[np.ndarray, ...]:
    """Return the arrays of a `Noise`, in NumPy."""
    (seed,), whole = secure_keys.seeds_of(words), [np.zeros(x.shape, x.dtype) for x in shapes[1:]]
    keys = secure_keys.random_words(seed, ("split", "noise", int(first)), shapes[0].shape)
    if whole:
        high, low = whole
        for value in np.unique(scale).tolist():
            chosen = np.broadcast_to(scale == value, low.shape)[:number] if scale.ndim else ...
            own = secure_keys.stream(seed, ("whole noise", int(first), value), len(seed))
            noise = whole_noise.whole_numbers(own, low[:number][chosen].shape, value)
            high[:number][chosen], low[:number][chosen] = exact_sum.from_int64(noise)
    return keys, *whole
