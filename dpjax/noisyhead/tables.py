"""Fitting a head on a table with one prompt for each task, and predicting with it."""

import dataclasses
import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError
from dpjax.io.tables.read import Source, read_table
from dpjax.io.tables.table import Options, ReadingKeys
from dpjax.noisyhead.family import FAMILY, check_public_size, predict_without_targets, warn_if_empty
from dpjax.noisyhead.problem import Problem
from dpjax.noisyhead.prompts import UNSCALED, Head, detail_needed, retry_with_more_detail
from dpjax.noisyhead.scaling import Columns, scale_rows
from dpjax.noisyhead.tasks import Tasks, groups_of, read_tasks, task_rows, values_of
from dpjax.privacy import Method, OwnRelease
from dpjax.privacy.arrays import check_key
from dpjax.privacy.family import name_of
from dpjax.privacy.ledger import Cost, check_delta, origin_of, record, set_budget
from dpjax.privacy.mechanism import make_release
from dpjax.privacy.secure_keys import is_strong

log = logging.getLogger("dpjax")


def fit_table(
    key: jax.Array,
    table: Source,
    *,
    task: str,
    target: str,
    epsilon: float,
    delta: float,
    features: Sequence[str] | None = None,
    bounds: Mapping[str, Sequence[float]] | None = None,
    categories: Mapping[str, Sequence[Any]] | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    footer: int | None = None,
    multiline: bool | None = None,
    check_totals: bool = True,
    ids: str | None = None,
    method: str | Method = "mixed",
    L: int | None = None,
    N: int | None = None,
    dataset: str | None = None,
    budget: float | None = None,
    **options: Any,
) -> Head:
    """Train a head on a table, protecting each task with all its rows.

    A task gives one prompt: a random row is the query, and the others are the examples. A row
    with a gap is skipped. The number of tasks and the columns' names are public.

    With a fresh key, a release from a file is charged in the ledger, as `dpjax release` is.

    Args:
        key: `dpjax.privacy.fresh_key()`, for a head that will be published.
        table: A file, a DataFrame, an Arrow table, a dict of columns or a list of records.
        task: The column that says whose row it is.
        target: The column to predict.
        epsilon: The budget.
        delta: Between 0 and 1.
        features: The columns to predict from; by default those with numbers, but no id or date.
        bounds: Public [low, high] by column name. Never take them from the data.
        categories: The public levels of each feature that is a category, by column name.
        sheet: The name of a spreadsheet's sheet, if several could be the table.
        encoding: The encoding of a file that is not Unicode, such as "cp1252".
        decimal: "point" or "comma", for a file that does not show which it uses.
        footer: How many of the last lines are notes. With 0, every row is a record.
        multiline: Whether a quoted cell may hold several lines, for a file that leaves a doubt.
        check_totals: False if no row sums up others, whatever its numbers suggest.
        ids: "number" if the tasks 007 and 7 are one, and "text" if they are two.
        method: As for `mechanism`.
        L: Use only each task's first L + 1 rows.
        N: As for `fit`.
        dataset: The data set to charge; by default the file's. A table that is not a file is
            charged only if this is given.
        budget: The most ε that the data set may spend in all, from now on.
        **options: As for `mechanism`.

    Returns:
        The head for `predict_table`, with its guarantee and the table's `columns`.
    """
    file = table if isinstance(table, str | os.PathLike) else None
    asked = dataset is not None or budget is not None
    origin = origin_of(file, dataset) if asked or (file and is_strong(key)) else None
    if origin:
        set_budget(origin, budget)
    check_key(key)
    if asked and not is_strong(key):
        raise InputError("dataset and budget are for a release; use privacy.fresh_key()")
    reading = ReadingKeys(
        sheet=sheet,
        encoding=encoding,
        decimal=decimal,
        footer=footer,
        multiline=multiline,
        check_totals=check_totals,
    ).reading()
    tasks = read_tasks(
        table, task, target, features, bounds, categories, ids=ids, guess=False, **reading
    )
    head = fit_tasks(key, tasks, epsilon=epsilon, delta=delta, method=method, L=L, N=N, **options)
    if asked and not head.guarantee:
        raise InputError("this fit has no guarantee, so it cannot be charged to a data set")
    if origin and head.guarantee:
        record(origin, Cost(FAMILY.name, name_of(method), head.guarantee, len(tasks.sizes)))
    return head


def fit_tasks(
    key: jax.Array,
    tasks: Tasks,
    *,
    epsilon: float,
    delta: float,
    method: str | Method,
    L: int | None,
    N: int | None,
    **options: Any,
) -> Head:
    """Train a head on a table that has been read. The caller charges it."""
    tasks = tasks.first_rows(L)
    size = len(tasks.sizes)
    problem = table_problem(
        N=size if N is None else N, L=L, columns=tasks.columns, epsilon=epsilon, delta=delta
    )
    private = FAMILY.build(method, problem, **options)
    check_public_size(private, N, size)
    if is_strong(key):
        check_delta(private.guarantee, size)
    query_key, noise_key = jax.random.split(key)

    def fit(reads: str | None) -> Head:
        columns = dataclasses.replace(tasks.columns, unscaled=reads == UNSCALED)
        # Float64 gives the noise a finer grid. What reads more than Z is too large for it.
        with jax.enable_x64(jax.default_backend() != "tpu" and not reads):
            queries = np.asarray(pick_queries(query_key, tasks.sizes))
            prompts = jax.device_put(scale_rows(columns, *tasks[1:], queries, L, reads).features)
            head = jax.tree.map(_as_float32, make_release(private, noise_key, prompts, FAMILY.name))
        return dataclasses.replace(head, columns=columns)

    head = retry_with_more_detail(fit, detail_needed(private))
    warn_if_empty(head)
    return head


def predict_table(
    head: Head | OwnRelease,
    table: Source,
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    footer: int | None = None,
    multiline: bool | None = None,
    check_totals: bool = True,
    ids: str | None = None,
) -> np.ndarray:
    """Predict each row's target from the other rows of its task.

    Leave the target empty in the rows where it is unknown. This table is not protected.

    Args:
        head: From `fit_table`, or from `load` of such a head.
        table: A file, DataFrame or dict of columns, with the columns that the head was fitted on.
        sheet: As for `fit_table`.
        encoding: As for `fit_table`.
        decimal: As for `fit_table`.
        footer: As for `fit_table`.
        multiline: As for `fit_table`.
        check_totals: As for `fit_table`.
        ids: As for `fit_table`.

    Returns:
        A prediction for each row, (rows,), in the target's units. It is NaN for a row with a gap
        in a feature, a summary row, and a row whose task has no other row with a target.
    """
    if not hasattr(head, "columns"):
        raise InputError(f"head must come from fit_table or load, got {type(head).__name__}")
    columns = head.columns
    if columns is None:
        raise InputError("this head was not fitted on a table; use predict")
    warn_if_empty(head)
    reading = ReadingKeys(
        sheet=sheet,
        encoding=encoding,
        decimal=decimal,
        footer=footer,
        multiline=multiline,
        check_totals=check_totals,
    ).reading()
    options = Options([columns.task, columns.target], **reading)
    rows = read_table(table, options)
    values, groups = values_of(rows, columns, decimal), groups_of(rows, columns.task, ids)
    used = task_rows(rows, columns, values, groups, options)
    values, groups = values[used], np.unique(groups[used], return_inverse=True)[1]
    if (gaps := np.isnan(values[:, :-1]).any(1)).any():
        log.warning("%d rows get NaN: they have a gap in a feature", gaps.sum())
    values[gaps] = [0] * columns.D + [np.nan]  # so that they are no examples either

    def predict(reads: str | None) -> np.ndarray:
        scaled = scale_rows(columns, values, groups, reads=reads)
        with jax.enable_x64(jax.default_backend() != "tpu" and not reads):
            predicted = np.asarray(predict_without_targets(head, jax.device_put(scaled.features)))
        if alone := int(np.isnan(scaled.centre[~gaps]).sum()):
            log.warning("%d rows get NaN: their task has no other row with a target", alone)
        return scaled.centre + scaled.scale * predicted

    result = np.full(len(rows), np.nan)
    result[used] = np.where(gaps, np.nan, retry_with_more_detail(predict))
    return result


def table_problem(*, columns: Columns, **facts: Any) -> Problem:
    """Return the problem for a table's scaled rows, whose query has a norm of about √D."""
    D, facts["bounded"] = columns.D, tuple(map(bool, columns.ranges))
    return Problem(D=D, unit="task", feature_bound=math.sqrt(D), input_norm=math.sqrt(D), **facts)


def pick_queries(key: jax.Array, sizes: Any) -> Any:
    """Return one random row of each task, for rows that are sorted by task."""
    if not is_strong(key):
        return jnp.cumsum(sizes) - sizes + jax.random.randint(key, sizes.shape, 0, sizes)
    # In NumPy, since compiled code would call the host for its bits, and so never be cached.
    words = np.array(jax.random.bits(key, (2 * len(sizes),), jnp.uint32)).view(np.uint64)
    return np.cumsum(sizes) - sizes + (words % np.uint64(sizes)).astype(int)


def _as_float32(leaf: jax.Array) -> jax.Array:
    return leaf.astype(jnp.float32) if getattr(leaf, "dtype", None) == np.float64 else leaf
