"""Going through a text's distinct tokens, with a block of their rows of weights at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dpjax.privacy import strong
from dpjax.text import inversion

Law = Callable[[np.ndarray], Any]  # from tokens to their rows

LEAST_BLOCK = 64  # rows
_BLOCK_BYTES = 2**26  # each block pays for reading the whole table


def draw_tokens(
    laws: Sequence[Law],
    progress: Callable[[int], None],
    source: np.ndarray,
    clean: np.ndarray,
    drawable: np.ndarray,
) -> np.ndarray:
    """Replace each token, by the first of `laws` that gives it a finite row.

    `source` is a strong key's words, or a pair of random words for each position.
    """
    noisy, V = np.full(len(clean), -1, np.int32), len(drawable)
    order = np.argsort(clean.astype(np.min_scalar_type(V)), kind="stable")
    # Time goes by the rows, so the progress is spread evenly over them.
    marks = np.linspace(0, len(clean), np.count_nonzero(np.bincount(clean)) + 1)
    steps = iter(np.diff(marks.astype(int)).tolist())

    def draw(rows: np.ndarray, counts: np.ndarray, places: np.ndarray) -> None:
        sums, which = inversion.chunk_sums(rows), np.repeat(np.arange(len(rows)), counts)
        if not (whole := np.isfinite(sums).all(1)).any():
            return
        sums[~whole], places, which = 0, places[whole[which]], which[whole[which]]
        if source.ndim == 1:
            seed = strong.stream(strong.seeds_of(source)[0], ("rows", int(places[0])), 32)
            floor = drawable * inversion.LEAST_WEIGHT
            noisy[places] = inversion.exact(rows, sums, which, seed, floor)
        else:
            noisy[places] = inversion.on_host(rows, sums, which, source[places])
        progress(sum(itertools.islice(steps, whole.sum())))

    for law in laws:
        if not len(order := order[noisy[order] < 0]):
            break
        tokens, counts = np.unique(clean[order], return_counts=True)
        starts, size = np.cumsum(counts) - counts, block_size(V, len(clean))
        groups = (
            np.split(counts, range(size, len(counts), size)),
            np.split(order, starts[size::size]),
        )
        for block in zip(_blocks(law, tokens, size), *groups, strict=True):
            draw(*block)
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
