"""Rows of a text or a sheet that may be no records: notes, comments, empty rows and headers."""

import logging
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpjax.errors import InputError
from dpjax.io.tables.cells import LIST
from dpjax.io.tables.numbers import is_number
from dpjax.io.tables.table import FILLER, Options, Table, is_text, matches

log = logging.getLogger("dpjax")

_NOTE = re.compile(r"(?is)(#|\*|sources?|notes?|quelle|exported|generated|\D+:)\s.*")


def records_among(table: Table, options: Options) -> np.ndarray:
    """Find the rows to keep. A release keeps them all, or asks about notes under the table."""
    keep = np.ones(len(table), bool)
    if options.prose:
        return keep
    alone = empty_rows(table, start=1)
    empty = alone & _is_filler(table.columns[0])
    if options.footer is None and (first := _first_note(table, alone, empty)) is not None:
        _ask_or_tell(table, first, empty, options)
        keep[first:] = False
    if options.guess:
        keep &= ~empty & ~repeated_headers(table)
        if is_text(table.columns[0]):
            keep &= ~(alone & matches(table.columns[0], r"(?s)#(\s.*)?"))
    return keep


def empty_rows(table: Table, start: int = 0) -> np.ndarray:
    """Find the rows that have nothing, or only a rule of dashes, from the column `start` on."""
    rows = np.arange(len(table))
    for column in table.columns[start:]:
        rows = rows[_is_filler(column if len(rows) == len(table) else column.take(rows))]
    return np.isin(np.arange(len(table)), rows)


def repeated_headers(table: Table) -> np.ndarray:
    """Find the rows that repeat the header, as where files were joined."""
    words = table.named and any(name and not name.isdigit() for name in table.names)
    rows = np.arange(len(table) if words else 0)  # a header of numbers could hide a record
    for name, column in zip(table.names, table.columns, strict=True):
        cells = column if len(rows) == len(table) else column.take(rows)
        cells = pc.utf8_trim_whitespace(cells.cast(pa.large_string()).fill_null(""))
        rows = rows[pc.equal(cells, name).to_numpy(zero_copy_only=False)]
    return np.isin(np.arange(len(table)), rows)


def _first_note(table: Table, alone: np.ndarray, empty: np.ndarray) -> int | None:
    """Find where the last rows start to look like notes: some words, and few other cells."""
    first = None
    for row in np.flatnonzero(~empty)[:0:-1]:
        cell = str(table.columns[0][row].as_py()).strip()
        is_remark = alone[row] and _is_phrase(cell)
        is_short = _is_filler(table.columns[-1][row : row + 1])[0]
        if not (is_remark or (is_short and _NOTE.fullmatch(cell))):
            break
        first = int(row)
    return first


def _is_phrase(cell: str) -> bool:
    return " " in cell and not (is_number(cell) or re.fullmatch(LIST, cell))


def _ask_or_tell(table: Table, first: int, empty: np.ndarray, options: Options) -> None:
    where = f"{table.source}, {table.place(first)}"
    if options.guess:
        log.warning("%s: the rows from here on look like notes, and are not used", where)
        return
    assert table.lines is not None
    while first and empty[first - 1]:
        first -= 1
    footer = table.lines[-1] - table.lines[first] + 1
    if table.delimiter:
        footer += str(table.columns[0][-1].as_py()).count("\n")
    raise InputError(
        f"{where} could be a note or a record; say footer={footer} to leave out the file's last "
        f"{'line' if footer == 1 else f'{footer} lines'}, or footer=0 if every row is a record"
    )


def _is_filler(column: pa.Array) -> np.ndarray:
    if is_text(column):
        return pc.equal(pc.utf8_ltrim(column, FILLER), "").to_numpy(zero_copy_only=False)
    return column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
