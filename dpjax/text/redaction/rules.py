"""What a user chooses: the kinds to replace, terms and patterns to hide, and those to keep."""

import dataclasses
import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dpjax.errors import InputError, unknown
from dpjax.io.documents import read_text
from dpjax.text.redaction.spans import KINDS, Span
from dpjax.text.redaction.visible import visible

_KIND = re.compile(r"(?i)([a-z]+):(\s*)(.+)")
_SPELLINGS = {"organization": "organisation"}
_INCLUDED = {"date": ("year", "weekday"), "address": ("postcode",)}
_LETTER = "[0-9A-Za-z\u00c0-\u052f]"  # of the scripts that set their words apart


class Rule(NamedTuple):
    """A term or a regular expression, as written and as compiled."""

    line: str
    pattern: re.Pattern[str]
    kind: str
    is_term: bool


@dataclasses.dataclass(frozen=True)
class Rules:
    """The values to hide beside those that are found, and the values to leave alone."""

    hide: list[Rule] = dataclasses.field(default_factory=list)
    keep: list[Rule] = dataclasses.field(default_factory=list)

    def found(self, text: str) -> Iterator[Span]:
        """Yield the places that a rule hides."""
        for rule in self.hide:
            for match in rule.pattern.finditer(text):
                if match[0].strip():
                    yield Span(*match.span(), rule.kind)

    def keeps(self, value: str) -> bool:
        """Return whether a rule leaves this value alone."""
        return any(rule.pattern.fullmatch(value) for rule in self.keep)


def read_kinds(kinds: str | Iterable[str]) -> frozenset[str]:
    """Return the kinds that a choice such as "person,email", "no-date" or "none" stands for."""
    names = [name.strip() for name in kinds.split(",")] if isinstance(kinds, str) else list(kinds)
    if names in (["none"], []):
        return frozenset()
    chosen, left_out = set[str](), set[str]()
    for name in names:
        kind = str(name).removeprefix("no-")
        kind = _SPELLINGS.get(kind, kind)
        if kind not in KINDS:
            raise unknown("kind", kind, KINDS)
        (left_out if name.startswith("no-") else chosen).update([kind, *_INCLUDED.get(kind, ())])
    return frozenset((chosen or set(KINDS)) - left_out)


def read_rules(terms: Iterable[str | os.PathLike[str]]) -> Rules:
    """Return the rules. Each of `terms` is one, or is a Path to a file with one on each line."""
    if not isinstance(terms, Iterable) or isinstance(terms, (bytes, io.IOBase)):
        raise InputError(f"terms must be a list of terms or Paths, got {type(terms).__name__}")
    rules = Rules()
    for source in terms:
        is_file = isinstance(source, os.PathLike)
        lines = read_text(Path(source)).splitlines() if is_file else [str(source)]
        before = len(rules.hide) + len(rules.keep)
        for number, line in enumerate(map(str.strip, lines), 1):
            if not line or (is_file and re.match(r"#(\s|$)", line)):
                continue
            try:
                rule = _rule(line.removeprefix("!").strip())
            except (re.error, ValueError, OverflowError) as error:
                where = f"{source}, line {number}" if is_file else repr(line)
                raise InputError(f"{where}: {error}") from None
            (rules.keep if line.startswith("!") else rules.hide).append(rule)
        if len(rules.hide) + len(rules.keep) == before:
            raise InputError(f"{source or 'an empty term'} names nothing to protect")
    return rules


def _rule(line: str) -> Rule:
    """Parse a term or a /pattern/, with or without a kind before it."""
    kind = ""
    if labelled := _KIND.fullmatch(line):
        label = _SPELLINGS.get(labelled[1].lower(), labelled[1].lower())
        if label in KINDS:
            kind, line = label, labelled[3]
        elif labelled[2] and labelled[1].islower():
            raise unknown("kind", label, KINDS)
    if form := re.fullmatch(r"/(.+)/(i?)", line):
        return Rule(line, re.compile(form[1], re.IGNORECASE if form[2] else 0), kind or "id", False)
    return Rule(
        line, _term_pattern(line), kind or ("id" if re.search(r"\d", line) else "name"), True
    )


def _term_pattern(term: str) -> re.Pattern[str]:
    """Compile a term to match whole words in any case, with or without a hyphen anywhere."""
    term = visible(term).text
    words = ("-?".join(map(re.escape, re.sub(r"\b-\b", "", word))) for word in term.split())
    left = f"(?<!{_LETTER})" if re.match(_LETTER, term[:1]) else ""
    right = f"(?!{_LETTER})" if re.match(_LETTER, term[-1:]) else ""
    return re.compile(left + r"\s+".join(words) + right, re.IGNORECASE)
