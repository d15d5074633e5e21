"""How much of a text an attacker recovers from its release, with or without a language model."""

import collections
import functools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dpjax.errors import InputError, check_type
from dpjax.lm.heads import DEFAULT_MASKED, Masked, load_masked
from dpjax.text.calibration import public_prose
from dpjax.text.family import mechanism
from dpjax.text.mechanisms import law_of
from dpjax.text.redaction.protected import token_ranges
from dpjax.text.redaction.spans import Span
from dpjax.text.release import Release
from dpjax.text.sampling import Law, each_row
from dpjax.text.vocabulary import Vocabulary

# Independent of the tagger of names, so that it can judge that tagger too.
_MARKED = re.compile(r"(?<=[a-z,;] )[A-Z][a-z]+(?: [A-Z][a-z]+)*|\b\d{4,}\b")
_WINDOW, _SIDE, _PART = 100, 12, 2000  # tokens: guessed at once, of context, and held at a time
_STRIDE, _ROUNDS = 5, 2  # every fifth token is masked in a pass, and each in two passes
_NEAREST = 4  # tokens about each one sent, which join the candidates
_POWERS = ((0.25, 0.8), (0.5, 0.6), (0.75, 0.5))  # of the model's prior, and of the public one
_SURE = 0.5  # the least chance of a guess that serves as context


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
    check_type("release", release, Release, "text.sanitize or text.load")
    vocabulary, promise = release.vocabulary, release.guarantee
    clean = vocabulary.encode(document)
    if clean.shape != release.tokens.shape:
        raise InputError("the release was made from another document, or has stand-ins")
    law = None
    if promise and release.method in ("exponential", "truncated"):
        options = {"embeddings": vocabulary, "epsilon": promise.epsilon, "cap": release.cap}
        law = law_of(mechanism(release.method, **options))  # type: ignore[arg-type]
    if law is None:
        raise InputError("the attack needs a release by exponential or truncated, with noise")
    counts = np.bincount(vocabulary.encode(public_prose()), minlength=len(vocabulary.table.rows))
    alone = likeliest(law, counts, release.tokens)
    guesses = with_context(law, counts, release.tokens, vocabulary, model)
    ranges = token_ranges(vocabulary, clean, document, marked(document) if spans is None else spans)
    return scored(clean, alone == clean, guesses == clean, ranges)


def marked(document: str) -> list[Span]:
    """Return the capitalised words inside sentences, and the long numbers."""
    return [Span(*found.span(), "name") for found in _MARKED.finditer(document)]


def scored(
    clean: np.ndarray, alone: np.ndarray, right: np.ndarray, ranges: Sequence[tuple[int, int, bool]]
) -> Leaks:
    """Return the shares recovered. `alone` and `right` mark the tokens that each attacker got."""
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


def public_prior(counts: np.ndarray) -> np.ndarray:
    """Return each token's chance from public counts, by Good and Turing's rule.

    The unseen tokens together are as common as those that were seen once.
    """
    prior = np.where(counts > 0, counts, max(np.sum(counts == 1), 1) / max(np.sum(counts == 0), 1))
    return np.asarray(prior / prior.sum())


def likeliest(law: Law, counts: np.ndarray, noisy: np.ndarray) -> np.ndarray:
    """Return Bayes' guess for each noisy token alone, among the tokens counted or sent."""
    (sent, places), prior = np.unique(noisy, return_inverse=True), public_prior(counts)
    candidates = np.union1d(np.flatnonzero(counts), sent)
    best, guesses = np.zeros(len(sent)), sent.copy()
    for token, weights in zip(candidates, each_row(law, candidates, len(prior)), strict=True):
        posterior = prior[token] * weights[sent] / weights.sum(dtype=float)
        guesses[posterior > best], best = token, np.maximum(best, posterior)
    return guesses[places]


def with_context(
    law: Law, counts: np.ndarray, noisy: np.ndarray, vocabulary: Vocabulary, model: str
) -> np.ndarray:
    """Return a guess for each token, by Bayes' rule with a masked language model's prior.

    Each token is masked in turn. Its prior is a product of powers of two priors: the model's, given
    the confident guesses around it, and the public one. The powers are those that make the noisy
    text likeliest.
    """
    parts = np.array_split(noisy, -(-len(noisy) // _PART))
    return np.concatenate([_guess_part(law, counts, part, vocabulary, model) for part in parts])


def _guess_part(
    law: Law, counts: np.ndarray, noisy: np.ndarray, vocabulary: Vocabulary, model: str
) -> np.ndarray:
    """Return the guesses of `with_context` for a part of the text that fits in memory."""
    masked, (candidates, likelihood) = load_masked(model), _likelihoods(law, counts, noisy)
    spelled, heads, weights = _in_model_tokens(vocabulary, masked)
    public = np.float32(public_prior(counts)[candidates])
    expected = np.tile(public, (len(noisy), 1))
    posterior = _normalised(public * likelihood)
    for offset in list(range(_STRIDE)) * _ROUNDS:
        shown = np.where(posterior.max(1) > _SURE, candidates[posterior.argmax(1)], -1)
        starts = range(offset, len(noisy), _WINDOW)
        windows = [np.arange(at, min(at + _WINDOW, len(noisy)), _STRIDE) for at in starts]
        texts = [_masked_text(masked, spelled, shown, places) for places in windows]
        for i, chances in masked.predictions(texts):
            expected[windows[i]] = chances[:, heads[candidates]] * weights[candidates] + 1e-12
        joints = (_normalised(expected**a * public**b) * likelihood for a, b in _POWERS)
        posterior = _normalised(max(joints, key=lambda each: np.log(each.sum(1) + 1e-30).sum()))
    return np.asarray(candidates[posterior.argmax(1)])


def _likelihoods(law: Law, counts: np.ndarray, noisy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the candidates, and the chance that each gives each noisy token."""
    (sent, places), V = np.unique(noisy, return_inverse=True), len(counts)
    near = [np.argpartition(row, -_NEAREST)[-_NEAREST:].copy() for row in each_row(law, sent, V)]
    candidates = np.unique(np.concatenate([np.flatnonzero(counts), sent, *near]))
    chances = [row[sent] / row.sum() for row in each_row(law, candidates, V)]
    return candidates, np.stack(chances, 1)[places]


def _normalised(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / rows.sum(1, keepdims=True))


def _masked_text(
    masked: Masked, spelled: list[np.ndarray], shown: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the model's tokens around these places, and where the masked places are in them.

    A token that is -1 in `shown` is masked too.
    """
    (first, last), start = masked.tokenizer.frame, max(places[0] - _SIDE, 0)
    own = shown[start : places[-1] + _SIDE + 1].copy()
    own[places - start] = -1
    parts = [
        [first],
        *([masked.mask] if token < 0 else spelled[token][:3] for token in own),
        [last],
    ]
    return np.concatenate(parts).astype(np.int32), np.cumsum([*map(len, parts)])[places - start]


@functools.lru_cache(maxsize=1)
def _in_model_tokens(
    vocabulary: Vocabulary, masked: Masked
) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Return, for each of our tokens, the model's tokens for it, their first, and a weight.

    The weight discounts a token that the model spells in several pieces.
    """
    spelled = [
        masked.tokenizer.encode(p.decode(errors="replace")) for p in vocabulary.tokenizer.pieces
    ]
    heads = np.array([each[0] if len(each) else masked.mask for each in spelled])
    return spelled, heads, np.array([0.02 ** abs(len(each) - 1) for each in spelled])
