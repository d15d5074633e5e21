"""A key-value task that a tiny decoder can learn: its words, their table, and its examples.

A document lists records such as "Ann 410", and the question is a name. Every word has one near
twin in the table ("Anna", "411"), which the noise mostly swaps it for.
"""

import functools
import hashlib
import logging
from pathlib import Path

import numpy as np

from dpjax import text
from dpjax.experiments.text.common import Example
from dpjax.io.cache import cache_folder
from dpjax.lm.decoder import Decoder, Weights
from dpjax.lm.hub import write_model
from dpjax.lm.shapes import read_shape
from dpjax.text.readers import Style
from dpjax.text.training.learner import Learner, Objective, Turn

log = logging.getLogger("dpjax")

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


def tokenizer_files() -> dict[str, object]:
    """Return the files of a tokenizer with a token for each word."""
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
    """Write the public table that the noise uses, as `--embeddings` reads it."""
    pairs, twins = np.divmod(np.arange(len(WORDS)), 2)
    table = np.c_[np.eye(len(WORDS) // 2)[pairs] * _OTHER / 2**0.5, twins * _TWIN]
    write_model(folder, {"model.embed_tokens.weight": table}, tokenizer_files())


@functools.cache
def vocabulary() -> text.Vocabulary:
    """Return the task's vocabulary, after writing its table to the cache."""
    folder = (
        cache_folder() / f"pairs-{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]}"
    )
    write_table(folder)
    return text.load_vocabulary(folder)


def records(rng: np.random.Generator, lists: int, size: int) -> np.ndarray:
    """Draw lists of records, as tokens of shape (lists, size, 2).

    A list's first key and value, and their twins, come only once in it.
    """
    firsts = np.array([WORDS.index(KEYS[0]), WORDS.index(VALUES[0])])
    pairs = np.array([len(KEYS), len(VALUES)]) // 2
    offsets = rng.integers(1, pairs, (lists, size, 2)) * (np.arange(size) > 0)[:, None]
    chosen = (offsets + rng.integers(0, pairs, (lists, 1, 2))) % pairs
    return (firsts + 2 * chosen + rng.integers(2, size=chosen.shape)).astype(np.int32)


def example(rng: np.random.Generator, L: int) -> Example:
    """Draw a document of L tokens, and a question about one of its records."""
    (drawn,) = records(rng, 1, L // 2)
    return Example(rng.permutation(drawn).ravel(), WORDS[drawn[0, 0]], [[WORDS[drawn[0, 1]]]])


# The tiny decoder, from random weights to a reader with no sense of what to remember. Its teacher
# sees clean text only. It copies the record that was asked for when the chunk has it, and otherwise
# any record of the chunk or the memory, at random. So it soon forgets what it found.


_WIDTH = 64
_BATCH, _LR = 64, 2e-3
_USER, _REPLY, _END = map(WORDS.index, SPECIAL[1:])
CONFIG = {
    "model_type": "llama",  # for a qwen2, transformers would replace our tokenizer with Qwen's
    "architectures": ["LlamaForCausalLM"],
    "attention_bias": True,
    "vocab_size": len(WORDS),
    "hidden_size": _WIDTH,
    "intermediate_size": _WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": WINDOW,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "bos_token_id": _USER,
    "eos_token_id": _END,
}
_SHAPE = read_shape(CONFIG, "the tiny decoder")


def documents(style: Style) -> dict[str, object]:
    """Return the tiny decoder's files, other than its weights."""
    return tokenizer_files() | {"config.json": CONFIG | style.stored()}


def warm_start(rng: np.random.Generator, steps: int, chunk: int) -> Weights:
    """Train the tiny decoder on the teacher's lessons, and return its weights."""
    decoder = Decoder(_SHAPE, _random_weights(rng), tied=True)
    objective = Objective(prompt_tokens=chunk + 7, reply_tokens=3, micro_batch=_BATCH)
    learner = Learner(decoder, objective, 0, rng)
    log.info("supervised warm start: %d steps", steps)
    for lr in np.interp(np.arange(steps) / steps, [0, 0.05, 0.6, 1], [0, _LR, _LR, 0]).tolist():
        learner.learn(lessons(rng, _BATCH, chunk), lr)
    return learner.decoder().weights()


def lessons(rng: np.random.Generator, size: int, chunk: int) -> list[Turn]:
    """Draw `size` of the teacher's turns."""
    lists = records(rng, size, chunk // 2 + 2).tolist()
    return list(map(_lesson, lists, rng.random((size, 5)).tolist()))


def _lesson(records: list[list[int]], draws: list[float]) -> Turn:
    """Return one turn of the teacher, whose five choices are set by uniform `draws`."""
    (asked, other, *chunk), (answering, found, held, pick, place) = records, draws
    memory = [] if held < 0.2 else [asked if held < 0.5 and found > 0.5 else other]
    if found <= 0.5:
        chunk[int(place * len(chunk))] = asked
    if answering < 0.2:
        notes = memory if memory and answering < 0.1 else chunk
        answer = asked if asked in notes else notes[int(pick * len(notes))]
        return Turn(_prompt(asked[0], notes, []), [answer[1], _END])
    choices = [asked] if asked in chunk else chunk + memory
    return Turn(_prompt(asked[0], memory, chunk), [*choices[int(pick * len(choices))], _END])


def _prompt(key: int, memory: list[list[int]], chunk: list[list[int]]) -> list[int]:
    """Return the tokens of the prompt for this key, memory and chunk."""
    notes, part = (" ".join([WORDS[t] for r in each for t in r]) for each in (memory, chunk))
    prompt = STYLE.prompt(WORDS[key], notes or STYLE.start, part or None)
    return [_USER, *map(TOKENS.__getitem__, prompt.split()), _REPLY]


def _random_weights(rng: np.random.Generator) -> Weights:
    """Draw weights that are shaped for a lookup, which is otherwise slow to form.

    Both layers start out copying what they attend to (after arXiv 2305.09828): the first the
    previous token, and the second tokens that are alike.
    """

    def matrix(scale: float, rows: int = _WIDTH) -> np.ndarray:
        orthogonal = np.linalg.qr(rng.normal(size=(rows, _WIDTH))).Q
        return (scale * orthogonal * (rows / _WIDTH) ** 0.5).astype(np.float32)

    back = np.zeros((3, _SHAPE.heads, 2, _SHAPE.depth // 2), np.float32)  # biases of Q, K and V
    angles = np.array(_SHAPE.frequencies[:3])
    back[0, :, 0, :3], back[1, :, :, :3] = 8, 8 * np.stack([np.cos(angles), np.sin(angles)])
    first, alike, second, ones = matrix(0.35), matrix(0.8), matrix(0.3), np.ones(_WIDTH, np.float32)
    layers = [
        ((matrix(0.1), matrix(0.1), first, first.T), back),
        ((alike, alike, second, second.T), 0 * back),
    ]
    weights = {"embed_tokens.weight": matrix(1, len(WORDS)), "norm.weight": ones}
    for i, (matrices, biases) in enumerate(layers):
        own = {f"self_attn.{x}_proj.weight": m for x, m in zip("qkvo", matrices, strict=True)}
        own |= {f"self_attn.{x}_proj.bias": b.ravel() for x, b in zip("qkv", biases, strict=True)}
        own["self_attn.o_proj.bias"] = 0 * ones
        own |= {f"mlp.{x}_proj.weight": matrix(0.3) for x in ("gate", "up", "down")}
        own |= {f"{x}_layernorm.weight": ones for x in ("input", "post_attention")}
        weights |= {f"layers.{i}.{name}": array for name, array in own.items()}
    return {f"model.{name}": array for name, array in weights.items()}
