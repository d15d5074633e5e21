"""The search itself: rank the patterns, climb from the leaders, and test the best on fresh runs.

Nothing here can make a bound invalid. It only chooses which pair and which events are counted.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpjax.audit.adjacency import why_not_adjacent
from dpjax.audit.result import INCONCLUSIVE, SURVIVED, Audit
from dpjax.audit.searching import tasks
from dpjax.audit.searching.candidates import GRADIENT_RUNS, column_tries, random_move
from dpjax.audit.searching.sequential import SequentialTests
from dpjax.audit.searching.space import Pair, Space, describe
from dpjax.audit.searching.workers import Job
from dpjax.errors import InputError

SEARCH_SHARE = 0.55  # the most of the budget. The rest is for the last test
MOVES = 12  # new pairs at a time

_SEMIFINAL, _FINAL = 12, 4  # pairs
_GENERATIONS = 6  # in a round, while each gains a tenth


class Entry(NamedTuple):
    merit: float
    pair: Pair
    is_inside: bool
    runs: int


class Race:
    """What a search has learnt about its pairs. A merit is the bound that a pair promises."""

    def __init__(self, space: Space, tests: SequentialTests) -> None:
        self.space, self.tests, self.pool, self.plan = space, tests, tests.pool, tests.plan
        self.rng = np.random.default_rng(self.plan.seed)
        self.appraised: set[int] = set()
        self.climbed: set[int] = set()
        self.failed: dict[int, Exception] = {}
        self.best, self.bits = -math.inf, tuple[float, Any]((-math.inf, None))
        self.varies, self.has_slope = False, not self.pool.probe.on_host

    def allowed(self, pairs: Sequence[Pair]) -> list[Pair]:
        """Return the distinct pairs that have not failed, and whose inputs are true neighbours."""

        def is_adjacent(pair: Pair) -> bool:
            if pair.old is not None and np.array_equal(pair.old, pair.new, equal_nan=True):
                return False
            space = self.space
            return space.of_rows or not why_not_adjacent(*space.inputs(pair), space.adjacency)

        once: dict[int, Pair] = {}
        for pair in filter(is_adjacent, pairs):
            once.setdefault(pair_hash(pair), pair)
        return [pair for name, pair in once.items() if name not in self.failed]

    def rank(
        self, pairs: Sequence[Pair], runs: int, kept: int, is_final: bool = False
    ) -> list[Pair]:
        """Run the pairs on the same keys and return the best `kept`, or none if over budget."""
        pool, stream, runs = self.pool, self.pool.new_stream(), self.pool.rounded(runs)
        pairs = self.allowed(pairs)
        if self.tests.is_over or (self.appraised and pool.spent(runs * len(pairs)) > SEARCH_SHARE):
            return []
        how: dict[str, Any] = {"last_bits": self.plan.last_bits, "keep": False}
        how["test_runs"] = max(pool.affordable(0.4), runs)
        share = min(len(pool.workers) / (6 * len(pairs) + 1), 0.1)

        def job(pair: Pair) -> Job | None:
            if pool.spent() > SEARCH_SHARE + 0.1:
                return None
            return pool.appraisal(self.space.inputs(pair), stream, runs, share, **how)

        entries = []
        for pair, found in zip(pairs, pool.map(job, pairs, runs), strict=True):
            if isinstance(found, Exception):
                self.failed[pair_hash(pair)] = found
                found.add_note(pair.name)
            elif found:
                self.appraised.add(pair_hash(pair))
                self.varies |= found.varies
                entries.append(
                    Entry(found.usual.merit, pair, not self.space.how_outside(pair), found.runs)
                )
                if found.bits and found.bits.merit > self.bits[0]:
                    self.bits = found.bits.merit, pair
        entries.sort(key=lambda entry: -entry.merit)
        self.best = entries[0].merit if entries else self.best
        # A fault within the bounds is the graver, so those pairs keep places and are tested first.
        inside = [entry for entry in entries if entry.is_inside]
        for entry in inside[:1] + [x for x in entries[:1] if is_final and not x.is_inside]:
            # On a slow pair, too few runs may be all that keeps the merit low.
            least = self.plan.epsilon if entry.runs == runs else 0
            if self.plan.stop_early and entry.merit > least and not self.tests.is_over:
                self.tests.early(self.space.inputs(entry.pair), 2 * entry.runs, False, entry.pair)
        places = {id(entry) for entry in inside[: kept // 2]}
        places |= set([id(x) for x in entries if id(x) not in places][: kept - len(places)])
        return [entry.pair for entry in entries if id(entry) in places]

    def climbs(self, leaders: Sequence[Pair]) -> list[Pair]:
        """Improve the best new leader by gradients, and by a pass over its columns."""
        pool, stream, space = self.pool, self.pool.new_stream(), self.space
        runs, jobs = max(pool.probe.batch, 16), list[tuple[Any, int]]()
        for pair in [x for x in leaders if pair_hash(x) not in self.climbed][:1]:
            given: dict[str, Any] = {"space": space, "pair": pair, "stream": stream}
            self.climbed.add(pair_hash(pair))
            if self.has_slope:
                jobs.append((functools.partial(tasks.by_gradient, **given), GRADIENT_RUNS))
            if len(space.low) > 2:
                task = functools.partial(tasks.by_columns, **given, runs=runs)
                jobs.append((task, runs * column_tries(space)))
        if self.tests.is_over or pool.spent(sum(cost for _, cost in jobs)) > SEARCH_SHARE:
            return []
        found = pool.map(lambda job: pool.job((stream, 0), job[1], job[0]), jobs, 0)
        if found and self.has_slope:
            self.has_slope = isinstance(found[0], Pair)
        return [pair for pair in found if isinstance(pair, Pair)]

    def moves(self, leaders: Sequence[Pair]) -> list[Pair]:
        """Return new pairs, each a few random moves from a leader, most often from the first."""
        found: list[Pair] = []
        for _ in range(20 * MOVES):
            if len(found) >= MOVES:
                break
            pair = leaders[min(self.rng.geometric(0.6), len(leaders)) - 1]
            for _ in range(self.rng.geometric(0.6)):
                pair = random_move(self.rng, self.space, pair)
            found += [x for x in self.allowed([pair]) if pair_hash(x) not in self.appraised]
        return found


def pair_hash(pair: Pair) -> int:
    """Hash a pair's numbers, whatever its name."""
    parts = (x if x is None else (x + 0.0).tobytes() for x in (pair.rest, pair.old, pair.new))
    return hash((*parts, pair.place if len(pair.rest) else 0))


def find_and_test(
    space: Space, patterns: Sequence[Pair], tests: SequentialTests
) -> Callable[[Audit], Audit]:
    """Find the hardest pair and test it. Return the function that adds it to the result.

    Each round has four times the runs of the one before, while the budget allows.
    """
    race, pool, epsilon = Race(space, tests), tests.pool, tests.plan.epsilon
    patterns, leaders = race.allowed(patterns), list[Pair]()
    if not patterns:
        raise InputError("the bounds leave no two inputs that are neighbours; widen them")
    cost = len(patterns) + 4 * (_SEMIFINAL + _FINAL + MOVES) + 16 * _FINAL
    runs = pool.rounded(min(64, pool.affordable(0.25) / len(patterns)))
    for number in itertools.count():
        before = pool.runs
        has_room = (
            16 * runs <= pool.rounded(math.inf) and pool.spent(4 * runs * cost) < SEARCH_SHARE
        )
        if not number or has_room:
            runs *= 4 if number else 1
            leaders = race.rank([*leaders, *patterns], runs, _SEMIFINAL) or leaders
            leaders = race.rank(leaders, 4 * runs, _FINAL) or leaders
        leaders = _improve_leaders(race, leaders, 4 * runs)
        leaders = race.rank(leaders, 16 * runs, _FINAL, is_final=True) or leaders
        if tests.is_over or pool.runs == before or pool.spent(runs * cost / 2) > SEARCH_SHARE:
            break
        if number and race.bits[0] > epsilon and tests.plan.stop_early:
            tests.early(space.inputs(race.bits[1]), 4 * runs, True, race.bits[1])
    errors = [error for error in race.failed.values() if isinstance(error, InputError)]
    if errors and not race.appraised:
        raise InputError(f"no pair of neighbours could be run: {errors[0]}")
    if race.best <= epsilon < race.bits[0]:
        leaders.insert(0, race.bits[1])
    for pair in leaders or patterns[:1]:  # the next, only if the mechanism fails on this one
        if not (tests.is_over or tests.has_finished) and pool.spent() < 0.9:
            tests.last(space.inputs(pair), pair)
    return functools.partial(_add_search_notes, race, patterns)


def _improve_leaders(race: Race, leaders: list[Pair], runs: int) -> list[Pair]:
    """Return better leaders, from climbing and random moves, for as long as those gain."""
    for generation in range(_GENERATIONS if leaders else 0):
        best, climbed = race.best, [] if generation else race.climbs(leaders)
        leaders = race.rank([*leaders, *climbed, *race.moves(leaders)], runs, _FINAL) or leaders
        if not race.best > 1.1 * best > 0:
            break
    return leaders


def _add_search_notes(race: Race, patterns: Sequence[Pair], found: Audit) -> Audit:
    """Add the hardest pair to an audit, and what the search could not try."""
    tally, verdict, notes = race.tests.best(), found.verdict, []
    tried = race.appraised | race.failed.keys()
    if tally:
        notes = describe(race.space, tally.label, len(tried), found.violated)
    if verdict == SURVIVED and (left := sum(pair_hash(x) not in tried for x in patterns)):
        verdict = INCONCLUSIVE
        notes.append(f"The budget left {left} of the {len(patterns)} patterns untried.")
    if verdict == SURVIVED and not race.varies:
        verdict = INCONCLUSIVE
        notes.append("The output was the same in every run, on every input.")
    for kind, what in ((InputError, "failed"), (TimeoutError, "did not return in time")):
        if errors := [x for x in race.failed.values() if isinstance(x, kind)]:
            notes.append(
                f"It {what} on {len(errors)} of the pairs, which were left out, though that "
                f"may itself leak. One: {errors[0].__notes__[0]}"
                f"{f' ({errors[0]})' if str(errors[0]) else ''}."
            )
    changes: dict[str, Any] = {"verdict": verdict, "neighbours": tally and tuple(tally.pair)}
    return dataclasses.replace(found, notes=(*notes, *found.notes), **changes)
