"""Python's arguments as settings, and a plain function as a whole experiment."""

import dataclasses
import functools
import inspect
import json
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpjax import settings
from dpjax.errors import InputError, as_path, unknown
from dpjax.io.code import PYTHON, Provided, provided
from dpjax.privacy import Family, Guarantee, Release, compose
from dpjax.privacy.family import ANY_OTHER, REQUIRED, Option, options_of
from dpjax.sweep.engine import ENGINE_KEYS
from dpjax.sweep.experiment import RUN_KEYS, Config, Experiment, Setup
from dpjax.sweep.points import definition_hash

_GROUPS = ("options", "wandb")
_PLAIN = (str, bool, numbers.Real, os.PathLike, settings.Interval, type(None))
_ALONE = ("out", "quick", "wandb.", "hydra", "launch.")  # they take one value, as text

_FRACTIONS, _COUNTS = ("epsilon", "delta"), ("N", "L", "D", "T")


def flattened(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return each setting as a list of values, under its name on the command line."""
    flat: dict[str, Any] = {}
    for key, value in arguments.items():
        if value is None and key in ("out", *_GROUPS):
            continue
        if key == "out":
            value = as_path("out", value)
        if key in _GROUPS and not isinstance(value, Mapping):
            raise InputError(f"{key} must be a dict from names to values, got {value!r}")
        flat |= {f"{key}.{k}": v for k, v in value.items()} if key in _GROUPS else {key: value}
    return {
        key: _as_text(value) if key in _ALONE or key.startswith(_ALONE[2:]) else _listed(key, value)
        for key, value in flat.items()
    }


def with_names(
    given: Mapping[str, Any], family: Family | None, methods: Iterable[str], as_is: bool
) -> tuple[dict[str, Any], dict[str, Provided]]:
    """Return the settings with a name in place of each function, and the functions by name.

    With `as_is`, a tuple, list or dict is kept by name too, and not turned into text.
    """
    passed: dict[str, Provided] = {}
    ours = family.methods if family else {}

    def named(key: str, value: Any, name: str = "") -> Any:
        if not name and isinstance(value, _PLAIN):
            return value
        if not callable(value):
            raise InputError(f"{key} takes numbers, text or functions, got {type(value).__name__}")
        if key not in methods:
            name = PYTHON + (name or name_of(value))
        elif name in ours:
            raise InputError(f"{name!r} is the name of one of our methods; choose another")
        elif not name and (name := name_of(value)) in ours:
            if inspect.unwrap(value) is inspect.unwrap(ours[name]):
                return name
            name = f"my_{name}"
        if passed.setdefault(name, Provided(value, definition_hash(value))).value is not value:
            raise InputError(f"two functions are called {name}; name them, as {key}={{'a': f}}")
        return name

    def each(key: str, values: list[Any]) -> Iterable[Any]:
        for value in values:
            if isinstance(value, Mapping) and all(map(callable, value.values())):
                yield from (named(key, function, str(name)) for name, function in value.items())
            elif as_is and isinstance(value, (Mapping, list, tuple)):
                first = passed.setdefault(repr(value), Provided(value, "")).value
                if not _have_equal_arrays(first, value):
                    raise InputError(f"two values of {key} differ, but print alike; pass indices")
                yield repr(value)
            elif isinstance(value, (Mapping, list, tuple)):  # one value, such as a table's bounds
                yield value if key.startswith("options.") else json.dumps(value)
            else:
                yield named(key, value)

    lists = {key: list(each(key, v)) for key, v in given.items() if isinstance(v, list)}
    return dict(given) | lists, passed


def _have_equal_arrays(a: object, b: object) -> bool:
    """Return whether two nested values hold the same arrays, which print only in part."""
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=False)
    return all(x is y or np.array_equal(x, y) for x, y in pairs if hasattr(x, "shape"))


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        fixed = ", ".join(f"{k}={v}" for k, v in function.keywords.items() if isinstance(v, _PLAIN))
        return name_of(function.func) + (fixed and f"({fixed})")
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _listed(key: str, value: Any) -> list[Any]:
    one = isinstance(value, (str, Path, Mapping)) or dataclasses.is_dataclass(value)
    if one or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        value = [value]
    values = [_number(v) if getattr(v, "ndim", 1) == 0 else v for v in value]
    if not values:
        raise InputError(f"{key} lists no values")
    return values


def _number(value: Any) -> object:
    """Return an array's scalar as a Python number, so that float32's 0.1 becomes 0.1."""
    value = np.asarray(value)[()]
    return float(str(value)) if isinstance(value, np.floating) else value.item()


def _as_text(value: object) -> str:
    return "null" if value is None else str(value)


def as_experiment(function: Callable[..., Any], given: Mapping[str, Any], jit: bool) -> Provided:
    """Wrap a function as an experiment.

    It is called once, to learn its metrics' names. If it returns releases, it is also called once
    at each point, to learn their guarantee. With `jit` those calls only trace it.
    """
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

    def call(key: jax.Array, point: Config) -> Mapping[str, Any]:
        values = {name: _resolved(value) for name, value in vars(point).items() if name in reads}
        values |= {k: str(v) for k, v in values.items() if isinstance(v, Path) and k in as_text}
        made = function(key, **values)
        return made if isinstance(made, Mapping) else {"value": made}

    def probe(point: Config) -> Mapping[str, Any]:
        key = jax.random.key(0, impl="threefry2x32")
        return jax.eval_shape(lambda: call(key, point)) if jit else call(key, point)

    def prepare(point: Config) -> Setup:
        guarantee = _guarantee(probe(point)) if has_releases else None
        return Setup((point, guarantee), guarantee)

    def trial(key: jax.Array, _: None, args: tuple[Config, Guarantee | None]) -> Mapping[str, Any]:
        point, stated = args
        made = call(key, point)
        if stated and _guarantee(made) != stated:
            raise InputError("all the trials of a point must return releases with one guarantee")
        return _outputs(made)

    jax.clear_caches()  # a jitted helper may have been compiled before it was edited
    first = {k: v[0].low if isinstance(v[0], settings.Interval) else v[0] for k, v in lists.items()}
    made = probe(settings.build(config, first))
    has_releases = any(isinstance(value, Release) for value in made.values())
    experiment = Experiment(
        config=config, metrics=_metrics(_outputs(made)), prepare=prepare, trial=trial, jit=jit
    )
    return Provided(experiment, definition_hash(function))


def _guarantee(made: Mapping[str, Any]) -> Guarantee | None:
    """Return the guarantee of all the releases that a function returned, if it returned any."""
    guarantees = [value.guarantee for value in made.values() if isinstance(value, Release)]
    return compose(*guarantees) if len(guarantees) > 1 else next(iter(guarantees), None)


def _outputs(made: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a trial stores. Of a release that is its value, if it is one array."""
    outputs = {name: value for name, value in made.items() if not isinstance(value, Release)}
    for name, release in made.items():
        if isinstance(release, Release) and hasattr(getattr(release, "value", None), "shape"):
            outputs[name] = release.value  # type: ignore[attr-defined]
    return outputs


def _metrics(outputs: Mapping[str, Any]) -> list[str]:
    """Return the names of the outputs that are single numbers."""
    metrics = [name for name, value in outputs.items() if not np.ndim(value)]
    if outputs.get("value", 0) is None or not metrics:
        raise InputError(
            "an experiment returns a number, or a dict with at least one number, "
            'such as {"accuracy": accuracy, "model": release}'
        )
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
