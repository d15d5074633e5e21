"""NoisyHead's speed against NumPy, the cost of drawing prompts, and the framework's own cost.

Run it on an idle machine: `python scripts/benchmark_noisyhead.py`. It exits with 1 if a target is
missed. Every time is the median of several rounds that alternate between the two sides.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpy_noisyhead
from timing import Row, medians, seconds, show

from dpjax import noisyhead
from dpjax.noisyhead.sampling import normal_pair
from dpjax.sweep import devices
from dpjax.sweep.job import run_job
from dpjax.sweep.points import prepare_points
from dpjax.sweep.request import read_request
from dpjax.sweep.store import Store
from dpjax.sweep.trials import batched, trial_keys

TRIALS, NUMPY_TRIALS = 128, 8
CASES = [("noisyhead_low_dim", 4000, 1.5, 5), ("noisyhead_high_dim", 2100, 4, 15)]


def against_numpy(name: str, N: int, sweep: bool, target: float) -> Row:
    """Ours is a real job, from keys to saved Parquet files."""
    arguments = [f"experiment={name}", "method=published", f"N={N}"] + (
        [] if sweep else ["epsilon=1"]
    )
    request = read_request(arguments, None)
    points, _ = prepare_points(request.experiment, request.configs(), "benchmark")
    rng = np.random.default_rng(0)

    def ours() -> None:
        with tempfile.TemporaryDirectory() as folder:
            store = Store(Path(folder))
            store.open({"experiment": name, "code": "benchmark", "inputs": {}, "commands": []})
            if failures := run_job(request.experiment, points, TRIALS, store, "benchmark"):
                raise RuntimeError(failures[0].trace)

    def theirs() -> None:
        for point in points * NUMPY_TRIALS:
            numpy_noisyhead.trial(rng, vars(point.config))

    first = seconds(ours)
    fast, slow = medians(ours, theirs)
    ratio = (slow / NUMPY_TRIALS) / (fast / TRIALS)
    figures = f"{1e3 * fast / TRIALS:.1f} ms a trial, NumPy {1e3 * slow / NUMPY_TRIALS:.1f} ms"
    compiling = "" if sweep else f"; compiling {first - fast:.1f} s"
    what = f"{name} N={N}, {len(points)} epsilon"
    return what, f"{figures}: {ratio:.1f}x (target {target}x){compiling}", ratio >= target


def drawing(N: int, L: int, D: int) -> Iterator[Row]:
    """Against as many bare normals, drawn in blocks that stay in cache and summed."""
    cores = jax.local_device_count()
    keys, _ = trial_keys(0, 0, 4 * cores)

    def timed(draw: Callable[[jax.Array], Any]) -> Callable[[], Any]:
        compiled = batched(lambda key, *_: draw(key), cores)
        jax.block_until_ready(compiled(keys, None, None))
        return lambda: [compiled(keys, None, None) for _ in range(8)]

    def bare(block: Callable[[jax.Array], jax.Array], blocks: int) -> Callable[[jax.Array], Any]:
        def add(total: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
            return total + block(key), None

        start = np.zeros((D, N), np.float32)
        return lambda key: jax.lax.scan(add, start, jax.random.split(key, blocks))[0]

    prompts, stock, own = medians(
        timed(lambda key: noisyhead.sample_features(key, N, L, D)),
        timed(bare(lambda key: jax.random.normal(key, (D, N)), L + 2)),
        timed(
            bare(
                lambda key: jax.numpy.add(*normal_pair(jax.random.key_data(key), (D, N))),
                (L + 3) // 2,
            )
        ),
    )
    for source, time_taken in (("jax.random.normal", stock), ("our own normals", own)):
        ratio = prompts / time_taken
        figures = f"{1e3 * prompts / (8 * len(keys)):.1f} ms: {ratio:.2f}x {source} (target 1.5x)"
        yield f"drawing N={N}, D={D}", figures, ratio <= 1.5


def framework(small: int = 20, large: int = 320) -> Iterator[Row]:
    """The whole command, report and W&B included, on points that compute almost nothing."""

    def command(key: str, size: int) -> None:
        with tempfile.TemporaryDirectory() as out:
            tiny = ["experiment=noisyhead_low_dim", "method=noisyhead", "N=16", "T=1", "trials=2"]
            grid = [f"{key}=range(1,{size + 1})", *(["epsilon=1"] if key == "seed" else [])]
            words = [sys.executable, "-m", "dpjax", "run", *tiny, *grid, f"out={out}"]
            subprocess.run(words, check=True, capture_output=True)

    for key, layout in (("epsilon", "in one job"), ("seed", "a job each")):
        command(key, 2)
        start_up = seconds(lambda key=key: command(key, small))
        cost = 1e3 * (seconds(lambda key=key: command(key, large)) - start_up) / (large - small)
        figures = f"{cost:.1f} ms a point (target 20 ms); {small} points in {start_up:.1f} s"
        yield f"framework, points {layout}", figures, cost <= 20


def rows() -> Iterator[Row]:
    for name, N, single, sweep in CASES:
        yield against_numpy(name, N, False, single)
        yield against_numpy(name, N, True, sweep)
    yield from drawing(4000, 63, 5)
    yield from drawing(2100, 45, 45)
    yield from framework()


def main() -> int:
    devices.configure()
    jax.config.update("jax_enable_compilation_cache", False)  # so that compiling is measured
    return show(rows())


if __name__ == "__main__":
    sys.exit(main())
