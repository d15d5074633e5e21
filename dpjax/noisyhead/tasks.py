"""Reading a table of tasks: which columns, within which bounds, and which rows go together."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dpjax import settings
from dpjax.errors import InputError, count
from dpjax.io.tables.columns import choose, count_owners, reasons
from dpjax.io.tables.ids import read_ids
from dpjax.io.tables.layout import repeated_headers
from dpjax.io.tables.numbers import census, read_numbers
from dpjax.io.tables.read import Source, read_table
from dpjax.io.tables.summaries import find_summaries
from dpjax.io.tables.table import (
    FILLER,
    MISSING,
    Options,
    ReadingKeys,
    Table,
    label,
    labels,
    listed,
)
from dpjax.limits import check_limit
from dpjax.noisyhead.scaling import Columns

log = logging.getLogger("dpjax")

MOST_LEVELS = 100


class Tasks(NamedTuple):
    """Rows sorted by task, in the file's order within each."""

    columns: Columns
    values: np.ndarray  # the features, then the target
    task: np.ndarray  # from 0, without gaps

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.task)

    def first_rows(self, L: int | None) -> "Tasks":
        """Return the table with at most L examples and a query from each task."""
        if L is None:
            return self
        rank = np.arange(len(self.task)) - np.searchsorted(self.task, self.task)
        keep = rank <= check_limit("noisyhead", "L", count("L", L))
        return Tasks(self.columns, self.values[keep], self.task[keep])


def read_tasks(
    source: Source,
    task: str,
    target: str,
    features: Sequence[str] | None = None,
    bounds: Mapping[str, object] | None = None,
    categories: Mapping[str, object] | None = None,
    *,
    ids: str | None = None,
    guess: bool = True,
    **reading: Any,
) -> Tasks:
    """Read a table's tasks, with the `ReadingKeys` given. The owner is told what was understood."""
    options = Options([task, target], guess=guess, **reading)
    table = read_table(source, options)
    # Only in these two columns, since one record can add others.
    table = table.where(~repeated_headers(table, [table.find(task), table.find(target)]))
    groups = groups_of(table, task, ids, guess)
    if groups.max() < 0:
        raise InputError(f"{table.source}: column {task!r} is empty, so no row has a task")
    if groups.max() < 1:
        raise InputError(f"{table.source} has a single {task!r}; the head learns across many")
    named = groups >= 0
    columns, left_out = _describe(
        table.where(named), groups[named], task, target, features, bounds, categories, guess
    )
    check_limit("noisyhead", "D", columns.D)
    try:
        values = values_of(table, columns, options.decimal)
    except InputError as error:
        if features is None and f"column {columns.target!r}" not in str(error):
            raise InputError(f"{error} (to leave a column out, list features=[...])") from None
        raise
    keep = task_rows(table, columns, values, groups, options)
    if not keep.all():
        table, values = table.where(keep), values[keep]
        groups = np.unique(groups[keep], return_inverse=True)[1]
    if np.bincount(groups).max() < 2:
        raise InputError(
            f"{table.source}: no two rows share a {task!r}, so no prompt has an example; "
            "task must name the column that groups the rows"
        )
    read = (
        f"{table.source} has {len(table):,} rows in {groups.max() + 1:,} tasks, by {columns.task}"
    )
    used = f"{columns.target} is predicted from {listed(columns.features)}"
    log.warning("%s. %s.%s", read, used, reasons(left_out))
    _note_gaps(table, columns, values, groups)
    del table  # its text is most of the memory
    pa.default_memory_pool().release_unused()
    tasks = _without_gaps(columns, values, groups)
    _note_scaling(tasks)
    return tasks


def groups_of(table: Table, name: str, ids: str | None = None, guess: bool = True) -> np.ndarray:
    """Return each row's task, numbered by first appearance, or −1 where its cell is empty.

    Spellings of one label are one task: split in two, a person would lose half of their protection.
    """
    folded, index = read_ids(table, name, ids, guess)
    numbers = {each: i for i, each in enumerate(dict.fromkeys(filter(_is_name, folded)))}
    if merged := sum(map(_is_name, folded)) - len(numbers):
        log.warning("%d labels in %r only respell others, and count as those", merged, name)
    return np.array([numbers.get(each, -1) for each in folded])[index]


def _is_name(folded: str) -> bool:
    return bool(folded.strip(FILLER))


def task_rows(
    table: Table, columns: Columns, values: np.ndarray, groups: np.ndarray, options: Options
) -> np.ndarray:
    """Find the rows that belong to a task: they name one, and do not sum up others."""
    totals = find_summaries(table, values, options, groups)
    if (unowned := (groups < 0) & ~totals & ~np.isnan(values).all(1)).any():
        problem = "is not a label; fill it in or drop the row"
        raise table.bad_cell(int(unowned.argmax()), table.find(columns.task), problem)
    return (groups >= 0) & ~totals


def values_of(table: Table, columns: Columns, decimal: str | None) -> np.ndarray:
    """Return the features and then the target, with NaN for a gap or an undeclared level."""
    names, levels = [*columns.features, columns.target], dict(columns.categories)
    numbers = read_numbers(table, [x for x in names if x not in levels], decimal)
    if not levels:
        return numbers
    rest, parts = iter(numbers.T), []
    for name in names:
        parts.append(_indicators(table, name, levels[name]) if name in levels else next(rest))
    return np.column_stack(parts)


def _indicators(table: Table, name: str, levels: Sequence[str]) -> np.ndarray:
    """Return a column of 0 and 1 for each level but the first."""
    spellings, index = labels(table.columns[table.find(name)])
    found = np.equal.outer(list(map(_level, spellings)), list(map(_level, levels)))
    return np.where(found.any(1, keepdims=True), found[:, 1:], np.nan)[index]


def _level(spelling: str) -> str:
    """Return a level's usual spelling. Stored booleans are read as 0 and 1."""
    return {"true": "1", "false": "0"}.get(name := label(spelling), name)


def _note_gaps(table: Table, columns: Columns, values: np.ndarray, groups: np.ndarray) -> None:
    """Tell the owner which rows have gaps, and refuse a table that is left with no example."""
    gaps = np.isnan(values)
    if not (unusable := gaps.any(1)).any():
        return
    counts = dict(zip(_origins(columns), gaps.sum(0), strict=True))
    where = listed([f"{n:,} in {name}" for name, n in counts.items() if n])
    if np.bincount(groups, ~unusable).max() < 2:
        raise InputError(
            f"{table.source}: no task has two rows without a gap ({where}); see features="
        )
    log.warning(
        "%s: a gap leaves out %s of the rows, each within its own task (%s), first at %s",
        *(table.source, f"{unusable.sum():,}", where, table.place(int(unusable.argmax()))),
    )


def _without_gaps(columns: Columns, values: np.ndarray, groups: np.ndarray) -> Tasks:
    """Drop rows with gaps. A task that loses all keeps an empty one, as their number is public."""
    keep = ~np.isnan(values).any(1)
    if not keep.all():
        first = np.unique(groups, return_index=True)[1][np.bincount(groups, keep) == 0]
        keep[first], values[first] = True, [pair[0] if pair else 0 for pair in columns.ranges]
    order = np.flatnonzero(keep)[np.argsort(groups[keep], kind="stable")]
    return Tasks(columns, values.T.take(order, 1).T, groups[order])


def _origins(columns: Columns) -> list[str]:
    """Return the table's name for each column of the values."""
    widths = {name: len(levels) - 1 for name, levels in columns.categories}
    return [x for x in [*columns.features, columns.target] for _ in range(widths.get(x, 1))]


def _note_scaling(tasks: Tasks) -> None:
    """Tell the owner about columns that are clipped, have no bounds, or never vary."""
    names, ranges, within = _origins(tasks.columns), tasks.columns.ranges, np.diff(tasks.task) == 0
    varying = {tasks.columns.target}
    for name, pair, column in zip(names, ranges, tasks.values.T, strict=True):
        if pair and (share := np.mean((column < pair[0]) | (column > pair[1]))) > 0.01:
            log.warning("%.0f%% of %r lies outside its bounds, and is clipped", 100 * share, name)
        varying |= {name} if np.diff(column)[within].any() else set()
    if free := [name for name, pair in zip(names, ranges, strict=True) if not pair]:
        log.warning("no bounds for %s: the scale is found within the guarantee", listed(free))
    for name in (name for name in tasks.columns.features if name not in varying):
        log.warning("%r is constant within each task and adds only noise; see features=", name)


def _describe(
    table: Table,
    groups: np.ndarray,
    task: str,
    target: str,
    features: Sequence[str] | None,
    bounds: Mapping[str, object] | None,
    categories: Mapping[str, object] | None,
    guess: bool,
) -> tuple[Columns, dict[str, str]]:
    """Return the columns to use, and the reason for leaving out each other one."""
    bounds, categories = bounds or {}, categories or {}
    if not isinstance(bounds, Mapping):
        raise InputError(f"bounds must look like {{age: [0, 100]}}, got {bounds!r}")
    if not isinstance(categories, Mapping):
        raise InputError(f"categories must look like {{arm: [drug, placebo]}}, got {categories!r}")
    task, target = (table.names[table.find(name)] for name in (task, target))
    pairs = {
        x: _pair(name, pair) for name, pair in bounds.items() for x in table.expanded([str(name)])
    }
    levels = {table.names[table.find(str(k))]: _levels(k, x) for k, x in categories.items()}
    if features is None:
        declared = (pairs.keys() | levels.keys()) - {task, target}
        found, left_out = choose(table, {task, target, *declared}, guess, "features=[...]", groups)
        # Sorted by name, so that the order of a file's columns changes nothing.
        chosen = sorted([*found, *declared], key=str.casefold)
    else:
        chosen = table.expanded(
            [features] if isinstance(features, str) else list(map(str, features))
        )
        left_out = {x: "not in features" for x in table.names if x not in (task, target, *chosen)}
    if not chosen:
        raise InputError(
            f"{table.source} has no column of numbers to predict {target!r} from."
            + reasons(left_out)
        )
    for name in (names := [task, target, *chosen]):
        if names.count(name) > 1:
            raise InputError(f"column {name!r} is named twice among task, target and features")
    for name in levels.keys() - set(chosen) | levels.keys() & pairs.keys():
        raise InputError(f"{name!r} has categories, so it must be a feature, without bounds")
    for name in (x for x in chosen if features is not None and x not in levels and x not in pairs):
        numbers, text = census(table, table.find(name))
        levels |= {name: _levels_seen(table, name, guess)} if numbers.sum() < text.sum() else {}
    if not guess:
        _check_lists(table, chosen, groups)
    ends = tuple(map(pairs.get, [*chosen, target]))
    return Columns(task, target, tuple(chosen), ends, tuple(sorted(levels.items()))), left_out


def _check_lists(table: Table, chosen: Sequence[str], groups: np.ndarray) -> None:
    """Refuse a column of lists whose length the rows of one large task may have set."""
    for name, parts in table.vectors.items():
        if not set(parts).isdisjoint(chosen):
            owners = count_owners(census(table, table.find(parts[0]))[0], groups)
            if 2 * owners <= groups.max() + 2:
                raise InputError(
                    f"{table.source}: only {owners} of the tasks have lists of {len(parts)} "
                    f"numbers in {name!r}; leave it out with features=[...]"
                )


def _levels_seen(table: Table, name: str, guess: bool) -> tuple[str, ...]:
    """Return the levels that a column holds. A release must be given public ones."""
    seen = sorted(set(map(label, labels(table.columns[table.find(name)])[0])) - MISSING)
    if not guess:
        raise InputError(
            f"{name!r} is a category. A release publishes its levels, so list those that are "
            f"publicly known, as in 'categories={{{name}: [LEVEL, LEVEL]}}'"
        )
    return _levels(name, seen)


def _levels(name: str, levels: object) -> tuple[str, ...]:
    """Return a category's levels as text, and refuse a list that cannot be one."""
    given = tuple(map(str, levels)) if isinstance(levels, (list, tuple)) else ()
    if not 2 <= len(set(map(_level, given))) == len(given) <= MOST_LEVELS:
        raise InputError(
            f"the category {name!r} needs a list of 2 to {MOST_LEVELS} different levels"
        )
    return given


def _pair(name: str, pair: Any) -> tuple[float, float]:
    """Return a column's bounds as two numbers, and refuse any others."""
    try:
        low, high = (float(end) for end in ([] if isinstance(pair, str) else pair))
    except (TypeError, ValueError):
        low = high = math.nan
    if not -1e30 <= low < high <= 1e30:
        shown = str(pair).replace("'", "")
        raise InputError(f"the bounds of {name!r} must be [low, high] with low < high, got {shown}")
    return low, high


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableKeys(ReadingKeys):
    """The keys that name a table and describe its columns."""

    data: Path
    task: str
    target: str
    features: str | None = None  # [age, dose]
    bounds: str | None = None  # {age: [0, 100]}
    categories: str | None = None  # {arm: [drug, placebo]}
    ids: str | None = None  # "number" if 007 is 7, and else "text"

    def table_arguments(self) -> dict[str, Any]:
        """Return these keys as the arguments of `read_tasks`."""
        features = settings.structure("features", self.features)
        bounds = settings.structure("bounds", self.bounds)
        categories = settings.structure("categories", self.categories)
        if isinstance(features, dict):
            raise InputError(f"features must look like [age, dose], got {self.features}")
        names = {"task": self.task, "target": self.target, "ids": self.ids} | self.reading()
        return names | {"features": features, "bounds": bounds, "categories": categories}
