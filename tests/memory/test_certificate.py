import math

import fuzz_certificate as fuzz
import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import numpy as np
import pytest

from dpjax import memory
from dpjax.memory import sensitivity, walk
from dpjax.privacy import seeded_key


@pytest.mark.parametrize("shape", [(3, 1, 1.0), (60, 2, 1.0)])
@hypothesis.settings(max_examples=8)
@hypothesis.given(seed=st.integers(0, 2**32))
@pytest.mark.slow
@pytest.mark.guards
def test_it_bounds_the_change_and_is_smooth(shape, seed):
    worst, met = fuzz.search(np.random.default_rng(seed), 200, *shape)
    assert all(ratio <= 1 for ratio in worst.values()), worst
    assert met["both fire"] > 50
    assert met["one fires"] > 5
    assert met["fires, Δ < r"] > 5 or shape[0] == 3


def test_the_search_catches_a_bound_that_ignores_the_correction():
    def faulty(plan, *arguments):
        reference, step = walk.propose(plan, *arguments)
        return reference, step._replace(sensitivity=sensitivity.resting_bound(plan, step.size))

    assert fuzz.search(np.random.default_rng(0), 200, 60, 2, 1.0, faulty)[0]["change / Δ"] > 2


def exact_bound(bank, query, state, t, r, tau, gamma):
    """The certificate's definition in float64, with loops and no margins."""
    N, K = len(bank), min(len(bank), math.ceil(math.log(len(bank)) / gamma))
    inside = np.linalg.norm(bank - state, axis=1) <= r
    a = [2 * r / max(inside.sum() - k, 1) for k in range(K)]
    bounds = list(a)
    for k in range(K) if t > 1 and tau < (2 * t + 1) * r else ():
        j, centre, radius, gap = k + 1, query, 0.0, 0.0
        for step in range(t):
            distance = np.linalg.norm(bank - centre, axis=1)
            core, outer = distance <= r - radius, np.sum(distance <= r + radius)
            m = core.sum()
            others = outer - m + j if step else 1
            gap = (2 * r + gap) * others / (others + max(m - j, 0))
            centre = bank[core].mean(0) if m > 2 * j else centre
            radius = 2 * (r + radius) * math.log((outer + j) / (m - 2 * j)) if m > 2 * j else np.inf
        middle = np.linalg.norm(centre - (bank[inside].mean(0) if inside.any() else state))
        width = radius + sum(a[:j])
        if middle + width > tau:
            bounds[k] = min(2 * r, max(a[k], gap + tau) if middle - width <= tau else gap)
    decayed = np.exp(-gamma * np.arange(K + 1)) * [*bounds, 2 * r]
    return max(2 * r / N, decayed.max())


@pytest.mark.parametrize("kappa", [1e-4, 0.05, 128])
@pytest.mark.slow
@pytest.mark.guards
def test_it_is_close_to_its_definition(kappa):
    rng = np.random.default_rng(0)
    bank = np.repeat([[0.5, 0], [-1, 0]], 150, 0) + 0.05 * rng.normal(size=(300, 2))
    queries = rng.uniform(0, 0.4, (6, 2))
    options = {"r": 1, "T": 3, "kappa": kappa, "gamma": 0.5, "epsilon": 0.5, "delta": 1e-5}
    mechanism = memory.mechanism("published", N=300, D=2, M=6, per_query=True, **options)
    seen = memory.diagnose(mechanism, seeded_key(0), (bank, queries))
    tau, path = math.sqrt(3 * kappa), np.asarray(seen.trajectory, float)
    exact = [[exact_bound(bank, p[0], p[t - 1], t, 1, tau, 0.5) for t in (1, 2, 3)] for p in path]
    ratio = 2 / seen.effective_count / np.array(exact)
    assert ratio.min() >= 1
    assert ratio.max() < 1.02
    assert seen.fired.any() == (kappa < 1)


def test_the_closed_form_is_the_maximum_over_levels():
    for gamma in (0.01, 0.3, 2):
        options = {"N": 500, "D": 2, "r": 1, "epsilon": 1, "delta": 1e-5, "gamma": gamma}
        plan = walk.require_walk_plan(memory.mechanism("published", **options).kernel)
        m, k = np.arange(501), np.arange(2000)[:, None]
        expected = np.max(np.exp(-gamma * k) * 2 / np.maximum(m - k, 1), axis=0)
        found = sensitivity.resting_bound(plan, jnp.asarray(m))
        np.testing.assert_allclose(found, expected, rtol=0.01)
        assert (found >= expected).all()
