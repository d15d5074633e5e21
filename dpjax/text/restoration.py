"""Bringing clean text back into an answer. The result is not private."""

import dataclasses
import re
from collections.abc import Iterator

import numpy as np
from jax.typing import ArrayLike

from dpjax.errors import InputError, check_type
from dpjax.privacy.arrays import Sizes
from dpjax.text.release import Release
from dpjax.text.scores import normalise
from dpjax.text.vocabulary import Spelling, spell

_UNITS = re.compile(r"[A-Za-z0-9]+|\S")  # a span never starts or ends inside a word or a number
_INSIDE = re.compile(r"[A-Za-z]{2}|[0-9]{2}")
_SPACES = str.maketrans("\n\t", "  ")  # a reader may have joined lines


def restore(answer: str, release: Release, document: str | ArrayLike) -> str:
    """Bring clean text back into a noisy answer. The result is not private.

    Spans of the answer that occur in the noisy text are replaced by the clean text at those places.
    The longest spans go first. One is replaced only if all its occurrences hide the same text. A
    plain yes or no is left as it is. See `sanitize` for an example.

    Args:
        answer: From `read`.
        release: The release that was read.
        document: The text that was sanitized, or its tokens, (length,).

    Returns:
        The answer with those spans replaced. Keep it on the trusted side.

    Raises:
        InputError: If the document and the release differ in length.
    """
    check_type("release", release, Release, "text.sanitize or text.load")
    tokens = release.vocabulary.encode(document) if isinstance(document, str) else document
    clean = np.asarray(Sizes().check("document", tokens, "length", allow_empty=True))
    if clean.shape != release.tokens.shape:
        raise InputError(
            f"the release has {len(release.tokens):,} tokens and the document {clean.size:,}, "
            "so it was made from another"
        )
    # A yes or a no is the reader's own word, and no copy.
    unchanged = (clean == release.tokens).all() and "\ufffd" not in answer
    if unchanged or normalise(answer) in ("yes", "no"):
        return answer
    noisy = release.spelling._replace(text=release.text.translate(_SPACES))
    alignment = _Alignment(noisy, spell(release.vocabulary, clean, "\r\f\v"))
    flat = answer.translate(_SPACES)
    units = [unit.span() for unit in _UNITS.finditer(flat)]

    def span(first: int, stop: int) -> slice:
        return slice(units[first][0], units[stop - 1][1])

    # For each unit that may still start a span, the unit at which that span would stop.
    reach = dict(enumerate(_longest_matches(flat, units, noisy.text)))
    replaced = {}
    while reach := {first: stop for first, stop in reach.items() if stop > first}:
        first = max(reach, key=lambda i: units[reach[i] - 1][1] - units[i][0])
        stop = reach.pop(first)
        if (hidden := alignment.clean_text_of(flat[span(first, stop)])) is not None:
            replaced[first] = span(first, stop), hidden
            reach = {
                i: min(end, first) if i < first else end
                for i, end in reach.items()
                if not first <= i < stop
            }
    for _, (where, hidden) in sorted(replaced.items(), reverse=True):
        answer = answer[: where.start] + hidden + answer[where.stop :]
    return answer


def _longest_matches(answer: str, units: list[tuple[int, int]], text: str) -> Iterator[int]:
    """Yield, for each unit of the answer, the end of the longest run from it that the text has."""
    stop = 0
    for first, (start, _) in enumerate(units):
        stop, step = max(stop, first), len(units) if not first else 1
        while step:  # a search reads the whole text, so the steps double and halve
            longer = min(stop + step, len(units))
            if longer > stop and answer[start : units[longer - 1][1]] in text:
                stop, step = longer, 2 * step
            else:
                step //= 2
        yield stop


@dataclasses.dataclass(frozen=True)
class _Alignment:
    """The noisy and the clean text, which correspond token by token."""

    noisy: Spelling
    clean: Spelling

    def clean_text_of(self, span: str) -> str | None:
        """Return the clean text behind a noisy span, or None unless all its occurrences agree."""
        found: set[str] = set()
        at = self.noisy.text.find(span)
        while at >= 0 and len(found) < 2:
            edges = (self.noisy.text[max(i - 1, 0) : i + 1] for i in (at, at + len(span)))
            if not any(map(_INSIDE.fullmatch, edges)):
                found.add(self._clean_between(at, at + len(span)))
            at = self.noisy.text.find(span, at + 1)
        return found.pop() if len(found) == 1 else None

    def _clean_between(self, start: int, end: int) -> str:
        """Return the clean text behind a range of the noisy one.

        A token that the range covers in part counts whole only if just space is left over.
        """
        (text, starts), (clean, places) = self.noisy, self.clean
        first, last = np.searchsorted(starts, [start, end - 1], "right") - 1
        # The last character's remaining bytes may be tokens of their own.
        last = max(last, np.searchsorted(starts, end, "right") - 2)
        head = tail = ""
        if text[starts[first] : start].strip():
            head, first = text[start : min(end, starts[first + 1])], first + 1
        if first <= last and text[end : starts[last + 1]].strip():
            tail, last = text[max(start, starts[last]) : end], last - 1
        return (head + clean[places[first] : places[last + 1]] + tail).strip()
