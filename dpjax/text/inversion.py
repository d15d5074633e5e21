"""Drawing from a row of weights by its inverse CDF.

`by_slots` is exact, and proposes the tokens of a fresh key. The others serve seeded keys, with at
least 53 random bits: the host uses float64, and compiled code, which may have no float64, uses long
integers. The same bits give both the same token, but for a chance of about V·2⁻⁵³.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError
from dpjax.privacy.strong import stream

_WORDS = 2**62  # more than the slots of a row
_CHUNK = 64  # tokens
_BITS, _DIGITS = 10, 6  # a long integer is a list of digits, the most significant first
_BASE = 1 << _BITS


def chunk_sums(rows: np.ndarray) -> np.ndarray:
    """Of each row's chunks, in float64. Only the chunks that a draw lands in are read again."""
    whole = rows.shape[1] // _CHUNK * _CHUNK
    sums = np.einsum("rcv->rc", rows[:, :whole].reshape(len(rows), -1, _CHUNK), dtype=float)
    rest = [rows[:, whole:].sum(1, float, keepdims=True)] * (whole < rows.shape[1])
    return np.hstack([sums, *rest])


def on_host(rows: np.ndarray, sums: np.ndarray, which: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """For each pair of uint32 in `bits`, a draw from the row that `which` names.

    A uniform below 1 gives a point below the total, so a token of weight zero is never drawn.
    """
    edges = _edges(sums)
    points = (bits[:, 0] * 2.0**21 + (bits[:, 1] >> 11)) * 2.0**-53 * edges[which, -1]
    chunks = _passed(edges, which, points) - 1
    weights, _, read = _read(rows, which, chunks)
    ends, rest = np.cumsum(weights, 1, float), points - edges[which, chunks]
    # Rounding may leave the point past its chunk's last weight, which then takes it.
    rest = np.minimum(rest, np.nextafter(ends[read, -1], 0))
    return chunks * _CHUNK + _passed(ends, read, rest)


def by_slots(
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
    edges = _edges(np.ceil(sums * (scale * (1 + 2.0**-40))).astype(np.int64) + _CHUNK)
    words = np.frombuffer(stream(seed, "slots", 8 * len(which)), "<i8") & (_WORDS - 1)
    totals = edges[which, -1]
    laps, slots = np.divmod(words, totals)
    drawn, held = np.full(len(which), -1), np.zeros(len(which), np.int64)
    inside = np.flatnonzero(laps < _WORDS // totals)  # the last lap would favour the first slots
    which, slots = which[inside], slots[inside]
    chunks = _passed(edges, which, slots) - 1
    slots -= edges[which, chunks]
    weights, tokens, read = _read(rows, which, chunks)
    counts = np.multiply(weights, scale, dtype=float).astype(np.int64) + 1
    counts *= drawable.take(tokens, mode="clip") & (tokens < len(drawable))
    places = _passed(np.cumsum(counts, 1), read, slots)
    taken = places < _CHUNK
    at = read[taken], places[taken]
    drawn[inside[taken]], held[inside[taken]] = tokens[at], counts[at]
    return drawn, held


def _edges(sums: np.ndarray) -> np.ndarray:
    """Where each chunk starts, and then the total."""
    return np.pad(np.cumsum(sums, 1), ((0, 0), (1, 0)))


def _read(rows: np.ndarray, which: np.ndarray, chunks: np.ndarray) -> tuple[np.ndarray, ...]:
    """The distinct chunks' weights and tokens, and which is each draw's. Past V, weights are 0."""
    V = rows.shape[1]
    distinct, read = np.unique(which * V + chunks * _CHUNK, return_inverse=True)
    places = distinct[:, None] + np.arange(_CHUNK)
    tokens = places - (distinct // V * V)[:, None]
    return np.where(tokens < V, rows.take(places, mode="clip"), 0), tokens, read


def _passed(ends: np.ndarray, which: np.ndarray, points: np.ndarray) -> np.ndarray:
    """`searchsorted(ends[w], p, "right")` for all pairs at once, by bisection."""
    size, flat = ends.shape[1], ends.ravel()
    at = first = which * size
    while size > 1:
        half = size // 2
        at, size = at + half * (flat[at + half] <= points), size - half
    return at - first + (flat[at] <= points)


def compiled(rows: jax.Array, bits: jax.Array) -> jax.Array:
    """A draw from each row, whose largest weight is 1. Weights are cut to multiples of 2⁻⁶⁰."""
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
    total = _carried([digit[:, -1:] for digit in cdf])
    product = [zero] * (len(total) + _DIGITS)
    for i, a in enumerate(total):
        for j, b in enumerate(uniform, 1):
            product[i + j] = product[i + j] + a * b
    point = _carried(product)[: len(total)]
    ahead = _carried([p - c for p, c in zip(point, cdf, strict=True)])[0] >= 0
    return jnp.sum(ahead, axis=1, dtype=jnp.int32)


def _carried(digits: Sequence[jax.Array]) -> list[jax.Array]:
    """The same number with every digit but the first, which holds the sign, below the base."""
    digits = list(digits)
    for i in range(len(digits) - 1, 0, -1):
        digits[i - 1], digits[i] = digits[i - 1] + (digits[i] >> _BITS), digits[i] & (_BASE - 1)
    return digits
