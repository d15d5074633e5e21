"""Running a job: draw each batch of trials' data once, and run every point on it."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Sequence

from dpjax.files.code import all_provided
from dpjax.sweep.compute import hosts
from dpjax.sweep.compute.batching import Batching, forget_traces
from dpjax.sweep.compute.compiling import compiling
from dpjax.sweep.compute.recorder import Recorder
from dpjax.sweep.compute.share import Share, Sweep
from dpjax.sweep.define.experiment import Experiment
from dpjax.sweep.define.points import Failure, Point
from dpjax.sweep.store.folder import Store

_SAVE_EVERY = 15.0  # seconds of work that a kill can cost
_AHEAD = 8  # jobs that may be compiled before their turn
_compiled_from: dict[str, str] = {}


def forget_edited(points: Iterable[Point], name: str, code: str) -> None:
    """JAX would keep running what it compiled from a function before that was edited."""
    sources = {name: digest for point in points for name, digest in point.sources.items()}
    sources[f"the experiment {name}"] = code
    edited = any(_compiled_from.get(key, digest) != digest for key, digest in sources.items())
    # A function that is new here may call one that the user has compiled and then edited.
    passed = {f"passed {name}": each.digest for name, each in all_provided().items()}
    if edited or not passed.items() <= _compiled_from.items():
        forget_traces()
    _compiled_from.update(sources | passed)


def run_jobs(
    experiment: Experiment,
    jobs: Sequence[Sequence[Point]],
    sweep: Sweep,
    advance: Callable[[int], None] = lambda _: None,
) -> list[Failure]:
    """Bring each point to the sweep's trials. `advance` hears of trials done, or given up."""
    failures, begun = [], 0

    def compile_from(number: int, share: Share, points: Collection[Point]) -> None:
        """This job's programs, and those of the next ones while there are threads to spare."""
        nonlocal begun
        share.compile(compiler, points)
        begun, needed = max(begun, number + 1), compiler.pending()
        # A job that loads its data would hold it too early.
        last = number if experiment.load else min(number + _AHEAD, len(jobs) - 1)
        while begun <= last and compiler.has_room_before(needed):
            with contextlib.suppress(Exception):  # it fails its points when they run
                Share(experiment, jobs[begun], sweep).compile(compiler, set(jobs[begun]))
            begun += 1

    with compiling() as compiler:
        for number, job in enumerate(jobs):
            ready = functools.partial(compile_from, number)
            failures += _run_job(experiment, job, sweep, advance, ready)
    return failures


def _run_job(
    experiment: Experiment,
    job: Sequence[Point],
    sweep: Sweep,
    advance: Callable[[int], None],
    ready: Callable[[Share, Collection[Point]], None],
) -> list[Failure]:
    store, trials, failures = Store(sweep.out), sweep.trials, []
    counts = hosts.from_first(lambda: [store.count(point.id) for point in job])
    active = dict.fromkeys(
        Recorder(experiment, point, sweep.code, done, None if hosts.number() else store)
        for point, done in zip(job, counts, strict=True)
        if done < trials
    )

    def fail(failed: Sequence[Recorder], error: Exception) -> None:
        for recorder in failed:
            failures.append(Failure.of(recorder.point.label, error))
            advance(trials - recorder.done)
            recorder.save()
            del active[recorder]

    def save_all() -> None:
        for recorder in active:
            recorder.save()

    if not active:
        return []
    try:
        share = hosts.on_each(lambda: Share(experiment, job, sweep))
        devices, each, in_turn = hosts.from_first(lambda: [*dataclasses.astuple(share.batching)])
        share.batching = Batching(devices, each, bool(in_turn))
        if experiment.jit:
            hosts.on_each(lambda: ready(share, {recorder.point for recorder in active}))
    except Exception as error:
        fail(list(active), error)
        return failures

    # Batches start at multiples of their size, wherever an earlier run stopped.
    size = share.batching.size * hosts.total()
    first = min(recorder.done for recorder in active) // size * size
    next_save = time.monotonic() + _SAVE_EVERY
    order = {point: place for place, point in enumerate(share.programs)}  # by program
    try:
        while active:
            starts, stop = (
                range(first, first + size, share.batching.size),
                min(first + size, trials),
            )
            try:
                hosts.on_each(functools.partial(share.draw, starts[hosts.number()]))
            except Exception as error:
                fail(list(active), error)
            due = [recorder for recorder in active if recorder.done < stop]
            due.sort(key=lambda recorder: order.get(recorder.point, 0))
            for recorder, following in itertools.zip_longest(due, [r.point for r in due[1:]]):
                before = recorder.done
                try:
                    run = functools.partial(share.run, recorder.point, before, following)
                    results = hosts.together(run)
                except Exception as error:
                    fail([recorder], error)
                    continue
                for start, outputs in zip(starts, results, strict=True):
                    recorder.add(outputs, start, min(start + starts.step, trials))
                advance(stop - before)
                if stop == trials:
                    recorder.save()
                    del active[recorder]
            first = stop
            if (now := time.monotonic()) > next_save:
                save_all()
                next_save = time.monotonic() + max(_SAVE_EVERY, 10 * (time.monotonic() - now))
    except (KeyboardInterrupt, SystemExit):  # the second is how a pre-empted job is stopped
        save_all()
        raise
    return failures
