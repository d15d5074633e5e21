"""Transformers and users' Flax models: their layers, their training and their files."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_refused, visits

from dpjax import InputError, noisyhead
from dpjax.audit import check_method
from dpjax.noisyhead.problem import canary_neighbours
from dpjax.noisyhead.transformer import squared_error, training_rows
from dpjax.privacy import fresh_key, seeded_key
from dpjax.privacy.dpsgd import Plan

BUDGET = {"epsilon": 4, "delta": 1e-5}
PROMPTS = noisyhead.sample_prompts(seeded_key(0), 1000, 6, 2)


def token_by_token(P, Q, x, y, query, softmax):
    z = jnp.column_stack([jnp.vstack([x, query]), jnp.append(y, 0)])
    for values, keys in zip(P, Q, strict=True):
        scores = jnp.einsum("ei,hij,tj->hte", z[:-1], keys, z)
        weights = jax.nn.softmax(scores) if softmax else scores / len(y)
        z += jnp.einsum("hij,hte,ej->ti", values, weights, z[:-1])
    return -z[-1, -1]


@pytest.mark.parametrize(
    ("attention", "L", "D"),
    [("linear", 6, 2), ("softmax", 6, 2), pytest.param("softmax", 14, 12, marks=pytest.mark.slow)],
)
@pytest.mark.slow
@pytest.mark.guards
def test_answers_and_gradients_are_those_of_attention_over_tokens(attention, L, D):
    P, Q = 0.2 * jax.random.normal(seeded_key(1), (2, 2, 2, D + 1, D + 1))
    whole = noisyhead.sample_prompts(seeded_key(2), 3, L + 1, D)
    prompts = dataclasses.replace(whole, mask=np.tile(np.arange(L + 1) < L, (3, 1)))
    model = noisyhead.Transformer(P, Q, jnp.ones(D + 1), attention)

    def loss(weights, x, y, query, target):
        answer = token_by_token(*weights, x[:L], y[:L], query, attention == "softmax")
        return (answer - target) ** 2, answer

    each = jax.jit(jax.vmap(jax.grad(loss, has_aux=True), (None, 0, 0, 0, 0)))
    gradients, answers = each((P, Q), whole.x, whole.y, whole.query, whole.target)
    np.testing.assert_allclose(noisyhead.predict(model, prompts), answers, atol=1e-5)
    ours = jax.jit(jax.vmap(jax.grad(squared_error), (None, 0)))
    found = ours((P, Q), training_rows(model, prompts))
    np.testing.assert_allclose(np.array(found), gradients, atol=1e-4)


class Reader(nnx.Module):
    def __init__(self):
        self.mix = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        self.drop = nnx.Dropout(0.05, rngs=nnx.Rngs(1))

    def __call__(self, x, y, query, mask):
        return jnp.sum(self.drop(y) * (x @ self.mix(query))) / mask.sum()


def reader(problem):
    return noisyhead.train(problem, Reader(), optimizer=optax.sgd(0.3), T=100, batch_size=100)


@pytest.mark.slow
@pytest.mark.guards
def test_a_users_model_learns_and_comes_back_from_its_file(tmp_path):
    made = noisyhead.fit(fresh_key(), PROMPTS, method=reader, **BUDGET)
    predicted = noisyhead.predict(made, PROMPTS)
    assert np.mean((predicted - PROMPTS.target) ** 2) < 0.3
    assert (made.noise, made.guarantee.sampled[0][2]) == ("exact", 100)
    noisyhead.save(tmp_path / "m", made)
    loaded = noisyhead.load(tmp_path / "m", into=Reader())
    np.testing.assert_array_equal(noisyhead.predict(loaded, PROMPTS), predicted)
    with pytest.raises(InputError, match="does not take"):
        noisyhead.load(tmp_path / "m", into=nnx.Linear(2, 2, rngs=nnx.Rngs(0)))


def test_a_model_cannot_see_the_longest_prompt_or_slip_past_the_clip():
    class Width(nnx.Module):
        def __init__(self, dtype=float):
            self.c = nnx.Param(jnp.zeros((), dtype))

        def __call__(self, x, y, query, mask):
            return self.c[...] * len(y)

    def fit(width, model, optimizer=optax.sgd(1), **public):  # noqa: B008
        mask = np.tile(np.arange(width) < 1, (4, 1))
        prompts = noisyhead.Prompts(
            np.ones((4, width, 1)), 1.0 * mask, np.ones((4, 1)), np.ones(4), mask
        )
        options = {"optimizer": optimizer, "T": 1, "gradient_bound": 100}
        method = lambda problem: noisyhead.train(problem, model, **options)  # noqa: E731
        return noisyhead.fit(
            seeded_key(0), prompts, method=method, epsilon=np.inf, delta=0.5, **public
        )

    assert [fit(width, Width(), L=5).params["c"] for width in (1, 3)] == pytest.approx(
        [10, 10], 1e-4
    )
    with pytest.raises(InputError, match="need a public L"):
        fit(3, Width())
    with pytest.raises(InputError, match="must be real"):
        fit(3, Width(jnp.complex64), L=5)
    with pytest.raises(InputError, match="optimizer must be"):
        fit(3, Width(), optax.adam, L=5)
    with pytest.raises(InputError, match="fails at L=5 and D=1"):
        fit(3, Reader(), L=5)


def test_add_remove_never_takes_its_size_from_the_data():
    options = {"method": "transformer", "layers": 1, "T": 20, "adjacency": "add_remove", **BUDGET}
    with pytest.raises(InputError, match="give N, a public estimate"):
        noisyhead.fit(seeded_key(0), PROMPTS, **options)
    made = noisyhead.fit(seeded_key(0), PROMPTS, N=800, batch_size=100, **options)
    assert (made.guarantee.adjacency, made.guarantee.sampled[0][1]) == ("add_remove", 1 / 8)
    with pytest.raises(InputError, match="scalar has no option adjacency"):
        noisyhead.fit(seeded_key(0), PROMPTS, method="scalar", adjacency="add_remove", **BUDGET)
    with pytest.raises(InputError, match="N=800 is for adjacency=add_remove"):
        noisyhead.fit(seeded_key(0), PROMPTS, N=800, **BUDGET)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["linear", "softmax"])
def test_a_transformer_is_released_from_a_table(dpjax, attention):
    (table := visits(600)).to_csv("v.csv", index=False)
    words = "release noisyhead data=v.csv task=patient target=pressure epsilon=8 delta=1e-5 out=t"
    assert_refused(dpjax(*words.split(), "method=transformer", "attention=soft"), "softmax")
    outcome = dpjax(*words.split(), "method=transformer", "layers=2", f"attention={attention}")
    assert outcome.status == 0, outcome.err
    model = noisyhead.load("t")
    assert (model.values.shape, model.attention) == ((2, 1, 3, 3), attention)
    own = table.pressure - table.groupby("patient").pressure.transform("mean")
    assert np.nanmean((noisyhead.predict_table(model, table) - table.pressure) ** 2) < own.var()


@pytest.mark.slow
def test_a_canary_shows_half_the_noise():
    def halved(problem, *, T, batch_size, step_size, layers):  # the canaries set these
        options = {"T": T, "batch_size": batch_size, "step_size": step_size, "layers": layers}
        built = noisyhead.FAMILY.methods["transformer"](problem, **options)
        kernel = jax.tree.map(
            lambda x: dataclasses.replace(x, std=x.std / 2) if isinstance(x, Plan) else x,
            built.kernel,
            is_leaf=lambda x: isinstance(x, Plan),
        )
        return dataclasses.replace(built, kernel=kernel)

    halved.neighbours = canary_neighbours
    assert check_method("transformer", noisyhead.FAMILY, delta=0.01, runs=2**19)
    with pytest.raises(AssertionError, match="violated"):
        check_method(halved, noisyhead.FAMILY, delta=0.01, runs=2**19)


def test_memory_does_not_grow_with_the_steps():
    """The number of steps is an argument of one compiled loop."""
    short, long = (
        noisyhead.mechanism(
            "transformer", N=1000, L=6, D=2, epsilon=np.inf, delta=0.5, T=T, batch_size=50
        )
        for T in (10, 10**6)
    )
    shapes = [jax.tree.map(np.shape, each.kernel) for each in (short, long)]
    assert jax.tree.flatten(shapes[0]) == jax.tree.flatten(shapes[1])
