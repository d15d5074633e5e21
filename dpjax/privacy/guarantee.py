"""What a mechanism promises, and how promises add up."""

import collections
import dataclasses
import decimal
import math
from typing import Any

from dpjax.errors import InputError, check_type, count, real
from dpjax.privacy.accounting import epsilon_of, gaussian_epsilon
from dpjax.privacy.sampling import REPLACE, Steps

METRIC = "metric"


@dataclasses.dataclass(frozen=True)
class Guarantee:
    """A promise of (ε, δ)-differential privacy for one unit of the data.

    For neighbouring inputs a and b and any set S of outputs, P(M(a) ∈ S) ≤ e^ε·P(M(b) ∈ S) + δ.
    No guarantee is written `None`. Printing one rounds ε and δ up.

    Attributes:
        epsilon: ε, at least 0.
        delta: δ, from 0 to 1.
        unit: What is protected, such as "row" or "prompt".
        adjacency: Which inputs are neighbours. With "replace-one" they differ in one unit. With
            "add_remove" one has a unit more. With "metric", any two at a distance d get ε·d.
        mu: Set when the mechanism is exactly Gaussian: it is then μ-GDP (arXiv 1905.02383), which
            makes composition and groups exact.
        sampled: For Gaussian noise on Poisson samples, each `(multiplier, rate, steps)`, which
            makes composition tight.

    Examples:
        >>> from dpjax import privacy
        >>> print(privacy.Guarantee(0.12341, 1e-6, "row"))
        (epsilon=0.1235, delta=1e-06)-DP per row, replace-one
    """

    epsilon: float
    delta: float
    unit: str
    adjacency: str = REPLACE
    mu: float | None = None
    sampled: tuple[Steps, ...] = ()

    def __post_init__(self) -> None:
        vars(self)["sampled"] = tuple(map(tuple, self.sampled))  # JSON gives lists
        if not real("epsilon", self.epsilon) >= 0:
            raise InputError(f"a guarantee's epsilon must be at least 0, got {self.epsilon}")
        if not 0 <= real("delta", self.delta) <= 1:
            raise InputError(f"a guarantee's delta must be from 0 to 1, got {self.delta}")
        if self.mu is not None and not real("mu", self.mu) > 0:
            raise InputError(f"a guarantee's mu must be above 0, got {self.mu}")
        for name in ("epsilon", "delta", "mu"):  # JSON cannot hold NumPy's or JAX's numbers
            if not isinstance(value := getattr(self, name), int | float | None):
                vars(self)[name] = float(value)

    def group(self, size: int) -> "Guarantee":
        """Work out the guarantee for several units at once.

        A Gaussian mechanism's sensitivity grows `size` times. Any other gets
        (gε, δ(e^{gε} − 1)/(e^ε − 1)), with δ capped at the empty promise 1.

        Args:
            size: The number of units, g.

        Returns:
            The weaker guarantee, whose unit is the group.

        Examples:
            >>> from dpjax import privacy
            >>> print(privacy.Guarantee(0.5, 0.0, "row").group(4))
            (epsilon=2, delta=0)-DP per group of 4 × row, replace-one
        """
        size = count("size", size)
        if size == 1:
            return self
        grown = dataclasses.replace(self, unit=f"group of {size} × {self.unit}", sampled=())
        if self.mu is not None:
            return _gaussian(grown, size * self.mu, self.delta)
        epsilon, delta = size * self.epsilon, size * self.delta
        if self.epsilon > 0 and self.delta > 0:
            # In logarithms, as e^{gε} overflows.
            ratio = math.expm1(-epsilon) / math.expm1(-self.epsilon)
            delta = math.exp(min(0, math.log(self.delta * ratio) + (size - 1) * self.epsilon))
        return dataclasses.replace(grown, epsilon=epsilon, delta=min(delta, 1.0))

    def __str__(self) -> str:
        if self.adjacency == METRIC:
            slack = f", and delta={_round_up(self.delta)} per token" if self.delta else ""
            return f"metric DP, with epsilon={_round_up(self.epsilon)} per {self.unit}{slack}"
        budget = f"epsilon={_round_up(self.epsilon)}, delta={_round_up(self.delta)}"
        return f"({budget})-DP per {self.unit}, {self.adjacency}"


def compose(*guarantees: Guarantee | None) -> Guarantee | None:
    """Add up the guarantees of several releases from the same data, each with its own key.

    Gaussian guarantees compose exactly, as μ = √Σμᵢ² (arXiv 1905.02383), at the largest of their
    δ. With sampling, dp-accounting composes them. The others add their ε and δ.

    Args:
        *guarantees: One for each release, all with the same unit and adjacency.

    Returns:
        The guarantee of all the releases together, or None if any of them has none.

    Examples:
        Four Gaussian releases at ε=1 cost much less than ε=4.

        >>> from dpjax import privacy
        >>> _, one = privacy.calibrate(1.0, epsilon=1, delta=1e-5, unit="row")
        >>> round(privacy.compose(one, one, one, one).epsilon, 2)
        2.15
        >>> privacy.compose(one, None) is None
        True
    """
    if not guarantees:
        raise InputError("compose needs at least one guarantee")
    parts = [part for part in guarantees if part is not None]
    for part in parts:
        check_type("a guarantee", part, Guarantee, "a release or a mechanism, as its .guarantee")
    if len(parts) < len(guarantees):
        return None
    kinds = sorted({f"{part.unit} ({part.adjacency})" for part in parts})
    if len(kinds) > 1:
        raise InputError(
            f"cannot compose guarantees for different units or adjacencies: {', '.join(kinds)}"
        )
    terms = [part for part in parts if part.mu is None and not part.sampled]
    gaussian = [part for part in parts if part.mu or part.sampled]
    if any(part.sampled for part in gaussian):
        terms.append(_sampled(gaussian))
    elif gaussian:
        mu = math.hypot(*(part.mu for part in gaussian if part.mu))
        terms.append(_gaussian(parts[0], mu, max(part.delta for part in gaussian)))
    if len(terms) == 1:
        return terms[0]
    epsilon = math.fsum(term.epsilon for term in terms)
    delta = min(1.0, math.fsum(term.delta for term in terms))
    return dataclasses.replace(parts[0], epsilon=epsilon, delta=delta, mu=None, sampled=())


def as_json(guarantee: Guarantee) -> dict[str, Any]:
    """Return its fields for a file. `sampled` is left out where there is no sampling."""
    return {name: value for name, value in dataclasses.asdict(guarantee).items() if value != ()}


def _sampled(parts: list[Guarantee]) -> Guarantee:
    """Compose Gaussian guarantees, some of them with sampling, at the largest of their δ."""
    steps: collections.Counter[tuple[float, float]] = collections.Counter()
    for part in parts:
        for z, rate, n in [(1 / part.mu, 1.0, 1)] if part.mu else part.sampled:
            steps[z, rate] += n
    history, delta = tuple((*key, n) for key, n in steps.items()), max(x.delta for x in parts)
    epsilon = epsilon_of(history, delta, parts[0].adjacency)
    return dataclasses.replace(parts[0], epsilon=epsilon, delta=delta, mu=None, sampled=history)


def _gaussian(like: Guarantee, mu: float, delta: float) -> Guarantee:
    """Return the guarantee of μ-GDP at this δ, with the unit and adjacency of `like`."""
    return dataclasses.replace(like, epsilon=gaussian_epsilon(1 / mu, delta), delta=delta, mu=mu)


def _round_up(value: float) -> str:
    """Format a value with four digits, rounded up so that it never shows less than was spent."""
    context = decimal.Context(prec=4, rounding=decimal.ROUND_CEILING)
    return f"{float(context.create_decimal(repr(float(value)))):g}"
