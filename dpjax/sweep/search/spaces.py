"""What `tune` searches for each method: the ranges that were given, or those about its defaults."""

import math
from collections.abc import Collection
from typing import Any

from dpjax import settings
from dpjax.errors import InputError
from dpjax.privacy.options import ANY_OTHER, Option, options_of
from dpjax.settings import Interval
from dpjax.sweep.compute.sweep import check
from dpjax.sweep.define.options import PREFIX, is_option
from dpjax.sweep.define.request import Request
from dpjax.sweep.search.rounds import Cell

Space = dict[str, Interval | list[Any]]


def given_space(request: Request, named: Collection[str]) -> Space:
    """Return what to search: every interval, and every list for an option or a named key."""
    experiment, space = request.experiment, Space()
    shared = experiment.family.options if experiment.family else ()
    for key, values in (request.grid | request.vary).items():
        is_range = any(isinstance(value, Interval) for value in values)
        listed = key in request.given and (is_option(key) or key in shared or key in named)
        if is_range and (len(values) > 1 or key in ("seed", experiment.method_key)):
            raise InputError(f"{key} cannot be searched over {','.join(map(str, values))}")
        if is_range or (listed and len(values) > 1 and key not in ("seed", experiment.method_key)):
            space[key] = values[0] if is_range else values
    return space


def space_for(request: Request, cell: Cell, given: Space) -> tuple[Space, Cell | None]:
    """Return the space to search at this cell, and the candidate to try first."""
    experiment, space = request.experiment, Space()
    family, kinds = experiment.family, settings.field_types(experiment.config)
    method = cell.get(key := experiment.method_key) or settings.defaults(experiment.config).get(key)
    reads = options_of(family.method(str(method))) if family else {}
    for key, values in given.items():
        name = key.removeprefix(PREFIX)
        if not (is_option(key) or (family and key in family.options)):
            space[key] = _typed(key, values, kinds[key][0])
        elif reads.keys() & {name, ANY_OTHER}:  # as the method's own, so that the data stay put
            space[PREFIX + name] = _typed(key, values, reads[name].kind if name in reads else None)
    if space:
        return space, None
    config = next((point.config for point in check(request, [cell]).points), None)
    usual = {
        PREFIX + name: value
        for name, option in reads.items()
        if PREFIX + name not in cell and cell.get(name) is None
        if (value := _usual(option, getattr(config, name, None)))
    }
    span = {1: 100, 2: 30}.get(len(usual), 10)  # few candidates cannot cover many wide ranges
    return {k: Interval(v / span, v * span, log=True) for k, v in usual.items()}, usual


def first_of(values: Interval | list[Any]) -> Any:
    return values[0] if isinstance(values, list) else math.ceil(values.high)


def _usual(option: Option, derived: Any) -> float | None:
    """Return an option's value in use, if it is a positive real. A count may cost time."""
    value = option.default if option.has_default else derived
    is_real = option.kind is float and isinstance(value, (int, float))
    return float(value) if is_real and 0 < value < math.inf else None


def _typed(key: str, values: Interval | list[Any], kind: type | None) -> Interval | list[Any]:
    if isinstance(values, list):
        return [v if kind is None else settings.coerce(key, v, kind, True) for v in values]
    if kind not in (int, float, None):
        raise InputError(f"{key} is not a number; list its values, as in {key}=a,b")
    if kind is int or values.whole:
        ends = math.ceil(values.low), math.floor(values.high)
        return Interval(*ends, values.log, whole=True).checked(key)
    return values


def describe_space(space: Space) -> str:
    """Describe the ranges in words."""

    def one(values: Interval | list[Any]) -> str:
        if isinstance(values, list):
            return "one of " + ", ".join(map(str, values))
        scale = " (log)" if values.log else ""
        return f"from {values.low:.3g} to {values.high:.3g}{scale}"

    return "; ".join(f"{key.removeprefix(PREFIX)} {one(values)}" for key, values in space.items())
