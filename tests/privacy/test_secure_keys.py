"""Fresh keys: their generator, their noise, and their refusal to be used twice."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from dpjax import InputError, privacy
from dpjax.privacy import add_gaussian_noise, add_laplace_noise, seeded_key

ADD = pytest.mark.parametrize("add", [add_gaussian_noise, add_laplace_noise])


def test_it_is_a_jax_key(strong_key):
    key = strong_key()
    keys = [*jax.random.split(key, 3), *(jax.random.fold_in(key, i) for i in range(3)), key]
    draws = np.array([jax.random.normal(each, (5000,)) for each in keys])
    assert scipy.stats.kstest(draws.ravel(), "norm").pvalue > 1e-3
    assert np.abs(np.corrcoef(draws) - np.eye(7)).max() < 0.06
    batched = jax.jit(jax.vmap(lambda key: jax.random.normal(key, (5000,))))(jnp.stack(keys))
    np.testing.assert_allclose(batched, draws, atol=1e-5)


def test_every_bit_of_the_key_counts(strong_key):
    words = np.asarray(jax.random.key_data(key := strong_key()))
    flips = np.packbits(np.eye(256, dtype=np.uint8), axis=1).view(np.uint32)
    keys = jax.random.wrap_key_data(words ^ flips, impl=jax.random.key_impl(key))
    assert len(np.unique(jax.vmap(jax.random.bits)(keys))) == 256


def test_a_key_sent_to_another_process_stays_strong(strong_key):
    key = strong_key()
    copy = pickle.loads(pickle.dumps(key))
    assert add_gaussian_noise(copy, 1.0, 1.0) == add_gaussian_noise(key, 1.0, 1.0)


@pytest.mark.parametrize(
    ("add", "law"),
    [(add_gaussian_noise, scipy.stats.norm), (add_laplace_noise, scipy.stats.laplace)],
)
def test_noise_has_its_law_with_jit_and_without(strong_key, add, law):
    key, value = strong_key(), {"a": jnp.full((20_000, 2), -2.5), "b": jnp.zeros((20_000, 2), int)}
    scale = jnp.array([3.0, 1e-3])
    noisy = add(key, value, scale)
    a, b = ((noisy[name] - value[name]).ravel() / jnp.tile(scale, 20_000) for name in "ab")
    assert min(scipy.stats.kstest(x, law.cdf).pvalue for x in (a, b)) > 1e-3
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.02
    jax.tree.map(np.testing.assert_array_equal, jax.jit(add)(key, value, scale), noisy)


def test_vmap_draws_what_each_key_draws_alone(strong_key):
    keys, values = jax.random.split(strong_key(), (2, 3)), jnp.arange(24.0).reshape(2, 3, 4)
    together = jax.vmap(jax.vmap(lambda key, x: add_gaussian_noise(key, x, 1.0)))(keys, values)
    np.testing.assert_array_equal(together[1, 2], add_gaussian_noise(keys[1, 2], values[1, 2], 1.0))


WAYS = {
    "eager": lambda f, xs: [f(x) for x in xs],
    "jit": lambda f, xs: [jax.jit(f)(x) for x in xs],
    "one jit": lambda f, xs: jax.jit(lambda xs: [f(x) for x in xs])(xs),
    "vmap": lambda f, xs: jax.vmap(f)(xs),
    "nested vmap": lambda f, xs: jax.vmap(jax.vmap(f))(xs[:, None]),
    "vmap of jit": lambda f, xs: jax.vmap(jax.jit(f))(xs),
    "lax.map": lambda f, xs: jax.lax.map(f, xs),
}
OWN = privacy.Mechanism(lambda key, x: x + jax.random.normal(key), None)
NOISES = {"ours": lambda key, x: add_gaussian_noise(key, x, 1.0), "a user's": OWN}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_one_key_noises_one_value(strong_key, way, noise, caplog):
    key, other = strong_key(), strong_key()
    first, second = np.ravel(way(lambda x: noise(key, x), jnp.ones(2)))
    assert first == second != 1
    try:
        found = np.ravel(way(lambda x: noise(other, x), jnp.arange(2.0)))
    except InputError as error:
        message = str(error)
    else:  # compiled code cannot raise
        assert np.isnan(found).sum() == 1
        message = caplog.text
    assert "already noised another value" in message


def test_a_mechanism_raises_what_its_compiled_kernel_refused(strong_key, caplog):
    """And no callback raises, which JAX would log."""
    built = privacy.Mechanism(
        jax.jit(NOISES["ours"]), privacy.Guarantee(1, 1e-5, "row"), noise="exact"
    )
    built(key := strong_key(), 0.0)
    with pytest.raises(InputError, match="already noised"):
        built(key, 1.0)
    assert not caplog.records
    assert np.isfinite(built(strong_key(), 1.0))


def test_one_key_has_one_scale_and_one_law(strong_key):
    add_gaussian_noise(key := strong_key(), 1.0, 1.0)
    for add, scale in [(add_gaussian_noise, 2.0), (add_laplace_noise, 1.0)]:
        with pytest.raises(InputError, match="already noised"):
            add(key, 1.0, scale)


@ADD
@pytest.mark.parametrize("value", [np.full(9, 1e9), np.int64(2**31), jnp.int32(2**30), -1e300])
def test_a_value_too_large_for_its_noise_is_refused(strong_key, add, value):
    for key in (strong_key(), seeded_key(0)):
        with pytest.raises(InputError, match="too large for float32"):
            add(key, value, 1.0)


@ADD
def test_under_jit_it_is_nan(strong_key, add, caplog):
    assert np.isnan(jax.jit(add)(seeded_key(0), 1e9, 1.0))
    assert np.isnan(jax.jit(add)(strong_key(), 1e9, 1.0))
    assert "too large for float32" in caplog.text


def test_float64_holds_the_noise_in_full(strong_key):
    with jax.enable_x64(True):
        for key in (strong_key, lambda: seeded_key(0)):
            for value in (np.full(4000, 1e9), jnp.full(4000, 2**30 + 64)):
                assert np.std(add_gaussian_noise(key(), value, 1.0)) == pytest.approx(1, rel=0.05)
            with pytest.raises(InputError, match="too large for float64"):
                add_gaussian_noise(key(), np.float64(1e20), 1.0)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_float64_is_not_rounded_before_its_noise(strong_key, wrap):
    """Or two values a hair apart, across a rounding step, would be a whole step apart."""
    value = np.full(40_000, 2.0**23 + 0.4)
    noisy = wrap(lambda key: add_gaussian_noise(key, value, 1.0))(strong_key())
    assert np.mean(np.asarray(noisy, float) - value) == pytest.approx(0, abs=0.03)


def test_two_kernels_with_one_guarantee_cannot_share_a_key(strong_key):
    doubled, key = privacy.Mechanism(lambda key, x: OWN.kernel(key, 2 * x), None), strong_key()
    OWN(key, 1.0)
    with pytest.raises(InputError, match="already noised"):
        doubled(key, 1.0)
    assert np.isnan(jax.jit(doubled)(key, 1.0))


def test_a_scale_that_would_round_to_zero_is_refused(strong_key):
    for key in (strong_key(), seeded_key(0)):
        with pytest.raises(InputError, match="std is too small"):
            add_gaussian_noise(key, 1e-50, 1e-50)


def test_float64_survives_a_callback_on_another_thread(strong_key):
    """JAX runs a costly program on a thread of its own, where `enable_x64` is not set."""

    def noisy(key, x):
        value = jax.lax.fori_loop(0, 3, lambda _, y: y @ jnp.eye(300), x)
        return add_gaussian_noise(key, value, 1.0), jax.random.normal(
            jax.random.split(key)[1], (3,)
        )

    with jax.enable_x64(True):
        drawn, normals = jax.jit(noisy)(strong_key(), jnp.full((300, 300), 1e9 + 7))
        assert (drawn.dtype, normals.dtype) == (np.float64, np.float64)
        assert (drawn.mean(), drawn.std()) == pytest.approx((1e9 + 7, 1), abs=0.02, rel=0)
