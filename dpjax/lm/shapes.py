"""The sizes of a decoder or an encoder, from its config.json. Reading them imports no Flax."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dpjax.errors import InputError

_DECODER_KINDS = ("llama", "qwen2", "qwen3", "gemma3_text")
_GEMMA_DEFAULTS = {  # the larger checkpoints leave these out
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1_000_000,
    "rope_local_base_freq": 10_000,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_GEMMA_UNSUPPORTED = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
)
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
class Gemma:
    """What a Gemma 3 decoder has beyond the others. Its local layers see only recent tokens."""

    local_layers: tuple[bool, ...]
    local_window: int  # positions, with the token's own
    local_frequencies: tuple[float, ...]
    query_scale: float  # on top of the usual 1/√depth


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes of a Llama, Qwen2, Qwen3 or Gemma 3 decoder."""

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
    head_norms: bool = False  # whether each head's queries and keys are normalised
    gemma: Gemma | None = None


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the part of a config.json that describes the language model, with its defaults."""
    if config.get("model_type") == "gemma3":  # it also holds a model for images
        whole = {key: config[key] for key in ("quantization_config",) if key in config}
        config = {**config.get("text_config", {}), **whole, "model_type": "gemma3_text"}
    return {**_GEMMA_DEFAULTS, **config} if config.get("model_type") == "gemma3_text" else config


def read_shape(config: Mapping[str, Any], where: str) -> Shape:
    """Return a decoder's sizes, or refuse one that does not run here. `where` names it."""
    config = text_config(config)
    if (kind := config.get("model_type")) not in _DECODER_KINDS:
        raise InputError(
            f"{where} is a {kind} model; only Llama, Qwen2, Qwen3 and Gemma 3 run here. "
            "Use a server"
        )
    if config.get("quantization_config"):
        raise InputError(f"{where} is quantised; use its float weights, or a server")
    is_gemma = kind == "gemma3_text"
    if not is_gemma and (
        config.get("use_sliding_window") or config.get("hidden_act", "silu") != "silu"
    ):
        raise InputError(f"{where} needs a sliding window or an activation other than silu")
    try:
        heads = config["num_attention_heads"]
        depth = config.get("head_dim") or config["hidden_size"] // heads
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        rope = {"rope_theta": config.get("rope_theta", 10_000), **rope.get("full_attention", rope)}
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
            frequencies=tuple(_rotary_frequencies(rope, depth, where).tolist()),
            head_norms=is_gemma or kind == "qwen3",
            gemma=_read_gemma(config, depth, where) if is_gemma else None,
        )
    except KeyError as error:
        raise InputError(f"the config of {where} lacks {error}") from None


def _read_gemma(config: Mapping[str, Any], depth: int, where: str) -> Gemma:
    """Return the settings that only Gemma 3 has."""
    for key in _GEMMA_UNSUPPORTED:
        if config.get(key):
            raise InputError(f"{where} sets {key}, which does not run here")
    if (activation := config["hidden_activation"]) != "gelu_pytorch_tanh":
        raise InputError(f"{where} needs the activation {activation}, which does not run here")
    if kinds := config.get("layer_types"):
        local = [kind == "sliding_attention" for kind in kinds]
    else:
        period = config["sliding_window_pattern"]
        local = [(i + 1) % period != 0 for i in range(config["num_hidden_layers"])]
    rope = (config.get("rope_parameters") or {}).get("sliding_attention", {})
    rope = {"rope_theta": config["rope_local_base_freq"], **rope}
    return Gemma(
        local_layers=tuple(local),
        local_window=config["sliding_window"],
        local_frequencies=tuple(_rotary_frequencies(rope, depth, where).tolist()),
        query_scale=math.sqrt(depth / config["query_pre_attn_scalar"]),
    )


def _rotary_frequencies(rope: Mapping[str, Any], depth: int, where: str) -> np.ndarray:
    """Return the angle by which each pair of a head's dimensions turns per position."""
    frequencies = float(rope["rope_theta"]) ** (-np.arange(0, depth, 2) / depth)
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
