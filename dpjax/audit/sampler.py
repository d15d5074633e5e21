"""What a worker does with its copy of a mechanism.

The two sides of a pair share their keys, run by run. Where they differ little, most runs then
agree, and far fewer are needed to see the difference.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpjax.audit.candidates import climb_columns
from dpjax.audit.counting import Plan, Tally, choose_tally, learn_attacks
from dpjax.audit.inside import audit_inside
from dpjax.audit.result import Inside
from dpjax.audit.runner import Runner, make_runner, pad_to_widest
from dpjax.audit.space import Pair, Space
from dpjax.errors import InputError

_LARGEST_BATCH = 2**11
_SCORED_AT_ONCE = 2**14
_FEWEST = 16  # runs that can tell anything


class Probe(NamedTuple):
    """How a worker runs the mechanism, and how fast."""

    on_host: bool
    why_on_host: str
    batch: int
    width: int
    setup: float  # seconds
    pace: float  # seconds for a run on both sides
    repeats: list[bytes]  # the outputs of one key, again and again


class Appraisal(NamedTuple):
    """The bounds that a pair promises: without the floats' last bits, and from them."""

    merit: float
    bits_merit: float
    varies: bool
    runs: int
    tally: Tally | None  # of the attack to count, if it was asked for


@dataclasses.dataclass
class Sampler:
    """A worker's copy of the mechanism, and what it has compiled."""

    plan: Plan
    first: Sequence[Any]  # the pair that decides whether JAX can run it
    is_dismissed: bool = False

    @functools.cached_property
    def runner(self) -> Runner:
        """Return the runner, whose batches are a small part of all the runs."""
        batch = 2 ** int(math.log2(min(max(self.plan.runs / 1024, _FEWEST), _LARGEST_BATCH)))
        return make_runner(self.plan.mechanism, self.plan.score, self.first, batch, self.plan.host)

    def sample(
        self, pair: Sequence[Any], stream: int, runs: range, seconds: float = math.inf
    ) -> np.ndarray:
        """Return outputs of (2, runs, numbers). On the host, `seconds` may cut the runs short."""
        runner, start, batches = self.runner, time.monotonic(), list[np.ndarray]()
        done, size = 0, 2 if runner.on_host else len(runs)
        while done < len(runs) and (done < _FEWEST or time.monotonic() < start + seconds):
            if self.is_dismissed:
                raise TimeoutError
            some = runs[done : done + size]
            batches += runner.outputs(pair, self.plan.seed, (stream, stream), some)
            done += size
            size = int(min(done, 0.05 * done / (time.monotonic() - start + 1e-9) + 1))
        return np.concatenate(pad_to_widest(batches), axis=1)

    def probe(self, pair: Sequence[Any]) -> Probe:
        """Compile and time the mechanism, and record what one key gives again and again."""
        start, runner = time.monotonic(), self.runner
        size = 1 if runner.on_host else runner.size
        first = self.sample(pair, 0, range(size))
        if size > 1 and np.isnan(first).any(2).all():
            raise InputError("the mechanism or its score returned NaN in every run; fix that first")
        middle, repeats = time.monotonic(), [first[:, 0].tobytes()]
        for _ in range(32 if runner.on_host else 1):
            repeats.append(self.sample(pair, 0, range(size))[:, 0].tobytes())
            if time.monotonic() > middle + 0.3:
                break
        pace = (time.monotonic() - middle) / (len(repeats) - 1) / size
        width, setup = first.shape[2], middle - start
        return Probe(runner.on_host, runner.why_on_host, size, width, setup, pace, repeats)

    def appraise(
        self,
        pair: Sequence[Any],
        stream: int,
        runs: int,
        seconds: float,
        test_runs: int,
        last_bits: bool,
        keep: bool,
    ) -> Appraisal:
        """Learn scores on half of the runs, and choose events on the other half."""
        plan = dataclasses.replace(self.plan, last_bits=last_bits)
        sample = self.sample(pair, stream, range(runs), seconds)
        runs = sample.shape[1]
        half = runs // 2 if plan.score is None else 0
        choosing = np.array_split(sample[:, half:], math.ceil(runs / _SCORED_AT_ONCE), axis=1)
        usual, bits = learn_attacks(plan, [sample[:, :half]], choosing, test_runs, paired=True)
        return Appraisal(
            merit=usual.attack.merit,
            bits_merit=bits.attack.merit if bits else -math.inf,
            varies=bool((sample != sample[0, 0]).any()),
            runs=runs,
            tally=choose_tally(plan, usual, bits) if keep else None,
        )

    def count(self, pair: Sequence[Any], stream: int, runs: range, like: Tally) -> list[np.ndarray]:
        """Return these runs' counts of a tally's attack: `above`, `both` and `nans`."""
        tally = Tally.empty(like.attack, like.score, like.learnt)
        for first in runs[::_SCORED_AT_ONCE]:
            tally.count(self.sample(pair, stream, range(first, runs.stop)[:_SCORED_AT_ONCE]))
        return [tally.above, tally.both, tally.nans]

    def is_faithful(self, pair: Sequence[Any], seconds: float) -> bool:
        """Return whether the compiled runs on this pair stand for real calls."""
        return self.runner.is_faithful(pair, seconds)

    def look_inside(self, pair: Sequence[Any]) -> Inside:
        """Audit a pair from inside."""
        plan = self.plan
        return audit_inside(plan.mechanism, pair[0], pair[1], plan.promise, plan.seed)

    def climb(
        self, space: Space, pair: Pair, stream: int, runs: int, columns: Iterable[int]
    ) -> Pair:
        """Return the pair after a climb through the columns that moves its outputs apart."""

        def gap(pair: Pair) -> float:
            sample = self.sample(space.inputs(pair), stream, range(runs))
            a, b = np.nan_to_num(sample, posinf=0, neginf=0)
            return float(np.sum(np.mean((b - a) ** 2, 0) / (a.var(0) + b.var(0) + 1e-12)))

        return climb_columns(gap, space, pair, columns)
