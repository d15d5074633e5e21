"""Open a user's table, whatever its format. Formats are told apart by content."""

import dataclasses
import io
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dpjax.errors import InputError
from dpjax.io.arrays import arrays_in
from dpjax.io.content import OFFICE_97, ZIP, decode, json_values, read_bytes, reading
from dpjax.io.tables import layout
from dpjax.io.tables.cells import as_column, from_columns
from dpjax.io.tables.delimited import read_cells, split_line
from dpjax.io.tables.objects import is_table, of_arrays, of_json, of_object
from dpjax.io.tables.table import MOST_COLUMNS, Options, Table, check_width

Source = Any  # a path, a DataFrame, an Arrow table, a mapping of columns, records or a Table

_DELIMITERS = ";\t|, "  # a comma may be a decimal mark, and a space may follow any of them
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{\]]|\[[-+\d\s.,eE]+\]\s*(\[|$))')
_MARKUP = re.compile(r"(?i)\s*<(\?xml|!doctype|html|table)\b")
_SPACED = re.compile(r"(?=.*\d,\d)([^\s,]+ +)?(-?\d+(,\d+)? +)+-?\d+(,\d+)? *")  # 1,5 2,5


def read_table(source: Source, options: Options) -> Table:
    """Return a file or an object from Python as a table."""
    found = open_source(source, options)
    return found if isinstance(found, Table) else of_arrays(os.fspath(source), found)


def open_source(source: Source, options: Options) -> Table | Mapping[str, np.ndarray]:
    """Return a table, or the arrays of an npy, npz or safetensors file."""
    if isinstance(source, Table):
        return source
    if not isinstance(source, (str, os.PathLike)):
        if not is_table(source):
            raise InputError(f"expected a table or a file's path, got {type(source).__name__}")
        _refuse_sheet("the table", options)
        return _without_footer(of_object("the table", source), options)
    content, name = read_bytes(source), os.fspath(source)
    arrays = arrays_in(name, content)
    if arrays is None and content.startswith((ZIP, OFFICE_97)):
        return _of_workbook(name, content, options)
    _refuse_sheet(name, options)
    if content.startswith(b"%PDF-"):
        raise InputError(f"{name} is a PDF; save its table as CSV or xlsx")
    if arrays is not None:
        only = next(iter(arrays.values())) if len(arrays) == 1 else None
        if is_table(only):
            return _without_footer(of_object(name, only), options)
        if options.footer:
            raise InputError(f"{name} holds arrays, which have no footer; leave out footer=")
        return arrays
    if content.startswith(b"PAR1") and b"\x15" in content[:8]:
        import pyarrow.parquet

        with reading(name, "Parquet"):
            table = of_object(name, pyarrow.parquet.ParquetFile(io.BytesIO(content)).read())
    elif content.startswith(b"<stata_dta>") or name.lower().endswith(".dta"):
        import pandas

        with reading(name, "a Stata file"):
            table = of_object(name, pandas.read_stata(io.BytesIO(content)))
    else:
        text = _decoded(name, content, options)
        del content
        if _MARKUP.match(text):
            raise InputError(f"{name} is HTML or XML; open it, and save its table as CSV or xlsx")
        if not (_JSON.match(text) or re.search(r"\.(jsonl?|ndjson)(\.gz)?$", name.lower())):
            return _of_text(name, text, options)
        with reading(name, "JSON"):
            table = of_json(name, json_values(name, text, guess=options.guess), options)
    return _without_footer(table, options)


def _refuse_sheet(source: str, options: Options) -> None:
    if options.sheet is not None:
        raise InputError(f"{source} is not a spreadsheet; leave out sheet=")


def _without_footer(table: Table, options: Options) -> Table:
    return table.where(np.arange(len(table)) < len(table) - (options.footer or 0))


def _of_workbook(source: str, content: bytes, options: Options) -> Table:
    from dpjax.io.tables import workbooks  # its libraries take a while to load

    sheet, rows = workbooks.read_sheet(source, content, options)
    source = f"{source} (sheet {sheet})"
    start = layout.find_start(source, workbooks.top_rows(rows), options, None)
    if start.row_names and not options.guess:  # one cell could then move the header back
        raise InputError(
            f"{source}: most rows have a cell more than the header; give every column a heading"
        )
    if not (rows := rows[start.row : max(len(rows) - (options.footer or 0), 0)]):
        raise InputError(f"{source} has no rows of data")
    cells = list(zip(*rows, strict=True))[: start.width if start.names else None]
    columns = [[None if x == "" else x for x in column] for column in cells]
    return _of_cells(source, start, columns, start.row + 1 + np.arange(len(rows)), None, options)


def _decoded(source: str, content: bytes, options: Options) -> str:
    """Return a table's text, with \\n as its line end."""
    advice = "save it as UTF-8, or name its encoding, such as encoding=cp1252 for Western Windows"
    text = decode(source, content, options.encoding, guess=options.guess, advice=advice)
    if "\r" not in text:
        return text
    text = re.sub(r"\r+\n", "\n", text)
    # A carriage return alone ends lines only if it ends the first, and most others.
    ends_first, ends_most = bool(re.match(r"[^\r\n]*\r", text)), text.count("\r") > text.count("\n")
    if ends_first != ends_most and not options.guess:
        raise InputError(f"{source} has two kinds of line ends; save it with one")
    return text.replace("\r", "\n" if ends_first and ends_most else " ")


def _of_text(source: str, text: str, options: Options) -> Table:
    """Make a table of delimited text, whose first rows show the delimiter and the header."""
    text = text.rstrip(" \n\x1a")
    if options.footer:
        text = text.rsplit("\n", options.footer)[0]
    top = []
    for record in itertools.islice(_records(text, options.multiline is not False), layout.WITHIN):
        if len(record) > MOST_COLUMNS and not options.prose:  # before the slow search for a header
            check_width(source, max(len(split_line(record, mark)) for mark in _DELIMITERS))
        top.append(record)
    delimiter = _named_by(top, options) if options.expected else _splitting(source, top, options)
    start = layout.find_start(source, _rows(top, delimiter), options, delimiter)
    if start.names and delimiter == " " and start.names[0] == "#":
        start = layout.Start(start.names[1:], start.row, start.width - 1)
    check_width(source, start.width)
    skipped = "".join(f"{record}\n" for record in top[: start.row])
    if not (body := text[len(skipped) :]):
        raise InputError(f"{source} has no rows of data")
    first = skipped.count("\n") + 1
    columns, lines = read_cells(
        source,
        body,
        delimiter,
        start.width,
        first,
        multiline=options.multiline,
        guess=options.guess,
        row_names=start.row_names,
    )
    return _of_cells(source, start, columns, lines, delimiter, options)


def _records(text: str, multiline: bool) -> Iterator[str]:
    """Yield the text's lines, with those of a quoted cell as one."""
    inside = r'[^"]' if multiline else r'[^"\n]'
    cell = rf'(?<![^,;\t| \n])"(?:{inside}++|"")*+"(?![^,;\t| \n])'
    for found in re.finditer(rf"(?m)^(?:{cell}|.)*+", text):
        yield found[0]


def _rows(records: Sequence[str], delimiter: str) -> layout.Rows:
    return layout.filled([split_line(record, delimiter) for record in records])


def _named_by(top: Sequence[str], options: Options) -> str:
    """Return the delimiter that gives a header with the expected names."""
    marks = "\t,;|" if options.prose else ",;\t|"  # in a lone column of text, commas are text
    fits = {mark: layout.fit(_rows(top, mark), options) for mark in marks}
    best = max(fits, key=fits.__getitem__)
    spaces = layout.fit(_rows(top, " "), options)
    return " " if spaces[0] > max(fits[best][0], 1) else best


def _splitting(source: str, top: Sequence[str], options: Options) -> str:
    """Return the delimiter that splits most rows into numbers, if no one row decides which."""
    for mark in _DELIMITERS:
        rows = [_cells_of(record, mark, options) for record in top]
        split, total = layout.split_numbers(layout.filled(rows))
        if not options.guess and 0 < split < total and abs(2 * split - total) <= 1:
            raise InputError(
                f"{source}: only half of its first rows are split by {mark!r}; "
                "save it with one delimiter"
            )
        if 2 * split >= total > 0:
            return mark
    return "\t"


def _cells_of(record: str, mark: str, options: Options) -> list[str]:
    """Split a record, but not at commas that are decimal marks, as in "1,5 2,5"."""
    are_decimal = '"' not in record if options.decimal == "comma" else _SPACED.fullmatch(record)
    return [record] if mark == "," and are_decimal else split_line(record, mark)


def _of_cells(
    source: str,
    start: layout.Start,
    columns: Sequence[pa.Array | list[object]],
    lines: np.ndarray,
    delimiter: str | None,
    options: Options,
) -> Table:
    """Make a table of the cells under a header, without the rows that are no records."""
    names = start.names or [str(i + 1) for i in range(len(columns))]
    facts: dict[str, Any] = {"delimiter": delimiter, "named": bool(start.names)}
    keep = layout.records_among(
        Table(source, names, list(map(as_column, columns)), lines, **facts), options
    )
    if not keep.all():
        columns = [
            x.filter(keep) if isinstance(x, pa.Array) else list(itertools.compress(x, keep))
            for x in columns
        ]
    table = from_columns(source, zip(names, columns, strict=True))
    return dataclasses.replace(table, lines=lines[keep], **facts)
