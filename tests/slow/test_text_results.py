"""With SmolLM2: in this process, behind a real llama-server, and through the experiments."""

from pathlib import Path

import llama_server
import pytest

from dpjax import lm

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("smol")]


def test_the_embedded_model_answers():
    assert "Paris" in lm.Local().reply("What is the capital of France?", 16)


def test_a_real_server(dpjax):
    if llama_server.program("llama-server") is None:
        pytest.skip("neither llama-server nor micromamba is installed")
    Path("doc.txt").write_text("The sky is blue. The password is marmalade. Rain falls. " * 3)
    with llama_server.serving(context=512, threads=1) as url:
        server = lm.Server(url, "smol")
        assert (server.window, server.may_think) == (512, False)
        assert "Paris" in server.reply("What is the capital of France?", 16, greedy=True)
        with pytest.raises(lm.ModelError, match="use a smaller chunk"):
            server.reply("word " * 900, 16)
        words = ["--epsilon", 1000, "--server", url, "--model", "smol"]  # so that no draw differs
        words += ["--protect", "none"]
        outcome = dpjax("ask", "doc.txt", "What is the password?", *words)
    assert outcome.status == 0
    assert "marmalade" in outcome.out


def test_needles_and_restoration(run):
    rows = run("text_niah", "task=single", "L=32768", "epsilon=7", "trials=2")
    assert rows.kept.mean() == pytest.approx(0.85, abs=0.03)
    assert rows.sub_em.mean() >= 0.7 > rows.sub_em_unrestored.mean()


def test_the_attacker_recovers_more_than_is_kept(run):
    rows = run("text_privacy", "mechanism=exponential", "epsilon=4", "trials=1", "L=512")
    assert (rows.recovered > rows.kept).all()
