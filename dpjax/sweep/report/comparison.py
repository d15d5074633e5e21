"""Two methods or two sweeps side by side: their table, their figure and their page."""

import dataclasses
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from dpjax.errors import unknown
from dpjax.files.atomic import write_atomic
from dpjax.sweep.report import draw, paper, tables
from dpjax.sweep.report.html import render, save_figure
from dpjax.sweep.report.lines import Chart
from dpjax.sweep.report.style import Style


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` returns.

    Attributes:
        points: A row for each pair of points and each metric: the keys that vary, `a`, `b`,
            `metric`, `trials`, `mean_a`, `mean_b`, `verdict`, and `difference` and `ratio`, each
            with its `_low` and `_high`.
        notes: Sentences on how to read it, and on what was left out.
        charts: What `plot` draws, by metric.
    """

    points: pd.DataFrame
    notes: list[str]
    charts: dict[str, Chart]

    def plot(
        self,
        y: str | None = None,
        *,
        style: str = "screen",
        width: str | None = None,
        save: paper.Target | None = None,
    ) -> Figure:
        """Draw both sides on the same axes.

        Args:
            y: A metric; by default the experiment's main one.
            style: "screen" or "paper".
            width: In the paper style, "column" or "page".
            save: A .pdf, .png, .svg or .eps file. The plot's data go beside it, as .csv.

        Returns:
            A matplotlib figure.
        """
        if (y := y or next(iter(self.charts), "")) not in self.charts:
            raise unknown("metric with finite values", y, self.charts)
        figure = draw.draw(self.charts[y], None, Style(style, width))
        if save is not None:
            paper.save_plot(figure, save, self.charts[y])
        return figure

    def table(self, *, width: str | None = None, save: paper.Target | None = None) -> pd.DataFrame:
        """Tabulate the differences and ratios with their intervals.

        Args:
            width: "column" or "page". By default it takes a column if it fits.
            save: A .tex file, for a booktabs `tabular`, or a .csv file.

        Returns:
            The table, as text.
        """
        rows, names = self.points, list(self.points)
        keys = names[: names.index("trials")]
        varied = [key for key in keys if rows[key].nunique() > 1] or ["metric"]
        frame, size = rows[varied].copy(), len(varied)
        for side in "ab":
            name = f"mean of {side}" if side in varied else f"{side}: {rows[side][0]}"
            frame[name] = rows[f"mean_{side}"]
        halves = rows["difference_high"] - rows["difference"]
        frame["a − b"] = list(map(paper.with_error, rows["difference"], halves))
        ratios = rows[["ratio", "ratio_low", "ratio_high"]].to_numpy()
        frame["a / b"] = ["{:#.3g} [{:#.3g}, {:#.3g}]".format(*each) for each in ratios]
        if save is not None:
            named = {key: paper.label(key) for key in frame.columns[:size]}
            title = "" if "metric" in frame else paper.label(rows["metric"][0])
            paper.save_table(paper.Table(frame.rename(columns=named), size, title), save, width)
        return frame.assign(verdict=rows["verdict"])

    def __repr__(self) -> str:
        return "\n".join([tables.aligned(self.table(), tables.MOST_SHOWN), *self.notes])

    def _repr_html_(self) -> str:
        cells = tables.to_cells(self.table(), tables.MOST_SHOWN)
        return render("notebook.html.jinja", notes=self.notes, table=cells)


def write_comparison(comparison: Comparison, out: Path, style: Style) -> None:
    sections: list[dict[str, Any]] = [{"title": "Differences", "text": " ".join(comparison.notes)}]
    sections[0]["table"] = tables.to_cells(
        comparison.table(width=style.width, save=out / "compare.tex")
    )
    write_atomic(out / "compare.csv", tables.to_csv(comparison.points))
    for number, (y, chart) in enumerate(comparison.charts.items()):
        name = y if y.isidentifier() else f"metric_{number}"
        write_atomic(out / "figures" / f"{name}.csv", tables.to_csv(paper.data_of(chart)))
        sections.append({"title": y} | save_figure(draw.draw(chart, None, style), out, name, []))
    page = render("sections.html.jinja", title="Paired comparison", sections=sections)
    write_atomic(out / "compare.html", page.encode(errors="replace"))
