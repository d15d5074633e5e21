"""Arrays in npy, npz and safetensors files."""

import io
import os
import zipfile
from collections.abc import Iterator, Mapping

import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks for)
import numpy as np
import safetensors

from dpjax.errors import InputError
from dpjax.io.content import ZIP, members, read_bytes, reading


class _Npz(Mapping[str, np.ndarray]):
    """Arrays that are read when asked for, so that one which nobody uses cannot get in the way."""

    def __init__(self, source: str, content: bytes) -> None:
        self.source, self.archive = source, np.load(io.BytesIO(content), allow_pickle=False)

    def __getitem__(self, name: str) -> np.ndarray:
        with reading(f"{name} in {self.source}", "an array"):
            return np.asarray(self.archive[name])

    def __contains__(self, name: object) -> bool:
        return name in self.archive.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.archive)

    def __len__(self) -> int:
        return len(self.archive)


def arrays_in(source: str, content: bytes) -> Mapping[str, np.ndarray] | None:
    """Return a file's arrays by name, or None if it holds none. An npy file's is named ""."""
    if content.startswith(b"\x93NUMPY") or source.endswith(".npy"):
        with reading(source, "an npy file"):
            return {"": np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)}
    if content.startswith(ZIP) and any(x.endswith(".npy") for x in members(source, content)):
        return _Npz(source, content)
    if content[5:9] == b"\0\0\0{":
        path = os.path.expanduser(source)  # noqa: PTH111
        with reading(source, "safetensors"), safetensors.safe_open(path, "numpy") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return None


def read_any(path: str | os.PathLike[str]) -> np.ndarray | dict[str, np.ndarray]:
    """Return an npy file's array, or the named arrays of an npz or safetensors file."""
    content = read_bytes(path)
    if (found := arrays_in(os.fspath(path), content)) is None:
        raise InputError(f"{path} is not a readable npy, npz or safetensors file")
    native = {name: x.astype(x.dtype.newbyteorder("=")) for name, x in found.items()}
    return native.get("", native)


def npz_bytes(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Return the content of an npz file that holds these arrays."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:  # np.savez would refuse the name "file"
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return buffer.getvalue()
