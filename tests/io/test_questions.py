"""The gold answers of question files."""

import json
from pathlib import Path

import numpy as np
import pytest

from dpjax import InputError
from dpjax.experiments.text.questions import read_questions

CASES = Path(__file__).parent / "cases"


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
