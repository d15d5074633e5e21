"""Answering a user's questions from their records: notes, the store, token rules and baselines."""

import collections
import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

from dpjax import attention, generation, lm, settings, sweep
from dpjax.errors import InputError, count
from dpjax.experiments.common import seeded, with_baselines
from dpjax.generation.answers import write
from dpjax.generation.files import FileKeys, column, text_table
from dpjax.generation.notes import notes_from, plan_notes
from dpjax.generation.reader import DEFAULT_READER
from dpjax.generation.rules import Problem
from dpjax.generation.votes import split_budget
from dpjax.io.cache import until_edited
from dpjax.io.tables.table import ReadingKeys, fold
from dpjax.privacy import Mechanism
from dpjax.privacy.sampling import ADD_REMOVE
from dpjax.privacy.secure_keys import numpy_generator
from dpjax.sweep import style
from dpjax.sweep.charts import privacy_caveat
from dpjax.sweep.grid import is_option

_FILE_KEYS = tuple(field.name for field in dataclasses.fields(FileKeys))
# The metrics for questions whose answer stands in this many records, or more up to the next.
_SUPPORT = {f"right_from_{least}": least for least in (0, 10, 20, 50, 100)}
_BANDS = ["0–9", "10–19", "20–49", "50–99", "≥ 100"]
_BASELINES = ("retrieval", "no_records")

Answers = list[Sequence[str | None]]  # for each question, of the first fields. None is withheld


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(FileKeys, sweep.Config):
    questions: Path  # with the column of texts, and those of `answers`
    fields: str  # the openings
    answers: str  # the column of each field's right answer
    method: str = "notes"
    epsilon: float = 4.0
    delta: float = 1e-5
    adjacency: str = ADD_REMOVE
    M: int | None = None  # questions, at most
    crowd: int = 50  # records that a token rule is given
    tokens: int = 12  # of a token rule's answer, at most
    model: str = DEFAULT_READER
    encoder: str = lm.DEFAULT_ENCODER
    options: str | None = None


class Task(NamedTuple):
    """The records and one trial's questions."""

    config: Config
    records: list[str]
    labels: list[str]  # the first right answer that each record holds, or ""
    fields: list[str]
    questions: list[str]

    @property
    def reader(self) -> generation.Reader:
        return _reader(self.config.model, 32)

    def embed(self, texts: list[str]) -> np.ndarray:
        return lm.embed(texts, self.config.encoder)

    def cosines(self) -> np.ndarray:
        """Return the cosine of each question with each record."""
        return self.embed(self.questions) @ self.embed(self.records).T


def notes(problem: Problem, *, adjacency: str = ADD_REMOVE) -> Mechanism:
    """Release notes once, and answer every question from them."""
    budget = problem.epsilon, problem.delta, adjacency

    def answer(key: jax.Array, task: Task) -> Answers:
        drafts = task.reader.drafts(task.records, task.fields)
        made = notes_from(key, plan_notes(task.fields, *budget), drafts, task.embed(task.records))
        places, _ = made.find(task.questions, encoder=task.config.encoder)
        return [made.texts[place] if place >= 0 else [None] * len(task.fields) for place in places]

    return Mechanism(answer, split_budget(*budget).guarantee)


def store(problem: Problem, *, adjacency: str = ADD_REMOVE, votes: int | None = None) -> Mechanism:
    """Ask a new `generation.Store` for the first field, one question after another.

    Args:
        problem: Its budget covers all the questions.
        adjacency: "replace-one" or "add_remove".
        votes: The most questions that one record answers; by default from their number.
    """
    terms: dict[str, Any] = {"epsilon": problem.epsilon, "delta": problem.delta}

    def answer(key: jax.Array, task: Task) -> Answers:
        given: dict[str, Any] = {"model": task.config.model, "encoder": task.config.encoder}
        with generation.Store(
            None, queries=len(task.questions), adjacency=adjacency, votes=votes, **terms, **given
        ) as it:
            vars(seeded(it, key))["_reader"] = task.reader
            it.insert(range(len(task.records)), task.records)
            return [[it.ask(question, task.fields[0])] for question in task.questions]

    return Mechanism(answer, split_budget(adjacency=adjacency, **terms).guarantee)


def slots(problem: Problem, *, adjacency: str = ADD_REMOVE) -> Mechanism:
    """Release attention's slots, which are given each record's label and the set of labels."""
    budget: dict[str, Any] = {"epsilon": problem.epsilon, "delta": problem.delta}
    budget |= {"adjacency": adjacency, "keys": 1.0, "method": "slots"}

    def answer(key: jax.Array, task: Task) -> Answers:
        known, names = np.array(task.labels) != "", sorted(set(task.labels) - {""})
        K, V = task.embed(task.records)[known], np.array(task.labels)[known]
        made = attention.release(key, K, V, labels=names, **budget)
        best = np.argmax(attention.attend(made, task.embed(task.questions)), 1)
        return [[names[i]] for i in best]

    return Mechanism(answer, attention.mechanism(D=1, Dv=2, labels=True, **budget).guarantee)


def retrieval(problem: Problem, *, nearest: int = 10) -> Mechanism:
    """Give the commonest draft of the nearest records, with no privacy."""

    def answer(key: jax.Array, task: Task) -> Answers:
        chosen = np.argsort(-task.cosines(), 1)[:, : count("nearest", nearest)]
        drafts = task.reader.drafts([task.records[i] for i in chosen.flat], task.fields)
        by_question = np.array(drafts, object).reshape(*chosen.shape, -1)
        return [[collections.Counter(x).most_common(1)[0][0] for x in own.T] for own in by_question]

    return Mechanism(answer, None)


def no_records(problem: Problem) -> Mechanism:
    """Let the model answer from the question alone."""
    return Mechanism(lambda key, task: task.reader.drafts(task.questions, task.fields), None)


_SYSTEMS = (notes, store, slots, retrieval, no_records)
FAMILY = with_baselines(generation.FAMILY, *_SYSTEMS)


def _by_rule(rule: Mechanism, key: jax.Array, task: Task) -> Answers:
    """Write each first field token by token, from the nearest records that no question has used.

    That search is not private and is not charged, so these are the most that a rule could reach.
    """
    reader = _reader(task.config.model, task.config.tokens)
    unused, answers = np.ones(len(task.records), bool), Answers()
    for own_key, cosines in zip(
        jax.random.split(key, len(task.questions)), task.cosines(), strict=True
    ):
        order = np.argsort(-cosines)
        chosen = order[unused[order]][: task.config.crowd]
        unused[chosen] = False
        texts = [task.records[i] for i in chosen]
        answers.append([write(own_key, rule, reader, texts, task.fields[0]).text])
    return answers


def prepare(config: Config) -> sweep.Setup:
    """Set up the method, with M cut down to what the file holds."""
    most = len(_read(_files(config))[0].questions)
    M = most if config.M is None else min(count("M", config.M), most)
    sizes = {"V": _reader(config.model, 32).V, "tokens": config.tokens, "crowd": config.crowd}
    problem = Problem(epsilon=config.epsilon, delta=config.delta, **sizes)
    mechanism = sweep.mechanism_for(FAMILY, config, problem)
    is_system = FAMILY.method(config.method) in _SYSTEMS
    answer = mechanism.kernel if is_system else functools.partial(_by_rule, mechanism)
    guarantee = mechanism.guarantee if is_system else None
    return sweep.Setup((config, answer), guarantee, {"M": M}, ["model", "encoder"], {"M": M})


def trial(key: jax.Array, order: np.ndarray, args: tuple[Config, Any]) -> dict[str, float]:
    """Return the shares of answers that are right, and that are wrong rather than withheld."""
    config, answer = args
    whole, truth = _read(_files(config))
    asked = np.asarray(order)[: config.M]
    task = whole._replace(config=config, questions=[whole.questions[i] for i in asked])
    given = np.array([[fold(text or "") for text in own] for own in answer(key, task)])
    is_right = (given == truth[asked, : given.shape[1]]) & (given != "")
    found = {
        "right": is_right[:, 0].mean(),
        "wrong": np.mean(~is_right[:, 0] & (given[:, 0] != "")),
    }
    if given.shape[1] > 1:
        found["right_later"] = is_right[:, 1:].mean()
    sizes = collections.Counter(task.labels)
    bands = np.digitize([sizes[text] for text in truth[asked, 0]], list(_SUPPORT.values())) - 1
    for band in np.unique(bands):
        found[list(_SUPPORT)[band]] = is_right[bands == band, 0].mean()
    return found


def summary(results: sweep.Results) -> dict[str, object]:
    """Draw accuracy against the number of supporting records, at the most questions."""
    points = results.points.assign(variant=results.variants)
    points = points[points.M.eq(points.M.max())]
    distances = (np.log(points.epsilon) - np.log(Config.epsilon)).abs()
    points = points[points.epsilon == points.epsilon[distances.idxmin()]]
    looks = style.method_looks(
        (point.variant, point.method, point.method in _BASELINES) for point in points.itertuples()
    )
    others = [key for key in results.axes if key != "method" and not is_option(key)]
    panels = points.groupby(list(dict.fromkeys(["epsilon", "M", *others])), dropna=False)
    figure = Figure(figsize=(max(6, 4.5 * len(panels)), 3.8), layout="constrained")
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (values, panel) in zip(grid, panels, strict=True):
        for place, point in panel.iterrows():
            name = style.method_label(point.method) + point.variant.removeprefix(point.method)
            caveat = privacy_caveat(panel.loc[[place]])
            label = style.SCREEN.literal(f"{name} ({caveat})" if caveat else name)
            shares = point.reindex(list(_SUPPORT)).astype(float)
            axes.plot(_BANDS, shares, label=label, clip_on=False, **looks[point.variant])
        title = style.describe(dict(zip(panels.keys, values, strict=True)), style.SCREEN)
        axes.set_title(style.SCREEN.literal(title), fontsize=10)
        axes.set(xlabel="Records that hold the answer", ylim=(0, 1))
        axes.grid(alpha=0.25)
    grid[0].set_ylabel(style.label("right"))
    entries = grid[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=3, frameon=False)
    return {"Right answers against supporting records": figure}


def _files(config: Config) -> Config:
    """Return the keys that say what is read, so that all points share one reading."""
    keys = (*_FILE_KEYS, "questions", "fields", "answers")
    return Config(**{key: getattr(config, key) for key in keys})


@until_edited
def _read(files: Config) -> tuple[Task, np.ndarray]:
    """Return the task with all of its questions, and their right answers, (questions, fields)."""
    fields, names = (
        settings.names(key, getattr(files, key)) or [] for key in ("fields", "answers")
    )
    if not 0 < len(fields) == len(names):
        raise InputError("answers must name one column of the questions for each of the fields")
    records = list(files.records().values())
    table = text_table(files.questions, [files.text, *names], ReadingKeys(encoding=files.encoding))
    questions = column(table, files.text)
    if "" in questions:
        raise InputError(f"{table.source}: {table.place(questions.index(''))} has no question")
    truth = np.array([list(map(fold, column(table, name))) for name in names]).T
    longest_first = sorted(set(truth[:, 0].tolist()) - {""}, key=len, reverse=True)
    any_answer = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, longest_first))})(?!\w)")
    labels = [_label(any_answer, fold(text), fold(fields[0])) for text in records]
    return Task(files, records, labels, fields, questions), truth


def _label(any_answer: re.Pattern[str], record: str, opening: str) -> str:
    """Return the first right answer in a record, looking after the opening if it has that."""
    found = any_answer.search(record, max(record.find(opening), 0))
    return found[0] if found else ""


@functools.lru_cache(maxsize=2)
def _reader(model: str, answer_tokens: int) -> generation.Reader:
    return generation.Reader(model, answer_tokens=answer_tokens)


def _order(key: jax.Array, config: Config) -> np.ndarray:
    """Draw the order in which the questions are asked."""
    return numpy_generator(key).permutation(len(_read(_files(config))[0].questions))


experiment = sweep.Experiment(
    config=Config,
    family=FAMILY,
    prepare=prepare,
    data=_order,
    data_keys=(*_FILE_KEYS, "questions", "fields", "answers"),
    trial=trial,
    metrics=("right", "wrong", "right_later", *_SUPPORT),
    summary=summary,
    jit=False,
)
