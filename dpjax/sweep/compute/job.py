"""Running a job: draw each batch of trials' data once, and run every point on it."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence

from dpjax.sweep.compute import hosts
from dpjax.sweep.compute.batching import Batching
from dpjax.sweep.compute.recorder import Recorder
from dpjax.sweep.compute.share import BatchRunner, Sweep
from dpjax.sweep.define.experiment import Experiment
from dpjax.sweep.define.points import Failure, Point
from dpjax.sweep.store.folder import Store

_SAVE_EVERY = 15.0  # seconds of work that a kill can cost


def run_jobs(
    experiment: Experiment,
    jobs: Sequence[Sequence[Point]],
    sweep: Sweep,
    advance: Callable[[int], None] = lambda _: None,
) -> list[Failure]:
    """Bring each point to the sweep's trials. `advance` hears of trials done, or given up."""
    return [failure for job in jobs for failure in _run_job(experiment, job, sweep, advance)]


def _run_job(
    experiment: Experiment,
    job: Sequence[Point],
    sweep: Sweep,
    advance: Callable[[int], None],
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
        runner = hosts.on_each(lambda: BatchRunner(experiment, job, sweep))
        devices, each, in_turn = hosts.from_first(lambda: [*dataclasses.astuple(runner.batching)])
        runner.batching = Batching(devices, each, bool(in_turn))
    except Exception as error:
        fail(list(active), error)
        return failures

    # Batches start at multiples of their size, wherever an earlier run stopped.
    size = runner.batching.size * hosts.total()
    first = min(recorder.done for recorder in active) // size * size
    next_save = time.monotonic() + _SAVE_EVERY
    try:
        while active:
            starts = range(first, first + size, runner.batching.size)  # one for each host
            stop = min(first + size, trials)
            try:
                hosts.on_each(functools.partial(runner.draw, starts[hosts.number()]))
            except Exception as error:
                fail(list(active), error)
            for recorder in [recorder for recorder in active if recorder.done < stop]:
                before = recorder.done
                try:
                    results = hosts.together(functools.partial(runner.run, recorder.point, before))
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
