"""Mechanisms with known verdicts, each written from its paper, as `(epsilon, key, data)`.

The histograms and noisy maxima are those of arXiv 1805.10277, the sparse vector techniques those of
arXiv 1603.01699, and the means those of arXiv 2307.05608. Their noise is textbook noise, in floats.
"""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.random import exponential, laplace

_BELOW, _STOPPED = -1000.0, -2000.0


def histogram(
    scale: Callable[[float], float], epsilon: float, key: jax.Array, counts: jax.Array
) -> jax.Array:
    """Return the counts with Laplace noise, whose scale is a function of ε."""
    return counts + scale(epsilon) * laplace(key, counts.shape)


def noisy_max(
    noise: Callable[..., jax.Array],
    report: Callable[..., jax.Array],
    epsilon: float,
    key: jax.Array,
    answers: jax.Array,
) -> jax.Array:
    """Report on the noisy answers: where the largest is, which is private, or its value."""
    return report(answers + 2 / epsilon * noise(key, answers.shape))


def sparse_vector(
    threshold_scale: float,
    answer_scale: float,
    epsilon: float,
    key: jax.Array,
    answers: jax.Array,
    *,
    threshold: float = 1.0,
    stops: bool = True,
    shows_value: bool = False,
) -> jax.Array:
    """Return which answers pass a noisy threshold, up to the first that does.

    Both scales are multiplied by 1/ε.
    """
    first, second = jax.random.split(key)
    noisy = answers + answer_scale / epsilon * laplace(second, answers.shape)
    above = noisy >= threshold + threshold_scale / epsilon * laplace(first)
    said = jnp.where(above, noisy if shows_value else 1.0, _BELOW)
    return jnp.where(stops & (jnp.cumsum(above) > above), _STOPPED, said)


def mean(divisor: str, epsilon: float, key: jax.Array, rows: jax.Array) -> jax.Array:
    """Return a noisy mean of rows in [0, 1], whose number is private.

    `divisor` names the counts that divide the sum and the noise. Only "noisy noisy" is private.
    """
    first, second = jax.random.split(key)
    counts: dict[str, Any] = {
        "true": max(len(rows), 1),
        "noisy": jnp.maximum(len(rows) + 2 / epsilon * laplace(first), 1e-12),
    }
    total = jnp.clip(jnp.nan_to_num(rows), 0, 1).sum()
    of_mean, of_noise = (counts[kind] for kind in divisor.split())
    return total / of_mean + 2 / epsilon / of_noise * laplace(second)


class Known(NamedTuple):
    """A mechanism with an ordinary input, the terms of its promise, and whether it keeps it."""

    function: Callable[..., Any]
    example: Any
    adjacency: str
    bounds: Any
    is_private: bool


def _vector(
    size: int,
    adjacency: str,
    is_private: bool,
    function: Callable[..., jax.Array],
    *args: object,
    **more: object,
) -> Known:
    """Describe a mechanism on a vector of `size` answers."""
    bounds = (0, 10) if adjacency == "l1" else (-10, 10)
    example = np.random.default_rng(0).uniform(*bounds, size).round()
    return Known(functools.partial(function, *args, **more), example, adjacency, bounds, is_private)


def _mean(divisor: str, is_private: bool) -> Known:
    """Describe a mean of twenty rows."""
    example = np.random.default_rng(0).random(20)
    return Known(functools.partial(mean, divisor), example, "add_remove", (0, 1), is_private)


KNOWN = {
    "NoisyHist1": _vector(5, "l1", True, histogram, lambda epsilon: 1 / epsilon),
    "NoisyHist2": _vector(5, "l1", False, histogram, lambda epsilon: epsilon),
    "NoisyMax1": _vector(5, "linf", True, noisy_max, laplace, jnp.argmax),
    "NoisyMax2": _vector(5, "linf", True, noisy_max, exponential, jnp.argmax),
    "NoisyMax3": _vector(5, "linf", False, noisy_max, laplace, jnp.max),
    "NoisyMax4": _vector(5, "linf", False, noisy_max, exponential, jnp.max),
    "SVT1": _vector(10, "linf", True, sparse_vector, 2, 4, threshold=0.5),
    "SVT3": _vector(10, "linf", False, sparse_vector, 2, 2, shows_value=True),
    "SVT4": _vector(10, "linf", False, sparse_vector, 4, 4 / 3),
    "SVT5": _vector(10, "linf", False, sparse_vector, 2, 0, stops=False),
    "SVT6": _vector(10, "linf", False, sparse_vector, 2, 2, stops=False),
    "Mean": _mean("noisy noisy", True),
    "MeanTrueCount": _mean("true true", False),
    "MeanNoisyScale": _mean("true noisy", False),
}


# Mechanisms of other libraries, each of which is imported when it is called.


def diffprivlib_regression(
    bounds: tuple[float, float], epsilon: float, key: np.ndarray, data: dict[str, np.ndarray]
) -> np.ndarray:
    """Return diffprivlib's coefficients, on data that is clipped first.

    Without an intercept the library clips nothing, so its user must.
    """
    model = importlib.import_module("diffprivlib.models").LinearRegression(
        epsilon=epsilon,
        bounds_X=bounds,
        bounds_y=(0, 1),
        fit_intercept=False,
        random_state=int(key[0]),
    )
    return model.fit(data["X"].clip(*bounds), data["y"].clip(0, 1)).coef_


def diffprivlib_mean(epsilon: float, key: np.ndarray, rows: np.ndarray) -> float:
    """Return diffprivlib's mean, which takes its bounds from the data if given none."""
    tools = importlib.import_module("diffprivlib.tools")
    with warnings.catch_warnings(action="ignore"):
        return tools.mean(rows, epsilon=epsilon, random_state=int(key[0]))


def opendp_laplace(epsilon: float, key: np.ndarray, answers: np.ndarray) -> list[float]:
    """Return the answers with OpenDP's Laplace noise."""
    return _measurement(epsilon)(answers.tolist())


@functools.cache
def _measurement(epsilon: float) -> Callable[[list[float]], list[float]]:
    """Build OpenDP's Laplace mechanism, once."""
    dp = importlib.import_module("opendp.prelude")
    dp.enable_features("contrib")
    domain = dp.vector_domain(dp.atom_domain(T=float, nan=False))
    return dp.m.make_laplace(domain, dp.l1_distance(T=float), 1 / epsilon)


def _regression(bounds: tuple[float, float], is_private: bool) -> Known:
    """Describe diffprivlib's regression on one feature within these bounds."""
    rng = np.random.default_rng(0)
    X = rng.uniform(*bounds, (50, 1))
    example = {"X": X, "y": (0.5 + X[:, 0] / 300 + 0.1 * rng.normal(size=len(X))).clip(0, 1)}
    function = functools.partial(diffprivlib_regression, bounds)
    return Known(function, example, "replace", {"X": bounds, "y": (0, 1)}, is_private)


LIBRARIES = {
    "diffprivlib.regression": _regression((0, 100), False),
    "diffprivlib.regression_symmetric": _regression((-100, 100), True),
    "diffprivlib.mean": Known(
        diffprivlib_mean, np.random.default_rng(0).normal(40, 10, 50), "replace", None, False
    ),
    "opendp.laplace": Known(opendp_laplace, np.array([3.0, 1.0, 4.0]), "l1", None, True),
}
