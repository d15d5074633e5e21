from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from support import assert_refused, rows_of

from dpjax import InputError, memory
from dpjax.memory.files import FileKeys

BANK = np.random.default_rng(0).normal(size=(400, 2)).round(4).astype(np.float32)
QUERIES = np.float32([[0.5, 0], [-1, 1], [0, 0.25]])
FRAME = pd.DataFrame(BANK, columns=["x", "y"])
BUDGET = ["epsilon=4", "delta=1e-6", "r=1.5", "out=out.st"]

WRITERS = {
    "npy": lambda path: np.save(path.open("wb"), np.asfortranarray(BANK, ">f8")),
    "one array": lambda path: np.savez(path.open("wb"), BANK),
    "npz": lambda path: np.savez(path.open("wb"), labels=np.arange(400), X=BANK),
    "safetensors": lambda path: safetensors.numpy.save_file({"Memories": BANK}, path),
    "savetxt": lambda path: np.savetxt(path, BANK, header="two columns"),
    "no header": lambda path: np.savetxt(path, BANK, delimiter=","),
    "numbered": lambda path: pd.DataFrame(BANK).to_csv(path, index=False),
    "indexed": lambda path: pd.DataFrame(BANK).to_csv(path),
    "labelled": lambda path: FRAME.assign(id=range(400), note="a b").to_csv(path, index=False),
    "german": lambda path: FRAME.to_csv(path, sep=";", decimal=",", encoding="utf-16"),
    "titled": lambda path: path.write_text("Export 2026\n\n" + FRAME.to_csv(index=False)),
    "gzip": lambda path: FRAME.to_csv(path, sep="\t", compression="gzip"),
    "parquet": lambda path: FRAME.to_parquet(path),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_same_bank(kind, tmp_path):
    WRITERS[kind](tmp_path / "bank")
    bank, queries = FileKeys(data=tmp_path / "bank").read()
    np.testing.assert_array_equal(np.float32(bank), BANK)
    assert queries is None


def test_columns_are_matched_by_name(tmp_path):
    FRAME.to_csv(tmp_path / "bank")
    (tmp_path / "queries").write_text("Y,X\n1,2\n")
    assert FileKeys(data=tmp_path / "bank", queries=tmp_path / "queries").read()[1].tolist() == [
        [2, 1]
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("nan,nan\n1,\n3,4\n5,6\n,7\n", "line 1.*missing.*3 of 5 rows cannot be used"),
        ("1,2\n3,4\n5,6,7\n", "line 3"),
        ("0,1\n3,4\n", "header=true or header=false"),
        ("x,y\ny,x\n1.5,2\n3,4\n", "line 2 is neither"),
        ("", "no rows"),
    ],
)
def test_bad_tables(text, words, tmp_path):
    (tmp_path / "bank").write_text(text)
    with pytest.raises(InputError, match=words):
        FileKeys(data=tmp_path / "bank").read()


def test_no_row_changes_how_the_others_are_read(tmp_path):
    (tmp_path / "a").write_text("3,4\n1,2\n5,6\n")
    (tmp_path / "b").write_text("0,1\n0,1\n5.5,6\n")
    assert FileKeys(data=tmp_path / "a").read()[0].tolist() == [[3, 4], [1, 2], [5, 6]]
    assert FileKeys(data=tmp_path / "b", header=True).read()[0].tolist() == [[0, 1], [5.5, 6]]
    with pytest.raises(InputError, match="header=true or header=false"):
        FileKeys(data=tmp_path / "b").read(guess=False)


def test_release(dpjax):
    np.savez("data.npz", bank=BANK, queries=QUERIES)
    outcome = dpjax("release", "memory", "data=data.npz", *BUDGET)
    assert "(epsilon=4, delta=1e-06)-DP per memory" in outcome.out
    made = memory.load("out.st")
    expected = memory.mechanism(N=400, D=2, M=3, r=1.5, epsilon=4, delta=1e-6)
    assert made.guarantee == expected.guarantee
    assert made.std == pytest.approx(3 * expected.settings["z"], rel=1e-4)
    np.testing.assert_array_equal(made.trajectory[:, 0], QUERIES)
    assert np.abs(made.answers).max() < 0.9
    assert set(safetensors.numpy.load_file("out.st")) == {
        "trajectory",
        "r",
        "sums",
        "counts",
        "std",
    }


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "give queries=FILE"),
        (["queries=bank.npy"], "query 1 equals memory 1"),
        (["queries=wide.npy"], "need the bank's D=2"),
        (["queries=q.npy", "method=naive"], "no guarantee"),
        (["queries=q.npy", "method=published"], "gives only"),
        (["queries=q.npy", "method=brace", "gamma=0.25"], "cannot certify"),
        (["queries=q.npy", "beta=2"], "beta and r"),
    ],
)
def test_refused_releases(dpjax, words, cause):
    for name, array in {"bank": BANK, "q": QUERIES, "wide": np.ones((2, 3))}.items():
        np.save(name, array)
    assert_refused(dpjax("release", "memory", "data=bank.npy", *BUDGET, *words), cause)
    assert not Path("out.st").exists()


def test_a_release_needs_its_radius_as_python_does(dpjax):
    np.savez("data.npz", bank=BANK, queries=QUERIES)
    words = [word for word in BUDGET if not word.startswith("r=")]
    assert_refused(dpjax("release", "memory", "data=data.npz", *words), "one of beta and r")


@pytest.mark.slow
def test_experiment_with_and_without_queries(dpjax):
    FRAME.to_csv("bank.csv")
    np.save("q.npy", QUERIES)
    words = ["experiment=memory_file", "data=bank.csv", "quick=true", "method=ratio,query"]
    assert dpjax("run", *words, "out=a", "wandb.mode=disabled").status == 0
    assert rows_of("a").query("method == 'query'").mse.mean() == pytest.approx(0.25, rel=0.15)
    assert dpjax("run", *words, "queries=q.npy", "out=b", "wandb.mode=disabled").status == 0
    errors = rows_of("b").groupby(["method", "epsilon"]).error.mean()
    assert errors["ratio", 8] < errors["query", 8] / 10
    assert "not private" in Path("b/report.html").read_text()


def test_the_stored_release_opens():
    made = memory.load(Path(__file__).parents[1] / "stored" / "memory-1.safetensors")
    assert str(made.guarantee) == "(epsilon=4, delta=1e-06)-DP per memory, replace-one"
    np.testing.assert_array_equal(made.trajectory[:, 0], QUERIES)
    low, high = memory.error_bars(made)
    assert (low < made.trajectory[:, 1:]).all()
    assert (made.trajectory[:, 1:] < high).all()
