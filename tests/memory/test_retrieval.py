import dataclasses
import functools
import math

import jax
import numpy as np
import pytest

from dpjax import InputError, memory
from dpjax.experiments.memory.synthetic import chain, normal_path
from dpjax.memory.gate import gate, in_blocks, reach_factor
from dpjax.privacy import gaussian_multiplier, seeded_key

KEY = seeded_key(0)
BUDGET = {"epsilon": 8, "delta": 1e-5}


def bank_and_queries(N=300, D=2, M=5):
    rng = np.random.default_rng(0)
    return rng.normal(size=(N, D)).astype(np.float32), rng.normal(size=(M, D)).astype(np.float32)


def phi(bank, y, r):
    inside = np.linalg.norm(bank.astype(float) - y, axis=1) <= r
    return bank[inside].mean(0, dtype=float) if inside.any() else y


@pytest.mark.parametrize(("N", "D", "r"), [(300, 2, 0.7), (2500, 37, 8)])
def test_clean_matches_numpy(N, D, r):
    bank, queries = bank_and_queries(N, D)
    expected = queries.astype(float)
    for _ in range(3):
        expected = np.array([phi(bank, y, r) for y in expected])
    found = memory.retrieve(KEY, bank, queries, method="clean", beta=2 / r**2)
    np.testing.assert_allclose(found.answers, expected, atol=1e-5)
    np.testing.assert_array_equal(found.trajectory[:, 0], queries)


def test_a_gate_sums_exactly_far_from_the_origin():
    """Moving one memory changes the sum by its own move, whatever a million others hold."""
    bank = 1000 + np.random.default_rng(0).uniform(0.5, 1, (10**6, 1)).astype(np.float32)
    other = np.vstack([[[999]], bank[1:]]).astype(np.float32)
    centre = jax.numpy.full(1, 1000.0)
    totals = [np.sum(np.array(gate(in_blocks(x), centre, 1).total, float)) for x in (bank, other)]
    assert totals[0] == np.sum(bank.astype(float) - 1000)
    assert totals[0] - totals[1] == bank[0, 0] - 999


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ratio", "brace", "endpoint", "naive"])
def test_awkward_banks(method):
    """One memory, duplicates, the edge, an empty gate, and rows that are not numbers."""
    fires = {"kappa": 0.01} if method == "brace" else {}
    run = functools.partial(memory.retrieve, KEY, method=method, r=5, delta=1e-5, **fires)
    queries = np.array([[0, 0], [100, 100]])
    for bank in ([[3, 4]], [[3, 4]] * 3 + [[np.nan, 0], [np.inf, 0], [3e38, -3e38]]):
        exact = run(np.array(bank), queries, epsilon=math.inf)
        np.testing.assert_allclose(exact.answers, [[3, 4], [100, 100]], atol=1e-4)
    noisy = run(np.array(bank), queries, epsilon=8).trajectory
    assert (np.linalg.norm(noisy - queries[:, None], axis=-1) <= 20.001).all()


def repeated(method, bank, query, M=20_000, **options):
    N, D = bank.shape
    built = memory.mechanism(method, N=N, D=D, M=M, per_query=True, **BUDGET | options)
    return built, (bank, np.tile(np.float32(query), (M, 1)))


@pytest.mark.parametrize("method", ["brace", "published", "naive", "global", "endpoint"])
def test_the_noise_has_the_accounted_scale(method):
    built, data = repeated(method, np.zeros((200, 2)), [0, 0], r=3, T=1, epsilon=400)
    gaussian = method in ("global", "endpoint")
    expected = 6 * (gaussian_multiplier(400, 1e-5) if gaussian else built.settings["z"] / 200)
    assert np.std(built(KEY, data).answers) == pytest.approx(expected, rel=0.015)


def test_ratio_has_sensitivity_2r_and_its_noise():
    r, std = 3, 6 * gaussian_multiplier(8, 1e-5, steps=2)
    built, data = repeated("ratio", np.full((50, 2), 90.0), [0, 0], r=r, T=2)
    made = built(KEY, data)
    assert np.std(made.sums) == pytest.approx(std, rel=0.01)
    assert np.std(made.counts) == pytest.approx(std / (math.sqrt(3) * r), rel=0.015)
    assert np.mean((made.trajectory[:, 1] != 0).any(1)) < 0.004  # an empty gate stays put

    def scaled(memory_):
        bank = np.vstack([memory_, data[0][1:]])
        made = built(KEY, (bank, data[1]))
        return np.append(made.sums[0, 0], made.counts[0, 0] * math.sqrt(3) * r)

    for other in ([-3, 0], [50, 0]):
        change = np.linalg.norm(scaled([3, 0]) - scaled(other))
        assert change == pytest.approx(2 * r * reach_factor(2), rel=1e-3)


@pytest.mark.slow
def test_the_correction_returns_a_query_to_the_clean_path():
    bank = chain(64, 2, 4)
    errors = {}
    for kappa in (1e-4, 128):
        built, data = repeated("global", bank, [0, 0], 2000, r=1, T=4, kappa=kappa, epsilon=500)
        seen = memory.diagnose(built, KEY, data)
        np.testing.assert_array_equal(seen.trajectory, built(KEY, data).trajectory)
        errors[kappa] = np.mean((seen.trajectory - seen.clean)[:, -1] ** 2)
        assert ((seen.displacement > 0) == seen.fired).all()
        assert not seen.fired[:, 0].any()
    assert errors[1e-4] == pytest.approx(4 * built.settings["z"] ** 2, rel=0.2)
    assert errors[128] > 5 * errors[1e-4]


@pytest.mark.parametrize("epsilon", [0.3, 8])
def test_error_bars_cover_the_step(epsilon):
    bank = bank_and_queries(1000)[0]
    built, data = repeated("ratio", bank, [1.5, 0], r=1, T=1, epsilon=epsilon)
    low, high = memory.error_bars(built(KEY, data), 0.9)
    truth = phi(bank, np.array([1.5, 0]), 1)
    covered = np.mean((low <= truth) & (truth <= high))
    assert 0.893 < covered < (0.907 if epsilon == 8 else 0.99)


@pytest.mark.slow
def test_limit_regions_cover_the_populations_path():
    query, N = np.array([[1.0, 0.0]]), 4000
    built = memory.mechanism("brace", N=N, D=2, r=1.5, max_count=60, epsilon=64, delta=1e-5)
    truth = normal_path(query[0], 1.5, 3)[None]

    def trial(key):
        bank_key, key = jax.random.split(key)
        region = memory.limit_regions(built, key, (jax.random.normal(bank_key, (N, 2)), query))
        without_noise = region._replace(noise=0 * region.noise)
        return region.contains(truth, 0.9), without_noise.contains(truth, 0.9)

    both, one = map(np.mean, jax.vmap(trial)(jax.random.split(KEY, 600)))
    assert both == pytest.approx(0.9, abs=0.04)
    assert one < 0.6


@pytest.mark.slow
def test_x64_and_gradients():
    bank, queries = bank_and_queries()
    options = {"r": 1, "method": "brace", "kappa": 0.01} | BUDGET
    with jax.enable_x64():
        wide = memory.retrieve(
            KEY, 1e9 + bank.astype(float), 1e9 + queries.astype(float), **options
        )
        assert wide.trajectory.dtype == np.float64
        assert np.abs(wide.answers - 1e9 - queries).max() <= 4
    gradient = jax.grad(lambda x: memory.retrieve(KEY, x, queries, r=1, **BUDGET).answers.sum())
    assert not gradient(bank).any()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"r": 0}, "r must be above 0"),
        ({"r": -1}, "r must be above 0"),
        ({"beta": 2}, "one of beta and r"),
        ({"kappa": math.nan}, "kappa"),
        ({"gama": 1}, "ratio takes no options"),
        ({"method": "brase"}, "did you mean 'brace'"),
        ({"epsilon": None}, "needs epsilon"),
        ({"queries": np.zeros((4, 3))}, r"shape \(M, 2\)"),
        ({"queries": np.array([[0, 0], [0, np.nan]])}, "query 1 is NaN"),
        ({"bank": np.zeros((0, 2))}, "bank is empty"),
    ],
)
def test_bad_input(change, words):
    bank, queries = bank_and_queries()
    with pytest.raises(InputError, match=words):
        memory.retrieve(KEY, **{"bank": bank, "queries": queries, "r": 1} | BUDGET | change)


def test_a_mechanism_keeps_to_its_budget_and_bank():
    bank, queries = bank_and_queries()
    built = memory.mechanism(N=300, D=2, M=4, r=1, **BUDGET)
    with pytest.raises(InputError, match="covers M=4"):
        built(KEY, (bank, queries))
    with pytest.raises(InputError, match=r"\(300, 2\)"):
        built(KEY, (bank[1:], queries[:4]))


def test_a_release_holds_nothing_else(tmp_path):
    made = memory.retrieve(KEY, *bank_and_queries(), r=1, method="brace", **BUDGET)
    assert len(jax.tree.leaves(made)) == 2
    with pytest.raises(InputError, match="only a retrieval by the method ratio"):
        memory.error_bars(made)
    with pytest.raises(InputError, match="no privacy guarantee"):
        memory.save(tmp_path / "x", dataclasses.replace(made, guarantee=None))
