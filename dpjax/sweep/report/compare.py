"""Comparing two methods or two sweeps: each pair's names, numbers and lines."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from dpjax.errors import InputError, unknown
from dpjax.sweep.define.options import PREFIX, is_option
from dpjax.sweep.define.spec import Plot
from dpjax.sweep.report.comparison import Comparison
from dpjax.sweep.report.lines import Chart, Line, choose_plots, describe, is_numeric, possible_scale
from dpjax.sweep.report.pairs import Pairing, contrasts, pair_points
from dpjax.sweep.report.results import NOT_PRIVATE, Results

_METHOD = (
    "Trial i of a is paired with trial i of b. Intervals are 95%, each on its own: "
    "Student's for a − b, and Fieller's for the ratio of the means, a / b."
)


def two_methods(results: Results, names: list[str]) -> list[Results]:
    """Return the results of each named method. With no names, there must be just two."""
    column = results.points.get(results.method_key or "method", pd.Series())
    names = names or list(column.unique())
    if len(names) != 2 or names[0] == names[1]:
        known = ", ".join(map(str, column.unique())) or "none"
        raise InputError(f"name two folders, or two of the methods in {results.store.out}: {known}")
    for name in names:
        if name not in set(column):
            raise unknown("method", name, column.unique(), str(results.store.out))
    return [Results(results.store.out, column.index[column == name]) for name in names]


def compare_results(a: Results, b: Results, metric: str | None = None) -> Comparison:
    shared = [name for name in a.metrics if name in b.metrics]
    if not shared:
        raise InputError(f"{a.store.out} and {b.store.out} have no metric in common")
    if metric is not None and metric not in shared:
        raise unknown("metric", metric, shared)
    plots = [plot for plot in choose_plots(a) if plot.y in shared]
    metrics = [metric] if metric else list(dict.fromkeys(plot.y for plot in plots)) or shared
    pairing = pair_points(a, b)
    if all(p == q for p, q in pairing.pairs) and a.store.out.samefile(b.store.out):
        raise InputError(f"both sides are the same points of {a.store.out}")
    names, records = _names(a, b, pairing), []
    for p, q in pairing.pairs:
        place = {key: a.asked.at[p, key] for key in pairing.along}
        place |= {"a": _with_caveat(a, p, names[0][p]), "b": _with_caveat(b, q, names[1][q])}
        records += [place | each for each in contrasts(a, b, (p, q), metrics)]
    if not records:
        raise InputError("the two sides have no point with the same settings and a shared metric")
    points = pd.DataFrame(records).sort_values(
        "metric", key=lambda m: m.map(metrics.index), kind="stable"
    )
    cases = [
        points["difference_high"] < 0,
        points["difference_low"] > 0,
        points["difference_high"] == 0,
    ]
    points["verdict"] = np.select(cases, ["a is lower", "a is higher", "equal"], "unclear")
    charts = {y: _chart([a, b], pairing, names, plots, y) for y in metrics}
    drawn = {y: chart for y, chart in charts.items() if chart.lines}
    return Comparison(points.reset_index(drop=True), list(_notes(a, b, pairing)), drawn)


def _names(a: Results, b: Results, pairing: Pairing) -> list[dict[str, str]]:
    """Name each side's points by what tells them from the other's, or else by their folder."""
    method, sides = a.method_key or "method", []
    for side in (a, b):
        # An option that a method always has is part of that method.
        keys = [
            k
            for k in pairing.apart
            if k in side.keys
            and k not in side.tuned
            and (k in side.axes or not is_option(k) or method not in pairing.apart)
        ]
        rows = side.asked[sorted(keys, key=lambda key: key != method)].rename(
            columns=lambda k: k.removeprefix(PREFIX)
        )
        named = {point: describe(row) for point, row in rows.to_dict("index").items()}
        sides.append(
            {point: named.get(point) or str(side.store.out) for point in side.points.index}
        )
    return sides


def _with_caveat(side: Results, point: str, name: str) -> str:
    caveat = Line({}, side.points.loc[[point]], False, None, None).caveat
    return f"{name} ({caveat})" if caveat and side.method_key else name


def _chart(
    sides: list[Results], pairing: Pairing, names: list[dict[str, str]], plots: list[Plot], y: str
) -> Chart:
    a, method = sides[0], sides[0].method_key or "method"
    xs = [
        k
        for k in [*(p.x for p in plots), *pairing.along]
        if k in pairing.along and is_numeric(a, k)
    ]
    x, lines = next(iter(xs), "side"), []
    for side, named, ids in zip(sides, names, zip(*pairing.pairs, strict=True), strict=True):
        points = side.points.loc[list(dict.fromkeys(ids))].assign(
            side=lambda f, n=named: f.index.map(n)
        )
        points = points[np.isfinite(points[[y, *xs[:1]]].astype(float)).all(axis=1)]
        groups: dict[tuple[object, ...], list[str]] = {}
        keys = [key for key in pairing.along if key not in (x, method)]
        for point in points.index:
            methods_vary = method in pairing.along and method in points
            name = f"{points.at[point, method]}, " if methods_vary else ""
            groups.setdefault((name + named[point], *side.asked.loc[point, keys]), []).append(point)
        for values, own in groups.items():
            where = dict(zip([method, *keys], values, strict=True))
            lines.append(
                Line(where, points.loc[own].sort_values(x), False, None, None, method_key=method)
            )
    like = next((plot.scale for plot in plots if (plot.x, plot.y) == (x, y)), "loglog")
    positive_x = bool(xs) and all((line.points[x] > 0).all() for line in lines)
    scale = possible_scale(like, positive_x, all((line.points[y] > 0).all() for line in lines))
    return Chart(Plot(x, y, method, scale), lines, bool(xs), 0, bool(a.method_key))


def _notes(a: Results, b: Results, pairing: Pairing) -> Iterator[str]:
    yield _METHOD
    own_data = {"seed", *a.manifest.get("data_keys", [])}.intersection(pairing.apart)
    if own_data or a.manifest["experiment"] != b.manifest["experiment"]:
        cause = " and ".join(sorted(own_data)) or "experiment"
        yield f"The sides differ in their {cause}, so their data may too. The intervals still hold."
    if budget := {"epsilon", "delta"}.intersection(pairing.apart):
        yield f"The sides have different budgets: see their {' and '.join(sorted(budget))}."
    for name, side, ids in zip("ab", (a, b), zip(*pairing.pairs, strict=True), strict=True):
        if alone := len(side.points) - len(set(ids)):
            yield f"Left out, with no partner: {alone} of the {len(side.points)} points of {name}."
    if a.has_inputs or b.has_inputs:
        yield NOT_PRIVATE
