"""One step of GRPO (arXiv 2402.03300): read noisy documents in groups, reward them, and update."""

import dataclasses
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from dpjax.lm import Local
from dpjax.lm.generate import Generation
from dpjax.text.readers import Style, last_box
from dpjax.text.release import Release
from dpjax.text.restoration import restore
from dpjax.text.scores import Score, score_all
from dpjax.text.training.learner import Learner, Turn
from dpjax.text.vocabulary import Vocabulary

log = logging.getLogger("dpjax")


class Reading(NamedTuple):
    """A question and the chunks to read for it."""

    question: str
    chunks: Sequence[str]
    temperature: float
    memory: str | None = None  # to start from, in place of the style's


@dataclasses.dataclass
class Trajectory:
    """What the model was shown and what it wrote, in one reading."""

    turns: list[Turn]
    memories: list[str]  # after each chunk
    answer: str = ""
    cut: bool = False  # a prompt was too long, and lost its middle


@dataclasses.dataclass
class Actor:
    """Reads as `ModelReader` does, with the learner's present weights, in batches of one shape."""

    model: Local
    style: Style
    learner: Learner
    batch: int
    warned: bool = False

    def read(self, key: jax.Array, readings: Sequence[Reading], top_p: float) -> list[Trajectory]:
        """Return a trajectory for each reading."""
        size = self.batch  # not padded, so that a reading's key is the same on any devices
        return [
            trajectory
            for i in range(0, len(readings), size)
            for trajectory in self._read(jax.random.fold_in(key, i), readings[i : i + size], top_p)
        ]

    def _read(self, key: jax.Array, readings: Sequence[Reading], top_p: float) -> list[Trajectory]:
        """Return one batch's trajectories, reading a chunk of each document at every step."""
        style, decoder, size = self.style, self.learner.decoder(), self.learner.padded(self.batch)
        width = self.learner.objective.prompt_tokens
        temperatures = np.ones((size, 1), np.float32)
        temperatures[: len(readings), 0] = [reading.temperature for reading in readings]
        trajectories = [Trajectory([], []) for _ in readings]
        memories = [style.start if r.memory is None else r.memory for r in readings]
        chunks = max(len(reading.chunks) for reading in readings)
        for step in range(chunks + 1):
            last = step == chunks
            rows = [i for i, reading in enumerate(readings) if last or step < len(reading.chunks)]
            prompts = [np.zeros(1, np.int32)] * size
            for i in rows:
                chunk = None if last else readings[i].chunks[step]
                prompts[i] = self.model.tokens(
                    style.prompt(readings[i].question, memories[i], chunk)
                )
                if (excess := len(prompts[i]) - width) > 0:
                    prompts[i] = np.delete(prompts[i], width // 2 + np.arange(excess))
                    if not self.warned:
                        log.warning("a prompt loses %d tokens; raise prompt_tokens", excess)
                    trajectories[i].cut = self.warned = True
            limit = style.answer_tokens if last else style.memory_tokens
            generation = Generation(decoder, prompts, limit, width, self.learner.sharding)
            now = jax.random.fold_in(key, step)
            replies = generation.replies(now, temperatures, top_p, self.model.stop)
            for i in rows:
                said = replies[i][:-1] if replies[i][-1] in self.model.stop else replies[i]
                # The stop token is learned too, except after nothing.
                trajectories[i].turns.append(Turn(prompts[i].tolist(), replies[i] if said else []))
                reply = self.model.tokenizer.decode(said).strip()
                if last:
                    trajectories[i].answer = last_box(reply)
                else:
                    memories[i] = reply
                    trajectories[i].memories.append(reply)
        return trajectories


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Return (r − mean)/std within each row. A group of equal rewards gets exact zeros."""
    centred = rewards - rewards.mean(-1, keepdims=True)
    spread = centred.std(-1, keepdims=True)
    return np.where(spread > 1e-6, centred / np.maximum(spread, 1e-6), 0)


def directions(vocabulary: Vocabulary, memories: Sequence[str]) -> np.ndarray:
    """Return the unit direction of each memory's mean embedding, or zero for an empty one."""
    rows = np.asarray(vocabulary.table.rows)
    sums = np.stack([rows[vocabulary.encode(memory)].sum(0, dtype=float) for memory in memories])
    return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-12)


def consistency(memories: np.ndarray, reference: np.ndarray) -> float:
    """Return the mean cosine, over the chunks, between two readings' `directions`.

    It equals the mean of 1 − d²/2, where d is their distance. An empty memory on either side counts
    as 0, so that saying nothing earns nothing.
    """
    return float(np.mean(np.sum(memories * reference, axis=1)))


class Episode(NamedTuple):
    """One training example, with its noisy release."""

    question: str
    answers: list[list[str]]  # for each thing asked, its right answers
    tokens: np.ndarray  # the clean ones
    release: Release

    def score(self, answer: str) -> Score:
        """Return the answer's score, once it is restored."""
        return score_all(restore(answer, self.release, self.tokens), self.answers)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of a training step."""

    group: int  # rollouts of one episode
    reward: str  # a field of Score
    lam: float
    lr: float
    updates: int
    shuffled: bool = False  # the control: each rollout gets another's reward


def collect(
    key: jax.Array, actor: Actor, episodes: Sequence[Episode], recipe: Recipe
) -> tuple[list[Turn], dict[str, float]]:
    """Read each episode `group` times, and return every turn and the figures to log.

    A turn carries its trajectory's advantage. Consistency is measured against a greedy reading of
    the clean text.
    """
    size, temperature = actor.style.chunk, actor.learner.objective.temperature
    readings = []
    for question, _, tokens, release in episodes:
        clean = dataclasses.replace(release, tokens=tokens)
        readings += [Reading(question, release.chunks(size), temperature)] * recipe.group
        readings.append(Reading(question, clean.chunks(size), 0))
    reading_key, shuffle_key = jax.random.split(key)
    trajectories = iter(actor.read(reading_key, readings, top_p=1.0))
    rollouts: list[Trajectory] = []
    correct, consistent = np.zeros((2, len(episodes), recipe.group))
    for i, episode in enumerate(episodes):
        *group, reference = (next(trajectories) for _ in range(recipe.group + 1))
        scores = {answer: episode.score(answer) for answer in {each.answer for each in group}}
        correct[i] = [getattr(scores[each.answer], recipe.reward) for each in group]
        wanted, *got = (
            directions(episode.release.vocabulary, t.memories) for t in (reference, *group)
        )
        consistent[i] = [consistency(each, wanted) for each in got]
        rollouts += group
    rewards = correct + recipe.lam * consistent
    if recipe.shuffled:
        rewards = np.asarray(jax.random.permutation(shuffle_key, rewards, 1, independent=True))
    turns = [
        turn._replace(advantage=advantage)
        for rollout, advantage in zip(rollouts, advantages(rewards).flat, strict=True)
        for turn in rollout.turns
    ]
    figures = {
        "reward": rewards,
        "correct": correct,
        "consistency": consistent,
        "reply_tokens": [len(turn.reply) for turn in turns],
        "cut": [rollout.cut for rollout in rollouts],
    }
    return turns, {name: float(np.mean(np.asarray(values))) for name, values in figures.items()}


def train_step(
    key: jax.Array, actor: Actor, episodes: Sequence[Episode], recipe: Recipe
) -> dict[str, float]:
    """Collect one batch of turns, learn from it, and return the figures to log."""
    start = time.perf_counter()
    turns, figures = collect(key, actor, episodes, recipe)
    middle = time.perf_counter()
    figures |= actor.learner.learn(turns, recipe.lr, recipe.updates)
    return figures | {
        "rollout_seconds": middle - start,
        "update_seconds": time.perf_counter() - middle,
    }
