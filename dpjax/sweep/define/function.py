"""A plain function as a whole experiment: it takes the keys, and returns the metrics."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpjax import settings
from dpjax.errors import InputError, unknown
from dpjax.files.code import PYTHON, Provided, provided
from dpjax.privacy.options import ANY_OTHER, REQUIRED, Option, options_of
from dpjax.sweep.define.engine import ENGINE_KEYS
from dpjax.sweep.define.experiment import RUN_KEYS, Config, Experiment
from dpjax.sweep.define.fingerprint import definition_hash

_FRACTIONS, _COUNTS = ("epsilon", "delta"), ("N", "L", "D", "T")


def as_experiment(function: Callable[..., Any], given: Mapping[str, Any], jit: bool) -> Provided:
    """Wrap a function as an experiment. It is called once, to learn its metrics' names."""
    parameters = inspect.signature(function).parameters
    if not next(iter(parameters), "").endswith(("key", "rng")):
        raise InputError("an experiment's first argument is its random key: def f(key, N=100)")
    reads = {name: each for name, each in options_of(function).items() if name != ANY_OTHER}
    lists = {k: v for k, v in given.items() if isinstance(v, list) and k not in RUN_KEYS}
    for name in lists:
        if name not in reads and name != "seed":
            raise unknown("key", name, [*reads, "seed", *RUN_KEYS, *ENGINE_KEYS])
    fields: list[Any] = []
    for name, option in reads.items():
        kind = _kind(name, option, parameters[name].annotation, lists.get(name, []))
        if option.default is REQUIRED:
            fields.append((name, kind | None))
        elif name in lists or isinstance(option.default, (int, float, str, Path, type(None))):
            usual = None if callable(option.default) else option.default
            fields.append((name, kind | None, dataclasses.field(default=usual)))
    config = dataclasses.make_dataclass(
        "Config", fields, bases=(Config,), frozen=True, kw_only=True
    )

    as_text = {k for k, o in reads.items() if isinstance(lists.get(k, [o.default])[0], str)}
    as_text -= {k for k in reads if parameters[k].annotation in (Path, "Path")}

    def trial(key: jax.Array, _: None, point: Config) -> Mapping[str, Any]:
        values = {name: _resolved(value) for name, value in vars(point).items() if name in reads}
        values |= {k: str(v) for k, v in values.items() if isinstance(v, Path) and k in as_text}
        made = function(key, **values)
        return made if isinstance(made, Mapping) else {"value": made}

    first = {k: v[0].low if isinstance(v[0], settings.Interval) else v[0] for k, v in lists.items()}
    metrics = _metrics(trial, settings.build(config, first), jit)
    experiment = Experiment(config=config, metrics=metrics, trial=trial, jit=jit)
    return Provided(experiment, definition_hash(function))


def _metrics(trial: Callable[..., Mapping[str, Any]], point: Config, jit: bool) -> list[str]:
    jax.clear_caches()  # a jitted helper may have been compiled before it was edited
    key = jax.random.key(0, impl="threefry2x32")
    made = jax.eval_shape(lambda: trial(key, None, point)) if jit else trial(key, None, point)
    if made.get("value", 0) is None or not (metrics := [k for k in made if not np.ndim(made[k])]):
        raise InputError("an experiment returns a number, or a dict with at least one number")
    return metrics


def _resolved(value: object) -> object:
    passed = provided(value) if isinstance(value, str) else None
    return passed.value if passed else value


def _kind(name: str, option: Option, annotation: object, given: list[Any]) -> type:
    if annotation in (Path, "Path"):
        return Path
    values = [v for v in (option.default, *given) if v is not None and v is not REQUIRED]
    if any(isinstance(v, str) and (v.startswith(PYTHON) or provided(v)) for v in values):
        return str
    used = [value for value in given or values if value is not None]
    if used and all(isinstance(v, Path) or _is_file(v) for v in used):
        return Path  # an input file, whose contents count
    if option.kind:
        return option.kind
    for kind in (Path, str, bool):
        if any(isinstance(value, kind) for value in values):
            return kind
    ends = [
        e for v in values for e in ((v.low, v.high) if isinstance(v, settings.Interval) else [v])
    ]
    whole = name in _COUNTS and all(float(end).is_integer() for end in ends)
    whole |= all(isinstance(end, int) for end in ends)
    return int if whole and name not in _FRACTIONS else float


def _is_file(value: object) -> bool:
    return isinstance(value, str) and os.path.isfile(value)  # noqa: PTH113, which raises on long text
