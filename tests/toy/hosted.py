"""Plain Python trials that can be slowed, or made to interrupt themselves."""

import dataclasses
import os
import signal
import time

import jax
import numpy as np
from matplotlib.figure import Figure

from dpjax import sweep

CALLS = []


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config):
    N: int = 1
    scale: float = 1.0


def data(key, config):
    CALLS.append("data")
    return np.random.default_rng(np.asarray(jax.random.key_data(key))).normal(size=config.N)


def trial(key, values, config):
    CALLS.append("trial")
    if CALLS.count("trial") == int(os.environ.get("INTERRUPT_AT", "0")):
        signal.raise_signal(signal.SIGINT)
    if config.scale * config.N == -1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(float(os.environ.get("TRIAL_SECONDS", "0")))
    pid = os.getpid() if "RECORD_PID" in os.environ else 0
    return {"total": config.scale * values.sum(), "pid": pid, "values": values}


def summary(results):
    figure = Figure()
    figure.add_subplot().hist(results.rows()["total"])
    return {"../Totals": figure}


experiment = sweep.Experiment(
    config=Config,
    data=data,
    data_keys=("N",),
    trial=trial,
    metrics=("total", "pid"),
    summary=summary,
    jit=False,
    array_trials=3,
)
