"""The search for hard neighbours: rank patterns, climb from the leaders, and test the best.

Nothing here can make a bound invalid. It only chooses which pair and which events are counted.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from dpjax.audit.candidates import climb_columns, distinct, pair_hash, patterns, random_move
from dpjax.audit.counting import Plan
from dpjax.audit.pairs import REPLACE, check_stated, relation, stated_by, why_not_adjacent
from dpjax.audit.result import (
    COVERED,
    INCONCLUSIVE,
    LEFT,
    NOT_COVERED,
    SURVIVED,
    Audit,
    Inside,
    check_functions,
    checked_promise,
    checked_runs,
    checked_seed,
    from_inside_alone,
)
from dpjax.audit.sampler import Appraisal, Sampler
from dpjax.audit.script import write_script
from dpjax.audit.sequential import SequentialTests, run_tests
from dpjax.audit.space import Pair, Space, describe, space_of
from dpjax.audit.workers import Pool, task
from dpjax.errors import InputError, as_path, count, positive
from dpjax.io.atomic import check_writable
from dpjax.privacy import Mechanism
from dpjax.privacy.guarantee import METRIC

SEARCH_SHARE = 0.55  # the most of the budget. The rest is for the last test
MOVES = 12  # new pairs at a time

_SEMIFINAL, _FINAL = 12, 4  # pairs
_GENERATIONS = 6  # in a round, while each gains a tenth
_INSIDE_SHARE = 0.25  # the most of the time, if a statistical audit follows
_MOST_WORKERS = 1024
_MOST_LEFT = 3  # pairs that the audit from inside cannot decide, before it gives up


def search(
    mechanism: Callable[[Any, Any], Any],
    example: Any,
    *,
    adjacency: str | None = None,
    bounds: Any = None,
    epsilon: float | None = None,
    delta: float | None = None,
    seconds: float = 60,
    runs: int | None = None,
    outside: bool = True,
    last_bits: bool = True,
    from_inside: bool = True,
    stop_early: bool = True,
    seed: int = 0,
    confidence: float = 0.95,
    score: Callable[[Any], Any] | None = None,
    host: bool | None = None,
    workers: int | None = None,
    out: str | os.PathLike[str] | None = "runs/audit/{name}",
    progress: Callable[[int], None] | None = None,
) -> Audit:
    """Look for two neighbouring inputs on which a mechanism breaks its promise.

    It tries patterns, and improves the best by random moves and a climb through the columns. If
    the noise comes from `dpjax.privacy`, pairs are first audited from inside, as in `audit`. Then
    it counts fresh runs on the pair whose outputs differ most. That bound is valid however long it
    searched, and whenever it stopped.

    Args:
        mechanism: `(key, data) -> output`, as for `audit`.
        example: An ordinary input: an array, a list or a DataFrame, or any pytree of them. It may
            hold NaN. All of it counts as private. Every input that is tried has its form and
            its dtypes.
        adjacency: For rows, "replace" or "add_remove". For answers that move by at most 1 in sum or
            each, "l1" or "linf". By default the guarantee's, or else "replace".
        bounds: `(low, high)`, each a number or one for every column. For an example of several
            arrays, it may be such a pair in the place of each, and for a DataFrame a dict of pairs
            by column. By default the example's range.
        epsilon: The promise; by default that of the mechanism's `guarantee`.
        delta: By default the guarantee's, or else 0.
        seconds: The time limit, which holds even if the mechanism hangs.
        runs: The most on each side, over all the pairs. By default only time limits them. With 0
            it audits only from inside.
        outside: Also try values far past the bounds, NaN, infinity and, under "replace", data sets
            smaller than the example.
        last_bits: Look for a leak in the last bits of floats, which textbook noise has.
        from_inside: Audit from inside first.
        stop_early: Stop once a violation is proved. False spends the budget on a higher bound.
        seed: Of the moves and the runs' keys.
        confidence: A true promise is called violated with probability 1 − confidence at most.
        score: From one output to one number, in place of the learnt scores.
        host: Run as plain Python, one call at a time. By default, only where JAX cannot.
        workers: How many processes run the mechanism; by default one for each core. With 0 it runs
            in this process, where a call that hangs is left running.
        out: The folder for a script that reproduces a violation. `{name}` stands for the
            mechanism's name. None writes nothing.
        progress: Called with the runs done since its last call.

    Returns:
        The verdict, the lower bound on ε, and the `neighbours` that gave it.

    Examples:
        This sum's noise suits adding a row, and replacing one moves it twice as far.

        >>> import numpy as np
        >>> from dpjax import audit, privacy
        >>> budget = {"epsilon": 1, "delta": 1e-5}
        >>> std, _ = privacy.calibrate(1.0, **budget, unit="row")
        >>> def total(key, rows):
        ...     return privacy.noisy_sum(key, rows, bound=1.0, std=std)
        >>> found = audit.search(total, np.zeros(3), bounds=(-1, 1), **budget, workers=0, out=None)
        >>> found.verdict, float(abs(found.neighbours[0] - found.neighbours[1]).sum())
        ('violated', 2.0)
    """
    check_functions(mechanism, score)
    if getattr(getattr(mechanism, "guarantee", None), "adjacency", None) == METRIC:
        raise InputError("a search knows no metric; give audit a pair and their distance")
    adjacency = relation(adjacency or stated_by(mechanism)[0] or REPLACE)
    check_stated(mechanism, adjacency if epsilon is None else None)
    if workers is not None and count("workers", workers, least=0) > _MOST_WORKERS:
        raise InputError(f"workers may be up to {_MOST_WORKERS:,}, got {workers:,}")
    plan = Plan(
        mechanism,
        score,
        *checked_promise(mechanism, epsilon, delta, None, confidence, False),
        seconds=positive("seconds", seconds),
        runs=math.inf if runs is None else checked_runs(runs, from_inside),
        seed=checked_seed(seed),
        host=host,
        last_bits=bool(last_bits),
        workers=None if workers is None else int(workers),
        stop_early=bool(stop_early),
        from_inside=bool(from_inside),
        progress=progress,
    )
    name = folder_name(getattr(mechanism, "__name__", "mechanism"))
    folder = None if out is None else Path(str(as_path("out", out)).replace("{name}", name))
    if folder:
        check_writable(folder / "reproduce.py")
    found = search_space(plan, space_of(example, adjacency, bounds, outside))
    if folder and found.violated:
        return dataclasses.replace(found, script=write_script(folder, plan, adjacency, found))
    return found


def search_space(plan: Plan, space: Space, known: Sequence[Pair] = ()) -> Audit:
    """Search a space, starting from its patterns and the `known` pairs."""
    pairs, example = distinct(space, [*known, *patterns(space)]), space.data(space.example)
    if not pairs:
        raise InputError("the bounds leave no two inputs that are neighbours; widen them")
    with contextlib.closing(Pool(plan, space.inputs(next(iter(pairs.values()))))) as pool:
        if inside := pool.open():
            inside, pair, tried = _search_inside(pool, space, pairs, inside)
            if plan.is_settled_by(inside):
                found = from_inside_alone(inside, plan.epsilon, plan.rule)
                notes = describe(space, pair, tried, found.violated) if inside.calls else []
                return dataclasses.replace(found, neighbours=space.inputs(pair), notes=tuple(notes))
        work = functools.partial(find_and_test, space, list(pairs.values()))
        return dataclasses.replace(run_tests(pool, (example, example), work), inside=inside)


def _search_inside(
    pool: Pool, space: Space, patterns: dict[int, Pair], first: Inside
) -> tuple[Inside, Pair, int]:
    """Return the gravest audit from inside, its pair, and how many pairs were tried.

    `first` is that of the first pattern. The others follow, then a climb from the one that spends
    most, and then random moves for as long as they gain.
    """
    plan, (start, *others) = pool.plan, patterns.values()
    rng = np.random.default_rng(plan.seed)
    found = {pair_hash(start): (first, start)}
    patience = 5 + 5 * (time.monotonic() - pool.start)
    end = pool.start + plan.seconds * (_INSIDE_SHARE if plan.runs else 1)

    def goes_on() -> bool:
        verdicts = [inside.verdict for inside, _ in found.values()]
        is_left = first.verdict == LEFT or verdicts.count(LEFT) >= _MOST_LEFT
        return not is_left and NOT_COVERED not in verdicts and time.monotonic() < end

    def most_spent(*pairs: Pair) -> float:
        """Audit the pairs, a few at a time, and return the largest share of any so far."""
        while pairs and goes_on():
            some, pairs = pairs[: len(pool.workers)], pairs[len(pool.workers) :]
            tasks = [task(Sampler.look_inside, pair=space.inputs(pair)) for pair in some]
            for pair, inside in zip(some, pool.run(tasks, seconds=patience), strict=True):
                # A pair on which the mechanism fails is left out. The statistical audit names it.
                if isinstance(inside, Inside) and inside.calls:
                    found[pair_hash(pair)] = inside, pair
        return max(inside.share for inside, _ in found.values())

    def leaders() -> list[Pair]:
        return [pair for _, pair in sorted(found.values(), key=lambda x: -x[0].share)[:_FINAL]]

    most_spent(*others)
    columns = itertools.takewhile(lambda _: goes_on(), rng.permutation(len(space.low)))
    climb_columns(most_spent, space, leaders()[0], columns)
    for _ in range(_GENERATIONS):
        best = most_spent()
        moves = _new_moves(rng, space, leaders(), found.keys(), MOVES) if goes_on() else []
        if most_spent(*moves) <= 1.0001 * best:
            break
    gravest = [NOT_COVERED, LEFT, COVERED]
    inside, pair = min(found.values(), key=lambda x: (gravest.index(x[0].verdict), -x[0].share))
    return inside, pair, len(found)


def _new_moves(
    rng: np.random.Generator, space: Space, leaders: Sequence[Pair], seen: Set[int], most: int
) -> list[Pair]:
    """Return pairs not yet seen, each a few random moves from a leader, most often the first."""
    found: dict[int, Pair] = {}
    for _ in range(20 * most):
        if len(found) >= most:
            break
        pair = leaders[min(rng.geometric(0.6), len(leaders)) - 1]
        for _ in range(rng.geometric(0.6)):
            pair = random_move(rng, space, pair)
        found |= {name: x for name, x in distinct(space, [pair]).items() if name not in seen}
    return list(found.values())


def folder_name(name: str) -> str:
    """Turn a mechanism's name into one that is safe for a folder."""
    return re.sub(r"[^\w.]+", "_", name).strip("._") or "mechanism"


def assert_no_violation(
    mechanism: Callable[[Any, Any], Any], example: Any, **options: Any
) -> Audit:
    """Fail a test if a search breaks the mechanism's promise, or cannot test it.

    Args:
        mechanism: `(key, data) -> output`.
        example: An ordinary input.
        **options: Those of `search`. Here the defaults are 30 seconds, a million runs, a confidence
            of 0.999, and a temporary folder for the script.

    Returns:
        The audit, whose verdict is "no violation found".

    Raises:
        AssertionError: With the finding, and the path of the script that reproduces it.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    folder = Path(tempfile.gettempdir(), f"dpjax-audit-{os.urandom(6).hex()}")
    usual: dict[str, Any] = {"seconds": 30, "runs": 10**6, "confidence": 0.999, "out": folder}
    if (found := search(mechanism, example, **usual | options)).verdict != SURVIVED:
        raise AssertionError(str(found))
    return found


def search_from(plan: Plan, pair: Sequence[Any], all_pairs: Sequence[Sequence[Any]]) -> Audit:
    """Search from a family's hand-picked neighbours, which have public parts too.

    Only arrays that differ in some pair are known to be private, so only those are changed.

    The number of rows stays, as the method was calibrated for it. Patterns take ±1 for the bounds.
    """
    if why := why_not_adjacent(*pair, REPLACE):  # type: ignore[call-arg]
        raise InputError(f"a search needs neighbours with a record in each row, but {why}")
    leaves, tree = jax.tree.flatten(pair[0])
    private = sorted(
        {
            place
            for a, b in all_pairs
            if {jax.tree.structure(a), jax.tree.structure(b)} == {tree}
            for place, parts in enumerate(zip(*map(jax.tree.leaves, (a, b)), strict=True))
            if not np.array_equal(*parts)
        }
    )
    mechanism = cast(Mechanism, plan.mechanism)

    def whole(parts: dict[int, Any]) -> Any:
        return jax.tree.unflatten(tree, [parts.get(i, leaf) for i, leaf in enumerate(leaves)])

    first, second = (
        space_of({i: np.asarray(side[i]) for i in private}, REPLACE, (-1, 1), outside=True)
        for side in map(jax.tree.leaves, pair)
    )
    a, b = first.example, second.example
    row = int((a != b).any(1).argmax())
    known = Pair("the hand-picked pair", np.delete(a, row, 0), a[row], b[row], -1 if row else 0)
    # The patterns change the example's last row.
    space = dataclasses.replace(first, example=np.vstack([known.rest, a[row]]), resize=False)
    kernel = mechanism.kernel
    on_parts = Mechanism(lambda key, parts: kernel(key, whole(parts)), mechanism.guarantee)
    found = search_space(dataclasses.replace(plan, mechanism=on_parts), space, [known])
    inputs = found.neighbours and tuple(map(whole, found.neighbours))
    return dataclasses.replace(found, neighbours=inputs)


class Entry(NamedTuple):
    """A pair that has been ranked."""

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
        self.varies = False

    def rank(
        self, pairs: Sequence[Pair], runs: int, kept: int, is_final: bool = False
    ) -> list[Pair]:
        """Run the pairs on the same keys and return the best `kept`, or none if over budget."""
        pool, runs = self.pool, self.pool.rounded(runs)
        pairs = [x for name, x in distinct(self.space, pairs).items() if name not in self.failed]
        if self.tests.is_over or (self.appraised and pool.spent(runs * len(pairs)) > SEARCH_SHARE):
            return []
        results = pool.appraise(
            [self.space.inputs(pair) for pair in pairs],
            runs,
            share=min(len(pool.workers) / (6 * len(pairs) + 1), 0.1),
            until=SEARCH_SHARE + 0.1,
            test_runs=max(pool.affordable(0.4), runs),
            last_bits=self.plan.last_bits,
            keep=False,
        )
        entries = []
        for pair, found in zip(pairs, results, strict=True):
            if isinstance(found, Exception):
                self.failed[pair_hash(pair)] = found
                found.add_note(pair.name)
            elif isinstance(found, Appraisal):
                self.appraised.add(pair_hash(pair))
                self.varies |= found.varies
                is_inside = not self.space.how_outside(pair)
                entries.append(Entry(found.merit, pair, is_inside, found.runs))
                if found.bits_merit > self.bits[0]:
                    self.bits = found.bits_merit, pair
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

    def climb(self, leaders: Sequence[Pair]) -> list[Pair]:
        """Return the best new leader, after a climb through as many columns as can be afforded."""
        pool, stream, width = self.pool, self.pool.new_stream(), len(self.space.low)
        pair = next((x for x in leaders if pair_hash(x) not in self.climbed), None)
        runs = max(pool.probe.batch, 16)
        columns = self.rng.permutation(width)[: pool.affordable(0.25) // (2 * runs)]
        cost = runs * (2 * len(columns) + 1)
        if pair is None or width <= 2 or self.tests.is_over or pool.spent(cost) > SEARCH_SHARE:
            return []
        self.climbed.add(pair_hash(pair))
        how = {"space": self.space, "pair": pair, "runs": runs, "columns": columns}
        pace, found = pool.pace, pool.run([task(Sampler.climb, stream=stream, **how)], cost)
        pool.pace = pace  # of an appraisal
        return [pair for pair in found if isinstance(pair, Pair)]


def find_and_test(space: Space, patterns: Sequence[Pair], tests: SequentialTests) -> Audit:
    """Find the hardest pair, and return its audit.

    Each round has four times the runs of the one before, while the budget allows.
    """
    race, pool, epsilon = Race(space, tests), tests.pool, tests.plan.epsilon
    leaders = list[Pair]()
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
    return _add_search_notes(race, patterns, tests.result())


def _improve_leaders(race: Race, leaders: list[Pair], runs: int) -> list[Pair]:
    """Return better leaders, from climbing and random moves, for as long as those gain."""
    for generation in range(_GENERATIONS if leaders else 0):
        best, climbed = race.best, [] if generation else race.climb(leaders)
        moves = _new_moves(race.rng, race.space, leaders, race.appraised | set(race.failed), MOVES)
        leaders = race.rank([*leaders, *climbed, *moves], runs, _FINAL) or leaders
        if not race.best > 1.1 * best > 0:
            break
    return leaders


def _add_search_notes(race: Race, patterns: Sequence[Pair], found: Audit) -> Audit:
    """Add the hardest pair to an audit, and what the search could not try."""
    test, verdict, notes = race.tests.best(), found.verdict, []
    tried = race.appraised | race.failed.keys()
    if test and test.pair:
        notes = describe(race.space, test.pair, len(tried), found.violated)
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
    changes: dict[str, Any] = {"verdict": verdict, "neighbours": test and tuple(test.inputs)}
    return dataclasses.replace(found, notes=(*notes, *found.notes), **changes)
