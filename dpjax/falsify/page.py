"""Showing a folder's verdicts: report.html, and the table in the terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from dpjax.falsify import verdicts
from dpjax.falsify.catalog import CONTROL
from dpjax.falsify.claim import INCONCLUSIVE, OURS, PUBLISHED, REFUTED, SUPPORTED
from dpjax.io.atomic import write_atomic
from dpjax.sweep import tables
from dpjax.sweep.plots import embed
from dpjax.sweep.tables import render
from dpjax.sweep.wandb import Tracked

Entry = dict[str, Any]

_UNRECORDED = "unrecorded"  # the kind of an entry of format 1
_GROUPS = {PUBLISHED: "Published claims", OURS: "Ours", _UNRECORDED: "Of no recorded kind"}
_KINDS = (
    "A claim is published if a paper states it and it is tested under the paper's own hypotheses. "
    "No other verdict counts against a paper."
)


def report(out: Path, names: Sequence[str]) -> Tracked | None:
    """Write the page for the whole folder, and print the named claims."""
    entries = [{"kind": _UNRECORDED} | entry for entry in verdicts.read(out)]
    entries = [entry | {"note": note(entry, entries)} for entry in entries]
    top = {"title": "Verdicts", "text": f"{tally(entries)} {_KINDS}", "wrap": True}
    table = _table(entries)
    if "note" in table:  # beside the verdict, where no scrolling can hide it
        table.insert(3, "note", table.pop("note"))
    sections = [top | {"table": tables.to_cells(table)}]
    sections += [_section(out, entry) for entry in entries]
    page = render("sections.html.jinja", title="Claims on trial", sections=sections)
    write_atomic(out / "report.html", page.encode(errors="replace"))
    if not (asked := [entry for entry in entries if entry["claim"] in names]):
        return None
    print(tables.aligned(_table(asked)))
    print(f"{tally(asked)}\nReport: {out / 'report.html'}".lstrip())
    figures = [out / "figures" / f"{entry['claim']}.png" for entry in asked]
    columns = ["claim", "verdict", "statistic", "estimate", "low", "high", "kind", "note"]
    points = pd.DataFrame(asked)[columns]
    return Tracked("falsify", {"claims": list(names)}, figures, {"points": points})


def tally(entries: Sequence[Entry]) -> str:
    """Count the verdicts of each kind of claim, and the controls, in a few sentences."""
    claims, sentences = [each for each in entries if not each["claim"].endswith(CONTROL)], []
    for kind, title in _GROUPS.items():
        if found := [entry["verdict"] for entry in claims if entry["kind"] == kind]:
            present = (each for each in (SUPPORTED, REFUTED, INCONCLUSIVE) if each in found)
            sentences.append(f"{title}: {', '.join(f'{found.count(v)} {v}' for v in present)}.")
    if flipped := [entry["flipped"] for entry in entries if "flipped" in entry]:
        sentences.append(f"Controls that flip their claim: {sum(flipped)} of {len(flipped)}.")
    return " ".join(sentences)


def note(entry: Entry, entries: Sequence[Entry]) -> str:
    """Return what must be read with a verdict: its caveat, and whether its control flips it."""
    if "flipped" in entry:
        outcome = "Flips" if entry["flipped"] else "FAILS to flip"
        return f"{outcome} its claim, which is {entry['control_of']}."
    failures = [
        f"Its control FAILS to flip it, and is {other['verdict']}."
        for other in entries
        if other["claim"] == entry["claim"] + CONTROL
        and other.get("flipped") is False
        and _settings(other) == _settings(entry)
    ]
    return " ".join([*failures, entry.get("caveat", "")]).strip()


def measurement(check: Entry) -> str:
    numbers = (
        "-" if check[key] is None else f"{check[key]:z.3g}" for key in ("estimate", "low", "high")
    )
    return "{} [{}, {}]".format(*numbers)


def allowed(check: Entry) -> str:
    least, most = check["least"], check["most"]
    if least is None or most is None:
        return f"≤ {most:.4g}" if least is None else f"≥ {least:.4g}"
    return f"{least:.4g} to {most:.4g}"


def _settings(entry: Entry) -> set[str]:
    return {word for word in entry["settings"].split() if not word.startswith("control=")}


def _section(out: Path, entry: Entry) -> dict[str, Any]:
    parts = ("kind", "statement", "source", "rule", "note", "limits")
    path = out / "figures" / f"{entry['claim']}.png"
    return {
        "title": f"{entry['claim']}: {entry['verdict']}",
        "command": entry["command"],
        "facts": {part.capitalize(): entry[part] for part in parts if entry[part]},
        "table": tables.to_cells(_table(entry["checks"])),
    } | (embed(path.read_bytes()) if path.exists() else {})


def _table(checks: Sequence[Entry]) -> pd.DataFrame:
    rows = [
        {key: check[key] for key in ("claim", "verdict", "kind") if key in check}
        | {
            "measured": measurement(check),
            "allowed": allowed(check),
            "statistic": check["statistic"],
        }
        for check in checks
    ]
    table = pd.DataFrame(rows)
    for key, title in (("settings", "changed settings"), ("note", "note")):
        if any(column := [check.get(key) for check in checks]):
            table[title] = column
    return table
