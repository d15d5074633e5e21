"""A pair that is not adjacent under the stated relation is refused."""

import itertools

import numpy as np
import pytest

from dpjax import InputError, privacy
from dpjax.audit import audit
from dpjax.audit.pairs import why_not_adjacent

ROWS = np.arange(12.0).reshape(6, 2)
CHANGED = np.where(ROWS < 2, np.nan, ROWS)


@pytest.mark.parametrize(
    ("a", "b", "adjacent"),
    [
        (ROWS, CHANGED, {"replace"}),
        (CHANGED, CHANGED[:-1], {"add_remove"}),
        (ROWS, ROWS[::-1], set()),
        (ROWS, ROWS + 1, {"linf"}),
        (np.zeros(2), np.array([0.5, -0.5]), {"l1", "linf"}),
        (np.uint8([1, 0]), np.uint8([0, 0]), {"replace", "l1", "linf"}),
        (0.1, 0.1 + 1, {"replace", "l1", "linf"}),
        (0.0, 1.001, {"replace"}),
        ([1, 2, 3], [1, 3], {"add_remove"}),
        ([], [[1, 2]], {"add_remove"}),
        (["a", "b"], ["a", "c"], {"replace"}),
        (list(ROWS), list(CHANGED), {"replace"}),
        ((ROWS, ROWS), (CHANGED, CHANGED), {"replace"}),
        ((ROWS, ROWS), (CHANGED, np.where(ROWS > 10, 0, ROWS)), set()),
        ({"x": ROWS, "public": np.ones(9)}, {"x": ROWS[1:], "public": np.ones(9)}, {"add_remove"}),
        ({"x": ROWS}, {"y": ROWS}, set()),
    ],
)
def test_each_relation(a, b, adjacent):
    for pair in ((a, b), (b, a)):
        names = ("replace", "add_remove", "l1", "linf")
        assert {name for name in names if not why_not_adjacent(*pair, name)} == adjacent


def test_added_rows_against_brute_force():
    for short, long in itertools.product(*(itertools.product((0, 1), repeat=n) for n in (2, 4))):
        within = short in itertools.combinations(long, 2)
        assert (not why_not_adjacent(np.array(short), np.array(long), "add_remove", 2)) == within


def private_sum(group):
    std, guarantee = privacy.calibrate(2, 1, 1e-3, unit="row")

    def kernel(key, rows):
        return rows.clip(-1, 1).sum() + round(std * np.random.default_rng(key).normal(), 1)

    return privacy.Mechanism(kernel, guarantee.group(group))


def test_five_changed_rows_do_not_accuse_a_correct_mechanism():
    pair, mechanism = (-np.ones(5), np.ones(5)), private_sum(1)
    with pytest.raises(InputError, match="guarantee states: they differ in 5 rows"):
        audit(mechanism, *pair, runs=2000)
    with pytest.raises(InputError, match="under l1: their distance is 10"):
        audit(mechanism.kernel, *pair, epsilon=1, adjacency="l1")
    with pytest.raises(InputError, match="guarantee is for replace; give the epsilon"):
        audit(mechanism, np.ones(4), np.ones(5), adjacency="add_remove")
    assert not audit(private_sum(5), *pair, runs=2000).violated
    unstated = audit(mechanism.kernel, *pair, epsilon=1, runs=2000)
    assert "only if A and B are neighbours, and they differ in 5 rows" in str(unstated)
    assert "only if" not in str(audit(mechanism, *pair, adjacency="any", runs=2000))
