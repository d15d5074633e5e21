"""The worst query of a fine net, chosen after the release by someone who knows the true answers."""

import dataclasses
from typing import Any

import jax
import numpy as np

from dpjax import attention, falsify, sweep
from dpjax.attention.exact import exact_attention
from dpjax.errors import count
from dpjax.experiments.claims._shares import share_interval


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config):
    epsilon: float = 1.0
    delta: float = 1e-5
    N: int = 2**16
    cells: int = 4
    side: int = 12  # of the net of queries
    adaptive: bool = True
    failure_probability: float = 0.01


def prepare(config: Config) -> sweep.Setup:
    options = {
        key: value for key, value in vars(config).items() if key not in ("seed", "N", "side")
    }
    mechanism = attention.mechanism("tree", D=2, Dv=1, degree=3, **options)
    K = np.random.default_rng(0).random((config.N, 2), np.float32)
    line = np.linspace(0, 1, count("side", config.side))
    net = np.stack(np.meshgrid(line, line), -1).reshape(-1, 2)
    return sweep.Setup((mechanism.kernel, net, K, K[:, :1] - K[:, 1:]), mechanism.guarantee)


def trial(key: jax.Array, _: None, args: Any) -> dict[str, jax.Array]:
    kernel, net, K, V = args
    release, exact = kernel(key, (K, V)), exact_attention(net, K, V, 0.5)
    first = dataclasses.replace(release, nodes=release.nodes[:1], sums=release.sums[:1])
    median, one = ((attention.attend(each, net) - exact)[:, 0] for each in (release, first))
    return {"largest_error": abs(median).max(), "median": median, "one": one}


def worst_errors(results: Any) -> dict[str, np.ndarray]:
    """Each trial's, in units of one copy's root mean square error at that query."""
    arrays = results.arrays(results.points.index[0])
    spread = np.sqrt(np.mean(arrays["one"] ** 2, axis=0))
    return {name: np.abs(errors / spread).max(1) for name, errors in arrays.items()}


def judge(results: Any) -> falsify.Check:
    worst = worst_errors(results)["median"]
    name, most = "share of releases with a query past the bound", results.points.failure_probability
    return falsify.check(
        name, share_interval(float(np.mean(worst > 3)), len(worst)), most=most.iloc[0]
    )


def draw(figure: Any, results: Any) -> None:
    axes, names = figure.subplots(), {"median": "the median of the copies", "one": "one copy"}
    for name, worst in worst_errors(results).items():
        axes.ecdf(worst, complementary=True, label=names[name])
    axes.plot(3, results.points.failure_probability.iloc[0], "kx", label="the bound")
    axes.set(yscale="log", xlabel="worst query's error, in one copy's standard deviations")
    axes.set_ylabel("share of releases past it")
    axes.legend(fontsize=8)


experiment = sweep.Experiment(
    config=Config, prepare=prepare, trial=trial, metrics=("largest_error",)
)

claim = falsify.Claim(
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
    judge=judge,
    draw=draw,
)
