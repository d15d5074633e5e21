"""Cutting a trial in two, so that points which differ only in some numbers share its first part.

Five values of ε clip the same records and form the same sums. Those steps are found in the trial's
jaxpr, so a user's method gains as ours do.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from dpjax.memory_limit import intermediate_bytes, variable_bytes

Stage = Callable[[jax.Array, Any, Any], Any]

_CHEAP = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze")  # XLA fuses them away
_LEAST_BYTES = 2**20  # of shared work; less is not worth a second program


class _Step(NamedTuple):
    jaxpr: core.Jaxpr  # of one equation
    reads: list[int]
    writes: list[int]


class _Cut(NamedTuple):
    """Values are numbered, and the trial's arguments come first."""

    constants: dict[int, Any]
    shared: list[_Step]
    own: list[_Step]
    carried: dict[int, Any]  # the variables that go from the shared part to the other
    outputs: list[int]


def differing(points_args: Sequence[Any]) -> tuple[bool, ...]:
    """For each leaf of these alike pytrees, whether it is not the same in all."""
    leaves = zip(*map(jax.tree.leaves, points_args), strict=True)
    return tuple(not all(_same(first, other) for other in rest) for first, *rest in leaves)


@functools.lru_cache(maxsize=256)
def pays(trial: core.ClosedJaxpr | None, differs: tuple[bool, ...], need: int) -> bool:
    """Whether there is work to share, and its results fit in the trial's `need` of bytes."""
    if not any(differs) or trial is None or _has_effects(trial.jaxpr):
        return False
    cut = _cut(trial, differs)
    work = sum(size for step in cut.shared for size in intermediate_bytes(step.jaxpr))
    kept = sum(map(variable_bytes, cut.carried.values()))
    return work >= _LEAST_BYTES and kept <= need


@functools.cache
def halves(trial: Stage, differs: tuple[bool, ...]) -> tuple[Stage, Stage]:
    """`trial(key, data, args)` is `own(key, (data, shared(key, data, args)), args)`."""

    def shared(key: jax.Array, data: Any, args: Any) -> list[Any]:
        cut = _cut(jax.make_jaxpr(trial)(key, data, args), differs)
        values = _run(
            cut.shared, cut.constants | dict(enumerate(jax.tree.leaves((key, data, args))))
        )
        return [values[number] for number in cut.carried]

    def own(key: jax.Array, both: Any, args: Any) -> Any:
        data, carried = both
        traced, shapes = jax.make_jaxpr(trial, return_shape=True)(key, data, args)
        cut = _cut(traced, differs)
        given = dict(enumerate(jax.tree.leaves((key, data, args))))
        values = _run(cut.own, cut.constants | given | dict(zip(cut.carried, carried, strict=True)))
        return jax.tree.unflatten(jax.tree.structure(shapes), [values[n] for n in cut.outputs])

    return shared, own


def _has_effects(jaxpr: core.Jaxpr) -> bool:
    """Printing, or writing in place: a step then does more than return its result."""
    inner = (each for equation in jaxpr.eqns for each in core.jaxprs_in_params(equation.params))
    return any(equation.effects for equation in jaxpr.eqns) or any(map(_has_effects, inner))


def _same(first: Any, other: Any) -> bool:
    if first is other or jax.dtypes.issubdtype(jax.typeof(first).dtype, jax.dtypes.prng_key):
        return first is other
    return np.asarray(first).tobytes() == np.asarray(other).tobytes()


def _cut(traced: core.ClosedJaxpr, differs: tuple[bool, ...]) -> _Cut:
    """`differs` is for the last arguments. Those before them are a trial's key and data."""
    arguments = len(traced.jaxpr.invars)
    first, numbers = arguments - len(differs), itertools.count(arguments)
    random, varying = set(range(first)), {first + i for i, each in enumerate(differs) if each}
    steps, constants, shareable = list[_Step](), dict[int, Any](), dict[int, Any]()

    def constant(value: Any) -> int:
        constants[number := next(numbers)] = value
        return number

    def follow(closed: core.ClosedJaxpr, given: Sequence[int]) -> list[int]:
        """Each equation becomes a step. A jit that reads a varying value is opened."""

        def read(atom: Any) -> int:
            return constant(atom.val) if isinstance(atom, core.Literal) else known[atom]

        known = dict(zip(closed.jaxpr.invars, given, strict=True))
        known |= zip(closed.jaxpr.constvars, map(constant, closed.consts), strict=True)
        for equation in closed.jaxpr.eqns:
            reads = list(map(read, equation.invars))
            if equation.primitive is core.primitives.jit_p and varying.intersection(reads):
                writes = follow(equation.params["jaxpr"], reads)
            else:
                alone, writes = (
                    _alone(closed.jaxpr, equation),
                    [next(numbers) for _ in equation.outvars],
                )
                steps.append(_Step(alone, list(map(read, alone.invars)), writes))
                if varying.intersection(reads):
                    varying.update(writes)
                elif random.intersection(reads):
                    random.update(writes)
                    if equation.primitive.name not in _CHEAP:
                        shareable.update(zip(writes, equation.outvars, strict=True))
            known |= zip(equation.outvars, writes, strict=True)
        return list(map(read, closed.jaxpr.outvars))

    outputs = follow(traced, range(arguments))
    own, wanted = _leading_to(outputs, [s for s in steps if not shareable.keys() & s.writes])
    carried = {number: shareable[number] for number in sorted(wanted & shareable.keys())}
    return _Cut(constants, _leading_to(list(carried), steps)[0], own, carried, outputs)


def _alone(jaxpr: core.Jaxpr, equation: core.JaxprEqn) -> core.Jaxpr:
    return jaxpr.replace(
        constvars=[],
        invars=list(dict.fromkeys(v for v in equation.invars if isinstance(v, core.Var))),
        outvars=equation.outvars,
        eqns=[equation],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )


def _leading_to(outputs: Sequence[int], steps: Sequence[_Step]) -> tuple[list[_Step], set[int]]:
    """The steps that these values need, and every value that is read on the way."""
    needed, wanted = [], set(outputs)
    for step in reversed(steps):
        if wanted.intersection(step.writes):
            needed.append(step)
            wanted.update(step.reads)
    return needed[::-1], wanted


def _run(steps: Sequence[_Step], values: dict[int, Any]) -> dict[int, Any]:
    for step in steps:
        results = jax.core.eval_jaxpr(step.jaxpr, [], *(values[n] for n in step.reads))
        values.update(zip(step.writes, results, strict=True))
    return values
