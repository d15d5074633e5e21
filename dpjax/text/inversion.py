"""Drawing from a row of weights by its inverse CDF, with at least 53 random bits.

In float32 a rare token's chance would round to zero for some inputs only. So the host uses float64,
and compiled code, which may have no float64, uses long integers. The same bits give both the same
token, but for a chance of about V·2⁻⁵³. A strong key's draw is exact, however rare the token.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError
from dpjax.privacy.strong import stream

ERROR = 2.0**-51  # the most that a draw misses one token's chance by
LEAST_WEIGHT = np.float32(2.0**-120)  # a floor acts as a cap on distances, which costs no privacy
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


def exact(
    rows: np.ndarray,
    sums: np.ndarray,
    which: np.ndarray,
    seed: bytes,
    floor: np.ndarray,
    bits: int | None = None,
) -> np.ndarray:
    """A draw from each row that `which` names, in exact proportion to max(weight, `floor`).

    Weights are float32, and at most 1. A token gets whole slots of 2^−bits, and a chunk at least as
    many as its tokens. A spare slot is rejected. So may be a token's last, if partly full.
    """
    scale = 2.0 ** (bits or 62 - rows.shape[1].bit_length())
    spare = _CHUNK * max(math.ceil(float(floor.max()) * scale), 1)
    edges = _edges(np.ceil(sums * (scale * (1 + 2.0**-40))).astype(np.int64) + spare)
    masks = np.array([(1 << (total - 1).bit_length()) - 1 for total in edges[:, -1].tolist()])
    drawn = np.full(len(which), -1)
    for attempt in itertools.count():
        if not len(left := np.flatnonzero(drawn < 0)):
            break
        slots = np.frombuffer(stream(seed, attempt, 8 * len(left)), "<i8") & masks[which[left]]
        left, slots = (x[slots < edges[which[left], -1]] for x in (left, slots))
        chunks = _passed(edges, which[left], slots) - 1
        slots -= edges[which[left], chunks]
        weights, tokens, read = _read(rows, which[left], chunks)
        scaled = np.maximum(weights, floor.take(tokens, mode="clip") * (tokens < len(floor)))
        scaled *= np.float32(scale)
        ends = np.cumsum(np.ceil(scaled).astype(np.int64), 1)
        places = np.minimum(_passed(ends, read, slots), _CHUNK - 1)
        kept = slots < ends[read, places] - 1
        for i in np.flatnonzero(slots == ends[read, places] - 1):
            uniform = int.from_bytes(stream(seed, (attempt, int(i)), 20))  # finer than any float32
            kept[i] = uniform < (float(scaled[read[i], places[i]]) % 1 or 1) * 2.0**160
        drawn[left[kept]] = tokens[read, places][kept]
    return drawn


def _edges(sums: np.ndarray) -> np.ndarray:
    """Where each chunk starts, and then the total."""
    return np.pad(np.cumsum(sums, 1), ((0, 0), (1, 0)))


def _read(rows: np.ndarray, which: np.ndarray, chunks: np.ndarray) -> tuple[np.ndarray, ...]:
    """The distinct chunks' weights and tokens, and which is each draw's. Past V, weights are 0."""
    V = rows.shape[1]
    distinct, read = np.unique(which * V + chunks * _CHUNK, return_inverse=True)
    places = distinct[:, None] + np.arange(_CHUNK)
    tokens = places - (distinct // V * V)[:, None]
    return rows.take(places, mode="clip") * (tokens < V), tokens, read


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
