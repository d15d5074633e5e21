"""The claims of arXiv 2610.11218, on private associative memory."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from dpjax import falsify, memory, sweep
from dpjax.errors import InputError
from dpjax.experiments import judging
from dpjax.experiments.common import Kernel, with_baselines
from dpjax.experiments.memory import common, synthetic
from dpjax.memory import brace, walk
from dpjax.memory.limit_law import regions
from dpjax.memory.problem import Plan
from dpjax.privacy import Mechanism
from dpjax.privacy.mechanism import traceable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


# How far Φ jumps when a query steps over the edge of one memory's gate.


@dataclasses.dataclass(frozen=True, kw_only=True)
class BoundaryJumpConfig(sweep.Config):
    method: str = "clean"
    N: int = 8
    D: int = 2
    r: float = 1.0
    move: float = 1e-5  # in units of r
    options: str | None = None


def prepare_boundary_jump(config: BoundaryJumpConfig) -> sweep.Setup:
    """Set up one step without noise, since the claim is about the map itself."""
    if not 1e-6 <= config.move < 1:
        raise InputError(f"move must be from 1e-6 to 1, got {config.move}")
    problem = memory.Problem(
        N=config.N, D=config.D, M=2, r=config.r, T=1, epsilon=math.inf, delta=0.5
    )
    built = sweep.mechanism_for(memory.FAMILY, config, problem)
    return sweep.Setup((traceable(built), config.r, config.move))


def boundary_jump_trial(
    key: jax.Array, bank: jax.Array, args: tuple[Kernel, float, float]
) -> dict[str, jax.Array]:
    """Put the first memory on the gate's edge, and return the jump as it enters."""
    step, r, move = args
    direction = bank[0] / jnp.linalg.norm(bank[0])
    queries = jnp.array([[-0.5], [0.5]]) * move * direction
    before, after = step(key, (r * bank.at[0].set(direction), r * queries)).answers
    return {"jump": jnp.linalg.norm(after - before) / r}


def judge_boundary_jump(results: sweep.Results) -> falsify.Check:
    """Check the jump at the smallest move."""
    row = results.points.sort_values("move").iloc[0]
    jump = (row.jump, row.jump_low, row.jump_high)
    return falsify.check(f"jump over r, for a move of {row.move:g}·r", jump, least=0.1)


boundary_jump = falsify.Claim(
    experiment=sweep.Experiment(
        config=BoundaryJumpConfig,
        family=memory.FAMILY,
        prepare=prepare_boundary_jump,
        data=lambda key, config: jax.random.normal(key, (config.N, config.D)),
        data_keys=("N", "D"),
        trial=boundary_jump_trial,
        metrics=("jump",),
    ),
    statement="An arbitrarily small move of the state can shift Φ by order r.",
    source="arXiv 2610.11218, the instability at the gate's edge",
    kind="published",
    rule="Supported if the smallest move still shifts Φ by r/10, on average over banks.",
    limits=(
        "The jump is about r/m for a gate of m memories, so it is of order r in sparse gates only. "
        "The control is a dense one."
    ),
    trials=400,
    grid={"move": [1e-5, 1e-4, 1e-3, 1e-2, 1e-1]},
    control={"N": 2048},
    judge=judge_boundary_jump,
    draw=lambda figure, results: falsify.plot(
        figure.subplots(), results.points, "move", "jump", yscale="linear", ylim=(0, None)
    ),
)


# A correction against naive retrieval on unchosen three-mode banks, with the same normal draws.

_CORRECTION_GRID = {
    "compared": [False, True],
    "kappa": [0.001, 0.01, 0.1, 1, 10],
    "epsilon": 128,
    "T": 5,
}
_CORRECTION_RULE = (
    "Refuted if, on unchosen instances, none of five κ at which the correction can fire lowers "
    "the error."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CorrectionConfig(common.Config):
    N: int = 256
    M: int = 64  # queries
    compared: bool = False  # the line that the other is held against


def corrected_naive(problem: memory.Problem, *, kappa: float = 128.0) -> Mechanism:
    """Apply the correction with naive's noise, which no certificate could beat."""
    plan = walk.require_walk_plan(brace.naive(problem).kernel)
    return walk.mechanism_of(dataclasses.replace(plan, **brace.correction(problem, kappa)), None)


_WITH_CORRECTED = with_baselines(memory.FAMILY, corrected_naive)


def prepare_correction(config: CorrectionConfig) -> sweep.Setup:
    """Set up the point's method, or naive for the line that it is compared with."""
    line = dataclasses.replace(config, method="naive", options=None) if config.compared else config
    return common.setup(line, config.N, 2, config.M, default_r=0.8, family=_WITH_CORRECTED)


def correction_trial(
    key: jax.Array, drawn: common.Drawn, args: common.Args
) -> dict[str, jax.Array]:
    """Return the last state's error against the clean path."""
    return {"error": common.measure(key, drawn, args)[1]["error"]}


def judge_correction(results: sweep.Results) -> falsify.Check:
    """Check the error at the best κ, over that of naive."""
    points = results.points.sort_values("compared", kind="stable")
    subjects = int((~points.compared).sum())
    if not 0 < subjects < len(points):
        raise InputError("this claim needs both lines: compared=false,true")
    best = results.measure(points.index, "error", lambda e: e[:subjects].min(0) / e[-1])
    return falsify.check("error over naive's, at the best κ", best, most=0.99)


def draw_correction(figure: Figure, results: sweep.Results) -> None:
    """Draw both lines' errors against κ."""
    points = results.points
    named = points.assign(name=points.method.where(~points.compared, "naive (not private)"))
    falsify.plot(figure.subplots(), named, "kappa", "error", "name")


_corrected = sweep.Experiment(
    config=CorrectionConfig,
    family=_WITH_CORRECTED,
    prepare=prepare_correction,
    data=lambda key, config: synthetic.three_modes(key, config.N, config.M),
    data_keys=("N", "M"),
    trial=correction_trial,
    metrics=("error",),
)


correction_equal_noise = falsify.Claim(
    experiment=_corrected,
    statement="At equal noise, the correction gives less error than naive retrieval.",
    source="arXiv 2610.11218, the mode-switching experiment",
    kind="published",
    caveat="Both sides use the noise of the method naive, so neither is private.",
    rule=_CORRECTION_RULE,
    limits=(
        "The paper shows one chosen instance, with the noise shared; this is the mean over "
        "unchosen ones. A smaller κ fires more often, and in the limit follows the clean path. "
        "What the correction costs in privacy is left out here; memory_threshold measures it. "
        "In the control it cannot fire."
    ),
    trials=1000,
    grid={"method": "corrected_naive", **_CORRECTION_GRID},
    quick={"trials": 200, "kappa": 0.01},
    control={"kappa": 128},
    judge=judge_correction,
    draw=draw_correction,
)


# Coverage of the limit law's region, and how the error scales, in the three regimes.


@dataclasses.dataclass(frozen=True, kw_only=True)
class LimitLawConfig(synthetic.LimitLawConfig):
    noise_term: bool = True  # False leaves the privacy noise out of the law


def prepare_limit_law(config: LimitLawConfig) -> sweep.Setup:
    """Set up the limit law's experiment, with a weight on the noise's covariance."""
    setup = synthetic.prepare_limit_law(config)
    return dataclasses.replace(
        setup,
        args=(walk.require_walk_plan(setup.args[0]), *setup.args[1:], float(config.noise_term)),
    )


def limit_law_trial(
    key: jax.Array, bank: jax.Array, args: tuple[Plan, jax.Array, jax.Array, float]
) -> dict[str, jax.Array]:
    """Return whether the 95% region holds the true path, and N times the error."""
    plan, query, truth, weight = args
    region = regions(plan, key, (bank, query))
    return {
        "coverage": region._replace(noise=weight * region.noise).contains(truth)[0],
        "scaled_error": plan.N * ((region.states - truth)[0, -1] ** 2).mean(),
    }


def judge_limit_law(results: sweep.Results) -> list[falsify.Check]:
    """Check the coverage and the error's exponent in each regime."""
    checks = []
    for growth, line in results.points.sort_values("N").groupby("growth"):
        share = judging.share_interval(line.coverage.iloc[-1], line.trials.iloc[-1])
        slope, expected = results.slope(line.index, "N", "scaled_error"), max(1 - 2 * growth, 0)
        name = f"exponent of N·error in N, at m̂ = N^{growth:g}"
        checks += [
            falsify.check(
                f"95% region's coverage, at m̂ = N^{growth:g}", share, least=0.9, most=0.99
            ),
            falsify.check(name, slope, least=expected - 0.2, most=expected + 0.2),
        ]
    return checks


def draw_limit_law(figure: Figure, results: sweep.Results) -> None:
    """Draw the scaled error and the coverage against N."""
    error, coverage = figure.subplots(1, 2)
    falsify.plot(error, results.points, "N", "scaled_error", "growth", ylabel="N times the error")
    falsify.plot(coverage, results.points, "N", "coverage", "growth", yscale="linear")
    coverage.axhline(0.95, color="black", linewidth=0.7)


limit_law = falsify.Claim(
    experiment=sweep.Experiment(
        config=LimitLawConfig,
        family=synthetic.limit_law.family,
        prepare=prepare_limit_law,
        data=synthetic.limit_law_data,
        data_keys=("N", "D"),
        trial=limit_law_trial,
        metrics=("coverage", "scaled_error"),
    ),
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
    judge=judge_limit_law,
    draw=draw_limit_law,
)


# The error on the worst-case chain, whose first memory decides which way the path runs.

_QUERIES = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class MinimaxConfig(common.Config):
    N: int = 2**14 - 3


def prepare_minimax(config: MinimaxConfig) -> sweep.Setup:
    """Set up the method, with the chain scaled to its radius."""
    if (bank := synthetic.chain(config.N, 2, config.T)) is None:
        raise InputError(
            f"a chain of {config.T} steps needs N of at least {2 ** (config.T + 1) - 3}"
        )
    setup = common.setup(config, config.N, 2, _QUERIES, default_r=1)
    return dataclasses.replace(setup, args=(setup.args, bank * setup.derived["r"]))


def minimax_trial(
    key: jax.Array, _: None, args: tuple[common.Args, jax.Array]
) -> dict[str, jax.Array]:
    """Return the error on the chain, and that error over T²r²."""
    method, bank = args
    error = common.measure(key, (bank, jnp.zeros((_QUERIES, 2))), method)[1]["error"]
    return {"error": error, "level": error / (method.plan.T * method.plan.r) ** 2}


def judge_minimax(results: sweep.Results) -> list[falsify.Check]:
    """Check that no error is far under T²r², and that none grows faster in T."""
    lowest = results.measure(results.points.index, "level", lambda levels: levels.min(0))
    checks = [falsify.check("least error over T²r²", lowest, least=0.05)]
    for name, line in judging.points_along(results, "T", by="method").groupby("method"):
        slope = results.slope(line.index, "T", "error")
        checks.append(falsify.check(f"exponent in T ({name})", slope, most=2.4))
    return checks


def draw_minimax(figure: Figure, results: sweep.Results) -> None:
    """Draw the error against T and against r."""
    for axes, key in zip(figure.subplots(1, 2), ("T", "r"), strict=True):
        falsify.plot(axes, judging.points_along(results, key, by="method"), key, "error", "method")


minimax = falsify.Claim(
    experiment=sweep.Experiment(
        config=MinimaxConfig,
        family=common.FAMILY,
        prepare=prepare_minimax,
        trial=minimax_trial,
        metrics=("error", "level"),
    ),
    statement="The worst-case squared error is of order r² for fixed T, and T²r² on long chains.",
    source="arXiv 2610.11218, the minimax rates",
    kind="published",
    caveat="The claim is about all methods, and we tried two.",
    rule="Refuted if any error is under T²r²/20, or grows in T with an exponent above 2.4.",
    limits=(
        "The chain is our own construction, with N ≥ 2^(T+2) − 3 as the paper asks. The 1/20 is "
        "half of what telling two banks apart must cost at ε=1. Everything scales with r, so r² "
        "holds by construction."
    ),
    trials=64,
    grid={"method": ["brace", "ratio"], "T": 6, "r": 1},
    vary={"T": [6, 9, 12], "r": [0.25, 1, 4]},
    quick={"method": "ratio", "T": [6, 12]},
    control={"epsilon": 1e5},
    judge=judge_minimax,
    draw=draw_minimax,
)


# BRACE with the noise and the γ of the paper's MNIST run.

published_private = falsify.Claim(
    experiment=judging.audit_experiment("memory"),
    statement="BRACE with our Δ, z = √(T/2ρ) and γ = 0.25 is (ε, δ)-private at a small ε.",
    source="The z and γ of the MNIST run in arXiv 2610.11218, at a budget that it did not run",
    kind="ours",
    caveat=(
        "This is audited at ε=0.25 with our Δ. The paper ran ε ≥ 16, which our accountant does not "
        "certify and no audit can reach."
    ),
    rule=judging.AUDIT_RULE,
    limits="The paper's theorem needs a far smaller γ, and is not contradicted.",
    trials=1,
    grid={"method": "published", "epsilon": 0.25},
    quick={"runs": 200_000, "neighbours": "a small gate, three steps"},
    control={"method": "brace"},
    judge=judging.judge_audit,
    draw=judging.draw_audit,
)
