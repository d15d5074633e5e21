"""Finding the token that is nearest to a noisy embedding, as if with real numbers.

The noise is a function of uniform numbers with endless digits. Each step rules out the tokens that
are not the nearest whatever its rounding did: in float32, in float64, and then in intervals.
"""

import numpy as np

from dpjax.privacy.strong import stream
from dpjax.text import uniforms
from dpjax.text.table import HostTable

_FUNCTION_ERROR = 2.0**-42  # of float64's logarithm up to 37, and of its cosine, with room to spare


def draw(table: HostTable, epsilon: float, seed: bytes, tokens: np.ndarray) -> np.ndarray:
    """Add noise to each token's row, and return the nearest tokens."""
    D = table.rows.shape[1]
    leading = uniforms.leading_bits(seed, len(tokens) * 3 * D).reshape(-1, 3, D)
    with np.errstate(all="ignore"):  # leading bits of zero give a NaN, which rules nothing out
        noise, errors = unit_noise(leading)
        points, errors = table.rows[tokens] + noise / epsilon, errors / epsilon
        offsets = np.where(table.drawable, table.squares / 2, np.float32(np.inf))
        longest = 1.01 * np.sqrt(float(table.squares.max()) + 2.0**-100)
        possible = _possible(table.rows, offsets, longest, points, errors)
    noisy = possible.argmax(1)
    for i in np.flatnonzero(np.count_nonzero(possible, axis=1) != 1).tolist():
        rivals = np.flatnonzero(possible[i] & table.drawable)
        rows = table.rows[rivals].astype(float)
        with np.errstate(all="ignore"):
            (left,) = _possible(rows, np.sum(rows**2, 1) / 2, longest, points[[i]], errors[[i]])
        rivals, best = rivals[left], 0
        if len(rivals) > 1:
            start, own_seed = table.rows[tokens[i]], stream(seed, ("tie", i), 32)
            best = nearest_exactly(rows[left], start, epsilon, leading[i], own_seed)
        noisy[i] = rivals[best]
    return noisy.astype(np.int32)


def unit_noise(leading: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the noise at ε=1 in float64, and a bound on its distance from the true noise.

    `leading` is (tokens, 3, D). Two of the three make a normal vector, which gives the direction.
    The third makes D exponentials, whose sum is the radius.
    """
    D, values = leading.shape[2], leading * 2.0**-uniforms.BITS
    exponentials = -np.log(values[:, :2])
    exponential_errors = 1 / leading[:, :2] + _FUNCTION_ERROR  # the unread bits move −ln U by 1/u
    sizes = np.sqrt(2 * exponentials[:, 0])
    normal = sizes * np.cos(np.pi * values[:, 2])
    normal_errors = 2 * exponential_errors[:, 0] / sizes + sizes * _FUNCTION_ERROR
    length, radius = np.linalg.norm(normal, axis=1), exponentials[:, 1].sum(1)
    direction_error = 2 * np.linalg.norm(normal_errors, axis=1) / length
    errors = exponential_errors[:, 1].sum(1)
    errors += radius * (direction_error + 2 * uniforms.rounding_error(D))
    return normal * (radius / length)[:, None], 2 * errors  # doubled, for the bound's own rounding


def _possible(
    rows: np.ndarray, offsets: np.ndarray, longest: float, points: np.ndarray, errors: np.ndarray
) -> np.ndarray:
    """Mark the rows that may be the nearest to each point, working in the rows' own precision."""
    scores = points.astype(rows.dtype) @ rows.T
    scores -= offsets
    rounding = uniforms.rounding_error(rows.shape[1], rows.dtype.type)
    reach = np.linalg.norm(points, axis=1) + longest
    score_errors = longest * (errors + rounding * reach) + 2.0**-100  # the last is for underflow
    least = (scores.max(1) - 2 * score_errors).astype(rows.dtype)
    return ~(scores < least[:, None])


def nearest_exactly(
    rows: np.ndarray, start: np.ndarray, epsilon: float, leading: np.ndarray, seed: bytes
) -> int:
    """Return which row is nearest to `start` plus its noise. Of equal rows, the first counts."""
    rivals = np.sort(np.unique(rows, axis=0, return_index=True)[1]).tolist()
    intervals, D = uniforms.narrowing(seed, leading.ravel().tolist()), len(start)
    while len(rivals) > 1:
        exact, values = next(intervals)
        sizes = [exact.sqrt(-2 * exact.log(u)) for u in values[:D]]
        radius = -sum(exact.log(u) for u in values[D : 2 * D])
        normal = [r * exact.cos(exact.pi * u) for r, u in zip(sizes, values[2 * D :], strict=True)]
        scale = radius / exact.sqrt(sum(n**2 for n in normal)) / epsilon
        point = [x + n * scale for x, n in zip(start.tolist(), normal, strict=True)]
        squares = {
            i: exact.mpf(sum((p - y) ** 2 for p, y in zip(point, rows[i].tolist(), strict=True)))
            for i in rivals
        }
        most = min(square.b for square in squares.values())
        rivals = [i for i in rivals if not squares[i].a > most]
    return int(rivals[0])
