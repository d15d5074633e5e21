"""The families and methods that `dpjax audit` knows by name."""

import dataclasses
import functools

from dpjax import attention, generation, memory, noisyhead, text
from dpjax.attention import sums
from dpjax.errors import InputError, unknown
from dpjax.privacy.family import with_neighbours

_BLOCKS = {  # of attention, and named with it
    name: with_neighbours(sums.FAMILY.neighbours)(functools.partial(method))
    for name, method in sums.FAMILY.methods.items()
}
_ATTENTION = dataclasses.replace(
    attention.FAMILY, problem=object, methods={**attention.FAMILY.methods, **_BLOCKS}
)
_ALL = (noisyhead.FAMILY, _ATTENTION, memory.FAMILY, text.FAMILY, generation.FAMILY)
FAMILIES = {each.name: each for each in _ALL}
NAMES = tuple(f"{name}.{method}" for name, family in FAMILIES.items() for method in family.methods)


def full_name(name: str) -> str:
    """Return FAMILY.METHOD for a name, which may omit the family if only one has the method."""
    found = [full for full in NAMES if name in (full, full.partition(".")[2])]
    if len(found) > 1:
        raise InputError(f"{name} could be {' or '.join(found)}")
    if not found:
        raise unknown("mechanism", name, [*NAMES, *FAMILIES])
    return found[0]
