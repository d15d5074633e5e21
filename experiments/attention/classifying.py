"""Classifying a user's texts by attention: embeddings are the keys, and labels the values."""

import dataclasses
import itertools
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpjax import attention, lm, privacy, sweep
from dpjax.attention.files import Layout
from dpjax.attention.labels import label_numbers
from dpjax.attention.problem import Context
from dpjax.errors import InputError, count, positive
from dpjax.experiments.attention import common
from dpjax.experiments.common import seeded, setup_of, with_baselines
from dpjax.io.cache import until_edited
from dpjax.io.tables.matrix import aligned
from dpjax.io.tables.table import READING_KEYS, ReadingKeys, label
from dpjax.privacy import Mechanism
from dpjax.privacy.accounting import gaussian_epsilon
from dpjax.privacy.clipping import polar
from dpjax.privacy.sampling import ADD_REMOVE, REPLACE
from dpjax.privacy.secure_keys import numpy_generator

_CENTRING, _MOMENTUM = 0.02, 0.7  # of `probe`; the first is a share of μ²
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


def probe(
    problem: attention.Problem,
    *,
    adjacency: str = REPLACE,
    steps: int = 40,
    clip: float = 0.1,
    logit_noise: float = 2.0,
) -> Mechanism:
    """Train a linear classifier by `privacy.dpsgd`, on all the keys at once, centred privately.

    Args:
        problem: Its N is taken as public, under either adjacency.
        adjacency: "replace-one" or "add_remove".
        steps: Of gradient descent with momentum.
        clip: Of each row's gradient. A small one gives every wrong row the same weight.
        logit_noise: The noise that all the steps together may leave in a logit. It sets their size.
    """
    import optax  # it is slow to import

    N, steps, delta = count("N", problem.N), count("steps", steps), problem.delta
    z = privacy.gaussian_multiplier(problem.epsilon, delta)
    for_mean, for_steps = (
        gaussian_epsilon(z / math.sqrt(0.9999 * share), delta) if z else math.inf
        for share in (_CENTRING, 1 - _CENTRING)
    )
    moved = 1 if adjacency == ADD_REMOVE else 2
    terms: dict[str, Any] = {"unit": problem.unit, "adjacency": adjacency}
    std, centring = privacy.calibrate(moved, for_mean, delta, **terms)
    # With little noise, the step is held to one that suits any keys.
    most = positive("logit_noise", logit_noise) * N / (moved * z * steps) if z else math.inf
    step_size = (1 - _MOMENTUM) * min(most, 4 * problem.Dv) / positive("clip", clip)
    train = privacy.dpsgd(
        _cross_entropy,
        jnp.zeros((problem.D, problem.Dv)),
        optax.sgd(step_size, _MOMENTUM),
        N=N,
        steps=steps,
        batch_size=N,
        clip=clip,
        epsilon=for_steps,
        delta=delta,
        **terms,
    )

    def answer(key: jax.Array, context: Context) -> jax.Array:
        (K, V), (mean_key, steps_key) = context, jax.random.split(key)
        mean = privacy.noisy_sum(mean_key, K, bound=1.0, std=std) / N
        W = train(steps_key, (polar(K - mean)[0], V)).value
        return jax.nn.softmax(polar(context.Q - mean)[0] @ W)

    return Mechanism(answer, privacy.compose(centring, train.guarantee))


def _cross_entropy(W: jax.Array, row: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Return a linear classifier's loss on a key and its one-hot label."""
    return -jnp.sum(row[1] * jax.nn.log_softmax(row[0] @ W))


_FAMILY = with_baselines(common.FAMILY, store, probe)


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
    mechanism = sweep.mechanism_for(_FAMILY, config, problem)
    made = setup_of(_FAMILY, config, mechanism, **sizes)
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
    family=_FAMILY,
    prepare=prepare_intents,
    data=intents_data,
    data_keys=(*_FILE_KEYS, "N", "M"),
    trial=intents_trial,
    metrics=("accuracy",),
    jit=False,
)
