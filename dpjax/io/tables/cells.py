"""Any column as numbers or as text, and a column of lists as one for each coordinate.

Libraries infer one type for a whole column, which lets one cell respell the others. So cells from
Python, JSON and spreadsheets are converted one by one.
"""

import collections
import contextlib
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from dpjax.errors import InputError
from dpjax.io.tables.table import Table, check_width, is_text, matches

# A list of numbers as JSON, Python, NumPy, PyTorch or PostgreSQL prints it.
LIST = (
    r"(?s)\s*(array\(|tensor\()?[\[{]\s*[-+]?\.?\d[^\[(]*[\s,][^\[(]*[\]}].*"
    r"|\s*\(\s*[-+]?\.?\d[^\[(\]]*[\s,][^\[(\]]*\)\s*|\s*\[\s*[-+]?[\d.]+(e[-+]?\d+)?\s*\]\s*"
)
_INSIDE = re.compile(r"(?s)[\[{]([^\]}]*)[\]}]|^\s*\(([^\[]*)\)")
_NUMBERS = (int, float, Decimal, np.integer, np.floating, np.bool_)
_LISTS = (list, tuple, np.ndarray)


def from_columns(source: str, named: Iterable[tuple[object, Any]]) -> Table:
    """Make a table of columns of any kind. A matrix or a column of lists `x` gives x0, x1..."""
    names: list[str] = []
    columns, vectors, stored = [], {}, {}
    named = list(named)
    check_width(source, len(named))
    for key, values in named:
        name = str(key)
        matrix: np.ndarray | None
        if hasattr(values, "__array__") and getattr(values, "ndim", 1) > 1:
            if (matrix := np.asarray(values)).ndim > 2:
                raise InputError(
                    f"{source}: {name!r} has shape {matrix.shape}; give one row an example"
                )
        else:
            cells = _cells(values)
            matrix = _matrix(cells)
        if matrix is None:
            parts = {name: cells}
        else:
            check_width(source, len(names) + matrix.shape[1])
            parts = {f"{name}{i}": _cells(each) for i, each in enumerate(matrix.T)}
            vectors[name] = list(parts)
        for part, cells in parts.items():
            if isinstance(cells, list):
                cells, numbers = _of_objects(cells)
                if numbers is not None:
                    stored[part] = numbers
            names.append(part)
            columns.append(cells)
    return Table(source, names, columns, vectors=vectors, stored=stored)


def as_column(values: Any) -> pa.Array:
    """Return a column as numbers, or as text with "" for a gap."""
    cells = _cells(values)
    return _of_objects(cells)[0] if isinstance(cells, list) else cells


def _cells(values: Any) -> pa.Array | list[Any]:
    """Return a column that has a type as numbers or text, and any other as a list of its cells."""
    if isinstance(values, (pa.Array, pa.ChunkedArray)):
        column = values
    elif getattr(values, "dtype", np.dtype(object)) == np.dtype(object):
        return _objects(values)
    else:
        if isinstance(values, np.ndarray):
            is_narrow = values.dtype.kind in "fV" and values.dtype.itemsize < 4
            values = values.astype(np.float32 if is_narrow else values.dtype.newbyteorder("="))
        try:
            column = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError):
            return _objects(np.asarray(values))
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if pa.types.is_boolean(column.type):
        return column.cast(pa.int8())
    if pa.types.is_decimal(column.type):
        return column.cast(pa.float64())
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column
    if pa.types.is_nested(column.type):
        # NumPy is quicker, but one gap makes floats of all whole numbers, which respells a text.
        item = getattr(column.type, "value_type", pa.null())
        is_vector = pa.types.is_floating(item) or pa.types.is_integer(item)
        return list(column.to_numpy(zero_copy_only=False)) if is_vector else column.to_pylist()
    with contextlib.suppress(pa.ArrowException):
        if not pa.types.is_duration(column.type):
            return column.cast(pa.large_string()).fill_null("")
    return column.to_pylist()


def _objects(values: Any) -> list[Any]:
    """List a column's cells, with None for pandas' kinds of missing value."""
    if hasattr(values, "isna"):
        return [None if gap else cell for cell, gap in zip(values, values.isna(), strict=True)]
    return list(values)


def _of_objects(cells: Sequence[Any]) -> tuple[pa.Array, np.ndarray | None]:
    """Return the column, and also its stored numbers if other cells have made it text."""
    numbers = np.array([float(cell) if _is_number(cell) else np.nan for cell in cells])
    others = (cells[row] for row in np.flatnonzero(np.isnan(numbers)).tolist())
    if all(cell is None or _is_number(cell) for cell in others):
        return pa.array(numbers, from_pandas=True), None
    text = pa.array(list(map(_spelling, cells)), pa.large_string())
    return text, None if np.isnan(numbers).all() else numbers


def _is_number(cell: object) -> bool:
    """Tell whether a float holds the cell. A longer whole number may be an id, and stays text."""
    if isinstance(cell, (int, np.integer)):
        return -(2**53) < int(cell) < 2**53
    return isinstance(cell, _NUMBERS)


def _spelling(cell: Any) -> str:
    """Return a cell as text, with "" for a gap and "7" for 7.0."""
    if _is_number(cell):
        return "" if cell != cell else str(float(cell)).removesuffix(".0")
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    if isinstance(cell, _LISTS) and len(numbers := _list_in(cell)):
        return str(list(map(float, numbers)))  # so that [True, False] still looks like numbers
    return "" if cell is None else str(cell.tolist() if isinstance(cell, np.ndarray) else cell)


def _matrix(cells: pa.Array | list[Any]) -> np.ndarray | None:
    """Return a column's lists, if over two thirds have one length. Any other row is NaN."""
    if isinstance(cells, pa.Array):
        if not is_text(cells) or 3 * matches(cells, LIST).sum() <= 2 * len(cells):
            return None
        cells = cells.to_pylist()
    elif not any(issubclass(kind, (str, *_LISTS)) for kind in set(map(type, cells))):
        return None
    rows = list(map(_list_in, cells))
    width, count = collections.Counter(map(len, rows)).most_common(1)[0]
    if not width or 3 * count <= 2 * len(rows):
        return None
    return np.array([row if len(row) == width else np.full(width, np.nan) for row in rows])


def _list_in(cell: object) -> Sequence[float] | np.ndarray:
    """Return the numbers of a cell that is a list with any, and else none."""
    if isinstance(cell, str):
        found = _INSIDE.search(cell)
        if not (found and re.fullmatch(LIST, cell)):
            return ()
        cell = (found[1] or found[2] or "").replace(",", " ").split()
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if isinstance(cell, _LISTS) and (numbers := np.asarray(cell, float)).ndim == 1:
            return () if np.isnan(numbers).all() else numbers
    return ()
