"""Users' own mechanisms: NumPy ones, broken ones, and the command."""

import json
import random
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_refused

from dpjax import InputError
from dpjax.audit import audit

RNG = np.random.default_rng(0)
QUICK = {"epsilon": 1, "runs": 3000}


def in_place(key, data):
    data += np.random.default_rng(key).laplace(size=1)
    return data


@pytest.mark.parametrize(
    "mechanism",
    [
        in_place,
        lambda key, data: data + RNG.laplace(),  # JAX could trace it, with the noise frozen
        lambda key, data: data + RNG.laplace() + 0 * jax.random.key_data(key)[0].astype(float),
        lambda key, data: bool(data[0] > 0) ^ (np.random.default_rng(key).random() < 0.27),
    ],
)
def test_numpy_mechanisms_run_on_the_host(mechanism):
    found = audit(mechanism, np.zeros(1), np.full(1, 0.9), last_bits=False, **QUICK)
    assert 0.5 < found.lower_bound <= 1
    assert "plain Python" in found.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_coin_from_numpy_is_not_frozen(seed):
    rng = np.random.default_rng(seed)

    def randomised_response(key, x):
        return x + (1 - 2 * x) * (rng.random() < 0.1), jax.random.key_data(key)

    assert not audit(randomised_response, 0.0, 1.0, epsilon=2.3, runs=1000).violated


def test_wide_numbers_are_not_rounded():
    def exact(key, x):
        return x.sum(), jax.random.key_data(key)

    for a in (np.array([1e9]), np.array([2**60])):
        assert audit(exact, a, a + 1, epsilon=1, runs=300).violated


def test_any_pytrees_and_a_score():
    def mechanism(key, data):
        return {"name": data["name"] + "!"} if np.random.default_rng(key).random() < 0.5 else {}

    found = audit(
        mechanism, {"name": "a"}, {"name": "b"}, score=lambda x: x.get("name") == "b!", **QUICK
    )
    assert found.violated


def test_a_changed_function_is_not_read_from_a_cache():
    scale = [1.1]

    def mechanism(key, x):
        return x + scale[0] * jax.random.laplace(key)

    options = QUICK | {"last_bits": False}  # which give away textbook noise on a GPU
    assert not audit(mechanism, 0.0, 1.0, **options).violated
    scale[0] = 0.1
    assert audit(mechanism, 0.0, 1.0, **options).violated


def nan_with(chance):
    def mechanism(key, x):
        drawn = jax.random.normal(key, (2,))
        return jnp.where(jax.scipy.stats.norm.cdf(drawn[0]) < chance(x), jnp.nan, drawn[1])

    return mechanism


def test_nan_on_one_neighbour_is_a_leak():
    found = audit(nan_with(lambda x: 0.2 * x), 0.0, 1.0, **QUICK)
    assert found.violated
    assert "NaN in 0 of the runs on A" in str(found)
    assert audit(nan_with(lambda x: 1e-3 * x), 0.0, 1.0, **QUICK).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("mechanism", "words"),
    [
        (nan_with(lambda x: 0.5), "returned NaN"),
        (lambda key, x: 1 / int(x), r"ZeroDivisionError on neighbour A \(test_users.py, line"),
        (lambda key, x: random.choice([]), r"IndexError on neighbour A \(test_users.py, line"),
        (lambda key, x: None, "no numbers"),
        (lambda key, x: object(), "pass a score"),
    ],
)
def test_broken_mechanisms(mechanism, words):
    with pytest.raises(InputError, match=words):
        audit(mechanism, 0.0, 1.0, **QUICK)


@pytest.fixture
def theirs(dpjax):
    Path("mine.py").write_text(
        "import jax\n\ndef release(key, data):\n    return data.sum() + jax.random.laplace(key)\n"
    )
    np.save("A.npy", np.zeros(3))
    np.save("B.npy", np.eye(3)[0])
    return lambda *words: dpjax("audit", *words, "--neighbours", "A.npy", "B.npy", "--runs", "2e4")


def test_the_command_guards_a_build(theirs):
    kept = theirs("mine:release", "--epsilon", 1.1, "--delta", 0, "--no-last-bits")
    assert (kept.status, kept.out.split(":")[0]) == (0, "no violation found")
    broken = theirs("mine.py:release", "--epsilon", 0.5, "--out", "here")
    assert (broken.status, broken.out.split(":")[0]) == (1, "violated")
    assert 0.8 < json.loads(Path("here/audit.json").read_text())["audits"][0]["lower_bound"] < 1.05
    assert Path("here/trade_off.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["mine:release"], "give the epsilon"),
        (["mine:relase", "--epsilon", 1], "did you mean 'release'"),
        (["absent:release", "--epsilon", 1], "cannot import absent"),
        (["mine:release", "--epsilon", "nan"], "epsilon must be"),
        (["mine:release", "--epsilon", 1, "--gaussian"], "delta must be above 0"),
        (["mine:release", "--epsilon", 1, "--inside"], "--inside is for a search"),
        (["mine:release", "--epsilon", 1, "--like", "A.npy"], "--neighbours does not go with"),
        (["mine:release", "--epsilon", 1, "--adjacency", "add_remove"], "they have 3 and 3 rows"),
        (["mine:release", "--epsilon", 1, "--seconds", 0], "seconds must be above 0"),
        (["memory.ratio"], "its own neighbours"),
        (["published"], "could be noisyhead.published or"),
    ],
)
def test_refused_commands(theirs, words, cause):
    assert_refused(theirs(*words), cause)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention.published", "memory.naive"])
def test_the_command_refutes_our_leaky_baselines(dpjax, name):
    assert dpjax("audit", name, "--runs", 2**17).status == 1
