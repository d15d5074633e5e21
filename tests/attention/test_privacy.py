"""How much of the budget a pair of neighbours spends: their gap, over the noise really added."""

import copy
import functools
import math
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dpjax import InputError, attention
from dpjax.attention import causal, per_query, ranges
from dpjax.privacy import seeded_key

KEY, Z = seeded_key(0), 3.7306316
BOUNDS = {
    "box": {"keys": (0, 1), "values": (-1, 1)},
    "ball": {"keys": 1.0, "values": 2.0, "scale": 2},
    "negative kernel": {"keys": (-1, 1), "values": 1.0, "scale": 2, "degree": 1},
}
METHODS = {
    "sketch": {"method": "sketch"},
    "heads": {"method": "sketch", "heads": 2},
    "group": {"method": "sketch", "group": 3},
    "causal": {"method": "causal", "max_length": 4},
    "per_query": {"method": "per_query", "max_queries": 2},
    "tree": {"method": "tree", "cells": 3},
    "copies": {"method": "tree", "cells": 3, "adaptive": True},
    "gaussian tree": {"method": "tree", "cells": 3, "noise": "gaussian"},
}


@functools.cache
def mechanisms(name, bounds):
    options = METHODS[name] | BOUNDS[bounds] | {"D": 2, "Dv": 2, "delta": 1e-5}
    if name == "per_query":  # it has no polynomial
        options.pop("degree", None)
    return [attention.mechanism(**options, epsilon=epsilon) for epsilon in (math.inf, 1)]


def statistic(name, exact, row):
    K, V = np.float32(row).reshape(2, 1, 2)
    if name == "per_query":
        spec, layout, _ = exact.kernel.args
        return jax.jit(per_query.weighted_sums, static_argnums=1)(
            spec, layout.value[1], layout.value[1].high, jnp.ones((2, 2)), K, V
        )[:1]
    if name == "heads":
        K, V = np.stack([K, K], 1), np.stack([V, V], 1)
    rows = {"group": 3, "causal": 4}.get(name, 1)
    fill = 1 if name == "group" else 0
    release = exact(
        KEY,
        tuple(np.concatenate([x, *[x if fill else np.zeros_like(x)] * (rows - 1)]) for x in (K, V)),
    )
    return [release.nodes, release.sums] if hasattr(release, "nodes") else [release.sums]


def spent(name, bounds, first, second):
    exact, private = mechanisms(name, bounds)
    pairs = zip(statistic(name, exact, first), statistic(name, exact, second), strict=True)
    gaps, args = [np.float64(a) - np.float64(b) for a, b in pairs], private.kernel.args
    if METHODS[name]["method"] == "tree":
        ratios = np.concatenate(
            [(gap / noise.scale).ravel() for gap, noise in zip(gaps, args[-2:], strict=True)]
        )
        return Z * np.linalg.norm(ratios) if name == "gaussian tree" else np.abs(ratios).sum()
    if name == "causal":
        C = scipy.linalg.toeplitz(ranges.matrix_coefficients(4), np.zeros(4))
        gaps = [np.linalg.solve(C, gaps[0].reshape(4, -1)) / causal._unit(args[0])]
    return Z * np.linalg.norm(gaps[0]) / args[-1]


ROWS = arrays(
    np.float32,
    4,
    elements=st.floats(width=32) | st.floats(-2, 2, width=32) | st.sampled_from([-9, 9]),
)


@pytest.mark.slow
@pytest.mark.guards
@pytest.mark.parametrize("name", METHODS)
@settings(max_examples=50)
@given(st.sampled_from(list(BOUNDS)), ROWS, ROWS)
def test_no_neighbour_overspends(name, bounds, first, second):
    assert spent(name, bounds, first, second) <= 1


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.slow
@pytest.mark.guards
def test_a_corner_spends_nearly_all(name):
    """One of a tree's three columns is the normaliser, and no corner moves all of that too."""
    corners = [([9, 9, 9, 9], [9, 9, -9, -9]), ([9, 9, 9, 9], [-9, -9, -9, -9])]
    least = 2 / 3 if METHODS[name]["method"] == "tree" else 0.99
    assert least < max(spent(name, "box", *corner) for corner in corners) <= 1


def test_opposite_keys_are_the_corner_of_a_negative_kernel():
    assert 0.99 < spent("sketch", "negative kernel", [9, 9, 9, 0], [-9, -9, 9, 0]) <= 1


@pytest.mark.parametrize("name", ["sketch", "heads", "per_query", "tree", "gaussian tree"])
@pytest.mark.slow
@pytest.mark.guards
def test_the_stated_noise_is_added(name):
    private = mechanisms(name, "box")[1]
    K = V = jnp.zeros((1, 2, 2) if name == "heads" else (1, 2))
    keys, args = jax.random.split(KEY, 4000), private.kernel.args
    if name == "per_query":  # equal weights of 1, and values of 0
        data = (jnp.ones((2, 2)), jnp.ones((2000, 2)), jnp.zeros((2000, 2)))
        assert np.std(jax.vmap(private, (0, None))(keys, data)) == pytest.approx(
            args[-1] / 2000, rel=0.03
        )
        return
    releases = jax.vmap(private, (0, None))(keys, (K, V))
    pairs = (
        [(releases.sums, args[-1] ** 2)]
        if "tree" not in name
        else [(releases.nodes, args[-2].variance), (releases.sums, args[-1].variance)]
    )
    for draws, variance in pairs:
        np.testing.assert_allclose(np.var(draws, 0) / variance, 1, atol=0.2)


def test_causal_noise_is_the_matrix_mechanisms():
    private = mechanisms("causal", "box")[1]
    sums = jax.vmap(private, (0, None))(jax.random.split(KEY, 4000), (jnp.zeros((4, 2)),) * 2).sums
    spec, _, std = private.kernel.args
    expected = np.cumsum(ranges.matrix_coefficients(4) ** 2) * (std * causal._unit(spec)) ** 2
    np.testing.assert_allclose(np.var(sums, 0).mean((1, 2)), expected, rtol=0.03)


def test_published_releases_a_rows_value_exactly():
    release = attention.release(
        KEY, np.ones((1, 2)), np.full((1, 1), 0.37), method="published", epsilon=1, delta=1e-5
    )
    assert release.guarantee is None
    assert release.sums[0, 1, 0] == pytest.approx(0.37, abs=1e-6)


def test_a_long_sum_rounds_only_once():
    """In a float32 running sum, 2^21 rows of 0.3 would be off by thousands."""
    N, value = 2**21, np.float32(0.3)
    release = attention.release(
        KEY,
        np.zeros((N, 1), np.float32),
        np.full((N, 1), value),
        degree=0,
        epsilon=math.inf,
        delta=0.1,
    )
    assert release.sums[0, 0] == pytest.approx(N * float(value), rel=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sketch", "causal", "per_query", "copies"])
def test_no_key_is_reused_no_gradient_reaches_the_rows_and_x64_works(name):
    private, rows = mechanisms(name, "box")[1], jnp.full((2, 2), 0.3)

    def total(key, rows):
        release = private(key, (rows,) * (3 if name == "per_query" else 2))
        return jnp.sum(release if name == "per_query" else release.sums)

    with jax.debug_key_reuse(True):
        jax.jit(total)(seeded_key(0), rows)
    assert not jax.grad(total, 1)(KEY, rows).any()
    products = [
        line
        for line in jax.jit(total).lower(KEY, rows).as_text().splitlines()
        if "dot_general" in line
    ]
    assert all("HIGHEST, HIGHEST" in line for line in products)
    with jax.enable_x64(True):
        assert np.isfinite(total(KEY, np.full((2, 2), 0.3)))


@pytest.mark.parametrize("name", ["sketch", "tree"])
def test_last_bits_do_not_show_the_rows(name):
    release = mechanisms(name, "box")[1](KEY, (jnp.full((1, 2), 0.3),) * 2)
    assert not (np.float64(release.sums) * 2**12 % 1).any()


def test_contexts_that_share_a_key_under_vmap_have_no_guarantee():
    private, rows = mechanisms("sketch", "box")[1], (jnp.zeros((2, 1, 2)),) * 2
    assert jax.vmap(private, (None, 0))(KEY, rows).guarantee is None
    assert jax.vmap(private)(jax.random.split(KEY), rows).guarantee == private.guarantee


def test_threads_and_copies_cannot_stretch_a_session():
    session = attention.Session(
        KEY, mechanisms("per_query", "box")[1], jnp.ones((3, 2)), jnp.ones((3, 2))
    )
    with pytest.raises(InputError, match="twice"):
        copy.copy(session)
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(session.attend, np.ones((2, 2))) for _ in range(8)]
    assert [call.exception() for call in calls].count(None) == 1
