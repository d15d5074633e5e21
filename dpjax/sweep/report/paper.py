"""The paper style's files: figures, the data behind each, and tables."""

import io
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from dpjax.errors import InputError
from dpjax.files.atomic import write_atomic
from dpjax.sweep.define.options import PREFIX
from dpjax.sweep.define.spec import Plot
from dpjax.sweep.report import tables
from dpjax.sweep.report.html import figure_bytes
from dpjax.sweep.report.latex import to_latex
from dpjax.sweep.report.lines import Chart, Line, compares_privacy, describe, grouped, place_of
from dpjax.sweep.report.style import INCHES, Style, label

if TYPE_CHECKING:
    from dpjax.sweep.report.results import Results

Target = str | os.PathLike[str]
_MARKS = {"not private": "†", "not private at some points": "†", "over the asked epsilon": "*"}
_NOTES = {"†": "† Not private.", "*": "* Over the stated ε."}


class Table(NamedTuple):
    frame: pd.DataFrame
    keys: int  # the first columns, which name the rows
    title: str = ""
    note: str = ""


def means_table(results: "Results", plot: Plot) -> Table:
    """Tabulate a plot's numbers, with a row for each line and a column for each x."""
    points, method = results.points, results.method_key or "method"
    single = plot.x not in results.axes or plot.x == method
    groups = [[p] for p in points.index] if single else grouped(results, plot, points.index)
    private = compares_privacy(results)
    names, rows, marks = [], [], set()
    for ids in groups:
        own, place = points.loc[ids], place_of(results, plot, ids[0])
        if method in points and own[method].nunique() == 1:
            place = {method: own[method].iloc[0]} | place
        caveat = Line(place, own, False, None, None).caveat if private else ""
        first, mark = next(iter(place), method), _MARKS.get(caveat, "")
        if mark:
            place[first] = f"{place.get(first, '')}{mark}"
        marks.add(mark)
        names.append({label(key): value for key, value in place.items()})
        xs = [None] if single else [None if pd.isna(x) else x for x in own[plot.x]]
        halves = own[f"{plot.y}_high"] - own[plot.y]
        rows.append(dict(zip(xs, map(with_error, own[plot.y], halves), strict=True)))
    xs = sorted({x for row in rows for x in row}, key=lambda x: (x is not None, x))
    frame = pd.DataFrame(names, range(len(rows)), dtype=object)
    keys = len(frame.columns)
    for x in xs:
        name = label(plot.y) if single else describe({plot.x: x}, True) or f"no {label(plot.x)}"
        frame[name] = [row.get(x, "-") for row in rows]
    note = " ".join(_NOTES[mark] for mark in sorted(marks - {""}))
    return Table(frame, keys, "" if single else label(plot.y), note)


def with_error(mean: float, half: float) -> str:
    """Format a mean to the digit that its interval leaves in doubt, and to four at most."""
    if not (math.isfinite(mean) and math.isfinite(half)) or not half > 0:
        return "nan" if math.isnan(mean) else f"{mean:.4g}"
    size = math.floor(math.log10(max(abs(mean), half)))
    last = max(math.floor(math.log10(half / 2)), size - 3)
    power = 0 if -3 <= size < 5 else size
    text = " ± ".join(f"{each / 10**power:z.{max(power - last, 0)}f}" for each in (mean, half))
    return f"({text})e{power}" if power else text


def labelled(frame: pd.DataFrame) -> Table:
    """Prepare any table for a paper.

    An interval joins the column before it, and the columns before that name the rows.
    """
    frame, keys = frame.copy(), 1
    names = list(frame.columns)
    for at, name in enumerate(names[1:-1]):
        if (low := str(name)).endswith("low") and names[at + 2] == low[:-3] + "high":
            ends = frame[names[at : at + 3]].to_numpy(float)
            frame[names[at]] = ["{} [{}, {}]".format(*map(_three_digits, row)) for row in ends]
            frame, keys = frame.drop(columns=names[at + 1 : at + 3]), at
    if "best" in frame:
        frame["best"] = frame["best"].astype(str).str.replace(PREFIX, "")
    return Table(frame.rename(columns=lambda name: label(str(name))), min(max(keys, 1), 3))


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:z.3g}"


def save_table(table: Table, target: Target, width: str | None = None) -> None:
    """Save a table as .tex or .csv. One too long for a page goes on in NAME_2.tex and so on."""
    path = Path(target)
    if path.suffix == ".csv":
        return write_atomic(path, tables.to_csv(table.frame))
    if path.suffix != ".tex":
        raise InputError(f"a table is saved as .tex or .csv, got {path}")
    pages = to_latex(table.frame, table.keys, Style("paper", width).width, table.title, table.note)
    for number, page in enumerate(pages, 1):
        write_atomic(path.with_stem(f"{path.stem}_{number}") if number > 1 else path, page.encode())


def save_plot(figure: Figure, target: Target, chart: Chart) -> None:
    """Save a figure in the format of its suffix, with its data beside it."""
    path = Path(target)
    if (kind := path.suffix[1:].lower()) not in ("pdf", "png", "svg", "eps"):
        raise InputError(f"a figure is saved as .pdf, .png, .svg or .eps, got {path}")
    write_atomic(path, figure_bytes(figure, kind))
    write_atomic(path.with_suffix(".csv"), tables.to_csv(data_of(chart)))


def fit_width(pdf: bytes, style: Style) -> bytes:
    """Return a summary stage's figure, scaled down if it is wider than the paper allows."""
    import pypdf  # few reports need it

    writer, buffer = pypdf.PdfWriter(clone_from=io.BytesIO(pdf)), io.BytesIO()
    page, widest = writer.pages[0], 72 * INCHES[style.width or "page"]
    page.scale_by(min(widest / float(page.mediabox.width), 1))
    writer.write(buffer)
    return buffer.getvalue()


def data_of(chart: Chart) -> pd.DataFrame:
    x, y = chart.plot.x, chart.plot.y
    columns = [x, y, f"{y}_low", f"{y}_high", "epsilon_certified", "trials"]
    frames = [
        line.points[list(dict.fromkeys(columns))].assign(**line.where) for line in chart.lines
    ]
    frame = pd.concat(frames, ignore_index=True)
    return frame[list(dict.fromkeys([*chart.lines[0].where, *columns]))]
