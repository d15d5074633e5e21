"""Spreadsheets, the small tables that were once misread, and what `predict` prints for a row."""

import io
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from support import assert_refused

from dpjax import InputError, attention, noisyhead, privacy
from dpjax.io.tables.numbers import read_numbers
from dpjax.io.tables.read import read_table
from dpjax.io.tables.table import Options
from dpjax.memory.files import FileKeys
from dpjax.noisyhead.tasks import read_tasks

CASES = Path(__file__).parent / "cases"


def bank(path, guess=False, **keys):
    return FileKeys(data=CASES / path, **keys).read(guess=guess)[0]


def tasks(path, guess=False, **keys):
    return read_tasks(CASES / path, "school", "score", guess=guess, **keys)


def workbook(path, rows, formats=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, number_format in dict(formats).items():
        book.active[cell].number_format = number_format
    book.save(path)
    return path


def printed(outcome):
    assert outcome.status == 0, outcome.err
    return pd.read_csv(io.StringIO(outcome.out), dtype=str, keep_default_na=False)


@pytest.mark.parametrize("kind", ["csv", "xlsx", "xls", "ods"])
def test_a_percentage_is_the_number_that_is_shown(kind):
    table = read_table(CASES / f"percent_new.{kind}", Options(["school"]))
    assert read_numbers(table, ["attendance"])[:, 0].tolist() == [20, 50, 40, 80]


@pytest.mark.parametrize("decimal", [None, "comma"])
def test_only_a_true_percent_format_counts(tmp_path, decimal):
    rows = [["a", "b"], [0.01234, 5], [-0.29, 7]]
    formats = {"A2": "0.0%", "A3": "0%;[Red]-0%", "B2": '0"%"', "B3": "0\\%"}
    path = workbook(tmp_path / "all.xlsx", rows, formats)
    assert bank(path, decimal=decimal).tolist() == [[1.234, 5], [-29, 7]]
    with pytest.raises(InputError, match=r"row 3, column 'a'.*is not in %"):
        bank(workbook(tmp_path / "one.xlsx", rows, {"A2": "0%"}), decimal=decimal)


@pytest.mark.filterwarnings("ignore:.*seeded key")
def test_a_model_from_a_sheet_predicts_the_same_from_csv(dpjax):
    facts = {"task": "school", "target": "score", "method": "scalar", "epsilon": 50, "delta": 1e-5}
    privacy.save(
        "head", noisyhead.fit_table(privacy.seeded_key(0), CASES / "percent.xlsx", **facts)
    )
    sheet, text = (
        printed(dpjax("predict", "head", str(CASES / f"percent_new.{x}"))) for x in ("xlsx", "csv")
    )
    assert sheet.equals(text)
    np.testing.assert_allclose(text.prediction.astype(float), [2, 5, 4, 8], atol=1.5)
    assert text.school.tolist() == ["A"] * 4


def test_the_sheet_is_named_and_never_guessed(told):
    assert len(tasks("w_hidden.xlsx").values) == 9
    assert "w_hidden.xlsx (sheet Data) has 9 rows" in told()
    for read, name, sheets in [
        (tasks, "w_pivot.xlsx", "Summary, Data"),
        (bank, "w_bank_1col_params.xlsx", "Data, Stats"),
    ]:
        with pytest.raises(InputError, match=f"sheets {sheets} could each be.*sheet="):
            read(name)
    assert len(tasks("w_pivot.xlsx", sheet="data").values) == 9
    assert bank("w_bank_1col_params.xlsx", sheet="Data").shape == (9, 1)
    with pytest.raises(InputError, match="did you mean 'Data'"):
        tasks("w_pivot.xlsx", sheet="Date")
    with pytest.raises(InputError, match="not a spreadsheet"):
        tasks("t_NAtask.csv", sheet="Data")


def test_a_far_cell_does_not_fill_the_memory(tmp_path):
    assert bank("stray_cell.xlsx", guess=True).tolist() == [[1.5, 2], [3.5, 4]]
    book = openpyxl.load_workbook(CASES / "stray_cell.xlsx")
    book.active["XFD1048576"] = "oops"
    book.save(tmp_path / "far.xlsx")
    with pytest.raises(InputError, match="the cell XFD1048576 lies far"):
        bank(tmp_path / "far.xlsx")


def test_summaries_and_a_region_named_na():
    with pytest.raises(InputError, match="line 6 seems to sum up"):
        bank("bank_total.csv")
    with pytest.raises(InputError, match=r"line 5 seems to sum up.*line 9, line 13"):
        tasks("t_sub.csv")
    assert len(bank("bank_total.csv", guess=True)) == 4
    assert tasks("t_sub.csv", guess=True).sizes.tolist() == [3] * 3
    assert tasks("t_NAtask.csv").sizes.tolist() == [3] * 3


@pytest.mark.filterwarnings("ignore:.*seeded key")
def test_predict_prints_ids_and_says_where_no_label_fits(dpjax):
    K = pd.DataFrame(np.tile(np.eye(2), (200, 1)), columns=["x", "y"])
    budget = {"epsilon": 50, "delta": 1e-5, "labels": ["a", "b"], "method": "slots", "keys": 1}
    privacy.save("r", attention.release(privacy.seeded_key(0), K, ["a", "b"] * 200, **budget))
    Path("q.csv").write_text("who,ticket_id,x,y\nAnn,007,1,0\n\nBob,12,0.5,0.5\nCy,3,0,1\n")
    found = printed(dpjax("predict", "r", "q.csv", "--min-score", "0.8"))
    assert list(found) == ["row", "ticket_id", "prediction", "score"]
    assert found.ticket_id.tolist() == ["007", "12", "3"]
    assert found.prediction.tolist() == ["a", "", "b"]
    found = printed(dpjax("predict", "r", "q.csv", "--id-column", "WHO"))
    assert found.who.tolist() == ["Ann", "Bob", "Cy"]
    assert_refused(dpjax("predict", "r", "q.csv", "--min-score", "80"), "between 0 and 1")


def test_a_bare_zero_among_percentages(tmp_path):
    (tmp_path / "p.csv").write_text("a,b\n20%,1\n0,2\n35%,7\n")
    assert bank(tmp_path / "p.csv")[:, 0].tolist() == [20, 0, 35]


@pytest.mark.parametrize(("start", "kind"), [("<table><tr><td>1", "HTML"), ("%PDF-1.7", "a PDF")])
def test_a_document_is_not_read_as_a_table(tmp_path, start, kind):
    (tmp_path / "export.xls").write_text(start)
    with pytest.raises(InputError, match=f"is {kind}"):
        bank(tmp_path / "export.xls")


@pytest.mark.parametrize("layout", ["named", "means above", "means at the end"])
def test_subtotals_of_small_numbers_are_told_together(tmp_path, layout):
    rows = pd.DataFrame(np.random.default_rng(1).integers(1, 90, (16, 2)), columns=["x", "score"])
    rows.index = pd.Index(np.repeat(list("ABCD"), 4), name="school")
    sums, means = rows.groupby("school").sum(), rows.groupby("school").mean()
    table = {
        "named": pd.concat([rows, sums.rename("{} Summe".format)]).sort_index(kind="stable"),
        "means above": pd.concat([means, rows]).sort_index(kind="stable"),
        "means at the end": pd.concat([rows, means]),
    }[layout]
    table.to_csv(tmp_path / "t.csv")
    with pytest.raises(InputError, match="seems to sum up"):
        tasks(tmp_path / "t.csv")
    assert tasks(tmp_path / "t.csv", guess=True).values.tolist() == rows.to_numpy().tolist()


@pytest.mark.parametrize("statistics", [["count", "sum"], ["min", "max", "mean"]])
def test_a_summary_under_other_statistics(tmp_path, statistics):
    rows = pd.DataFrame(np.random.default_rng(1).uniform(0, 100, (6, 2)), columns=["a", "b"])
    pd.concat([rows.round(2), rows.round(2).agg(statistics).round(2)]).to_csv(tmp_path / "b.csv")
    with pytest.raises(InputError, match="line 8 seems to sum up"):
        bank(tmp_path / "b.csv")
