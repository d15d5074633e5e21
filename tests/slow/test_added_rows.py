"""More rows, or more padding, must round no row differently. It takes optimised code to show."""

import math

import jax
import numpy as np
import pytest
from flax import nnx

from dpjax import InputError, attention, noisyhead, privacy
from dpjax.attention import blocks, layer
from dpjax.generation import rules
from dpjax.noisyhead.prompts import featurize, gram_matrices
from dpjax.privacy.arrays import norm_margin

pytestmark = pytest.mark.slow
KEY = privacy.seeded_key(0)


@pytest.mark.parametrize("N", [100, blocks.BLOCK, blocks.rows_per_pass(32, 2)])
def test_under_add_remove_a_blank_row_changes_how_no_other_is_rounded(N):
    """Each key lies where its bytes round either way. With its opposite, the mean is zero."""
    D, rng = 32, np.random.default_rng(0)
    radius = norm_margin(D, "f") * math.sqrt((blocks.RIGHT_RADIUS - 1) ** 2 - D / 12)
    halves = (rng.integers(-15, 15, (N // 2, D - 1)) + 0.5) / radius
    keys = np.c_[halves, np.sqrt(1 - np.sum(halves**2, 1))] * rng.uniform(0.3, 1, (N // 2, 1))
    keys, labels = np.float32([*keys, *-keys, keys[0]]), np.arange(N + 1) * 2 // (N + 1)
    options = {"method": "centroids", "adjacency": "add_remove", "epsilon": math.inf, "delta": 1e-5}
    shorter, longer = (
        attention.release(
            KEY, keys[:n], labels[:n], mask=np.arange(n) < N, labels=range(2), **options
        ).K
        for n in (N, N + 1)
    )
    np.testing.assert_array_equal(shorter, longer)


def test_a_longer_context_changes_no_key_of_the_layer(monkeypatch):
    monkeypatch.setattr(layer, "release", lambda key, K, V, **_: (K, V))
    bounds = {"key_norm": 1, "value_norm": 1, "query_norm": 1}
    attending = layer.PrivateCrossAttention(1, 768, 32, **bounds, rngs=nnx.Rngs(0))
    context = np.random.default_rng(0).standard_normal((1, 51, 768), np.float32)
    shorter, longer = (
        np.array(attending.release(KEY, context[:, :n], epsilon=1, delta=1e-5)) for n in (50, 51)
    )
    np.testing.assert_array_equal(shorter, longer[:, :, :50])
    np.testing.assert_allclose(longer[0], attending.key(context), atol=1e-2)


def test_a_second_voter_changes_no_step_of_the_firsts_ballot():
    """The first one's probabilities lie on the steps, and the second casts no ballot."""
    total = jax.jit(lambda z, heat: rules._total(lambda x: jax.nn.softmax(x / heat), z))
    rng, logits = np.random.default_rng(0), np.full((2, 1000), np.nan, np.float32)
    for size in [300, 600, 900] * 30:
        logits[0] = -30
        logits[0, :size] = 0.7 * np.log(1 + rng.multinomial(1024 - size, np.ones(size) / size))
        np.testing.assert_array_equal(total(logits[:1], 0.7), total(logits, 0.7))


def padded_prompts(L):
    x = np.random.default_rng(0).standard_normal((64, 20, 2), np.float32)
    more, mask = np.pad(x, [(0, 0), (0, L - 20), (0, 0)]), np.tile(np.arange(L) < 20, (64, 1))
    return noisyhead.Prompts(more, more.prod(-1), x[:, 0], x[:, 0, 0].tolist(), mask)


def test_more_padding_changes_no_bit_of_a_prompts_features():
    both = jax.jit(lambda prompts: (featurize(prompts).context, gram_matrices(prompts)))
    short = padded_prompts(20)
    for L in (33, 5000):
        jax.tree.map(np.testing.assert_array_equal, both(short), both(padded_prompts(L)))
    expected = np.einsum("nl,nld->nd", short.y, short.x) / 20
    np.testing.assert_allclose(both(short)[0], expected, atol=1e-5)


@pytest.mark.parametrize("options", [{"attention": "softmax"}, {"adjacency": "add_remove"}])
def test_a_transformer_sees_only_the_public_length(options):
    sizes = {"N": 64, "D": 2, "T": 3, "layers": 1, "epsilon": math.inf, "delta": 1e-5}
    train = noisyhead.mechanism("transformer", L=100, **sizes, **options)
    shorter, longer = (jax.tree.leaves(train(KEY, padded_prompts(L))) for L in (20, 100))
    jax.tree.map(np.testing.assert_array_equal, shorter, longer)
    with pytest.raises(InputError, match="need a public L"):
        noisyhead.mechanism("transformer", L=None, **sizes, **options)(KEY, padded_prompts(20))
