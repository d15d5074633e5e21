"""A key-value task that a tiny decoder can learn: its words, their table, and its examples.

A document lists records such as "Ann 410", and the question is a name. Every word has one near
twin in the table ("Anna", "411"), which the noise mostly swaps it for.
"""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from dpjax import text
from dpjax.experiments.text.common import Example
from dpjax.io.cache import cache_folder
from dpjax.lm.hub import write_model
from dpjax.text.readers import Style

_NAMES = """Ann Anna Ben Benny Cara Carla Dan Danny Eve Eva Finn Flynn Gus Gustav Hal Hank
Ida Ina Jo Joe Kim Kit Lea Leo Max Mats Ned Neil Ola Oli Pam Pat"""
KEYS = _NAMES.split()
VALUES = [str(10 * tens + unit) for tens in range(10, 42) for unit in (0, 1)]
SPECIAL = ["<unk>", "<user>", "<reply>", "<end>"]
WORDS = [*SPECIAL, "none", "note", "part", "ask", *KEYS, *VALUES]  # twins differ in the last bit
TOKENS = {word: token for token, word in enumerate(WORDS)}
WINDOW = 1024
STYLE = Style(
    update="{memory} part {chunk} note {question}",
    answer="{memory} ask {question}",
    start="none",
    chunk=6,
    memory_tokens=4,
    answer_tokens=4,
)
_TWIN, _OTHER = 1.0, 5.0  # about how far a word is from its twin, and from any other


def tokenizer_files() -> dict[str, Any]:
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": i, "content": word, "special": True} | flags for i, word in enumerate(SPECIAL)]
    model = {"type": "WordLevel", "vocab": TOKENS, "unk_token": "<unk>"}
    template = "{% for m in messages %}<user>{{ m.content }}{% endfor %}<reply>"
    return {
        "tokenizer.json": {"version": "1.0", "added_tokens": added, "model": model}
        | {"pre_tokenizer": {"type": "Whitespace"}},
        "tokenizer_config.json": {"chat_template": template, "eos_token": "<end>"}
        | {"tokenizer_class": "PreTrainedTokenizerFast"},
    }


def write_table(folder: Path) -> None:
    """The public table that the noise uses, as `--embeddings` reads it."""
    pairs, twins = np.divmod(np.arange(len(WORDS)), 2)
    table = np.c_[np.eye(len(WORDS) // 2)[pairs] * _OTHER / 2**0.5, twins * _TWIN]
    write_model(folder, {"model.embed_tokens.weight": table}, tokenizer_files())


@functools.cache
def vocabulary() -> text.Vocabulary:
    folder = (
        cache_folder() / f"pairs-{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]}"
    )
    write_table(folder)
    return text.load_vocabulary(folder)


def records(rng: np.random.Generator, lists: int, size: int) -> np.ndarray:
    """(lists, size, 2) tokens. A list's first key and value, and their twins, come once."""
    firsts = np.array([WORDS.index(KEYS[0]), WORDS.index(VALUES[0])])
    pairs = np.array([len(KEYS), len(VALUES)]) // 2
    offsets = rng.integers(1, pairs, (lists, size, 2)) * (np.arange(size) > 0)[:, None]
    chosen = (offsets + rng.integers(0, pairs, (lists, 1, 2))) % pairs
    return (firsts + 2 * chosen + rng.integers(2, size=chosen.shape)).astype(np.int32)


def example(rng: np.random.Generator, L: int) -> Example:
    (drawn,) = records(rng, 1, L // 2)
    return Example(rng.permutation(drawn).ravel(), WORDS[drawn[0, 0]], [[WORDS[drawn[0, 1]]]])
