"""The claims of arXiv 2504.16000 about its features, early stopping and poisoning."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from dpjax import falsify, noisyhead, sweep
from dpjax.errors import InputError, count, unknown
from dpjax.experiments import judging
from dpjax.experiments.noisyhead import synthetic
from dpjax.experiments.noisyhead.rate_claims import head_learns
from dpjax.falsify.claim import Measured
from dpjax.noisyhead.gradient_descent import paper_label_bound
from dpjax.privacy.secure_keys import numpy_generator
from dpjax.sweep.intervals import Estimate

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


# How often ‖Z‖ passes the paper's bound G, at N = L² prompts.


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeatureNormConfig(sweep.Config):
    L: int = 400
    D: int = 5
    N: int | None = None
    tau: float = 0.0
    failure_probability: float = 0.05  # the paper's κ
    bound: str = "paper"  # or "label": C itself, which holds as the labels are clipped to it
    prompts: int = 100  # in a trial


def prepare_feature_norm(config: FeatureNormConfig) -> sweep.Setup:
    """Work out the label bound C and the feature bound G."""
    if config.bound not in ("paper", "label"):
        raise unknown("bound", config.bound, ("paper", "label"))
    if not 0 < config.failure_probability <= 1:
        raise InputError(f"failure_probability must be in (0, 1], got {config.failure_probability}")
    N = config.N or config.L**2
    C = paper_label_bound(N, config.L)
    slack = 1 + math.sqrt(math.log(N / config.failure_probability)) / config.D
    G = C if config.bound == "label" else C / math.sqrt(config.L) * slack
    shape = (count("prompts", config.prompts), config.L, config.D)
    return sweep.Setup((shape, config.tau, C, G), derived={"N": N})


def feature_norm_trial(
    key: jax.Array, _: None, args: tuple[tuple[int, int, int], float, float, float]
) -> dict[str, float]:
    """Draw prompts, and return statistics of ‖Z‖ for a query of norm 1.

    It uses NumPy, since compiling for each L would take longer than drawing.
    """
    shape, tau, C, G = args
    rng = numpy_generator(key)
    x = rng.standard_normal(shape, np.float32)
    x /= np.sqrt(np.einsum("nld,nld->nl", x, x))[..., None]
    y = x @ rng.standard_normal((shape[0], shape[2], 1), np.float32)
    y = np.clip(y + tau * rng.standard_normal(y.shape, np.float32), -C, C)
    norms = np.linalg.norm(x.swapaxes(1, 2) @ y, axis=(1, 2)) / shape[1]
    return {"clipped": np.mean(norms > G), "square": np.mean(norms**2), "largest": norms.max() / G}


def judge_feature_norm(results: sweep.Results) -> falsify.Check:
    """Check the share of prompts past G, at the longest L and the D nearest 5."""
    longest = results.points[results.points.L.max() == results.points.L]
    row = longest.iloc[(longest.D - 5).abs().argmin()]
    share = judging.share_interval(row.clipped, row.trials * row.prompts)
    name = f"share of prompts with ‖Z‖ > G, at L={row.L} and D={row.D}"
    return falsify.check(name, share, most=row.failure_probability)


def draw_feature_norm(figure: Figure, results: sweep.Results) -> None:
    """Draw E‖Z‖² beside its closed form, the share past G, and the largest ‖Z‖/G."""
    points, (square, clipped, largest) = results.points, figure.subplots(1, 3)
    falsify.plot(square, points, "L", "square", "D", ylabel="E‖Z‖²; the closed form is dotted")
    for D, line in points.sort_values("L").groupby("D"):
        square.plot(line.L, (1 - 1 / line.L) / D + (1 + line.tau**2) / line.L, "k:")
    falsify.plot(clipped, points, "L", "clipped", "D", ylabel="share over G", yscale="linear")
    label = f"largest ‖Z‖/G of {points.prompts.iloc[0]} prompts"
    falsify.plot(largest, points, "N", "largest", "D", ylabel=label, yscale="linear")
    largest.axhline(1, color="black", linewidth=0.7)
    largest.set_xscale("log")


feature_norm = falsify.Claim(
    experiment=sweep.Experiment(
        config=FeatureNormConfig,
        prepare=prepare_feature_norm,
        trial=feature_norm_trial,
        metrics=("clipped", "square", "largest"),
        jit=False,
    ),
    statement="With probability 1 − κ, every prompt has ‖Z‖ ≤ G = (C/√L)(1 + √ln(N/κ)/D).",
    source="arXiv 2504.16000, eq. A.4",
    kind="published",
    caveat="It fails as prompts grow long. Privacy is not affected.",
    rule=(
        "Refuted if more than a share κ of single prompts pass G, at the longest L and D nearest 5."
    ),
    limits=(
        "E‖Z‖² = (1 − 1/L)/D + (1 + τ²)/L does not fall like 1/L. At L=50, about the length in the "
        "paper's low-dimensional runs, G is almost never passed. Z is clipped to G, so the cost is "
        "in accuracy alone."
    ),
    trials=20,
    grid={"L": [50, 200, 400, 800, 1600], "D": [2, 5, 20]},
    quick={"trials": 4, "L": [50, 1600], "D": 5},
    control={"bound": "label"},
    judge=judge_feature_norm,
    draw=draw_feature_norm,
)


# Risk against T: as the authors ran it at two sizes, from a zero start, and at a λ that learns.

_SETTINGS: dict[str, dict[str, Any]] = {
    "paper": {"method": "published", "N": 1000},
    "paper_larger": {"method": "published", "N": 4000},
    "zero_start": {"method": "noisyhead", "N": 1000, "step_size": 1.9312e-4},  # the paper's step
    "learning": {"method": "noisyhead", "N": 16000, "D": 5, "lam": 0.002, "residual_bound": 1.5},
}
_DEPTH = 1.2


@dataclasses.dataclass(frozen=True, kw_only=True)
class EarlyStoppingConfig(synthetic.Tasks, sweep.Config):
    setting: str = "paper"
    T: int = 1
    epsilon: float = 0.8
    delta: float = 1e-5
    N: int | None = None
    L: int | None = None
    D: int | None = None
    lam: float | None = None
    method: str | None = None  # in place of the setting's
    options: str | None = None


def prepare_early_stopping(config: EarlyStoppingConfig) -> sweep.Setup:
    """Set up the named setting, changed by whichever keys were given."""
    if config.setting not in _SETTINGS:
        raise unknown("setting", config.setting, _SETTINGS)
    given = {k: v for k, v in vars(config).items() if v is not None and k != "setting"}
    setup = synthetic.prepare_high_dim(synthetic.Config(**_SETTINGS[config.setting] | given), 0.01)
    return dataclasses.replace(
        setup,
        derived={
            k: setup.derived[k]
            for k in ("method", "lam", *synthetic.DATA_KEYS)
            if k in setup.derived
        },
    )


def judge_early_stopping(results: sweep.Results) -> list[falsify.Check]:
    """Check the depth of the U in the paper's settings, or else in those that ran."""
    lines = dict(list(results.points.sort_values("T").groupby("setting")))
    judged = {name: line for name, line in lines.items() if name.startswith("paper")} or lines
    checks = []
    for name, line in judged.items():
        depth = results.measure(
            line.index, "excess_risk", lambda r: np.minimum(r[0], r[-1]) / r.min(0)
        )
        depth = depth if len(line) > 2 else Estimate(math.nan, math.nan, math.nan)
        checks.append(
            falsify.check(f"lower end over the lowest risk ({name})", depth, least=_DEPTH)
        )
    return checks


def draw_early_stopping(figure: Figure, results: sweep.Results) -> None:
    """Draw the excess risk against T, in a panel for each setting."""
    lines = results.points.groupby("setting")
    for axes, (name, line) in zip(
        figure.subplots(1, len(lines), squeeze=False)[0], lines, strict=True
    ):
        best = line.loc[line.excess_risk.idxmin()]
        title = (
            f"{name}, N={best.N}\nlowest at T={best['T']} = {best['T'] / math.log(best.N):.2g} ln N"
        )
        falsify.plot(axes, line, "T", "excess_risk", ylabel="")
        axes.set_title(title, fontsize=10)
    figure.supylabel("excess risk", fontsize=10)


early_stopping = falsify.Claim(
    experiment=sweep.Experiment(
        config=EarlyStoppingConfig,
        family=noisyhead.FAMILY,
        prepare=prepare_early_stopping,
        data=synthetic.data,
        data_keys=synthetic.DATA_KEYS,
        trial=synthetic.trial,
        metrics=("excess_risk", "test_risk"),
    ),
    statement="Excess risk is U-shaped in T, so that stopping early helps.",
    source="arXiv 2504.16000, the early-stopping experiment",
    kind="published",
    caveat=(
        "Nothing is learnt at the paper's λ. The risk falls only because the random start is "
        "forgotten."
    ),
    rule="Supported if, in the paper's setting at each N, both ends are 1.2 times the lowest risk.",
    limits=(
        "The paper also puts the lowest risk at T ≍ log N. The figure gives that T, but sizes "
        "within reach cannot tell log N from a small power, so it is not judged. From a zero "
        "start, the control, there is no U at the paper's λ. At a λ where the head learns there is "
        "one, in the panel named learning."
    ),
    trials=8,
    grid={"setting": list(_SETTINGS), "T": [1, 10, 30, 70, 140, 200, 280, 480, 1000]},
    quick={"setting": "paper", "T": [1, 140, 480]},
    control={"setting": "zero_start"},
    judge=judge_early_stopping,
    draw=draw_early_stopping,
)


# Poisoning compares two fits with the same noise, of which one has a bad prompt.


def prepare_poisoned(config: synthetic.PoisoningConfig) -> sweep.Setup:
    """Set up the attack on the method and on ridge, and the paper's bound C²R²/L."""
    paper = synthetic.prepare_poisoning(synthetic.run_by("published", config)).derived
    bound = (paper["label_bound"] * paper["radius"]) ** 2 / paper["L"]
    setup = synthetic.prepare_poisoning(config)
    ridge = synthetic.prepare_poisoning(synthetic.run_by("ridge", config))
    return dataclasses.replace(setup, args=(setup.args, ridge.args, bound))


def poisoned_trial(
    key: jax.Array,
    drawn: synthetic.Poisoned,
    args: tuple[synthetic.Attack, synthetic.Attack, float],
) -> dict[str, jax.Array]:
    """Return how far the poison moves the method and ridge, and what the method learnt."""
    attack, on_ridge, bound = args
    change, ridge = (
        synthetic.poisoning_trial(key, drawn, each)["change_shared_noise"]
        for each in (attack, on_ridge)
    )
    risk = synthetic.trial(key, drawn[0], attack.kernel)["test_risk"]
    return {
        "change": change,
        "ridge": ridge,
        "over_ridge": change / ridge,
        "over_bound": change / bound,
        "over_zero": synthetic.over_zero(risk, drawn[0]),
    }


def largest(results: sweep.Results, y: str) -> Measured:
    """Return a metric's largest mean over the points, with its interval."""
    return results.measure(results.points.index, y, lambda means: means.max(0))


def below_ridge(results: sweep.Results) -> falsify.Check:
    """Check that the method moves less than ridge, at every strength of poison."""
    return falsify.check("change over ridge's", largest(results, "over_ridge"), most=0.99)


def draw_changes(figure: Figure, points: pd.DataFrame) -> Axes:
    """Draw the method's and ridge's change against the poison, and return the axes."""
    axes = figure.subplots()
    for y in ("change", "ridge"):
        named = points.assign(name=points.method if y == "change" else "ridge, for comparison")
        falsify.plot(axes, named, "p", y, "name", xscale="linear", ylabel="mean squared change")
    title = f"Unpoisoned, its test risk is {points.over_zero.max():.2g} times that of predicting 0"
    axes.set_title(title, fontsize=10)
    return axes


_poisoned = sweep.Experiment(
    config=synthetic.PoisoningConfig,
    family=noisyhead.FAMILY,
    prepare=prepare_poisoned,
    data=synthetic.poisoning_data,
    data_keys=synthetic.DATA_KEYS,
    trial=poisoned_trial,
    metrics=("change", "ridge", "over_ridge", "over_bound", "over_zero"),
)


# One poisoned prompt's own effect, in the paper's setting.


def judge_poisoning(results: sweep.Results) -> list[falsify.Check]:
    """Check the change against ridge's, and against the paper's bound."""
    bounded = falsify.check("change over C²R²/L", largest(results, "over_bound"), most=1)
    return [below_ridge(results), bounded]


def draw_poisoning(figure: Figure, results: sweep.Results) -> None:
    """Draw the changes, with the paper's bound."""
    points = results.points
    axes = draw_changes(figure, points)
    axes.plot(points.p, points.change / points.over_bound, "k:", label="the bound C²R²/L")
    axes.legend(fontsize=8)


poisoning = falsify.Claim(
    experiment=_poisoned,
    statement="One bad prompt moves NoisyHead less than ridge, and by at most C²R²/L.",
    source="arXiv 2504.16000, the poisoning experiment and eq. A.20, read with 1/L for its L",
    kind="published",
    caveat=(
        "The head hardly moves because it learns almost nothing. See noisyhead.poisoning_learning."
    ),
    rule="Refuted if, at any strength of poison, the change reaches ridge's or passes the bound.",
    limits=(
        "The fits share their noise, so this is the prompt's own effect. The paper takes eight "
        "short steps. With 1/L the bound is stricter than as printed, and still loose by many "
        "orders of magnitude."
    ),
    trials=32,
    grid={"method": "published", "p": [0, 1, 2, 2.1], "epsilon": 0.5, "delta": 0.01},
    quick={"trials": 8, "N": 500, "L": 50, "p": 2},
    control={"method": "ridge"},
    judge=judge_poisoning,
    draw=draw_poisoning,
)


# One poisoned prompt's own effect on the method noisyhead, at a λ where it learns.


def judge_poisoning_learning(results: sweep.Results) -> list[falsify.Check]:
    """Check the change against ridge's, and that the head has learnt."""
    return [below_ridge(results), head_learns(results)]


poisoning_learning = falsify.Claim(
    experiment=_poisoned,
    statement="One bad prompt moves a private head that has learnt less than it moves ridge.",
    source="Our extension of arXiv 2504.16000's poisoning experiment",
    kind="ours",
    caveat="This tests the method noisyhead, with our accounting, at λ=0.002.",
    rule=(
        "Refuted if, at any strength of poison, the change reaches ridge's. It is not supported "
        "unless the test risk is under half that of predicting zero."
    ),
    limits=(
        "The fits share their noise, so this is the prompt's own effect. It is one prompt of the "
        "paper's form, and not the worst one."
    ),
    trials=32,
    grid={"method": "noisyhead", "p": [0, 1, 2, 2.1], "lam": 0.002, "epsilon": 0.5, "delta": 0.01},
    quick={"trials": 8, "L": 50, "p": 2},
    control={"method": "ridge"},
    judge=judge_poisoning_learning,
    draw=lambda figure, results: draw_changes(figure, results.points),
)
