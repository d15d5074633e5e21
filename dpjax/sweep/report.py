"""A sweep's report: one self-contained page, with its figures and tables beside it.

What an experiment's summary stage makes is stored, so that a report needs none of its code.
"""

import dataclasses
import json
import logging
import re
import traceback
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from dpjax.errors import InputError
from dpjax.io.atomic import write_atomic
from dpjax.sweep import paper, tables
from dpjax.sweep.charts import (
    Chart,
    beside_paper,
    build_chart,
    choose_plots,
    custom_plot,
    matched_reference,
    nameable,
    slope_table,
)
from dpjax.sweep.experiment import experiment_files
from dpjax.sweep.grid import read_request
from dpjax.sweep.plots import MOST_PANELS, draw, embed, panels, save_figure, save_figure_as
from dpjax.sweep.results import Results
from dpjax.sweep.storage import REPORT_FILES, Store
from dpjax.sweep.style import SCREEN, Style
from dpjax.sweep.tables import render
from dpjax.sweep.wandb import Tracked, is_address

log = logging.getLogger("dpjax")

Summary = Callable[[Results], Mapping[str, object]]

_FORMAT = 1
_FILE = "summary.json"


_NO_SUMMARY = (
    "The experiment's own summary is not stored for these trials, and a folder cannot name code to "
    "run. To make it, run the sweep again, or give dpjax report the experiment's --config-dir."
)


@dataclasses.dataclass(frozen=True)
class Item:
    """A titled part of a report: text, a table, or the path of a PNG that has a PDF beside it."""

    title: str
    name: str  # of its files
    content: str | pd.DataFrame | Path


def save_summary(results: Results, made: Mapping[str, object]) -> list[Item]:
    """Store what a summary stage returned for these results, and return it as items."""
    out, entries = results.store.out, []
    taken: set[str] = set()
    for title, content in made.items():
        entry: dict[str, object] = {"title": str(title)}
        name = file_name(str(title), taken)
        if isinstance(content, Figure):
            save_figure_as(content, out / "figures" / name)
        elif isinstance(content, (pd.DataFrame, pd.Series)):
            frame = pd.DataFrame(content)
            frame = frame.reset_index(drop=not any(frame.index.names))
            cells = frame.astype(object).where(frame.notna(), None)
            entry |= {"columns": list(map(str, frame.columns)), "rows": cells.to_numpy().tolist()}
        else:
            entry["text"] = str(content)
        entries.append(entry)
    stored = {"format": _FORMAT, "trials": _trials(results), "items": entries}
    text = json.dumps(stored, default=_as_json)
    write_atomic(out / _FILE, text.encode())
    return _items(out, json.loads(text)["items"])


def load_summary(results: Results) -> list[Item] | None:
    """Return the stored items, or None unless they are whole and were made from these trials."""
    out = results.store.out
    try:
        stored = json.loads((out / _FILE).read_bytes())
        if stored["format"] != _FORMAT or stored["trials"] != _trials(results):
            return None
        items = _items(out, stored["items"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    pictures = [item.content for item in items if isinstance(item.content, Path)]
    is_whole = all(path.is_file() and path.with_suffix(".pdf").is_file() for path in pictures)
    return items if is_whole else None


def file_name(title: str, taken: set[str]) -> str:
    """Return a safe name that is not yet taken, even where file names ignore case, and take it."""
    base = name = re.sub(r"\W+", "_", title, flags=re.ASCII).strip("_")[:80] or "item"
    while name.lower() in taken:
        name = f"{base}_{len(taken)}" if name == base else f"{name}_"
    taken.add(name.lower())
    return name


def _items(out: Path, entries: list[dict]) -> list[Item]:
    """Return the items that summary.json's entries describe."""
    items = []
    taken: set[str] = set()
    for entry in entries:
        name = file_name(entry["title"], taken)  # never a name that the file itself gives
        content: str | pd.DataFrame | Path
        if "text" in entry:
            content = str(entry["text"])
        elif "rows" in entry:
            content = pd.DataFrame(entry["rows"], columns=entry["columns"], dtype=object)
        else:
            content = out / "figures" / f"{name}.png"
        items.append(Item(entry["title"], name, content))
    return items


def _trials(results: Results) -> dict[str, int]:
    return {point: int(trials) for point, trials in results.points["trials"].items()}


def _as_json(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


@dataclasses.dataclass(frozen=True)
class Report:
    """What `write_report` made, for the terminal and for W&B."""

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
    Store(out).check_links(REPORT_FILES)
    results = Results(out)
    style.check_names(nameable(results))
    made = write_report(results, _named_summary(results, config_dir), style, **asked)
    made.warn()
    print(made.text())
    if style.paper:
        print(f"Figures, their data and tables for a paper: {out / 'paper'}")
    return made.status


def _named_summary(results: Results, config_dir: Path | None) -> Summary | None:
    """Return the summary stage to run, or None to show the stored one.

    The folder may be someone else's. So the names that it records only choose among our experiments
    and those in the folder that the user has just named, and are never imported.
    """
    name = results.manifest["experiment"]
    if name not in experiment_files(config_dir) and results.spec.module in experiment_files(None):
        name = results.spec.module  # another grid over one of ours
    if not results.manifest["has_summary"] or name not in experiment_files(config_dir):
        return None
    if config_dir is None and load_summary(results) is not None:
        return None
    return read_request(
        {"experiment": name, "wandb.mode": "disabled"}, config_dir
    ).experiment.summary


def write_report(
    results: Results, summary: Summary | None, style: Style = SCREEN, **asked: str | None
) -> Report:
    """Write the page, figures and tables. Without a summary stage, show the stored summary."""
    out = results.store.out
    plots = choose_plots(results)
    if any(asked.values()):
        first = custom_plot(results, **asked)
        plots = [first, *(plot for plot in plots if (plot.x, plot.y) != (first.x, first.y))]
    charts = [chart for chart in (build_chart(results, plot) for plot in plots) if chart.lines]
    reference, slopes = matched_reference(results), slope_table(charts)
    write_atomic(out / "summary.csv", tables.to_csv(results.points))
    if len(slopes):
        write_atomic(out / "slopes.csv", tables.to_csv(slopes))
    else:
        (out / "slopes.csv").unlink(missing_ok=True)  # an earlier report's

    items, status = _summary_items(summary, results)
    names = {item.name.lower() for item in items}
    found = []
    if results.search and len(results.found):
        title = results.search["title"]
        found.append(Item(title, file_name(title, names), results.found))
    items = [*found, *items]
    sections = [{"title": item.title} | _write_item(item, out, style) for item in items]
    pictures: list[Path] = []
    for chart in charts:
        x, y = chart.plot.x, chart.plot.y
        name = file_name(f"{y} against {x}", names)
        image = save_figure(draw(chart, reference, Style(names=style.names)), out, name, pictures)
        title = f"{style.label(y)} against {style.label(x)}"
        sections.append({"title": title, "text": _caption(chart)} | image)
        if style.paper:
            figure, stem = draw(chart, reference, style), out / "paper" / name
            for suffix in (".pdf", ".png"):
                paper.save_plot(figure, stem.with_suffix(suffix), chart)
            table = paper.means_table(results, chart.plot, style)
            paper.save_table(table, stem.with_suffix(".tex"), style.width)
    for title, frame in (
        ("The paper's values", beside_paper(results, reference)),
        ("Fitted slopes", slope_table(charts, style).round(3)),
    ):
        if len(frame):
            sections.append({"title": title, "table": tables.to_cells(frame)})
            if style.paper:
                path = out / "paper" / f"{file_name(title, names)}.tex"
                paper.save_table(paper.labelled(frame, style), path, style.width)
    sections.append({"title": "Points", "table": tables.to_cells(tables.varying(results))})
    write_atomic(out / "report.html", _page(results, sections).encode(errors="replace"))
    figures = [item.content for item in items if isinstance(item.content, Path)]
    frames = {item.name: item.content for item in items if isinstance(item.content, pd.DataFrame)}
    return Report(results, pictures, figures, frames, slopes, status)


def _write_item(item: Item, out: Path, style: Style) -> dict[str, Any]:
    """Write an item's files, and return its section of the page."""
    for_paper = out / "paper" / item.name
    if isinstance(item.content, Path):
        if style.paper:
            pdf = item.content.with_suffix(".pdf").read_bytes()
            write_atomic(for_paper.with_suffix(".pdf"), paper.fit_width(pdf, style))
        return embed(item.content.read_bytes())
    if isinstance(item.content, pd.DataFrame):
        write_atomic(out / "tables" / f"{item.name}.csv", tables.to_csv(item.content))
        if style.paper:
            table = paper.labelled(item.content, style)
            paper.save_table(table, for_paper.with_suffix(".tex"), style.width)
        return {"table": tables.to_cells(item.content)}
    return {"text": item.content}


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
    methods, sources = (
        results.points.get(results.method_key, []),
        results.manifest.get("sources", ()),
    )
    return render(
        "sweep.html.jinja",
        title=results.manifest["experiment"],
        manifest=results.manifest,
        spec=results.spec,
        has_inputs=results.has_inputs,
        own=sorted({name for name in methods if ":" in name or name in sources}),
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
    if (count := len(panels(chart))) > MOST_PANELS:
        caption += f" The first {MOST_PANELS} of {count} panels are shown."
    return caption


def track_sweep(report: Report, own: Collection[str]) -> Tracked:
    """Choose what W&B gets of a report. Its config and steps are of the points `own`."""
    results = report.results
    # With a user's file, paths and column names are their data, and a summary may show records.
    text = [key for key, kind in results.keys.items() if kind in ("str", "Path")]
    hidden = {key for key in text if any(map(is_address, results.points[key]))}
    if hidden:  # beside a server's address, `owner/name` may be a path on that server
        hidden |= {key for key in text if any("/" in str(value) for value in results.points[key])}
    may_hold_data = results.has_inputs or results.manifest.get("passed")  # a notebook's may
    if may_hold_data:
        hidden |= set(text) - {"method"}
    folder = results.points.drop(columns=list(hidden))
    points = folder[folder.index.isin(own)]
    config = {key: _distinct(points[key]) for key in results.keys if key not in hidden}
    figures: list[Path] = []
    frames = {"points": points} | ({"folder": folder} if len(folder) > len(points) else {})
    if not hidden.intersection(results.axes):
        figures, frames = list(report.plots), frames | {"slopes": report.slopes}
    if not hidden and not may_hold_data:
        figures, frames = figures + report.summary_figures, report.summary_tables | frames
    name = results.manifest["experiment"]
    return Tracked(name, {"experiment": name} | config, figures, frames)


def _distinct(column: pd.Series) -> object:
    values = column.dropna().drop_duplicates().tolist()
    return values if len(values) > 1 else next(iter(values), None)
