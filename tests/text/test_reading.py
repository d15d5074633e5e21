import re
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from dpjax import InputError, text
from dpjax.text.readers import best_chunks, last_box


@pytest.fixture(scope="module")
def release_of(tiny):
    vocabulary = text.load_vocabulary(tiny)

    def make(noisy):
        tokens = np.frombuffer(noisy if isinstance(noisy, bytes) else noisy.encode(), np.uint8)
        return text.Release(tokens.astype(np.int32), vocabulary, "exponential", None)

    return make


@pytest.mark.parametrize(
    ("clean", "noisy", "answer", "restored"),
    [
        ("the code is 4711.", "the cxde is 4#1z.", "It is 4#1z", "It is 4711"),
        ("Ann and Bob", "Axn and Axn", "Axn", "Axn"),  # the occurrences disagree
        ("Ann and Bob", "Axn and Axn", "and Axn", "and Bob"),  # the longer span is unique
        ("Ann and Ann", "Axn and Axn", "Axn, Axn", "Ann, Ann"),
        ("one\ntwo", "onx\ntwo", "onx two", "one\ntwo"),
        (
            "un café 😀 là",
            b"un caf\xc3Z \xf0\x9fq\x80 l\xc3\xa0",
            "caf\ufffdZ \ufffd\ufffdq\ufffd là",
            "café 😀 là",
        ),
        ("a cat", "a cut", "cutlery", "cutlery"),
        ("pin 1234", "pin 1密", "pin 1密", "pin 1234"),
        ("no. 84920", "no. 84150", "15", "15"),
        ("the end", "yes end", "Yes", "Yes"),
        ("a cat", "a cut", "", ""),
    ],
)
def test_restoration(release_of, clean, noisy, answer, restored):
    assert text.restore(answer, release_of(noisy), clean) == restored


@hypothesis.given(st.text(min_size=1), st.integers(1, 9))
def test_chunks_are_cut_by_position_and_lose_nothing(release_of, document, size):
    release = release_of(document)
    expected = re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", document)
    assert "".join(release.chunks(size)) == release.text == expected
    assert len(release.chunks(size)) == -(-len(document.encode()) // size)
    offsets = [
        len(document.encode()[:i].decode(errors="replace")) for i in range(len(release.tokens) + 1)
    ]
    assert release.spelling.starts.tolist() == offsets


def test_a_reader_is_never_given_clean_text():
    with pytest.raises(InputError, match="takes a release"):
        text.read("the secret", "What?", text.ExtractiveReader())


@pytest.mark.parametrize(
    ("prediction", "answers", "expected"),
    [
        ("The Eiffel Tower!", "eiffel tower", (1, 1, 1)),
        ("It is “Paris”, France", ["Rome", "Paris"], (0, 0.4, 1)),
        ("Paris", "Paris, France", (0, 2 / 3, 0)),
        ("", "Paris", (0, 0, 0)),
        ("anything", "The", (0, 0, 0)),
    ],
)
def test_scores(prediction, answers, expected):
    assert text.score(prediction, answers) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (r"\boxed{a} or \boxed{x^{2}}.", "x^{2}"),
        (r"\boxed{\text{Paris}} and \boxed{open", "Paris"),
        (" no box ", "no box"),
    ],
)
def test_the_last_box(reply, answer):
    assert last_box(reply) == answer


FACTS = [
    "The code for red-fox is 17.",
    "The code for red-owl is 28.",
    "The code for tan-fox is 39.",
]
DOCUMENT = " ".join(f"{'Nothing happens here. ' * 20}{fact}" for fact in FACTS)


@pytest.mark.parametrize("chunk", [7, 100, 5000])
def test_the_extractive_reader_gives_a_sentence_for_each_thing(release_of, chunk):
    def ask(question):
        return text.read(release_of(DOCUMENT), question, text.ExtractiveReader(), chunk=chunk)

    assert ask("What is the code for red-owl?") == FACTS[1]
    assert ask("What are the codes for tan-fox and red-fox?").split("\n") == [FACTS[2], FACTS[0]]
    assert ask("Who sang?") == ""


def test_the_filter_keeps_the_matching_chunks_in_order():
    chunks = ["A cat sat.", "Owls fly at night.", "Dogs bark.", "A red owl."]
    assert best_chunks("Which owl is red?", chunks, 2) == [chunks[1], chunks[3]]


def test_the_stored_release_opens(tiny):
    stored = Path(__file__).parents[1] / "stored" / "text-1.safetensors"
    release = text.load(stored, text.load_vocabulary(tiny))
    assert (release.method, release.cap, release.text) == ("truncated", 2, "Kept as it was.")
    assert str(release.guarantee) == "metric DP, with epsilon=100 per unit of embedding distance"
