"""Keeping what can be made again: on disk, and in memory."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def cache_folder() -> Path:
    """Return the folder for what dpjax can make or download again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dpjax"


def until_edited(function: Callable[..., T]) -> Callable[..., T]:
    """Cache the last two results, while no file among the arguments or their fields changes."""
    cached = functools.lru_cache(maxsize=2)(lambda _, *arguments: function(*arguments))
    return functools.wraps(function)(lambda *arguments: cached(file_states(arguments), *arguments))


def file_states(value: Any) -> Any:
    """Return a hashable value that changes with any file that `value` names."""
    if isinstance(value, Path):
        return value.exists() and _state(value.stat())
    parts = tuple(vars(value).values()) if dataclasses.is_dataclass(value) else value
    return tuple(map(file_states, parts)) if isinstance(parts, tuple) else None


def _state(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def top_files(folder: Path) -> tuple[Path, ...]:
    """Return the files at the top of a folder that are not hidden, or none if it is absent."""
    return tuple(sorted(filter(Path.is_file, folder.glob("[!.]*")))) if folder.is_dir() else ()


def embedding_folder() -> Path:
    """Return the folder in which the embeddings of users' texts are cached."""
    return cache_folder() / "embeddings"


def clear_embeddings() -> None:
    """Delete every cached embedding.

    A record may have been centred, projected or pooled since it was embedded, so nothing can tell
    which cached vectors it came from.
    """
    for file in embedding_folder().glob("*"):
        file.unlink(missing_ok=True)
