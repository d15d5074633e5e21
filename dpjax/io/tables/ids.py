"""The column that says whose each row is. A person under two spellings would be two units."""

import logging
import re
from collections.abc import Collection, Sequence

import numpy as np

from dpjax.errors import InputError, unknown
from dpjax.io.tables.table import Table, label, labels

log = logging.getLogger("dpjax")

_KINDS = ("text", "number")


def read_ids(table: Table, name: str, ids: str | None, guess: bool) -> tuple[list[str], np.ndarray]:
    """Return the id that each spelling in a column stands for, and each row's index in them.

    `ids` is "number" if 007 is 7, and "text" if not. Without it, a release refuses such a pair.
    """
    if ids is not None and ids not in _KINDS:
        raise unknown("kind of ids", ids, _KINDS)
    position = table.find(name)
    spellings, index = labels(table.columns[position])
    found = [_unpadded(label(x)) if ids == "number" else label(x) for x in spellings]
    first: dict[str, str] = {}
    for number, each in enumerate(found if ids is None else ()):
        if (other := first.setdefault(_unpadded(each), each)) != each:
            problem = f"may be the same as {other!r}; say ids=number if it is, and else ids=text"
            error = table.bad_cell(int(np.argmax(index == number)), position, problem)
            if not guess:
                raise error
            log.warning("%s. For now they are two tasks", error)
            break
    return found, index


def as_held(found: Sequence[str], held: Collection[str], ids: str | None) -> list[str]:
    """Return ids from `read_ids` as a store spells them, so that no one gets a second account."""
    plain = label if ids == "text" else lambda name: _unpadded(label(name))
    spellings = {plain(name): name for name in held}
    known = [name if name in held else spellings.get(plain(name), name) for name in found]
    for name, other in zip(found, known, strict=True):
        if ids is None and label(name) != label(other):
            raise InputError(
                f"the id {name!r} may be the store's {other!r}; "
                "say ids=number if it is, and else ids=text"
            )
    return known


def _unpadded(name: str) -> str:
    return re.sub(r"(?<![\d.,])0+(?=\d)", "", name) if "0" in name else name
