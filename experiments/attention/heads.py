"""Q, K and V from one layer of a decoder, for a private passage and for public text."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dpjax.errors import InputError, count
from dpjax.io.cache import until_edited
from dpjax.io.documents import read_text
from dpjax.lm.hub import Files
from dpjax.lm.shapes import read_shape
from dpjax.lm.tokenizer import Tokenizer
from dpjax.text.calibration import public_prose

_ASKING = 256  # public tokens that follow the passage, of which M are the queries


class Rows(NamedTuple):
    Q: np.ndarray  # times the softmax's scale
    K: np.ndarray
    V: np.ndarray


class Head(NamedTuple):
    private: Rows  # Q is public here too
    public: Rows


def check_sizes(config: Any) -> int:
    """Returns the heads' depth."""
    shape = read_shape(Files.of(config.model).json("config.json"), config.model)
    if count("layer", config.layer, least=0) >= shape.layers:
        raise InputError(f"{config.model} has layers 0 to {shape.layers - 1}, got {config.layer}")
    if count("M", config.M) > _ASKING or not shape.depth <= config.L < shape.window - _ASKING:
        raise InputError(
            f"M must be at most {_ASKING}, and L from {shape.depth} to {shape.window - _ASKING - 1}"
        )
    if len(private := _tokens(config.model, config.data)[0]) < config.L:
        raise InputError(
            f"the text has {len(private):,} tokens, under L={config.L}; give data=FILE"
        )
    return shape.depth


def draw_heads(rng: np.random.Generator, config: Any) -> list[Head]:
    private = _tokens(config.model, config.data)[0]
    start = rng.integers(len(private) - config.L + 1)
    _, K, V = _read(config.model, config.layer, private[start : start + config.L], 0)
    public = _public(config.model, config.layer, config.L)
    Q = public.Q[:, rng.choice(_ASKING, config.M, replace=False)]
    return [
        Head(Rows(*own), Rows(*other))
        for own, other in zip(zip(Q, K, V, strict=True), zip(*public, strict=True), strict=True)
    ]


@functools.lru_cache(maxsize=1)
def _public(model: str, layer: int, L: int) -> Rows:
    """Keys at the passage's positions, since those turn them, and queries at the ones after."""
    tokens = _tokens(model, None)[1]
    _, K, V = _read(model, layer, np.resize(tokens[_ASKING:], L), 0)
    return Rows(_read(model, layer, tokens[:_ASKING], L).Q, K, V)


def _read(model: str, layer: int, tokens: np.ndarray, offset: int) -> Rows:
    """Each (heads, tokens, depth). A public token goes first, as the sink that heads rest on."""
    from dpjax.lm.generate import heads_at  # Flax is slow to import

    decoder, sink = _decoder(model), _tokens(model, None)[1][:1]
    Q, K, V = (
        np.asarray(x)[0, 1:].swapaxes(0, 1)
        for x in heads_at(decoder, np.r_[sink, tokens][None], layer, offset)
    )
    shared = len(Q) // len(K)
    return Rows(Q * Q.shape[-1] ** -0.5, K.repeat(shared, 0), V.repeat(shared, 0))


@until_edited
def _tokens(model: str, data: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """The private text and the public one. Without a file, each is half of the public prose."""
    tokenizer = Tokenizer(Files.of(model))
    public, rest = np.array_split(tokenizer.encode(public_prose()), 2)
    return tokenizer.encode(" ".join(read_text(data).split())) if data else rest, public


@functools.lru_cache(maxsize=1)
def _decoder(model: str) -> Any:
    from dpjax.lm.decoder import load_decoder

    return load_decoder(model)
