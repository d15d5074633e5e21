"""Tables for pages, terminals and spreadsheets, in which users' text stays text."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import pandas as pd

from dpjax.io.atomic import write_atomic

if TYPE_CHECKING:
    from dpjax.sweep.results import Results

_MOST_PAGE_ROWS = 2500
MOST_SHOWN = 40  # rows, in a terminal or a notebook
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    trim_blocks=True,
)


def to_csv(frame: pd.DataFrame) -> bytes:
    """Return CSV in which no text can run as a spreadsheet formula."""

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky else cell

    safe = frame.astype(object).apply(
        lambda column: pd.Series(map(inert, column), column.index, object)
    )
    return str(safe.rename(columns=inert).to_csv(index=False)).encode(errors="replace")


def to_cells(frame: pd.DataFrame, most: int = _MOST_PAGE_ROWS) -> dict[str, Any]:
    """Return a table's first rows as text, for a template."""
    rows = frame.head(most).astype(object).itertuples(index=False)
    return {
        "names": list(map(str, frame.columns)),
        "rows": [list(map(show, row)) for row in rows],
        "more": max(len(frame) - most, 0),
    }


def aligned(frame: pd.DataFrame, most: int = _MOST_PAGE_ROWS) -> str:
    """Return a table as lines of text, with its columns lined up."""
    cells = to_cells(frame, most)
    rows = [cells["names"], *cells["rows"]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if cells["more"]:
        lines.append(f"And {cells['more']} more rows.")
    return "\n".join(lines)


def varying(results: "Results", derived: bool = True) -> pd.DataFrame:
    """Tabulate the keys that vary, and each metric as its mean ± half its interval."""
    points, same = results.points, fixed(results)
    others = [
        key for key in results.keys if derived and key not in same and points[key].notna().any()
    ]
    frame = points[[*results.axes, "guarantee", "epsilon_certified", "trials"]].copy()
    for metric in results.metrics:
        pairs = zip(points[metric], points[f"{metric}_high"] - points[metric], strict=True)
        frame[metric] = [show(m) + ("" if pd.isna(half) else f" ± {half:.2g}") for m, half in pairs]
    return frame.join(points[[key for key in others if key not in results.axes]])


def fixed(results: "Results") -> dict[str, str]:
    """Return the keys that have one value at every point."""
    columns = ((key, results.points[key]) for key in results.keys)
    return {k: show(v.iloc[0]) for k, v in columns if v.notna().all() and v.nunique() == 1}


def show(value: object) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def render(template: str, **content: object) -> str:
    """Return a page from one of our templates, with all content escaped."""
    return _TEMPLATES.get_template(f"{template}.html.jinja").render(**content)


def write_page(path: Path, template: str = "sections", **content: object) -> None:
    """Write a page. The plain template takes a `title` and a list of `sections`."""
    write_atomic(path, render(template, **content).encode(errors="replace"))


def for_notebook(frame: pd.DataFrame, notes: list[str]) -> str:
    """Return a table's first rows as HTML, under some notes."""
    return render("notebook", notes=notes, table=to_cells(frame, MOST_SHOWN))
