"""A figure's one legend, under its panels."""

import math
import textwrap
from typing import NamedTuple

import numpy as np
from matplotlib.lines import Line2D

from dpjax.sweep.report.lines import Line
from dpjax.sweep.report.style import StyledFigure

_MOST_LEGEND = 16


class Entry(NamedTuple):
    """An entry of the legend, which stands for the lines of one name in all panels."""

    handle: Line2D
    lines: list[Line]


def add_legend(figure: StyledFigure, entries: dict[str, Entry], width: float) -> float:
    """Draw the legend under the panels, and return its height in inches."""
    style, names = figure.style, sorted(entries, key=lambda name: not entries[name].lines)
    if len(names) > _MOST_LEGEND:
        names = names[:: math.ceil(len(names) / _MOST_LEGEND)]
    if not names:
        return 0
    letters = int(width * (19 if style.paper else 14))  # in a row
    texts = [name + ("" if style.paper else _slopes(entries[name].lines)) for name in names]
    texts = [textwrap.fill(text, letters - 8) for text in texts]
    fits = (n for n in range(len(texts), 0, -1) if _letters(texts, n) <= letters)
    columns = next(fits, 1)
    handles = [entries[name].handle for name in names]
    figure.legend(
        handles,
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
    return sum(int(part.max()) + 9 for part in np.array_split([*map(len, texts)], columns))


def _slopes(lines: list[Line]) -> str:
    slopes = [line.slope for line in lines if line.slope and math.isfinite(line.slope.value)]
    if len(slopes) == 1 and math.isfinite(slopes[0].low):
        return f": slope {slopes[0].value:z.2f} [{slopes[0].low:z.2f}, {slopes[0].high:z.2f}]"
    values = sorted(slope.value for slope in slopes)
    ends = dict.fromkeys(f"{value:z.2f}" for value in values[:1] + values[-1:])
    return ": slope " + " to ".join(ends) if ends else ""
