"""The claims of arXiv 2407.14717, on private cross-attention."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from dpjax import attention, falsify, privacy, sweep
from dpjax.attention import sums
from dpjax.attention.blocks import exact_attention
from dpjax.attention.ranges import Ranges
from dpjax.errors import count
from dpjax.experiments import judging
from dpjax.experiments.attention import common, synthetic
from dpjax.experiments.common import Kernel, setup_of
from dpjax.privacy import Mechanism

if TYPE_CHECKING:
    from matplotlib.figure import Figure


# The paper's attention, with the sums that it leaves exact.

published_private = falsify.Claim(
    experiment=judging.audit_experiment("attention"),
    statement=(
        "The construction is (ε, δ)-private although its plain sums and normaliser get no noise."
    ),
    source="arXiv 2407.14717, its first versions",
    kind="published",
    caveat=(
        "This is about the paper's first versions. Adding noise to two more sums and the "
        "normaliser repairs it."
    ),
    rule=judging.AUDIT_RULE,
    limits=(
        "The audit sees the whole data structure, which the proof treats as released. The control "
        "is the repaired method, tree. Later versions of the paper are not tested."
    ),
    trials=1,
    grid={"method": "published"},
    quick={"runs": 20_000},
    control={"method": "tree"},
    judge=judging.judge_audit,
    draw=judging.draw_audit,
)


# A range sum's error against the tree's height. The noise does not depend on the weights.

_QUERIES = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeErrorConfig(sweep.Config):
    method: str = "tree"
    epsilon: float = 1.0
    delta: float = 1e-5
    N: int = 4096
    options: str | None = None


def cells(problem: sums.Problem) -> Mechanism:
    """Add Laplace noise to each cell, so that a range's error grows as √N."""

    def kernel(key: jax.Array, data: tuple[jax.Array, jax.Array]) -> Ranges:
        weights = privacy.clip_value(data[1], 1)
        leaves = jnp.zeros(problem.cells).at[sums.cell_of(data[0], problem.cells)].add(weights)
        noisy = privacy.add_laplace_noise(key, leaves, 2 / problem.epsilon)
        return Ranges(jnp.pad(noisy.cumsum(), (1, 0)), problem.cells, is_tree=False)

    return Mechanism(kernel, privacy.Guarantee(problem.epsilon, 0, "row"))


_TREE_OR_CELLS = dataclasses.replace(sums.FAMILY, methods={"tree": sums.range_tree, "cells": cells})


def prepare_tree_error(config: TreeErrorConfig) -> sweep.Setup:
    """Set up a structure of N cells over one point, since only its noise is measured."""
    size = count("N", config.N, least=4)
    problem = sums.Problem(N=1, D=1, cells=size, epsilon=config.epsilon, delta=config.delta)
    setup = setup_of(_TREE_OR_CELLS, config, sweep.mechanism_for(_TREE_OR_CELLS, config, problem))
    return dataclasses.replace(setup, args=(setup.args, size))


def tree_error_trial(key: jax.Array, _: None, args: tuple[Kernel, int]) -> dict[str, jax.Array]:
    """Return the error of random ranges, whose true sums are zero."""
    kernel, size = args
    key, ends_key = jax.random.split(key)
    start, stop = jnp.sort(jax.random.randint(ends_key, (2, _QUERIES), 0, size), axis=0)
    errors = kernel(key, (jnp.zeros((1, 1)), jnp.zeros(1))).between(start, stop)
    return {"rmse": common.rmse(errors, jnp.zeros(_QUERIES))}


def judge_tree_error(results: sweep.Results) -> falsify.Check:
    """Check the exponent of the error in log N."""
    results.points["log2 N"] = results.points.N.map(math.log2)
    slope = results.slope(results.points.index, "log2 N", "rmse")
    return falsify.check("exponent of the error in log N", slope, most=1.75)


def draw_tree_error(figure: Figure, results: sweep.Results) -> None:
    """Draw the error against log N, beside the claimed exponent."""
    axes, points = figure.subplots(), results.points.sort_values("N")
    falsify.plot(axes, points, "log2 N", "rmse", "method")
    guide = points.rmse.iloc[0] * (points["log2 N"] / points["log2 N"].iloc[0]) ** 1.5
    axes.plot(points["log2 N"], guide, "k:", label="exponent 1.5")
    axes.legend(fontsize=8)


tree_error = falsify.Claim(
    experiment=sweep.Experiment(
        config=TreeErrorConfig,
        family=_TREE_OR_CELLS,
        prepare=prepare_tree_error,
        trial=tree_error_trial,
        metrics=("rmse",),
    ),
    statement="The error of a range sum from the private tree grows as log^1.5 N.",
    source="arXiv 2407.14717, DPTree",
    kind="published",
    rule="Refuted if the error's exponent in log N is above 1.75.",
    limits=(
        "Ranges are random, not the worst. A range adds about log₂N − 2 nodes, which puts the "
        "exponent a little over 1.5 at any size within reach."
    ),
    trials=200,
    grid={"N": [2**8, 2**11, 2**14, 2**17]},
    quick={"N": [2**8, 2**14]},
    control={"method": "cells"},
    judge=judge_tree_error,
    draw=draw_tree_error,
)


# Attention's error against N on the reference workload.


def error_rate_trial(key: jax.Array, data: common.Data, kernel: Kernel) -> dict[str, jax.Array]:
    """Return the method's error, that of answering with the mean, and their ratio."""
    rmse, of_mean = common.trial(key, data, kernel)["rmse"], common.rmse(data.V.mean(0), data.exact)
    return {"rmse": rmse, "mean_rmse": of_mean, "over_mean": rmse / of_mean}


def judge_error_rate(results: sweep.Results) -> list[falsify.Check]:
    """Check each method's exponent in N, and that it ends well under the mean's error."""
    checks = []
    for name, line in results.points.sort_values("N").groupby("method"):
        slope = results.slope(line.index, "N", "rmse")
        last = results.measure(line.index, "over_mean", lambda ratios: ratios[-1])
        checks += [
            falsify.check(f"exponent in N ({name})", slope, most=-0.8),
            judging.precondition(
                f"error over the mean's, at the last N ({name})", last, most=judging.LEARNS
            ),
        ]
    return checks


def draw_error_rate(figure: Figure, results: sweep.Results) -> None:
    """Draw each method's error against N, beside that of the mean."""
    axes, points = figure.subplots(), results.points
    trivial = points.drop_duplicates("N").assign(name="answering with the mean of V")
    falsify.plot(axes, trivial, "N", "mean_rmse", "name")
    falsify.plot(axes, points, "N", "rmse", "method")


error_rate = falsify.Claim(
    experiment=dataclasses.replace(
        synthetic.rates, trial=error_rate_trial, metrics=("rmse", "mean_rmse", "over_mean")
    ),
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
    judge=judge_error_rate,
    draw=draw_error_rate,
)


# The worst query of a fine net, chosen after the release by someone who knows the true answers.


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptiveConfig(sweep.Config):
    epsilon: float = 1.0
    delta: float = 1e-5
    N: int = 2**16
    cells: int = 4
    side: int = 12  # of the net of queries
    adaptive: bool = True
    failure_probability: float = 0.01


def prepare_adaptive(config: AdaptiveConfig) -> sweep.Setup:
    """Set up the tree, its fixed rows, and a square net of queries."""
    options = {
        key: value for key, value in vars(config).items() if key not in ("seed", "N", "side")
    }
    mechanism = attention.mechanism("tree", D=2, Dv=1, degree=3, **options)
    K = np.random.default_rng(0).random((config.N, 2), np.float32)
    line = np.linspace(0, 1, count("side", config.side))
    net = np.stack(np.meshgrid(line, line), -1).reshape(-1, 2)
    return sweep.Setup((mechanism.kernel, net, K, K[:, :1] - K[:, 1:]), mechanism.guarantee)


def adaptive_trial(
    key: jax.Array, _: None, args: tuple[Kernel, jax.Array, jax.Array, jax.Array]
) -> dict[str, jax.Array]:
    """Return the errors on the net, of the copies' median and of one copy."""
    kernel, net, K, V = args
    release, exact = kernel(key, (K, V)), exact_attention(net, K, V, 0.5)
    first = dataclasses.replace(release, nodes=release.nodes[:1], sums=release.sums[:1])
    median, one = ((attention.attend(each, net) - exact)[:, 0] for each in (release, first))
    return {"largest_error": abs(median).max(), "median": median, "one": one}


def worst_errors(results: sweep.Results) -> dict[str, np.ndarray]:
    """Return each trial's worst error, in units of one copy's standard deviation there."""
    arrays = results.arrays(results.points.index[0])
    spread = np.sqrt(np.mean(arrays["one"] ** 2, axis=0))
    return {name: np.abs(errors / spread).max(1) for name, errors in arrays.items()}


def judge_adaptive(results: sweep.Results) -> falsify.Check:
    """Check the share of releases whose worst query misses by three deviations."""
    worst = worst_errors(results)["median"]
    name, most = "share of releases with a query past the bound", results.points.failure_probability
    return falsify.check(
        name, judging.share_interval(float(np.mean(worst > 3)), len(worst)), most=most.iloc[0]
    )


def draw_adaptive(figure: Figure, results: sweep.Results) -> None:
    """Draw the tail of the worst query's error, for the median and for one copy."""
    axes, names = figure.subplots(), {"median": "the median of the copies", "one": "one copy"}
    for name, worst in worst_errors(results).items():
        axes.ecdf(worst, complementary=True, label=names[name])
    axes.plot(3, results.points.failure_probability.iloc[0], "kx", label="the bound")
    axes.set(yscale="log", xlabel="worst query's error, in one copy's standard deviations")
    axes.set_ylabel("share of releases past it")
    axes.legend(fontsize=8)


adaptive = falsify.Claim(
    experiment=sweep.Experiment(
        config=AdaptiveConfig,
        prepare=prepare_adaptive,
        trial=adaptive_trial,
        metrics=("largest_error",),
    ),
    statement="The median of independent copies keeps its error bound under adaptive queries.",
    source="arXiv 2407.14717, the adaptive structure",
    kind="ours",
    caveat="This tests our repaired tree, against a bound that we chose.",
    rule=(
        "Refuted if, in more than the failure probability of releases, the worst of 144 queries "
        "misses by three of one copy's standard deviations."
    ),
    limits=(
        "The search is exhaustive on a net in D=2; a larger D gives the adversary more room. The "
        "copies share the budget, so their median is steadier than one of them, and yet less "
        "accurate than a single structure with the whole budget."
    ),
    trials=1000,
    quick={"N": 2**15, "side": 4},
    control={"adaptive": False},
    judge=judge_adaptive,
    draw=draw_adaptive,
)
