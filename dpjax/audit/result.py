"""The promise that an audit tests, and what it found, in words and as a curve."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dpjax.audit.bounds import Rule
from dpjax.audit.scores import LAST_BITS
from dpjax.errors import InputError, positive, real
from dpjax.privacy.guarantee import METRIC
from dpjax.privacy.secure_keys import seed_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes

VIOLATED, SURVIVED, INCONCLUSIVE = "violated", "no violation found", "inconclusive"

_ENOUGH = 1000  # fewer runs would miss even half the noise
_SIGHTINGS = 10  # times e^ε, for a score to learn an output and for it to be chosen


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Audit:
    """What an audit found. It can show that a promise is false, and never that it is true.

    Attributes:
        verdict: "violated", "no violation found" or "inconclusive".
        lower_bound: On the mechanism's true ε at `delta`, with probability `confidence`.
        estimate: The ε of the best test that was counted.
        upper_bound: On that test's ε, and not on the mechanism's. Both are capped at `detectable`.
        detectable: The bound of a test that never errs. No result of these runs can pass it, and
            a true ε far above it can still be missed: see `rarest`.
        epsilon: The promise, times the distance for a metric guarantee.
        delta: The δ at which ε was bounded.
        confidence: The least probability that `lower_bound` holds.
        gaussian: Whether the bounds assume that the noise is Gaussian.
        runs: How often the mechanism ran on each neighbour. A search counts all its pairs.
        score: What told the neighbours apart best.
        false_alarms: For each threshold, the share of A's runs that look like B.
        misses: The share of B's runs that look like A.
        notes: What else the user should know.
        counted: The runs on each side, or the canaries, that the bound and the curve rest on.
        rarest: About the least chance at which these runs catch an output that only one neighbour
            gives. Infinite if they could catch none.
        faintest: About the least true ε that they catch, in an event that happens half the time.
        neighbours: The pair that a search found, in the form of its example.
        script: The file that reproduces a search's violation, if one was written.
        canaries: How many were planted, in an audit of one training run.
    """

    verdict: str
    lower_bound: float
    estimate: float
    upper_bound: float
    detectable: float
    epsilon: float
    delta: float
    confidence: float
    gaussian: bool
    runs: int
    score: str
    false_alarms: np.ndarray = dataclasses.field(repr=False)
    misses: np.ndarray = dataclasses.field(repr=False)
    notes: tuple[str, ...] = ()
    counted: int = 0
    rarest: float = math.inf
    faintest: float = math.inf
    neighbours: tuple[Any, Any] | None = dataclasses.field(default=None, repr=False)
    script: Path | None = None
    canaries: int = 0

    @property
    def violated(self) -> bool:
        """Whether the lower bound is above the promise."""
        return self.verdict == VIOLATED

    def __str__(self) -> str:
        assumed = ", if its noise is Gaussian" if self.gaussian else ""
        bound = (
            f"{self.verdict}: epsilon is at least {self.lower_bound:.4g} at delta={self.delta:g} "
            f"({100 * self.confidence:.4g}% confidence{assumed}); {self.epsilon:.4g} was promised."
        )
        lines = [bound, *self.notes]
        if not self.canaries:
            looked = f" The best test looked at {self.score}." if self.score else ""
            lines.insert(1, f"It ran {self.runs:,} times on each side.{looked}")
        if self.verdict == SURVIVED and self.rarest < 1:
            common = f"a common event whose epsilon is above {self.faintest:.3g}, or "
            lines.append(
                f"On this pair the runs could catch {common if self.faintest < math.inf else ''}"
                f"an output that only one side gives, if its chance is above {self.rarest:.1g}. A "
                "rarer leak, or one that no score looks for, is missed however large its epsilon."
            )
        if self.script:
            lines.append(f"To reproduce it: {self.script}")
        return "\n".join(lines)

    def draw(self, axes: "Axes", *, log: bool = False) -> None:
        """Plot the measured trade-off between false alarms and misses against the promised one.

        Args:
            axes: The matplotlib axes to draw on.
            log: Show how often each test's event happens, on logarithmic axes, where small rates
                can be seen.
        """
        least = 0.5 / max(self.counted or self.runs, 1)
        gain, left = math.exp(min(self.epsilon, 700)), 1 - self.delta
        rates = np.union1d(np.geomspace(least, 1, 200), np.linspace(0, 1, 200)[0 if log else 1 :])
        limit = np.maximum(np.maximum(left - gain * rates, (left - rates) / gain), 0)
        promised: dict[str, Any] = {
            "color": "black",
            "linewidth": 1,
            "label": f"promised, ε={self.epsilon:.3g}",
        }
        measured: dict[str, Any] = {"color": "#d55e00", "label": "measured"}
        forbidden: dict[str, Any] = {"color": "0.9", "label": "ruled out by the promise"}
        if log:
            axes.fill_between(rates, 1 - limit, 1, **forbidden)
            axes.plot(rates, 1 - limit, **promised)
            axes.plot(np.maximum(self.false_alarms, least), 1 - self.misses, **measured)
            other = measured | {"linestyle": "--", "label": "with A and B swapped"}
            axes.plot(np.maximum(self.misses, least), 1 - self.false_alarms, **other)
            axes.set(xscale="log", yscale="log", xlim=(least / 2, 1), ylim=(least, 1.5))
        else:
            axes.fill_between(rates, 0, limit, **forbidden)
            axes.plot(rates, limit, **promised)
            if len(self.misses):
                axes.plot(np.r_[1, self.false_alarms, 0], np.r_[0, self.misses, 1], **measured)
        axes.set(xlabel="false alarm rate", ylabel="detection rate" if log else "miss rate")
        axes.legend(fontsize=8, loc="lower right" if log else "upper right")


def check_functions(mechanism: object, score: object) -> None:
    if not callable(mechanism):
        raise InputError(f"the mechanism must be a function, got {type(mechanism).__name__}")
    if score is not None and not callable(score):
        raise InputError(f"the score must be a function, got {type(score).__name__}")


def checked_seed(seed: int) -> int:
    seed_words(seed)
    return int(seed)


def checked_confidence(confidence: float) -> float:
    if not 0.5 <= real("confidence", confidence) < 1:
        raise InputError(f"confidence must be at least 0.5 and below 1, got {confidence}")
    return float(confidence)


def checked_promise(
    mechanism: object,
    epsilon: float | None,
    delta: float | None,
    distance: float | None,
    confidence: float,
    gaussian: bool,
) -> tuple[float, Rule]:
    """Check the promise to test, and return its ε and the rule that turns counts into bounds."""
    guarantee = getattr(mechanism, "guarantee", None)
    if epsilon is None and guarantee is None:
        raise InputError("the mechanism has no guarantee of its own; give the epsilon to test")
    if getattr(guarantee, "adjacency", None) == METRIC and distance is None:
        raise InputError("the guarantee is a metric one; give the distance between the neighbours")
    epsilon = real("epsilon", getattr(guarantee, "epsilon", 0) if epsilon is None else epsilon)
    delta = real("delta", getattr(guarantee, "delta", 0) if delta is None else delta)
    if not 0 <= epsilon < math.inf:
        raise InputError(f"epsilon must be at least 0 and finite, got {epsilon}")
    if not 0 <= delta < 1 or (gaussian and not delta):
        raise InputError(
            f"delta must be {'above' if gaussian else 'at least'} 0 and below 1, got {delta}"
        )
    scale = 1 if distance is None else positive("distance", distance)
    return epsilon * scale, Rule(delta, checked_confidence(confidence), bool(gaussian))


def decide_verdict(
    low: float, epsilon: float, most: float, runs: int, nan_counts: np.ndarray, score: str
) -> tuple[str, list[str]]:
    """Return the verdict and its notes. `most` is the bound of a test that never errs."""
    notes = [f"The mechanism returned {describe_nans(nan_counts)}."] if nan_counts.any() else []
    if low > epsilon:
        bits = (
            "Noise that is drawn in floats leaks through their rounding; dpjax.privacy's does not. "
            "To test the rest of the mechanism, set last_bits=False (--no-last-bits)."
        )
        return VIOLATED, [*notes, bits] if score == LAST_BITS else notes
    if np.count_nonzero(nan_counts) == 1:
        rare = "That is a leak, too rare for these runs to put it past delta."
        return INCONCLUSIVE, [*notes, rare]
    if runs < _ENOUGH or most <= epsilon:
        return INCONCLUSIVE, ["These runs are too few: use more, or audit at a smaller epsilon."]
    return SURVIVED, notes


def describe_nans(counts: np.ndarray) -> str:
    return f"NaN in {counts[0]:,} of the runs on A and {counts[1]:,} on B"


def host_notes(why: str) -> list[str]:
    return [f"It ran as plain Python, one call at a time, as it {why}."] if why else []


def detection_limits(
    bound: Callable[[float, float], float], epsilon: float, learnt: int
) -> dict[str, Any]:
    """Return an `Audit`'s `rarest` and `faintest`, given the bound that two rates would give.

    `learnt` is the number of runs that had to show an event for it to be counted.
    """

    def least(passes: Callable[[float], bool], low: float, high: float) -> float:
        if not passes(high):
            return math.inf
        for _ in range(12):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if passes(middle) else (middle, high)
        return high

    rate = least(lambda rate: bound(rate, 0) > epsilon, 1e-10, 1)
    excess = least(lambda more: bound(0.5, 0.5 * math.exp(-epsilon - more)) > epsilon, 1e-5, 20)
    # At those values the bound passes the promise half the time, so both are doubled.
    rarest = max(2 * rate, _SIGHTINGS * math.exp(min(epsilon, 700)) / max(learnt, 1))
    return {"rarest": rarest if rarest < 1 else math.inf, "faintest": epsilon + 2 * excess}
