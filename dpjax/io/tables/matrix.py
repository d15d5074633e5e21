"""Matrices from a user's file or table: a bank, queries, keys and values.

A private row that cannot be used stays, as a row of NaN, so that the number of rows does not move.
"""

import dataclasses
import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpjax.errors import InputError
from dpjax.io.tables.cells import LIST
from dpjax.io.tables.columns import choose, reasons
from dpjax.io.tables.numbers import LARGEST, read_numbers
from dpjax.io.tables.objects import is_table, of_arrays, readable
from dpjax.io.tables.read import Source, open_source, read_table
from dpjax.io.tables.summaries import find_summaries
from dpjax.io.tables.table import Options, Table, fold, is_text, listed, matches, refuse_pickled

log = logging.getLogger("dpjax")

_QUERIES = ("Q", "queries")  # the matrices that are public


class Matrix(NamedTuple):
    """Numbers that were read, with a row for each record."""

    values: np.ndarray  # float64, unless it was stored as a narrower float
    columns: tuple[str, ...] | None = None  # the names, where a table has them


class Wanted(NamedTuple):
    """A matrix to look for."""

    name: str
    others: Sequence[str] = ()  # its other names, in lower case
    columns: Sequence[str] | None = None  # as the user chose them
    key: str = "columns=[...]"  # how to choose them
    like: Sequence[str] | None = None  # another matrix's columns, to use if a table has them

    @property
    def is_public(self) -> bool:
        return self.name in _QUERIES


def read_matrix(
    source: Source, wanted: Wanted, options: Options, beside: Wanted | None = None
) -> tuple[Matrix, Matrix | None]:
    """Return a source's one matrix, and any other that a file of arrays holds `beside` it."""
    found = open_source(source, options)
    if isinstance(found, Table):
        return _of_table(found, wanted, options), None
    path = os.fspath(source)
    second = _matching(found, beside) if beside else []
    named = _matching(found, wanted)
    if not named:
        arrays = {k: x for k, x in readable(found).items() if k not in second}
        named = [k for k, x in arrays.items() if x.ndim > 1] if len(arrays) > 1 else list(arrays)
        if (wanted.columns and "" not in found) or (arrays and not named):
            return _of_table(of_arrays(path, found, second), wanted, options), None
    if wanted.columns and not wanted.like:
        raise InputError(f"{path} is an array, and {wanted.key} chooses among a table's columns")
    first = _array(path, found, named, wanted)
    return first, _array(path, found, second, beside) if beside and second else None


def read_matrices(
    path: str | os.PathLike[str], wanted: Sequence[Wanted], options: Options
) -> list[Matrix]:
    """Return matrices by name: arrays, columns of lists, or columns such as k0, k1 and v0."""
    found, source = open_source(path, options), os.fspath(path)
    if not isinstance(found, Table):
        if not any(each.columns for each in wanted):
            return [_array(source, found, _matching(found, each), each, False) for each in wanted]
        found = of_arrays(source, found)
    chosen = [found.expanded(each.columns or _numbered(found, each)) for each in wanted]
    used = {name for names in chosen for name in names}
    parts = "; ".join(f"{each.name} is {listed(x)}" for each, x in zip(wanted, chosen, strict=True))
    others = {name: "not asked for" for name in found.names if name not in used}
    log.warning("%s has %s rows. %s.%s", source, f"{len(found):,}", parts, reasons(others))
    return _side_by_side(found, chosen, options)


def matrices_in(table: Table, wanted: Sequence[Wanted], options: Options) -> list[Matrix]:
    """Return matrices with every row of the table, so that they line up with its other columns."""
    chosen = [
        table.expanded(each.columns or _vectors(table, each, guess=False) or _numbered(table, each))
        for each in wanted
    ]
    return _side_by_side(table, chosen, options) if chosen else []


def usable_rows(*matrices: np.ndarray) -> np.ndarray:
    """Find the rows that are finite in every matrix."""
    return np.logical_and.reduce([np.isfinite(each).all(-1) for each in matrices])


def aligned(matrix: Matrix, columns: Sequence[str] | None, whose: str) -> np.ndarray:
    """Return a matrix's values in the order of `columns`, if both have names."""
    if not (columns and matrix.columns):
        return matrix.values
    places = {fold(name): i for i, name in enumerate(matrix.columns)}
    if missing := [name for name in columns if fold(name) not in places]:
        if len(columns) == len(places) and all(map(_are_coordinates, (columns, matrix.columns))):
            return matrix.values  # as `embedding` and `query`
        raise InputError(f"the queries lack {whose} columns {listed(missing)}")
    return matrix.values[:, [places[fold(name)] for name in columns]]


def _are_coordinates(names: Sequence[str]) -> bool:
    """Tell whether names run x0, x1 and so on."""
    return list(names) == [f"{names[0][:-1]}{i}" for i in range(len(names))]


def _matching(names: Mapping[str, object], wanted: Wanted) -> list[str]:
    """List the names that could be the wanted matrix's. Its exact name rules out the others."""
    found = [name for name in names if fold(name) in (wanted.name.lower(), *wanted.others)]
    return [wanted.name] if wanted.name in found else found


def _array(
    path: str,
    arrays: Mapping[str, np.ndarray],
    names: list[str],
    wanted: Wanted,
    vector: bool = True,
) -> Matrix:
    """Return the one array among `names` as a matrix, with NaN for each unusable row."""
    if len(names) != 1:
        problem = "several arrays that could be" if names else "no array"
        raise InputError(
            f"{path} has {problem} {wanted.name}; it holds {listed(list(arrays)) or 'one'}"
        )
    where, array = f"{path}: {names[0]}".removesuffix(": "), arrays[names[0]]
    if array.dtype.kind not in "biufV" or (array.ndim < 2 and not vector):
        raise InputError(
            f"{where} must be a matrix of numbers, got {array.dtype} of shape {array.shape}"
        )
    if not array.size:
        raise InputError(f"{where} is empty")
    is_narrow = array.dtype.kind in "fV" and array.dtype.itemsize <= 4
    values = np.ascontiguousarray(np.atleast_2d(array), np.float32 if is_narrow else np.float64)
    if not (good := (np.abs(values) <= LARGEST).all(-1)).all():
        row = ", ".join(map(str, np.argwhere(~good)[0]))
        problem = f"{where}[{row}] has a NaN, an infinity or a value beyond ±{LARGEST:g}"
        if wanted.is_public or values.ndim > 2:
            raise InputError(problem)
        _note_unusable(good, problem)
        values = np.where(good[:, None], values, np.nan)
    log.warning("%s has shape %s, and is read as %s.", where, values.shape, wanted.name)
    return Matrix(values)


def _numbered(table: Table, wanted: Wanted) -> list[str]:
    """Return the columns that are named after a matrix, such as k0 and k1, in order."""
    stem = re.compile(rf"(?:{'|'.join([wanted.name.lower(), *wanted.others])})[ _.]?(\d*)")
    refuse_pickled(table, [x for x in table.pickled if stem.fullmatch(fold(x))], wanted.key)
    found = [(int(m[1] or -1), name) for name in table.names if (m := stem.fullmatch(fold(name)))]
    found = [each for each in found if each[0] >= 0] or found  # `key` beside k0 is a label
    for position, name in enumerate(table.names):
        if stem.fullmatch(fold(name)):
            _check_lists(table, position)
    if not found:
        raise InputError(
            f"{table.source} has no columns for {wanted.name}, such as {wanted.name.lower()}0; "
            f"choose among {listed(table.names)} with {wanted.key}"
        )
    return [name for _, name in sorted(found)]


def _of_table(table: Table, wanted: Wanted, options: Options) -> Matrix:
    """Return a table's matrix, and tell the owner which columns it has."""
    shared = table.named and set(map(fold, wanted.like or ())) <= set(map(fold, table.names))
    given = wanted.columns or (shared and wanted.like)
    names = table.expanded(given or _vectors(table, wanted, options.guess))
    why = "beside the lists" if table.vectors and not wanted.columns else "not asked for"
    used = set(names)
    left_out = {name: why for name in table.names if name not in used}
    if not names:
        lists = {part: "a short list" for parts in table.vectors.values() for part in parts}
        names, left_out = choose(table, lists, options.guess, wanted.key)
        left_out |= lists
        if table.by_columns and len(names) > min(len(table), 16):
            raise InputError(
                f"{table.source}: {listed(names)} could be columns or rows; "
                f"save a matrix or a list of records, or name the columns with {wanted.key}"
            )
        if not options.guess:
            _check_order(table, names, wanted)
    if not names:
        raise InputError(f"{table.source} has no column of numbers.{reasons(left_out)}")
    read = f"{table.source} has {len(table):,} rows, and its columns for {wanted.name} are"
    log.warning("%s %s.%s", read, listed(names), reasons(left_out))
    values = _values(table, names, options, wanted.is_public)
    return Matrix(values, tuple(names) if table.named else None)


def _check_order(table: Table, names: Sequence[str], wanted: Wanted) -> None:
    """Refuse records whose columns would come in another order if one of them changed."""
    used = set(names)
    if len({tuple(name for name in order if name in used) for order in table.orders}) > 1:
        raise InputError(
            f"{table.source}: its records have {listed(names)} in several orders; "
            f"give one with {wanted.key}"
        )


def _vectors(table: Table, wanted: Wanted, guess: bool) -> list[str]:
    """Return the name of the column of lists to use, if there is one. Refuse a damaged one."""
    for position in range(len(table.names)):
        _check_lists(table, position)
    names = _matching(table.vectors, wanted) or list(table.vectors)
    if names[1:]:
        raise InputError(f"{table.source} has lists in {listed(names)}; choose with {wanted.key}")
    if names and not (_matching(table.vectors, wanted) or re.search("emb|vec", fold(names[0]))):
        parts = table.vectors[names[0]]
        if len(others := choose(table, set(parts), True, wanted.key)[0]) >= max(len(parts), 2):
            if not guess:
                raise InputError(
                    f"{table.source}: {wanted.name} could be the lists in {names[0]}, "
                    f"or {listed(others)}; choose with {wanted.key}"
                )
            return []
    return names


def _check_lists(table: Table, position: int) -> None:
    """Refuse a column with so many lists that one more could make it a matrix."""
    if not is_text(column := table.columns[position]):
        return
    if (lists := matches(column, LIST)).any() and 2 * (lists.sum() + 1) > len(table):
        sizes = [len(re.findall(r"[^\s,]*\d[^\s,]*", cell)) for cell in column.to_pylist()]
        row = next((i for i, size in enumerate(sizes) if size != sizes[0]), 0)
        raise table.bad_cell(row, position, "is not a whole list of numbers as long as the rest")


def _side_by_side(table: Table, chosen: Sequence[Sequence[str]], options: Options) -> list[Matrix]:
    """Return a matrix for each list of columns. A row with a gap in one is NaN in all."""
    values = _values(table, [name for names in chosen for name in names], options, False)
    parts = np.split(values, np.cumsum(list(map(len, chosen)))[:-1], axis=1)
    return [Matrix(part, tuple(names)) for part, names in zip(parts, chosen, strict=True)]


def _values(table: Table, names: Sequence[str], options: Options, is_public: bool) -> np.ndarray:
    """Return columns as numbers. A row with a gap is NaN, or refused if the rows are public."""
    values = np.ascontiguousarray(read_numbers(table, names, options.decimal))
    totals = False if is_public else find_summaries(table, values, options)
    if not (good := usable_rows(values)).all():
        row, column = np.argwhere(np.isnan(values))[0].tolist()
        problem = f"is missing, or is not a number within ±{LARGEST:g}"
        error = table.bad_cell(row, table.find(names[column]), problem)
        if is_public:
            raise error
        _note_unusable(good, str(error))
    values[~good | totals] = np.nan
    return values


def _note_unusable(good: np.ndarray, example: str) -> None:
    """Warn of unusable rows, or refuse them if they are most, since the columns must be wrong."""
    share = f"{np.sum(~good):,} of {len(good):,} rows"
    if 2 * good.sum() < len(good):
        raise InputError(f"{example}, and {share} cannot be used; fill them in or delete them")
    log.warning("%s. Such rows add nothing: %s.", example, share)


def from_python(
    name: str, value: Any, like: Sequence[str] | None = None, *, check_totals: bool = True
) -> tuple[Any, tuple[str, ...] | None]:
    """Return a table's matrix in the order of `like`, and its columns' names.

    An array stays as it is.
    """
    if not is_table(value):
        return value, None
    wanted = Wanted(name, key="an array of them", like=like)
    options = Options(guess=False, check_totals=False)
    table = dataclasses.replace(read_table(value, options), source=name)
    matrix = _of_table(table, wanted, options)
    if not wanted.is_public:
        options = Options(guess=False, check_totals=check_totals)
        otherwise = "say check_totals=false, or give a store an array"
        find_summaries(table, matrix.values, options, otherwise=otherwise)
    return aligned(matrix, like, "the private rows'"), matrix.columns
