"""What the benchmarks share."""

import os
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

Row = tuple[str, str, bool]  # what, the figures, whether the target is met


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def medians(*works: Callable[[], Any], rounds: int = 5) -> list[float]:
    """The works take turns, so that a slow spell of the machine falls on all of them."""
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def show(rows: Iterable[Row]) -> int:
    """Print each row as it is measured. The exit status is 1 if a target is missed."""
    kind = jax.devices()[0].device_kind
    print(f"{kind}, {os.cpu_count()} cores, jax {jax.__version__}, numpy {np.__version__}")
    missed = False
    for what, figures, met in rows:
        print(f"{'ok  ' if met else 'MISS'} {what:40} {figures}", flush=True)
        missed |= not met
    return int(missed)
