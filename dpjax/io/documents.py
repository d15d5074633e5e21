"""The text of a user's file: plain, PDF, docx or HTML."""

import io
import logging
import os
import re
import unicodedata
import zipfile
from typing import Any
from xml.dom import expatbuilder

from dpjax.errors import InputError
from dpjax.io.content import OFFICE_97, ZIP, decode, members, read_bytes, reading

log = logging.getLogger("dpjax")

_HTML = re.compile(
    r"\s*(<\?xml[^>]*>\s*|<!--.*?-->\s*)*<(!doctype html|html|head|body)\b", re.I | re.S
)
_MARKUP = {  # how it starts, and its suffixes
    "RTF": ("{\\rtf", (".rtf",)),
    "XML": ("<?xml", (".xml", ".svg")),
    "PostScript": ("%!PS", (".ps",)),
    "LaTeX": ("\\documentclass", (".tex",)),
    "an e-mail": ("MIME-Version:", (".eml", ".mht")),
}
# TeX sets an accent as a character of its own, before the letter.
_ACCENTS = dict(
    zip("`´¨ˆ˜ˇ˚¸˘˝", "\u0300\u0301\u0308\u0302\u0303\u030c\u030a\u0327\u0306\u030b", strict=True)
)
_ADVICE = "save it as plain text, PDF, docx or HTML"


def read_text(path: str | os.PathLike[str]) -> str:
    """With \\n for every kind of line end. It may be gzipped."""
    source, content = os.fspath(path), read_bytes(path)
    if content.lstrip().startswith(b"%PDF-"):
        import pypdf

        with reading(source, "a PDF"):
            text = "\n".join(
                page.extract_text() for page in pypdf.PdfReader(io.BytesIO(content)).pages
            )
        if not text.strip():
            raise InputError(f"{source} is a PDF with no text; a scan needs OCR first")
        text = _whole_words(text)
    elif content.startswith(ZIP) and "word/document.xml" in members(source, content):
        with reading(source, "a docx file"), zipfile.ZipFile(io.BytesIO(content)) as archive:
            # The docx libraries refuse a document that leaves out its namespaces.
            body = expatbuilder.parseString(archive.read("word/document.xml"), namespaces=False)
            text = _word_text(body).strip()
    elif content.startswith((ZIP, OFFICE_97)):
        raise InputError(f"{source} is an archive or an office file other than docx; {_ADVICE}")
    else:
        text = _without_markup(source, decode(source, content))
    if not text.strip():
        raise InputError(f"{source} is empty")
    return text


def _without_markup(source: str, text: str) -> str:
    name = source.lower().removesuffix(".gz")
    if _HTML.match(text[:2000]) or name.endswith((".html", ".htm")):
        import inscriptis

        with reading(source, "HTML"):
            return inscriptis.get_text(text)
    for kind, (start, suffixes) in _MARKUP.items():
        if text.lstrip().startswith(start) or name.endswith(suffixes):
            raise InputError(f"{source} is {kind}, whose markup would be read as text; {_ADVICE}")
    return text


def _word_text(node: Any) -> str:
    """The body with its tables. Deleted text, and the spare copy of a text box, are left out."""
    if node.nodeName == "w:t":
        return "".join(child.data for child in node.childNodes)
    if node.nodeName in ("mc:Fallback", "w:pPr", "w:moveFrom"):
        return ""
    end = {"w:p": "\n", "w:br": "\n", "w:tab": "\t", "w:noBreakHyphen": "-"}.get(node.nodeName, "")
    return "".join(map(_word_text, node.childNodes)) + end


def _whole_words(text: str) -> str:
    """A PDF splits words at accents and at line ends, and half a name would not be recognised."""

    def accented(found: re.Match[str]) -> str:
        letter = unicodedata.normalize("NFC", found[2].replace("ı", "i") + _ACCENTS[found[1]])
        return letter if len(letter) == 1 else found[0]

    # Before a final s an acute is an apostrophe, and at a word's start a grave is a quotation mark.
    text = re.sub(rf"(?!´s\b|\B`)([{''.join(_ACCENTS)}])(\w)", accented, text)
    return re.sub(r"(?<=\w)-\n(\w)", lambda m: "-" * (not m[1].islower()) + m[1], text)
