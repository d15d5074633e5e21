"""Texts as unit vectors from a BERT-style encoder, with a cache that only its owner can read."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dpjax.errors import InputError, count
from dpjax.io.atomic import DRAFTS
from dpjax.io.cache import embedding_folder, until_edited
from dpjax.io.progress import progress_bar
from dpjax.lm.hub import Files
from dpjax.lm.shapes import read_encoder_shape
from dpjax.lm.tokenizer import Tokenizer

if TYPE_CHECKING:
    from dpjax.lm.encoder import Encoder

log = logging.getLogger("dpjax")

# These were trained with a prefix on every text, which only their model cards mention.
_E5 = re.compile(r"(.*--)?(multilingual-)?e5-(small|base|large)(?!.*instruct).*", re.I)
_E5_PREFIXES = ("query: ", "passage: ")
_OLD_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean"}


DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
"""The default model for embedding texts: English, 384 dimensions, 90 MB."""
_FORMAT = 1  # of the cache; raise it when the stored bytes, or how a vector is made, change
_TEXTS_PER_FILE = 8192  # of the cache, roughly; a kill loses at most one file's work

_ABANDONED = 3600  # seconds, after which a draft's writer must have been killed


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a model turns a text into one vector."""

    width: int  # of a vector
    limit: int  # of a text's tokens, with the special ones
    pooling: str  # mean or cls
    lowercase: bool
    prompt: str  # put before each text
    pools_prompt: bool


def read_recipe(files: Files, *, prompt: str | None = None, truncate: bool = True) -> Recipe:
    """Return the recipe in a model's sentence-transformers files, or else mean pooling."""
    shape = read_encoder_shape(files.json("config.json"), files.name)
    pooling, settings, saved = {}, {}, {}
    if modules := _read_modules(files):
        kinds = [kind for kind, _ in modules]
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise InputError(
                f"{files.name} has the modules {', '.join(kinds)}; "
                "only Transformer, Pooling and Normalize run here, in that order"
            )
        pooling = files.json(f"{modules[1][1]}/config.json")
        settings = files.json("sentence_bert_config.json", optional=True)
        saved = files.json("config_sentence_transformers.json", optional=True)
    limit = (
        settings.get("max_seq_length")
        or files.json("tokenizer_config.json", optional=True).get("model_max_length")
        or shape.window
    )
    width = saved.get("truncate_dim") if truncate else None
    width = shape.width if width is None else count(f"truncate_dim of {files.name}", width)
    return Recipe(
        width=min(width, shape.width),
        limit=min(count(f"the longest text of {files.name}", limit, least=3), shape.window),
        pooling=_pooling_mode(pooling, files.name),
        lowercase=bool(settings.get("do_lower_case")),
        prompt=_default_prompt(saved, files.name) if prompt is None else prompt,
        pools_prompt=bool(pooling.get("include_prompt", True)),
    )


def prompt_to_record(model: str) -> tuple[str, ...]:
    """Return the prompt that a release must record, or nothing if the model embeds texts plainly.

    A release that records none is asked with no prompt and no truncation, as all were in 0.1.0.
    """
    files = Files.of(model)
    recipe = read_recipe(files)
    return () if recipe == read_recipe(files, prompt="", truncate=False) else (recipe.prompt,)


def _default_prompt(saved: Mapping[str, Any], model: str) -> str:
    """Return the prompt that a model saved as its default, or else E5's prefix, if either."""
    if name := saved.get("default_prompt_name"):
        prompts = saved.get("prompts")
        prompt = prompts.get(name) if isinstance(prompts, dict) else None
        if not isinstance(prompt, str):
            raise InputError(f"{model} names the default prompt {name!r}, and has no such prompt")
        return prompt
    path = Path(model)
    # The hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT.
    folder = path.parent.parent if path.parent.name == "snapshots" else path
    return _E5_PREFIXES[0] if _E5.fullmatch(folder.name) else ""


def _read_modules(files: Files) -> list[tuple[str, str]]:
    """Return each module's kind and folder. Another package's keeps its full name."""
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


def _pooling_mode(config: dict[str, Any], where: str) -> str:
    """Return "mean" or "cls", from either format of a pooling module's config."""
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
    texts: Iterable[str],
    model: str | os.PathLike[str] = DEFAULT_ENCODER,
    *,
    cache: bool = True,
    prompt: str | None = None,
    truncate: bool = True,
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
        prompt: What to put before each text. By default it is the model's saved default prompt, or
            `query: ` for a model that is named as an E5. A text that already starts with one of
            E5's prefixes does not get a second.
        truncate: Keep only as many dimensions as the model's saved `truncate_dim`, if it has one.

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
    strings, files = checked_strings(texts), Files.of(model)
    if not isinstance(prompt, str | None):
        raise InputError(f"prompt must be text, got {type(prompt).__name__}")
    recipe = read_recipe(files, prompt=prompt, truncate=truncate)
    rows: dict[str, int] = {}
    order = np.array([rows.setdefault(text, len(rows)) for text in strings], np.intp)
    distinct = list(rows)
    found = np.zeros(len(distinct), _entry_dtype(recipe))

    embedder = _embedder(
        files, recipe, (files.path("config.json"), files.path("tokenizer.json"), *files.shards())
    )
    store = PrivateCache(embedding_folder() if cache else None)
    with progress_bar("embedding", len(distinct), "texts", transient=True) as advance:
        for key, part in _cache_files(distinct, embedder.digest if cache else b""):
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
        """A hash of all that a vector depends on, apart from its text."""
        digest = hashlib.sha256(f"{_FORMAT} {self.recipe}".encode())
        for path in self.paths:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.digest()

    @functools.cached_property
    def loaded(self) -> tuple[Tokenizer, "Encoder"]:
        """The tokenizer and the encoder, checked against each other."""
        from dpjax.lm.encoder import load_encoder  # Flax is slow to import

        name = self.files.name
        tokenizer, encoder = Tokenizer(self.files), load_encoder(name)
        if len(tokenizer.frame) != 2:
            raise InputError(f"the tokenizer of {name} does not mark a text's start and end")
        if tokenizer.ids[-1] >= encoder.shape.vocabulary:
            raise InputError(f"the tokenizer of {name} has more tokens than its weights have")
        return tokenizer, encoder

    def __call__(self, texts: Sequence[str], advance: Callable[[int], None]) -> np.ndarray:
        """Return each text's vector, and whether the text was cut."""
        from dpjax.lm.encoder import hidden_states

        (tokenizer, encoder), recipe = self.loaded, self.recipe
        (start, end), room = tokenizer.frame, recipe.limit - 2
        found, framed = np.zeros(len(texts), _entry_dtype(recipe)), []
        for i, text in enumerate(texts):
            has_prefix = recipe.prompt in _E5_PREFIXES and text.startswith(_E5_PREFIXES)
            tokens = self._encode(text if has_prefix else recipe.prompt + text)
            found["cut"][i] = len(tokens) > room
            framed.append(np.concatenate([[start], tokens[:room], [end]]))
        skipped = 0
        if recipe.prompt and not recipe.pools_prompt:  # the start token is left out with it
            skipped = 1 + len(self._encode(recipe.prompt))
        for i, states in hidden_states(encoder, framed):
            pooled = states[min(skipped, len(states) - 1) :, : recipe.width].astype(float)
            vector = pooled[0] if recipe.pooling == "cls" else pooled.sum(0)
            if not 0 < (norm := np.sqrt(np.sum(vector**2))) < np.inf:
                raise InputError(f"the weights of {self.files.name} give a zero or a NaN vector")
            found["vector"][i] = vector / norm
            advance(1)
        return found

    def _encode(self, text: str) -> np.ndarray:
        tokenizer, _ = self.loaded
        return tokenizer.encode(text.lower() if self.recipe.lowercase else text)


_embedder = until_edited(_Embedder)


def _entry_dtype(recipe: Recipe) -> np.dtype:
    """Return the dtype of what is kept for a text: its vector, and whether it was cut."""
    return np.dtype([("vector", "<f4", (recipe.width,)), ("cut", "?")], align=True)


def checked_strings(texts: Iterable[str], name: str = "texts") -> list[str]:
    """Return the texts as a list. An error gives an item's place and type, never its content."""
    single = isinstance(texts, (str, bytes)) or not isinstance(texts, Iterable)
    # These would yield their keys or their columns, or yield in no order.
    table = isinstance(texts, (Mapping, Set)) or len(getattr(texts, "shape", [0])) != 1
    if single or table:
        raise InputError(
            f"{name} must be a list or one column of strings, got {type(texts).__name__}"
        )
    strings = texts.to_pylist() if hasattr(texts, "to_pylist") else list(texts)
    for i, text in enumerate(strings):
        if not isinstance(text, str):
            raise InputError(
                f"{name}[{i}] is {type(text).__name__}, not a string; "
                "convert it, or write '' for a missing text"
            )
    return strings


def _cache_files(texts: Sequence[str], model: bytes) -> Iterator[tuple[str, list[int]]]:
    """Yield each cache file's name and the indices of its texts.

    Texts are shared out by their hashes, so that editing one leaves most files valid.
    """
    digests = [hashlib.sha256(text.encode(errors="surrogatepass")).digest() for text in texts]
    parts: list[list[int]] = [[] for _ in range(2 ** (len(texts) // _TEXTS_PER_FILE).bit_length())]
    for i in sorted(range(len(texts)), key=digests.__getitem__):
        parts[int.from_bytes(digests[i][:4]) % len(parts)].append(i)
    for part in filter(None, parts):
        key = hashlib.sha256(model + b"".join(digests[i] for i in part)).hexdigest()
        yield f"{key}.v{_FORMAT}", part


class PrivateCache:
    """Files that only their owner can read. Without a usable folder, it keeps nothing."""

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
        """Return a file's content, or None if it is missing or damaged."""
        try:
            stored = (self._folder / key).read_bytes() if self._folder else b""
        except OSError:
            return None
        return stored[32:] if stored[:32] == _checksum(key, stored[32:]) else None

    def write(self, key: str, content: bytes) -> None:
        """Write a file. There is no fsync, as the checksum catches what a power cut leaves."""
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
