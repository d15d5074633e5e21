"""A user's method in every experiment and claim. A wrapper gives the rows of what it wraps."""

import importlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from small import SMALL, write_inputs
from support import rows_of

from dpjax import audit
from dpjax.falsify.run import find_cases
from dpjax.sweep.experiment import experiment_files

pytestmark = pytest.mark.slow

# By family: a method of ours, its wrapper, and the manual's method.
METHODS = {
    "noisyhead": ("noisyhead", "wrap:head", "head:scalar"),
    "attention": ("sketch", "wrap:sketch", "attend:noisy_mean"),
    "memory": ("brace", "wrap:brace", "recall:one_step"),
    "text": ("exponential", "wrap:exponential", "noise:common_only"),
}


def test_no_experiment_is_left_out():
    own_code = {
        name for name, path in experiment_files(None).items() if "module:" not in path.read_text()
    }
    # Those of the auditor test mechanisms, and the trade-off needs three downloaded models.
    # tests/generation runs that family's rules in its experiment.
    tested_here = {name for name in own_code if not name.startswith(("audit_", "generation_"))}
    assert tested_here == {*SMALL, "text_tradeoff"}


@pytest.mark.parametrize("name", SMALL)
def test_in_an_experiment(mine, name, tiny, request):
    if name == "attention_llm":
        request.getfixturevalue("smol")
    write_inputs()
    methods = ("tree", "wrap:tree") if name == "attention_tree" else METHODS[name.split("_")[0]]
    key = "mechanism" if name.startswith("text") else "method"
    words = [
        f"{key}={','.join(methods)}",
        *SMALL[name].format(tiny=tiny).split(),
        "epsilon=2",
        "trials=2",
    ]
    if name == "attention_intents":
        words.append("degree=1")  # for the sketch, which is not among its own methods
    if name in ("noisyhead_mnist", "noisyhead_poisoning"):
        words.append("residual_bound=0.5")  # or the experiment would choose one for ours alone
    if name == "noisyhead_transformer":
        words = [word for word in words if not word.startswith(("layers=", "attention="))]
    outcome = mine("run", f"experiment={name}", *words)
    assert outcome.status == 0, outcome.err

    rows, metrics = rows_of("out"), json.loads(Path("out/sweep.json").read_text())["metrics"]
    metrics = ["epsilon_certified", *(metric for metric in metrics if "seconds" not in metric)]
    ours, wrapped, *own = (
        rows[rows[key] == method][metrics].reset_index(drop=True) for method in methods
    )
    pd.testing.assert_frame_equal(wrapped, ours)
    for theirs in own:
        assert theirs.epsilon_certified.tolist() == pytest.approx([2] * len(ours), rel=1e-4)
        assert np.isfinite(theirs[metrics[1:]]).any(axis=1).all()
    assert methods[-1] in Path("out/report.html").read_text()


@pytest.mark.parametrize("family", METHODS)
def test_in_an_audit_and_the_conformance_check(mine, family):
    method = METHODS[family][2]
    outcome = mine("audit", family, f"method={method}", "--runs", "2e4", "--out", "audit")
    assert outcome.status == 0, outcome.err
    worst = json.loads(Path("audit/audit.json").read_text())["audits"][0]
    assert worst["verdict"] == "no violation found"
    assert worst["lower_bound"] > 0.1
    assert audit.check_method(method, importlib.import_module(f"dpjax.{family}").FAMILY, runs=2**14)


def test_every_claim_with_a_method_takes_a_users():
    cases = [case for case in find_cases([], None) if {"method", "mechanism"} & set(case.keys)]
    assert len(cases) == 19
    assert all(case.experiment.family for case in cases)


@pytest.mark.parametrize(
    ("claim", "words", "verdict"),
    [
        ("attention.error_rate", "method=attend:noisy_mean", "refuted"),
        ("attention.tree_error", "method=wrap:tree", "supported"),
        ("memory.published_private", "method=recall:one_step", "supported"),
        ("memory.boundary_jump", "method=recall:one_step", "supported"),
        ("noisyhead.early_stopping", "method=head:scalar", "refuted"),
        ("noisyhead.poisoning", "method=wrap:head", "supported"),
        ("text.metric_privacy", "method=noise:common_only", "supported"),
        ("text.metric_privacy", "method=noise:common_only overspend=2", "refuted"),
    ],
)
def test_in_a_claim(mine, claim, words, verdict):
    outcome = mine("falsify", claim, "quick=true", *words.split())
    assert outcome.status == 0, outcome.err
    assert json.loads(Path("out/verdicts.json").read_text())[0]["verdict"] == verdict
