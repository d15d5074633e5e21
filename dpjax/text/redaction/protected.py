"""A document and its question with stand-ins, and noise over the rest."""

import dataclasses
import functools
import hashlib
import logging
import os
import random
import re
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from dpjax.errors import InputError
from dpjax.text.redaction.finding import detect, everywhere
from dpjax.text.redaction.names import TAGGER
from dpjax.text.redaction.rules import Rules, read_rules
from dpjax.text.redaction.spans import Span
from dpjax.text.redaction.stand_ins import draw_stand_ins, spliced, turned_back
from dpjax.text.release import Release
from dpjax.text.restoration import restore
from dpjax.text.vocabulary import Vocabulary, printable, spell

log = logging.getLogger("dpjax")

_CONDITION = " outside the replaced spans, given those spans"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Protected:
    """What `protect` returns. Only `text`, `question` and what `cover` gives may be sent.

    Attributes:
        document: The clean text.
        spans: The places in it that are replaced, in order.
        stand_ins: One for each span.
        question: The question with the same stand-ins.
        table: From each stand-in to its value. It is as private as the document.
    """

    document: str
    spans: list[Span]
    stand_ins: list[str]
    question: str
    table: dict[str, str]

    @property
    def text(self) -> str:
        """The document with its stand-ins, and no noise."""
        return spliced(self.document, self.spans, self.stand_ins)

    def cover(self, release: Release) -> Release:
        """Put the stand-ins into a noisy copy of the document. They get no noise themselves.

        Args:
            release: From `sanitize` on the clean document.

        Returns:
            The release to send. Its guarantee is for the text outside the spans, and is
            conditional on them, since finding them read the clean text.
        """
        clean, places = self._encoded(release.vocabulary)
        if clean.shape != release.tokens.shape:
            raise InputError("the release was made from another document")
        tokens = _placed(places, release.tokens)
        promise = release.guarantee
        promise = promise and dataclasses.replace(promise, unit=promise.unit + _CONDITION)
        return dataclasses.replace(release, tokens=tokens, guarantee=promise)

    def restore(self, answer: str, covered: Release | None = None) -> str:
        """Turn an answer's stand-ins back into their values. The result is not private.

        Args:
            answer: A reader's.
            covered: What `cover` gave, if that was read. Its noise is then undone first.

        Returns:
            The answer with the real values.
        """
        if covered is not None:
            clean, places = self._encoded(covered.vocabulary)
            answer = restore(answer, covered, _placed(places, clean))
        made_up = {word for made in self.table for word in re.findall(r"\d{3,}", made)}
        real = set(re.findall(r"\d{3,}", self.document))
        answer = turned_back(answer, self.table)
        if (made_up - real).intersection(re.findall(r"\d{3,}", answer)):
            log.warning("the answer has a part of a stand-in, which is made up and no real value")
        return answer

    def _encoded(self, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
        """The clean tokens and their `origins`, which `cover` and every `restore` share."""
        if vocabulary not in self._encodings:
            clean = vocabulary.encode(self.document)
            self._encodings[vocabulary] = clean, origins(self, vocabulary, clean)
        return self._encodings[vocabulary]

    @functools.cached_property
    def _encodings(self) -> dict[Vocabulary, tuple[np.ndarray, np.ndarray]]:
        return {}


def origins(hidden: Protected, vocabulary: Vocabulary, clean: np.ndarray) -> np.ndarray:
    """For each token that is sent: its place in the clean text, or ~token for a stand-in's."""
    ranges, pieces, done = token_ranges(vocabulary, clean, hidden.document, hidden.spans), [], 0
    for (first, stop, space), made in zip(ranges, hidden.stand_ins, strict=True):
        pieces += [np.arange(done, first), ~vocabulary.encode(" " * space + made)]
        done = max(done, stop)
    return np.concatenate([*pieces, np.arange(done, len(clean))])


def _placed(places: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    return np.where(places < 0, ~places, tokens[np.maximum(places, 0)]).astype(np.int32)


def protect(
    key: jax.Array,
    document: str,
    question: str = "",
    *,
    terms: Iterable[str | os.PathLike[str]] = (),
    tagger: str | None = TAGGER,
    progress: Callable[[int], None] = lambda _: None,
) -> Protected:
    """Replace names, places, dates, addresses and numbers by made-up ones of the same kind.

    A replaced value is hidden, but for its kind and where it recurs. What is not found is sent as
    it is, so look at `spans` first.

    Args:
        key: For the stand-ins, which depend on no value.
        document: The clean text.
        question: One about it. A value in either is replaced in both.
        terms: Your own rules: "Falcon", "person: Ann Lee", "/regex/", or "!Paris" to leave that
            alone. A `Path` is a file of them.
        tagger: The model that finds names. With None, only `terms` are replaced.
        progress: Called with the characters read since its last call.

    Returns:
        The texts to send, and the way back.

    Examples:
        >>> from dpjax import privacy, text
        >>> memo = "Ann Lee signed. Lee is paid."
        >>> hidden = text.protect(privacy.fresh_key(), memo, terms=["person: Ann Lee"], tagger=None)
        >>> "Lee" in hidden.text, hidden.restore(hidden.text)
        (False, 'Ann Lee signed. Lee is paid.')
    """
    if not isinstance(document, str) or not isinstance(question, str):
        raise InputError("the document and the question must be text")
    if isinstance(terms, (str, os.PathLike)):
        terms = [terms]
    rules = read_rules(terms)
    if tagger is None and not rules.hide:
        raise InputError("nothing would be replaced; give terms to hide, or a tagger")
    texts = [document, question]
    for line in rules.unused(texts):
        log.warning("the rule %r matches nothing here as it is written", line)
    detected = detect(texts, tagger, progress) if tagger else [[], []]
    return protect_found(key, texts, detected, rules, tagger)


def protect_found(
    key: jax.Array,
    texts: Sequence[str],
    detected: Sequence[list[Span]],
    rules: Rules,
    tagger: str | None,
) -> Protected:
    spans = everywhere(texts, detected, rules, tagger)
    # Hashed, so that the stand-ins say nothing of a key that also made noise.
    seed = hashlib.sha256(b"stand-ins" + np.asarray(jax.random.key_data(key)).tobytes()).digest()
    chosen, table = draw_stand_ins(random.Random(seed), texts, spans)
    return Protected(texts[0], spans[0], chosen[0], spliced(texts[1], spans[1], chosen[1]), table)


def token_ranges(
    vocabulary: Vocabulary, tokens: np.ndarray, document: str, spans: Sequence[Span]
) -> list[tuple[int, int, bool]]:
    """For each span: every token that touches it, and whether a space comes before it."""
    text, starts = spell(vocabulary, tokens)
    if len(text) - len(document) not in (0, 1) or not text.endswith(printable(document)):
        raise InputError(
            f"{vocabulary.name} changes this text as it encodes it; use other embeddings"
        )
    places = np.array([span[:2] for span in spans], int).reshape(-1, 2) + len(text) - len(document)
    # A character's later bytes start where it ends, and go with it.
    stops = np.searchsorted(starts, starts[np.searchsorted(starts, places[:, 1])], "right") - 1
    # A space before it goes with it, whether or not the value's first token holds that space.
    spaces = [start > 0 and text[start - 1] == " " for start in places[:, 0].tolist()]
    firsts = np.searchsorted(starts, places[:, 0] - spaces, "right") - 1
    return list(zip(firsts.tolist(), stops.tolist(), spaces, strict=True))
