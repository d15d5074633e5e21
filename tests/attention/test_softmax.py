"""With the noise off, every method is attention, within the stated bound."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from dpjax import InputError, attention
from dpjax.attention import sketch
from dpjax.attention.blocks import exact_attention
from dpjax.attention.trees import copies_for
from dpjax.privacy import seeded_key

NOISELESS = {"epsilon": math.inf, "delta": 1e-5}
BUDGET = {"epsilon": 1, "delta": 1e-5}
KEY = seeded_key(0)


def rows(N, M=9, D=3):
    rng = np.random.default_rng(N)
    return tuple(
        np.float32(x) for x in (rng.random((M, D)), rng.random((N, D)), rng.uniform(-1, 1, (N, D)))
    )


def reference(Q, K, V, scale=1 / 3, **options):
    return jax.nn.dot_product_attention(Q[:, None], K[:, None], V[:, None], scale=scale, **options)[
        :, 0
    ]


@pytest.mark.parametrize("reach", [0.5, 3])
@pytest.mark.parametrize("degree", [0, 3, 8])
def test_features_give_the_taylor_polynomial_within_its_error(reach, degree):
    a, b = np.random.default_rng(0).normal(size=(2, 3, 20)).astype(np.float32)
    kernel = np.sum(sketch.taylor_features(a, degree) * sketch.taylor_features(b, degree), axis=0)
    taylor = np.polynomial.Polynomial([1 / math.factorial(j) for j in range(degree + 1)])
    np.testing.assert_allclose(kernel, taylor(np.sum(a * b, 0)), rtol=1e-4, atol=1e-4)
    t = np.linspace(-reach, reach, 1001)
    assert sketch.relative_error(reach, degree) == pytest.approx(
        np.abs(taylor(t) / np.exp(t) - 1).max(), rel=1e-5
    )


@pytest.mark.parametrize(
    ("method", "N"),
    [("sketch", 1), ("sketch", 16_387), ("tree", 1), ("tree", 13), ("published", 13)],
)
@pytest.mark.slow
@pytest.mark.guards
def test_a_release_answers_as_exact_attention_does(method, N):
    Q, K, V = rows(N)
    options = {} if method == "sketch" else {"cells": N}
    mechanism = attention.mechanism(method, D=3, Dv=3, **options, **NOISELESS)
    assert mechanism.settings["error_bound"] < 0.01
    errors = attention.attend(mechanism(KEY, (K, V)), Q) - reference(Q, K, V)
    assert np.abs(errors).max() <= mechanism.settings["error_bound"] / 4


@pytest.mark.slow
@pytest.mark.guards
def test_the_error_falls_with_the_tolerance_for_balls_and_shifted_boxes():
    Q, K, V = rows(50)
    options = {"keys": 2.0, "queries": attention.Ball(2), "values": (4, 6), "scale": 0.7}
    for tolerance in (0.1, 1e-4):
        release = attention.release(KEY, K, V + 5, **NOISELESS, **options, tolerance=tolerance)
        assert np.abs(attention.attend(release, Q) - 5 - reference(Q, K, V, 0.7)).max() < tolerance


@pytest.mark.parametrize("N", [1, 16_387])
def test_per_query_and_the_reference_are_exact_at_a_real_head_size(N):
    Q, K, V = rows(N, M=300, D=64)
    mechanism = attention.mechanism(
        "per_query", D=64, Dv=64, scale=1 / 8, max_queries=300, **NOISELESS
    )
    np.testing.assert_allclose(mechanism(KEY, (Q, K, V)), reference(Q, K, V, 1 / 8), atol=1e-5)
    np.testing.assert_allclose(
        exact_attention(Q, K, V, 1 / 8), reference(Q, K, V, 1 / 8), atol=1e-5
    )


@pytest.mark.parametrize("N", [1, 13])
def test_causal_attention(N):
    Q, K, V = rows(N, M=N)
    answers = attention.attend(attention.release(KEY, K, V, method="causal", **NOISELESS), Q)
    np.testing.assert_allclose(answers, reference(Q, K, V, is_causal=True), atol=2e-3)


def test_a_stream_releases_what_one_call_would_and_stops_at_its_length():
    _, K, V = rows(13)
    mechanism = attention.mechanism("causal", D=3, Dv=3, max_length=13, **BUDGET)
    stream, first = attention.append(attention.open_stream(KEY, mechanism), K[:5], V[:5])
    stream, second = attention.append(stream, K[5:], V[5:])
    np.testing.assert_allclose(
        np.concatenate([first.sums, second.sums]), mechanism(KEY, (K, V)).sums, rtol=1e-5
    )
    assert second.guarantee == mechanism.guarantee
    with pytest.raises(InputError, match="max_length=13"):
        attention.append(stream, K[:5], V[:5])
    assert np.isnan(jax.jit(attention.append)(stream, K[:5], V[:5])[1].sums).all()


def test_rows_outside_the_bounds_are_clipped():
    Q, K, V = rows(50)
    K, V = 3 * K - 1, 2 * V
    answers = attention.attend(attention.release(KEY, K, V, **NOISELESS), Q)
    np.testing.assert_allclose(answers, reference(Q, K.clip(0, 1), V.clip(-1, 1)), atol=1e-3)


def test_a_query_out_of_range_is_refused_or_nan_or_shortened():
    _, K, V = rows(50)
    release, Q = attention.release(KEY, K, V, **BUDGET), np.float32([[1, 1, 1], [4, 4, 4]])
    with pytest.raises(InputError, match=r"query 1 .* too large"):
        attention.attend(release, Q)
    assert np.isnan(jax.jit(attention.attend)(release, Q)).any(1).tolist() == [False, True]
    np.testing.assert_allclose(*attention.attend(release, Q, outside="clip"), atol=1e-6)


@pytest.mark.slow
@pytest.mark.guards
def test_the_median_of_copies():
    copies = copies_for(0.001)
    assert (
        scipy.stats.binom.sf(copies // 2, copies, 1 / 9)
        <= 0.001
        < scipy.stats.binom.sf(copies // 2 - 1, copies - 2, 1 / 9)
    )
    Q, K, V = rows(50)
    release = attention.release(
        KEY, K, V, method="tree", adaptive=True, cells=1, epsilon=1e4, delta=1e-5
    )
    alone = [
        jax.tree.map(lambda x, i=i: x[i : i + 1] if x.ndim else x, release) for i in range(copies)
    ]
    answers = np.array([attention.attend(copy, Q) for copy in alone])
    assert answers.std(0).min() > 0
    np.testing.assert_allclose(attention.attend(release, Q), np.median(answers, axis=0), atol=1e-5)


def test_a_session_refuses_queries_beyond_its_budget():
    Q, K, V = rows(5000)
    mechanism = attention.mechanism("per_query", D=3, Dv=3, max_queries=20, **BUDGET)
    session = attention.Session(KEY, mechanism, K, V)
    assert not np.allclose(session.attend(Q), session.attend(Q))
    with pytest.raises(InputError, match="covers 2 more"):
        session.attend(Q)
    with pytest.raises(InputError, match="under jit"):
        jax.jit(lambda: session.attend(Q[:1]))()
    with pytest.raises(InputError, match="max_queries=20"):
        mechanism(KEY, (jnp.zeros((21, 3)), K, V))


@pytest.mark.parametrize(
    ("K", "V", "options", "message"),
    [
        ((5, 3), (4, 3), {}, r"V must have shape \(5, Dv\).* got \(4, 3\)"),
        ((0, 3), (0, 3), {}, "empty"),
        ((5, 64), (5, 3), {"degree": 6}, "131,115,985 features.*per_query"),
        ((5, 1), (5, 3), {"scale": 16, "method": "sketch"}, "too wide.*per_query"),
        ((2, 5, 3), (2, 5, 3), {}, "ambiguous"),
        ((2, 3), (2, 3), {"mask": [0, -np.inf]}, "True or 1 for real rows"),
        ((5, 3), (5, 3), {"method": "tree", "cells": 10**10}, "cannot fit in memory"),
        ((5, 3), (5, 3), {"keys": (1, 0)}, "low < high"),
        ((5, 3), (5, 3), {"method": "skech"}, "did you mean 'sketch'"),
        ((5, 3), (5, 3), {"degre": 2}, "did you mean 'degree'"),
    ],
)
def test_bad_input_is_named(K, V, options, message):
    with pytest.raises(InputError, match=message):
        attention.release(KEY, np.zeros(K), np.zeros(V), **BUDGET, **options)
