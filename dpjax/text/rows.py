"""Going through a text's distinct tokens, with a block of their rows of weights at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dpjax.text import inversion

Law = Callable[[np.ndarray], Any]  # from tokens to their rows
# From a block's tokens, rows and chunk sums, and each draw's row and place in the text, to tokens.
Draw = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]

LEAST_BLOCK = 64  # rows
_BLOCK_BYTES = 2**26  # each block pays for reading the whole table


def draw_tokens(
    laws: Sequence[Law], draw: Draw, clean: np.ndarray, V: int, progress: Callable[[int], None]
) -> np.ndarray:
    """Replace each token by a draw from the first of `laws` that gives it a finite row."""
    noisy = np.full(len(clean), -1, np.int32)
    order = np.argsort(clean.astype(np.min_scalar_type(V)), kind="stable")
    # Time goes by the rows, so the progress is spread evenly over them.
    marks = np.linspace(0, len(clean), np.count_nonzero(np.bincount(clean)) + 1)
    steps = iter(np.diff(marks.astype(int)).tolist())

    def fill(rows: np.ndarray, tokens: np.ndarray, counts: np.ndarray, places: np.ndarray) -> None:
        sums, which = inversion.chunk_sums(rows), np.repeat(np.arange(len(rows)), counts)
        if not (whole := np.isfinite(sums).all(1)).any():
            return
        sums[~whole], places, which = 0, places[whole[which]], which[whole[which]]
        noisy[places] = draw(tokens, rows, sums, which, places)
        progress(sum(itertools.islice(steps, whole.sum())))

    for law in laws:
        if not len(order := order[noisy[order] < 0]):
            break
        tokens, counts = np.unique(clean[order], return_counts=True)
        starts, size = np.cumsum(counts) - counts, block_size(V, len(clean))
        groups = (
            np.split(tokens, range(size, len(tokens), size)),
            np.split(counts, range(size, len(counts), size)),
            np.split(order, starts[size::size]),
        )
        for block in zip(_blocks(law, tokens, size), *groups, strict=True):
            fill(*block)
    return noisy


def each_row(law: Law, tokens: np.ndarray, V: int) -> Iterator[np.ndarray]:
    return itertools.chain.from_iterable(_blocks(law, tokens, block_size(V, len(tokens))))


def block_size(V: int, length: int) -> int:
    """It goes by the text's `length`, so that texts of one length share compiled code."""
    if min(length, V // 2) <= 256:
        return LEAST_BLOCK
    return min(max(_BLOCK_BYTES // (128 * V), 3), 16) * 32


def _blocks(law: Law, tokens: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """The next block is computed while this one is read."""
    started = map(law, np.pad(tokens, (0, -len(tokens) % size), "edge").reshape(-1, size))
    pending = next(started)
    for first in range(0, len(tokens), size):
        ready, pending = pending, next(started, pending)
        yield np.asarray(ready)[: len(tokens) - first]
