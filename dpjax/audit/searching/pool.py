"""The plan of a search, and the pool of workers that spends its time and runs."""

import dataclasses
import functools
import math
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from dpjax.audit.bounds import Rule
from dpjax.audit.scores import MOST_HELD
from dpjax.audit.searching import tasks
from dpjax.audit.searching.workers import Job, Process, Thread, cores, packings, run_jobs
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
    progress: Callable[[int], None] | None = None


class Pool:
    """The workers that run a mechanism, and what is left of their time and runs."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.start, self.lock = plan, time.monotonic(), threading.Lock()
        self.deadline = self.start + plan.seconds
        self.workers: list[Thread | Process] = []
        self.runs, self.streams, self.notes = 0, 0, list[str]()

    def open(self, first: Sequence[Any], safe: Sequence[Any]) -> bool:
        """Start the workers and time the mechanism on the pair `safe`. Return whether in time."""
        plan, batch = self.plan, 2 ** int(math.log2(min(max(self.plan.runs / 1024, 16), _BATCH)))
        state = tasks.WorkerState(plan.mechanism, plan.score, plan.seed, batch, first, plan.host)
        wanted = plan.workers
        if wanted is None:  # an accelerator is not shared between processes
            wanted = cores() if plan.host or jax.default_backend() == "cpu" else 0
        why = "cannot be copied to another process"
        for packing in packings(state, [plan.mechanism, plan.score]) if wanted else []:
            probes = self._probe([Process(packing) for _ in range(max(wanted, 2))], safe)
            if any(isinstance(each, ImportError) for each in probes):
                continue
            if not _share_noise(probes):
                for spare in self.workers[wanted:]:
                    spare.close()
                del self.workers[wanted:]
                break
            why = "has a random state of its own, which every copy would repeat"
        else:
            if wanted:
                self.notes.append(f"It ran on one core, as it {why}.")
            probes = self._probe([Thread(state)], safe)
        for each in probes:
            if isinstance(each, InputError):
                raise each
        if not all(isinstance(each, tasks.Probe) for each in probes):
            return False
        self.probe: tasks.Probe = probes[0]
        self.pace = self.probe.pace
        return True

    def _probe(self, workers: list[Thread | Process], pair: Sequence[Any]) -> list[Any]:
        self.close()
        self.workers, task = workers, functools.partial(tasks.probe, pair=pair)
        jobs = [((self.plan.seed, 0, i), task, math.inf) for i in range(len(workers))]
        found = run_jobs(workers, lambda job: job, jobs, self.deadline)
        self.runs += sum(p.batch * len(p.repeats) for p in found if isinstance(p, tasks.Probe))
        return found

    def close(self) -> None:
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


def _timed(task: Callable[..., Any], state: tasks.WorkerState) -> tuple[Any, float]:
    start = time.monotonic()
    return task(state), time.monotonic() - start + 1e-9


def _share_noise(probes: list[Any]) -> bool:
    """Return whether one key gives several outputs, and two workers give the same sequence."""
    if not all(isinstance(each, tasks.Probe) for each in probes):
        return False
    pairs = list(zip(probes[0].repeats, probes[1].repeats, strict=False))
    return len(set(pairs)) > 1 and all(first == second for first, second in pairs)
