"""The table from values to stand-ins, and the way back."""

import itertools
import random
import re
from collections.abc import Mapping, Sequence

from dpjax.text.redaction.invented import BODIES, invent
from dpjax.text.redaction.spans import NAMES, WORD, Span, recurrences, words_of


def draw_stand_ins(
    rng: random.Random, texts: Sequence[str], spans: Sequence[list[Span]]
) -> tuple[list[list[str]], dict[str, str]]:
    """Each span's stand-in, and each stand-in's value as it is first spelt.

    A draw depends on the kinds and on which spans are one value, and on no text. A word that
    stands alone and is part of a person's name gets a part of that stand-in.
    """
    taken: set[str] = set()
    known: dict[str, str] = {}  # by a value's letters and digits
    table: dict[str, str] = {}
    chosen: list[list[str]] = []
    for text, own in zip(texts, spans, strict=True):
        values = [(text[start:end], kind) for start, end, kind in own]
        parts = {_identity(part) for value, kind in values for part in _parts(value, kind)}
        for value, kind in sorted(values, key=lambda each: _identity(each[0]) in parts):
            if _identity(value) not in known:
                known[_identity(value)] = made = _unused(kind, rng, taken)
                for part, short in zip(_parts(value, kind), made.split(), strict=False):
                    known.setdefault(_identity(part), short)
            table.setdefault(known[_identity(value)], value)
        chosen.append([known[_identity(value)] for value, _ in values])
    return chosen, table


def spliced(text: str, spans: Sequence[Span], replacements: Sequence[str]) -> str:
    ends = [0, *(span.end for span in spans)]
    pieces = (
        text[end : s.start] + new for end, s, new in zip(ends, spans, replacements, strict=False)
    )
    return "".join(pieces) + text[ends[-1] :]


def turned_back(answer: str, table: Mapping[str, str]) -> str:
    """In one pass. A made-up word, or a date's year, that is quoted alone gives its whole value."""
    values: dict[tuple[str, ...], str] = {}
    for spelling in (_loosely, lambda made: [words_of(made)]):
        values |= {words: value for made, value in table.items() for words in spelling(made)}
    found = recurrences(answer, dict.fromkeys(values, "id"))
    spans: list[Span] = []
    for span in sorted(found, key=lambda span: (span.start, -span.end)):
        spans += [span] if not spans or span.start >= spans[-1].end else []
    # A stand-in's plus sign is no part of its words.
    wide = [s._replace(start=s.start - (answer[s.start - 1 : s.start + 2] == "+1 ")) for s in spans]
    return spliced(answer, wide, [values[words_of(answer[s.start : s.end])] for s in spans])


def _loosely(stand_in: str) -> list[tuple[str, ...]]:
    """How a reader may shorten it, or write it another way."""
    words = words_of(stand_in)
    forms: list[tuple[str, ...]] = [
        ("".join(words),),
        *((word.casefold(),) for word in _made_up(stand_in)),
    ]
    if re.fullmatch(r"\w+ \d+, \d+", stand_in):
        month, day, year = words
        for each in (day, *(day + ending for ending in ("st", "nd", "rd", "th"))):
            forms += [
                (*pair, *end) for pair in ((month, each), (each, month)) for end in ((), (year,))
            ]
        forms += [(month, year), (year,)]
    elif len(words) in (2, 3):
        forms += [words[1:], words[::-1]] if len(words) == 3 else [words[::-1]]
    return forms


def _identity(value: str) -> str:
    """Separators do not count, but in a short number: 1/12 is not 11/2."""
    words = words_of(value)
    is_long = sum(map(len, words)) > 8 and not re.fullmatch(r"[\d/.-]{,10}|[\d.]+", value)
    return ("" if is_long or value.isdigit() else " ").join(words) or value


def _parts(value: str, kind: str) -> list[str]:
    """A person's first and last names, or an organisation's last word."""
    words = WORD.findall(value)
    if len(words) < 2 or kind not in NAMES[:2]:
        return []
    return [words[0], words[-1]] if kind == "person" else words[-1:]


def _made_up(stand_in: str) -> list[str]:
    """Its capitalised words that no language has."""
    words = stand_in.split()
    if len(words) == 2:
        return [word for word in words if word not in BODIES]
    return words[1:2] if len(words) == 3 and words[1].isalpha() else []


def _unused(kind: str, rng: random.Random, taken: set[str]) -> str:
    """One that no other stand-in has."""
    for crowding in itertools.count():
        made = invent(kind, rng, crowding)
        if taken.isdisjoint(
            marks := {
                *words_of(made)[2:3] * (kind == "date"),
                _identity(made),
                *map(str.casefold, _made_up(made)),
            }
        ):
            break
    taken |= marks
    return made
