"""Where reading would need a guess, a release names the line and the setting that settles it."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import assert_refused, visits

from dpjax import InputError, attention, memory, noisyhead
from dpjax.attention.files import Layout, cells
from dpjax.generation.files import FileKeys as TextKeys
from dpjax.io.tables.matrix import from_python
from dpjax.memory.files import FileKeys
from dpjax.noisyhead.tasks import read_tasks
from dpjax.privacy import seeded_key

BANKING = Path(__file__).parents[3] / "shared/data/banking77-train.csv.gz"
BUDGET = ["epsilon=1", "delta=1e-7", "out=out"]
TASKS = "who,x,y,note\n" + "".join(f"#{i // 2},0.{i + 1},{i % 3}.5,\n" for i in range(8))


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / f"table{len(list(tmp_path.iterdir()))}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def sizes(source, **settings):
    return read_tasks(source, "who", "y", guess=False, **settings).sizes.tolist()


def texts(path, **settings):
    return cells(Layout(text="text", guess=False, **settings).table(path), "text")


def test_ids_that_look_like_comments_are_tasks(saved):
    assert sizes(saved(TASKS)) == sizes(saved(TASKS[:-1] + "relapse\n")) == [2] * 4
    assert sizes(saved(TASKS + "#9,,,\n#9,NA,oops,\n")) == [2, 2, 2, 2, 1]


def test_empty_rows_and_repeated_headers_name_no_task(saved):
    assert sizes(saved(TASKS + ",,,\n\n" + TASKS)) == [4] * 4
    assert sizes(saved(TASKS.replace("#3", "NA"))) == [2] * 4
    with pytest.raises(InputError, match=r"line 8.*not a label"):
        sizes(saved(TASKS.replace("#3", "")))


@pytest.mark.parametrize("note", ["Source: clinic", "Kim Lee,,,", "Source: clinic, 2024", "# end"])
@pytest.mark.parametrize("form", ["csv", "xlsx"])
def test_footer_settles_notes(saved, note, form):
    content = f"{TASKS}\n{note}\n".encode()
    if form == "xlsx":
        frame = pd.read_csv(io.BytesIO(content), skip_blank_lines=False)
        frame.to_excel(buffer := io.BytesIO(), index=False)
        content = buffer.getvalue()
    with pytest.raises(InputError, match=r"11 could be a note or a record; say footer=2.*footer=0"):
        sizes(saved(content))
    assert sizes(saved(content), footer=2) == [2] * 4
    assert sizes(saved(content), footer=0) == [2, 2, 2, 2, 1]


def test_a_footer_need_not_be_readable(saved):
    assert sizes(saved(TASKS + '"a, b, c, d, e\nf, g, h, i, j\n'), footer=2) == [2] * 4


def test_ids_settles_leading_zeros_among_persons(saved):
    keys = {"data": saved("who,text\n7,a\n8,b\n007,c\n"), "person": "who"}
    with pytest.raises(InputError, match=r"line 4.*ids=number"):
        TextKeys(**keys).records()
    assert TextKeys(**keys, ids="number").records() == {"7": "a\nc", "8": "b"}
    assert list(TextKeys(**keys, ids="text").records()) == ["7", "8", "007"]


def test_ids_settles_leading_zeros(saved):
    path = saved(TASKS.replace("#0", "007").replace("#1", "7"))
    with pytest.raises(InputError, match=r"line 4.*'007'; say ids=number.*ids=text"):
        sizes(path)
    assert sizes(path, ids="number") == [4, 2, 2]
    assert sizes(path, ids="text") == [2] * 4


@pytest.mark.parametrize(
    ("body", "as_one", "as_lines"),
    [
        ('"a,x\nb,y\nc",x\n', ["a,x\nb,y\nc"], ['"a', "b", 'c"']),
        ('a,x\nb 12",y\n', None, ["a", 'b 12"']),
        ('"a,x\nb,y\n', None, ['"a', "b"]),
    ],
)
def test_multiline_settles_quotes(saved, body, as_one, as_lines):
    path = saved("text,label\n" + body)
    with pytest.raises(InputError, match=r"line [23]: a quote.*multiline=false"):
        texts(path)
    assert texts(path, multiline=False) == as_lines
    if as_one:
        assert texts(path, multiline=True) == as_one


def test_ordinary_quotes_are_simply_read(saved):
    ordinary = ["\nlost card", "Hi, it is gone.\n", "I bank here, too.\n.", 'a, "b"\n\nc', '12"']
    frame = pd.DataFrame({"text": ordinary, "label": "x"})
    for columns in (["text", "label"], ["label", "text"], ["text"]):
        assert texts(saved(frame[columns].to_csv(index=False))) == [x.strip() for x in ordinary]
    assert texts(saved('id\ttext\n1\ta 12"\n2\t"fine" he said\n')) == ['a 12"', '"fine" he said']


def test_an_inch_mark_cannot_close_a_stray_quote(saved):
    assert texts(saved('text\tlabel\na\tx\nb 12"\ty\n')) == ["a", 'b 12"']
    for stray in ('"a\tx', '"'):
        with pytest.raises(InputError, match="line 2: a quote encloses lines"):
            texts(saved(f'text\tlabel\n{stray}\nb 12"\ty\n'))


def test_banking77_is_simply_read():
    if not BANKING.exists():
        pytest.skip("Banking77 is not in ../shared/data")
    assert texts(BANKING) == pd.read_csv(BANKING).text.str.strip().tolist()


def test_header_settles_the_first_lines(saved):
    def bank(text, **settings):
        return FileKeys(data=saved(text), **settings).read(guess=False)[0]

    rows, expected = "1.5,2\n3,4.5\n7,1\n2,2\n", [[np.nan] * 2, [1.5, 2], [3, 4.5], [7, 1], [2, 2]]
    for top, header in [("oops\n", False), ("x,y\nno way,x\n", True), ("x,7\n", False)]:
        with pytest.raises(InputError, match=f"line [12].*header={str(header).lower()}"):
            bank(top + rows)
        np.testing.assert_array_equal(bank(top + rows, header=header), expected)


def test_one_quote_does_not_turn_decimal_commas_into_delimiters(saved):
    path = saved('x\n1,5\n2,25\n"3,5"\n4,75\n')
    bank = FileKeys(data=path, decimal="comma").read(guess=False)[0]
    assert bank.tolist() == [[1.5], [2.25], [3.5], [4.75]]


def test_a_stored_fraction_does_not_reread_the_text_around_it():
    for last in (2, 2.5):
        table = {"who": list("aabb"), "x": ["1.234", "5", "6", last], "y": [1, 5, 2, 9]}
        assert read_tasks(table, "who", "y", decimal="comma").values[0, 0] == 1234


def test_one_byte_does_not_respell_another_line(saved):
    content = "text\nБ\n".encode()
    assert texts(saved(content)) == ["Б"]
    with pytest.raises(InputError, match=r"line 3 is not UTF-8.*encoding="):
        texts(saved(content + b"Ren\xe9e\n"))


@pytest.mark.parametrize("encoding", ["cp1250", "cp1252"])
def test_encoding_settles_text_that_is_not_unicode(saved, encoding):
    lines = ["Grüße aus München, und schöne Weihnachten für alle"] * 9
    path = saved("\n".join(["text", *lines]).encode(encoding))
    with pytest.raises(InputError, match=r"line 2 is not UTF-8.*encoding="):
        texts(path)
    assert texts(path, encoding=encoding) == cells(Layout(text="text").table(path), "text") == lines
    with pytest.raises(InputError, match="unknown encoding 'zip'"):
        texts(path, encoding="zip")


def test_one_record_cannot_tip_the_choice_or_the_order_of_columns():
    x = [0.5, 1.5, 7, 3.25, 9]
    for numbers in (2, 3):
        table = {"x": x, "z": [*x[:numbers], *"abc"][:5]}
        if numbers == 3:
            assert from_python("bank", table)[1] == ("x", "z")
        else:
            with pytest.raises(InputError, match="'z' looks like numbers and text alike"):
                from_python("bank", table)
    records = [{"x": a, "y": 1} for a in x[:3]] + [{"y": 2, "x": a} for a in x[3:]]
    with pytest.raises(InputError, match="in several orders"):
        from_python("bank", records)


BANK = pd.DataFrame(np.random.default_rng(0).normal(5, 1, (40, 3)).round(2), columns=list("xyz"))
MIXED = BANK.sum().where([True, False, False], BANK.mean().round(2))


@pytest.mark.parametrize("summary", [BANK.sum(), BANK.mean(), BANK.mean().round(2), MIXED])
@pytest.mark.parametrize("on_top", [False, True])
def test_a_summary_is_told_by_its_arithmetic(summary, on_top):
    table = pd.concat([BANK, summary.to_frame().T][:: -1 if on_top else 1])
    with pytest.raises(InputError, match=f"row {1 if on_top else 41} seems.*check_totals=false"):
        memory.retrieve(seeded_key(0), table, [[5, 5, 5]], r=1, epsilon=1, delta=1e-5)
    np.testing.assert_array_equal(from_python("bank", table, check_totals=False)[0], table)


def test_a_small_total_and_subtotals_that_end_each_task(saved):
    small = "name,a,b\nw,1.5,2.5\nx,2.5,0.5\ny,3.0,4.0\nz,0.5,1.0\nAll patients,7.5,8.0\n"
    with pytest.raises(InputError, match="line 6 seems to sum up"):
        FileKeys(data=saved(small)).read(guess=False)
    assert len(FileKeys(data=saved(small), footer=1).read(guess=False)[0]) == 4
    rows = [
        f"p{i},{i // 3},{i % 4},0.{i}\n" + f"Sub,{i // 3},99,99\n" * (i % 3 == 2) for i in range(9)
    ]
    path = saved("pupil,who,x,y\n" + "".join(rows))
    with pytest.raises(InputError, match=r"line 5 seems.*line 9, line 13"):
        sizes(path)
    assert sizes(path, check_totals=False) == [4] * 3
    assert read_tasks(path, "who", "y").sizes.tolist() == [3] * 3


def test_chance_is_not_taken_for_a_summary():
    rng = np.random.default_rng(0)
    for _ in range(40):
        shape = rng.choice([5, 30, 300]), rng.choice([1, 2, 8])
        normal = rng.normal(size=shape)
        for rows in (
            normal.round(1),
            rng.integers(1, 6, shape),
            rng.poisson(0.2, shape),
            np.exp(2 * normal).round(),
            np.cumsum(normal, 0).round(2),
            (normal[:, :1] * 3 + 20).round() * np.arange(1, shape[1] + 1),
        ):
            table = {f"c{i}": column + 0.0 for i, column in enumerate(rows.T)}
            np.testing.assert_array_equal(from_python("bank", table)[0], rows)


def test_an_unusable_row_counts_and_adds_nothing():
    K = np.random.default_rng(0).uniform(size=(50, 2)) / 2
    labels, free = ["a", "b"] * 25, {"epsilon": np.inf, "delta": 1e-5, "method": "sketch"}

    def sketch(K, V, **more):
        return attention.release(seeded_key(0), K, V, **free, **more)

    gap = pd.DataFrame(K, columns=["x", "y"]).mask(np.arange(100).reshape(50, 2) == 1)
    for made, without in [
        (
            sketch(K, [None, *labels[1:]], labels=list("ab")),
            sketch(K[1:], labels[1:], labels=list("ab")),
        ),
        (sketch(gap, K), sketch(K[1:], K[1:])),
    ]:
        assert made.rows == 50
        np.testing.assert_allclose(made.sums, without.sums, atol=1e-5)


def test_the_settings_reach_a_release_an_experiment_and_predict(dpjax):
    table = visits().replace({"p0": "007", "p1": "7"})
    Path("v.csv").write_text(
        table.assign(note="x").to_csv(index=False).replace(",x", ',"x') + "By me"
    )
    words = ["data=v.csv", "task=patient", "target=pressure"]
    for setting in ("multiline=false", "footer=1", "ids=number"):
        assert_refused(dpjax("release", "noisyhead", *words, "method=scalar", *BUDGET), setting)
        words.append(setting)
    assert "in 59 tasks" in dpjax("release", "noisyhead", *words, "method=scalar", *BUDGET).err
    assert "in 59 tasks" in dpjax("run", "experiment=noisyhead_table", *words, "--dry-run").err
    printed = dpjax("predict", "out", "v.csv", *(f"--{word}" for word in words[3:])).out
    expected = noisyhead.predict_table(noisyhead.load("out"), table.replace("007", "7"))
    np.testing.assert_allclose(pd.read_csv(io.StringIO(printed)).prediction, expected)
