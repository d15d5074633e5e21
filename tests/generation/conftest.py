import re

import numpy as np
import pytest
from tiny import write_encoder

from dpjax import generation, lm


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return str(write_encoder(tmp_path_factory.mktemp("encoder")))


@pytest.fixture
def plain_models(monkeypatch):
    """A reader that copies what follows the opening, and an encoder that counts letters.

    A random model agrees on nothing, and these make the right answers known.
    """

    def read(self, texts, openings):
        for text in texts:
            patterns = (re.escape(self._tokenizer.decode(x)) + r" ([^.]*)" for x in openings)
            yield text, tuple((re.findall(pattern, text) or [""])[0] for pattern in patterns)

    def embed(texts, model=None, cache=True):
        firsts = [(text.split() or ["g"])[0].lower() for text in texts]
        counts = np.float32([[word.count(x) for x in "abcdefg"] for word in firsts]).reshape(-1, 7)
        return counts / np.linalg.norm(counts, axis=1, keepdims=True)

    monkeypatch.setattr(generation.Reader, "_read", read)
    monkeypatch.setattr(generation.Reader, "load", lambda self: None)
    monkeypatch.setattr(generation.Reader, "_digest", "plain")
    monkeypatch.setattr(lm, "embed", embed)


@pytest.fixture(scope="session")
def records():
    """Three common diseases, and one that a single patient has. The first word is the symptom."""
    cases = [("aaa", "flu", "tea")] * 150 + [("bbb", "gout", "rest")] * 120
    cases += [("ccc", "=pox", f"salve {i}") for i in range(100)] + [("ddd", "Lonely", "hope")]
    return [f"{a} in p{i}. It is {b}. Take {c}." for i, (a, b, c) in enumerate(cases)]
