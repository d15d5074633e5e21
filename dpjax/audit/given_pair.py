"""The audit of a given pair: from inside, and then by counting events in many runs."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dpjax.audit.counting import (
    Plan,
    choose_tally,
    conclude,
    count_nans,
    describe_nans,
    learn_attacks,
)
from dpjax.audit.inside import audit_inside
from dpjax.audit.pairs import check_pair, check_stated
from dpjax.audit.result import (
    Audit,
    check_functions,
    checked_promise,
    checked_runs,
    checked_seed,
    from_inside_alone,
    host_notes,
)
from dpjax.audit.runner import PREFIX, Runner, make_runner
from dpjax.audit.scores import MOST_HELD
from dpjax.audit.sequential import audit_in_time
from dpjax.errors import InputError, positive

_MOST_SET_ASIDE = 2**18  # runs, to learn from or to choose by


def audit(
    mechanism: Callable[[Any, Any], Any],
    a: Any,
    b: Any,
    *,
    epsilon: float | None = None,
    delta: float | None = None,
    distance: float | None = None,
    runs: int = 10**6,
    seed: int = 0,
    confidence: float = 0.95,
    score: Callable[[Any], Any] | None = None,
    gaussian: bool = False,
    host: bool | None = None,
    progress: Callable[[int], None] | None = None,
    adjacency: str | None = None,
    seconds: float | None = None,
    last_bits: bool = True,
    from_inside: bool = True,
) -> Audit:
    """Test a privacy promise on two neighbouring inputs.

    If the noise comes from `dpjax.privacy`, a few runs first measure from inside what the pair
    spends at each noise call. An excess of 0.2% then shows, and the call is named.

    Unless that finds a violation, a statistical audit follows. (ε, δ)-privacy requires
    P(M(a) ∈ S) ≤ e^ε·P(M(b) ∈ S) + δ for every event S. It chooses events on some runs and counts
    them on the others, which gives a lower bound on ε. Neither can show that a promise is true.

    Args:
        mechanism: `(key, data) -> output`, where the output holds numbers or text.
        a: An input, any pytree.
        b: Its neighbour. The audit is only as sharp as this pair is hard; `search` finds one.
        epsilon: The promise; by default that of the mechanism's `guarantee`.
        delta: By default the guarantee's, or else 0.
        distance: For a metric guarantee, d(a, b). The promise is then ε·d.
        runs: How often to run it on each neighbour. With 0 it audits only from inside.
        seed: Of the runs' keys.
        confidence: A true promise is called violated with probability 1 − confidence at most.
        score: From one output to one number, in place of the learnt scores.
        gaussian: Use the Gaussian-DP bound (arXiv 1905.02383). It is much tighter, and wrong for
            other mechanisms.
        host: Run as plain Python, one call at a time. By default, only where JAX cannot.
        progress: Called with the runs done since its last call.
        adjacency: "replace", "add_remove", "l1" or "linf", as in `search`. A pair that breaks it is
            refused. By default it is the guarantee's, if there is one. "any" checks nothing.
        seconds: Stop as soon as a violation is proved, or after this long, or after `runs`. The
            runs are then spread over all cores, as in `search`.
        last_bits: Look for a leak in the last bits of floats, which textbook noise has.
        from_inside: Audit from inside first.

    Returns:
        The verdict and the lower bound on ε. Print it for a summary.

    Examples:
        Laplace noise of scale 0.2 on a sensitivity of 1 has ε=5, so the promise of ε=1 is false.

        >>> import jax
        >>> from dpjax import audit
        >>> def too_little(key, x):
        ...     return x + 0.2 * jax.random.laplace(key)
        >>> found = audit.audit(too_little, 0.0, 1.0, epsilon=1, runs=2000, host=False)
        >>> found.verdict, 1 < found.lower_bound < 5
        ('violated', True)
    """
    check_functions(mechanism, score)
    check_stated(mechanism, adjacency if epsilon is None else None)
    epsilon, rule = checked_promise(mechanism, epsilon, delta, distance, confidence, gaussian)
    if not (runs := checked_runs(runs, from_inside)) < 2**31:
        raise InputError(f"runs must be below 2^31, got {runs}")
    runs, seed = runs and max(runs, 3), checked_seed(seed)  # one run for each part
    if distance is not None and adjacency is not None:
        raise InputError("give the distance for a metric guarantee, or an adjacency, and not both")
    if seconds is not None and gaussian:
        raise InputError("the Gaussian bound is for a fixed number of runs; leave out seconds")
    doubts = [] if distance is not None else check_pair(mechanism, a, b, adjacency, epsilon)
    limit = math.inf if seconds is None else positive("seconds", seconds)
    plan = Plan(mechanism, score, epsilon, rule, limit, runs, seed, host, bool(last_bits))
    plan = dataclasses.replace(plan, from_inside=bool(from_inside), progress=progress)
    found = _audit_in_runs(plan, a, b) if seconds is None else audit_in_time(plan, a, b)
    if found.violated:
        return dataclasses.replace(found, notes=(*found.notes, *doubts))
    return found


def _audit_in_runs(plan: Plan, a: Any, b: Any) -> Audit:
    """Audit a pair in this process: from inside, and with a fixed number of runs."""
    mechanism, runs = plan.mechanism, int(plan.runs)
    inside = audit_inside(mechanism, a, b, plan.promise, plan.seed) if plan.from_inside else None
    if inside and plan.is_settled_by(inside):
        return from_inside_alone(inside, plan.epsilon, plan.rule)
    runner = make_runner(mechanism, plan.score, (a, b), runs, plan.host)
    found = _count_runs(plan, (a, b), runner)
    if found.violated and plan.host is None and not runner.is_faithful((a, b), 4):
        found = _count_runs(plan, (a, b), make_runner(mechanism, plan.score, (a, b), runs, True))
    return dataclasses.replace(found, inside=inside)


def _count_runs(plan: Plan, pair: tuple[Any, Any], runner: Runner) -> Audit:
    """Learn scores on some runs, choose events on others, and count those on the rest."""
    rule, runs, nans = plan.rule, int(plan.runs), np.zeros(2, int)
    batches = runner.outputs(pair, plan.seed, (0, 1), range(runs))
    rest = next(batches)

    def take(left: int) -> Iterator[np.ndarray]:
        """Yield the next runs, so that none is used twice."""
        nonlocal rest, nans
        while left:
            ready = rest if rest.shape[1] else next(batches)
            batch, rest = ready[:, :left], ready[:, left:]
            left, nans = left - batch.shape[1], nans + count_nans(batch)
            if plan.progress:
                plan.progress(batch.shape[1])
            yield batch

    learning, choosing = 0, min(max(runs // 6, 1), _MOST_SET_ASIDE)
    if plan.score is None:
        numbers = rest.shape[2] - (PREFIX if runner.on_host else 0)
        if not (numbers or rest.any()):
            raise InputError("the mechanism returned no numbers")
        learning = runs // (20 if numbers == 1 else 5)
        learning = max(min(learning, MOST_HELD // rest.shape[2], _MOST_SET_ASIDE), 1)
    counted = runs - learning - choosing
    attacks = learn_attacks(plan, list(take(learning)), take(choosing), counted, paired=False)
    tally = choose_tally(plan, *attacks)
    for batch in take(counted):
        tally.count(batch)
    tally.nans = nans  # of all the runs

    def bound(often: float, seldom: float) -> float:
        return rule.epsilon(*rule.pessimistic(often * counted, seldom * counted, counted))

    found = conclude(plan, tally, tally.attack.best(tally.above, counted, rule)[1], bound, runs)
    if nans.all() and not found.violated:
        causes = describe_nans(nans)
        raise InputError(f"the mechanism or its score returned {causes}; fix that first")
    return dataclasses.replace(found, notes=(*found.notes, *host_notes(runner.why_on_host)))
