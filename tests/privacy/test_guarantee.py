import math

import pytest

from dpjax import InputError
from dpjax.privacy import Guarantee, calibrate, compose, gaussian_epsilon


def gaussian(multiplier):
    return Guarantee(gaussian_epsilon(multiplier, 1e-5), 1e-5, "row", mu=1 / multiplier)


def test_gaussians_compose_exactly():
    total = compose(*[gaussian(10)] * 100)
    assert (total.epsilon, total.delta) == (pytest.approx(4.377178, rel=1e-6), 1e-5)


def test_others_add_up():
    total = compose(Guarantee(0.5, 1e-6, "row"), *[gaussian(10)] * 100)
    assert (total.epsilon, total.delta) == pytest.approx((4.877178, 1.1e-5), rel=1e-6)
    assert total.mu is None


def test_one_release_without_a_guarantee_leaves_none():
    assert compose(gaussian(1), None) is None


@pytest.mark.parametrize("other", [{"unit": "task"}, {"unit": "row", "adjacency": "add-remove"}])
def test_different_neighbours_do_not_compose(other):
    with pytest.raises(InputError, match="different units"):
        compose(gaussian(1), Guarantee(1, 0, **other))


def test_gaussian_group_multiplies_the_sensitivity():
    _, guarantee = calibrate(1, 1, 1e-5, unit="row")
    assert guarantee.group(3).epsilon == pytest.approx(gaussian_epsilon(3.7306316 / 3, 1e-5))
    assert "3" in guarantee.group(3).unit


@pytest.mark.parametrize(("epsilon", "delta"), [(0.7, 1e-6), (0, 1e-6), (2, 0)])
def test_general_group_is_a_chain_of_neighbours(epsilon, delta):
    group = Guarantee(epsilon, delta, "row").group(4)
    assert group.epsilon == 4 * epsilon
    assert group.delta == pytest.approx(sum(math.exp(i * epsilon) * delta for i in range(4)))


def test_huge_group_promises_nothing():
    assert Guarantee(10, 1e-6, "row").group(1000).delta == 1


def test_printing_never_rounds_down():
    assert "epsilon=1.001, delta=1e-05" in str(Guarantee(1.00001, 1e-5, "row"))


@pytest.mark.parametrize("budget", [(math.nan, 0), (-1, 0), (1, math.nan), (1, 2)])
def test_nonsense_is_no_guarantee(budget):
    with pytest.raises(InputError):
        Guarantee(*budget, "row")
