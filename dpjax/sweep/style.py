"""What figures and tables look like: sizes, type, the names that they show, and colours."""

import dataclasses
import hashlib
import io
import itertools
import re
import zlib
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
import numpy as np
import yaml
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from dpjax.errors import InputError, unknown
from dpjax.sweep.experiment import CONF
from dpjax.sweep.grid import AUTO, PREFIX

Look = dict[str, Any]  # a line's colour, marker and dashes, as matplotlib's arguments

INCHES = {"column": 3.25, "page": 6.75}  # ICML's, and within those of most two-column classes
SYMBOL = r"(?:^|(?<=, ))([A-Za-z])(?= = |$)"  # a key of one letter, as `describe` prints it
_TABLE = yaml.safe_load((CONF / "style.yaml").read_bytes())
_OURS = {name: look for look in _TABLE["methods"] for name in look["names"]}
_METHOD_KEYS = ("method", "mechanism")
_LONGEST = 48  # characters of a value in a label
_MARKERS = ["*", "o", "s", "^", "D", "v", "P", "X", "<", ">", "d", "p", "h"]
_DASHES = [[], [4, 1.5], [1, 1.2], [5, 1.5, 1, 1.5], [9, 2.5]]
FONTS: Any = {"pdf.fonttype": 42, "ps.fonttype": 42}  # journals refuse the default, Type 3
_SCREEN = FONTS | {
    "text.usetex": False,
    "font.size": 10,
    "legend.fontsize": 9,
    "axes.titlesize": 10,
    "lines.markersize": 4.5,
    "lines.linewidth": 1.5,
}
_PAPER = FONTS | {
    "text.usetex": False,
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
    """How figures and tables are set, and the user's own names for methods, keys and metrics."""

    name: str = "screen"
    width: str | None = None  # by default a column, if that holds it
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.name not in ("screen", "paper"):
            raise unknown("style", self.name, ["screen", "paper"])
        if self.width is not None and self.width not in INCHES:
            raise unknown("width", self.width, INCHES)
        if self.width and not self.paper:
            raise InputError("a width is for the style paper")
        if not isinstance(self.names, Mapping) or not all(
            isinstance(text, str) and text.strip() for pair in self.names.items() for text in pair
        ):
            raise InputError(f"names must map each method to a text, got {self.names!r}")

    @classmethod
    def from_flags(cls, name: str, width: str | None, names: Sequence[str]) -> "Style":
        """Return the style that --style, --width and each --name METHOD=TEXT ask for."""
        pairs = [word.partition("=") for word in names]
        if not all(equals for _, equals, _ in pairs) or len({p[0] for p in pairs}) < len(pairs):
            raise InputError("give --name once for each method, as in --name 'mine:fit=Our method'")
        return cls(name, width, {key: text for key, _, text in pairs})

    def check_names(self, known: Collection[str]) -> None:
        """Refuse a name for something that is not among the methods, keys and metrics."""
        known = [*known, *(key.removeprefix(PREFIX) for key in known if key.startswith(PREFIX))]
        for name in self.names:
            if name not in known:
                raise unknown("method, key or metric", name, known)

    @property
    def paper(self) -> bool:
        return self.name == "paper"

    def settings(self) -> AbstractContextManager[None]:
        """Return a context with matplotlib's settings for making or saving a figure."""
        return matplotlib.rc_context(_PAPER if self.paper else _SCREEN)

    def label(self, key: str) -> str:
        """Return the name that is shown for a key or a metric."""
        spellings = (key, key.removeprefix(PREFIX), PREFIX + key)
        return next((self.names[each] for each in spellings if each in self.names), label(key))

    def value(self, key: str, value: object) -> object:
        """Return what is shown for a key's value. Only a method, or what was named, changes."""
        if not isinstance(value, str):
            return value
        if isinstance(value, Variant):
            return describe(value.where, self) + (f" ({value.caveat})" if value.caveat else "")
        return self.names.get(value, method_label(value) if key in _METHOD_KEYS else value)

    def literal(self, text: str) -> str:
        """Escape dollar signs, which would start a formula. Set a paper's symbols in italics."""
        text = text.replace("$", r"\$")
        return re.sub(SYMBOL, r"$\1$", text) if self.paper and "\\" not in text else text


SCREEN = Style()


class Variant(str):
    """A method with some settings. It is their text as typed, and a `Style` can restate it."""

    where: Mapping[str, object]
    caveat: str

    def __new__(cls, where: Mapping[str, object], caveat: str = "") -> "Variant":
        self = super().__new__(cls, describe(where) + (f" ({caveat})" if caveat else ""))
        self.where, self.caveat = where, caveat
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.where, self.caveat


def describe(where: Mapping[str, object], style: Style | None = None) -> str:
    """Return settings as a label: "dpsgd, lam=0.1", or in a style "DP-SGD, λ = 0.1"."""

    def show(key: str, value: object) -> str:
        shown = style.value(key, value) if style else value
        text = f"{shown:.10g}" if isinstance(shown, float) else str(shown)
        if style and isinstance(shown, float):
            text = text.replace("inf", "∞")
        is_method = key in _METHOD_KEYS or isinstance(value, Variant)
        if len(text) > (2 * _LONGEST if is_method else _LONGEST):  # it would squeeze the plot
            text = f"{text[: _LONGEST - 16]}… ({zlib.crc32(text.encode(errors='replace')):08x})"
        if is_method:
            return text
        name, equals = (style.label(key), " = ") if style else (key, "=")
        return f"{name}{' ' if value == AUTO else equals}{text}"

    return ", ".join(show(key, value) for key, value in where.items() if value is not None)


class StyledFigure(Figure):
    """A figure that keeps its fonts when it is saved, and shows in a notebook without pyplot."""

    style = SCREEN

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with self.style.settings():
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=150 if self.style.paper else 90)
        return buffer.getvalue()


def label(key: str) -> str:
    """Return a key's or a metric's name as a paper would print it."""
    name = key.removeprefix(PREFIX)
    return str(_TABLE["labels"].get(name, _as_words(name)))


def method_label(method: str) -> str:
    """Return a method's name as a paper would print it. `mine:my_fit` becomes "My fit (mine)"."""
    module, _, name = method.rpartition(":")
    if not name.isidentifier():
        return method
    if module:
        return f"{_as_words(name)} ({module.removesuffix('.py')})"
    return str(_TABLE["method_labels"].get(name, _as_words(name)))


def _as_words(name: str) -> str:
    words = name.replace("_", " ")
    return words[:1].upper() + words[1:] if words[1:] else words


def is_share(metric: str, means: ArrayLike) -> bool:
    """Return whether a metric lies from 0 to 1, going by its name and by these means."""
    values = np.asarray(means, float)
    is_named = any(f"_{metric.lower()}".endswith(f"_{name}") for name in _TABLE["shares"])
    return is_named and not ((values < 0) | (values > 1)).any()


def keep_within_one(axes: Axes) -> None:
    """End the vertical axis at 0 and 1 where it passes them, and leave markers there whole."""
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, 0), min(high, 1))
    for line in axes.lines:
        line.set(clip_on=False, in_layout=False)


def method_looks(lines: Iterable[tuple[Hashable, str, bool]]) -> dict[Hashable, Look]:
    """Return a look for each (name, method, is a baseline), which differs in grey too."""
    ours_first = sorted(dict.fromkeys(lines), key=lambda line: line[1] not in _OURS)
    own_looks = _OURS | _users_looks({method for _, method, _ in ours_first} - _OURS.keys())
    looks: dict[Hashable, Look] = {}
    for name, method, baseline in ours_first:
        own = own_looks[method]
        alike = [look["color"] for look in looks.values()].count(own["colour"])
        dash = own.get("dash", _DASHES[4] if baseline else [])
        dash = _DASHES[1 + (alike - 1) % 4] if alike else dash
        used = [look["marker"] for look in looks.values()]
        marker = min([own["marker"], *_MARKERS], key=used.count)
        looks[name] = {"color": own["colour"], "marker": marker, "linestyle": _line_style(dash)}
    return looks


def value_looks(values: Sequence[Hashable]) -> dict[Hashable, Look]:
    """Return a look for each value, from dark to light, so that their order shows in grey."""
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, max(len(values), 2)))
    triples = zip(values, colours, itertools.cycle(_MARKERS[1:]))
    return {value: {"color": tuple(c), "marker": m, "linestyle": "-"} for value, c, m in triples}


def _users_looks(methods: Collection[str]) -> dict[str, dict[str, Any]]:
    """Give each method a colour by its name alone, or the next free one if that is taken."""
    colours, taken = _TABLE["users_colours"], dict[str, str]()
    for method in sorted(methods):
        first = hashlib.sha256(method.encode(errors="replace")).digest()[0] % len(colours)
        taken[method] = min([*colours[first:], *colours], key=list(taken.values()).count)
    return {method: {"colour": colour, "marker": "*"} for method, colour in taken.items()}


def _line_style(dash: list[float]) -> str | tuple[int, tuple[float, ...]]:
    return (0, tuple(dash)) if dash else "-"
