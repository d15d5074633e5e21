"""Stored files keep opening. Sweeps and most releases are tested beside their code."""

import json
import shutil
from pathlib import Path

import pytest

from dpjax import attention, noisyhead
from dpjax.falsify import verdicts
from dpjax.privacy.ledger import open_ledger, state_folder
from dpjax.text.readers import read_style

STORED = Path(__file__).parent / "stored"


def test_a_policy_keeps_its_prompts():
    style = read_style(json.loads((STORED / "policy-1.json").read_text()), "policy")
    assert style.prompt("Ann", style.start, "Ben 120") == "none part Ben 120 note Ann"
    assert (style.chunk, style.memory_tokens, style.answer_tokens) == (6, 4, 4)


def test_a_ledger_still_knows_its_document(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    shutil.copy(STORED / "ledger-1.json", state_folder() / "ledger.json")
    with open_ledger() as ledger:
        (draw,) = ledger.draws
        assert (draw.document, draw.epsilon) == (ledger.digest([1, 2, 3]), 7)


def test_verdicts_make_a_page(tmp_path):
    shutil.copy(STORED / "verdicts-1.json", tmp_path / "verdicts.json")
    verdicts.report(tmp_path, [])
    shown = (tmp_path / "report.html").read_text()
    assert "attention.adaptive: supported" in shown
    assert "Of no recorded kind: 1 supported." in shown


@pytest.mark.parametrize("kind", ["mixed", "transformer"])
def test_a_model_predicts_as_it_did(kind):
    """`mixed`: 2·(½·1 + 2·½·¼), for slope ½ and Γ = 1. The layer: y·x·query, for P = −Q = −I."""
    prompts = noisyhead.Prompts(x=[[[1.0]]], y=[[1.5]], query=[[1.0]])
    model = noisyhead.load(STORED / f"{kind}-1.safetensors")
    assert noisyhead.predict(model, prompts).item() == pytest.approx(1.5)


def test_slots_answer_as_they_did():
    """The keys ±ln 3 at scale ½ give the weights 3 to 1."""
    release = attention.load(STORED / "slots-1.safetensors")
    assert (release.labels, release.text) == (("no", "yes"), ("text", "some/model"))
    assert attention.attend(release, [[1.0]])[0].tolist() == pytest.approx([0.75, 0.25])
