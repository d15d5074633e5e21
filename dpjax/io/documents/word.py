"""The text that Word shows of a docx file, by mammoth.

Mammoth reads paragraphs, tables, notes, symbols and tracked changes. What it would drop or wrongly
show is first rewritten as plain runs: headers, text boxes, equations, numbering and hidden text.
"""

import collections
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping

import mammoth
from lxml import etree
from lxml.etree import ElementBase as Element

from dpjax.io.content import with_members
from dpjax.io.documents.html import html_text
from dpjax.io.documents.notation import fraction, numeral, script
from dpjax.io.documents.styles import look_alike

Styles = Mapping[str, Element]  # by id

BODY = re.compile(r"word/document\d*\.xml")
_SCHEMAS = "http://schemas.openxmlformats.org"
_PREFIXES = {
    "w": f"{_SCHEMAS}/wordprocessingml/2006/main",
    "m": f"{_SCHEMAS}/officeDocument/2006/math",
    "r": f"{_SCHEMAS}/officeDocument/2006/relationships",
    "mc": f"{_SCHEMAS}/markup-compatibility/2006",
}
_W = f"{{{_PREFIXES['w']}}}"
_ON = "not(@w:val='0' or @w:val='false' or @w:val='off')"
# A fallback is a spare copy, for older programs.
_DELETED = "//mc:Fallback | //w:moveFrom | //w:tr[w:trPr/w:del] | //w:del[*]"
_UNREAD = {
    "//w:object | //w:altChunk": "an embedded object",
    "//*[local-name()='chart' or local-name()='relIds']": "a chart or diagram",
    "//*[local-name()='blip' or local-name()='imagedata'][not(ancestor::w:object)]": "a picture",
    "//w:commentReference": "a comment",
}
_OFF = ("0", "false", "off")
_TINY = ("0", "1", "2")  # sizes, in half points
_SYMBOL_FONTS = ("Symbol", "Wingdings", "Wingdings 2", "Wingdings 3", "Webdings")
_NUMERALS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}


def word_text(content: bytes, left_out: list[str]) -> str:
    """Return the visible text: headers, body, footers and then notes, a line a paragraph."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        main = next(filter(BODY.fullmatch, archive.namelist()))
        names = {main, "word/footnotes.xml", "word/endnotes.xml"} & set(archive.namelist())
        parts = {name: _part(archive, name) for name in sorted(names)}
        _add_headers(archive, main, parts[main])
        styles = {
            _text(x, "@w:styleId"): x for x in _all(_part(archive, "word/styles.xml"), "w:style")
        }
        for part in parts.values():
            for element in _all(part, _DELETED):
                _remove(element)
            _apply_formats(part, styles, left_out)
            _lift_text_boxes(part, left_out)
            _write_numbers(part, styles, _part(archive, "word/numbering.xml"))
            _write_as_runs(part)
        mended = with_members(archive, {name: etree.tostring(x) for name, x in parts.items()})
    result = mammoth.convert_to_html(
        mended, include_default_style_map=False, include_embedded_style_map=False
    )
    left_out += ["a symbol" for each in result.messages if "w:sym" in each.message]
    html = re.sub(r' <a href="#(foot|end)note-ref-[^"]*">↑</a>', "", result.value)
    return html_text(f'<body style="white-space: pre">{html}', left_out)


def _part(archive: zipfile.ZipFile, name: str) -> Element:
    """Return a part's XML, or an empty element if the document has no such part."""
    xml = archive.read(name) if name in archive.namelist() else b"<none/>"
    # Word's "strict" format differs in the names of its namespaces.
    xml = re.sub(rb"http://purl.oclc.org/ooxml/(\w+)/", _SCHEMAS.encode() + rb"/\1/2006/", xml)
    if b"xmlns:w=" not in xml:  # simple writers leave it out
        xml = xml.replace(b"<w:document", f'<w:document xmlns:w="{_PREFIXES["w"]}"'.encode())
    return etree.fromstring(xml, etree.XMLParser(resolve_entities=False, remove_comments=True))


def _all(element: Element, path: str, **values: str) -> list[Element]:
    return list(element.xpath(path, namespaces=_PREFIXES, **values))


def _text(element: Element, path: str) -> str:
    return str(element.xpath(f"string({path})", namespaces=_PREFIXES))


def _remove(element: Element) -> None:
    element.getparent().remove(element)


def _run(text: str) -> Element:
    run = etree.Element(f"{_W}r")
    etree.SubElement(run, f"{_W}t").text = text
    return run


def _add_headers(archive: zipfile.ZipFile, main: str, document: Element) -> None:
    """Put each header that a page shows before the body, and each footer after it."""
    links = _part(archive, main.replace("word/", "word/_rels/") + ".rels")
    files = {link.get("Id"): link.get("Target").rpartition("/")[2] for link in links}
    shown = "@w:type='default'"
    if _all(document, f"//w:titlePg[{_ON}]"):
        shown += " or @w:type='first'"
    if _all(_part(archive, "word/settings.xml"), f"w:evenAndOddHeaders[{_ON}]"):
        shown += " or @w:type='even'"
    body = _all(document, "w:body")[0]
    for kind in ("header", "footer"):
        used = (files[_text(x, "@r:id")] for x in _all(body, f".//w:{kind}Reference[{shown}]"))
        blocks = [x for name in dict.fromkeys(used) for x in _part(archive, f"word/{name}")]
        at = 0 if kind == "header" else len(body)
        body[at:at] = blocks


def _lineage(style: str, styles: Styles) -> Iterator[Element]:
    """Yield a style, and then each one that it is based on."""
    seen = set()
    while style in styles and style not in seen:
        seen.add(style)
        yield styles[style]
        style = _text(styles[style], "w:basedOn/@w:val")


def _formats(owners: Iterable[Element]) -> dict[str, str]:
    """Return the formats of text, such as its "color", that runs or styles set. The first wins."""
    return {
        each.tag.removeprefix(_W): each.get(f"{_W}val", "true")
        for owner in reversed(list(owners))
        for each in owner.iterfind(f"{_W}rPr/*")
    }


def _style_of(element: Element) -> str:
    """Return the id of the style that a run, a paragraph or a table names, or else ""."""
    kind = element.tag.removeprefix(_W)
    style = element.find(f"{_W}{kind}Pr/{_W}{kind}Style")
    return "" if style is None else str(style.get(f"{_W}val"))


def _apply_formats(part: Element, styles: Styles, left_out: list[str]) -> None:
    """Empty the runs that cannot be seen, and mark those that are raised or struck out."""
    inherited = {name: _formats(_lineage(name, styles)) for name in styles}
    for run in _all(part, "//w:p//w:r"):
        paragraph = next(run.iterancestors(f"{_W}p"))
        formats = inherited.get(_style_of(paragraph), {}) | inherited.get(_style_of(run), {})
        formats |= _formats([run])
        is_white = look_alike(f"#{formats.get('color')}", "white")
        if (
            formats.get("vanish", "off") not in _OFF
            or formats.get("sz") in _TINY
            or (is_white and not _has_ground(run, styles))
            or _is_painted_over(formats, run)
        ):
            if _text(run, ".").strip():
                left_out.append("hidden text")
            for child in _all(run, "*[not(self::w:fldChar)]"):  # a field's two ends must stay
                _remove(child)
        elif (own := run.find(f"{_W}rPr")) is not None:
            if formats.get("dstrike", "off") not in _OFF:
                own.insert(0, etree.Element(f"{_W}strike"))
            is_raised = re.fullmatch(r"[4-9]|\d\d", formats.get("position", ""))  # half points
            is_power = is_raised and _text(run, ".").lstrip("-−").isdecimal()
            alignment = "superscript" if is_power else formats.get("vertAlign")
            if alignment and run.find(f"{_W}t") is not None:
                etree.SubElement(own, f"{_W}vertAlign", {f"{_W}val": alignment})


def _is_painted_over(formats: Mapping[str, str], run: Element) -> bool:
    """Tell whether a run is highlighted or shaded in its own colour, as when it is blacked out."""
    colour = formats.get("color", "auto")
    if (highlight := formats.get("highlight", "none")) != "none":
        return look_alike("black" if colour == "auto" else colour, highlight)
    # On dark shading, the automatic colour is white.
    shade = run.find(f"{_W}rPr/{_W}shd")
    return shade is not None and look_alike(colour, shade.get(f"{_W}fill", "auto"))


def _has_ground(run: Element, styles: Styles) -> bool:
    """Tell whether a run, or anything around it, may have a colour on which white text shows."""
    if _all(run, "ancestor::w:txbxContent | /*/w:background | w:rPr/w:highlight"):
        return True
    around = [run, *run.iterancestors(f"{_W}p", f"{_W}tc", f"{_W}tbl")]
    shades = [x for element in around for x in _all(element, "*[not(self::w:r)]/w:shd")]
    for element in around:
        shades += [x for s in _lineage(_style_of(element), styles) for x in _all(s, ".//w:shd")]
    return any(
        x.get(f"{_W}val") not in ("clear", "nil")
        or x.get(f"{_W}fill", "auto").upper() not in ("AUTO", "FFFFFF")
        for x in shades
    )


def _lift_text_boxes(part: Element, left_out: list[str]) -> None:
    """Move each text box to after its paragraph, and name the drawings that hold no text."""
    for box in reversed(_all(part, "//w:txbxContent")):
        paragraph = next(box.iterancestors(f"{_W}p"))
        for block in reversed(box):
            paragraph.addnext(block)
    for path, name in _UNREAD.items():
        left_out += [name] * len(_all(part, path))
    for element in _all(part, "//w:drawing | //w:pict | //w:object | //w:commentReference"):
        _remove(element)


def _write_numbers(part: Element, styles: Styles, numbering: Element) -> None:
    """Start each numbered paragraph with the label that Word gives it, such as "4.2" or "(b)"."""
    lists = {_text(each, "@w:numId"): each for each in _all(numbering, "w:num")}
    counts: dict[Element, dict[int, int]] = collections.defaultdict(dict)  # by outline and depth
    begun = set()
    for paragraph in _all(part, "//w:p[w:pPr[not(w:rPr/w:del | w:rPr/w:vanish)]]"):
        owners = [paragraph, *_lineage(_text(paragraph, "w:pPr/w:pStyle/@w:val"), styles)]
        name, depth_given = (
            next(filter(None, (_text(x, f"w:pPr/w:numPr/w:{key}/@w:val") for x in owners)), "0")
            for key in ("numId", "ilvl")
        )
        if name not in lists:
            continue
        depth, outline = int(depth_given), _outline(lists[name], numbering)
        own = _all(outline, "w:lvl") + _all(lists[name], "w:lvlOverride/w:lvl")
        levels = {int(_text(level, "@w:ilvl")): level for level in own}
        if depth not in levels:
            continue
        count = counts[outline]
        restart = _text(lists[name], f"w:lvlOverride[@w:ilvl={depth}]/w:startOverride/@w:val")
        if restart and (name, depth) not in begun:
            count[depth] = int(restart)
        else:
            count[depth] = count[depth] + 1 if depth in count else _start(levels[depth])
        begun.add((name, depth))
        for deeper in [each for each in count if each > depth]:
            del count[deeper]
        if label := _label(depth, levels, count):
            paragraph.insert(1, _run(f"{label} "))


def _outline(numbered_list: Element, numbering: Element) -> Element:
    """Return the definition of a list's levels. Lists that share one count on from each other."""
    name = _text(numbered_list, "w:abstractNumId/@w:val")
    outline = _all(numbering, "w:abstractNum[@w:abstractNumId=$name]", name=name)[0]
    link = _text(outline, "w:numStyleLink/@w:val")
    return (_all(numbering, "w:abstractNum[w:styleLink/@w:val=$link]", link=link) or [outline])[0]


def _start(level: Element) -> int:
    return int(_text(level, "w:start/@w:val") or 0)


def _label(depth: int, levels: Mapping[int, Element], count: Mapping[int, int]) -> str:
    """Fill a level's pattern, such as "%1.%2", with the counts so far."""
    if _text(levels[depth], "w:numFmt/@w:val") == "bullet":
        return "•"
    label = _text(levels[depth], "w:lvlText/@w:val")
    is_legal = bool(_all(levels[depth], f"w:isLgl[{_ON}]"))  # all its numbers are in digits
    for at, level in levels.items():
        kind = "1" if is_legal else _NUMERALS.get(_text(level, "w:numFmt/@w:val"), "1")
        label = label.replace(f"%{at + 1}", numeral(count.get(at, _start(level)), kind))
    return label


def _write_as_runs(part: Element) -> None:
    """Rewrite equations, breaks, fields and symbol fonts as the elements that mammoth reads."""
    for equation in _all(part, "//m:oMathPara | //m:oMath[not(parent::m:oMathPara)]"):
        equation.getparent().replace(equation, _run(_formula(equation)))
    for element in _all(part, "//w:cr | //w:br | //w:ptab"):
        element.tag = f"{_W}tab" if element.tag == f"{_W}ptab" else f"{_W}br"
        element.attrib.clear()
    for menu in _all(part, "//w:r[w:fldChar/w:ffData/w:ddList/w:listEntry]"):
        chosen = int(_text(menu, ".//w:result/@w:val") or 0) + 1
        menu.addprevious(_run(_text(menu, f".//w:listEntry[{chosen}]/@w:val")))
    for element in _all(part, "//w:r/w:ruby"):
        element.getparent().replace(element, _run(_text(element, "w:rubyBase"))[0])
    for font in _SYMBOL_FONTS:
        for text in _all(part, "//w:r[w:rPr/w:rFonts/@w:ascii=$font]/w:t", font=font):
            for letter in text.text or "":
                symbol = {f"{_W}font": font, f"{_W}char": f"{ord(letter):04X}"}
                is_coded = ord(letter) < 0x100 or 0xF000 <= ord(letter) < 0xF100
                text.addprevious(etree.Element(f"{_W}sym", symbol) if is_coded else _run(letter)[0])
            _remove(text)
    etree.strip_tags(part, *(f"{_W}{x}" for x in ("hyperlink", "fldSimple", "dir", "bdo")))
    etree.strip_tags(part, f"{{{_PREFIXES['mc']}}}*")


def _formula(element: Element) -> str:
    """Return an equation on one line, so that ½ becomes 1/2 and never 12."""
    kind = etree.QName(element).localname
    parts = [_formula(child) for child in element if not child.tag.endswith("Pr")]

    def setting(name: str, default: str) -> str:
        found = _all(element, f"m:{kind}Pr/m:{name}")
        return _text(found[0], "@m:val") if found else default

    match kind:
        case "t":
            return str(element.text or "")
        case "sup" | "sub":
            return script(kind, "".join(parts))
        case "deg":
            return script("sup", "".join(parts))
        case "f":
            return fraction(parts)
        case "rad":
            return f"{''.join(parts[:-1])}√({parts[-1]})"
        case "d":
            return (
                setting("begChr", "(") + setting("sepChr", "|").join(parts) + setting("endChr", ")")
            )
        case "nary":
            return setting("chr", "∫") + " ".join(parts)
        case "func" | "limLow" | "limUpp" | "mr":
            return " ".join(parts)
        case "m" | "eqArr" | "oMathPara":
            return "; ".join(parts)
    return "".join(parts)
