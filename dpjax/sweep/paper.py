"""Files for a paper: figures with their data, and tables in LaTeX that need booktabs alone."""

import io
import math
import os
import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from dpjax.errors import InputError, as_path
from dpjax.io.atomic import write_atomic
from dpjax.sweep import tables
from dpjax.sweep.charts import MARKS, Chart, compares_privacy, grouped, place_of, privacy_caveat
from dpjax.sweep.grid import Plot
from dpjax.sweep.plots import figure_bytes
from dpjax.sweep.style import INCHES, SYMBOL, Style, describe
from dpjax.sweep.tables import show

if TYPE_CHECKING:
    from dpjax.sweep.results import Results

_LETTERS = {"column": 46, "page": 102}  # digits that fit across, at 10 points
_GAP = 2.5  # between columns, in digits
_MOST_ROWS = 48  # on a page
_NUMBER = r"-?(?:\d+\.?\d*(?:e[-+]?\d+)?|inf)"
_FORMULA = re.compile(rf"\(?{_NUMBER}(?: ± {_NUMBER}\)?(?:e-?\d+)?| \[{_NUMBER}, {_NUMBER}\])?")
_GREEK = "alpha beta gamma delta zeta eta theta iota kappa mu nu xi pi rho sigma tau phi chi psi"
_ESCAPES = {c: f"\\{c}" for c in "&%#_{}"} | {c: f"{{{c}}}" for c in "[]*-'"}
_ESCAPES |= {
    unicodedata.lookup(f"greek small letter {name}"): f"$\\{name}$" for name in _GREEK.split()
}
_ESCAPES |= {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "ε": r"$\varepsilon$",
    "λ": r"$\lambda$",
    "Δ": r"$\Delta$",
    "∞": r"$\infty$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "±": r"$\pm$",
    "−": "$-$",
    "†": r"$^\dagger$",  # these three would come from a font that TeX may only have as Type 3
    "$": r"$\$$",
    "°": r"$^\circ$",
    "×": r"$\times$",
}
_SAFE = "ßøØæÆœŒłŁµ€£…–—"  # pdfLaTeX sets these as they are, and letters with these accents
_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327"

Target = str | os.PathLike[str]
_NOTES = {"†": "† Not private.", "*": "* Over the stated ε."}


def to_latex(
    frame: pd.DataFrame, keys: int = 1, width: str | None = None, title: str = "", note: str = ""
) -> list[str]:
    """Return a `tabular` for each page that the table needs.

    The first `keys` columns name the rows. The others go on in a block below if they do not fit.
    """
    cells = [
        list(map(str, frame.columns)),
        *(list(map(show, r)) for r in frame.astype(object).values),
    ]
    fits = sum(_sizes(cells)) <= _LETTERS["column"]
    width = width or ("column" if fits else "page")
    if len(cells) == 2 and sum(_sizes(cells)) > _LETTERS[width]:  # one row, so set it downwards
        cells, keys = [list(column) for column in zip(*cells, strict=True)], 1
    if sum(_sizes(cells)) > _LETTERS[width]:
        cells = [[_wrapped(text, _LETTERS[width] // 3) for text in row] for row in cells]
    if sum((sizes := _sizes(cells))[:keys]) + max(sizes[keys:], default=0) > _LETTERS[width]:
        sizes = _sizes(cells := [[_wrapped(text, 8) for text in row] for row in cells])
    blocks = list(_blocks(sizes, keys, _LETTERS[width]))
    tallest = 1 + max(text.count("\n") for row in cells for text in row)
    step = max(_MOST_ROWS // (len(blocks) * tallest) - 1, 1)
    setting = "table*" if width == "page" else "table"
    head = f"% For \\begin{{{setting}}}, at a {width}'s width. It needs \\usepackage{{booktabs}}.\n"
    return [
        head + _tabular([cells[0], *cells[first : first + step]], keys, blocks, title, note)
        for first in range(1, max(len(cells), 2), step)
    ]


def _sizes(cells: list[list[str]]) -> list[float]:
    """Return each column's width in digits, with its gap."""
    columns = zip(*cells, strict=True)
    return [max(_size(line) for c in column for line in c.split("\n")) + _GAP for column in columns]


def _wrapped(text: str, letters: int) -> str:
    if _FORMULA.fullmatch(text):
        return text
    return textwrap.fill(text, letters, break_long_words=len(text) > 2 * letters)


def _blocks(sizes: Sequence[float], keys: int, room: float) -> Iterator[range]:
    """Split the columns after the keys into blocks of about one length, each of which fits."""
    values = sizes[keys:]
    if sum(sizes) <= room or not values:
        yield range(keys, len(sizes))
        return
    fit = max(int((room - sum(sizes[:keys])) // max(values)), 1)
    each = math.ceil(len(values) / math.ceil(len(values) / fit))
    yield from (range(at, min(at + each, len(sizes))) for at in range(keys, len(sizes), each))


def _tabular(cells: list[list[str]], keys: int, blocks: list[range], title: str, note: str) -> str:
    size = len(blocks[0])
    lines = [f"\\begin{{tabular}}{{@{{}}{'l' * keys}{'r' * size}@{{}}}}", r"\toprule"]
    if title:
        lines += ["& " * keys + f"\\multicolumn{{{size}}}{{c}}{{{escape(title)}}} \\\\"]
        lines += [f"\\cmidrule(l){{{keys + 1}-{keys + size}}}"]
    for number, block in enumerate(blocks):
        pad = [""] * (size - len(block))
        rows = [[*row[:keys], *(row[i] for i in block), *pad] for row in cells]
        header, *body = (" & ".join(map(_cell, row)) + r" \\" for row in rows)
        if number:
            lines.append(r"\midrule")
        lines += [header, r"\midrule", *body]
    lines.append(r"\bottomrule")
    if note:
        lines.append(
            f"\\multicolumn{{{keys + size}}}{{@{{}}l}}{{\\footnotesize {escape(note)}}} \\\\"
        )
    return "\n".join([*lines, r"\end{tabular}", ""])


def _size(text: str) -> float:
    """Estimate a text's width in digits. A power of ten is wider than the e that stands for it."""
    if _FORMULA.fullmatch(text):
        return len(text) + 3 * text.count("e") - 0.5 * text.count(".")
    return sum(1.45 if c.isupper() or c in "mw=" else 1 if c.isascii() else 1.3 for c in text)


def _cell(text: str) -> str:
    """Return a cell in LaTeX: a number as a formula, and anything else as escaped text."""
    if text == "-":
        return "--"
    if "\n" in text:
        lines = r"\\".join(map(escape, text.split("\n")))
        return rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{lines}\end{{tabular}}"
    if not _FORMULA.fullmatch(text):
        return re.sub(SYMBOL, r"$\1$", escape(text))
    text = re.sub(r"e([-+]?\d+)", lambda power: rf"{{\times}}10^{{{int(power[1])}}}", text)
    return "$" + text.replace("±", r"\pm").replace("inf", r"\infty").replace(" [", r"\ [") + "$"


def escape(text: str) -> str:
    """Escape text for LaTeX. A character that pdfLaTeX cannot set becomes its code point."""

    def one(character: str) -> str:
        base, *marks = list(unicodedata.normalize("NFD", character))
        if character in _ESCAPES:
            return _ESCAPES[character]
        if character in _SAFE or (
            " " <= base <= "~" and len(marks) < 2 and {*marks} <= {*_ACCENTS}
        ):
            return character if ord(character) < 0x180 or not marks else base
        return f"{{[}}U+{ord(character):04X}{{]}}"

    return "".join(map(one, " ".join(unicodedata.normalize("NFC", text).split())))


class Table(NamedTuple):
    """A table as a paper shows it."""

    frame: pd.DataFrame
    keys: int  # the first columns, which name the rows
    title: str = ""
    note: str = ""


def means_table(results: "Results", plot: Plot, style: Style) -> Table:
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
        caveat = privacy_caveat(own) if private else ""
        place = {key: style.value(key, value) for key, value in place.items()}
        first, mark = next(iter(place), method), MARKS.get(caveat, "")
        if mark:
            place[first] = f"{place.get(first, '')}{mark}"
        marks.add(mark)
        names.append({style.label(key): value for key, value in place.items()})
        xs = [None] if single else [None if pd.isna(x) else x for x in own[plot.x]]
        halves = own[f"{plot.y}_high"] - own[plot.y]
        rows.append(dict(zip(xs, map(with_error, own[plot.y], halves), strict=True)))
    xs = sorted({x for row in rows for x in row}, key=lambda x: (x is not None, x))
    frame = pd.DataFrame(names, range(len(rows)), dtype=object)
    keys = len(frame.columns)
    for x in xs:
        name = describe({plot.x: x}, style) or f"no {style.label(plot.x)}"
        frame[style.label(plot.y) if single else name] = [row.get(x, "-") for row in rows]
    note = " ".join(_NOTES[mark] for mark in sorted(marks - {""}))
    return Table(frame, keys, "" if single else style.label(plot.y), note)


def with_error(mean: float, half: float) -> str:
    """Format a mean to the digit that its interval leaves in doubt, and to four at most."""
    if not (math.isfinite(mean) and math.isfinite(half)) or not half > 0:
        return "nan" if math.isnan(mean) else f"{mean:.4g}"
    size = math.floor(math.log10(max(abs(mean), half)))
    last = max(math.floor(math.log10(half / 2)), size - 3)
    power = 0 if -3 <= size < 5 else size
    text = " ± ".join(f"{each / 10**power:z.{max(power - last, 0)}f}" for each in (mean, half))
    return f"({text})e{power}" if power else text


def labelled(frame: pd.DataFrame, style: Style) -> Table:
    """Prepare any table for a paper.

    An interval joins the column before it, and the columns before that name the rows.
    """
    frame, keys = frame.copy(), 1
    names = list(frame.columns)
    for at, name in enumerate(names[1:-1]):
        if (low := str(name)).endswith("low") and names[at + 2] == low[:-3] + "high":
            ends = frame[names[at : at + 3]].to_numpy(float)
            frame[names[at]] = [_with_interval(*row) for row in ends]
            frame, keys = frame.drop(columns=names[at + 1 : at + 3]), at
    for name in frame.columns:
        if name == "best":  # as tune prints it
            frame[name] = [_best_options(str(text), style) for text in frame[name]]
        elif name in ("metric", "x", "y"):
            frame[name] = [style.label(v) if isinstance(v, str) else v for v in frame[name]]
        elif not pd.api.types.is_numeric_dtype(frame[name]):
            frame[name] = pd.Series(
                [style.value(name, v) for v in frame[name]], frame.index, object
            )
    return Table(frame.rename(columns=lambda name: style.label(str(name))), min(max(keys, 1), 3))


def _best_options(text: str, style: Style) -> str:
    """Restate `options.lam=0.1 N=5` as "λ = 0.1, N = 5"."""
    pairs = re.findall(r"([\w.]+)=(.*?)(?= [\w.]+=|$)", text)
    return describe(dict(pairs), style) if pairs else text


def _with_interval(*numbers: float) -> str:
    """Format a value and its interval's ends to three digits, less any that are absent."""
    value, low, high = (f"{x:.0f}" if 1e3 <= abs(x) < 1e7 else f"{x:z.3g}" for x in numbers)
    if math.isnan(numbers[1]):
        return "-" if math.isnan(numbers[0]) else value
    return f"{value} [{low}, {high}]"


def save_table(table: Table, target: Target, width: str | None = None) -> None:
    """Save a table as .tex or .csv. One too long for a page goes on in NAME_2.tex and so on."""
    path = as_path("save", target)
    if path.suffix == ".csv":
        return write_atomic(path, tables.to_csv(table.frame))
    if path.suffix != ".tex":
        raise InputError(f"a table is saved as .tex or .csv, got {path}")
    pages = to_latex(table.frame, table.keys, Style("paper", width).width, table.title, table.note)
    for number, page in enumerate(pages, 1):
        write_atomic(path.with_stem(f"{path.stem}_{number}") if number > 1 else path, page.encode())


def save_plot(figure: Figure, target: Target, chart: Chart) -> None:
    """Save a figure in the format of its suffix, with its data beside it."""
    path = as_path("save", target)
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
    """Return the numbers that a chart draws, a row for each point."""
    x, y = chart.plot.x, chart.plot.y
    ends = [f"{y}_low", f"{y}_high"]
    columns = [x, y, *ends, "epsilon_certified", "trials"]
    frames = [
        line.points.assign(**line.where, **dict(zip(ends, chart.interval(line), strict=True)))
        for line in chart.lines
    ]
    frame = pd.concat(frames, ignore_index=True)
    return frame[list(dict.fromkeys([*chart.lines[0].where, *columns]))]
