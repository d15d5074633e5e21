import gzip
import io

import numpy as np
import pandas as pd
import pytest

from dpjax import InputError
from dpjax.io.tables.numbers import read_numbers
from dpjax.io.tables.read import read_table
from dpjax.io.tables.summaries import find_summaries
from dpjax.io.tables.table import Options
from dpjax.noisyhead.tasks import groups_of

CLEAN = "id,größe,y\nann,1.5,-2\nbob,1234.25,3e2\nann,0.125,4\n"
FRAME = pd.read_csv(io.StringIO(CLEAN))
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "quoted decimal commas": 'id,größe,y\nann,"1,5",-2\nbob,"1234,25",300\nann,"0,125",4',
    "thousands": GERMAN.replace("1234", "1.234"),
    "separator line": "sep=;\n" + GERMAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "windows": CLEAN.replace("\n", "\r\n"),
    "total": CLEAN + "Total,1235.875,302\n",
    "line break in a note": "note," + CLEAN.replace("\na", "\n,a").replace("\nb", '\n"x,\ny",b'),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": 'Visits, by "id", 2026\n\nid: the patient\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,\n \n"),
    "comment": CLEAN + "# exported today\n",
    "case": CLEAN.upper().replace("ANN,0", "Ann ,0"),
    "padding": CLEAN.replace(",", " , ").replace("ann", '"ann"'),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "minus sign": CLEAN.replace("-", "−"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "parquet": FRAME.to_parquet(),
    "npz": npz(id=FRAME.id.to_numpy(str), größe=FRAME["größe"], y=FRAME.y),
}

REFUSED = {
    "units": (CLEAN.replace("1.5", "1.5 m"), "line 2.*not a number"),
    "underscore": (CLEAN.replace("3e2", "3_0"), "line 3.*not a number"),
    "comma or thousands": ("id;größe;y\na;1,234;1\n", "ambiguous; say decimal="),
    "point or thousands": ("id;größe;y\na;1.234;1\n", "ambiguous; say decimal="),
    "one cell would rescale the rest": ('id,größe,y\na,1.021,1\nb,"1,02",1\n', "line 2.*ambiguous"),
    "other digits": (CLEAN.replace("3e2", "٣"), "line 3.*not a number"),
    "swallowed rows": ('id,größe,y,note\na,1,1,"big\nb,2,2,\nc,3,3,2"\n', "line 2.*quote"),
    "two marks": (GERMAN.replace("0,125", "0.125"), "line 4.*decimal comma"),
    "unquoted comma": (CLEAN.replace("1.5", "1,5"), "line 2: 4 cells"),
    "open quote": (CLEAN.replace("bob", '"bob'), "line 3.*quote"),
    "two encodings": (CLEAN.encode().replace(b"bob", b"b\xe9b"), "line 3 is not UTF-8"),
    "no column": ("Title\n" + CLEAN.replace("größe", "grösse2"), "did you mean 'grösse2'"),
    "two columns": (CLEAN.replace(",y", ",größe,y"), "several columns"),
    "header only": ("id,größe,y\n", "no rows"),
    "empty": ("", "no rows"),
    "cut parquet": (FRAME.to_parquet()[:-20], "cannot read"),
    "pickle": (npz(id=np.array([{}])), "cannot read"),
    "ragged npz": (npz(id=[1, 2], y=[1]), "has 1 rows"),
}


@pytest.fixture
def read(tmp_path):
    def run(content, decimal=None):
        path = tmp_path / "my table.dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        table = read_table(path, Options(["id", "y"]))
        values = read_numbers(table, ["größe", "y"], decimal)
        used = ~find_summaries(table, values, Options())
        return groups_of(table, "id")[used].tolist(), values[used].tolist()

    return run


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_reads_the_same(read, name):
    assert read(SAME[name]) == ([0, 1, 0], [[1.5, -2], [1234.25, 300], [0.125, 4]])


@pytest.mark.parametrize("name", REFUSED)
def test_bad_files_name_the_cause(read, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize("cell", ["", "NaN", "inf", "1e200", "refused", "#DIV/0!"])
def test_a_cell_without_a_number_is_a_gap(read, cell):
    np.testing.assert_array_equal(
        read(CLEAN.replace("3e2", cell))[1], [[1.5, -2], [1234.25, np.nan], [0.125, 4]]
    )


def test_decimal_settles_what_is_ambiguous(read):
    content = "id;größe;y\na;1,234;1\n"
    assert read(content, "comma")[1] == [[1.234, 1]]
    assert read(content, "point")[1] == [[1234, 1]]


def test_numeric_labels_match_however_they_are_written(read):
    assert read("id,größe,y\n7,1,1\n7.0,1,1\n70,1,1\n")[0] == [0, 0, 1]


def test_a_matrix_gives_numbered_columns():
    table = read_table({"id": [1, 2], "x": np.eye(2)}, Options())
    assert read_numbers(table, ["x1", "x0"]).tolist() == [[0, 1], [1, 0]]
