"""A sweep's report: one self-contained page, with its figures and tables beside it."""

import dataclasses
import logging
import traceback
from pathlib import Path
from typing import Any

import pandas as pd

from dpjax.errors import InputError
from dpjax.files.atomic import write_atomic
from dpjax.sweep.define import catalog
from dpjax.sweep.define.request import read_request
from dpjax.sweep.report import draw, paper, tables
from dpjax.sweep.report.html import embed, render, save_figure
from dpjax.sweep.report.lines import Chart, build_chart, choose_plots, custom_plot, slope_table
from dpjax.sweep.report.paper_values import beside_paper, matched_reference
from dpjax.sweep.report.results import Results
from dpjax.sweep.report.style import SCREEN, Style
from dpjax.sweep.report.summary import Item, Summary, file_name, load_summary, save_summary
from dpjax.sweep.store.folder import REPORT_FILES, Store

log = logging.getLogger("dpjax")

_NO_SUMMARY = (
    "The experiment's own summary is not stored for these trials, and a folder cannot name code to "
    "run. To make it, run the sweep again, or give dpjax report the experiment's --config-dir."
)


@dataclasses.dataclass(frozen=True)
class Report:
    results: Results
    plots: list[Path]
    summary_figures: list[Path]
    summary_tables: dict[str, pd.DataFrame]
    slopes: pd.DataFrame
    status: int  # 1 if the summary stage failed

    def warn(self) -> None:
        """Log what a reader of these results must know."""
        if self.results.not_finite:
            log.warning("%d values in the trials are NaN or infinite", self.results.not_finite)
        if self.results.has_inputs:
            log.warning(
                "these results are not private: an experiment also reads your files without noise"
            )

    def text(self) -> str:
        """Return what a command prints: the table, and where the page is."""
        results = self.results
        if results.search and len(results.found):
            lines = [tables.aligned(results.found), *results.search["notes"]]
        else:
            lines = [tables.to_text(results)]
        return "\n".join([*lines, f"Report: {results.store.out / 'report.html'}"])


def report(out: Path, config_dir: Path | None, style: Style, **asked: str | None) -> int:
    """Run `dpjax report`, and return its status. `asked` is the x, y and by of a first plot."""
    store = Store(out)
    store.check_links(REPORT_FILES)
    made = write_report(store, _named_summary(Results(store.out), config_dir), style, **asked)
    made.warn()
    print(made.text())
    if style.paper:
        print(f"Figures, their data and tables for a paper: {out / 'paper'}")
    return made.status


def _named_summary(results: Results, config_dir: Path | None) -> Summary | None:
    """Return the summary stage to run, or None to show the stored one.

    The folder may be someone else's. So its experiment's name only chooses among ours and those in
    the folder that the user has just named, and the module and paths that it records are ignored.
    """
    name = results.manifest["experiment"]
    if not results.manifest["has_summary"] or name not in catalog.experiment_files(config_dir):
        return None
    if config_dir is None and load_summary(results) is not None:
        return None
    return read_request(
        {"experiment": name, "wandb.mode": "disabled"}, config_dir
    ).experiment.summary


def write_report(
    store: Store, summary: Summary | None, style: Style = SCREEN, **asked: str | None
) -> Report:
    results, out = Results(store.out), store.out
    plots = choose_plots(results)
    if any(asked.values()):
        first = custom_plot(results, **asked)
        plots = [first, *(plot for plot in plots if (plot.x, plot.y) != (first.x, first.y))]
    charts = [chart for chart in (build_chart(results, plot) for plot in plots) if chart.lines]
    reference, slopes = matched_reference(results), slope_table(charts)
    write_atomic(out / "summary.csv", tables.to_csv(results.points))
    if len(slopes):
        write_atomic(out / "slopes.csv", tables.to_csv(slopes))

    items, status = _summary_items(summary, results)
    sections, made = [], Report(results, [], [], {}, slopes, status)
    names = {item.name.lower() for item in items}
    if results.search and len(results.found):
        title = results.search["title"]
        items.insert(0, Item(title, file_name(title, names), results.found))
    for item in items:
        for_paper = out / "paper" / item.name
        if isinstance(item.content, Path):
            made.summary_figures.append(item.content)
            sections.append({"title": item.title} | embed(item.content.read_bytes()))
            if style.paper:
                pdf = item.content.with_suffix(".pdf").read_bytes()
                write_atomic(for_paper.with_suffix(".pdf"), paper.fit_width(pdf, style))
        elif isinstance(item.content, pd.DataFrame):
            write_atomic(out / "tables" / f"{item.name}.csv", tables.to_csv(item.content))
            made.summary_tables[item.name] = item.content
            sections.append({"title": item.title, "table": tables.to_cells(item.content)})
            if style.paper:
                table = paper.labelled(item.content)
                paper.save_table(table, for_paper.with_suffix(".tex"), style.width)
        else:
            sections.append({"title": item.title, "text": item.content})
    for chart in charts:
        title = f"{chart.plot.y} against {chart.plot.x}"
        name = file_name(title, names)
        image = save_figure(draw.draw(chart, reference), out, name, made.plots)
        if style.paper:
            figure, stem = draw.draw(chart, reference, style), out / "paper" / name
            for suffix in (".pdf", ".png"):
                paper.save_plot(figure, stem.with_suffix(suffix), chart)
            table = paper.means_table(results, chart.plot)
            paper.save_table(table, stem.with_suffix(".tex"), style.width)
        sections.append({"title": title, "text": _caption(chart)} | image)
    for title, frame in (
        ("The paper's values", beside_paper(results, reference)),
        ("Fitted slopes", slopes),
    ):
        if len(frame):
            sections.append({"title": title, "table": tables.to_cells(frame)})
            if style.paper:
                path = out / "paper" / f"{file_name(title, names)}.tex"
                paper.save_table(
                    paper.labelled(frame.round(3) if frame is slopes else frame), path, style.width
                )
    sections.append({"title": "Points", "table": tables.to_cells(tables.varying(results))})

    write_atomic(out / "report.html", _page(results, sections).encode(errors="replace"))
    return made


def _summary_items(summary: Summary | None, results: Results) -> tuple[list[Item], int]:
    """Run the summary stage, or else read what it stored. Return its items, and 1 if it failed."""
    if summary is None:
        stored = load_summary(results) if results.manifest["has_summary"] else []
        if stored is None:
            log.warning("%s", _NO_SUMMARY)
            return [Item("No summary", "", _NO_SUMMARY)], 0
        return stored, 0
    try:
        return save_summary(results, summary(results)), 0
    except Exception as error:
        cause = str(error)
        if not isinstance(error, InputError):
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}, line {frame.lineno}"
            cause = f"{type(error).__name__}: {error} ({place})"
        log.error("the summary stage failed: %s", cause)
        return [Item("The summary stage failed", "", cause)], 1


def _page(results: Results, sections: list[dict[str, Any]]) -> str:
    return render(
        "sweep.html.jinja",
        title=results.manifest["experiment"],
        manifest=results.manifest,
        spec=results.spec,
        has_inputs=results.has_inputs,
        own=sorted(
            {
                name
                for name in results.points.get(results.method_key, [])
                if ":" in name or name in results.manifest.get("sources", ())
            }
        ),
        notes=results.search["notes"] if results.search else [],
        sections=sections,
        fixed=tables.fixed(results),
        environments=results.environments,
        not_finite=results.not_finite,
        failures=_failures(results.store.out),
    )


def _failures(out: Path) -> list[str]:
    path = out / "failures.log"
    lines = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
    return [line for line in lines if line.startswith("failed: ")]


def _caption(chart: Chart) -> str:
    caption = "Means with 95% intervals."
    if chart.left_out:
        caption += (
            f" Not drawn, as zero, infinite or absent on these axes: {chart.left_out} points."
        )
    if (count := len(draw.panels(chart))) > draw.MOST_PANELS:
        caption += f" The first {draw.MOST_PANELS} of {count} panels are shown."
    return caption
