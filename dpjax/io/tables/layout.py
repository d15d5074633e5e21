"""Which rows of a text or a sheet are no records: titles, the header, empty rows and notes."""

import collections
import logging
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpjax.errors import InputError
from dpjax.io.tables.cells import LIST
from dpjax.io.tables.numbers import is_number
from dpjax.io.tables.table import FILLER, MISSING, Options, Table, fold, is_text, matches

log = logging.getLogger("dpjax")

WITHIN = 200  # rows
_LABEL = re.compile(r"|(.*[ _.])?(id|index|name|label|code)|country|region|state|city|item|user")
_NOTE = re.compile(r"(?is)(#|\*|sources?|notes?|quelle|exported|generated|\D+:)\s.*")

Rows = Mapping[int, list[str]]  # by number, from 0


class Start(NamedTuple):
    """Where a table's records start, and the names above them."""

    names: list[str] | None
    row: int  # the first one after the header
    width: int
    row_names: bool = False  # the first column has no heading, as R writes it


def filled(rows: Sequence[Sequence[str]]) -> Rows:
    """Return the rows that are neither empty nor a rule of dashes, without their empty ends."""
    kept = {}
    for number, row in enumerate(rows):
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if "".join(cells).strip(FILLER):
            kept[number] = cells
    return kept


def fit(rows: Rows, options: Options) -> tuple[int, int, int]:
    """Find the first row with the most expected names: their count, minus its row, its width."""
    wanted = set(map(fold, options.expected))

    def score(number: int) -> tuple[int, int, int]:
        names = set(map(fold, _names(rows[number])))
        return len(wanted & names), -number, len(names)

    return max(map(score, rows), default=(0, 0, 0))


def split_numbers(rows: Rows) -> tuple[int, int]:
    """Count the rows that have several cells and a number or a list, and all rows with digits."""
    data = [row for row in rows.values() if not _is_comment(row) and re.search(r"\d", "".join(row))]
    return sum(len(row) > 1 and any(map(is_value, row)) for row in data), len(data)


def has_values(rows: Rows) -> bool:
    """Tell whether several rows hold numbers or lists, as those of a matrix would."""
    return sum(any(is_value(cell) for cell in row if cell) for row in rows.values()) > 1


def find_start(source: str, rows: Rows, options: Options, delimiter: str | None) -> Start:
    """Find the header, if there is one. Every row under it is a record."""
    if not rows:
        raise InputError(f"{source} has no rows of data")
    if options.expected:
        return _under(rows, -fit(rows, options)[1])
    data = {i: row for i, row in rows.items() if not _is_comment(row) and any(map(is_value, row))}
    if not data:
        raise InputError(f"{source} has no rows of numbers")
    counts = collections.Counter(map(len, data.values()))
    width, *others = sorted(counts, key=lambda width: (counts[width], width), reverse=True)
    start = _start_at_width(source, rows, data, width, options, delimiter)
    # One record can move two counts by 1 each, and so make any of these the usual width.
    for rival in (x for x in others if counts[x] >= counts[width] - 2 and not options.guess):
        try:
            other = _start_at_width(source, rows, data, rival, options, delimiter)
        except InputError:
            continue
        if other.row != start.row:
            raise InputError(
                f"{source}: the records could start at line {start.row + 1} or {other.row + 1}; "
                "delete what stands above the header"
            )
    return start


def _start_at_width(
    source: str, rows: Rows, data: Rows, width: int, options: Options, delimiter: str | None
) -> Start:
    """Find the start of a table in which most of `data`, the rows with numbers, are this wide."""
    # Narrower rows above the table are titles, unless they hold nothing but numbers.
    first = next(i for i, row in data.items() if len(row) >= width or all(map(is_value, row)))
    titles = [i for i, row in rows.items() if i < first and not _is_comment(row)]
    above = [i for i in titles if len(rows[i]) >= width]
    body = [row for i, row in data.items() if i >= first]
    if not above and titles:
        narrow = [i for i in titles if len(rows[i]) == width - 1]
        above = [i for i in narrow[:1] if _has_row_names(body, rows[i])]
    if (
        not above
        and delimiter == ","
        and not options.decimal
        and _may_be_decimals(body, bool(titles))
    ):
        raise InputError(
            f"{source}, line {first + 1}: {','.join(body[0])[:40]} could be one number or two; "
            "say decimal=comma or decimal=point"
        )
    if options.header is False:
        return Start(None, 0, width)
    if len(above) > 1 and not options.header:
        raise InputError(
            f"{source}, line {above[1] + 1} is neither the header nor a row of numbers; "
            f"delete it, or say header=true if the header is line {above[0] + 1}"
        )
    if above:
        return _under(rows, above[0])
    if titles and not options.guess:
        raise InputError(
            f"{source}, line {titles[0] + 1} could be a title or a record; "
            "delete it, or say header=false if every line is a record"
        )
    header = options.header or _numbers_are_names(body, options.guess)
    if header is None:
        raise InputError(
            f"{source}, line {first + 1} could be a row or a header; "
            "say header=true or header=false"
        )
    if header:
        return _under(rows, first)
    # Empty rows at the top are records, as they are anywhere else. NumPy's comments are not.
    return Start(None, max((i + 1 for i in rows if i < first), default=0), width)


def _is_comment(row: Sequence[str]) -> bool:
    return row[0] == "#" or row[0].startswith("# ")


def _names(row: Sequence[str]) -> list[str]:
    """Return a row as names, without the "# " that NumPy writes before a header."""
    return [row[0].removeprefix("# "), *row[1:]] if row[0] != "#" else list(row)


def _under(rows: Rows, number: int) -> Start:
    """Return the start of a table whose header is the row `number`."""
    names, body = _names(rows[number]), [row for i, row in rows.items() if i > number]
    wider = [row for row in body if len(row) == len(names) + 1]
    if 2 * len(wider) > len(body) and len(wider) > 1 and _has_row_names(wider, names):
        return Start(["", *names], number + 1, len(names) + 1, row_names=True)
    return Start(names, number + 1, len(names))


def _has_row_names(body: Sequence[Sequence[str]], names: Sequence[str]) -> bool:
    """Tell whether each row starts with a name that has no heading, as R writes them."""
    first = [row[0] for row in body]
    if all(cell.isdecimal() for cell in first):
        numbers = np.array(first, float)  # one cell above them may be a title, so need an order
        return len(first) > 1 and bool(
            (np.diff(np.sort(numbers) if names[1:] else numbers) > 0).all()
        )
    return len(set(first)) == len(first) and not any(map(is_value, first))


def _may_be_decimals(body: Sequence[Sequence[str]], titled: bool) -> bool:
    """Tell whether pairs of whole numbers look like one column with a decimal comma."""
    if not all(re.fullmatch(r"-?\d+(,\d+)?", ",".join(row)) for row in body):
        return False
    pairs = [row for row in body if row[1:]]
    odd = any(left == "-0" or re.match(r"0\d", right) for left, right in pairs)
    return bool(pairs) and (
        titled or odd or 2 * sum(len(b) > len(a) + 1 for a, b in pairs) > len(pairs)
    )


def _numbers_are_names(body: Sequence[Sequence[str]], guess: bool) -> bool | None:
    """Tell whether a first row such as 0, 1, 2, or years, is a header. None if unsure."""
    row, cells = body[0], [cell for cell in body[0] if is_value(cell)]
    labelled = bool(row[0] and _LABEL.fullmatch(fold(row[0]))) or (not row[0] and _has_labels(body))
    if not labelled and _has_words_over_numbers(body):
        return None
    if not all(cell.isdecimal() for cell in cells):
        return None if labelled else False
    numbers = [int(cell) for cell in cells]
    steps = set(np.diff(numbers).tolist())
    counts = numbers == list(range(len(numbers))) and len(cells) >= len(row) - (not row[0])
    years = len(set(numbers)) == len(numbers) > 1 and 1800 <= min(numbers) <= max(numbers) <= 2100
    even = len(steps) == 1 and min(steps) > 0 and len(numbers) > 2
    if (counts or years or even) and not is_value(row[0]) and _LABEL.fullmatch(fold(row[0])):
        return True
    decimals = any(re.search(r"\d[.,]\d", cell) for each in body for cell in each)
    if counts or years:
        return True if decimals and guess else None
    return None if labelled or (even and decimals) else False


def _has_words_over_numbers(body: Sequence[Sequence[str]]) -> bool:
    """Tell whether the first row, as in "x, y, 2024", has a word where most rows have a number."""
    words = [i for i, cell in enumerate(body[0]) if cell and not is_value(cell)]
    return any(2 * sum(any(map(is_number, x[i : i + 1])) for x in body) > len(body) for i in words)


def _has_labels(body: Sequence[Sequence[str]]) -> bool:
    return all(row[0] for row in body[1:]) and len(body) > 1


def is_value(cell: str) -> bool:
    """Tell whether a cell is a number, a list or a mark such as NaN, and so no name."""
    if re.fullmatch(r"(?s)(array\(|tensor\()?\[.*\d.*\]\)?", cell):
        return True
    return is_number(cell) or (fold(cell).lstrip("-") or "x") in (MISSING | {"inf"})


def records_among(table: Table, options: Options) -> np.ndarray:
    """Find the rows to keep. A release keeps them all, or asks about notes under the table."""
    keep = np.ones(len(table), bool)
    if options.prose:
        return keep
    alone = _empty_rows(table, start=1)
    empty = alone & _is_filler(table.columns[0])
    if options.footer is None and (first := _first_note(table, alone, empty)) is not None:
        _ask_or_tell(table, first, empty, options)
        keep[first:] = False
    if options.guess:
        keep &= ~empty & ~repeated_headers(table, range(len(table.names)))
        if is_text(table.columns[0]):
            keep &= ~(alone & matches(table.columns[0], r"(?s)#(\s.*)?"))
    return keep


def _empty_rows(table: Table, start: int = 0) -> np.ndarray:
    """Find the rows that have nothing, or only a rule of dashes, from the column `start` on."""
    rows = np.arange(len(table))
    for column in table.columns[start:]:
        rows = rows[_is_filler(column if len(rows) == len(table) else column.take(rows))]
    return np.isin(np.arange(len(table)), rows)


def repeated_headers(table: Table, positions: Sequence[int]) -> np.ndarray:
    """Find the rows that repeat the header in these columns, as where files were joined."""
    named = [(table.names[i], table.columns[i]) for i in positions]
    words = table.named and any(name and not name.isdigit() for name, _ in named)
    rows = np.arange(len(table) if words else 0)  # a header of numbers could hide a record
    for name, column in named:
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
    """Warn that the rows from `first` on are notes. A release asks for `footer` instead."""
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
