"""Drawing a token in exact proportion to exp(−ε·min(d, cap)/2), by rejection.

Fast arithmetic gives only an upper bound on each weight. A token is proposed in proportion to its
bound, and kept with the chance weight / bound, which is decided exactly.
docs/text.md has the proof.
"""

import dataclasses
import itertools
from typing import TypeVar

import jax
import numpy as np
import scipy.spatial
from jax.typing import ArrayLike

from dpjax.privacy.strong import stream
from dpjax.text import inversion, uniforms
from dpjax.text.table import HostTable, Table

Array = TypeVar("Array", np.ndarray, jax.Array)

HEADROOM = 1 + 2.0**-7  # on each bound, for the error in a device's square root and exponential
_PART = 128  # rows that are held in float64 at once, which then fit in the cache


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
    """The exact sampler, on the host."""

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
        least = distances * (1 - uniforms.rounding_error(self.table.rows.shape[1]))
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
            proposed, slots = inversion.by_slots(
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
        relative = uniforms.rounding_error(self.table.rows.shape[1])
        errors = relative * self.epsilon * distances + 2.0**-36
        if (log_chances > errors).any():
            raise ArithmeticError("this device rounds too coarsely for exact noise; use a CPU")
        leading = uniforms.leading_bits(seed, len(clean))
        with np.errstate(divide="ignore"):
            low, high = np.log(np.stack([leading, leading + 1]) * 2.0**-uniforms.BITS)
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
        intervals = uniforms.narrowing(seed, [leading])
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
