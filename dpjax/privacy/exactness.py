"""Working out whether a kernel's noise is exact, from its trace. No private value is read."""

import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from dpjax.privacy import flow
from dpjax.privacy.flow import Sources
from dpjax.privacy.guarantee import Guarantee
from dpjax.privacy.sampling import ADD_REMOVE

Kernel = Callable[[jax.Array, Any], Any]

_MOST_LEAVES = 4096  # a longer list of numbers would take far longer to trace than to run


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
    reads_data = bool(sources & {flow.DATA, flow.NOISY_DATA})
    for result in results:
        if flow.DATA in result and result & {flow.NOISY_CONSTANT, flow.NOISY_CLOSURE}:
            return Flaw.ADDED_LATER
        # A kernel that never reads its argument can only have closed over its data.
        if not reads_data and {flow.CLOSURE, flow.NOISY_CONSTANT} <= result:
            return Flaw.ADDED_LATER
    if flow.DATA in sources:
        if flow.DRAW in sources:
            return Flaw.FLOATS
        if flow.SEED in sources and not sources & {flow.KEY, flow.NOISY_DATA}:
            return Flaw.SEEDED
        return Flaw.BYPASS
    if flow.KEY in sources:
        return Flaw.KEY
    if guarantee.sampled and flow.DRAW in sources:
        return Flaw.SAMPLE
    if not reads_data or sources & {flow.NOISY_CONSTANT, flow.NOISY_CLOSURE}:
        return Flaw.OTHER_VALUE
    # Sizes are constants in a trace. They show when a trace with more rows has other constants.
    if hides_count and results != _sources(kernel, key, _longer(data, private), private, True):
        return Flaw.COUNT
    return None


def _sources(
    kernel: Kernel, key: jax.Array, data: Any, private: Callable[[Any], Any], constants: bool
) -> list[Sources] | None:
    """Return the sources of each array in the release, or None if the kernel cannot be traced."""
    inputs = [frozenset[object]({flow.KEY})]

    def release(key: jax.Array, data: Any) -> list[Any]:
        secret = set(map(id, jax.tree.leaves(private(data))))
        for leaf in jax.tree.leaves(data):
            inputs.append(frozenset({flow.DATA} if id(leaf) in secret else ()))
        return list(_arrays(kernel(key, data)))

    if len(jax.tree.leaves(data)) > _MOST_LEAVES and not isinstance(kernel, Partial):
        return None
    try:
        traced = jax.make_jaxpr(release)(key, data)
        return flow.Flow(jax.tree.leaves(private(data)), constants=constants).follow(traced, inputs)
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
