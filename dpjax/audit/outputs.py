"""A mechanism's outputs as rows of numbers, which is all that a score sees."""

import enum
import zlib
from collections.abc import Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np

from dpjax.errors import InputError

_BUCKETS = 23  # that count an output's words, keys and members
PREFIX = 1 + _BUCKETS


def as_numpy(leaf: Any) -> np.ndarray:
    """Return a leaf as a NumPy array. A JAX key becomes its words."""
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def from_batches(sides: Sequence[Any], runs: int) -> np.ndarray:
    """Stack each side's pytree, whose first axes are the runs, into (2, runs, numbers)."""
    columns = [_columns(side, runs) for side in sides]
    widths = [sum(part.shape[1] for part in parts) for parts in columns]
    rows = (np.empty if widths[0] == widths[1] else np.zeros)((2, runs, max(widths)))
    for side, parts, width in zip(rows, columns, widths, strict=True):
        if parts:
            np.concatenate(parts, axis=1, out=side[:, :width], casting="unsafe")
    return rows


def _columns(outputs: Any, runs: int) -> list[np.ndarray]:
    columns = []
    for leaf in map(as_numpy, jax.tree.leaves(outputs)):
        parts = [leaf.real, leaf.imag] if leaf.dtype.kind == "c" else [leaf]
        if leaf.dtype.kind in "iu" and leaf.dtype.itemsize == 8:
            parts.append(leaf % 1024)  # a float drops the last bits of a large one
        columns += [part.reshape(runs, -1) for part in parts if part.size]
    return columns


def flatten(output: Any) -> list[float]:
    """Turn an output of any length into a row: its size, its words' counts, and its values."""
    row = [0.0] * PREFIX
    if output is not None:
        _append_numbers(output, row)
    row[0] = len(row) - PREFIX
    return row


def padded(rows: Sequence[list[float]]) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([row + [0.0] * (width - len(row)) for row in rows], float)


def fit_width(rows: np.ndarray, width: int) -> np.ndarray:
    """Cut the rows, or pad them with zeros, to `width` numbers."""
    if (short := width - rows.shape[-1]) <= 0:
        return rows[..., :width]
    return np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, short)])


def pad_to_widest(parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Pad the arrays with zeros to the width of the widest."""
    width = max(part.shape[-1] for part in parts)
    return [fit_width(part, width) for part in parts]


def _append_numbers(part: Any, row: list[float]) -> None:
    """Append the numbers that stand for a part of an output to the row."""
    if isinstance(part, (float, bool)) or (isinstance(part, int) and abs(part) < 2**53):
        row.append(part)
    elif isinstance(part, int):
        row += [float(max(min(part, 10**300), -(10**300))), part % 1024]
    elif part is None or isinstance(part, (str, bytes, enum.Enum)):
        row.append(_count_word(str(part), row))
    elif isinstance(part, Set):
        row += sorted(_count_word(str(member), row) for member in part)
    elif isinstance(part, Mapping):
        for name in sorted(part, key=str):
            _count_word(str(name), row)
            _append_numbers(part[name], row)
    elif isinstance(part, (list, tuple)):
        for each in part:
            if isinstance(each, (list, tuple)):
                _count_word(f"a list of {len(each)}", row)
            _append_numbers(each, row)
    elif isinstance(part, complex):
        row += [part.real, part.imag]
    elif hasattr(part, "__array__"):
        array = as_numpy(part)
        if array.dtype.kind in "fbV" and array.dtype.names is None:
            row += array.astype(float).ravel().tolist()
        else:
            _append_numbers(
                (array.view(np.int64) if array.dtype.kind in "Mm" else array).ravel().tolist(), row
            )
    elif not jax.tree_util.all_leaves([part]):
        _append_numbers(jax.tree.leaves(part), row)
    else:
        raise InputError(
            f"the output holds a value of type {type(part).__name__}; pass a score for it"
        )


def _count_word(word: str, row: list[float]) -> int:
    """Count a word in its bucket of the row, and return the number that stands for it."""
    number = zlib.crc32(word.encode(errors="replace"))
    row[1 + number % _BUCKETS] += 1
    return number
