"""Exact sums, and the noisy sum of clipped records."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from dpjax import InputError, privacy
from dpjax.privacy import exact_sum

KEY = privacy.seeded_key(0)


def added(parts):
    return sum(np.asarray(part, float) for part in parts)


@pytest.mark.parametrize("N", [0, 1, 129, 128**2 + 1])
def test_whole_numbers_add_up_as_they_do_in_64_bits(N):
    most = 2**24 - 1
    terms = np.random.default_rng(0).integers(
        [-most, most, -most], [most, most + 1, 1 - most], (N, 3)
    )
    total = jax.jit(exact_sum.exact_sum)(terms.astype(np.int32))
    np.testing.assert_array_equal(added(exact_sum.as_floats(total)), terms.sum(0))


def test_any_int32_joins_a_total_that_is_too_long_for_two_floats():
    terms, high = np.int32([2**31 - 1, -(2**31), -1]), np.int32([2**28 + 1, -(2**28) - 1, 0])
    total = exact_sum.add(exact_sum.Total(high, np.int32([2**23 - 1, -(2**23), 0])), terms)
    expected = high.astype(int) * 2**24 + [2**23 - 1, -(2**23), 0] + terms
    np.testing.assert_array_equal(added(exact_sum.as_floats(total)), expected)


@pytest.fixture
def before_noise(strong_key, monkeypatch):
    """The sum that the exact sampler is given, in units of its noise, which is 1."""
    seen, add = [], privacy.discrete_noise.add
    monkeypatch.setattr(
        privacy.discrete_noise, "add", lambda *x: seen.append(x[2] / x[3]) or add(*x)
    )

    def total(records, bound):
        privacy.noisy_sum(strong_key(), records, bound=bound, std=1.0)
        return seen[-1][0]

    return total


def test_one_record_moves_it_by_the_sensitivity_where_a_float32_sum_moves_more(before_noise):
    """Past 2²² a float32 holds only halves, so a move of 2.2 rounds to 2 or 2.5."""
    bound, rows = 1.1, np.ones(2**22 + 2**20, np.float32)
    naive = jax.jit(lambda rows: privacy.clip_value(rows, bound).sum())
    in_floats, exactly = [], []
    for other in (0, 0.25):
        rows[1] = other
        a, b = (np.r_[np.float32(end), rows[1:]] for end in (bound, -bound))
        in_floats.append(float(naive(a)) - float(naive(b)))
        exactly.append((before_noise(a, bound) - before_noise(b, bound)).item())
    assert max(in_floats) >= 2.5
    assert all(2 * bound - 1e-5 < moved <= 2 * bound for moved in exactly)


@pytest.mark.parametrize("bound", [1e-20, 0.1, 1.0, 3e20])
def test_no_record_adds_more_than_the_bound(before_noise, bound):
    others = np.random.default_rng(0).normal(0, bound, (200, 2)).astype(np.float32)
    entries = [0, 1e-44, 0.6 * bound, -0.8 * bound, bound, -3.4e38, np.inf, np.nan]
    without = before_noise(others, bound)
    for record in itertools.product(entries, repeat=2):
        term = before_noise(np.insert(others, 77, record, axis=0), bound) - without
        norm = np.linalg.norm(record)
        expected = np.multiply(record, bound / max(norm, bound)) if np.isfinite(norm) else [0, 0]
        assert np.linalg.norm(term) <= bound
        np.testing.assert_allclose(term, expected, atol=2e-6 * bound)


def test_a_pytree_is_clipped_as_one_record():
    records = {
        "a": np.float32([[[3.0]], [[0.3]]]),
        "b": (np.array([4, 0]), np.array([False, False])),
    }
    total = privacy.noisy_sum(KEY, records, bound=1, std=0)
    assert (total["a"].shape, total["b"][0].shape) == ((1, 1), ())
    assert [x.item() for x in jax.tree.leaves(total)] == pytest.approx([0.9, 0.8, 0], abs=1e-5)
    assert privacy.noisy_sum(KEY, [0.5, 7], bound=1, std=0) == pytest.approx(1.5, abs=1e-5)
    assert privacy.noisy_sum(KEY, np.zeros((0, 2)), bound=1, std=0).tolist() == [0, 0]


@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_its_noise_has_its_law_under_jit_and_vmap(strong_key, x64):
    def total(key):
        return privacy.noisy_sum(key, np.full((300, 2), [-0.25, 0.5]), bound=3.0, std=7.0)

    with jax.enable_x64(x64):
        for key in (strong_key(), KEY):
            keys = jax.random.split(key, 2000)
            draws = jax.jit(jax.vmap(total))(keys)
            assert draws.dtype == (np.float64 if x64 else np.float32)
            noise = (np.asarray(draws) - [-75, 150]).ravel() / 7
            assert scipy.stats.kstest(noise, "norm").pvalue > 1e-3
            np.testing.assert_allclose(total(keys[5]), draws[5], atol=0.01)


def test_no_gradient_reads_the_records():
    def total(rows, bound):
        return privacy.noisy_sum(KEY, rows, bound=bound, std=1.0)

    rows, bound = jax.grad(total, (0, 1))(jnp.array([0.5, 4.0]), 1.0)
    assert (rows.tolist(), bound) == ([0, 0], 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"records": (np.ones(3), np.ones(4))}, "one row for each record"),
        ({"records": 1.0}, "one row for each record"),
        ({"records": {}}, "one row for each record"),
        ({"records": [np.ones(3), np.ones(3)]}, "stack the records"),
        ({"records": ["a"]}, "array of numbers"),
        ({"bound": 0}, "bound must be from"),
        ({"bound": np.ones(3)}, "bound must be one number"),
        ({"std": np.nan}, "std must be from"),
        ({"key": 0}, "key must be one JAX key"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        privacy.noisy_sum(**{"key": KEY, "records": np.ones(3), "bound": 1, "std": 1} | change)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_grids_step_is_the_power_of_two_that_numpy_gives(dtype):
    powers = dtype(2) ** np.arange(-100, 100, dtype=dtype)
    sizes = np.concatenate([powers, np.nextafter(powers, dtype(0)), powers * dtype(1.3)])
    with jax.enable_x64():
        steps = jax.jit(exact_sum.grid_step, static_argnums=1)(sizes, 23)
    np.testing.assert_array_equal(steps, np.ldexp(1.0, np.frexp(sizes)[1] - 23))


@pytest.mark.parametrize(("N", "more", "width"), [(2048, 8191, 100), (512, 2047, 1000)])
def test_rows_of_zeros_change_how_no_other_row_is_rounded(N, more, width):
    rows = np.random.default_rng(0).standard_normal((N, width), np.float32)
    shorter, longer = (
        privacy.noisy_sum(KEY, np.pad(rows, ((n - N, 0), (0, 0))), bound=1.0, std=0.0)
        for n in (N, more)
    )
    np.testing.assert_array_equal(shorter, longer)
