"""Risk on the paper's synthetic prompts: the stages that its experiments share."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpjax import noisyhead, sweep
from dpjax.errors import InputError
from dpjax.experiments import noisyhead_common
from dpjax.noisyhead import Features
from dpjax.noisyhead.baselines import solve_ridge
from dpjax.noisyhead.prompts import apply
from dpjax.noisyhead.published import paper_label_bound
from dpjax.noisyhead.sampling import sample_clipped

TEST_PROMPTS = 500
DATA_KEYS = ("N", "L", "D", "tau", "lam", "context_bound")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(noisyhead_common.Config):
    N: int = 1000
    tau: float = 0.0  # the labels' noise
    context_bound: float | None = None  # where `published` clips the examples' labels


class Data(NamedTuple):
    train: Features
    clipped: Features  # the same prompts, with the examples' labels clipped
    test: Features
    reference: jax.Array  # ridge on `train`


def setup(config: Config, shared: Mapping[str, Any], paper: Mapping[str, Any]) -> sweep.Setup:
    """Derive what the config leaves open: `shared` for every method, `paper` for `published`."""
    if not 0 <= config.tau < math.inf:
        raise InputError(f"tau must be at least 0 and finite, got {config.tau}")
    given = {key: value for key, value in vars(config).items() if value is not None}
    values = {"L": math.isqrt(config.N), **shared} | given
    published = config.method == "published"
    shape = {key: values[key] for key in ("N", "L", "D")}
    options = {**(paper if published else {}), "lam": values["lam"]} | config.options()
    mechanism = noisyhead.mechanism(
        config.method, **shape, epsilon=config.epsilon, delta=config.delta, **options
    )
    bound = config.label_bound or paper_label_bound(shape["N"], shape["L"])
    if not values.setdefault("context_bound", bound) > 0:
        raise InputError(f"context_bound must be above 0, got {config.context_bound}")
    args = (mechanism.kernel, config.method)
    return sweep.Setup(args, mechanism.guarantee, values | dict(mechanism.settings))


def data(key: jax.Array, config: Any) -> Data:
    N, bounds = config.N, (math.inf, config.context_bound)
    raw, clipped = sample_clipped(key, N + TEST_PROMPTS, config.L, config.D, config.tau, bounds)
    train, test = raw.take(slice(N)), raw.take(slice(N, None))
    return Data(train, clipped.take(slice(N)), test, solve_ridge(train, config.lam))


def trial(key: jax.Array, data: Data, args: tuple[Any, str]) -> dict[str, jax.Array]:
    kernel, method = args
    train = data.clipped if method == "published" else data.train
    # Solving ridge again would only plot its rounding as an excess risk.
    gamma = data.reference if method == "ridge" else kernel(key, train).gamma
    return {
        "excess_risk": jnp.mean(apply(gamma - data.reference, data.test) ** 2),
        "test_risk": jnp.mean((apply(gamma, data.test) - data.test.target) ** 2),
    }


def risk_experiment(prepare: Callable[[Config], sweep.Setup]) -> sweep.Experiment:
    return sweep.Experiment(
        config=Config,
        prepare=prepare,
        data=data,
        data_keys=DATA_KEYS,
        trial=trial,
        metrics=("excess_risk", "test_risk"),
    )
