"""Attention's error against N on the reference workload."""

import dataclasses
from typing import Any

import jax

from dpjax import falsify
from dpjax.experiments.attention import common, rates
from dpjax.experiments.claims import _learning


def trial(key: jax.Array, data: common.Data, kernel: Any) -> dict[str, jax.Array]:
    rmse, of_mean = common.trial(key, data, kernel)["rmse"], common.rmse(data.V.mean(0), data.exact)
    return {"rmse": rmse, "mean_rmse": of_mean, "over_mean": rmse / of_mean}


def judge(results: Any) -> list[falsify.Check]:
    checks = []
    for name, line in results.points.sort_values("N").groupby("method"):
        slope = results.slope(line.index, "N", "rmse")
        last = results.measure(line.index, "over_mean", lambda ratios: ratios[-1])
        checks += [
            falsify.check(f"exponent in N ({name})", slope, most=-0.8),
            _learning.guard(
                f"error over the mean's, at the last N ({name})", last, most=_learning.MOST
            ),
        ]
    return checks


def draw(figure: Any, results: Any) -> None:
    axes, points = figure.subplots(), results.points
    trivial = points.drop_duplicates("N").assign(name="answering with the mean of V")
    falsify.plot(axes, trivial, "N", "mean_rmse", "name")
    falsify.plot(axes, points, "N", "rmse", "method")


experiment = dataclasses.replace(
    rates.experiment, trial=trial, metrics=("rmse", "mean_rmse", "over_mean")
)

claim = falsify.Claim(
    statement="The error of private attention falls as 1/N.",
    source="arXiv 2407.14717, the softmax structure's additive error over its normaliser",
    kind="ours",
    caveat="This tests our own versions: the sketch, and trees of 16 cells where the paper has N.",
    rule=(
        "Refuted if any method's error falls with an exponent above −0.8. It is not supported "
        "unless each ends under half the error of answering with the mean of V."
    ),
    limits=(
        "All have degree 3 and centred features. The method published leaves the paper's sums "
        "without noise, and is not private. At the smallest N both trees are worse than the mean. "
        "The polynomial's own error does not fall with N, and would end the slope at larger sizes."
    ),
    trials=32,
    grid={
        "method": ["sketch", "tree", "published"],
        "N": [2**13, 2**15, 2**17],
        "degree": 3,
        "cells": 16,
    },
    quick={"trials": 16, "method": "sketch", "N": [2**10, 2**14]},
    control={"method": "mean"},
    judge=judge,
    draw=draw,
)
