"""A sweep's report: one self-contained page, with its figures and tables beside it."""

import dataclasses
import functools
import hashlib
import logging
import re
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from dpjax.errors import InputError
from dpjax.files.atomic import write_atomic
from dpjax.files.cache import file_states, folder_state
from dpjax.files.code import looking_in
from dpjax.sweep.define import catalog
from dpjax.sweep.report import draw, paper, tables
from dpjax.sweep.report.html import render, save_figure, save_unless_kept
from dpjax.sweep.report.lines import Chart, build_chart, choose_plots, custom_plot, slope_table
from dpjax.sweep.report.paper_values import comparison, matched_reference
from dpjax.sweep.report.results import Results
from dpjax.sweep.report.style import SCREEN, Style
from dpjax.sweep.store.folder import Store
from dpjax.sweep.store.receipt import Receipt

log = logging.getLogger("dpjax")

Summary = Callable[[Results], Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Report:
    results: Results
    plots: list[Path]
    summary_figures: list[Path]
    summary_tables: dict[str, pd.DataFrame]
    slopes: pd.DataFrame
    status: int  # 1 if the summary stage failed

    @property
    def receipt(self) -> Receipt:
        results, warnings = self.results, []
        if results.not_finite:
            warnings.append(f"{results.not_finite} values in the trials are NaN or infinite")
        if results.has_inputs:
            warnings.append(
                "these results are not private: an experiment also reads your files without noise"
            )
        if results.search and len(results.found):
            lines = [tables.aligned(results.found), *results.search["notes"]]
        else:
            lines = [tables.to_text(results)]
        return Receipt(
            "\n".join([*lines, f"Report: {results.store.out / 'report.html'}"]), warnings
        )


def report(out: Path, config_dir: Path | None, style: Style, **asked: str | None) -> int:
    """`dpjax report`. `asked` holds the x, y and by of a plot to put first."""
    store = Store(out)
    manifest = store.manifest()

    def summary(results: Results) -> Mapping[str, Any]:
        folder = config_dir or results.manifest["config_dir"]
        folder = Path(folder) if folder and Path(folder).is_dir() else None
        with looking_in(folder):
            experiment, _ = catalog.load(str(results.spec.module), folder)
            return experiment.summary(results) if experiment.summary else {}

    made = write_report(
        store, summary if manifest and manifest["has_summary"] else None, style, **asked
    )
    made.receipt.show(printing=True)
    if style.paper:
        print(f"Figures, their data and tables for a paper: {out / 'paper'}")
    return made.status


def write_report(
    store: Store, summary: Summary | None, style: Style = SCREEN, **asked: str | None
) -> Report:
    results, out = Results(store), store.out
    plots = choose_plots(results)
    if any(asked.values()):
        first = custom_plot(results, **asked)
        plots = [first, *(plot for plot in plots if (plot.x, plot.y) != (first.x, first.y))]
    charts = [chart for chart in (build_chart(results, plot) for plot in plots) if chart.lines]
    reference, slopes = matched_reference(results), slope_table(charts)
    write_atomic(out / "summary.csv", tables.to_csv(results.points))
    if len(slopes):
        write_atomic(out / "slopes.csv", tables.to_csv(slopes))

    extras, status = _run_summary(summary, results)
    sections, made = [], Report(results, [], [], {}, slopes, status)
    names: set[str] = set()
    if results.search and len(results.found):
        extras = {results.search["title"]: results.found} | extras
    for title, item in extras.items():
        name = _file_name(title, names)
        if isinstance(item, Figure):
            sections.append({"title": title} | save_figure(item, out, name, made.summary_figures))
            if style.paper:
                paper.save_summary_figure(item, out / "paper" / f"{name}.pdf", style)
        elif isinstance(item, (pd.DataFrame, pd.Series)):
            frame = pd.DataFrame(item)
            frame = frame.reset_index(drop=not any(frame.index.names))
            write_atomic(out / "tables" / f"{name}.csv", tables.to_csv(frame))
            made.summary_tables[name] = frame
            sections.append({"title": title, "table": tables.to_cells(frame)})
            if style.paper:
                paper.save_table(paper.labelled(frame), out / "paper" / f"{name}.tex", style.width)
        else:
            sections.append({"title": title, "text": str(item)})
    for chart in charts:
        title = f"{chart.plot.y} against {chart.plot.x}"
        name = _file_name(title, names)
        drawing = functools.partial(draw.draw, chart, reference)
        image = save_unless_kept(drawing, _drawn_from(chart, reference), out, name, made.plots)
        if style.paper:
            figure, stem = draw.draw(chart, reference, style), out / "paper" / name
            for suffix in (".pdf", ".png"):
                paper.save_plot(figure, stem.with_suffix(suffix), chart)
            table = paper.means_table(results, chart.plot)
            paper.save_table(table, stem.with_suffix(".tex"), style.width)
        sections.append({"title": title, "text": _caption(chart)} | image)
    for title, frame in (
        ("The paper's values", comparison(results, reference)),
        ("Fitted slopes", slopes),
    ):
        if len(frame):
            sections.append({"title": title, "table": tables.to_cells(frame)})
            if style.paper:
                path = out / "paper" / f"{_file_name(title, names)}.tex"
                paper.save_table(
                    paper.labelled(frame.round(3) if frame is slopes else frame), path, style.width
                )
    sections.append({"title": "Points", "table": tables.to_cells(tables.varying(results))})

    write_atomic(out / "report.html", _page(results, sections).encode(errors="replace"))
    return made


def _run_summary(summary: Summary | None, results: Results) -> tuple[dict[str, Any], int]:
    try:
        return {str(k): v for k, v in (summary(results) if summary else {}).items()}, 0
    except Exception as error:
        cause = str(error)
        if not isinstance(error, InputError):
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}, line {frame.lineno}"
            cause = f"{type(error).__name__}: {error} ({place})"
        log.error("the summary stage failed: %s", cause)
        return {"The summary stage failed": str(cause)}, 1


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


def _drawn_from(chart: Chart, reference: pd.DataFrame) -> str:
    """A digest of all that a plot shows, and of the code and the settings that draw it."""
    lines = [vars(line) | {"points": line.points.to_csv()} for line in chart.lines]
    code = (
        folder_state(Path(__file__).parent, ["__pycache__"]),
        file_states(catalog.CONF / "style.yaml"),
    )
    library = matplotlib.__version__, dict.items(matplotlib.rcParams)
    shown = vars(chart) | {"lines": lines}, reference.to_csv()
    return hashlib.sha256(repr((shown, code, library)).encode(errors="replace")).hexdigest()


def _caption(chart: Chart) -> str:
    caption = "Means with 95% intervals."
    if chart.left_out:
        caption += (
            f" Not drawn, as zero, infinite or absent on these axes: {chart.left_out} points."
        )
    if (count := len(draw.panels(chart))) > draw.MOST_PANELS:
        caption += f" The first {draw.MOST_PANELS} of {count} panels are shown."
    return caption


def _file_name(title: str, taken: set[str]) -> str:
    """A safe name that no other section has, also where file names ignore case."""
    base = name = re.sub(r"\W+", "_", title, flags=re.ASCII).strip("_")[:80] or "item"
    while name.lower() in taken:
        name = f"{base}_{len(taken)}" if name == base else f"{name}_"
    taken.add(name.lower())
    return name
