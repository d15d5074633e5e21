"""How much of a text an attacker recovers from its release."""

import collections
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dpjax.errors import InputError
from dpjax.lm.masked import DEFAULT_MASKED
from dpjax.text.attack import likeliest, with_context
from dpjax.text.family import mechanism
from dpjax.text.methods import discrete
from dpjax.text.prose import public_prose
from dpjax.text.redaction.protected import token_ranges
from dpjax.text.redaction.spans import Span
from dpjax.text.release import Release

# It owes nothing to the tagger, so that it can judge the tagger too.
_MARKED = re.compile(r"(?<=[a-z,;] )[A-Z][a-z]+(?: [A-Z][a-z]+)*|\b\d{4,}\b")


class Leaks(NamedTuple):
    """Shares that are guessed right. A share of nothing is NaN.

    Attributes:
        alone: Of the tokens, by an attacker who guesses each one alone.
        with_context: Of the tokens, by one who also has a masked language model.
        spans: Of the sensitive spans, each of which counts if that attacker gets all its tokens.
        once: Of the sensitive values that occur once.
        repeated: Of those that occur more often, at one place or more.
    """

    alone: float
    with_context: float
    spans: float
    once: float
    repeated: float


def leaks(
    release: Release,
    document: str,
    spans: Sequence[Span] | None = None,
    *,
    model: str = DEFAULT_MASKED,
) -> Leaks:
    """Attack a release, and score the guesses against the clean text. The result is not private.

    The attacker knows the mechanism and public prose, and never sees the document. A stronger one
    would recover more.

    Args:
        release: From `sanitize`, by `exponential` or `truncated`.
        document: The text that was sanitized.
        spans: What is sensitive; by default capitalised words inside a sentence, and long numbers.
        model: A RoBERTa with its head for masked tokens.

    Returns:
        The shares recovered.
    """
    vocabulary, promise = release.vocabulary, release.guarantee
    clean = vocabulary.encode(document)
    if clean.shape != release.tokens.shape:
        raise InputError("the release was made from another document, or has stand-ins")
    law = None
    if promise and release.method in ("exponential", "truncated"):
        options = {"embeddings": vocabulary, "epsilon": promise.epsilon, "cap": release.cap}
        law = discrete.law_of(mechanism(release.method, **options))  # type: ignore[arg-type]
    if law is None:
        raise InputError("the attack needs a release by exponential or truncated, with noise")
    counts = np.bincount(vocabulary.encode(public_prose()), minlength=len(vocabulary.table.rows))
    alone = likeliest(law, counts, release.tokens)
    guesses = with_context(law, counts, release.tokens, vocabulary, model)
    ranges = token_ranges(vocabulary, clean, document, marked(document) if spans is None else spans)
    return scored(clean, alone == clean, guesses == clean, ranges)


def marked(document: str) -> list[Span]:
    return [Span(*found.span(), "name") for found in _MARKED.finditer(document)]


def scored(
    clean: np.ndarray, alone: np.ndarray, right: np.ndarray, ranges: Sequence[tuple[int, int, bool]]
) -> Leaks:
    """`alone` and `right` say which tokens each attacker has."""
    values = collections.defaultdict(list)
    for first, stop, _ in ranges:
        values[clean[first:stop].tobytes()].append(bool(right[first:stop].all()))
    groups = (
        [hit for hits in values.values() for hit in hits],
        [hits[0] for hits in values.values() if len(hits) == 1],
        [any(hits) for hits in values.values() if len(hits) > 1],
    )
    shares = (float(np.mean(group)) if group else math.nan for group in groups)
    return Leaks(float(alone.mean()), float(right.mean()), *shares)
