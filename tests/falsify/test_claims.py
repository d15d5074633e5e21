import collections
import json
import math
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from support import rows_of

from dpjax.experiments.noisyhead import synthetic
from dpjax.falsify.run import find_cases, request_for
from dpjax.sweep.grid import read_engine

ROOT = Path(__file__).parents[2]
REFUTED = {
    "attention.published_private",
    "memory.published_private",
    "noisyhead.feature_norm",
    "noisyhead.high_dim_learning",
    "noisyhead.risk_bound",
    "noisyhead.softmax_rate",
}


def judged(dpjax, *words):
    outcome = dpjax("falsify", *words, "out=out", "wandb.mode=disabled")
    assert outcome.status == 0, outcome.err
    return json.loads(Path("out/verdicts.json").read_text())[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", [case.name for case in find_cases([], None)])
def test_the_control_flips_the_verdict(dpjax, name, request):
    if name.startswith("text"):
        request.getfixturevalue("smol")
    control = judged(dpjax, name, "quick=true", "control=true")
    found = [control["control_of"], control["verdict"]]
    assert found == (["refuted", "supported"] if name in REFUTED else ["supported", "refuted"])


def test_the_manual_and_the_readme_give_each_claims_kind_and_verdict():
    manual, counts = (ROOT / "docs" / "claims.md").read_text("utf-8"), collections.Counter()
    for case in find_cases([], None):
        claim = case.claim
        (row,) = [line for line in manual.splitlines() if line.startswith(f"| `{case.name}`")]
        statement, kind, verdict, _, _, notes = row.split(" | ")
        assert claim.statement in statement
        assert claim.caveat in notes
        assert kind == claim.kind
        assert ("refuted" if case.name in REFUTED else "supported") in verdict
        assert (f"### {case.name}\n" in manual) == (case.name in REFUTED)
        counts[claim.kind, case.name in REFUTED] += 1
    refuted, others = counts["published", True], counts["published", False]
    sentence = f"Of {refuted + others} published claims put on trial, {refuted} are refuted"
    assert sentence in (ROOT / "README.md").read_text("utf-8")


@pytest.mark.parametrize("name", ["risk_bound", "low_dim_rate", "high_dim_rate"])
def test_a_theorem_is_tested_at_a_step_size_that_it_allows(name):
    (case,) = find_cases([f"noisyhead.{name}"], None)
    engine, _, given = read_engine({}, None)
    for config in request_for(case, None, engine, given, Path("out")).configs():
        used = case.experiment.prepare(config).derived
        assert used["step_size"] < used["lam"] / (2 * used["lam"] + used["feature_bound"] ** 2) ** 2


@pytest.mark.slow
def test_a_head_that_learns_nothing_does_not_pass_for_robust(dpjax):
    entry = judged(dpjax, "noisyhead.poisoning_learning", "quick=true", "method=zero")
    assert [check["verdict"] for check in entry["checks"]] == ["supported", "inconclusive"]
    assert entry["estimate"] == pytest.approx(1)


def test_feature_norm_matches_the_closed_forms(dpjax):
    words = ["L=50,400,1600", "D=5", "tau=0.5", "failure_probability=1", "trials=30"]
    judged(dpjax, "noisyhead.feature_norm", *words)
    means = rows_of("out/noisyhead.feature_norm").groupby("L")[["square", "clipped"]].mean()
    L = means.index.to_numpy()
    np.testing.assert_allclose(means.square, (1 - 1 / L) / 5 + 1.25 / L, rtol=0.04)
    # For a long prompt ‖Z‖ is ‖w‖/D.
    G = math.sqrt(2 * math.log(1600**3) / 1600) * (1 + math.sqrt(math.log(1600**2)) / 5)
    assert means.clipped[1600] == pytest.approx(scipy.stats.chi2.sf((5 * G) ** 2, 5), abs=0.02)
    np.testing.assert_allclose(means.clipped, [0.001, 0.27, 0.82], atol=0.025)


def test_the_papers_own_step_size_is_past_what_its_theorem_allows():
    used = synthetic.low_dim.prepare(synthetic.Config(method="published")).derived
    limit = used["lam"] / (2 * used["lam"] + used["feature_bound"] ** 2) ** 2
    assert used["step_size"] / limit == pytest.approx(1.86, abs=0.01)


@pytest.mark.slow
def test_our_certificate_costs_more_than_the_correction_gains(dpjax):
    entry = judged(dpjax, "memory.correction_equal_noise", "quick=true", "method=published")
    assert (entry["verdict"], entry["kind"]) == ("refuted", "ours")
    assert entry["low"] > 10


@pytest.mark.slow
@pytest.mark.parametrize(("overspend", "verdict"), [(1, "supported"), (2, "refuted")])
def test_the_exact_laws_of_our_perturbations_keep_the_metric_bound(dpjax, overspend, verdict):
    words = ["quick=true", "mechanism=exponential,truncated", f"overspend={overspend}"]
    checks = judged(dpjax, "text.metric_privacy", *words)["checks"]
    assert [check["verdict"] for check in checks] == [verdict] * 2
