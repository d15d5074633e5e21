"""A table's rows as prompts. What a row becomes depends on its own task and public bounds alone."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dpjax.errors import InputError
from dpjax.limits import memory_limit
from dpjax.noisyhead.prompts import EXAMPLES, Features, Prompts

_EXAMPLES = 32
_REACH = 4.0  # scaled values stop here, or a task with almost no spread would give huge ones


@dataclasses.dataclass(frozen=True)
class Columns:
    """A table's public description. `bounds` has an entry for each feature, then the target.

    A feature with `categories` stands for an indicator of each level but the first. With
    `unscaled`, a column without bounds keeps its own unit, and is not scaled by each task's spread.
    """

    task: str
    target: str
    features: tuple[str, ...]
    bounds: tuple[tuple[float, float] | None, ...]
    categories: tuple[tuple[str, tuple[str, ...]], ...] = ()
    unscaled: bool = False

    @property
    def ranges(self) -> list[tuple[float, float] | None]:
        """The bounds of each column of values: a category has a pair for each indicator."""
        levels = dict(self.categories)
        ranges: list[tuple[float, float] | None] = []
        for name, pair in zip([*self.features, self.target], self.bounds, strict=True):
            ranges += [(0.0, 1.0)] * (len(levels[name]) - 1) if name in levels else [pair]
        return ranges

    @property
    def D(self) -> int:
        """The number of features, with each indicator counted."""
        return len(self.ranges) - 1

    def as_json(self) -> dict[str, Any]:
        """Return the description as it is saved, without what is at its default."""
        return {name: value for name, value in vars(self).items() if value not in ((), False)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Columns":
        """Return the description that `as_json` saved."""
        bounds = tuple(pair and tuple(pair) for pair in saved["bounds"])
        levels = tuple((name, tuple(each)) for name, each in saved.get("categories", ()))
        names = saved["task"], saved["target"], tuple(saved["features"])
        return cls(*names, bounds, levels, saved.get("unscaled", False))


class Scaled(NamedTuple):
    """Each row as the query of a prompt. Its prediction is centre + scale·answer."""

    features: Features  # of NumPy arrays
    centre: np.ndarray  # NaN for a row with no examples
    scale: np.ndarray


class _Column(NamedTuple):
    """One column's values, scaled by each query's own examples."""

    own: np.ndarray  # each query's scaled value
    shifted: np.ndarray  # every row's, about its task's mean
    mean: np.ndarray  # of that, over each query's examples
    inverse: np.ndarray  # of the unit
    centre: np.ndarray
    unit: np.ndarray


def scale_rows(
    columns: Columns,
    values: np.ndarray,
    task: np.ndarray,
    rows: np.ndarray | slice = slice(None),
    L: int | None = None,
    reads: str | None = None,
) -> Scaled:
    """Make each row a query, with the other rows of its task that have a target as examples.

    Every column is centred on the examples' mean. One with bounds is clipped to them first, and
    its unit is a quarter of their range. One without takes the examples' standard deviation,
    unless the columns are `unscaled`.

    Args:
        columns: The bounds.
        values: The features and then the target, which is NaN where it is unknown; (rows, D + 1).
        task: Each row's task, numbered from 0 without gaps.
        rows: Only these are returned.
        L: The public length, if there is one.
        reads: What the method reads beyond Z. Of whole examples it gets the first L, or 32.
    """
    known = ~np.isnan(values[:, -1])
    size, mine, D = np.bincount(task, known), task[rows], columns.D
    examples = size[mine] - known[rows]
    width = (D + 1) * (8 * (L or _EXAMPLES) if reads == EXAMPLES else D + 1 if reads else 2)
    if 16 * len(mine) * width > memory_limit():
        raise InputError(f"{len(mine):,} prompts of {D:,} features cannot fit in memory")

    def examples_mean(terms: np.ndarray) -> np.ndarray:
        return (np.bincount(task, terms)[mine] - terms[rows]) / np.maximum(examples, 1)

    def scaled(column: np.ndarray, pair: tuple[float, float] | None) -> _Column:
        column = np.clip(column, *pair) if pair else column
        # Work about the task's mean, so that a large offset does not swamp the spread.
        offset = (np.bincount(task, np.where(known, column, 0)) / np.maximum(size, 1))[task]
        shifted = np.where(known, column - offset, 0)
        mean, offset = examples_mean(shifted), offset[rows]
        variance = examples_mean(shifted**2) - mean**2
        rounding = 1e-12 * (shifted[rows] ** 2 + mean**2) + (1e-14 * offset) ** 2
        spread = np.sqrt(np.where(variance > rounding, variance, 0))
        free, reach = (1.0, np.inf) if columns.unscaled else (spread, _REACH)
        unit = ((pair[1] - pair[0]) / 4 if pair else free) * (examples > 0)
        inverse = np.divide(1, unit, out=np.zeros_like(unit), where=unit > 0)
        own = np.clip((column[rows] - offset - mean) * inverse, -reach, reach)
        # Rounding must not pass for a tiny spread, where a method looks for a column's size.
        if columns.unscaled:
            own *= np.abs(column[rows] - offset - mean) > 1e-13 * np.abs(offset)
            inverse *= spread > 0
        return _Column(own, shifted, mean, inverse, offset + mean, unit)

    def covariance(a: _Column, b: _Column) -> np.ndarray:
        return (examples_mean(a.shifted * b.shifted) - a.mean * b.mean) * a.inverse * b.inverse

    # A column at a time, so that a long table needs little memory.
    y, held = scaled(values[:, -1], columns.ranges[-1]), []
    query, context = np.empty((2, len(mine), D))
    for i, pair in enumerate(columns.ranges[:-1]):
        x = scaled(values[:, i], pair)
        query[:, i], context[:, i] = x.own, covariance(x, y)
        held += [x] if reads else []
    more: dict[str, Any] = {}
    if reads == EXAMPLES:
        where, mask = _other_rows(task, known, np.arange(len(task))[rows], L or _EXAMPLES)
        tokens = [(c.shifted[where] - c.mean[:, None]) * c.inverse[:, None] for c in (*held, y)]
        tokens = [np.where(mask, each, 0) for each in tokens]  # the rest are other tasks' rows
        more["examples"] = Prompts(np.stack(tokens[:-1], -1), tokens[-1], query, None, mask)
    elif reads:
        more["count"] = examples
        gram = more["gram"] = np.empty((len(mine), D + 1, D + 1), np.float32)
        with np.errstate(over="ignore"):
            for (i, a), (j, b) in itertools.combinations_with_replacement(enumerate([*held, y]), 2):
                gram[:, i, j] = gram[:, j, i] = context[:, i] if i < j == D else covariance(a, b)
    features = Features(query, context, y.own, L, **more)  # type: ignore[arg-type]
    return Scaled(features, np.where(examples > 0, y.centre, np.nan), y.unit)


def _other_rows(
    task: np.ndarray, known: np.ndarray, rows: np.ndarray, L: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first L other known rows in the task of each of `rows`, and which exist."""
    order = np.argsort(np.where(known, task, len(task)), kind="stable")
    size, place = np.bincount(task, known).astype(int), np.argsort(order)
    first = (np.cumsum(size) - size)[task[rows], None]
    at = first + np.arange(L)
    at += at >= place[rows, None]
    return order[np.minimum(at, len(task) - 1)], at < first + size[task[rows], None]
