"""Drawing tokens from rows of weights, a block of a text's distinct tokens at a time.

`propose_by_slots` is exact, and proposes the tokens of a fresh key. `draw_on_host` and
`draw_under_jit` serve seeded keys, by the inverse CDF with at least 53 random bits. The host uses
float64, and compiled code, which may have none, uses long integers. The same bits give both the
same token, but for a chance of about V·2⁻⁵³.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError
from dpjax.privacy.secure_keys import stream

Law = Callable[[np.ndarray], np.ndarray | jax.Array]  # from tokens to their rows of weights
# From a block's tokens, rows and chunk sums, and each draw's row and place in the text, to tokens.
Draw = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]

LEAST_BLOCK = 64  # rows
_BLOCK_BYTES = 2**26  # each block pays for reading the whole table
_WORDS = 2**62  # more than the slots of a row
_CHUNK = 64  # tokens
_BITS, _DIGITS = 10, 6  # a long integer is a list of digits, the most significant first
_BASE = 1 << _BITS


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
        sums, which = chunk_sums(rows), np.repeat(np.arange(len(rows)), counts)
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
        for block in zip(_row_blocks(law, tokens, size), *groups, strict=True):
            fill(*block)
    return noisy


def each_row(law: Law, tokens: np.ndarray, V: int) -> Iterator[np.ndarray]:
    """Yield each token's row of weights, computing them in blocks."""
    return itertools.chain.from_iterable(_row_blocks(law, tokens, block_size(V, len(tokens))))


def block_size(V: int, length: int) -> int:
    """Return the rows in a block. It goes by the text's length, so that few sizes compile."""
    if min(length, V // 2) <= 256:
        return LEAST_BLOCK
    return min(max(_BLOCK_BYTES // (128 * V), 3), 16) * 32


def _row_blocks(law: Law, tokens: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Yield the tokens' rows in blocks, computing the next while this one is read."""
    started = map(law, np.pad(tokens, (0, -len(tokens) % size), "edge").reshape(-1, size))
    pending = next(started)
    for first in range(0, len(tokens), size):
        ready, pending = pending, next(started, pending)
        yield np.asarray(ready)[: len(tokens) - first]


def chunk_sums(rows: np.ndarray) -> np.ndarray:
    """Return the float64 sum of each chunk of each row, so that a draw reads only one chunk."""
    whole = rows.shape[1] // _CHUNK * _CHUNK
    sums = np.einsum("rcv->rc", rows[:, :whole].reshape(len(rows), -1, _CHUNK), dtype=float)
    rest = [rows[:, whole:].sum(1, float, keepdims=True)] * (whole < rows.shape[1])
    return np.hstack([sums, *rest])


def draw_on_host(
    rows: np.ndarray, sums: np.ndarray, which: np.ndarray, bits: np.ndarray
) -> np.ndarray:
    """Draw a token for each pair of uint32 in `bits`, from the row that `which` names.

    A uniform below 1 gives a point below the total, so a token of weight zero is never drawn.
    """
    edges = _chunk_edges(sums)
    points = (bits[:, 0] * 2.0**21 + (bits[:, 1] >> 11)) * 2.0**-53 * edges[which, -1]
    chunks = _searchsorted_rows(edges, which, points) - 1
    weights, _, read = _read_chunks(rows, which, chunks)
    ends, rest = np.cumsum(weights, 1, float), points - edges[which, chunks]
    # Rounding may leave the point past its chunk's last weight, which then takes it.
    rest = np.minimum(rest, np.nextafter(ends[read, -1], 0))
    return chunks * _CHUNK + _searchsorted_rows(ends, read, rest)


def propose_by_slots(
    rows: np.ndarray,
    sums: np.ndarray,
    which: np.ndarray,
    drawable: np.ndarray,
    scale: float,
    seed: bytes,
) -> tuple[np.ndarray, np.ndarray]:
    """Pick a slot at random in each row that `which` names. Return its token, and how many it has.

    A drawable token has ⌊weight·scale⌋ + 1 slots, so none is out of reach. Slots are counted in
    whole numbers. A pick that lands on a spare one gives the token −1.
    """
    # A chunk has room for its tokens' slots, however its float64 sum was rounded.
    edges = _chunk_edges(np.ceil(sums * (scale * (1 + 2.0**-40))).astype(np.int64) + _CHUNK)
    words = np.frombuffer(stream(seed, "slots", 8 * len(which)), "<i8") & (_WORDS - 1)
    totals = edges[which, -1]
    laps, slots = np.divmod(words, totals)
    drawn, held = np.full(len(which), -1), np.zeros(len(which), np.int64)
    inside = np.flatnonzero(laps < _WORDS // totals)  # the last lap would favour the first slots
    which, slots = which[inside], slots[inside]
    chunks = _searchsorted_rows(edges, which, slots) - 1
    slots -= edges[which, chunks]
    weights, tokens, read = _read_chunks(rows, which, chunks)
    counts = np.multiply(weights, scale, dtype=float).astype(np.int64) + 1
    counts *= drawable.take(tokens, mode="clip") & (tokens < len(drawable))
    places = _searchsorted_rows(np.cumsum(counts, 1), read, slots)
    taken = places < _CHUNK
    at = read[taken], places[taken]
    drawn[inside[taken]], held[inside[taken]] = tokens[at], counts[at]
    return drawn, held


def _chunk_edges(sums: np.ndarray) -> np.ndarray:
    """Return where each chunk starts in its row's total, and then that total."""
    return np.pad(np.cumsum(sums, 1), ((0, 0), (1, 0)))


def _read_chunks(rows: np.ndarray, which: np.ndarray, chunks: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the distinct chunks' weights and tokens, and which of them each draw is in.

    Weights past the end of a row are 0.
    """
    V = rows.shape[1]
    distinct, read = np.unique(which * V + chunks * _CHUNK, return_inverse=True)
    places = distinct[:, None] + np.arange(_CHUNK)
    tokens = places - (distinct // V * V)[:, None]
    return np.where(tokens < V, rows.take(places, mode="clip"), 0), tokens, read


def _searchsorted_rows(ends: np.ndarray, which: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return `searchsorted(ends[w], p, "right")` for each row w and point p, by bisection."""
    size, flat = ends.shape[1], ends.ravel()
    at = first = which * size
    while size > 1:
        half = size // 2
        at, size = at + half * (flat[at + half] <= points), size - half
    return at - first + (flat[at] <= points)


def draw_under_jit(rows: jax.Array, bits: jax.Array) -> jax.Array:
    """Draw a token from each row, whose largest weight is 1, with weights cut at 2⁻⁶⁰."""
    if rows.shape[1] > _BASE**2:  # a digit's sum would overflow
        raise InputError(f"under jit a table may have at most {_BASE**2:,} rows")
    zero = jnp.zeros((len(rows), 1), jnp.int32)
    cdf = [zero, zero]
    for _ in range(_DIGITS):
        digit = jnp.floor(rows * _BASE)
        rows = rows * _BASE - digit
        cdf.append(jnp.cumsum(digit.astype(jnp.int32), axis=1, dtype=jnp.int32))
    high, low = bits[:, :1], bits[:, 1:]
    words = (high >> 22, high >> 12, high >> 2, high << 8 | low >> 24, low >> 14, low >> 4)
    uniform = [(word & (_BASE - 1)).astype(jnp.int32) for word in words]
    total = _carry([digit[:, -1:] for digit in cdf])
    product = [zero] * (len(total) + _DIGITS)
    for i, a in enumerate(total):
        for j, b in enumerate(uniform, 1):
            product[i + j] = product[i + j] + a * b
    point = _carry(product)[: len(total)]
    ahead = _carry([p - c for p, c in zip(point, cdf, strict=True)])[0] >= 0
    return jnp.sum(ahead, axis=1, dtype=jnp.int32)


def _carry(digits: Sequence[jax.Array]) -> list[jax.Array]:
    """Return the same number with every digit below the base, but the first, which is signed."""
    digits = list(digits)
    for i in range(len(digits) - 1, 0, -1):
        digits[i - 1], digits[i] = digits[i - 1] + (digits[i] >> _BITS), digits[i] & (_BASE - 1)
    return digits
