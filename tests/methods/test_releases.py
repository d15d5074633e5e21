"""A user's method in `dpjax release` and `dpjax sanitize`."""

import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_refused, visits

from dpjax import InputError, attention, memory, noisyhead, privacy, text

BUDGET = ("epsilon=1", "delta=1e-6", "out=made.safetensors")
TABLE = ("noisyhead", "data=visits.csv", "task=patient", "target=pressure", *BUDGET)


def test_a_head_is_saved_loaded_and_used(mine):
    visits().to_csv("visits.csv", index=False)
    outcome = mine("release", *TABLE, "method=head:scalar", "options.bound=2")
    assert "what head:scalar states" in outcome.out
    with pytest.raises(InputError, match="holds a Scalar, with the arrays c; give into="):
        noisyhead.load("made.safetensors")
    head = noisyhead.load("made.safetensors", into=sys.modules["_dpjax_user_head"].Scalar)
    assert head.guarantee.unit == "task"
    assert np.isfinite(noisyhead.predict_table(head, "visits.csv")).all()


@pytest.mark.slow
@pytest.mark.guards
def test_attention_and_memory(mine):
    np.savez("kv.npz", K=np.zeros((4000, 2)), V=np.full((4000, 1), 0.5))
    assert (
        mine("release", "attention", "data=kv.npz", "method=attend:noisy_mean", *BUDGET).status == 0
    )
    release = attention.load("made.safetensors", into=sys.modules["_dpjax_user_attend"].Mean)
    np.testing.assert_allclose(
        attention.attend(release, np.zeros((3, 2))), np.full((3, 1), 0.5), atol=0.05
    )

    Path("made.safetensors").unlink()
    np.savez("bank.npz", bank=np.full((4000, 2), 0.5), queries=np.zeros((1, 2)))
    assert (
        mine("release", "memory", "data=bank.npz", "r=1", "method=recall:one_step", *BUDGET).status
        == 0
    )
    release = memory.load("made.safetensors", into=sys.modules["_dpjax_user_recall"].Moved)
    np.testing.assert_allclose(release.answers, [[0.5, 0.5]], atol=0.05)


def test_a_release_by_a_method_in_a_file_names_no_folder(mine, tiny):
    folder = Path("my code").absolute()
    visits().to_csv("visits.csv", index=False)
    np.savez("all.npz", K=np.zeros((99, 2)), V=np.zeros((99, 1)), bank=np.ones((99, 2)))
    np.save("q.npy", np.zeros((1, 2)))
    for words, method in (
        (TABLE[:4], "head.py:scalar"),
        (("attention", "data=all.npz"), "attend.py:noisy_mean"),
        (("memory", "data=all.npz", "queries=q.npy", "r=1"), "recall.py:one_step"),
    ):
        outcome = mine("release", *words, *BUDGET[:2], f"method='{folder / method}'", "out=made")
        assert outcome.status == 0, outcome.err
        assert b"my code" not in Path("made").read_bytes()
        Path("made").unlink()

    vocabulary, method = text.load_vocabulary(tiny), str(folder / "wrap.py:exponential")
    text.save("made", text.sanitize(privacy.fresh_key(), "A", vocabulary, epsilon=1, method=method))
    assert b"my code" not in Path("made").read_bytes()
    assert text.load("made", vocabulary).method == "wrap.py:exponential"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["options.share=2"], "gives only (epsilon=2"),
        (["options.share=inf"], "has no guarantee"),
        (["options.share=0.5,1"], "takes one value"),
    ],
)
def test_less_than_was_asked_is_not_released(mine, words, cause):
    visits().to_csv("visits.csv", index=False)
    assert_refused(mine("release", *TABLE, "method=thrifty:thrifty", *words), cause)
    assert not Path("made.safetensors").exists()


def test_sanitize(mine, tiny):
    Path("note.txt").write_text("The lamp is lit.")
    words = (
        "note.txt",
        "--protect",
        "none",
        "--embeddings",
        tiny,
        "--epsilon",
        "1e6",
        "--mechanism",
    )
    assert (
        mine("sanitize", *words, "noise:common_only", "--release", "noisy").out
        == "The lamp is lit."
    )
    assert text.load("noisy", text.load_vocabulary(tiny)).method == "noise:common_only"
    Path("my code/bare.py").write_text(
        "from dpjax.privacy import Mechanism\ndef keep(_): return Mechanism(lambda k, x: x, None)"
    )
    assert_refused(mine("sanitize", *words, "bare:keep"), "must state problem.guarantee")
