"""Python's arguments as settings. A function among them gets a name and a hash."""

import dataclasses
import functools
import inspect
import json
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dpjax import settings
from dpjax.errors import InputError
from dpjax.files.code import PYTHON, Provided
from dpjax.privacy import Family
from dpjax.sweep.define.fingerprint import definition_hash

_GROUPS = ("options", "wandb")
_PLAIN = (str, bool, numbers.Real, os.PathLike, settings.Interval, type(None))
_ALONE = ("out", "quick", "wandb.", "hydra", "launch.")  # they take one value, as text


def flattened(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return each setting as a list of values, under its name on the command line."""
    flat: dict[str, Any] = {}
    for key, value in arguments.items():
        if value is None and key in ("out", *_GROUPS):
            continue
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
                passed[repr(value)] = Provided(value, definition_hash(value))
                yield repr(value)
            elif isinstance(value, (Mapping, list, tuple)):  # one value, such as a table's bounds
                yield value if key.startswith("options.") else json.dumps(value)
            else:
                yield named(key, value)

    lists = {key: list(each(key, v)) for key, v in given.items() if isinstance(v, list)}
    return dict(given) | lists, passed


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
