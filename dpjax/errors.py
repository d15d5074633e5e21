"""The error for bad input, and the checks that raise it."""

import difflib
import math
import numbers
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class InputError(ValueError):
    """An argument, setting or file is wrong. The command line prints it and exits with 2."""


def unknown(kind: str, name: str, known: Iterable[str], where: str = "") -> InputError:
    """Return the error for a misspelt name, with the nearest known one."""
    by_case = {option.casefold(): option for option in known}
    nearest = difflib.get_close_matches(str(name).casefold(), by_case, n=1)
    if nearest:
        hint = f"did you mean {by_case[nearest[0]]!r}?"
    else:
        options = list(by_case.values())
        hint = "choose from " + ", ".join(options[:30]) + (", ..." if options[30:] else "")
    return InputError(f"{where + ': ' if where else ''}unknown {kind} {name!r}; {hint}")


def as_path(name: str, value: object) -> Path:
    """Return `value` as a path, with a leading ~ expanded."""
    text = os.fspath(value) if isinstance(value, (str, os.PathLike)) else None
    if not isinstance(text, str):
        raise InputError(f"{name} must be text or a Path, got {type(value).__name__}")
    if "\0" in text:
        raise InputError(f"{name} cannot hold a null character")
    return Path(os.path.expanduser(text))  # noqa: PTH111  (Path's own fails on an unknown ~user)


def check_type(name: str, value: object, kind: type, source: str) -> None:
    """Refuse a value that is not of `kind`. `source` is the function that makes one."""
    if not isinstance(value, kind):
        raise InputError(f"{name} must come from {source}, got {type(value).__name__}")


def real(name: str, value: Any) -> float:
    """Return `value` as a host float."""
    try:
        if not isinstance(value, (str, bool)):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"{name} must be a plain number (under jit, a static argument), got {type(value).__name__}"
    )


def positive(name: str, value: Any, *, allow_inf: bool = False) -> float:
    """Return `value` as a float above zero. NaN is refused."""
    number = real(name, value)
    if not (number > 0 and (allow_inf or math.isfinite(number))):
        raise InputError(f"{name} must be above 0{'' if allow_inf else ' and finite'}, got {value}")
    return number


def fraction(name: str, value: Any) -> float:
    """Return `value` as a float between 0 and 1."""
    if not 0 < (number := real(name, value)) < 1:
        raise InputError(f"{name} must be between 0 and 1, both excluded, got {value}")
    return number


def count(name: str, value: Any, *, least: int = 1) -> int:
    """Return `value` as a whole number of at least `least`."""
    whole = isinstance(value, numbers.Integral) or real(name, value).is_integer()
    if isinstance(value, bool) or not whole or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, got {value}")
    return int(value)
