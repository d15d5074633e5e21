"""Release files: safetensors, with the format version and the guarantee in the header."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from dpjax.errors import InputError
from dpjax.files.atomic import write_new
from dpjax.privacy.guarantee import Guarantee

FORMAT = 1


def write_release(
    path: str | os.PathLike[str],
    family: str,
    arrays: Mapping[str, Any],
    guarantee: Guarantee | None,
    public: Mapping[str, Any],
) -> None:
    """Save a release. An existing file is kept: the budget spent on it cannot be had back."""
    if guarantee is None:
        raise InputError("this result has no privacy guarantee, so it cannot be saved as a release")
    header = {
        "format": FORMAT,
        "family": family,
        "guarantee": dataclasses.asdict(guarantee),
        "public": public,
    }
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_new(Path(path), safetensors.numpy.save(tensors, {"dpjax": json.dumps(header)}))


def read_release(
    path: str | os.PathLike[str], family: str
) -> tuple[dict[str, np.ndarray], Guarantee, dict[str, Any]]:
    """The arrays, guarantee and public values that `write_release` saved."""
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            header = json.loads((file.metadata() or {})["dpjax"])
            if header["format"] > FORMAT:
                raise InputError(f"{path} has the newer format {header['format']}; upgrade dpjax")
            if header["family"] != family:
                raise InputError(f"{path} is a release of {header['family']}, not of {family}")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return arrays, Guarantee(**header["guarantee"]), header["public"]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError):
        raise InputError(f"{path} is damaged or is not a dpjax release") from None
