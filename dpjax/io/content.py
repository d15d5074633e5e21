"""From a user's file to its bytes, its text or its JSON values."""

import collections
import contextlib
import gzip
import io
import json
import logging
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import chardet

from dpjax.errors import InputError, as_path
from dpjax.limits import host_memory

log = logging.getLogger("dpjax")

GZIP, ZIP, OFFICE_97 = b"\x1f\x8b", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"  # how such files start
_UNREAD = {
    b"BZh91AY": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"ARROW1\0": "Feather",
    b"\x89HDF": "HDF5",
    b"SQLite format 3\0": "a SQLite database",
}
_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_OLDER = [f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))]
_OLDER += ["gb18030", "big5", "euc-jp", "koi8-r", "iso-8859-1", "iso-8859-2"]
_LEAST_CONFIDENCE = 0.05  # below it, chardet has seen too few words to know their language
_WIDE = re.compile(rb"(?s)\xff\xfe|\xfe\xff|.{0,7}\0")  # how UTF-16 and UTF-32 start
_VALUE = re.compile(r"\S")


@contextlib.contextmanager
def reading(source: object, kind: str) -> Iterator[None]:
    """Turn any library's error for a damaged file into one `InputError`."""
    try:
        yield
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"cannot read {source} as {kind}: it is nested too deeply") from None
    except MemoryError:
        raise InputError(f"cannot read {source} as {kind}: there is not enough memory") from None
    except Exception as error:
        cause = str(error)[:200] or type(error).__name__
        raise InputError(f"cannot read {source} as {kind}: {cause}") from None


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """Return a file's bytes, unpacked if it is gzipped. It may be a pipe."""
    file = as_path("a file's path", path)
    try:
        if file.is_block_device() or (file.is_char_device() and file.name != "stdin"):
            raise InputError(f"{path} is a device, not a file")
        _check_size(path, size := file.stat().st_size)
        with file.open("rb") as opened:
            content = opened.read() if size else _read_to_end(path, opened)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if content.startswith(GZIP):
        with reading(path, "gzip"):
            content = _read_to_end(path, gzip.GzipFile(fileobj=io.BytesIO(content)))
    for start, name in _UNREAD.items():
        if content.startswith(start):
            raise InputError(
                f"{path} is {name}, which is not read; unpack it, or save it another way"
            )
    return content


def members(source: str, content: bytes) -> list[str]:
    """Return the names in a zip archive, which tell npz, xlsx and docx apart."""
    with reading(source, "a zip archive"), zipfile.ZipFile(io.BytesIO(content)) as archive:
        _check_size(source, sum(member.file_size for member in archive.infolist()))
        return archive.namelist()


def with_members(archive: zipfile.ZipFile, changed: Mapping[str, bytes]) -> io.BytesIO:
    """Return a copy of a zip archive, in which some members have other contents."""
    copy = io.BytesIO()
    with zipfile.ZipFile(copy, "w") as written:
        for name in archive.namelist():
            written.writestr(name, changed[name] if name in changed else archive.read(name))
    copy.seek(0)
    return copy


def decode(
    source: str,
    content: bytes,
    encoding: str | None = None,
    *,
    guess: bool = True,
    advice: str = "save it as UTF-8",
) -> str:
    """Return the text of a file, with its line ends as they are.

    Without `guess`, only Unicode is recognised. The older encodings are told apart by statistics,
    so one record's bytes could change how all the others are read.
    """
    if encoding is None and not guess and not _WIDE.match(content):
        encoding = "UTF-8"  # nor may a record's null bytes make it look like UTF-16
    if encoding is None:
        found = chardet.detect(
            content,
            max_bytes=len(content) + 1,
            include_encodings=_UNICODE + _OLDER if guess else _UNICODE,
            no_match_encoding="utf-8",
            prefer_superset=True,
        )
        encoding = (found["confidence"] >= _LEAST_CONFIDENCE and found["encoding"]) or "UTF-8"
        if not (content.isascii() or encoding.lower().startswith("utf")):
            log.warning(
                "%s is not UTF-8, and is read as %s; if that is wrong, %s", source, encoding, advice
            )
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{source}, line {line} is not {encoding.upper()} text; {advice}"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{source} is binary, or text in another encoding: line {line} has a null byte; "
            f"{advice}"
        )
    return text.removeprefix("\ufeff")


def json_values(source: str, text: str, *, guess: bool = True) -> list[Any]:
    """Return each value of JSON or JSON Lines.

    Without `guess` no record may be lost: an empty line above a value is None, and a key that is
    repeated is refused.
    """
    hook = None if guess else _without_repeats
    decoder, at = json.JSONDecoder(strict=False, object_pairs_hook=hook), 0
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
            if not guess and values:
                values += [None] * (breaks - 1)
            elif not guess and _VALUE.search(text, at):  # above a lone value, they are layout
                values += [None] * breaks
            values.append(value)
    return values


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object as a mapping, unless one of its values would replace another."""
    if len(mapping := dict(pairs)) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key!r} twice")
    return mapping


def _read_to_end(source: object, stream: io.BufferedIOBase) -> bytes:
    """Return the bytes of a stream of unknown length, unless there are too many."""
    content = io.BytesIO()
    while block := stream.read(2**24):
        _check_size(source, content.tell() + len(block))
        content.write(block)
    return content.getvalue()


def _check_size(source: object, size: int) -> None:
    if size > (most := host_memory() // 4):  # reading holds a few copies
        raise InputError(f"{source} holds over {most / 2**30:.1f} GiB, a quarter of the memory")
