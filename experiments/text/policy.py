"""Training a memory policy by GRPO, and scoring it on held-out noisy examples before and after."""

import dataclasses
import functools
import itertools
import logging
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpjax import lm, sweep, text
from dpjax.experiments.text import pairs, warm_start
from dpjax.experiments.text.common import Example
from dpjax.experiments.text.policy_config import REGIMES, Config, Plan, prepare
from dpjax.experiments.text.policy_report import summary
from dpjax.experiments.text.policy_tasks import Task, task_of
from dpjax.lm.hub import documents_of, write_model
from dpjax.privacy.keys import numpy_generator
from dpjax.text.scores import majority, score_all
from dpjax.text.training.grpo import Actor, Episode, Reading, train_step
from dpjax.text.training.learner import Learner

log = logging.getLogger("dpjax")

_LONGER = 8
_NO_NOISE: dict[str, Any] = {"epsilon": np.inf, "mechanism": Config.mechanism, "options": None}
_SCORES = ("sub_em", "em", "sub_em_unrestored")
_TIMES = ("rollout_seconds", "update_seconds")
_METRICS = (*_SCORES, "sub_em_before", "em_before", "sub_em_long", "em_long", "kept", *_TIMES)


def data(key: jax.Array, config: Any) -> Callable[[], Any]:
    """The tiny decoder's first weights, which the methods share. A resumed run may need none."""
    return functools.cache(
        lambda: warm_start.warm_start(numpy_generator(key), config.warm_start, config.chunk)
    )


def trial(
    key: jax.Array, first_weights: Callable[[], Any], plan: Plan, workspace: sweep.Workspace
) -> dict[str, Any]:
    config, folder = plan.config, workspace.folder
    log.info("Training reads clean text, and the policy may reveal it. Use public data only.")
    if config.model is None and not (folder / "start").exists():
        pairs.write_table(folder / "embeddings")
        documents = warm_start.documents(plan.style)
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
    row = {f"{name}_before": scores[name] for name in ("sub_em", "em")}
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
) -> dict[str, Any]:
    """The curves, as arrays with a value for each step, and a usual step's times."""
    from dpjax.text.training.checkpoints import run_steps  # Orbax is slow to import

    config = plan.config
    noise = config if REGIMES[config.method].on_noise else dataclasses.replace(config, **_NO_NOISE)

    def step(number: int) -> dict[str, float]:
        draw_key, noise_key, step_key = jax.random.split(jax.random.fold_in(key, number), 3)
        examples = task.training(numpy_generator(draw_key), config.batch)
        episodes = _episodes(noise_key, noise, examples, task.L)
        return train_step(step_key, actor, episodes, plan.recipe)

    steps = run_steps(
        actor.learner, plan.steps, step, workspace.folder / "checkpoints", workspace.log
    )
    curves = {name: np.array([step[name] for step in steps]) for name in steps[0]}
    times = {name: np.median(curves.pop(name)[-max(len(steps) - 1, 1) :]) for name in _TIMES}
    return curves | times


def _test(
    actor: Actor, config: Config, task: Task, key: jax.Array, longer: int
) -> dict[str, float]:
    """On held-out examples, sampled as `dpjax ask` samples."""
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
    releases: list[text.Release] = noise.sanitize_all(key, examples, len(examples) * L)
    return [
        Episode(example.question, example.answers, example.tokens, release)
        for example, release in zip(examples, releases, strict=True)
    ]


def _ask_command(config: Config, folder: Path) -> str:
    flags: dict[str, Any] = {
        "model": folder / "policy",
        "embeddings": config.embeddings or folder / "embeddings",
    }
    flags |= {"epsilon": config.epsilon if config.epsilon < np.inf else "E", "cap": config.cap}
    flags |= {"mechanism": config.mechanism != Config.mechanism and config.mechanism}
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
