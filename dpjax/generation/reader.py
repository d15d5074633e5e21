"""The language model that reads each record in a prompt of its own.

What it gives for a record depends on that record and on public settings alone. It is as private as
the record is, and only a vote may publish it.
"""

import functools
import hashlib
import logging
import os
import re
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dpjax.errors import InputError, count, positive
from dpjax.io.cache import embedding_folder
from dpjax.io.progress import progress_bar
from dpjax.lm.embedding import PrivateCache, checked_strings
from dpjax.lm.hub import Files
from dpjax.lm.tokenizer import Tokenizer

if TYPE_CHECKING:
    from dpjax.lm.decoder import Decoder
    from dpjax.lm.lanes import Lanes

log = logging.getLogger("dpjax")

# The 135M model is much faster, but it needs an opening in the records' very words.
DEFAULT_READER = "HuggingFaceTB/SmolLM2-360M-Instruct"

# A small model that is asked to quote copies rare words faithfully, so that records agree on them.
_BEFORE, _AFTER = 'Text: "', '"\n\nA sentence quoted from the text: "'
_FOREIGN = 8.0  # is taken from the logit of a token that is not in the prompt, and ends no answer
_ENDINGS = (b".", b'."', b'"', b"\n")
_END = re.compile(
    r"""[.!?;]["\n] | [!?;"]\s | \n
    | (?<!\b[A-Z]) (?<!^St) (?<!\b(?:Dr|Mr|Ms)) (?<!\bMrs) \.\s  # but not "Dr. Lee"
    | (?<=\b[A-Z]) \.\s (?=[^a-z])  # "hepatitis B. The", but not "E. coli"
    """,
    re.VERBOSE,
)
_OPENING_TOKENS = 128
_CHARACTERS = 16  # for each token: a text is cut to these first, so a huge one costs nothing
_FORMAT = 2  # of the cache; raise it when the way that a draft is made changes
_LONG_JOB = 256  # records, from which the time is forecast


class Reader:
    """A language model that continues an opening, such as "The diagnosis is", from one record.

    It sees the records in clear, so it runs in this process. Its weights load at first use.

    Args:
        model: The Hugging Face name or the folder of a Llama, Qwen2, Qwen3 or Gemma 3.
        record_tokens: A longer record is cut to this many.
        answer_tokens: An answer ends with its sentence, or after this many.
        memory: The most gigabytes for the model and its work, whatever the number of records.
        cache: Keep drafts beside the embeddings of `lm.embed`, where only you can read them. A
            reading that was killed then resumes, and a sweep reads each record once.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_READER,
        *,
        record_tokens: int = 512,
        answer_tokens: int = 32,
        memory: float = 6.0,
        cache: bool = True,
    ) -> None:
        self._files, self._cache = Files.of(model), cache
        self.record_tokens = count("record_tokens", record_tokens)
        self.answer_tokens = count("answer_tokens", answer_tokens)
        self.memory = positive("memory", memory)
        self._tokenizer = Tokenizer(self._files)
        start = self._tokenizer.frame[:1]
        self._before, self._after = [*start, *self._encode(_BEFORE)], self._encode(_AFTER)
        frame = len(self._before) + len(self._after) + _OPENING_TOKENS
        self._length = frame + self.record_tokens + self.answer_tokens

    @property
    def V(self) -> int:
        """The number of tokens that it can write."""
        return self._tokenizer.ids[-1] + 1

    def load(self) -> None:
        """Load the weights now, and refuse a model, a `memory` or a machine that cannot read."""
        _ = self._lanes

    def drafts(self, texts: Iterable[str], openings: Sequence[str]) -> list[tuple[str, ...]]:
        """Write each record's own answer to each opening. They are not private.

        Args:
            texts: The records.
            openings: The starts of sentences, each of 128 tokens at most.

        Returns:
            For each record, what follows each opening. A blank record's drafts are empty.
        """
        records = list(map(self.shortened, checked_strings(texts)))
        starts = list(map(self.encode_opening, openings))
        cache = PrivateCache(embedding_folder() if self._cache else None)
        found, unread = {"": ("",) * len(openings)}, []
        for text in dict.fromkeys(filter(None, records)):
            stored = [cache.read(self._cache_key(text, opening)) for opening in openings]
            found[text] = tuple(each.decode() for each in stored if each is not None)
            if None in stored:
                unread.append(text)
        for text, drafts in self._read(unread, starts) if unread else ():
            found[text] = drafts
            for opening, draft in zip(openings, drafts, strict=True):
                cache.write(self._cache_key(text, opening), draft.encode())
        return [found[text] for text in records]

    def shortened(self, text: str) -> str:
        """Cut a text to a length that surely holds all that is read of it.

        Args:
            text: A record.

        Returns:
            Its start, with no space around it.
        """
        return text.strip()[: _CHARACTERS * self.record_tokens].encode(errors="replace").decode()

    def encode_opening(self, opening: str) -> list[int]:
        """Check an opening, and turn it into tokens.

        Args:
            opening: The start of a sentence.

        Returns:
            Its tokens.
        """
        if not (isinstance(opening, str) and opening.strip()):
            raise InputError(f"an opening must be the start of a sentence, got {opening!r}")
        if len(tokens := self._encode(opening.strip())) > _OPENING_TOKENS:
            raise InputError(
                f"an opening has {_OPENING_TOKENS} tokens at most, got {len(tokens):,}"
            )
        return tokens

    def _read(
        self, texts: list[str], openings: list[list[int]]
    ) -> Iterable[tuple[str, tuple[str, ...]]]:
        """Yield each text with its drafts, as they are finished."""
        from dpjax.lm.batch import complete  # Flax is slow to import

        prompts = list(map(self._prompt, texts))
        is_long = len(texts) >= _LONG_JOB
        if cut := sum(len(prompt) == self._longest_prompt for prompt in prompts):
            log.warning(
                "%s records fill record_tokens=%s, and are cut there", cut, self.record_tokens
            )
        if is_long:
            minutes = self._seconds_for(prompts, openings) / 60
            log.info(
                "Reading %s records will take about %.0f min.", f"{len(texts):,}", minutes + 0.5
            )

        def choose(i: int, logits: np.ndarray) -> int:
            return int(self._favouring(prompts[i], logits).argmax())

        replies = complete(self._lanes, prompts, openings, self.answer_tokens, self._ends, choose)
        with progress_bar("reading", len(texts), "records", transient=not is_long) as advance:
            for i, tokens in replies:
                yield texts[i], tuple(map(self._answer, tokens))
                advance(1)

    def _seconds_for(self, prompts: list[np.ndarray], openings: list[list[int]]) -> float:
        """Time one pass, and return the time of all if answers take about three passes each."""
        from dpjax.lm.lanes import TILE

        lanes, mean = self._lanes, np.mean([len(prompt) for prompt in prompts])
        tokens, start = np.zeros((lanes.size, TILE), int), time.perf_counter()
        for _ in range(3):
            lanes.logits(lanes.feed(tokens, np.full(lanes.size, mean))[:, 0])
        passes = (mean + sum(map(len, openings))) / TILE + 2 * len(openings)
        return float((time.perf_counter() - start) / 3 * passes * len(prompts) / lanes.size)

    def _favouring(self, prompt: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Return the logits, lowered for every token that the prompt lacks."""
        lowered, kept = logits[: self.V] - _FOREIGN, np.concatenate([prompt, self._endings])
        lowered[kept] = logits[kept]
        return lowered

    def _ends(self, reply: list[int]) -> bool:
        """Say whether the reply has reached the end of its sentence."""
        is_special = reply[-1] in self._tokenizer.special
        return is_special or bool(_END.search(self._tokenizer.decode(reply).lstrip()))

    def _answer(self, reply: list[int]) -> str:
        """Return the reply's first sentence, as one line that a terminal would not obey."""
        sentence = _END.split(self._tokenizer.decode(reply).lstrip() + "\n")[0]
        return "".join(filter(str.isprintable, " ".join(sentence.split()))).lstrip(':," ')

    def _prompt(self, text: str) -> np.ndarray:
        """Return a record in the template. Encoded apart, it cannot spell a special token."""
        record = self._encode(text)[: self.record_tokens]
        return np.array([*self._before, *record, *self._after], np.int32)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).tolist())

    def _cache_key(self, text: str, opening: str) -> str:
        if not self._cache:
            return ""
        content = repr((self._digest, text, opening.strip())).encode()
        return f"{hashlib.sha256(content).hexdigest()}.reading{_FORMAT}"

    @property
    def _longest_prompt(self) -> int:
        return len(self._before) + self.record_tokens + len(self._after)

    @functools.cached_property
    def _digest(self) -> str:
        """A hash of all that a draft depends on, apart from its record and its opening."""
        digest = hashlib.sha256(
            repr((self.record_tokens, self.answer_tokens, self.memory)).encode()
        )
        files = self._files
        for path in (files.path("config.json"), files.path("tokenizer.json"), *files.shards()):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    @functools.cached_property
    def _endings(self) -> np.ndarray:
        pieces = enumerate(self._tokenizer.pieces)
        marks = [i for i, piece in pieces if piece.strip(b" ") in _ENDINGS]
        return np.array([*marks, *self._tokenizer.special], np.int32)

    @functools.cached_property
    def _decoder(self) -> "Decoder":
        from dpjax.lm.decoder import load_decoder

        decoder = load_decoder(self._files.name)
        if decoder.shape.vocabulary < self.V:
            raise InputError(
                f"the tokenizer of {self._files.name} has more tokens than its weights"
            )
        return decoder

    @functools.cached_property
    def _lanes(self) -> "Lanes":
        from dpjax.lm.lanes import Lanes

        return Lanes(self._decoder, self._length, self.memory)


class Panel:
    """Records that are all given the same opening and then the same tokens, for a token rule."""

    def __init__(self, reader: Reader, texts: Iterable[str], opening: str) -> None:
        from dpjax.lm.batch import Together

        records = filter(None, map(reader.shortened, checked_strings(texts)))
        self._reader, self._reply = reader, list[int]()
        self._prompts = [reader._prompt(text) for text in ("", *records)]
        start = reader.encode_opening(opening)
        opened = [[*prompt, *start] for prompt in self._prompts]
        self._together: Together = Together(reader._decoder, opened, reader._length, reader.memory)

    def logits(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each record's logits for the next token, and those of a prompt with no record."""
        (public, *private), reader = self._together.logits, self._reader
        favoured = list(map(reader._favouring, self._prompts[1:], private))
        return np.array(favoured, np.float32).reshape(-1, reader.V), public[: reader.V]

    def write(self, token: int) -> bool:
        """Add a token to the answer, and say whether that is now complete."""
        self._reply.append(token)
        if self._reader._ends(self._reply) or len(self._reply) == self._reader.answer_tokens:
            return True
        self._together.feed(token)
        return False

    @property
    def answer(self) -> str:
        """The text so far."""
        return self._reader._answer(self._reply)
