"""Comparing two methods or two sweeps: pairing their points, and the table, figure and page."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dpjax.errors import InputError, unknown
from dpjax.io.atomic import write_atomic
from dpjax.sweep import paper, tables
from dpjax.sweep.charts import (
    Chart,
    Line,
    choose_plots,
    is_numeric,
    nameable,
    possible_scale,
    privacy_caveat,
)
from dpjax.sweep.grid import PREFIX, Plot, is_option
from dpjax.sweep.intervals import paired
from dpjax.sweep.plots import draw, save_figure
from dpjax.sweep.results import NOT_PRIVATE, Results
from dpjax.sweep.style import Style, Variant

_METHOD = (
    "Trial i of a is paired with trial i of b. Intervals are 95%, each on its own: "
    "Student's for a − b, and Fieller's for the ratio of the means, a / b."
)


class Pairing(NamedTuple):
    """Which points of two sides are compared with each other."""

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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` returns.

    Attributes:
        points: A row for each pair of points and each metric: the keys that vary, `a`, `b`,
            `metric`, `trials`, `mean_a`, `mean_b`, `verdict`, and `difference` and `ratio`, each
            with its `_low` and `_high`.
        notes: Sentences on how to read it, and on what was left out.
        charts: What `plot` draws, by metric.
        sides: The settings behind each text in `a` and `b`.
        nameable: The methods, keys and metrics that `names` may rename.
    """

    points: pd.DataFrame
    notes: list[str]
    charts: dict[str, Chart]
    sides: dict[str, Variant]
    nameable: list[str]

    def plot(
        self,
        y: str | None = None,
        *,
        style: str = "screen",
        width: str | None = None,
        names: Mapping[str, str] | None = None,
        save: paper.Target | None = None,
    ) -> Figure:
        """Draw both sides on the same axes.

        Args:
            y: A metric; by default the experiment's main one.
            style: "screen" or "paper".
            width: In the paper style, "column" or "page".
            names: What to call methods, keys or metrics, as in `{"mine:fit": "Ours"}`.
            save: A .pdf, .png, .svg or .eps file. The plot's data go beside it, as .csv.

        Returns:
            A matplotlib figure.
        """
        if (y := y or next(iter(self.charts), "")) not in self.charts:
            raise unknown("metric with finite values", y, self.charts)
        chosen = Style(style, width, names or {})
        chosen.check_names(self.nameable)
        figure = draw(self.charts[y], None, chosen)
        if save is not None:
            paper.save_plot(figure, save, self.charts[y])
        return figure

    def table(
        self,
        *,
        width: str | None = None,
        names: Mapping[str, str] | None = None,
        save: paper.Target | None = None,
    ) -> pd.DataFrame:
        """Tabulate the differences and ratios with their intervals.

        Args:
            width: "column" or "page". By default it takes a column if it fits.
            names: What to call methods, keys or metrics, as in `{"mine:fit": "Ours"}`.
            save: A .tex file, for a booktabs `tabular`, or a .csv file.

        Returns:
            The table, as text.
        """
        style = Style("paper", width, names or {})
        style.check_names(self.nameable)
        frame, keys = self._cells(style)
        if save is not None:
            named = frame.drop(columns="verdict").rename(columns={k: style.label(k) for k in keys})
            title = "" if "metric" in keys else style.label(self.points["metric"][0])
            paper.save_table(paper.Table(named, len(keys), title), save, width)
        return frame

    def _cells(self, style: Style | None = None) -> tuple[pd.DataFrame, list[str]]:
        """Return the table, as typed or in a style, and the columns that name its rows."""
        rows = self.points.copy()
        keys = list(rows.columns[: rows.columns.get_loc("trials")])
        varied = [key for key in keys if rows[key].nunique() > 1] or ["metric"]
        if style:
            for key in keys:
                rows[key] = [style.value(key, self.sides.get(v, v)) for v in rows[key]]
            rows["metric"] = self.points["metric"].map(style.label)
        frame = rows[varied].copy()
        for side in "ab":
            name = f"mean of {side}" if side in varied else f"{side}: {rows[side][0]}"
            frame[name] = rows[f"mean_{side}"]
        halves = rows["difference_high"] - rows["difference"]
        frame["a − b"] = list(map(paper.with_error, rows["difference"], halves))
        ratios = rows[["ratio", "ratio_low", "ratio_high"]].to_numpy()
        frame["a / b"] = ["{:#.3g} [{:#.3g}, {:#.3g}]".format(*each) for each in ratios]
        return frame.assign(verdict=rows["verdict"]), varied

    def __repr__(self) -> str:
        return "\n".join([tables.aligned(self._cells()[0], tables.MOST_SHOWN), *self.notes])

    def _repr_html_(self) -> str:
        return tables.for_notebook(self._cells()[0], self.notes)


def write_comparison(comparison: Comparison, out: Path, style: Style) -> None:
    """Write a comparison's page, with its tables and figures beside it."""
    table = comparison.table(width=style.width, names=style.names, save=out / "compare.tex")
    text = " ".join(comparison.notes)
    sections = [{"title": "Differences", "text": text, "table": tables.to_cells(table)}]
    write_atomic(out / "compare.csv", tables.to_csv(comparison.points))
    for number, (y, chart) in enumerate(comparison.charts.items()):
        name = y if y.isidentifier() else f"metric_{number}"
        write_atomic(out / "figures" / f"{name}.csv", tables.to_csv(paper.data_of(chart)))
        image = save_figure(draw(chart, None, style), out / "figures" / name)
        sections.append({"title": style.label(y)} | image)
    tables.write_page(out / "compare.html", title="Paired comparison", sections=sections)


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
    """Pair the two sides' points, and return their differences and ratios."""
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
    names, records, sides = _names(a, b, pairing), [], dict[str, Variant]()
    for p, q in pairing.pairs:
        place = {key: a.asked.at[p, key] for key in pairing.along}
        pair = {"a": _with_caveat(a, p, names[0][p]), "b": _with_caveat(b, q, names[1][q])}
        place |= {side: str(name) for side, name in pair.items()}
        sides |= {str(name): name for name in pair.values()}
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
    known = [*nameable(a), *nameable(b), str(a.store.out), str(b.store.out)]
    notes = list(_notes(a, b, pairing))
    return Comparison(points.reset_index(drop=True), notes, drawn, sides, known)


def _names(a: Results, b: Results, pairing: Pairing) -> list[dict[str, Variant]]:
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
        named = {point: Variant(row) for point, row in rows.to_dict("index").items()}
        folder = Variant({"method": str(side.store.out)})
        sides.append({point: named.get(point) or folder for point in side.points.index})
    return sides


def _with_caveat(side: Results, point: str, name: Variant) -> Variant:
    return Variant(name.where, privacy_caveat(side.points.loc[[point]]) if side.method_key else "")


def _chart(
    sides: list[Results],
    pairing: Pairing,
    names: list[dict[str, Variant]],
    plots: list[Plot],
    y: str,
) -> Chart:
    """Return the chart of one metric, with a line for each side."""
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
            name = named[point]
            if method in pairing.along and method in points:
                name = Variant({"method": points.at[point, method], "side": name})
            groups.setdefault((name, *side.asked.loc[point, keys]), []).append(point)
        for values, own in groups.items():
            where = dict(zip([method, *keys], values, strict=True))
            lines.append(Line(where, points.loc[own].sort_values(x), method_key=method))
    like = next((plot.scale for plot in plots if (plot.x, plot.y) == (x, y)), "loglog")
    positive_x = bool(xs) and all((line.points[x] > 0).all() for line in lines)
    scale = possible_scale(like, positive_x, all((line.points[y] > 0).all() for line in lines))
    return Chart(Plot(x, y, method, scale), lines, bool(xs), 0, bool(a.method_key))


def _notes(a: Results, b: Results, pairing: Pairing) -> Iterator[str]:
    """Yield how to read the comparison, and whatever makes it uneven."""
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
    if bool(a.tuned) != bool(b.tuned):
        yield f"Only {'a' if a.tuned else 'b'} was tuned, which favours it."
    searches = [side.search for side in (a, b) if side.search and side.tuned]
    compared = {point for pair in pairing.pairs for point in pair}
    answers = [each for found in searches for each in found["answers"] if each["point"] in compared]
    yield from dict.fromkeys(note for answer in answers for note in answer["notes"])
    if a.has_inputs or b.has_inputs:
        yield NOT_PRIVATE
