"""What a figure looks like: its size and type, its labels, and each method's colour."""

import dataclasses
import functools
import hashlib
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
import numpy as np
import yaml
from matplotlib.figure import Figure

from dpjax.errors import InputError, unknown
from dpjax.sweep.experiment import CONF
from dpjax.sweep.options import PREFIX

INCHES = {"column": 3.25, "page": 6.75}  # ICML's, and within those of most two-column classes
SYMBOL = r"(?:^|(?<=, ))([A-Za-z])(?= = |$)"  # a key of one letter, as `describe` prints it
_TABLE = yaml.safe_load((CONF / "style.yaml").read_bytes())
_OURS = {name: look for look in _TABLE["methods"] for name in look["names"]}
_USERS_COLOURS = ["#b2182b", "#14246e", "#006d70", "#e0009d", "#2f6d0b", "#000000", "#7b2ff2"]
_MARKERS = ["*", "o", "s", "^", "D", "v", "P", "X", "<", ">", "d", "p", "h"]
_DASHES = [[], [4, 1.5], [1, 1.2], [5, 1.5, 1, 1.5], [9, 2.5]]
_SCREEN: dict[str, Any] = {
    "text.usetex": False,
    "font.size": 10,
    "legend.fontsize": 9,
    "axes.titlesize": 10,
}
_SCREEN |= {"lines.markersize": 4.5, "lines.linewidth": 1.5}
_PAPER = {
    "text.usetex": False,
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
    "savefig.dpi": 300,
    "font.family": ["STIXGeneral", "DejaVu Sans"],  # the first matches Times, and both ship
    "mathtext.fontset": "stix",
    "font.size": 9,
    "axes.titlesize": 9,
    "legend.fontsize": 8,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.0,
    "lines.markersize": 3.8,
}


@dataclasses.dataclass(frozen=True)
class Style:
    name: str = "screen"
    width: str | None = None  # by default a column, if that holds it

    def __post_init__(self) -> None:
        if self.name not in ("screen", "paper"):
            raise unknown("style", self.name, ["screen", "paper"])
        if self.width is not None and self.width not in INCHES:
            raise unknown("width", self.width, INCHES)
        if self.width and not self.paper:
            raise InputError("a width is for the style paper")

    @property
    def paper(self) -> bool:
        return self.name == "paper"

    def settings(self) -> AbstractContextManager[None]:
        """Return a context with matplotlib's settings for making or saving a figure."""
        return matplotlib.rc_context(_PAPER if self.paper else _SCREEN)  # type: ignore[arg-type]

    def label(self, key: str) -> str:
        return label(key) if self.paper else key

    def literal(self, text: str) -> str:
        """Escape dollar signs, which would start a formula. Set a paper's symbols in italics."""
        text = text.replace("$", r"\$")
        return re.sub(SYMBOL, r"$\1$", text) if self.paper and "\\" not in text else text


SCREEN = Style()


class StyledFigure(Figure):
    """It keeps its fonts when it is saved, and shows in a notebook without pyplot."""

    style = SCREEN

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with self.style.settings():
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=150 if self.style.paper else 90)
        return buffer.getvalue()


def label(key: str) -> str:
    """Return a key's name as a paper would print it."""
    name = key.removeprefix(PREFIX)
    words = name.replace("_", " ")
    return str(_TABLE["labels"].get(name, words[:1].upper() + words[1:] if words[1:] else words))


def method_looks(lines: Iterable[tuple[Any, str, bool]]) -> dict[Any, dict[str, Any]]:
    """Return a look for each (name, method, is a baseline), which differs in grey too."""
    looks: dict[Any, dict[str, Any]] = {}
    hues: list[str] = []
    ours_first = sorted(dict.fromkeys(lines), key=lambda line: line[1] not in _OURS)
    for name, method, baseline in ours_first:
        own, taken = _OURS.get(method) or _users_look(method), looks.values()
        alike = hues.count(hue := own.get("hue", own["colour"]))
        hues.append(hue)
        dash = own.get("dash", _DASHES[4] if baseline else [])
        dash = _DASHES[1 + (alike - 1) % 4] if alike else dash
        used = [look["marker"] for look in taken]
        marker = min([own["marker"], *_MARKERS], key=used.count)
        looks[name] = {"color": own["colour"], "marker": marker, "linestyle": _line_style(dash)}
    return looks


def value_looks(values: Sequence[Any]) -> dict[Any, dict[str, Any]]:
    """Return a look for each value, from dark to light, so that their order shows in grey."""
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, max(len(values), 2)))
    triples = zip(values, colours, itertools.cycle(_MARKERS[1:]))
    return {value: {"color": tuple(c), "marker": m, "linestyle": "-"} for value, c, m in triples}


@functools.cache
def _users_look(method: str) -> dict[str, Any]:
    """Choose a look from a method's name alone, so that it is the same in every folder."""
    which, shade = hashlib.sha256(method.encode(errors="replace")).digest()[:2]
    hue = _USERS_COLOURS[which % len(_USERS_COLOURS)]
    base = np.array(matplotlib.colors.to_rgb(hue))
    lighter = base + (1 - base) * 0.3 * shade / 255
    return {"colour": matplotlib.colors.to_hex(tuple(lighter)), "hue": hue, "marker": "*"}


def _line_style(dash: list[float]) -> str | tuple[int, tuple[float, ...]]:
    return (0, tuple(dash)) if dash else "-"
