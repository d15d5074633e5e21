"""`key=value` arguments and YAML values, as the types that a config's fields declare."""

import dataclasses
import fractions
import functools
import json
import math
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from dpjax.errors import InputError, as_path, unknown
from dpjax.limits import check_yaml

_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    Path: "a path",
}


@dataclasses.dataclass(frozen=True)
class Interval:
    """A key's range, for a search. On the command line it is Hydra's `interval(low,high)`."""

    low: float
    high: float
    log: bool = False
    whole: bool = False

    def checked(self, key: str) -> "Interval":
        """Return the range, unless it is empty, infinite or unfit for its scale."""
        if not (0 if self.log else -math.inf) < self.low < self.high < math.inf:
            needs = "finite, with low < high" + (", and above 0" if self.log else "")
            raise InputError(f"the range of {key} must be {needs}, got {self.low} to {self.high}")
        return self

    def __str__(self) -> str:
        text = f"interval({self.low:g},{self.high:g})"
        text = f"int({text})" if self.whole else text
        return f"tag(log,{text})" if self.log else text


def field_types(config: type) -> dict[str, tuple[type, bool]]:
    """Return each field's type, and whether it may be None."""
    return dict(_field_types(config))


@functools.cache
def _field_types(config: type) -> dict[str, tuple[type, bool]]:
    hints, found = typing.get_type_hints(config), {}
    for field in dataclasses.fields(config):
        hint = hints[field.name]
        union = typing.get_origin(hint) in (types.UnionType, typing.Union)
        options = set(typing.get_args(hint)) if union else {hint}
        kinds = options - {type(None)}
        if len(kinds) != 1 or not kinds <= _KINDS.keys():
            raise InputError(
                f"{config.__name__}.{field.name} must be int, float, bool, str or Path, "
                f"with or without None, not {hint}"
            )
        found[field.name] = (kinds.pop(), type(None) in options)
    return found


def split_arguments(arguments: Iterable[str]) -> dict[str, str]:
    """Return `key=value` words by key. Only Hydra's own keys keep a leading `+`."""
    pairs: dict[str, str] = {}
    for argument in arguments:
        typed, equals, text = argument.partition("=")
        key = typed.lstrip("+")
        if not equals or not key:
            raise InputError(f"expected key=value, with no spaces in a list, got {argument!r}")
        if key in {known.lstrip("+") for known in pairs}:
            raise InputError(f"{key} is given twice; to sweep it, write {key}=A,B")
        pairs[typed if key.startswith(("hydra.", "hydra/")) else key] = text
    return pairs


def structure(key: str, text: str | None) -> Any:
    """Return a list or mapping that is written in YAML or JSON, with every scalar as text."""
    if text is None or not text.startswith(("[", "{")):
        return text
    check_yaml(key, text)
    try:
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        raise InputError(f"cannot read {key}={text}; write [a, b] or {{a: [0, 1]}}") from None


def names(key: str, text: str | None) -> list[str] | None:
    """Return the names in a setting that is one name, or a list of them."""
    value = structure(key, text)
    listed = [value] if isinstance(value, str) else value
    if value is not None and not (
        isinstance(listed, list) and all(isinstance(x, str) for x in listed)
    ):
        raise InputError(f"{key} must be a list such as [x, y], got {text}")
    return listed


def coerce(key: str, value: Any, kind: type, optional: bool = False) -> Any:
    """Return `value` as `kind`: 1e5 may be a count, and "1/1000" or "inf" a number."""
    if value is None and optional:
        return None
    if type(value) is kind is int and abs(value) < 2**63:
        return value
    if isinstance(value, Interval):
        raise InputError(f"{key}={value} is a range to search, for dpjax tune or dpjax solve")
    try:
        if kind is bool and str(value).lower() in ("true", "false"):
            return str(value).lower() == "true"
        if kind is str and isinstance(value, (list, dict)):
            return json.dumps(value, ensure_ascii=False)
        if kind in (str, Path) and value not in (None, ""):
            return str(value) if kind is str else as_path(key, value)
        if kind is float and not isinstance(value, bool):
            return float(fractions.Fraction(value) if "/" in str(value) else value) + 0.0
        if kind is int and (number := fractions.Fraction(str(value))).denominator == 1:
            if abs(number) >= 2**63:
                raise InputError(f"{key} must be below 2^63, got {value}")
            return int(number)
    except InputError:
        raise
    except (TypeError, ValueError, ArithmeticError):
        pass
    raise InputError(f"{key} must be {_KINDS[kind]}, got {value!r}")


def build(config: type, values: Mapping[str, Any]) -> Any:
    """Return an instance of the dataclass `config`, with each value of its field's type."""
    kinds = field_types(config)
    for key in values:
        if key not in kinds:
            raise unknown("key", key, kinds)
    complete = defaults(config) | dict(values)
    if missing := [key for key in kinds if key not in complete]:
        raise InputError("missing " + " ".join(f"{key}=..." for key in missing))
    return config(**{key: coerce(key, complete[key], *kinds[key]) for key in kinds})


def defaults(config: type) -> dict[str, Any]:
    """Return the default of each field that has one."""
    fields = dataclasses.fields(config)
    return {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}


def plain(config: Any) -> dict[str, Any]:
    """Return a config's values as JSON holds them."""
    return {k: str(v) if isinstance(v, Path) else v for k, v in vars(config).items()}
