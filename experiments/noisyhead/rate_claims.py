"""The claims of arXiv 2504.16000 about how fast the excess risk falls, and our extensions."""

from __future__ import annotations

import dataclasses
import math
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from dpjax import falsify, noisyhead, sweep
from dpjax.experiments import judging
from dpjax.experiments.common import Kernel
from dpjax.experiments.noisyhead import synthetic
from dpjax.noisyhead.family import predict_without_targets
from dpjax.noisyhead.prompts import apply_head

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def head_learns(results: sweep.Results, most: float = judging.LEARNS) -> falsify.Check:
    """Check that the test risk is under `most` of predicting zero's, at every point."""
    worst = results.measure(results.points.index, "over_zero", lambda ratios: ratios.max(0))
    return judging.precondition(
        "test risk over that of predicting zero, at worst", worst, most=most
    )


MARGIN = 0.2  # on an exponent
# The theory asks η < λ/(2λ + G²)², which holds for any λ and G once the paper's f is under 3/8.
STEP_FACTOR = 0.3


def ratio_experiment(
    prepare: Callable[[synthetic.Config], sweep.Setup],
    bound: Callable[[types.SimpleNamespace], float],
) -> sweep.Experiment:
    """Return an experiment that divides the excess risk by a claimed bound.

    `bound` gets the values that `published` derives at the point, whatever its method is.
    """

    def with_bound(config: synthetic.Config) -> sweep.Setup:
        paper = prepare(synthetic.run_by("published", config)).derived
        values, setup = types.SimpleNamespace(**paper), prepare(config)
        return dataclasses.replace(setup, args=(setup.args, bound(values), values.feature_bound))

    return sweep.Experiment(
        config=synthetic.Config,
        family=noisyhead.FAMILY,
        prepare=with_bound,
        data=synthetic.data,
        data_keys=synthetic.DATA_KEYS,
        trial=_ratio_trial,
        metrics=("excess_risk", "ratio", "clipped", "zero_excess_risk", "over_zero"),
    )


def logarithms(v: types.SimpleNamespace) -> float:
    """Return the logarithmic factors of the noise's variance, given that ηλT ≍ log N.

    That variance is (ηT)²·G²·(RG)²·ln(T/δ).
    """
    C, G = v.label_bound, v.feature_bound * math.sqrt(v.L)
    return float((v.step_size * v.lam * v.T) ** 2 * G**4 * C**4 * math.log(1.25 * v.T / v.delta))


def growth(results: sweep.Results, points: pd.DataFrame, x: str) -> falsify.Check:
    """Check that the risk over its bound does not grow with `x`, along these points."""
    slope = results.slope(points.index, x, "ratio")
    return falsify.check(f"exponent of risk over bound, in {x}", slope, most=MARGIN)


def draw_ratio(panels: Iterable[Axes], points: pd.DataFrame) -> None:
    """Draw the excess risk, its ratio to the bound and how much is learnt, on three axes."""
    risk, ratio, learnt = panels
    for y, name in (("excess_risk", points.method), ("zero_excess_risk", "predicting zero")):
        falsify.plot(risk, points.assign(name=name), "N", y, "name", ylabel="excess risk")
    falsify.plot(ratio, points, "N", "ratio", ylabel="excess risk over the rate")
    label = "test risk over that of predicting zero"
    falsify.plot(learnt, points, "N", "over_zero", ylabel=label, yscale="linear")
    learnt.axhline(1, color="black", linewidth=0.7)
    learnt.set_ylim(0, 1.1 * max(points.over_zero.max(), 1))


def _ratio_trial(
    key: jax.Array, data: synthetic.Data, args: tuple[Kernel, float, float]
) -> dict[str, jax.Array]:
    """Return the excess risk, its ratio to the bound, and what predicting zero would give."""
    kernel, bound, feature_bound = args
    risks = synthetic.trial(key, data, kernel)
    clipped = jnp.mean(jnp.linalg.norm(data.train.clipped, axis=1) > feature_bound)
    return {
        "excess_risk": risks["excess_risk"],
        "ratio": risks["excess_risk"] / bound,
        "clipped": clipped,
        "zero_excess_risk": jnp.mean(apply_head(data.reference, data.test) ** 2),
        "over_zero": synthetic.over_zero(risks["test_risk"], data),
    }


# The excess risk over the theorem's bound, as N, L, D and T grow one at a time.


def theorem_bound(v: types.SimpleNamespace) -> float:
    """Return the bound of Theorem 4.1, without its constant."""
    G, R, eta = v.feature_bound, v.radius, v.step_size
    sigma = 2 * G * (v.label_bound + R * G)
    noise = (sigma * eta * v.T / (v.N * v.epsilon)) ** 2 * v.D * math.log(2 * v.T / v.delta)
    return float(G**2 * ((1 - eta * v.lam) ** v.T * R**2 + noise))


def _varied_sizes(results: sweep.Results) -> list[str]:
    """Return those of N, L, D and T that the sweep varies."""
    return [key for key in "NLDT" if key in results.axes] or ["N"]


def draw_risk_bound(figure: Figure, results: sweep.Results) -> None:
    """Draw the risk over the bound, against each size that varies."""
    panels = figure.subplots(1, len(_varied_sizes(results)), sharey=True, squeeze=False)[0]
    for axes, key in zip(panels, _varied_sizes(results), strict=True):
        falsify.plot(
            axes,
            judging.points_along(results, key),
            key,
            "ratio",
            ylabel="excess risk over the bound",
        )
        axes.label_outer()


risk_bound = falsify.Claim(
    experiment=ratio_experiment(synthetic.prepare_low_dim, theorem_bound),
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
        "step_factor": STEP_FACTOR,
    },
    vary={"N": [4000, 16000], "L": [64, 256, 2048], "D": [5, 20], "T": [160, 640, 2560]},
    quick={"trials": 32, "N": 4000, "L": [64, 512], "D": 5, "T": 160},
    control={"feature_bound": 1},
    judge=lambda results: [
        growth(results, judging.points_along(results, k), k) for k in _varied_sizes(results)
    ],
    draw=draw_risk_bound,
)


# The low-dimensional rate along the paper's L = √N, out to where clipping bites.


def low_dim_bound(v: types.SimpleNamespace) -> float:
    """Return the low-dimensional rate with its logarithms, or NaN without noise."""
    return logarithms(v) / (v.N * v.L**3 * v.epsilon**2) if v.epsilon < math.inf else math.nan


def _most_private(results: sweep.Results) -> pd.DataFrame:
    """Return the points at the least ε."""
    points = results.points
    return points[points.epsilon == points.epsilon.min()]


def draw_low_dim_rate(figure: Figure, results: sweep.Results) -> None:
    """Draw the ratio's panels, with the floor that remains without noise."""
    panels, points = figure.subplots(1, 3), results.points
    draw_ratio(panels, _most_private(results))
    if len(floor := points[points.epsilon == math.inf].assign(name="without noise")):
        falsify.plot(panels[0], floor, "N", "excess_risk", "name", ylabel="excess risk")


low_dim_rate = falsify.Claim(
    experiment=ratio_experiment(synthetic.prepare_low_dim, low_dim_bound),
    statement=(
        "At fixed D, excess risk ≲ 1/(N·L³·ε²), up to logarithms: here at ε=1 and N up to 160,000."
    ),
    source="arXiv 2504.16000, the low-dimensional rate",
    kind="published",
    caveat="Nothing is learnt at the paper's λ=5, even by ridge.",
    rule=(
        "Refuted if, at the least ε, risk over rate grows in N with an exponent above 0.2, after "
        "dividing out every logarithmic factor of the noise's variance."
    ),
    limits=(
        "It is tested along L = √N, with a step size that meets the theory's condition. It cannot "
        "hold for ever: without noise (ε=inf) the risk has a floor, from the clipping and from the "
        "authors' doubled penalty."
    ),
    trials=16,
    grid={
        "method": "published",
        "N": [1000, 4000, 25600, 160000],
        "epsilon": [1, math.inf],
        "step_factor": STEP_FACTOR,
    },
    quick={"trials": 32, "N": [1000, 9000], "epsilon": 1},
    control={"method": "zero"},
    judge=lambda results: growth(results, _most_private(results), "N"),
    draw=draw_low_dim_rate,
)


# The high-dimensional rate along D = L = √N, with enough steps to forget the start.


def prepare_high_dim_rate(config: synthetic.Config) -> sweep.Setup:
    """Set up D = √N and λ = N/D, with the theory's number of steps."""
    D = config.D or math.isqrt(config.N)
    return synthetic.setup(config, {"D": D, "lam": config.N / D}, paper={})


def high_dim_bound(v: types.SimpleNamespace) -> float:
    """Return the high-dimensional rate with its logarithms."""
    return float(logarithms(v) * (v.D / (v.N * v.L * v.epsilon)) ** 2)


high_dim_rate = falsify.Claim(
    experiment=ratio_experiment(prepare_high_dim_rate, high_dim_bound),
    statement="With λ = N/D, excess risk ≲ D²/(N·L·ε)², up to logarithms.",
    source="arXiv 2504.16000, the high-dimensional rate",
    kind="published",
    caveat="It holds only because nothing is learnt at this λ. See noisyhead.high_dim_learning.",
    rule=(
        "Refuted if risk over rate grows in N with an exponent above 0.2, after dividing out every "
        "logarithmic factor of the noise's variance."
    ),
    limits=(
        "It is tested with T ≍ log N and a step size that meets the theory's condition. The "
        "authors' curves flatten because their five short steps do not forget the random start; "
        "the control takes that to its extreme. The reference is almost zero, and predicting zero "
        "is far nearer to it than the private head is."
    ),
    trials=16,
    grid={
        "method": "published",
        "N": [1024, 2304, 4096],
        "delta": 0.01,
        "step_factor": STEP_FACTOR,
    },
    quick={"trials": 8, "N": [576, 1600]},
    control={"T": 1, "step_factor": 1e-6, "radius": 100},
    judge=lambda results: growth(results, results.points, "N"),
    draw=lambda figure, results: draw_ratio(figure.subplots(1, 3), results.points),
)


# The high-dimensional rate along D = L ∝ √N, at a λ and an N where the method noisyhead learns.

_PROMPTS = 500  # for each of the head's D² entries


def prepare_high_dim_learning(config: synthetic.Config) -> sweep.Setup:
    """Set up D = L ∝ √N, with λ at a tenth of E[ZZᵀ]'s eigenvalue 2/D³."""
    D = config.D or max(math.isqrt(config.N // _PROMPTS), 1)
    # A step forgets 1/4D² of the start. The default T has a cap, which would pass for noise.
    config = synthetic.with_clipped_residuals(dataclasses.replace(config, T=config.T or 20 * D**2))
    return synthetic.setup(config, {"D": D, "L": D, "lam": 0.2 / D**3}, paper={})


def judge_high_dim_learning(results: sweep.Results) -> list[falsify.Check]:
    """Check the growth of the risk over the rate, and that the head has learnt."""
    learns = head_learns(results, most=0.75)  # at L = D no head gets far under a half
    return [growth(results, results.points, "N"), learns]


high_dim_learning = falsify.Claim(
    experiment=ratio_experiment(
        prepare_high_dim_learning, lambda v: (v.D / (v.N * v.L * v.epsilon)) ** 2
    ),
    statement="The rate D²/(N·L·ε)² carries over to a λ at which the head learns.",
    source="Our extension of arXiv 2504.16000's high-dimensional rate",
    kind="ours",
    caveat="This tests the method noisyhead, at a λ for which the paper claims no rate.",
    rule=(
        "Refuted if risk over rate grows in N with an exponent above 0.2. It is not supported "
        "unless the test risk is under 0.75 of that of predicting zero, which is halfway to the "
        "best that a head can do at L = D."
    ),
    limits=(
        "D = L = √(N/500) runs from 4 to 10 only. λ is 0.2/D³, a tenth of Z's own curvature, and T "
        "= 20D² forgets the start. The excess risk stays level along this path, where the rate "
        "would fall as 1/N². The control holds D fixed, and there it does fall so."
    ),
    trials=16,
    grid={"method": "noisyhead", "N": [8000, 18000, 32000, 50000]},
    quick={"N": [8000, 32000]},
    control={"D": 4},
    judge=judge_high_dim_learning,
    draw=lambda figure, results: draw_ratio(figure.subplots(1, 3), results.points),
)


# How far noise moves a softmax transformer's predictions, against N and ε.

_RATES = {"N": -1, "epsilon": -2}


def prepare_softmax_rate(config: synthetic.TransformerConfig) -> sweep.Setup:
    """Set up the private run, and the same run without noise as its reference."""
    private = synthetic.prepare_transformer(config)
    derived = {k: v for k, v in private.derived.items() if k in noisyhead.FAMILY.options}
    clean = synthetic.prepare_transformer(dataclasses.replace(config, **derived, epsilon=math.inf))
    return dataclasses.replace(private, args=(private.args, clean.args))


def softmax_rate_trial(
    key: jax.Array, data: synthetic.Data, kernels: tuple[Kernel, Kernel]
) -> dict[str, jax.Array]:
    """Return the mean squared gap between the two runs, and what was learnt."""
    private, clean = (
        predict_without_targets(kernel(key, data.train), data.test) for kernel in kernels
    )
    risk = synthetic.risk_of(private, data.test.target)
    return {
        "excess_risk": jnp.mean((private - clean) ** 2),
        "over_zero": synthetic.over_zero(risk, data),
    }


def judge_softmax_rate(results: sweep.Results) -> list[falsify.Check]:
    """Check the exponents in N and ε at each depth, and that the model has learnt."""
    slopes = [
        falsify.check(
            f"exponent of excess risk in {key} (layers={layers})",
            results.slope(line.index, key, "excess_risk"),
            most=0.8 * rate,
        )
        for key, rate in _RATES.items()
        for layers, line in judging.points_along(results, key, by="layers").groupby("layers")
    ]
    return [*slopes, head_learns(results)]


def draw_softmax_rate(figure: Figure, results: sweep.Results) -> None:
    """Draw the excess risk against N and against ε."""
    for axes, key in zip(figure.subplots(1, 2), _RATES, strict=True):
        points = judging.points_along(results, key, by="layers")
        falsify.plot(axes, points, key, "excess_risk", "layers", ylabel="excess risk")


softmax_rate = falsify.Claim(
    experiment=sweep.Experiment(
        config=synthetic.TransformerConfig,
        family=noisyhead.FAMILY,
        prepare=prepare_softmax_rate,
        data=synthetic.data,
        data_keys=synthetic.DATA_KEYS,
        trial=softmax_rate_trial,
        metrics=("excess_risk", "over_zero"),
    ),
    statement="The rate 1/(N·ε²) at fixed L and D carries over to a softmax transformer.",
    source="Our extension of arXiv 2504.16000's low-dimensional rate",
    kind="ours",
    caveat="One layer comes close to it, and two do not. The paper claims nothing for softmax.",
    rule=(
        "Supported if the exponents are at most −0.8 in N and −1.6 in ε, and the test risk is "
        "under half of zero's at every point."
    ),
    limits=(
        "Excess risk is the mean squared gap to the same run without noise, at a fixed step size. "
        "The noise's variance itself falls only as ε^−1.8 here."
    ),
    trials=8,
    grid={
        "attention": "softmax",
        "layers": [1, 2],
        "T": 600,
        "step_size": 0.02,
        "N": 4000,
        "epsilon": 2,
    },
    vary={"N": [2000, 4000, 8000], "epsilon": [1, 2, 4, 8]},
    quick={"layers": 2, "L": 10, "D": 2, "T": 100, "N": [2000, 4000], "epsilon": [1, 2, 8]},
    control={"method": "scalar"},
    judge=judge_softmax_rate,
    draw=draw_softmax_rate,
)
