"""The exact samplers, against the mass function, OpenDP and the privacy that they stand for."""

import itertools
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import scipy.special
import scipy.stats

from dpjax.privacy import discrete_noise, whole_noise
from dpjax.privacy.discrete_noise import GAUSSIAN, LAPLACE

SEED = bytes(32)


def draw(law, centre, parameter, size, bits=31):
    return discrete_noise.sample(
        law, [SEED], np.full((1, size), float(centre)), np.full((1, size), parameter), bits
    )[0]


def log_mass(law, centre, parameter, at):
    away = np.abs(at - centre)
    log = -(away**2) / (2 * parameter) if law is GAUSSIAN else -away / parameter
    return log - scipy.special.logsumexp(log)


def fit(draws, at, mass):
    """The p-value of χ², with the rare values pooled."""
    seen, expected = np.array([np.sum(draws == x) for x in at]), mass * len(draws)
    assert seen.sum() == len(draws)
    rare = expected < 5
    pooled = [np.r_[x[~rare], [x[rare].sum()] * int(rare.any())] for x in (seen, expected)]
    return scipy.stats.chisquare(*pooled).pvalue


@pytest.mark.parametrize("law", [GAUSSIAN, LAPLACE], ids=lambda law: law.name)
@pytest.mark.parametrize(("centre", "parameter"), [(0, 0.5), (0.3, 1.0), (0.9, 4.5)])
@pytest.mark.parametrize(("size", "bits"), [(300_000, 31), (1500, 2)])
def test_mass_function(law, centre, parameter, size, bits):
    """With two bits nearly every case is settled in fractions, as the far tails are."""
    at = np.arange(-90, 91)
    mass = np.exp(log_mass(law, centre, parameter, at))
    assert fit(draw(law, centre, parameter, size, bits), at, mass) > 1e-3


@pytest.mark.parametrize(
    ("law", "parameter", "peer"),
    [
        (GAUSSIAN, 2.0**39, scipy.stats.norm(0, 2**19.5)),
        (GAUSSIAN, 2.0**93, scipy.stats.norm(0, 2**46.5)),
        (LAPLACE, 7e5, scipy.stats.laplace(0, 7e5)),
    ],
    ids=["gaussian", "the trainer's widest", "laplace"],
)
def test_tails_at_the_scale_in_use(law, parameter, peer):
    draws = draw(law, 0.4, parameter, 10**6)
    for side, chance in itertools.product((-1, 1), (0.1, 1e-3, 2e-5)):
        beyond = int(np.sum(side * draws > peer.isf(chance)))
        assert scipy.stats.binomtest(beyond, len(draws), chance).pvalue > 1e-3
    assert scipy.stats.chisquare(np.bincount(draws % 16)).pvalue > 1e-3


@pytest.mark.parametrize("variance", [0.5, 17.0, 70.0**2])
@pytest.mark.parametrize(("size", "bits"), [(500_000, 31), (1500, 2)])
def test_mass_function_of_the_tables_sampler(variance, size, bits):
    at = np.arange(-450, 451)
    draws = whole_noise.sample(whole_noise.make_table(variance), SEED, size, bits)
    assert fit(draws, at, np.exp(log_mass(GAUSSIAN, 0, variance, at))) > 1e-3


@pytest.mark.parametrize("scale", [4.2, 31.999, 32, 2**23 - 0.5, 1.3 * 2**23, 2**47])
def test_no_chance_of_acceptance_passes_one(scale):
    table = whole_noise.make_table(float(scale) ** 2)
    assert len(table.bands) == 2**16
    slots = [*np.bincount(table.bands)[:-1].tolist(), *(mpmath.mpf(2) ** -j for j in range(1, 999))]
    for band, n in enumerate(slots):
        assert table.height * mpmath.exp(-((band * table.width / scale) ** 2) / 2) <= n


def test_the_last_slot_carries_the_tail_on(monkeypatch):
    """With two bands, a fifth of this law lies past the table."""
    monkeypatch.setattr(whole_noise, "_BANDS", 2)
    monkeypatch.setattr(whole_noise, "_SLOTS", 4)
    table, at = (
        whole_noise.Table(1.4, 1, 1, np.array([2, 1, 1]), np.array([0, 0, 1, 2])),
        np.r_[-9:10],
    )
    draws = whole_noise.sample(table, SEED, 5000)
    assert fit(draws, at, np.exp(log_mass(GAUSSIAN, 0, 1.4, at))) > 1e-3


@pytest.mark.parametrize("scale", [1.3 * 2**23, 2.0**47])
def test_whole_numbers_at_the_trainers_scales(scale):
    draws = whole_noise.whole_numbers(SEED, (10**6,), scale)
    edges = scipy.stats.norm.ppf(np.r_[0, 2e-5, 1e-3, 0.005:0.999:0.005, 0.999, 1 - 2e-5, 1])
    expected = len(draws) * np.diff(scipy.stats.norm.cdf(edges))
    assert scipy.stats.chisquare(np.histogram(draws / scale, edges)[0], expected).pvalue > 1e-3
    assert scipy.stats.chisquare(np.bincount(draws % 64)).pvalue > 1e-3
    assert len(np.unique(draws[: 10**5])) > 99_000  # so no chunk repeats another


@pytest.mark.parametrize(("law", "parameter"), [(GAUSSIAN, 1.5**2), (LAPLACE, 1.5)], ids=["g", "l"])
def test_agrees_with_opendp(law, parameter):
    """OpenDP takes no seed, so the level is one that chance never reaches."""
    import opendp.prelude as dp

    dp.enable_features("contrib")
    metric = dp.l2_distance if law is GAUSSIAN else dp.l1_distance
    space = dp.vector_domain(dp.atom_domain(T=int)), metric(T=int)
    theirs = getattr(dp.m, f"make_{law.name}")(*space, scale=1.5)([0] * 30_000)

    def same(ours):
        counts = [np.bincount(np.clip(x, -4, 4) + 4) for x in (ours, theirs)]
        return scipy.stats.chi2_contingency(counts).pvalue > 1e-9

    assert same(draw(law, 0, parameter, 200_000))
    assert not same(draw(law, 0, parameter * 1.2, 200_000))


def test_a_chance_far_below_any_float_is_still_decided():
    """e^−2000 is 2^−2885.4, and a float64 stops at 2^−1074."""

    def below(zeros):
        bits = itertools.chain([0] * (zeros - 8), [1], itertools.repeat(0))
        return discrete_noise.is_below(0, 8, bits, 1, Fraction(2000))

    assert below(2885)
    assert not below(2884)


@pytest.mark.parametrize("centre", [0, 0.37])
def test_the_discrete_gaussian_is_a_rounding_of_the_real_one(centre):
    """Variance σ² + 16 is N(centre, σ²), rounded by a kernel that does not know the centre."""
    with mpmath.workdps(30):

        def kernel(y, x, variance):
            total = mpmath.fsum(mpmath.npdf(k, x, variance**0.5) for k in range(-90, 91))
            return mpmath.npdf(y, x, variance**0.5) / total

        grid = mpmath.linspace(-30, 30, 61)  # for a Gaussian, a plain sum integrates to 1e-25
        for y in (0, 25):
            rounded = mpmath.fsum(mpmath.npdf(x, centre, 3) * kernel(y, x, 16) for x in grid)
            assert abs(rounded / kernel(y, centre, 9 + 16) - 1) < 1e-14
    assert GAUSSIAN.parameter(3) >= 9 + 16


@pytest.mark.parametrize("scale", [0.5, 3.0])
def test_the_discrete_laplace_loses_no_more_than_the_real_one(scale):
    at, centres = np.arange(-200, 201), np.linspace(0, 2, 81)

    def steepest(t):
        logs = np.array([log_mass(LAPLACE, centre, t, at) for centre in centres])
        return np.abs(np.diff(logs, axis=0)).max() / (centres[1] - centres[0])

    assert steepest(LAPLACE.parameter(scale)) <= 1 / scale < steepest(scale)


@pytest.mark.parametrize("law", [GAUSSIAN, LAPLACE], ids=lambda law: law.name)
@pytest.mark.parametrize("value", [0.0, -1e-300, math.pi, -1e9 / 3])
def test_results_lie_on_a_grid_that_the_value_does_not_move(law, value):
    noisy = discrete_noise.add(law, [SEED], np.full((1, 20_000), value), np.full((1, 20_000), 3.0))[
        0
    ]
    assert not (noisy * 2**18 % 1).any()
    assert (noisy * 2**17 % 1).any()
    peer = scipy.stats.norm if law is GAUSSIAN else scipy.stats.laplace
    assert scipy.stats.kstest(noisy, peer(value, 3).cdf).pvalue > 1e-3
