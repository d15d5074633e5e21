"""In sheets, JSON, Parquet and arrays too, one record never changes how the others are read."""

import contextlib
import json

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from dpjax import InputError
from dpjax.attention import files as attention_files
from dpjax.generation import files as text_files
from dpjax.memory.files import FileKeys
from dpjax.noisyhead.tasks import read_tasks

X, Y, Z = np.random.default_rng(0).uniform(0.1, 0.9, (3, 12)).round(3).tolist()
WHO = [f"p{i // 2}" for i in range(12)]


def as_sheet(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)


def as_csv(path, rows):
    pd.DataFrame(rows).to_csv(path, header=False, index=False)


def as_json(path, value):
    path.write_text(json.dumps(value))


def as_parquet(path, columns):
    pyarrow.parquet.write_table(pa.table(columns), path)


def as_npz(path, columns):
    with path.open("wb") as file:
        np.savez(file, **columns)


def bank(path):
    return FileKeys(data=path).read(guess=False)[0].shape


def tasks(path):
    found = read_tasks(path, "who", "y", guess=False)
    return found.columns, len(found.sizes), found.values[0].tolist()


def texts(path):
    return list(text_files.FileKeys(data=path).records().values())[:-1]


@pytest.fixture
def readings(tmp_path):
    """Write each of two neighbours, and return what is read from those that are not refused."""

    def both(write, read, *neighbours):
        found = []
        for number, content in enumerate(neighbours):
            write(path := tmp_path / str(number), content)
            with contextlib.suppress(InputError):
                found.append(read(path))
        assert found[1:] in ([], found[:1])
        return found

    return both


def test_one_name_does_not_shift_a_sheets_header(readings):
    rows = [["name", "who", "y", "x"], *([f"r{i}", i // 2, i // 3, Y[i], X[i]] for i in range(12))]
    assert readings(as_sheet, tasks, rows, [*rows[:-1], ["r0", *rows[-1][1:]]])


@pytest.mark.parametrize("write", [as_sheet, as_csv])
def test_one_remark_does_not_make_a_title_a_record(readings, write):
    def rows(remarks):
        body = ([f"p{i}", x, "late" if i < remarks else None] for i, x in enumerate(X))
        return [["Survey", "2024", None], ["name", "x", "remark"], *body]

    readings(write, bank, rows(7), rows(6))
    assert readings(write, bank, rows(11), rows(12)) == [(12, 1)] * 2


def test_one_far_cell_does_not_remove_other_rows(readings):
    rows = [["x"], *([x] for x in np.random.default_rng(0).random(200)), [" "], [" "]]
    far = [rows[0], {"A": 0.5, "XFD": " "}, *rows[2:]]
    assert readings(as_sheet, bank, rows, far)[0] == (202, 1)


def test_a_column_of_mappings_is_not_the_table(readings):
    def columns(filled):
        return {
            "x": X,
            "more": [{"a": i, "b": i * i % 7} if i < filled else None for i in range(12)],
        }

    assert readings(as_json, bank, columns(12))[0] == (12, 1)
    assert readings(as_json, bank, columns(6), columns(7)) == [(12, 1)] * 2


@pytest.mark.parametrize("record", [5, [1, 2], None])
def test_one_entry_does_not_make_an_index_of_records_one_record(readings, record):
    records = {str(i): {"x": x, "y": y} for i, (x, y) in enumerate(zip(X, Y, strict=True))}
    assert readings(as_json, bank, records, records | {"3": record})[0] == (12, 2)


def test_one_records_key_does_not_replace_another_record(tmp_path):
    text = pd.DataFrame({"x": X, "y": Y}).to_json(orient="index")
    (tmp_path / "bank").write_text(text.replace('"3":', '"2":'))
    with pytest.raises(InputError, match="the key '2' twice"):
        bank(tmp_path / "bank")


@pytest.mark.parametrize("gap", ["NA", "", "NaN", "inf"])
def test_a_first_row_of_gaps_is_no_header(readings, gap):
    rows = np.c_[X, Y].tolist()
    assert readings(as_json, bank, rows, [[gap, gap], *rows[1:]]) == [(12, 2)] * 2


def test_one_more_key_does_not_make_a_repeated_header_a_task(readings):
    records = [{"who": who, "x": x, "y": y} for who, x, y in zip(WHO, X, Y, strict=True)]
    records.insert(6, {"who": "who", "x": "x", "y": "y"})
    other = [*records[:-1], records[-1] | {"remark": "late"}]
    assert [size for _, size, _ in readings(as_json, tasks, records, other)] == [6, 6]


@pytest.mark.parametrize("mark", ["inf", "-Infinity", "-nan", "nan(ind)"])
def test_one_word_does_not_make_text_of_the_others_infinities(readings, mark):
    def rows(last):
        cells = [Z[0], Z[1], mark, mark, mark] * 3
        body = [[f"p{i // 5}", X[i % 12], Y[i % 12], z] for i, z in enumerate(cells)]
        return [["who", "x", "y", "z"], *body[:-1], [*body[-1][:3], last]]

    assert readings(as_csv, tasks, rows(mark), rows("oops"))


def test_one_gap_does_not_respell_the_others_texts(readings):
    def chats(last):
        return {"text": [[{"says": "hi", "turn": turn}] for turn in (1, 2, last)]}

    assert len(readings(as_parquet, texts, chats(3), chats(None))) == 2


def test_one_word_does_not_respell_texts_that_are_numbers(readings):
    found = readings(as_json, texts, {"text": [7, 8.5, 9]}, {"text": [7, 8.5, "none"]})
    assert found == [["7", "8.5"]] * 2


def test_a_pickled_array_is_not_left_out_unasked(readings, tmp_path):
    def keys(path):
        files = attention_files.FileKeys(data=path, columns="{V: [y]}")
        return files.read("KV", guess=False)[0].columns

    columns = {"y": Y, "k0": X, "k1": Z}
    other = columns | {"k1": [*Z[:-1], None]}
    assert readings(as_npz, bank, columns, other) == [(12, 3)]
    assert readings(as_npz, keys, columns, other) == [("k0", "k1")]
    assert len(readings(as_npz, tasks, columns | {"who": WHO}, other | {"who": WHO})) == 1
    assert read_tasks(tmp_path / "1", "who", "y", ["k0"], guess=False).columns.features == ("k0",)
