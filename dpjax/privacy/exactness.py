"""Working out whether a kernel's noise is exact, from its trace. No private value is read.

`Flow` follows what each result of a traced function depends on, through its jaxpr. Every value
carries a set of sources. A result has those of its operands, and of any branch or loop condition
that it was computed under. Only `mark_exact` takes a source away. `find_flaw`
then judges the sources of the release.
"""

import dataclasses
import enum
import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.privacy import secure_keys
from dpjax.privacy.guarantee import Guarantee
from dpjax.privacy.sampling import ADD_REMOVE
from dpjax.pytrees import is_known

Kernel = Callable[[jax.Array, Any], Any]

_MOST_LEAVES = 4096  # a longer list of numbers would take far longer to trace than to run

Sources = frozenset[Hashable]

DATA = "private data that has not passed the exact sampler"
KEY = "the secret key itself"
DRAW = "random bits from the secret key"
SEED = "random bits from any other key"
CLOSURE = "an array that the function closes over"
NOISY_DATA = "the exact sampler's result for private data"
NOISY_CLOSURE = "its result for an array that the function closes over"
NOISY_CONSTANT = "its result for anything else"

_CALLS = {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call", "shard_map"}


class Flaw(enum.Enum):
    """Why a kernel's noise is not known to be exact."""

    ADDED_LATER = (
        "it draws noise on a constant and then combines that with private values, which show "
        "through the noise's grid. Give the private value itself to privacy.add_gaussian_noise or "
        "add_laplace_noise, or the records to privacy.noisy_sum. For correlated noise, transform "
        "the value, add the noise, and transform back"
    )
    UNTRACED = "jax.jit cannot trace it on this data"
    FLOATS = "its data meets random numbers that are not from the exact sampler"
    SEEDED = "its noise comes from a seeded key"
    NO_GUARANTEE = "it has no guarantee to check"
    BYPASS = "its data reaches the release, or the noise's scale, without the exact sampler"
    KEY = "the release depends on the key itself"
    SAMPLE = "the release depends on random bits that may show who was sampled"
    OTHER_VALUE = "it does not draw all its noise on values computed from its data argument"
    COUNT = "under add_remove the number of rows is private, and the release may depend on it"


def find_flaw(
    kernel: Kernel, key: jax.Array, data: Any, guarantee: Guarantee, private: Callable[[Any], Any]
) -> Flaw | None:
    """Return what keeps a kernel from being exact with a fresh key, or None if nothing does.

    It is exact if every path from `private(data)` to the release passes through the exact sampler.
    """
    hides_count = guarantee.adjacency == ADD_REMOVE
    results = _sources(kernel, key, data, private, hides_count)
    if results is None:
        return Flaw.UNTRACED
    sources = frozenset[object]().union(*results)
    reads_data = bool(sources & {DATA, NOISY_DATA})
    for result in results:
        if DATA in result and result & {NOISY_CONSTANT, NOISY_CLOSURE}:
            return Flaw.ADDED_LATER
        # A kernel that never reads its argument can only have closed over its data.
        if not reads_data and {CLOSURE, NOISY_CONSTANT} <= result:
            return Flaw.ADDED_LATER
    if DATA in sources:
        if DRAW in sources:
            return Flaw.FLOATS
        if SEED in sources and not sources & {KEY, NOISY_DATA}:
            return Flaw.SEEDED
        return Flaw.BYPASS
    if KEY in sources:
        return Flaw.KEY
    if guarantee.sampled and DRAW in sources:
        return Flaw.SAMPLE
    if not reads_data or sources & {NOISY_CONSTANT, NOISY_CLOSURE}:
        return Flaw.OTHER_VALUE
    # Sizes are constants in a trace. They show when a trace with more rows has other constants.
    if hides_count and results != _sources(kernel, key, _longer(data, private), private, True):
        return Flaw.COUNT
    return None


def _sources(
    kernel: Kernel, key: jax.Array, data: Any, private: Callable[[Any], Any], constants: bool
) -> list[Sources] | None:
    """Return the sources of each array in the release, or None if the kernel cannot be traced."""
    inputs = [frozenset[object]({KEY})]

    def release(key: jax.Array, data: Any) -> list[Any]:
        secret = set(map(id, jax.tree.leaves(private(data))))
        for leaf in jax.tree.leaves(data):
            inputs.append(frozenset({DATA} if id(leaf) in secret else ()))
        return list(_arrays(kernel(key, data)))

    if len(jax.tree.leaves(data)) > _MOST_LEAVES and not isinstance(kernel, Partial):
        return None
    try:
        traced = jax.make_jaxpr(release)(key, data)
        return Flow(jax.tree.leaves(private(data)), constants=constants).follow(traced, inputs)
    except Exception:  # a kernel may be any Python code, and its real call reports a real fault
        return None


def _arrays(release: Any) -> Iterator[Any]:
    """Yield all that a release holds but text. Tracing fails on an object that could hide more."""
    for leaf in jax.tree.leaves(release):
        if dataclasses.is_dataclass(leaf):
            yield from _arrays([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
        elif not isinstance(leaf, str):
            yield leaf


def _longer(data: Any, private: Callable[[Any], Any]) -> Any:
    """Return the shapes of the data with more rows, which lie along the first axis."""
    secret = set(map(id, jax.tree.leaves(private(data))))

    def grow(leaf: Any) -> Any:
        if id(leaf) not in secret or not np.ndim(leaf):
            return leaf
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        return jax.ShapeDtypeStruct((2 * len(leaf) + 1, *leaf.shape[1:]), dtype)

    return jax.tree.map(grow, data)


def mark_exact(noisy: jax.Array, key: jax.Array, grid: ArrayLike, *values: ArrayLike) -> jax.Array:
    """Record that the exact sampler drew `noisy` about `values`, on a grid that `grid` sets."""
    if is_known(noisy):
        return noisy
    return _dpjax_exact_noise(noisy, jax.random.key_data(key), grid, *values)


@jax.jit
def _dpjax_exact_noise(value: jax.Array, *_: ArrayLike) -> jax.Array:
    """Return `value`, by a call that shows in a jaxpr under this name and compiles to nothing."""
    return value * 1  # jit would hand a bare argument on without the call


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
        """Return the sources of a constant in the trace."""
        sources: set[Hashable] = set()
        if isinstance(value, jax.Array) or np.ndim(value) > 0:
            sources.add(CLOSURE)
            if any(_is_same(value, array) for array in self._private):
                sources.add(DATA)
        if self._constants and is_known(value) and not secure_keys.is_key(value):
            sources.add(hashlib.sha256(np.asarray(value).tobytes()).digest())
        return frozenset(sources)

    def _equation(self, equation: JaxprEqn, inputs: list[Sources]) -> list[Sources]:
        """Return the sources of an equation's results, given those of its operands."""
        name, params = equation.primitive.name, equation.params
        if name == "jit" and params["name"] == "_dpjax_exact_noise":
            return [_after_sampler(*inputs)]
        if name == "jit" and params["name"] == "_dpjax_blank_if_refused":
            return inputs[:1]  # a release that is refused is no release
        if name == "random_bits":
            is_secret = equation.invars[0].aval.dtype == secure_keys.key_dtype()  # type: ignore[attr-defined]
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
        """Return the sources of a loop's carry, which grow until another round adds none."""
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
        """Return the sources of a scan's carry and of its stacked results."""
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
    """Count the places at which a scan and its body have one shape."""
    return sum(a == b for a, b in zip(_shapes(outer), _shapes(inner), strict=True))


def _is_same(constant: object, array: object) -> bool:
    """Compare where two arrays lie. Comparing their values would make the answer private."""
    if isinstance(array, np.ndarray) and not isinstance(constant, jax.Array):
        return np.may_share_memory(np.asarray(constant), array)
    return constant is array
