"""A reader's memory on disk, from which a reading resumes.

A memory quotes the text. So it is sealed under a digest of the reading, which nobody can work out
without that text. Version 1 kept it in plain JSON, in a file that was named by the same digest.
"""

import hashlib
import hmac
import json
from pathlib import Path
from typing import Any

from dpjax.errors import InputError
from dpjax.io.sealed import SUFFIX, read_sealed, write_sealed

_DIGITS = 24  # of a reading's digest


class Journal:
    """The progress of the reading that has this digest."""

    def __init__(self, folder: Path, digest: str) -> None:
        name = hmac.digest(digest.encode(), b"name", "sha256").hex()[:_DIGITS]
        self._path = folder / f"{name}{SUFFIX}"
        self._key = hmac.digest(digest.encode(), b"key", "sha256")

    def load(self) -> tuple[int, Any] | None:
        """Return how many chunks are done and the memory after them, if a whole file has them."""
        try:
            saved = read_sealed(self._path, self._key)
        except (OSError, InputError):
            return None
        return saved["done"], saved["memory"]

    def save(self, done: int, memory: Any) -> None:
        write_sealed(self._path, self._key, {"done": done, "memory": memory})

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)


def open_journal(folder: Path, reader: str, question: str, chunks: list[str]) -> Journal:
    """Return the journal of one reader's way through these chunks."""
    seal_old_journals(folder)
    reading = json.dumps([1, reader, question, chunks])  # as in version 1, so its files are found
    return Journal(folder, hashlib.sha256(reading.encode()).hexdigest()[:_DIGITS])


def seal_old_journals(folder: Path) -> None:
    """Seal every journal of version 1. Its name is its digest, so its text is not needed."""
    for path in folder.glob("[0-9a-f]" * _DIGITS + ".json"):
        try:
            saved = json.loads(path.read_bytes())
        except (OSError, ValueError):
            continue
        if isinstance(saved, dict) and saved.keys() == {"format", "done", "memory"}:
            Journal(folder, path.stem).save(saved["done"], saved["memory"])
            path.unlink(missing_ok=True)
