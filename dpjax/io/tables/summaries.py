"""Rows that sum up others. They hold other people's data, and would count as one more record.

A label says little, since a person may be named Mean. So such a row is told by its arithmetic:
its numbers are the sums or the means of the rows next to it, too closely for that to be chance.
"""

import logging

import numpy as np

from dpjax.errors import InputError
from dpjax.io.tables.table import Options, Table, is_text, labels, listed

log = logging.getLogger("dpjax")

_COLUMNS = 8  # more would add time, and little evidence
_NEAREST = 3  # the cells that show how common a value is in its column
_ODDS_AT_END = 1e3  # against chance, for the first or last row
_ODDS_WITHIN = 1e5  # for any other, times the rows that it sums up, as there are many to try
_MANY = 8  # rows, from which one that comes near their sum is no chance either
_STALE = 0.1  # how near: a total may be rounded, or count rows that have since gone
_FOOT = 6  # rows under a table that may hold its statistics, such as a count, a maximum and a sum
_TASKS = 12  # the first ones, which show whether each task has a subtotal
_ODDS_EACH, _ODDS_TOGETHER = 10, 1e7  # for one of their subtotals, and for all
_MISS = 0.3  # the share of a summary's cells that may be neither a sum nor a mean


def find_summaries(
    table: Table,
    values: np.ndarray,
    options: Options,
    groups: np.ndarray | None = None,
    otherwise: str = "say check_totals=false",
) -> np.ndarray:
    """Find the rows that sum up others. A release refuses them.

    In a table of tasks, `groups` is each row's task and the last column of `values` is the target.
    """
    found = np.zeros(len(table), bool)
    if not options.check_totals:
        return found
    has_target = ~np.isnan(values[:, -1])  # a row without one is there to be predicted
    values = _unrelated(values[:, :_COLUMNS])
    rows = np.flatnonzero(~np.isnan(values).all(1))
    # Each pass uncovers the next level, such as a grand total of subtotals.
    while more := _one_pass(values[rows]):
        found[rows[more]] = True
        rows = np.delete(rows, more)
    if groups is not None:
        found |= _closing_rows(table, groups) & has_target
        rows = rows[has_target[rows]]
        found[rows[_subtotals(values[rows], groups[rows])]] = True
    places = [table.place(row) for row in np.flatnonzero(found).tolist()]
    if places and not options.guess:
        raise InputError(
            f"{table.source}, {places[0]} seems to sum up other rows"
            + (f", as do {listed(places[1:])}" if places[1:] else "")
            + f"; delete such rows, or if they are records, {otherwise}"
        )
    if places:
        log.warning("%s: rows that sum up others are not used: %s", table.source, listed(places))
    return found


def _closing_rows(table: Table, groups: np.ndarray) -> np.ndarray:
    """Find subtotals by their place: one name ends each group, where all other names differ."""
    last = np.append(groups[1:] != groups[:-1], True)
    if 3 <= last.sum() == len(np.unique(groups)) and 3 * last.sum() <= len(groups):
        for column in filter(is_text, table.columns):
            if len(column.filter(last).unique()) > 1:
                continue
            spellings, index = labels(column)
            name = spellings[index[-1]].strip()
            are_names = name and max(len(each.split()) for each in spellings) <= 3
            if are_names and len(spellings) == np.sum(~last) + 1:
                return last
    return np.zeros(len(groups), bool)


def _subtotals(values: np.ndarray, groups: np.ndarray) -> list[int]:
    """List the rows that sum up a task. One may be chance, but not one for nearly every task."""
    if not len(values):
        return []
    ordered = _sorted_columns(values)
    # A subtotal may have a name of its own, such as "North total", and then follows its task.
    is_alone = np.bincount(groups + 1)[groups + 1] == 1
    joined = np.where(is_alone, np.roll(groups, 1), groups)
    for owners, step in [(groups, 1), (groups, -1), (joined, 1)]:
        order = np.argsort(owners, kind="stable")
        edges = np.flatnonzero(np.diff(owners[order], prepend=-2, append=-2))
        spans = np.column_stack([edges[:-1], edges[1:]])[np.diff(edges) > 2]
        first = [_odds_of_last(values[order[a:b][::step]], ordered) for a, b in spans[:_TASKS]]
        likely = [odds for odds in first if odds > np.log(_ODDS_EACH)]
        if len(likely) >= max(3, 0.75 * len(first)) and sum(first) > np.log(_ODDS_TOGETHER):
            tasks = (order[a:b][::step] for a, b in spans)
            return [x[-1] for x in tasks if _odds_of_last(values[x], ordered) > np.log(_ODDS_EACH)]
    return []


def _statistics_at_foot(values: np.ndarray, ordered: list[np.ndarray]) -> list[int]:
    """List the last rows, if one of them sums up the table without those between."""
    for end in range(max(len(values) - _FOOT, 3), len(values) - 1):
        total, count = np.nansum(values[:end], 0), np.sum(~np.isnan(values[:end]), 0)
        targets = np.stack([total, total / np.maximum(count, 1)])
        for row in values[end + 1 :]:
            is_near = np.isclose(row, targets, rtol=0.01, atol=0.01).any(0) | np.isnan(row)
            if not is_near.all():  # far quicker to tell than the odds
                continue
            if _odds_of_last(np.vstack([values[:end], row]), ordered) > np.log(_ODDS_WITHIN):
                return list(range(end, len(values)))
    return []


def _odds_of_last(block: np.ndarray, ordered: list[np.ndarray]) -> float:
    """Weigh the evidence that a block's last row sums up its others, as the log of the odds."""
    return float(sum(_log_odds(*each, False)[-1] for each in zip(block.T, ordered, strict=True)))


def _sorted_columns(values: np.ndarray) -> list[np.ndarray]:
    return [np.sort(column[~np.isnan(column)]) for column in values.T]


def _unrelated(values: np.ndarray) -> np.ndarray:
    """Keep one of the columns that rank rows alike, as a price does with and without its tax."""
    top = values[:200]
    kept = {np.sign(column[:, None] - column).tobytes(): i for i, column in enumerate(top.T)}
    return values[:, sorted(kept.values())]


def _one_pass(values: np.ndarray) -> list[int]:
    """List the rows that sum up those above them, or else those below."""
    if len(values) < 3:
        return []
    ordered = _sorted_columns(values)
    return (
        _summaries_below(values, ordered)
        or [len(values) - 1 - row for row in _summaries_below(values[::-1], ordered)]
        or _statistics_at_foot(values, ordered)
    )


def _summaries_below(values: np.ndarray, ordered: list[np.ndarray]) -> list[int]:
    """List the rows that sum up all the rows since the last such row."""
    found: list[int] = []
    start, size = 0, 64
    while start + 2 < len(values):
        block = values[start : start + size]
        is_last = start + size >= len(values)
        odds = sum(_log_odds(*column, is_last) for column in zip(block.T, ordered, strict=True))
        above = np.arange(len(block))
        needed = np.where(above < 2, np.inf, np.log(_ODDS_WITHIN * np.maximum(above, 1)))
        if is_last:
            needed[-1] = np.log(_ODDS_AT_END)
        if (hits := np.flatnonzero(odds > needed)).size:
            found.append(start + int(hits[0]))
            start, size = found[-1] + 1, 64
        elif is_last:
            break
        else:
            size *= 16
    return found


def _log_odds(column: np.ndarray, ordered: np.ndarray, is_last: bool) -> np.ndarray:
    """Weigh, for each cell, the evidence that it is the sum or the mean of the cells above it."""
    filled = ~np.isnan(column)
    if not filled.any():
        return np.zeros(len(column))
    cells = np.where(filled, column, 0)

    def above(running: np.ndarray) -> np.ndarray:
        return np.append(0, running[:-1])

    total, count = above(np.cumsum(cells)), above(np.cumsum(filled))
    spread = above(np.fmax.accumulate(column) - np.fmin.accumulate(column))
    steps = _steps(cells)
    usual = np.quantile(_steps(ordered[:: max(len(ordered) // 64, 1)]), 0.25, method="lower")
    finest = np.maximum(np.minimum(steps, usual), 1e-6 * np.abs(cells))
    odds = np.where(filled & (spread > 0), np.log(_MISS), 0)
    can_sum = above(np.cumsum(cells != 0)) > 1
    # The terms of a sum may have been rounded after it was taken.
    rounding = np.sqrt(count) * (usual / 2 if usual < 1 else 0)
    if is_last and ordered[0] >= 0 and np.count_nonzero(cells) > _MANY:
        rounding[-1] += _STALE * total[-1]
    for target, possible, slack, width in [
        (total, can_sum, rounding, np.full(len(column), np.inf)),
        (total / np.maximum(count, 1), spread > 0, 0, spread),
    ]:
        error = np.abs(cells - target)
        close = error <= np.maximum(steps, finest) / 2 + slack
        rows = np.flatnonzero(filled & possible & close & (cells != 0))
        window = np.maximum(2 * error[rows], finest[rows])
        chance = np.maximum(_chance(cells[rows], window, ordered), window / width[rows])
        odds[rows] = np.maximum(odds[rows], np.log(np.maximum((1 - _MISS) / 2 / chance, 1)))
    return odds


def _chance(cells: np.ndarray, window: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Estimate how often a value of the column falls within a window around each cell."""
    low = np.searchsorted(ordered, cells - window / 2)
    high = np.searchsorted(ordered, cells + window / 2, "right")
    nearest = min(_NEAREST, len(ordered) // 2)
    padded = np.pad(ordered, nearest, constant_values=np.inf)
    near = np.searchsorted(ordered, cells)[:, None] + np.arange(2 * nearest + 1)
    reach = np.sort(np.abs(padded[near] - cells[:, None]), 1)[:, nearest]
    expected = nearest * window / np.maximum(2 * reach, window)
    return np.maximum(high - low - 1, expected) / len(ordered)


def _steps(cells: np.ndarray) -> np.ndarray:
    """Return the last decimal place of each number, such as 0.01 for 2.25."""
    steps = np.full(len(cells), 1e-7)
    for places in range(6, -1, -1):
        scaled = cells * 10**places
        steps[np.abs(scaled - np.rint(scaled)) <= 1e-12 * np.abs(scaled)] = 10.0**-places
    return steps
