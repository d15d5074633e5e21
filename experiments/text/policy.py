"""Training a memory policy by GRPO, and scoring it on held-out noisy examples before and after."""

import dataclasses
import functools
import itertools
import logging
import math
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpjax import lm, sweep, text
from dpjax.errors import InputError, count, positive, unknown
from dpjax.experiments.text import common, pairs
from dpjax.experiments.text.common import Example
from dpjax.experiments.text.policy_report import REGIMES, summary
from dpjax.experiments.text.questions import (
    Question,
    haystack_example,
    least_length,
    read_questions,
)
from dpjax.lm.decoder import Weights
from dpjax.lm.hub import documents_of, write_model
from dpjax.privacy import seeded_key
from dpjax.privacy.secure_keys import numpy_generator
from dpjax.text.calibration import public_prose
from dpjax.text.readers import Style, read_style
from dpjax.text.scores import Score, majority, normalise, score_all
from dpjax.text.training import checkpoints
from dpjax.text.training.grpo import Actor, Episode, Reading, Recipe, train_step
from dpjax.text.training.learner import Learner, Objective

log = logging.getLogger("dpjax")

_COUNTS = ("examples", "batch", "micro_batch", "updates", "warm_start")
_SLACK = 1.1  # for chunks and memories that take more tokens than usual
_SAMPLE = 512  # tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.Noise):
    """The keys of a training run. The defaults suit the tiny decoder; `model` names another."""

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
        """Return the named embeddings' vocabulary, or else the key-value task's."""
        return super().vocabulary() if self.embeddings else pairs.vocabulary()


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `prepare` works out for a run."""

    config: Config
    steps: int
    style: Style
    objective: Objective
    recipe: Recipe


def prepare(config: Config) -> sweep.Setup:
    """Work out the run's plan, and refuse prompts that do not fit the model's window.

    A method that trains nothing has no T, and one that trains on clean text has no consistency
    reward.
    """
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
    """Return a noisy passage of public prose."""
    return noise.sanitize(seeded_key(0), noise.vocabulary().encode(public_prose())[:_SAMPLE])


def _growth(config: Config, model: lm.Local) -> float:
    """Return the model's tokens for each noisy token, rounded up so that machines agree."""
    noise = common.Noise(**_shared(config, common.Noise, "seed"))
    return math.ceil(10 * len(model.tokenizer.encode(_noisy_sample(noise).text)) / _SAMPLE) / 10


def _shared(config: Config, kind: type, *skipped: str) -> dict[str, Any]:
    """Return the config's values for the fields of `kind`, except those skipped."""
    names = {field.name for field in dataclasses.fields(kind)}.difference(skipped)
    return {key: value for key, value in vars(config).items() if key in names}


def _check(config: Config) -> None:
    """Refuse a setting that is unknown or out of range."""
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


# The examples that a policy trains on, and those held out to test it.


@dataclasses.dataclass(frozen=True)
class Task:
    """Where a run's training and held-out examples come from."""

    L: int  # no training example is longer
    questions: list[str]
    training: Callable[[np.random.Generator, int], list[Example]]  # takes how many
    held_out: Callable[[np.random.Generator, int], list[Example]]  # takes a multiple of L
    stretches: bool = True
    split: str = ""  # in words


def task_of(config: Config, rng: np.random.Generator) -> Task:
    """Return the key-value task for the tiny decoder, and else the file's questions."""
    return _pairs(config) if config.model is None else _questions(config, rng)


def _pairs(config: Config) -> Task:
    """Return the key-value task, which has too many examples for one to be drawn twice."""
    L = count("L", config.L)
    return Task(
        L,
        pairs.KEYS,
        lambda rng, size: [pairs.example(rng, L) for _ in range(size)],
        lambda rng, times: [pairs.example(rng, times * L) for _ in range(config.examples)],
    )


def _questions(config: Config, rng: np.random.Generator) -> Task:
    """Return the questions that fit in L, split so that no held-out evidence is trained on.

    For ready-made contexts, L may be left out.
    """
    source, embeddings = read_questions(config.data), config.embeddings or lm.DEFAULT_MODEL
    lengths = [least_length(question, embeddings) for question in source.questions]
    stretches = all(question.context is None for question in source.questions)
    if config.L is None and any(q.context is None for q in source.questions):
        raise InputError("these questions need a length: give L")
    L = config.L or max(lengths)
    fitting = [q for q, length in zip(source.questions, lengths, strict=True) if 0 < length <= L]
    shuffled = [fitting[i] for i in rng.permutation(len(fitting))]
    tested = shuffled[: config.examples]
    hidden = {part for question in tested for part in _evidence(question)}
    trained = [q for q in shuffled[config.examples :] if hidden.isdisjoint(_evidence(q))]
    counts = (
        f"of {len(lengths):,} questions, {len(fitting):,} fit in L={L}; {len(tested)} are held out"
    )
    if not trained:
        raise InputError(f"{counts}, which leaves none with other evidence to train on")
    seen = dataclasses.replace(source, paragraphs=[p for p in source.paragraphs if p not in hidden])

    def training(rng: np.random.Generator, size: int) -> list[Example]:
        drawn = rng.choice(len(trained), size, replace=size > len(trained))
        return [haystack_example(rng, seen, trained[i], L, embeddings) for i in drawn]

    def held_out(rng: np.random.Generator, times: int) -> list[Example]:
        return [haystack_example(rng, source, q, times * L, embeddings) for q in tested]

    return Task(
        L,
        [q.text for q in fitting],
        training,
        held_out,
        stretches,
        f"{counts}, and {len(trained):,} are trained on",
    )


def _evidence(question: Question) -> tuple[str, ...]:
    """Return the texts that would give a question away: itself, and its paragraphs.

    Ready-made contexts often share their filler, so they are compared only as wholes.
    """
    asked = normalise(question.text)
    itself = [repr((asked, normalise(alias))) for part in question.answers for alias in part]
    return (*itself, *(question.gold if question.context is None else [question.context]))


# The run itself.


_LONGER = 8
_NO_NOISE: dict[str, Any] = {"epsilon": np.inf, "mechanism": Config.mechanism, "options": None}
_SCORES = ("sub_em", "em", "sub_em_unrestored")
_TIMES = ("rollout_seconds", "update_seconds")
_METRICS = (*_SCORES, "sub_em_before", "em_before", "sub_em_long", "em_long", "kept", *_TIMES)


def data(key: jax.Array, config: Config) -> Callable[[], Weights]:
    """Return a function that gives the tiny decoder's first weights, which all methods share.

    It is called only if they are needed, which a resumed run may not.
    """
    return functools.cache(
        lambda: pairs.warm_start(numpy_generator(key), config.warm_start, config.chunk)
    )


def trial(
    key: jax.Array, first_weights: Callable[[], Weights], plan: Plan, workspace: sweep.Workspace
) -> dict[str, float | np.ndarray]:
    """Score the reader, train it, save its policy, and return its scores before and after."""
    config, folder = plan.config, workspace.folder
    log.info("Training reads clean text, and the policy may reveal it. Use public data only.")
    if config.model is None and not (folder / "start").exists():
        pairs.write_table(folder / "embeddings")
        documents = pairs.documents(plan.style)
        write_model(folder / "start", first_weights(), documents)
    model = lm.Local(config.model or folder / "start")
    adapter_key, split_key, test_key, long_key, train_key = jax.random.split(key, 5)
    learner = Learner(model.decoder, plan.objective, config.rank, numpy_generator(adapter_key))
    actor = Actor(
        model, plan.style, learner, config.rollout_batch or config.batch * (config.group + 1)
    )
    task = task_of(config, numpy_generator(split_key))
    if task.split:
        log.info("%s", task.split)

    test = functools.partial(_test, actor, config, task)
    scores = test(test_key, 1)
    row: dict[str, float | np.ndarray] = {
        f"{name}_before": scores[name] for name in ("sub_em", "em")
    }
    if config.T:
        row |= _train(train_key, actor, plan, task, workspace)
        scores = test(test_key, 1)
        write_model(
            folder / "policy",
            learner.decoder().weights(),
            documents_of(model.name, plan.style.stored()),
        )
        log.info("To use the policy: %s", _ask_command(config, folder))
    if task.stretches:
        longer = test(long_key, _LONGER)
        row |= {f"{name}_long": longer[name] for name in ("sub_em", "em")}
    return row | scores


def _train(
    key: jax.Array, actor: Actor, plan: Plan, task: Task, workspace: sweep.Workspace
) -> dict[str, float | np.ndarray]:
    """Train, and return the curves with a value for each step, and a usual step's times."""
    config = plan.config
    noise = config if REGIMES[config.method].on_noise else dataclasses.replace(config, **_NO_NOISE)

    def step(number: int) -> dict[str, float]:
        draw_key, noise_key, step_key = jax.random.split(jax.random.fold_in(key, number), 3)
        examples = task.training(numpy_generator(draw_key), config.batch)
        episodes = _episodes(noise_key, noise, examples, task.L)
        return train_step(step_key, actor, episodes, plan.recipe)

    steps = checkpoints.run_steps(
        actor.learner, plan.steps, step, workspace.folder / "checkpoints", workspace.log
    )
    curves = {name: np.array([step[name] for step in steps]) for name in steps[0]}
    times = {name: np.median(curves.pop(name)[-max(len(steps) - 1, 1) :]) for name in _TIMES}
    return curves | times


def _test(
    actor: Actor, config: Config, task: Task, key: jax.Array, longer: int
) -> dict[str, float]:
    """Return the scores on held-out examples `longer` times L long, read as `dpjax ask` reads."""
    draw_key, noise_key, read_key = jax.random.split(key, 3)
    examples = task.held_out(numpy_generator(draw_key), longer)
    episodes = _episodes(noise_key, config, examples, longer * task.L)
    alone, readings = not REGIMES[config.method].remembers, []
    for episode in episodes:
        chunks = episode.release.chunks(actor.style.chunk)
        reading = functools.partial(Reading, episode.question, temperature=lm.chat.TEMPERATURE)
        readings.append(
            [reading([], memory=c.strip()) for c in chunks] if alone else [reading(chunks)]
        )
    made = iter(actor.read(read_key, list(itertools.chain(*readings)), lm.chat.TOP_P))
    rows = []
    for episode, own in zip(episodes, readings, strict=True):
        answer = majority([next(made).answer for _ in own])
        restored, kept = episode.score(answer), np.mean(episode.tokens == episode.release.tokens)
        rows.append((restored.sub_em, restored.em, score_all(answer, episode.answers).sub_em, kept))
    return dict(zip((*_SCORES, "kept"), np.mean(rows, axis=0), strict=True))


def _episodes(key: jax.Array, noise: Config, examples: Sequence[Example], L: int) -> list[Episode]:
    """Return the examples, each with its noisy release."""
    releases: list[text.Release] = noise.sanitize_all(key, examples, len(examples) * L)
    return [
        Episode(example.question, example.answers, example.tokens, release)
        for example, release in zip(examples, releases, strict=True)
    ]


def _ask_command(config: Config, folder: Path) -> str:
    """Return the command that uses the trained policy."""
    flags: dict[str, object] = {
        "model": folder / "policy",
        "embeddings": config.embeddings or folder / "embeddings",
    }
    flags |= {"epsilon": config.epsilon if config.epsilon < np.inf else "E", "cap": config.cap}
    flags |= {"mechanism": config.mechanism != Config.mechanism and config.mechanism}
    flags |= {"protect": not config.embeddings and "none"}  # the toy's words hold no stand-in
    words = [word for key, value in flags.items() if value for word in (f"--{key}", str(value))]
    return shlex.join(["dpjax", "ask", "FILE", "QUESTION", *words])


experiment = sweep.Experiment(
    config=Config,
    family=text.FAMILY,
    method_key="mechanism",
    prepare=prepare,
    data=data,
    data_keys=("warm_start", "chunk"),
    trial=trial,
    summary=summary,
    metrics=_METRICS,
    jit=False,
    workspace=True,
)
