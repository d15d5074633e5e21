"""Self-contained pages, in which users' text stays text."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from dpjax.files.atomic import write_atomic


def render(template: str, **content: object) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template(template).render(**content)


def embed(png: bytes) -> dict[str, Any]:
    """Return the entries with which a page's section shows this image."""
    pixels = int.from_bytes(png[16:20])  # the width, in the file's header
    return {"png": base64.b64encode(png).decode(), "width": round(pixels * 90 / 130)}


def save_figure(figure: Figure, out: Path, name: str, saved: list[Path]) -> dict[str, Any]:
    """Write the figure under `out`, and return what the page needs to embed it."""
    saved.append(out / "figures" / f"{name}.png")
    return embed(save_figure_as(figure, out / "figures" / name))


def save_figure_as(figure: Figure, stem: Path) -> bytes:
    """Write it as PDF and PNG, and return the PNG."""
    for suffix in ("pdf", "png"):
        content = figure_bytes(figure, suffix, dpi=130)
        figure.set_layout_engine("none")  # laying it out is half the cost of a save
        write_atomic(stem.with_name(f"{stem.name}.{suffix}"), content)
    return content


def figure_bytes(figure: Figure, kind: str, **options: Any) -> bytes:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer := io.BytesIO(), format=kind, **options)
    return buffer.getvalue()
