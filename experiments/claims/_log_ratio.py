"""The metric bound: exactly where the mechanism's law is known, and else by audit."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
import scipy.spatial

from dpjax import falsify, sweep, text
from dpjax.audit import audit
from dpjax.audit.methods import hardest
from dpjax.errors import count, positive
from dpjax.sweep.experiment import own_options
from dpjax.text.mechanisms import law_of

_TOKENS, _DIMENSIONS = 64, 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config):
    mechanism: str = "exponential"
    epsilon: float = 1.0
    overspend: float = 1.0  # the mechanism runs at this many times the claimed ε
    runs: int = 10**5
    options: str | None = None


def prepare(config: Config) -> sweep.Setup:
    _built(config, np.eye(2), config.epsilon)
    positive("epsilon", config.epsilon * positive("overspend", config.overspend))
    count("runs", config.runs)
    return sweep.Setup(config)


def _built(config: Config, points: np.ndarray, epsilon: float) -> Any:
    problem = text.Problem(table=points, epsilon=epsilon)
    return sweep.mechanism_for(text.FAMILY, config, problem, config.mechanism, defaults={"cap": 2})


def trial(key: jax.Array, _: None, config: Config) -> dict[str, float]:
    """The largest log-ratio, over ε·d."""
    seed, spent = int(jax.random.key_data(key)[0]), config.epsilon * config.overspend
    points = np.random.default_rng(seed).normal(size=(_TOKENS, _DIMENSIONS))
    if (law := law_of(_built(config, points, spent))) is None:
        pairs = hardest(text.FAMILY, config.mechanism, spent, 0, **own_options(config))
        built, a, b, distance = next(iter(pairs.values()))
        options: Any = {"runs": config.runs, "seed": seed, "last_bits": False}  # as on real numbers
        found = audit(built, a, b, epsilon=spent, distance=distance, **options)
        loss = found.lower_bound / (config.epsilon * (distance or 1))
        return {"loss": loss, "decided": found.verdict != "inconclusive", "exact": False}
    weights = np.asarray(law(np.arange(_TOKENS)), float)
    logs = np.log(weights / weights.sum(1, keepdims=True))
    ratios = scipy.spatial.distance.pdist(logs, "chebyshev") / scipy.spatial.distance.pdist(points)
    return {"loss": ratios.max() / config.epsilon, "decided": True, "exact": True}


def judge(results: Any) -> list[falsify.Check]:
    """Any table refutes an exact bound. Of the audits the mildest counts, as each may err."""
    checks = []
    for name, points in results.points.groupby("mechanism"):
        rows = [results.rows(point) for point in points.index]
        loss = max(each.loss.max() if each.exact.all() else each.loss.min() for each in rows)
        decided = loss > 1 or any(each.decided.all() for each in rows)
        measured = (loss, loss, loss if decided else math.nan)
        checks.append(falsify.check(f"log-ratio shown, over ε·d ({name})", measured, most=1))
    return checks


experiment = sweep.Experiment(
    config=Config,
    family=text.FAMILY,
    method_key="mechanism",
    prepare=prepare,
    trial=trial,
    metrics=("loss", "decided", "exact"),
    jit=False,
)
