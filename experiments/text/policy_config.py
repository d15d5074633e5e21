"""The keys of a training run, and what follows from them."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dpjax import lm, sweep, text
from dpjax.errors import InputError, count, positive, unknown
from dpjax.experiments.text import common, pairs
from dpjax.experiments.text.policy_tasks import task_of
from dpjax.privacy import seeded_key
from dpjax.text.calibration import public_prose
from dpjax.text.readers import Style, read_style
from dpjax.text.scores import Score
from dpjax.text.training.grpo import Recipe
from dpjax.text.training.learner import Objective

_COUNTS = ("examples", "batch", "micro_batch", "updates", "warm_start")
_SLACK = 1.1  # for chunks and memories that take more tokens than usual
_SAMPLE = 512  # tokens


class Regime(NamedTuple):
    """How a reader is made."""

    title: str
    remembers: bool = True
    trains: bool = True
    on_noise: bool = False
    shuffled: bool = False


REGIMES = {  # each adds to the one before, but for the last, which is the control
    "chunks": Regime("chunks alone", remembers=False, trains=False),
    "untrained": Regime("untrained memory", trains=False),
    "clean": Regime("trained on clean text"),
    "noisy": Regime("trained on noisy text", on_noise=True),
    "shuffled": Regime("shuffled rewards", on_noise=True, shuffled=True),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.Noise):
    """The defaults are the tiny decoder's, on the key-value task. `model` names a real one."""

    method: str = "noisy"
    epsilon: float = 3.0
    embeddings: str | None = None  # type: ignore[assignment]
    model: str | None = None
    data: Path | None = None
    L: int | None = 24
    chunk: int = 6
    memory_tokens: int = 4
    answer_tokens: int = 4
    prompt_tokens: int | None = None
    examples: int = 512  # held out
    warm_start: int = 800
    T: int | None = 150
    batch: int = 16  # examples in a step
    group: int = 7
    reward: str = "em"
    lam: float = 0.25
    lr: float = 1e-3
    kl: float = 0.001
    clip: float = 0.2
    updates: int = 1
    temperature: float = 1.0
    rank: int = 0
    micro_batch: int = 112
    remat: bool = False
    rollout_batch: int | None = None  # readings at a time; by default all of a step's

    def vocabulary(self) -> text.Vocabulary:
        return super().vocabulary() if self.embeddings else pairs.vocabulary()


@dataclasses.dataclass(frozen=True)
class Plan:
    config: Config
    steps: int
    style: Style
    objective: Objective
    recipe: Recipe


def prepare(config: Config) -> sweep.Setup:
    """A method that trains nothing has no T, and one that trains on clean text no consistency."""
    _check(config)
    regime = REGIMES[config.method]
    derived: dict[str, Any] = {
        "embeddings": config.embeddings or (config.model and lm.DEFAULT_MODEL),
        "lam": config.lam if regime.on_noise else 0.0,
        "T": count("T", config.T) if regime.trains else None,
    }
    config = dataclasses.replace(config, **derived).setup().args
    task, model = task_of(config, np.random.default_rng(0)), config.model and lm.Local(config.model)
    style = (read_style(model.config, model.name) if model else pairs.STYLE).changed(
        chunk=config.chunk, memory_tokens=config.memory_tokens, answer_tokens=config.answer_tokens
    )
    replies, varying = (
        max(style.memory_tokens, style.answer_tokens),
        style.chunk + style.memory_tokens,
    )
    width = varying + len(style.update.split())  # the tiny task's words are its tokens
    if model:
        fixed = max(len(model.tokens(style.prompt(q, style.start, ""))) for q in task.questions)
        growth = max(_growth(config, model), 1)
        width = fixed + int(_SLACK * (growth * style.chunk + style.memory_tokens))
    if config.prompt_tokens is not None:
        width = count("prompt_tokens", config.prompt_tokens, least=varying)
    if width + replies > (window := model.window if model else pairs.WINDOW):
        raise InputError(
            f"prompts of {width:,} tokens and replies of {replies:,} do not fit the model's window "
            f"of {window:,}; use a smaller chunk or memory"
        )
    setup = config.setup(**derived, L=task.L, prompt_tokens=width)
    objective = Objective(
        prompt_tokens=width, reply_tokens=replies, **_shared(config, Objective, "prompt_tokens")
    )
    recipe = Recipe(shuffled=regime.shuffled, **_shared(config, Recipe))
    return dataclasses.replace(
        setup, args=Plan(setup.args, config.T or 0, style, objective, recipe)
    )


@functools.cache
def _noisy_sample(noise: common.Noise) -> text.Release:
    return noise.sanitize(seeded_key(0), noise.vocabulary().encode(public_prose())[:_SAMPLE])


def _growth(config: Config, model: lm.Local) -> float:
    """The model's tokens for each noisy one, rounded up so that every machine finds the same."""
    noise = common.Noise(**_shared(config, common.Noise, "seed"))
    return math.ceil(10 * len(model.tokenizer.encode(_noisy_sample(noise).text)) / _SAMPLE) / 10


def _shared(config: Config, kind: type, *skipped: str) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(kind)}.difference(skipped)
    return {key: value for key, value in vars(config).items() if key in names}


def _check(config: Config) -> None:
    if config.method not in REGIMES:
        raise unknown("method", config.method, REGIMES)
    if config.reward not in Score._fields:
        raise unknown("reward", config.reward, Score._fields)
    count("rollout_batch", 1 if config.rollout_batch is None else config.rollout_batch)
    for key in _COUNTS:
        count(key, getattr(config, key))
    count("group", config.group, least=2)
    count("rank", config.rank, least=0)
    for key in ("lr", "clip", "temperature"):
        positive(key, getattr(config, key))
    for key in ("lam", "kl"):
        if not 0 <= getattr(config, key) < np.inf:
            raise InputError(f"{key} must be at least 0 and finite, got {getattr(config, key)}")
    if config.model is None:
        if config.data or config.embeddings:
            raise InputError("data and embeddings need a model; see experiment=text_policy_lora")
        if config.chunk % 2 or not config.L or config.L % 2:
            raise InputError("a record is two tokens, so L and chunk must be even")
