"""The bound that holds at any stopping time, against exact and simulated counts."""

import math

import numpy as np
import pytest
import scipy.stats

from dpjax.audit.bounds import anytime_bound


def test_the_exact_chance_of_ever_passing_the_truth():
    """Every path of 150 runs, where one side alone shows the event, at odds of e to 1."""
    up, alive, passed = 1 / (1 + math.exp(-1)), np.ones(1), 0
    least = 0  # of the hits that pass, which grows with the runs
    for runs in range(1, 151):
        alive = np.convolve(alive, [1 - up, up])
        while least <= runs and anytime_bound(least, runs - least, 0, runs, 0, 0.2) <= 1:
            least += 1
        passed, alive[least:] = passed + alive[least:].sum(), 0
    assert 0.01 < passed <= 0.2


@pytest.mark.slow
@pytest.mark.guards
@pytest.mark.parametrize(("shared", "delta"), [(0, 0), (0.1, 0), (0.02, 0.05)])
def test_looking_often_fools_a_fixed_size_test_and_not_this(shared, delta):
    rng, seldom = np.random.default_rng(0), 0.1
    often = math.e * seldom + delta
    cells = [shared, often - shared, seldom - shared, 1 - often - seldom + shared]
    steps, ours, naive = np.geomspace(20, 10**5, 25).astype(int), 0, 0
    for _ in range(60):
        both, first, second, _ = rng.multinomial(steps, cells).cumsum(0).T
        counts = list(zip(both + first, both + second, both, steps.cumsum(), strict=True))
        ours += any(anytime_bound(*each, delta, 0.1) > 1 for each in counts)
        gains = (both + first - delta * steps.cumsum()) - math.e * (both + second)
        spread = np.sqrt(
            np.cov([1, 1, 0, 0] - math.e * np.array([1, 0, 1, 0]), aweights=cells, ddof=0)
        )
        naive += (gains > scipy.stats.norm.isf(0.1) * spread * np.sqrt(steps.cumsum())).any()
    assert ours <= 6 < naive


def test_it_closes_in_on_the_truth_and_shared_keys_help():
    apart, shared = (anytime_bound(3e5, 2.7e5, both, 1e6, 0, 0.05) for both in (81_000, 2.7e5))
    assert 0.09 < apart < shared < math.log(3 / 2.7)
    assert anytime_bound(3e5, 1e5, 0, 1e6, 0.1, 0.05) == pytest.approx(math.log(2), abs=0.02)
    assert anytime_bound(100, 100, 0, 1000, 0, 0.05) == anytime_bound(0, 0, 0, 0, 0, 0.05) == 0
