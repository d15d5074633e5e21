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
from dpjax.sweep.plots import MOST_PANELS, draw, embed, panels, save_figure
from dpjax.sweep.results import NOT_PRIVATE, Results
from dpjax.sweep.storage import REPORT_FILES, Store
from dpjax.sweep.style import SCREEN, Style
from dpjax.sweep.wandb import Tracked, as_plain, is_address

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


def save_summary(results: Results, made: Mapping[str, object]) -> None:
    """Store what a summary stage returned for these results."""
    out, entries = results.store.out, []
    taken: set[str] = set()
    for title, content in made.items():
        entry: dict[str, object] = {"title": str(title)}
        name = file_name(str(title), taken)
        if isinstance(content, Figure):
            save_figure(content, out / "figures" / name)
        elif isinstance(content, (pd.DataFrame, pd.Series)):
            frame = pd.DataFrame(content)
            frame = frame.reset_index(drop=not any(frame.index.names))
            cells = frame.astype(object).where(frame.notna(), None)
            entry |= {"columns": list(map(str, frame.columns)), "rows": cells.to_numpy().tolist()}
        else:
            entry["text"] = str(content)
        entries.append(entry)
    stored = {"format": _FORMAT, "trials": _trials(results), "items": entries}
    write_atomic(out / _FILE, json.dumps(stored, default=as_plain).encode())


def load_summary(results: Results) -> list[Item] | None:
    """Return the stored items, or None unless they are whole and were made from these trials."""
    out, items, taken = results.store.out, [], set[str]()
    try:
        stored = json.loads((out / _FILE).read_bytes())
        if stored["format"] != _FORMAT or stored["trials"] != _trials(results):
            return None
        for entry in stored["items"]:
            name = file_name(entry["title"], taken)  # never a name that the file itself gives
            content: str | pd.DataFrame | Path = (picture := out / "figures" / f"{name}.png")
            if "text" in entry:
                content = str(entry["text"])
            elif "rows" in entry:
                content = pd.DataFrame(entry["rows"], columns=entry["columns"], dtype=object)
            elif not (picture.is_file() and picture.with_suffix(".pdf").is_file()):
                return None
            items.append(Item(entry["title"], name, content))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return items


def file_name(title: str, taken: set[str]) -> str:
    """Return a safe name that is not yet taken, even where file names ignore case, and take it."""
    base = name = re.sub(r"\W+", "_", title, flags=re.ASCII).strip("_")[:80] or "item"
    while name.lower() in taken:
        name = f"{base}_{len(taken)}" if name == base else f"{name}_"
    taken.add(name.lower())
    return name


def _trials(results: Results) -> dict[str, int]:
    return {point: int(trials) for point, trials in results.points["trials"].items()}


@dataclasses.dataclass(frozen=True)
class Report:
    """What `write_report` made, for the terminal and for W&B."""

    results: Results
    plots: list[Path]
    items: list[Item]  # of the summary stage, and a search's answers
    slopes: pd.DataFrame
    status: int  # 1 if the summary stage failed

    def text(self) -> str:
        """Return what a command prints: the table, and where the page is."""
        results = self.results
        if results.search and len(results.found):
            lines = [tables.aligned(results.found), *results.search["notes"]]
        elif len(results.points) > tables.MOST_SHOWN:
            lines = [f"{len(results.points)} points: {results.store.out / 'summary.csv'}"]
        else:
            lines = [tables.aligned(tables.varying(results, derived=False))]
        return "\n".join([*lines, f"Report: {results.store.out / 'report.html'}"])


def report(out: Path, config_dir: Path | None, style: Style, **asked: str | None) -> int:
    """Run `dpjax report`, and return its status. `asked` is the x, y and by of a first plot."""
    Store(out).check_links(REPORT_FILES)
    results = Results(out)
    style.check_names(nameable(results))
    made = write_report(results, _named_summary(results, config_dir), style, **asked)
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
    if results.search and len(results.found):
        title = results.search["title"]
        items.insert(0, Item(title, file_name(title, names), results.found))
    sections = [{"title": item.title} | _write_item(item, out, style) for item in items]
    pictures: list[Path] = []
    for chart in charts:
        x, y = chart.plot.x, chart.plot.y
        name = file_name(f"{y} against {x}", names)
        figure = draw(chart, reference, Style(names=style.names))
        image = save_figure(figure, out / "figures" / name)
        pictures.append(out / "figures" / f"{name}.png")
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
            table = paper.labelled(frame, style)
            sections.append({"title": title, "table": tables.to_cells(table.frame)})
            if style.paper:
                path = out / "paper" / f"{file_name(title, names)}.tex"
                paper.save_table(table, path, style.width)
    sections.append({"title": "Points", "table": tables.to_cells(tables.varying(results))})
    _write_page(results, sections)
    if results.not_finite:
        log.warning("%d values in the trials are NaN or infinite", results.not_finite)
    if results.has_inputs:
        log.warning("%s", NOT_PRIVATE)
    return Report(results, pictures, items, slopes, status)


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
    try:
        if summary:
            save_summary(results, summary(results))
    except Exception as error:
        cause = str(error)
        if not isinstance(error, InputError):
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}, line {frame.lineno}"
            cause = f"{type(error).__name__}: {error} ({place})"
        log.error("the summary stage failed: %s", cause)
        return [Item("The summary stage failed", "", cause)], 1
    stored = load_summary(results) if results.manifest["has_summary"] else []
    if stored is None:
        log.warning("%s", _NO_SUMMARY)
        return [Item("No summary", "", _NO_SUMMARY)], 0
    return stored, 0


def _write_page(results: Results, sections: list[dict[str, Any]]) -> None:
    """Write report.html: what was run and what failed, and then the sections."""
    out, sources = results.store.out, results.manifest.get("sources", ())
    methods, path = results.points.get(results.method_key, []), out / "failures.log"
    failed = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
    tables.write_page(
        out / "report.html",
        "sweep",
        title=results.manifest["experiment"],
        results=results,
        own=sorted({name for name in methods if ":" in name or name in sources}),
        sections=sections,
        fixed=tables.fixed(results),
        environments=results.environments,
        failures=[line for line in failed if line.startswith("failed: ")],
    )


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
        for item in report.items:
            if isinstance(item.content, Path):
                figures.append(item.content)
            elif isinstance(item.content, pd.DataFrame):
                frames.setdefault(item.name, item.content)
    name = results.manifest["experiment"]
    return Tracked(name, {"experiment": name} | config, figures, frames)


def _distinct(column: pd.Series) -> object:
    values = column.dropna().drop_duplicates().tolist()
    return values if len(values) > 1 else next(iter(values), None)
