"""Clipped sums of gradients, against each record's whole gradient in float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from dpjax.privacy import gradient_factors
from dpjax.privacy.gradient_clipping import _queue_sample, clipped_sum, plan_blocks
from dpjax.privacy.gradient_factors import factor_gradient
from dpjax.privacy.step_draws import ORDER_WORDS

pytestmark = pytest.mark.usefixtures("float32_products")

N = 24


@pytest.fixture(autouse=True)
def _factor_small_gradients_too(monkeypatch):
    monkeypatch.setattr(gradient_factors, "_LEAST_ENTRIES", 0)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


class Summer:
    """Sums any sample of records that are shaped like `record`, in clips."""

    def __init__(self, loss, params, record, batch_size=8, **changes):
        gradient = factor_gradient(loss, params, record, jnp.float32)
        self.blocks = plan_blocks(gradient, batch_size)._replace(**changes)
        factors = jax.eval_shape(gradient.compute, params, record)
        self.kinds = [type(each).__name__ for each in factors]

        def add(data, *more):
            def factors_of(position):
                return gradient.compute(params, jax.tree.map(lambda x: x[position], data))

            return clipped_sum(jax.tree_util.Partial(factors_of), self.blocks, *more)

        self.add = jax.jit(add)

    def __call__(self, data, clip, sampled, seed=0):
        shape = ORDER_WORDS, self.blocks.shuffled
        order = np.random.default_rng(seed).integers(2**32, size=shape, dtype=np.uint32)
        high, low = np.asarray(self.add(data, np.float32(clip), sampled, order), float)
        return (high * 2**24 + low) / self.blocks.steps_in_clip


def whole_gradients(loss, params, data):
    with jax.enable_x64():
        params, data = jax.tree.map(
            lambda x: x.astype(float) if x.dtype.kind == "f" else x, (params, data)
        )
        each = jax.vmap(lambda record: ravel_pytree(jax.grad(loss)(params, record))[0])
        return np.asarray(jax.jit(each)(data))


def only(position, size=N):
    return np.arange(size) == position


def dense(p, x):
    return jnp.sum(jnp.tanh(jnp.tanh(x @ p[0] + p[1]) @ p[2].T) ** 2)


def tied(table, tokens):
    logits = jnp.tanh(jnp.take(table, tokens[:-1], axis=0)) @ table.T
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[1:, None], 1).sum()


def heads(p, x):
    hidden = jnp.tanh(jnp.einsum("td,hdk->tkh", x, p[0]))
    return jnp.sum(jnp.sin(jnp.einsum("tkh,kdh->td", hidden, p[1]) @ p[2].reshape(16, 12)))


def lookups(p, tokens):
    wild = jnp.take(p[1], 3 * tokens - 4, axis=1, fill_value=0.5).T  # some are out of range
    clamped = jnp.take(p[2], 20 * tokens, axis=0, mode="clip")
    return jnp.sum(jnp.sin(p[0][tokens] * p[0][tokens[0]] + wild * clamped))


def unknown_uses(p, x):
    hidden = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, p[0])[0]
    hidden = jnp.tanh(hidden @ p[1] @ (2 * p[2]) @ p[3][::-1] @ p[4].T.reshape(16, 16))
    return jnp.sum(hidden**2) + jnp.sum(p[1] ** 2)


TOKENS = np.random.default_rng(0).integers(4, size=(N, 5))  # so every record repeats one
SQUARE = normal(16, 16) / 4
MODELS = {
    "dense": (dense, [SQUARE, normal(16), normal(8, 16)], normal(N, 16), "Product Whole Product"),
    "sequence": (
        dense,
        [SQUARE, normal(16), normal(8, 16)],
        normal(N, 3, 16) + 1,
        "Product Whole Product",
    ),
    "heads": (
        heads,
        [normal(3, 16, 4), normal(4, 16, 3), normal(6, 32)],
        normal(N, 2, 16) / 4,
        "Product Product Product",
    ),
    "used twice": (
        lambda w, x: jnp.sum(jnp.sin(jnp.tanh(x @ w) @ w.T @ w)),
        SQUARE,
        normal(N, 16),
        "Product",
    ),
    "lora": (
        lambda p, x: jnp.sum(jnp.sin(x @ SQUARE + x @ p[0].T @ p[1].T)),
        [normal(4, 16), normal(16, 4) / 4],
        normal(N, 2, 16),
        "Product Product",
    ),
    "tied embedding": (tied, normal(40, 16), TOKENS, "Product"),
    "long vocabulary": (tied, normal(4099, 8), TOKENS, "Product"),
    "repeated tokens": (
        lookups,
        [normal(40, 6), normal(6, 6), normal(30, 6)],
        TOKENS,
        "Rows Rows Rows",
    ),
    "convolution": (
        lambda p, x: jnp.sum(jnp.sin(jnp.convolve(jnp.convolve(x, p[0], "same"), p[0]) @ p[1])),
        [normal(3), normal(18, 8) / 4],
        normal(N, 16) / 4,
        "Whole Product",
    ),
    "unknown uses": (
        unknown_uses,
        [normal(2, 16, 16) / 4, SQUARE, SQUARE, SQUARE, SQUARE, normal(3)],
        normal(N, 16),
        "Whole Whole Whole Whole Product Whole",
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
@pytest.mark.guards
def test_the_sum_is_of_whole_gradients_clipped(name):
    loss, params, data, kinds = MODELS[name]
    add = Summer(loss, params, data[0])
    assert add.kinds == kinds.split()
    gradients = whole_gradients(loss, params, data)
    norms = np.linalg.norm(gradients, axis=1, keepdims=True)
    clip = np.median(norms)
    expected = gradients / np.maximum(norms / (1 - add.blocks.allowance), clip)
    alone = np.array([add(data, clip, only(i)) for i in range(N)])
    np.testing.assert_allclose(alone, expected, rtol=1e-3, atol=1e-4)
    assert 0.989 < np.linalg.norm(alone, axis=1).max() <= 1
    sampled = np.arange(N) % 5 > 0
    np.testing.assert_allclose(add(data, clip, sampled), alone[sampled].sum(0), atol=2e-5)


def bilinear(w, record):
    """Its gradient is leftᵀ·right, so a test chooses the factors."""
    left, right = record
    return jnp.sum((left @ w) * right)


@pytest.mark.parametrize("tokens", [1, 2])
def test_a_norm_is_an_upper_bound_despite_cancellation_and_underflow(tokens):
    left, right = normal(N, tokens, 16), normal(N, tokens, 16, seed=1)
    gaps = np.logspace(-7, 0, N, dtype=np.float32)[:, None]
    left[:, 1:], right[:, 1:] = left[:, :1], (gaps * right[:, -1] - right[:, 0])[:, None]
    # Every square of a factor's entries may underflow, though their product is large.
    sizes = [(1, 1), (1e4, 1e4), (1e-20, 1e18), (1e18, 1e-20), (1e-30, 1e30)]
    # Without the limit on the mass, which would hide a norm that is too small.
    add = Summer(bilinear, SQUARE, (left[0], right[0]), most_mass=1e4)
    for (a, b), clip in itertools.product(sizes, [1e-6, 1e-3]):
        data = left * np.float32(a), right * np.float32(b)
        gradients = whole_gradients(bilinear, SQUARE, data)
        for i in range(N):
            found = add(data, clip, only(i))
            assert np.linalg.norm(found) <= 1
            assert found @ gradients[i] >= 0


def test_a_wide_layer_hides_no_norm_in_products_that_underflow():
    """Each product of two inputs is zero in float32, and the bias takes all of the clip."""

    def loss(p, record):
        return bilinear(p[0], record[:2]) + p[1] * record[2]

    params, one = (np.zeros((2**17, 8), np.float32), np.float32(0)), np.ones(1, bool)
    left, right = np.full((1, 2, 2**17), 1e-19, np.float32), np.full((1, 2, 8), 1e17, np.float32)
    add = Summer(loss, params, (left[0], right[0], np.float32(0)), batch_size=1)
    assert add.kinds == ["Product", "Whole"]
    for bias in np.logspace(0, 4, 9, dtype=np.float32):
        assert np.linalg.norm(add((left, right, bias[None]), 1, one)) <= 1


def test_records_that_cancel_cannot_round_past_the_allowance():
    """Each has huge tokens that nearly cancel, and whose rounding would swamp the others."""
    left, right = normal(N, 2, 16), normal(N, 2, 16, seed=1)
    left[:, 1], right[:, 1] = left[:, 0], -right[:, 0] * (1 + 1e-6)
    data = 1e3 * left, 1e3 * right
    add, everyone = Summer(bilinear, SQUARE, (left[0], right[0])), np.ones(N, bool)
    gradients = whole_gradients(bilinear, SQUARE, data)
    masses = np.prod(np.linalg.norm(np.asarray(data, float), axis=-1), axis=0).sum(1)
    expected = add.blocks.most_mass * (gradients / masses[:, None]).sum(0)
    groups = -(-N // add.blocks.group)
    for seed in range(3):
        error = np.linalg.norm(add(data, 1, everyone, seed) - expected)
        assert error <= groups * add.blocks.allowance / 4


@pytest.mark.parametrize("name", ["sequence", "tied embedding", "repeated tokens"])
def test_a_record_that_is_not_finite_adds_nothing_and_spoils_nothing(name):
    loss, params, data, _ = MODELS[name]
    weights = np.ones(N, np.float32)
    weights[:4] = np.nan, np.inf, 1e30, 0  # padding reads the first record too
    add = Summer(lambda p, record: record[1] * loss(p, record[0]), params, (data[0], weights[0]))
    good = np.arange(N) >= 4
    expected = add((data, np.ones_like(weights)), 1, good)
    assert np.linalg.norm(expected) > 1
    for sampled in (good, np.ones(N, bool)):
        np.testing.assert_allclose(add((data, weights), 1, sampled), expected, atol=1e-5)


def test_a_nan_in_one_factor_does_not_spread_through_the_other():
    left, right = normal(N, 1, 16), normal(N, 1, 16, seed=1)
    left[0, 0, 0], right[0], left[1], right[1, 0, 0] = np.nan, 0, 0, np.inf
    add = Summer(bilinear, SQUARE, (left[0], right[0]))
    expected = whole_gradients(bilinear, SQUARE, (left[2:], right[2:])).sum(0) / 100
    np.testing.assert_allclose(add((left, right), 100, np.ones(N, bool)), expected, atol=1e-5)


def test_records_past_the_planned_number_are_added_one_to_a_group():
    """So the bound on rounding holds for a sample of any size, and no record is left out."""
    loss, params, _, _ = MODELS["dense"]
    data, add = normal(100, 16), Summer(loss, params, normal(16), batch_size=2)
    first = np.arange(100) < add.blocks.shuffled
    assert 0 < first.sum() < 50
    rest = sum(add(data, 1, only(i, 100)) for i in np.flatnonzero(~first))
    np.testing.assert_array_equal(add(data, 1, np.ones(100, bool)), add(data, 1, first) + rest)


def test_the_norm_is_taken_in_a_branch_under_vmap_too():
    """Without it, a CPU may compute a gradient once for its norm and again for the sum."""
    loss, params, data, _ = MODELS["dense"]
    add = Summer(loss, params, data[0], devices=1)
    order = np.zeros((ORDER_WORDS, add.blocks.shuffled), np.uint32)
    many = jax.vmap(jax.vmap(lambda sampled: add.add(data, 1.0, sampled, order)))
    assert " cond[" in str(jax.make_jaxpr(many)(np.ones((2, 2, N), bool)))


def test_the_shuffle_is_uniform():
    order = jax.random.bits(jax.random.key(0), (6000, ORDER_WORDS, 5), jnp.uint32)
    sampled = jnp.array([False, True, True, False, True, False])
    queues, counts = jax.jit(jax.vmap(_queue_sample, (None, 0)))(sampled, order)
    found, times = np.unique(queues[:, :3], axis=0, return_counts=True)
    assert found.tolist() == list(map(list, itertools.permutations([1, 2, 4])))
    np.testing.assert_allclose(times, 1000, atol=120)
    assert (counts == 3).all()


@pytest.mark.parametrize("devices", [1, 2])
def test_a_record_gives_the_same_bits_in_any_place_and_on_any_device(devices):
    if jax.local_device_count() < devices:
        pytest.skip("the default backend has one device")

    def loss(p, x):
        return jnp.sum(jax.nn.softmax(jnp.tanh(x @ p[0]) @ p[1]) * x[:, :7])

    params, data = [normal(19, 13), normal(13, 7)], normal(N, 11, 19)
    one = Summer(loss, params, data[0], size=8, group=8, devices=1)
    add = one if devices == 1 else Summer(loss, params, data[0], size=8, group=8, devices=devices)
    assert one.kinds == ["Whole", "Whole"]
    expected = sum(one(data, 0.5, only(i)) for i in range(N))
    np.testing.assert_array_equal(add(data[::-1], 0.5, np.ones(N, bool)), expected)


@pytest.mark.parametrize("scaled", [False, True], ids=["factored", "whole"])
def test_memory_does_not_grow_with_the_batch_times_the_parameters(scaled):
    def loss(w, x):
        return jnp.sum(jnp.tanh(x @ (jnp.sin(w) if scaled else w)))

    batch = 2048 if jax.default_backend() == "cpu" else 2**17  # a GPU's blocks hold up to 1,024
    weights, data = jnp.zeros((512, 512)), jax.ShapeDtypeStruct((batch, 512), jnp.float32)
    add = Summer(loss, weights, np.zeros(512, np.float32), batch_size=batch, devices=1)
    order = np.zeros((ORDER_WORDS, add.blocks.shuffled), np.uint32)
    compiled = add.add.lower(data, 1.0, np.ones(batch, bool), order).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < batch * weights.nbytes / 16
