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
from dpjax.falsify.claim import INCONCLUSIVE, REFUTED, SUPPORTED
from dpjax.sweep.experiment import own_options

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def points_along(results: sweep.Results, key: str, *, by: str | None = None) -> Any:
    """The points along `key`: those that share their other keys with the most others."""
    asked = results.asked
    others = [other for other in results.axes if other not in (key, by)]
    if not others:
        return results.points
    counts = asked.groupby(others)[key].transform("nunique")
    return (
        results.points.loc[asked.index[counts == counts.max()]]
        if counts.max() > 1
        else results.points[:1]
    )


def share_interval(share: float, size: int) -> tuple[float, float, float]:
    """The share of `size` independent cases, with its 95% Clopper-Pearson interval."""
    low, high = rate_interval(round(share * size), size, 0.025)
    return share, float(low), float(high)


LEARNS = 0.5  # of the trivial answer's error


def precondition(statistic: str, measured: Any, **allowed: float) -> falsify.Check:
    """A test in which nothing is learnt cannot support its claim, and does not refute it."""
    found = falsify.check(statistic, measured, **allowed)
    return dataclasses.replace(found, verdict=INCONCLUSIVE) if found.verdict == REFUTED else found


# A claim that a method is private is decided by one audit, at the ε that was asked.

AUDIT_RULE = (
    "Refuted if an audit on the method's hardest neighbours puts ε above the promise, with 95% "
    "confidence. Supported means only that it found no violation."
)
_NUMBERS = ("estimate", "lower_bound", "upper_bound")
_REAL: Any = {"last_bits": False}  # a paper's claim is about real numbers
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
    family = audits.FAMILIES[name]

    def prepare(config: AuditConfig) -> sweep.Setup:
        count("runs", config.runs)
        pairs = hardest(family, config.method, config.epsilon, config.delta, **own_options(config))
        if config.neighbours is not None:
            if config.neighbours not in pairs:
                raise unknown("pair", config.neighbours, pairs)
            pairs = {config.neighbours: pairs[config.neighbours]}
        return sweep.Setup(types.SimpleNamespace(config=config, pairs=pairs))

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
    """Of several trials the mildest counts, so that repeating adds no false alarms."""
    row = _mildest(results)
    verdict = REFUTED if row.violated else SUPPORTED if row.survived else INCONCLUSIVE
    estimate, low, high = row[list(_NUMBERS)]
    return Check("ε shown by the best test", estimate, low, high, -math.inf, row.epsilon, verdict)


def draw_audit(figure: Figure, results: sweep.Results) -> None:
    row = _mildest(results)
    false_alarms, misses = results.arrays(results.points.index[0])["curve"][row.trial]
    found: Any = types.SimpleNamespace(**row, false_alarms=false_alarms, misses=misses)
    for axes, log in zip(figure.subplots(1, 2), (False, True), strict=True):
        Audit.draw(found, axes, log=log)


def _mildest(results: sweep.Results) -> Any:
    return results.rows().sort_values("lower_bound").iloc[0]


def _audit_trial(key: jax.Array, _: None, args: Any) -> dict[str, Any]:
    options = {name: getattr(args.config, name) for name in ("epsilon", "delta", "runs")}
    seed = int(jax.random.key_data(key)[0])
    worst = next(
        iter(audit_pairs(args.pairs, as_asked=True, seed=seed, **options | _REAL).values())
    )
    kept = np.linspace(0, len(worst.misses) - 1, _CURVE).round().astype(int)
    return {name: getattr(worst, name) for name in _NUMBERS} | {
        "violated": worst.verdict == VIOLATED,
        "survived": worst.verdict == SURVIVED,
        "curve": np.stack([worst.false_alarms, worst.misses])[:, kept],
    }
