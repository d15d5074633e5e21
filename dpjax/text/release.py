"""The noisy tokens: all that may leave the trusted side."""

import dataclasses
import functools
import os

import numpy as np

from dpjax import privacy
from dpjax.errors import InputError, count
from dpjax.privacy.release import Arrays, Facts
from dpjax.privacy.release import load as load_release
from dpjax.text.vocabulary import Spelling, Vocabulary, load_vocabulary, spell

CHUNK = 5000


@dataclasses.dataclass(frozen=True, eq=False)
class Release(privacy.Release):
    """A sanitized text. Beside the noisy tokens, it holds nothing of the clean text but its length.

    Attributes:
        tokens: The noisy tokens, (length,). Some may equal the clean ones.
        vocabulary: The public vocabulary that they belong to.
        method: The name of the method that drew them.
        cap: The cap on distances that `truncated` used, or None.
        guarantee: None if the text is not private.
        noise: How its noise was made: "exact", "floating-point", "unstated" or "seeded".
    """

    family = "text"

    tokens: np.ndarray
    vocabulary: Vocabulary
    method: str
    cap: float | None

    @property
    def saved_arrays(self) -> Arrays:
        """The noisy tokens."""
        return {"tokens": np.ascontiguousarray(self.tokens)}

    @property
    def public_facts(self) -> Facts:
        """The method, and the vocabulary's fingerprint and Hugging Face name, if it has one."""
        return {
            "method": self.method,
            "cap": self.cap,
            "embeddings": self.vocabulary.hub_name,
            "fingerprint": self.vocabulary.fingerprint,
        }

    @functools.cached_property
    def spelling(self) -> Spelling:
        """The noisy text, and where each token starts in it."""
        return spell(self.vocabulary, self.tokens)

    @property
    def text(self) -> str:
        """The noisy text. Invalid bytes and control characters are shown as U+FFFD."""
        return self.spelling.text

    def chunks(self, size: int = CHUNK) -> list[str]:
        """Cut the noisy text into chunks. A cut never splits a character.

        Args:
            size: The tokens in a chunk. The last may have fewer.

        Returns:
            The chunks, in order.
        """
        cuts = self.spelling.starts[: -1 : count("chunk", size)].tolist()
        return [self.text[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=True)]


def load(path: str | os.PathLike[str], vocabulary: Vocabulary | None = None) -> Release:
    """Read the release that `save` wrote.

    Args:
        path: The safetensors file.
        vocabulary: The one that it was made with. By default it is loaded by the name in the
            file, which may download it. One from a folder must be given.

    Returns:
        The release, with its guarantee.

    Raises:
        InputError: If the vocabulary is not the one that the release was made with.
    """

    def restore(arrays: Arrays, public: Facts) -> Release:
        tokens, name = arrays["tokens"], public["embeddings"]
        if vocabulary is None and name is None:
            raise InputError(
                f"{path} was made with embeddings from a folder, which it does not name; give "
                "--embeddings FOLDER, or in Python text.load(path, text.load_vocabulary(FOLDER))"
            )
        known = vocabulary or load_vocabulary(name)
        if known.fingerprint != public["fingerprint"]:
            raise InputError(f"{path} was made with other embeddings, from {name or 'a folder'}")
        if not 0 <= tokens.min() <= tokens.max() < len(known.table.rows):
            raise KeyError("tokens")
        return Release(tokens, known, public["method"], public["cap"])

    return load_release(path, Release.family, restore)
