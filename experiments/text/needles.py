"""Needles in a haystack: sentences that give a key's value, hidden in prose or filler."""

import itertools
import re
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from dpjax import text
from dpjax.errors import InputError, unknown
from dpjax.experiments.text.common import Example
from dpjax.io.cache import until_edited
from dpjax.io.documents import read_text
from dpjax.text.calibration import public_prose

TASKS = {"single": (1, 1), "multi_key": (4, 1), "multi_query": (4, 4)}  # needles, and those asked
VALUES = {"number": "number", "uuid": "UUID"}
HAYSTACKS = ("prose", "filler")
_FILLER = "The road is long. The lamp is lit. The door is shut. Nothing moves. Time goes by."
_ADJECTIVES = """amber brisk clumsy dusty eager faint gentle hollow icy jolly keen lanky
mellow nimble olive plump quaint rusty sleepy tidy upbeat velvet witty young zesty"""
_NOUNS = """anchor badger candle dolphin easel falcon glacier harbour island jigsaw kettle
lantern meadow napkin orchard pebble quiver ribbon saddle tunnel umbrella violin walnut"""


def check_needles(config: Any) -> None:
    for kind, known in (("task", TASKS), ("value", VALUES), ("haystack", HAYSTACKS)):
        if getattr(config, kind) not in known:
            raise unknown(kind, getattr(config, kind), known)
    needles = _needles(np.random.default_rng(0), config)[2]
    # Other keys and values may take more tokens than these.
    if (least := sum(len(needle) + 16 for needle in needles)) > config.L:
        raise InputError(f"L={config.L} is too short for the needles; use {least} or more")
    _haystack_of(config)


def needles_example(rng: np.random.Generator, config: Any) -> Example:
    """Exactly L tokens, from a random place in the haystack. Needles go between its sentences."""
    (hidden, asked), kind = TASKS[config.task], VALUES[config.value]
    (keys, values, needles), (hay, ends) = _needles(rng, config), _haystack_of(config)
    room = config.L - sum(map(len, needles))
    places = (rng.choice(np.flatnonzero(ends)) + 1 + np.arange(room)) % len(hay)
    cuts = np.sort(rng.choice(np.r_[0, np.flatnonzero(ends[places]) + 1], hidden))
    parts, order = np.split(hay[places], cuts), rng.permutation(hidden)
    pieces = [piece for i, part in zip(order, parts, strict=False) for piece in (part, needles[i])]
    question = f"What is the special magic {kind} for {keys[0]}?"
    if asked > 1:
        question = f"What are the special magic {kind}s for {', '.join(keys[:-1])} and {keys[-1]}?"
    answers = [[value] for value in values[:asked]]
    return Example(np.concatenate([*pieces, parts[-1]]), question, answers, max(room / len(hay), 1))


def _needles(
    rng: np.random.Generator, config: Any
) -> tuple[list[str], list[str], list[np.ndarray]]:
    """The keys, their values, and the sentences' tokens."""
    pairs = list(itertools.product(_ADJECTIVES.split(), _NOUNS.split()))
    keys = ["-".join(pairs[i]) for i in rng.choice(len(pairs), TASKS[config.task][0], False)]
    values, kind = [_value(rng, config.value) for _ in keys], VALUES[config.value]
    encode = text.load_vocabulary(config.embeddings).encode
    sentences = [
        encode(f" One of the special magic {kind}s for {key} is: {value}.")
        for key, value in zip(keys, values, strict=True)
    ]
    return keys, values, sentences


def _value(rng: np.random.Generator, kind: str) -> str:
    return str(
        uuid.UUID(bytes=rng.bytes(16), version=4) if kind == "uuid" else rng.integers(10**6, 10**7)
    )


def _haystack_of(config: Any) -> tuple[np.ndarray, np.ndarray]:
    return _haystack(text.load_vocabulary(config.embeddings), config.haystack, config.data)


@until_edited
def _haystack(
    vocabulary: text.Vocabulary, kind: str, path: Path | None
) -> tuple[np.ndarray, np.ndarray]:
    """Its tokens, and whether each ends a sentence."""
    source = _FILLER if kind == "filler" else read_text(path) if path else public_prose()
    sentences = re.split(r"(?<=[.!?]) ", " ".join(source.split()))
    tokens = [vocabulary.encode(f" {sentence}") for sentence in sentences]
    ends = np.zeros(sum(map(len, tokens)), bool)
    ends[np.cumsum(list(map(len, tokens))) - 1] = True
    return np.concatenate(tokens), ends
