"""The samplers of a fresh key, which give each token exactly the chance that real numbers would.

Both read uniform numbers with endless digits. They take the first 53 bits of each, and decide in
floating point where rounding cannot change the outcome. In the rare other case they read more bits,
in interval arithmetic. docs/text.md has the proofs.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

import jax
import mpmath
import numpy as np
import scipy.spatial
from jax.typing import ArrayLike
from mpmath.ctx_iv import MPIntervalContext, ivmpf

from dpjax.privacy.secure_keys import stream
from dpjax.text import sampling
from dpjax.text.vocabulary import HostTable, Table

BITS = 53
_MORE_BYTES = 16
Array = TypeVar("Array", np.ndarray, jax.Array)

HEADROOM = 1 + 2.0**-7  # on each bound, for the error in a device's square root and exponential
_PART = 128  # rows that are held in float64 at once, which then fit in the cache
_FUNCTION_ERROR = 2.0**-42  # of float64's logarithm up to 37, and of its cosine, with room to spare


def leading_bits(seed: bytes, size: int) -> np.ndarray:
    """Return the first `BITS` bits of `size` uniform numbers, as whole numbers."""
    words = np.frombuffer(stream(seed, "leading", 8 * size), "<u8")
    return (words >> (64 - BITS)).astype(np.int64)


def narrowing(
    seed: bytes, leading: Sequence[int]
) -> Iterator[tuple[MPIntervalContext, list[ivmpf]]]:
    """Yield ever narrower intervals about the uniform numbers that start with these bits.

    Each list comes with an arithmetic that is precise enough for it, and rounds outwards.
    """
    arithmetic, known, bits = mpmath.MPIntervalContext(), list(leading), BITS
    for step in itertools.count():
        for i, start in enumerate(known):
            more = stream(seed, ("more", step, i), _MORE_BYTES)
            known[i] = start << 8 * _MORE_BYTES | int.from_bytes(more)
        bits += 8 * _MORE_BYTES
        arithmetic.prec = bits + 64
        yield arithmetic, [arithmetic.mpf([start, start + 1]) / 2**bits for start in known]


def rounding_error(dimensions: int, dtype: type[np.floating] = np.float64) -> float:
    """Bound the relative error of a sum of that many products, and of a few more operations."""
    return (dimensions + 16) * float(np.finfo(dtype).eps)


def rough_bounds(
    table: Table | HostTable, epsilon: ArrayLike, cap: ArrayLike, tokens: Array, products: Array
) -> Array:
    """Bound each token's weights from its float32 `products` with all rows, in NumPy or JAX.

    A token that cannot be drawn, or has a near twin, would get loose bounds. It gets an inf.
    """
    xp = products.__array_namespace__()
    V, D = table.rows.shape
    slack = 2.0**-8 + D * 2.0**-21  # covers products of inputs that were cut to TF32
    sums = table.squares[tokens, None] + table.squares
    least_squares = sums * (1 - slack) - 2 * products
    bounds = xp.exp(xp.minimum(xp.sqrt(xp.abs(least_squares)), cap) * (epsilon / -2))
    bounds = xp.where(least_squares > 3 * slack * sums, bounds, xp.inf)
    own = xp.where(table.drawable, xp.float32(1), xp.inf)
    is_own = tokens[:, None] == xp.arange(V, dtype=xp.int32)
    return xp.where(is_own, own, xp.where(table.drawable, bounds, 0))


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Draws a token in exact proportion to exp(−ε·min(d, cap)/2), by rejection, on the host.

    Fast arithmetic gives only an upper bound on each weight. A token is proposed in proportion to
    its bound, and kept with the chance weight / bound, which is decided exactly.
    """

    table: HostTable
    epsilon: float
    cap: float
    seed: bytes

    def rough_bounds(self, tokens: np.ndarray) -> np.ndarray:
        """Bound each token's weights in float32, where that is tight enough."""
        products = self.table.rows[tokens] @ self.table.rows.T
        return rough_bounds(self.table, self.epsilon, self.cap, tokens, products)

    def tight_bounds(self, tokens: np.ndarray) -> np.ndarray:
        """Bound each token's weights in float64, which is slower and suits every token."""
        distinct, which = np.unique(tokens, return_inverse=True)
        distances = self._distances_to_all(distinct)
        least = distances * (1 - rounding_error(self.table.rows.shape[1]))
        exponents = self.epsilon / 2 * (distances.min(1, keepdims=True) - least)
        return np.exp(exponents).astype(np.float32)[which]

    def draw(
        self,
        tokens: np.ndarray,
        bounds: np.ndarray,
        sums: np.ndarray,
        which: np.ndarray,
        places: np.ndarray,
    ) -> np.ndarray:
        """Draw a token for each place in the text. `which` names its token and row of bounds."""
        # Weights are relative to that of the nearest token that can be drawn: as a rule, itself.
        nearest = np.zeros(len(tokens))
        special = np.intersect1d(which, np.flatnonzero(~self.table.drawable[tokens]))
        if len(special):
            nearest[special] = self._distances_to_all(tokens[special]).min(1)
        unit = 2.0 ** (len(self.table.rows).bit_length() - 60)  # so that all slots fit an int64
        drawn = np.full(len(which), -1)
        for attempt in itertools.count():
            left = np.flatnonzero(drawn < 0)
            if not len(left):
                break
            seed = stream(self.seed, ("attempt", int(places[0]), attempt), 32)
            proposed, slots = sampling.propose_by_slots(
                bounds, sums, which[left], self.table.drawable, HEADROOM / unit, seed
            )
            found = proposed >= 0
            left, proposed, slots = left[found], proposed[found], slots[found]
            rows = which[left]
            kept = self.keeps(tokens[rows], proposed, nearest[rows], slots, unit, seed)
            drawn[left[kept]] = proposed[kept]
        return drawn

    def keeps(
        self,
        clean: np.ndarray,
        proposed: np.ndarray,
        nearest: np.ndarray,
        slots: np.ndarray,
        unit: float,
        seed: bytes,
    ) -> np.ndarray:
        """Decide whether a uniform number is below each proposal's weight / (slots · unit)."""
        distances = self._distances(clean, proposed)
        log_chances = self.epsilon / 2 * (nearest - distances) - np.log(slots * unit)
        relative = rounding_error(self.table.rows.shape[1])
        errors = relative * self.epsilon * distances + 2.0**-36
        if (log_chances > errors).any():
            raise ArithmeticError("this device rounds too coarsely for exact noise; use a CPU")
        leading = leading_bits(seed, len(clean))
        with np.errstate(divide="ignore"):
            low, high = np.log(np.stack([leading, leading + 1]) * 2.0**-BITS)
        kept = high < log_chances - errors
        for i in np.flatnonzero(~kept & (low <= log_chances + errors)).tolist():
            pair, own_seed = self.table.rows[[clean[i], proposed[i]]], stream(seed, ("tie", i), 32)
            kept[i] = self._keeps_exactly(
                pair, float(nearest[i]), int(slots[i]), unit, int(leading[i]), own_seed
            )
        return kept

    def _keeps_exactly(
        self, pair: np.ndarray, nearest: float, slots: int, unit: float, leading: int, seed: bytes
    ) -> bool:
        """Make one decision of `keeps`, with as many digits as it takes."""
        intervals = narrowing(seed, [leading])
        while True:
            exact, (uniform,) = next(intervals)
            distance = exact.sqrt(sum((exact.mpf(a) - b) ** 2 for a, b in pair.T.tolist()))
            capped = exact.mpf([min(end, exact.mpf(self.cap)) for end in (distance.a, distance.b)])
            weight = exact.exp((nearest - capped) * self.epsilon / 2)
            point = uniform * slots * unit
            if point.b < weight.a:  # a and b are an interval's ends
                return True
            if point.a > weight.b:
                return False

    def _distances(self, clean: np.ndarray, proposed: np.ndarray) -> np.ndarray:
        """Return each pair's capped distance. Subtracting first keeps small ones accurate."""
        rows, squares = self.table.rows, np.zeros(len(clean))
        changed = np.flatnonzero(clean != proposed)
        for part in np.split(changed, range(_PART, len(changed), _PART)):
            steps = np.subtract(rows[clean[part]], rows[proposed[part]], dtype=float)
            squares[part] = np.einsum("td,td->t", steps, steps)
        return np.minimum(np.sqrt(squares), self.cap)

    def _distances_to_all(self, tokens: np.ndarray) -> np.ndarray:
        """Return the capped distances to every row, with inf for one that cannot be drawn."""
        rows = self.table.rows
        parts = np.split(rows, range(_PART, len(rows), _PART))
        distances = np.hstack([scipy.spatial.distance.cdist(rows[tokens], part) for part in parts])
        return np.where(self.table.drawable, np.minimum(distances, self.cap), np.inf)


def draw_nearest(table: HostTable, epsilon: float, seed: bytes, tokens: np.ndarray) -> np.ndarray:
    """Add Laplace noise to each token's row, and return the nearest tokens.

    Each step rules out the tokens that are not the nearest whatever its rounding did: in float32,
    in float64, and then in intervals.
    """
    D = table.rows.shape[1]
    leading = leading_bits(seed, len(tokens) * 3 * D).reshape(-1, 3, D)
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
    D, values = leading.shape[2], leading * 2.0**-BITS
    exponentials = -np.log(values[:, :2])
    exponential_errors = 1 / leading[:, :2] + _FUNCTION_ERROR  # the unread bits move −ln U by 1/u
    sizes = np.sqrt(2 * exponentials[:, 0])
    normal = sizes * np.cos(np.pi * values[:, 2])
    normal_errors = 2 * exponential_errors[:, 0] / sizes + sizes * _FUNCTION_ERROR
    length, radius = np.linalg.norm(normal, axis=1), exponentials[:, 1].sum(1)
    direction_error = 2 * np.linalg.norm(normal_errors, axis=1) / length
    errors = exponential_errors[:, 1].sum(1)
    errors += radius * (direction_error + 2 * rounding_error(D))
    return normal * (radius / length)[:, None], 2 * errors  # doubled, for the bound's own rounding


def _possible(
    rows: np.ndarray, offsets: np.ndarray, longest: float, points: np.ndarray, errors: np.ndarray
) -> np.ndarray:
    """Mark the rows that may be the nearest to each point, working in the rows' own precision."""
    scores = points.astype(rows.dtype) @ rows.T
    scores -= offsets
    rounding = rounding_error(rows.shape[1], rows.dtype.type)
    reach = np.linalg.norm(points, axis=1) + longest
    score_errors = longest * (errors + rounding * reach) + 2.0**-100  # the last is for underflow
    least = (scores.max(1) - 2 * score_errors).astype(rows.dtype)
    return ~(scores < least[:, None])


def nearest_exactly(
    rows: np.ndarray, start: np.ndarray, epsilon: float, leading: np.ndarray, seed: bytes
) -> int:
    """Return which row is nearest to `start` plus its noise. Of equal rows, the first counts."""
    rivals = np.sort(np.unique(rows, axis=0, return_index=True)[1]).tolist()
    intervals, D = narrowing(seed, leading.ravel().tolist()), len(start)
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
