"""Classifying by attention, with examples as the keys and their labels as the values."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpjax import attention, lm, sweep
from dpjax.attention.files import Layout
from dpjax.attention.labels import label_numbers
from dpjax.attention.problem import Context
from dpjax.errors import InputError, count
from dpjax.experiments.attention import common
from dpjax.experiments.common import Kernel, load_mnist, seeded, setup_of, with_baselines
from dpjax.io.cache import until_edited
from dpjax.io.tables.matrix import aligned
from dpjax.io.tables.table import READING_KEYS, ReadingKeys, label
from dpjax.privacy import Mechanism
from dpjax.privacy.sampling import REPLACE
from dpjax.privacy.secure_keys import numpy_generator

# Classifying by attention: private images are the keys, and their one-hot digits the values. A key
# is an image's first D principal components, at norm 1. The components come from 1,000 images that
# are treated as public, and are never keys or queries.

_IMAGES, _PIXELS = 4000, 784


@dataclasses.dataclass(frozen=True, kw_only=True)
class MnistConfig(common.Config):
    N: int = 3000
    D: int = 12
    M: int = 1000


def prepare_mnist(config: MnistConfig) -> sweep.Setup:
    """Set up the method for unit keys and the ten digits as labels."""
    if config.N + count("M", config.M) > _IMAGES or config.D > _PIXELS:
        raise InputError(f"MNIST needs N + M ≤ {_IMAGES} and D ≤ {_PIXELS}")
    return common.setup(config, config.N, config.D, 10, config.M, keys=1.0, values=1.0, labels=True)


def load_codes(config: MnistConfig) -> tuple[np.ndarray, np.ndarray]:
    """Return the private images' unit codes, and their digits."""
    images, digits = load_mnist()
    public = np.arange(len(images)) % 5 == 0
    mean = images[public].mean(0)
    basis = np.linalg.svd(images[public] - mean, full_matrices=False)[2][: config.D]
    codes = (images[~public] - mean) @ basis.T
    return codes / np.linalg.norm(codes, axis=1, keepdims=True), digits[~public]


def mnist_data(
    key: jax.Array, config: MnistConfig, images: tuple[jax.Array, jax.Array]
) -> tuple[common.Data, jax.Array]:
    """Draw N keys and M other images as queries, and return them with the queries' digits."""
    (codes, digits), order = images, jax.random.permutation(key, _IMAGES)
    keys, queries = order[: config.N], order[-config.M :]
    V = jax.nn.one_hot(digits[keys], 10, dtype=codes.dtype)
    return common.Data.of(codes[queries], codes[keys], V, config.scale), digits[queries]


def mnist_trial(
    key: jax.Array, drawn: tuple[common.Data, jax.Array], kernel: Kernel
) -> dict[str, jax.Array]:
    """Return the accuracy, and the error against exact attention."""
    data, digits = drawn
    answers = common.estimate(key, data, kernel)
    return {
        "accuracy": jnp.mean(answers.argmax(1) == digits),
        "rmse": common.rmse(answers, data.exact),
    }


mnist = sweep.Experiment(
    config=MnistConfig,
    family=common.FAMILY,
    prepare=prepare_mnist,
    load=load_codes,
    data=mnist_data,
    data_keys=("N", "D", "M", "scale"),
    trial=mnist_trial,
    metrics=("accuracy", "rmse"),
)


# Classifying a user's texts by attention: embeddings are the keys, and labels the values.

_FILE_KEYS = ("data", "queries", "text", "label", "model", *READING_KEYS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IntentsConfig(ReadingKeys, sweep.Config):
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


_WITH_STORE = with_baselines(common.FAMILY, store)


def prepare_intents(config: IntentsConfig) -> sweep.Setup:
    """Set up the method, with N and M cut down to what the files hold."""
    K, y, _, asked = _read(*_files(config))
    held = 0 if config.queries else max(len(K) // 5, 1)
    most = {"N": len(K) - held, "M": held or len(asked)}
    sizes = {}
    for name, limit in most.items():
        asked_for = getattr(config, name)
        sizes[name] = min(count(name, limit if asked_for is None else asked_for), limit)
    facts: dict[str, Any] = {key: getattr(config, key) for key in ("epsilon", "delta", "scale")}
    facts |= sizes
    problem = attention.Problem(
        D=K.shape[1], Dv=y.max() + 1, keys=1.0, values=1.0, labels=True, **facts
    )
    mechanism = sweep.mechanism_for(_WITH_STORE, config, problem)
    made = setup_of(_WITH_STORE, config, mechanism, **sizes)
    return dataclasses.replace(made, args=mechanism, replaced=sizes, folders=["model"])


def intents_data(key: jax.Array, config: IntentsConfig) -> tuple[np.ndarray, ...]:
    """Draw the queries, the keys, the keys' one-hot labels and the queries' labels."""
    (K, y, Q, truth), rng = _read(*_files(config)), numpy_generator(key)
    order = rng.permutation(len(K))
    asked = rng.permutation(len(Q)) if config.queries else order[::-1]
    rows, asked = order[: config.N], asked[: config.M]
    return Q[asked], K[rows], np.eye(y.max() + 1, dtype=np.float32)[y[rows]], truth[asked]


def intents_trial(
    key: jax.Array, drawn: tuple[np.ndarray, ...], mechanism: Mechanism
) -> dict[str, float]:
    """Return the share of queries that get their own label."""
    answers = common.answers(key, mechanism, *map(jax.numpy.asarray, drawn[:3]))
    return {"accuracy": np.mean(np.argmax(answers, 1) == drawn[3])}


def _files(config: IntentsConfig) -> tuple[Path, Path | None, Layout]:
    """Return the point's two files and their layout."""
    layout = Layout(
        **{key: getattr(config, key) for key in ("text", "label", "model", *READING_KEYS)}
    )
    return config.data, config.queries, layout


@until_edited
def _read(path: Path, queries: Path | None, layout: Layout) -> tuple[np.ndarray, ...]:
    """Return the unit keys and their labels' numbers, and then the same for the queries."""
    rows = layout.read(path)
    names = sorted({label(x) for x in rows.values} - {""})
    if len(names) < 2 or 2 * len(names) > len(rows.values):
        raise InputError(
            f"{path}: column {layout.label!r} has {len(names):,} labels in "
            f"{len(rows.values):,} rows; it needs at least two, each in several rows"
        )
    parts = []
    for_queries = dataclasses.replace(layout, sheet=None, footer=None)
    for each in (rows, for_queries.read(queries) if queries else rows):
        keys = aligned(each.keys, rows.keys.columns, "the data's")
        if keys.shape[1] != rows.keys.values.shape[1]:
            raise InputError(f"the keys of {queries} are not as wide as those of {path}")
        known = np.array([x != "" for x in each.values])
        numbers = label_numbers(list(itertools.compress(each.values, known)), names)
        unit = keys[known] / (np.linalg.norm(keys[known], axis=1)[:, None] + 1e-30)
        parts += [unit.astype(np.float32), numbers]
    return tuple(parts)


intents = sweep.Experiment(
    config=IntentsConfig,
    family=_WITH_STORE,
    prepare=prepare_intents,
    data=intents_data,
    data_keys=(*_FILE_KEYS, "N", "M"),
    trial=intents_trial,
    metrics=("accuracy",),
    jit=False,
)
