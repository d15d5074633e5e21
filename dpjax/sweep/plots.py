"""Drawing a chart, as panels with shared axes and one legend, and saving a figure."""

import base64
import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter, NullLocator

from dpjax.io.atomic import write_atomic
from dpjax.sweep.charts import MARKS, MOST_PANELS, Chart, Line, privacy_caveat
from dpjax.sweep.style import (
    FONTS,
    INCHES,
    SCREEN,
    Look,
    Style,
    StyledFigure,
    describe,
    keep_within_one,
    method_looks,
    value_looks,
)

_MOST_TICKS = 8
_MOST_LEGEND = 16
_PLAIN_LOOK = {"color": "#222222", "marker": "o", "linestyle": "-"}


def embed(png: bytes) -> dict[str, Any]:
    """Return the entries with which a page's section shows this image."""
    pixels = int.from_bytes(png[16:20])  # the width, in the file's header
    return {"png": base64.b64encode(png).decode(), "width": round(pixels * 90 / 130)}


def save_figure(figure: Figure, stem: Path) -> dict[str, Any]:
    """Write the figure as PDF and PNG, and return what a page needs to embed it."""
    for suffix in ("pdf", "png"):
        content = figure_bytes(figure, suffix, dpi=130)
        figure.set_layout_engine("none")  # laying it out is half the cost of a save
        write_atomic(stem.with_name(f"{stem.name}.{suffix}"), content)
    return embed(content)


def figure_bytes(figure: Figure, kind: str, **options: Any) -> bytes:
    """Return a figure's file. Any figure's fonts are embedded as TrueType, a user's too."""
    with warnings.catch_warnings(), matplotlib.rc_context(FONTS):
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer := io.BytesIO(), format=kind, **options)
    return buffer.getvalue()


class _PlainNumbers(LogFormatter):
    """Writes 0.6 in place of 6×10⁻¹, which is also far quicker to lay out."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        low, high = self.axis.get_view_interval()  # type: ignore[union-attr]
        if 5 < high / low < 300:  # matplotlib would label the powers of ten alone
            is_shown = f"{x:.0e}"[0] in ("125" if high / low < 50 else "13")
        else:
            is_shown = bool(super().__call__(x, pos))
        # All of an axis is in one notation, and not 5e-05 under 0.0001.
        rounded = float(f"{x:g}")
        if low > 1e-6 and high < 1e7:
            return np.format_float_positional(rounded, trim="-") if is_shown else ""
        return np.format_float_scientific(rounded, trim="-", exp_digits=1) if is_shown else ""


def _x_label(chart: Chart, style: Style) -> str:
    """Return the name of x, and of any size that changes with it."""
    others = ", ".join(map(style.label, chart.moving))
    return style.label(chart.plot.x) + (f" (and {others} with it)" if others else "")


def scale_y(every: list[Axes], chart: Chart) -> None:
    """Set the vertical scale and limits, which the panels share."""
    axes, top = every[0], chart.plot.top
    if chart.plot.scale in ("loglog", "semilogy"):
        axes.set_yscale("log")
        axes.yaxis.set(major_formatter=_PlainNumbers(), minor_formatter=_PlainNumbers())
    low, high = min(a.dataLim.y0 for a in every), max(a.dataLim.y1 for a in every)
    if top is not None and low < top < high:
        axes.set_ylim(low - 0.1 * abs(low), top)
    elif chart.shows_share:
        for each in every:
            keep_within_one(each)


def scale_x(
    every: list[Axes], chart: Chart, ticks: list[Any], inches: float, style: Style
) -> float:
    """Set the horizontal scale and ticks, and return the inches that slanted labels take."""
    axes, plot = every[0], chart.plot
    if not chart.numeric:
        points = pd.concat(line.points for line in chart.lines)
        caveats = {x: privacy_caveat(points[points[plot.x] == x]) for x in ticks}
        marks = {x: MARKS.get(caveats[x], "") if chart.compares_privacy else "" for x in ticks}
        used = {caveats[x] for x in ticks if marks[x]}
        notes = ", ".join(f"{mark} {text}" for text, mark in MARKS.items() if text in used)
        # A comparison's sides are on this axis as text, and its lines have their settings.
        sides = {value: value for line in chart.lines for value in line.where.values()}
        shown = {x: _clipped(str(style.value(plot.x, sides.get(x, x)))) for x in ticks}
        names = [style.literal(shown[x] + marks[x]) for x in ticks]
        step = math.ceil(len(ticks) / (6 * inches))
        crowded = max(map(len, names)) * len(names[::step]) > 10 * inches
        axes.set_xticks(range(0, len(ticks), step), names[::step])
        axes.set_xlim(-0.5, len(ticks) - 0.5)
        for each in every:
            if notes and each.get_xlabel():
                each.set_xlabel(f"{each.get_xlabel()} ({notes})")
            for name in each.get_xticklabels() if crowded else ():
                name.set(rotation=45, horizontalalignment="right", rotation_mode="anchor")
        return 0.04 * max(map(len, names)) if crowded else 0
    if plot.scale in ("loglog", "semilogx"):
        axes.set_xscale("log")
        if ticks[-1] <= 1e6 * ticks[0]:
            texts = {x: f"{x:.8g}" if x >= 1e3 else f"{x:.3g}" for x in ticks}
            fit = min(max(8 * inches / (max(map(len, texts.values())) + 1), 1.01), _MOST_TICKS)
            spaced, gap = ticks[-1:], math.log(ticks[-1] / ticks[0]) / fit
            for tick in ticks[-2::-1]:
                spaced += [tick] if math.log(spaced[-1] / tick) > gap else []
            axes.set_xticks(spaced, [texts[tick] for tick in spaced])
        axes.xaxis.set_minor_locator(NullLocator())
    return 0


def _clipped(name: str) -> str:
    return name if len(name) <= 28 else f"{name[:14]}…{name[-13:]}"


class Entry(NamedTuple):
    """An entry of the legend, which stands for the lines of one name in all panels."""

    name: str
    handle: Line2D
    lines: list[Line]


def add_legend(figure: StyledFigure, entries: list[Entry], width: float) -> float:
    """Draw the legend under the panels, and return its height in inches."""
    style, entries = figure.style, sorted(entries, key=lambda entry: not entry.lines)
    if len(entries) > _MOST_LEGEND:
        entries = entries[:: math.ceil(len(entries) / _MOST_LEGEND)]
    if not entries:
        return 0
    letters = int(width * (19 if style.paper else 14))  # in a row
    texts = [entry.name + ("" if style.paper else _slopes(entry.lines)) for entry in entries]
    texts = [textwrap.fill(text, letters - 8) for text in texts]
    fits = (n for n in range(len(texts), 0, -1) if _letters(texts, n) <= letters)
    columns = next(fits, 1)
    figure.legend(
        [entry.handle for entry in entries],
        [style.literal(text) for text in texts],
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        columnspacing=1.2,
        handlelength=2.2,
        handletextpad=0.5,
        labelspacing=0.3,
    )
    rows = math.ceil(len(texts) / columns) + sum(text.count("\n") for text in texts)
    return rows * (0.15 if style.paper else 0.18)


def _letters(texts: list[str], columns: int) -> int:
    """Return how many letters wide the legend would be with this many columns."""
    return sum(int(part.max()) + 9 for part in np.array_split([*map(len, texts)], columns))


def _slopes(lines: list[Line]) -> str:
    """Return the end of a legend's entry: one slope with its interval, or the range of several."""
    slopes = [line.slope for line in lines if line.slope and math.isfinite(line.slope.value)]
    if len(slopes) == 1 and math.isfinite(slopes[0].low):
        return f": slope {slopes[0].value:z.2f} [{slopes[0].low:z.2f}, {slopes[0].high:z.2f}]"
    return f": slope {_slope_range(lines)}" if slopes else ""


def _slope_range(lines: list[Line]) -> str:
    values = sorted(ln.slope.value for ln in lines if ln.slope and math.isfinite(ln.slope.value))
    return " to ".join(dict.fromkeys(f"{value:z.2f}" for value in values[:1] + values[-1:]))


def _claim(chart: Chart, claimed: float) -> str:
    """Return the legend's entry for a claimed slope, and say so if logarithms bend the curve."""
    if not chart.plot.up_to_logs:
        return f"Claimed slope {claimed:g}"
    measured = _slope_range([line for line in chart.lines if line.claimed == claimed])
    return f"Claimed slope {claimed:g}, without its logarithmic factors" + (
        f"; measured with them, {measured}" if measured else ""
    )


def _panel_of(chart: Chart, line: Line) -> dict[str, object]:
    return {key: value for key, value in line.where.items() if key != chart.plot.by}


def panels(chart: Chart) -> dict[str, list[Line]]:
    """Return each panel's lines, by its settings. Baselines join the other methods' panels."""
    subjects = [line for line in chart.lines if not line.baseline]
    found: dict[str, list[Line]] = {}
    for line in subjects or chart.lines:
        found.setdefault(describe(_panel_of(chart, line)), []).append(line)
    baselines = [line for line in chart.lines if line.baseline and subjects]
    for lines in itertools.islice(found.values(), MOST_PANELS):
        here = _panel_of(chart, lines[0]).items()
        lines += [
            line
            for line in baselines
            if all(k == "method" or line.where[k] in (v, None) for k, v in here)
        ]
    return found


def draw(chart: Chart, reference: pd.DataFrame | None = None, style: Style = SCREEN) -> Figure:
    """Draw a chart. The paper's values, in `reference`, are drawn as crosses."""
    shown = list(panels(chart).values())[:MOST_PANELS]
    width, columns = _layout(len(shown), style)
    rows, panel = math.ceil(len(shown) / columns), width / columns
    paper = {}
    if reference is not None:
        paper = dict(reference.loc[reference["metric"] == chart.plot.y, ["point", "paper"]].values)
    ticks = sorted({x for lines in shown for line in lines for x in line.points[chart.plot.x]})
    looks, entries = _looks(chart), dict[Hashable, Entry]()
    with style.settings():
        figure = StyledFigure(layout="constrained")
        figure.style = style
        for number, lines in enumerate(shown):
            first = figure.axes[0] if number else None
            axes = figure.add_subplot(rows, columns, number + 1, sharex=first, sharey=first)
            for name, handle, line in _draw_panel(axes, chart, lines, ticks, looks, paper, style):
                same = name, line and _name(chart, line)  # two methods may be shown by one name
                entries.setdefault(same, Entry(name, handle, [])).lines.extend(filter(None, [line]))
            title = describe(_panel_of(chart, lines[0]), style)
            axes.set_title(
                style.literal(textwrap.fill(title, int(panel * (16 if style.paper else 12))))
            )
            axes.grid(alpha=0.25, linewidth=0.5)
            axes.spines[["top", "right"]].set_visible(False)
            left, bottom = number % columns == 0, number + columns >= len(shown)
            axes.tick_params(which="both", labelleft=left, labelbottom=bottom)
            axes.set_xlabel(style.literal(_x_label(chart, style)) if bottom else "")
            upright = textwrap.fill(style.label(chart.plot.y), 26 if style.paper else 34)
            axes.set_ylabel(style.literal(upright) if left else "")
        scale_y(figure.axes, chart)
        slanted = scale_x(figure.axes, chart, ticks, panel * (1.25 if style.paper else 1), style)
        height = min(0.72 * panel, 2.0) if style.paper else 2.9
        legend = add_legend(figure, list(entries.values()), width)
        figure.set_size_inches(width, rows * (height + 0.2) + 0.2 + slanted + legend)
    return figure


def _layout(count: int, style: Style) -> tuple[float, int]:
    """Return the figure's width in inches, and the number of panels in a row."""
    columns = 2 if count == 4 else min(count, 3)
    if not style.paper:
        return max(3.7 * columns + 0.6, 5.6), columns
    width = style.width or ("column" if count == 1 else "page")
    return INCHES[width], min(count, 2) if width == "column" else 4 if count % 4 == 0 else columns


def _looks(chart: Chart) -> dict[Hashable, Look]:
    """Return the colour, marker and dashes of each line, by its `_name`."""
    as_methods = [ln for ln in chart.lines if chart.by_method or ln.baseline or not chart.plot.by]
    looks = method_looks(
        (_name(chart, ln), ln.method, ln.baseline) for ln in as_methods if ln.method
    )
    values = [line.where[chart.plot.by] for line in chart.lines if chart.plot.by]
    return value_looks(list(dict.fromkeys(values))) | looks


def _name(chart: Chart, line: Line) -> Hashable:
    """Return what tells this line from the others in its panel."""
    by = chart.plot.by
    return line.where[by] if by and (chart.by_method or not line.baseline) else line.method


def _draw_panel(
    axes: Axes,
    chart: Chart,
    lines: list[Line],
    ticks: list[Any],
    looks: Mapping[Hashable, Look],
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
        _draw_intervals(axes, drawn, *chart.interval(line), plot.scale in ("loglog", "semilogy"))
        places = zip(xs, points.index, strict=True)
        theirs += [(x, paper[p], look["color"]) for x, p in places if p in paper]
        if name:
            yield name, drawn, line
    if theirs:  # in their lines' colours, since one may lie far from its line
        at, values, colours = zip(*theirs, strict=True)
        name = "The paper's values"
        yield name, axes.plot(at, values, "kx", markersize=8, mew=2.4, label=name)[0], None
        axes.scatter(
            at, values, s=52, c=to_rgba_array(colours), marker="x", linewidths=1.4, zorder=3
        )
    claims = [(ln, ln.claimed) for ln in lines if ln.claimed is not None and len(ln.points) > 1]
    if claims and plot.slopes and plot.scale == "loglog":
        guide, claimed = claims[-1]
        xs, ys = (guide.points[key].to_numpy(float) for key in (plot.x, plot.y))
        name, along = _claim(chart, claimed), ys[0] * (xs / xs[0]) ** claimed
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
    chart: Chart, lines: list[Line], looks: Mapping[Hashable, Look], style: Style
) -> Iterator[tuple[Line, str, Look]]:
    """Yield each line with its name and look. A baseline that `by` does not move comes once."""
    plot = chart.plot
    for line in lines:
        look = looks.get(_name(chart, line), _PLAIN_LOOK)
        name = describe({plot.by: line.where[plot.by]}, style) if plot.by else ""
        method = describe({"method": line.method}, style)
        if line.baseline and not chart.by_method:
            same, name = [other for other in lines if other.method == line.method], method
            if plot.by and not all(_coincide(other, line, plot.y) for other in same):
                look = look | {"color": looks[line.where[plot.by]]["color"]}
                name += f", each {style.label(plot.by)}"
            elif line is not same[0]:
                continue
        name = name or (method if plot.x != line.method_key else "")
        caveat = privacy_caveat(line.points) if chart.compares_privacy else ""
        caveat = "" if "not private" in caveat and not (chart.numeric or name) else caveat
        yield line, f"{name} ({caveat})" if name and caveat else name or caveat, look


def _coincide(first: Line, second: Line, y: str) -> bool:
    a, b = first.points[y].to_numpy(), second.points[y].to_numpy()
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-4, atol=0)
