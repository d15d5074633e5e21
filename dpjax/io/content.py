"""A file's bytes, and the one error for a file that a library cannot read."""

import contextlib
import gzip
import io
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from dpjax.errors import InputError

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
