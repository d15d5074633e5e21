"""Whether two inputs are neighbours under a stated relation."""

import numbers
import re
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from dpjax.audit.runner import as_numpy
from dpjax.errors import InputError, unknown
from dpjax.privacy import sampling

REPLACE, ADD_REMOVE, L1, LINF, ANY = "replace", sampling.ADD_REMOVE, "l1", "linf", "any"
RELATIONS = (REPLACE, ADD_REMOVE, L1, LINF)
_ROUNDING = 1e-6  # by which 0.1 + 1 may be more than 1 from 0.1


def relation(name: str, *more: str) -> str:
    """Return the standard name of an adjacency, which must be a known one or among `more`."""
    name = REPLACE if name == sampling.REPLACE else name
    if name not in (*RELATIONS, *more):
        raise unknown("adjacency", name, (*RELATIONS, *more))
    return name


def stated_by(mechanism: object) -> tuple[str | None, int]:
    """Return the guarantee's adjacency, if that is about rows, and how many rows may differ."""
    guarantee = getattr(mechanism, "guarantee", None)
    if guarantee is None or guarantee.adjacency not in (sampling.REPLACE, ADD_REMOVE):
        return None, 1
    groups = re.findall(r"group of (\d+)", guarantee.unit)
    return relation(guarantee.adjacency), int(np.prod(list(map(int, groups))))


def check_stated(mechanism: object, adjacency: str | None) -> None:
    """Refuse to test a guarantee's ε under the other adjacency, for which it promises nothing."""
    stated = stated_by(mechanism)[0]
    if adjacency and {stated, relation(adjacency, ANY)} == {REPLACE, ADD_REMOVE}:
        raise InputError(
            f"the mechanism's guarantee is for {stated}; give the epsilon to test under {adjacency}"
        )


def check_pair(mechanism: Any, a: Any, b: Any, adjacency: str | None, epsilon: float) -> list[str]:
    """Refuse a pair that breaks the stated adjacency. If none is stated, return any warnings."""
    name, rows = stated_by(mechanism)
    if adjacency is not None:
        name = relation(adjacency, ANY)
    elif name is None or epsilon > 1.5 * mechanism.guarantee.epsilon:  # as for a group
        why = why_not_adjacent(a, b, REPLACE) and why_not_adjacent(a, b, ADD_REMOVE)
        doubt = (
            f"This holds only if A and B are neighbours, and {why_not_adjacent(a, b, REPLACE)}. "
            "State the adjacency to have that checked."
        )
        return [doubt] if why else []
    if name != ANY and (why := why_not_adjacent(a, b, name, rows)):
        whose = "" if adjacency else ", which the mechanism's guarantee states"
        raise InputError(
            f"A and B are not neighbours under {name}{whose}: {why}. If they are neighbours in "
            f"another sense, state that adjacency, or {ANY}"
        )
    return []


def why_not_adjacent(a: Any, b: Any, name: str, most: int = 1) -> str:
    """Return the reason that two inputs are not neighbours, or "" if they are.

    A row is a place on the first axis of every array that differs. `most` rows may differ.
    """
    if (pairs := _changed_arrays(a, b)) is None:
        return "they are not of the same form"
    if name == ADD_REMOVE:
        return _why_not_added(pairs, most)
    if any(x.shape != y.shape for x, y in pairs):
        return "their sizes differ"
    if name == REPLACE:
        rows = len({row for x, y in pairs for row in np.flatnonzero(_changed_rows(x, y))})
        return f"they differ in {rows} rows" if rows > most else ""
    if any(x.dtype.kind not in "biuf" for pair in pairs for x in pair):
        return "they are not numbers"
    with np.errstate(invalid="ignore"):
        gaps = [np.abs(x.astype(np.longdouble) - y)[x != y] for x, y in pairs]
    gap = (np.sum if name == L1 else np.max)(np.concatenate([[0], *gaps]))
    return "" if gap <= 1 + _ROUNDING else f"their distance is {float(gap):.7g}, and 1 is the most"


def differing_row(a: Any, b: Any) -> tuple[int | None, int, int]:
    """Return the one row that is replaced or added, or None, and each input's number of rows."""
    if not (pairs := _changed_arrays(a, b)):
        return None, 0, 0
    N, M = map(len, pairs[0])
    if why_not_adjacent(a, b, REPLACE if N == M else ADD_REMOVE):
        return None, N, M
    shared = min(N, M)
    changed = [_changed_rows(x[:shared], y[:shared]) for x, y in pairs if shared]
    return min((int(rows.argmax()) for rows in changed if rows.any()), default=shared), N, M


def _changed_arrays(a: Any, b: Any) -> list[tuple[np.ndarray, np.ndarray]] | None:
    """Return the pairs of arrays that differ, or None if the inputs have different structures."""
    (first, tree), (second, other) = leaves_of(a), leaves_of(b)
    if tree != other:
        return None
    pairs = [(_array(x), _array(y)) for x, y in zip(first, second, strict=True)]
    return [(x, y) for x, y in pairs if x.shape != y.shape or _changed_rows(x, y).any()]


def is_pandas(leaf: object) -> bool:
    """Return whether a leaf is a DataFrame or a Series, without importing pandas."""
    return hasattr(leaf, "iloc") and hasattr(leaf, "isna")


def leaves_of(data: Any) -> tuple[list[Any], PyTreeDef]:
    """Flatten an input to its leaves and structure. A list of numbers, or of rows, is one leaf."""
    return jax.tree.flatten(data, is_leaf=_is_listed)


def _is_listed(part: object) -> bool:
    """Return whether a list or tuple holds rows, and not the several arrays of an input."""
    kinds = (numbers.Number, np.generic, str, list, tuple, dict)
    if isinstance(part, list):
        are_rows = len(part) > 3 and len({getattr(each, "shape", None) for each in part}) == 1
        return are_rows or all(isinstance(each, kinds) for each in part)
    return type(part) is tuple and all(isinstance(each, kinds[:3]) for each in part)


def _array(leaf: Any) -> np.ndarray:
    """Return a leaf as an array with a first axis, in which a gap is NaN."""
    if is_pandas(leaf) and leaf.isna().any(axis=None):
        return leaf.to_numpy(object, na_value=np.nan)
    try:
        return np.atleast_1d(as_numpy(leaf))
    except ValueError:  # rows of unequal length
        return np.array(list(map(repr, leaf)))


def _changed_rows(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Mark the rows that differ. NaN equals NaN."""
    differs = (x != y) & ((x == x) | (y == y))
    return differs.any(tuple(range(1, differs.ndim)))


def _why_not_added(pairs: list[tuple[np.ndarray, np.ndarray]], most: int) -> str:
    """Return the reason that one side is not the other plus up to `most` rows, or ""."""
    sizes = {(len(x), len(y)) for x, y in pairs}
    if not pairs:
        return ""
    if len(sizes) > 1 or any(x.shape[1:] != y.shape[1:] and x.size and y.size for x, y in pairs):
        return "their arrays do not have the same rows"
    (N, M), ordered = sizes.pop(), [sorted(pair, key=len) for pair in pairs]
    if not 0 < abs(N - M) <= most:
        return f"they have {N} and {M} rows"
    matched = 0
    for skipped in range(abs(N - M) + 1):  # match as far as they agree, then skip a row
        if (left := min(N, M) - matched) == 0:
            return ""
        start = matched + skipped
        changed = np.any(
            [_changed_rows(x[matched:], y[start : start + left]) for x, y in ordered], 0
        )
        matched += int(changed.argmax()) if changed.any() else left
    return "" if matched == min(N, M) else "the rows that they share differ too"
