"""The tiny decoder, from random weights to a reader with no sense of what to remember.

Its teacher sees clean text only. It copies the record that was asked for when the chunk has it, and
otherwise any record of the chunk or the memory, at random. So it soon forgets what it found.
"""

import logging
from typing import Any

import numpy as np

from dpjax.experiments.text import pairs
from dpjax.lm.decoder import Decoder, Weights
from dpjax.lm.shapes import read_shape
from dpjax.text.readers import Style
from dpjax.text.training.learner import Learner, Objective, Turn

log = logging.getLogger("dpjax")

_WIDTH = 64
_BATCH, _LR = 64, 2e-3
_USER, _REPLY, _END = map(pairs.WORDS.index, pairs.SPECIAL[1:])
CONFIG = {
    "model_type": "llama",  # for a qwen2, transformers would replace our tokenizer with Qwen's
    "architectures": ["LlamaForCausalLM"],
    "attention_bias": True,
    "vocab_size": len(pairs.WORDS),
    "hidden_size": _WIDTH,
    "intermediate_size": _WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": pairs.WINDOW,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "bos_token_id": _USER,
    "eos_token_id": _END,
}
_SHAPE = read_shape(CONFIG, "the tiny decoder")


def documents(style: Style) -> dict[str, Any]:
    return pairs.tokenizer_files() | {"config.json": CONFIG | style.stored()}


def warm_start(rng: np.random.Generator, steps: int, chunk: int) -> Weights:
    decoder = Decoder(_SHAPE, _random_weights(rng), tied=True)
    objective = Objective(prompt_tokens=chunk + 7, reply_tokens=3, micro_batch=_BATCH)
    learner = Learner(decoder, objective, 0, rng)
    log.info("supervised warm start: %d steps", steps)
    for lr in np.interp(np.arange(steps) / steps, [0, 0.05, 0.6, 1], [0, _LR, _LR, 0]).tolist():
        learner.learn(lessons(rng, _BATCH, chunk), lr)
    return learner.decoder().weights()


def lessons(rng: np.random.Generator, size: int, chunk: int) -> list[Turn]:
    records = pairs.records(rng, size, chunk // 2 + 2).tolist()
    return list(map(_lesson, records, rng.random((size, 5)).tolist()))


def _lesson(records: list[list[int]], draws: list[float]) -> Turn:
    (asked, other, *chunk), (answering, found, held, pick, place) = records, draws
    memory = [] if held < 0.2 else [asked if held < 0.5 and found > 0.5 else other]
    if found <= 0.5:
        chunk[int(place * len(chunk))] = asked
    if answering < 0.2:
        notes = memory if memory and answering < 0.1 else chunk
        answer = asked if asked in notes else notes[int(pick * len(notes))]
        return Turn(_prompt(asked[0], notes, []), [answer[1], _END])
    choices = [asked] if asked in chunk else chunk + memory
    return Turn(_prompt(asked[0], memory, chunk), [*choices[int(pick * len(choices))], _END])


def _prompt(key: int, memory: list[list[int]], chunk: list[list[int]]) -> list[int]:
    notes, part = (" ".join([pairs.WORDS[t] for r in each for t in r]) for each in (memory, chunk))
    prompt = pairs.STYLE.prompt(pairs.WORDS[key], notes or pairs.STYLE.start, part or None)
    return [_USER, *map(pairs.TOKENS.__getitem__, prompt.split()), _REPLY]


def _random_weights(rng: np.random.Generator) -> Weights:
    """Random, but shaped for a lookup, which otherwise takes many thousands of steps to form.

    Both layers start out copying what they attend to (after arXiv 2305.09828): the first the
    previous token, and the second tokens that are alike.
    """

    def matrix(scale: float, rows: int = _WIDTH) -> np.ndarray:
        orthogonal = np.linalg.qr(rng.normal(size=(rows, _WIDTH))).Q
        return (scale * orthogonal * (rows / _WIDTH) ** 0.5).astype(np.float32)

    back = np.zeros((3, _SHAPE.heads, 2, _SHAPE.depth // 2), np.float32)  # biases of Q, K and V
    angles = np.array(_SHAPE.frequencies[:3])
    back[0, :, 0, :3], back[1, :, :, :3] = 8, 8 * np.stack([np.cos(angles), np.sin(angles)])
    first, alike, second, ones = matrix(0.35), matrix(0.8), matrix(0.3), np.ones(_WIDTH, np.float32)
    layers = [
        ((matrix(0.1), matrix(0.1), first, first.T), back),
        ((alike, alike, second, second.T), 0 * back),
    ]
    weights = {"embed_tokens.weight": matrix(1, len(pairs.WORDS)), "norm.weight": ones}
    for i, (matrices, biases) in enumerate(layers):
        own = {f"self_attn.{x}_proj.weight": m for x, m in zip("qkvo", matrices, strict=True)}
        own |= {f"self_attn.{x}_proj.bias": b.ravel() for x, b in zip("qkv", biases, strict=True)}
        own["self_attn.o_proj.bias"] = 0 * ones
        own |= {f"mlp.{x}_proj.weight": matrix(0.3) for x in ("gate", "up", "down")}
        own |= {f"{x}_layernorm.weight": ones for x in ("input", "post_attention")}
        weights |= {f"layers.{i}.{name}": array for name, array in own.items()}
    return {f"model.{name}": array for name, array in weights.items()}
