"""The text of documents, the gold answers of question files, and sizes past the limits."""

import json
import zipfile
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from support import assert_refused

from dpjax import InputError
from dpjax.experiments.text.questions import read_questions
from dpjax.io.documents import read_text

CASES = Path(__file__).parent / "cases"


@pytest.mark.parametrize("name", ["text.pdf", "text.docx"])
def test_documents(name):
    assert "4711" in read_text(CASES / name)


def test_a_docx_with_a_table_and_tracked_changes(tmp_path):
    body = (
        "<w:p><w:r><w:t>Zo</w:t></w:r><w:del><w:r><w:delText>old</w:delText></w:r></w:del>"
        "<w:r><w:t>ë &amp;</w:t><w:tab/><w:t>Ann</w:t></w:r></w:p>"
        "<w:tbl><w:tr><w:tc><w:p><w:r><w:t>4711</w:t></w:r></w:p></w:tc></w:tr></w:tbl>"
    )
    with zipfile.ZipFile(tmp_path / "memo", "w") as archive:
        archive.writestr("word/document.xml", f'<w:document xmlns:w="w">{body}</w:document>')
    assert read_text(tmp_path / "memo") == "Zoë &\tAnn\n4711"


def test_html(tmp_path):
    page = (
        "<!DOCTYPE html><style>p{}</style><p>Zo&euml; <b>M</b>üller</p><script>x=1</script><p>4711"
    )
    (tmp_path / "page").write_text(page)
    assert read_text(tmp_path / "page").split() == ["Zoë", "Müller", "4711"]


@pytest.mark.parametrize(("name", "words"), [("text.rtf", "is RTF"), ("table.xlsx", "office file")])
def test_other_markup_is_refused_by_name(name, words):
    with pytest.raises(InputError, match=words):
        read_text(CASES / name)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("text", ["x;µg;€\n1,5;2;3\n1", "ÀÉÎ,1\nÕÜ,2\n", "n°,m²,t\n1,2,3\n"])
def test_short_texts_with_many_symbols(tmp_path, text, encoding):
    (tmp_path / "t").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "t") == text


@pytest.mark.parametrize("name", ["dict_answers", "float_answers", "other_key"])
def test_gold_answers(name):
    first = read_questions(CASES / f"questions_{name}.jsonl").questions[0]
    assert (first.text, first.answers) == ("What is the code of vault 0?", [["4711"]])


def test_flat_squad_is_nested_squad(tmp_path):
    asked = [
        {"question": "Who?", "answers": [{"text": "Ann"}]},
        {"question": "Why?", "answers": []},
    ]
    nested = {"data": [{"title": "A_B", "paragraphs": [{"context": "Ann did.", "qas": asked}]}]}
    flat = [
        {"title": "A_B", "context": "Ann did.", "question": qa["question"]}
        | {"answers": {"text": [each["text"] for each in qa["answers"]]}}
        for qa in asked
    ]
    for name, content in {"nested": nested, "flat": flat}.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert vars(read_questions(tmp_path / "flat")) == vars(read_questions(tmp_path / "nested"))


@pytest.mark.parametrize("answers", [None, [None], {"start": 1}, np.nan, ""])
def test_a_question_needs_a_real_answer(tmp_path, answers):
    (tmp_path / "q").write_text(json.dumps({"context": "c", "input": "q", "answers": answers}))
    with pytest.raises(InputError, match="record 1"):
        read_questions(tmp_path / "q")


BANK = [f"{key}={CASES / 'bank_clean.npy'}" for key in ("data", "queries")]
TABLE = [f"data={CASES / 'table_clean.csv'}", "task=patient", "target=pressure"]
ONE = ["epsilon=1", "delta=1e-5", "out=x"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["release", "noisyhead", *TABLE, "T=1e9", *ONE], "T may be up to 1,000,000"),
        (["release", "noisyhead", *TABLE, "bounds=" + "[" * 5000, *ONE], "nested too deeply"),
        (["run", "experiment=memory_file", *BANK, "T=1e9"], "T may be up to 10,000"),
        (["run", "experiment=attention_rates", "N=1e12"], "N may be up to"),
        (["run", "experiment=noisyhead_low_dim", "D=1e6"], "D may be up to 4,096"),
        (["run", "experiment=text_niah", "L=1e12"], "L may be up to"),
    ],
    ids=range(6),
)
def test_limits(dpjax, words, cause):
    assert_refused(dpjax(*words), cause)


def test_a_pdfs_words_are_joined_at_accents_and_line_ends(tmp_path):
    lines = ["J¨urgen and Ir`ene Mart´ınez met To-", "bias, staff HR-", "4471, at Ann´s `inn'."]
    figure = Figure()
    for number, line in enumerate(lines):
        figure.text(0.1, 0.9 - number / 10, line)
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(tmp_path / "memo.pdf")
    assert read_text(tmp_path / "memo.pdf").strip() == (
        "Jürgen and Irène Martínez met Tobias, staff HR-4471, at Ann´s `inn'."
    )
