"""A model's files, from a local folder or from Hugging Face. Only what is asked for is fetched."""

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

from dpjax.errors import InputError
from dpjax.io.atomic import new_folder

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""The default reader, whose embeddings are also the default table for the noise."""
_SINGLE = "model.safetensors"
_USUAL = ("config.json", "tokenizer.json")
_COPIED = ("tokenizer.json", "special_tokens_map.json", "chat_template.jinja")
_SETTINGS = ("tokenizer_config.json", "generation_config.json")
_PATH_ENDINGS = ("_path", "_file", "_dir")  # of keys such as _name_or_path and vocab_file


class ModelError(OSError):
    """A request failed, after any retries. The command line prints it and exits with 1."""


class _Offline(ModelError):
    """The hub is out of reach, and the cache has other files of the model."""


@dataclasses.dataclass(frozen=True)
class Files:
    name: str

    @classmethod
    def of(cls, name: str | os.PathLike[str]) -> "Files":
        return cls(os.fspath(name))

    def find(self, file: str, needed: bool = False) -> Path | None:
        """The file, or None if the model has none.

        Where the hub is out of reach, a cached model is taken to lack what its cache lacks.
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
        if (path := self.find(file, needed=True)) is None:
            raise InputError(f"cannot find {file} in the model {self.name}")
        return path

    def json(self, file: str, *, optional: bool = False) -> dict[str, Any]:
        path = self.find(file) if optional else self.path(file)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}") from None

    def shards(self, wanted: Callable[[str], bool] = lambda _: True) -> list[Path]:
        """The files that hold the weights whose names are wanted."""
        shards = {_SINGLE}
        if not self.find(_SINGLE) and (index := self.json(f"{_SINGLE}.index.json", optional=True)):
            shards = {file for name, file in index.get("weight_map", {}).items() if wanted(name)}
        return [self.path(file) for file in sorted(shards)]

    def tensors(self, wanted: Callable[[str], bool] = lambda _: True) -> dict[str, np.ndarray]:
        """The weights whose names are wanted."""
        found: dict[str, np.ndarray] = {}
        for path in self.shards(wanted):
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    found |= {name: file.get_tensor(name) for name in filter(wanted, file.keys())}
            except (safetensors.SafetensorError, TypeError) as error:
                raise InputError(f"cannot read {path}: {error}") from None
        return found


def _download(name: str, file: str) -> Path | None:
    """The cache comes first, so that a model which was fetched once needs no connection."""
    import huggingface_hub  # slow to import
    from huggingface_hub import errors

    try:
        if (cached := huggingface_hub.try_to_load_from_cache(name, file)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(huggingface_hub.hf_hub_download(name, file))
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{name} is neither a folder nor a model that Hugging Face offers"
        ) from None
    except Exception as error:
        # A mirror says less than the hub does about what is missing.
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        if any(getattr(response, "status_code", None) == 404 for response in responses):
            return None
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        cached = (huggingface_hub.try_to_load_from_cache(name, each) for each in _USUAL)
        offline = isinstance(error, errors.LocalEntryNotFoundError) and any(cached)
        raise (_Offline if offline else ModelError)(
            f"cannot fetch {file} of {name}: {cause}"
        ) from None


def write_model(
    folder: Path, weights: Mapping[str, np.ndarray], documents: Mapping[str, Any]
) -> None:
    """In float32, since bfloat16 would round a small update away.

    `documents` holds the other files by name, each as a path to copy or as JSON's content.
    """
    with new_folder(folder) as draft:
        arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in weights.items()}
        safetensors.numpy.save_file(arrays, draft / "model.safetensors", {"format": "pt"})
        for name, content in documents.items():
            if isinstance(content, Path):
                shutil.copyfile(content, draft / name)
            else:
                (draft / name).write_text(json.dumps(content, indent=1))


def documents_of(name: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's files other than its weights, with these changes to its config."""
    files = Files.of(name)
    config = files.json("config.json") | {"dtype": "float32", "torch_dtype": "float32"}
    copied = {file: path for file in _COPIED if (path := files.find(file))}
    settings = {file: files.json(file) for file in _SETTINGS if files.find(file)}
    settings["config.json"] = config | dict(changes)
    return copied | {file: _without_paths(content) for file, content in settings.items()}


def _without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the entries in which transformers notes where a model's files were read from."""
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not (isinstance(value, str) and key.endswith(_PATH_ENDINGS))
    }
