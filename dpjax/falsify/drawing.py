"""What claims' figures are made of."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dpjax.falsify.claim import INCONCLUSIVE, REFUTED, SUPPORTED, Check

if TYPE_CHECKING:  # defining a claim loads neither
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS = {SUPPORTED: "#009e73", REFUTED: "#d55e00", INCONCLUSIVE: "0.4"}


def plot(
    axes: "Axes", points: "pd.DataFrame", x: str, y: str, by: str | None = None, **labels: Any
) -> None:
    """Plot a metric's means with their 95% intervals, for a claim's figure.

    Args:
        axes: The matplotlib axes to draw on.
        points: `results.points`, or some of its rows.
        x: The column on the horizontal axis.
        y: The metric on the vertical axis.
        by: A column that gets one line for each of its values.
        **labels: For matplotlib's `axes.set`. Both axes are logarithmic unless these say otherwise.
    """
    for value, line in points.sort_values(x).groupby(by) if by else [(None, points.sort_values(x))]:
        name = value if value is None or isinstance(value, str) else f"{by}={value:g}"
        axes.errorbar(line[x], line[y], line[f"{y}_high"] - line[y], fmt=".-", label=name)
    axes.set(**{"xscale": "log", "yscale": "log", "xlabel": x, "ylabel": y} | labels)
    if len(ticks := sorted(points[x].unique())) <= 7 and not isinstance(ticks[0], str):
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_xticks([], minor=True)
    axes.grid(alpha=0.25)
    if by:
        axes.legend(fontsize=8)


def draw_checks(figure: "Figure", checks: Sequence[Check]) -> None:
    """Draw each check's interval over the range that the claim allows."""
    for axes, each in zip(figure.subplots(len(checks), squeeze=False)[:, 0], checks, strict=True):
        numbers = (each.estimate, each.low, each.high, each.least, each.most)
        finite = list(filter(math.isfinite, numbers))
        margin = (max(finite) - min(finite)) / 4 or 1
        left, right = min(finite) - margin, max(finite) + margin
        axes.axvspan(max(each.least, left), min(each.most, right), color="0.9")
        axes.plot(
            [each.low, each.high], [0, 0], "|-", each.estimate, 0, "o", color=_COLOURS[each.verdict]
        )
        axes.set(xlim=(left, right), yticks=[])
        axes.set_title(f"{each.statistic} (grey is allowed)", fontsize=10, parse_math=False)
