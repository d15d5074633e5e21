"""Encoders with a head: a linear one on each token, or one that predicts masked tokens."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError
from dpjax.lm.hub import Files
from dpjax.lm.shapes import read_encoder_shape
from dpjax.lm.tokenizer import Tokenizer
from dpjax.privacy.arrays import matmul

if TYPE_CHECKING:
    from dpjax.lm.encoder import Encoder

_WORD = re.compile(r"(?:[^\W_]|[\u0300-\u036f]){1,100}|\S")  # as BERT splits a text
DEFAULT_MASKED = "distilbert/distilroberta-base"
_MASKED_HEAD = ("dense.weight", "dense.bias", "layer_norm.weight", "layer_norm.bias", "bias")


class Window(NamedTuple):
    """A run of whole words from a text, as tokens."""

    tokens: np.ndarray
    places: list[tuple[int, int]]  # of each word in the text
    cuts: np.ndarray  # each word's first token, and then the end


@dataclasses.dataclass(frozen=True, eq=False)
class Headed:
    """A BERT or DistilBERT with a linear head on each token. Its layers load at first use."""

    name: str
    config: dict[str, Any]
    tokenizer: Tokenizer
    pieces: Callable[[str], np.ndarray]  # a word's tokens
    weight: np.ndarray
    bias: np.ndarray

    @property
    def outputs(self) -> int:
        return len(self.bias)

    @functools.cached_property
    def encoder(self) -> "Encoder":
        from dpjax.lm.encoder import load_encoder  # Flax is slow to import

        return load_encoder(self.name)

    def framed(self, *parts: np.ndarray) -> np.ndarray:
        """Return the parts joined, with the start token first and a separator after each."""
        first, last = self.tokenizer.frame
        return np.concatenate([[first], *(np.r_[part, last] for part in parts)]).astype(np.int32)

    def scores(self, texts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the head's (length, outputs) scores for each framed text."""
        from dpjax.lm.encoder import hidden_states

        states = hidden_states(self.encoder, texts, isolated=False)
        found = {i: x @ self.weight.T + self.bias for i, x in states}
        return [found[i] for i in range(len(texts))]

    def windows(
        self, text: str, size: int, overlap: int, read: Callable[[int, int], str] | None = None
    ) -> Iterator[Window]:
        """Yield the text as overlapping windows of whole words, of at most `size` tokens.

        If given, `read` takes a word's start and end, and returns the spelling to encode.
        """
        held: list[tuple[tuple[int, int], np.ndarray]] = []
        used = 0
        for word in _WORD.finditer(text):
            if not len(tokens := self.pieces(read(*word.span()) if read else word[0])[: size // 4]):
                continue
            if used + len(tokens) > size:
                yield _join_window(held)
                while used > min(overlap, size // 2):
                    used -= len(held.pop(0)[1])
            held.append((word.span(), tokens))
            used += len(tokens)
        if held:
            yield _join_window(held)


def _join_window(held: list[tuple[tuple[int, int], np.ndarray]]) -> Window:
    places, tokens = zip(*held, strict=True)
    return Window(np.concatenate(tokens), list(places), np.cumsum([0, *map(len, tokens)]))


@functools.lru_cache(maxsize=3)
def load_headed(name: str, head: str) -> Headed:
    """Load an encoder with the linear head that its checkpoint names `head`."""
    files = Files.of(name)
    config = files.json("config.json")
    if read_encoder_shape(config, name).kind not in ("bert", "distilbert"):
        raise InputError(f"{name} is no BERT or DistilBERT, which read a text word by word")
    weights = files.tensors(lambda key: key.startswith(f"{head}."))
    if len(weights) != 2:
        raise InputError(f"{name} has no head {head}; it was trained for another task")
    tokenizer, parts = Tokenizer(files), (weights[f"{head}.{part}"] for part in ("weight", "bias"))
    pieces = functools.lru_cache(2**16)(tokenizer.encode)
    return Headed(name, config, tokenizer, pieces, *(np.asarray(p, np.float32) for p in parts))


class Masked:
    """A RoBERTa with its head for masked tokens."""

    def __init__(self, name: str) -> None:
        from dpjax.lm.encoder import load_encoder  # Flax is slow to import

        files = Files.of(name)
        head = files.tensors(lambda key: key.removeprefix("lm_head.") in _MASKED_HEAD)
        if len(head) != len(_MASKED_HEAD):
            raise InputError(f"{name} is no RoBERTa with a head for masked tokens")
        self.tokenizer, self.encoder = Tokenizer(files), load_encoder(name)
        self._head = [jnp.asarray(head[f"lm_head.{part}"], jnp.float32) for part in _MASKED_HEAD]
        self.mask = int(self.tokenizer.encode("<mask>", trusted=True)[-1])

    def predictions(
        self, texts: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each text's index, and every token's chance at each of its chosen places.

        A text is given as its framed tokens and those places.
        """
        from dpjax.lm.encoder import hidden_states

        table, epsilon = self.encoder.inputs.table[...], self.encoder.shape.norm_epsilon
        for index, states in hidden_states(self.encoder, [tokens for tokens, _ in texts]):
            rows = states[texts[index][1]]
            padded = np.pad(rows, ((0, -len(rows) % 32), (0, 0)))
            yield (
                index,
                np.asarray(_token_chances(padded, table, epsilon, *self._head))[: len(rows)],
            )


load_masked = functools.lru_cache(maxsize=1)(Masked)


@jax.jit
def _token_chances(x: jax.Array, table: jax.Array, epsilon: float, *head: jax.Array) -> jax.Array:
    weight, bias, scale, shift, prior = head
    x = jax.nn.gelu(matmul(x, weight.T) + bias, approximate=False)
    x = jax.nn.standardize(x, epsilon=epsilon)
    return jax.nn.softmax(matmul(x * scale + shift, table.T) + prior)
