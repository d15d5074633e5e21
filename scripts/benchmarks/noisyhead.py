"""NoisyHead as a real job, from keys to saved files, and the drawing of its prompts."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import numpy_noisyhead
from benchmarks.measure import Baseline, Case, Work, timed
from dpjax import noisyhead
from dpjax.sweep.batches import batched, trial_keys
from dpjax.sweep.grid import read_request
from dpjax.sweep.jobs import Sweep, run_jobs
from dpjax.sweep.points import prepare_points
from dpjax.sweep.storage import Store

TRIALS, SAMPLE = 64, 8


def job(name: str, settings: str, target: float, N: int) -> Work:
    words = [f"experiment=noisyhead_{name}", "method=published", f"N={N}", *settings.split()]
    request, rng = read_request(words, None), np.random.default_rng(0)
    points, _ = prepare_points(request.experiment, request.configs(), "benchmark")

    def ours() -> None:
        with tempfile.TemporaryDirectory() as folder:
            sweep = Sweep(name, Path(folder), "benchmark", TRIALS, {})
            Store(sweep.out).open(
                {"experiment": name, "code": sweep.code, "inputs": {}, "commands": []}
            )
            if failures := run_jobs(request.experiment, [points], sweep):
                raise RuntimeError(failures[0].trace)

    def theirs() -> None:
        for point in points * SAMPLE:
            numpy_noisyhead.trial(rng, vars(point.config))

    config = points[0].config
    draws = TRIALS * (N * (config.L + 2) * config.D + len(points) * config.T * config.D**2)
    return Work(ours, [Baseline("NumPy", timed(theirs, TRIALS / SAMPLE), target)], draws=draws)


def drawing(N: int, L: int = 63, D: int = 5) -> Work:
    """Against as many bare normals, drawn in blocks that stay in cache and summed."""
    cores = jax.local_device_count()
    keys, _ = trial_keys(0, 0, 4 * cores)

    def bare(key: jax.Array, *_: Any) -> jax.Array:
        def add(total: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
            return total + jax.random.normal(key, (D, N)), None

        return jax.lax.scan(add, np.zeros((D, N), np.float32), jax.random.split(key, L + 2))[0]

    ours, theirs = (
        functools.partial(batched(draw, cores, in_turn=True), keys, None, None)
        for draw in (lambda key, *_: noisyhead.sample_features(key, N, L, D), bare)
    )
    baseline = Baseline("`jax.random.normal`", timed(theirs), 1 / 1.5)
    return Work(ours, [baseline], draws=len(keys) * N * (L + 2) * D)


def _case(title: str, N: int, *arguments: Any) -> Case:
    return Case(
        f"NoisyHead, {TRIALS} trials: {title}, N={{}}", N, functools.partial(job, *arguments), None
    )


CASES = {
    "low_dim": _case("low dim", 4000, "low_dim", "L=63 T=39 epsilon=1", 1.5),
    "low_dim_sweep": _case("low dim at five ε", 4000, "low_dim", "L=63 T=39", 30),
    "high_dim": _case("high dim", 2100, "high_dim", "L=45 D=45 epsilon=1", 4),
    "high_dim_sweep": _case("high dim at five ε", 2100, "high_dim", "L=45 D=45", 30),
    "prompts": Case("Drawing four sets of {} prompts a core", 4000, drawing, None),
}
