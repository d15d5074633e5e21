"""Means, paired differences and ratios, with their 95% intervals."""

import dataclasses
import math

import numpy as np
import scipy.special


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval; NaN where the points cannot give one."""

    value: float
    low: float
    high: float


def mean_and_half_width(values: np.ndarray) -> tuple[float, float]:
    """Return the mean and half of Student's 95% interval. A NaN shows in the mean."""
    n = len(values)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = float(values.mean()) if n else np.nan
        if n < 2:
            return mean, np.nan
        return mean, float(scipy.special.stdtrit(n - 1, 0.975) * values.std(ddof=1) / np.sqrt(n))


def paired(x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Return the mean of x − y with Student's interval, and the means' ratio with Fieller's."""
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        gap, half = mean_and_half_width(x - y)
        ratio, (low, high) = float(x.mean() / y.mean()), _fieller(x, y)
    means = {"mean_a": float(x.mean()), "mean_b": float(y.mean())}
    gaps = {"difference": gap, "difference_low": gap - half, "difference_high": gap + half}
    return means | gaps | {"ratio": ratio, "ratio_low": low, "ratio_high": high}


def _fieller(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Return the range of r at which the mean of x − r·y may be 0; all r, if that of y may be."""
    if len(x) < 2 or not np.isfinite(x + y).all():
        return math.nan, math.nan
    scale = scipy.special.stdtrit(len(x) - 1, 0.975) ** 2 / len(x)
    if not (curve := y.mean() ** 2 - scale * y.var(ddof=1)) > 0:
        return -math.inf, math.inf
    # About the estimate, so that nothing cancels when x is nearly a multiple of y.
    ratio = x.mean() / y.mean()
    (rest, cross), _ = scale * np.cov(x - ratio * y, y)
    centre, half = ratio - cross / curve, math.sqrt(cross**2 + curve * rest) / curve
    return float(centre - half), float(centre + half)
