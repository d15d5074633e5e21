"""How far Φ jumps when a query steps over the edge of one memory's gate."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from dpjax import falsify, memory, sweep
from dpjax.errors import InputError
from dpjax.experiments.memory.common import FAMILY
from dpjax.privacy.mechanism import traceable


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config):
    method: str = "clean"
    N: int = 8
    D: int = 2
    r: float = 1.0
    move: float = 1e-5  # in units of r
    options: str | None = None


def prepare(config: Config) -> sweep.Setup:
    """The claim is about the map itself, so the method is asked for no noise."""
    if not 1e-6 <= config.move < 1:
        raise InputError(f"move must be from 1e-6 to 1, got {config.move}")
    problem = memory.Problem(
        N=config.N, D=config.D, M=2, r=config.r, T=1, epsilon=math.inf, delta=0.5
    )
    built = sweep.mechanism_for(FAMILY, config, problem)
    return sweep.Setup((traceable(built), config.r, config.move))


def trial(key: jax.Array, bank: jax.Array, args: Any) -> dict[str, jax.Array]:
    """The first memory is put on the edge, and the query moves towards it."""
    (kernel, r, move), direction = args, bank[0] / jnp.linalg.norm(bank[0])
    queries = jnp.array([[-0.5], [0.5]]) * move * direction
    before, after = kernel(key, (r * bank.at[0].set(direction), r * queries)).answers
    return {"jump": jnp.linalg.norm(after - before) / r}


def judge(results: Any) -> falsify.Check:
    row = results.points.sort_values("move").iloc[0]
    jump = (row.jump, row.jump_low, row.jump_high)
    return falsify.check(f"jump over r, for a move of {row.move:g}·r", jump, least=0.1)


experiment = sweep.Experiment(
    config=Config,
    family=FAMILY,
    prepare=prepare,
    data=lambda key, config: jax.random.normal(key, (config.N, config.D)),
    data_keys=("N", "D"),
    trial=trial,
    metrics=("jump",),
)

claim = falsify.Claim(
    statement="An arbitrarily small move of the state can shift Φ by order r.",
    source="arXiv 2610.11218, the instability at the gate's edge",
    kind="published",
    rule="Supported if the smallest move still shifts Φ by r/10, on average over banks.",
    limits=(
        "The jump is about r/m for a gate of m memories, so it is of order r in sparse gates only."
    ),
    trials=400,
    grid={"move": [1e-5, 1e-4, 1e-3, 1e-2, 1e-1]},
    control={"method": "mean"},
    judge=judge,
    draw=lambda figure, results: falsify.plot(
        figure.subplots(), results.points, "move", "jump", yscale="linear", ylim=(0, None)
    ),
)
