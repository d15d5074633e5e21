"""The label of a release's noise is worked out from its kernel."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from dpjax import InputError, attention, audit, memory, noisyhead, privacy, text
from dpjax.privacy.exactness import Flaw
from dpjax.privacy.mechanism import flaw_of

BUDGET = {"epsilon": 4, "delta": 1e-5}
STD, GUARANTEE = privacy.calibrate(2, **BUDGET, unit="row")
X = jnp.linspace(-1, 1, 8)


def total(key, x):
    return privacy.noisy_sum(key, x, bound=1, std=STD)


def noise(key, value=0.0, std=STD):
    return privacy.add_gaussian_noise(key, value, std)


def two(kernel):
    return lambda key, x: kernel(*jax.random.split(key), x)


@jax.custom_jvp
def second_jvp(a, b):
    return b


@jax.custom_vjp
def second_vjp(a, b):
    return b


second_jvp.defjvp(lambda values, tangents: (values[1], tangents[1]))
second_vjp.defvjp(lambda a, b: (b, None), lambda _, g: (None, g))


def descent(key, x):
    def step(mean, key):
        return mean + total(key, x - mean) / 8, mean

    return lax.scan(step, 0.0, jax.random.split(key, 3))


def until_large(key, x):
    def step(state):
        return state[0] + 1, total(jax.random.fold_in(key, state[0]), x)

    return lax.while_loop(lambda state: state[1] < 1, step, (0, 0.0))


def shifted(state, new):
    """The data takes three steps to reach the first place."""
    return (*state[1:], new)


def through_a_ref(key, x):
    ref = jax.new_ref(0.0)
    ref[...] = x[0]
    return total(key, x) + ref[...]


@dataclasses.dataclass
class Plain:
    value: object


class Opaque:
    def __init__(self, value):
        self.value = value


def sampled_total(first, second, x):
    drawn = jax.random.bernoulli(first, 0.5, x.shape)
    return total(second, x * drawn), drawn.sum()


EXACT = {
    "a sum, over the public count": lambda key, x: total(key, x) / len(x),
    "laplace": lambda key, x: privacy.add_laplace_noise(key, x.max(), 2.0),
    "scan": descent,
    "a loop that ends on a noisy value": until_large,
    "a branch on a noisy value": two(
        lambda a, b, x: lax.cond(total(a, x) > 0, lambda: total(b, x), lambda: 0.0)
    ),
    "a private branch before the noise": lambda key, x: total(
        key, lax.cond(x[0] > 0, jnp.sin, jnp.cos, x)
    ),
    "a scale from a noisy value": two(lambda a, b, x: noise(b, x[0], abs(total(a, x)))),
    "vmap": lambda key, x: jax.vmap(total)(jax.random.split(key, 2), x.reshape(2, 4)),
    "remat": jax.checkpoint(total),
    "custom_jvp": lambda key, x: second_jvp(x[0], total(key, x)),
    "custom_vjp": lambda key, x: second_vjp(x[0], total(key, x)),
    "random post-processing": two(lambda a, b, x: total(a, x) + jax.random.normal(b)),
    "a mechanism inside": privacy.Mechanism(total, GUARANTEE),
    "a plain dataclass": lambda key, x: Plain((total(key, x), "text")),
}
FLAWED = {
    Flaw.ADDED_LATER: {
        "zeros": lambda key, x: x + noise(key, jnp.zeros_like(x)),
        "correlated": lambda key, x: x.cumsum() + np.tri(8) @ noise(key, np.zeros(8)),
        "in a scan": lambda key, x: lax.map(lambda z: x[0] + z, noise(key, jnp.zeros(2))),
        "in a dataclass": lambda key, x: Plain(x[0] + noise(key)),
        "the data closed over": lambda key, _: X.sum() + noise(key),
        "a statistic closed over": lambda key, _, mean=np.ones(2): mean + noise(key, jnp.zeros(2)),  # noqa: B008
    },
    Flaw.BYPASS: {
        "a true value beside it": lambda key, x: (total(key, x), (x > 0).sum()),
        "a private scale": lambda key, x: noise(key, x[0], x.std()),
        "a private bound": lambda key, x: privacy.noisy_sum(key, x, bound=x.max(), std=STD),
        "a private key": lambda key, x: total(jax.random.fold_in(key, x.argmax()), x),
        "a private branch": lambda key, x: lax.cond(x[0] > 0, total, lambda *_: 0.0, key, x),
        "a private number of steps": lambda key, x: lax.fori_loop(
            0, x.argmax(), lambda _, y: y + 1, total(key, x)
        ),
        "late in a scan": lambda key, x: lax.scan(
            lambda state, new: (shifted(state, new), None), (total(key, x), 0.0, 0.0), x
        )[0][0],
        "late in a loop": lambda key, x: lax.while_loop(
            lambda state: jnp.bool_(True), lambda s: shifted(s, x[0]), (total(key, x), 0.0, 0.0)
        )[0],
        "custom_jvp": lambda key, x: second_jvp(total(key, x), x[0]),
        "custom_vjp": lambda key, x: second_vjp(total(key, x), x[0]),
        "remat": jax.checkpoint(lambda key, x: total(key, x) + x[0]),
        "a callback": lambda key, x: jax.pure_callback(np.add, X[0], total(key, x), x[0]),
        "a mutable array": through_a_ref,
        "its own array, closed over": lambda key, x: total(key, x) + jax.jit(lambda: X[0])(),
    },
    Flaw.FLOATS: {"normal": lambda key, x: x.sum() + jax.random.normal(key)},
    Flaw.SEEDED: {"a key of its own": lambda _, x: total(privacy.seeded_key(0), x)},
    Flaw.KEY: {"published": lambda key, x: (total(key, x), jax.random.key_data(key))},
    Flaw.OTHER_VALUE: {
        "a statistic closed over": lambda key, _: noise(key, np.ones(2)),
        "zeros, after the noise": two(lambda a, b, x: total(a, x) + noise(b)),
    },
    Flaw.UNTRACED: {
        "numpy": lambda key, x: noise(key, np.asarray(x).max()),
        "if": lambda key, x: total(key, x) if x[0] > 0 else 0.0,
        "an opaque release": lambda key, x: (total(key, x), Opaque(x)),
    },
}
CASES = [pytest.param(kernel, None, id=name) for name, kernel in EXACT.items()] + [
    pytest.param(kernel, flaw, id=f"{flaw.name}: {name}")
    for flaw, kernels in FLAWED.items()
    for name, kernel in kernels.items()
]


@pytest.mark.parametrize(("kernel", "flaw"), CASES)
def test_the_flaw_is_found(strong_key, kernel, flaw):
    assert flaw_of(privacy.Mechanism(kernel, GUARANTEE), strong_key(), X) is flaw


def test_numpy_data_is_known_where_it_is_closed_over(strong_key):
    rows = np.ones(8, np.float32)
    built = privacy.Mechanism(lambda key, x: total(key, x) + rows[:2], GUARANTEE)
    assert flaw_of(built, strong_key(), rows) is Flaw.BYPASS
    assert flaw_of(built, strong_key(), rows.copy()) is None


def test_only_the_private_part_counts(strong_key):
    def flaw(**private):
        built = privacy.Mechanism(lambda key, x: total(key, x[0]) + x[1], GUARANTEE, **private)
        return flaw_of(built, strong_key(), (X, X))

    assert flaw() is Flaw.BYPASS
    assert flaw(private=lambda data: data[1]) is Flaw.ADDED_LATER
    assert flaw(private=lambda data: data[0]) is None


@pytest.mark.parametrize(
    ("kernel", "flaw"),
    [
        (lambda key, x: total(key, x) / 8, None),
        (lambda key, x: total(key, x) / len(x), Flaw.COUNT),
        (lambda key, x: (total(key, x), jnp.ones_like(x).sum()), Flaw.COUNT),
        (lambda key, x: noise(key, x.mean(), 1 / len(x)), Flaw.COUNT),
        (noise, Flaw.COUNT),
    ],
)
def test_add_remove_hides_the_count(strong_key, kernel, flaw):
    guarantee = dataclasses.replace(GUARANTEE, adjacency="add_remove")
    assert flaw_of(privacy.Mechanism(kernel, guarantee), strong_key(), X) is flaw


def test_a_poisson_sample_stays_secret(strong_key):
    guarantee = dataclasses.replace(GUARANTEE, mu=None, sampled=((1.0, 0.5, 1),))
    for kept, flaw in [(1, None), (2, Flaw.SAMPLE)]:
        built = privacy.Mechanism(lambda *x, kept=kept: two(sampled_total)(*x)[:kept], guarantee)
        assert flaw_of(built, strong_key(), X) is flaw


ROWS = np.ones((40, 3, 2), np.float32)
PROMPTS = noisyhead.Prompts(ROWS[:, 1:], ROWS[:, 1:, 0], ROWS[:, 0], ROWS[:, 0, 0])


@pytest.mark.parametrize("method", list(noisyhead.FAMILY.methods)[:-3])
def test_our_heads_earn_the_label(strong_key, method):
    options = {"batch_size": 40} if method == "transformer" else {}
    built = noisyhead.mechanism(method, N=40, L=2, D=2, **BUDGET, **options)
    assert flaw_of(built, strong_key(), PROMPTS) is None


@pytest.mark.parametrize("N", [0, 40])
def test_sampled_training_has_one_label_for_any_count(strong_key, N):
    options = {"adjacency": "add_remove", "T": 2, "batch_size": 8}
    built = noisyhead.mechanism("transformer", N=40, L=2, D=2, **BUDGET, **options)
    assert flaw_of(built, strong_key(), jax.tree.map(lambda x: x[:N], PROMPTS)) is None


LABELS = {"labels": True, "keys": 1.0, "values": 1.0}


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("sketch", {}),
        ("causal", {"max_length": 40}),
        ("tree", {"cells": 2, "degree": 1}),
        ("slots", {"adjacency": "add_remove"}),
        ("slots", LABELS),
        ("centroids", LABELS),
        ("per_query", {"max_queries": 40}),
    ],
)
def test_our_attention_earns_the_label(strong_key, method, options):
    built = attention.mechanism(method, D=2, Dv=2, **BUDGET, **options)
    data = (ROWS[:, 0],) * (3 if method == "per_query" else 2)
    assert flaw_of(built, strong_key(), data) is None


@pytest.mark.parametrize("method", ["ratio", "brace", "published", "global", "endpoint"])
def test_our_retrievals_earn_the_label(strong_key, method):
    built = memory.mechanism(method, N=40, D=2, r=1, **BUDGET)
    assert flaw_of(built, strong_key(), (ROWS[:, 0], ROWS[0, :1])) is None


@pytest.mark.parametrize("method", text.FAMILY.methods)
@pytest.mark.parametrize(("epsilon", "flaw"), [(2, None), (np.inf, Flaw.BYPASS)])
def test_a_method_built_on_our_text_noise_earns_the_label(strong_key, method, epsilon, flaw):
    ours = text.mechanism(method, embeddings=[[0.0], [1.0], [3.0]], epsilon=epsilon)
    built = privacy.Mechanism(lambda key, tokens: ours.kernel(key, tokens) % 2, GUARANTEE)
    assert flaw_of(built, strong_key(), np.arange(3)) is flaw


def head_by(kernel, **expected):
    def method(problem):
        std, guarantee = privacy.calibrate(2, problem.epsilon, problem.delta, unit=problem.unit)

        def release(key, prompts):
            return noisyhead.Head(kernel(key, prompts.target, std) * jnp.eye(problem.D))

        return privacy.Mechanism(release, guarantee, **expected)

    return method


def test_noise_on_zeros_is_refused_with_what_to_do(strong_key):
    method = head_by(lambda key, y, std: y.clip(-1, 1).sum() + noise(key, 0.0, std), noise="exact")
    with pytest.raises(InputError, match=r"on a constant.*privacy\.noisy_sum"):
        noisyhead.fit(strong_key(), PROMPTS, **BUDGET, method=method)
    with pytest.raises(AssertionError, match="on a constant"):
        audit.check_method(method, noisyhead.FAMILY)


def test_the_label_is_earned_and_not_claimed(strong_key):
    def label(kernel, **expected):
        method = head_by(kernel, **expected)
        return noisyhead.fit(strong_key(), PROMPTS, **BUDGET, method=method).noise

    assert label(lambda key, y, std: total(key, y)) == "exact"
    assert label(lambda key, y, std: total(privacy.seeded_key(0), y)) == "seeded"
    with pytest.warns(UserWarning, match="not labelled exact: its data meets"):
        assert (
            label(lambda key, y, std: y[0] + jax.random.normal(key), noise="exact")
            == "floating-point"
        )
    with pytest.warns(UserWarning, match="cannot trace"):
        assert label(lambda key, y, std: noise(key, float(y[0])), noise="exact") == "unstated"


def test_a_false_claim_does_not_let_a_key_be_used_twice(strong_key):
    built = privacy.Mechanism(lambda key, x: x + jax.random.normal(key), GUARANTEE, noise="exact")
    built(key := strong_key(), 0.0)
    with pytest.raises(InputError, match="already noised"):
        built(key, 1.0)
