"""Writing a model's folder, in the layout that transformers and `Local` read."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from dpjax.io.atomic import new_folder
from dpjax.lm.decoder import Weights
from dpjax.lm.hub import Files

_COPIED = ("tokenizer.json", "special_tokens_map.json", "chat_template.jinja")
_SETTINGS = ("tokenizer_config.json", "generation_config.json")
_PATH_ENDINGS = ("_path", "_file", "_dir")  # of keys such as _name_or_path and vocab_file


def write_model(folder: Path, weights: Weights, documents: Mapping[str, Any]) -> None:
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
