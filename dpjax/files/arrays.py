"""Named arrays from an npz or safetensors file."""

import io
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np
import safetensors

from dpjax.errors import InputError
from dpjax.files.numbers import LARGEST
from dpjax.files.read import read_bytes

_KINDS = {"F": "f", "I": "i", "U": "u"}


def read_arrays(
    path: str | os.PathLike[str], wanted: Mapping[str, Sequence[str]]
) -> list[np.ndarray]:
    """Finite float32 arrays. `wanted` gives each one's name, and its other names in lower case."""
    content = read_bytes(path)
    try:
        arrays = _npz(content) if content.startswith(b"PK\x03\x04") else _safetensors(content)
    except (
        safetensors.SafetensorError,
        ValueError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(f"{path} is not a readable npz or safetensors file: {error}") from None
    found = []
    for name, others in wanted.items():
        matches = [key for key in arrays if key.strip().lower() in (name.lower(), *others)]
        matches = [name] if name in matches else matches
        if len(matches) != 1:
            problem = "several arrays that could be" if matches else "no array"
            raise InputError(
                f"{path} has {problem} {name}; it holds {', '.join(list(arrays)[:20])}"
            )
        found.append(_checked(f"{path}: {matches[0]}", arrays[matches[0]]))
    return found


def _npz(content: bytes) -> dict[str, np.ndarray]:
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        return {name: np.asarray(array) for name, array in archive.items()}


def _safetensors(content: bytes) -> dict[str, np.ndarray]:
    """By hand, since the library's NumPy loader has no bfloat16."""
    arrays = {}
    for name, tensor in safetensors.deserialize(content):
        kind, bits = tensor["dtype"][0], tensor["dtype"][1:]
        if tensor["dtype"] == "BF16":
            values = np.frombuffer(tensor["data"], ml_dtypes.bfloat16).astype(np.float32)
        elif kind in _KINDS and bits.isdigit():
            values = np.frombuffer(tensor["data"], f"<{_KINDS[kind]}{int(bits) // 8}")
        else:
            continue
        arrays[name] = values.reshape(tensor["shape"])
    return arrays


def _checked(where: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "biuf" or array.ndim < 2:
        raise InputError(
            f"{where} must be a matrix of numbers, got {array.dtype} of shape {array.shape}"
        )
    if not array.size:
        raise InputError(f"{where} is empty")
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(array, np.float32)
    if not (good := (np.abs(values) <= LARGEST).all(-1)).all():
        row = ", ".join(map(str, np.argwhere(~good)[0]))
        raise InputError(f"{where}[{row}] has a NaN, an infinity or a value beyond ±{LARGEST:g}")
    return values
