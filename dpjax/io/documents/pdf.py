"""The text that a viewer shows of a PDF, by PDFium.

Text can be hidden in many ways: white, covered, off the page, or in a layer that is switched off.
So each page is drawn with its text and without, and a character counts only if it leaves a mark.
"""

import contextlib
import ctypes
import re
import unicodedata
from collections.abc import Callable, Iterator

import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as raw

from dpjax.io.documents.notation import script
from dpjax.io.documents.styles import CONTRAST

Box = tuple[float, float, float, float]  # left, bottom, right and top, in points

_PIXELS = 1600  # along a page's longer side
_SMALLEST = 1.5  # points
_SCAN = 0.5  # the share of a page that the pictures of a scan cover
_CAPTION = 200  # characters; a scan with no more than these has only a stamp or a heading as text
_LINE_HYPHEN = "\x02\ufffe"  # what PDFium gives for a hyphen that ends a line
_SYMBOL_BULLET = "\uf0b7"  # as word processors write it
_UNREAD = {
    raw.FPDF_ANNOT_TEXT: "a comment",
    raw.FPDF_ANNOT_STAMP: "a stamp",
    raw.FPDF_ANNOT_INK: "handwriting",
    raw.FPDF_ANNOT_FILEATTACHMENT: "an attachment",
}
# TeX sets an accent as a character of its own, before the letter.
_ACCENTS = dict(
    zip("`´¨ˆ˜ˇ˚¸˘˝", "\u0300\u0301\u0308\u0302\u0303\u030c\u030a\u0327\u0306\u030b", strict=True)
)


class _Drawing:
    """A page in grey pixels, and the ground that lies under its text."""

    def __init__(self, page: pdfium.PdfPage, is_scan: bool) -> None:
        page.set_rotation(0)
        self.is_scan = is_scan
        self.left, _, _, self.top = page.get_bbox()
        self.scale = _PIXELS / max(page.get_size())
        self.greys = self._draw(page)
        runs = list(page.get_objects([raw.FPDF_PAGEOBJ_TEXT]))
        modes = [raw.FPDFTextObj_GetTextRenderMode(run) for run in runs]
        for run in runs:
            raw.FPDFTextObj_SetTextRenderMode(run, raw.FPDF_TEXTRENDERMODE_INVISIBLE)
        self.ground = self._draw(page)
        for run, mode in zip(runs, modes, strict=True):
            raw.FPDFTextObj_SetTextRenderMode(run, mode)

    def _draw(self, page: pdfium.PdfPage) -> np.ndarray:
        return np.array(page.render(self.scale, grayscale=True).to_numpy(), np.int16)

    def _pixels(self, box: Box) -> tuple[slice, slice]:
        """Return the rows and columns of a box, with a pixel to spare."""
        left, right = ((x - self.left) * self.scale for x in (box[0], box[2]))
        top, bottom = ((self.top - y) * self.scale for y in (box[3], box[1]))
        x0, x1, y0, y1 = (max(int(end), 0) for end in (left - 1, right + 2, top - 1, bottom + 2))
        return slice(y0, y1), slice(x0, x1)

    def is_blacked_out(self, box: Box) -> bool:
        """Tell whether the middle of a character's whole cell is plain black."""
        margin = (box[3] - box[1]) / 4
        patch = self.greys[self._pixels((box[0], box[1] + margin, box[2], box[3] - margin))]
        return bool(patch.size and patch.max() <= CONTRAST)

    def shows(self, box: Box, grey: float | None) -> bool:
        """Tell whether text leaves a mark within a box. `grey` is its shade, if it has just one."""
        pixels = self._pixels(box)
        patch, ground = self.greys[pixels], self.ground[pixels]
        if not patch.size:
            return False
        if self.is_scan:  # OCR may have put its text under the picture, which then stands for it
            return bool(np.ptp(patch) > CONTRAST)
        if grey is not None and np.mean(np.abs(ground - grey) <= CONTRAST) > 0.5:
            return False  # it has the colour of its ground, so any mark is made by other text
        return bool(np.abs(patch - ground).max() > CONTRAST)


def pdf_text(content: bytes, left_out: list[str]) -> str:
    """Return the visible text of every page, with the values of its form's fields."""
    with contextlib.closing(pdfium.PdfDocument(content)) as document:
        document.init_forms()
        if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
            left_out.append("an XFA form, which must first be printed to PDF")
        for index in range(document.count_attachments()):
            left_out.append(f"the attachment {document.get_attachment(index).get_name()!r}")
        pages = []
        for number, page in enumerate(document, 1):
            with contextlib.closing(page):
                pages.append(_page_text(page, number, left_out))
    return _whole_words("\n".join(pages))


def _page_text(page: pdfium.PdfPage, number: int, left_out: list[str]) -> str:
    text = page.get_textpage()
    characters = [chr(raw.FPDFText_GetUnicode(text, i)) for i in range(text.count_chars())]
    characters = ["•" if each == _SYMBOL_BULLET else each for each in characters]
    printed = [i for i, each in enumerate(characters) if not each.isspace()]
    pictures = [each.get_bounds() for each in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])]
    is_scan = sum(map(_area, pictures)) > _SCAN * _area(page.get_bbox())
    boxes = {i: text.get_charbox(i, loose=True) for i in printed}

    drawing = _Drawing(page, is_scan)
    hidden = [i for i in printed if _is_hidden(text, i, boxes[i], drawing)]
    for i in hidden:
        characters[i] = ""
        del boxes[i]
    if hidden:
        left_out.append(f"hidden text on page {number}")
    if unknown := [i for i in boxes if _is_unnamed(text, i, characters[i])]:
        left_out.append(f"characters on page {number} whose font does not name them")
        for i in unknown:
            characters[i] = "\ufffd"

    _mark_scripts(text, characters, boxes)
    others = []
    for name, value, box in _filled_in(page, left_out):
        if box and (before := _nearest_on_left(box, boxes)) is not None:
            characters[before] += f" {value}"
        else:
            others.append(f"\n{name}: {value}" if name else f"\n{value}")
    if is_scan and len(boxes) <= _CAPTION:
        left_out.append(f"page {number}, which is a scan and needs OCR")
    elif not boxes and not others and np.ptp(drawing.greys) > CONTRAST:
        left_out.append(f"page {number}, which is drawn with no text and needs OCR")
    elif pictures and not is_scan:
        left_out += ["a picture"] * len(pictures)
    elif pictures:
        left_out.append(f"the picture of page {number}, beyond the text that comes with it")
    # A character past U+FFFF comes as two halves.
    joined = "".join(characters + others).encode("utf-16", "surrogatepass")
    return joined.decode("utf-16", "replace").replace("\r\n", "\n")


def _area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def _is_hidden(text: pdfium.PdfTextPage, index: int, box: Box, drawing: _Drawing) -> bool:
    """Tell whether a viewer shows nothing legible for a character."""
    if not (run := raw.FPDFText_GetTextObject(text, index)):
        return False
    mode = raw.FPDFTextObj_GetTextRenderMode(run)
    if mode == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
        # Over a scan, it is what OCR has read there.
        return not drawing.is_scan or drawing.is_blacked_out(box)
    code = raw.FPDFText_GetUnicode(text, index)
    if code > 0xFF and not raw.FPDFFont_GetIsEmbedded(raw.FPDFTextObj_GetFont(run)):
        return False  # this machine may lack the font that would draw it
    is_tiny = 0 < max(box[2] - box[0], box[3] - box[1]) < _SMALLEST and chr(code).isalnum()
    grey = _fill_grey(text, index) if mode == raw.FPDF_TEXTRENDERMODE_FILL else None
    return is_tiny or not drawing.shows(text.get_charbox(index), grey)


def _fill_grey(text: pdfium.PdfTextPage, index: int) -> float:
    """Return the shade of a character's colour, from 0 for black to 255."""
    red, green, blue, alpha = (ctypes.c_uint() for _ in range(4))
    raw.FPDFText_GetFillColor(text, index, red, green, blue, alpha)
    return 0.3 * red.value + 0.59 * green.value + 0.11 * blue.value


def _is_unnamed(text: pdfium.PdfTextPage, index: int, character: str) -> bool:
    """Tell whether a font gives only a code of its own for a character, which means nothing."""
    is_private = unicodedata.category(character) == "Co"
    return is_private or (
        raw.FPDFText_HasUnicodeMapError(text, index) == 1 and not character.isprintable()
    )


def _mark_scripts(text: pdfium.PdfTextPage, characters: list[str], boxes: dict[int, Box]) -> None:
    """Write raised and lowered digits as scripts, so that 10³ does not become 103."""
    base: Box | None = None  # the last character on the line, stretched over its script
    moved: list[int] = []
    kind, baseline = "sup", 0.0
    for i, box in boxes.items():
        height, level = base[3] - base[1] if base else 0, _baseline(text, i)
        if base and height > 0:
            gap, rise = (box[0] - base[2]) / height, (box[1] - base[1]) / height
            is_small = box[3] - box[1] < 0.9 * height
            is_joined = characters[i - 1] != " "  # OCR gives each word its own size and line
            is_low = is_small and is_joined and 0.08 < (baseline - level) / height < 0.6
            is_part = characters[i] in "0123456789-−" or (moved and characters[i] == ".")
            is_high = is_part and (
                (is_small and 0.2 < rise < 0.8) or _is_drawn_high(text, i, height)
            )
            if abs(gap) < 0.2 and (is_high or (is_low and characters[i].isalnum())):
                if moved and is_low != (kind == "sub"):  # it has both
                    _join_script(characters, moved, kind)
                    moved = []
                kind = "sub" if is_low else "sup"
                moved.append(i)
                base = (base[0], base[1], box[2], base[3])
                continue
            if moved and abs(rise) < 0.2:  # PDFium took the step back for a new line
                between = slice(moved[-1] + 1, i)
                characters[between] = [x.strip("\r\n") for x in characters[between]]
                if gap > 0.15 and not any(characters[between]):
                    characters[i] = f" {characters[i]}"
        _join_script(characters, moved, kind)
        base, moved, baseline = box, [], level
    _join_script(characters, moved, kind)


def _baseline(text: pdfium.PdfTextPage, index: int) -> float:
    """Return the height of the line that a character stands on."""
    x, y = ctypes.c_double(), ctypes.c_double()
    raw.FPDFText_GetCharOrigin(text, index, x, y)
    return y.value


def _is_drawn_high(text: pdfium.PdfTextPage, index: int, height: float) -> bool:
    """Tell whether a character is a font's own superscript, which stands well above its line."""
    is_digit = chr(raw.FPDFText_GetUnicode(text, index)).isdecimal()
    rise = (text.get_charbox(index)[1] - _baseline(text, index)) / height
    return bool((0.2 if is_digit else 0.38) < rise < 0.8)


def _join_script(characters: list[str], moved: list[int], kind: str) -> None:
    if moved:
        span = slice(moved[0], moved[-1] + 1)
        written = script(kind, "".join(characters[i] for i in moved))
        characters[span] = [""] * (moved[-1] - moved[0]) + [written]


def _filled_in(page: pdfium.PdfPage, left_out: list[str]) -> Iterator[tuple[str, str, Box | None]]:
    """Yield the name and value of each field or typed note, and its box if a label may precede."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        note, corners = raw.FPDFPage_GetAnnot(page, index), raw.FS_RECTF()
        try:
            if raw.FPDFAnnot_GetFlags(note) & (
                raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
            ):
                continue
            kind = raw.FPDFAnnot_GetSubtype(note)
            raw.FPDFAnnot_GetRect(note, corners)
            box = corners.left, corners.bottom, corners.right, corners.top
            if kind == raw.FPDF_ANNOT_FREETEXT:
                yield "", _string(raw.FPDFAnnot_GetStringValue, note, b"Contents"), box
            elif kind == raw.FPDF_ANNOT_WIDGET and page.formenv:
                yield from _field(page.formenv, note, box)
            elif kind == raw.FPDF_ANNOT_WIDGET:
                left_out.append("a field of a damaged form")
            elif kind in _UNREAD:
                left_out.append(_UNREAD[kind])
        finally:
            raw.FPDFPage_CloseAnnot(note)


def _field(
    form: pdfium.PdfFormEnv, field: object, box: Box
) -> Iterator[tuple[str, str, Box | None]]:
    """Yield a form's field as `_filled_in` does, unless it is empty or a password."""
    kind = raw.FPDFAnnot_GetFormFieldType(form, field)
    name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, field)
    name = name or _string(raw.FPDFAnnot_GetFormFieldName, form, field)
    value = _string(raw.FPDFAnnot_GetFormFieldValue, form, field)
    if kind == raw.FPDF_FORMFIELD_CHECKBOX:
        yield name, "☒" if raw.FPDFAnnot_IsChecked(form, field) else "☐", None
    elif kind == raw.FPDF_FORMFIELD_RADIOBUTTON:
        if raw.FPDFAnnot_IsChecked(form, field):
            yield name, value, None
    elif (
        value and not raw.FPDFAnnot_GetFormFieldFlags(form, field) & raw.FPDF_FORMFLAG_TEXT_PASSWORD
    ):
        options = range(raw.FPDFAnnot_GetOptionCount(form, field))  # a menu stores only a code
        chosen = [i for i in options if raw.FPDFAnnot_IsOptionSelected(form, field, i)]
        labels = [_string(raw.FPDFAnnot_GetOptionLabel, form, field, i) for i in chosen]
        yield name, ", ".join(labels) or value, box


def _string(function: Callable[..., int], *arguments: object) -> str:
    """Return the text that a function of PDFium writes into a buffer."""
    buffer = ctypes.create_string_buffer(size := function(*arguments, None, 0))
    function(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")


def _nearest_on_left(field: Box, boxes: dict[int, Box]) -> int | None:
    """Find the last character before a field on its line, which ends its label."""
    on_line = (i for i, box in boxes.items() if field[1] < (box[1] + box[3]) / 2 < field[3])
    before = [i for i in on_line if boxes[i][0] < field[0]]
    return max(before, key=lambda i: boxes[i][0], default=None)


def _whole_words(text: str) -> str:
    """Join the words that a PDF splits at accents and line ends, so that names are recognised."""

    def accented(found: re.Match[str]) -> str:
        letter = unicodedata.normalize("NFC", found[2].replace("ı", "i") + _ACCENTS[found[1]])
        return letter if len(letter) == 1 else found[0]

    # Before a final s an acute is an apostrophe, and at a word's start a grave is a quotation mark.
    text = re.sub(rf"(?!´s\b|\B`)([{''.join(_ACCENTS)}])(\w)", accented, text)
    text = re.sub(f"[{_LINE_HYPHEN}]\n?", "-\n", text)
    compounds = set(re.findall(r"\b\w+-\w+", text.lower()))

    def joined(found: re.Match[str]) -> str:
        start, end = found.groups()
        is_address = re.search(r"@|://|www\.", found[0])
        parts = re.split(r"\W", start)[-1], re.split(r"\W", end)[0]
        keeps_hyphen = is_address or not end[0].islower() or "-".join(parts).lower() in compounds
        return f"{start}-{end}" if keeps_hyphen else start + end

    return re.sub(r"(?<!\S)(\S*\w)-\n(\w\S*)", joined, text)
