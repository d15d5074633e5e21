"""Coverage of the limit law's region, and how the error scales, in the three regimes."""

import dataclasses
from typing import Any

import jax

from dpjax import falsify, sweep
from dpjax.experiments.claims._shares import share_interval
from dpjax.experiments.memory import limit_law as law
from dpjax.memory.kernel import plan_of
from dpjax.memory.limit_law import regions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(law.Config):
    noise_term: bool = True  # False leaves the privacy noise out of the law


def prepare(config: Config) -> sweep.Setup:
    setup = law.prepare(config)
    return dataclasses.replace(
        setup, args=(plan_of(setup.args[0]), *setup.args[1:], float(config.noise_term))
    )


def trial(key: jax.Array, bank: jax.Array, args: Any) -> dict[str, jax.Array]:
    plan, query, truth, weight = args
    region = regions(plan, key, (bank, query))
    return {
        "coverage": region._replace(noise=weight * region.noise).contains(truth)[0],
        "scaled_error": plan.N * ((region.states - truth)[0, -1] ** 2).mean(),
    }


def judge(results: Any) -> list[falsify.Check]:
    checks = []
    for growth, line in results.points.sort_values("N").groupby("growth"):
        share = share_interval(line.coverage.iloc[-1], line.trials.iloc[-1])
        slope, expected = results.slope(line.index, "N", "scaled_error"), max(1 - 2 * growth, 0)
        name = f"exponent of N·error in N, at m̂ = N^{growth:g}"
        checks += [
            falsify.check(
                f"95% region's coverage, at m̂ = N^{growth:g}", share, least=0.9, most=0.99
            ),
            falsify.check(name, slope, least=expected - 0.2, most=expected + 0.2),
        ]
    return checks


def draw(figure: Any, results: Any) -> None:
    error, coverage = figure.subplots(1, 2)
    falsify.plot(error, results.points, "N", "scaled_error", "growth", ylabel="N times the error")
    falsify.plot(coverage, results.points, "N", "coverage", "growth", yscale="linear")
    coverage.axhline(0.95, color="black", linewidth=0.7)


experiment = sweep.Experiment(
    config=Config,
    family=law.experiment.family,
    prepare=prepare,
    data=law.data,
    data_keys=("N", "D"),
    trial=trial,
    metrics=("coverage", "scaled_error"),
)

claim = falsify.Claim(
    statement=(
        "√N(Y − z) is jointly Gaussian over the steps, and the noise vanishes, stays or dominates "
        "as the effective count m̂ grows faster than, like or slower than √N."
    ),
    source="arXiv 2610.11218, the limit law",
    kind="published",
    caveat=(
        "This uses our bound on the sensitivity, capped to set m̂, and our estimate of the "
        "covariance."
    ),
    rule=(
        "Refuted if, in any regime, the 95% region covers under 0.90 or over 0.99 at the largest "
        "N, or the exponent of N·error is over 0.2 from max(0, 1 − 2·growth)."
    ),
    limits=(
        "The bank is normal, so the path is far from any mode switch. The covariance carries "
        "earlier steps' noise through Φ's Jacobian."
    ),
    trials=1000,
    grid={"epsilon": 64, "growth": [1, 0.5, 0.25], "N": [2048, 16384]},
    quick={"trials": 800, "growth": 0.5, "N": [1024, 4096]},
    control={"noise_term": False},
    judge=judge,
    draw=draw,
)
