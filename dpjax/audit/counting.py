"""The steps of every statistical audit: learn an attack on some runs, and count it on others.

Outputs come in batches, each an array of (2 neighbours, runs, numbers).
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dpjax.audit.bounds import EVENTS, Attack, Rule, anytime_bound, attack_on_score, count_above
from dpjax.audit.result import (
    INCONCLUSIVE,
    NOT_COVERED,
    SURVIVED,
    VIOLATED,
    Audit,
    Inside,
    Promise,
)
from dpjax.audit.runner import Function, pad_to_widest
from dpjax.audit.scores import LAST_BITS, USER_SCORE, Score, learn_scores, score_all

_ENOUGH = 1000  # fewer runs would miss even half the noise
_SIGHTINGS = 10  # times e^ε, for a score to learn an output and for it to be chosen
_LAST_BITS_HINT = (
    "A result's last bits show the value under its noise if that noise is drawn in floats, "
    "or is drawn by dpjax.privacy on a constant and added or rescaled afterwards, which "
    "shifts its grid. Give the private value itself to privacy.add_gaussian_noise or "
    "add_laplace_noise. To test the rest, set last_bits=False (--no-last-bits)."
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The checked arguments of an audit or a search."""

    mechanism: Function
    score: Callable[[Any], Any] | None
    epsilon: float
    rule: Rule
    seconds: float
    runs: float  # on each side, over all pairs
    seed: int
    host: bool | None = None
    last_bits: bool = True
    workers: int | None = None
    stop_early: bool = True
    from_inside: bool = True
    progress: Callable[[int], None] | None = None

    @property
    def promise(self) -> Promise:
        """Return what an audit from inside tests."""
        return Promise(self.epsilon, self.rule.delta, self.last_bits)

    def is_settled_by(self, inside: Inside) -> bool:
        """Return whether no statistical audit follows this audit from inside."""
        return inside.verdict == NOT_COVERED or not self.runs

    def result(self, verdict: str, **facts: Any) -> Audit:
        """Return an audit of this plan's promise."""
        return Audit(verdict=verdict, epsilon=self.epsilon, **vars(self.rule), **facts)


@dataclasses.dataclass
class Tally:
    """One attack, and its counts on fresh runs."""

    attack: Attack
    score: Score
    learnt: int  # the runs that had to show an event for it to be chosen
    above: np.ndarray  # the runs above each threshold, on each side
    both: np.ndarray  # those above each chosen threshold on both sides
    nans: np.ndarray  # those with a NaN, on each side
    runs: int = 0

    @classmethod
    def empty(cls, attack: Attack, score: Score, learnt: int) -> "Tally":
        """Return a tally that has counted nothing."""
        shapes = (2, len(attack.thresholds)), EVENTS, 2
        above, both, nans = (np.zeros(shape, int) for shape in shapes)
        return cls(attack, score, learnt, above, both, nans)

    def count(self, batch: np.ndarray) -> None:
        """Add a batch of runs to the counts."""
        a, b, thresholds = self.score(batch[0]), self.score(batch[1]), self.attack.thresholds
        self.above += [count_above(side, thresholds) for side in (a, b)]
        self.both += [np.count_nonzero(~((a <= x) | (b <= x))) for x in self.attack.events]
        self.nans += count_nans(batch)
        self.runs += len(a)

    def anytime_bound(self, delta: float, risk: float) -> float:
        """Return the highest of the events' bounds on ε, which hold whenever the counting stops."""
        attack, both = self.attack, self.both
        if not attack.above:
            both = self.runs - self.above[:, attack.chosen].sum(0) + both
        events = zip(*attack.hits(self.above, self.runs), both, strict=True)
        return max(anytime_bound(*event, self.runs, delta, risk / EVENTS) for event in events)


def count_nans(batch: np.ndarray) -> np.ndarray:
    """Count the runs that hold a NaN, on each side."""
    missing = np.isnan(batch)
    return missing.any(2).sum(1) if missing.any() else np.zeros(2, int)


def learn_attacks(
    plan: Plan,
    learning: list[np.ndarray],
    choosing: Iterable[np.ndarray],
    test_runs: int,
    paired: bool,
) -> tuple[Tally, Tally | None]:
    """Return empty tallies of the best attack that ignores the last bits, and of one on them.

    The scores are learnt on `learning`. Their events are chosen on `choosing`, to give the best
    bound on `test_runs` runs. `paired` says that the two sides share their keys, run by run.
    """
    scores = USER_SCORE
    if plan.score is None:
        a, b = np.concatenate(pad_to_widest(learning), axis=1)
        scores = learn_scores(a, b, plan.last_bits and not plan.rule.gaussian)
    scored = [[score_all(scores, side) for side in batch] for batch in choosing]
    tallies = {}
    for i, (name, score) in enumerate(scores.items()):
        pair = [np.concatenate([batch[side][i] for batch in scored]) for side in (0, 1)]
        attack = attack_on_score(name, pair, plan.rule, test_runs, paired)
        learnt = min(len(pair[0]), sum(batch.shape[1] for batch in learning) or len(pair[0]))
        tallies[name] = Tally.empty(attack, score, learnt)
    bits = tallies.pop(LAST_BITS, None)
    return max(tallies.values(), key=lambda tally: tally.attack.merit), bits


def choose_tally(plan: Plan, usual: Tally, bits: Tally | None) -> Tally:
    """Return the tally to count. The last bits would hide any other fault, so they come last."""

    def promises_violation(tally: Tally) -> bool:
        return plan.rule.epsilon_of(tally.attack.merit) > plan.epsilon

    return bits if bits and promises_violation(bits) and not promises_violation(usual) else usual


def conclude(
    plan: Plan, tally: Tally, low: float, bound: Callable[[float, float], float], runs: int
) -> Audit:
    """Return the audit that a tally gives, whose lower bound on ε is `low`.

    `bound` gives the lower bound that an event's two rates would have had.
    """
    attack, epsilon, most = tally.attack, plan.epsilon, bound(1, 0)
    estimate, _, high = attack.best(tally.above, tally.runs, plan.rule)
    verdict = SURVIVED
    notes = [f"The mechanism returned {describe_nans(tally.nans)}."] if tally.nans.any() else []
    if low > epsilon:
        verdict = VIOLATED
        notes += [_LAST_BITS_HINT] if attack.score == LAST_BITS else []
    elif np.count_nonzero(tally.nans) == 1:
        verdict = INCONCLUSIVE
        notes.append("That is a leak, too rare for these runs to put it past delta.")
    elif runs < _ENOUGH or most <= epsilon:
        verdict = INCONCLUSIVE
        notes = ["These runs are too few: use more, or audit at a smaller epsilon."]

    rate = _least(lambda rate: bound(rate, 0) > epsilon, 1e-10, 1)
    excess = _least(lambda more: bound(0.5, 0.5 * math.exp(-epsilon - more)) > epsilon, 1e-5, 20)
    # At those values the bound passes the promise half the time, so both are doubled.
    rarest = max(2 * rate, _SIGHTINGS * math.exp(min(epsilon, 700)) / tally.learnt)
    return plan.result(
        verdict,
        lower_bound=low,
        estimate=max(estimate, low),
        upper_bound=max(high, low),
        detectable=most,
        runs=runs,
        counted=tally.runs,
        score=attack.score,
        notes=tuple(notes),
        rarest=rarest if rarest < 1 else math.inf,
        faintest=epsilon + 2 * excess,
        **attack.curve(tally.above, tally.runs),
    )


def _least(passes: Callable[[float], bool], low: float, high: float) -> float:
    """Return about the least number in a range that passes, or infinity if none does."""
    if not passes(high):
        return math.inf
    for _ in range(12):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if passes(middle) else (middle, high)
    return high


def describe_nans(counts: np.ndarray) -> str:
    """Say how many runs on each side gave NaN."""
    return f"NaN in {counts[0]:,} of the runs on A and {counts[1]:,} on B"
