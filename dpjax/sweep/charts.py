"""What a sweep's plots show: their lines, which follow the swept keys, and a paper's values."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from dpjax.errors import InputError, unknown
from dpjax.sweep.grid import AUTO, PREFIX, Plot, is_option
from dpjax.sweep.intervals import Estimate
from dpjax.sweep.style import Style, Variant, describe, is_share

if TYPE_CHECKING:
    from dpjax.sweep.results import Results

MOST_PANELS = 12
# For each `privacy_caveat`, where there is room only for a sign beside a name.
MARKS = {"not private": "†", "not private at some points": "†", "over the asked epsilon": "*"}
_FEWEST_FOR_A_SLOPE = 3  # any two points lie on a line, so they show no power law


@dataclasses.dataclass(frozen=True)
class Line:
    """The points that a chart joins."""

    where: dict[str, Any]  # the other swept keys
    points: pd.DataFrame
    baseline: bool = False
    slope: Estimate | None = None
    claimed: float | None = None
    level: bool = False  # one point drawn across, as its method lacks the option on the axis
    method_key: str = "method"

    @property
    def method(self) -> str | None:
        """Return the method of the line's points, or None if they have several."""
        names = self.points.get(self.method_key, pd.Series()).unique()
        return str(names[0]) if len(names) == 1 else None


def privacy_caveat(points: pd.DataFrame) -> str:
    """Return a warning about these points' privacy, or "" if all meet the asked ε."""
    certified = points["epsilon_certified"]
    if certified.isna().any():
        return "not private" if certified.isna().all() else "not private at some points"
    over = "epsilon" in points and (certified > points["epsilon"] * (1 + 1e-9)).any()
    return "over the asked epsilon" if over else ""


@dataclasses.dataclass(frozen=True)
class Chart:
    """A plot with its lines, ready to draw."""

    plot: Plot
    lines: list[Line]
    numeric: bool
    left_out: int  # points with no place on these axes
    compares_privacy: bool = True  # or else no point has a guarantee, and none is expected
    moving: tuple[str, ...] = ()  # derived sizes that change with x

    @property
    def by_method(self) -> bool:
        return any(line.method_key == self.plot.by for line in self.lines)

    @functools.cached_property
    def shows_share(self) -> bool:
        return all(is_share(self.plot.y, line.points[self.plot.y]) for line in self.lines)

    def interval(self, line: Line) -> tuple[np.ndarray, np.ndarray]:
        """Return the ends of a line's intervals. Those of a share stay within 0 and 1."""
        low, high = (line.points[f"{self.plot.y}_{end}"].to_numpy(float) for end in ("low", "high"))
        return (low.clip(0, 1), high.clip(0, 1)) if self.shows_share else (low, high)


def choose_plots(results: "Results") -> list[Plot]:
    """Return the experiment's plots whose x was swept, and one for each other swept key."""
    declared = results.spec.plots
    plots = [_by_method(results, plot) for plot in declared if plot.x in results.axes]
    metrics = list(dict.fromkeys(plot.y for plot in declared)) or results.metrics
    numeric = [key for key in results.axes if is_numeric(results, key)]
    covered = {key for p in declared if p.x in results.axes for key in (p.x, p.by)}
    xs = [key for key in numeric if key not in covered]
    if plots:  # beside those, a plot that would show only a few of its panels is no use
        xs = [x for x in xs if _panel_count(results, x) <= MOST_PANELS]
    if not plots and not xs:
        xs = results.axes[:1] or [
            next(k for k in ("method", "N", "epsilon", "seed") if k in results.keys)
        ]
    linear = {plot.y for plot in declared if plot.scale in ("linear", "semilogx")}
    return plots + [
        Plot(x, y, scale="semilogx" if y in linear else "loglog") for x in xs for y in metrics
    ]


def _by_method(results: "Results", plot: Plot) -> Plot:
    """Return the plot with a line for each method, if several are compared."""
    key = results.method_key or "method"
    compared = set(results.points.get(key, [])) - set(results.spec.baselines)
    return dataclasses.replace(plot, by=key) if len(compared) > 1 and plot.x != key else plot


def custom_plot(results: "Results", x: str | None, y: str | None, by: str | None) -> Plot:
    """Return the plot that `--x`, `--y` and `--by` ask for."""
    for key, known in ((x, [*results.keys, "epsilon_certified"]), (by, list(results.keys))):
        if key and key not in known:
            raise unknown("key", key, known)
    if y is not None and y not in results.metrics:
        raise unknown("metric", y, results.metrics)
    usual = choose_plots(results)
    first = next((plot for plot in usual if plot.x != by), usual[0])
    x, y = x or first.x, y or first.y
    if x == by:
        raise InputError(f"{x} cannot be both the horizontal axis and --by")
    like = next((plot for plot in usual if (plot.x, plot.y) == (x, y)), Plot(x, y))
    return dataclasses.replace(like, by=by or like.by)


def build_chart(results: "Results", plot: Plot) -> Chart:
    """Group the points that can be drawn into lines, on the nearest scale that suits them."""
    numeric = is_numeric(results, plot.x)
    others = _other_axes(results, plot.x, plot.by)
    points = results.points
    drawable = np.isfinite(points[plot.y]) & points[plot.x].notna()
    if numeric:
        drawable &= np.isfinite(points[plot.x].astype(float))
    ys = points[plot.y][drawable]
    has_logs = (ys >= 0).all() and (ys > 0).any()
    scale = possible_scale(plot.scale, numeric and (points[plot.x][drawable] > 0).all(), has_logs)
    if log_y := scale in ("loglog", "semilogy"):
        drawable &= points[plot.y] > 0
    by = plot.by if plot.by in others else next(iter(others), None)
    plot = dataclasses.replace(plot, by=by, scale=scale)

    where = functools.partial(place_of, results, plot)
    groups = grouped(results, plot, points.index[drawable])
    lines = [_line(results, plot, where(ids[0]), ids) for ids in groups]
    if numeric and is_option(plot.x) and lines:
        ends = points[plot.x][drawable].agg(["min", "max"]).to_numpy()
        ys = points[plot.y]
        for point in points.index[
            points[plot.x].isna() & np.isfinite(ys) & ((ys > 0) | ~np.bool_(log_y))
        ]:
            line, drawable[point] = _line(results, plot, where(point), [point]), True
            across = points.loc[[point, point]].assign(**{plot.x: ends})
            lines.append(dataclasses.replace(line, points=across, level=True))
    moving = _sizes_that_follow(results, plot.x) if numeric and plot.x in results.axes else ()
    return Chart(plot, lines, numeric, int((~drawable).sum()), compares_privacy(results), moving)


def _sizes_that_follow(results: "Results", x: str) -> tuple[str, ...]:
    """Return the derived whole numbers that vary, and that the swept key x alone decides."""
    points = results.points
    sizes = [key for key, kind in results.keys.items() if kind == "int" and key not in results.axes]
    return tuple(key for key in sizes if points[key].notna().all() and _follows(points, key, x))


def _follows(points: pd.DataFrame, key: str, source: str) -> bool:
    """Say whether `key` varies, and `source` alone decides it."""
    return bool(points[key].nunique() > 1 and points.groupby(source)[key].nunique().max() == 1)


def possible_scale(wanted: str, positive_x: bool, positive_y: bool) -> str:
    """Return the wanted scale, with an axis made linear unless its values are positive."""
    log_x = positive_x and wanted in ("loglog", "semilogx")
    log_y = positive_y and wanted in ("loglog", "semilogy")
    return [["linear", "semilogy"], ["semilogx", "loglog"]][int(log_x)][int(log_y)]


def compares_privacy(results: "Results") -> bool:
    """Return whether a point without a guarantee is worth marking as such."""
    return bool(results.method_key or results.points["epsilon_certified"].notna().any())


def place_of(results: "Results", plot: Plot, point: str) -> dict[str, Any]:
    """Return a point's swept keys besides x, which tell its line from the others."""
    values = {key: results.asked.at[point, key] for key in _other_axes(results, plot.x, plot.by)}
    if own := _variant_axes(results, plot.x, plot.by):
        named = {k.removeprefix(PREFIX): results.asked.at[point, k] for k in own}
        method = str(results.method_key)
        values[method] = Variant({"method": values[method]} | named)
    return values


def grouped(results: "Results", plot: Plot, points: Iterable[str]) -> list[list[str]]:
    """Group the points into lines."""
    groups: dict[tuple[object, ...], list[str]] = {}
    for point in points:
        groups.setdefault(tuple(place_of(results, plot, point).values()), []).append(point)
    # Where keys vary one at a time, the points of the other arms are no line.
    if any(len(ids) > 1 for ids in groups.values()):
        return [ids for ids in groups.values() if len(ids) > 1]
    return list(groups.values())


def slope_table(charts: Sequence[Chart], style: Style | None = None) -> pd.DataFrame:
    """Tabulate the fitted slopes, with the lines named as typed or in a style."""
    records = [
        {"y": chart.plot.y, "x": chart.plot.x, "line": describe(line.where, style)}
        | {"guarantee": privacy_caveat(line.points) or line.points["guarantee"].iloc[0]}
        | {"slope": line.slope.value, "low": line.slope.low, "high": line.slope.high}
        | {"claimed": line.claimed}
        for chart in charts
        for line in chart.lines
        if line.slope
    ]
    return pd.DataFrame(records).drop_duplicates()


def _line(results: "Results", plot: Plot, where: dict[str, Any], ids: list[str]) -> Line:
    points = results.points.loc[ids].sort_values(plot.x)
    method = points["method"].iloc[0] if "method" in points and plot.x != "method" else None
    baseline = method in results.spec.baselines
    fits = plot.slopes and plot.scale == "loglog" and _can_have_slope(points, plot, baseline)
    slope = results.slope(points.index, plot.x, plot.y) if fits else None
    # A claim is about the experiment's own design, not one with a derived value pinned.
    pinned = any(
        value is None and key != plot.x and (results.asked.loc[ids, key] != AUTO).any()
        for key, value in results.manifest["defaults"].items()
    )
    claimed = None if pinned else plot.claimed.get(str(method), plot.claimed.get("all"))
    return Line(where, points, baseline, slope, claimed, method_key=results.method_key or "method")


def _can_have_slope(points: pd.DataFrame, plot: Plot, baseline: bool) -> bool:
    """Return False for too few points, a level line, and a reference that adds no noise."""
    adds_noise = bool((points["epsilon_certified"] > 0).any())
    is_level = np.allclose(points[plot.y], points[plot.y].iloc[0], rtol=1e-5, atol=0)
    has_enough = points[plot.x].nunique() >= _FEWEST_FOR_A_SLOPE
    return has_enough and not is_level and (adds_noise or not baseline)


def _variant_axes(results: "Results", x: str, by: str | None) -> list[str]:
    """Return the options that join their method's name, so that its variants share a panel."""
    if results.method_key not in results.axes or x == results.method_key:
        return []
    return [key for key in results.axes if is_option(key) and key not in (x, by)]


@functools.lru_cache(maxsize=8)
def _other_axes(results: "Results", x: str, by: str | None = None) -> list[str]:
    """Return the swept keys besides x. A derived x, such as L, stands for the key that sets it."""
    others = [key for key in results.axes if key not in (x, *_variant_axes(results, x, by))]
    if x == "epsilon_certified":
        return [key for key in others if key != "epsilon"]
    if x not in results.axes:
        sets_x = (key for key in others if _follows(results.points, x, key))
        if source := next(sets_x, None):
            others.remove(source)
    return others


def _panel_count(results: "Results", x: str) -> int:
    keys = _other_axes(results, x)[1:]  # the first tells the lines apart
    return len(results.asked[keys].drop_duplicates()) if keys else 1


def nameable(results: "Results") -> list[str]:
    """Return all that a user may rename: methods, other text values, keys and metrics."""
    texts = [key for key, kind in results.keys.items() if kind == "str"]
    values = [value for key in texts for value in results.points[key].dropna().unique()]
    return [*values, *results.keys, *results.metrics, "epsilon_certified"]


def is_numeric(results: "Results", key: str) -> bool:
    return results.keys.get(key, "float") in ("int", "float") and key != "seed"


def matched_reference(results: "Results") -> pd.DataFrame:
    """Return a row for each paper value that has a point: `point`, `metric` and `paper`.

    A key that the paper's entry does not name must be at the experiment's default.
    """
    usual = {k: AUTO if v is None else v for k, v in results.manifest["defaults"].items()}
    del usual["seed"]
    found, points = [], results.points

    @functools.cache
    def having(key: str, value: Hashable, named: bool) -> set[str]:
        column = (points if named else results.asked)[key]
        return set(column.index[(column == value).fillna(False)])

    for entry in results.spec.reference:
        wanted = usual | entry
        sets = (having(key, wanted[key], key in entry) for key in results.keys if key in wanted)
        match = points.index[points.index.isin(set(points.index).intersection(*sets))]
        metrics = [metric for metric in results.metrics if metric in entry]
        found += [(point, name, entry[name]) for point in match for name in metrics]
    return pd.DataFrame(found, columns=["point", "metric", "paper"])


def beside_paper(results: "Results", reference: pd.DataFrame) -> pd.DataFrame:
    """Tabulate the paper's values beside ours."""
    named = [key for key in results.keys if any(key in entry for entry in results.spec.reference)]
    records = []
    for point, metric, paper in reference.itertuples(index=False):
        row = results.points.loc[point]
        records.append(
            {key: row[key] for key in dict.fromkeys([*results.axes, *named])}
            | {"guarantee": row["guarantee"], "metric": metric, "paper": paper, "ours": row[metric]}
            | {"low": row[f"{metric}_low"], "high": row[f"{metric}_high"]}
            | {"ours / paper": row[metric] / paper if paper else float("nan")}
        )
    return pd.DataFrame(records)
