"""The public values that every method starts from, and the defaults that follow from them."""

import dataclasses
import math

from dpjax.errors import InputError, count, positive
from dpjax.limits import check_limit
from dpjax.noisyhead.prompts import Shape
from dpjax.privacy import gaussian_multiplier
from dpjax.privacy.accounting import check_budget


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """What is public about learning from N prompts.

    A mechanism for it takes a key and `Prompts` or `Features`; `featurize` turns either into
    `Features`. Its release has `predict(features)`, which returns one answer a prompt.

    Attributes:
        N: The number of prompts.
        L: Their length, or None if that is not public.
        D: Their dimension.
        epsilon: The budget. `inf` asks for no noise.
        delta: Between 0 and 1.
        unit: What the guarantee calls one prompt.
        label_bound: A bound that suits the targets, if one is known; see `bounds`.
        feature_bound: The same for ‖Z‖.
        input_norm: The usual ‖x‖.
        bounded: For a table, which features and whether the target are known to be about 1.
    """

    N: int
    L: int | None
    D: int
    epsilon: float
    delta: float
    unit: str = "prompt"
    label_bound: float | None = None
    feature_bound: float | None = None
    input_norm: float = 1.0
    bounded: tuple[bool, ...] = ()

    def __post_init__(self) -> None:
        epsilon, delta = check_budget(self.epsilon, self.delta)
        L = None if self.L is None else count("L", self.L)
        N, D = count("N", self.N), count("D", self.D)
        vars(self).update(N=N, L=L, D=D, epsilon=epsilon, delta=delta)

    @property
    def shape(self) -> Shape:
        """The N and D that the training prompts must have."""
        return Shape(self.N, self.D)

    def bounds(
        self, label_bound: float | None = None, feature_bound: float | None = None
    ) -> tuple[float, float]:
        """Bounds to clip the targets and ‖Z‖ to. The data may pass them.

        Where none is known they suit the paper's model, at three and two times the typical size.
        There E y² = 1 and E‖Z‖² = (1 − 1/L)/D + 1/L.

        Args:
            label_bound: A C to use in place of the problem's.
            feature_bound: A G to use in place of the problem's.

        Returns:
            C and G.
        """
        inverse_length = 1 / self.L if self.L else 0
        typical = math.sqrt((1 - inverse_length) / self.D + inverse_length)
        return (
            checked_scale("label_bound", label_bound) or self.label_bound or 3.0,
            checked_scale("feature_bound", feature_bound) or self.feature_bound or 2 * typical,
        )


def checked_scale(name: str, value: float | None) -> float | None:
    """Return an option that is a positive number, or None if it was left out."""
    if value is None:
        return None
    number, low, high = positive(name, value), 1e-12, 1e12  # squares must fit float32
    if not low <= number <= high:
        raise InputError(f"{name} must be from {low:g} to {high:g}, got {value}")
    return number


def checked_count(name: str, value: int | None) -> int | None:
    """Return an option that is a whole number, or None if it was left out."""
    return None if value is None else check_limit("noisyhead", name, count(name, value))


def penalty(problem: Problem, feature_bound: float) -> float:
    """The default λ: the size of the noise on ZᵀZ/N's eigenvalues. Less would let noise rule."""
    multiplier = gaussian_multiplier(problem.epsilon, problem.delta, steps=2)
    return feature_bound**2 * (1e-5 + problem.D * multiplier / problem.N)
