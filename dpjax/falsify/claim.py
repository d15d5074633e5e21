"""The definition of a claim, the checks that decide it, and the plots of its figure."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dpjax.errors import InputError, unknown
from dpjax.sweep import Experiment
from dpjax.sweep.intervals import Estimate

if TYPE_CHECKING:  # defining a claim loads no plotting code
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from dpjax.sweep.results import Results

SUPPORTED, REFUTED, INCONCLUSIVE = "supported", "refuted", "inconclusive"
PUBLISHED, OURS = "published", "ours"
CONTROL = ".control"  # ends the name of a control, whose verdict is not the claim's

Measured = Sequence[float] | Estimate  # a value, and the ends of its 95% interval


@dataclasses.dataclass(frozen=True)
class Check:
    """A measured statistic beside the range that a claim allows it. `check` makes one.

    Attributes:
        statistic: What was measured, in words.
        estimate: Its value.
        low: The low end of its 95% interval.
        high: The high end.
        least: The least value that the claim allows.
        most: The greatest.
        verdict: "supported", "refuted" or "inconclusive".
    """

    statistic: str
    estimate: float
    low: float
    high: float
    least: float
    most: float
    verdict: str


def check(
    statistic: str, measured: Measured, *, least: float = -math.inf, most: float = math.inf
) -> Check:
    """Judge a measurement against the range that a claim allows.

    It is supported if the whole interval is allowed, refuted if none of it is, and else
    inconclusive.

    Args:
        statistic: What was measured, in words.
        measured: `(estimate, low, high)`, or what `results.slope` or `results.measure` returns.
        least: The least value allowed. Give this, `most` or both.
        most: The greatest value allowed.

    Returns:
        The check, with its `verdict`.

    Examples:
        >>> from dpjax import falsify
        >>> slope = (-1.0, -1.1, -0.9)
        >>> [falsify.check("slope", slope, most=most).verdict for most in (-0.5, -1.0, -2.0)]
        ['supported', 'inconclusive', 'refuted']
    """
    if least == -math.inf and most == math.inf:
        raise InputError(f"the check of {statistic!r} cannot fail; give it least= or most=")
    numbers = dataclasses.astuple(measured) if isinstance(measured, Estimate) else measured
    estimate, low, high = map(float, numbers)
    if low > high:
        raise InputError(f"the interval of {statistic!r} is reversed: {low:g} to {high:g}")
    verdict = INCONCLUSIVE
    if least <= low and high <= most:
        verdict = SUPPORTED
    elif high < least or low > most:
        verdict = REFUTED
    return Check(statistic, estimate, low, high, least, most, verdict)


def flips(verdict: str, control: str) -> bool:
    """Return whether a control reached the opposite verdict. An inconclusive one has not."""
    return {verdict, control} == {SUPPORTED, REFUTED}


def deciding(checks: Sequence[Check]) -> Check:
    """Return the check that decides a claim: a refuted one, or else an inconclusive one."""
    return min(checks, key=lambda each: (REFUTED, INCONCLUSIVE, SUPPORTED).index(each.verdict))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Claim:
    """A statement to put on trial, with the rule that would refute it.

    A user's file names one `claim`, and the `experiment` that tests it.

    Attributes:
        statement: What is claimed.
        source: Where it is claimed.
        rule: In words, what would refute it.
        judge: `results -> Check`, or a list of them. It gets what a summary stage does. One
            refuted check refutes the claim, which is supported only if all are.
        control: Settings at which the verdict is known to be the other one.
        kind: "published" if a paper states it and it is tested under the paper's own hypotheses,
            and otherwise "ours". Only a published claim counts against a paper.
        caveat: What the verdict must not be read without, in a line: that nothing is learnt, say,
            or that a stand-in is tested. It stands beside the verdict in every table.
        limits: Which version of the claim is tested, and what the test cannot show.
        draw: `(figure, results)`, on an empty matplotlib figure. By default it shows the checks.
        trials: The trials at each point. This and the rest are as in an experiment's YAML file.
        grid: A value or a list for each key; every combination runs.
        vary: Lists for keys to vary one at a time around `grid`.
        quick: What `quick=true` sets.
        experiment: The one that tests it. For a user's claim this is its file's `experiment`.
    """

    statement: str
    source: str
    rule: str
    judge: Callable[["Results"], Check | Sequence[Check]]
    control: Mapping[str, Any]
    kind: str = OURS
    caveat: str = ""
    limits: str = ""
    draw: Callable[["Figure", "Results"], object] | None = None
    trials: int = 100
    grid: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    vary: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    quick: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    experiment: Experiment | None = None

    def __post_init__(self) -> None:
        if self.kind not in (PUBLISHED, OURS):
            raise unknown("kind", self.kind, (PUBLISHED, OURS))


_COLOURS = {SUPPORTED: "#009e73", REFUTED: "#d55e00", INCONCLUSIVE: "0.4"}


def plot(
    axes: "Axes", points: "pd.DataFrame", x: str, y: str, by: str | None = None, **labels: Any
) -> None:
    """Plot a metric's means with their 95% intervals, for a claim's figure.

    Args:
        axes: The matplotlib axes to draw on.
        points: `results.points`, or some of its rows.
        x: The column on the horizontal axis.
        y: The metric on the vertical axis.
        by: A column that gets one line for each of its values.
        **labels: For matplotlib's `axes.set`. Both axes are logarithmic unless these say otherwise.
    """
    from dpjax.sweep import style  # it loads matplotlib

    points = points.sort_values(x)
    is_share = style.is_share(y, points[y])
    for value, line in points.groupby(by) if by else [(None, points)]:
        key = "method" if isinstance(value, str) else str(by)  # text needs no key before it
        short = f"{value:g}" if isinstance(value, float) else value
        name = style.describe({key: short}, style.SCREEN) or None
        half = line[f"{y}_high"] - line[y]
        bars = [half.clip(upper=line[y]), half.clip(upper=1 - line[y])] if is_share else half
        axes.errorbar(line[x], line[y], bars, fmt=".-", label=name)
    usual: dict[str, object] = {"xscale": "log", "yscale": "log"}
    usual |= {"xlabel": style.label(x), "ylabel": style.label(y)}
    if is_share and labels.get("yscale") == "linear":
        usual["ylim"] = (0, 1)
    axes.autoscale(axis="y")  # an earlier call may have ended it at 1
    axes.set(**usual | labels)
    if is_share:
        style.keep_within_one(axes)
    if len(ticks := sorted(points[x].unique())) <= 7 and not isinstance(ticks[0], str):
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_xticks([], minor=True)
    axes.grid(alpha=0.25)
    if by:
        axes.legend(fontsize=8)


def draw_checks(figure: "Figure", checks: Sequence[Check]) -> None:
    """Draw each check's interval over the range that the claim allows."""
    for axes, each in zip(figure.subplots(len(checks), squeeze=False)[:, 0], checks, strict=True):
        numbers = (each.estimate, each.low, each.high, each.least, each.most)
        finite = list(filter(math.isfinite, numbers))
        margin = (max(finite) - min(finite)) / 4 or 1
        left, right = min(finite) - margin, max(finite) + margin
        axes.axvspan(max(each.least, left), min(each.most, right), color="0.9")
        axes.plot(
            [each.low, each.high], [0, 0], "|-", each.estimate, 0, "o", color=_COLOURS[each.verdict]
        )
        axes.set(xlim=(left, right), yticks=[])
        axes.set_title(f"{each.statistic} (grey is allowed)", fontsize=10, parse_math=False)
