"""Votes on whole answers, which no one has listed in advance. docs/generation.md has the proof.

Each record votes for its own draft. Only drafts that got a vote are given noise, so one that a
single record holds would betray that record if it were ever published. A threshold makes that as
unlikely as half of δ, and all else is a Gaussian release.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import scipy.special

from dpjax.errors import InputError
from dpjax.generation.rules import UNIT
from dpjax.privacy import Guarantee, calibrate
from dpjax.privacy.accounting import check_budget
from dpjax.privacy.sampling import ADD_REMOVE
from dpjax.privacy.store import threshold_among

Ballot = TypeVar("Ballot", bound=str | tuple[int, str])
Noise = Callable[[np.ndarray, float], np.ndarray]
"""Adds new Gaussian noise of a standard deviation to whole numbers."""

_MARGIN = 1.001  # the exact noise is a little wider than was asked, and lies on a grid


class Budget(NamedTuple):
    """A guarantee, split between Gaussian noise and the chance of publishing a lone draft."""

    std: float  # on a sum that one record moves by 1, if that sum takes all of the budget
    lone: float
    guarantee: Guarantee | None
    adjacency: str

    def count_std(self, share: float) -> float:
        """Return the noise on counts that take this share of μ². A record adds 1 to one count."""
        return self.std / math.sqrt(share) * (1 if self.adjacency == ADD_REMOVE else math.sqrt(2))

    def vector_std(self, share: float) -> float:
        """Return the noise on sums that take this share of μ². A record adds a unit vector."""
        return self.std / math.sqrt(share) * (1 if self.adjacency == ADD_REMOVE else 2)

    def threshold(self, std: float, votes: int) -> float:
        """Return the noisy count that a new draft must pass, if a record has this many votes."""
        return float(1 - _MARGIN * std * scipy.special.ndtri(self.lone / votes))


def split_budget(epsilon: float, delta: float, adjacency: str) -> Budget:
    """Return the noise and the chance of a lone draft that together give this guarantee."""
    epsilon, delta = check_budget(epsilon, delta)
    lone = delta / 2
    unseen = -math.log1p(-lone)  # that no lone draft was published is evidence too
    if epsilon <= 2 * unseen:
        raise InputError(f"epsilon must be over delta, got {epsilon:g}")
    std, gaussian = calibrate(1, epsilon - 1.01 * unseen, lone, unit=UNIT, adjacency=adjacency)
    if gaussian is None:
        return Budget(0.0, lone, None, adjacency)
    whole = dataclasses.replace(gaussian, epsilon=gaussian.epsilon + unseen, delta=delta, mu=None)
    return Budget(float(std), lone, whole, gaussian.adjacency)


def tally(
    noise: Noise,
    ballots: Iterable[Ballot],
    std: float,
    threshold: float,
    published: Sequence[Ballot] = (),
) -> dict[Ballot, float]:
    """Return the ballots whose noisy counts pass, with those counts, the largest first.

    What is `published` already is a public list. It gets noise with or without a vote, and needs
    only to stand out of that.
    """
    counts: collections.Counter[Ballot] = collections.Counter(ballots)
    names = [*published, *sorted(counts.keys() - set(published))]
    noisy = noise(np.array([counts[name] for name in names], np.int64), std)
    least = np.full(len(names), threshold)
    least[: len(published)] = min(threshold, threshold_among(len(published), std))
    passed = [(name, float(n)) for name, n, low in zip(names, noisy, least, strict=True) if n > low]
    # The order of the records must not show in the order of the result.
    return dict(sorted(passed, key=lambda pair: (-pair[1], pair[0])))
