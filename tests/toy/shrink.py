"""Estimating a mean of 1 through noise, by methods that shrink what they see."""

import dataclasses
import os
import signal
from pathlib import Path

import jax
import numpy as np

from dpjax import privacy, sweep


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config):
    method: str = "plain"
    options: str | None = None
    epsilon: float = 1.0
    noise: float = 2.0


def plain(problem):
    return privacy.Mechanism(lambda key, seen: seen, None)


def scaled(problem, *, factor: float = 1.0):
    return privacy.Mechanism(lambda key, seen: factor * seen, None)


def divided(problem, *, divisor: float = 50.0):
    return privacy.Mechanism(lambda key, seen: seen / divisor, None)


METHODS = {method.__name__: method for method in (plain, scaled, divided)}
FAMILY = privacy.Family(name="shrink", problem=Config, methods=METHODS, neighbours=dict)
CALLS = []


def prepare(config):
    mechanism = sweep.mechanism_for(FAMILY, config, config)
    return sweep.Setup((mechanism.kernel, config.noise), mechanism.guarantee)


def trial(key, _, args):
    CALLS.append(1)
    if len(CALLS) == int(os.environ.get("KILL_AT", "0")):
        os.kill(os.getpid(), signal.SIGKILL)
    with Path("calls").open("a") as file:
        file.write(".")
    kernel, noise = args
    seen = 1 + noise * np.random.default_rng(np.asarray(jax.random.key_data(key))).normal()
    return {"error": (kernel(key, seen) - 1) ** 2, "seen": seen}


experiment = sweep.Experiment(
    config=Config, family=FAMILY, prepare=prepare, trial=trial, metrics=("error", "seen"), jit=False
)
