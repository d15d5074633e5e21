"""The pairs that a search may try, as flat numbers, and the inputs that those stand for."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from dpjax.audit.pairs import L1, LINF, REPLACE, is_pandas, leaves_of
from dpjax.errors import InputError

_MOST_NUMBERS = 2**24
_GRID = 2.0**-8  # of answers, so that a step of 1 is exact in any float


class Part(NamedTuple):
    """One array or DataFrame of the example, as columns of numbers."""

    table: np.ndarray  # a row for each record, or one row for a vector of answers
    shape: tuple[int, ...]  # of a row
    columns: np.ndarray  # for each: the least and the most that it holds, is whole, may be NaN
    restore: Callable[[np.ndarray], Any]  # from such a table to the example's type
    names: tuple[Any, ...] = ()  # of a DataFrame's columns
    coded: tuple[int, ...] = ()  # those that hold codes, for text or categories


class Pair(NamedTuple):
    """Two data sets that share the rows `rest`, or the two vectors of answers `old` and `new`."""

    name: str
    rest: np.ndarray
    old: np.ndarray | None  # None if the new row is added
    new: np.ndarray
    place: int = -1  # of the row that differs: 0 or −1


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Space:
    """A row has one column for each number in it. A vector of answers is a single row."""

    adjacency: str
    tree: PyTreeDef
    parts: list[tuple[int, Callable[[np.ndarray], Any]]]  # each one's width and `restore`
    example: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray  # which columns are integers
    limits: np.ndarray  # of each column's dtype
    gaps: np.ndarray  # the columns in which NaN is tried
    outside: bool
    resize: bool = True

    @property
    def of_rows(self) -> bool:
        """Return whether neighbours differ in a row, and not in a vector of answers."""
        return self.adjacency not in (L1, LINF)

    def inputs(self, pair: Pair) -> tuple[Any, Any]:
        """Turn a pair into the mechanism's two inputs."""

        def table(row: np.ndarray | None) -> np.ndarray:
            if row is None:
                return pair.rest
            return np.vstack([pair.rest, row] if pair.place else [row, pair.rest])

        return self.data(table(pair.old)), self.data(table(pair.new))

    def data(self, table: np.ndarray) -> Any:
        """Turn a table of numbers into an input of the example's form."""
        widths, restorers = zip(*self.parts, strict=True)
        tables = np.hsplit(table, np.cumsum(widths)[:-1])
        return jax.tree.unflatten(self.tree, [f(x) for f, x in zip(restorers, tables, strict=True)])

    def nearest_valid(self, pair: Pair) -> Pair:
        """Return the nearest pair that is adjacent, of the right types and, if asked, in bounds."""
        if self.of_rows:
            old = None if pair.old is None else self.valid_row(pair.old)
            return pair._replace(old=old, new=self.valid_row(pair.new))
        grid, step = np.where(self.whole, 1, _GRID), (pair.new - pair.old).clip(-1, 1)
        if self.adjacency == L1:
            step = step / max(np.abs(step).sum(), 1)
        step = np.trunc(step / grid + 1e-9 * np.sign(step)) * grid
        low, high = self.limits if self.outside else (self.low, self.high)
        low, high = np.ceil(low / grid) * grid, np.floor(high / grid) * grid
        step = step.clip(low - high, high - low)
        old = np.round(pair.old / grid) * grid
        old = old.clip(low - step.clip(max=0), high - step.clip(min=0))
        return pair._replace(old=old, new=old + step)

    def valid_row(self, row: np.ndarray) -> np.ndarray:
        """Return the nearest row that the columns' types, and if asked their bounds, allow."""
        row = np.where(np.isnan(row) & ~self.gaps, self.low, row)
        row = np.where(self.whole, np.round(row).clip(*self.limits), row)
        return row if self.outside else row.clip(self.low, self.high)

    def how_outside(self, pair: Pair) -> str:
        """Say how the pair leaves what the user described, or return "" if it does not."""
        parts = [x for x in (pair.rest, pair.old, pair.new) if x is not None]
        is_complete = ~np.isnan(self.example).any(0)
        if any((np.isinf(x) | np.isnan(x) & is_complete).any() for x in parts):
            return "holds NaN or infinity"
        if any(((x < self.low) | (x > self.high)).any() for x in parts):
            return "holds values outside the bounds"
        if self.adjacency == REPLACE and len(pair.rest) + 1 != len(self.example):
            return "has fewer rows than the example"
        return ""


def space_of(example: Any, adjacency: str, bounds: Any, outside: bool) -> Space:
    """Check an example and its bounds, and return the space of pairs that they describe."""
    (leaves, tree), of_rows = leaves_of(example), adjacency not in (L1, LINF)
    parts = [_frame_part(x) if is_pandas(x) and of_rows else _part(x, of_rows) for x in leaves]
    if not parts or not all(part.table.size for part in parts):
        raise InputError("the example is empty")
    if len({len(part.table) for part in parts}) > 1:
        raise InputError(
            f"under {adjacency}, each array of the example needs the same number of rows, got "
            f"{', '.join(str(len(x.table)) for x in parts)}; keep what is public in the function"
        )
    table = np.hstack([part.table for part in parts])
    if table.size > _MOST_NUMBERS:
        raise InputError(f"the example has {table.size:,} numbers, and {_MOST_NUMBERS:,} may be")
    if not (of_rows or np.isfinite(table).all()):
        raise InputError(f"under {adjacency}, answers that are NaN or infinite have no distance")
    *limits, whole, takes_nan = np.vstack([part.columns for part in parts]).T
    low, high = (
        _example_bounds(table, of_rows) if bounds is None else _given_bounds(bounds, tree, parts)
    )
    low, high = np.where(whole, [np.ceil(low), np.floor(high)], [low, high]).clip(*limits)
    if (low > high).any():
        raise InputError("the example holds integers, and none lies within the bounds")
    return Space(
        adjacency=adjacency,
        tree=tree,
        parts=[(part.table.shape[1], part.restore) for part in parts],
        example=table if outside else table.clip(low, high),
        low=low,
        high=high,
        whole=whole > 0,
        limits=np.array(limits),
        gaps=takes_nan > 0 if outside else np.isnan(table).any(0),
        outside=bool(outside),
    )


def _part(leaf: Any, of_rows: bool) -> Part:
    """Return an array, a number or a list of numbers as columns."""
    is_plain = type(leaf) in (list, tuple, float, int, bool)
    try:
        array = np.asarray(leaf)
    except ValueError:
        raise InputError("the example's rows must be of one length") from None
    if array.dtype.kind not in "biuf" or not (is_plain or hasattr(leaf, "__array_namespace__")):
        held = type(leaf).__name__ if is_pandas(leaf) or array.dtype == object else array.dtype
        raise InputError(f"the example must be arrays of real numbers, and it holds {held}")
    if of_rows and not array.ndim:
        raise InputError(
            "each array of the example needs rows; keep what is public in the function"
        )
    shape, kind = array.shape[of_rows:], type(leaf) if is_plain else None
    table = array.reshape(len(array) if of_rows else 1, math.prod(shape)).astype(float)
    columns = np.tile(_column_type(array.dtype, table), (table.shape[1], 1))
    whole_shape = (-1, *shape) if of_rows else shape
    return Part(table, shape, columns, functools.partial(_as_array, whole_shape, array.dtype, kind))


def _as_array(shape: tuple[int, ...], dtype: np.dtype, kind: type | None, table: np.ndarray) -> Any:
    with np.errstate(over="ignore"):
        array = table.reshape(shape).astype(dtype)
    return kind(array.tolist()) if kind else array


def _frame_part(leaf: Any) -> Part:
    """Return a DataFrame or a Series as columns. Text and categories become whole codes."""
    frame, tables, columns, labels = leaf if leaf.ndim == 2 else leaf.to_frame(), [], [], {}
    if frame.empty:
        raise InputError("the example is empty")
    for place, (_, series) in enumerate(frame.items()):
        if series.dtype.kind in "biuf":
            tables.append(series.to_numpy(float, na_value=np.nan))
            *most, takes_nan = _column_type(np.dtype(series.dtype.type), tables[-1])
            columns.append((*most, takes_nan or not isinstance(series.dtype, np.dtype)))
        else:
            codes, values = series.factorize()
            labels[place] = dict(enumerate(values))
            tables.append(np.where(codes < 0, np.nan, codes))
            columns.append((0, max(len(values) - 1, 0), True, True))
    restore = functools.partial(_as_frame, leaf.iloc[:0].copy(), labels)
    table, names = np.column_stack(tables), tuple(frame.columns)
    return Part(table, table.shape[1:], np.array(columns, float), restore, names, tuple(labels))


def _as_frame(empty: Any, labels: dict[int, dict[int, Any]], table: np.ndarray) -> Any:
    """Return the table as a DataFrame or a Series with the columns and dtypes of `empty`."""
    like = empty if empty.ndim == 2 else empty.to_frame()
    frame = type(like)(table)
    for place, values in labels.items():
        frame[place] = frame[place].map(values)
    frame = frame.astype(dict(enumerate(like.dtypes))).set_axis(like.columns, axis=1)
    return frame if empty.ndim == 2 else frame.iloc[:, 0].rename(empty.name)


def _column_type(dtype: np.dtype, values: np.ndarray) -> tuple[float, float, bool, bool]:
    """Return a row of `Part.columns`. Integers keep to 32 bits for JAX, if the values do."""
    if dtype.kind in "bf":
        return (0, 1, True, False) if dtype.kind == "b" else (-1e300, 1e300, False, True)
    most = 2**53 if (np.abs(values) >= 2**30).any() else 2**31 - 1
    return max(np.iinfo(dtype).min, -most), min(np.iinfo(dtype).max, most), True, False


def _example_bounds(table: np.ndarray, of_rows: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's range, or that of all the answers. A single value gets room to move."""
    finite = np.ma.masked_invalid(table if of_rows else table.T)
    low, high = (np.resize(x.filled(0), table.shape[1]) for x in (finite.min(0), finite.max(0)))
    return low - (low == high), high + (low == high)


def _given_bounds(bounds: Any, tree: PyTreeDef, parts: list[Part]) -> tuple[np.ndarray, np.ndarray]:
    """Return the user's bounds for each column."""
    try:
        shared = len(parts) == 1 and (not isinstance(bounds, dict) or tree.num_nodes == 1)
        shared = shared or all(isinstance(each, numbers.Real) for each in bounds)
        pairs = [bounds] * len(parts) if shared else tree.flatten_up_to(bounds)
        low, high = np.hstack([_part_bounds(*each) for each in zip(pairs, parts, strict=True)])
    except (TypeError, ValueError):
        raise InputError(
            "bounds must be (low, high), each a number or one for every column; for an example of "
            "several arrays, it may be such a pair in the place of each, and for a DataFrame a "
            "dict of such pairs by the names of its columns of numbers"
        ) from None
    if not (np.isfinite([low, high]).all() and (low <= high).all()):
        raise InputError("bounds must be finite, with the low one first")
    return low, high


def _part_bounds(given: Any, part: Part) -> np.ndarray:
    """Return one part's low and high bounds. Unnamed columns of a DataFrame keep their range."""
    if isinstance(given, Mapping) and part.names:
        ends = np.array(_example_bounds(part.table, True))
        for name, pair in given.items():
            ends[:, part.names.index(name)] = pair
    else:
        low, high = (np.broadcast_to(np.asarray(end, float), part.shape).ravel() for end in given)
        ends = np.array([low, high])
    coded = list(part.coded)
    ends[:, coded] = part.columns[coded, :2].T
    return ends


def describe(space: Space, pair: Pair, tried: int, is_violated: bool) -> list[str]:
    """Return the notes that describe the hardest pair in words."""
    old, new = (x is not None and _format_row(x) for x in (pair.old, pair.new))
    if not space.of_rows:
        values = f"A is {old}, and B is {new}"
    elif pair.old is None:
        values = f"B has the row {new}, and A only the other {len(pair.rest):,}"
    else:
        values = f"A has the row {old} where B has {new}, beside {len(pair.rest):,} others"
    notes = [f"The hardest of {tried} pairs: {pair.name}. {values}."]
    if is_violated and (how := space.how_outside(pair)):
        notes.append(
            f"This pair {how}. If no such input can reach the mechanism, search again with "
            "outside=False (--inside)."
        )
    return notes


def _format_row(row: np.ndarray) -> str:
    numbers = [f"{x + 0.0:.6g}" for x in row[:12]]
    if len(row) > 12:
        numbers.append("...")
    return f"[{', '.join(numbers)}]"
