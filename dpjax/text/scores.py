"""Scores of an answer: exact match, F1 and substring match."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dpjax.errors import InputError


class Score(NamedTuple):
    """An answer's scores, each from 0 to 1."""

    em: float
    f1: float
    sub_em: float  # the prediction contains the gold answer


def score(prediction: str, answers: str | Sequence[str]) -> Score:
    """Score a predicted answer against the right ones.

    Both are lower-cased first, and lose their punctuation and articles.

    Args:
        prediction: The answer to score. An empty one scores 0.
        answers: The gold answer, or several that are all right.

    Returns:
        A named tuple of `em` (an exact match), `f1` (the overlap in words) and `sub_em` (the
        prediction contains the gold answer). Each is its best over the answers, from 0 to 1.

    Examples:
        >>> from dpjax import text
        >>> text.score("It is in Paris.", ["Paris", "Lutetia"])
        Score(em=0.0, f1=0.4, sub_em=1.0)
    """
    if not (golds := [answers] if isinstance(answers, str) else list(answers)):
        raise InputError("there is no gold answer to score against")
    return Score(*map(max, zip(*(_against(prediction, gold) for gold in golds), strict=True)))


def score_all(prediction: str, asked: Sequence[Sequence[str]]) -> Score:
    """Score an answer to several things: SubEM is the share found, EM and F1 are against all."""
    each = [score(prediction, answers) for answers in asked]
    if len(each) == 1:
        return each[0]
    whole = score(prediction, " ".join(answers[0] for answers in asked))
    return whole._replace(sub_em=sum(found.sub_em for found in each) / len(each))


def majority(answers: Sequence[str]) -> str:
    """Return the first of the commonest answers that are not empty."""
    votes = Counter(filter(None, map(normalise, answers)))
    return max(answers, key=lambda each: votes[normalise(each)])


def normalise(text: str) -> str:
    """Return the text in lower case, without punctuation, articles or extra space."""
    bare = (
        c for c in text.lower() if c not in string.punctuation and unicodedata.category(c)[0] != "P"
    )
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", "".join(bare)).split())


def _against(prediction: str, answer: str) -> Score:
    """Return the scores against one gold answer."""
    said, gold = normalise(prediction), normalise(answer)
    if not gold:  # an answer such as "The The" would be inside every prediction
        said, gold = (" ".join(text.lower().split()) for text in (prediction, answer))
    if not said or not gold:
        return Score(0.0, 0.0, 0.0)
    shared = (Counter(said.split()) & Counter(gold.split())).total()
    f1 = 2 * shared / (len(said.split()) + len(gold.split()))
    return Score(float(said == gold), f1, float(gold in said))
