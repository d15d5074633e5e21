"""Places in a text that hold a value to hide, and finding a value again."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

NAMES = ("person", "organisation", "place", "name")  # the kinds that the tagger finds
KINDS = (
    *NAMES,
    *("address", "postcode", "email", "url", "ip", "username", "phone"),
    *("card", "iban", "id", "secret", "date", "year", "weekday"),
)
# The vowel signs of such scripts as Hebrew, Devanagari and Thai, which \w does not match.
SIGNS = "".join(c for c in map(chr, range(0x590, 0x1A00)) if unicodedata.category(c)[0] == "M")
WORD = re.compile(rf"[^\W_]+(?:[{SIGNS}]+[^\W_]*)*")
BLANK = "\0"  # stands where a value has been found already
_LONGEST_GAP = 6  # characters between the words of one value

Words = tuple[str, ...]


class Span(NamedTuple):
    """Characters `start` to `end` of a text, which hold a value of some kind.

    Attributes:
        start: The first character.
        end: The one after the last.
        kind: Such as "person", "place", "card" or "id".
    """

    start: int
    end: int
    kind: str


def merged(spans: Iterable[Span]) -> list[Span]:
    """Sort the spans and join those that overlap. The longest names the kind, or else the first."""
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        if kept and span.start < kept[-1].end:
            last = kept.pop()
            longer = max(last, span, key=lambda span: span.end - span.start)
            span = Span(last.start, max(last.end, span.end), longer.kind)
        kept.append(span)
    return kept


def spliced(text: str, spans: Sequence[Span], replacements: Sequence[str]) -> str:
    """Return the text with a replacement in each span. The spans are in order, and apart."""
    pieces, done = [], 0
    for span, replacement in zip(spans, replacements, strict=True):
        pieces += [text[done : span.start], replacement]
        done = span.end
    return "".join(pieces) + text[done:]


def blanked(text: str, spans: Sequence[Span]) -> str:
    """Return the text with its spans blanked out, and all else in its place."""
    return spliced(text, spans, [BLANK * (span.end - span.start) for span in spans])


def text_before(text: str, place: int, size: int = 40) -> str:
    """Return the few words that end at a place, in which a cue is looked for."""
    return text[max(place - size, 0) : place]


def words_of(value: str) -> Words:
    """Return a value's words in lower case, which its spellings have in common."""
    return tuple(word.casefold() for word in WORD.findall(value))


def occurrences(text: str, kinds: Mapping[Words, str]) -> Iterator[Span]:
    """Yield each place that has the words of a value in `kinds`, in any case."""
    trie: dict[str | None, Any] = {}
    for words, kind in kinds.items():
        node = trie
        for word in words:
            node = node.setdefault(word, {})
        node[None] = kind
    for first in WORD.finditer(text):
        branch, end = trie.get(first[0].casefold()), first.end()
        while branch:
            if None in branch:
                yield Span(first.start(), end, branch[None])
            following = WORD.search(text, end, end + 256)
            if not following or following.start() > end + _LONGEST_GAP:
                break
            branch, end = branch.get(following[0].casefold()), following.end()
