"""Open a user's table, whatever its format. Formats are told apart by content."""

import collections
import contextlib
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
from dpjax.io.tables.numbers import is_number
from dpjax.io.tables.table import MOST_COLUMNS, Options, Table, check_width, fold

Source = Any  # a path, a DataFrame, an Arrow table, a mapping of columns, records or a Table

_DELIMITERS = ";\t|, "  # a comma may be a decimal mark, and a space may follow any of them
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{\]]|\[[-+\d\s.,eE]+\]\s*(\[|$))')
_MARKUP = re.compile(r"(?i)\s*<(\?xml|!doctype|html|table)\b")
_SPACED = re.compile(r"(?=.*\d,\d)([^\s,]+ +)?(-?\d+(,\d+)? +)+-?\d+(,\d+)? *")  # 1,5 2,5


def is_table(value: Any) -> bool:
    """Tell whether a value from Python has named columns."""
    records = isinstance(value, (list, tuple)) and any(isinstance(x, Mapping) for x in value)
    fields = getattr(getattr(value, "dtype", None), "names", None)
    return bool(records or fields or isinstance(value, Mapping) or hasattr(value, "columns"))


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
        return _without_footer(_of_object("the table", source), options)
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
            return _without_footer(_of_object(name, only), options)
        if options.footer:
            raise InputError(f"{name} holds arrays, which have no footer; leave out footer=")
        return arrays
    if content.startswith(b"PAR1") and b"\x15" in content[:8]:
        import pyarrow.parquet

        with reading(name, "Parquet"):
            table = _of_object(name, pyarrow.parquet.ParquetFile(io.BytesIO(content)).read())
    elif content.startswith(b"<stata_dta>") or name.lower().endswith(".dta"):
        import pandas

        with reading(name, "a Stata file"):
            table = _of_object(name, pandas.read_stata(io.BytesIO(content)))
    else:
        text = _decoded(name, content, options)
        del content
        if _MARKUP.match(text):
            raise InputError(f"{name} is HTML or XML; open it, and save its table as CSV or xlsx")
        if not (_JSON.match(text) or re.search(r"\.(jsonl?|ndjson)(\.gz)?$", name.lower())):
            return _of_text(name, text, options)
        with reading(name, "JSON"):
            table = _of_json(name, json_values(name, text, blanks=not options.guess), options)
    return _without_footer(table, options)


def _refuse_sheet(source: str, options: Options) -> None:
    if options.sheet is not None:
        raise InputError(f"{source} is not a spreadsheet; leave out sheet=")


def _without_footer(table: Table, options: Options) -> Table:
    return table.where(np.arange(len(table)) < len(table) - (options.footer or 0))


def of_arrays(source: str, arrays: Mapping[str, np.ndarray]) -> Table:
    """Make a table with a column for each vector, and x0, x1 and so on for a matrix `x`."""
    if "" in arrays:
        return _of_rows(source, np.atleast_2d(arrays[""]))
    table = from_columns(source, ((k, x) for k, x in readable(arrays).items() if x.ndim))
    return dataclasses.replace(table, by_columns=True)


def readable(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays that are not pickled. If there are none, raise the error of one."""
    found = {}
    for name in arrays:
        with contextlib.suppress(InputError):
            found[name] = arrays[name]
    return found or dict(arrays)


def _of_object(source: str, table: Any) -> Table:
    """Make a table of records, a structured array, a DataFrame, a mapping or an Arrow table."""
    if isinstance(table, (list, tuple)):
        return _of_records(source, table)
    if isinstance(table, np.ndarray):
        return from_columns(source, ((name, table[name]) for name in table.dtype.names or ()))
    if hasattr(table, "reset_index"):
        index = [x for x in table.index.names if x is not None and x not in table.columns]
        found = from_columns(source, (table.reset_index(index) if index else table).items())
        return dataclasses.replace(found, index=list(map(str, index)))
    if hasattr(table, "items"):
        return from_columns(source, ((k, x) for k, x in table.items() if not np.isscalar(x)))
    arrow = pa.table(table)
    found = from_columns(source, zip(arrow.column_names, arrow.columns, strict=True))
    index = (arrow.schema.pandas_metadata or {}).get("index_columns", ())
    return dataclasses.replace(found, index=index)


def _of_records(source: str, records: Sequence[Any]) -> Table:
    """Make a table of mappings. They have no header, and no one of them may stand in for it."""
    records = [{} if record is None else record for record in records]
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping):
            raise InputError(f"{source}, row {number} is not a mapping of names to values")
    counts = collections.Counter(map(tuple, records)).most_common()
    keys = sorted({key for order, _ in counts for key in order}, key=str)
    check_width(source, len(keys))
    spellings = collections.Counter(fold(str(key)) for key in keys)
    for key in keys:
        if spellings[fold(str(key))] > 1 and not all(key in order for order, _ in counts if order):
            number = next(i for i, record in enumerate(records, 1) if record and key not in record)
            raise InputError(f"{source}, row {number} spells {key!r} another way; use one spelling")
    # One record can move two counts by 1 each, and so put any of these orders first.
    leading = [order for order, count in counts if order and count >= counts[0][1] - 2] or [()]
    orders = [list(dict.fromkeys([*order, *keys])) for order in leading]
    table = from_columns(source, ((k, [record.get(k) for record in records]) for k in orders[0]))
    return dataclasses.replace(table, orders=[list(map(str, order)) for order in orders])


def _of_rows(source: str, rows: Any, names: Sequence[Any] | None = None) -> Table:
    """Make a table of rows of one length. An empty row is a row of gaps."""
    if not isinstance(rows, np.ndarray):
        width = len(names or next(filter(None, rows), ()))
        rows = [row or [None] * width for row in rows]
        for number, row in enumerate(rows, 1):
            if len(row) != width:
                raise InputError(f"{source}, row {number} has {len(row)} values, not {width}")
    columns = list(rows.swapaxes(0, 1) if isinstance(rows, np.ndarray) else zip(*rows, strict=True))
    table = from_columns(source, zip(names or range(1, len(columns) + 1), columns, strict=False))
    return dataclasses.replace(table, named=names is not None)


def _of_json(source: str, values: list[Any], options: Options) -> Table:
    """Make a table of records, rows or columns, in any of the forms that pandas writes."""
    data = values[0] if len(values) == 1 else values
    names = data.get("columns") if isinstance(data, dict) and "data" in data else None
    names = names if isinstance(names, list) else None
    if isinstance(data, dict):
        nested = [x for x in data.values() if isinstance(x, list) and _are_records(x)]
        data = data["data"] if names else nested[0] if len(nested) == 1 else data
    if isinstance(data, dict) and data and all(isinstance(x, dict) for x in data.values()):
        inner = dict.fromkeys(key for each in data.values() for key in each)
        by_row = all(key.isdecimal() for key in data) and not all(
            any(key.isdecimal() for key in each) for each in data.values()
        )
        data = (
            list(data.values())
            if by_row
            else {k: [x.get(i) for i in inner] for k, x in data.items()}
        )
    if isinstance(data, dict):
        by_columns = all(isinstance(x, list) for x in data.values())
        table = _of_object(source, data if by_columns else [data])
        return dataclasses.replace(table, by_columns=by_columns)
    if not isinstance(data, list) or not data:
        raise InputError(f"{source} has no rows of data")
    if is_table(data):
        return _of_object(source, data)
    rows = data if any(isinstance(row, list) for row in data) else [data]
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list | None):
            raise InputError(f"{source}, row {number} is not a list of values")
    is_header = rows[0] and all(isinstance(x, str) and not is_number(x) for x in rows[0])
    if not names and (is_header if options.header is None else options.header):
        names, *rows = rows
    return _of_rows(source, rows, names)


def _are_records(values: list[Any]) -> bool:
    """Tell a list of records from a column in which a cell is a mapping."""
    return 2 * sum(isinstance(value, dict) for value in values) > len(values)


def _of_workbook(source: str, content: bytes, options: Options) -> Table:
    from dpjax.io.tables import workbooks  # its libraries take a while to load

    sheet, rows = workbooks.read_sheet(source, content, options)
    source = f"{source} (sheet {sheet})"
    start = layout.find_start(source, workbooks.top_rows(rows), options, None)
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
    ends_lines = re.match(r"[^\r\n]*\r", text) and text.count("\r") > text.count("\n")
    return text.replace("\r", "\n" if ends_lines else " ")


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
    columns: Sequence[Any],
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
