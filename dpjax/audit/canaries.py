"""Auditing a training run in one go, with many canaries (arXiv 2305.08846)."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.special

from dpjax.audit.bounds import largest_refuted, rate_interval
from dpjax.audit.pairs import ADD_REMOVE, REPLACE, stated_by
from dpjax.audit.result import (
    INCONCLUSIVE,
    SURVIVED,
    VIOLATED,
    Audit,
    check_functions,
    checked_promise,
    checked_seed,
)
from dpjax.audit.runner import host_keys, stream_words
from dpjax.errors import InputError

_SHARES = (1, 1 / 3, 1 / 9, 1 / 27)  # of the canaries, on which a guess is made
_ENOUGH = 100


def audit_canaries(
    mechanism: Callable[[Any, Any], Any],
    canaries: Any,
    score: Callable[[Any], Any],
    *,
    decoys: Any = None,
    data: Any = None,
    epsilon: float | None = None,
    delta: float | None = None,
    seed: int = 0,
    confidence: float = 0.95,
) -> Audit:
    """Bound ε from one run of a mechanism that is too slow to run many times.

    A coin decides for each canary whether it joins the data. The audit then guesses the coins from
    the release, and more right guesses than ε allows refute it (arXiv 2305.08846, Corollary 5.4).

    Args:
        mechanism: `(key, data) -> release`, such as a private training run. The key is two
            uint32 words, which suit both NumPy and JAX.
        canaries: Rows that the release is likely to remember: an array, or a pytree of arrays with
            the same number of rows. A thousand is a good number.
        score: From the release to one number for each canary, higher if it seems to be in the data.
        decoys: For a promise about replacing a row: the row that stands in for each canary that is
            left out. Without them, the promise is about adding or removing a row.
        data: Other rows, which are always there, before the canaries.
        epsilon: The promise; by default that of the mechanism's `guarantee`.
        delta: By default the guarantee's, or else 0. It should be well below 1/canaries.
        seed: Of the coins and the key.
        confidence: A true promise is called violated with probability 1 − confidence at most.

    Returns:
        The verdict and the lower bound on ε.

    Examples:
        Each row adds to its own coordinate, with far too little noise.

        >>> import numpy as np
        >>> from dpjax import audit, privacy
        >>> def train(key, rows):
        ...     return privacy.noisy_sum(key, rows, bound=1.0, std=0.2)
        >>> audit.audit_canaries(train, np.eye(200), lambda sums: sums, epsilon=1).verdict
        'violated'
    """
    check_functions(mechanism, score)
    if score is None:
        raise InputError("give a score: a function from the release to a number for each canary")
    epsilon, rule = checked_promise(mechanism, epsilon, delta, None, confidence, False)
    stated = stated_by(mechanism)[0]
    if stated == (REPLACE if decoys is None else ADD_REMOVE):
        wanted = "give decoys" if decoys is None else "leave out the decoys"
        raise InputError(f"the mechanism's guarantee is for the adjacency {stated}, so {wanted}")
    (key,) = host_keys(stream_words(checked_seed(seed), 0), range(1))
    number = _count_canaries(canaries, decoys, data)
    # NumPy reads [1, 0] as the seed 1, which the mechanism or its canaries may well use too.
    coins = np.random.default_rng([1, int(seed) or 2**64]).random(number) < 0.5
    scores = np.asarray(
        score(mechanism(key, _plant_canaries(coins, canaries, decoys, data))), float
    )
    if scores.shape != (number,) or np.isnan(scores).any():
        got = "NaN" if scores.shape == (number,) else f"shape {scores.shape}"
        raise InputError(f"the score must give a number for each of {number} canaries, got {got}")

    # Guess "in" for the highest scores, alone or with "out" for as many of the lowest.
    ranked, tallies = coins[np.argsort(-scores, kind="stable")], []
    for half in (max(int(number * share / 2), 1) for share in _SHARES):
        top, bottom = int(ranked[:half].sum()), int((~ranked[-half:]).sum())
        tallies += [(top, half), (top + bottom, 2 * half)]
    risk = (1 - rule.confidence) / len(tallies)
    low, right, guesses = max((bound(*x, number, rule.delta, risk), *x) for x in tallies)
    most = bound(tallies[1][1], tallies[1][1], number, rule.delta, risk)
    rates = [right / guesses, rate_interval(right, guesses, risk)[1]]
    estimate, high = scipy.special.logit(rates).clip(0, most).tolist()
    verdict = VIOLATED if low > epsilon else SURVIVED
    notes = [
        f"In one run with {number:,} canaries, {right} of the {guesses} surest guesses were right."
    ]
    if verdict == SURVIVED and (number < _ENOUGH or most <= epsilon or np.ptp(scores) == 0):
        verdict = INCONCLUSIVE
        notes.append("These canaries are too few, or their scores all alike, to test the promise.")
    elif verdict == SURVIVED:
        notes.append("One run shows only part of the true epsilon, so a small excess is missed.")
    return Audit(
        verdict=verdict,
        lower_bound=low,
        estimate=estimate,
        upper_bound=high,
        detectable=most,
        epsilon=epsilon,
        delta=rule.delta,
        confidence=rule.confidence,
        runs=1,
        counted=number,
        score="your score",
        false_alarms=np.cumsum(~ranked)[::-1] / max(int(np.sum(~ranked)), 1),
        misses=1 - np.cumsum(ranked)[::-1] / max(int(np.sum(ranked)), 1),
        notes=tuple(notes),
        canaries=number,
    )


def p_value(right: int, guesses: int, canaries: int, epsilon: float, delta: float) -> float:
    """Bound the chance that an (ε, δ)-private run allows this many right guesses."""
    fewer = np.arange(right + 1)
    tails = scipy.special.bdtrc(right - fewer - 1, guesses, scipy.special.expit(epsilon))
    return tails[0] + 2 * canaries * delta * np.max((tails[1:] - tails[0]) / fewer[1:], initial=0)


def bound(right: int, guesses: int, canaries: int, delta: float, risk: float) -> float:
    """Return the largest ε that this many right guesses refute."""
    return largest_refuted(
        lambda epsilon: p_value(right, guesses, canaries, epsilon, delta) <= risk,
        math.log(guesses + 1) + 1,
    )


def _count_canaries(canaries: Any, decoys: Any, data: Any) -> int:
    """Check that canaries, decoys and data have one form, and return the number of canaries."""
    leaves, tree = jax.tree.flatten(canaries)
    sizes = {np.shape(leaf)[:1] for leaf in leaves}
    if len(sizes) != 1 or min(sizes) < (2,):
        raise InputError("canaries must be arrays with the same number of rows, two or more")
    for name, given, axis in (("decoys", decoys, 0), ("data", data, 1)):
        parts, form = jax.tree.flatten(canaries if given is None else given)
        shapes = [[np.shape(x)[axis:] for x in each] for each in (parts, leaves)]
        if (form, shapes[0]) != (tree, shapes[1]):
            whose = "rows of their" if name == "data" else "their"
            raise InputError(f"{name} must have the form of the canaries, and {whose} shape")
    return len(leaves[0])


def _plant_canaries(coins: np.ndarray, canaries: Any, decoys: Any, data: Any) -> Any:
    """Return the data, followed by the canaries that the coins chose and the others' decoys."""
    if decoys is None:
        rows = jax.tree.map(lambda x: np.asarray(x)[coins], canaries)
    else:
        rows = jax.tree.map(lambda x, y: np.where(coins, x.T, y.T).T, canaries, decoys)
    return rows if data is None else jax.tree.map(lambda *x: np.concatenate(x), data, rows)
