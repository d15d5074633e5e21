"""One budget spread over many sums, each noised with Laplace or Gaussian noise.

A seeded key draws the paper's truncated Laplace noise. In floats its tails have gaps, which cost
far more than δ. So a fresh key draws exact Laplace noise of the same scale, which needs no δ.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.attention.spec import Budget
from dpjax.errors import InputError, unknown
from dpjax.privacy import Guarantee, calibrate
from dpjax.privacy.discrete_noise import LAPLACE
from dpjax.privacy.exact_sum import from_grid
from dpjax.privacy.noise import truncated_laplace, with_exact_noise, with_gaussian_noise, with_noise
from dpjax.privacy.secure_keys import is_strong

KINDS = ("laplace", "gaussian")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Noise:
    """For sums of terms within ±1. Truncated Laplace stops at `cut` scales; Gaussian has no cut."""

    scale: np.ndarray
    cut: np.ndarray | None

    def __getitem__(self, index: object) -> "Noise":
        return jax.tree.map(lambda leaf: leaf[index], self)

    def add(self, key: jax.Array, steps: jax.Array, step: float) -> jax.Array:
        """To sums that are held as whole steps."""
        total = from_grid(steps, step)
        if self.cut is None:
            return with_gaussian_noise(key, total, self.scale)
        if is_strong(key):
            return with_exact_noise(LAPLACE, key, total, self.scale)
        return with_noise(
            total, truncated_laplace(key, steps.shape, jnp.float32, self.cut), self.scale
        )

    @property
    def variance(self) -> np.ndarray:
        square = np.asarray(self.scale, float) ** 2
        if self.cut is None:
            return square
        cut = np.asarray(self.cut, float)
        return square * (2 - cut * (cut + 2) * np.exp(-cut) / -np.expm1(-cut))


def spread(
    kind: str, budget: Budget, importance: np.ndarray, levels: np.ndarray | int
) -> tuple[Noise, Guarantee | None]:
    """Noise for sums that are each released `levels` times, and that use the whole budget.

    A replaced row takes up to 1 from one node of a level and adds up to 1 to another, so a level's
    sensitivity is 2. The shares minimise Σ (importance·noise)². A sum of importance 0 gets no
    noise, and then there is no guarantee.
    """
    if kind not in KINDS:
        raise unknown("noise", kind, KINDS)
    levels = np.broadcast_to(levels, importance.shape)
    noised, sensitivity = importance > 0, 2.0 * budget.group
    # A floor on the shares keeps every scale within float32.
    weight = np.maximum(importance / importance.max(), 1e-9)
    share = noised * (
        weight * np.sqrt(levels) if kind == "gaussian" else (weight * levels) ** (2 / 3)
    )
    share = np.where(noised, share / share.sum(), 1) / levels  # of one level

    if kind == "gaussian":
        std, guarantee = calibrate(sensitivity, *budget[:2], unit=budget.unit)
        scale, cut = float(std) / np.sqrt(share), None
    elif budget.epsilon == math.inf:
        scale, cut, guarantee = 0 * share, np.ones_like(share), None
    else:
        # A level is (ε_i, δ_i)-private at the cut ln(1 + (e^{ε_i} − 1)/(2δ_i)), and the levels add.
        epsilon, delta = budget.epsilon * share, budget.delta * share
        scale = sensitivity / epsilon
        cut = np.logaddexp(0, epsilon + np.log(-np.expm1(-epsilon)) - np.log(2 * delta))
        guarantee = Guarantee(budget.epsilon, budget.delta, budget.unit)
        if not (scale.min() > 1e-30 and scale.max() < 1e30 and cut.max() < 1e30):
            raise InputError(f"the noise for epsilon={budget.epsilon:g} does not fit float32")
    noise = Noise(_round_up(scale * noised), None if cut is None else _round_up(cut))
    return noise, guarantee if noised.all() else None


def _round_up(x: np.ndarray) -> np.ndarray:
    return np.asarray(x * (1 + 2.0**-22), np.float32)
