import json
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dpjax import InputError, text
from dpjax.experiments.text import common as text_common
from dpjax.experiments.text import needles
from dpjax.experiments.text.needles import TASKS, check_needles, needles_example
from dpjax.experiments.text.questions import haystack_example, read_questions
from dpjax.text.attack import likeliest
from dpjax.text.mechanisms import law_of
from dpjax.text.scores import score_all

DATA = Path(__file__).parents[3] / "shared" / "data"
RNG = np.random.default_rng(0)
CONTEXT = [[f"Title {i}", [f"Fact {i}.", " More."]] for i in range(6)]
HOTPOT = {
    "question": "Q?",
    "answer": "A",
    "supporting_facts": [["Title 1", 0], ["Title 1", 1], ["Title 4", 0]],
    "context": CONTEXT,
}


def spelt(example):
    return bytes(example.tokens.tolist()).decode(errors="replace")


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("value", "haystack"), [("number", "prose"), ("uuid", "filler")])
def test_needles(tiny, task, value, haystack):
    config = types.SimpleNamespace(
        L=3000, task=task, value=value, haystack=haystack, data=None, embeddings=tiny
    )
    example = needles_example(np.random.default_rng(0), config)
    assert len(example.tokens) == 3000
    assert (spelt(example).count("special magic"), len(example.answers)) == TASKS[task]
    for (answer,) in example.answers:
        key = spelt(example).split(f" is: {answer}.")[0].split()[-1]
        assert key in example.question
    config.L = 60
    with pytest.raises(InputError, match="too short"):
        check_needles(config)


@pytest.mark.parametrize(("method", "shown"), [("truncated", False), ("retrieved", True)])
def test_a_baseline_is_asked_once_and_greedily_about_its_window(tiny, server, method, shown):
    vocabulary, filler = text.load_vocabulary(tiny), "Rain falls here. " * 60
    tokens = vocabulary.encode(f"{filler}The vault opens with 4711. {filler}")
    chat = {"reader": "model", "server": server.url, "model": "m"}
    config = needles.AblationConfig(method=method, chunk=256, **chat)
    needles.answer(config, text.Release(tokens, vocabulary, "none", None), "What opens the vault?")
    (prompt,), (request,) = server.prompts, server.requests
    body = json.loads(request[request.index(b"{") :])
    assert ("4711" in prompt, body["temperature"]) == (shown, 0)
    assert prompt.count("Rain") <= 256 / 17 + 2


def test_distractors_repeat_and_gold_does_not(tiny, tmp_path):
    (tmp_path / "q").write_text(json.dumps([HOTPOT], indent=1), "utf-16")
    source = read_questions(tmp_path / "q")
    example = haystack_example(np.random.default_rng(0), source, source.questions[0], 1000, tiny)
    document = spelt(example)
    assert 960 < len(example.tokens) <= 1000
    assert document.startswith("Document 1:\nTitle ")
    assert [document.count(f"Fact {i}. More.") for i in (1, 4)] == [1, 1]
    assert example.repeats == (document.count("Document") - 2) / 4 > 5
    with pytest.raises(InputError, match="too short"):
        haystack_example(RNG, source, source.questions[0], 50, tiny)


def test_every_question_format(tmp_path):
    def read(records, write=None):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}"
        write(path) if write else path.write_text("\r\n".join(map(json.dumps, records)) + "\n\n")
        (question,) = read_questions(path).questions
        return question.text, question.answers, question.context or question.gold

    columns = {
        "context": {"title": [c[0] for c in CONTEXT], "sentences": [c[1] for c in CONTEXT]},
        "supporting_facts": {"title": ["Title 1", "Title 4"], "sent_id": [0, 0]},
    }
    assert read(None, pd.DataFrame([HOTPOT | columns]).to_parquet) == read([HOTPOT])
    qas = [
        {"question": "Q?", "answers": [{"text": "A"}, {"text": "B"}]},
        {"question": "No?", "answers": []},
    ]
    squad = {"data": [{"title": "A_b", "paragraphs": [{"context": "Text.", "qas": qas}]}]}
    assert read([squad]) == ("Q?", [["A", "B"]], ("A b\nText.\n\n",))
    assert read([{"context": "Text.", "input": "Q?", "answers": ["A", 7]}]) == (
        "Q?",
        [["A", "7"]],
        "Text.",
    )
    ruler = {"input": "Hay? Yes.\nWhat are they? They are", "outputs": ["1", "2"]}
    assert read([ruler]) == ("What are they?", [["1"], ["2"]], "Hay? Yes.")
    with pytest.raises(InputError, match="record 2"):
        read([ruler, {"prompt": "x"}])


@pytest.mark.skipif(not DATA.exists(), reason="the public samples are not beside the project")
def test_the_public_samples():
    hotpot, squad = (
        read_questions(DATA / f"{name}-sample.json.gz") for name in ("hotpotqa", "squad")
    )
    assert len(hotpot.questions) == 300
    assert all(len(question.gold) == 2 for question in hotpot.questions)
    assert all(q.answers[0][0] in q.gold[0] for q in squad.questions)


def test_several_things_asked_score_as_a_share():
    example = text_common.Example(np.zeros(1), "?", [["11"], ["22"], ["33"], ["44"]])
    assert score_all("11 and 33", example.answers).sub_em == 0.5
    assert score_all("11, 22, 33, 44", example.answers) == (1, 1, 1)


def test_the_attacker_is_bayes():
    points, counts = np.random.default_rng(0).normal(size=(12, 2)), np.arange(1, 13) ** 2
    chances = np.exp(-np.linalg.norm(points[:, None] - points, axis=-1))
    posterior = counts[:, None] * chances / chances.sum(1, keepdims=True)
    law = law_of(text.mechanism(embeddings=points, epsilon=2))
    found = likeliest(law, counts, np.arange(12))
    np.testing.assert_array_equal(found, posterior.argmax(0))
