"""What an experiment's summary stage made, stored so that a report needs none of its code."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from dpjax.files.atomic import write_atomic
from dpjax.sweep.report.html import save_figure_as
from dpjax.sweep.report.results import Results

Summary = Callable[[Results], Mapping[str, object]]

_FORMAT = 1
_FILE = "summary.json"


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
            with matplotlib.rc_context({"pdf.fonttype": 42}):  # journals refuse Type 3 fonts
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
