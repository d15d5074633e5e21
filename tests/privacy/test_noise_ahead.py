"""Noise that is drawn before its sums are known: its law, its grid, and its one use."""

import os
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.tree_util import Partial

from dpjax import InputError
from dpjax.privacy import noise_ahead, secure_keys
from dpjax.privacy.noise_ahead import Steps, Sums, add_noise, draw_for, with_draws


@jax.jit
def add_to_rows(values, draws):
    return jax.vmap(lambda draw, row: add_noise(draw, (row,)))(draws, values)


def noised(key, values, sums):
    return with_draws(Partial(add_to_rows, values), key, sums, values.shape, values.dtype)


@pytest.mark.parametrize("unit", [1e-24, 1.0, 1e20])
@pytest.mark.parametrize("is_fresh", [False, True])
def test_each_sum_gets_its_own_scale(unit, is_fresh, strong_key):
    stds = np.float32([[0.01], [3], [3], [1e5]]) * np.float32(unit)
    values = np.random.default_rng(0).uniform(-100, 100, (4, 5000)).astype(np.float32) * unit
    key = strong_key() if is_fresh else jax.random.key(0)
    noise = (np.float64(noised(key, values, Sums(stds, unit, 100))) - values) / stds
    assert min(scipy.stats.kstest(row, "norm").pvalue for row in noise) > 1e-3
    assert np.abs(np.corrcoef(noise) - np.eye(4)).max() < 0.05


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_value_is_rounded_to_the_nearest_step_and_no_further(dtype):
    rng, step = np.random.default_rng(0), np.float32([2.0**-70])
    sizes = rng.choice([-1, 1], 2000) * 2 ** rng.uniform(-3, 56, 2000)
    values = np.append(sizes * 2.0**-70, [np.nan, np.inf, 0]).astype(dtype)
    with jax.enable_x64(dtype == np.float64):
        high, low = map(np.ndarray.tolist, map(np.asarray, noise_ahead._in_steps(values, step)))
    found = [a * 2**24 + b for a, b in zip(high, low, strict=True)]
    exact = [round(Fraction(float(x)) * 2**70) for x in values[:-3]]
    assert found == [max(-(2**53), min(x, 2**53)) for x in exact] + [0, 2**53, 0]


@pytest.mark.parametrize(("std", "terms"), [(4, 1000), (1e11, 1000), (4, 2**31 - 1)])
def test_the_noise_covers_the_rounding(std, terms, strong_key, monkeypatch):
    """Two parts may each round the wrong way on each neighbour, in every entry."""
    scales, draw = [], noise_ahead.whole_noise.whole_numbers
    monkeypatch.setattr(
        noise_ahead.whole_noise, "whole_numbers", lambda *x: scales.append(x[2]) or draw(*x)
    )
    step = draw_for(strong_key(), Steps(0, 1, 1), (400,), Sums(np.float32(std), 1.0, terms)).step
    shift = 1 / step.item() + np.linalg.norm(np.full(400, 2))
    assert 1 <= scales[0] / shift / float(np.float32(std)) < 1.2


def test_the_result_depends_on_the_noisy_sum_alone(strong_key):
    """Moving steps from the noise to the value changes no bit."""
    draw = draw_for(strong_key(), Steps(0, 1, 1), (1000,), Sums(1.0, 1.0, 100))[0]
    moved = np.random.default_rng(0).integers(-(2**23), 2**23, 1000, np.int32)
    whole = draw.noise.whole._replace(high=draw.noise.whole.high - moved)
    other = noise_ahead.Draws(draw.std, draw.noise._replace(whole=whole), draw.step)
    value = jnp.float32(moved) * 2**24 * draw.step
    np.testing.assert_array_equal(add_noise(other, (value,)), add_noise(draw, (0 * value,)))


def test_a_sum_is_rounded_once_where_the_grid_is_compiled_in(strong_key):
    """Or the seal and the release would each work the sum out, and meet the same noise."""

    def release(key, value):
        noisy = Partial(lambda draws: add_noise(draws[0], (jnp.abs(value),)))
        return with_draws(noisy, key, Sums(1.0, 1.0, 1), (1, 100), value.dtype)

    key, value = jax.device_put((strong_key(), np.ones(100, np.float32)), jax.devices("cpu")[0])
    compiled = jax.jit(release).lower(key, value).compile().as_text()
    assert compiled.count(" abs(") == 1


def test_noise_that_is_too_wide_is_refused(strong_key):
    values, sums = np.ones((1, 100), np.float32), Sums(1e15, 1.0, 1)
    with pytest.raises(InputError, match="epsilon is too small"):
        noised(strong_key(), values, sums)
    assert np.isnan(jax.jit(noised)(strong_key(), values, sums)).all()


def test_a_key_serves_one_release(strong_key, monkeypatch):
    monkeypatch.setattr(secure_keys, "_process_secret", str)  # of the process's id
    key, values, sums = strong_key(), np.zeros((1, 3000), np.float32), Sums(1.0, 1.0, 1)
    first = noised(key, values, sums)
    np.testing.assert_array_equal(noised(key, values, sums), first)
    for again in [(values + 0.01, sums), (values, sums._replace(std=2.0))]:
        with pytest.raises(InputError, match="already noised"):
            noised(key, *again)
    assert np.isnan(jax.jit(noised)(key, values + 0.01, sums)).all()

    monkeypatch.setattr(secure_keys, "_claims", {})  # as in another process, or a fork
    monkeypatch.setattr(os, "getpid", lambda: 0)
    assert abs(np.corrcoef(noised(key, values, sums), first)[0, 1]) < 0.07
