"""The experiments at full size, against the authors' values and our own targets."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dpjax.sweep.charts import beside_paper, matched_reference
from dpjax.sweep.results import Results

pytestmark = pytest.mark.slow
HEADS = "noisyhead,dpsgd,ridge,zero"


@pytest.mark.parametrize(
    ("name", "words", "values"),
    [
        ("noisyhead_low_dim", ["N=1000,4000", "trials=500"], 10),
        ("noisyhead_high_dim", ["N=1000", "epsilon=0.01,1"], 2),
        ("noisyhead_early_stopping", ["T=1,141,481", "trials=64"], 3),
    ],
)
def test_published_is_within_a_tenth_of_the_authors_values(run, name, words, values):
    run(name, "method=published", *words)
    results = Results(Path("out"))
    table = beside_paper(results, matched_reference(results))
    assert len(table) == values
    assert (table.low > 0.9 * table.paper).all()
    assert (table.high < 1.1 * table.paper).all()


def test_the_largest_size_of_high_dim_is_finite(run):
    rows = run("noisyhead_high_dim", "N=2100", "epsilon=1", "trials=2")
    assert rows.excess_risk.between(0, 1e-3).all()
    assert rows.test_risk.between(0.7, 1.4).all()


def test_utility(run):
    rows = run(
        "noisyhead_utility", "N=16000", "epsilon=1", "trials=16", "lam=0.002", f"method={HEADS}"
    )
    risk = rows.groupby("method").test_risk.mean()
    assert risk[["noisyhead", "dpsgd"]].max() <= 0.11
    assert risk[["ridge", "zero"]].tolist() == pytest.approx([0.067, 1], rel=0.1)


def test_mnist(run):
    risk = (
        run("noisyhead_mnist", "epsilon=1", "trials=8", f"method={HEADS},mean")
        .groupby("method")
        .test_risk.mean()
    )
    assert risk["ridge"] < risk[["noisyhead", "dpsgd"]].min()
    assert risk[["noisyhead", "dpsgd"]].max() < risk["mean"]
    assert risk[["mean", "zero"]].tolist() == pytest.approx([0.093, 0.111], rel=0.03)


def test_poisoning(run):
    rows = run("noisyhead_poisoning", "method=published,ridge", "c=2", "p=2", "trials=100")
    change = rows.groupby("method")[["change", "change_shared_noise"]].mean()
    assert change.change["published"] == pytest.approx(0.0048, rel=0.1)
    assert change.change_shared_noise["published"] < 1e-6
    assert change.change["ridge"] == pytest.approx(change.change_shared_noise["ridge"])
    assert change.change["ridge"] > change.change["published"]


def test_attention_on_the_reference_workload(run):
    words = ["method=sketch,tree,mean", "N=4096,16384,131072", "D=4", "epsilon=1", "trials=6"]
    rmse = run("attention_rates", *words).groupby(["method", "N"]).rmse.mean()
    assert rmse["sketch", 2**14] <= 1.6e-3
    assert rmse["sketch", 2**17] <= 1.8e-4
    assert (rmse["tree"] >= 30 * rmse["sketch"]).all()
    assert rmse["mean", 2**14] == pytest.approx(2.3e-2, rel=0.05)
    assert pd.read_csv("out/slopes.csv").set_index("line").slope["sketch"] == pytest.approx(
        -1, abs=0.1
    )


def test_attention_tree(run):
    means = run("attention_tree", "N=512", "epsilon=1").groupby("method").mean(numeric_only=True)
    assert means.variance_over_formula.dropna().tolist() == pytest.approx([1, 1], rel=0.15)
    assert means.rmse["matrix"] < means.rmse["tree"]
    assert means.distance_rmse.notna().sum() == 2


@pytest.mark.parametrize(("key", "values", "exponent"), [("N", "2000,4000", -2), ("T", "20,80", 1)])
def test_at_the_papers_lam_the_risk_is_the_noises_variance(run, key, values, exponent):
    grid = {"N": 4000, "L": 64, "T": 40, "epsilon": 1, "trials": 64} | {key: values}
    rows = run("noisyhead_low_dim", "method=noisyhead", *(f"{k}={v}" for k, v in grid.items()))
    risk = rows.groupby(key).excess_risk.mean()
    assert np.polyfit(np.log(risk.index), np.log(risk), 1)[0] == pytest.approx(exponent, abs=0.25)


def test_three_private_layers_have_under_half_the_risk_of_one(run):
    words = ["method=transformer", "attention=linear", "layers=1,3", "N=16000", "epsilon=1"]
    risk = run("noisyhead_transformer", *words, "trials=2").groupby("layers").test_risk.mean()
    assert risk[3] < risk[1] / 2


def test_at_a_fixed_step_size_a_private_softmax_model_should_stop_early(run):
    model = "method=transformer attention=softmax layers=2 batch_size=32 step_size=0.02"
    words = f"{model} L=10 D=2 N=400 epsilon=1 T=10,150,3000 trials=8".split()
    risk = run("noisyhead_transformer", *words).groupby("T").test_risk.mean()
    assert 1.2 * risk[150] < min(risk[10], risk[3000])
