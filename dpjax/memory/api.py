"""The family of methods, the calls that use them, and the checks on queries."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from dpjax.errors import InputError
from dpjax.io.tables.matrix import from_python
from dpjax.memory.brace import brace, clean, endpoint, global_bound, naive, published
from dpjax.memory.problem import Problem, Retrieval, neighbours, radius
from dpjax.memory.ratio import ratio
from dpjax.memory.walk import bank_of
from dpjax.privacy import Family, Mechanism, Method
from dpjax.privacy.arrays import Sizes, as_array, as_float
from dpjax.privacy.mechanism import make_release
from dpjax.privacy.secure_keys import is_strong
from dpjax.pytrees import is_compiling, is_known

FAMILY = Family(
    name="memory",
    problem=Problem,
    methods={"ratio": ratio, "brace": brace, "published": published, "global": global_bound}
    | {"endpoint": endpoint, "naive": naive, "clean": clean},
    neighbours=neighbours,
)
"""Its problem, methods and hardest neighbours."""


def mechanism(
    method: str | Method = "ratio",
    *,
    N: int,
    D: int,
    epsilon: float | None = None,
    delta: float | None = None,
    beta: float | None = None,
    r: float | None = None,
    T: int = 3,
    M: int = 1,
    per_query: bool = False,
    **options: Any,
) -> Mechanism:
    """Set up private retrieval from a bank of memories, from public values alone.

    The guarantee protects one memory, and always covers all M queries. Queries are public. Another
    method's option is an error. `brace` and `published` follow arXiv 2610.11218.

    Args:
        method: A name in `FAMILY.methods`, `module:attr`, or a function of your own.
        N: The number of memories.
        D: Their width.
        epsilon: The budget. `inf` means no noise and no guarantee. `clean` needs none.
        delta: Between 0 and 1.
        beta: The inverse temperature. Give it or `r`.
        r: The gate's radius, √(2/β): a step reads the memories this near to the state.
        T: The number of steps.
        M: How many queries one call may ask.
        per_query: Spend ε on each query, and not on all together.
        **options: The method's own. `brace` and `published` have `kappa`, `gamma` and
            `max_count`, which `dpjax list memory_rates` describes.

    Returns:
        A mechanism: call it with a key and `(bank, queries)`, (N, D) and (M, D), for a
        `Retrieval`. Its `guarantee` is None for a method that is not private.

    Examples:
        With `per_query`, the guarantee still states what all the queries cost.

        >>> from dpjax import memory
        >>> built = memory.mechanism(N=100, D=2, r=1, M=4, per_query=True, epsilon=1, delta=1e-5)
        >>> round(built.guarantee.epsilon, 2)
        2.15
    """
    budget: dict[str, Any] = {"epsilon": epsilon, "delta": delta, "per_query": per_query}
    problem = Problem(N=N, D=D, M=M, T=T, r=radius(beta, r), **budget)
    return dataclasses.replace(FAMILY.build(method, problem, **options), private=bank_of, N=N)


def retrieve(
    key: jax.Array,
    bank: ArrayLike,
    queries: ArrayLike,
    *,
    epsilon: float | None = None,
    delta: float | None = None,
    method: str | Method = "ratio",
    public_queries: bool = False,
    check_totals: bool = True,
    **options: Any,
) -> Retrieval:
    """Privately move each query towards the memories that lie near it.

    Each of T steps moves to a noisy mean of the memories within r. It builds `mechanism` for the
    arrays' shapes, which are public, and calls it once. Each call spends the budget again.

    Args:
        key: `dpjax.privacy.fresh_key()`, for answers that will be published.
        bank: The private memories, (N, D), or a table such as a DataFrame. A row with a gap
            adds nothing.
        queries: Public and finite, (M, D), or (D,) for one. Tables' columns are matched by name.
        epsilon: One budget for all queries, unless `per_query` is set.
        delta: Between 0 and 1.
        method: As for `mechanism`.
        public_queries: States that the queries were chosen without looking at the bank. Without
            it, a fresh key refuses a query that equals a memory, since queries are published.
        check_totals: False if no row of a table sums up others, whatever its numbers suggest.
        **options: As for `mechanism`. One of `r` and `beta` is required.

    Returns:
        The retrieval, with `answers`, (M, D), and its `guarantee`. For queries too far from 0
        for float32, such as times, its arrays are NumPy's float64.

    Examples:
        >>> import numpy as np
        >>> from dpjax import memory, privacy
        >>> bank = np.repeat([[-1.0], [1.0]], 1000, axis=0)
        >>> key = privacy.seeded_key(0)
        >>> found = memory.retrieve(key, bank, [[0.7]], r=0.5, T=1, epsilon=1, delta=1e-5)
        >>> round(found.answers.item(), 1)
        1.0
    """
    bank, names = from_python("bank", bank, check_totals=check_totals)
    queries = as_array("queries", from_python("queries", queries, names)[0])
    sizes = Sizes()
    bank = sizes.check("bank", bank, "N D")
    queries = sizes.check("queries", queries if queries.ndim > 1 else queries.reshape(1, -1), "M D")
    if is_known(queries) and not np.isfinite(queries).all():
        raise InputError(f"query {np.argwhere(~np.isfinite(queries))[0, 0]} is NaN or infinite")
    for name in options.keys() & sizes.keys():
        raise InputError(f"the option {name} is read from the arrays; leave it out")
    options |= sizes
    built = mechanism(method, epsilon=epsilon, delta=delta, **options)
    r = radius(options.get("beta"), options.get("r"))
    is_wide = is_known(queries) and needs_float64(bank, queries, r)
    if is_strong(key) and is_known(bank) and is_known(queries) and public_queries is not True:
        check_not_memories(np.asarray(bank), np.asarray(queries), r)
    if not is_wide:
        data = as_float(bank, "bank"), as_float(queries, "queries")
        return make_release(built, key, data, FAMILY.name)
    if is_compiling():
        raise InputError("under jit, queries this far from 0 need a public offset subtracted")
    with jax.enable_x64(True):
        data = as_float(bank, "bank").astype(float), as_float(queries, "queries").astype(float)
        # Outside this block, JAX would round its own arrays to float32 at their first use.
        return jax.tree.map(np.asarray, make_release(built, key, data, FAMILY.name))


_FINE = 1000  # steps of rounding that must fit in the radius
_COARSE = 8  # with fewer, the numbers that were given cannot tell a gate's points apart


def is_too_coarse(
    points: ArrayLike, r: float, dtype: DTypeLike = np.float32, steps: int = _FINE
) -> bool:
    """Tell whether numbers of a type lie too far apart, at these points, for the radius r."""
    size = float(np.abs(np.asarray(points, float)).max())
    return size * float(jnp.finfo(dtype).eps) > r / steps


def needs_float64(bank: jax.Array, queries: jax.Array, r: float) -> bool:
    """Tell whether the queries are too far from 0 for float32. It reads only the bank's type."""
    if not is_too_coarse(queries, r):
        return False
    advice = "subtract a public offset from the bank and the queries"
    if is_too_coarse(queries, r, np.float64) or jax.default_backend() == "tpu":
        raise InputError(f"the queries are too far from 0 for r={r:g}; {advice}")
    if jnp.issubdtype(bank.dtype, jnp.floating) and is_too_coarse(queries, r, bank.dtype, _COARSE):
        raise InputError(
            f"the bank came as {bank.dtype}, which cannot tell apart points within r={r:g} this "
            f"far from 0; keep it in NumPy's float64, or first {advice}"
        )
    return True


def check_not_memories(bank: np.ndarray, queries: np.ndarray, r: float) -> None:
    """Refuse a query that is a memory, also if one of the two was rounded to a narrower float."""
    bank, queries = (x.astype(float) if x.dtype.kind in "biu" else x for x in (bank, queries))
    given = min(bank.dtype, queries.dtype, key=lambda dtype: dtype.itemsize)
    narrow = given if given.itemsize < 4 else np.dtype(np.float32)
    # Far from 0, float32 also merges float64 numbers that really differ.
    tolerance = r / _FINE if given.itemsize > 4 else np.inf
    with np.errstate(over="ignore"):
        rounded = queries.astype(narrow).astype(float) + 0.0  # so that -0.0 is 0.0
        rows = np.flatnonzero(np.isin(bank[:, 0].astype(narrow).astype(float), rounded[:, 0]))
        alike = bank[rows].astype(narrow).astype(float) + 0.0
    asked: dict[bytes, list[int]] = {}
    for number, query in enumerate(rounded):
        asked.setdefault(query.tobytes(), []).append(number)
    for row, memory in zip(rows, alike, strict=True):
        if numbers := asked.get(memory.tobytes()):
            errors = np.abs(queries[numbers].astype(float) - bank[row].astype(float)).max(1)
            if errors.min() <= tolerance:
                raise InputError(
                    f"query {numbers[errors.argmin()] + 1} equals memory {row + 1}, counting from "
                    "1, and a release publishes its queries. Take none from the bank; if they were "
                    "chosen without it and this is chance, say public_queries=true"
                )
