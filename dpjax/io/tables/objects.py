"""Tables made of values that are already parsed: arrays, DataFrames, records and JSON."""

import collections
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dpjax.errors import InputError
from dpjax.io.tables.cells import from_columns
from dpjax.io.tables.layout import is_value
from dpjax.io.tables.table import Options, Table, check_width, fold


def is_table(value: object) -> bool:
    """Tell whether a value from Python has named columns."""
    records = isinstance(value, (list, tuple)) and any(isinstance(x, Mapping) for x in value)
    fields = getattr(getattr(value, "dtype", None), "names", None)
    return bool(records or fields or isinstance(value, Mapping) or hasattr(value, "columns"))


def of_arrays(source: str, arrays: Mapping[str, np.ndarray], without: Sequence[str] = ()) -> Table:
    """Make a table with a column for each vector, and x0, x1 and so on for a matrix `x`."""
    if "" in arrays:
        return _of_rows(source, np.atleast_2d(arrays[""]))
    found = readable(arrays)
    table = from_columns(source, ((k, x) for k, x in found.items() if x.ndim and k not in without))
    pickled = [name for name in arrays if name not in found]
    return dataclasses.replace(table, by_columns=True, pickled=pickled)


def readable(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays that are not pickled. If there are none, raise the error of one."""
    found = {}
    for name in arrays:
        with contextlib.suppress(InputError):
            found[name] = arrays[name]
    return found or dict(arrays)


def of_object(source: str, table: Any) -> Table:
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


def _of_rows(source: str, rows: Any, names: Sequence[object] | None = None) -> Table:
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


def of_json(source: str, values: list[Any], options: Options) -> Table:
    """Make a table of records, rows or columns, in any of the forms that pandas writes."""
    data, names = _unwrapped(values[0] if len(values) == 1 else values)
    if isinstance(data, dict) and data and all(isinstance(x, dict) for x in data.values()):
        data = _without_index(data)
    if isinstance(data, dict):
        by_columns = all(isinstance(x, list) for x in data.values())
        if not (by_columns or options.guess):  # one odd entry would make one record of them all
            raise InputError(
                f"{source} is neither a list of records, nor a mapping whose values are all "
                "records or all columns; save it as one of those"
            )
        table = of_object(source, data if by_columns else [data])
        return dataclasses.replace(table, by_columns=by_columns)
    if not isinstance(data, list) or not data:
        raise InputError(f"{source} has no rows of data")
    if is_table(data):
        return of_object(source, data)
    rows = data if any(isinstance(row, list) for row in data) else [data]
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list | None):
            raise InputError(f"{source}, row {number} is not a list of values")
    if not names and (_are_names(rows[0] or []) if options.header is None else options.header):
        names, *rows = rows
    return _of_rows(source, rows, names)


def _are_names(row: Sequence[object]) -> bool:
    """Tell a header, of which some names may be empty, from a row of numbers or of gaps."""
    return any(row) and all(isinstance(x, str) and not (x and is_value(x)) for x in row)


def _unwrapped(data: Any) -> tuple[Any, list[object] | None]:
    """Return the rows that an object such as {"data": [...]} wraps, and any names beside them."""
    if not isinstance(data, dict):
        return data, None
    if "data" in data and isinstance(names := data.get("columns"), list) and names:
        return data["data"], names
    lists = [x for x in data.values() if isinstance(x, list)]
    if len(lists) > 1 and len(set(map(len, lists))) == 1:
        return data, None  # columns, even if the cells of one are mappings
    nested = list(filter(_are_records, lists))
    return (nested[0] if len(nested) == 1 else data), None


def _without_index(
    data: dict[str, dict[str, object]],
) -> list[dict[str, object]] | dict[str, list[object]]:
    """Turn {row: {name: cell}} into records, and {name: {row: cell}} into columns."""
    rows_outside = all(key.isdecimal() for key in data)
    rows_inside = all(any(key.isdecimal() for key in each) for each in data.values())
    if rows_outside and not rows_inside:
        return list(data.values())
    rows = dict.fromkeys(row for column in data.values() for row in column)
    return {name: [column.get(row) for row in rows] for name, column in data.items()}


def _are_records(values: list[object]) -> bool:
    """Tell a list of records from a column in which a cell is a mapping."""
    return 2 * sum(isinstance(value, dict) for value in values) > len(values)
