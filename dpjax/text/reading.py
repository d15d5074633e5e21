"""The untrusted side: a reader goes through a release's chunks, and never gets clean text."""

import hashlib
import hmac
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from dpjax.errors import InputError, as_path, count
from dpjax.io.sealed import SUFFIX, read_sealed, write_sealed
from dpjax.text.readers import ModelReader, best_chunks
from dpjax.text.release import CHUNK, Release

_DIGITS = 24  # of a reading's digest


class Reader(Protocol):
    """What `read` needs of a reader: it carries a memory from chunk to chunk, and then answers.

    A memory is anything that JSON can hold.

    Attributes:
        name: Tells it from other readers, for resuming.
    """

    name: str

    def start(self, question: str) -> Any:
        """Begin a reading.

        Args:
            question: What is asked.

        Returns:
            The first memory.
        """

    def update(self, question: str, memory: Any, chunk: str) -> Any:
        """Read one more chunk.

        Args:
            question: What is asked.
            memory: From `start` or the last `update`.
            chunk: The next part of the noisy text.

        Returns:
            The new memory.
        """

    def answer(self, question: str, memory: Any) -> str:
        """Answer the question, after the last chunk.

        Args:
            question: What is asked.
            memory: The last memory.

        Returns:
            The answer.
        """


def read(
    release: Release,
    question: str,
    reader: Reader,
    *,
    chunk: int | None = None,
    top: int | None = None,
    journal: str | os.PathLike[str] | None = None,
    progress: Callable[[int], None] = lambda _: None,
) -> str:
    """Have a reader go through the noisy text in chunks, and answer a question.

    The reader sees the release and the question, and nothing else. Any number of readings costs no
    more privacy.

    A `ModelReader` is asked directly about a text of one chunk. Unless `chunk` or `top` is given,
    so is a longer text that the model's context is known to hold.

    Args:
        release: From `sanitize` or `load`.
        question: Public: the reader sees it as it is.
        reader: A `ModelReader`, an `ExtractiveReader`, or your own.
        chunk: Tokens in a chunk: 5,000, or what a trained reader is used to.
        top: Show the reader only this many chunks, chosen from the noisy text by BM25.
        journal: A folder for the memory after each chunk. The same call then resumes from there.
            The file cannot be read without the release.
        progress: Called with the chunks done since its last call.

    Returns:
        The reader's answer, still noisy; see `restore`.
    """
    if not isinstance(release, Release):
        raise InputError(f"a reader takes a release, got {type(release).__name__}")
    if not isinstance(question, str) or not question.strip():
        raise InputError("the question is empty")
    chunks = release.chunks(chunk_of(reader) if chunk is None else chunk)
    if top is not None:
        chunks = best_chunks(question, chunks, count("top", top))
    if isinstance(reader, ModelReader) and not reader.trained:
        answer = None
        if len(chunks) == 1:
            answer = reader.answer_directly(question, chunks[0])
        elif chunk is None and top is None:
            answer = reader.answer_if_it_fits(question, release.text)
        if answer is not None:
            progress(len(chunks))
            return answer
    kept = (
        None
        if journal is None
        else open_journal(as_path("journal", journal), reader.name, question, chunks)
    )
    done, memory = 0, reader.start(question)
    if kept and (saved := kept.load()):
        done, memory = saved
    progress(done)
    for number, text in enumerate(chunks[done:], done + 1):
        memory = reader.update(question, memory, text)
        if kept:
            kept.save(number, memory)
        progress(1)
    answer = reader.answer(question, memory)
    if kept:
        kept.delete()
    return answer


def chunk_of(reader: Reader) -> int:
    """Return the number of tokens in a chunk that the reader is used to."""
    return getattr(reader, "chunk", CHUNK)


class Journal:
    """A reader's memory on disk, from which a reading resumes.

    A memory quotes the text. So it is sealed under a digest of the reading, which nobody can work
    out without that text. Version 1 kept it in plain JSON, in a file named by the same digest.
    """

    def __init__(self, folder: Path, digest: str) -> None:
        name = hmac.digest(digest.encode(), b"name", "sha256").hex()[:_DIGITS]
        self._path = folder / f"{name}{SUFFIX}"
        self._key = hmac.digest(digest.encode(), b"key", "sha256")

    def load(self) -> tuple[int, object] | None:
        """Return how many chunks are done and the memory after them, if a whole file has them."""
        try:
            saved = read_sealed(self._path, self._key)
        except (OSError, InputError):
            return None
        return saved["done"], saved["memory"]

    def save(self, done: int, memory: object) -> None:
        """Write the memory after that many chunks."""
        write_sealed(self._path, self._key, {"done": done, "memory": memory})

    def delete(self) -> None:
        """Remove the file, once the reading is done."""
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
