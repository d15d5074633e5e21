"""Task distributions, the simple methods, and the shared slope on tables."""

import itertools
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import assert_refused, rows_of, visits

from dpjax import noisyhead
from dpjax.noisyhead.prompts import gram_matrices
from dpjax.noisyhead.scaling import Columns, scale_rows
from dpjax.privacy import seeded_key

BUDGET = {"epsilon": 1, "delta": 1e-5}


@pytest.mark.slow
@pytest.mark.guards
def test_the_distributions_are_what_they_say():
    drawn = {name: tasks(seeded_key(0), 6000, 7, 5) for name, tasks in noisyhead.TASKS.items()}
    slopes, misfit = {}, {}
    for name, prompts in drawn.items():
        x, y = np.asarray(prompts.x, float), np.asarray(prompts.y, float)
        assert (np.mean(x**2) * 5, np.mean(y**2)) == pytest.approx((1, 1), abs=0.05)
        slopes[name] = (np.linalg.pinv(x) @ y[..., None])[..., 0]
        misfit[name] = np.mean((np.einsum("nld,nd->nl", x, slopes[name]) - y) ** 2)
    assert {name for name, value in misfit.items() if value > 1e-8} == {"noisy", "relu"}
    assert misfit["noisy"] == pytest.approx(0.5 * 2 / 7, rel=0.05)
    assert slopes["shifted"].mean() == pytest.approx(0.8, abs=0.02)
    assert np.mean(np.abs(slopes["sparse"]) > 1e-4) == pytest.approx(0.2, abs=0.002)
    variances = np.var(drawn["anisotropic"].x, (0, 1))
    assert variances[0] / variances[-1] == pytest.approx(25, rel=0.05)


def test_scalar_finds_the_best_multiple_and_least_squares_is_exact():
    L, D = 20, 5
    prompts = noisyhead.sample_prompts(seeded_key(0), 4000, L, D)
    head = noisyhead.fit(seeded_key(1), prompts, method="scalar", **BUDGET)
    np.testing.assert_allclose(head.gamma, np.eye(D) * D * L / (L + D - 1), rtol=0.05)
    exact = noisyhead.fit(seeded_key(1), prompts, method="least_squares", **BUDGET)
    np.testing.assert_allclose(noisyhead.predict(exact, prompts), prompts.target, atol=2e-3)


@pytest.mark.parametrize("reads", ["gram", "examples"])
def test_a_rows_examples_are_the_other_known_rows_of_its_task(reads):
    values, task = np.random.default_rng(0).normal(size=(9, 3)), np.array([0, 1] * 4 + [0])
    values[2, -1] = np.nan
    columns = Columns("t", "y", ("a", "b"), (None,) * 3, unscaled=True)
    features = scale_rows(columns, values, task, reads=reads).features
    assert reads == "gram" or not features.examples.x[~features.examples.mask].any()
    for row, gram in enumerate(gram_matrices(features)):
        others = values[(task == task[row]) & (np.arange(9) != row) & (np.arange(9) != 2)]
        np.testing.assert_allclose(gram, np.cov(others.T, bias=True), atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*seeded key")
@pytest.mark.slow
@pytest.mark.guards
def test_mixed_finds_a_shared_slope_in_any_units(tmp_path):
    rng, task = np.random.default_rng(0), np.repeat(np.arange(3000), 6)
    a, b = rng.normal(size=(2, len(task)))
    y = 2 * a + rng.normal(size=3000)[task] * b + 0.3 * rng.normal(size=len(task))
    table = pd.DataFrame({"t": task, "a": 1e5 * a + 1e7, "b": b / 1e3, "born": task % 50, "y": y})
    head = noisyhead.fit_table(seeded_key(0), table, task="t", target="y", method="mixed", **BUDGET)
    assert head.sizes[2] == 0
    assert head.slope[0] * head.sizes[-1] / head.sizes[0] == pytest.approx(2e-5, rel=0.05)
    noisyhead.save(tmp_path / "h", head)
    predicted = noisyhead.predict_table(noisyhead.load(tmp_path / "h"), table)
    assert np.mean((predicted - y) ** 2) < 0.8  # the true shared slope alone leaves 1.09·6/5


def test_tasks_of_two_rows_teach_a_slope():
    x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    table = {"t": np.arange(2000) // 2, "x": x, "y": 3 * x + noise}
    head = noisyhead.fit_table(
        seeded_key(0), table, task="t", target="y", method="pooled", **BUDGET
    )
    assert head.slope[0] * head.sizes[1] / head.sizes[0] == pytest.approx(3, rel=0.15)


def test_a_table_gets_mixed_from_python_and_the_command_whatever_the_options(dpjax):
    visits(200).to_csv("v.csv", index=False)
    words = "release noisyhead data=v.csv task=patient target=pressure epsilon=1 delta=1e-5"
    assert dpjax(*words.split(), "out=a").status == 0
    assert "mixed has no option T" in dpjax(*words.split(), "out=b", "T=3").err
    asked = {"task": "patient", "target": "pressure", "epsilon": 1, "delta": 1e-5}
    fitted = noisyhead.fit_table(seeded_key(0), "v.csv", **asked)
    assert type(noisyhead.load("a")) is type(fitted) is noisyhead.Mixed


def risk_of(tasks, N, L, D, trials=1, **options):
    both = noisyhead.featurize(noisyhead.TASKS[tasks](seeded_key(0), N + 4000, L, D))
    train, test = both.take(slice(N)), both.take(slice(N, None))
    heads = [noisyhead.fit(seeded_key(i), train, **BUDGET | options) for i in range(trials)]
    return np.mean([(head.predict(test) - test.target) ** 2 for head in heads])


@pytest.mark.slow
@pytest.mark.guards
def test_the_defaults_learn_from_few_prompts():
    L, D = 20, 5
    best = (D - 1) / (L + D - 1)  # of any head; zero has 1
    assert risk_of("isotropic", 1000, L, D, 4) < 1.3 * best
    assert risk_of("isotropic", 1000, L, D, 4, method="dpsgd") < 1.3 * best
    assert risk_of("isotropic", 1000, L, D, 4, method="noisyhead") < 2 * best


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(1000, 31, 5), (16000, 126, 5), (4000, 63, 20)])
def test_default_dpsgd_is_within_30_percent_of_shrunk(sizes):
    for tasks, epsilon in itertools.product(noisyhead.TASKS, (0.25, 1, 4)):
        rival, ours = (
            risk_of(tasks, *sizes, 8, method=method, epsilon=epsilon)
            for method in ("dpsgd", "shrunk")
        )
        assert rival < 1.3 * ours, (tasks, epsilon)


def test_least_squares_nears_the_bayes_rule_on_noisy_labels():
    rng, (N, L, D) = np.random.default_rng(0), (4000, 20, 5)
    x = rng.normal(size=(N, L + 1, D))
    y = np.einsum("nld,nd->nl", x, rng.normal(size=(N, D))) + 4 * rng.normal(size=(N, L + 1))
    prompts = noisyhead.Prompts(x[:, 1:], y[:, 1:], x[:, 0], y[:, 0])

    def ridge_risk(lam):
        transposed = prompts.x.swapaxes(1, 2)
        matrix = transposed @ prompts.x + lam * np.eye(D)
        slopes = np.linalg.solve(matrix, transposed @ prompts.y[..., None])[..., 0]
        return np.mean((np.sum(slopes * prompts.query, 1) - prompts.target) ** 2)

    model = noisyhead.fit(seeded_key(0), prompts, method="least_squares", **BUDGET)
    risk = np.mean((noisyhead.predict(model, prompts) - prompts.target) ** 2)
    bayes, plain = ridge_risk(16), ridge_risk(0)
    assert bayes < risk < (bayes + plain) / 2


@pytest.mark.slow
@pytest.mark.guards
def test_a_model_that_learnt_nothing_says_so_to_whoever_predicts(dpjax, strong_key):
    table = visits(12)
    table.to_csv("v.csv", index=False)
    asked = {"task": "patient", "target": "pressure", "delta": 1e-5}
    noisyhead.save("empty", noisyhead.fit_table(strong_key(), table, epsilon=0.01, **asked))
    noisyhead.save("full", noisyhead.fit_table(strong_key(), visits(200), epsilon=8, **asked))
    assert "learnt nothing" in dpjax("predict", "empty", "v.csv").err
    assert "learnt nothing" not in dpjax("predict", "full", "v.csv").err


@pytest.mark.slow
@pytest.mark.guards
def test_the_report_says_when_nothing_beats_the_own_mean(dpjax):
    table = visits(200)
    table.assign(pressure=np.random.default_rng(0).normal(size=len(table))).to_csv("v.csv")
    words = "experiment=noisyhead_table data=v.csv task=patient target=pressure method=scalar"
    outcome = dpjax("run", *words.split(), "epsilon=1", "trials=4", "out=o", "wandb.mode=disabled")
    assert "no private method beats each task's own mean" in outcome.err
    assert "no private method beats" in Path("o/report.html").read_text("utf-8")


def risks(dpjax, name, *words, by="method"):
    outcome = dpjax("run", f"experiment=noisyhead_{name}", *words, "out=o", "wandb.mode=disabled")
    assert outcome.status == 0, outcome.err
    return rows_of("o").groupby(by).test_risk.mean()


@pytest.mark.slow
def test_a_users_tasks_and_another_length_at_test(dpjax):
    Path("mine.py").write_text(
        "from dpjax import noisyhead\n"
        "def doubled(key, N, L, D):\n"
        "    p = noisyhead.sample_prompts(key, N, L, D)\n"
        "    return noisyhead.Prompts(p.x, 2 * p.y, p.query, 2 * p.target)\n"
    )
    words = ["method=ridge", "N=4000", "L=40", "D=2", "epsilon=1", "trials=8", "--config-dir", "."]
    assert_refused(dpjax("run", "experiment=noisyhead_utility", "tasks=sparce"), "sparse")
    risk = risks(dpjax, "utility", *words, "lam=1e-6", "test_tasks=mine:doubled", "test_L=4").ridge
    c = 40 / 41  # of D·I; on the circle the risk is (1 − c)² + c²/L
    assert risk == pytest.approx(4 * ((1 - c) ** 2 + c**2 / 4), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["low_dim N=64 D=2", "poisoning N=64 D=2 L=8 c=2 p=1", "mnist N=64 D=4 L=20"]
)
def test_every_method_runs_in_the_other_experiments(dpjax, name):
    name, *words = name.split()
    words += [
        "method=shrunk,mixed,least_squares,transformer",
        "attention=softmax",
        "layers=1",
        "T=3",
    ]
    outcome = dpjax(
        "run",
        f"experiment=noisyhead_{name}",
        *words,
        "epsilon=1",
        "trials=2",
        "out=o",
        "wandb.mode=disabled",
    )
    assert outcome.status == 0, outcome.err
    rows = rows_of("o")
    assert rows.method.nunique() == 4
    assert all(map(math.isfinite, rows["change" if name == "poisoning" else "test_risk"]))
