import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from dpjax import InputError, noisyhead
from dpjax.noisyhead.normals import normal_pair
from dpjax.noisyhead.synthetic import sample_clipped
from dpjax.privacy import seeded_key


def test_normal_pairs_are_independent_normals():
    a, b = (np.asarray(x, float) for x in normal_pair(jnp.array([1, 2], jnp.uint32), (300_000,)))
    for draws in (a, b, (a + b) / 2**0.5, (a[1:] - b[:-1]) / 2**0.5):
        assert scipy.stats.kstest(draws, "norm").pvalue > 1e-3


def test_the_quicker_hash_of_a_cpu_is_jaxs_own():
    seed, shape = jnp.array([2**32 - 1, 7], jnp.uint32), (3, 41)
    quicker = jax.jit(normal_pair, static_argnums=1)(seed, shape, True)
    np.testing.assert_allclose(quicker, normal_pair(seed, shape), atol=1e-5)


def test_prompts_follow_the_model():
    prompts = noisyhead.sample_prompts(seeded_key(0), 12_000, 7, 3)
    x, y = np.asarray(prompts.x, float), np.asarray(prompts.y, float)
    np.testing.assert_allclose(np.linalg.norm(x, axis=-1), 1, rtol=1e-5)
    # A coordinate on the sphere in three dimensions is uniform.
    assert scipy.stats.kstest(x[..., 0].ravel(), "uniform", (-1, 2)).pvalue > 1e-3
    w = (np.linalg.pinv(x) @ y[..., None])[..., 0]
    assert scipy.stats.kstest(w.ravel(), "norm").pvalue > 1e-3
    assert len(np.unique(w, axis=0)) == len(w)
    np.testing.assert_allclose(np.sum(w * prompts.query, axis=1), prompts.target, atol=1e-4)


@pytest.mark.parametrize(("L", "D", "tau"), [(9, 5, 0.0), (4, 12, 1.5)])
def test_feature_norm_has_its_closed_form(L, D, tau):
    features = noisyhead.sample_features(seeded_key(0), 100_000, L, D, tau)
    expected = (1 - 1 / L) / D + (1 + tau**2) / L
    assert np.mean(np.sum(features.context**2, axis=1)) == pytest.approx(expected, rel=0.015)
    assert np.mean(features.target**2) == pytest.approx(1 + tau**2, rel=0.015)


@pytest.mark.parametrize("shape", [(1, 1, 1), (700, 5, 50)])
def test_fast_path_draws_the_same_prompts(shape):
    prompts = noisyhead.sample_prompts(seeded_key(3), *shape, 0.5)
    features = sample_clipped(seeded_key(3), *shape, 0.5, (np.inf, 0.7))
    for fast, bound in zip(features, (np.inf, 0.7), strict=True):
        expected = np.mean(np.clip(prompts.y, -bound, bound)[..., None] * prompts.x, axis=1)
        np.testing.assert_allclose(fast.context, expected, atol=1e-5)
        np.testing.assert_allclose(fast.target, prompts.target, atol=1e-5)


def test_masked_examples_count_for_nothing():
    x, y = np.ones((2, 3, 1)), np.array([[2, 4, np.nan], [np.nan, 1, 1]])
    mask = np.array([[1, 1, 0], [0, 0, 0]])
    features = noisyhead.featurize(noisyhead.Prompts(x, y, np.ones((2, 1)), mask=mask))
    assert features.context.tolist() == [[3], [0]]


def test_mismatched_shapes_are_named():
    with pytest.raises(InputError, match=r"y must have shape \(2, 3\)"):
        noisyhead.featurize(noisyhead.Prompts(np.ones((2, 3, 1)), np.ones((2, 4)), np.ones((2, 1))))
