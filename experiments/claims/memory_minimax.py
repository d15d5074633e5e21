"""The error on the worst-case chain, whose first memory decides which way the path runs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from dpjax import falsify, sweep
from dpjax.errors import InputError
from dpjax.experiments.claims._arms import arm
from dpjax.experiments.memory import common
from dpjax.experiments.memory.banks import chain

_QUERIES = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.Config):
    N: int = 2**14 - 3


def prepare(config: Config) -> sweep.Setup:
    if (bank := chain(config.N, 2, config.T)) is None:
        raise InputError(
            f"a chain of {config.T} steps needs N of at least {2 ** (config.T + 1) - 3}"
        )
    setup = common.setup(config, config.N, 2, _QUERIES, default_r=1)
    return dataclasses.replace(setup, args=(setup.args, bank * setup.derived["r"]))


def trial(key: jax.Array, _: None, args: Any) -> dict[str, jax.Array]:
    error = common.measure(key, (args[1], jnp.zeros((_QUERIES, 2))), args[0])[1]["error"]
    return {"error": error, "level": error / (args[0].plan.T * args[0].plan.r) ** 2}


def judge(results: Any) -> list[falsify.Check]:
    lowest = results.measure(results.points.index, "level", lambda levels: levels.min(0))
    checks = [falsify.check("least error over T²r²", lowest, least=0.05)]
    for name, line in arm(results, "T", by="method").groupby("method"):
        slope = results.slope(line.index, "T", "error")
        checks.append(falsify.check(f"exponent in T ({name})", slope, most=2.4))
    return checks


def draw(figure: Any, results: Any) -> None:
    for axes, key in zip(figure.subplots(1, 2), ("T", "r"), strict=True):
        falsify.plot(axes, arm(results, key, by="method"), key, "error", "method")


experiment = sweep.Experiment(
    config=Config, family=common.FAMILY, prepare=prepare, trial=trial, metrics=("error", "level")
)

claim = falsify.Claim(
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
    judge=judge,
    draw=draw,
)
