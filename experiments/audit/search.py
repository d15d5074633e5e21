"""What a search finds in mechanisms whose verdict is known, from one ordinary input of each."""

import dataclasses
import functools
import importlib.util
import time
from typing import Any

import jax
from jax.tree_util import Partial

from dpjax import audit, sweep
from dpjax.errors import InputError, count, positive, unknown
from dpjax.experiments.audit.mechanisms import KNOWN, LIBRARIES

_ALL = KNOWN | LIBRARIES


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config):
    mechanism: str = "SVT4"
    epsilon: float = 0.1
    calls: float = 1e7  # of the mechanism, on both sides of all pairs
    seconds: float = 600.0
    stop_early: bool = True
    last_bits: bool = False  # the papers' verdicts are about real numbers
    workers: int | None = None


def prepare(config: Config) -> sweep.Setup:
    """Check the settings, and that the mechanism's library is installed."""
    if config.mechanism not in _ALL:
        raise unknown("mechanism", config.mechanism, _ALL)
    library = config.mechanism.partition(".")[0]
    if config.mechanism in LIBRARIES and not importlib.util.find_spec(library):
        raise InputError(f"{config.mechanism} needs the package {library}, which is not installed")
    positive("epsilon", config.epsilon)
    positive("seconds", config.seconds)
    count("calls", config.calls, least=2)
    count("workers", config.workers or 0, least=0)
    return sweep.Setup(config)


def trial(key: jax.Array, _: None, config: Config) -> dict[str, float]:
    """Search once, and return the verdict, the bound and what the search took."""
    known, start = _ALL[config.mechanism], time.monotonic()
    bind: Any = Partial if config.mechanism in KNOWN else functools.partial
    found = audit.search(
        bind(known.function, config.epsilon),
        known.example,
        adjacency=known.adjacency,
        bounds=known.bounds,
        epsilon=config.epsilon,
        seconds=config.seconds,
        runs=int(config.calls) // 2,
        last_bits=config.last_bits,
        stop_early=config.stop_early,
        workers=config.workers,
        seed=int(jax.random.key_data(key)[0]),
        from_inside=False,
        out=None,
    )
    return {
        "violated": found.violated,
        "right": found.verdict == ("no violation found" if known.is_private else "violated"),
        "lower_bound": found.lower_bound,
        "calls_used": 2 * found.runs,
        "seconds_used": time.monotonic() - start,
    }


experiment = sweep.Experiment(
    config=Config,
    prepare=prepare,
    trial=trial,
    metrics=("violated", "right", "lower_bound", "calls_used", "seconds_used"),
    jit=False,
)
