"""SubEM with and without restoration, on the same answers."""

import dataclasses
import math
from typing import Any

import jax

from dpjax import falsify
from dpjax.experiments.text import common, niah


def trial(key: jax.Array, examples: Any, config: niah.Config) -> dict[str, float]:
    metrics = common.trial(key, examples, config)
    return metrics | {"gain": metrics["sub_em"] - metrics["sub_em_unrestored"]}


def judge(results: Any) -> falsify.Check:
    least = results.measure(results.points.index, "gain", lambda gains: gains.min(0))
    return falsify.check("gain in SubEM, at the ε where it is least", least, least=0.01)


def draw(figure: Any, results: Any) -> None:
    axes = figure.subplots()
    for y, name in (("sub_em", "restored"), ("sub_em_unrestored", "as read")):
        points = results.points.assign(name=name, kept=results.points.kept.round(2))
        labels = {"xscale": "linear", "yscale": "linear", "xlabel": "share kept", "ylabel": "SubEM"}
        falsify.plot(axes, points, "kept", y, "name", **labels)


experiment = dataclasses.replace(niah.experiment, trial=trial, metrics=(*common.METRICS, "gain"))

claim = falsify.Claim(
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
    judge=judge,
    draw=draw,
)
