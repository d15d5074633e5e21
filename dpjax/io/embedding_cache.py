"""Where the embeddings of users' texts are cached, and how they are forgotten."""

from pathlib import Path

from dpjax.io.cache import cache_folder


def embedding_folder() -> Path:
    return cache_folder() / "embeddings"


def clear_embeddings() -> None:
    """Delete every cached embedding.

    A record may have been centred, projected or pooled since it was embedded, so nothing can tell
    which cached vectors it came from.
    """
    for file in embedding_folder().glob("*"):
        file.unlink(missing_ok=True)
