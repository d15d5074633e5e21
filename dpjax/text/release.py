"""The noisy tokens: all that may leave the trusted side. Saving and loading them."""

import dataclasses
import functools
import os
from pathlib import PurePath

import numpy as np

from dpjax.errors import InputError, count
from dpjax.privacy import Guarantee
from dpjax.privacy.mechanism import noise_field
from dpjax.privacy.storage import read_release, write_release
from dpjax.text.vocabulary import Spelling, Vocabulary, load_vocabulary, spell

_FAMILY = "text"
CHUNK = 5000


@dataclasses.dataclass(frozen=True, eq=False)
class Release:
    """A sanitized text. Beside the noisy tokens, it holds nothing of the clean text but its length.

    Attributes:
        tokens: The noisy tokens, (length,). Some may equal the clean ones.
        vocabulary: The public vocabulary that they belong to.
        method: The name of the method that drew them.
        cap: The cap on distances that `truncated` used, or None.
        guarantee: None if the text is not private.
        noise: How its noise was made: "exact", "floating-point", "unstated" or "seeded".
    """

    tokens: np.ndarray
    vocabulary: Vocabulary
    method: str
    cap: float | None
    guarantee: Guarantee | None
    noise: str = noise_field()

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


def save(path: str | os.PathLike[str], release: Release) -> None:
    """Write a private release and its guarantee to a new safetensors file.

    The file does not hold the vocabulary, only its fingerprint and its Hugging Face name. A folder
    is not named, since its path may be private.

    Args:
        path: Where to write. An existing file is never replaced.
        release: From `sanitize`.

    Raises:
        InputError: If the release has no guarantee.
    """
    if not isinstance(release, Release):
        raise InputError(f"only a release of text can be saved, got {type(release).__name__}")
    method = PurePath(release.method).name  # FILE.py:function, without the folder
    public = {"method": method, "cap": release.cap}
    vocabulary = release.vocabulary
    public |= {"embeddings": vocabulary.hub_name, "fingerprint": vocabulary.fingerprint}
    write_release(path, _FAMILY, {"tokens": release.tokens}, release, public)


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
    arrays, stamp, public = read_release(path, _FAMILY)
    try:
        tokens, name = arrays["tokens"], public["embeddings"]
        if vocabulary is None and name is None:
            raise InputError(
                f"{path} was made with embeddings from a folder, which it does not name; give "
                "--embeddings FOLDER, or in Python text.load(path, text.load_vocabulary(FOLDER))"
            )
        vocabulary = vocabulary or load_vocabulary(name)
        if vocabulary.fingerprint != public["fingerprint"]:
            raise InputError(f"{path} was made with other embeddings, from {name or 'a folder'}")
        if not 0 <= tokens.min() <= tokens.max() < len(vocabulary.table.rows):
            raise KeyError("tokens")
        return Release(tokens, vocabulary, public["method"], public["cap"], **stamp)
    except (KeyError, TypeError):
        raise InputError(f"{path} is damaged: it does not hold a release of text") from None
