"""A document and its question with stand-ins, and noise over the rest."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import logging
import os
import random
import re
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from dpjax.errors import InputError
from dpjax.lm.heads import Headed, load_headed
from dpjax.text.redaction.finding import detect, everywhere, suspicious_words
from dpjax.text.redaction.names import TAGGER, check_script
from dpjax.text.redaction.rules import Rules, read_kinds, read_rules
from dpjax.text.redaction.spans import KINDS, NAMES, Span, blanked, spliced
from dpjax.text.redaction.stand_ins import StandIns
from dpjax.text.redaction.visible import Visible, visible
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
        table: From each stand-in to its value as it is first written. It is as private as the
            document.
        suspicious: The words that are not replaced and yet look like names or codes.
        _drawn: The way back from each part of a stand-in, which `restore` uses.
    """

    document: str
    spans: list[Span]
    stand_ins: list[str]
    question: str
    table: dict[str, str]
    suspicious: list[str]
    _drawn: StandIns

    @functools.cached_property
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

        A quotation from `text` gives that part of the document, exactly as it is written.

        Args:
            answer: A reader's.
            covered: What `cover` gave, if that was read. Its noise is then undone first.

        Returns:
            The answer with the real values.
        """
        if not isinstance(answer, str):
            raise InputError(f"the answer must be text, got {type(answer).__name__}")
        if covered is not None:
            clean, places = self._encoded(covered.vocabulary)
            if answer == covered.text:  # all of it, whose outer spaces `restore` would strip
                return self.document
            answer = restore(answer, covered, _placed(places, clean))
        if (quotation := self._quotation(answer)) is not None:
            return quotation
        answer = self._drawn.turned_back(answer, blanked(self.document, self.spans))
        made_up = set(re.findall(r"\d{3,}", " ".join(self.table)))
        real = set(re.findall(r"\d{3,}", " ".join([self.document, *self.table.values()])))
        if (made_up - real).intersection(re.findall(r"\d{3,}", answer)):
            log.warning("the answer has a part of a stand-in, which is made up and no real value")
        return answer

    def _quotation(self, answer: str) -> str | None:
        """Return the part of the document that an answer quotes, if it clearly quotes one."""
        meanings = []
        start = self.text.find(answer) if answer else -1
        while start >= 0:
            edges = start, start + len(answer)
            if not any(
                re.fullmatch(r"\w\w", self.text[edge - 1 : edge + 1]) for edge in edges if edge
            ):
                first, stop = map(self._in_document, edges)
                if first is None or stop is None:  # here it has only a part of a stand-in
                    return None
                meanings.append(self.document[first:stop])
            start = self.text.find(answer, start + 1)
        is_in_doubt = answer in meanings and len(set(meanings)) > 1
        return meanings[0] if meanings and not is_in_doubt else None

    def _in_document(self, place: int) -> int | None:
        """Return the document's place for one in `text`, or None inside a stand-in."""
        before = bisect.bisect_left(self._starts, place) - 1
        if before < 0:
            return place
        past = place - self._starts[before] - len(self.stand_ins[before])
        return self.spans[before].end + past if past >= 0 else None

    @functools.cached_property
    def _starts(self) -> list[int]:
        """Where each stand-in starts in `text`."""
        pairs = zip(self.spans, self.stand_ins, strict=True)
        shifts = itertools.accumulate(
            (len(made) - (s.end - s.start) for s, made in pairs), initial=0
        )
        return [span.start + shift for span, shift in zip(self.spans, shifts, strict=False)]

    def _encoded(self, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
        """Return the clean tokens and their `origins`, which are worked out once."""
        if vocabulary not in self._encodings:
            clean = vocabulary.encode(self.document)
            self._encodings[vocabulary] = clean, origins(self, vocabulary, clean)
        return self._encodings[vocabulary]

    @functools.cached_property
    def _encodings(self) -> dict[Vocabulary, tuple[np.ndarray, np.ndarray]]:
        return {}


def origins(hidden: Protected, vocabulary: Vocabulary, clean: np.ndarray) -> np.ndarray:
    """Return each sent token's place in the clean text, or ~token for a stand-in's."""
    ranges, pieces, done = token_ranges(vocabulary, clean, hidden.document, hidden.spans), [], 0
    for (first, stop, space), made in zip(ranges, hidden.stand_ins, strict=True):
        pieces += [np.arange(done, first), ~vocabulary.encode(" " * space + made)]
        done = max(done, stop)
    return np.concatenate([*pieces, np.arange(done, len(clean))])


def _placed(places: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Return the tokens that `origins` describes, with `tokens` outside the stand-ins."""
    return np.where(places < 0, ~places, tokens[np.maximum(places, 0)]).astype(np.int32)


def protect(
    key: jax.Array,
    document: str,
    question: str = "",
    *,
    terms: Iterable[str | os.PathLike[str]] = (),
    kinds: str | Iterable[str] | None = None,
    tagger: str | None = TAGGER,
    progress: Callable[[int], None] = lambda _: None,
) -> Protected:
    """Replace names, dates, addresses, numbers and secrets by made-up ones of the same kind.

    A replaced value is hidden, but for its kind, its parts, and where they recur. What is not
    found is sent as it is, so look at `spans` and `suspicious` first.

    Args:
        key: What the stand-ins are drawn from.
        document: The clean text.
        question: One about it. A value in either is replaced in both.
        terms: Your own rules: "Falcon", "person: Ann Lee", "/regex/", or "!Paris" to leave that
            alone. A `Path` is a file of them.
        kinds: Those to look for, such as "person,email", or "no-date" for all others. By default,
            all of them. `terms` are replaced whatever their kind.
        tagger: The model that finds names. With None and no `kinds`, only `terms` are replaced.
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
    if kinds is None:
        kinds = KINDS if tagger else ()
    chosen = read_kinds(kinds)
    finds_names = not chosen.isdisjoint(NAMES)
    if not chosen and not rules.hide:
        raise InputError("nothing would be replaced; give terms to hide, or kinds to look for")
    if finds_names and not tagger:
        raise InputError(f"only a tagger finds these kinds: {', '.join(NAMES)}")
    copies = [visible(document), visible(question)]
    if finds_names and tagger == TAGGER:
        check_script(copies[0].text, "the document")
        check_script(copies[1].text, "the question")
    texts = [document, question, *(copy.text for copy in copies)]
    for rule in rules.hide:
        if not any(map(rule.pattern.search, texts)):
            log.warning("the rule %r matches nothing here as it is written", rule.line)
    model = load_headed(str(tagger), "classifier") if finds_names else None
    return protect_found(key, copies, detect(copies, chosen, model, progress), rules, model)


def protect_found(
    key: jax.Array,
    copies: Sequence[Visible],
    detected: Sequence[list[Span]],
    rules: Rules,
    tagger: Headed | None,
) -> Protected:
    """Return a document and its question with stand-ins, given what `detect` found in them."""
    texts, spans = [copy.original for copy in copies], everywhere(copies, detected, rules, tagger)
    written = [
        (text[start:end], kind)
        for text, own in zip(texts, spans, strict=True)
        for start, end, kind in own
    ]
    values = [(visible(value).text, kind) for value, kind in written]
    # Hashed, so that the stand-ins say nothing of a key that also made noise.
    seed = hashlib.sha256(b"stand-ins" + np.asarray(jax.random.key_data(key)).tobytes()).digest()
    drawn = StandIns(random.Random(seed), values)
    made = [drawn.of(value, kind) for value, kind in values]
    table: dict[str, str] = {}
    for stand_in, (value, _) in zip(made, written, strict=True):
        table.setdefault(stand_in, value)
    left = dict.fromkeys(itertools.chain(*map(suspicious_words, texts, spans)))
    size = len(spans[0])
    question = spliced(texts[1], spans[1], made[size:])
    return Protected(texts[0], spans[0], made[:size], question, table, list(left), drawn)


def token_ranges(
    vocabulary: Vocabulary, tokens: np.ndarray, document: str, spans: Sequence[Span]
) -> list[tuple[int, int, bool]]:
    """Return the range of tokens that touch each span, and whether a space comes before it."""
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
