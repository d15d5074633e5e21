from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from support import assert_refused, rows_of

from dpjax import sweep
from dpjax.sweep.intervals import paired


@pytest.mark.parametrize(("trials", "skewed"), [(5, False), (20, False), (100, True)])
def test_the_intervals_cover_at_their_rate(trials, skewed):
    """Means of 12 and 10, with a large part that a trial's two sides share."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(2000):
        noise = rng.chisquare(2, (3, trials)) / 2 - 1 if skewed else rng.normal(size=(3, trials))
        found = paired(12 + 2 * noise[0] + noise[1] / 2, 10 + 2 * noise[0] + noise[2] / 4)
        truths = {"difference": 2, "ratio": 1.2}.items()
        covered.append([found[f"{k}_low"] <= v <= found[f"{k}_high"] for k, v in truths])
    assert np.mean(covered, 0) == pytest.approx([0.95, 0.95], abs=0.015)


def test_a_ratio_to_a_mean_that_may_be_zero_has_no_bounds():
    found = paired(np.array([1.0, 2, 3]), np.array([-1.0, 0, 1.1]))
    assert (found["ratio_low"], found["ratio_high"]) == (-np.inf, np.inf)


@pytest.mark.slow
@pytest.mark.guards
def test_two_folders(toy, dpjax, figures):
    toy("N=20,50,100", "epsilon=1", "trials=60", out="A")
    toy("N=20,50", "epsilon=2", "trials=40", out="B")
    outcome = dpjax("compare", "A", "B")
    assert "different budgets" in outcome.out
    assert "1 of the 3 points of a" in outcome.out
    found = pd.read_csv("runs/compare/A-B/compare.csv").set_index("N").loc[50]
    a, b = (rows_of(out).query("N == 50").error.to_numpy()[:40] for out in "AB")
    interval = scipy.stats.ttest_rel(a, b).confidence_interval()
    assert [found.difference_low, found.difference_high] == pytest.approx(interval)
    # The two share their noise, so the ratio of its variances is found exactly.
    exact = (3.7306316 / 1.9938124) ** 2
    assert [found.ratio_low, found.ratio_high] == pytest.approx([exact] * 2, rel=1e-3)
    assert (found.a, found.b, found.trials) == ("epsilon=1", "epsilon=2", 40)
    (axes,) = sweep.compare("A", "B").plot().axes
    assert [line.get_xdata().tolist() for line in axes.lines] == [[20, 50]] * 2
    assert "data:image/png" in Path("runs/compare/A-B/compare.html").read_text()

    assert_refused(dpjax("compare", "A", "A"), "the same points")
    assert_refused(dpjax("compare", "A", "missing"), "missing is not a sweep's folder")
    Path("half/search").mkdir(parents=True)
    assert_refused(dpjax("compare", "A", "half"), "the search in half is unfinished")
    assert_refused(dpjax("compare", "A", "B", "--metric", "eror"), "did you mean 'error'")
    assert_refused(dpjax("compare", "A"), "two of the methods in A: gaussian")


def test_two_methods(toy, dpjax):
    toy("method=gaussian,other,exact")
    assert "equal" in dpjax("compare", "out", "method=gaussian,other").out
    found = sweep.compare("out", "gaussian", "exact", metric="mean").points
    assert found[["a", "b", "difference"]].values.tolist() == [["gaussian", "exact", 0]]
    assert_refused(dpjax("compare", "out", "gaussian", "exakt"), "did you mean 'exact'")
    assert_refused(dpjax("compare", "out", "gaussian", "exact"), "no point with")
