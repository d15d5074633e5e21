"""`dpjax reproduce`: the four papers' figures on one page, with their values beside ours."""

import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from dpjax import settings
from dpjax.errors import InputError, unknown
from dpjax.io.atomic import check_writable
from dpjax.sweep import devices, tables
from dpjax.sweep.charts import beside_paper, matched_reference
from dpjax.sweep.engine import read_engine
from dpjax.sweep.experiment import CONF
from dpjax.sweep.grid import read_request
from dpjax.sweep.paper import labelled
from dpjax.sweep.plots import save_figure
from dpjax.sweep.results import Results
from dpjax.sweep.running import check, list_failures, publish, run_sweep
from dpjax.sweep.storage import Store
from dpjax.sweep.style import SCREEN, is_share, label

log = logging.getLogger("dpjax")

_SHARED = ("out", "quick", "trials", "seed")


def reproduce(words: Sequence[str]) -> int:
    """Run and draw the papers' figures. Return 1 if one could not be drawn, and else 0."""
    devices.configure()
    papers = yaml.safe_load((CONF / "papers.yaml").read_bytes())
    for word in words:
        if "=" not in word and word not in papers:
            raise unknown("paper", word, papers)
    chosen = {name: paper for name, paper in papers.items() if name in words} or papers
    typed = settings.split_arguments([word for word in words if "=" in word])
    engine, _, given = read_engine(typed, None)
    figures = [figure for paper in chosen.values() for figure in paper["figures"]]
    known = [*_SHARED, *(key for figure in figures for key in figure.get("takes", []))]
    if engine.search:
        raise unknown("key", "hydra/sweeper", known)
    for key in given:
        if key not in known:
            raise unknown("key", key, known)
    out = settings.coerce("out", given.pop("out", "runs/papers"), Path)
    quick = settings.coerce("quick", given.get("quick", False), bool)
    check_writable(out / "papers.html")
    engines = {
        k: v
        for k, v in typed.items()
        if k.lstrip("+").startswith(("wandb", "launch", "hydra/l", "hydra.l"))
    }
    asked = [_settings(figure, engines, given, out, quick) for figure in figures]
    Store(out).check_links(["figures", *(Path(each["out"]).name for each in asked)])
    for each in asked:  # bad input stops it before any work
        read_request(each, None)
    sections, status, remaining = [], 0, iter(asked)
    for paper in chosen.values():
        sections.append({"title": paper["title"], "text": paper.get("notes"), "major": True})
        for figure in paper["figures"]:
            try:
                sections += _sections(figure, next(remaining), out)
            except (InputError, OSError) as error:
                log.error("%s is not drawn: %s", figure["title"], error)
                section = {"title": figure["title"], "text": f"Not drawn: {error}"}
                sections.append(section | _table(_values_table(None, figure)))
                status = 1
    lead = "Quick sweeps: fewer points and trials than the papers'. " if quick else ""
    top = {
        "text": f"{lead}Means with 95% intervals. A cross is a paper's value at the same setting."
    }
    tables.write_page(out / "papers.html", title="The papers, redrawn", sections=[top, *sections])
    print(f"Report: {out / 'papers.html'}")
    return status


def _settings(
    figure: Mapping[str, Any], engine: dict[str, str], given: dict[str, str], out: Path, quick: bool
) -> dict[str, str]:
    """Return the settings of a figure's sweep: its own, then those that were given."""
    own = settings.split_arguments(figure["run"].split())
    if quick:
        own |= settings.split_arguments(figure.get("quick", "").split())
    passed = {k: v for k, v in given.items() if k in (*_SHARED, *figure.get("takes", []))}
    return own | passed | engine | {"out": str(out / own["experiment"]).replace("${", r"\${")}


def _sections(figure: Mapping[str, Any], asked: dict[str, str], out: Path) -> list[dict[str, Any]]:
    """Run a figure's sweep, and return its sections of the page."""
    command = shlex.join(["dpjax", "run", *(f"{key}={text}" for key, text in asked.items())])
    request = read_request(asked, None)
    outcome = run_sweep(check(request), command)
    publish(outcome, is_command=False)
    if list_failures(outcome.failures, request.out):
        raise OSError(f"{outcome.failures[0].point}: {outcome.failures[0].message}")
    results, drawn = Results(request.out, outcome.points), []
    if "summary" in figure and request.experiment.summary:
        items = request.experiment.summary(results).items()
        drawn.append(next(item for title, item in items if title.startswith(figure["summary"])))
    if "plot" in figure:
        drawn.append(_without_zero(results).plot(**figure["plot"]))
    sections = [
        save_figure(each, out / "figures" / f"{request.name}{suffix}")
        for each, suffix in zip(drawn, ("", "_2"), strict=False)
    ]
    text = " ".join(
        filter(None, [request.spec.notes, figure.get("notes"), *_note_on_zero(results, figure)])
    )
    frame = (
        _values_table(results, figure)
        if "values" in figure
        else beside_paper(results, matched_reference(results))
    )
    sections[0]["title"] = figure["title"]
    sections[-1] |= {"text": text, "command": command} | _table(frame)
    return sections


def _without_zero(results: Results) -> Results:
    """Return the results without the method `zero`, whose scale would flatten the curves."""
    points = results.points
    return Results(results.store.out, points.index[points.get("method", points.index) != "zero"])


def _note_on_zero(results: Results, figure: Mapping[str, Any]) -> Iterator[str]:
    """Yield a sentence about the method `zero`, if it was run and so left undrawn."""
    if "zero" in set(results.points.get("method", [])):
        most = results.points.query("method == 'zero'")[y := figure["plot"]["y"]].max()
        yield f"Predicting zero is not drawn: its {label(y).lower()} is at most {most:.2g}."


def _values_table(results: Results | None, figure: Mapping[str, Any]) -> pd.DataFrame:
    """Tabulate each of a paper's values beside the best of our points at its settings."""
    rows = []
    for value in figure.get("values", []):
        y = figure["plot"]["y"]
        keys = {key: each for key, each in value.items() if key != y}
        row = keys | {"metric": y, "paper": value[y], "ours": None, "low": None, "high": None}
        if results is not None:
            ours = results.points[(results.points[list(keys)] == pd.Series(keys)).all(axis=1)]
            if len(ours):
                best = ours.loc[ours[y].idxmin()]
                ends = best[[f"{y}_low", f"{y}_high"]].to_numpy(float)
                low, high = ends.clip(0, 1) if is_share(y, ours[y]) else ends
                row |= {"ours": best[y], "low": low, "high": high}
        rows.append(row)
    return pd.DataFrame(rows)


def _table(frame: pd.DataFrame) -> dict[str, Any]:
    """Return a section's table, or nothing if it has no rows."""
    return {"table": tables.to_cells(labelled(frame, SCREEN).frame)} if len(frame) else {}
