"""Workers that run a mechanism and can be stopped when it hangs, and the budget that they share.

They are new processes, since a fork of one that has started JAX would hang. A mechanism that cannot
be copied into them runs on a thread of this one. No executor would do: the standard one cannot end
a call, and loky's replaces a process that has grown, which repeats a mechanism's own random state.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import gc
import itertools
import math
import multiprocessing.connection
import os
import pickle
import queue
import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import jax
import joblib
import numpy as np
import psutil

from dpjax.audit.counting import Plan
from dpjax.audit.result import LEFT, Inside
from dpjax.audit.sampler import Appraisal, Probe, Sampler
from dpjax.audit.scores import MOST_HELD
from dpjax.errors import InputError
from dpjax.io.code import PACKAGE, is_library

Task = Callable[[Sampler], object]
Outcome = tuple[object, float]  # a task's result or its error, and the seconds that it took

_MOST_APPRAISED = 2**20  # runs
_LONGEST_WAIT = 1e6  # seconds, as a timeout cannot be infinite
_START = f"import sys; sys.path[0] = sys.argv[1]; from {__name__} import serve; serve()"
_ONE_CORE = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"} | dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"
)


def task(method: Callable[..., object], **arguments: object) -> Task:
    """Return the task that calls a method of `Sampler` with these arguments."""
    return functools.partial(method, **arguments)


class Pool:
    """The workers that run a mechanism, and what is left of their time and runs."""

    def __init__(self, plan: Plan, first: Sequence[Any]) -> None:
        self.plan, self.start, self.lock = plan, time.monotonic(), threading.Lock()
        self.deadline = self.start + plan.seconds
        self.sampler = Sampler(dataclasses.replace(plan, progress=None), first)
        self.workers: list[Thread | Process] = []
        self.runs, self.streams, self.notes = 0, 0, list[str]()
        # An accelerator is not shared between processes.
        usual = joblib.cpu_count() if plan.host or jax.default_backend() == "cpu" else 0
        self.wanted = usual if plan.workers is None else plan.workers

    def open(self) -> Inside | None:
        """Start the workers, and return the first pair's audit from inside, if it is asked for."""
        plan = self.plan
        if self.wanted and (packed := pickled(self.sampler, [plan.mechanism, plan.score])):
            # It takes two to see whether copies repeat each other's noise.
            self.workers = [Process(packed) for _ in range(max(self.wanted, 2) if plan.runs else 1)]
        # Every worker runs it, so that a mechanism's own random state stays the same in all.
        first = task(Sampler.look_inside, pair=self.sampler.first) if plan.from_inside else _nothing
        found = self._on_each(first) if self.workers else [ImportError()]
        if any(isinstance(each, ImportError) for each in found):
            self._use_this_process("cannot be copied to another process")
            found = self._on_each(first)
        if isinstance(found[0], Inside):
            return found[0]
        why = "the time ran out" if isinstance(found[0], TimeoutError) else str(found[0])
        return Inside(verdict=LEFT, finding=why, calls=0) if plan.from_inside else None

    def time_mechanism(self, pair: Sequence[Any]) -> bool:
        """Compile and time the mechanism on an ordinary pair. Return whether it ran in time."""
        found = self._on_each(task(Sampler.probe, pair=pair))
        if _share_noise([each for each in found if isinstance(each, Probe)]):
            self._use_this_process("has a random state of its own, which every copy would repeat")
            found = self._on_each(task(Sampler.probe, pair=pair))
        while len(self.workers) > max(self.wanted, 1):
            self.workers.pop().close()
        for each in found:
            if isinstance(each, InputError):
                raise each
        probes = [each for each in found if isinstance(each, Probe)]
        if len(probes) < len(found):
            return False
        self.runs += sum(each.batch * len(each.repeats) for each in probes)
        self.probe, self.pace = probes[0], probes[0].pace
        return True

    def _use_this_process(self, why: str) -> None:
        self.close()
        self.workers = [Thread(self.sampler)]
        if self.wanted:
            self.notes.append(f"It ran on one core, as it {why}.")

    def _on_each(self, task: Task) -> list[object]:
        """Run a task on every worker, and return each one's result or error."""
        workers, end = self.workers, self.deadline
        return _in_threads(lambda worker: worker.run(task, math.inf, end)[0], workers, len(workers))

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

    def run(
        self, tasks: Sequence[Task], runs: int = 0, seconds: float = 0, until: float = math.inf
    ) -> list[object]:
        """Return each task's result or error, or None if the budget did not reach it.

        Each costs `runs`, and may take `seconds` longer than those should. None begins once the
        share `until` of the budget is spent.
        """
        if runs:  # long enough to compile for a new shape, on a busy machine
            seconds += 2 + 5 * self.probe.setup + 10 * runs * max(self.pace, 5e-6)
        idle, paces = queue.SimpleQueue[Thread | Process](), list[float]()
        for worker in self.workers:
            idle.put(worker)

        def run_one(task: Task) -> object:
            is_late = time.monotonic() >= self.deadline or (runs and self.spent() > until)
            if is_late or not self._charge(runs):
                return None
            worker = idle.get()
            found, taken = worker.run(task, seconds, self.deadline)
            idle.put(worker)
            if runs and not isinstance(found, Exception):
                done = found.runs if isinstance(found, Appraisal) else runs
                self._charge(done - runs)
                paces.append(taken / done)
            return found

        found = _in_threads(run_one, tasks, len(self.workers))
        if paces:
            self.pace = statistics.median_low(paces)
        return found

    def _charge(self, runs: int) -> bool:
        """Take runs from the budget, or return False if it has too few."""
        with self.lock:
            if self.runs + runs > self.plan.runs:
                return False
            self.runs += runs
            if self.plan.progress:
                self.plan.progress(max(runs, 0))
        return True

    def appraise(
        self, pairs: Sequence[Sequence[Any]], runs: int, share: float, until: float, **how: object
    ) -> list[object]:
        """Appraise pairs on the same new keys. A slow one gets `share` of the time that is left."""
        seconds = max(2 * runs * self.pace, share * (self.deadline - time.monotonic()))
        how |= {"stream": self.new_stream(), "runs": runs, "seconds": seconds}
        tasks = [task(Sampler.appraise, pair=pair, **how) for pair in pairs]
        return self.run(tasks, runs, seconds if self.probe.on_host else 0, until)


def _nothing(_: Sampler) -> None:
    return None


def _in_threads(work: Callable[[Any], object], items: Sequence[Any], threads: int) -> list[object]:
    """Return the work's result for each item, from this many threads."""
    executor = concurrent.futures.ThreadPoolExecutor(threads)
    try:
        return list(executor.map(work, items))
    finally:  # so that Ctrl-C does not wait for a task
        executor.shutdown(wait=False, cancel_futures=True)


def _share_noise(probes: Sequence[Probe]) -> bool:
    """Return whether one key gives several outputs, and two workers give the same sequence."""
    if len(probes) < 2:
        return False
    pairs = list(zip(probes[0].repeats, probes[1].repeats, strict=False))
    return len(set(pairs)) > 1 and all(first == second for first, second in pairs)


def pickled(value: object, functions: Sequence[object]) -> bytes | None:
    """Return a copy of the value, or None. It holds the user's code of these functions if it can.

    Another process could not import a module that was loaded from a path, or edited since.
    """
    functions = [getattr(each, "kernel", each) for each in functions]
    names = {getattr(getattr(each, "func", each), "__module__", None) or "" for each in functions}
    modules = [
        sys.modules[name]
        for name in names - cloudpickle.list_registry_pickle_by_value()
        if (file := getattr(sys.modules.get(name), "__file__", None))
        and name.partition(".")[0] not in ("__main__", "dpjax")
        and not is_library(Path(file))
    ]
    for by_value in (modules, []):
        with contextlib.ExitStack() as stack, contextlib.suppress(Exception):
            for module in by_value:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            return cloudpickle.dumps(value)
    return None


def _wait(seconds: float, deadline: float) -> float:
    """Return how long to wait for an answer."""
    return max(min(seconds, deadline - time.monotonic(), _LONGEST_WAIT), 0)


def _attempt(task: Callable[[Any], object], sampler: Sampler | None, x64: bool) -> Outcome:
    """Run a task, and return its result or the error that it met."""
    start = time.monotonic()
    try:
        with jax.enable_x64(x64), np.errstate(all="ignore"):
            return task(sampler), time.monotonic() - start + 1e-9
    except InputError as error:
        return InputError(str(error)), 0
    except (Exception, SystemExit) as error:
        return InputError(f"the run failed: {type(error).__name__}: {error}"), 0


class Thread:
    """A worker in this process. A call that hangs is abandoned, as it cannot be stopped."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.x64 = dataclasses.replace(sampler), jax.enable_x64.value

    def run(self, task: Task, seconds: float, deadline: float) -> Outcome:
        """Return a task's outcome, which is a TimeoutError if it takes too long."""
        answers, given = queue.SimpleQueue[Outcome](), (task, self.sampler, self.x64)
        threading.Thread(target=lambda: answers.put(_attempt(*given)), daemon=True).start()
        try:
            return answers.get(timeout=_wait(seconds, deadline))
        except queue.Empty:
            self.close()
            return TimeoutError(), 0

    def close(self) -> None:
        """Make a running task stop at its next batch."""
        dismissed, self.sampler = self.sampler, dataclasses.replace(self.sampler)
        dismissed.is_dismissed = True


class Process:
    """A worker in a process of its own, which starts again after a crash or a hang."""

    def __init__(self, packed: bytes) -> None:
        self.opening = list(map(str, sys.path)), packed, jax.enable_x64.value
        self.child: psutil.Popen | None = None

    def run(self, task: Task, seconds: float, deadline: float) -> Outcome:
        """Return a task's outcome, which is an ImportError if the mechanism does not load."""
        if self.child is None:
            self.pipe, theirs = multiprocessing.Pipe()
            with theirs:
                self.child = psutil.Popen(
                    [sys.executable, "-c", _START, str(PACKAGE.parent), str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    env=os.environ | _ONE_CORE,
                    start_new_session=True,  # Ctrl-C is for the search, which ends its workers
                    **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL),
                )
            if failure := self._ask(self.opening, _wait(math.inf, deadline))[0]:
                self.close()
                return failure if isinstance(failure, TimeoutError) else ImportError(failure), 0
        return self._ask(task, _wait(seconds, deadline))

    def _ask(self, message: object, seconds: float) -> Outcome:
        failure: Exception = TimeoutError()
        try:
            self.pipe.send_bytes(cloudpickle.dumps(message))
            if self.pipe.poll(seconds):
                return self.pipe.recv()
        except (EOFError, OSError):
            failure = InputError("the mechanism ended its process")
        self.close()
        return failure, 0

    def close(self) -> None:
        """End the process, and any that the mechanism started."""
        child, self.child = self.child, None
        if child is not None:
            with contextlib.suppress(psutil.Error):
                for each in [*child.children(recursive=True), child]:
                    each.kill()
            child.wait()
            self.pipe.close()


def serve() -> None:
    """Run as a worker's process: load the mechanism, and answer each task that comes."""
    pipe = multiprocessing.connection.Connection(int(sys.argv[2]))
    messages = queue.SimpleQueue[bytes]()

    def listen() -> None:
        try:
            while True:
                messages.put(pipe.recv_bytes())
        finally:  # the search's process is gone, so exit even if the mechanism hangs
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    sys.path[:], packed, x64 = pickle.loads(messages.get())
    sampler, _ = _attempt(lambda _: pickle.loads(packed), None, x64)
    if not isinstance(sampler, Sampler):
        pipe.send((sampler, 0))
        return
    pipe.send((None, 0))
    for done in itertools.count():
        task = pickle.loads(messages.get())
        if done < 3:  # the first calls may make more generators
            _reseed()
        pipe.send_bytes(cloudpickle.dumps(_attempt(task, sampler, x64)))


def _reseed() -> None:
    """Seed this process's generators anew, since their copies would repeat each other's noise."""
    for each in gc.get_objects():
        if issubclass(type(each), random.Random):
            each.seed()
        elif issubclass(type(each), np.random.BitGenerator):
            each.state = type(each)().state
