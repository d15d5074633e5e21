"""A public tokenizer with its embedding table, the distances in it, and tokens as text."""

import dataclasses
import functools
import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.errors import InputError
from dpjax.lm.hub import DEFAULT_MODEL, Files
from dpjax.lm.tokenizer import Tokenizer
from dpjax.privacy.arrays import Sizes, einsum

_TWIN_MARGIN = 0.01  # of two squared norms' sum; under it, the product form has cancelled too much
_EMBEDDINGS = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|shared|embed_in)\.weight")
# Bytes that are no UTF-8, and control characters, which a terminal would obey.
_UNPRINTABLE = re.compile("[\udc80-\udcff\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Table(NamedTuple):
    """The embeddings, between whose rows a guarantee's distances are measured."""

    rows: jax.Array  # (V, dim), less their mean, which changes no distance and rounds less
    squares: jax.Array  # of their norms
    drawable: jax.Array  # false for special tokens, which are never sent


class HostTable(NamedTuple):
    """A `Table` in NumPy arrays."""

    rows: np.ndarray
    squares: np.ndarray
    drawable: np.ndarray


def to_host(table: Table) -> HostTable:
    """Return the table in NumPy arrays, which share its memory on a CPU."""
    return HostTable(*map(np.asarray, table))


def make_table(embeddings: ArrayLike, drawable: ArrayLike | None = None) -> Table:
    """Return the centred table of these embeddings. By default every row can be drawn."""
    rows = np.array(Sizes().check("embeddings", embeddings, "V dim"), np.float32)
    if not np.abs(rows).max() < 1e12:
        raise InputError("the embeddings must be finite, and within ±1e12")
    mask = np.ones(len(rows), bool) if drawable is None else np.asarray(drawable, bool)
    if mask.shape != (len(rows),) or mask.sum() < 2:
        raise InputError("at least two of the table's rows must be tokens that can be drawn")
    rows -= rows.mean(0, dtype=float).astype(np.float32)
    return Table(*map(jnp.asarray, (rows, np.einsum("vd,vd->v", rows, rows), mask)))


def is_own(table: Table, tokens: jax.Array) -> jax.Array:
    """Return a (tokens, V) mask that is true at each token's own column."""
    return tokens[:, None] == jnp.arange(len(table.rows), dtype=jnp.int32)


@jax.jit
def distances(table: Table, tokens: jax.Array) -> jax.Array:
    """Return the distances from each token to every row, (tokens, V).

    They come from one product. A token with a near twin would lose precision that way, so its
    distances are computed again from differences.
    """
    own, (squares, margins) = is_own(table, tokens), squares_by_product(table, tokens)
    twins = jnp.min(jnp.where(own, 1, margins), axis=1) <= 0
    order = jnp.argsort(~twins)

    def directly(i: jax.Array, squares: jax.Array) -> jax.Array:
        return squares.at[order[i]].set(
            jnp.sum((table.rows - table.rows[tokens[order[i]]]) ** 2, 1)
        )

    return jnp.sqrt(jnp.where(own, 0, jax.lax.fori_loop(0, twins.sum(), directly, squares)))


def squares_by_product(table: Table, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return squared distances from one product, and margins that are negative at near twins."""
    sums = table.squares[tokens, None] + table.squares
    squares = sums - 2 * einsum("td,vd->tv", table.rows[tokens], table.rows)
    return squares, squares - _TWIN_MARGIN * sums


def typical_distance(table: Table) -> float:
    """Return the median distance between tokens spread evenly over the vocabulary."""
    tokens = np.flatnonzero(table.drawable)
    rows = np.asarray(table.rows[tokens[:: -(-len(tokens) // 512)]], float)
    squares = np.sum(rows**2, axis=1)
    pairs = (squares[:, None] + squares - 2 * rows @ rows.T)[np.triu_indices(len(rows), 1)]
    return float(f"{np.sqrt(np.median(pairs)):.3g}")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Vocabulary:
    """A public tokenizer with its embedding table, from `load_vocabulary`.

    Attributes:
        name: The model's Hugging Face name, or its folder.
        fingerprint: A hash of the table and the tokens' spellings.
        tokenizer: Turns text into tokens, and back.
        table: The embeddings. A guarantee's distances are between its `rows`, (V, D).
        hub_name: The model's Hugging Face name, or None if it came from a folder.
    """

    name: str
    fingerprint: str
    tokenizer: Tokenizer
    table: Table
    hub_name: str | None = None

    def encode(self, text: str) -> np.ndarray:
        """Turn text into tokens.

        Args:
            text: Any text. A special token's name in it is encoded as plain text.

        Returns:
            The tokens, (length,), as int32.
        """
        if not isinstance(text, str):
            raise InputError(f"expected text, got {type(text).__name__}")
        return self.tokenizer.encode(text)


def load_vocabulary(name: str | os.PathLike[str] = DEFAULT_MODEL) -> Vocabulary:
    """Load a language model's tokenizer and embedding table.

    Files that are not in the cache are downloaded. Of sharded weights, only one shard is fetched.

    Args:
        name: A Hugging Face name, or a folder with `tokenizer.json` and safetensors weights.

    Returns:
        The vocabulary, for `sanitize` and `epsilon_for`.
    """
    return _load(Files.of(name))


@functools.lru_cache(maxsize=2)
def _load(files: Files) -> Vocabulary:
    tokenizer = Tokenizer(files)
    found = files.tensors(lambda name: bool(_EMBEDDINGS.fullmatch(name)))
    if not found:
        raise InputError(f"the weights of {files.name} hold no embedding table")
    size = len(tokenizer.pieces)
    embeddings = np.asarray(found[min(found, key=len)][:size], np.float32)  # the rest is padding
    if len(embeddings) < size:
        raise InputError(
            f"{files.name} has {size:,} tokens and only {len(embeddings):,} embeddings"
        )
    drawable = np.isin(np.arange(size), np.setdiff1d(tokenizer.ids, tokenizer.special))
    digest = hashlib.sha256(embeddings.data)
    digest.update(repr(tokenizer.pieces).encode())
    hub_name = None if Path(files.name).expanduser().is_dir() else files.name
    table = make_table(embeddings, drawable)
    return Vocabulary(files.name, digest.hexdigest()[:16], tokenizer, table, hub_name)


class Spelling(NamedTuple):
    """Tokens as text, with the place where each one starts."""

    text: str
    starts: np.ndarray  # of each token, and then the end. A character belongs to its first token


def spell(vocabulary: Vocabulary, tokens: np.ndarray, kept: str = "") -> Spelling:
    """Return the tokens' text and places. Control characters not in `kept` become U+FFFD."""
    pieces = list(map(vocabulary.tokenizer.pieces.__getitem__, tokens.tolist()))
    ends = np.cumsum(np.fromiter(map(len, pieces), int, len(pieces)))
    text = b"".join(pieces).decode(errors="surrogateescape")
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    # Only characters of several bytes make the two counts differ.
    wide = np.flatnonzero((codes >= 0x80) & ((codes < 0xDC80) | (codes > 0xDCFF)))
    more = 1 + (codes[wide] >= 0x800) + (codes[wide] >= 0x10000)
    trailing = np.repeat(wide + 1, more) + np.arange(more.sum())  # the bytes after each one's first
    starts = np.r_[0, ends - np.searchsorted(trailing, ends)]
    return Spelling(_UNPRINTABLE.sub(lambda c: c[0] if c[0] in kept else "\ufffd", text), starts)


def printable(text: str) -> str:
    """Return the text with U+FFFD for each invalid byte and control character."""
    return _UNPRINTABLE.sub("\ufffd", text)
