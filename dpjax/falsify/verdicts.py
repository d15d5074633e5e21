"""A folder's verdicts: verdicts.json, and a figure for each claim."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
from matplotlib.figure import Figure

from dpjax.errors import InputError
from dpjax.falsify.claim import Check, Claim, deciding, flips
from dpjax.falsify.drawing import draw_checks
from dpjax.io.atomic import check_writable, write_atomic
from dpjax.sweep.plots import save_figure_as
from dpjax.sweep.results import Results
from dpjax.sweep.storage import Store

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


def read(out: Path) -> list[dict[str, Any]]:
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
        save_figure_as(figure, out / "figures" / name)
        entries[name] = entry


def forget(out: Path, name: str) -> None:
    """Remove a claim's verdict, so that it cannot pass for that of a run which failed."""
    with _editing(out) as entries:
        entries.pop(name, None)


def _plain(check: Check) -> dict[str, Any]:
    """Return a check as a dict for JSON, with None for NaN and infinity."""
    pairs = dataclasses.asdict(check).items()
    return {k: v if isinstance(v, str) or math.isfinite(v) else None for k, v in pairs}


@contextlib.contextmanager
def _editing(out: Path) -> Iterator[dict[str, Any]]:
    with filelock.FileLock(out / _LOCK):
        entries = {entry["claim"]: entry for entry in read(out)}
        yield entries
        text = json.dumps([entries[name] for name in sorted(entries)], indent=1)
        write_atomic(out / _FILE, text.encode())
