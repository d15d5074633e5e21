"""A private mean: its squared error is the noise's variance, in closed form."""

import dataclasses
import time
from pathlib import Path

import jax
import jax.numpy as jnp
from toy_helper import centre

from dpjax import privacy, sweep


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config):
    method: str = "gaussian"
    epsilon: float = 1.0
    delta: float = 1e-5
    N: int = 100
    L: int | None = None
    shift: Path | None = None
    label: str | None = None


def prepare(config):
    if config.method == "unprepared":
        raise RuntimeError("no setup")
    std, guarantee = privacy.calibrate(1 / config.N, config.epsilon, config.delta, unit="row")
    if config.method == "exact":
        std, guarantee = 0.0, None
    return sweep.Setup((std, config.method), guarantee, {"L": config.L or config.N // 10})


def load(config):
    return float(config.shift.read_text()) if config.shift else 0.0


def data(key, config, shift):
    return shift + jax.random.uniform(key, (config.N,))


def hold_halfway():
    while Path("hold").exists() and list(Path("out").glob("points/*.parquet")):
        time.sleep(0.05)


def trial(key, values, args):
    std, method = args
    if method.startswith("broken"):
        raise RuntimeError(f"{method} on purpose")
    if Path("hold").exists():
        jax.debug.callback(hold_halfway)
    noisy = centre(values) + std * jax.random.normal(key)  # quicker to compile than private noise
    outputs = {"mean": centre(values), "head": jnp.sort(values)[:3]}
    return outputs if method == "exact" else outputs | {"error": (noisy - centre(values)) ** 2}


def summary(results):
    least = results.arrays(results.points.index[0])["head"][:, 0].min()
    counts = results.rows().groupby("method").size().rename("rows")
    return {"Least value": f"it is {least:.6f}", "Rows": counts}


experiment = sweep.Experiment(
    config=Config,
    prepare=prepare,
    load=load,
    data=data,
    data_keys=("N", "shift"),
    trial=trial,
    metrics=("error", "mean"),
    summary=summary,
)
