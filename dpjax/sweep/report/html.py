"""Self-contained pages, in which users' text stays text."""

import base64
import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from dpjax.files.atomic import write_atomic

_ENDS = {".pdf": b"%%EOF\n", ".png": b"IEND\xaeB`\x82"}


def render(template: str, **content: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template(template).render(**content)


def embed(png: bytes) -> dict[str, Any]:
    """What a section needs to show the image."""
    pixels = int.from_bytes(png[16:20])  # the width, in the file's header
    return {"png": base64.b64encode(png).decode(), "width": round(pixels * 90 / 130)}


def save_figure(figure: Figure, out: Path, name: str, saved: list[Path]) -> dict[str, Any]:
    """Write the figure under `out`, and return what the page needs to embed it."""
    saved.append(out / "figures" / f"{name}.png")
    return embed(save_figure_as(figure, out / "figures" / name))


def save_unless_kept(
    draw: Callable[[], Figure], digest: str, out: Path, name: str, saved: list[Path]
) -> dict[str, Any]:
    """`save_figure`, but a figure whose two files carry this digest is not drawn again."""
    stem = out / "figures" / name
    saved.append(stem.with_suffix(".png"))
    files = (stem.with_suffix(suffix) for suffix in _ENDS)
    pdf, png = (file.read_bytes() if file.is_file() else b"" for file in files)
    whole = pdf.endswith(_ENDS[".pdf"]) and png.endswith(_ENDS[".png"])
    if not (whole and digest.encode() in pdf and digest.encode() in png):
        png = save_figure_as(draw(), stem, metadata={"Keywords": digest})
    return embed(png)


def save_figure_as(figure: Figure, stem: Path, **options: Any) -> bytes:
    """Write it as PDF and PNG, and return the PNG."""
    for suffix in ("pdf", "png"):
        content = figure_bytes(figure, suffix, dpi=130, **options)
        figure.set_layout_engine("none")  # laying it out is half the cost of a save
        write_atomic(stem.with_name(f"{stem.name}.{suffix}"), content)
    return content


def figure_bytes(figure: Figure, kind: str, **options: Any) -> bytes:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer := io.BytesIO(), format=kind, **options)
    return buffer.getvalue()
