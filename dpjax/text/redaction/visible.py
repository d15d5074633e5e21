"""A text as a person sees it, whatever its line ends, spaces and forms of letters."""

import re
import unicodedata
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dpjax.text.redaction.spans import WORD, Span, text_before
from dpjax.text.redaction.words import in_dictionary

_UNSEEN = (  # control characters, soft hyphens, joiners, and marks of direction
    "\0-\x08\x0e-\x1b\x7f\xad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u206f"
    "\ufe00-\ufe0f\ufeff"
)
_ACCENTS = "\u0300-\u036f\u1160-\u11ff\u1ab0-\u1aff\u1dc0-\u1dff\u3099\u309a\uff9e\uff9f"
_CHARACTER = re.compile(
    rf"\xad[ \t]*[\r\n]\s*|[{_UNSEEN}]|\S[{_UNSEEN}]?[{_ACCENTS}]+|[^\0-\x7f\s]"
)
_PLAIN = str.maketrans("‘’‛ʼ´“”„‐‑‒–−", "'''''\"\"\"-----")
LINE_END = re.compile(r"\r\n|[\n\r\v\f\x85\u2028\u2029]")
_HYPHENATION = re.compile(r"(?<=[^\W\d_])- *(?:\r\n?|\n)(?:>[> ]* )? *(?=([^\W\d_]+))")
# Any space but a single plain one. The marks of a quoted e-mail belong to the line's end.
_GAP = re.compile(r"(?! \S)\s(?:\s|(?<=[\r\n])>[> ]*(?=\s))*")


class Visible(NamedTuple):
    """A normalised copy of a text, with the way back to the original."""

    text: str
    original: str
    starts: Sequence[int]  # in the original, of each character of the copy
    ends: Sequence[int]

    def in_original(self, span: Span) -> Span:
        """Return the span of the original that a span of the copy came from."""
        return Span(self.starts[span.start], self.ends[span.end - 1], span.kind)

    def is_wrap(self, place: int) -> bool:
        """Return whether the copy has a space there for the end of a line."""
        if not 0 <= place < len(self.text) or self.text[place] != " ":
            return False
        return bool(LINE_END.search(self.original, self.starts[place], self.ends[place]))


def visible(text: str) -> Visible:
    """Return the copy in which values are looked for.

    A line's end is a space there. A blank line is a newline, and a gap between columns a tab.
    """
    copy = Visible(text, text, range(len(text)), range(1, len(text) + 1))
    copy = _rewritten(copy, _CHARACTER, _plain_character)
    copy = _rewritten(copy, _HYPHENATION, _plain_hyphen)
    return _rewritten(copy, _GAP, _plain_gap)


def _rewritten(
    copy: Visible, pattern: re.Pattern[str], rewrite: Callable[[re.Match[str]], str]
) -> Visible:
    """Return the copy with each match rewritten. A new character comes from its whole match."""
    pieces, starts, ends, done = [], array("q"), array("q"), 0
    for found in pattern.finditer(copy.text):
        new = rewrite(found)
        kept = found.start()
        pieces += [copy.text[done:kept], new]
        starts.extend([*copy.starts[done:kept], *[copy.starts[found.start()]] * len(new)])
        ends.extend([*copy.ends[done:kept], *[copy.ends[found.end() - 1]] * len(new)])
        done = found.end()
    starts.extend(copy.starts[done:])
    ends.extend(copy.ends[done:])
    return Visible("".join(pieces) + copy.text[done:], copy.original, starts, ends)


def _plain_character(found: re.Match[str]) -> str:
    """Return the usual form of a letter, digit or sign, and nothing for one that is not seen."""
    character = re.sub(rf"[{_UNSEEN}\s]", "", found[0]).translate(_PLAIN)
    if len(character) == 1 and character.isdecimal():
        return str(int(character))
    if len(character) == 1 and unicodedata.category(character) in ("No", "So"):
        return "^"  # a footnote's mark, a power or ™ is no part of the word before it
    return unicodedata.normalize("NFKC", character).translate(_PLAIN)


def _plain_hyphen(found: re.Match[str]) -> str:
    """Return a hyphen at a line's end if it joins two words, and nothing if it splits one."""
    head, tail = WORD.findall(text_before(found.string, found.start()))[-1], found[1]
    are_words = in_dictionary(head) and in_dictionary(tail) and not in_dictionary(head + tail)
    is_syllable = head.isalpha() and not re.fullmatch(r"[b-df-hj-np-tv-xz]+", head)  # sk- is none
    return "" if is_syllable and tail.islower() and not are_words else "-"


def _plain_gap(found: re.Match[str]) -> str:
    """Return what a run of spaces means: a space, a tab, a newline, or a word that goes on."""
    lines = len(LINE_END.findall(found[0]))
    if lines > 1:
        return "\n"
    if not lines:
        return "\t" if "\t" in found[0] or len(found[0]) > 3 else " "
    before = text_before(found.string, found.start())
    after = found.string[found.end() : found.end() + 40]
    goes_on = re.search(r"[^\s-][-@]\Z|\S/\Z", before) or re.match(r"@[\w-]+\.\w", after)
    return "" if goes_on else " "
