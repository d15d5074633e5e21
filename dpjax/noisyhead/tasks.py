"""Reading a table of tasks: which columns, within which bounds, and which rows go together."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpjax.errors import InputError, count
from dpjax.files.numbers import has_numbers, read_numbers
from dpjax.files.read import Source, read_table
from dpjax.files.table import Table
from dpjax.noisyhead.scaling import Columns

log = logging.getLogger("dpjax")

_ROW_NUMBERS = re.compile(r"(Unnamed: \d+|__index_level_\d+__)?")  # as pandas saves its index


class Tasks(NamedTuple):
    """Rows sorted by task, in the file's order within each."""

    columns: Columns
    values: np.ndarray  # the features, then the target
    task: np.ndarray  # from 0, without gaps

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.task)

    def first_rows(self, L: int | None) -> "Tasks":
        """At most L examples and a query from each task."""
        if L is None:
            return self
        rank = np.arange(len(self.task)) - np.searchsorted(self.task, self.task)
        keep = rank <= count("L", L)
        return Tasks(self.columns, self.values[keep], self.task[keep])


def read_tasks(
    source: Source,
    task: str,
    target: str,
    features: Sequence[str] | None = None,
    bounds: Mapping[str, Any] | None = None,
    decimal: str | None = None,
) -> Tasks:
    """The table's tasks. Notes on what was left out or clipped go to the log, for the owner."""
    table = read_table(source, [task, target])
    columns = _describe(table, task, target, features, bounds or {})
    names = [*columns.features, columns.target]
    groups = table.groups(task)
    values = _values(table, names, decimal, chosen_for_user=features is None)
    if groups.max() == 0:
        raise InputError(f"{table.source} has a single {task!r}; the head learns across many")
    if np.bincount(groups).max() < 2:
        raise InputError(
            f"{table.source}: no two rows share a {task!r}, so no prompt has an example; "
            "task must name the column that groups the rows"
        )
    for name, pair, column in zip(names, columns.bounds, values.T, strict=True):
        if pair and (share := np.mean((column < pair[0]) | (column > pair[1]))) > 0.01:
            log.warning("%.0f%% of %r lies outside its bounds, and is clipped", 100 * share, name)
    if free := [name for name, pair in zip(names, columns.bounds, strict=True) if not pair]:
        log.warning("no bounds for %s: each task is scaled by its own spread", ", ".join(free))
    order = np.argsort(groups, kind="stable")
    tasks = Tasks(columns, values[order], groups[order])
    changes = np.diff(tasks.values[:, :-1], axis=0)[np.diff(tasks.task) == 0].any(0)
    for name in np.array(columns.features)[~changes]:
        log.warning("%r is constant within each task and adds only noise; see features=", str(name))
    return tasks


def _values(
    table: Table, names: Sequence[str], decimal: str | None, chosen_for_user: bool
) -> np.ndarray:
    try:
        return read_numbers(table, names, decimal)
    except InputError as error:
        if chosen_for_user and f"column {names[-1]!r}" not in str(error):
            raise InputError(f"{error} (to leave a column out, list features=[...])") from None
        raise


def _describe(
    table: Table, task: str, target: str, features: Sequence[str] | None, bounds: Mapping[str, Any]
) -> Columns:
    roles = [table.find(task), table.find(target)]
    if features is None:
        features = _numeric_columns(table, roles)
    chosen = [table.find(name) for name in ([features] if isinstance(features, str) else features)]
    if not chosen:
        raise InputError(f"{table.source} has no column of numbers to predict {target!r} from")
    for position in roles + chosen:
        if (roles + chosen).count(position) > 1:
            name = table.names[position]
            raise InputError(f"column {name!r} is named twice among task, target and features")
    if not isinstance(bounds, Mapping):
        raise InputError(f"bounds must look like {{age: [0, 100]}}, got {bounds!r}")
    pairs = {table.find(str(name)): _pair(name, pair) for name, pair in bounds.items()}
    return Columns(
        *(table.names[position] for position in roles),  # type: ignore[arg-type]
        features=tuple(table.names[position] for position in chosen),  # type: ignore[misc]
        bounds=tuple(pairs.get(position) for position in [*chosen, roles[1]]),
    )


def _numeric_columns(table: Table, taken: Sequence[int]) -> list[str]:
    """Sorted by name, so that the order of a file's columns changes nothing."""
    chosen = []
    for position, name in enumerate(table.names):
        if position in taken or _ROW_NUMBERS.fullmatch(name):
            continue
        if has_numbers(table.columns[position]):
            chosen.append(name)
        else:
            log.warning("column %r holds no numbers, and is left out", name)
    return sorted(chosen, key=str.casefold)


def _pair(name: str, pair: Any) -> tuple[float, float]:
    try:
        low, high = (float(end) for end in ([] if isinstance(pair, str) else pair))
    except (TypeError, ValueError):
        low = high = math.nan
    if not -1e30 <= low < high <= 1e30:
        shown = str(pair).replace("'", "")
        raise InputError(f"the bounds of {name!r} must be [low, high] with low < high, got {shown}")
    return low, high
