"""What a worker does with the mechanism. The two sides of a pair share their keys, run by run.

Where the sides differ little, most runs then agree, and far fewer are needed to see the difference.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpjax.audit.bounds import Attack, Rule, best_attacks, count_above
from dpjax.audit.outputs import pad_to_widest
from dpjax.audit.runner import Runner, make_runner
from dpjax.audit.scores import USER_SCORE, Score, learn_scores, score_all
from dpjax.audit.searching.candidates import climb_columns, climb_gradient, slope_of
from dpjax.audit.searching.space import Pair, Space
from dpjax.errors import InputError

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
    slope: Callable[..., Any] | None = None
    is_dismissed: bool = False

    def ready(self) -> Runner:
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
    return state.ready().is_faithful(pair, seconds)


def by_gradient(state: WorkerState, space: Space, pair: Pair, stream: int) -> Pair | None:
    if state.slope is None:
        mechanism, score = state.mechanism, state.score or (lambda output: output)
        state.slope = slope_of(lambda key, data: score(mechanism(key, data)), space)
    return climb_gradient(state.slope, space, pair, state.seed + stream)


def by_columns(state: WorkerState, space: Space, pair: Pair, stream: int, runs: int) -> Pair:
    def sample(pair: Pair) -> np.ndarray:
        return state.sample(space.inputs(pair), stream, range(runs))

    return climb_columns(sample, space, pair, state.seed + stream)
