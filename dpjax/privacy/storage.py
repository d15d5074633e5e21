"""Release files: safetensors, with the format version, guarantee and noise in the header."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from dpjax.errors import InputError
from dpjax.io.atomic import write_new
from dpjax.privacy.guarantee import Guarantee, as_json
from dpjax.privacy.mechanism import SEEDED, UNSTATED

# Version 1 does not say how its noise was made. Version 2 took "exact" at the method's word, and
# gave a seeded release a guarantee.
FORMAT = 3


def write_release(
    path: str | os.PathLike[str],
    family: str,
    arrays: Mapping[str, Any],
    release: Any,
    public: Mapping[str, Any],
) -> None:
    """Save a release. An existing file is kept: the budget spent on it cannot be had back.

    A seeded release is saved with no guarantee.
    """
    if release.guarantee is None:
        raise InputError("this result has no privacy guarantee, so it cannot be saved as a release")
    header = {
        "format": FORMAT,
        "family": family,
        "guarantee": None if release.noise == SEEDED else as_json(release.guarantee),
        "noise": release.noise,
        "public": public,
    }
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_new(Path(path), safetensors.numpy.save(tensors, {"dpjax": json.dumps(header)}))
    _warn_if_seeded(path, release.noise)


def read_release(
    path: str | os.PathLike[str], family: str
) -> tuple[dict[str, np.ndarray], dict[str, Any], dict[str, Any]]:
    """The saved arrays, the release's `guarantee` and `noise` by name, and the public values."""
    header = read_header(path)
    if header["family"] != family:
        raise InputError(f"{path} is a release of {header['family']}, not of {family}")
    with _reading(path) as file:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        noise = header["noise"] if header["format"] > 1 else UNSTATED
        guarantee = None if noise == SEEDED else Guarantee(**header["guarantee"])
    _warn_if_seeded(path, noise)
    return arrays, {"guarantee": guarantee, "noise": noise}, header["public"]


def read_header(path: str | os.PathLike[str]) -> dict[str, Any]:
    with _reading(path) as file:
        header = json.loads((file.metadata() or {})["dpjax"])
        if header["format"] > FORMAT:
            raise InputError(f"{path} has the newer format {header['format']}; upgrade dpjax")
        return {name: header[name] for name in ("family", "public", *header)}


@contextlib.contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[Any]:
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError):
        raise InputError(f"{path} is damaged or is not a dpjax release") from None


def _warn_if_seeded(path: str | os.PathLike[str], noise: str) -> None:
    if noise == SEEDED:
        warnings.warn(
            f"{path} has no guarantee: it was made with a seeded key, and whoever guesses the seed "
            "can remove its noise; publish only a release made with privacy.fresh_key()",
            stacklevel=4,
        )
