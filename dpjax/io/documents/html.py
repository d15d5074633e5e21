"""The text that a browser shows of a page, by selectolax and css-inline."""

import re

import css_inline
from selectolax.lexbor import LexborHTMLParser, LexborNode

from dpjax.io.documents.notation import fraction, numeral, script
from dpjax.io.documents.styles import INHERITED, Style, is_removed, is_unseen, parse_style

# Marks of layout, which survive the collapsing of the page's own white space.
_BLOCK, _LINE, _CELL, _ROW = "\x1c", "\x1d", "\x1e", "\x1f"
_BLOCKS = (
    "address, article, aside, blockquote, caption, center, dd, details, div, dl, dt, fieldset, "
    "figcaption, figure, footer, form, h1, h2, h3, h4, h5, h6, header, hr, legend, li, main, nav, "
    "p, pre, section, summary, table, textarea, [style*='block'], [style*='flex'], [style*='grid']"
)
_MARKS = [  # the elements that get something before and after them
    ("s, strike, del, [style*='line-through']", "~~", "~~"),
    ("br", "", _LINE),
    ("td + td, td + th, th + td, th + th", _CELL, ""),
    ("tr", _ROW, _ROW),
    (_BLOCKS, _BLOCK, _BLOCK),
    ("button, label, svg text, [style*='flex'] > *, [style*='grid'] > *", " ", " "),
]
_NO_TEXT = (
    "script, style, title, template, noscript, noembed, noframes, datalist, desc, annotation, "
    "annotation-xml, rt, rp, dialog:not([open])"
)
_UNREAD = {
    "img:not([width='1'], [width='0']), canvas": "a picture",
    "iframe, frame": "a frame",
    "object, embed, video, audio": "an embedded object",
}
_WIDEST_CELL = 1000  # columns, as in browsers
_SCRIPTS = {"super": "sup", "sub": "sub"}  # by `vertical-align`
_NUMERALS = {"lower-alpha": "a", "lower-latin": "a", "lower-roman": "i", "none": ""}
_NUMERALS |= {"upper-alpha": "A", "upper-latin": "A", "upper-roman": "I"}


def html_text(html: str, left_out: list[str]) -> str:
    """Return a page's visible text, with a line for each block and tabs between a row's cells."""
    if re.search("(?i)<style", html):  # with its links kept as they are, nothing is fetched
        html = css_inline.inline(
            html, link_tags="keep", media_type="screen", resolve_css_variables=True
        )
    page = LexborHTMLParser(re.sub(f"[{_BLOCK}-{_ROW}]", " ", html))
    _remove_unread(page, left_out)
    if page.body is None:
        return ""
    colours = {"color": "black", "background": "white"}
    if page.css_first("link[rel=stylesheet i]") is not None:
        left_out.append("a linked style sheet, which may hide some of the text")
        colours = dict.fromkeys(colours, "unknown")
    elif re.search(r"(?i)color-scheme[^;>{}]*dark", html):  # the browser may choose white
        colours["color"] = "unknown"
    _keep_visible_text(page.body, colours, left_out)
    _fill_merged_cells(page.body)
    _write_scripts(page.body)
    _write_fields(page.body)
    _write_list_numbers(page.body)
    for selector, before, after in _MARKS:
        for node in page.body.css(selector):
            node.insert_before(before)
            node.insert_after(after)
    text = re.sub(f"[ {_BLOCK}]*{_CELL}[ {_BLOCK}]*", "\t", page.body.text())
    text = text.replace(_ROW, _BLOCK)  # only now, so that an empty first cell keeps its row
    return re.sub(f"[ {_BLOCK}]*{_BLOCK} *| *{_LINE}[ {_BLOCK}]*", "\n", text).strip()


def _remove_unread(page: LexborHTMLParser, left_out: list[str]) -> None:
    """Remove the elements that show no text, and name those that the user may miss."""
    # In reverse, so that no element is removed before those inside it.
    for node in reversed(page.css(_NO_TEXT)):
        node.decompose()
    for node in reversed(page.css("body [style], body [hidden]")):
        if is_removed(parse_style(node.attributes)):
            if node.text().strip():
                left_out.append("hidden text")
            node.decompose()
    for selector, name in _UNREAD.items():
        for node in reversed(page.css(selector)):
            left_out.append(name)
            node.decompose()


def _keep_visible_text(body: LexborNode, colours: Style, left_out: list[str]) -> None:
    """Drop the text that an inherited style hides, and collapse the white space of the rest."""
    styles: dict[int, Style] = {}
    root: Style = {**colours, **parse_style((body.parent or body).attributes)}
    for node in list(body.traverse(include_text=True)):
        style = styles.get(node.parent.mem_id, root) if node.parent else root
        if node.is_element_node:
            own = parse_style(node.attributes) if node.attributes else {}
            if node.tag in ("pre", "textarea"):
                own["white-space"] = "pre"
            if node.tag == "a" and "href" in node.attributes:
                own.setdefault("color", "blue")
            styles[node.mem_id] = {**style, **{x: own[x] for x in INHERITED if x in own}}
        elif text := node.text_content:
            if text.strip() and is_unseen(style):
                left_out.append("hidden text")
                node.replace_with(" ")
            elif not style.get("white-space", "").startswith("pre"):
                node.replace_with(re.sub(r"[ \t\n\r\f]+", " ", text))


def _fill_merged_cells(body: LexborNode) -> None:
    """Add an empty cell wherever a merged one lies, so that the others stay in their columns."""
    for rows in body.css("thead, tbody, tfoot"):
        last_rows: dict[int, int] = {}  # by column, of the cell that reaches furthest down
        for number, row in enumerate(each for each in rows.iter() if each.tag == "tr"):
            column = skipped = 0
            for cell in [each for each in row.iter() if each.tag in ("td", "th")]:
                while last_rows.get(column, -1) >= number:
                    column, skipped = column + 1, skipped + 1
                if skipped:
                    cell.insert_before(_CELL * skipped)
                width = min(max(_number(cell, "colspan", 1), 1), _WIDEST_CELL)
                last = number + _number(cell, "rowspan", 1) - 1
                last_rows |= dict.fromkeys(range(column, column + width), last)
                column, skipped = column + width, width - 1


def _write_scripts(body: LexborNode) -> None:
    """Rewrite superscripts, subscripts and MathML as text."""
    for node in reversed(body.css("mfrac, msqrt, mroot, msup, msub, msubsup, mtd")):
        node.replace_with(_formula(node.tag, [x.text().strip() for x in node.iter()] or [""]))
    for node in reversed(body.css("sup, sub, span[style*='vertical-align']")):
        alignment = parse_style(node.attributes).get("vertical-align", "")
        if kind := _SCRIPTS.get(alignment) if node.tag == "span" else node.tag:
            node.replace_with(script(kind, node.text()))


def _formula(tag: str | None, parts: list[str]) -> str:
    """Return a MathML element on one line, given the text of its children."""
    base, *others = parts
    match tag:
        case "mfrac":
            return fraction(parts)
        case "msqrt":
            return f"√({''.join(parts)})"
        case "mroot":
            return f"{script('sup', ''.join(others))}√({base})"
        case "mtd":
            return f" {''.join(parts)} "
    kinds = ["sup"] if tag == "msup" else ["sub", "sup"]
    return base + "".join(map(script, kinds, others))


def _write_fields(body: LexborNode) -> None:
    """Write the value of each menu, box and text field where it stands."""
    for node in body.css("select"):
        chosen = node.css("option[selected]") or node.css("option")[:1]
        node.replace_with(f" {', '.join(option.text() for option in chosen)} ")
    for node in body.css("input:not([type=hidden i], [type=password i])"):
        is_box = node.css_matches("[type=checkbox i], [type=radio i]")
        box = "☒" if "checked" in node.attributes else "☐"
        node.insert_after(f" {box if is_box else node.attributes.get('value') or ''} ")


def _write_list_numbers(body: LexborNode) -> None:
    """Start each item of a numbered list with its number."""
    for node in body.css("ol"):
        style = parse_style(node.attributes)
        named = style.get("list-style-type") or style.get("list-style", "")
        kind = _NUMERALS.get(named, node.attributes.get("type") or "1")
        items = [child for child in node.iter() if child.tag == "li"]
        step = -1 if "reversed" in node.attributes else 1
        number = _number(node, "start", 1 if step > 0 else len(items))
        for item in items:
            number = _number(item, "value", number)
            words = (x for x in item.traverse(include_text=True) if (x.text_content or "").strip())
            if kind and (first := next(words, None)):
                first.insert_before(f"{numeral(number, kind)}. ")
            number += step


def _number(node: LexborNode, attribute: str, default: int) -> int:
    value = node.attributes.get(attribute) or ""
    return int(value) if value.isdecimal() else default
