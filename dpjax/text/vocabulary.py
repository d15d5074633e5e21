"""A public tokenizer with its embedding table."""

import dataclasses
import functools
import hashlib
import os
import re
from pathlib import Path

import numpy as np

from dpjax.errors import InputError
from dpjax.lm.chat import DEFAULT_MODEL
from dpjax.lm.hub import Files
from dpjax.lm.tokenizer import Tokenizer
from dpjax.text.table import Table, make_table

_EMBEDDINGS = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|shared|embed_in)\.weight")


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
    fingerprint: str  # of the table and the tokens' spellings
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
    tokenizer, found = (
        Tokenizer(files),
        files.tensors(lambda name: bool(_EMBEDDINGS.fullmatch(name))),
    )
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
