"""A figure's axes: their scales, limits and ticks."""

import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter, NullLocator

from dpjax.sweep.report.lines import Chart
from dpjax.sweep.report.style import Style

_MOST_TICKS = 8


class _PlainNumbers(LogFormatter):
    """0.6 in place of 6×10⁻¹, which is also far quicker to lay out."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        low, high = self.axis.get_view_interval()  # type: ignore[union-attr]
        if 5 < high / low < 300:  # matplotlib would label the powers of ten alone
            return f"{x:g}" if f"{x:.0e}"[0] in ("125" if high / low < 50 else "13") else ""
        return f"{x:g}" if super().__call__(x, pos) else ""


def scale_y(every: list[Axes], chart: Chart) -> None:
    axes, top = every[0], chart.plot.top
    if chart.plot.scale in ("loglog", "semilogy"):
        axes.set_yscale("log")
        axes.yaxis.set(major_formatter=_PlainNumbers(), minor_formatter=_PlainNumbers())
    low, high = min(a.dataLim.y0 for a in every), max(a.dataLim.y1 for a in every)
    if top is not None and low < top < high:
        axes.set_ylim(low - 0.1 * abs(low), top)


def scale_x(
    every: list[Axes], chart: Chart, ticks: list[Any], inches: float, style: Style
) -> float:
    """Set the horizontal scale and ticks, and return the inches that slanted labels take."""
    axes, plot = every[0], chart.plot
    if not chart.numeric:
        private = {
            x for ln in chart.lines for x in ln.points.dropna(subset="epsilon_certified")[plot.x]
        }
        marked = {x for x in ticks if chart.compares_privacy and x not in private}
        names = [style.literal(_clipped(str(x)) + ("†" if x in marked else "")) for x in ticks]
        step = math.ceil(len(ticks) / (6 * inches))
        crowded = max(map(len, names)) * len(names[::step]) > 10 * inches
        axes.set_xticks(range(0, len(ticks), step), names[::step])
        axes.set_xlim(-0.5, len(ticks) - 0.5)
        for each in every:
            if marked and each.get_xlabel():
                each.set_xlabel(f"{each.get_xlabel()} († not private)")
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
