"""Running many prompts side by side, so that none can change a bit of another's result.

A private vote needs that: thousands of tiny changes would outweigh one record. So every array has a
shape that only the model and the settings decide. A prompt has a lane to itself, and is fed from
position 0 in tiles that its own tokens decide. Other prompts can only move it to another lane, and
`Lanes` checks that this machine computes all lanes alike.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from dpjax.errors import InputError, positive
from dpjax.lm.decoder import Decoder, Ends, Layer
from dpjax.lm.generate import Leaves, flatten

MEMORY = 6.0  # gigabytes
TILE = 8  # tokens of each lane in one pass
_MOST_LANES = 64  # more would gain little on a long job, and waste more on a short one
_BLOCK = 64  # positions of the cache that attention reads at a time
_RESERVED = 2e9  # bytes, for the program, a pass's activations, and the caller's own work
_MASKED = -1e30
# Each thread has its own.
_SETTINGS: tuple[Any, ...] = (jax.default_device, jax.default_matmul_precision, jax.enable_x64)
_checked: set[object] = set()  # the shapes at which all lanes are known to be computed alike

# Keys and values, (blocks, lanes, kv_heads, _BLOCK, depth). They are kept as bits, because XLA on a
# CPU would widen a whole array of bfloat16 to change a part of it.
_Cache = tuple[jax.Array, jax.Array]
_BITS = {jnp.dtype(jnp.bfloat16): jnp.dtype(jnp.uint16), jnp.dtype("f4"): jnp.dtype(jnp.uint32)}
_FLOATS = {bits: floats for floats, bits in _BITS.items()}
_RunningSoftmax = tuple[jax.Array, jax.Array, jax.Array]  # weighted values, weights, top score


def lanes_within(decoder: Decoder, length: int, memory: float) -> int:
    """Return how many lanes of `length` tokens fit in `memory` gigabytes, beside the model."""
    shape = decoder.shape
    fixed = _RESERVED + sum(leaf.nbytes for leaf in jax.tree.leaves(nnx.state(decoder)))
    cached = 2 * shape.layers * shape.kv_heads * shape.depth * _cached_as(decoder).itemsize
    each = cached * _BLOCK * _blocks(length) + 16 * shape.vocabulary  # with copies of its logits
    if (room := positive("memory", memory) * 1e9 - fixed) < each:
        raise InputError(
            f"this model needs memory={np.ceil((fixed + each) / 1e8) / 10:g} or more, in gigabytes"
        )
    return int(room // each)


class Lanes:
    """A cache for `size` sequences of up to `length` tokens, each at a position of its own.

    Weights in bfloat16 are multiplied in bfloat16 and summed in float32, which is twice as fast.
    Their keys and values are kept in bfloat16 too.
    """

    def __init__(self, decoder: Decoder, length: int, memory: float = MEMORY) -> None:
        shape = decoder.shape
        if length > shape.window:
            raise InputError(f"{length:,} tokens do not fit the model's window of {shape.window:,}")
        room = lanes_within(decoder, length, memory)
        self.size = min(_MOST_LANES, room)
        self._has_room_for_twin = room >= 2 * self.size
        self.length, self.vocabulary = length, shape.vocabulary
        # Other threads feed the lanes. They must run what is checked here, with these settings.
        self._settings = tuple(setting.value for setting in _SETTINGS)
        narrow = nnx.clone(decoder)
        narrow.set_attributes(narrow=True, raise_if_not_found=False)
        self._ends, self._layers = flatten(narrow.ends), [flatten(x) for x in narrow.layers]
        size = (_blocks(length), self.size, shape.kv_heads, _BLOCK, shape.depth)
        self._caches = [_random_cache(size, _cached_as(decoder)) for _ in self._layers]
        if (programs := (shape, size, decoder.ends.table.dtype, self._settings)) not in _checked:
            for width in (1, TILE):
                self._check_alike(width)
            _checked.add(programs)

    @functools.cached_property
    def twin(self) -> "Lanes | None":
        """As many lanes again, which run the same programs, or None if they would not fit."""
        if not self._has_room_for_twin:
            return None
        twin = copy.copy(self)
        twin._caches = jax.tree.map(jnp.zeros_like, self._caches)
        return twin

    def feed(self, tokens: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Write (size, width) tokens from each lane's start on, and return their last states.

        What a lane holds past them is forgotten, so a smaller start goes back.
        """
        if not 0 <= tokens.min() <= tokens.max() < self.vocabulary:
            raise InputError(f"tokens must be from 0 to {self.vocabulary - 1}")
        tokens, starts = tokens.astype(np.int32), starts.astype(np.int32)
        with self._as_checked():
            x, turns, positions = _embed(*self._ends, tokens, starts)
            for i, layer in enumerate(self._layers):
                x, self._caches[i] = _extend(*layer, self._caches[i], x, turns, positions)
        return np.asarray(x)

    def logits(self, states: np.ndarray) -> list[np.ndarray]:
        """Return the logits after each of any number of states. The head runs on these alone."""
        rows, found = 2 * self.size if self.size > 1 else 1, list[np.ndarray]()
        for first in range(0, len(states), rows):
            part = states[first : first + rows]
            padded = np.pad(part, [(0, rows - len(part)), (0, 0)])
            with self._as_checked():
                found += list(np.asarray(_logits(*self._ends, padded))[: len(part)])
        return found

    @contextlib.contextmanager
    def _as_checked(self) -> Iterator[None]:
        """Give this thread the settings of the one that made the lanes."""
        with contextlib.ExitStack() as stack:
            for setting, value in zip(_SETTINGS, self._settings, strict=True):
                stack.enter_context(setting(value))
            yield

    def _check_alike(self, width: int) -> None:
        """Refuse a machine whose kernels round one lane in another way than the next."""
        tokens = np.random.default_rng(0).integers(self.vocabulary, size=width)
        states = self.feed(np.tile(tokens, (self.size, 1)), np.full(self.size, self.length - 1))
        logits = np.array(self.logits(np.tile(states[0, 0], (2 * self.size, 1))))
        for found in (states, logits):
            if not all(np.array_equal(row, found[0], equal_nan=True) for row in found):
                raise InputError(
                    "this machine rounds the rows of a batch differently, so that one prompt could "
                    "change another's result; try another device, such as JAX_PLATFORMS=cpu"
                )


def _blocks(length: int) -> int:
    return -(-(length + TILE) // _BLOCK)  # the last tile may reach past the end


def _cached_as(decoder: Decoder) -> np.dtype:
    return jnp.dtype(jnp.bfloat16 if decoder.ends.table.dtype == jnp.bfloat16 else jnp.float32)


def _random_cache(size: tuple[int, ...], dtype: np.dtype) -> _Cache:
    """Return a cache whose lanes hold the same numbers. Only the check of the lanes reads them."""
    drawn = np.random.default_rng(0).standard_normal((2, *size[2:]), np.float32)
    keys, values = drawn.astype(dtype).view(_BITS[dtype])
    return jnp.broadcast_to(keys, size), jnp.broadcast_to(values, size)


def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cache: _Cache,
    positions: jax.Array,
    reach: jax.Array | None,
) -> tuple[jax.Array, _Cache]:
    """Write k and v at their (lanes, width) positions, and return the attention and the cache.

    On a CPU the loop runs as far as the longest lane, and on an accelerator to the end, so that the
    host need not wait. A block past a lane's end multiplies its sums by exactly 1 and adds 0.
    """
    (lanes, width, _, depth), groups = q.shape, k.shape[2]
    place = (positions // _BLOCK, jnp.arange(lanes)[:, None], slice(None), positions % _BLOCK)
    dtype = _FLOATS[cache[0].dtype]
    keys, values = (
        old.at[place].set(new.astype(dtype).view(old.dtype), unique_indices=True)
        for old, new in zip(cache, (k, v), strict=True)
    )
    rows = (q * depth**-0.5).swapaxes(1, 2).reshape(lanes, groups, -1, depth).astype(dtype)
    product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
    own = jnp.tile(positions, rows.shape[2] // width)[:, None, :, None]

    def add(block: jax.Array, carry: _RunningSoftmax) -> _RunningSoftmax:
        total, weight, before = carry
        seen = block * _BLOCK + jnp.arange(_BLOCK)
        visible = seen <= own if reach is None else (seen <= own) & (seen > own - reach)
        scores = product("bgqd,bgkd->bgqk", rows, keys[block].view(dtype))
        scores = jnp.where(visible, scores, _MASKED)
        top = jnp.maximum(before, scores.max(-1, keepdims=True))
        weights, kept = jnp.exp(scores - top), jnp.exp(before - top)
        # The lane's last prompt may have left a NaN, which a weight of zero would not hide.
        written = jnp.where(seen[:, None] <= positions[:, -1, None, None, None], values[block], 0)
        total = kept * total + product(
            "bgqk,bgkd->bgqd", weights.astype(dtype), written.view(dtype)
        )
        return total, kept * weight + weights.sum(-1, keepdims=True), top

    zero = jnp.zeros((*rows.shape[:3], 1), jnp.float32)
    start = (jnp.zeros(rows.shape, jnp.float32), zero, zero + _MASKED)
    total, weight, _ = jax.lax.platform_dependent(
        cpu=lambda: jax.lax.fori_loop(0, positions.max() // _BLOCK + 1, add, start),
        default=lambda: jax.lax.fori_loop(0, len(keys), add, start),
    )
    return (total / weight).reshape(lanes, -1, width, depth).swapaxes(1, 2), (keys, values)


@functools.partial(jax.jit, static_argnums=0)
def _embed(
    build: Callable[[Leaves], Ends], leaves: Leaves, tokens: jax.Array, starts: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    positions = starts[:, None] + jnp.arange(tokens.shape[1], dtype=starts.dtype)
    return *build(leaves).embed(tokens, positions), positions


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _extend(
    build: Callable[[Leaves], Layer],
    leaves: Leaves,
    cache: _Cache,
    x: jax.Array,
    turns: jax.Array,
    positions: jax.Array,
) -> tuple[jax.Array, _Cache]:
    layer = build(leaves)
    attended, cache = _attend(*layer.heads(x, turns), cache, positions, layer.reach())
    return layer.finish(x, attended), cache


@functools.partial(jax.jit, static_argnums=0)
def _logits(build: Callable[[Leaves], Ends], leaves: Leaves, states: jax.Array) -> jax.Array:
    return build(leaves).logits(states)
