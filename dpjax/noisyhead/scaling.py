"""A table's rows as prompts. What a row becomes depends on its own task and public bounds alone."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dpjax.noisyhead.prompts import Features

_REACH = 4.0  # scaled values stop here, or a task with almost no spread would give huge ones


@dataclasses.dataclass(frozen=True)
class Columns:
    """A table's public description. `bounds` has an entry for each feature, then the target."""

    task: str
    target: str
    features: tuple[str, ...]
    bounds: tuple[tuple[float, float] | None, ...]

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Columns":
        bounds = tuple(pair and tuple(pair) for pair in saved["bounds"])
        return cls(saved["task"], saved["target"], tuple(saved["features"]), bounds)


class Scaled(NamedTuple):
    """Each row as the query of a prompt. Its prediction is centre + scale·⟨Γ, Z⟩."""

    query: np.ndarray
    context: np.ndarray
    target: np.ndarray
    centre: np.ndarray  # NaN for a row with no examples
    scale: np.ndarray

    def features(self, L: int | None) -> Features:
        return Features(self.query, self.context, self.target, L)  # type: ignore[arg-type]


def scale_rows(columns: Columns, values: np.ndarray, task: np.ndarray) -> Scaled:
    """Make each row a query, with the other rows of its task that have a target as examples.

    Every column is centred on the examples' mean. One with bounds is clipped to them first, and
    its unit is a quarter of their range. One without takes the examples' standard deviation.

    Args:
        columns: The bounds.
        values: The features and then the target, which is NaN where it is unknown; (rows, D + 1).
        task: Each row's task, numbered from 0 without gaps.
    """
    low, high = np.array([pair or (-np.inf, np.inf) for pair in columns.bounds]).T
    values = np.clip(values, low, high)
    known = ~np.isnan(values[:, -1:])

    def task_sum(terms: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(task, column)[task] for column in terms.T], axis=1)

    size = task_sum(known)
    examples = size - known

    def examples_mean(terms: np.ndarray) -> np.ndarray:
        return (task_sum(terms) - terms) / np.maximum(examples, 1)

    # Work about the task's mean, so that a large offset does not swamp the spread.
    offset = task_sum(np.where(known, values, 0)) / np.maximum(size, 1)
    shifted = np.where(known, values - offset, 0)
    mean = examples_mean(shifted)
    variance = examples_mean(shifted**2) - mean**2
    rounding = 1e-12 * (shifted**2 + mean**2) + (1e-14 * offset) ** 2
    spread = np.sqrt(np.where(variance > rounding, variance, 0))
    unit = np.where(np.isfinite(low), (high - low) / 4, spread) * (examples > 0)
    inverse = np.divide(1, unit, out=np.zeros_like(unit), where=unit > 0)

    covariance = examples_mean(shifted[:, :-1] * shifted[:, -1:]) - mean[:, :-1] * mean[:, -1:]
    context = covariance * inverse[:, :-1] * inverse[:, -1:]
    own = np.clip((values - offset - mean) * inverse, -_REACH, _REACH)
    centre = np.where(examples > 0, offset + mean, np.nan)
    return Scaled(own[:, :-1], context, own[:, -1], centre[:, -1], unit[:, -1])
