from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support import assert_refused, rows_of

from dpjax import InputError, attention
from dpjax.attention.files import FileKeys

RNG = np.random.default_rng(0)
Q, K = RNG.integers(0, 65, (2, 20_000, 2)) / 64
Q, V = Q[:8], 2 * K - 1
RELEASE = ("release", "attention", "data=a.npz", "epsilon=1", "delta=1e-6", "out=kv.st")


def exact():
    weights = np.exp(Q @ K.T / 2)
    return weights @ V / weights.sum(1, keepdims=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_every_way_of_saving_reads_the_same(tmp_path, dtype):
    safetensors.numpy.save_file(
        {"Keys": K.astype(dtype), "other": np.ones(2, bool)}, tmp_path / "a"
    )
    np.savez_compressed(tmp_path / "b.npz", k=np.asfortranarray(K).astype(">f4"))
    for name in ("a", "b.npz"):
        np.testing.assert_array_equal(FileKeys(data=tmp_path / name).read("K")[0].values, K)


def test_someone_else_can_query_a_release(dpjax):
    np.savez("a.npz", K=K, V=V)
    outcome = dpjax(*RELEASE, "keys=[0, 1]", "values=1.5", "group=2")
    assert "(epsilon=1, delta=1e-06)-DP per group of 2" in outcome.out
    assert Path("kv.st").stat().st_size < 2000
    np.testing.assert_allclose(attention.attend(attention.load("kv.st"), Q), exact(), atol=0.01)


@pytest.mark.parametrize(
    ("arrays", "words", "cause"),
    [
        ({"K": K}, [], "no array V"),
        ({"K": K, "V": V[1:]}, [], "(19999, 2)"),
        ({"K": K[:0], "V": V[:0]}, [], "empty"),
        ({"K": K, "V": np.where(np.arange(20_000)[:, None] >= 7, np.nan, V)}, [], "V[7] has a NaN"),
        ({"K": K, "V": V}, ["method=published"], "no guarantee"),
        ({"K": K, "V": V}, ["keys=[1, x]"], "keys must be a number"),
        ({"K": np.ones((2, 64)), "V": V[:2]}, ["scale=0.125", "method=sketch"], "per_query"),
    ],
)
def test_refusals(dpjax, arrays, words, cause):
    np.savez("a.npz", **arrays)
    assert_refused(dpjax(*RELEASE, *words), cause)


@pytest.mark.parametrize("method", ["sketch", "tree", "causal"])
def test_saving_keeps_the_answers_and_the_guarantee(strong_key, tmp_path, method):
    release = attention.release(strong_key(), K[:8], V[:8], method=method, epsilon=1e3, delta=1e-5)
    attention.save(tmp_path / "r", release)
    loaded = attention.load(tmp_path / "r")
    assert loaded.guarantee == release.guarantee
    np.testing.assert_array_equal(attention.attend(loaded, Q), attention.attend(release, Q))


def test_format_1_opens_and_is_no_head():
    stored = Path(__file__).parents[1] / "stored"
    release = attention.load(stored / "attention-1.safetensors")
    np.testing.assert_allclose(attention.attend(release, Q), exact(), atol=0.01)
    with pytest.raises(InputError, match="release of noisyhead"):
        attention.load(stored / "noisyhead-1.safetensors")


@pytest.mark.slow
def test_the_experiment_on_a_file(dpjax):
    np.savez("a.npz", Q=Q, K=K, V=V)
    assert (
        dpjax(
            "run",
            "experiment=attention_file",
            "data=a.npz",
            "epsilon=1",
            "trials=4",
            "out=out",
            "wandb.mode=disabled",
        ).status
        == 0
    )
    rmse = rows_of("out").groupby("method").rmse.mean()
    assert rmse["mean"] == pytest.approx(np.sqrt(np.mean((exact() - V.mean(0)) ** 2)), rel=1e-3)
    assert rmse["sketch"] < rmse["per_query"] < rmse["mean"]
    assert "This report is not private" in Path("out/report.html").read_text()
