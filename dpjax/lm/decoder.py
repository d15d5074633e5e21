"""A Llama, Qwen2, Qwen3 or Gemma 3 decoder.

Weights keep their dtype, often bfloat16, and all else is float32. Its products are at JAX's
default precision, at which an accelerator rounds their inputs.
"""

import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from dpjax.errors import InputError, count
from dpjax.lm.hub import Files
from dpjax.lm.shapes import Shape, read_shape, text_config

_BLOCK = 256  # positions; a long cache's length is a multiple
_WIDE_BLOCK = 8192  # positions that an accelerator reads at once
_SHORT_CACHE = 64  # positions, up to which a cache is not rounded up
_MASKED = -1e30
_RunningSoftmax = tuple[jax.Array, jax.Array, jax.Array]  # weighted values, weights, top score
log = logging.getLogger("dpjax")

Weights = Mapping[str, np.ndarray]  # by their names in a Hugging Face checkpoint
_IMAGE_PARTS = ("vision_tower.", "multi_modal_projector.")  # of the larger Gemma 3 checkpoints
_FEW_ROWS = 64  # rows, up to which preparing a narrow weight costs more than its product


class Cache(NamedTuple):
    """One layer's keys and values, each (batch, kv_heads, positions, depth)."""

    keys: jax.Array
    values: jax.Array


def empty_caches(
    shape: Shape, batch: int, length: int, sharding: NamedSharding | None = None
) -> list[Cache]:
    """Return a cache for each layer. Lengths round up to a power of two, so few are compiled."""
    length = length if length <= _SHORT_CACHE else max(_BLOCK, 1 << (length - 1).bit_length())
    zeros = _cache_maker((batch, shape.kv_heads, length, shape.depth), sharding)
    return [zeros() for _ in range(shape.layers)]


@functools.cache
def _cache_maker(size: tuple[int, ...], sharding: NamedSharding | None) -> Callable[[], Cache]:
    """Return a compiled function that makes one empty cache on the right devices."""
    return jax.jit(lambda: Cache(*jnp.zeros((2, *size), jnp.float32)), out_shardings=sharding)


def attend_cached(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cache: Cache,
    start: jax.Array,
    padding: jax.Array,
    reach: jax.Array | None = None,
) -> tuple[jax.Array, Cache]:
    """Write k and v to the cache from slot `start`, and return the attention and the cache.

    q, k and v are (batch, new, heads, depth). Each row's first `padding` slots are hidden, and
    so are those that lie `reach` or more before a token. A CPU reads the cache in blocks that fit
    its own, and only as far as it is in use. An accelerator reads all of it, since the host would
    wait at every turn of a loop whose length it does not know.
    """
    (B, new, _, depth), groups, length = q.shape, k.shape[2], cache.keys.shape[2]
    cache = Cache(
        *(
            jax.lax.dynamic_update_slice_in_dim(old, x.swapaxes(1, 2), start, 2)
            for old, x in zip(cache, (k, v), strict=True)
        )
    )
    rows = (q * depth**-0.5).swapaxes(1, 2).reshape(B, groups, -1, depth)
    slots = start + jnp.tile(jnp.arange(new), rows.shape[2] // new)

    def add(
        size: int, block: jax.Array, carry: _RunningSoftmax, masked: bool = True
    ) -> _RunningSoftmax:
        total, weight, before = carry
        keys, values = (jax.lax.dynamic_slice_in_dim(x, block * size, size, 2) for x in cache)
        seen = block * size + jnp.arange(size)
        scores = jnp.einsum("bgqd,bgkd->bgqk", rows, keys)
        if masked or reach is not None:
            visible = (seen <= slots[:, None]) & (seen >= padding[:, None, None, None])
            if reach is not None:
                visible &= seen > slots[:, None] - reach
            scores = jnp.where(visible, scores, _MASKED)
        top = jnp.maximum(before, scores.max(-1, keepdims=True))
        weights, kept = jnp.exp(scores - top), jnp.exp(before - top)
        total = kept * total + jnp.einsum("bgqk,bgkd->bgqd", weights, values)
        return total, kept * weight + weights.sum(-1, keepdims=True), top

    zero = jnp.zeros_like(rows[..., :1])
    empty = (jnp.zeros_like(rows), zero, zero + _MASKED)

    def used_blocks(size: int = min(_BLOCK, length)) -> _RunningSoftmax:
        # Every row sees all of the blocks from `first` to `stop`, and those run a third faster.
        stop, blocks = start // size, (start + new - 1) // size + 1
        first = jnp.minimum(-(-padding.max() // size), stop)
        carry = jax.lax.fori_loop(first, stop, functools.partial(add, size, masked=False), empty)
        return jax.lax.fori_loop(stop, blocks + first, lambda i, c: add(size, i % blocks, c), carry)

    def all_blocks(size: int = min(_WIDE_BLOCK, length)) -> _RunningSoftmax:
        return jax.lax.fori_loop(0, length // size, functools.partial(add, size), empty)

    total, weight, _ = jax.lax.platform_dependent(cpu=used_blocks, default=all_blocks)
    return (total / weight).reshape(B, -1, new, depth).swapaxes(1, 2), cache


class Linear(nnx.Module):
    """Several named projections of one input, computed as one product."""

    def __init__(self, weights: Weights, prefix: str, *names: str) -> None:
        parts = [weights[f"{prefix}{name}.weight"] for name in names]
        self.names, self.cuts = names, tuple(np.cumsum([len(part) for part in parts[:-1]]).tolist())
        self.weight = nnx.Param(jnp.asarray(np.concatenate(parts)))
        biases = [weights[key] for name in names if (key := f"{prefix}{name}.bias") in weights]
        self.bias = nnx.data(nnx.Param(jnp.asarray(np.concatenate(biases))) if biases else None)
        self.adapter: tuple[nnx.LoRAParam, nnx.LoRAParam] | None = nnx.data(None)
        self.narrow = False  # whether inputs are rounded to a weight in bfloat16

    def __call__(self, x: jax.Array) -> jax.Array:
        y = _project(x, self.weight[...], self.narrow)
        if self.adapter is not None:
            y += x @ self.adapter[0][...].T @ self.adapter[1][...].T
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)

    def adapt(self, rng: np.random.Generator, rank: int) -> None:
        """Add LoRA's B·A to the weight. B starts at zero, so nothing changes yet."""
        rows, columns = self.weight.shape
        A = np.float32(rng.normal(size=(rank, columns)) / columns**0.5)
        B = np.zeros((rows, rank), np.float32)
        self.adapter = nnx.data((nnx.LoRAParam(jnp.asarray(A)), nnx.LoRAParam(jnp.asarray(B))))

    def named_weights(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each projection under its name in a checkpoint, with the adapter merged in."""
        joined = {"weight": np.asarray(self.weight[...], np.float32)}
        if self.adapter is not None:
            A, B = (np.asarray(factor[...]) for factor in self.adapter)
            joined["weight"] = joined["weight"] + B @ A
        if self.bias is not None:
            joined["bias"] = np.asarray(self.bias[...])
        for kind, array in joined.items():
            for name, part in zip(self.names, np.split(array, self.cuts), strict=True):
                yield f"{name}.{kind}", part


class Norm(nnx.Module):
    """Root-mean-square normalisation."""

    def __init__(self, shape: Shape, weights: Weights, prefix: str, name: str) -> None:
        self.name, self.epsilon = f"{name}.weight", shape.norm_epsilon
        self.offset = 1 if shape.gemma else 0  # Gemma stores each scale less one
        self.scale = nnx.Param(jnp.asarray(weights[prefix + self.name]))

    def __call__(self, x: jax.Array) -> jax.Array:
        unit = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.epsilon)
        scale = self.scale[...].astype(x.dtype)
        return unit * (scale + self.offset if self.offset else scale)

    def named_weights(self) -> Iterator[tuple[str, np.ndarray]]:
        yield self.name, np.asarray(self.scale[...])


class Layer(nnx.Module):
    """One decoder layer: attention, and then a gated MLP."""

    def __init__(self, shape: Shape, weights: Weights, index: int) -> None:
        self.shape, prefix = shape, f"model.layers.{index}."
        norm = functools.partial(Norm, shape, weights, prefix)
        self.attention_norm = norm("input_layernorm")
        self.qkv = Linear(weights, prefix, *(f"self_attn.{x}_proj" for x in "qkv"))
        self.out = Linear(weights, prefix, "self_attn.o_proj")
        self.gate_up = Linear(weights, prefix, "mlp.gate_proj", "mlp.up_proj")
        self.down = Linear(weights, prefix, "mlp.down_proj")
        if shape.head_norms:
            self.query_norm, self.key_norm = norm("self_attn.q_norm"), norm("self_attn.k_norm")
        if shape.gemma:
            self.after_attention_norm = norm("post_attention_layernorm")
            self.mlp_norm = norm("pre_feedforward_layernorm")
            self.after_mlp_norm = norm("post_feedforward_layernorm")
            # An array, so that local and global layers share their compiled code.
            self.is_local = nnx.Variable(jnp.asarray(shape.gemma.local_layers[index]))
        else:
            self.mlp_norm = norm("post_attention_layernorm")

    def reach(self) -> jax.Array | None:
        """Return how many positions a token sees, with its own, or None if no layer limits that."""
        if self.shape.gemma is None:
            return None
        return jnp.where(self.is_local[...], self.shape.gemma.local_window, self.shape.window)

    def heads(self, x: jax.Array, turns: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return Q, K and V, each (batch, length, heads, depth). Scores are Q·K/√depth."""
        shape = self.shape
        joined = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], -1, shape.depth)
        q, k, v = jnp.split(joined, [shape.heads, shape.heads + shape.kv_heads], axis=2)
        if shape.head_norms:
            q, k = self.query_norm(q), self.key_norm(k)
        if shape.gemma:
            q *= shape.gemma.query_scale
            turns = jnp.where(self.is_local[...], turns[2:], turns[:2])
        return _rotate(q, turns), _rotate(k, turns), v

    def finish(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        """Return the layer's output, from its input and the result of attention."""
        mixed = self.out(attended.reshape(*x.shape[:2], -1))
        x = x + (self.after_attention_norm(mixed) if self.shape.gemma else mixed)
        gate, up = jnp.split(self.gate_up(self.mlp_norm(x)), 2, axis=-1)
        if self.shape.gemma:
            return x + self.after_mlp_norm(self.down(jax.nn.gelu(gate, approximate=True) * up))
        return x + self.down(jax.nn.silu(gate) * up)

    def __call__(self, x: jax.Array, turns: jax.Array) -> jax.Array:
        places, reach = jnp.arange(x.shape[1]), self.reach()
        near = None if reach is None else (places > places[:, None] - reach)[None, None]
        attended = jax.nn.dot_product_attention(*self.heads(x, turns), mask=near, is_causal=True)
        return self.finish(x, attended)

    def extend(
        self, x: jax.Array, turns: jax.Array, cache: Cache, start: jax.Array, padding: jax.Array
    ) -> tuple[jax.Array, Cache]:
        """Return the output for new tokens, and the cache with their keys and values added."""
        attended, cache = attend_cached(*self.heads(x, turns), cache, start, padding, self.reach())
        return self.finish(x, attended), cache


class Ends(nnx.Module):
    """The two ends of a decoder: the embedding table, and the head that gives logits."""

    def __init__(self, shape: Shape, weights: Weights, tied: bool) -> None:
        self.shape = shape
        self.table = nnx.Param(jnp.asarray(weights["model.embed_tokens.weight"]))
        self.norm = Norm(shape, weights, "", "model.norm")
        self.head = nnx.data(None if tied else Linear(weights, "", "lm_head"))
        self.narrow = False  # as in `Linear`

    def embed(self, tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the embeddings, and the cosines and sines that each layer turns its heads by.

        Gemma's local layers have a second pair of those, after the first.
        """
        x, bases = self.table[...][tokens].astype(jnp.float32), [self.shape.frequencies]
        if self.shape.gemma:
            x *= self.shape.width**0.5
            bases.append(self.shape.gemma.local_frequencies)
        places = positions[..., None, None].astype(jnp.float32)
        angles = [places * np.array(frequencies, "f") for frequencies in bases]
        return x, jnp.stack([turn(each) for each in angles for turn in (jnp.cos, jnp.sin)])

    def logits(self, x: jax.Array) -> jax.Array:
        x = self.norm(x)
        return _project(x, self.table[...], self.narrow) if self.head is None else self.head(x)


class Decoder(nnx.Module):
    """A Llama, Qwen2, Qwen3 or Gemma 3 decoder."""

    def __init__(self, shape: Shape, weights: Weights, *, tied: bool) -> None:
        self.shape, self.ends = shape, Ends(shape, weights, tied)
        self.layers = nnx.List([Layer(shape, weights, i) for i in range(shape.layers)])

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Return the logits at every position of (batch, length) tokens, without a cache."""
        x, turns = self.ends.embed(tokens, jnp.arange(tokens.shape[1])[None])
        for layer in self.layers:
            x = layer(x, turns)
        return self.ends.logits(x)

    def with_adapters(self, rank: int, rng: np.random.Generator | None = None) -> "Decoder":
        """Return a copy with LoRA adapters on its layers, which `nnx.LoRAParam` selects."""
        adapted, rng = nnx.clone(self), rng or np.random.default_rng(0)
        for _, module in list(nnx.iter_modules(adapted.layers)):
            if isinstance(module, Linear):
                module.adapt(rng, count("rank", rank))
        return adapted

    def weights(self) -> Weights:
        """Return the weights as a checkpoint holds them, with any adapters merged in."""
        found = {"model.embed_tokens.weight": np.asarray(self.ends.table[...])}
        blocks = {"": self.ends} | {f"model.layers.{i}.": x for i, x in enumerate(self.layers)}
        for prefix, block in blocks.items():
            for _, part in nnx.iter_children(block):
                if isinstance(part, (Linear, Norm)):
                    found |= {prefix + name: array for name, array in part.named_weights()}
        return found


def load_decoder(name: str | os.PathLike[str]) -> Decoder:
    """Load a decoder by its Hugging Face name or folder, from safetensors weights."""
    files = Files.of(name)
    config = text_config(files.json("config.json"))
    shape = read_shape(config, files.name)
    stored = files.tensors(lambda key: not key.startswith(_IMAGE_PARTS))
    weights = {key.removeprefix("language_model."): array for key, array in stored.items()}
    if jax.default_backend() != "cpu":
        log.info("The decoder's products are %s.", _describe_precision())
    try:
        table = weights["model.embed_tokens.weight"]
        # As in transformers, a head that differs from the table is kept whatever the config says.
        tied = config.get("tie_word_embeddings", False)
        tied = tied and np.array_equal(weights.get("lm_head.weight", table), table)
        return Decoder(shape, weights, tied=tied)
    except KeyError as error:
        raise InputError(f"the weights of {files.name} lack {error}") from None


def _describe_precision() -> str:
    """Return words for the precision of products on this accelerator."""
    if asked := jax.config.jax_default_matmul_precision:  # type: ignore[attr-defined]
        return f"at the precision that you set, {asked}"
    narrow = "bfloat16" if jax.default_backend() == "tpu" else "TF32 where the card has it"
    return f"in {narrow}, summed in float32; JAX_DEFAULT_MATMUL_PRECISION=highest gives float32"


def _project(x: jax.Array, weight: jax.Array, narrow: bool) -> jax.Array:
    """Return x·weightᵀ, in the form that is fastest for x's number of rows.

    For one row on a CPU, XLA would fuse the computing of x into the product, and repeat it for each
    row of the weight. It ignores an optimisation barrier, but fuses nothing into a branch.
    """

    def product() -> jax.Array:
        return x @ weight.astype(x.dtype).T

    def in_a_branch() -> jax.Array:
        lost = jnp.full((*x.shape[:-1], len(weight)), jnp.nan, x.dtype)
        return jax.lax.cond(jnp.isnan(x.ravel()[0]), lambda: lost, product)

    if narrow and weight.dtype == jnp.bfloat16:
        return jnp.inner(x.astype(weight.dtype), weight, preferred_element_type=x.dtype)
    rows = x.size // x.shape[-1]
    if 1 < rows <= _FEW_ROWS and weight.dtype != x.dtype:  # on the left, it is not transposed too
        return jnp.moveaxis(jnp.tensordot(weight.astype(x.dtype), x, (1, x.ndim - 1)), 0, -1)
    if rows > 1:
        return product()
    return jax.lax.platform_dependent(cpu=in_a_branch, default=product)


def _rotate(x: jax.Array, turns: jax.Array) -> jax.Array:
    """Apply the rotary positions to each head."""
    (cos, sin), (first, second) = turns, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def reply_log_probs(
    decoder: Decoder,
    prompts: jax.Array,
    lengths: jax.Array,
    replies: jax.Array,
    *,
    temperature: float = 1.0,
    remat: bool = False,
) -> jax.Array:
    """Return the log-probability of each token of (batch, R) replies, differentiably.

    The prompts have these `lengths`, and padding is on the right. With `remat`, a gradient keeps
    only each layer's input and computes the layer again.
    """
    rows, places = (
        jnp.arange(len(prompts))[:, None],
        lengths[:, None] + jnp.arange(replies.shape[1]),
    )
    tokens = jnp.concatenate([prompts, replies], 1).at[rows, places].set(replies)[:, :-1]
    x, turns = decoder.ends.embed(tokens, jnp.arange(tokens.shape[1])[None])
    if remat:
        graph, states = nnx.graphdef(decoder.layers[0]), map(nnx.state, decoder.layers)

        @jax.checkpoint
        def through(x: jax.Array, state: nnx.State) -> tuple[jax.Array, None]:
            return nnx.merge(graph, state)(x, turns), None

        x, _ = jax.lax.scan(through, x, jax.tree.map(lambda *each: jnp.stack(each), *states))
    else:
        for layer in decoder.layers:
            x = layer(x, turns)
    logits = decoder.ends.logits(jnp.take_along_axis(x, places[..., None] - 1, 1)) / temperature
    return jnp.take_along_axis(jax.nn.log_softmax(logits), replies[..., None], -1)[..., 0]
