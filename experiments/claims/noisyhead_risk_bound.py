"""The excess risk over the theorem's bound, as N, L, D and T grow one at a time."""

import math
from typing import Any

from dpjax import falsify
from dpjax.experiments.claims import _risk_ratio
from dpjax.experiments.claims._arms import arm
from dpjax.experiments.noisyhead import low_dim


def bound(v: Any) -> float:
    G, R, eta = v.feature_bound, v.radius, v.step_size
    sigma = 2 * G * (v.label_bound + R * G)
    noise = (sigma * eta * v.T / (v.N * v.epsilon)) ** 2 * v.D * math.log(2 * v.T / v.delta)
    return float(G**2 * ((1 - eta * v.lam) ** v.T * R**2 + noise))


def keys(results: Any) -> list[str]:
    return [key for key in "NLDT" if key in results.axes] or ["N"]


def draw(figure: Any, results: Any) -> None:
    panels = figure.subplots(1, len(keys(results)), sharey=True, squeeze=False)[0]
    for axes, key in zip(panels, keys(results), strict=True):
        falsify.plot(axes, arm(results, key), key, "ratio", ylabel="excess risk over the bound")
        axes.label_outer()


experiment = _risk_ratio.experiment(low_dim.prepare, bound)

claim = falsify.Claim(
    statement="Excess risk ≲ G²[(1 − ηλ)^T·R² + σ²η²·D·T²·ln(2T/δ)/(Nε)²].",
    source="arXiv 2504.16000, Theorem 4.1",
    kind="published",
    caveat="It has the same cause as noisyhead.feature_norm, so the two are one fault.",
    rule="Refuted if risk over bound grows with an exponent above 0.2 in any of N, L, D and T.",
    limits=(
        "The bound's leading G² stands for E‖Z‖², but G shrinks as L grows and E‖Z‖² does not. "
        "With a fixed G, the control, the bound holds. G is that of the authors' code, and their "
        "runs tie L to √N, where the growth is slow to show. Our step size meets the theorem's "
        "condition. T is long enough to forget the start, before which the ratio rises through no "
        "fault of the bound."
    ),
    trials=64,
    grid={
        "method": "published",
        "N": 4000,
        "L": 64,
        "D": 5,
        "T": 160,
        "step_factor": _risk_ratio.STEP_FACTOR,
    },
    vary={"N": [4000, 16000], "L": [64, 256, 2048], "D": [5, 20], "T": [160, 640, 2560]},
    quick={"trials": 32, "N": 4000, "L": [64, 512], "D": 5, "T": 160},
    control={"feature_bound": 1},
    judge=lambda results: [_risk_ratio.growth(results, arm(results, k), k) for k in keys(results)],
    draw=draw,
)
