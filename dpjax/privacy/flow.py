"""Following what each result of a traced function depends on, through its jaxpr.

Every value carries a set of sources. A result has those of its operands, and of any branch or loop
condition that it was computed under. Only the two marks below take a source away.
"""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.typing import ArrayLike

from dpjax.privacy import strong
from dpjax.pytrees import is_known

Sources = frozenset[Hashable]

DATA = "private data that has not passed the exact sampler"
KEY = "the secret key itself"
DRAW = "random bits from the secret key"
SEED = "random bits from any other key"
CLOSURE = "an array that the function closes over"
NOISY_DATA = "the exact sampler's result for private data"
NOISY_CLOSURE = "its result for an array that the function closes over"
NOISY_CONSTANT = "its result for anything else"

# A mark is a jitted identity, which shows in a jaxpr by its name and compiles to nothing.
_EXACT, _PUBLIC = "dpjax exact noise", "dpjax public draw"
_CALLS = {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call", "shard_map"}


def mark_exact(noisy: jax.Array, key: jax.Array, grid: ArrayLike, *values: ArrayLike) -> jax.Array:
    """Record that the exact sampler drew `noisy` about `values`, on a grid that `grid` sets."""
    if is_known(noisy):
        return noisy
    return _mark(_EXACT)(noisy, jax.random.key_data(key), grid, *values)


def mark_public(bits: jax.Array) -> jax.Array:
    """Record that no guarantee needs these random bits to stay secret."""
    return bits if is_known(bits) else _mark(_PUBLIC)(bits)


@functools.cache
def _mark(name: str) -> Callable[..., jax.Array]:
    def identity(value: jax.Array, *_: ArrayLike) -> jax.Array:
        return value * 1  # jit would hand a bare argument on without the call

    identity.__name__ = name
    return jax.jit(identity)


class Flow:
    """One pass over a jaxpr, which remembers the inner ones that it has been through.

    Args:
        private: The private arrays, so that they are known where the function closes over them.
        constants: Whether each constant and each shape is a source of its own.
    """

    def __init__(self, private: Sequence[object], *, constants: bool = False) -> None:
        self._private, self._constants = private, constants
        self._done: dict[Hashable, list[Sources]] = {}

    def follow(self, traced: ClosedJaxpr | Jaxpr, inputs: Sequence[Sources]) -> list[Sources]:
        """Return the sources of each result, given those of each argument."""
        call = (id(traced), *inputs)
        if call in self._done:
            return self._done[call]
        jaxpr = traced.jaxpr if isinstance(traced, ClosedJaxpr) else traced
        consts = traced.consts if isinstance(traced, ClosedJaxpr) else []
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known.update(zip(jaxpr.constvars, map(self._constant, consts), strict=True))

        def read(atom: Var | Literal) -> Sources:
            return self._constant(atom.val) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            if self._constants:
                sizes = {equation.params.get("length"), *_shapes(equation.outvars)}
                results = [result | sizes for result in results]
            known.update(zip(equation.outvars, results, strict=True))
        self._done[call] = [read(atom) for atom in jaxpr.outvars]
        return self._done[call]

    def _constant(self, value: ArrayLike) -> Sources:
        sources: set[Hashable] = set()
        if isinstance(value, jax.Array) or np.ndim(value) > 0:
            sources.add(CLOSURE)
            if any(_is_same(value, array) for array in self._private):
                sources.add(DATA)
        if self._constants and is_known(value) and not strong.is_key(value):
            sources.add(np.asarray(value).tobytes())
        return frozenset(sources)

    def _equation(self, equation: JaxprEqn, inputs: list[Sources]) -> list[Sources]:
        name, params = equation.primitive.name, equation.params
        if name == "jit" and params["name"] == _EXACT:
            return [_after_sampler(*inputs)]
        if name == "jit" and params["name"] == _PUBLIC:
            return [inputs[0] - {DRAW}]
        if name == "random_bits":
            is_secret = equation.invars[0].aval.dtype == strong.key_dtype()  # type: ignore[attr-defined]
            return [inputs[0] - {KEY} | {DRAW if is_secret else SEED}]
        if name in _CALLS:
            return self.follow(params.get("jaxpr") or params["call_jaxpr"], inputs)
        if name == "cond":
            branches = [self.follow(branch, inputs[1:]) for branch in params["branches"]]
            return [inputs[0].union(*each) for each in zip(*branches, strict=True)]
        if name == "while":
            return self._while(params["cond_jaxpr"], params["body_jaxpr"], inputs)
        if name == "scan":
            return self._scan(equation, inputs)

        # Any other result may depend on every operand, and on whatever is made inside.
        sources = frozenset[Hashable]().union(*inputs)
        for inner in jaxprs_in_params(params):
            closed = ClosedJaxpr(inner, [np.zeros(1)] * len(inner.constvars))
            apart = Flow(self._private, constants=self._constants)
            sources = sources.union(*apart.follow(closed, [sources] * len(inner.invars)))
        if equation.effects:  # it may read what another equation wrote
            sources |= {DATA}
        return [sources] * len(equation.outvars)

    def _while(self, test: ClosedJaxpr, body: ClosedJaxpr, inputs: list[Sources]) -> list[Sources]:
        first = len(inputs) - len(body.out_avals)
        tested = len(test.in_avals) - len(body.out_avals)
        carry = inputs[first:]
        while True:
            (goes_on,) = self.follow(test, inputs[:tested] + carry)
            results = self.follow(body, inputs[tested:first] + carry)
            grown = [old | new | goes_on for old, new in zip(carry, results, strict=True)]
            if grown == carry:
                return carry
            carry = grown

    def _scan(self, equation: JaxprEqn, inputs: list[Sources]) -> list[Sources]:
        # The operands are constants, the carry, and then what is scanned, which has an axis more.
        body = equation.params["jaxpr"]
        last = _count_same(equation.invars, body.jaxpr.invars)
        size = _count_same(equation.outvars, body.jaxpr.outvars)
        fixed, carry, scanned = inputs[: last - size], inputs[last - size : last], inputs[last:]
        while True:
            results = self.follow(body, fixed + carry + scanned)
            grown = [old | new for old, new in zip(carry, results[:size], strict=True)]
            if grown == carry:
                return carry + results[size:]
            carry = grown


def _after_sampler(_: Sources, key: Sources, grid: Sources, *values: Sources) -> Sources:
    """Return the sources of a noisy value. It hides its value's, but not its key's or grid's."""
    value = frozenset[Hashable]().union(*values)
    made = NOISY_DATA if DATA in value else NOISY_CLOSURE if CLOSURE in value else NOISY_CONSTANT
    return (key - {KEY} | grid) - {CLOSURE} | {made}


def _shapes(atoms: Sequence[Var | Literal]) -> list[tuple[int, ...]]:
    return [getattr(atom.aval, "shape", ()) for atom in atoms]


def _count_same(outer: Sequence[Var | Literal], inner: Sequence[Var | Literal]) -> int:
    return sum(a == b for a, b in zip(_shapes(outer), _shapes(inner), strict=True))


def _is_same(constant: object, array: object) -> bool:
    """Compare where two arrays lie. Comparing their values would make the answer private."""
    if isinstance(array, np.ndarray) and not isinstance(constant, jax.Array):
        return np.may_share_memory(np.asarray(constant), array)
    return constant is array
