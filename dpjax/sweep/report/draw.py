"""Drawing a chart: panels with shared axes and one legend, and a line for each value of `by`."""

import itertools
import math
import textwrap
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dpjax.sweep.report.legend import Entry, add_legend
from dpjax.sweep.report.lines import MOST_PANELS, Chart, Line, describe
from dpjax.sweep.report.scales import scale_x, scale_y
from dpjax.sweep.report.style import INCHES, SCREEN, Style, StyledFigure, method_looks, value_looks

_PLAIN = {"color": "#222222", "marker": "o", "linestyle": "-"}


def panels(chart: Chart, style: Style = SCREEN) -> dict[str, list[Line]]:
    """Return each panel's lines, by its title. Baselines join the other methods' panels."""
    by = chart.plot.by

    def place(line: Line) -> dict[str, Any]:
        return {key: value for key, value in line.where.items() if key != by}

    subjects = [line for line in chart.lines if not line.baseline]
    found: dict[str, list[Line]] = {}
    for line in subjects or chart.lines:
        found.setdefault(describe(place(line), style.paper), []).append(line)
    baselines = [line for line in chart.lines if line.baseline and subjects]
    for lines in itertools.islice(found.values(), MOST_PANELS):
        here = place(lines[0]).items()
        lines += [
            line
            for line in baselines
            if all(k == "method" or line.where[k] in (v, None) for k, v in here)
        ]
    return found


def draw(chart: Chart, reference: pd.DataFrame | None = None, style: Style = SCREEN) -> Figure:
    """Draw a chart. The paper's values, in `reference`, are drawn as crosses."""
    shown = dict(itertools.islice(panels(chart, style).items(), MOST_PANELS))
    width, columns = _layout(len(shown), style)
    rows, panel = math.ceil(len(shown) / columns), width / columns
    paper = {}
    if reference is not None:
        paper = dict(reference.loc[reference["metric"] == chart.plot.y, ["point", "paper"]].values)
    ticks = sorted({x for ls in shown.values() for line in ls for x in line.points[chart.plot.x]})
    looks, entries = _looks(chart), dict[str, Entry]()
    with style.settings():
        figure = StyledFigure(layout="constrained")
        figure.style = style
        for number, (title, lines) in enumerate(shown.items()):
            first = figure.axes[0] if number else None
            axes = figure.add_subplot(rows, columns, number + 1, sharex=first, sharey=first)
            for name, handle, line in _draw_panel(axes, chart, lines, ticks, looks, paper, style):
                entries.setdefault(name, Entry(handle, [])).lines.extend([line] if line else [])
            axes.set_title(
                style.literal(textwrap.fill(title, int(panel * (16 if style.paper else 12))))
            )
            axes.grid(alpha=0.25, linewidth=0.5)
            axes.spines[["top", "right"]].set_visible(False)
            left, bottom = number % columns == 0, number + columns >= len(shown)
            axes.tick_params(which="both", labelleft=left, labelbottom=bottom)
            axes.set_xlabel(style.literal(style.label(chart.plot.x)) if bottom else "")
            axes.set_ylabel(style.literal(style.label(chart.plot.y)) if left else "")
        scale_y(figure.axes, chart)
        slanted = scale_x(figure.axes, chart, ticks, panel * (1.25 if style.paper else 1), style)
        height = min(0.72 * panel, 2.0) if style.paper else 2.9
        figure.set_size_inches(
            width, rows * (height + 0.2) + 0.2 + slanted + add_legend(figure, entries, width)
        )
    return figure


def _layout(count: int, style: Style) -> tuple[float, int]:
    """Return the figure's width in inches, and the number of panels in a row."""
    columns = 2 if count == 4 else min(count, 3)
    if not style.paper:
        return max(3.7 * columns + 0.6, 5.6), columns
    width = style.width or ("column" if count == 1 else "page")
    return INCHES[width], min(count, 2) if width == "column" else 4 if count % 4 == 0 else columns


def _looks(chart: Chart) -> dict[Hashable, dict[str, Any]]:
    """Return the colour, marker and dashes of each line, by its `_name`."""
    as_methods = [ln for ln in chart.lines if chart.by_method or ln.baseline or not chart.plot.by]
    looks = method_looks(
        (_name(chart, ln), ln.method, ln.baseline) for ln in as_methods if ln.method
    )
    values = [line.where[chart.plot.by] for line in chart.lines if chart.plot.by]
    return value_looks(list(dict.fromkeys(values))) | looks


def _name(chart: Chart, line: Line) -> Hashable:
    by = chart.plot.by
    return line.where[by] if by and (chart.by_method or not line.baseline) else line.method


def _draw_panel(
    axes: Axes,
    chart: Chart,
    lines: list[Line],
    ticks: list[Any],
    looks: Mapping[Hashable, dict[str, Any]],
    paper: Mapping[str, float],
    style: Style,
) -> Iterator[tuple[str, Line2D, Line | None]]:
    """Draw one panel's lines, and yield what belongs in the legend."""
    plot, theirs = chart.plot, []
    for number, (line, name, look) in enumerate(_styled(chart, lines, looks, style)):
        points, ys = line.points, line.points[plot.y].to_numpy(float)
        xs = np.array([x if chart.numeric else ticks.index(x) for x in points[plot.x]], float)
        if not chart.numeric:  # side by side, so that none hides another
            xs += 0.4 * ((number + 0.5) / len(lines) - 0.5)
        if not chart.numeric or len(xs) == 1:
            look = look | {"linestyle": "none"}
        elif line.level or line.baseline:
            look = look | {"marker": "none"}
        (drawn,) = axes.plot(xs, ys, **look, markevery=1 + len(xs) // 16, label=name)
        drawn.set_markersize(drawn.get_markersize() * (1.7 if look["marker"] == "*" else 1))
        low, high = (points[f"{plot.y}_{end}"].to_numpy(float) for end in ("low", "high"))
        _draw_intervals(axes, drawn, low, high, plot.scale in ("loglog", "semilogy"))
        theirs += [(x, paper[p]) for x, p in zip(xs, points.index, strict=True) if p in paper]
        if name:
            yield name, drawn, line
    if theirs:
        name = "the paper's values"
        yield name, axes.plot(*zip(*theirs, strict=True), "kx", markersize=8, label=name)[0], None
    if guide := next((ln for ln in lines[::-1] if ln.slope and ln.claimed is not None), None):
        xs, ys = (guide.points[key].to_numpy(float) for key in (plot.x, plot.y))
        name, along = f"claimed slope {guide.claimed:g}", ys[0] * (xs / xs[0]) ** guide.claimed
        yield name, axes.plot(xs, along, color="black", linewidth=0.6, label=name)[0], None


def _draw_intervals(
    axes: Axes, drawn: Line2D, low: np.ndarray, high: np.ndarray, log: bool
) -> None:
    """Draw error bars. On a logarithmic axis a long one runs to the edge and stretches nothing."""
    xs, ys = map(np.asarray, drawn.get_data())
    look: dict[str, Any] = {"color": drawn.get_color()}
    look["linewidth"] = 0.7 * drawn.get_linewidth()
    shown = np.maximum(low, 0.1 * ys) if log else low
    axes.vlines(xs, shown, high, **look)
    rest = [[(x, a), (x, max(b, 1e-300))] for x, a, b in zip(xs, shown, low, strict=True) if b < a]
    if rest:
        axes.add_collection(LineCollection(rest, **look), autolim=False)


def _styled(
    chart: Chart, lines: list[Line], looks: Mapping[Hashable, dict[str, Any]], style: Style
) -> Iterator[tuple[Line, str, dict[str, Any]]]:
    """Yield each line with its name and look. A baseline that `by` does not move comes once."""
    plot = chart.plot
    for line in lines:
        look = looks.get(_name(chart, line), _PLAIN)
        name = describe({plot.by: line.where[plot.by]}, style.paper) if plot.by else ""
        if line.baseline and not chart.by_method:
            same, name = [other for other in lines if other.method == line.method], str(line.method)
            if plot.by and not all(_coincide(other, line, plot.y) for other in same):
                look = look | {"color": looks[line.where[plot.by]]["color"]}
                name += f", each {style.label(plot.by)}"
            elif line is not same[0]:
                continue
        name = name or (line.method if plot.x != "method" else "") or ""
        caveat = line.caveat if chart.compares_privacy else ""
        caveat = "" if "not private" in caveat and not (chart.numeric or name) else caveat
        yield line, f"{name} ({caveat})" if name and caveat else name or caveat, look


def _coincide(first: Line, second: Line, y: str) -> bool:
    a, b = first.points[y].to_numpy(), second.points[y].to_numpy()
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-4, atol=0)
