"""Auditing a family's method on its hardest neighbours, and checking all that it must do."""

import contextlib
import dataclasses
import inspect
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from dpjax.audit.bounds import Rule
from dpjax.audit.counting import Plan
from dpjax.audit.given_pair import audit
from dpjax.audit.pairs import ANY
from dpjax.audit.result import INCONCLUSIVE, SURVIVED, Audit, checked_confidence, checked_runs
from dpjax.audit.searching import search_from
from dpjax.errors import InputError, count, positive, unknown
from dpjax.limits import host_memory
from dpjax.privacy import Family, Mechanism, Method, Neighbours, fresh_key, seeded_key
from dpjax.privacy.exactness import Flaw
from dpjax.privacy.family import HardestNeighbours, name_of, options_for, options_of
from dpjax.privacy.mechanism import flaw_of
from dpjax.privacy.sampling import ADD_REMOVE

SEARCHED = "found by search"

_DRAWS = 64  # enough for a private method with few outputs to show two
_BAD_VALUES = {"NaN": np.nan, "infinite": np.inf, "huge": -1e30}
_BAD_RUNS = 2**11  # a bad record that shows at all shows plainly
_CONFIDENCE = 0.995  # for the audits, and again for the bad records


class Case(NamedTuple):
    """A method that is calibrated for one pair of neighbours."""

    mechanism: Mechanism
    a: Any
    b: Any
    distance: float | None
    setting: str  # the sizes and the options that it runs at, in words


def sizes_of(family: Family, method: str | Method) -> list[str]:
    """Return the names of the sizes at which a method's neighbours can be made."""
    return list(inspect.signature(_neighbours_of(family, method)).parameters)[2:]


def _neighbours_of(family: Family, method: str | Method) -> HardestNeighbours:
    return getattr(family.method(method), "neighbours", family.neighbours)


def hardest(
    family: Family,
    method: str | Method,
    epsilon: float,
    delta: float,
    sizes: Mapping[str, int] | None = None,
    /,
    **options: Any,
) -> dict[str, Case]:
    """Return the method calibrated for each of its own hardest pairs, or else of the family's."""
    sizes, known = (
        {k: count(k, size) for k, size in (sizes or {}).items()},
        sizes_of(family, method),
    )
    for name in sizes:
        if name not in known:
            raise unknown("size", name, known, f"the neighbours of {name_of(method)}")
    if 8 * math.prod(sizes.values()) > host_memory():
        raise InputError("neighbours of these sizes would not fit in memory")
    found = _neighbours_of(family, method)(epsilon, delta, **sizes)
    is_mapping = isinstance(found, Mapping) and found
    if not (is_mapping and all(isinstance(pair, Neighbours) for pair in found.values())):
        raise InputError("neighbours(epsilon, delta) must return {name: privacy.Neighbours}")
    function, cases = family.method(method), {}
    for name, pair in found.items():
        tight = options_for(function, pair.options)
        if function not in family.methods.values():  # a user's method is audited as it is written
            tight = {k: v for k, v in tight.items() if not options_of(function)[k].has_default}
        mechanism = family.build(method, pair.problem, **tight | options)
        facts = getattr(pair.problem, "__dict__", {})
        shown = {k: v for k, v in facts.items() if type(v) is int and k not in ("epsilon", "delta")}
        setting = ", ".join(f"{k}={v}" for k, v in (shown | tight | options).items())
        cases[name] = Case(mechanism, pair.a, pair.b, pair.distance, setting)
    return cases


def audit_pairs(
    cases: Mapping[str, Case],
    *,
    epsilon: float,
    delta: float,
    as_asked: bool = False,
    runs: int = 10**6,
    from_inside: bool = True,
    confidence: float = 0.95,
    seconds: float | None = None,
    **options: Any,
) -> dict[str, Audit]:
    """Return each pair's audit, the worst first. They share the risk of a false alarm.

    A method is held to its guarantee. Without one, or `as_asked`, it is held to `epsilon`. With
    `seconds`, a search starts from the worst pair, unless that is violated already.
    """
    if seconds is not None and (options.get("gaussian") or any(x.distance for x in cases.values())):
        raise InputError("a search cannot test a metric or a Gaussian bound; leave out seconds")
    searches = seconds is not None and positive("seconds", seconds) > 0
    shared = 1 - (1 - checked_confidence(confidence)) / (len(cases) + searches)

    def audit_case(case: Case, runs: int) -> Audit:
        stated = None if as_asked else case.mechanism.guarantee
        if stated and stated.adjacency == ADD_REMOVE:
            stated = stated.group(2)  # these neighbours remove one record and add another
        found = audit(
            *case[:3],
            epsilon=stated.epsilon if stated else epsilon,
            delta=stated.delta if stated else 0 if case.distance else delta,
            distance=case.distance,
            adjacency=None if case.distance else ANY,  # a family knows what its records are
            confidence=shared,
            runs=runs,
            from_inside=not runs,
            **options,
        )
        setting = [f"It was audited at {case.setting}."] if case.setting else []
        return dataclasses.replace(found, notes=(*setting, *found.notes))

    # Every pair goes from inside first, since that takes a few runs and may settle it.
    runs = checked_runs(runs, from_inside)
    audits = {name: audit_case(case, 0) for name, case in cases.items() if from_inside}
    if runs and not any(found.violated for found in audits.values()):
        for name, case in cases.items():
            inside = audits[name].inside if from_inside else None
            audits[name] = dataclasses.replace(audit_case(case, runs), inside=inside)

    def mildness(name: str) -> tuple[float, ...]:
        found = audits[name]
        is_undecided = not found.runs and found.verdict == INCONCLUSIVE
        share = found.inside.share if found.inside else 0
        return not found.violated, not is_undecided, found.epsilon - found.lower_bound, -share

    if seconds and not (worst := audits[start := min(audits, key=mildness)]).violated:
        given = {k: options[k] for k in ("host", "last_bits") if k in options}
        rule, seed = Rule(worst.delta, shared, False), options.get("seed", 0)
        limits = seconds, math.inf if runs else 0
        plan = Plan(
            cases[start].mechanism, options.get("score"), worst.epsilon, rule, *limits, seed
        )
        plan = dataclasses.replace(plan, from_inside=from_inside, **given)
        audits[SEARCHED] = search_from(plan, cases[start][1:3], [x[1:3] for x in cases.values()])
    return {name: audits[name] for name in sorted(audits, key=mildness)}


def check_method(
    method: str | Method,
    family: Family,
    *,
    epsilon: float = 1.0,
    delta: float = 1e-3,
    runs: int = 2**17,
    seed: int = 0,
    sizes: Mapping[str, int] | None = None,
    **options: Any,
) -> dict[str, Audit]:
    """Check that a method works under jit and vmap, uses its key well, and keeps its guarantee.

    The method is run on the hardest neighbours: its own, if it brings any, and else the family's.
    One record is also made NaN, infinite and huge, which must not show in the release. Noise must
    be drawn on the private values, and not added to them afterwards. A method without a guarantee
    is spared those, and the audits. Passing is evidence, and not a proof. A correct method fails
    by chance once in a hundred seeds at most.

    Args:
        method: The function, one of the family's names, or `module:attr`.
        family: Such as `dpjax.noisyhead.FAMILY`.
        epsilon: The budget to ask for. The method is held to the guarantee that it states.
        delta: Likewise. At a large δ, too little noise shows in fewer runs.
        runs: Of each statistical audit, on each neighbour. With 0 it audits only from inside.
        seed: Of the runs' keys.
        sizes: Of the neighbours, such as `{"N": 1000}`. By default they are tiny.
        **options: The method's own.

    Returns:
        The audit of each pair of neighbours, the worst first.

    Raises:
        AssertionError: It lists each thing that is wrong.

    Examples:
        >>> from dpjax import audit, noisyhead
        >>> audit.check_method("zero", noisyhead.FAMILY)
        {}
    """
    if not isinstance(family, Family):
        raise InputError(f"family must be one like noisyhead.FAMILY, got {type(family).__name__}")
    runs, pairs = (
        checked_runs(runs, True),
        hardest(family, method, epsilon, delta, sizes, **options),
    )
    first, audits = next(iter(pairs.values())), {}
    keys = jax.random.split(seeded_key(seed), _DRAWS)
    faults = _transform_faults(first, keys)
    private = {name: pair for name, pair in pairs.items() if pair.mechanism.guarantee}
    if flaw_of(first.mechanism, fresh_key(), first.a) is Flaw.ADDED_LATER:
        faults.append(Flaw.ADDED_LATER.value)  # audits have seeded keys, and would not see it
    if private and not faults:
        shared: dict[str, Any] = {"epsilon": epsilon, "delta": delta, "seed": seed, "host": False}
        spoilt = dict(bad_records(first))
        leaks = [
            name
            for name, pair in spoilt.items()
            if not np.isfinite(_draws(pair, pair.b, keys)).all()
        ]
        faults += [f"{name} makes the release NaN or infinite" for name in leaks[:1]]
        if spoilt and not leaks:
            found = audit_pairs(spoilt, runs=runs and _BAD_RUNS, confidence=_CONFIDENCE, **shared)
            faults += [
                f"{name} shows: {_headline(each)}" for name, each in found.items() if each.violated
            ][:1]
        audits = audit_pairs(private, runs=runs, confidence=_CONFIDENCE, **shared)
        faults += [
            f"on {name!r}, {_headline(each)}"
            for name, each in audits.items()
            if each.verdict != SURVIVED
        ]
    if faults:
        raise AssertionError("\n- ".join([f"{name_of(method)} does not conform:", *faults]))
    return audits


def _transform_faults(pair: Case, keys: jax.Array) -> list[str]:
    """Return what goes wrong in a plain call, under jit or vmap, or with the key."""
    (mechanism, data), faults = pair[:2], []
    data = jax.device_put(data)

    @contextlib.contextmanager
    def trying(what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = next(iter(str(error).strip().splitlines()), "")
            faults.append(f"{what}: {type(error).__name__}: {cause}")

    with trying("a plain call fails"):
        once, again = (_numbers(mechanism(keys[0], data)) for _ in range(2))
    if faults:
        return faults
    if not np.isfinite(once).all():
        return ["the release is NaN or infinite, on records far outside the bounds"]
    if not np.array_equal(once, again):
        return ["one key gives two releases: all randomness must come from the key"]
    # Noise lies on a grid, and another order of operations may round to its next step.
    close = {"rtol": 0, "atol": 2e-3 * np.abs(once).max()}
    with trying("it fails under jit"):
        if not np.allclose(_numbers(jax.jit(mechanism)(keys[0], data)), once, **close):
            faults.append("jit changes the release")
    with trying("it fails under vmap"):
        draws = _draws(pair, data, keys)
        if not np.allclose(draws[0], once, **close):
            faults.append("vmap changes the release")
        if mechanism.guarantee and (draws == draws[0]).all():
            faults.append("every key gives the same release: the noise must come from the key")
    if not faults:
        with trying("it uses a key twice"), jax.debug_key_reuse(True):
            # A new function, as JAX checks only what it traces anew.
            jax.jit(lambda key, data: mechanism(key, data)).trace(jax.random.clone(keys[0]), data)
    return faults


def bad_records(pair: Case) -> Iterator[tuple[str, Case]]:
    """Yield pairs in which the record that differs is NaN, infinite or huge, in each part."""
    placed, tree = jax.tree.flatten_with_path(pair.a)
    parts, others = [np.asarray(leaf) for _, leaf in placed], jax.tree.leaves(pair.b)
    differ = [
        (x, x != y)
        for x, y in zip(parts, others, strict=False)
        if x.shape == np.shape(y) and x.ndim
    ]
    rows = [(len(x), np.argwhere(where)[0, 0]) for x, where in differ if where.any()]
    if not rows or pair.distance is not None:  # a metric guarantee is void for a far record
        return
    N, row = rows[0]
    floats = [i for i, x in enumerate(parts) if x.shape[:1] == (N,) and x.dtype.kind == "f"]
    choices = {f"data{jax.tree_util.keystr(placed[i][0])}": [i] for i in floats}
    choices |= {"every part of the data": floats} if floats[1:] else {}
    for (where, chosen), (kind, value) in itertools.product(choices.items(), _BAD_VALUES.items()):
        spoilt = [x.copy() for x in parts]
        for i in chosen:
            spoilt[i][row] = value
        yield (
            f"one record that is {kind} in {where}",
            pair._replace(b=jax.tree.unflatten(tree, spoilt)),
        )


def _draws(pair: Case, data: Any, keys: jax.Array) -> np.ndarray:
    """Return a row of numbers for each key's release."""
    batch = _batch(pair.mechanism, keys, data)
    leaves = [np.asarray(leaf, float).reshape(len(keys), -1) for leaf in jax.tree.leaves(batch)]
    return np.concatenate(leaves, axis=1)


_batch = jax.jit(
    lambda mechanism, keys, data: jax.vmap(mechanism, (0, None))(keys, data), static_argnums=0
)


def _numbers(release: Any) -> np.ndarray:
    """Return all of a release's numbers, flat."""
    if not (leaves := jax.tree.leaves(release)):
        raise TypeError("the release holds no arrays")
    if any(np.asarray(leaf).dtype.kind in "OSU" for leaf in leaves):
        raise TypeError("the release must be a pytree of arrays, such as a NamedTuple")
    return np.concatenate([np.ravel(leaf) for leaf in leaves], dtype=float)


def _headline(found: Audit) -> str:
    """Return an audit's verdict and its reasons, on one line."""
    return " ".join([str(found).partition("\n")[0], *found.notes, str(found.inside or "")]).strip()
