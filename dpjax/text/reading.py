"""The untrusted side: a reader goes through the release's chunks, and never gets clean text."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from dpjax.errors import InputError, count
from dpjax.text.extractive import best_chunks
from dpjax.text.journal import open_journal
from dpjax.text.release import CHUNK, Release


class Reader(Protocol):
    """What `read` needs of a reader: it carries a memory from chunk to chunk, and then answers.

    A memory is anything that JSON can hold.

    Attributes:
        name: Tells it from other readers, for resuming.
    """

    name: str  # tells it from other readers, for resuming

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
    kept = None if journal is None else open_journal(Path(journal), reader.name, question, chunks)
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
    return getattr(reader, "chunk", CHUNK)
