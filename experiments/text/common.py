"""The keys and stages that the question-answering experiments share. A trial is a few examples."""

import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from dpjax import lm, sweep, text
from dpjax.errors import InputError, count, unknown
from dpjax.privacy import Mechanism
from dpjax.text.family import release_by
from dpjax.text.scores import score_all

log = logging.getLogger("dpjax")

METRICS = ("sub_em", "em", "f1", "sub_em_unrestored", "kept", "failed", "seconds", "repeats")
_READERS = ("extractive", "model", "span")
_MOST_REQUESTS = 8


class Example(NamedTuple):
    """A context's tokens, with a question about it."""

    tokens: np.ndarray
    question: str
    answers: list[list[str]]  # for each thing asked, its right answers
    repeats: float = 1.0  # how often, on average, a distractor appears


@dataclasses.dataclass(frozen=True, kw_only=True)
class Noise(sweep.Config):
    """The keys that choose the perturbation."""

    mechanism: str = "exponential"
    epsilon: float = 7.0
    cap: float | None = None
    embeddings: str = lm.DEFAULT_MODEL
    options: str | None = None

    def vocabulary(self) -> text.Vocabulary:
        """Return the vocabulary whose embeddings the noise uses."""
        return text.load_vocabulary(self.embeddings)

    def built(self) -> Mechanism:
        """Return the point's mechanism."""
        problem = text.Problem(table=self.vocabulary(), epsilon=self.epsilon)
        return sweep.mechanism_for(text.FAMILY, self, problem, self.mechanism)

    def setup(self, **replaced: object) -> sweep.Setup:
        """Return the point's setup, without a cap that its mechanism does not read."""
        built = self.built()
        cap = built.settings.get("cap", None if self.mechanism in text.FAMILY.methods else self.cap)
        folders = ["embeddings", *(vars(self).keys() & {"model"})]
        args = dataclasses.replace(self, cap=cap)
        return sweep.Setup(args, built.guarantee, {}, folders, replaced | {"cap": cap})

    def sanitize(self, key: jax.Array, tokens: np.ndarray) -> text.Release:
        """Return the noisy release of these tokens."""
        return release_by(self.built(), self.mechanism, key, tokens, self.vocabulary())

    def sanitize_all(
        self, key: jax.Array, examples: Sequence[Example], size: int = 0
    ) -> list[text.Release]:
        """Return a release of each example, from one call that is padded to `size`.

        One call lets the examples share the work for each distinct token.
        """
        tokens = np.concatenate([example.tokens for example in examples])
        joined = self.sanitize(key, np.pad(tokens, (0, max(size - len(tokens), 0)), "edge"))
        parts = np.split(joined.tokens, np.cumsum([len(example.tokens) for example in examples]))
        return [dataclasses.replace(joined, tokens=part) for part in parts[:-1]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Noise):
    """The keys of the perturbation, and those of the reader."""

    L: int | None = None
    examples: int = 16  # in a trial
    reader: str = "extractive"
    model: str | None = None
    server: str | None = None
    public: bool = False  # that `data` may be sent to it
    chunk: int = 5000
    top: int | None = None
    memory_tokens: int = 1024
    answer_tokens: int = 256


def setup(config: Config, **replaced: object) -> sweep.Setup:
    """Check the reader's settings, and return the point's setup."""
    if config.reader not in _READERS:
        raise unknown("reader", config.reader, _READERS)
    if config.server and (config.reader != "model" or not config.model):
        raise InputError("a server needs reader=model, and model= with the model's name there")
    if config.server and getattr(config, "data", None) and not config.public:
        raise InputError(
            "an experiment's noise is seeded, repeated or absent, so the server could read all of "
            "data; add public=true if it may, or else use dpjax ask"
        )
    for key in ("examples", "chunk", "top"):
        count(key, 1 if getattr(config, key) is None else getattr(config, key))
    reader_of(config)
    return config.setup(**replaced)


def reader_of(config: Config) -> text.Reader:
    """Return the reader that the point names."""
    if config.reader == "extractive":
        return text.ExtractiveReader()
    if config.reader == "span":
        return text.SpanReader(*filter(None, [config.model]))
    limits = {"memory_tokens": config.memory_tokens, "answer_tokens": config.answer_tokens}
    return text.ModelReader(_chat(config.server, config.model or lm.DEFAULT_MODEL), **limits)


def read(config: Config, release: text.Release, question: str) -> str:
    """Return the reader's answer from the noisy text, chunk by chunk."""
    return text.read(release, question, reader_of(config), chunk=config.chunk, top=config.top)


def trial(
    key: jax.Array,
    examples: Sequence[Example],
    config: Config,
    answer: Callable[[Any, text.Release, str], str] = read,
) -> dict[str, float]:
    """Answer each example from its noisy text, and return the mean scores."""
    releases, errors, working = config.sanitize_all(key, examples), [], threading.Event()

    def one(example: Example, release: text.Release) -> dict[str, float]:
        start, failed = time.perf_counter(), False
        try:
            noisy = answer(config, release, example.question)
            working.set()
        except lm.ModelError as error:
            noisy, failed = "", True
            errors.append(error)
        restored = text.restore(noisy, release, example.tokens)
        return score_all(restored, example.answers)._asdict() | {
            "sub_em_unrestored": score_all(noisy, example.answers).sub_em,
            "kept": float(np.mean(release.tokens == example.tokens)),
            "failed": failed or not noisy,
            "seconds": time.perf_counter() - start,
            "repeats": example.repeats,
        }

    if config.server:
        with ThreadPoolExecutor(_MOST_REQUESTS) as pool:
            rows = list(pool.map(one, examples, releases))
    else:
        rows = list(map(one, examples, releases))
    if not working.is_set():  # an outage is no result: the trial stays missing, and can be resumed
        raise errors[0]
    if errors:
        log.warning("%d of %d examples failed, and score 0: %s", len(errors), len(rows), errors[0])
    return {name: float(np.mean([row[name] for row in rows])) for name in METRICS}


@functools.cache
def _chat(server: str | None, model: str) -> lm.Chat:
    """Return the language model, on a server or here, once for all points."""
    return lm.Server(server, model) if server else lm.Local(model)
