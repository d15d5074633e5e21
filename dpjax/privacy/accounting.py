"""Exact accounting for Gaussian noise, on the host in float64.

A multiplier is the noise's standard deviation over the L2 sensitivity. k adaptive releases at
multiplier z are exactly as private as one at z/√k (arXiv 1905.02383), so the analytic Gaussian
mechanism (arXiv 1805.06530) covers composition too. dp-accounting is called only for sampling: its
solver is too slow for a sweep of thousands of budgets.
"""

import functools
import math
from collections.abc import Callable

from scipy.special import log_ndtr

from dpjax.errors import InputError, count, fraction, positive, real, unknown
from dpjax.privacy.sampling import ADD_REMOVE, LEAST_DELTA, REPLACE, Steps, sampled_epsilon

# Outside these limits float64 cannot evaluate the Gaussian's δ reliably.
_MAX_MULTIPLIER = 1e9
_MIN_MULTIPLIER = 1e-7
_MAX_EPSILON = 1e12


def check_budget(epsilon: float, delta: float) -> tuple[float, float]:
    """Return ε and δ as floats, or raise an error that names the bad one."""
    return positive("epsilon", epsilon, allow_inf=True), fraction("delta", delta)


def gaussian_multiplier(
    epsilon: float,
    delta: float,
    steps: int = 1,
    *,
    sampling_rate: float = 1.0,
    adjacency: str = REPLACE,
) -> float:
    """Find how much Gaussian noise a privacy budget needs.

    The multiplier z is the noise's standard deviation over the L2 sensitivity. One release is
    (ε, δ)-private if Φ(1/2z − εz) − e^ε·Φ(−1/2z − εz) ≤ δ (arXiv 1805.06530), and k releases need
    √k times that z (arXiv 1905.02383).

    Args:
        epsilon: The budget of all the releases together, above 0.
        delta: Between 0 and 1.
        steps: The number of releases. Each may depend on the earlier ones.
        sampling_rate: The chance that a unit is in a release's sum, independently of the others
            and of earlier releases (Poisson sampling). Who was sampled must stay secret.
        adjacency: "replace-one" or "add_remove". With sampling, one unit adds at most the
            sensitivity to the sum under "add_remove", and half of it under "replace-one".

    Returns:
        The least multiplier that meets the budget, rounded up. It is 0 for ε=inf.

    Raises:
        InputError: If one release would need a multiplier over 1e9.

    Examples:
        >>> from dpjax import privacy
        >>> round(privacy.gaussian_multiplier(1, 1e-5), 7)
        3.7306316
        >>> round(privacy.gaussian_multiplier(1, 1e-5, steps=100), 6)
        37.306316
        >>> sampled = {"steps": 1000, "sampling_rate": 0.01, "adjacency": "add_remove"}
        >>> round(privacy.gaussian_multiplier(1, 1e-5, **sampled), 1)
        1.4
    """
    epsilon, delta = check_budget(epsilon, delta)
    steps = count("steps", steps)
    rate, adjacency = check_sampling(sampling_rate, adjacency, delta)
    if epsilon == math.inf:
        return 0.0
    whole = math.sqrt(steps) * _multiplier(min(epsilon, _MAX_EPSILON), delta)
    return whole if rate == 1 else _sampled(whole, epsilon, delta, rate, steps, adjacency)


def gaussian_epsilon(
    multiplier: float,
    delta: float,
    steps: int = 1,
    *,
    sampling_rate: float = 1.0,
    adjacency: str = REPLACE,
) -> float:
    """Find the ε that a given amount of Gaussian noise costs.

    It is the inverse of `gaussian_multiplier`.

    Args:
        multiplier: The noise's standard deviation over the L2 sensitivity, at least 0.
        delta: Between 0 and 1.
        steps: The number of releases at this multiplier.
        sampling_rate: As for `gaussian_multiplier`.
        adjacency: Likewise.

    Returns:
        The ε of all the releases together, rounded up. It is inf for no noise, or next to none.

    Examples:
        >>> from dpjax import privacy
        >>> round(privacy.gaussian_epsilon(10, 1e-5, steps=100), 6)
        4.377178
    """
    delta = fraction("delta", delta)
    if not real("multiplier", multiplier) >= 0:
        raise InputError(f"multiplier must be at least 0, got {multiplier}")
    steps = count("steps", steps)
    rate, adjacency = check_sampling(sampling_rate, adjacency, delta)
    if rate < 1 and multiplier > 0:
        return epsilon_of(((float(multiplier), rate, steps),), delta, adjacency)
    single = float(multiplier) / math.sqrt(steps)
    return math.inf if single < _MIN_MULTIPLIER else _epsilon(min(single, _MAX_MULTIPLIER), delta)


def epsilon_of(history: tuple[Steps, ...], delta: float, adjacency: str) -> float:
    """Return the ε of steps with sampling, which is never more than that of the same without."""
    history = tuple((min(z, _MAX_MULTIPLIER), rate, steps) for z, rate, steps in history)
    whole = gaussian_epsilon(1 / math.hypot(*(math.sqrt(n) / z for z, _, n in history)), delta)
    return whole and min(whole, sampled_epsilon(history, delta, adjacency))


def check_sampling(rate: float, adjacency: str, delta: float) -> tuple[float, str]:
    """Return the checked sampling rate and adjacency."""
    if not 0 < real("sampling_rate", rate) <= 1:
        raise InputError(f"sampling_rate must be above 0 and at most 1, got {rate}")
    if rate < 1 and fraction("delta", delta) < LEAST_DELTA:
        raise InputError(f"with sampling, delta must be at least {LEAST_DELTA:g}, got {delta:g}")
    if adjacency not in (REPLACE, "replace", ADD_REMOVE):
        raise unknown("adjacency", adjacency, (REPLACE, ADD_REMOVE))
    return float(rate), ADD_REMOVE if adjacency == ADD_REMOVE else REPLACE


@functools.lru_cache(maxsize=1024)
def _sampled(
    whole: float, epsilon: float, delta: float, rate: float, steps: int, adjacency: str
) -> float:
    """Return the multiplier with sampling, to one part in a thousand. `whole` is enough without."""

    def holds(z: float) -> bool:
        # Just under ε, so that rounding z up cannot pass it by moving the grid.
        return epsilon_of(((z, rate, steps),), delta, adjacency) <= epsilon * (1 - 1e-5)

    enough = whole
    while holds(enough / 2):
        enough /= 2
    return _least(holds, enough / 2, enough, within=1e-3)


def _slack(multiplier: float) -> float:
    """Return a margin for the rounding in δ, a difference of two terms that nearly cancel."""
    return 1e-10 + 1e-13 * multiplier


@functools.lru_cache(maxsize=4096)
def _multiplier(epsilon: float, delta: float) -> float:
    """Return the least multiplier at which one release meets the budget."""
    root = _least(lambda z: _holds(z, epsilon, delta), _MIN_MULTIPLIER, 2 * _MAX_MULTIPLIER)
    # Twice the slack and more, so that `gaussian_epsilon` of the result is at most ε.
    multiplier = root * (1 + 3 * _slack(root))
    if not multiplier <= _MAX_MULTIPLIER:
        raise InputError(
            f"epsilon={epsilon:g} with delta={delta:g} needs noise over {_MAX_MULTIPLIER:g} times "
            "the sensitivity, which cannot be calibrated reliably; raise either"
        )
    return multiplier


@functools.lru_cache(maxsize=4096)
def _epsilon(multiplier: float, delta: float) -> float:
    """Return the least ε that one release meets at this multiplier."""
    less_noise = multiplier / (1 + _slack(multiplier))
    if _holds(less_noise, 0.0, delta):
        return 0.0
    return _least(lambda epsilon: _holds(less_noise, epsilon, delta), 1e-30, _MIN_MULTIPLIER**-2)


def _holds(z: float, epsilon: float, delta: float) -> bool:
    """Say whether Φ(1/2z − εz) − e^ε·Φ(−1/2z − εz) ≤ δ, working in logarithms."""
    first = float(log_ndtr(0.5 / z - epsilon * z))
    gap = epsilon + float(log_ndtr(-0.5 / z - epsilon * z)) - first
    return first + (math.log(-math.expm1(gap)) if gap < 0 else 0) <= math.log(delta)


def _least(holds: Callable[[float], bool], low: float, high: float, within: float = 0) -> float:
    """Return the least value that holds, or `high`, by bisection on a log scale."""
    while low < (middle := math.sqrt(low * high)) < high / (1 + within / 2):
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
