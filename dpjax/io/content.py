"""A file's bytes, and the one error for a file that a library cannot read."""

import contextlib
import gzip
import io
import json
import logging
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import charset_normalizer
import psutil

from dpjax.errors import InputError

log = logging.getLogger("dpjax")

_NARROW, _WIDE = ["utf_8", "cp1252"], ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_CONTROL = re.compile("[\x00-\x06]")
# Its characters, but for those that are also a letter and a closing mark in Windows-1252.
_UTF_8 = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|(?!.[\x85\x91-\x97\x99\xa0\xab\xae\xbb]+(?![\x80-\xbf]))"
    rb"([\xc6-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2})"
)
_VALUE = re.compile(r"\S")
ZIP, OFFICE_97 = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_UNREAD = {
    b"BZh91AY": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"ARROW1\0": "Feather",
    b"\x89HDF": "HDF5",
    b"SQLite format 3\0": "a SQLite database",
}
_MOST_BYTES = psutil.virtual_memory().total // 4  # reading holds a few copies


@contextlib.contextmanager
def reading(source: object, kind: str) -> Iterator[None]:
    """Turn any library's error for a damaged file into one `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"cannot read {source} as {kind}: {str(cause)[:200]}") from None


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """Return a file's bytes, unpacked if it is gzipped."""
    file = Path(path).expanduser()
    try:
        _check_size(path, file.stat().st_size)
        content = file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if content.startswith(b"\x1f\x8b"):
        with reading(path, "gzip"):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(_MOST_BYTES + 1)
    _check_size(path, len(content))
    if packed := next((name for start, name in _UNREAD.items() if content.startswith(start)), None):
        raise InputError(
            f"{path} is {packed}, which is not read; unpack it, or save it another way"
        )
    return content


def members(source: str, content: bytes) -> list[str]:
    """Return the names in a zip archive, which tell npz, xlsx and docx apart."""
    with reading(source, "a zip archive"), zipfile.ZipFile(io.BytesIO(content)) as archive:
        _check_size(source, sum(member.file_size for member in archive.infolist()))
        return archive.namelist()


def _check_size(source: object, size: int) -> None:
    if size > _MOST_BYTES:
        raise InputError(
            f"{source} holds over {_MOST_BYTES / 2**30:.1f} GiB, a quarter of the memory"
        )


def decode(source: str, content: bytes) -> str:
    """Return the text, with \\n for every kind of line end."""
    return _characters(source, content).replace("\r\n", "\n").replace("\r", "\n")


def decode_rows(source: str, content: bytes) -> str:
    """Return a table's text, in which no line has changed another's characters or its own end."""
    text = _characters(source, content)
    if not text.isascii() and text.encode("cp1252", "replace") == content:
        for number, line in enumerate(content.splitlines(), 1):
            # In a file with no other accents, this line would be read as UTF-8.
            if not line.isascii() and line.decode(errors="ignore").encode() == line:
                raise InputError(f"{source}, line {number} alone is UTF-8; save it all as UTF-8")
    if "\r" not in text:
        return text
    text = re.sub(r"\r+\n", "\n", text)
    # A carriage return alone ends lines only if it ends the first, and most others.
    ends_lines = re.match(r"[^\r\n]*\r", text) and text.count("\r") > text.count("\n")
    return text.replace("\r", "\n" if ends_lines else " ")


def _characters(source: str, content: bytes) -> str:
    """Decode UTF-8, -16, -32 or Windows' Western encoding."""
    is_wide = 16 * (top := content[:4096]).count(0) > len(top)
    kinds = _WIDE if is_wide or content[:2] in (b"\xff\xfe", b"\xfe\xff") else _NARROW
    # Left to itself it takes "µg;€" in UTF-8 for Windows-1252, and refuses many accents as noise.
    fitting = charset_normalizer.from_bytes(content, cp_isolation=kinds, threshold=99)
    match = min(fitting, key=lambda each: each.encoding != "utf_8", default=None)
    if match is None or _CONTROL.search(str(match), 0, 100_000):
        raise InputError(f"{source} is binary, or text in another encoding; save it as UTF-8")
    text = str(match)
    if match.encoding == "cp1252" and not text.isascii():
        if _UTF_8.search(content):
            raise InputError(f"{source} mixes UTF-8 with another encoding; save it as UTF-8")
        if len(re.findall(r"[À-ÿ]{4}", sample := text[:100_000])) > len(sample) / 100:
            raise InputError(f"{source} is neither UTF-8 nor Western text; save it as UTF-8")
        log.warning("%s is not UTF-8, so it is read as Windows-1252", source)
    return text.removeprefix("\ufeff")


def json_values(source: str, text: str, *, blanks: bool = False) -> list[Any]:
    """Return each value. With `blanks`, an empty line between two of them gives None."""
    decoder, at = json.JSONDecoder(strict=False), 0
    values: list[Any] = []
    with reading(source, "JSON"):
        while start := _VALUE.search(text, at):
            breaks = text.count("\n", at, start.start())
            try:
                if values and not breaks:
                    raise json.JSONDecodeError("Extra data", text, start.start())
                value, at = decoder.raw_decode(text, start.start())
            except json.JSONDecodeError as error:
                raise InputError(
                    f"{source}, line {error.lineno}, is not JSON: {error.msg}"
                ) from None
            if blanks and values:
                values += [None] * (breaks - 1)
            values.append(value)
    return values
