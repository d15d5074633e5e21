"""Each method computes what it says, against NumPy in float64."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dpjax import InputError, noisyhead
from dpjax.noisyhead.baselines import Weights, half_squared_error
from dpjax.privacy import seeded_key
from dpjax.privacy.family import options_for

NOISELESS = {"epsilon": math.inf, "delta": 1e-5}


@functools.cache
def prompts(D=3):
    return noisyhead.sample_prompts(seeded_key(0), 200, 8, D)


def flat_z(data, label_bound=np.inf):
    y = np.clip(np.asarray(data.y, float), -label_bound, label_bound)
    z = np.einsum("ni,nl,nlj->nij", data.query, y, data.x) / y.shape[1]
    return z.reshape(len(z), -1), np.clip(np.asarray(data.target, float), -label_bound, label_bound)


def numpy_ridge(data, lam):
    z, y = flat_z(data)
    return np.linalg.solve(len(z) * lam * np.eye(z.shape[1]) + z.T @ z, z.T @ y)


@pytest.mark.parametrize(
    ("method", "D", "options"),
    [
        ("ridge", 3, {}),
        ("ridge", 14, {}),
        ("noisyhead", 3, {"T": 5000, "residual_bound": 99}),
        ("noisyhead", 3, {"T": 5000, "radius": 15}),
        ("dpsgd", 3, {"T": 2000, "gradient_bound": 99}),
    ],
)
@pytest.mark.slow
@pytest.mark.guards
def test_without_noise_or_clipping_a_method_is_ridge(method, D, options):
    wide = {"lam": 0.01} | ({} if method == "ridge" else {"label_bound": 50, "feature_bound": 3})
    head = noisyhead.fit(seeded_key(0), prompts(D), method=method, **NOISELESS, **wide, **options)
    np.testing.assert_allclose(head.gamma.ravel(), numpy_ridge(prompts(D), 0.01), atol=2e-3)
    assert head.guarantee is None


def test_published_takes_the_papers_steps():
    C, G, R, eta, lam = 0.8, 0.3, 0.6, 0.2, 0.05
    options = {"label_bound": C, "feature_bound": G, "radius": R, "step_size": eta, "lam": lam}
    fit = functools.partial(noisyhead.fit, method="published", **NOISELESS, **options)
    gamma = np.asarray(fit(seeded_key(0), prompts(), T=1).gamma, float).ravel()
    z, y = flat_z(prompts(), C)
    z *= np.minimum(1, G / np.linalg.norm(z, axis=1, keepdims=True))
    for _ in range(149):
        gamma -= eta * (z.T @ (z @ gamma - y) / len(z) + 2 * lam * gamma)
        gamma *= min(1, R / np.linalg.norm(gamma))
    np.testing.assert_allclose(fit(seeded_key(0), prompts(), T=150).gamma.ravel(), gamma, atol=1e-5)


def test_published_has_the_authors_constants():
    shape = {"N": 1000, "L": 31, "delta": 1e-5}
    high = noisyhead.mechanism(
        "published", **shape, D=31, epsilon=0.8, lam=1000 / 31, step_factor=0.01
    )
    found = [high.settings[key] for key in ("label_bound", "feature_bound", "radius", "step_size")]
    assert found == pytest.approx([4.5479, 1.05467, 3.6417, 1.9312e-4], rel=1e-4)
    low = noisyhead.mechanism("published", **shape, D=5, epsilon=1)
    assert low.settings["T"] == 44
    assert low.guarantee.epsilon == pytest.approx(0.08, abs=0.005)


def test_published_admits_it_when_its_noise_is_too_little():
    mechanism = noisyhead.mechanism("published", N=99, L=9, D=2, epsilon=10, delta=1e-5, T=1)
    assert 10.39 < mechanism.guarantee.epsilon < 10.41


def test_a_head_is_linear_attention_with_zero_off_diagonal_blocks():
    data, gamma = prompts(), jnp.arange(9.0).reshape(3, 3)
    key_query, value = np.zeros((4, 4)), np.diag([0, 0, 0, 1])
    key_query[:3, :3] = gamma.T
    tokens = np.vstack([np.c_[data.x[0], data.y[0]], np.r_[data.query[0], 0]]).T
    attended = tokens + value @ tokens @ (tokens.T @ key_query @ tokens) / 8
    loss = half_squared_error(
        Weights(2 / 3**0.5, gamma - jnp.eye(3)), noisyhead.featurize(data).take(0)
    )
    assert loss == pytest.approx(float(attended[-1, -1] - data.target[0]) ** 2 / 2, rel=1e-4)
    answer = noisyhead.predict(noisyhead.Head(gamma), data)[0]
    assert answer == pytest.approx(attended[-1, -1], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", noisyhead.FAMILY.methods)
def test_jit_and_vmap_change_nothing(method):
    few = options_for(noisyhead.FAMILY.methods[method], {"T": 4})
    fit = functools.partial(noisyhead.fit, method=method, epsilon=1, delta=1e-5, **few)
    keys = jax.random.split(seeded_key(0), 2)
    heads = jax.jit(jax.vmap(fit, (0, None)))(keys, prompts())
    alone = fit(keys[1], prompts())
    for each, one in zip(*map(jax.tree.leaves, (heads, alone)), strict=True):
        np.testing.assert_allclose(each[1], one, rtol=1e-3, atol=1e-4)
    assert heads.guarantee == alone.guarantee
    assert (alone.guarantee is None) == (method in ("ridge", "least_squares", "zero"))


@pytest.mark.parametrize("method", ["noisyhead", "dpsgd", "published"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_works_with_x64_on(method, dtype):
    data = jax.tree.map(lambda leaf: np.asarray(leaf, dtype), prompts())
    with jax.enable_x64(True):
        fit = functools.partial(noisyhead.fit, method=method, epsilon=1, delta=1e-5)
        assert jax.eval_shape(fit, seeded_key(0), data).gamma.dtype == dtype


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "shrink"}, "did you mean 'shrunk'"),
        ({"method": "noisyhead", "lamb": 1}, "did you mean 'lam'"),
        ({"method": "noisyhead", "lam": math.nan}, "lam must be above 0"),
        ({"method": "dpsgd", "T": 2.5}, "T must be a whole number"),
        ({"lam": 1}, "shrunk has no option lam; .* noisyhead, dpsgd"),
        ({"adjacency": "replace-one"}, "shrunk has no option adjacency"),
        ({"method": "published", "lam": 1e-9}, "give T"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        noisyhead.fit(seeded_key(0), prompts(), epsilon=1, delta=1e-5, **options)


def test_training_needs_targets():
    with pytest.raises(InputError, match="need a target"):
        noisyhead.fit(
            seeded_key(0), dataclasses.replace(prompts(), target=None), epsilon=1, delta=0.1
        )
