"""Reading a model's files from a folder or from Hugging Face, and writing a model's folder."""

import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks for)
import numpy as np
import safetensors
import safetensors.numpy

from dpjax.errors import InputError, as_path
from dpjax.io.atomic import new_folder
from dpjax.lm.shapes import text_config

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""The default reader, whose embeddings are also the default table for the noise."""
_WEIGHTS = "model.safetensors"
_USUAL_FILES = ("config.json", "tokenizer.json")
_COPIED_FILES = ("tokenizer.json", "special_tokens_map.json", "chat_template.jinja")
_SETTINGS_FILES = ("tokenizer_config.json", "generation_config.json")
_PATH_ENDINGS = ("_path", "_file", "_dir")  # of keys such as _name_or_path and vocab_file


class ModelError(OSError):
    """A request failed, after any retries. The command line prints it and exits with 1."""


class _Offline(ModelError):
    """The hub is out of reach, and the cache has other files of the model."""


@dataclasses.dataclass(frozen=True)
class Files:
    """A model's files, by its folder or its Hugging Face name. Each is fetched when asked for."""

    name: str

    @classmethod
    def of(cls, name: str | os.PathLike[str]) -> "Files":
        return cls(name if isinstance(name, str) else str(as_path("the model", name)))

    def find(self, file: str, needed: bool = False) -> Path | None:
        """Return the file's path, or None if the model has no such file.

        Where the hub is out of reach, a cached model is taken to lack what its cache lacks, unless
        the file is `needed`.
        """
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            return folder / file if (folder / file).is_file() else None
        if folder.is_absolute() or self.name.startswith(".") or folder.exists():
            raise InputError(f"{self.name} is not a model's folder")
        try:
            return _download(self.name, file)
        except ModelError as error:
            if needed or not isinstance(error, _Offline):
                raise
            return None

    def path(self, file: str) -> Path:
        """Return the path of a file that the model must have."""
        if (path := self.find(file, needed=True)) is None:
            raise InputError(f"cannot find {file} in the model {self.name}")
        return path

    def json(self, file: str, *, optional: bool = False) -> dict[str, Any]:
        """Return a JSON file's content. An `optional` file that is missing counts as empty."""
        path = self.find(file) if optional else self.path(file)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}") from None

    def shards(self, wanted: Callable[[str], bool] = lambda _: True) -> list[Path]:
        """Return the files that hold the weights whose names are wanted."""
        shards = {_WEIGHTS}
        if not self.find(_WEIGHTS) and (
            index := self.json(f"{_WEIGHTS}.index.json", optional=True)
        ):
            shards = {file for name, file in index.get("weight_map", {}).items() if wanted(name)}
        return [self.path(file) for file in sorted(shards)]

    def tensors(self, wanted: Callable[[str], bool] = lambda _: True) -> dict[str, np.ndarray]:
        """Return the weights whose names are wanted."""
        found: dict[str, np.ndarray] = {}
        for path in self.shards(wanted):
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    found |= {name: file.get_tensor(name) for name in filter(wanted, file.keys())}
            except (safetensors.SafetensorError, TypeError) as error:
                raise InputError(f"cannot read {path}: {error}") from None
        return found


def one_line(message: str) -> str:
    """Return a server's message as one short line, with nothing that a terminal would obey."""
    return "".join(filter(str.isprintable, " ".join(message.split())))[:300]


def _download(name: str, file: str) -> Path | None:
    """Return a file from the cache or else from the hub, or None if the model lacks it."""
    import huggingface_hub  # slow to import
    from huggingface_hub import errors

    try:
        if (cached := huggingface_hub.try_to_load_from_cache(name, file)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(huggingface_hub.hf_hub_download(name, file))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        raise InputError(
            f"{name} is gated: accept its terms on its Hugging Face page, and then log in with "
            "`hf auth login` or set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{name} is neither a folder nor a model that Hugging Face offers; if it is private, "
            "log in with `hf auth login`"
        ) from None
    except Exception as error:
        # The library reports most refusals as a lost connection, with the real one as the cause.
        cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
            return None  # a mirror says less than the hub does about what is missing
        message = f"cannot fetch {file} of {name}: {one_line(str(cause)) or type(cause).__name__}"
        is_cached = any(huggingface_hub.try_to_load_from_cache(name, f) for f in _USUAL_FILES)
        if isinstance(error, errors.LocalEntryNotFoundError) and is_cached:
            raise _Offline(message) from None
        raise ModelError(message) from None


def write_model(
    folder: Path, weights: Mapping[str, np.ndarray], documents: Mapping[str, object]
) -> None:
    """Write a model's folder, in the layout that transformers and `Local` read.

    Weights are saved in float32, since bfloat16 would round a small update away. `documents` holds
    the other files by name, each as a path to copy or as JSON's content.
    """
    with new_folder(folder) as draft:
        arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in weights.items()}
        safetensors.numpy.save_file(arrays, draft / "model.safetensors", {"format": "pt"})
        for name, content in documents.items():
            if isinstance(content, Path):
                shutil.copyfile(content, draft / name)
            else:
                (draft / name).write_text(json.dumps(content, indent=1))


def documents_of(name: str, changes: Mapping[str, object]) -> dict[str, object]:
    """Return a model's files other than its weights, with these changes to its config."""
    files = Files.of(name)
    config = dict(text_config(files.json("config.json"))) | {
        "dtype": "float32",
        "torch_dtype": "float32",
    }
    copied = {file: path for file in _COPIED_FILES if (path := files.find(file))}
    settings = {file: files.json(file) for file in _SETTINGS_FILES if files.find(file)}
    settings["config.json"] = config | dict(changes)
    return copied | {file: _without_paths(content) for file, content in settings.items()}


def _without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the entries in which transformers notes where a model's files were read from."""
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not (isinstance(value, str) and key.endswith(_PATH_ENDINGS))
    }
