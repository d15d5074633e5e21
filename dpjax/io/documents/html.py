"""The text that a browser shows of a page, by selectolax and css-inline."""

import re
from collections.abc import Mapping

import css_inline
from selectolax.lexbor import LexborHTMLParser, LexborNode

Style = Mapping[str, str]  # CSS values by property

# Marks of layout, which survive the collapsing of the page's own white space.
_BLOCK, _LINE, _CELL = "\x1c", "\x1d", "\x1e"
_BLOCKS = (
    "address, article, aside, blockquote, caption, center, dd, details, div, dl, dt, fieldset, "
    "figcaption, figure, footer, form, h1, h2, h3, h4, h5, h6, header, hr, legend, li, main, nav, "
    "p, pre, section, summary, table, textarea, tr"
)
_NO_TEXT = "script, style, title, template, noscript, noembed, noframes, datalist, desc, annotation"
_UNREAD = {
    "img:not([width='1'], [width='0']), canvas": "a picture",
    "iframe, frame": "a frame",
    "object, embed, video, audio": "an embedded object",
}
_INHERITED = ("visibility", "font-size", "color", "background", "white-space")
_ZERO = re.compile(r"(0+\.?0*|\.0+)[a-z%]*")
_TINY = re.compile(rf"{_ZERO.pattern}|(1|0?\.\d+)p[xt]")
_FAR_OFF = re.compile(r"-\d{4,}.*|-\d{3}r?em")
_COLOURS = {"white": "#ffffff", "rgb(255,255,255)": "#ffffff", "black": "#000000"}
_SCRIPTS = {"sup": "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻", "sub": "₀₁₂₃₄₅₆₇₈₉₊₋₋"}
_ROMAN = {1000: "m", 900: "cm", 500: "d", 400: "cd", 100: "c", 90: "xc", 50: "l", 40: "xl"}
_ROMAN |= {10: "x", 9: "ix", 5: "v", 4: "iv", 1: "i"}


def html_text(html: str, left_out: list[str]) -> str:
    """Return a page's visible text, with a line for each block and tabs between a row's cells."""
    if re.search("(?i)<style", html):
        html = css_inline.inline(html, link_tags="keep", media_type="screen")  # it fetches nothing
    page = LexborHTMLParser(re.sub(f"[{_BLOCK}{_LINE}{_CELL}]", " ", html))
    # In reverse, so that no element is removed before those inside it.
    for node in reversed(page.css(_NO_TEXT)):
        node.decompose()
    for node in reversed(page.css("body [style], body [hidden], dialog:not([open])")):
        if _is_removed(node):
            left_out += ["hidden text"] if node.text().strip() else []
            node.decompose()
    for selector, name in _UNREAD.items():
        for node in reversed(page.css(selector)):
            left_out.append(name)
            node.decompose()
    if page.body is None:
        return ""
    is_linked = page.css_first("link[rel=stylesheet i]") is not None
    left_out += ["a linked style sheet, which may hide some of the text"] if is_linked else []
    _settle_text(page.body, "unknown" if is_linked else "white", left_out)
    _spell_out(page.body)
    text = page.body.text()
    text = re.sub(f"[ {_BLOCK}]*{_CELL}[ {_BLOCK}]*", "\t", text)
    text = re.sub(f"[ {_BLOCK}]*{_BLOCK} *| *{_LINE}[ {_BLOCK}]*", "\n", text)
    return text.strip()


def script(kind: str, text: str) -> str:
    """Return a "sup" or "sub" script in a form that cannot run into the number before it."""
    if re.fullmatch(r"[0-9+−-]+", text):
        return text.translate(str.maketrans("0123456789+-−", _SCRIPTS[kind]))
    if re.fullmatch(r"(?s)\s*|\W.*|st|nd|rd|th|er|e", text):  # a note's mark, or an ordinal
        return text
    return f"{'^' if kind == 'sup' else '_'}({text})"


def numeral(number: int, kind: str) -> str:
    """Return a list's number in the style of `kind`, which is one of 1, a, A, i and I."""
    if kind not in ("a", "A", "i", "I") or not 0 < number < 4000:
        return str(number)
    text = ""
    if kind in "aA":
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    else:
        for value, letters in _ROMAN.items():
            times, number = divmod(number, value)
            text += letters * times
    return text.upper() if kind.isupper() else text


def _style(node: LexborNode) -> dict[str, str]:
    """Return an element's own style, with the attributes that old pages use in its place."""
    given = node.attributes
    style = {"color": given.get("color"), "background": given.get("bgcolor")}
    for declaration in (given.get("style") or "").split(";"):
        name, _, value = re.sub(r"\s|!\s*important", "", declaration.lower()).partition(":")
        style[name.removesuffix("-color").removesuffix("-image")] = value
    if node.tag in ("pre", "textarea"):
        style["white-space"] = "pre"
    return {name: value for name, value in style.items() if value}


def _is_removed(node: LexborNode) -> bool:
    """Tell whether an element is hidden together with all that is inside it."""
    style = _style(node)
    is_flat = any(_TINY.fullmatch(style.get(x, "")) for x in ("height", "max-height", "width"))
    return (
        style.get("display", "none" if "hidden" in node.attributes else "") == "none"
        or (node.tag == "dialog" and "open" not in node.attributes)
        or bool(_ZERO.fullmatch(style.get("opacity", "")))
        or (is_flat and style.get("overflow") == "hidden")
        or any(_FAR_OFF.fullmatch(style.get(x, "")) for x in ("left", "top", "text-indent"))
    )


def _is_unseen(style: Style) -> bool:
    """Tell whether text in this style is invisible, too small to read, or as pale as its ground."""
    return (
        style.get("visibility") in ("hidden", "collapse")
        or bool(_TINY.fullmatch(style.get("font-size", "")))
        or _colour(style["color"]) in ("transparent", _colour(style["background"]))
    )


def _colour(value: str) -> str:
    return _COLOURS.get(value) or re.sub(r"^#(.)(.)(.)$", r"#\1\1\2\2\3\3", value)


def _settle_text(body: LexborNode, background: str, left_out: list[str]) -> None:
    """Drop the text that an inherited style hides, and collapse the white space of the rest."""
    styles: dict[int, Style] = {}
    default: Style = {"color": "default", "background": background}
    for node in list(body.traverse(include_text=True)):
        style = styles.get(node.parent.mem_id, default) if node.parent else default
        if node.is_element_node:
            own = {name: value for name, value in _style(node).items() if name in _INHERITED}
            styles[node.mem_id] = {**style, **own} if own else style
        elif text := node.text_content:
            if text.strip() and _is_unseen(style):
                left_out.append("hidden text")
                node.replace_with(" ")
            elif not style.get("white-space", "").startswith("pre"):
                node.replace_with(re.sub(r"[ \t\n\r\f]+", " ", text))


def _spell_out(body: LexborNode) -> None:
    """Write as text what a browser shows by layout: scripts, fields, numbers and breaks."""
    for node in reversed(body.css("sup, sub")):
        node.replace_with(script(node.tag or "", node.text()))
    for node in body.css("select"):
        chosen = node.css("option[selected]") or node.css("option")[:1]
        node.replace_with(f" {', '.join(option.text() for option in chosen)} ")
    for node in body.css("input:not([type=hidden i], [type=password i])"):
        is_box = node.css_matches("[type=checkbox i], [type=radio i]")
        box = "☒" if "checked" in node.attributes else "☐"
        node.insert_after(f" {box if is_box else node.attributes.get('value') or ''} ")
    for node in body.css("ol"):
        number = _number(node, "start", 1)
        for item in (child for child in node.iter() if child.tag == "li"):
            number = _number(item, "value", number)
            if first := next((x for x in item.traverse(include_text=True) if _has_words(x)), None):
                first.insert_before(f"{numeral(number, node.attributes.get('type') or '1')}. ")
            number += 1
    for selector, before, after in [
        ("s, strike, del", "~~", "~~"),
        ("br", "", _LINE),
        ("td + td, td + th, th + td, th + th", _CELL, ""),
        (f"{_BLOCKS}, [style*='block'], [style*='flex']", _BLOCK, _BLOCK),
        ("button, label", " ", " "),
    ]:
        for node in body.css(selector):
            node.insert_before(before)
            node.insert_after(after)


def _has_words(node: LexborNode) -> bool:
    return bool((node.text_content or "").strip())


def _number(node: LexborNode, attribute: str, default: int) -> int:
    value = node.attributes.get(attribute) or ""
    return int(value) if value.isdecimal() else default
