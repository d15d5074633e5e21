import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from dpjax import InputError
from dpjax.attention.layer import PrivateCrossAttention
from dpjax.privacy import seeded_key

RNG = np.random.default_rng(0)
INPUTS, CONTEXT = (
    np.float32(RNG.normal(size=(2, 5, 6)) / 4),
    np.float32(RNG.normal(size=(2, 7, 3)) / 4),
)
MASK = np.arange(7) < np.array([[7], [4]])


@pytest.fixture
def layer():
    norms = {"key_norm": 1.5, "value_norm": 2, "query_norm": 1.5}
    return PrivateCrossAttention(2, 6, 4, 3, **norms, rngs=nnx.Rngs(0))


def test_without_noise_it_is_flaxs_attention(layer):
    flax = nnx.MultiHeadAttention(2, 6, 4, in_kv_features=3, decode=False, rngs=nnx.Rngs(1))
    nnx.update(flax, nnx.state(layer))
    padded = np.where(MASK[..., None], CONTEXT, np.nan)
    release = layer.release(
        seeded_key(0), padded, epsilon=math.inf, delta=1e-5, mask=MASK[:, None, None]
    )
    np.testing.assert_allclose(
        layer(INPUTS, release), flax(INPUTS, CONTEXT, mask=MASK[:, None, None]), atol=1e-4
    )


def test_gradients_reach_the_queries_and_not_the_context(layer):
    def loss(layer, inputs):
        release = layer.release(seeded_key(0), CONTEXT, epsilon=1e5, delta=1e-5, mask=MASK)
        return jnp.sum(layer(inputs, release) ** 2)

    weights, inputs = nnx.jit(nnx.grad(loss, argnums=(0, 1)))(layer, INPUTS)
    assert weights.query.kernel[...].any()
    assert not any(leaf.any() for leaf in jax.tree.leaves((weights.key, weights.value)))
    step = np.float32(RNG.normal(size=INPUTS.shape)) * 1e-2
    change = (loss(layer, INPUTS + step) - loss(layer, INPUTS - step)) / 2
    assert np.sum(inputs * step) == pytest.approx(float(change), rel=0.02)


def test_a_release_serves_only_its_own_batch(layer):
    release = layer.release(seeded_key(0), CONTEXT, epsilon=1, delta=1e-5)
    assert release.guarantee.epsilon <= 1
    with pytest.raises(InputError, match=r"\(2, length, 2, 2\)"):
        layer(INPUTS[:1], release)
