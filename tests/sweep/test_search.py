"""`tune` and `solve`, on experiments whose answers have a closed form."""

import contextlib
import itertools
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
from support import assert_refused, rows_of

from dpjax import InputError, privacy, sweep
from dpjax.sweep.candidates import Score, from_defaults
from dpjax.sweep.solving import crossing, lattice

OFF = "wandb.mode=disabled"
NARROW, WIDE = (lattice(low, high, 0.05, True) for low, high in ((1000, 16000), (60, 128000)))


def solved(curve, xs, start, level):
    steps, asked = crossing(xs, start, level), []
    try:
        asked.append(next(steps))
        while True:
            asked.append(steps.send(curve(asked[-1])))
    except StopIteration as stop:
        return stop.value, asked


@pytest.mark.parametrize("xs", [NARROW, WIDE], ids=["narrow", "wide"])
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.slow
@pytest.mark.guards
def test_solves_interval_covers_with_a_third_of_a_grids_trials(xs, shared):
    """The mean is 0.02 + 300/N. Points share their noise, as over ε, or do not, as over N."""
    rng, covered, used = np.random.default_rng(0), [], []
    quantile = scipy.stats.t.ppf(0.975, 49)
    for _ in range(600):
        truth, common = rng.uniform(2000, 8000), rng.chisquare(5, 50) / 5

        def curve(N, common=common):
            trials = (0.02 + 300 / N) * (common if shared else rng.chisquare(5, 50) / 5)
            return trials.mean(), quantile * trials.std(ddof=1) / math.sqrt(50)

        found, asked = solved(curve, xs, 4000, 0.02 + 300 / truth)
        covered.append(found.low <= truth <= found.high)
        used.append(len(asked))
    # Noise of its own at each point gives several crossings, and the interval spans them all.
    assert np.mean(covered) == pytest.approx(0.95 if shared else 0.975, abs=0.02)
    assert max(used) < len(xs) / 3


def test_a_target_outside_the_range_or_on_a_step():
    assert solved(lambda N: (1.0, 0.0), WIDE, 4000, 0.5)[0].value == math.inf
    assert solved(lambda N: (math.nan, math.nan), WIDE, 4000, 0.5)[0].value == math.inf
    assert solved(lambda N: (0.1, 0.0), WIDE, 4000, 0.5)[0][:3] == (60, 0, 60)
    step, _ = solved(lambda N: (float(N < 777), 0.0), WIDE, 4000, 0.5)
    assert step.low < 777 <= step.high < 1.06 * step.low


CURVATURES = np.logspace(0, -1.3, 6)
OPTIMUM = np.full(6, CURVATURES.sum() ** -0.5)


def descent_risk(lam, clip, rate):
    """The expected risk after 100 noisy steps on a quadratic. Clipping scales its gradient."""
    kept = clip / math.hypot(clip, 1)
    pull = rate * (kept * CURVATURES + lam)
    if pull.max() >= 2:
        return math.inf
    mean = OPTIMUM * rate * kept * CURVATURES / pull * (1 - (1 - pull) ** 100)
    variance = (0.05 * rate * clip) ** 2 * sum((1 - pull) ** (2 * step) for step in range(100))
    return 0.04 + CURVATURES @ ((mean - OPTIMUM) ** 2 + variance) + 0.05 * (1 - kept) ** 2


def clipped_mean_risk(bound, share):
    """A share of the budget goes to the sum, and the rest to the count."""
    if share >= 1:
        return math.inf
    bias = 1 - bound / math.hypot(bound, 1)
    return 0.01 + bias**2 + (0.03 * bound) ** 2 * (1 / share + 4 / (1 - share))


@pytest.mark.parametrize(
    ("risk", "good"), [(descent_risk, [1e-3, 1, 0.3]), (clipped_mean_risk, [1, 0.3])]
)
def test_the_default_search_recovers_from_defaults_that_are_all_far_off(risk, good):
    best = scipy.optimize.minimize(lambda x: risk(*np.exp(x)), np.log(good), method="Nelder-Mead")
    for factors in itertools.product([1 / 300, 1000], repeat=len(good)):
        candidates = from_defaults(dict(enumerate(np.multiply(good, factors))), seed=0)
        risks = [risk(*next(candidates).values())]
        with contextlib.suppress(StopIteration):
            while len(risks) < 40 * len(good):
                risks.append(risk(*candidates.send(Score(1, risks[-1])).values()))
        assert min(risks) < 1.1 * best.fun, factors


@pytest.fixture
def search(dpjax, toy_dir):
    return lambda command, *words: dpjax(command, "-cd", toy_dir, OFF, *words)


@pytest.mark.slow
@pytest.mark.guards
def test_solve_finds_the_closed_form(search, dpjax):
    words = ("experiment=toy", "N=100,200", "epsilon=interval(0.1,8)", "trials=400")
    assert search("solve", *words, "--at-most", 1e-3).status == 0
    found = sweep.load("runs/toy_solve").found.set_index("N")
    for N in (100, 200):
        least = privacy.gaussian_epsilon(N * math.sqrt(1e-3), 1e-5)
        assert found.low[N] < least < found.high[N] < 1.25 * found.low[N]
    assert "a grid as fine has 184" in dpjax("report", "runs/toy_solve").out
    assert len(sweep.load("runs/toy_solve").points) < 184 / 3


@pytest.mark.slow
@pytest.mark.guards
def test_tune_finds_the_best_shrinkage_with_equal_effort_and_unseen_trials(search):
    assert search("tune", "experiment=shrink", "trials=300", "--candidates", 14).status == 0
    found = sweep.load("runs/shrink_tune").found.set_index("method")
    assert found.candidates.to_dict() == {"scaled": 14, "divided": 14, "plain": 0}
    # The mean 1 is seen with noise of variance 4: a fifth of that is best, with an error of 0.8.
    assert found.error[["scaled", "divided"]].tolist() == pytest.approx([0.8, 0.8], abs=0.12)
    assert found.low["plain"] < 4 < found.high["plain"]
    tried, final = rows_of("runs/shrink_tune/search"), rows_of("runs/shrink_tune")
    assert not set(tried.seen) & set(final.seen)
    assert len(sweep.compare("runs/shrink_tune", "scaled", "divided").points) == 1


GREEDY = """
from dpjax import privacy
def greedy(problem, *, unit=1.0, factor=300.0, spend=0.5, steps=1):
    factor = factor or unit
    _, guarantee = privacy.calibrate(1.0, spend * problem.epsilon, 1e-5, unit="row")
    return privacy.Mechanism(lambda key, seen: factor * (1 + (seen - 1) / spend), guarantee)
"""


def test_tune_keeps_to_the_budget_and_skips_an_option_that_only_sets_another(search, dpjax):
    Path("mine.py").write_text(GREEDY)
    words = ("experiment=shrink", "method=mine:greedy,plain", "trials=4", "out=out")
    assert search("tune", *words, "--candidates", 16).status == 0
    tried = sweep.load("out/search").points
    assert tried["options.unit"].nunique() == 1
    assert tried.loc[tried.error.idxmin()].epsilon_certified > 1
    assert sweep.load("out").points.epsilon_certified.max() <= 1
    told = dpjax("compare", "out").out
    assert "Not searched for mine:greedy, and so at their defaults: steps." in told
    assert "The search for mine:greedy had not settled" in told


POOR = """
from dpjax import noisyhead
def poor(problem, *, lam: float = 1.0, clip: float = 100.0, rate: float = 1e-4):
    options = {"lam": lam, "gradient_bound": clip, "step_size": rate}
    return noisyhead.FAMILY.build("dpsgd", problem, **options)
"""


@pytest.mark.slow
def test_tuning_poor_defaults_matches_options_that_were_set_by_hand(dpjax):
    Path("mine.py").write_text(POOR)
    words = ("experiment=noisyhead_utility", "N=1000", "epsilon=1", "trials=20", OFF)
    by_hand = ("method=dpsgd", "options.gradient_bound=0.119", "options.lam=1e-5")
    assert dpjax("run", *words, *by_hand, "out=hand").status == 0
    assert dpjax("tune", *words, "method=mine:poor", "out=tuned").status == 0
    assert rows_of("tuned").test_risk.mean() < 1.1 * rows_of("hand").test_risk.mean()


@pytest.mark.slow
@pytest.mark.guards
def test_more_candidates_go_on_and_other_methods_keep_their_answers(search):
    words = ("tune", "experiment=shrink", "options.factor=interval(0.1,1)")
    search(*words, "method=scaled,plain", "--candidates", 1)
    before = rows_of("runs/shrink_tune/search")
    search(*words, "method=scaled", "--candidates", 5)
    after = rows_of("runs/shrink_tune/search")
    assert len(after) == 5 * len(before) == 5 * len(after.merge(before))
    results = sweep.load("runs/shrink_tune")
    assert results.points.method.tolist() == ["plain", "scaled"]
    best = json.loads(after.groupby("options").error.mean().idxmin())["factor"]
    assert results.found.set_index("method").best["scaled"] == f"options.factor={best}"


@pytest.mark.slow
@pytest.mark.guards
def test_hydras_optuna_sweeper_is_tune(search):
    hydra = ("-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=random", "hydra.run.dir=best")
    sweeper = ("hydra.sweeper.direction=maximize", "+hydra.sweeper.params.noise=choice(1,3,2)")
    assert search("run", "experiment=shrink", "method=plain", *hydra, *sweeper).status == 0
    assert sweep.load("best").found[["candidates", "best"]].values.tolist() == [[3, "noise=3"]]


@pytest.mark.slow
@pytest.mark.guards
def test_tuning_on_a_file_says_that_it_is_not_private(search):
    Path("shift.txt").write_text("1")
    words = ("experiment=toy", "shift=shift.txt", "delta=interval(1e-6,1e-3)", "out=out")
    assert "Tuning is not private" in search("tune", *words, "--candidates", 2).err
    assert "Tuning is not private" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run epsilon=interval(1,2)", "for dpjax tune or dpjax solve"),
        ("tune method=plain", "nothing to tune"),
        ("tune options.factr=interval(1,2)", "did you mean 'factor'"),
        ("tune options.factor=interval(2,1)", "low < high"),
        ("tune options.factor=tag(log,interval(0,1))", "above 0"),
        ("tune --metric eror", "did you mean 'error'"),
        ("run hydra/sweeper=optuna hydra/sweeper/sampler=random", "searches ranges"),
        ("tune --candidates 0", "candidates must be"),
        ("tune epsilon=interval(-2,-1) --candidates 2", "every candidate"),
        ("solve --for noise", "--at-most"),
        ("solve --at-most 1", "name the key"),
        ("solve --for method --at-most 1", "number to solve for"),
        ("solve --for noise noise=3 --at-most 1", "noise=interval(LOW,HIGH)"),
        ("solve --for noise --at-most 1 trials=1", "at least 2"),
    ],
)
def test_bad_input(search, words, cause):
    assert_refused(search(*words.split(), "experiment=shrink"), cause)


def test_a_search_and_a_sweep_do_not_share_a_folder(search):
    search("run", "experiment=shrink", "method=plain", "out=out")
    assert_refused(search("tune", "experiment=shrink", "out=out"), "a folder of dpjax run")


@pytest.mark.slow
@pytest.mark.guards
@pytest.mark.parametrize(
    "words", ["tune --candidates 10 method=scaled", "solve method=plain --for noise --at-least 9"]
)
def test_a_killed_search_resumes_and_repeats_no_saved_trial(words, search, toy_dir):
    words = [*words.split(), "experiment=shrink"]
    search(*words, "out=whole")
    command = [sys.executable, "-m", "dpjax", *words, "-cd", toy_dir, "out=killed", OFF]
    assert subprocess.run(command, env=os.environ | {"KILL_AT": "25"}).returncode == -9
    assert len(list(Path("killed").glob("**/points/*.parquet"))) == 3
    Path("calls").unlink()
    search(*words, "out=killed")
    pd.testing.assert_frame_equal(sweep.load("killed").found, sweep.load("whole").found)
    points = len(list(Path("killed").glob("**/points/*.parquet")))
    assert Path("calls").stat().st_size == 8 * (points - 3) + 3  # one check of each saved point


@pytest.mark.slow
@pytest.mark.guards
def test_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")

    def fit(key, N=1, rate=0):
        return {"Accuracy": -((rate - 0.3) ** 2), "error": math.nan if N > 200 else 1 / N}

    tuned = sweep.tune(fit, search={"rate": (0.0, 1.0)}, trials=2)
    assert tuned.points.rate.item() == pytest.approx(0.3, abs=0.05)
    found = sweep.compare(
        tuned, sweep.run(fit, rate=[0.3, 0.9], trials=2), metric="Accuracy"
    ).points
    assert found.set_index("b").verdict["rate=0.9"] == "a is higher"
    with pytest.raises(InputError, match="tuned for the highest Accuracy"):
        sweep.tune(fit, search={"rate": (0.0, 1.0)}, metric="error")

    asked = {"metric": "error", "at_most": 0.02, "trials": 2}
    least = sweep.solve(fit, "N", between=(10, 190), **asked).found.iloc[0]
    assert least.low <= 50 <= least.high <= 52
    with pytest.raises(RuntimeError, match="the mean is NaN"):
        sweep.solve(fit, "N", between=(10, 10000), **asked)

    def missed(key, N=1):
        return float(jax.random.uniform(key) < 5 / N)

    rare = sweep.solve(missed, "N", at_most=0.01, between=(5, 2000), trials=20).found.iloc[0]
    assert rare.low <= 500 <= rare.high
    assert "rare event" in rare.note
