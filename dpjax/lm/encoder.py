"""A BERT-style encoder: BERT, DistilBERT, RoBERTa, XLM-RoBERTa or MPNet, in float32."""

import bisect
import concurrent.futures
import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from dpjax.errors import InputError
from dpjax.lm.decoder import Linear, Weights
from dpjax.lm.hub import Files
from dpjax.lm.shapes import EncoderShape, read_encoder_shape

# Every checkpoint is read under the names of a bare BERT.
_RENAMED = {
    r"^(bert|distilbert|mpnet|roberta)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^transformer\.": "encoder.",
    r"\.(q_lin|attn\.q)\.": ".self.query.",
    r"\.(k_lin|attn\.k)\.": ".self.key.",
    r"\.(v_lin|attn\.v)\.": ".self.value.",
    r"\.(out_lin|attn\.o)\.": ".output.dense.",
    r"\.(sa_layer_norm|attention\.LayerNorm)\.": ".attention.output.LayerNorm.",
    r"\.ffn\.lin1\.": ".intermediate.dense.",
    r"\.ffn\.lin2\.": ".output.dense.",
    r"\.output_layer_norm\.": ".output.LayerNorm.",
}
# Tokens. A multiple of 48, as a CPU's product rounds the rows of a part-filled tile differently.
_BLOCK, _SMALL_BLOCK = 1056, 144
# Each padded length, which costs a compilation, and about how many such texts fill a block.
_ROWS = {16: 96, 32: 48, 64: 24, 96: 13, 128: 9, 192: 6, 256: 4, 384: 3, 512: 2}
_LENGTHS = [*_ROWS, *(_BLOCK << doublings for doublings in range(8))]
_Block = dict[int, list[int]]  # the indices of its texts, by their padded length


class LayerNorm(nnx.Module):
    """Normalisation to zero mean and unit variance, with a learned scale and bias."""

    def __init__(self, weights: Weights, prefix: str, epsilon: float) -> None:
        self.epsilon = epsilon
        self.scale = nnx.Param(jax.device_put(weights[f"{prefix}LayerNorm.weight"]))
        self.bias = nnx.Param(jax.device_put(weights[f"{prefix}LayerNorm.bias"]))

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x - x.mean(-1, keepdims=True)
        unit = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.epsilon)
        return unit * self.scale[...] + self.bias[...]


class Inputs(nnx.Module):
    """The embeddings of tokens and positions, which the first layer reads."""

    def __init__(self, shape: EncoderShape, weights: Weights) -> None:
        positions = weights["embeddings.position_embeddings.weight"][shape.first_position :]
        if shape.kind not in ("distilbert", "mpnet"):  # a single text is all of the first type
            positions = positions + weights["embeddings.token_type_embeddings.weight"][0]
        self.table = nnx.Param(jax.device_put(weights["embeddings.word_embeddings.weight"]))
        self.positions = nnx.Param(jax.device_put(positions))
        self.norm = LayerNorm(weights, "embeddings.", shape.norm_epsilon)

    def __call__(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        return self.norm(self.table[...][tokens] + self.positions[...][positions])


class Layer(nnx.Module):
    """The parts of a layer that act on each token alone. `attend` comes between them."""

    def __init__(self, shape: EncoderShape, weights: Weights, prefix: str) -> None:
        self.shape = shape
        self.qkv = Linear(weights, f"{prefix}attention.self.", "query", "key", "value")
        self.out = Linear(weights, prefix, "attention.output.dense")
        self.attention_norm = LayerNorm(weights, f"{prefix}attention.output.", shape.norm_epsilon)
        self.up = Linear(weights, prefix, "intermediate.dense")
        self.down = Linear(weights, prefix, "output.dense")
        self.mlp_norm = LayerNorm(weights, f"{prefix}output.", shape.norm_epsilon)

    def finish(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        """Return the layer's output, from its input and the result of attention."""
        x = self.attention_norm(x + self.out(attended))
        return self.mlp_norm(x + self.down(_activate(self.up(x), self.shape.activation)))


class Encoder(nnx.Module):
    """A BERT-style encoder. For many texts, `hidden_states` is faster than calling it."""

    def __init__(self, shape: EncoderShape, weights: Weights) -> None:
        self.shape, self.inputs = shape, Inputs(shape, weights)
        self.layers = nnx.List(
            [Layer(shape, weights, f"encoder.layer.{i}.") for i in range(shape.layers)]
        )
        self.relative = nnx.data(
            nnx.Param(jax.device_put(weights["encoder.relative_attention_bias.weight"]))
            if shape.kind == "mpnet"
            else None
        )

    def __call__(self, tokens: jax.Array, mask: jax.Array) -> jax.Array:
        """Return the last hidden states, (batch, length, width). `mask` is false at padding."""
        shape, length, mask = self.shape, tokens.shape[1], jnp.asarray(mask, bool)
        if length > shape.window:
            raise InputError(f"this encoder reads at most {shape.window} tokens, got {length}")
        skips_padding = shape.first_position > 0
        positions = jnp.maximum(mask.cumsum(1) - 1, 0) if skips_padding else jnp.arange(length)
        x = self.inputs(tokens, positions)
        for layer in self.layers:
            x = layer.finish(x, attend(layer.qkv(x), mask, self.distance_scores(), shape.heads))
        return x

    def distance_scores(self) -> jax.Array | None:
        """Return what MPNet adds to attention's scores, (bins, heads), or None for the others."""
        return None if self.relative is None else self.relative[...]


def attend(qkv: jax.Array, mask: jax.Array, by_distance: jax.Array | None, heads: int) -> jax.Array:
    """Return self-attention's (batch, length, width) from Q, K and V side by side."""
    batch, length = mask.shape
    q, k, v = qkv.reshape(batch, length, 3, heads, -1).transpose(2, 0, 3, 1, 4)
    scores = jnp.einsum("bhqd,bhkd->bhqk", q * q.shape[-1] ** -0.5, k)
    scores += jnp.where(mask, 0, -1e30).astype(scores.dtype)[:, None, None]
    if by_distance is not None:
        scores += by_distance.T[:, _distance_bins(length)]
    # Dividing after the product saves a pass over the scores, and half the time on long texts.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    attended = weights @ v / weights.sum(-1, keepdims=True)
    return attended.transpose(0, 2, 1, 3).reshape(batch, length, -1)


def _activate(x: jax.Array, name: str) -> jax.Array:
    if name == "gelu":
        return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))
    return jax.nn.relu(x) if name == "relu" else jax.nn.gelu(x, approximate=True)


def _distance_bins(length: int) -> np.ndarray:
    """Return MPNet's bin for each pair of positions.

    There are 16 for each direction: one for each distance up to 7, and then ever wider ones.
    """
    ahead = np.arange(length) - np.arange(length)[:, None]
    edges = [*range(1, 9), 12, 16, 23, 32, 46, 64, 91]
    return np.digitize(np.abs(ahead), edges) + 16 * (ahead > 0)


def load_encoder(name: str | os.PathLike[str]) -> Encoder:
    """Load an encoder by its Hugging Face name or folder, without any head that it has."""
    files = Files.of(name)
    shape = read_encoder_shape(files.json("config.json"), files.name)
    held = files.tensors(lambda key: _as_bert(key).startswith(("embeddings.", "encoder.")))
    weights = {_as_bert(key): np.asarray(array, np.float32) for key, array in held.items()}
    try:
        encoder = Encoder(shape, weights)
    except KeyError as error:
        raise InputError(f"the weights of {files.name} lack {error}") from None
    # JAX would read past the end of a table without a word.
    tables = encoder.inputs.table.shape, encoder.inputs.positions.shape
    if tables != ((shape.vocabulary, shape.width), (shape.window, shape.width)):
        raise InputError(f"the weights of {files.name} do not have the sizes in its config")
    return encoder


def _as_bert(name: str) -> str:
    """Return the name that a weight has in a bare BERT's checkpoint."""
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


class _Layout(NamedTuple):
    """Where a block's texts of one padded length lie in it."""

    spread: jax.Array  # (rows, length): each padded text's places in the block
    mask: jax.Array  # (rows, length)
    packed: jax.Array  # (block,): each token's place among these padded texts, or -1


def hidden_states(
    encoder: Encoder, texts: Sequence[np.ndarray], *, isolated: bool = True
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each text's index and (length, width) states, in any order. No text may be empty.

    Texts lie end to end in blocks of one size, so the large products see little padding and compile
    once. Only attention pads a text, to a length that its own length decides. A neighbour can move
    a text within a block, but never changes the shape of anything that is computed. So it changes
    no bit where a kernel treats all rows alike, and elsewhere only the rounding. Unless they
    must be so `isolated`, a few short texts get a small block, which is several times quicker.
    """
    sizes = [len(text) for text in texts]
    room = _BLOCK if isolated or sum(sizes) > _SMALL_BLOCK else _SMALL_BLOCK
    # A second block keeps the cores busy during the steps that XLA does not share out.
    pool = concurrent.futures.ThreadPoolExecutor(2)
    try:
        run = functools.partial(_run_block, encoder, texts, room)
        for states in pool.map(run, _pack(sizes, room)):
            yield from states
    finally:
        pool.shutdown(cancel_futures=True)


def _rows(length: int, room: int) -> int:
    """Return how many texts of a padded length a block of `room` tokens may hold."""
    return max(1, _ROWS.get(length, 1) * room // _BLOCK)


def _pack(sizes: Sequence[int], room: int) -> Iterator[_Block]:
    """Yield blocks that together hold every text once, with similar lengths together."""
    lengths = [_LENGTHS[bisect.bisect_left(_LENGTHS, size)] for size in sizes]
    block: _Block = {}
    used = 0
    for i in sorted(range(len(sizes)), key=lengths.__getitem__):
        full = len(block.get(lengths[i], ())) == _rows(lengths[i], room)
        if block and (full or used + sizes[i] > room):
            yield block
            block, used = {}, 0
        block.setdefault(lengths[i], []).append(i)
        used += sizes[i]
    if block:
        yield block


def _layout(sizes: Sequence[int], length: int, start: int, room: int) -> _Layout:
    """Return the layout of texts of these sizes that lie end to end from `start`."""
    rows = np.zeros((_rows(length, room), 1), np.int32)
    rows[: len(sizes), 0] = sizes
    mask = np.arange(length) < rows
    # Padding repeats its own text's first token, so attention never reads a neighbour's.
    spread = (start + rows.cumsum(0) - rows + np.arange(length) * mask) * (rows > 0)
    packed = np.full(room, -1, np.int32)
    packed[spread[mask]] = np.flatnonzero(mask)
    return _Layout(*jax.device_put((spread.astype(np.int32), mask, packed)))


def _run_block(
    encoder: Encoder, texts: Sequence[np.ndarray], room: int, block: _Block
) -> list[tuple[int, np.ndarray]]:
    """Return the index and the hidden states of each text in a block."""
    room = max(room, *block)
    tokens, positions = np.zeros((2, room), np.int32)
    layouts, places, end = [], {}, 0
    for length, chosen in block.items():
        layouts.append(_layout([len(texts[i]) for i in chosen], length, end, room))
        for i in chosen:
            start, end = end, end + len(texts[i])
            places[i] = slice(start, end)
            tokens[start:end], positions[start:end] = texts[i], np.arange(end - start)
    by_distance, heads = encoder.distance_scores(), encoder.shape.heads
    with jax.default_matmul_precision("highest"):  # so that a GPU gives what a CPU does
        x = _embed(encoder.inputs, tokens, positions)
        for layer in encoder.layers:
            qkv, attended = _qkv(layer, x), x
            for layout in layouts:
                attended = _attend(qkv, layout, attended, by_distance, heads)
            x = _finish(layer, x, attended)
    states = np.asarray(x)
    return [(i, states[place]) for i, place in places.items()]


# All of an encoder's layers share these programs.
_embed = jax.jit(Inputs.__call__)
_qkv = jax.jit(lambda layer, x: layer.qkv(x))
_finish = jax.jit(Layer.finish)


@functools.partial(jax.jit, static_argnames="heads")
def _attend(
    qkv: jax.Array, layout: _Layout, others: jax.Array, by_distance: jax.Array | None, heads: int
) -> jax.Array:
    """Return `others` with the rows of this layout's tokens replaced by their attention."""
    attended = attend(qkv[layout.spread], layout.mask, by_distance, heads)
    rows = attended.reshape(layout.mask.size, -1)[layout.packed]
    return jnp.where(layout.packed[:, None] >= 0, rows, others)
