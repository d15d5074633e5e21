"""All that is to be hidden in a document and its question, and what may have been missed."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence

from dpjax.lm.heads import Headed
from dpjax.text.redaction import words
from dpjax.text.redaction.names import find_names, is_often_a_name, is_ordinary
from dpjax.text.redaction.patterns import MONTHS, find_patterns, is_quantity
from dpjax.text.redaction.rules import Rules
from dpjax.text.redaction.spans import (
    BLANK,
    NAMES,
    SIGNS,
    WORD,
    Span,
    Words,
    blanked,
    merged,
    occurrences,
    text_before,
    words_of,
)
from dpjax.text.redaction.visible import Visible, visible

_NO_NAMES = words.SMALL_WORDS | words.ROLES | words.GENERIC | words.PARTICLES
_UNBLANKED = re.compile(rf"[^\W_](?:[^{BLANK}]*[^\W_])?[{SIGNS}]*")
_HOUSE_BEFORE = re.compile(r"(?<![\w.,:/$£€-])(?:\d{1,6}(?:[A-Za-z]|-\d{1,4})?,? ){1,2}\Z")
_HOUSE_AFTER = re.compile(r"(?: [a-zà-ž]{1,12}\.?){0,2}? \d{1,4}[A-Za-z]?\b(?![%/:-]|[.,]\d)")
_NEXT_IN_ADDRESS = re.compile(r"\.?[\s,()]{1,4}([^\W_]+(?:-[^\W_]+)?)")


def detect(
    copies: Sequence[Visible],
    kinds: Collection[str],
    tagger: Headed | None,
    progress: Callable[[int], None] = lambda _: None,
) -> list[list[Span]]:
    """Return the values of those kinds in each visible copy on its own."""
    texts = [copy.text for copy in copies]
    named = find_names(texts, tagger, progress) if tagger else [[] for _ in texts]
    found = []
    for copy, names in zip(copies, named, strict=True):
        formed = [span for span in find_patterns(copy.text) if span.kind in kinds]
        spans = _with_names(copy.text, formed, names)
        if "address" in kinds:
            spans = _with_whole_addresses(copy.text, spans, tagger)
        spans = _across_lines(copy, [span for span in spans if span.kind in kinds])
        found.append(spans)
    return found


def everywhere(
    copies: Sequence[Visible], detected: Sequence[list[Span]], rules: Rules, tagger: Headed | None
) -> list[list[Span]]:
    """Return the spans to replace in each original: a value that one text has is hidden in all."""
    found = []
    kinds: dict[Words, str] = {}
    for rule in rules.hide:
        if rule.is_term:
            kinds |= _spellings(visible(rule.line).text, rule.kind, tagger)
    for copy, spans in zip(copies, detected, strict=True):
        own = [span for span in spans if not rules.keeps(copy.text[span.start : span.end])]
        found.append([*rules.found(copy.text), *own])
        for start, end, kind in found[-1]:
            for spelling, its_kind in _spellings(copy.text[start:end], kind, tagger).items():
                kinds.setdefault(spelling, its_kind)
    replaced = []
    for copy, spans in zip(copies, found, strict=True):
        again = [
            span
            for span in _recurrences(copy.text, kinds, tagger)
            if not rules.keeps(copy.text[span.start : span.end])
        ]
        # A user's pattern may speak of lines, which only the original has.
        as_written = rules.found(copy.original)
        replaced.append(merged([*as_written, *map(copy.in_original, [*spans, *again])]))
    return replaced


def suspicious_words(text: str, spans: Sequence[Span]) -> list[str]:
    """Return the words outside the spans that look like names or codes, each once."""
    left = visible(blanked(text, spans).replace(BLANK, "|")).text
    found = []
    for match in re.finditer(r"[^\W_]+(?:[-_./@&][^\W_]+)*", left):
        word, parts = match[0], WORD.findall(match[0])
        if re.search(r"\d", word):
            is_number = re.fullmatch(r"[\d./-]+(?:[a-z]{1,2}|[a-z-]*-[a-z]+)?", word)
            is_long = re.search(r"\d{4}", word) and not is_quantity(left, *match.span())
            is_odd = bool(is_long) if is_number else len(word) > 3
        else:
            in_sentence = re.search(r"[\w,|] \Z|\w\\\Z", text_before(left, match.start()))
            is_label = left.startswith(":", match.end())
            is_capital = len(word) > 1 and word[0].isupper() and bool(in_sentence) and not is_label
            is_unknown = any(len(part) > 2 and not words.in_dictionary(part) for part in parts)
            is_contraction = left.startswith("'t", match.end())
            is_odd = (is_capital or is_unknown) and not is_contraction
        if is_odd and word.lower() not in _NO_NAMES and not words.is_medical(word):
            found.append(word)
    return list(dict.fromkeys(found))


def _with_names(text: str, formed: list[Span], names: list[Span]) -> list[Span]:
    """Return the patterns' spans, and the parts of the names that lie outside them."""
    people = blanked(text, [span for span in names if span.kind == "person"])
    formed = [  # April may be a person
        span
        for span in formed
        if text[span.start : span.end] not in MONTHS or people[span.start] != BLANK
    ]
    rest = blanked(text, formed)
    parts = (
        Span(*part.span(), name.kind)
        for name in names
        for part in _UNBLANKED.finditer(rest, name.start, name.end)
        if part.span() == name[:2] or not _NO_NAMES.issuperset(words_of(part[0]))
    )
    return merged([*formed, *(_whole_handle(rest, part) for part in parts)])


def _whole_handle(text: str, span: Span) -> Span:
    """Return a person's span, or the whole of a handle such as ann_l that it begins."""
    more = re.compile(r"(?:[._][a-z\d]+)+").match(text, span.end)
    is_someone = more and (span.kind == "person" or text.startswith(": ", more.end()))
    if more and is_someone and re.fullmatch(r"[a-z]+", text[span.start : span.end]):
        return Span(span.start, more.end(), "username")
    return span


def _with_whole_addresses(text: str, spans: list[Span], tagger: Headed | None) -> list[Span]:
    """Add the house numbers, towns and postcodes that stand beside a part of an address."""
    starting = {span.start: span for span in spans}
    rest, added, reached = blanked(text, spans), [], 0
    for span in spans:
        start, end, kind = span
        if kind in NAMES:
            if not (end := _end_of_street(text, rest, span, starting)):
                continue
        elif kind not in ("address", "postcode"):
            continue
        if kind != "postcode":
            before = _HOUSE_BEFORE.search(text_before(rest, start))
            added.append(Span(start - len(before[0] if before else ""), end, "address"))
        if end > reached:
            more = list(_rest_of_address(text, end, starting, tagger))
            added += more
            reached = more[-1].end if more else end
    return merged([*spans, *added])


def _end_of_street(text: str, rest: str, name: Span, starting: dict[int, Span]) -> int:
    """Return where a name ends with its house number if it is a street's, and else 0."""
    before, house = text_before(rest, name.start), _HOUSE_AFTER.match(rest, name.end)
    if house:
        between = [word.strip(".") for word in house[0].split()[:-1]]
        is_prose = any(len(word) > 1 and words.is_frequent(word) for word in between)
        if is_prose or name.kind == "name" or is_quantity(text, name.end + 1, house.end()):
            house = None
    end = house.end() if house else name.end
    following = _NEXT_IN_ADDRESS.match(text, end)
    then = following and starting.get(following.start(1))
    goes_on = then and then.kind in ("address", "postcode", "place")
    if house:
        is_introduced = re.search(r"\b(?:\d{2,6}|at|address:?|address is) \Z", before)
        return end if name.kind == "place" or goes_on or is_introduced else 0
    return end if name.kind == "place" and goes_on and _HOUSE_BEFORE.search(before) else 0


def _rest_of_address(
    text: str, end: int, starting: dict[int, Span], tagger: Headed | None
) -> Iterator[Span]:
    """Yield the towns and codes that follow a street, up to the first ordinary word."""
    for _ in range(8):
        if not (following := _NEXT_IN_ADDRESS.match(text, end)):
            return
        word, span = following[1], starting.get(following.start(1))
        if span:
            if span.kind not in (*NAMES, "address", "postcode", "id", "year"):
                return
        elif re.fullmatch(r"\d{3,6}|\d{2,5}-\d{3,4}", word):
            if is_quantity(text, *following.span(1)):
                return
            span = Span(*following.span(1), "postcode")
        elif word[0].isupper() and len(word) > 1 and word.lower() not in _NO_NAMES:
            is_label = text.startswith(":", following.end())
            if is_label or following[0][0] == "." or (word.istitle() and is_ordinary(word, tagger)):
                return
            span = Span(*following.span(1), "place")
        elif (then := starting.get(following.end() + 1)) and then.kind == "postcode":
            if not word.islower() or word in _NO_NAMES or "code" in word or word == "zip":
                return
            span = Span(*following.span(1), "place")  # such as bath, before its postcode
        else:
            return
        yield span
        end = span.end


def _across_lines(copy: Visible, spans: list[Span]) -> list[Span]:
    """Follow a key or an internet address over a line's end, and split a column of numbers."""
    rest, result = blanked(copy.text, spans), []
    for span in spans:
        start, end, kind = span
        if kind in ("email", "url", "secret"):
            head = re.search(rf"[^\s{BLANK}:=\"'(<]+ \Z", text_before(rest, start, 200))
            if head and copy.is_wrap(start - 1) and _is_fragment(head[0]):
                start -= len(head[0])
            while tail := re.compile(rf"[^\s{BLANK}\"')>]? [^\s{BLANK}]*[\w/=]").match(rest, end):
                if not copy.is_wrap(end + tail[0].index(" ")) or not _is_fragment(tail[0], True):
                    break
                if re.compile(r""" ?=|["']?:\s""").match(rest, tail.end()):
                    break  # the next line sets something else
                end = tail.end()
        lines = [span._replace(start=start, end=end)]
        if kind in ("id", "phone"):
            lines = _column(copy, span) or lines
        result += lines
    return merged(result)


def _is_fragment(piece: str, is_end: bool = False) -> bool:
    """Return whether a piece beside a line's end is no word, number or label of its own."""
    if is_end and re.fullmatch(r"\.? (?:com|org|net|edu|gov|example)", piece):
        return True
    piece = piece.strip(" .,;!?")
    parts = re.split(r"['-]", piece)
    is_own = re.fullmatch(r"[\d:.,\[\]()-]*|\w+[:=].*|[A-Z]{2,5}|\W+", piece)
    return not is_own and not all(len(part) < 3 or words.in_dictionary(part) for part in parts)


def _column(copy: Visible, span: Span) -> list[Span]:
    """Return a span for each line of a column of numbers, and none for one wrapped number."""
    wraps = [place for place in range(span.start, span.end) if copy.is_wrap(place)]
    edges = itertools.pairwise([span.start - 1, *wraps, span.end])
    lines = [Span(before + 1, after, span.kind) for before, after in edges]
    return lines if len(lines) > 2 or all(end - start > 9 for start, end, _ in lines) else []


def _spellings(value: str, kind: str, tagger: Headed | None) -> dict[Words, str]:
    """Return the runs of words by which a value may come back, each with its kind."""
    own = words_of(value)
    if kind in ("date", "year", "weekday") or len("".join(own)) < 2:
        return {}  # the patterns find each of these, and the same digits elsewhere are an amount
    if kind not in NAMES:
        spellings = {own: kind, ("".join(own),): kind}
        if tagger and kind in ("email", "username"):  # brown@ gives away the Brown beside it
            for word in words_of(value.lstrip("@").partition("@")[0]):
                if len(word) > 2 and is_often_a_name(word, tagger):
                    spellings.setdefault((word,), "person")
        return spellings
    spellings = {own: kind}
    for word in own:
        is_telling = kind == "person" or (tagger and not is_ordinary(word, tagger))
        if is_telling and len(word) > 1 and word.isalpha() and word not in _NO_NAMES:
            spellings[(word,)] = kind
    if kind == "person" and len(own) > 1:
        first, last = own[0], own[-1]
        for login in (first + last, first[0] + last, last + first[0]):
            if len(login) > 4 and not words.in_dictionary(login):
                spellings[(login,)] = "username"
    return spellings


def _recurrences(text: str, kinds: dict[Words, str], tagger: Headed | None) -> Iterator[Span]:
    """Yield the places where a value comes back. Will is a name there, and will is not."""
    for span in occurrences(text, kinds):
        value = text[span.start : span.end]
        if value.isdigit() and len(value) < 7 and is_quantity(text, span.start, span.end):
            continue
        is_word = span.kind in NAMES and value.islower() and value.isalpha()
        is_common = tagger and is_word and is_ordinary(value, tagger)
        if not is_common or (tagger and span.kind == "person" and is_often_a_name(value, tagger)):
            yield span
    for split in re.finditer(r"\b([^\W_]+)-([^\W_]+)", text):  # perhaps at a line's end
        if kind := kinds.get(((split[1] + split[2]).casefold(),)):
            yield Span(*split.span(), kind)
    for word in WORD.finditer(text):  # as in a file's name: okonkwo2, or payslipOkonkwo
        parts = re.findall(r"[A-Z]{2,}(?![a-z])|[^\W\d_][^\W\d_A-Z]*", word[0])
        names = (part for part in parts if kinds.get((part.casefold(),)) == "person")
        if any(
            name != word[0] and len(name) > 3 and not is_ordinary(name, tagger) for name in names
        ):
            yield Span(*word.span(), "username")
