"""The search for hard neighbours: from an example, as a test's assertion, or from a known pair."""

import dataclasses
import functools
import math
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpjax.audit.adjacency import REPLACE, check_stated, relation, stated_by, why_not_adjacent
from dpjax.audit.result import SURVIVED, Audit, check_functions, checked_promise, checked_seed
from dpjax.audit.searching.candidates import patterns
from dpjax.audit.searching.pool import Plan
from dpjax.audit.searching.race import find_and_test
from dpjax.audit.searching.script import write_script
from dpjax.audit.searching.sequential import run_session
from dpjax.audit.searching.space import Pair, Space, space_of
from dpjax.errors import InputError, count, positive
from dpjax.io.atomic import check_writable
from dpjax.privacy.guarantee import METRIC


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

    It tries patterns, improves the best by random moves and gradients, and counts fresh runs on the
    winner. The bound is valid however long it searched, and whenever it stopped.

    Args:
        mechanism: `(key, data) -> output`, as for `audit`.
        example: An ordinary input: an array or a list, or any pytree of them. All of it counts
            as private. Every input that is tried has its form and its dtypes.
        adjacency: For rows, "replace" or "add_remove". For answers that move by at most 1 in sum or
            each, "l1" or "linf". By default the guarantee's, or else "replace".
        bounds: `(low, high)`, each a number or one for every column. For an example of several
            arrays, it may be such a pair in the place of each. By default the example's range.
        epsilon: The promise; by default that of the mechanism's `guarantee`.
        delta: By default the guarantee's, or else 0.
        seconds: The time limit, which holds even if the mechanism hangs.
        runs: The most on each side, over all the pairs. By default only time limits them.
        outside: Also try values far past the bounds, NaN, infinity and, under "replace", data sets
            smaller than the example.
        last_bits: Look for a leak in the last bits of floats, which textbook noise has.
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
        >>> from dpjax import audit
        >>> def total(key, rows):
        ...     return rows.clip(-1, 1).sum() + np.random.default_rng(key).laplace()
        >>> options = {"bounds": (-1, 1), "epsilon": 1, "workers": 0, "out": None}
        >>> found = audit.search(total, np.zeros(3), **options)
        >>> found.verdict, float(abs(found.neighbours[0] - found.neighbours[1]).sum())
        ('violated', 2.0)
    """
    check_functions(mechanism, score)
    if getattr(getattr(mechanism, "guarantee", None), "adjacency", None) == METRIC:
        raise InputError("a search knows no metric; give audit a pair and their distance")
    adjacency = relation(adjacency or stated_by(mechanism)[0] or REPLACE)
    check_stated(mechanism, adjacency if epsilon is None else None)
    plan = Plan(
        mechanism,
        score,
        *checked_promise(mechanism, epsilon, delta, None, confidence, False),
        seconds=positive("seconds", seconds),
        runs=math.inf if runs is None else count("runs", runs),
        seed=checked_seed(seed),
        host=host,
        last_bits=bool(last_bits),
        workers=None if workers is None else count("workers", workers, least=0),
        stop_early=bool(stop_early),
        progress=progress,
    )
    name = folder_name(getattr(mechanism, "__name__", "mechanism"))
    folder = None if out is None else Path(os.fspath(out).replace("{name}", name))
    if folder:
        check_writable(folder / "reproduce.py")
    found = search_space(plan, space_of(example, adjacency, bounds, outside))
    if folder and found.violated:
        return dataclasses.replace(found, script=write_script(folder, plan, adjacency, found))
    return found


def search_space(plan: Plan, space: Space, known: Sequence[Pair] = ()) -> Audit:
    """Search a space, starting from its patterns and the `known` pairs."""
    pairs, example = [*known, *patterns(space)], space.data(space.example)
    work = functools.partial(find_and_test, space, pairs)
    return run_session(plan, space.inputs(pairs[0]), (example, example), work)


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
    mechanism = plan.mechanism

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
    plan = dataclasses.replace(plan, mechanism=lambda key, parts: mechanism(key, whole(parts)))
    found = search_space(plan, space, [known])
    inputs = found.neighbours and tuple(map(whole, found.neighbours))
    return dataclasses.replace(found, neighbours=inputs)
