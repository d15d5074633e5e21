"""One person's cell may get a file refused. It never changes how the others' are read."""

import contextlib
import json

import numpy as np
import pandas as pd
import pytest

from dpjax import InputError
from dpjax.attention import files as attention_file
from dpjax.io.content import decode
from dpjax.io.documents import read_text
from dpjax.memory.files import FileKeys
from dpjax.noisyhead.tasks import read_tasks

TABLE = {"p": list("aabbcc"), "x": [1.5, 2, 3, 5, 8, 13], "y": [1, 2, 3, 4, 5, 7]}
BANK = np.arange(24).reshape(8, 3) ** 2 / 8 + 0.25
FRAME = pd.DataFrame(BANK, columns=list("xyz"))


def tasks(guess=False, **keys):
    columns = {k: keys.pop(k) for k in ("p", "x", "y", "e") if k in keys}
    return read_tasks(TABLE | columns, "p", "y", guess=guess, **keys)


@pytest.fixture
def bank(tmp_path):
    def read(text, guess=False, **keys):
        path = tmp_path / f"bank{len(list(tmp_path.iterdir()))}"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return FileKeys(data=path, **keys).read(guess=guess)[0]

    return read


@pytest.mark.parametrize("form", [lambda x: x, lambda x: "" if x is None else str(x)])
def test_a_missing_list_is_a_gap_and_so_is_a_short_one(form):
    lists = [None, *([i, i + 0.5] for i in range(5))]
    assert tasks(e=list(map(form, lists))).values[:, :2].tolist() == lists[1:]
    assert tasks(e=list(map(form, [[1.5], *lists[1:]]))).values[:, :2].tolist() == lists[1:]
    with pytest.raises(InputError, match="'e' looks like lists"):
        tasks(e=list(map(form, [[1.5, 2, 3]] * 3 + lists[3:])))


def test_a_decimal_comma_does_not_reprice_the_others():
    assert tasks(x=["$50,000"] * 6).values[0, 0] == 50000
    with pytest.raises(InputError, match="ambiguous"):
        tasks(x=["$50,000"] * 5 + ["$1,5"])


def test_one_cell_of_text_leaves_stored_numbers_as_they_are(tmp_path):
    x = [1.001] * 5 + ["7"]
    pd.DataFrame(TABLE | {"x": x}).to_excel(tmp_path / "t.xlsx", index=False)
    assert read_tasks(tmp_path / "t.xlsx", "p", "y", decimal="comma").values[0, 0] == 1.001
    assert tasks(x=x, decimal="comma").values[0, 0] == 1.001
    for last in (True, "true"):
        read = tasks(x=[True, False] * 2 + [False, last], categories={"x": [False, True]})
        assert read.values[:, 0].tolist() == [1, 0, 1, 0, 0, 1]


def test_one_task_cannot_outvote_the_others():
    table = {"p": [*"abcd", *"e" * 9], "x": np.sqrt(range(13)), "y": np.cos(range(13))}
    for last in ("7.5", "z"):
        read = read_tasks(table | {"e": [*"wxyz", *[last] * 9]}, "p", "y", guess=False)
        assert read.columns.features == ("x",)


def test_a_name_makes_no_summary():
    assert len(tasks(p=["Total", "Total", "Kim Sum", "Kim", "Mean", "All"]).sizes) == 5


def test_the_first_record_does_not_order_the_coordinates(bank):
    first, *rest = FRAME.to_dict("records")
    records = [dict(reversed(first.items())), *rest]
    np.testing.assert_array_equal(bank("\n".join(map(json.dumps, records))), BANK)


@pytest.mark.parametrize(
    "text",
    [
        FRAME.to_csv(sep=" ", decimal=",", index=False, header=False),
        FRAME.set_axis([5, 3, 9, 1, 2, 8, 7, 4]).to_csv(index_label=False),
        FRAME.assign(patient_no=[5, 3, 9, 1, 2, 8, 7, 4], SEQN=7).to_csv(index=False),
        FRAME.set_axis(pd.Index([5, 3, 9, 1, 2, 8, 7, 4], name="who")).to_parquet(),
        FRAME.rename(columns={"x": "body_mass_index"}).assign(band="(0, 5]").to_csv(index=False),
        "#\n" + FRAME.to_csv(index=False, header=False),
    ],
    ids=range(6),
)
def test_only_the_coordinates_are_read(bank, text):
    np.testing.assert_allclose(bank(text, decimal="comma" if text[:4] == "0,25" else None), BANK)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (json.dumps(dict(zip("abcdefgh", BANK.tolist(), strict=True))), "columns or rows"),
        (FRAME.set_axis(list("abcdefgh")).to_json(orient="index"), "columns or rows"),
        (FRAME.assign(e="c(0.1, 0.2)").to_csv(index=False), "looks like lists"),
        (FRAME.assign(e="[np.float64(0.1), np.float64(0.2)]").to_csv(), "looks like lists"),
        (FRAME.assign(band="[40, 60]").to_csv(), "could be the lists in band, or x, y, z"),
        ("name,5,3,9\na,1.5,2,3\n", "header=true"),
        (",0.5,1.5\na,1.5,2\n", "header=true"),
        ("2023,2022\n1.5,2\n", "header=true"),
        ('{"columns": 3, "data": [[1.5], [2.5, 3.5]]}', "neither a list of records"),
        ('[{"a": "\\ud800", "x": 1}]', "as JSON"),
        (b"BZh91AY&SY", "bzip2"),
    ],
    ids=range(11),
)
def test_a_release_asks(bank, text, words):
    with pytest.raises(InputError, match=words):
        bank(text)


def test_names_in_an_index_and_beside_keys(tmp_path):
    assert len(read_tasks(pd.DataFrame(TABLE).set_index("p"), "p", "y").sizes) == 3
    (tmp_path / "kv").write_text("key,k0,v0\n7,0.5,1\n8,0.25,1\n")
    assert attention_file.FileKeys(data=tmp_path / "kv").read("KV")[0].columns == ("k0",)
    np.savez(tmp_path / "bank.npz", rows=FRAME.to_records(index=False))
    np.testing.assert_array_equal(FileKeys(data=tmp_path / "bank.npz").read()[0], BANK)


def test_one_byte_does_not_change_the_encoding(tmp_path):
    with pytest.raises(InputError, match="save it as UTF-8"):
        decode("f", "name\n東京\n".encode() + b"Ren\xe9e\n")
    with pytest.raises(InputError, match="binary"):
        decode("f", b"name,x\n" * 20 + b"\0\n")
    (tmp_path / "note.xml").write_text("<note>Hello</note>")
    with pytest.raises(InputError, match="is XML"):
        read_text(tmp_path / "note.xml")


def texts_in(path, content, **keys):
    path.write_text(content)
    layout = attention_file.Layout(text="text", guess=False, **keys)
    return attention_file.cells(layout.table(path), "text")


@pytest.mark.parametrize(
    ("lines", "keys"),
    [
        (["text", "first", "second", 'a TV of 42"'], {}),
        (["id,text", "1,first", "2,second", '3,a TV of 42"'], {"multiline": True}),
    ],
)
def test_no_file_is_read_in_which_one_quote_would_swallow_other_rows(tmp_path, lines, keys):
    content = "\n".join(lines)
    assert len(texts_in(tmp_path / "a", content.replace("first", '"first'), **keys)) == 1
    with pytest.raises(InputError, match="line 4: a quote may close"):
        texts_in(tmp_path / "b", content, **keys)
    assert len(texts_in(tmp_path / "c", content, multiline=False)) == 3


def test_one_cell_does_not_choose_the_line_ends(tmp_path):
    assert texts_in(tmp_path / "a", 'text\ra\r"b\nc"\rd') == ["a", "b\nc", "d"]
    with pytest.raises(InputError, match="line ends"):
        texts_in(tmp_path / "b", 'text\ra\r"b\n\n\n\nc"\rd')


def test_one_cell_does_not_turn_the_file_into_utf16():
    cell = ("\np,x,y" + "\na,1,2" * 50).encode("utf-16-le")
    with pytest.raises(InputError, match="null byte"):
        decode("a", b'p,x,y\nb,3,4\nc,5,"6' + cell + b'"\n', guess=False)
    assert decode("a", cell, guess=False) == cell.decode("utf-16-le")


def test_one_task_does_not_shift_the_others_columns(tmp_path):
    others = "".join(f"{who},{i},{i * i},7\n" for i, who in enumerate("aabbcc", 1))
    wide = "".join(f"r{i},d,{i % 4},{i * i % 7},7\n" for i in range(9))
    (path := tmp_path / "a.csv").write_text("p,x,y,z\n" + others + wide)
    with pytest.raises(InputError, match="line 2: 4 cells"):
        read_tasks(path, "p", "y", ["x"], guess=False)


@pytest.mark.parametrize(
    ("theirs", "its"),
    [(1.5, [None, None]), ([True, False], "none"), ([1e-9], "none")],
)
def test_one_task_does_not_take_away_the_others_feature(theirs, its):
    def features(last):
        table = {"p": [*"aabbcc", *"d" * 14], "x": np.sin(range(20)), "y": np.cos(range(20))}
        table["e"] = [theirs] * 6 + [last] * 14
        return read_tasks(table, "p", "y", guess=False).columns.features

    with contextlib.suppress(InputError):
        assert features(its) == features(theirs)
    assert len(features(theirs)) > 1


def test_one_accent_does_not_change_how_spaces_are_read():
    prices = [f"$  {x}" for x in TABLE["x"][:-1]]
    plain, accented = (tasks(e=[*prices, last]) for last in ("none", "néant"))
    assert plain.columns == accented.columns
    assert plain.values[:, 0].tolist() == accented.values[:, 0].tolist() == TABLE["x"][:-1]


def test_an_empty_column_of_tasks_is_called_empty():
    with pytest.raises(InputError, match="column 'p' is empty"):
        tasks(p=[""] * 6)
