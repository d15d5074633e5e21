"""The promise that an audit tests, and what it found, in words and as a curve."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy.special

from dpjax.audit.bounds import Rule
from dpjax.errors import InputError, count, positive, real
from dpjax.privacy.guarantee import METRIC
from dpjax.privacy.secure_keys import seed_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes

VIOLATED, SURVIVED, INCONCLUSIVE = "violated", "no violation found", "inconclusive"
COVERED, NOT_COVERED, LEFT = "covered", "not covered", "left to the statistical audit"
NOISE_CALLS = "its noise calls"  # the score of a verdict that comes from inside
_FEW_ALARMS = 100  # with fewer, chance alone moves a measured rate by over a tenth


class Promise(NamedTuple):
    """What an audit from inside holds a mechanism to."""

    epsilon: float
    delta: float
    last_bits: bool  # whether a leak through the last bits of floats counts


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inside:
    """What a pair of neighbours spends at a mechanism's noise calls.

    Attributes:
        verdict: "covered", "not covered" or "left to the statistical audit".
        finding: What was measured or is wrong, or why nothing could be decided.
        calls: How many arrays got noise in one run. It is 0 if the mechanism failed.
        share: What was spent, over what is allowed: of ε, or with sampling of a step's sensitivity.
        epsilon: What the pair spends. With sampling it is worked out only for an excess.
        mu: The same as μ-GDP, if all the noise is Gaussian and nothing is sampled.
        site: The line of the call that spends most, or that is wrong.
    """

    verdict: str
    finding: str
    calls: int
    share: float = 0.0
    epsilon: float | None = None
    mu: float | None = None
    site: str = ""

    def __str__(self) -> str:
        if self.verdict == LEFT:
            return f"It was not audited from inside, as {self.finding}."
        covers = "covers" if self.verdict == COVERED else "does not cover"
        calls = "its noise call" if self.calls == 1 else f"its {self.calls:,} noise calls"
        return f"From inside, the noise {covers} the promise. In {calls}, {self.finding}."


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Audit:
    """What an audit found. It can show that a promise is false, and never that it is true.

    Attributes:
        verdict: "violated", "no violation found" or "inconclusive".
        lower_bound: On the mechanism's true ε at `delta`, with probability `confidence`. For
            a violation that was found from inside, it is the ε that the noise covers.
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
        inside: What the audit from inside found, if there was one.
    """

    verdict: str
    lower_bound: float = 0.0
    estimate: float = 0.0
    upper_bound: float = 0.0
    detectable: float = 0.0
    epsilon: float
    delta: float
    confidence: float
    gaussian: bool = False
    runs: int = 0
    score: str = ""
    false_alarms: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0), repr=False)
    misses: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0), repr=False)
    notes: tuple[str, ...] = ()
    counted: int = 0
    rarest: float = math.inf
    faintest: float = math.inf
    neighbours: tuple[Any, Any] | None = dataclasses.field(default=None, repr=False)
    script: Path | None = None
    canaries: int = 0
    inside: Inside | None = None

    @property
    def violated(self) -> bool:
        """Return whether the promise was shown to be false."""
        return self.verdict == VIOLATED

    def __str__(self) -> str:
        promise = f"{self.epsilon:.4g} was promised"
        if self.score == NOISE_CALLS:
            lines = [f"{self.verdict}: epsilon={promise}, at delta={self.delta:g}."]
        else:
            assumed = ", if its noise is Gaussian" if self.gaussian else ""
            lines = [
                f"{self.verdict}: epsilon is at least {self.lower_bound:.4g} at delta="
                f"{self.delta:g} ({100 * self.confidence:.4g}% confidence{assumed}); {promise}."
            ]
            if not self.canaries:
                looked = f" The best test looked at {self.score}." if self.score else ""
                lines.append(f"It ran {self.runs:,} times on each side.{looked}")
        lines += self.notes
        if self.verdict == SURVIVED and self.rarest < 1:
            common = f"an epsilon above {self.faintest:.3g} in an event of half the runs, or "
            lines.append(
                "These runs cannot rule out an excess. On this pair they would probably have shown "
                f"{common if self.faintest < math.inf else ''}an output that only one side gives, "
                f"if its chance is above {self.rarest:.1g}. Too little Gaussian noise shows only "
                "in rare events, and a leak that no score looks for is missed however large."
            )
        if self.inside:
            lines.append(str(self.inside))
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
        least = 0.5 / (self.counted or self.runs or 10**6)
        gain, left = math.exp(min(self.epsilon, 700)), 1 - self.delta
        rates = np.union1d(np.geomspace(least, 1, 200), np.linspace(0, 1, 200)[0 if log else 1 :])
        limit = np.maximum(np.maximum(left - gain * rates, (left - rates) / gain), 0)
        promised: dict[str, Any] = {
            "color": "black",
            "linewidth": 1,
            "label": f"promised, ε={self.epsilon:.3g}",
        }
        measured: dict[str, Any] = {"color": "#d55e00", "label": "measured"}
        if self.score == NOISE_CALLS:
            measured["label"] = "from its noise calls"
        forbidden: dict[str, Any] = {"color": "0.9", "label": "ruled out by the promise"}
        if log:
            axes.fill_between(rates, 1 - limit, 1, **forbidden)
            axes.plot(rates, 1 - limit, **promised)
            axes.plot(np.maximum(self.false_alarms, least), 1 - self.misses, **measured)
            other: dict[str, Any] = measured | {"linestyle": "--", "label": "with A and B swapped"}
            axes.plot(np.maximum(self.misses, least), 1 - self.false_alarms, **other)
            if self.score != NOISE_CALLS:
                rare = f"noisy: under {_FEW_ALARMS} false alarms"
                tint: dict[str, Any] = {"color": "#56b4e9", "alpha": 0.2, "linewidth": 0}
                axes.axvspan(least / 2, min(2 * _FEW_ALARMS * least, 1), label=rare, **tint)
            axes.set(xscale="log", yscale="log", xlim=(least / 2, 1), ylim=(least, 1.5))
        else:
            axes.fill_between(rates, 0, limit, **forbidden)
            axes.plot(rates, limit, **promised)
            if len(self.misses):
                axes.plot(np.r_[1, self.false_alarms, 0], np.r_[0, self.misses, 1], **measured)
        axes.set(xlabel="false alarm rate", ylabel="detection rate" if log else "miss rate")
        axes.legend(fontsize=8, loc="lower right" if log else "upper right")


def from_inside_alone(inside: Inside, epsilon: float, rule: Rule) -> Audit:
    """Return the audit that rests on the noise calls alone. Gaussian ones have an exact curve."""
    verdict = {COVERED: SURVIVED, NOT_COVERED: VIOLATED, LEFT: INCONCLUSIVE}[inside.verdict]
    spent = inside.epsilon or 0.0
    thresholds = np.linspace(-5, 5, 201) if inside.mu else np.zeros(0)
    return Audit(
        verdict=verdict,
        lower_bound=spent if verdict == VIOLATED else 0.0,
        estimate=spent,
        upper_bound=spent,
        detectable=math.inf,
        epsilon=epsilon,
        delta=rule.delta,
        confidence=rule.confidence,
        score=NOISE_CALLS,
        false_alarms=scipy.special.ndtr(-thresholds),
        misses=scipy.special.ndtr(thresholds - (inside.mu or 0)),
        inside=inside,
    )


def checked_runs(runs: float, from_inside: bool) -> int:
    """Return the number of runs, which may be 0 only if there is an audit from inside."""
    runs = count("runs", runs, least=0)
    if not (runs or from_inside):
        raise InputError("with 0 runs and no audit from inside, nothing would be tested")
    return runs


def check_functions(mechanism: object, score: object) -> None:
    """Refuse a mechanism or a score that cannot be called."""
    if not callable(mechanism):
        raise InputError(f"the mechanism must be a function, got {type(mechanism).__name__}")
    if score is not None and not callable(score):
        raise InputError(f"the score must be a function, got {type(score).__name__}")


def checked_seed(seed: int) -> int:
    """Return the seed, if it is one that `seeded_key` takes."""
    seed_words(seed)
    return int(seed)


def checked_confidence(confidence: float) -> float:
    """Return the confidence, if it is at least 0.5 and below 1."""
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


def host_notes(why: str) -> list[str]:
    """Return the note that says why JAX did not run the mechanism, if there is a reason."""
    return [f"It ran as plain Python, one call at a time, as it {why}."] if why else []
