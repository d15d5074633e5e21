"""The values that one `key=value` argument lists, in Hydra's syntax."""

import fractions
import math
import os
import re
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, QuotedString, RangeSweep
from hydra.errors import HydraException

from dpjax.errors import InputError, unknown
from dpjax.settings import Interval

_MOST_VALUES = 1_000_000
_RANGE = re.compile(r"\brange\s*\([^()]*\)")


def parse_values(key: str, text: str | list[Any], kind: type) -> list[Any]:
    """Return the values that `text` lists in Hydra's syntax, such as `1,2` or `range(1,9,2)`."""
    if isinstance(text, list):  # from Python
        return text
    textual = kind in (str, Path)
    is_call = re.fullmatch(r"(choice|range|sort|shuffle|tag)\(.*\)", text)
    if textual and (
        ("," not in text and not text.startswith(("'", '"')) and not is_call)
        or text.startswith(("[", "{"))
        or (key in ("task", "target") and re.fullmatch(r"[^,'\"]+(, [^,]+)+", text))  # size, cm
        or (kind is Path and os.path.lexists(text))
    ):
        return [None if text == "null" else text]
    if textual and not set(text) & set("'\"("):  # Hydra would read 007 as 7, and refuse é
        return [None if part == "null" else part.strip() for part in text.split(",")]
    if textual and (plain := re.fullmatch(r"choice\(([^'\"()]+)\)", text)):
        return parse_values(key, ",".join(map(str.strip, plain[1].split(","))), kind)

    def as_choice(inner: re.Match[str]) -> str:
        return f"choice({','.join(map(str, _range(key, inner[0])))})"

    try:
        if _RANGE.fullmatch(text):
            return _range(key, text)
        listed = text if set(text) & set("'\"") else _RANGE.sub(as_choice, text)
        override = OverridesParser.create().parse_override(f"value={listed}")
        values = [override.value()]
        if isinstance(values[0], IntervalSweep):
            span: Any = values[0]
            if strange := span.tags - {"log"}:
                raise unknown("tag", strange.pop(), ["log"], key)
            whole = text.startswith("int(") or "(int(" in text.replace(" ", "")
            return [Interval(span.start, span.end, "log" in span.tags, whole).checked(key)]
        if override.is_sweep_override():
            values = list(override.sweep_iterator())
    except RecursionError:
        raise InputError(f"{key} is nested too deeply") from None
    except InputError:
        raise
    except (HydraException, ZeroDivisionError, ValueError):  # a step of 0, or an end at inf
        example = f"{key}=\"'a, b'\"" if textual else f"{key}=1,2 or range(1,9,2)"
        raise InputError(f"cannot read {key}={text}; write, for example, {example}") from None
    if not values:
        raise InputError(f"{key}={text} lists no values")
    return [value.text if isinstance(value, QuotedString) else value for value in values]


def _range(key: str, text: str) -> list[float]:
    """List `range(…)` in exact decimals. Hydra's own adds up rounding errors."""
    span = OverridesParser.create().parse_override(f"value={text}").value()
    assert isinstance(span, RangeSweep)
    ends = (span.start, span.stop, span.step)
    first, last, gap = (fractions.Fraction(str(each)) for each in ends)
    if not 0 < (size := math.ceil((last - first) / gap)) < _MOST_VALUES:
        raise InputError(f"{key}={text} lists {'too many' if size > 0 else 'no'} values")
    kind = int if all(isinstance(each, int) for each in ends) else float
    return [kind(first + gap * i) for i in range(size)]
