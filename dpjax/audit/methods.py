"""Auditing a family's method on each of its hardest neighbours."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dpjax.audit.adjacency import ANY
from dpjax.audit.bounds import Rule
from dpjax.audit.given_pair import audit
from dpjax.audit.result import Audit, checked_confidence
from dpjax.audit.searching.api import search_from
from dpjax.audit.searching.pool import Plan
from dpjax.errors import InputError, positive
from dpjax.privacy import Family, Mechanism, Method, Neighbours
from dpjax.privacy.family import options_for, options_of
from dpjax.privacy.sampling import ADD_REMOVE

SEARCHED = "found by search"


class Pair(NamedTuple):
    mechanism: Mechanism
    a: Any
    b: Any
    distance: float | None


def hardest(
    family: Family, method: str | Method, epsilon: float, delta: float, /, **options: Any
) -> dict[str, Pair]:
    """The method calibrated for each pair: its own, if it brings any, and else the family's."""
    found = getattr(family.method(method), "neighbours", family.neighbours)(epsilon, delta)
    if not (
        found
        and isinstance(found, Mapping)
        and all(isinstance(v, Neighbours) for v in found.values())
    ):
        raise InputError("neighbours(epsilon, delta) must return {name: privacy.Neighbours}")
    function, pairs = family.method(method), {}
    for name, pair in found.items():
        tight = options_for(function, pair.options)
        if function not in family.methods.values():  # a user's method is audited as it is written
            tight = {k: v for k, v in tight.items() if not options_of(function)[k].has_default}
        mechanism = family.build(method, pair.problem, **tight | options)
        pairs[name] = Pair(mechanism, pair.a, pair.b, pair.distance)
    return pairs


def audit_pairs(
    pairs: Mapping[str, Pair],
    *,
    epsilon: float,
    delta: float,
    as_asked: bool = False,
    confidence: float = 0.95,
    progress: Callable[[int], None] | None = None,
    seconds: float | None = None,
    **options: Any,
) -> dict[str, Audit]:
    """Each pair's audit, the worst first. They share the risk of a false alarm.

    A method is held to its guarantee. Without one, or `as_asked`, it is held to `epsilon`. With
    `seconds`, a search starts from the worst pair, unless that is violated already.
    """
    if seconds is not None and (options.get("gaussian") or any(x.distance for x in pairs.values())):
        raise InputError("a search cannot test a metric or a Gaussian bound; leave out seconds")
    searches = seconds is not None and positive("seconds", seconds) > 0
    audits, shared = {}, 1 - (1 - checked_confidence(confidence)) / (len(pairs) + searches)
    for name, (mechanism, a, b, distance) in pairs.items():
        stated = None if as_asked else mechanism.guarantee
        if stated and stated.adjacency == ADD_REMOVE:
            stated = stated.group(2)  # these neighbours remove one record and add another
        audits[name] = audit(
            mechanism,
            a,
            b,
            epsilon=stated.epsilon if stated else epsilon,
            delta=stated.delta if stated else 0 if distance else delta,
            distance=distance,
            adjacency=None if distance else ANY,  # a family knows what its records are
            confidence=shared,
            progress=progress,
            **options,
        )

    def slack(name: str) -> float:
        return audits[name].epsilon - audits[name].lower_bound

    if seconds and not (worst := audits[start := min(audits, key=slack)]).violated:
        given = {k: options[k] for k in ("host", "last_bits") if k in options}
        rule, seed = Rule(worst.delta, shared, False), options.get("seed", 0)
        score, limits = options.get("score"), (seconds, math.inf)
        plan = Plan(pairs[start].mechanism, score, worst.epsilon, rule, *limits, seed, **given)
        audits[SEARCHED] = search_from(plan, pairs[start][1:3], [x[1:3] for x in pairs.values()])
    return {name: audits[name] for name in sorted(audits, key=slack)}
