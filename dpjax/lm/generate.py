"""Generating from a decoder, for a batch of prompts, with a KV cache.

One layer is compiled, and called for each. A scan would copy every layer's weights at every token.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from dpjax.errors import InputError, count, real
from dpjax.lm.decoder import Cache, Decoder, Ends, Layer, empty_caches

Module = TypeVar("Module", bound=nnx.Module)
Leaves = list[jax.Array]
Heads = tuple[jax.Array, jax.Array, jax.Array]  # Q, K and V

_LONG_PASS, _SHORT_PASS = 256, 64  # prompt tokens in one pass
_DRAWS_PER_CHECK = 16  # tokens that an accelerator draws before the host looks for a stop


class Generation:
    """A batch of sequences in the cache. Shorter prompts are padded on the left.

    Prompts are padded to at least `width`, so that batches under it share their compiled code.
    `sharding` spreads the batch over devices.
    """

    def __init__(
        self,
        decoder: Decoder,
        prompts: Sequence[np.ndarray],
        max_tokens: int,
        width: int = 0,
        sharding: NamedSharding | None = None,
    ) -> None:
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        if not len(lengths) or not lengths.all():
            raise InputError("give at least one prompt, and a token or more in each")
        if lengths.max() + max_tokens > decoder.shape.window:
            raise InputError(
                f"a prompt of {lengths.max():,} tokens and a reply of {max_tokens:,} do not fit "
                f"the model's window of {decoder.shape.window:,}; use a smaller chunk or memory"
            )
        size = (
            width if lengths.max() <= width else -(-int(lengths.max()) // _SHORT_PASS) * _SHORT_PASS
        )
        tokens = np.zeros((len(prompts), size), np.int32)
        tokens[np.arange(size) >= size - lengths[:, None]] = np.concatenate(prompts)
        if not 0 <= tokens.min() <= tokens.max() < decoder.shape.vocabulary:
            raise InputError(f"tokens must be from 0 to {decoder.shape.vocabulary - 1}")
        self._ends, self._layers = (
            flatten(decoder.ends),
            [flatten(layer) for layer in decoder.layers],
        )
        self._caches = empty_caches(decoder.shape, len(prompts), size + max_tokens, sharding)
        self._padding, self._max_tokens = jax.device_put(size - lengths, sharding), max_tokens
        self._replicated = sharding.update(spec=PartitionSpec()) if sharding else None
        self._used = jax.device_put(np.int32(0), self._replicated)
        while left := tokens.shape[1]:
            fed, tokens = np.hsplit(tokens, [_LONG_PASS if left >= _LONG_PASS else _SHORT_PASS])
            self.feed(jax.device_put(fed, sharding))

    def feed(self, tokens: jax.Array) -> None:
        """Add (batch, new) tokens to the sequences."""
        start = self._used
        x, turns, self._used = _embed(*self._ends, tokens, start, self._padding)
        for i, layer in enumerate(self._layers):
            x, self._caches[i] = _extend(*layer, self._caches[i], x, turns, start, self._padding)
        self._last = x

    def logits(self) -> jax.Array:
        """Return the logits of each sequence's next token."""
        return _logits(*self._ends, self._last)

    def replies(
        self, key: jax.Array, temperature: ArrayLike, top_p: float, stop: Collection[int]
    ) -> list[list[int]]:
        """Return each sequence's continuation, with its `stop` token if it reached one.

        `temperature` is a number, or a column with one for each sequence.
        """
        replies: list[list[int]] = [[] for _ in range(len(self._padding))]
        going = list(range(len(replies)))
        draws = self.draws(
            *jax.device_put((key, np.int32(0), temperature, top_p), self._replicated)
        )
        # On a CPU, checking for a stop is free, and a token past the stop is not.
        per_check = 1 if jax.default_backend() == "cpu" else _DRAWS_PER_CHECK
        while going and (drawn := jax.device_get(list(itertools.islice(draws, per_check)))):
            for tokens in np.hstack(drawn).T.tolist():
                for row in going:
                    replies[row].append(tokens[row])
                going = [row for row in going if tokens[row] not in stop]
        return replies

    def draws(self, key: jax.Array, step: jax.Array, *settings: jax.Array) -> Iterator[jax.Array]:
        """Yield each step's (batch, 1) tokens, with no transfer to or from the host."""
        for left in reversed(range(self._max_tokens)):
            tokens, step = _draw(key, step, self.logits(), *settings)
            yield tokens
            if left:
                self.feed(tokens)


def generate(
    key: jax.Array,
    decoder: Decoder,
    prompts: Sequence[np.ndarray],
    max_tokens: int,
    *,
    temperature: float = 1.0,
    top_p: float = 1.0,
    stop: Collection[int] = (),
) -> list[list[int]]:
    """Return each prompt's continuation, without its `stop` token. Temperature 0 is greedy."""
    if not (real("temperature", temperature) >= 0 and 0 < real("top_p", top_p) <= 1):
        raise InputError("temperature must be at least 0, and top_p above 0 and at most 1")
    generation = Generation(decoder, prompts, count("max_tokens", max_tokens))
    replies = generation.replies(key, float(temperature), float(top_p), stop)
    return [reply[:-1] if reply[-1] in stop else reply for reply in replies]


def heads_at(decoder: Decoder, tokens: np.ndarray, layer: int, offset: int) -> Heads:
    """Return one layer's Q, K and V for (batch, length) tokens, from the position `offset` on."""
    padding = np.zeros(len(tokens), np.int32)
    x, turns, _ = _embed(*flatten(decoder.ends), tokens, np.int32(offset), padding)
    for below in decoder.layers[:layer]:
        x = _forward(*flatten(below), x, turns)
    return _heads(*flatten(decoder.layers[layer]), x, turns)


@jax.jit
def sample(key: jax.Array, logits: jax.Array, temperature: float, top_p: float) -> jax.Array:
    """Draw a token from the fewest likeliest ones whose chances add up to `top_p`.

    Their least weight is found by bisection on its bits, which is faster than a sort.
    """
    scaled = (logits - logits.max(-1, keepdims=True)) / jnp.maximum(temperature, 1e-20)
    weights = jnp.exp(scaled).astype(jnp.float32)
    wanted, bits = top_p * weights.sum(-1, keepdims=True), weights.view(jnp.int32)

    def raise_floor(i: jax.Array, floor: jax.Array) -> jax.Array:
        higher = floor | (jnp.int32(2**29) >> i.astype(jnp.int32))
        held = jnp.where(bits >= higher, weights, 0).sum(-1, keepdims=True)
        return jnp.where(held >= wanted, higher, floor)

    floor = jax.lax.fori_loop(0, 30, raise_floor, jnp.zeros_like(bits[..., :1]))
    return jax.random.categorical(key, jnp.where(bits >= floor, scaled, -jnp.inf))


@jax.jit
def _draw(
    key: jax.Array, step: jax.Array, logits: jax.Array, temperature: float, top_p: float
) -> tuple[jax.Array, jax.Array]:
    """Return this step's (batch, 1) tokens, and the next step's number."""
    tokens = sample(jax.random.fold_in(key, step), logits, temperature, top_p)
    return tokens[:, None].astype(jnp.int32), step + 1


def flatten(module: Module) -> tuple[Callable[[Leaves], Module], Leaves]:
    """Return a function that rebuilds the module, and its arrays, which jit reads far faster."""
    graph, state = nnx.split(module)
    leaves, tree = jax.tree.flatten(state)
    return _builder(graph, tree), leaves


@functools.cache
def _builder(graph: nnx.GraphDef[Module], tree: PyTreeDef) -> Callable[[Leaves], Module]:
    """Return one function for all modules of a structure, so that they share compiled code."""
    return lambda leaves: nnx.merge(graph, jax.tree.unflatten(tree, leaves))


@functools.partial(jax.jit, static_argnums=0)
def _embed(
    build: Callable[[Leaves], Ends],
    leaves: Leaves,
    tokens: jax.Array,
    start: jax.Array,
    padding: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the tokens' embeddings, their rotations, and the slot after them."""
    positions = start + jnp.arange(tokens.shape[1]) - padding[:, None]
    return *build(leaves).embed(tokens, positions), start + tokens.shape[1]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _extend(
    build: Callable[[Leaves], Layer],
    leaves: Leaves,
    cache: Cache,
    x: jax.Array,
    turns: jax.Array,
    start: jax.Array,
    padding: jax.Array,
) -> tuple[jax.Array, Cache]:
    return build(leaves).extend(x, turns, cache, start, padding)


@functools.partial(jax.jit, static_argnums=0)
def _logits(build: Callable[[Leaves], Ends], leaves: Leaves, x: jax.Array) -> jax.Array:
    return build(leaves).logits(x[:, -1:])[:, 0]


@functools.partial(jax.jit, static_argnums=0)
def _forward(
    build: Callable[[Leaves], Layer], leaves: Leaves, x: jax.Array, turns: jax.Array
) -> jax.Array:
    return build(leaves)(x, turns)


@functools.partial(jax.jit, static_argnums=0)
def _heads(
    build: Callable[[Leaves], Layer], leaves: Leaves, x: jax.Array, turns: jax.Array
) -> Heads:
    return build(leaves).heads(x, turns)
