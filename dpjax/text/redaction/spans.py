"""Places in a text that hold a value to hide, and finding a value again."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

# Where two spans overlap, the kind that comes first here names their union.
KINDS = (
    *("email", "url", "iban", "card", "ip", "date", "address", "phone", "id", "year", "weekday"),
    *("person", "organisation", "place", "name"),
)
NAMES = KINDS[-4:]
WORD = re.compile(r"(?:[^\W_]|[\u0300-\u036f])+")
_GAP, _MOST_WORDS = 6, 24  # characters between the words of one value, and its words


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
    """In order, with those that overlap made one. The longer one's kind wins."""
    kept: list[Span] = []
    for span in sorted(spans):
        if kept and span.start < kept[-1].end:
            last = kept.pop()
            kind = max(last, span, key=lambda s: (s.end - s.start, -KINDS.index(s.kind))).kind
            span = Span(last.start, max(last.end, span.end), kind)
        kept.append(span)
    return kept


def words_of(value: str) -> tuple[str, ...]:
    """What two spellings of one value have in common."""
    return tuple(map(_folded, WORD.findall(value)))


def _folded(word: str) -> str:
    return unicodedata.normalize("NFC", word).casefold()


def recurrences(text: str, values: dict[tuple[str, ...], str]) -> Iterator[Span]:
    """Each place that has a value's words, in any case. `values` gives their kinds."""
    trie: Any = {}
    for words, kind in values.items():
        node = trie
        for word in words[:_MOST_WORDS]:
            node = node.setdefault(word, {})
        node[None] = kind
    for first in WORD.finditer(text):
        node, end = trie.get(_folded(first[0])), first.end()
        while node:
            if None in node:
                yield Span(first.start(), end, node[None])
            following = WORD.search(text, end, end + 256)
            if not following or following.start() > end + _GAP:
                break
            node, end = node.get(_folded(following[0])), following.end()
