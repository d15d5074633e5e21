"""Tests against the clock, whose bounds hold whenever they stop."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from dpjax.audit.bounds import EVENTS, anytime_bound
from dpjax.audit.counting import Plan, Tally, conclude
from dpjax.audit.result import INCONCLUSIVE, Audit, from_inside_alone, host_notes
from dpjax.audit.sampler import Appraisal, Sampler
from dpjax.audit.space import Pair
from dpjax.audit.workers import Pool, task
from dpjax.errors import InputError

_CHUNK_SECONDS = 0.25


@dataclasses.dataclass
class Test:
    """One attack on one pair, and the bound that its counts have proved so far."""

    inputs: Sequence[Any]
    pair: Pair | None  # that the inputs stand for, in a search
    tally: Tally
    risk: float
    bound: float = 0


class SequentialTests:
    """Tests on fresh runs, each of which may stop at any time, and which share the risk of error.

    The j-th early test risks 1/(2j(j + 1)) of the whole, and the last one all that is left.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool, self.plan = pool, pool.plan
        self.tests: list[Test] = []
        self.failure: object = None  # the last error that ended a test
        self.has_finished = False  # whether the last test has begun

    @property
    def is_over(self) -> bool:
        """Return whether a violation is proved, and the plan is to stop at one."""
        return self.plan.stop_early and any(x.bound > self.plan.epsilon for x in self.tests)

    def early(
        self, inputs: Sequence[Any], runs: int, last_bits: bool, pair: Pair | None = None
    ) -> None:
        """Learn on `runs`, and count only if that promises a violation."""
        pool, pace, j = self.pool, self.pool.pace, len(self.tests) + 1
        most = int(min(max(8 * runs, 1024), (self.plan.runs - pool.runs) / 4 + 1))
        tally = self._learn(inputs, pool.rounded(max(runs, 64)), most, last_bits)
        if tally and tally.attack.merit > self.plan.epsilon:
            risk = (1 - self.plan.rule.confidence) / (2 * j * (j + 1))
            self._count(Test(inputs, pair, tally, risk), most, 0.8)
        pool.pace = pace  # of the usual pair

    def last(self, inputs: Sequence[Any], pair: Pair | None = None) -> None:
        """Spend all that is left on one pair."""
        left = self.pool.affordable(0.8)
        runs = self.pool.rounded(left / 4)
        if tally := self._learn(inputs, runs, max(left, 1), self.plan.last_bits):
            risk = 1 - self.plan.rule.confidence - sum(each.risk for each in self.tests)
            self.has_finished = True
            self._count(Test(inputs, pair, tally, risk), math.inf, 0.98)

    def _learn(self, inputs: Sequence[Any], runs: int, most: int, last_bits: bool) -> Tally | None:
        """Return an empty tally of the pair's best attack, or None if it could not be run."""
        how = {"test_runs": most, "last_bits": last_bits, "keep": True}
        (found,) = self.pool.appraise([inputs], runs, 0.3, math.inf, **how)
        if isinstance(found, Appraisal):
            return found.tally
        self.failure = found or self.failure
        return None

    def _count(self, test: Test, most: float, until: float) -> None:
        """Count up to `most` fresh runs, until that share of the time has passed."""
        self.tests.append(test)
        pool, tally, batch = self.pool, test.tally, self.pool.probe.batch
        how = {"pair": test.inputs, "stream": pool.new_stream(), "like": tally}
        size, workers, end = 32, len(pool.workers), pool.start + until * self.plan.seconds
        while tally.runs < most and not self.is_over and time.monotonic() < end:
            fair = min(_CHUNK_SECONDS / pool.pace, (self.plan.runs - pool.runs) / workers)
            size = max(int(min(2 * size, fair)) // batch, 1) * batch
            firsts = range(tally.runs, tally.runs + workers * size, size)
            tasks = [task(Sampler.count, runs=range(x, x + size), **how) for x in firsts]
            # Only an unbroken run of chunks counts, so what is left out cannot bias the rest.
            for counts in pool.run(tasks, size):
                if not isinstance(counts, list):
                    self.failure, most = counts or self.failure, 0
                    break
                tally.above += counts[0]
                tally.both += counts[1]
                tally.nans += counts[2]
                tally.runs += size
            test.bound = max(test.bound, tally.anytime_bound(self.plan.rule.delta, test.risk))

    def best(self) -> Test | None:
        """Return the test with the highest bound, or with the most runs if none is a violation."""
        if proved := [test for test in self.tests if test.bound > self.plan.epsilon]:
            return max(proved, key=lambda test: test.bound)
        counted = [test for test in self.tests if test.tally.runs]
        return max(counted, key=lambda test: test.tally.runs, default=None)

    def is_faithful(self) -> bool:
        """Return whether the compiled runs behind a violation stand for real calls."""
        test, pool = self.best(), self.pool
        if not (test and test.bound > self.plan.epsilon and self.plan.host is None):
            return True
        seconds = min((pool.deadline - time.monotonic()) / 2, 4)
        check = task(Sampler.is_faithful, pair=test.inputs, seconds=seconds)
        return pool.run([check], seconds=math.inf) != [False]

    def result(self) -> Audit:
        """Return the audit that the best test gives."""
        pool, plan, test = self.pool, self.plan, self.best()
        failure = self.failure if isinstance(self.failure, InputError) else None
        if test is None:
            if failure:
                raise failure
            why = "The time or the runs ran out before any could be counted: allow more."
            return plan.result(INCONCLUSIVE, runs=pool.runs, notes=(why,))
        runs, risk = test.tally.runs, test.risk / EVENTS

        def bound(often: float, seldom: float) -> float:
            counts = runs * often, runs * seldom, runs * often * seldom
            return anytime_bound(*counts, runs, plan.rule.delta, risk)

        found = conclude(plan, test.tally, test.bound, bound, runs)
        notes = [*found.notes, *host_notes(pool.probe.why_on_host), *pool.notes]
        if found.violated and plan.stop_early:
            notes.append("It stopped at its first proof, so the true epsilon may be far higher.")
        if failure:
            notes.append(f"A test ended early, as {failure}.")
        return dataclasses.replace(found, runs=pool.runs, notes=tuple(notes))


def run_tests(pool: Pool, safe: Sequence[Any], work: Callable[[SequentialTests], Audit]) -> Audit:
    """Time the mechanism on a `safe` pair, and return the audit that `work` then makes."""
    plan = pool.plan
    if not pool.time_mechanism(safe):
        why = "Time ran out before the mechanism had first returned."
        return plan.result(INCONCLUSIVE, notes=(why,))
    found = work(tests := SequentialTests(pool))
    if tests.is_faithful():
        return found
    pool.close()  # nothing that was counted stands
    seconds, runs = max(pool.deadline - time.monotonic(), 1e-3), max(plan.runs - pool.runs, 1)
    again = dataclasses.replace(plan, host=True, seconds=seconds, runs=runs, from_inside=False)
    with contextlib.closing(Pool(again, pool.sampler.first)) as on_host:
        on_host.open()
        on_host.notes += host_notes("may draw random numbers from something other than its key")
        return run_tests(on_host, safe, work)


def audit_in_time(plan: Plan, a: Any, b: Any) -> Audit:
    """Test one pair with ever more runs, until a violation is proved or the budget is spent."""

    def work(tests: SequentialTests) -> Audit:
        pool, runs = tests.pool, max(tests.pool.probe.batch, 128)
        while not tests.is_over and runs == pool.rounded(runs) and pool.spent(runs) < 0.15:
            tests.early((a, b), runs, last_bits=plan.last_bits and runs >= 2**13)
            runs *= 4
        if not tests.is_over:
            tests.last((a, b))
        if isinstance(tests.failure, InputError) and not tests.is_over:
            raise tests.failure
        return tests.result()

    with contextlib.closing(Pool(plan, (a, b))) as pool:
        if (inside := pool.open()) and plan.is_settled_by(inside):
            return from_inside_alone(inside, plan.epsilon, plan.rule)
        return dataclasses.replace(run_tests(pool, (a, b), work), inside=inside)
