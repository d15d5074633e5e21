"""Every family with a fresh key: the same error as with a seeded one, and an honest header."""

import json
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import scipy.spatial
import scipy.stats

from dpjax import InputError, attention, memory, noisyhead, privacy, text

RNG = np.random.default_rng(0)
K, V = RNG.random((2, 300, 1), np.float32)
BANK = RNG.normal(0, 0.2, (300, 2)).astype(np.float32)
X = RNG.choice(np.float32([-1, 1]), (300, 3, 1))
PROMPTS = noisyhead.Prompts(X[:, 1:], X[:, 1:, 0], X[:, 0], X[:, 0, 0])
BUDGET = {"epsilon": 4, "delta": 1e-5}


def head(method, **options):
    built = noisyhead.mechanism(method, N=300, L=2, D=1, **BUDGET, **options)
    return built, PROMPTS, lambda release: release.gamma


def attending(method, rows=300, **options):
    built = attention.mechanism(method, D=1, Dv=1, **BUDGET, **options)
    return built, (K[:rows], V[:rows]), lambda release: release.sums


def recalling(method):
    built = memory.mechanism(method, N=300, D=2, M=2, r=1, T=2, epsilon=30, delta=1e-5)
    return built, (BANK, BANK[:2] + 0.1), lambda release: release.trajectory[:, 1:]


def ranging(method, **options):
    built = attention.range_mechanism(method, cells=5, weight_bound=1, **BUDGET, **options)
    return built, (np.arange(300) % 5, V[:, 0]), lambda release: release.sums[1:]


EXACT = {
    "noisyhead": lambda: head("noisyhead", T=3),
    "published": lambda: head("published", T=2),
    "dpsgd": lambda: head("dpsgd", T=3),
    "sketch": lambda: attending("sketch"),
    "causal": lambda: attending("causal", 4, max_length=6),
    "gaussian tree": lambda: attending("tree", cells=2, degree=1, noise="gaussian"),
    "per_query": lambda: (attending("per_query", max_queries=2)[0], (K[:2], K, V), lambda x: x),
    "laplace tree": lambda: ranging("tree"),
    "matrix": lambda: ranging("matrix"),
    "ratio": lambda: recalling("ratio"),
    "global": lambda: recalling("global"),
    "endpoint": lambda: recalling("endpoint"),
    "brace": lambda: recalling("brace"),
}


@pytest.mark.slow
@pytest.mark.guards
@pytest.mark.parametrize("name", EXACT)
def test_both_kinds_of_key_give_the_same_error(strong_key, monkeypatch, name):
    (built, data, read), size = EXACT[name](), 3000
    assert built.noise == "exact"
    calls, add = [], privacy.discrete_noise.add
    monkeypatch.setattr(privacy.discrete_noise, "add", lambda *x: calls.append(x) or add(*x))
    ahead = privacy.whole_noise.whole_numbers
    monkeypatch.setattr(
        privacy.whole_noise, "whole_numbers", lambda *x: calls.append(x) or ahead(*x)
    )
    many = jax.jit(jax.vmap(lambda key: read(built(key, data)).ravel()))
    fresh, seeded = (
        np.asarray(many(jax.random.split(key, size)), float)
        for key in (strong_key(), privacy.seeded_key(0))
    )
    assert calls
    assert scipy.stats.ks_2samp(fresh, seeded).pvalue.min() > 1e-4
    assert fresh.std(0).mean() == pytest.approx(seeded.std(0).mean(), rel=0.08)
    # Sums over positions show noise that is correlated in the wrong way.
    assert fresh.sum(1).std() == pytest.approx(seeded.sum(1).std(), rel=0.08)


RELEASES = {
    "noisyhead": (
        noisyhead,
        lambda key, x, **o: noisyhead.fit(key, jax.tree.map(lambda a: a * x, PROMPTS), **o),
    ),
    "attention": (attention, lambda key, x, **o: attention.release(key, K, V * x, **o)),
    "memory": (memory, lambda key, x, **o: memory.retrieve(key, BANK * x, [[0, 0]], r=1, **o)),
    "brace": (
        memory,
        lambda key, x, **o: memory.retrieve(key, BANK * x, [[0, 0]], r=1, method="brace", **o),
    ),
}


@pytest.mark.parametrize("name", RELEASES)
def test_a_key_makes_one_release(strong_key, name):
    make, key = RELEASES[name][1], strong_key()
    first, again = (make(key, 1.0, **BUDGET) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, again)
    for x, epsilon in [(0.5, 4), (1.0, 2)]:
        with pytest.raises(InputError, match="already noised"):
            make(key, x, epsilon=epsilon, delta=1e-5)


@pytest.mark.parametrize("name", RELEASES)
def test_the_header_says_how_the_noise_was_made(strong_key, tmp_path, name):
    (family, make), noise = RELEASES[name], "exact"
    with warnings.catch_warnings(action="error"):
        family.save(tmp_path / "fresh", make(strong_key(), 1.0, **BUDGET))
        assert family.load(tmp_path / "fresh").noise == noise
    with safetensors.safe_open(tmp_path / "fresh", "numpy") as file:
        assert json.loads(file.metadata()["dpjax"])["noise"] == noise
    with pytest.warns(UserWarning, match="seeded key"):
        family.save(tmp_path / "seeded", make(jax.random.key(0), 1.0, **BUDGET))
    with pytest.warns(UserWarning, match="seeded key"):
        loaded = family.load(tmp_path / "seeded")
    assert (loaded.noise, loaded.guarantee) == ("seeded", None)
    with safetensors.safe_open(tmp_path / "seeded", "numpy") as file:
        assert json.loads(file.metadata()["dpjax"])["guarantee"] is None


@pytest.mark.filterwarnings("ignore:.*seeded key")
def test_a_seeded_release_of_any_type_is_saved_with_no_guarantee(tmp_path):
    def own(problem):
        return privacy.Mechanism(lambda *_: {"c": np.ones(1)}, privacy.Guarantee(1, 0, "prompt"))

    noisyhead.save(
        tmp_path / "own", noisyhead.fit(jax.random.key(0), PROMPTS, **BUDGET, method=own)
    )
    loaded = noisyhead.load(tmp_path / "own", into=dict)
    assert (loaded.value["c"].tolist(), loaded.guarantee) == ([1], None)


def test_files_of_format_2_open_and_say_what_is_wrong():
    stored = Path(__file__).parent / "stored"
    with pytest.warns(UserWarning, match="no guarantee.*seeded key"):
        head = noisyhead.load(stored / "seeded-2.safetensors")
    assert (head.guarantee, head.noise) == (None, "seeded")
    saved = safetensors.numpy.load_file(stored / "seeded-2.safetensors")
    np.testing.assert_array_equal(head.gamma, saved["gamma"])
    with pytest.warns(UserWarning, match="real delta"):
        assert attention.load(stored / "trees-2.safetensors").noise == "floating-point"


def test_a_fresh_keys_tree_has_laplace_noise_with_no_cut(strong_key):
    """At this δ the paper's noise stops at 4.2 scales, of which one is 2·2 levels over ε."""
    built = attention.range_mechanism(cells=4, weight_bound=1, epsilon=1, delta=0.01)
    keys, data = jax.random.split(strong_key(), 1000), (np.zeros(1, int), np.zeros(1))
    releases = jax.vmap(lambda key: built(key, data))(keys)
    assert releases.noise == "exact"
    assert scipy.stats.kstest(np.ravel(releases.sums) / 4, "laplace").pvalue > 1e-3
    assert np.abs(releases.sums).max() / 4 > 6


@pytest.mark.parametrize("method", ["brace", "global"])
def test_diagnose_repeats_the_call(strong_key, method):
    (built, data, _), key = recalling(method), strong_key()
    released = built(key, data).trajectory
    np.testing.assert_allclose(memory.diagnose(built, key, data).trajectory, released, atol=1e-5)


def test_braces_grid_does_not_show_the_gates_count(strong_key, monkeypatch):
    """The noise is 300 times narrower where the gate is full, and lies on the same grid."""
    drawn, add = [], privacy.discrete_noise.add
    monkeypatch.setattr(
        privacy.discrete_noise, "add", lambda *x: drawn.append(add(*x)) or drawn[-1]
    )
    built = memory.mechanism("brace", N=300, D=2, r=1, T=1, M=200, epsilon=1e5, delta=1e-5)
    for distance in (0, 9):
        built(strong_key(), (np.full((300, 2), distance), np.zeros((200, 2))))
    assert drawn[1].std() / drawn[0].std() == pytest.approx(300, rel=0.15)
    full, empty = (np.gcd.reduce(np.int64(noise.ravel() * 2.0**50)) for noise in drawn)
    assert full == empty


def test_a_stream_cannot_branch(strong_key):
    built = attention.mechanism("causal", D=1, Dv=1, epsilon=1e7, delta=1e-5, max_length=6)
    start, parts = attention.open_stream(strong_key(), built), []
    stream = start
    for rows in (slice(0, 1), slice(1, 4), slice(4, 6)):
        stream, release = attention.append(stream, K[rows], V[rows])
        parts.append(release.sums)
    assert release.noise == "exact"
    whole = built(privacy.seeded_key(0), (K[:6], V[:6])).sums
    np.testing.assert_allclose(np.concatenate(parts), whole, atol=0.01)
    assert np.isnan(jax.jit(attention.append)(stream, K[:1], V[:1])[1].sums).all()
    with pytest.raises(InputError, match="already noised"):
        attention.append(start, K[1:2], V[1:2])


ROWS = np.float32([[0], [0.5], [1.5], [400]])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_text_has_its_law(strong_key, wrap):
    built, tokens = text.mechanism(embeddings=ROWS, epsilon=2), np.arange(20_000) % 2
    noisy = np.asarray(wrap(built)(key := strong_key(), tokens))
    for token in (0, 1):
        weights = np.exp(-np.abs(ROWS[:3, 0] - ROWS[token]).astype(float))
        seen = np.bincount(noisy[tokens == token])
        assert scipy.stats.chisquare(seen, weights / weights.sum() * 10_000).pvalue > 1e-3
    with pytest.raises(InputError, match="already noised"):
        built(key, 1 - tokens)
