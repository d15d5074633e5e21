"""Workers that run a mechanism on all cores, and can be left behind when it hangs.

They are new processes, since a fork of one that has started JAX would hang. A mechanism that cannot
be copied into them runs on a thread of this one.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import gc
import importlib.util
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
from typing import Any, BinaryIO

import cloudpickle  # type: ignore[import-untyped]
import jax
import numpy as np
import psutil

from dpjax.audit.searching.tasks import WorkerState
from dpjax.errors import InputError
from dpjax.io.code import PACKAGE, is_library

Job = tuple[tuple[int, ...], Callable[[WorkerState], Any], float]
"""A label that no job on other runs has, the task, and the seconds that it may take."""

_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
_START = f"import sys; sys.path[0] = sys.argv[1]; from {__name__} import serve; serve()"


def cores() -> int:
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
    for name, file in files.items():
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return pickle.loads(packed)


def _generators() -> list[Any]:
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
