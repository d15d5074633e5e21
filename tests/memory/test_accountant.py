import math

import dp_accounting
import numpy as np
import pytest
import scipy.integrate
import scipy.stats

from dpjax import InputError, memory
from dpjax.memory import accounting
from dpjax.privacy import compose

TABLE = [
    (16, 3, 0.6612, 26.6, 1.4169),
    (32, 3, 0.3823, 44.7, 0.5347),
    (64, 3, 0.2312, 80.3, 0.2780),
    (64, 7, 0.3532, 81.2, 0.4306),
    (128, 5, 0.1878, 150.3, 0.2105),
]


def build(method, **options):
    return memory.mechanism(method, **{"N": 1000, "D": 2, "r": 1, "delta": 1e-5} | options)


@pytest.mark.parametrize(("epsilon", "T", "paper_z", "certified", "z"), TABLE)
def test_reference_values(epsilon, T, paper_z, certified, z):
    published = build("published", epsilon=epsilon, T=T)
    ours = build("brace", epsilon=epsilon, T=T, gamma=0.25)
    assert published.settings["z"] == pytest.approx(paper_z, rel=1e-3)
    assert published.guarantee.epsilon == pytest.approx(certified, rel=2e-3)
    assert ours.settings["z"] == pytest.approx(z, rel=1e-3)
    assert 0.9999 * epsilon <= ours.guarantee.epsilon <= epsilon


@pytest.mark.parametrize(
    ("order", "z", "gamma", "D"), [(2, 0.7, 0.25, 2), (1.2, 0.3, 0.6, 1), (12, 3, 0.02, 5)]
)
def test_divergence_matches_numerical_integration(order, z, gamma, D):
    def integrated(shift, spread):
        def integrand(x):
            p, q = scipy.stats.norm.logpdf(x, [0, shift], [z, z * spread])
            return math.exp(order * p + (1 - order) * q)

        total = scipy.integrate.quad(integrand, -60, 60, points=[-10, -3, 0, 3])[0]
        return math.log(total) / (order - 1)

    # The means differ by at most the smaller Δ, along one coordinate.
    spreads = np.exp(np.linspace(-gamma, gamma, 7))
    worst = max(integrated(min(1, s), s) + (D - 1) * integrated(0, s) for s in spreads)
    assert accounting.step_divergence(order, z, gamma, D) == pytest.approx(worst, rel=1e-6)


def test_small_gamma_tends_to_the_fixed_scale_answer():
    fixed = dp_accounting.rdp.RdpAccountant(np.linspace(1.01, 40, 4000))
    expected = fixed.compose(dp_accounting.GaussianDpEvent(2.0), 5).get_epsilon(1e-5)
    found = [accounting.smooth_epsilon(2.0, gamma, 2, 5, 1e-5) for gamma in (1e-2, 1e-4, 1e-8)]
    assert found == sorted(found, reverse=True)
    assert found[-1] == pytest.approx(expected, rel=1e-5)


def test_an_epsilon_under_the_floor_names_a_gamma_that_works():
    with pytest.raises(InputError, match=r"cost over 10\.4.*gamma=") as refusal:
        build("brace", epsilon=4, gamma=0.25)
    gamma = float(str(refusal.value).split("use gamma=")[1].split()[0])
    assert build("brace", epsilon=4, gamma=gamma).guarantee.epsilon <= 4


@pytest.mark.parametrize("method", ["brace", "ratio", "global", "endpoint"])
@pytest.mark.parametrize("epsilon", [0.01, 1, 1000])
def test_a_batch_has_one_guarantee(method, epsilon):
    shared = build(method, epsilon=epsilon, M=20).guarantee
    assert 0.999 * epsilon <= shared.epsilon <= epsilon
    one, each = (build(method, epsilon=epsilon, M=M, per_query=True).guarantee for M in (1, 20))
    assert 2 * epsilon < each.epsilon <= compose(*[one] * 20).epsilon * (1 + 1e-9)


@pytest.mark.parametrize("method", memory.FAMILY.methods)
def test_no_guarantee_without_noise_or_proof(method):
    assert build(method, epsilon=math.inf).guarantee is None
    assert (build(method, epsilon=1).guarantee is None) == (method in ("naive", "clean"))
