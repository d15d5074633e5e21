"""A folder's verdicts: storing them, and showing them in report.html and in the terminal."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import pandas as pd
from matplotlib.figure import Figure

from dpjax.errors import InputError
from dpjax.falsify.claim import (
    CONTROL,
    INCONCLUSIVE,
    OURS,
    PUBLISHED,
    REFUTED,
    SUPPORTED,
    Check,
    Claim,
    deciding,
    draw_checks,
    flips,
)
from dpjax.io.atomic import check_writable, write_atomic
from dpjax.sweep import tables
from dpjax.sweep.plots import embed, save_figure
from dpjax.sweep.results import Results
from dpjax.sweep.storage import Store
from dpjax.sweep.wandb import Tracked

Entry = dict[str, Any]  # a verdict, or one of its checks, as it is stored

FORMAT = 2  # of an entry; one of format 1 has no kind, caveat or control
_FILE, _LOCK = "verdicts.json", ".verdicts.lock"
_TEXTS = ("kind", "caveat", "statement", "source", "rule", "limits")


def check_folder(out: Path, names: Iterable[str]) -> None:
    """Refuse a folder where writing would destroy something."""
    check_writable(out / _FILE)
    Store(out).check_links([*names, _LOCK, "figures", "figures/*"])
    if not read(out) and not (out / _LOCK).exists():
        for name in ("report.html", "figures"):
            if (out / name).exists():
                raise InputError(f"{out} has a {name} that is not of claims; choose another out")


def read(out: Path) -> list[Entry]:
    """Return the folder's verdicts, or none if it has no file of them."""
    path = out / _FILE
    try:
        entries = json.loads(path.read_bytes()) if path.exists() else []
        newest = max((entry["format"] for entry in entries), default=FORMAT)
        if any(Path(entry["claim"]).name != entry["claim"] for entry in entries):
            raise ValueError("a claim's name is that of its figure, and cannot be a path")
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; delete it and run the claims again") from None
    if newest > FORMAT:
        raise InputError(f"{path} has the newer format {newest}; upgrade dpjax")
    return entries


def judge(claim: Claim, results: Results) -> list[Check]:
    """Return the checks that the claim's judge makes of these results."""
    judged = claim.judge(results)
    checks = [judged] if isinstance(judged, Check) else list(judged)
    if not checks or not all(isinstance(each, Check) for each in checks):
        raise TypeError("judge must return dpjax.falsify.check(...), or a list of them")
    return checks


def record(
    out: Path,
    name: str,
    claim: Claim,
    results: Results,
    command: str,
    settings: str,
    control_of: str | None,
) -> None:
    """Judge the claim and draw it. Other claims' verdicts stay.

    For a control, `control_of` is the verdict that it should flip.
    """
    checks = judge(claim, results)
    height = 3.8 if claim.draw else 0.3 + len(checks)
    figure = Figure(figsize=(10, height), layout="constrained")
    if claim.draw:
        claim.draw(figure, results)
    else:
        draw_checks(figure, checks)
    entry = {"format": FORMAT, "claim": name} | _plain(deciding(checks))
    entry |= {part: getattr(claim, part) for part in _TEXTS}
    if control_of:
        entry |= {"control_of": control_of, "flipped": flips(control_of, deciding(checks).verdict)}
    entry |= {"checks": list(map(_plain, checks)), "command": command, "settings": settings}
    with _editing(out) as entries:
        save_figure(figure, out / "figures" / name)
        entries[name] = entry


def forget(out: Path, name: str) -> None:
    """Remove a claim's verdict, so that it cannot pass for that of a run which failed."""
    with _editing(out) as entries:
        entries.pop(name, None)


def _plain(check: Check) -> Entry:
    """Return a check as a dict for JSON, with None for NaN and infinity."""
    pairs = dataclasses.asdict(check).items()
    return {k: v if isinstance(v, str) or math.isfinite(v) else None for k, v in pairs}


@contextlib.contextmanager
def _editing(out: Path) -> Iterator[dict[str, Entry]]:
    """Yield the verdicts by name, under a lock, and store them afterwards."""
    with filelock.FileLock(out / _LOCK):
        entries = {entry["claim"]: entry for entry in read(out)}
        yield entries
        text = json.dumps([entries[name] for name in sorted(entries)], indent=1)
        write_atomic(out / _FILE, text.encode())


_UNRECORDED = "unrecorded"  # the kind of an entry of format 1
_GROUPS = {PUBLISHED: "Published claims", OURS: "Ours", _UNRECORDED: "Of no recorded kind"}
_KINDS = (
    "A claim is published if a paper states it and it is tested under the paper's own hypotheses. "
    "No other verdict counts against a paper."
)


def report(out: Path, names: Sequence[str]) -> Tracked | None:
    """Write the page for the whole folder, and print the named claims."""
    entries = [{"kind": _UNRECORDED} | entry for entry in read(out)]
    entries = [entry | {"note": note(entry, entries)} for entry in entries]
    top = {"title": "Verdicts", "text": f"{tally(entries)} {_KINDS}", "wrap": True}
    table = _table(entries)
    if "note" in table:  # beside the verdict, where no scrolling can hide it
        table.insert(3, "note", table.pop("note"))
    sections = [top | {"table": tables.to_cells(table)}]
    sections += [_section(out, entry) for entry in entries]
    tables.write_page(out / "report.html", title="Claims on trial", sections=sections)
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
    """Format a check's estimate and interval."""
    numbers = (
        "-" if check[key] is None else f"{check[key]:z.3g}" for key in ("estimate", "low", "high")
    )
    return "{} [{}, {}]".format(*numbers)


def allowed(check: Entry) -> str:
    """Format the range that a check allows."""
    least, most = check["least"], check["most"]
    if least is None or most is None:
        return f"≤ {most:.4g}" if least is None else f"≥ {least:.4g}"
    return f"{least:.4g} to {most:.4g}"


def _settings(entry: Entry) -> set[str]:
    """Return the settings that a verdict was run with, other than `control`."""
    return {word for word in entry["settings"].split() if not word.startswith("control=")}


def _section(out: Path, entry: Entry) -> dict[str, Any]:
    """Return a verdict's section of the page: its words, its checks and its figure."""
    parts = ("kind", "statement", "source", "rule", "note", "limits")
    path = out / "figures" / f"{entry['claim']}.png"
    return {
        "title": f"{entry['claim']}: {entry['verdict']}",
        "command": entry["command"],
        "facts": {part.capitalize(): entry[part] for part in parts if entry[part]},
        "table": tables.to_cells(_table(entry["checks"])),
    } | (embed(path.read_bytes()) if path.exists() else {})


def _table(checks: Sequence[Entry]) -> pd.DataFrame:
    """Tabulate verdicts or checks, leaving out the columns that are empty."""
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
