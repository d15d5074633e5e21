"""`key=value` arguments that name one method, with one value for each key."""

from collections.abc import Mapping
from typing import Any

from dpjax import settings
from dpjax.errors import InputError, unknown
from dpjax.overrides import parse_values
from dpjax.privacy import Family
from dpjax.sweep.grid import PREFIX, is_option, parse_option, settler


def read_point(family: Family, kind: type, given: Mapping[str, str], why_one: str) -> Any:
    """Return the settings as an instance of `kind`, a dataclass with `method` and `options`."""
    kinds, usual = settings.field_types(kind), settings.defaults(kind)
    values: dict[str, Any] = {}
    del kinds["options"]
    # `lam=` is short for `options.lam=`.
    short = given.keys() & set(family.options) - kinds.keys()
    if twice := [key for key in short if PREFIX + key in given]:
        raise InputError(f"give {twice[0]} or {PREFIX}{twice[0]}, not both")
    given = {PREFIX + key if key in short else key: text for key, text in given.items()}
    for key, text in sorted(given.items(), key=lambda pair: is_option(pair[0])):
        if is_option(key):
            listed = parse_option(family, [(usual | values)["method"]], key, text)
        elif key in kinds:
            listed = [text] if key == "out" else parse_values(key, text, kinds[key][0])
        else:
            raise unknown("key", key, [*kinds, *family.options, "options.NAME"])
        if listed[1:]:
            hint = f"; for a list, write [{text}]" if key in kinds and kinds[key][0] is str else ""
            raise InputError(f"{why_one}, so {key} takes one value, got {text}{hint}")
        values[key] = listed[0]
    return settings.build(kind, settler(family, "method", usual)(values))
