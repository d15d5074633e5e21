"""Whether a CSS style hides text."""

import re
from collections.abc import Mapping

from PIL import ImageColor

Style = Mapping[str, str]  # values by property, in lower case and without spaces

CONTRAST = 12  # of 255; colours that are closer cannot be told apart
INHERITED = ("visibility", "font-size", "color", "background", "white-space")
_ZERO = r"(0+\.?0*|\.0+)[a-z%]*"
_TINY = rf"{_ZERO}|(1|0?\.\d+)p[xt]"
_FAR_OFF = r"-\d{4,}.*|-\d{3}r?em"
_CLEAR = rf"transparent|(rgb|hsl)a?\((.*,.*,.*,|.*/){_ZERO}\)|#(...0|......00)"
_REMOVING = {  # the values that hide an element with all that is inside it
    "display": "none",
    "opacity": _ZERO,
    "transform": rf"scale[xy]?\({_ZERO}[,)].*",
    "clip": r"rect\(([01](px)?,?){4}\)",
    "clip-path": r"inset\((50|100)%\)",
    **dict.fromkeys(("left", "top", "margin-left", "margin-top", "text-indent"), _FAR_OFF),
}


def parse_style(attributes: Mapping[str, str | None]) -> dict[str, str]:
    """Return an element's own style, with the attributes that old pages use in its place."""
    declarations = [
        f"color:{attributes.get('color') or attributes.get('text') or ''}",
        f"background:{attributes.get('background') or attributes.get('bgcolor') or ''}",
        "display:none" if "hidden" in attributes else "",
        *(attributes.get("style") or "").split(";"),
    ]
    style = {}
    for declaration in declarations:
        listed = re.sub(r"(?<=\d)\s+(?=\d+\s+\d+\s*\)|\d+\s*\))", ",", declaration)  # rgb(0 0 0)
        name, _, value = re.sub(r"\s|!\s*important", "", listed.lower()).partition(":")
        name = re.sub("-(color|image|y)$", "", name)
        if name == "font":
            name, value = "font-size", value.partition("/")[0]
        shows_through = name == "background" and re.fullmatch(f"none|{_CLEAR}", value)
        if value and value != "inherit" and not shows_through:
            style[name] = value
    return style


def is_removed(style: Style) -> bool:
    """Tell whether an element is hidden together with all that is inside it."""
    is_flat = any(re.fullmatch(_TINY, style.get(x, "")) for x in ("height", "max-height", "width"))
    return (is_flat and style.get("overflow") == "hidden") or any(
        re.fullmatch(pattern, style.get(name, "")) for name, pattern in _REMOVING.items()
    )


def is_unseen(style: Style) -> bool:
    """Tell whether text in this style is invisible, tiny, or the colour of its ground."""
    return bool(
        style.get("visibility") in ("hidden", "collapse")
        or re.fullmatch(_TINY, style.get("font-size", ""))
        or re.fullmatch(_CLEAR, style["color"])
        or style["background"] == "currentcolor"
        or look_alike(style["color"], style["background"])
    )


def look_alike(colour: str, other: str) -> bool:
    """Tell whether both values are plain CSS colours, too close to be told apart."""
    try:
        pairs = zip(_rgb(colour), _rgb(other), strict=True)
    except ValueError:
        return False
    return all(abs(a - b) <= CONTRAST for a, b in pairs)


def _rgb(colour: str) -> tuple[int, ...]:
    """Return a colour's three parts. Old pages leave out the #, and Outlook names black its way."""
    colour = re.sub("^(?=[0-9a-fA-F]{6}$)", "#", colour.replace("windowtext", "black"))
    return ImageColor.getrgb(colour)[:3]
