"""Finding people, places and organisations with a tagger on our encoder."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy.special

from dpjax.errors import InputError
from dpjax.lm.heads import Headed, Window, load_headed
from dpjax.text.redaction.spans import Span

TAGGER = "dslim/bert-base-NER"
_KINDS = {"PER": "person", "ORG": "organisation", "LOC": "place"}
_WINDOW, _OVERLAP, _BATCH = 254, 24, 32  # tokens, tokens, and windows at a time
_LEAST = 0.3  # chance of being a name. A miss costs more than a false alarm
_JOINS = re.compile(r"[ \u00a0]?[-‐'’.&]?[ \u00a0]?")


def find_names(
    texts: Sequence[str], model: str, progress: Callable[[int], None]
) -> list[list[Span]]:
    """`progress` hears of characters read. Only a batch of windows is held at a time."""
    tagger, found = load_headed(model, "classifier"), [list[Span]() for _ in texts]
    labels = [tagger.config.get("id2label", {}).get(str(i), "") for i in range(tagger.outputs)]
    if "O" not in labels:
        raise InputError(f"{model} is no tagger of names: its labels have no O")
    outside, done = labels.index("O"), [0] * len(texts)
    size = min(_WINDOW, tagger.encoder.shape.window - 2)
    windows = (
        (number, window)
        for number, text in enumerate(texts)
        for window in tagger.windows(
            text, size, _OVERLAP, functools.partial(_recased, tagger, text)
        )
    )
    while batch := list(itertools.islice(windows, _BATCH)):
        scores = tagger.scores([tagger.framed(window.tokens) for _, window in batch])
        for (number, window), logits in zip(batch, scores, strict=True):
            chances = scipy.special.softmax(logits[1:-1], axis=1)
            found[number] += _spans(texts[number], window, chances, outside, labels)
            progress(window.places[-1][1] - done[number])
            done[number] = window.places[-1][1]
    progress(sum(map(len, texts)) - sum(done))
    return found


def is_common(word: str, model: str) -> bool:
    """Whether it is in lower case, and a whole word of the tagger's public vocabulary."""
    return word.islower() and len(load_headed(model, "classifier").pieces(word)) == 1


def _recased(tagger: Headed, text: str, start: int, end: int) -> str:
    """The tagger learnt on news, and overlooks a name in lower case or in capitals."""
    word = text[start:end]
    if len(word) < 3 or len(tagger.pieces(word)) == 1:
        return word
    if word.isupper():
        return word.title() if len(word) > 4 else word
    known = len(tagger.pieces(word.title())) == 1
    uncased = not re.search(r"(?<=[a-z,] )[A-Z][a-z]", text[max(start - 80, 0) : end + 80])
    rare = len(tagger.pieces(word)) > 2
    return word.title() if word.islower() and (known or (uncased and rare)) else word


def _spans(
    text: str, window: Window, chances: np.ndarray, outside: int, labels: list[str]
) -> Iterator[Span]:
    """A word counts whole if any of its pieces does. Words of one name are joined."""
    last = None
    for (start, end), rows in zip(window.places, np.split(chances, window.cuts[1:-1]), strict=True):
        if 1 - rows[:, outside].min() < _LEAST or not text[start].isalnum():
            continue
        votes = rows.sum(0) + rows[0]
        votes[outside] = 0
        mark, _, tag = labels[votes.argmax()].partition("-")
        span, gap = (
            Span(start, end, _KINDS.get(tag, "name")),
            text[last.end : start] if last else "",
        )
        if last and _JOINS.fullmatch(gap) and _continues(text, last, span, gap, mark):
            span = last._replace(end=end)
        elif last:
            yield last
        last = span
    yield from [last] if last else []


def _continues(text: str, last: Span, span: Span, gap: str, mark: str) -> bool:
    after_initial = not text[max(last.end - 3, 0) : last.end].isalpha() or last.end - last.start < 3
    if "." in gap and " " in gap and not after_initial:  # a sentence has ended
        return False
    return mark != "B" or (span.kind == last.kind == "person")
