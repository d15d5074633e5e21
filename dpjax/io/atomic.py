"""Writes that leave the old file or the new one, whatever happens in between."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from dpjax.errors import InputError

DRAFTS = ".*.draft"  # the leading dot hides a draft from Parquet readers


def write_atomic(path: Path, content: bytes) -> None:
    """Create or replace `path`."""
    with _draft(path, content) as draft:
        draft.replace(path)


def write_new(path: Path, content: bytes) -> None:
    """Create `path`, which must not exist."""
    with _draft(path, content) as draft:
        # A link fails if the name was taken meanwhile; some file systems have none.
        try:
            os.link(draft, path)
        except OSError:
            refuse_existing(path)
            draft.replace(path)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a draft to fill, which then becomes `path`. If that exists by then, it is kept."""
    draft = _draft_of(path)
    draft.mkdir()
    try:
        yield draft
        for file in draft.iterdir():
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())
        try:
            draft.rename(path)
        except OSError:
            if not path.is_dir():
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def sync_folder(folder: Path) -> None:
    """Flush a folder to disk, so that a rename in it outlasts a power cut."""
    if os.name == "posix":  # Windows cannot open a folder
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def refuse_existing(path: Path) -> None:
    """Refuse a path that is taken, even by a broken link."""
    if os.path.lexists(path):
        raise InputError(f"{path} exists and is never overwritten; move it, or choose another name")


def check_writable(path: Path) -> None:
    """Refuse now what would fail once the work is done."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {path}: {folder} is not a writable folder")


@contextlib.contextmanager
def _draft(path: Path, content: bytes) -> Iterator[Path]:
    """Yield a hidden file beside `path` that holds `content`, and delete it afterwards."""
    draft = _draft_of(path)
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _draft_of(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{secrets.token_hex(8)}.draft")
