"""Pairing two sets of points, and the differences and ratios of their trials."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dpjax.sweep.define.options import is_option
from dpjax.sweep.report.results import Results
from dpjax.sweep.store.intervals import paired


class Pairing(NamedTuple):
    pairs: list[tuple[str, str]]
    along: list[str]  # keys that are equal within a pair, and differ between pairs
    apart: list[str]  # keys that tell the two sides apart


def pair_points(a: Results, b: Results) -> Pairing:
    """Pair the points that agree on every key of which the two sides share a value."""
    matched, apart = [], []
    method = a.method_key or "method"
    same_methods = bool(_values(a, method) & _values(b, method))
    for key in a.keys | b.keys:
        if key in a.tuned or key in b.tuned:  # it is part of a tuned method
            if key in a.axes or key in b.axes:
                apart.append(key)
            continue
        first, second = _values(a, key), _values(b, key)
        # Two methods may both have an option `clip`, and yet be tried at values of their own.
        unrelated = is_option(key) and not same_methods and first != second
        if (first & second) - {None} and not unrelated:
            matched.append(key)
        elif first != second:
            apart.append(key)
    places: dict[tuple[object, ...], list[str]] = {}
    for point in b.points.index:
        places.setdefault(tuple(b.asked.loc[point, matched]), []).append(point)
    pairs = [(p, q) for p in a.points.index for q in places.get(tuple(a.asked.loc[p, matched]), [])]
    used = a.asked.loc[[p for p, _ in pairs]]
    return Pairing(
        pairs, [key for key in a.axes if key in matched and used[key].nunique() > 1], apart
    )


def contrasts(
    a: Results, b: Results, pair: tuple[str, str], metrics: list[str]
) -> Iterator[dict[str, Any]]:
    """Yield each metric's difference and ratio, over the trials that both points have."""
    first, second = a.rows(pair[0]), b.rows(pair[1])
    size = min(len(first), len(second))
    for metric in metrics:
        x, y = (rows[metric].to_numpy(float)[:size] for rows in (first, second))
        if not (np.isnan(x).all() or np.isnan(y).all()):  # or one of them does not measure it
            yield {"metric": metric, "trials": size} | paired(x, y)


def _values(results: Results, key: str) -> set[object]:
    return set(results.asked.get(key, [None]))
