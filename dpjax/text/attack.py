"""Guessing the clean tokens from noisy ones: each alone, or with a masked language model."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from dpjax.lm.masked import Masked, load_masked
from dpjax.text.rows import each_row
from dpjax.text.vocabulary import Vocabulary

Law = Callable[[Any], Any]  # from tokens to their rows of the mechanism's weights
_WINDOW, _SIDE, _PART = 100, 12, 2000  # tokens: guessed at once, of context, and held at a time
_STRIDE, _ROUNDS = 5, 2  # every fifth token is masked in a pass, and each in two passes
_NEAREST = 4  # tokens about each one sent, which join the candidates
_POWERS = ((0.25, 0.8), (0.5, 0.6), (0.75, 0.5))  # of the model's prior, and of the public one
_SURE = 0.5  # the least chance of a guess that serves as context


def public_prior(counts: np.ndarray) -> np.ndarray:
    """Good and Turing: the unseen tokens together are as common as those seen once."""
    prior = np.where(counts > 0, counts, max(np.sum(counts == 1), 1) / max(np.sum(counts == 0), 1))
    return np.asarray(prior / prior.sum())


def likeliest(law: Law, counts: np.ndarray, noisy: np.ndarray) -> np.ndarray:
    """Bayes' guess for each token, among those that the prior has seen and those that were sent."""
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
    """Each token in turn is masked, and guessed by Bayes' rule with the mechanism's likelihoods.

    Its prior is a product of powers of two: the model's, given the sure guesses about it, and the
    public counts. The powers are those that make the noisy text likeliest.
    """
    parts = np.array_split(noisy, -(-len(noisy) // _PART))
    return np.concatenate([_guess(law, counts, part, vocabulary, model) for part in parts])


def _guess(
    law: Law, counts: np.ndarray, noisy: np.ndarray, vocabulary: Vocabulary, model: str
) -> np.ndarray:
    masked, (candidates, likelihood) = load_masked(model), _likelihoods(law, counts, noisy)
    spelt, heads, weights = _translation(vocabulary, masked)
    public = np.float32(public_prior(counts)[candidates])
    expected = np.tile(public, (len(noisy), 1))
    posterior = _normalised(public * likelihood)
    for offset in list(range(_STRIDE)) * _ROUNDS:
        shown = np.where(posterior.max(1) > _SURE, candidates[posterior.argmax(1)], -1)
        starts = range(offset, len(noisy), _WINDOW)
        windows = [np.arange(at, min(at + _WINDOW, len(noisy)), _STRIDE) for at in starts]
        texts = [_masked_text(masked, spelt, shown, places) for places in windows]
        for i, chances in masked.predictions(texts):
            expected[windows[i]] = chances[:, heads[candidates]] * weights[candidates] + 1e-12
        joints = (_normalised(expected**a * public**b) * likelihood for a, b in _POWERS)
        posterior = _normalised(max(joints, key=lambda each: np.log(each.sum(1) + 1e-30).sum()))
    return np.asarray(candidates[posterior.argmax(1)])


def _likelihoods(law: Law, counts: np.ndarray, noisy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The candidates, and the chance that each gives each noisy token, (length, candidates)."""
    (sent, places), V = np.unique(noisy, return_inverse=True), len(counts)
    near = [np.argpartition(row, -_NEAREST)[-_NEAREST:].copy() for row in each_row(law, sent, V)]
    candidates = np.unique(np.concatenate([np.flatnonzero(counts), sent, *near]))
    chances = [row[sent] / row.sum() for row in each_row(law, candidates, V)]
    return candidates, np.stack(chances, 1)[places]


def _normalised(rows: Any) -> np.ndarray:
    return np.asarray(rows / rows.sum(1, keepdims=True))


def _masked_text(
    masked: Masked, spelt: list[np.ndarray], shown: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The model's tokens about these places, and where the places are. -1 is masked too."""
    (first, last), start = masked.tokenizer.frame, max(places[0] - _SIDE, 0)
    own = shown[start : places[-1] + _SIDE + 1].copy()
    own[places - start] = -1
    parts = [[first], *([masked.mask] if token < 0 else spelt[token][:3] for token in own), [last]]
    return np.concatenate(parts).astype(np.int32), np.cumsum([*map(len, parts)])[places - start]


@functools.lru_cache(maxsize=1)
def _translation(
    vocabulary: Vocabulary, masked: Masked
) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Each of our tokens in the model's, the first of those, and the share of its chance."""
    spelt = [
        masked.tokenizer.encode(p.decode(errors="replace")) for p in vocabulary.tokenizer.pieces
    ]
    heads = np.array([each[0] if len(each) else masked.mask for each in spelt])
    return spelt, heads, np.array([0.02 ** abs(len(each) - 1) for each in spelt])
