"""Audits against the clock, whose bounds hold whenever they stop."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dpjax.audit.bounds import EVENTS, Attack, anytime_bound
from dpjax.audit.result import (
    INCONCLUSIVE,
    VIOLATED,
    Audit,
    decide_verdict,
    detection_limits,
    host_notes,
)
from dpjax.audit.scores import Score
from dpjax.audit.searching import tasks
from dpjax.audit.searching.pool import Plan, Pool
from dpjax.audit.searching.workers import Job
from dpjax.errors import InputError

_CHUNK_SECONDS = 0.25


@dataclasses.dataclass
class Tally:
    """One test's counts so far."""

    pair: Sequence[Any]
    label: Any  # what the search calls the pair
    attack: Attack
    score: Score
    learnt: int
    counts: list[np.ndarray]
    risk: float = 0
    runs: int = 0
    bound: float = 0


class SequentialTests:
    """Tests on fresh runs, each of which may stop at any time, and which share the risk of error.

    The j-th early test risks 1/(2j(j + 1)) of the whole, and the last one all that is left.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool, self.plan = pool, pool.plan
        self.tallies: list[Tally] = []
        self.failure: Exception | None = None
        self.has_finished = False  # whether the last test, which takes all the risk, has begun

    @property
    def is_over(self) -> bool:
        return self.plan.stop_early and any(x.bound > self.plan.epsilon for x in self.tallies)

    def early(self, pair: Sequence[Any], runs: int, last_bits: bool, label: Any = None) -> None:
        """Learn on `runs`, and count only if that promises a violation."""
        pool, pace, j = self.pool, self.pool.pace, len(self.tallies) + 1
        most = int(min(max(8 * runs, 1024), (self.plan.runs - pool.runs) / 4 + 1))
        tally = self._learn(pair, label, pool.rounded(max(runs, 64)), most, last_bits)
        if tally and tally.attack.merit > self.plan.epsilon:
            tally.risk = (1 - self.plan.rule.confidence) / (2 * j * (j + 1))
            self._count(tally, most, 0.8)
        pool.pace = pace  # of the usual pair

    def last(self, pair: Sequence[Any], label: Any = None) -> None:
        """Spend all that is left on one pair."""
        left = self.pool.affordable(0.8)
        runs = self.pool.rounded(left / 4)
        if tally := self._learn(pair, label, runs, max(left, 1), self.plan.last_bits):
            tally.risk = 1 - self.plan.rule.confidence - sum(each.risk for each in self.tallies)
            self.has_finished = True
            self._count(tally, math.inf, 0.98)

    def _learn(
        self, pair: Sequence[Any], label: Any, runs: int, most: int, bits: bool
    ) -> Tally | None:
        pool, stream = self.pool, self.pool.new_stream()
        how = {"test_runs": most, "last_bits": bits, "keep": True}
        (found,) = pool.map(lambda _: pool.appraisal(pair, stream, runs, 0.3, **how), [0], runs)
        if not isinstance(found, tasks.Appraisal):
            self.failure = found or self.failure
            return None
        attack = found.usual
        if found.bits and attack.merit <= self.plan.epsilon < found.bits.merit:
            attack = found.bits  # only now, as it would hide any other fault
        counts = [np.zeros(shape, int) for shape in ((2, len(attack.thresholds)), EVENTS, 2)]
        return Tally(pair, label, attack, found.scores[attack.score], found.runs // 2, counts)

    def _count(self, tally: Tally, most: float, until: float) -> None:
        self.tallies.append(tally)
        pool, stream, batch = self.pool, self.pool.new_stream(), self.pool.probe.batch
        task = functools.partial(
            tasks.count, pair=tally.pair, stream=stream, score=tally.score, attack=tally.attack
        )
        size, workers = 32, len(pool.workers)

        def job(runs: range) -> Job | None:
            return pool.job((stream, runs.start), len(runs), functools.partial(task, runs=runs))

        end = pool.start + until * self.plan.seconds
        while tally.runs < most and not self.is_over and time.monotonic() < end:
            fair = min(_CHUNK_SECONDS / pool.pace, (self.plan.runs - pool.runs) / workers)
            size = max(int(min(2 * size, fair)) // batch, 1) * batch
            chunks = [
                range(x, x + size) for x in range(tally.runs, tally.runs + workers * size, size)
            ]
            # Only an unbroken run of chunks counts, so what is left out cannot bias the rest.
            for counts in pool.map(job, chunks, size):
                if not isinstance(counts, list):
                    self.failure, most = counts or self.failure, 0
                    break
                tally.counts = [x + y for x, y in zip(tally.counts, counts, strict=True)]
                tally.runs += size
            tally.bound = max(tally.bound, self._bound(tally))

    def _bound(self, tally: Tally) -> float:
        (above, both, _), attack, runs = tally.counts, tally.attack, tally.runs
        if not attack.above:
            both = runs - above[:, attack.chosen].sum(0) + both
        events = zip(*attack.hits(above, runs), both, strict=True)
        delta = self.plan.rule.delta
        return max(anytime_bound(*event, runs, delta, tally.risk / EVENTS) for event in events)

    def best(self) -> Tally | None:
        """Return the test with the highest bound, or with the most runs if none is a violation."""
        counted = [tally for tally in self.tallies if tally.runs]
        proved = [tally for tally in counted if tally.bound > self.plan.epsilon]
        if proved:
            return max(proved, key=lambda tally: tally.bound)
        return max(counted, key=lambda tally: tally.runs, default=None)

    def is_faithful(self) -> bool:
        """Return whether the compiled runs behind a violation stand for real calls."""
        tally, pool = self.best(), self.pool
        if not (tally and tally.bound > self.plan.epsilon and self.plan.host is None):
            return True
        seconds = min((pool.deadline - time.monotonic()) / 2, 4)
        task = functools.partial(tasks.is_faithful, pair=tally.pair, seconds=seconds)
        return pool.map(lambda task: pool.job((0, 0), 0, task), [task], 0) != [False]


def run_session(
    plan: Plan,
    first: Sequence[Any],
    safe: Sequence[Any],
    work: Callable[[SequentialTests], Callable[[Audit], Audit]],
) -> Audit:
    """Run one audit against the clock, from starting its workers to its verdict.

    `work` runs the tests, and returns a function that adds what it knows to their result.
    """
    with contextlib.closing(Pool(plan)) as pool:
        if not pool.open(first, safe):
            return _inconclusive(plan, 0, "Time ran out before the mechanism had first returned.")
        tests = SequentialTests(pool)
        amend = work(tests)
        is_faithful = tests.is_faithful()
    if not is_faithful:  # nothing that was counted stands
        left = max(pool.deadline - time.monotonic(), 1e-3), max(plan.runs - pool.runs, 1)
        again = dataclasses.replace(plan, host=True, seconds=left[0], runs=left[1])
        found = run_session(again, first, safe, work)
        notes = host_notes("may draw random numbers from something other than its key")
        return dataclasses.replace(found, notes=(*found.notes, *notes))
    if tally := tests.best():
        if isinstance(tests.failure, InputError):
            pool.notes.append(f"A test ended early, as {tests.failure}.")
        return amend(_result(pool, tally))
    if isinstance(tests.failure, InputError):
        raise tests.failure
    why = "The time or the runs ran out before any could be counted: allow more."
    return amend(_inconclusive(plan, pool.runs, why))


def audit_in_time(plan: Plan, a: Any, b: Any) -> Audit:
    """Test one pair with ever more runs, until a violation is proved or the budget is spent."""

    def work(tests: SequentialTests) -> Callable[[Audit], Audit]:
        pool, runs = tests.pool, max(tests.pool.probe.batch, 128)
        while not tests.is_over and runs == pool.rounded(runs) and pool.spent(runs) < 0.15:
            tests.early((a, b), runs, last_bits=plan.last_bits and runs >= 2**13)
            runs *= 4
        if not tests.is_over:
            tests.last((a, b))
        if isinstance(tests.failure, InputError) and not tests.is_over:
            raise tests.failure
        return lambda found: found

    return run_session(plan, (a, b), (a, b), work)


def _inconclusive(plan: Plan, runs: int, *notes: str) -> Audit:
    return Audit(
        verdict=INCONCLUSIVE,
        lower_bound=0.0,
        estimate=0.0,
        upper_bound=0.0,
        detectable=0.0,
        epsilon=plan.epsilon,
        delta=plan.rule.delta,
        confidence=plan.rule.confidence,
        gaussian=False,
        runs=runs,
        score="",
        false_alarms=np.zeros(0),
        misses=np.zeros(0),
        notes=notes,
    )


def _result(pool: Pool, tally: Tally) -> Audit:
    rule, epsilon = pool.plan.rule, pool.plan.epsilon
    runs, (above, _, nan_counts), attack = tally.runs, tally.counts, tally.attack

    def bound(often: float, seldom: float) -> float:
        on_one, on_other, on_both = runs * often, runs * seldom, runs * often * seldom
        return anytime_bound(on_one, on_other, on_both, runs, rule.delta, tally.risk / EVENTS)

    said, notes = decide_verdict(tally.bound, epsilon, bound(1, 0), runs, nan_counts, attack.score)
    estimate, _, high = attack.best(above, runs, rule)
    if said == VIOLATED and pool.plan.stop_early:
        notes.append(
            "It stopped as soon as it had its proof, so the true epsilon may be far higher."
        )
    return dataclasses.replace(
        _inconclusive(
            pool.plan, pool.runs, *notes, *host_notes(pool.probe.why_on_host), *pool.notes
        ),
        verdict=said,
        lower_bound=tally.bound,
        estimate=max(estimate, tally.bound),
        upper_bound=max(high, tally.bound),
        detectable=bound(1, 0),
        counted=runs,
        score=attack.score,
        **attack.curve(above, runs),
        **detection_limits(bound, epsilon, tally.learnt),
    )
