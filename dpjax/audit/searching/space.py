"""The pairs that a search may try, as flat numbers, and the inputs that those stand for."""

import dataclasses
import math
import numbers
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from dpjax.audit.adjacency import L1, LINF, REPLACE, leaves_of
from dpjax.errors import InputError

_MOST_NUMBERS = 2**20
_GRID = 2.0**-8  # of answers, so that a step of 1 is exact in any float

Form = tuple[tuple[int, ...], np.dtype, type]  # an array's row shape, dtype and Python type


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
    forms: list[Form]
    example: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray  # which columns are integers
    limits: np.ndarray  # of each column's dtype
    outside: bool
    resize: bool = True

    @property
    def of_rows(self) -> bool:
        return self.adjacency not in (L1, LINF)

    def inputs(self, pair: Pair, xp: ModuleType = np) -> tuple[Any, Any]:
        """Turn a pair into the mechanism's two inputs, in NumPy or with `xp` in JAX."""

        def table(row: Any) -> Any:
            if row is None:
                return pair.rest
            parts = [pair.rest, row[None]] if pair.place else [row[None], pair.rest]
            return xp.concatenate(parts)

        return self.data(table(pair.old)), self.data(table(pair.new))

    def data(self, table: Any) -> Any:
        """Turn a table of numbers into an input of the example's form."""
        leaves, first = [], 0
        for shape, dtype, kind in self.forms:
            part, first = table[:, first : first + math.prod(shape)], first + math.prod(shape)
            part = part.reshape((len(table), *shape) if self.of_rows else shape)
            if isinstance(part, jax.Array):
                leaves.append(part.astype(jax.dtypes.canonicalize_dtype(dtype)))
                continue
            with np.errstate(over="ignore"):
                part = part.astype(dtype)
            leaves.append(part if kind is np.ndarray else kind(part.tolist()))
        return jax.tree.unflatten(self.tree, leaves)

    def nearest_valid(self, pair: Pair) -> Pair:
        """Return the nearest pair that is adjacent, of the right types and, if asked, in bounds."""
        if self.of_rows:
            old = None if pair.old is None else self._allowed(pair.old)
            return pair._replace(old=old, new=self._allowed(pair.new))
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

    def _allowed(self, row: np.ndarray) -> np.ndarray:
        rounded = np.round(np.nan_to_num(row)).clip(*self.limits)
        row = np.where(self.whole, rounded, row)
        return row if self.outside else row.clip(self.low, self.high)

    def how_outside(self, pair: Pair) -> str:
        """Say how the pair leaves what the user described, or return "" if it does not."""
        parts = [x for x in (pair.rest, pair.old, pair.new) if x is not None]
        if not all(np.isfinite(x).all() for x in parts):
            return "holds NaN or infinity"
        if not all(((self.low <= x) & (x <= self.high)).all() for x in parts):
            return "holds values outside the bounds"
        if self.adjacency == REPLACE and len(pair.rest) + 1 != len(self.example):
            return "has fewer rows than the example"
        return ""


def space_of(example: Any, adjacency: str, bounds: Any, outside: bool) -> Space:
    """Check an example and its bounds, and return the space of pairs that they describe."""
    leaves, tree = leaves_of(example)
    arrays, of_rows = list(map(_numeric, leaves)), adjacency not in (L1, LINF)
    if not arrays or not all(x.size for x in arrays):
        raise InputError("the example is empty")
    if (size := sum(x.size for x in arrays)) > _MOST_NUMBERS:
        raise InputError(f"the example has {size:,} numbers; give one of {_MOST_NUMBERS:,} at most")
    if of_rows and (len(sizes := {x.shape[:1] for x in arrays}) > 1 or sizes == {()}):
        raise InputError(
            f"under {adjacency}, each array of the example needs the same number of rows, got "
            f"shapes {', '.join(str(x.shape) for x in arrays)}; keep what is public in the function"
        )
    forms = [
        (
            x.shape[1:] if of_rows else x.shape,
            x.dtype,
            type(leaf) if _is_plain(leaf) else np.ndarray,
        )
        for x, leaf in zip(arrays, leaves, strict=True)
    ]
    table = np.hstack([x.reshape(len(x) if of_rows else 1, -1) for x in arrays], dtype=float)
    if not np.isfinite(table).all():
        raise InputError("the example must be an ordinary input, without NaN or infinity")
    widths = [math.prod(shape) for shape, _, _ in forms]
    whole = np.repeat([x.dtype.kind in "biu" for x in arrays], widths)
    limits = np.repeat([_limits(x) for x in arrays], widths, 0).T
    low, high = (
        _example_bounds(table, of_rows) if bounds is None else _given_bounds(bounds, tree, forms)
    )
    low, high = np.where(whole, [np.ceil(low), np.floor(high)], [low, high]).clip(*limits)
    if (low > high).any():
        raise InputError("the example holds integers, and none lies within the bounds")
    table = table if outside else table.clip(low, high)
    facts = {"example": table, "low": low, "high": high, "whole": whole, "limits": limits}
    return Space(adjacency=adjacency, tree=tree, forms=forms, outside=bool(outside), **facts)


def _is_plain(leaf: Any) -> bool:
    return type(leaf) in (list, tuple, float, int, bool)


def _numeric(leaf: Any) -> np.ndarray:
    if _is_plain(leaf) or isinstance(leaf, (np.ndarray, np.generic, jax.Array)):
        try:
            if (array := np.asarray(leaf)).dtype.kind in "biuf":
                return array
        except ValueError:
            raise InputError("the example's rows must be of one length") from None
    kind = getattr(leaf, "dtype", None) or type(leaf).__name__
    raise InputError(f"the example must be arrays of real numbers, and it holds {kind}")


def _limits(array: np.ndarray) -> tuple[float, float]:
    """Return a dtype's range. Integers stay within 32 bits for JAX, unless the example does not."""
    if array.dtype.kind in "bf":
        return (0, 1) if array.dtype.kind == "b" else (-1e300, 1e300)
    most, info = 2**31 - 1 if np.abs(array).max() < 2**30 else 2**53, np.iinfo(array.dtype)
    return max(info.min, -most), min(info.max, most)


def _example_bounds(table: np.ndarray, of_rows: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's range, or that of all the answers. A single value gets room to move."""
    low, high = (f(table, 0 if of_rows else None) + 0 * table[0] for f in (np.min, np.max))
    return low - (low == high), high + (low == high)


def _given_bounds(bounds: Any, tree: PyTreeDef, forms: list[Form]) -> tuple[np.ndarray, np.ndarray]:
    try:
        shared = len(forms) == 1 and not isinstance(bounds, dict)
        shared = shared or all(isinstance(each, numbers.Real) for each in bounds)
        pairs = [bounds] * len(forms) if shared else tree.flatten_up_to(bounds)
        low, high = (
            np.concatenate(
                [
                    np.broadcast_to(np.asarray(end, float), form[0]).ravel()
                    for end, form in zip(ends, forms, strict=True)
                ]
            )
            for ends in zip(*pairs, strict=True)
        )
    except (TypeError, ValueError):
        raise InputError(
            "bounds must be (low, high), each a number or one for every column; for an example of "
            "several arrays, it may be such a pair in the place of each"
        ) from None
    if not (np.isfinite([low, high]).all() and (low <= high).all()):
        raise InputError("bounds must be finite, with the low one first")
    return low, high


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
