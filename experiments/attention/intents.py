"""Classifying a user's texts by attention: embeddings are the keys, and labels the values."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpjax import attention, lm, sweep
from dpjax.attention.labels import numbers_of
from dpjax.attention.problem import Context
from dpjax.errors import InputError, count
from dpjax.experiments.attention import common
from dpjax.experiments.attention.examples import Layout
from dpjax.experiments.methods import seeded, setup_of, with_baselines
from dpjax.io.cache import until_edited
from dpjax.io.tables.matrix import aligned
from dpjax.io.tables.table import READING_KEYS, ReadingKeys, label
from dpjax.privacy import Mechanism
from dpjax.privacy.keys import numpy_generator
from dpjax.privacy.sampling import REPLACE

_FILE_KEYS = ("data", "queries", "text", "label", "model", *READING_KEYS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ReadingKeys, sweep.Config):
    data: Path
    queries: Path | None = None  # by default a fifth of the data, drawn in each trial
    text: str | None = "text"  # null, if the file holds embeddings
    label: str = "label"
    model: str = lm.DEFAULT_ENCODER
    method: str = "slots"
    epsilon: float = 1.0
    delta: float = 1e-5
    adjacency: str = REPLACE
    N: int | None = None  # at most
    M: int | None = None  # queries, at most
    scale: float = 30.0
    degree: int | None = None
    options: str | None = None


def store(
    problem: attention.Problem,
    *,
    adjacency: str = REPLACE,
    threshold: float | None = None,
    batch: int | None = None,
) -> Mechanism:
    """Answer from a new `attention.Store`, which has a budget for each record.

    Args:
        problem: The store expects its M queries.
        adjacency: "replace-one" or "add_remove".
        threshold: The cosine below which a record is not touched.
        batch: How many queries are asked at a time; by default all.
    """
    terms: dict[str, Any] = {key: getattr(problem, key) for key in ("D", "epsilon", "delta")}
    terms |= {"labels": range(problem.Dv), "adjacency": adjacency, "threshold": threshold}
    size = count("batch", problem.M if batch is None else batch)

    def answer(key: jax.Array, context: Context) -> jax.Array:
        (K, V), Q = context, np.asarray(context.Q)
        with seeded(attention.Store(None, queries=problem.M, **terms), key) as opened:
            opened.insert(range(len(K)), K, np.argmax(V, 1))
            parts = np.split(Q, range(size, len(Q), size))
            return jax.numpy.asarray(np.concatenate(list(map(opened.query, parts))))

    with attention.Store(None, **terms) as empty:
        return Mechanism(answer, empty.guarantee)


FAMILY = with_baselines(common.FAMILY, store)


def prepare(config: Config) -> sweep.Setup:
    K, y, _, asked = _read(*_files(config))
    held = 0 if config.queries else max(len(K) // 5, 1)
    most = {"N": len(K) - held, "M": held or len(asked)}
    sizes = {
        k: min(count(k, x if (given := getattr(config, k)) is None else given), x)
        for k, x in most.items()
    }
    facts: dict[str, Any] = {key: getattr(config, key) for key in ("epsilon", "delta", "scale")}
    facts |= sizes
    problem = attention.Problem(
        D=K.shape[1], Dv=y.max() + 1, keys=1.0, values=1.0, labels=True, **facts
    )
    mechanism = sweep.mechanism_for(FAMILY, config, problem)
    made = setup_of(FAMILY, config, mechanism, **sizes)
    return dataclasses.replace(made, args=mechanism, replaced=sizes, folders=["model"])


def data(key: jax.Array, config: Any) -> tuple[np.ndarray, ...]:
    (K, y, Q, truth), rng = _read(*_files(config)), numpy_generator(key)
    order = rng.permutation(len(K))
    asked = rng.permutation(len(Q)) if config.queries else order[::-1]
    rows, asked = order[: config.N], asked[: config.M]
    return Q[asked], K[rows], np.eye(y.max() + 1, dtype=np.float32)[y[rows]], truth[asked]


def trial(key: jax.Array, drawn: tuple[np.ndarray, ...], mechanism: Mechanism) -> dict[str, Any]:
    answers = common.answers(key, mechanism, *map(jax.numpy.asarray, drawn[:3]))
    return {"accuracy": np.mean(np.argmax(answers, 1) == drawn[3])}


def _files(config: Any) -> tuple[Path, Path | None, Layout]:
    layout = Layout(
        **{key: getattr(config, key) for key in ("text", "label", "model", *READING_KEYS)}
    )
    return config.data, config.queries, layout


@until_edited
def _read(path: Path, queries: Path | None, layout: Layout) -> tuple[np.ndarray, ...]:
    """Unit keys and their labels' numbers, and the same of the queries."""
    rows = layout.read(path)
    names = sorted({label(x) for x in rows.values} - {""})
    if len(names) < 2 or 2 * len(names) > len(rows.values):
        raise InputError(
            f"{path}: column {layout.label!r} has {len(names):,} labels in "
            f"{len(rows.values):,} rows; it needs at least two, each in several rows"
        )
    parts = []
    for each in (rows, dataclasses.replace(layout, footer=None).read(queries) if queries else rows):
        keys = aligned(each.keys, rows.keys.columns, "the data's")
        if keys.shape[1] != rows.keys.values.shape[1]:
            raise InputError(f"the keys of {queries} are not as wide as those of {path}")
        known = np.array([x != "" for x in each.values])
        numbers = numbers_of(list(itertools.compress(each.values, known)), names)
        unit = keys[known] / (np.linalg.norm(keys[known], axis=1)[:, None] + 1e-30)
        parts += [unit.astype(np.float32), numbers]
    return tuple(parts)


experiment = sweep.Experiment(
    config=Config,
    family=FAMILY,
    prepare=prepare,
    data=data,
    data_keys=(*_FILE_KEYS, "N", "M"),
    trial=trial,
    metrics=("accuracy",),
    jit=False,
)
