"""Tightness and false alarms, on mechanisms whose true ε is known."""

import functools

import jax
import numpy as np
import pytest
import scipy.stats
from jax.tree_util import Partial

from dpjax import audit as audits
from dpjax import privacy
from dpjax.audit.bounds import Rule, attack_on_score, count_above, rate_interval
from dpjax.audit.runner import SPLITMIX, host_keys

audit = functools.partial(audits.audit, from_inside=False)

DELTA = 1e-5
STD = privacy.gaussian_multiplier(1, DELTA)
LAPLACE = Partial(lambda key, x: privacy.add_laplace_noise(key, x, 1.0))
GAUSSIAN = Partial(lambda key, x: privacy.add_gaussian_noise(key, x, STD))
CASES = {
    "laplace": (LAPLACE, {"delta": 0}),
    "gaussian": (GAUSSIAN, {"delta": DELTA}),
    "gaussian-dp": (GAUSSIAN, {"delta": DELTA, "gaussian": True}),
}


@pytest.mark.parametrize("hits", [0, 3, 50])
def test_rate_interval_is_clopper_pearson(hits):
    expected = scipy.stats.binomtest(hits, 50).proportion_ci(0.9, "exact")
    assert rate_interval(hits, 50, 0.05) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("name", "least"), [("laplace", 0.95), ("gaussian", 0.6), ("gaussian-dp", 0.9)]
)
def test_a_million_runs_come_close(name, least):
    mechanism, options = CASES[name]
    found = audit(mechanism, 0.0, 1.0, epsilon=1, **options)
    assert least <= found.lower_bound <= 1
    assert found.lower_bound <= found.estimate <= found.upper_bound
    assert found.verdict == "no violation found"


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_false_alarms_stay_within_the_level(name):
    mechanism, options = CASES[name]
    audits = [
        audit(mechanism, 0.0, 1.0, epsilon=1, runs=4096, seed=s, **options) for s in range(200)
    ]
    assert sum(found.violated for found in audits) <= 10
    assert np.median([found.lower_bound for found in audits]) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["laplace", "gaussian"])
def test_as_tight_as_jax_privacy_on_the_same_scores(name):
    """The peer gets the runs that we count, which leaves out the cost of the held-out sixth."""
    from jax_privacy import auditing

    rule, runs, held, gains = Rule(CASES[name][1]["delta"], 0.95, False), 10**6, 10**6 // 6, []
    for rng in map(np.random.default_rng, range(6)):
        noise = (
            rng.laplace(size=(2, runs)) if name == "laplace" else STD * rng.normal(size=(2, runs))
        )
        choosing, counted = np.hsplit(noise + np.array([[0], [1]]), [held])
        attack = attack_on_score("given", choosing, rule, runs - held, paired=False)
        above = np.stack([count_above(side, attack.thresholds) for side in counted])
        peer = auditing.CanaryScoreAuditor(*counted[::-1])
        theirs = peer.epsilon_clopper_pearson(0.05, rule.delta, one_sided=False)
        gains.append(attack.best(above, runs - held, rule)[1] - theirs)
    assert np.mean(gains) >= 0


def test_the_curve_is_the_gaussians():
    found = audit(GAUSSIAN, 0.0, 4.0, epsilon=1, delta=DELTA, runs=100_000)
    expected = scipy.stats.norm.cdf(scipy.stats.norm.isf(found.false_alarms) - 4 / STD)
    assert np.abs(found.misses - expected).max() < 0.02


def test_a_metric_promise_scales_with_the_distance():
    verdicts = [audit(LAPLACE, 0.0, 2.0, epsilon=1.05, distance=d, runs=50_000) for d in (2, 1.5)]
    assert [found.violated for found in verdicts] == [False, True]


def test_too_few_runs_or_too_large_an_epsilon_is_inconclusive():
    for runs, epsilon in ((1, 1), (10, 1), (500, 1), (10**5, 64)):
        assert audit(LAPLACE, 0.0, 1.0, epsilon=epsilon, runs=runs).verdict == "inconclusive"
    assert audit(LAPLACE, 0.0, 50.0, epsilon=1, runs=200).violated


def now_and_then(chance, key, x):
    coin, key = jax.random.split(key)
    return jax.numpy.where(jax.random.uniform(coin) < chance * x, 0.3, LAPLACE(key, x))


@pytest.mark.parametrize("runs", [3000, pytest.param(300_000, marks=pytest.mark.slow)])
def test_what_the_runs_could_catch_is_caught(runs):
    """The faintest excess shows only if a common event is counted beside the luckiest one."""
    clean = audit(Partial(now_and_then, 0.0), 0.0, 1.0, epsilon=1, runs=runs)
    assert f"if its chance is above {clean.rarest:.1g}" in str(clean)
    assert "cannot rule out an excess" in str(clean)
    for seed in range(5):
        options = {"epsilon": 1, "runs": runs, "seed": seed}
        assert audit(Partial(now_and_then, clean.rarest), 0.0, 1.0, **options).violated
        assert audit(Partial(now_and_then, 0.0), 0.0, clean.faintest, **options).violated
        assert not audit(Partial(now_and_then, clean.rarest / 100), 0.0, 1.0, **options).violated


def test_the_keys_hash_is_splitmix64():
    """The reference implementation's first outputs from the state 1234567."""
    known = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    words = np.array([1234567], np.uint64).view(np.uint32)
    assert host_keys(words, range(3)).view(np.uint64).ravel().tolist() == known
    key = jax.random.wrap_key_data(words, impl=SPLITMIX)
    split = np.asarray(jax.random.key_data(jax.random.split(key, 3)))
    assert split.view(np.uint64).ravel().tolist() == known


@pytest.mark.slow
def test_a_sampler_that_needs_threefry_still_runs_in_jax():
    found = audit(lambda key, x: jax.random.poisson(key, x), 1.0, 9.0, epsilon=1, runs=2000)
    assert (found.violated, found.notes) == (True, ())
