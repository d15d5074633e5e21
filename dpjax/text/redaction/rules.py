"""A user's own terms and patterns, and those to leave alone."""

import dataclasses
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dpjax.errors import InputError, unknown
from dpjax.io.documents import read_text
from dpjax.text.redaction.spans import KINDS, Span

_KIND = re.compile(r"(?i)([a-z]+):(\s*)(.+)")
_OTHER_NAMES = {"organization": "organisation"}
_EDGE = "[0-9A-Za-z\u00c0-\u052f]"  # scripts that set their words apart


@dataclasses.dataclass(frozen=True)
class Rules:
    hide: list[tuple[re.Pattern[str], str]]  # each with its kind
    keep: list[re.Pattern[str]]
    terms: dict[str, str] = dataclasses.field(default_factory=dict)  # the plain ones' kinds
    lines: list[str] = dataclasses.field(default_factory=list)  # of `hide`, as written

    def found(self, text: str) -> Iterator[Span]:
        for pattern, kind in self.hide:
            yield from (
                Span(*each.span(), kind) for each in pattern.finditer(text) if each[0].strip()
            )

    def unused(self, texts: Sequence[str]) -> list[str]:
        pairs = zip(self.lines, self.hide, strict=True)
        return [line for line, (pattern, _) in pairs if not any(map(pattern.search, texts))]

    def unless_kept(self, text: str, spans: Iterable[Span]) -> list[Span]:
        return [s for s in spans if not any(p.fullmatch(text[s.start : s.end]) for p in self.keep)]


def read_rules(terms: Iterable[str | os.PathLike[str]]) -> Rules:
    """Each is one rule, or a Path to a file with a rule on each line."""
    rules = Rules([], [])
    for each in terms:
        is_file = isinstance(each, os.PathLike)
        lines = read_text(Path(each)).splitlines() if is_file else [str(each)]
        before = len(rules.hide) + len(rules.keep)
        for number, line in enumerate(map(str.strip, lines), 1):
            try:
                if line and not (is_file and re.match(r"#(\s|$)", line)):
                    _add(rules, line)
            except (re.error, ValueError, OverflowError) as error:
                where = f"{each}, line {number}" if is_file else repr(line)
                raise InputError(f"{where}: {error}") from None
        if len(rules.hide) + len(rules.keep) == before:
            raise InputError(f"{each or 'an empty term'} names nothing to protect")
    return rules


def _add(rules: Rules, line: str) -> None:
    kept, kind = line.startswith("!"), ""
    line = line.removeprefix("!").strip()
    if found := _KIND.fullmatch(line):
        named = _OTHER_NAMES.get(found[1].lower(), found[1].lower())
        if named in KINDS:
            kind, line = named, found[3]
        elif found[2] and found[1].islower():
            raise unknown("kind", named, KINDS)
    if form := re.fullmatch(r"/(.+)/(i?)", line):
        pattern, kind = re.compile(form[1], re.IGNORECASE if form[2] else 0), kind or "id"
    else:
        pattern, kind = _term(line), kind or ("id" if re.search(r"\d", line) else "name")
        rules.terms.update({} if kept else {line: kind})
    if kept:
        rules.keep.append(pattern)
    else:
        rules.hide.append((pattern, kind))
        rules.lines.append(line)


def _term(term: str) -> re.Pattern[str]:
    """Whole words, in any case, with any spaces between them and accents in either form."""
    forms = dict.fromkeys(unicodedata.normalize(form, term) for form in ("NFC", "NFD"))
    body = "|".join(r"\s+".join(map(_breakable, form.split())) for form in forms)
    left, right = (bool(re.match(_EDGE, each)) for each in (term[:1], term[-1:]))
    return re.compile(
        f"(?<!{_EDGE})" * left + f"(?:{body})" + f"(?!{_EDGE})" * right, re.IGNORECASE
    )


def _breakable(word: str) -> str:
    """A line may end inside it, with a hyphen. A hyphen of its own may then have been dropped."""
    parts = ["(?:-\n)?".join(map(re.escape, part)) for part in re.split(r"(?<=\w)-(?=\w)", word)]
    return "(?:-\n?)?".join(parts)
