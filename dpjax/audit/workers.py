"""Workers that run a mechanism on all cores and can be stopped when it hangs, and their tasks.

They are new processes, since a fork of one that has started JAX would hang. A mechanism that cannot
be copied into them runs on a thread of this one. An executor would not do: one hang or crash must
cost only its own job, and a silent restart would repeat a mechanism's own random state.

The two sides of a pair share their keys, run by run. Where they differ little, most runs then
agree, and far fewer are needed to see the difference.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import gc
import importlib.util
import math
import os
import pickle
import queue
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import cloudpickle  # type: ignore[import-untyped]
import jax
import numpy as np
import psutil

from dpjax.audit.bounds import Attack, Rule, best_attacks, count_above
from dpjax.audit.candidates import climb_columns
from dpjax.audit.inside import audit_inside
from dpjax.audit.result import Inside, Promise
from dpjax.audit.runner import Runner, make_runner, pad_to_widest
from dpjax.audit.scores import USER_SCORE, Score, learn_scores, score_all
from dpjax.audit.space import Pair, Space
from dpjax.errors import InputError
from dpjax.io.code import PACKAGE, is_library

_SCORED_AT_ONCE = 2**14
_FEWEST = 16  # runs that can tell anything


@dataclasses.dataclass
class WorkerState:
    """A worker's copy of the mechanism, and what it has compiled."""

    mechanism: Callable[[Any, Any], Any]
    score: Callable[[Any], Any] | None
    seed: int
    batch: int
    first: Sequence[Any]  # the pair that decides whether JAX can run it
    host: bool | None
    runner: Runner | None = None
    is_dismissed: bool = False

    def ready(self) -> Runner:
        """Return the runner, which is made at the first call."""
        if self.runner is None:
            self.runner = make_runner(self.mechanism, self.score, self.first, self.batch, self.host)
        return self.runner

    def sample(
        self, pair: Sequence[Any], stream: int, runs: range, seconds: float = math.inf
    ) -> np.ndarray:
        """Return outputs of (2, runs, numbers). On the host, `seconds` may cut the runs short."""
        runner, start, batches = self.ready(), time.monotonic(), list[np.ndarray]()
        done, size = 0, 2 if runner.on_host else len(runs)
        while done < len(runs) and (done < _FEWEST or time.monotonic() < start + seconds):
            if self.is_dismissed:
                raise TimeoutError
            batches += runner.outputs(pair, self.seed, (stream, stream), runs[done : done + size])
            done += size
            size = int(min(done, 0.05 * done / (time.monotonic() - start + 1e-9) + 1))
        return np.concatenate(pad_to_widest(batches), axis=1)


class Probe(NamedTuple):
    """How a worker runs the mechanism, and how fast."""

    on_host: bool
    why_on_host: str
    batch: int
    width: int
    setup: float  # seconds
    pace: float  # seconds for a run on both sides
    repeats: list[bytes]  # the outputs of one key, again and again


def probe(state: WorkerState, pair: Sequence[Any]) -> Probe:
    """Compile the mechanism, time it, and record what it returns for one key again and again."""
    start, runner = time.monotonic(), state.ready()
    size = 1 if runner.on_host else runner.size
    first = state.sample(pair, 0, range(size))
    if size > 1 and np.isnan(first).any(2).all():
        raise InputError("the mechanism or its score returned NaN in every run; fix that first")
    middle, repeats = time.monotonic(), list[bytes]()
    while not repeats or (runner.on_host and len(repeats) < 32 and time.monotonic() < middle + 0.3):
        repeats.append(state.sample(pair, 0, range(size))[:, 0].tobytes())
    pace = (time.monotonic() - middle) / (len(repeats) * size)
    # The first counts too, as a slow mechanism has time for only one more.
    found = first.shape[2], middle - start, pace, [first[:, 0].tobytes(), *repeats]
    return Probe(runner.on_host, runner.why_on_host, size, *found)


class Appraisal(NamedTuple):
    """The best attacks on a pair: without the floats' last bits, and on them."""

    usual: Attack
    bits: Attack | None
    scores: dict[str, Score]  # those two, if they were asked for
    varies: bool
    runs: int


def appraise(
    state: WorkerState,
    pair: Sequence[Any],
    stream: int,
    runs: int,
    seconds: float,
    rule: Rule,
    test_runs: int,
    last_bits: bool,
    keep: bool,
) -> Appraisal:
    """Learn scores on half of the runs, and choose events on the other half."""
    sample, scores = state.sample(pair, stream, range(runs), seconds), USER_SCORE
    runs = sample.shape[1]
    learning = runs // 2 if state.score is None else 0
    if learning:
        scores = learn_scores(sample[0, :learning], sample[1, :learning], last_bits)
    blocks = np.array_split(sample[:, learning:], math.ceil(runs / _SCORED_AT_ONCE), axis=1)
    held = np.concatenate([[score_all(scores, side) for side in block] for block in blocks], 2)
    named = dict(zip(scores, held.swapaxes(0, 1), strict=True))
    usual, bits = best_attacks(named, rule, test_runs, paired=True)
    kept = {each.score: scores[each.score] for each in (usual, bits) if each and keep}
    return Appraisal(usual, bits, kept, bool((sample != sample[0, 0]).any()), runs)


def count(
    state: WorkerState, pair: Sequence[Any], stream: int, runs: range, score: Score, attack: Attack
) -> list[np.ndarray]:
    """Count the runs above each threshold on each side, above it on both, and with a NaN."""
    totals = [
        np.zeros(shape, int) for shape in ((2, len(attack.thresholds)), len(attack.chosen), 2)
    ]
    for first in runs[::_SCORED_AT_ONCE]:
        batch = state.sample(pair, stream, range(first, runs.stop)[:_SCORED_AT_ONCE])
        a, b = score(batch[0]), score(batch[1])
        totals[0] += [count_above(side, attack.thresholds) for side in (a, b)]
        totals[1] += count_above(np.fmin(a, b), attack.thresholds[attack.chosen])
        if (missing := np.isnan(batch)).any():
            totals[2] += missing.any(2).sum(1)
    return totals


def is_faithful(state: WorkerState, pair: Sequence[Any], seconds: float) -> bool:
    """Return whether the compiled runs on this pair stand for real calls."""
    return state.ready().is_faithful(pair, seconds)


def look_inside(state: WorkerState, pair: Sequence[Any], promise: Promise) -> Inside:
    """Audit a pair from inside."""
    return audit_inside(state.mechanism, pair[0], pair[1], promise, state.seed)


def climb(
    state: WorkerState, space: Space, pair: Pair, stream: int, runs: int, columns: Sequence[int]
) -> Pair:
    """Return the pair after a climb through the columns that moves its outputs apart.

    A few runs measure that well, since the two sides share their keys and so most of their noise.
    """

    def gap(pair: Pair) -> float:
        sample = state.sample(space.inputs(pair), stream, range(runs))
        a, b = np.nan_to_num(sample, posinf=0, neginf=0)
        return float(np.sum(np.mean((b - a) ** 2, 0) / (a.var(0) + b.var(0) + 1e-12)))

    return climb_columns(gap, space, pair, columns)


Job = tuple[tuple[int, ...], Callable[[WorkerState], Any], float]
"""A label that no job on other runs has, the task, and the seconds that it may take."""

_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
_START = f"import sys; sys.path[0] = sys.argv[1]; from {__name__} import serve; serve()"


def cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def packings(value: Any, functions: Sequence[Any]) -> Iterator[tuple[dict[str, str], bytes]]:
    """Yield the ways to copy `value`: with its functions' modules, or with their files."""
    functions = [getattr(each, "kernel", each) for each in functions]
    names = {getattr(getattr(each, "func", each), "__module__", None) for each in functions}
    files = {n: getattr(sys.modules.get(n), "__file__", None) for n in names if n}
    files = {
        name: file
        for name, file in files.items()
        if file
        and name.partition(".")[0] not in ("__main__", "dpjax")
        and not is_library(Path(file))
    }
    for by_value in (True, False) if files else (False,):
        copied = [
            sys.modules[n] for n in files.keys() - cloudpickle.list_registry_pickle_by_value()
        ]
        with contextlib.ExitStack() as stack:
            for module in copied if by_value else []:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            try:
                packed = cloudpickle.dumps(value)
            except Exception:
                continue
        yield {} if by_value else files, packed  # type: ignore[misc]


def _run_with_timeout(work: Callable[[], Any], seconds: float) -> Any:
    """Return the work's result or a TimeoutError. Unlike an executor, it never delays an exit."""
    results: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=lambda: results.put(work()), daemon=True).start()
    try:
        return results.get(timeout=min(max(seconds, 0), 1e6))
    except queue.Empty:
        return TimeoutError()


class Thread:
    """A worker in this process. A call that hangs is abandoned, as it cannot be stopped."""

    def __init__(self, state: WorkerState) -> None:
        self.state, self.x64 = dataclasses.replace(state), jax.enable_x64.value

    def run(self, job: Job, deadline: float) -> Any:
        """Return the job's result, or its error."""
        work = functools.partial(attempt, job[1], self.state, self.x64)
        if isinstance(
            result := _run_with_timeout(work, min(job[2], deadline - time.monotonic())), OSError
        ):
            self.close()
        return result

    def close(self) -> None:
        dismissed, self.state = self.state, dataclasses.replace(self.state)
        dismissed.is_dismissed = True


class Process:
    """A worker in a process of its own, which starts again after a crash or a hang."""

    def __init__(self, packing: tuple[dict[str, str], bytes]) -> None:
        self.opening = (list(map(str, sys.path)), *packing, jax.enable_x64.value)
        self.child: subprocess.Popen[bytes] | None = None

    def run(self, job: Job, deadline: float) -> Any:
        """Return the job's result or its error: an ImportError if the mechanism did not load."""
        patience = job[2]
        if self.child is None:
            settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"} | _ONE_THREAD
            self.child = subprocess.Popen(
                [sys.executable, "-c", _START, str(PACKAGE.parent)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | settings,
                start_new_session=True,  # Ctrl-C is for the search, which then ends its workers
            )
            if failure := self._ask(self.opening, deadline - time.monotonic()):
                self.close()
                return failure if isinstance(failure, TimeoutError) else ImportError(str(failure))
        return self._ask(job[:2], min(patience, deadline - time.monotonic()))

    def _ask(self, message: Any, seconds: float) -> Any:
        def exchange(child: Any) -> Any:
            try:
                pickle.dump(cloudpickle.dumps(message), child.stdin)
                child.stdin.flush()
                return pickle.loads(pickle.load(child.stdout))
            except Exception:
                return ChildProcessError("the mechanism ended its process")

        result = _run_with_timeout(functools.partial(exchange, self.child), seconds)
        if isinstance(result, OSError):
            self.close()
        return InputError(str(result)) if isinstance(result, ChildProcessError) else result

    def close(self) -> None:
        child, self.child = self.child, None
        if child is None:
            return
        with contextlib.suppress(psutil.Error):
            for each in psutil.Process(child.pid).children(recursive=True):
                each.kill()
        child.kill()
        with contextlib.suppress(OSError), child:  # which closes its pipes, and waits
            pass


def run_jobs(
    workers: Sequence[Thread | Process],
    make: Callable[[Any], Job | None],
    items: Sequence[Any],
    deadline: float,
) -> list[Any]:
    """Run a job for each item, and return its result or error, or None if no job was run."""
    idle: queue.Queue[Thread | Process] = queue.Queue()
    for worker in workers:
        idle.put(worker)

    def one(item: Any) -> Any:
        if time.monotonic() >= deadline or (job := make(item)) is None:
            return None
        worker = idle.get()
        try:
            return worker.run(job, deadline)
        finally:
            idle.put(worker)

    executor = concurrent.futures.ThreadPoolExecutor(len(workers))
    try:
        return list(executor.map(one, items))
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def attempt(task: Callable[[Any], Any], state: Any, x64: bool) -> Any:
    """Run a task, and return its result or the error that it met."""
    try:
        with jax.enable_x64(x64), np.errstate(all="ignore"):
            return task(state)
    except InputError as error:
        return InputError(str(error))
    except (Exception, SystemExit) as error:
        return InputError(f"the run failed: {type(error).__name__}: {error}")


def serve() -> None:
    """Run as a worker's process: read tasks from standard input, and answer on its output."""
    source, sink = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for descriptor in (0, 1):  # what a mechanism prints must not pass for an answer
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    messages: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(source, messages), daemon=True).start()

    def answer(result: Any) -> None:
        sink.write(pickle.dumps(cloudpickle.dumps(result)))
        sink.flush()

    sys.path[:], files, packed, x64 = pickle.loads(messages.get())
    state = attempt(lambda _: _unpack(files, packed), None, x64)
    answer(state if isinstance(state, InputError) else None)
    generators: list[Any] = []
    for done in range(sys.maxsize):
        label, task = pickle.loads(messages.get())
        if done < 3:  # the first calls may make more
            generators = _generators()
        _reseed(generators, label)
        answer(attempt(task, state, x64))


def _listen(source: BinaryIO, messages: "queue.Queue[Any]") -> None:
    """Queue the messages. Exit once the search's process is gone, even if the mechanism hangs."""
    try:
        while True:
            messages.put(pickle.load(source))
    finally:
        os._exit(0)


def _unpack(files: dict[str, str], packed: bytes) -> Any:
    """Import the user's files, and return the value that was packed."""
    for name, file in files.items():
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return pickle.loads(packed)


def _generators() -> list[np.random.BitGenerator | random.Random]:
    """Return every random generator in this process."""
    kinds = (np.random.BitGenerator, random.Random)
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


def _reseed(generators: list[Any], label: tuple[int, ...]) -> None:
    """Reseed the generators that were copied here, which would repeat the other workers' noise."""
    seeds = np.random.SeedSequence(label).spawn(len(generators))
    for generator, seed in zip(generators, seeds, strict=True):
        if isinstance(generator, random.Random):
            generator.seed(seed.generate_state(4).tobytes())
        else:
            generator.state = type(generator)(seed).state
