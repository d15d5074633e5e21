"""All that is to be hidden in a document and its questions."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from dpjax.text.redaction.names import find_names, is_common
from dpjax.text.redaction.patterns import find_patterns
from dpjax.text.redaction.rules import Rules
from dpjax.text.redaction.spans import NAMES, WORD, Span, merged, recurrences, words_of

_LONGEST = 120  # characters of an address
_BETWEEN = re.compile(r"[ ,.\n]{1,3}(?:\d{1,5}[ ,\n]{1,3})?")  # the parts of an address
_NUMBER_BEFORE, _NUMBER_AFTER = (
    re.compile(r"(?<![\w.,])\d{1,5} $"),
    re.compile(r" \d{1,3}(?![\w%]|[.,]\d)"),
)


def detect(texts: Sequence[str], model: str, progress: Callable[[int], None]) -> list[list[Span]]:
    """What the tagger and the patterns find in each text on its own."""
    named = find_names(texts, model, progress)
    return [
        list(_addresses(text, merged([*names, *find_patterns(text)])))
        for text, names in zip(texts, named, strict=True)
    ]


def everywhere(
    texts: Sequence[str], detected: Sequence[list[Span]], rules: Rules, model: str | None
) -> list[list[Span]]:
    """Those and the user's, and every other place in any of the texts that has such a value."""
    found = [
        [*rules.unless_kept(text, spans), *rules.found(text)]
        for text, spans in zip(texts, detected, strict=True)
    ]
    values: dict[tuple[str, ...], str] = {}
    seen = ((text[a:b], kind) for text, own in zip(texts, found, strict=True) for a, b, kind in own)
    for value, kind in itertools.chain(rules.terms.items(), seen):
        words = words_of(value)
        # A person comes back by one name, and a number without its spaces.
        parts = [(w,) for w in words if w.isalpha() and (len(w) > 2 or w in (words[0], words[-1]))]
        joined = [("".join(words),)] * (kind not in (*NAMES, "date"))
        for each in (words, *parts * (kind == "person"), *joined):
            if len("".join(each)) > 1:
                values.setdefault(each, kind)

    def again(text: str) -> Iterator[Span]:
        for span in recurrences(text, values):
            value = text[span.start : span.end]
            is_word = model and span.kind in NAMES and WORD.fullmatch(value)
            if not (is_word and is_common(value, str(model))):  # Will is a name, and will is not
                yield span

    return [
        merged([*spans, *rules.unless_kept(text, again(text))])
        for text, spans in zip(texts, found, strict=True)
    ]


def _addresses(text: str, spans: list[Span]) -> Iterator[Span]:
    """A place with a house number is an address, and takes in the town and code that follow."""
    last: Span | None = None
    for span in spans:
        if span.kind == "place" and (number := _NUMBER_AFTER.match(text, span.end)):
            span = Span(span.start, number.end(), "address")
        if span.kind == "address":
            before = _NUMBER_BEFORE.search(text, max(span.start - 7, 0), span.start)
            span = span._replace(start=before.start()) if before else span
        is_open = last and last.kind == "address" and last.end - last.start < _LONGEST
        another = (
            span.kind == "address" and text[span.start].isdigit() and text[span.start - 1] == "\n"
        )
        follows = is_open and not another and span.kind in ("address", "place", "id", "year")
        if (
            last
            and follows
            and (span.start <= last.end or _BETWEEN.fullmatch(text, last.end, span.start))
        ):
            span = last._replace(end=max(span.end, last.end))
        elif last:
            yield last
        last = span
    yield from [last] if last else []
