"""Sensitivity, and the noise that is really added, measured on the mechanisms themselves."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dpjax import InputError, noisyhead
from dpjax.noisyhead import Features
from dpjax.noisyhead.gradient_descent import gradient_sum, sensitivity
from dpjax.noisyhead.prompts import clip_features, second_moments
from dpjax.privacy import clip_norm, gaussian_multiplier, seeded_key
from dpjax.privacy.exact_sum import rounding_allowance

PRIVATE = ["noisyhead", "dpsgd", "published"]
C, G, R = 1.5, 0.5, 2.0
SHAPE = {"N": 1, "L": 4, "D": 2, "delta": 1e-5, "label_bound": C, "feature_bound": G}
CLIPS = [{}, {"residual_bound": 0.4}, {"gradient_bound": 0.1}]
NUMBERS = st.floats(width=32) | st.floats(-3, 3, width=32)
RECORDS = arrays(np.float32, 5, elements=NUMBERS)


def one(record):
    record = jnp.asarray(record, jnp.float32)
    return Features(record[None, :2], record[None, 2:4], record[4:], 4)


@jax.jit
def statistics(gamma, record):
    """Everything that a method adds noise to, for one prompt."""
    gamma, clipped = clip_norm(gamma, R, axis=None), clip_features(one(record), C, G)
    options = SHAPE | {"epsilon": 1, "radius": R}
    plans = [noisyhead.mechanism("noisyhead", **options, **clip).kernel.args[0] for clip in CLIPS]
    return [
        *(gradient_sum(plan, clipped)(gamma) for plan in plans),
        *second_moments(clipped),
    ]


def shares_of_sensitivity(gamma, first, second):
    bounds = [*(sensitivity(C, G, R, **clip) for clip in CLIPS), 2**0.5 * G**2, 2 * C * G]
    pairs = zip(statistics(gamma, first), statistics(gamma, second), strict=True)
    return np.array([np.linalg.norm(np.float64(a) - np.float64(b)) for a, b in pairs]) / bounds


@given(arrays(np.float32, (2, 2), elements=st.floats(-9, 9, width=32)), RECORDS, RECORDS)
def test_no_neighbour_passes_the_sensitivity(gamma, first, second):
    assert (shares_of_sensitivity(gamma, first, second) <= 1).all()


def test_corners_come_close_to_the_sensitivity():
    gamma, corner = np.diag([R, 0]), np.array([9.0, 0, 9, 0, -1e9])
    opposite = shares_of_sensitivity(gamma, corner, np.array([9.0, 0, 9, 0, 1e9]))
    orthogonal = shares_of_sensitivity(gamma, corner, np.array([0, 9.0, 0, 9, 9]))
    # 2G(C + RG) is a bound and no more: the two gradients cannot be opposite at full size.
    assert opposite[0] == pytest.approx(C / (C + R * G), rel=1e-4)
    assert np.maximum(opposite, orthogonal)[1:] == pytest.approx(1, rel=1e-4)


@pytest.fixture
def noise_log(monkeypatch):
    """The scale of every noise that a run adds, step by step."""
    from dpjax.privacy import noise, noise_ahead

    scales, add, with_noise = [], noise._add, noise.with_noise

    def recording(law, key, value, name, scale, refuse):
        jax.debug.callback(lambda s: scales.append(s.item()), scale)
        return add(law, key, value, name, scale, refuse)

    def recording_parts(total, draw, scale):
        jax.debug.callback(lambda s: scales.append(s.item()), scale)
        return with_noise(total, draw, scale)

    monkeypatch.setattr(noise, "_add", recording)
    monkeypatch.setattr(noise, "with_noise", recording_parts)
    monkeypatch.setattr(noise_ahead, "with_noise", recording_parts)
    jax.clear_caches()
    yield scales
    jax.clear_caches()


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        ("noisyhead", {"radius": R}, [2 * G * (C + R * G)] * 3),
        ("noisyhead", {"residual_bound": 0.4}, [2 * G * 0.4] * 3),
        ("published", {"radius": R}, [2 * G * (C + R * G)] * 3),
        ("dpsgd", {"gradient_bound": 0.1}, [2] * 3),  # the trainer counts in clips
    ],
)
@pytest.mark.slow
@pytest.mark.guards
def test_guarantee_is_that_of_the_noise_added(noise_log, method, options, expected):
    mechanism = noisyhead.mechanism(method, **SHAPE, epsilon=1, T=3, **options)
    jax.block_until_ready(mechanism(seeded_key(0), one(np.ones(5))))
    jax.effects_barrier()
    mu = math.hypot(*np.array(sorted(expected)) / sorted(noise_log))
    # The trainer's sum is exact, and the others have an allowance for rounding.
    least = mu * (1 - 2**-23) if method == "dpsgd" else mu
    assert least < mechanism.guarantee.mu < mu * (1 + 1e-5)
    assert mechanism.guarantee.epsilon <= 1
    assert 1 / mu == pytest.approx(gaussian_multiplier(mechanism.guarantee.epsilon, 1e-5), rel=1e-5)


def test_steps_draw_independent_noise_of_the_stated_size():
    """On Z = 0 the head is a known sum of the steps' noises."""
    options = {"lam": 1e-9, "step_size": 1, "radius": 1e6, "gradient_bound": 0.5, "T": 9}
    mechanism = noisyhead.mechanism("noisyhead", **SHAPE, epsilon=1, **options)
    heads = jax.vmap(mechanism, (0, None))(jax.random.split(seeded_key(0), 5000), one(np.zeros(5)))
    assert np.std(heads.gamma) == pytest.approx(9 * 3.7306316, rel=0.02)


@pytest.mark.parametrize("method", PRIVATE)
@pytest.mark.parametrize("part", ["x", "y", "query", "target"])
@pytest.mark.slow
@pytest.mark.guards
def test_one_bad_record_does_not_show(method, part):
    clean = jax.tree.map(np.array, noisyhead.sample_prompts(seeded_key(0), 500, 4, 2))
    fit = functools.partial(noisyhead.fit, method=method, epsilon=1, delta=1e-5, lam=1, T=10)
    gamma = fit(seeded_key(1), clean).gamma
    noise = np.linalg.norm(gamma - fit(seeded_key(2), clean).gamma)
    for value in (np.nan, np.inf, -3e38, 1e20):
        bad = jax.tree.map(np.array, clean)
        getattr(bad, part)[7] = value
        assert np.linalg.norm(fit(seeded_key(1), bad).gamma - gamma) < noise


@pytest.mark.parametrize("method", PRIVATE)
@pytest.mark.slow
@pytest.mark.guards
def test_no_key_is_used_twice_and_products_are_exact(method):
    mechanism = noisyhead.mechanism(method, **SHAPE, epsilon=1, T=3)
    data = noisyhead.sample_prompts(seeded_key(0), 1, 4, 2)
    with jax.debug_key_reuse(True):
        key = seeded_key(0)
        jax.jit(mechanism)(key, data)
        with pytest.raises(jax.errors.KeyReuseError):
            jax.jit(mechanism)(key, data)
    program = jax.jit(mechanism).lower(seeded_key(0), data).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST, HIGHEST" in line for line in products)


@pytest.mark.parametrize("N", [10_000, 100_000])
def test_the_noise_covers_float32_rounding(N):
    """Past 4096 a running sum would round these targets up, and just below it down."""
    target = np.r_[np.ones(4096), 0.5, np.resize([0.51, -0.49], N - 4097) * 2.0**-11]
    ones, flipped = np.ones((N, 1)), np.r_[-1, target[1:]]
    a, b = (
        second_moments(Features(*map(jnp.float32, (ones, ones, y))))[1].item()
        for y in (target, flipped)
    )
    assert 1.99 < a - b <= 2 * rounding_allowance(N)


def test_padding_does_not_set_the_noise():
    def fit(length):
        mask = np.arange(length) < np.full((20, 1), 4)
        prompts = noisyhead.Prompts(
            np.ones((20, length, 2)), mask, np.ones((20, 2)), np.ones(20), mask
        )
        return noisyhead.fit(seeded_key(0), prompts, epsilon=1, delta=1e-5).gamma

    np.testing.assert_allclose(fit(4), fit(100), rtol=1e-5)


def test_a_mechanism_takes_only_the_shape_it_was_calibrated_for():
    with pytest.raises(InputError, match="for N=1, D=2"):
        noisyhead.mechanism(**SHAPE, epsilon=1)(
            seeded_key(0), one(np.ones(5)).take(jnp.zeros(2, int))
        )
