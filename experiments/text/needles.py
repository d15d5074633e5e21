"""Needles in a haystack: sentences that give a key's value, hidden in prose or filler."""

import dataclasses
import functools
import itertools
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from dpjax import sweep, text
from dpjax.errors import InputError, count, unknown
from dpjax.experiments.text import common
from dpjax.experiments.text.common import Example
from dpjax.io.cache import until_edited
from dpjax.io.documents import read_text
from dpjax.privacy.secure_keys import numpy_generator
from dpjax.text.calibration import public_prose
from dpjax.text.readers import best_chunks
from dpjax.text.scores import majority

DATA_KEYS = ("L", "examples", "embeddings", "task", "value", "haystack", "data")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.Config):
    L: int = 32768
    task: str = "single"
    value: str = "number"
    haystack: str = "prose"
    data: Path | None = None


TASKS = {"single": (1, 1), "multi_key": (4, 1), "multi_query": (4, 4)}  # needles, and those asked
VALUES = {"number": "number", "uuid": "UUID"}
HAYSTACKS = ("prose", "filler")
_FILLER = "The road is long. The lamp is lit. The door is shut. Nothing moves. Time goes by."
_ADJECTIVES = """amber brisk clumsy dusty eager faint gentle hollow icy jolly keen lanky
mellow nimble olive plump quaint rusty sleepy tidy upbeat velvet witty young zesty"""
_NOUNS = """anchor badger candle dolphin easel falcon glacier harbour island jigsaw kettle
lantern meadow napkin orchard pebble quiver ribbon saddle tunnel umbrella violin walnut"""


def check_needles(config: Config) -> None:
    """Refuse an unknown task, value or haystack, and an L with no room for the needles."""
    for kind, known in (("task", TASKS), ("value", VALUES), ("haystack", HAYSTACKS)):
        if getattr(config, kind) not in known:
            raise unknown(kind, getattr(config, kind), known)
    needles = _needles(np.random.default_rng(0), config)[2]
    # Other keys and values may take more tokens than these.
    if (least := sum(len(needle) + 16 for needle in needles)) > config.L:
        raise InputError(f"L={config.L} is too short for the needles; use {least} or more")
    _haystack_of(config)


def needles_example(rng: np.random.Generator, config: Config) -> Example:
    """Draw exactly L tokens of the haystack, with needles between its sentences."""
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
    rng: np.random.Generator, config: Config
) -> tuple[list[str], list[str], list[np.ndarray]]:
    """Draw the keys and their values, and return them with their sentences' tokens."""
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
    """Draw a UUID, or a number of seven digits."""
    return str(
        uuid.UUID(bytes=rng.bytes(16), version=4) if kind == "uuid" else rng.integers(10**6, 10**7)
    )


def _haystack_of(config: Config) -> tuple[np.ndarray, np.ndarray]:
    """Return the point's haystack."""
    return _haystack(text.load_vocabulary(config.embeddings), config.haystack, config.data)


@until_edited
def _haystack(
    vocabulary: text.Vocabulary, kind: str, path: Path | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the haystack's tokens, and whether each ends a sentence."""
    source = _FILLER if kind == "filler" else read_text(path) if path else public_prose()
    sentences = re.split(r"(?<=[.!?]) ", " ".join(source.split()))
    tokens = [vocabulary.encode(f" {sentence}") for sentence in sentences]
    ends = np.zeros(sum(map(len, tokens)), bool)
    ends[np.cumsum(list(map(len, tokens))) - 1] = True
    return np.concatenate(tokens), ends


# The experiment that finds them.


def prepare(config: Config) -> sweep.Setup:
    """Check the needles' settings, and set up the point."""
    check_needles(config)
    return common.setup(config)


def data(key: jax.Array, config: Config) -> list[common.Example]:
    """Draw a trial's examples."""
    rng = numpy_generator(key)
    return [needles_example(rng, config) for _ in range(config.examples)]


niah = sweep.Experiment(
    config=Config,
    family=text.FAMILY,
    method_key="mechanism",
    prepare=prepare,
    data=data,
    data_keys=DATA_KEYS,
    trial=common.trial,
    metrics=common.METRICS,
    jit=False,
)


# Other ways to read the needles' noisy text.


@dataclasses.dataclass(frozen=True, kw_only=True)
class AblationConfig(Config):
    method: str = "memory"
    window: int = 512  # the tokens that `truncated` and `retrieved` keep


class Reading(NamedTuple):
    """A way to read: the size of its chunks, and how it answers from them."""

    chunk: Callable[[AblationConfig], int]
    answer: Callable[[AblationConfig, text.Release, str], str]


def _by_vote(
    config: AblationConfig, release: text.Release, question: str, most: int | None = None
) -> str:
    """Answer from each of the first `most` chunks alone, and return the commonest answer."""
    chunks, reader = release.chunks(config.chunk)[:most], common.reader_of(config)
    return majority([_from_one(reader, question, chunk) for chunk in chunks])


def _by_retrieval(config: AblationConfig, release: text.Release, question: str) -> str:
    """Answer at once from the passages that BM25 ranks best, as many as fill one chunk."""
    size = min(_PASSAGE, config.chunk)
    passages = best_chunks(question, release.chunks(size), config.chunk // size)
    return _from_one(common.reader_of(config), question, "\n\n".join(passages))


_PASSAGE = 128  # tokens, near the 100 words that retrievers usually index
_at_once = functools.partial(_by_vote, most=1)
_READINGS = {
    "whole": Reading(lambda config: config.L, _at_once),
    "truncated": Reading(lambda config: min(config.window, config.L), _at_once),
    "retrieved": Reading(lambda config: min(config.window, config.L), _by_retrieval),
    "chunks": Reading(lambda config: config.chunk, _by_vote),
    "memory": Reading(lambda config: config.chunk, common.read),
}


def prepare_ablation(config: AblationConfig) -> sweep.Setup:
    """Set up the reading. One that reads only once is one point at every chunk size."""
    if config.method not in _READINGS:
        raise unknown("method", config.method, _READINGS)
    count("window", config.window)
    setup, chunk = prepare(config), _READINGS[config.method].chunk(config)
    args = dataclasses.replace(setup.args, chunk=chunk)
    return dataclasses.replace(setup, args=args, replaced={**setup.replaced, "chunk": chunk})


def answer(config: AblationConfig, release: text.Release, question: str) -> str:
    """Return the answer of the point's way to read."""
    return _READINGS[config.method].answer(config, release, question)


def _from_one(reader: text.Reader, question: str, chunk: str) -> str:
    """Return the reader's answer from one chunk alone, asked as `dpjax ask` would ask it."""
    if isinstance(reader, text.ModelReader):
        return (reader.answer if reader.trained else reader.answer_directly)(question, chunk)
    return reader.answer(question, reader.update(question, reader.start(question), chunk))


ablation = dataclasses.replace(
    niah,
    config=AblationConfig,
    prepare=prepare_ablation,
    trial=functools.partial(common.trial, answer=answer),
)
