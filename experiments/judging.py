"""What the claims of several papers share: statistics, and the audit of a method."""

from __future__ import annotations

import dataclasses
import math
import types
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from dpjax import falsify, sweep
from dpjax.audit import Audit
from dpjax.audit.bounds import rate_interval
from dpjax.audit.methods import audit_pairs, hardest
from dpjax.audit.result import SURVIVED, VIOLATED
from dpjax.errors import count, unknown
from dpjax.experiments import audits
from dpjax.falsify import Check
from dpjax.falsify.claim import INCONCLUSIVE, REFUTED, SUPPORTED, Measured
from dpjax.sweep.experiment import own_options

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


def points_along(results: sweep.Results, key: str, *, by: str | None = None) -> pd.DataFrame:
    """Return the points along `key`, in a sweep whose keys vary one at a time.

    They are those that share their other keys, except `by`, with the most other points.
    """
    asked = results.asked
    others = [other for other in results.axes if other not in (key, by)]
    if not others:
        return results.points
    counts = asked.groupby(others)[key].transform("nunique")
    if counts.max() == 1:
        return results.points[:1]
    return results.points.loc[asked.index[counts == counts.max()]]


def share_interval(share: float, size: int) -> tuple[float, float, float]:
    """Return a share of `size` independent cases, and its 95% Clopper-Pearson interval.

    Resampling would give no interval for a share of 0 or 1.
    """
    low, high = rate_interval(round(share * size), size, 0.025)
    return share, float(low), float(high)


LEARNS = 0.5  # a method has learnt if it is under this share of the trivial answer's error


def precondition(statistic: str, measured: Measured, **allowed: float) -> falsify.Check:
    """Return a check that a test means something. Failing it is inconclusive, not refuting."""
    found = falsify.check(statistic, measured, **allowed)
    return dataclasses.replace(found, verdict=INCONCLUSIVE) if found.verdict == REFUTED else found


# A claim that a method is private is decided by one audit, at the ε that was asked.

AUDIT_RULE = (
    "Refuted if an audit on the method's hardest neighbours puts ε above the promise, with 95% "
    "confidence. Supported means only that it found no violation."
)
_NUMBERS = ("estimate", "lower_bound", "upper_bound")
_CURVE = 400  # points


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuditConfig(sweep.Config):
    method: str
    epsilon: float = 1.0
    delta: float = 1e-5
    runs: int = 10**6
    neighbours: str | None = None  # one pair's name; by default all
    options: str | None = None


def audit_experiment(name: str) -> sweep.Experiment:
    """Return an experiment that audits a method of this family on its hardest neighbours."""
    family = audits.FAMILIES[name]

    def prepare(config: AuditConfig) -> sweep.Setup:
        count("runs", config.runs)
        pairs = hardest(family, config.method, config.epsilon, config.delta, **own_options(config))
        if config.neighbours is not None:
            if config.neighbours not in pairs:
                raise unknown("pair", config.neighbours, pairs)
            pairs = {config.neighbours: pairs[config.neighbours]}
        return sweep.Setup((config, pairs))

    metrics = (*_NUMBERS, "violated", "survived")
    return sweep.Experiment(
        config=AuditConfig,
        family=family,
        prepare=prepare,
        trial=_audit_trial,
        metrics=metrics,
        jit=False,
    )


def judge_audit(results: sweep.Results) -> Check:
    """Return the verdict of the mildest trial, so that repeating adds no false alarms."""
    row = _mildest(results)
    verdict = REFUTED if row.violated else SUPPORTED if row.survived else INCONCLUSIVE
    estimate, low, high = row[list(_NUMBERS)]
    return Check("ε shown by the best test", estimate, low, high, -math.inf, row.epsilon, verdict)


def draw_audit(figure: Figure, results: sweep.Results) -> None:
    """Draw the mildest trial's trade-off curve, on linear and on logarithmic axes."""
    row = _mildest(results)
    false_alarms, misses = results.arrays(results.points.index[0])["curve"][row.trial]
    curve = {"false_alarms": false_alarms, "misses": misses, "counted": row.runs}
    found: Any = types.SimpleNamespace(**row, **curve)  # what Audit.draw reads, from the stored row
    for axes, log in zip(figure.subplots(1, 2), (False, True), strict=True):
        Audit.draw(found, axes, log=log)


def _mildest(results: sweep.Results) -> pd.Series:
    """Return the row of the trial with the lowest bound on ε."""
    return results.rows().sort_values("lower_bound").iloc[0]


def _audit_trial(key: jax.Array, _: None, args: tuple[AuditConfig, dict]) -> dict[str, Any]:
    """Audit every pair, and return the bounds and the curve of the worst."""
    config, pairs = args
    options = {name: getattr(config, name) for name in ("epsilon", "delta", "runs")}
    seed = int(jax.random.key_data(key)[0])
    # A paper's claim is about real numbers, so leaks through rounding do not count.
    audited = audit_pairs(
        pairs, as_asked=True, seed=seed, last_bits=False, from_inside=False, **options
    )
    worst = next(iter(audited.values()))
    kept = np.linspace(0, len(worst.misses) - 1, _CURVE).round().astype(int)
    return {name: getattr(worst, name) for name in _NUMBERS} | {
        "violated": worst.verdict == VIOLATED,
        "survived": worst.verdict == SURVIVED,
        "curve": np.stack([worst.false_alarms, worst.misses])[:, kept],
    }
