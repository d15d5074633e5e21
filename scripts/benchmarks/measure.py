"""What a benchmark is, and how it and the machine's limits are measured."""

import dataclasses
import functools
import resource
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.random import threefry2x32_p

from dpjax.privacy import seeded_key
from dpjax.privacy.arrays import matmul
from dpjax.sweep.batches import batched, trial_keys

_ENOUGH = 5.0  # seconds of rounds


class Baseline(NamedTuple):
    name: str
    seconds: Callable[[], float]  # for the same work
    target: float | None = None  # the least that its time over ours may be


@dataclasses.dataclass(frozen=True)
class Work:
    """`flops` and `draws` count what the method's formula needs, and none of our overhead."""

    run: Callable[[], Any]
    baselines: Sequence[Baseline] = ()
    flops: float = 0
    draws: float = 0
    warm_up: Callable[[], Any] | None = None  # where a whole run would be a waste
    least_rounds: int = 1  # however long they take


class Case(NamedTuple):
    title: str  # with {} for the size
    size: int
    work: Callable[[int], Work]
    devices: int | None = 1  # None is one for each core, as in a sweep


@functools.cache
def fixed_key() -> jax.Array:
    """Not a constant: making one at import would start JAX before its devices are chosen."""
    return seeded_key(0)


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def timed(work: Callable[[], Any], scale: float = 1) -> Callable[[], float]:
    """`scale` is the whole over the sample that `work` does."""
    return lambda: scale * seconds(work)


def measure(work: Work, with_baselines: bool) -> dict[str, Any]:
    """Medians of rounds in which the sides take turns, so that a slow spell falls on them all."""
    first = seconds(work.warm_up or work.run)
    rounds = [[seconds(work.run)]]
    processes = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peak = 1024 * max(resource.getrusage(who).ru_maxrss for who in processes)
    baselines = work.baselines if with_baselines else ()
    if baselines or rounds[0][0] < _ENOUGH / 2:
        sides = [timed(work.run), *(baseline.seconds for baseline in baselines)]
        start = time.perf_counter()
        rounds[0] += [side() for side in sides[1:]]
        slow = time.perf_counter() - start + rounds[0][0] > 3 * _ENOUGH
        rounds, start = rounds if slow else [], time.perf_counter()  # that round compiled them
        least, until = (work.least_rounds, start) if slow else (3, start + _ENOUGH)
        while len(rounds) < least or time.perf_counter() < until:
            rounds.append([side() for side in sides])
    ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
    return {
        "seconds": ours,
        "first": None if work.warm_up else first,
        "peak": peak,
        "flops": work.flops,
        "draws": work.draws,
        "baselines": [(b.name, t / ours, b.target) for b, t in zip(baselines, theirs, strict=True)],
    }


def limits() -> dict[str, float]:
    """The best rates seen: of a large float32 product, and of Threefry's words on every device."""
    a = jax.device_put(np.ones((2048, 2048), np.float32))
    product, devices = jax.jit(matmul), jax.local_device_count()

    def draws(key: jax.Array, *_: Any) -> jax.Array:
        def add(total: jax.Array, seed: jax.Array) -> tuple[jax.Array, None]:
            first, second = threefry2x32_p.bind(*seed, total, counter)
            return first ^ second, None

        counter = np.arange(2**15, dtype=np.uint32)
        return jax.lax.scan(add, counter, jax.random.bits(key, (2**8, 2), np.uint32))[0]

    keys, draw = trial_keys(0, 0, devices)[0], batched(draws, devices, in_turn=True)
    return {
        "flops": 2 * len(a) ** 3 / min(seconds(lambda: product(a, a)) for _ in range(40)),
        "draws": devices * 2**24 / min(seconds(lambda: draw(keys, None, None)) for _ in range(40)),
    }
