"""`options.NAME=` settings: each point keeps those that its method reads."""

import functools
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from dpjax import settings
from dpjax.privacy import Family
from dpjax.privacy.family import ANY_OTHER, Option, options_of

PREFIX = "options."
_ANY = Option(None, None, "")


def is_option(key: str) -> bool:
    return key.startswith(PREFIX)


def parse_option(family: Family, methods: Iterable[str], key: str, text: Any) -> list[Any]:
    """Return the values that `text` lists. Each method gives them its own type later."""
    name, methods = key.removeprefix(PREFIX), list(methods)
    family.check_option(name, methods)
    declared = (options_of(family.method(method)) for method in methods)
    kinds = {own.get(name, _ANY).kind for own in declared if own.keys() & {name, ANY_OTHER}}
    return settings.parse_values(key, text, str if kinds == {str} else float)


def settler(
    family: Family, method_key: str, usual: Mapping[str, Any]
) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Return a function from a grid's values to a config's, whose `options` is JSON."""
    reads_of = functools.cache(lambda method: options_of(family.method(method)))

    def settle(values: Mapping[str, Any]) -> dict[str, Any]:
        plain = {key: value for key, value in values.items() if not is_option(key)}
        if (method := plain.get(method_key, usual.get(method_key))) is None:
            return plain
        reads = reads_of(method := str(method))
        own = {} if method in family.methods else _stated(reads, plain, family.options)
        for key in filter(is_option, values):
            name = key.removeprefix(PREFIX)
            if reads.keys() & {name, ANY_OTHER}:
                own[name] = values[key]
        typed = {name: _typed(name, value, reads.get(name, _ANY)) for name, value in own.items()}
        # One of ours derives what it is not given, so None there is the same point as no option.
        kept = {k: v for k, v in typed.items() if v is not None or reads.get(k, _ANY).has_default}
        return plain | {"options": json.dumps(kept, sort_keys=True) if kept else None}

    return settle


def _stated(
    reads: Mapping[str, Option], given: Mapping[str, Any], shared: Collection[str]
) -> dict[str, Any]:
    """Return a user's defaults, for the rows. A key of the grid with the same name comes first."""
    stated = {k: o.default for k, o in reads.items() if type(o.default) in (bool, int, float, str)}
    for name in stated.keys() & given.keys() & set(shared):
        if given[name] is not None and reads[name].suits(given[name]):
            stated[name] = given[name]
    return stated


def _typed(name: str, value: Any, option: Option) -> Any:
    kind = option.kind
    if kind is None and type(option.default) is int and isinstance(value, float):
        return int(value) if value.is_integer() else value
    return value if kind is None else settings.coerce(PREFIX + name, value, kind, optional=True)
