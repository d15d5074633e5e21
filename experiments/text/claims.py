"""The claims of arXiv 2610.13132, on private questions about long texts."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

import jax
import numpy as np
import scipy.spatial

from dpjax import falsify, sweep, text
from dpjax.audit import audit
from dpjax.audit.methods import hardest
from dpjax.errors import count, positive
from dpjax.experiments import judging
from dpjax.experiments.text import common, needles
from dpjax.privacy import Mechanism
from dpjax.sweep.experiment import own_options
from dpjax.text.mechanisms import law_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


# The metric bound: exactly where the mechanism's law is known, and else by audit.

_TOKENS, _DIMENSIONS = 64, 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class MetricConfig(sweep.Config):
    mechanism: str = "exponential"
    epsilon: float = 1.0
    overspend: float = 1.0  # the mechanism runs at this many times the claimed ε
    runs: int = 10**5
    options: str | None = None


def prepare_metric(config: MetricConfig) -> sweep.Setup:
    """Check the settings, by building the mechanism on a table of two tokens."""
    _built(config, np.eye(2), config.epsilon)
    positive("epsilon", config.epsilon * positive("overspend", config.overspend))
    count("runs", config.runs)
    return sweep.Setup(config)


def _built(config: MetricConfig, points: np.ndarray, epsilon: float) -> Mechanism:
    """Return the point's mechanism on these embeddings, at this ε."""
    problem = text.Problem(table=points, epsilon=epsilon)
    return sweep.mechanism_for(text.FAMILY, config, problem, config.mechanism, defaults={"cap": 2})


def metric_trial(key: jax.Array, _: None, config: MetricConfig) -> dict[str, float]:
    """Return the largest log-ratio over ε·d: exactly if the law is known, else by audit."""
    seed, spent = int(jax.random.key_data(key)[0]), config.epsilon * config.overspend
    points = np.random.default_rng(seed).normal(size=(_TOKENS, _DIMENSIONS))
    if (law := law_of(_built(config, points, spent))) is None:
        pairs = hardest(text.FAMILY, config.mechanism, spent, 0, **own_options(config))
        case = next(iter(pairs.values()))
        found = audit(
            case.mechanism,
            case.a,
            case.b,
            epsilon=spent,
            distance=case.distance,
            runs=config.runs,
            seed=seed,
            from_inside=False,
            last_bits=False,  # the claim is about real numbers
        )
        loss = found.lower_bound / (config.epsilon * (case.distance or 1))
        return {"loss": loss, "decided": found.verdict != "inconclusive", "exact": False}
    weights = np.asarray(law(np.arange(_TOKENS)), float)
    logs = np.log(weights / weights.sum(1, keepdims=True))
    ratios = scipy.spatial.distance.pdist(logs, "chebyshev") / scipy.spatial.distance.pdist(points)
    return {"loss": ratios.max() / config.epsilon, "decided": True, "exact": True}


def judge_metric(results: sweep.Results) -> list[falsify.Check]:
    """Check each mechanism, by its worst exact table or else its mildest audit.

    Any table refutes an exact bound, whereas each audit may err.
    """
    checks = []
    for name, points in results.points.groupby("mechanism"):
        rows = [results.rows(point) for point in points.index]
        loss = max(each.loss.max() if each.exact.all() else each.loss.min() for each in rows)
        decided = loss > 1 or any(each.decided.all() for each in rows)
        measured = (loss, loss, loss if decided else math.nan)
        checks.append(falsify.check(f"log-ratio shown, over ε·d ({name})", measured, most=1))
    return checks


_metric_bound = sweep.Experiment(
    config=MetricConfig,
    family=text.FAMILY,
    method_key="mechanism",
    prepare=prepare_metric,
    trial=metric_trial,
    metrics=("loss", "decided", "exact"),
    jit=False,
)


metric_privacy = falsify.Claim(
    experiment=_metric_bound,
    statement=(
        "The Laplace perturbation is ε·d-private, where d is the distance between embeddings."
    ),
    source="arXiv 2610.13132, its perturbation",
    kind="published",
    rule="Refuted if any output's log-ratio between two tokens passes ε·d.",
    limits=(
        "This is an audit's lower bound, on one pair of tokens. It says nothing of how much a "
        "given ε hides: see text_privacy."
    ),
    trials=4,
    grid={"mechanism": ["laplace"], "epsilon": [0.5, 2]},
    quick={"trials": 2, "epsilon": 1, "runs": 20_000},
    control={"overspend": 2},
    judge=judge_metric,
)


# Single-needle SubEM as the context grows.


def judge_length_stability(results: sweep.Results) -> list[falsify.Check]:
    """Check the fall in SubEM with length, and that it starts high enough."""
    points = results.points.sort_values("L")
    drop = results.measure(points.index, "sub_em", lambda scores: scores[0] - scores[-1])
    first, last = points.iloc[0], points.iloc[-1]
    name = f"fall in SubEM from L={first.L} to {last.L} ({first.reader} reader)"
    start = results.measure(points.index, "sub_em", lambda scores: scores[0])
    return [
        falsify.check(name, drop if len(points) > 1 else (0, -1, 1), most=0.1),
        judging.precondition(f"SubEM at L={first.L}", start, least=0.5),
    ]


def draw_length_stability(figure: Figure, results: sweep.Results) -> None:
    """Draw SubEM against the context's length."""
    falsify.plot(figure.subplots(), results.points, "L", "sub_em", yscale="linear")


length_stability = falsify.Claim(
    experiment=needles.ablation,
    statement="With chunked reading and a memory, accuracy holds as the context grows.",
    source="arXiv 2610.13132, the needle results",
    kind="ours",
    caveat="This tests our extractive reader, in place of the paper's trained 7B model.",
    rule=(
        "Refuted if SubEM falls by over 10 points from the shortest context to the longest. It is "
        "not supported unless half the needles are found in the shortest."
    ),
    limits=(
        "That reader ranks passages by BM25, which length hardly troubles. With a server, "
        "reader=model tests a language model. The control reads only the first 4,096 tokens, "
        "which are all of the shortest context, so it starts level with the memory."
    ),
    trials=8,
    grid={"L": [4096, 32768, 131072], "window": 4096},
    quick={"trials": 4, "L": [512, 4096], "window": 512, "haystack": "filler", "epsilon": 9},
    control={"method": "truncated"},
    judge=judge_length_stability,
    draw=draw_length_stability,
)


# SubEM with and without restoration, on the same answers.


def restoration_trial(
    key: jax.Array, examples: list[common.Example], config: needles.Config
) -> dict[str, float]:
    """Return the scores, and what restoration adds to SubEM."""
    metrics = common.trial(key, examples, config)
    return metrics | {"gain": metrics["sub_em"] - metrics["sub_em_unrestored"]}


def judge_restoration(results: sweep.Results) -> falsify.Check:
    """Check the gain at the ε where it is least."""
    least = results.measure(results.points.index, "gain", lambda gains: gains.min(0))
    return falsify.check("gain in SubEM, at the ε where it is least", least, least=0.01)


def draw_restoration(figure: Figure, results: sweep.Results) -> None:
    """Draw SubEM with and without restoration, against the share of tokens kept."""
    axes = figure.subplots()
    for y, name in (("sub_em", "restored"), ("sub_em_unrestored", "as read")):
        points = results.points.assign(name=name, kept=results.points.kept.round(2))
        labels = {"xscale": "linear", "yscale": "linear", "xlabel": "share kept", "ylabel": "SubEM"}
        falsify.plot(axes, points, "kept", y, "name", **labels)


restoration_helps = falsify.Claim(
    experiment=dataclasses.replace(
        needles.niah, trial=restoration_trial, metrics=(*common.METRICS, "gain")
    ),
    statement="Restoring the answer's spans from the clean text raises SubEM.",
    source="arXiv 2610.13132, the ablation",
    kind="ours",
    caveat="This tests our extractive reader, in place of the paper's trained 7B model.",
    rule="Supported if, on the same answers, it adds a point of SubEM or more at each ε.",
    limits=(
        "The needles are single. That reader copies exactly, which suits restoration; a model that "
        "paraphrases gains less."
    ),
    trials=6,
    grid={"L": 1024, "epsilon": [6, 7]},
    quick={"trials": 4, "epsilon": 6, "haystack": "filler"},
    control={"epsilon": math.inf},
    judge=judge_restoration,
    draw=draw_restoration,
)
