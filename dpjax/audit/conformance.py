"""What every method must do, as one check that a test can call."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from dpjax.audit.methods import Pair, audit_pairs, hardest
from dpjax.audit.result import SURVIVED, Audit
from dpjax.errors import InputError, count
from dpjax.privacy import Family, Method, fresh_key, seeded_key
from dpjax.privacy.exactness import Flaw
from dpjax.privacy.family import name_of
from dpjax.privacy.mechanism import flaw_of

_DRAWS = 64  # enough for a private method with few outputs to show two
_BAD_VALUES = {"NaN": np.nan, "infinite": np.inf, "huge": -1e30}
_BAD_RUNS = 2**11  # a bad record that shows at all shows plainly
_CONFIDENCE = 0.995  # for the audits, and again for the bad records


def check_method(
    method: str | Method,
    family: Family,
    *,
    epsilon: float = 1.0,
    delta: float = 1e-3,
    runs: int = 2**17,
    seed: int = 0,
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
        runs: Of each audit, on each neighbour.
        seed: Of the runs' keys.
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
    runs, pairs = count("runs", runs), hardest(family, method, epsilon, delta, **options)
    first, audits = next(iter(pairs.values())), {}
    keys = jax.random.split(seeded_key(seed), _DRAWS)
    faults = _transform_faults(first, keys)
    private = {name: pair for name, pair in pairs.items() if pair.mechanism.guarantee}
    if flaw_of(first.mechanism, fresh_key(), first.a) is Flaw.ADDED_LATER:
        faults.append(Flaw.ADDED_LATER.value)  # audits have seeded keys, and would not see it
    if private and not faults:
        shared: dict[str, Any] = {"epsilon": epsilon, "delta": delta, "seed": seed, "host": False}
        spoilt = dict(_bad_records(first))
        leaks = [
            name
            for name, pair in spoilt.items()
            if not np.isfinite(_draws(pair, pair.b, keys)).all()
        ]
        faults += [f"{name} makes the release NaN or infinite" for name in leaks[:1]]
        if spoilt and not leaks:
            found = audit_pairs(spoilt, runs=_BAD_RUNS, confidence=_CONFIDENCE, **shared)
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


def _transform_faults(pair: Pair, keys: jax.Array) -> list[str]:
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


def _bad_records(pair: Pair) -> Iterator[tuple[str, Pair]]:
    """The first neighbour, against itself with each part of the record that differs spoilt."""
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


def _draws(pair: Pair, data: Any, keys: jax.Array) -> np.ndarray:
    batch = _batch(pair.mechanism, keys, data)
    leaves = [np.asarray(leaf, float).reshape(len(keys), -1) for leaf in jax.tree.leaves(batch)]
    return np.concatenate(leaves, axis=1)


_batch = jax.jit(
    lambda mechanism, keys, data: jax.vmap(mechanism, (0, None))(keys, data), static_argnums=0
)


def _numbers(release: Any) -> np.ndarray:
    if not (leaves := jax.tree.leaves(release)):
        raise TypeError("the release holds no arrays")
    if any(np.asarray(leaf).dtype.kind in "OSU" for leaf in leaves):
        raise TypeError("the release must be a pytree of arrays, such as a NamedTuple")
    return np.concatenate([np.ravel(leaf) for leaf in leaves], dtype=float)


def _headline(found: Audit) -> str:
    return " ".join([str(found).partition("\n")[0], *found.notes])
