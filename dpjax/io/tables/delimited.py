"""The cells of delimited text, by pyarrow.

The caller names the delimiter and the first line. A reader that sniffs them from the rows lets one
person's cell drop or shift other people's rows. So does a lenient reading of quotes.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dpjax.errors import InputError
from dpjax.io.content import reading

_INSIDE = r'(?:[^"]++|"")*+'  # what a pair of quotes encloses


def split_line(record: str, delimiter: str) -> list[str]:
    """Return the cells of one record. A quote that does not enclose a whole cell is text."""
    record = _single_spaced(record) if delimiter == " " else record
    if '"' not in record:
        return record.split(delimiter)
    mark = re.escape(delimiter)
    cells = re.findall(rf'( *"({_INSIDE})"([^{mark}]*)|[^{mark}]*){mark}', record + delimiter)
    return [
        inside.replace('""', '"') if _is_quoted(whole, inside) else whole
        for whole, inside, _ in cells
    ]


def read_cells(
    source: str,
    text: str,
    delimiter: str,
    width: int,
    first: int,
    *,
    multiline: bool | None,
    guess: bool,
    row_names: bool,
) -> tuple[list[pa.Array], np.ndarray]:
    """Return `width` columns of text, and each row's line. `text` starts at the line `first`.

    `row_names` says that the first column has no heading, so that only the rows showed it is there.
    """
    text = _single_spaced(text) if delimiter == " " else text
    if '"' in text:
        text = _with_regular_quotes(source, text, delimiter, width, first, multiline, guess)
    names, uneven = [str(i) for i in range(width)], []
    with reading(source, "a table"):
        table = pyarrow.csv.read_csv(
            pa.BufferReader((text + "\n").encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=lambda row: uneven.append(row) or "skip",  # type: ignore[func-returns-value]
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    rows = [split_line(row.text, delimiter) for row in uneven]
    places = np.array([row.number - 1 for row in uneven], int)
    if uneven:
        # The cells of a comment do not line up with the columns.
        rows = [[delimiter.join(row)] if _is_long_comment(row, width) else row for row in rows]
        padded = [dict(zip(names, row + [""] * width, strict=False)) for row in rows]
        even = np.delete(np.arange(len(table) + len(places)), places)
        table = pa.concat_tables([table, pa.Table.from_pylist(padded, table.schema)])
        table = table.take(np.argsort(np.r_[even, places]))
    columns = [column.combine_chunks() for column in table.columns]
    breaks = np.zeros(len(table), int)
    for column in columns if '"' in text else ():
        breaks += pc.count_substring(column, "\n").to_numpy()
    lines = first + np.arange(len(table)) + np.cumsum(breaks) - breaks
    for place, row in zip(places, rows, strict=True):
        if "".join(row[width:]).strip():
            raise InputError(
                f"{source}, line {lines[place]}: {len(row)} cells under {width} column names; "
                f"quote any cell that contains {delimiter!r}, or leave out notes with footer="
            )
        if row_names and not guess and len(row) == width - 1 and "".join(row).strip():
            raise InputError(
                f"{source}, line {lines[place]}: {len(row)} cells, where most rows have {width}; "
                "give every row the same cells, and every column a heading"
            )
    return columns, lines


def _with_regular_quotes(
    source: str,
    text: str,
    delimiter: str,
    width: int,
    first: int,
    multiline: bool | None,
    guess: bool,
) -> str:
    """Rewrite the text so that every quote follows RFC 4180, or refuse it.

    A line with an odd quote may be a record or the end of a long cell. `_is_whole_record` allows
    it just one of those roles, so no change to another line can move it from one to the other.
    With `multiline`, it can only be the end of a cell.
    """
    mark, lines = re.escape(delimiter), text.split("\n")
    cell = rf'(?:"(?:[^"]|"")*"|[^"{mark}]*)'
    is_regular = pc.match_substring_regex(
        pa.array(lines, pa.large_string()), rf"^{cell}(?:{mark}{cell})*$"
    )
    closed = rf'(?: *"{_INSIDE}"[^{mark}]*+|(?! *")[^{mark}]*+)'
    opens_quote = re.compile(rf'(?:{closed}{mark})*+ *"{_INSIDE}')
    ends_cell = re.compile(rf'" *(?:{mark}|$)')
    end = 0
    for start in np.flatnonzero(~is_regular.to_numpy(zero_copy_only=False)).tolist():
        if start < end:
            continue
        end, line, where = start + 1, lines[start], f"{source}, line {first + start}"
        if multiline is not False and opens_quote.fullmatch(line):
            closing = (i for i in range(start + 1, len(lines)) if lines[i].count('"') % 2)
            end = next(closing, start) + 1
            _check_long_record(where, lines[start:end], delimiter, width, multiline)
        elif multiline is not False and not guess:
            may_close = line.count('"') % 2 and ends_cell.search(line)
            if may_close and (multiline or not _is_whole_record(line, delimiter, width)):
                raise InputError(
                    f"{where}: a quote may close a cell of several lines, and none is open; "
                    "quote that cell, or say multiline=false if every line is a record"
                )
        cells = split_line("\n".join(lines[start:end]), delimiter)
        quoted = delimiter.join('"' + each.replace('"', '""') + '"' for each in cells)
        lines[start:end] = quoted.split("\n")
    return "\n".join(lines)


def _check_long_record(
    where: str, lines: list[str], delimiter: str, width: int, multiline: bool | None
) -> None:
    """Refuse a record of several lines if its quotes are stray, or may be."""
    mark, pad = re.escape(delimiter), "" if delimiter == " " else " *"
    cell = rf'(?:{pad}"{_INSIDE}"{pad}|[^"{mark}\n]*+)'
    if not re.fullmatch(rf"{cell}(?:{mark}{cell})*", "\n".join(lines)):
        raise InputError(
            f"{where}: a quote opens a cell and does not close it; "
            "close it, or say multiline=false if every line is a record"
        )
    if multiline or width == 1:
        return
    fit = [_count_cells(line, delimiter) == width for line in lines if line.strip()]
    hides_record = any(
        line.count('"') % 2 and _is_whole_record(line, delimiter, width) for line in lines[1:]
    )
    if hides_record or all(fit) or sum(fit[1:-1]) > 1:
        raise InputError(
            f"{where}: a quote encloses lines that could each be a record; say multiline=true if "
            "a quoted cell may hold several lines, and else multiline=false"
        )


def _is_whole_record(line: str, delimiter: str, width: int) -> bool:
    """Tell whether a line with an odd quote is more like a record than the end of a long cell."""
    before = line.partition('"')[0]
    is_inches = delimiter == "\t" and before[-1:].isdigit()  # many programs never quote with tabs
    starts_record = is_inches or _count_cells(before, delimiter) > 1
    return starts_record and _count_cells(line, delimiter) == width > 1


def _count_cells(line: str, delimiter: str) -> int:
    """Count a line's cells, whatever its quotes. A comma or semicolon before a space is prose."""
    prose = line.count(f"{delimiter} ") if delimiter in ",;" else 0
    return 1 + line.count(delimiter) - prose


def _is_quoted(cell: str, inside: str) -> bool:
    return cell.strip() == f'"{inside}"'


def _is_long_comment(cells: list[str], width: int) -> bool:
    return len(cells) > width and cells[0].partition(" ")[0] == "#"


def _single_spaced(text: str) -> str:
    return re.sub(r"(?m)^ +| +$| +(?= )", "", text)
