"""`dpjax falsify` on a user's own claim: the one in the manual."""

import json
import math
import re
from pathlib import Path

import pytest
from support import assert_refused, blocks

from dpjax import InputError
from dpjax.falsify import Claim, check

CLAIM = blocks("docs/extending.md", "python", "Add a claim")[0]
BRIEF = ("L=50", "D=5", "prompts=4")


@pytest.fixture
def falsify(dpjax, monkeypatch, request):
    if not request.node.get_closest_marker("slow"):  # only those edit code that is compiled
        monkeypatch.setattr("jax.clear_caches", lambda: None)
    Path("mine/claims").mkdir(parents=True)
    Path("mine/claims/mean_rate.py").write_text(CLAIM)

    def run(*words, wandb="disabled"):
        return dpjax("falsify", "--config-dir", "mine", *words, "out=out", f"wandb.mode={wandb}")

    return run


def verdicts():
    return {entry["claim"]: entry for entry in json.loads(Path("out/verdicts.json").read_text())}


@pytest.mark.parametrize(
    ("measured", "verdict"),
    [
        ((1, 0.5, 2), "supported"),
        ((2, 1, 3), "inconclusive"),
        ((4, 2.1, 5), "refuted"),
        ((-2, -3, -1), "refuted"),
        ((9, math.nan, math.nan), "inconclusive"),
    ],
)
def test_the_rule(measured, verdict):
    assert check("x", measured, least=0, most=2).verdict == verdict


def test_a_check_must_be_able_to_fail():
    with pytest.raises(InputError, match="cannot fail"):
        check("x", (1, 0, 2))


@pytest.mark.slow
@pytest.mark.guards
def test_a_users_claim_its_control_and_resuming(falsify):
    assert falsify("mean").status == 0
    first = verdicts()["mean.rate"]
    assert first["verdict"] == "supported"
    assert first["low"] < first["estimate"] == pytest.approx(-1, abs=0.1)
    assert first["command"] == "dpjax falsify --config-dir mine mean.rate out=out"

    control = falsify("mean.rate", "control=true")
    assert control.status == 0
    assert verdicts()["mean.rate.control"]["verdict"] == "refuted"
    assert "control=true" in control.out
    assert verdicts()["mean.rate.control"]["flipped"]
    # The control's points are still in the folder, and must not be judged with these.
    assert "3 are done" in falsify("mean.rate").err
    assert verdicts()["mean.rate"] == first

    assert falsify("noisyhead.feature_norm", *BRIEF).status == 0
    assert list(verdicts()) == ["mean.rate", "mean.rate.control", "noisyhead.feature_norm"]
    page = Path("out/report.html").read_text()
    assert page.count("data:image/png") == 3
    assert "&#39;s low-dimensional runs" in page


@pytest.mark.slow
@pytest.mark.guards
def test_only_a_published_claim_at_its_own_settings_counts_against_a_paper(falsify):
    wrong = CLAIM.replace("most=-0.8", "most=-2")
    Path("mine/claims/mean_rate.py").write_text(wrong)
    Path("mine/claims/mean_paper.py").write_text(
        wrong.replace("judge=judge,", 'judge=judge, kind="published", caveat="Normal data.",')
    )
    shown = falsify("mean", "seed=1").out
    assert [entry["kind"] for entry in verdicts().values()] == ["published", "ours"]
    for page in (shown, Path("out/report.html").read_text()):
        assert "Published claims: 1 refuted. Ours: 1 refuted." in page
        assert re.search(r"mean\.paper.*refuted.*published.*Normal data\.", page)

    assert "Ours: 2 refuted." in falsify("mean", "bias=0.5").out
    assert verdicts()["mean.paper"]["kind"] == "ours"


def test_a_misspelt_kind_is_refused():
    with pytest.raises(InputError, match="did you mean 'published'"):
        Claim(statement="", source="", rule="", judge=print, control={}, kind="publised")


def test_a_control_that_fails_to_flip_is_reported(falsify, monkeypatch):
    monkeypatch.setattr("dpjax.falsify.verdicts.save_figure", lambda *_: None)
    Path("mine/claims/mean_rate.py").write_text(CLAIM.replace('{"bias": 0.5}', '{"bias": 0}'))
    outcome = falsify("mean.rate", "control=true")
    assert outcome.status == 0
    assert "FAILS to flip its claim, which is supported" in outcome.out
    assert "Controls that flip their claim: 0 of 1." in outcome.out
    assert {name: entry["flipped"] for name, entry in verdicts().items()} == {
        "mean.rate.control": False
    }
    assert "Its control FAILS to flip it" in falsify("mean.rate").out
    assert "Its control FAILS to flip it" in Path("out/report.html").read_text()
    assert "FAILS" not in falsify("mean.rate", "trials=300").out


@pytest.mark.slow
def test_too_few_trials_are_inconclusive(falsify):
    assert falsify("mean.rate", "trials=1").status == 0
    assert (verdicts()["mean.rate"]["verdict"], verdicts()["mean.rate"]["low"]) == (
        "inconclusive",
        None,
    )
    assert "FAILS to flip" in falsify("mean.rate", "trials=1", "control=true").out


@pytest.mark.slow
def test_a_broken_judge_leaves_no_verdict_and_stops_no_other(falsify):
    falsify("mean.rate")
    Path("mine/claims/mean_rate.py").write_text(CLAIM.replace('"N", "error")', '"N", "eror")'))
    outcome = falsify("mean.rate", "noisyhead.feature_norm", *BRIEF)
    assert outcome.status == 1
    assert "judging mean.rate" in outcome.err
    assert list(verdicts()) == ["noisyhead.feature_norm"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["memory.minimx"], "did you mean 'memory.minimax'"),
        (["mean", "bais=1"], "did you mean 'bias'"),
        (["mean", "seed=1,2"], "one value of seed"),
        (["mean", "noisyhead.early_stopping", "setting=nowhere"], "unknown setting"),
    ],
)
def test_bad_input_is_refused_before_any_work(falsify, words, cause):
    assert_refused(falsify(*words), cause)
    assert not Path("out").exists()


@pytest.mark.slow
def test_with_a_launcher_and_wandb(falsify):
    assert falsify("mean", "hydra/launcher=joblib", wandb="offline").status == 0
    assert verdicts()["mean.rate"]["verdict"] == "supported"
    assert len(list(Path("out/wandb").glob("offline-run-*/files/media/images/figures/*"))) == 1


@pytest.mark.parametrize("folder", ["mine", "elsewhere"])
@pytest.mark.slow
@pytest.mark.guards
def test_breaking_code_that_a_claim_imports_changes_its_verdict(falsify, monkeypatch, folder):
    helper = Path(folder, "my_bias.py")
    helper.parent.mkdir(exist_ok=True)
    monkeypatch.syspath_prepend(Path("elsewhere").absolute())
    assert "config.bias" in CLAIM
    claim = "import my_bias\n" + CLAIM.replace("config.bias", "my_bias.BIAS")
    Path("mine/claims/mean_rate.py").write_text(claim)
    for bias, verdict in (("0", "supported"), ("0.5", "refuted")):
        helper.write_text(f"BIAS = {bias}")
        assert falsify("mean.rate").status == 0
        assert verdicts()["mean.rate"]["verdict"] == verdict
