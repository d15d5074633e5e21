"""The values in a JSON or JSON Lines file."""

import json
import re
from typing import Any

from dpjax.errors import InputError
from dpjax.io.content import reading

_VALUE = re.compile(r"\S")


def json_values(source: str, text: str, *, blanks: bool = False) -> list[Any]:
    """Return each value. With `blanks`, an empty line between two of them gives None."""
    decoder, at = json.JSONDecoder(strict=False), 0
    values: list[Any] = []
    with reading(source, "JSON"):
        while start := _VALUE.search(text, at):
            breaks = text.count("\n", at, start.start())
            try:
                if values and not breaks:
                    raise json.JSONDecodeError("Extra data", text, start.start())
                value, at = decoder.raw_decode(text, start.start())
            except json.JSONDecodeError as error:
                raise InputError(
                    f"{source}, line {error.lineno}, is not JSON: {error.msg}"
                ) from None
            if blanks and values:
                values += [None] * (breaks - 1)
            values.append(value)
    return values
