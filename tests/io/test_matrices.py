"""Banks, queries, keys and values, from files and from tables in Python."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import assert_refused

from dpjax import InputError, attention, memory
from dpjax.attention import files as attention_file
from dpjax.memory.files import FileKeys
from dpjax.privacy import seeded_key

CASES = Path(__file__).parent / "cases"
BANK = np.load(CASES / "bank_clean.npy").astype(np.float32)
LISTS = pd.DataFrame({"year": 2024, "embedding": list(BANK)})
BUDGET = {"epsilon": 1, "delta": 1e-5}


@pytest.mark.parametrize(
    "name",
    ["lists.jsonl", "year_header.csv", "list_column.parquet", "row_names.txt", "with_ids.npz"],
)
def test_cases_hold_the_clean_bank(name):
    np.testing.assert_allclose(
        FileKeys(data=CASES / f"bank_{name}").read(guess=False)[0], BANK, 1e-7
    )


WRITERS = {
    "numpy's text": lambda path: LISTS.to_csv(path),
    "json's text": lambda path: LISTS.assign(embedding=BANK.tolist()).to_csv(path, sep=";"),
    "only lists": lambda path: pd.DataFrame({"e": BANK.tolist()}).to_csv(path, index=False),
    "jsonl": lambda path: LISTS.to_json(path, orient="records", lines=True),
    "rows": lambda path: path.write_text(str(BANK.tolist())),
    "sheet": lambda path: pd.DataFrame(BANK).to_excel(path),
    "R's csv": lambda path: pd.DataFrame(BANK, columns=list("xyz")).to_csv(path, index_label=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_other_ways_of_saving(tmp_path, name):
    WRITERS[name](tmp_path / "bank.xlsx")
    bank, _ = FileKeys(data=(tmp_path / "bank.xlsx").rename(tmp_path / "bank")).read(guess=False)
    np.testing.assert_allclose(bank, BANK, rtol=1e-6)


def test_a_decimal_comma_in_one_column_is_asked_about():
    path = CASES / "bank_one_column_comma.csv"
    with pytest.raises(InputError, match="decimal=comma"):
        FileKeys(data=path).read()
    np.testing.assert_allclose(FileKeys(data=path, decimal="comma").read()[0], BANK[:, :1], 1e-7)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('year,e\n1,"[1, 2]"\n2,"[1, 2, 3]"\n', "line 3.*as long as the rest"),
        ("year,e\n1,[1 2 ... 9]\n2,[1 2 ... 9]\n", "not a whole list"),
        ('{"year": 1, "e": [1, 2]}\n{"year": 2, "e": null}\n{"year": 2, "e": [3, 4]}', "row 2"),
        ("[1, 2]\n[3]\n", "row 2 has 1 values"),
        ('a,b\n"[1, 2]","[1, 2]"\n', "lists in a, b; choose"),
        ("2021,2022\n1.5,2\n", "header=true"),
        ("400,410,420\n1.5,2,3\n", "header=true"),
        ("[" * 10**5, "nested too deeply"),
    ],
    ids=range(8),
)
def test_what_cannot_be_a_bank_is_named(tmp_path, text, words):
    (tmp_path / "bank").write_text(text)
    with pytest.raises(InputError, match=words):
        FileKeys(data=tmp_path / "bank").read(guess=False)


def test_a_false_header_is_one_line(dpjax):
    words = [f"data={CASES / 'bank_false_header.npy'}", "r=1", "epsilon=1", "delta=1e-5", "out=x"]
    assert_refused(dpjax("release", "memory", *words), "as an npy file")


@pytest.mark.parametrize("name", ["keys_values.csv", "keys_values_extra.npz"])
def test_keys_and_values(name):
    for matrix in attention_file.FileKeys(data=CASES / name).read("KV"):
        np.testing.assert_allclose(matrix.values, BANK, 1e-7)


def test_a_release_of_a_table_matches_queries_by_name(dpjax):
    pd.DataFrame(np.abs(BANK) / 3, columns=list("abc")).to_csv("t.csv")
    words = ["release", "attention", "data=t.csv", "epsilon=1e4", "delta=1e-5", "out=kv"]
    assert_refused(dpjax(*words), "columns={K: [a, b], V: [c]}")
    assert "K is a, b; V is c" in dpjax(*words, "columns={K: [a, b], V: [c]}").err
    release = attention.load("kv")
    named = attention.attend(release, pd.DataFrame({"B": [0.9], "c": [5], "a": [0.1]}))
    assert (
        named == attention.attend(release, [[0.1, 0.9]]) != attention.attend(release, [[0.9, 0.1]])
    )


def test_retrieve_matches_columns_by_name():
    bank = pd.DataFrame(BANK[:, :2], columns=["x", "y"]).assign(id=range(20))
    found = memory.retrieve(seeded_key(0), bank, [{"y": 2, "x": 1}], r=1, **BUDGET)
    plain = memory.retrieve(seeded_key(0), BANK[:, :2], [[1, 2]], r=1, **BUDGET)
    np.testing.assert_array_equal(found.trajectory, plain.trajectory)
    with pytest.raises(InputError, match=r"lack .* columns x"):
        memory.retrieve(seeded_key(0), bank, [{"y": 2, "z": 1}], r=1, **BUDGET)
