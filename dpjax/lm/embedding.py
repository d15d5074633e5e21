"""Texts as unit vectors, from a BERT-style encoder."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np

from dpjax.errors import InputError, count
from dpjax.io.atomic import DRAFTS
from dpjax.io.cache import embedding_folder, until_edited
from dpjax.lm.hub import Files
from dpjax.lm.shapes import read_encoder_shape
from dpjax.lm.tokenizer import Tokenizer

log = logging.getLogger("dpjax")

_OLD_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean"}


DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
"""The default model for embedding texts: English, 384 dimensions, 90 MB."""
_FORMAT = 1  # of the cache; raise it when the stored bytes, or how a vector is made, change
_PART = 8192  # about the most texts in one file of the cache, and so in the work that a kill loses

_ABANDONED = 3600  # seconds, after which a draft's writer must have been killed


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    width: int
    limit: int  # of a text's tokens, with the special ones
    pooling: str  # mean or cls
    lowercase: bool


def read_recipe(files: Files) -> Recipe:
    """A plain encoder is pooled by the mean, as sentence-transformers does."""
    shape = read_encoder_shape(files.json("config.json"), files.name)
    pooling, settings = "mean", {}
    if modules := _modules(files):
        kinds = [kind for kind, _ in modules]
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise InputError(
                f"{files.name} has the modules {', '.join(kinds)}; "
                "only Transformer, Pooling and Normalize run here, in that order"
            )
        if files.json("config_sentence_transformers.json", optional=True).get(
            "default_prompt_name"
        ):
            raise InputError(f"{files.name} puts a prompt before each text, which is not done here")
        pooling = _pooling(files.json(f"{modules[1][1]}/config.json"), files.name)
        settings = files.json("sentence_bert_config.json", optional=True)
    limit = (
        settings.get("max_seq_length")
        or files.json("tokenizer_config.json", optional=True).get("model_max_length")
        or shape.window
    )
    return Recipe(
        width=shape.width,
        limit=min(count(f"the longest text of {files.name}", limit, least=3), shape.window),
        pooling=pooling,
        lowercase=bool(settings.get("do_lower_case")),
    )


def _modules(files: Files) -> list[tuple[str, str]]:
    """The kind and the folder of each. Another package's module keeps its full name."""
    if (path := files.find("modules.json")) is None:
        return []
    try:
        listed = [(each["type"], each["path"]) for each in json.loads(path.read_bytes())]
        return [
            (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, folder)
            for kind, folder in listed
        ]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _pooling(config: dict[str, Any], where: str) -> str:
    old = [
        key.removeprefix("pooling_mode_")
        for key, on in config.items()
        if on and key.startswith("pooling_mode_")
    ]
    modes = config.get("pooling_mode") or [_OLD_POOLINGS.get(mode, mode) for mode in old]
    pooling = modes if isinstance(modes, str) else " and ".join(modes) or "mean"
    if pooling not in ("mean", "cls"):
        raise InputError(f"{where} pools by {pooling}; only mean or cls runs here")
    return pooling


def embed(
    texts: Iterable[str], model: str | os.PathLike[str] = DEFAULT_ENCODER, *, cache: bool = True
) -> np.ndarray:
    """Turn each text into a unit vector.

    Up to rounding, a vector depends on its own text alone, so replacing one record changes one
    row. It is not private: much of a text can be read back from it. A text that is too long for
    the model is cut, and one warning counts them. A terminal shows a progress bar.

    Args:
        texts: Strings, in a list, a NumPy array, a pandas Series or an Arrow array.
        model: The Hugging Face name or the folder of a BERT, DistilBERT, RoBERTa, XLM-RoBERTa or
            MPNet. Its sentence-transformers files choose the pooling and the longest text. Without
            them, the vector is the mean over the tokens.
        cache: Keep the vectors in `~/.cache/dpjax/embeddings`, or under `XDG_CACHE_HOME`, where
            only you can read them. They stay until you delete that folder, or a record of a store.

    Returns:
        The vectors, (N, D) in float32.

    Raises:
        InputError: If an item is not a string, or the model is of a kind that does not run here.
        ModelError: If the model cannot be fetched.

    Examples:
        >>> from dpjax import lm
        >>> lm.embed(["My card is lost", "Where is my card?"]).shape  # doctest: +SKIP
        (2, 384)
    """
    strings, files = _strings(texts), Files.of(model)
    recipe = read_recipe(files)
    rows: dict[str, int] = {}
    order = np.array([rows.setdefault(text, len(rows)) for text in strings], np.intp)
    distinct = list(rows)
    found = np.zeros(len(distinct), _entry(recipe))

    embedder = _embedder(
        files, recipe, (files.path("config.json"), files.path("tokenizer.json"), *files.shards())
    )
    store = PrivateCache(embedding_folder() if cache else None)
    with _progress(len(distinct)) as advance:
        for key, part in _parts(distinct, embedder.digest if cache else b""):
            if (stored := store.read(key)) is not None:
                found[part] = np.frombuffer(stored, found.dtype)
                advance(len(part))
            else:
                found[part] = embedder([distinct[i] for i in part], advance)
                store.write(key, found[part].tobytes())
    if cut := found["cut"][order].sum():
        message = "%s of %s texts were cut to the %s tokens that %s reads"
        log.warning(message, f"{cut:,}", f"{len(order):,}", recipe.limit, files.name)
    return np.ascontiguousarray(found["vector"][order], np.float32)


class _Embedder:
    """A model, which is loaded only once the cache lacks a text."""

    def __init__(self, files: Files, recipe: Recipe, paths: tuple[Path, ...]) -> None:
        self.files, self.recipe, self.paths = files, recipe, paths

    @functools.cached_property
    def digest(self) -> bytes:
        """Of all that a vector depends on, apart from its text."""
        digest = hashlib.sha256(f"{_FORMAT} {self.recipe}".encode())
        for path in self.paths:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.digest()

    @functools.cached_property
    def loaded(self) -> tuple[Tokenizer, Any]:
        from dpjax.lm.encoder import load_encoder  # Flax is slow to import

        name = self.files.name
        tokenizer, encoder = Tokenizer(self.files), load_encoder(name)
        if len(tokenizer.frame) != 2:
            raise InputError(f"the tokenizer of {name} does not mark a text's start and end")
        if tokenizer.ids[-1] >= encoder.shape.vocabulary:
            raise InputError(f"the tokenizer of {name} has more tokens than its weights have")
        return tokenizer, encoder

    def __call__(self, texts: Sequence[str], advance: Callable[[int], None]) -> np.ndarray:
        from dpjax.lm.encoder import hidden_states

        (tokenizer, encoder), recipe = self.loaded, self.recipe
        (start, end), room = tokenizer.frame, recipe.limit - 2
        found, framed = np.zeros(len(texts), _entry(recipe)), []
        for i, text in enumerate(texts):
            tokens = tokenizer.encode(text.lower() if recipe.lowercase else text)
            found["cut"][i] = len(tokens) > room
            framed.append(np.concatenate([[start], tokens[:room], [end]]))
        for i, states in hidden_states(encoder, framed):
            pooled = states[0].astype(float) if recipe.pooling == "cls" else states.sum(0, float)
            if not 0 < (norm := np.sqrt(np.sum(pooled**2))) < np.inf:
                raise InputError(f"the weights of {self.files.name} give a zero or a NaN vector")
            found["vector"][i] = pooled / norm
            advance(1)
        return found


_embedder = until_edited(_Embedder)


def _entry(recipe: Recipe) -> np.dtype:
    """What is kept of a text."""
    return np.dtype([("vector", "<f4", (recipe.width,)), ("cut", "?")], align=True)


def _strings(texts: Any) -> list[str]:
    """An error gives an item's place and type, and never its content."""
    single = isinstance(texts, (str, bytes)) or not isinstance(texts, Iterable)
    # These would yield their keys or their columns, or yield in no order.
    table = isinstance(texts, (Mapping, Set)) or len(getattr(texts, "shape", [0])) != 1
    if single or table:
        raise InputError(
            f"texts must be a list or one column of strings, got {type(texts).__name__}"
        )
    strings = texts.to_pylist() if hasattr(texts, "to_pylist") else list(texts)
    for i, text in enumerate(strings):
        if not isinstance(text, str):
            raise InputError(
                f"texts[{i}] is {type(text).__name__}, not a string; "
                "convert it, or write '' for a missing text"
            )
    return strings


def _parts(texts: Sequence[str], model: bytes) -> Iterator[tuple[str, list[int]]]:
    """The key and the texts of each file. Hashes share them out, so an edit spares most files."""
    digests = [hashlib.sha256(text.encode(errors="surrogatepass")).digest() for text in texts]
    parts: list[list[int]] = [[] for _ in range(2 ** (len(texts) // _PART).bit_length())]
    for i in sorted(range(len(texts)), key=digests.__getitem__):
        parts[int.from_bytes(digests[i][:4]) % len(parts)].append(i)
    for part in filter(None, parts):
        key = hashlib.sha256(model + b"".join(digests[i] for i in part)).hexdigest()
        yield f"{key}.v{_FORMAT}", part


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function to call with each number of texts done."""
    from rich import console, progress

    stderr = console.Console(stderr=True)
    bar = progress.Progress(
        "embedding",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "texts,",
        progress.TimeRemainingColumn(),
        "left",
        console=stderr,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )
    if not stderr.is_terminal:
        yield lambda _: None
        return
    with bar:
        yield functools.partial(bar.advance, bar.add_task("", total=total))


class PrivateCache:
    """With no folder, or one that cannot be used, it keeps nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        if folder is None:
            return
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if hasattr(os, "getuid") and folder.stat().st_uid != os.getuid():
                raise PermissionError("it belongs to another user")
            folder.chmod(0o700)  # a copy or a restored backup may have opened it up
        except OSError as error:
            self._give_up(error)
            return
        for draft in folder.glob(DRAFTS):
            with contextlib.suppress(OSError):
                if draft.stat().st_mtime < time.time() - _ABANDONED:
                    draft.unlink()

    def read(self, key: str) -> bytes | None:
        try:
            stored = (self._folder / key).read_bytes() if self._folder else b""
        except OSError:
            return None
        return stored[32:] if stored[:32] == _checksum(key, stored[32:]) else None

    def write(self, key: str, content: bytes) -> None:
        """There is no fsync, as the checksum catches what a power cut leaves."""
        if self._folder is None:
            return
        try:
            handle, draft = tempfile.mkstemp(".draft", ".", self._folder)  # made as 0600
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(_checksum(key, content) + content)
                Path(draft).replace(self._folder / key)
            finally:
                Path(draft).unlink(missing_ok=True)
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        log.warning("nothing is cached in %s: %s", self._folder, error.strerror or error)
        self._folder = None


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
