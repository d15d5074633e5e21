"""From scores to a lower bound on ε: which events to count, and what their counts prove.

The events are chosen on runs that are then thrown away.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

from dpjax.privacy import gaussian_epsilon

EVENTS = 4  # that an audit counts

# The wealth is spread evenly over these stakes, as the best is not known beforehand.
_STAKES = np.r_[0.99, 0.9, 0.7 / 2.0 ** np.arange(12)]
_LARGEST = 40.0  # more than any number of runs could show

_THRESHOLDS = 100  # in each tail of each neighbour's scores


def rate_interval(hits: ArrayLike, runs: ArrayLike, risk: float) -> tuple[np.ndarray, np.ndarray]:
    """Return Clopper-Pearson bounds on a rate. Each is wrong with probability `risk` at most."""
    k, n = np.asarray(hits, float), np.asarray(runs, float)
    low = np.where(k > 0, scipy.special.betaincinv(k, n - k + 1, risk), 0)
    high = np.where(k < n, scipy.special.betaincinv(k + 1, n - k, 1 - risk), 1)
    return low, high


@dataclasses.dataclass(frozen=True)
class Rule:
    """How an event's rates on the two neighbours become an ε."""

    delta: float
    confidence: float
    gaussian: bool

    def merit(self, often: ArrayLike, seldom: ArrayLike) -> np.ndarray:
        """Return ln((often − δ)/seldom), or for a Gaussian mechanism its μ, which grows with ε."""
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.gaussian:
                merit = scipy.special.ndtri(often) - scipy.special.ndtri(seldom)
            else:
                merit = np.log(np.subtract(often, self.delta) / seldom)
        return np.where(np.isnan(merit), -np.inf, merit)

    def epsilon(self, often: ArrayLike, seldom: ArrayLike) -> float:
        """Return the ε that an event's two rates show."""
        return self.epsilon_of(float(self.merit(often, seldom)))

    def epsilon_of(self, merit: float) -> float:
        """Return the ε that a merit stands for."""
        merit = max(merit, 0)
        return gaussian_epsilon(1 / merit, self.delta) if self.gaussian and merit else merit

    def pessimistic(
        self, often: ArrayLike, seldom: ArrayLike, runs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Bound the rates behind two counts, each towards the other. All bounds share the risk."""
        risk = (1 - self.confidence) / (2 * EVENTS)
        return rate_interval(often, runs, risk)[0], rate_interval(seldom, runs, risk)[1]

    def interval(self, often: int, seldom: int, runs: int) -> tuple[float, float, float]:
        """Return the event's ε and its two bounds, capped at the most that the runs could show."""
        optimistic = self.pessimistic(seldom, often, runs)[::-1]
        rates: list[tuple[ArrayLike, ArrayLike]] = [
            (often / runs, seldom / runs),
            self.pessimistic(often, seldom, runs),
            optimistic,
        ]
        estimate, low, high = (min(self.epsilon(*pair), self.most(runs)) for pair in rates)
        return estimate, low, high

    def most(self, runs: int) -> float:
        """Return the bound that a test which never errs would give."""
        return self.epsilon(*self.pessimistic(runs, 0, runs)) if runs else 0.0


def anytime_bound(
    often: float, seldom: float, both: float, runs: float, delta: float, risk: float
) -> float:
    """Return a lower bound on ε that holds whenever the counting stops.

    Each pair of runs shows whether an event happened on the neighbour where it is common (A = 1)
    and on the other (B = 1). Under (ε, δ)-privacy, e^−ε·(A − δ) − B has a mean of at most 0, even
    if the two runs share a key. So a gambler who stakes a fixed share of their wealth on it cannot
    expect to gain, and by Ville's inequality the chance that their wealth ever reaches 1/risk is at
    most `risk`.

    `often`, `seldom` and `both` count the pairs of runs with A = 1, with B = 1, and with both.
    """
    counts = np.array([both, often - both, seldom - both, runs - often - seldom + both])
    A, B = np.array([[1, 1, 0, 0], [1, 0, 1, 0]])

    def log_wealth(epsilon: float) -> np.ndarray:
        gains = (math.exp(-epsilon) * (A - delta) - B) / (1 + delta)
        return np.log1p(_STAKES[:, None] * gains) @ counts

    def refutes(epsilon: float) -> bool:
        # Each is concave in e^−ε, so the lesser of its ends holds for every smaller ε too.
        least = np.minimum(log_wealth(epsilon), log_wealth(0))
        return bool(np.logaddexp.reduce(least) >= math.log(len(_STAKES) / risk))

    return largest_refuted(refutes, _LARGEST) if refutes(0) else 0.0


def largest_refuted(refutes: Callable[[float], bool], most: float) -> float:
    """Return the largest ε up to `most` that is refuted, or 0. Any smaller one must be too."""
    low, high = 0.0, most
    while high - low > 1e-6:
        middle = (low + high) / 2
        low, high = (middle, high) if refutes(middle) else (low, middle)
    return low


@dataclasses.dataclass(frozen=True)
class Attack:
    """The events "score above, or not above, a threshold", and where they are the more common."""

    score: str
    thresholds: np.ndarray  # all of them, for the curve
    chosen: np.ndarray  # the places of `EVENTS` of them
    above: bool
    often: int  # the neighbour, 0 or 1
    merit: float  # the bound that it promises

    @property
    def events(self) -> np.ndarray:
        """Return the chosen thresholds."""
        return self.thresholds[self.chosen]

    def hits(self, above: np.ndarray, runs: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each event's count on the side where it is common, and then on the other."""
        hits = above[:, self.chosen] if self.above else runs - above[:, self.chosen]
        return hits[self.often], hits[1 - self.often]

    def best(self, above: np.ndarray, runs: int, rule: Rule) -> tuple[float, float, float]:
        """Return the estimate and the two bounds of the event with the highest lower bound."""
        pairs = zip(*self.hits(above, runs), strict=True)
        return max((rule.interval(*pair, runs) for pair in pairs), key=lambda found: found[1])

    def curve(self, above: np.ndarray, runs: int) -> dict[str, np.ndarray]:
        """Return an `Audit`'s `false_alarms` and `misses`, with a point for each threshold."""
        shares = above / max(runs, 1)
        shares = shares if self.above == self.often else 1 - shares[:, ::-1]
        return {"false_alarms": shares[0], "misses": 1 - shares[1]}


def count_above(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Count the scores above each threshold. A NaN is above them all."""
    return len(scores) - np.searchsorted(np.sort(scores), thresholds, "right")


def attack_on_score(
    name: str, pair: Sequence[np.ndarray], rule: Rule, test_runs: int, paired: bool
) -> Attack:
    """Choose the events to count for one score, from its values on each neighbour."""
    ordered, runs = [np.sort(side) for side in pair], len(pair[0])
    ranks = np.unique(np.geomspace(1, runs / 2 + 1, _THRESHOLDS).astype(int)) - 1
    thresholds = _thresholds(np.stack([x[np.r_[ranks, runs - 1 - ranks]] for x in ordered]))
    below = np.stack([np.searchsorted(side, thresholds, "right") for side in ordered])
    hits = np.stack([below, runs - below])  # (above?, neighbour, threshold)

    def promised(doubt: float) -> np.ndarray:
        """Return each event's likely bound, if its counts are `doubt` standard errors too good."""
        often, seldom = _wilson_bound(hits, runs, -doubt), _wilson_bound(hits[:, ::-1], runs, doubt)
        often = _wilson_bound(often * test_runs, test_runs, -2)
        seldom = _wilson_bound(seldom * test_runs, test_runs, 2)
        if not paired:
            return rule.merit(often, seldom)
        # Only the runs on which the sides disagree add to the error.
        split = 2 * count_above(np.maximum(*pair), thresholds) - hits[1].sum(0)
        error = np.sqrt((split + 4) / ((hits + 1.0) * (hits[:, ::-1] + 1)))
        margin = error * (doubt + 3 * np.sqrt(runs / test_runs))
        estimate = rule.merit(hits / runs, (hits[:, ::-1] + 1) / runs)
        return np.maximum(rule.merit(often, seldom), estimate - margin)

    merits = promised(2.5)
    above, side, best = map(int, np.unravel_index(np.argmax(merits), merits.shape))
    # The best of many estimates may be a rare event that was lucky, or a common one that the doubt
    # favoured. So a surer event on the same tail is counted too, and so are rarer ones.
    surest, sizes = promised(10)[above, side].argmax(), hits[above, side]
    rarer = [np.abs(sizes - sizes[best] / 4**i).argmin() for i in range(1, EVENTS - 1)]
    chosen = np.array([best, surest, *rarer])
    return Attack(name, thresholds, chosen, bool(above), side, merits.max())


def _thresholds(values: np.ndarray) -> np.ndarray:
    """Return the distinct values and their midpoints, which suit scores that do not overlap."""
    values = np.unique(np.nan_to_num(values, nan=np.finfo(values.dtype).max))
    return np.union1d(values, values[1:] / 2 + values[:-1] / 2)


def _wilson_bound(hits: np.ndarray, runs: int, z: float) -> np.ndarray:
    """Return Wilson's bound on a rate, z standard deviations up. It only ranks events."""
    return (hits + z * z / 2 + z * np.sqrt(hits * (1 - hits / runs) + z * z / 4)) / (runs + z * z)
