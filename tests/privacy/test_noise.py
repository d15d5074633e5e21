import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from dpjax import InputError
from dpjax.privacy import add_gaussian_noise, add_laplace_noise, fresh_key, noise, seeded_key

SAMPLERS = [
    (noise.exponential, scipy.stats.expon),
    (noise.standard_normal, scipy.stats.norm),
    (noise.standard_laplace, scipy.stats.laplace),
]


@pytest.mark.parametrize(("sample", "law"), SAMPLERS)
@pytest.mark.parametrize("tail_bits", [1, 16])
@pytest.mark.slow
@pytest.mark.guards
def test_law_and_tail(sample, law, tail_bits):
    """With one tail bit a single draw stops at ln 2, so the whole tail comes from redrawing."""
    size = 400_000
    draws = np.asarray(sample(seeded_key(0), (size,), jnp.float32, tail_bits), float)
    assert scipy.stats.kstest(draws, law.cdf).pvalue > 1e-3
    assert scipy.stats.binomtest(int(np.sum(draws > law.isf(2e-4))), size, 2e-4).pvalue > 1e-3


def test_tail_goes_past_the_stock_normals_limit(monkeypatch):
    """Every draw lands in the tail nine times in ten, which no bounded sampler could show."""

    def mostly_zero(key, shape, dtype):
        return jnp.where(jax.random.uniform(key, shape) < 0.9, 0, 1).astype(dtype) << 31

    monkeypatch.setattr(jax.random, "bits", mostly_zero)
    assert noise.standard_normal(seeded_key(0), (997,), jnp.float32).max() > 20


@pytest.mark.parametrize(("add", "std"), [(add_gaussian_noise, 3), (add_laplace_noise, 3 * 2**0.5)])
def test_every_leaf_gets_noise_of_its_own(add, std):
    with jax.debug_key_reuse(True):
        noisy = add(seeded_key(1), {"a": jnp.ones(50_000), "b": jnp.ones(50_000)}, 3.0)
    assert np.std(noisy["a"]) == pytest.approx(std, rel=0.02)
    assert np.mean(noisy["b"]) == pytest.approx(1, abs=0.06)
    assert abs(np.corrcoef(noisy["a"], noisy["b"])[0, 1]) < 0.02


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int32, bool])
def test_noise_is_float32_whatever_the_data(dtype):
    noisy = add_gaussian_noise(seeded_key(0), jnp.ones(4, dtype), 1e-3)
    np.testing.assert_array_equal(noisy, add_gaussian_noise(seeded_key(0), jnp.ones(4), 1e-3))
    assert noisy.dtype == jnp.float32


def test_float64_data_gets_float64_noise():
    with jax.enable_x64(True):
        draws = np.asarray(add_gaussian_noise(seeded_key(0), jnp.zeros(50_000), 1.0))
    assert len(np.unique(draws)) > 49_900  # float32's grid has fewer values in all
    assert scipy.stats.kstest(draws, "norm").pvalue > 1e-3


def test_vmap_draws_what_each_key_draws_alone():
    keys = jax.random.split(seeded_key(0), 5)

    def draw(key):
        return noise.exponential(key, (3,), jnp.float32, 1)

    np.testing.assert_allclose(jax.vmap(draw)(keys), [draw(key) for key in keys], rtol=1e-6)


def test_fresh_keys_vary_in_all_256_bits():
    words = np.stack([jax.random.key_data(fresh_key()) for _ in range(64)])
    bits = np.unpackbits(words.view(np.uint8), axis=1)
    assert bits.shape[1] == 256
    assert (bits.min(0) != bits.max(0)).all()


def test_fresh_key_cannot_be_compiled_in():
    with pytest.raises(InputError, match="under jit"):
        jax.jit(lambda x: add_gaussian_noise(fresh_key(), x, 1.0))(1.0)


def test_seeds_keep_their_upper_bits():
    assert seeded_key(5) == jax.random.key(5)
    assert seeded_key(5 + 2**32) != seeded_key(5)
    with pytest.raises(InputError, match="seed"):
        seeded_key(-1)


@pytest.mark.parametrize("add", [add_gaussian_noise, add_laplace_noise])
def test_last_bits_do_not_tell_zero_from_one(add):
    for value in (0.0, 1.0, 0.3):
        noisy = np.float64(add(seeded_key(0), jnp.full(10_000, value), 7.0))
        assert not (noisy * 2**10 % 1).any()
        assert (noisy * 2**9 % 1).any()
