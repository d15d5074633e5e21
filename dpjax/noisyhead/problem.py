"""The public values that every method starts from, and the defaults that follow from them."""

import dataclasses
import math

from dpjax.noisyhead.prompts import Shape
from dpjax.privacy import gaussian_multiplier


@dataclasses.dataclass(frozen=True)
class Problem:
    N: int
    L: int | None
    D: int
    epsilon: float
    delta: float
    unit: str

    @property
    def shape(self) -> Shape:
        return Shape(self.N, self.D)

    def bounds(self, label_bound: float | None, feature_bound: float | None) -> tuple[float, float]:
        """C and G, by default for the paper's model: three and two times the typical size.

        There E y² = 1 and E‖Z‖² = (1 − 1/L)/D + 1/L.
        """
        inverse_length = 1 / self.L if self.L else 0
        typical = math.sqrt((1 - inverse_length) / self.D + inverse_length)
        return label_bound or 3.0, feature_bound or 2 * typical

    def penalty(self, lam: float | None, feature_bound: float) -> float:
        """λ, by default the size of the noise on ZᵀZ/N's eigenvalues: less would let noise rule."""
        if lam is not None:
            return lam
        multiplier = gaussian_multiplier(self.epsilon, self.delta, steps=2)
        return feature_bound**2 * (1e-5 + self.D * multiplier / self.N)
