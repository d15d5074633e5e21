"""The text that a person sees in a document: plain text, PDF, docx, HTML or e-mail.

Each format's reader returns the text, and adds what it left out to a list for the user.
"""

import collections
import logging
import os
import re

from dpjax.errors import InputError
from dpjax.io.content import OFFICE_97, ZIP, decode, members, read_bytes, reading

log = logging.getLogger("dpjax")

_HTML = re.compile(
    r"\s*+(<\?xml[^>]*>\s*+|<!--.*?-->\s*+)*+<(!doctype html|html|head|body)\b", re.I | re.S
)
# Lines of headers, among which is one that only a mail program writes.
_EMAIL = re.compile(
    rb"(?i)(From \S+ .*\n)?([\w-]+:.*\n([ \t].*\n)*+)*?"
    rb"(MIME-Version|Message-ID|Return-Path|Content-Transfer-Encoding):"
)
_MARKUP = {  # how it starts, and its suffixes
    "RTF": ("{\\rtf", (".rtf",)),
    "XML": ("<?xml", (".xml", ".svg")),
    "PostScript": ("%!PS", (".ps",)),
    "LaTeX": ("\\documentclass", (".tex",)),
}
_ADVICE = "save it as plain text, PDF, docx, HTML or eml"


def read_text(path: str | os.PathLike[str]) -> str:
    """Return a document's visible text, with \\n as line end. A warning names what is left out."""
    content, source = read_bytes(path), os.fspath(path)
    left_out: list[str] = []
    text = _text_of(source, content, left_out).replace("\r\n", "\n").replace("\r", "\n")
    counts = collections.Counter(left_out)
    parts = "; ".join(part if n == 1 else f"{part} ({n} times)" for part, n in counts.items())
    if not text.strip():
        raise InputError(f"{source} has no text, only {parts}" if parts else f"{source} is empty")
    if parts:
        log.warning("%s: not read: %s", source, parts)
    return text


def _text_of(source: str, content: bytes, left_out: list[str]) -> str:
    """Return the text, by the reader of the file's format. Only that one's library is imported."""
    name = source.lower().removesuffix(".gz")
    if content.lstrip().startswith(b"%PDF-") or (name.endswith(".pdf") and b"%PDF-" in content):
        from dpjax.io.documents.pdf import pdf_text

        with reading(source, "a PDF"):
            return pdf_text(content, left_out)
    if content.startswith((ZIP, OFFICE_97)):
        from dpjax.io.documents.word import BODY, word_text

        if not (content.startswith(ZIP) and any(map(BODY.fullmatch, members(source, content)))):
            raise InputError(f"{source} is an archive or an office file other than docx; {_ADVICE}")
        with reading(source, "a docx file"):
            return word_text(content, left_out)
    if _EMAIL.match(content) or name.endswith((".eml", ".mht", ".mhtml")):
        from dpjax.io.documents.mail import mail_text

        if content.startswith(b"From ") and re.search(rb"\nFrom \S+ .*\n[\w-]+:", content):
            raise InputError(f"{source} is a mailbox of several messages; save one as eml")
        with reading(source, "an e-mail"):
            return mail_text(source, content.removeprefix(b"\xef\xbb\xbf"), left_out)
    text = decode(source, content)
    if _HTML.match(text) or name.endswith((".html", ".htm", ".xhtml")):
        from dpjax.io.documents.html import html_text

        with reading(source, "HTML"):
            return html_text(text, left_out)
    for kind, (start, suffixes) in _MARKUP.items():
        if text.lstrip().startswith(start) or name.endswith(suffixes):
            raise InputError(f"{source} is {kind}, whose markup would be read as text; {_ADVICE}")
    return text
