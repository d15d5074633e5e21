"""The text that a mail program shows of an e-mail, by Python's own parser."""

import email
import email.policy
import re
from email.message import EmailMessage

from dpjax.io.content import decode
from dpjax.io.documents.html import html_text

_SHOWN_HEADERS = ("From", "Reply-To", "To", "Cc", "Bcc", "Date", "Subject")
# Mail programs write these names on text that is really in a larger encoding.
_LARGER = {"us-ascii": None, "iso-8859-1": "cp1252", "gb2312": "gb18030", "ks_c_5601-1987": "cp949"}


def mail_text(source: str, content: bytes, left_out: list[str]) -> str:
    """Return the headers that a mail program shows, and then the body."""
    message = email.message_from_bytes(content, policy=email.policy.default)
    return _message_text(source, message, left_out)


def _message_text(source: str, message: EmailMessage, left_out: list[str]) -> str:
    headers = [f"{name}: {x}\n" for name in _SHOWN_HEADERS for x in message.get_all(name, []) if x]
    return ("".join(headers) + "\n" + _part_text(source, message, left_out)).strip()


def _part_text(source: str, part: EmailMessage, left_out: list[str]) -> str:
    """Return the text that one part of an e-mail shows."""
    kind = part.get_content_type()
    if kind == "multipart/alternative":
        # The plain form need not say the same as the HTML, which is what a mail program shows.
        # It may be in several pieces, with attachments between them.
        body = part.get_body(("related", "html", "plain"))
        forms = (each for each in part.iter_parts() if isinstance(each, EmailMessage))
        shown = next((form for form in forms if any(x is body for x in form.walk())), None)
        return "" if shown is None else _part_text(source, shown, left_out)
    if kind.startswith("multipart/") and part.is_multipart():
        parts = (each for each in part.iter_parts() if isinstance(each, EmailMessage))
        return "\n\n".join(filter(None, (_part_text(source, each, left_out) for each in parts)))
    if part.is_attachment() or kind not in ("text/plain", "text/html", "message/rfc822"):
        left_out.append(f"the attachment {part.get_filename() or kind!r}")
        return ""
    if kind == "message/rfc822":  # forwarded, and shown in the body
        return _message_text(source, part.get_content(), left_out)
    content = part.get_payload(decode=True)
    assert isinstance(content, bytes)
    declared = part.get_content_charset("us-ascii")
    text = decode(source, content, _LARGER.get(declared, declared))
    if kind == "text/html":
        return html_text(text, left_out)
    if str(part.get_param("delsp")).lower() == "yes":  # such lines may be broken within a word
        text = re.sub(r"(?m)(?<!^--) \r?\n", "", text)
    return text.strip()
