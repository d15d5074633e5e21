"""Checks of a retrieval's queries, made before any budget is spent."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError

_FINE = 1000  # steps of rounding that must fit in the radius
_COARSE = 8  # with fewer, the numbers that were given cannot tell a gate's points apart


def is_too_coarse(points: Any, r: float, dtype: Any = np.float32, steps: int = _FINE) -> bool:
    """Tell whether numbers of a type lie too far apart, at these points, for the radius r."""
    size = float(np.abs(np.asarray(points, float)).max())
    return size * float(jnp.finfo(dtype).eps) > r / steps


def needs_float64(bank: Any, queries: Any, r: float) -> bool:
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
