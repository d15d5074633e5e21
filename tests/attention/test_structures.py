"""Range sums and distances: exact without noise, and with the noise that the formulas give."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from dpjax import InputError, attention
from dpjax.attention import ranges
from dpjax.privacy import gaussian_multiplier, seeded_key
from dpjax.privacy.noise import truncated_laplace

NOISELESS = {"epsilon": math.inf, "delta": 1e-5}
BUDGET = {"epsilon": 1, "delta": 1e-5}
KEY = seeded_key(0)


@pytest.mark.parametrize("method", ["tree", "matrix"])
@pytest.mark.parametrize("cells", [1, 2, 13, 16])
@pytest.mark.slow
@pytest.mark.guards
def test_every_range_matches_brute_force(method, cells):
    rng = np.random.default_rng(0)
    cell, weight = rng.integers(-1, cells + 1, 40), rng.uniform(-3, 3, 40)
    release = attention.range_mechanism(method, cells=cells, weight_bound=2, **NOISELESS)(
        KEY, (cell, weight)
    )
    leaves = np.bincount(cell.clip(0, cells - 1), weight.clip(-2, 2), cells)
    ends = np.array(list(itertools.product(range(cells + 2), repeat=2)))
    np.testing.assert_allclose(
        attention.range_query(release, *ends.T), [leaves[a:b].sum() for a, b in ends], atol=1e-4
    )


@pytest.mark.parametrize(("p", "D", "N"), [(1, 1, 1), (1, 3, 37), (2, 1, 1), (2, 3, 37)])
@pytest.mark.slow
@pytest.mark.guards
def test_distances_match_brute_force(p, D, N):
    rng = np.random.default_rng(0)
    x, w, y = rng.uniform(0, 5, (N, D)), rng.uniform(-2, 2, N), rng.uniform(0, 5, (50, D))
    mechanism = attention.distance_mechanism(
        p=p, D=D, cells=N, points=(1, 4), weight_bound=2, **NOISELESS
    )
    gaps = np.abs(y[:, None] - x.clip(1, 4))
    # For p=1, a point within half a cell of y may be put on the wrong side.
    slack = (p == 1) * (2 * gaps * (gaps <= 1.5 / N)).sum(-1) @ np.abs(w)
    errors = attention.distance_query(mechanism(KEY, (x, w)), y) - (gaps**p).sum(-1) @ w
    assert (np.abs(errors) <= slack + 1e-3).all()


def test_truncated_laplace_has_its_law():
    draws = np.asarray(2 * truncated_laplace(KEY, (200_000,), jnp.float32, 1.5))
    assert scipy.stats.kstest(np.abs(draws), scipy.stats.truncexpon(1.5, scale=2).cdf).pvalue > 1e-3
    assert abs(np.mean(draws > 0) - 0.5) < 0.005


@pytest.mark.parametrize("delta", [1e-5, 0.3])
@pytest.mark.parametrize("noise", ["laplace", "gaussian"])
def test_a_trees_variance_matches_its_formula(noise, delta):
    mechanism = attention.range_mechanism(
        cells=16, weight_bound=3, epsilon=1, delta=delta, noise=noise
    )
    if noise == "gaussian":
        expected = 4 * (2 * 3 * gaussian_multiplier(1, delta)) ** 2
    else:  # four levels, each with a quarter of the budget
        cut = math.log(1 + math.expm1(1 / 4) / (2 * delta / 4))
        expected = scipy.stats.truncexpon(cut, scale=2 * 3 * 4).moment(2)
    assert mechanism.settings["variance"] == pytest.approx(expected, rel=1e-4)
    releases = jax.vmap(mechanism, (0, None))(
        jax.random.split(KEY, 20_000), (jnp.zeros(1, int), jnp.zeros(1))
    )
    # Cells 1 to 14 are six nodes.
    assert np.var(
        jax.vmap(attention.range_query, (0, None, None))(releases, 1, 15)
    ) == pytest.approx(6 * expected, rel=0.04)


def test_the_factorisation_is_a_square_root_and_its_noise_is_c_z():
    C = scipy.linalg.toeplitz(ranges.matrix_coefficients(12), np.zeros(12))
    np.testing.assert_allclose(C @ C, np.tri(12), atol=1e-12)
    mechanism = attention.range_mechanism("matrix", cells=12, weight_bound=1, **BUDGET)
    variance = (2 * np.linalg.norm(C[:, 0]) * 3.7306316) ** 2
    releases = jax.vmap(mechanism, (0, None))(
        jax.random.split(KEY, 40_000), (jnp.zeros(1, int), jnp.zeros(1))
    )
    np.testing.assert_allclose(np.cov(releases.sums[:, 1:].T) / variance, C @ C.T, atol=0.04)


def spent(noise, difference):
    """The privacy loss bound of a shift: ε for Laplace noise, and μ over its limit for Gaussian."""
    ratio = np.abs(np.asarray(difference, float)) / noise.scale
    return ratio.sum() if noise.cut is not None else np.linalg.norm(ratio) * 3.7306316


def range_loss(method, noise, first, second):
    options = {"cells": 11, "weight_bound": 1, "noise": noise}
    exact = attention.range_mechanism(method, **options, **NOISELESS)
    a, b = (
        np.float64(exact(KEY, (np.array([c]), np.float32([w]))).sums) for c, w in (first, second)
    )
    difference = a - b
    if method == "matrix":
        difference = np.linalg.solve(
            scipy.linalg.toeplitz(ranges.matrix_coefficients(11), np.zeros(11)), difference[1:]
        )
    return spent(attention.range_mechanism(method, **options, **BUDGET).kernel.args[-1], difference)


def distance_loss(p, noise, first, second):
    options = {"p": p, "D": 2, "cells": 5, "points": (0, 1), "weight_bound": 1, "noise": noise}
    exact = attention.distance_mechanism(**options, **NOISELESS)
    a, b = (exact(KEY, (np.float32([r[:2]]), np.float32(r[2:]))).nodes for r in (first, second))
    return spent(
        attention.distance_mechanism(**options, **BUDGET).kernel.args[-1],
        np.float64(a) - np.float64(b),
    )


NUMBERS = st.floats(width=32) | st.floats(-1.5, 1.5, width=32)
RANGES = [("tree", "laplace"), ("tree", "gaussian"), ("matrix", None)]
DISTANCES = list(itertools.product([1, 2], ["laplace", "gaussian"]))


@given(st.sampled_from(RANGES), *[st.tuples(st.integers(-2, 13), NUMBERS)] * 2)
@pytest.mark.slow
@pytest.mark.guards
def test_no_neighbour_overspends_a_range_structure(kind, first, second):
    assert range_loss(*kind, first, second) <= 1


@given(st.sampled_from(DISTANCES), *[st.tuples(NUMBERS, NUMBERS, NUMBERS)] * 2)
@pytest.mark.slow
@pytest.mark.guards
def test_no_neighbour_overspends_a_distance_structure(kind, first, second):
    assert distance_loss(*kind, first, second) <= 1


def test_a_corner_spends_the_whole_budget():
    assert min(range_loss(*kind, (0, 9), (0, -9)) for kind in RANGES) > 0.9999
    assert min(distance_loss(*kind, (1, 1, 9), (1, 1, -9)) for kind in DISTANCES) > 0.9999


def test_the_truncation_spends_exactly_delta():
    noise = attention.range_mechanism(cells=16, weight_bound=1, epsilon=2, delta=1e-3).kernel.args[
        -1
    ]
    law = scipy.stats.truncexpon(float(noise.cut), scale=float(noise.scale))
    beyond_a_neighbours_support = law.sf(float(noise.cut) * float(noise.scale) - 2) / 2
    assert 0.9999e-3 < 4 * beyond_a_neighbours_support <= 1e-3


def test_a_tree_that_cannot_fit_is_refused_at_once():
    with pytest.raises(InputError, match="cannot fit in memory"):
        attention.range_mechanism(cells=10**12, weight_bound=1, **BUDGET)
