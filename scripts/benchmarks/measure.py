"""What a benchmark is, and how it is timed beside its peers."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import jax

from dpjax.privacy import seeded_key

OURS, FRESH = "dpjax", "with a fresh key"  # our own sides
_ENOUGH = 5.0  # seconds of rounds
_LEAST_ROUNDS = 3

Timer = Callable[[], float]  # gives the seconds that one side takes


class Settings(NamedTuple):
    model: str  # the decoder
    peer: str | None  # an interpreter that has torch and transformers
    questions: Path | None  # HotpotQA's JSON


class Work(NamedTuple):
    ours: Timer
    peers: Mapping[str, Timer]  # for the same work, by name


class Case(NamedTuple):
    title: str
    work: Callable[[Settings], Work]
    devices: int | None = 1  # CPU devices; None is one for each core, as in a sweep


@functools.cache
def fixed_key() -> jax.Array:
    """Return one key. Making it at import would start JAX before its devices are chosen."""
    return seeded_key(0)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def timed(work: Callable[[], object], scale: float = 1) -> Timer:
    """Return a timer of `work`. `scale` is the whole over the sample that `work` does."""
    return lambda: scale * seconds(work)


def warm_up(work: Work) -> None:
    """Run each side once, which compiles it."""
    for side in (work.ours, *work.peers.values()):
        side()


def medians(work: Work) -> dict[str, float]:
    """Return each side's median time. They take turns, so that a slow spell falls on them all."""
    sides, rounds = {OURS: work.ours, **work.peers}, list[list[float]]()
    until = time.perf_counter() + _ENOUGH
    while len(rounds) < _LEAST_ROUNDS or time.perf_counter() < until:
        rounds.append([side() for side in sides.values()])
    return dict(zip(sides, map(statistics.median, zip(*rounds, strict=True)), strict=True))
