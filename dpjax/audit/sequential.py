"""Audits against the clock: the workers' budget, and tests whose bounds hold at any stop."""

import contextlib
import dataclasses
import functools
import math
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from dpjax.audit import workers as tasks
from dpjax.audit.bounds import EVENTS, Attack, Rule, anytime_bound
from dpjax.audit.result import (
    INCONCLUSIVE,
    LEFT,
    NOT_COVERED,
    VIOLATED,
    Audit,
    Inside,
    Promise,
    decide_verdict,
    detection_limits,
    from_inside_alone,
    host_notes,
)
from dpjax.audit.scores import MOST_HELD, Score
from dpjax.audit.workers import Job, Process, Thread, WorkerState, cores, packings, run_jobs
from dpjax.errors import InputError

_BATCH = 2**11
_MOST_APPRAISED = 2**20  # runs


@dataclasses.dataclass(frozen=True)
class Plan:
    """The checked arguments of a search, or of an audit with a time limit."""

    mechanism: Callable[[Any, Any], Any]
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
        """What an audit from inside tests."""
        return Promise(self.epsilon, self.rule.delta, self.last_bits)


class Pool:
    """The workers that run a mechanism, and what is left of their time and runs."""

    def __init__(self, plan: Plan, first: Sequence[Any]) -> None:
        self.plan, self.start, self.lock = plan, time.monotonic(), threading.Lock()
        self.deadline = self.start + plan.seconds
        self.workers: list[Thread | Process] = []
        self.runs, self.streams, self.notes = 0, 0, list[str]()
        batch = 2 ** int(math.log2(min(max(plan.runs / 1024, 16), _BATCH)))
        self.state = WorkerState(plan.mechanism, plan.score, plan.seed, batch, first, plan.host)
        # An accelerator is not shared between processes.
        usual = cores() if plan.host or jax.default_backend() == "cpu" else 0
        self.wanted = usual if plan.workers is None else plan.workers

    def open(self) -> Inside | None:
        """Start the workers, and return the audit from inside of the first pair, if it is asked.

        Every worker runs it, so that a mechanism's own random state stays the same in all.
        """
        plan, task = self.plan, _nothing
        if plan.from_inside:
            task = functools.partial(tasks.look_inside, pair=self.state.first, promise=plan.promise)
        for packing in packings(self.state, [plan.mechanism, plan.score]) if self.wanted else []:
            # It takes two to see whether copies repeat each other's noise.
            self.workers = [
                Process(packing) for _ in range(max(self.wanted, 2) if plan.runs else 1)
            ]
            found = self._on_each(task, 0)
            if not any(isinstance(each, ImportError) for each in found):
                break
            self.close()
        else:
            self._use_this_process("cannot be copied to another process")
            found = self._on_each(task, 0)
        if plan.from_inside and not isinstance(found[0], Inside):
            why = "the time ran out" if isinstance(found[0], TimeoutError | None) else str(found[0])
            return Inside(verdict=LEFT, finding=why, calls=0)
        return found[0] if plan.from_inside else None

    def time_mechanism(self, pair: Sequence[Any]) -> bool:
        """Compile and time the mechanism on an ordinary pair. Return whether it ran in time."""
        task = functools.partial(tasks.probe, pair=pair)
        probes = self._on_each(task, 1)
        if len(probes) > 1 and _share_noise(probes):
            self._use_this_process("has a random state of its own, which every copy would repeat")
            probes = self._on_each(task, 1)
        while len(self.workers) > max(self.wanted, 1):
            self.workers.pop().close()
        for each in probes:
            if isinstance(each, InputError):
                raise each
        if not all(isinstance(each, tasks.Probe) for each in probes):
            return False
        self.runs += sum(each.batch * len(each.repeats) for each in probes)
        self.probe: tasks.Probe = probes[0]
        self.pace = self.probe.pace
        return True

    def _use_this_process(self, why: str) -> None:
        self.close()
        self.workers = [Thread(self.state)]
        if self.wanted:
            self.notes.append(f"It ran on one core, as it {why}.")

    def _on_each(self, task: Callable[[WorkerState], Any], number: int) -> list[Any]:
        """Run a task on every worker, and return each one's result or error, or None."""
        jobs = [((self.plan.seed, 0, number, i), task, math.inf) for i in range(len(self.workers))]
        return run_jobs(self.workers, lambda job: job, jobs, self.deadline)

    def close(self) -> None:
        """End the workers."""
        for worker in self.workers:
            worker.close()

    def new_stream(self) -> int:
        """Return the number of a stream of keys that no run has used."""
        self.streams += 1
        return self.streams

    def spent(self, more: float = 0) -> float:
        """Return the share of the budget that is gone, or would be after `more` runs."""
        seconds = time.monotonic() - self.start + more * self.pace / len(self.workers)
        return max(seconds / self.plan.seconds, (self.runs + more) / self.plan.runs)

    def affordable(self, share: float) -> int:
        """Return how many runs one worker can do with this share of what is left."""
        by_time = (self.deadline - time.monotonic()) / self.pace
        return int(share * max(min(by_time, self.plan.runs - self.runs), 0))

    def rounded(self, runs: float) -> int:
        """Round a number of runs down to whole batches, and to what one worker can hold."""
        runs = min(runs, _MOST_APPRAISED, MOST_HELD // self.probe.width)
        return max(int(runs) // self.probe.batch * self.probe.batch, self.probe.batch, 4)

    def job(
        self, label: tuple[int, int], runs: int, task: Callable[..., Any], more: float = 0
    ) -> Job | None:
        """Charge a job to the budget, with `more` seconds, or return None if it cannot be paid."""
        with self.lock:
            if self.runs + runs > self.plan.runs:
                return None
            self.runs += runs
            if self.plan.progress:
                self.plan.progress(runs)
        # Long enough to compile for a new shape, on a busy machine.
        patience = 2 + more + 5 * self.probe.setup + 10 * runs * max(self.pace, 5e-6)
        return (self.plan.seed, *label), functools.partial(_timed, task), patience

    def appraisal(
        self, pair: Sequence[Any], stream: int, runs: int, share: float, **how: Any
    ) -> Job | None:
        """Make the job that appraises a pair. Once late, it gets `share` of the time left."""
        seconds = max(2 * runs * self.pace, share * (self.deadline - time.monotonic()))
        how |= {"pair": pair, "stream": stream, "runs": runs, "seconds": seconds}
        task = functools.partial(tasks.appraise, rule=self.plan.rule, **how)
        return self.job((stream, 0), runs, task, seconds if self.probe.on_host else 0)

    def map(self, make: Callable[[Any], Job | None], items: Sequence[Any], runs: int) -> list[Any]:
        """Run a job for each item, and return each one's result or error, or None.

        The jobs of `runs` runs that end well update the estimate of a run's time.
        """
        found = run_jobs(self.workers, make, items, self.deadline)
        paces = []
        for result, seconds in (each for each in found if runs and type(each) is tuple):
            done = result.runs if isinstance(result, tasks.Appraisal) else runs
            self.runs -= runs - done
            paces.append(seconds / done)
        self.pace = statistics.median_low(paces or [self.pace])
        return [each[0] if type(each) is tuple else each for each in found]


def _nothing(_: WorkerState) -> Inside | None:
    return None


def _timed(task: Callable[..., Any], state: WorkerState) -> tuple[Any, float]:
    """Return the task's result, and the seconds that it took."""
    start = time.monotonic()
    return task(state), time.monotonic() - start + 1e-9


def _share_noise(probes: list[Any]) -> bool:
    """Return whether one key gives several outputs, and two workers give the same sequence."""
    if not all(isinstance(each, tasks.Probe) for each in probes):
        return False
    pairs = list(zip(probes[0].repeats, probes[1].repeats, strict=False))
    return len(set(pairs)) > 1 and all(first == second for first, second in pairs)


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
        """Whether a violation is proved, and the plan is to stop at one."""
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
        """Return an empty tally of the pair's best attack, or None if it could not be run."""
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
        """Count up to `most` fresh runs, until that share of the time has passed."""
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
        """Return the highest bound of the tally's events."""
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


def run_tests(
    pool: Pool, safe: Sequence[Any], work: Callable[[SequentialTests], Callable[[Audit], Audit]]
) -> Audit:
    """Run a statistical audit on an open pool, and return its verdict.

    `work` runs the tests, and returns a function that adds what it knows to their result.
    """
    plan = pool.plan
    if not pool.time_mechanism(safe):
        return _inconclusive(plan, 0, "Time ran out before the mechanism had first returned.")
    tests = SequentialTests(pool)
    amend = work(tests)
    if not tests.is_faithful():  # nothing that was counted stands
        pool.close()
        seconds, runs = max(pool.deadline - time.monotonic(), 1e-3), max(plan.runs - pool.runs, 1)
        again = dataclasses.replace(plan, host=True, seconds=seconds, runs=runs, from_inside=False)
        with contextlib.closing(Pool(again, pool.state.first)) as on_host:
            on_host.open()
            found = run_tests(on_host, safe, work)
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

    with contextlib.closing(Pool(plan, (a, b))) as pool:
        inside = pool.open()
        if inside and (inside.verdict == NOT_COVERED or not plan.runs):
            return from_inside_alone(inside, plan.epsilon, plan.rule)
        return dataclasses.replace(run_tests(pool, (a, b), work), inside=inside)


def _inconclusive(plan: Plan, runs: int, *notes: str) -> Audit:
    """Return an audit that has counted nothing."""
    return Audit(
        verdict=INCONCLUSIVE,
        epsilon=plan.epsilon,
        delta=plan.rule.delta,
        confidence=plan.rule.confidence,
        runs=runs,
        notes=notes,
    )


def _result(pool: Pool, tally: Tally) -> Audit:
    """Return the audit that a tally's counts give."""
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
