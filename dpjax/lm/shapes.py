"""The sizes of a decoder or an encoder, from its config.json. Reading them imports no Flax."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dpjax.errors import InputError

_ENCODER_KINDS = ("bert", "distilbert", "mpnet", "roberta", "xlm-roberta")
_ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu")
_DISTILBERT_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "activation": "hidden_act",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes of a Llama or Qwen2 decoder."""

    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    depth: int  # of a head
    window: int
    norm_epsilon: float
    frequencies: tuple[float, ...]  # of the rotary positions


def read_shape(config: Mapping[str, Any], where: str) -> Shape:
    """Return a decoder's sizes, or refuse one that does not run here. `where` names it."""
    if (kind := config.get("model_type")) not in ("llama", "qwen2"):
        raise InputError(f"{where} is a {kind} model; only llama and qwen2 run here. Use a server")
    if config.get("use_sliding_window") or config.get("hidden_act", "silu") != "silu":
        raise InputError(f"{where} needs a sliding window or an activation other than silu")
    if config.get("quantization_config"):
        raise InputError(f"{where} is quantised; use its float weights, or a server")
    try:
        heads = config["num_attention_heads"]
        depth = config.get("head_dim") or config["hidden_size"] // heads
        return Shape(
            vocabulary=config["vocab_size"],
            width=config["hidden_size"],
            hidden=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            depth=depth,
            window=config["max_position_embeddings"],
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            frequencies=tuple(_rotary_frequencies(config, depth, where).tolist()),
        )
    except KeyError as error:
        raise InputError(f"the config of {where} lacks {error}") from None


def _rotary_frequencies(config: Mapping[str, Any], depth: int, where: str) -> np.ndarray:
    """Return the angle by which each pair of a head's dimensions turns per position."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base = rope.get("rope_theta") or config.get("rope_theta", 10_000)
    frequencies = float(base) ** (-np.arange(0, depth, 2) / depth)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return frequencies
    if kind == "linear":
        return frequencies / rope["factor"]
    if kind == "llama3":  # slow turns are stretched, fast ones kept, and those between blended
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return frequencies * (kept + (1 - kept) / rope["factor"])
    raise InputError(f"{where} scales its positions by {kind}, which does not run here")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderShape:
    """The sizes of a BERT-style encoder."""

    kind: str
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    window: int  # the most tokens in a text, with its special ones
    first_position: int
    norm_epsilon: float
    activation: str


def read_encoder_shape(config: Mapping[str, Any], where: str) -> EncoderShape:
    """Return an encoder's sizes, or refuse one that does not run here. `where` names it."""
    if (kind := config.get("model_type")) not in _ENCODER_KINDS:
        known = ", ".join(_ENCODER_KINDS)
        raise InputError(f"{where} is a {kind} model; the encoders here are {known}")
    if kind == "distilbert":
        config = {_DISTILBERT_KEYS.get(key, key): value for key, value in config.items()}
    if (activation := config.get("hidden_act", "gelu")) not in _ACTIVATIONS:
        raise InputError(f"{where} needs the activation {activation}, which does not run here")
    if (positions := config.get("position_embedding_type") or "absolute") != "absolute":
        raise InputError(f"{where} has {positions} positions, which do not run here")
    if config.get("is_decoder") or config.get("quantization_config"):
        raise InputError(f"{where} is a decoder or is quantised; use an encoder's float weights")
    # RoBERTa and its kin count positions on from their padding token.
    first = 0 if kind in ("bert", "distilbert") else config.get("pad_token_id", 1) + 1
    try:
        return EncoderShape(
            kind=kind,
            vocabulary=config["vocab_size"],
            width=config["hidden_size"],
            hidden=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            window=config["max_position_embeddings"] - first,
            first_position=first,
            norm_epsilon=config.get("layer_norm_eps", 1e-12),
            activation=activation,
        )
    except KeyError as error:
        raise InputError(f"the config of {where} lacks {error}") from None
