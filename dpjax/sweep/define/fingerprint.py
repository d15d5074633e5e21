"""Hashes of the files and the code that identify a point.

No hash can cover all that a user's code depends on, so such points are also run again, in part,
before they are reused.
"""

import functools
import hashlib
import inspect
import linecache
import marshal
import os
import time
from collections.abc import Hashable
from pathlib import Path
from types import CodeType

import jax

from dpjax import settings
from dpjax.errors import InputError
from dpjax.files.cache import file_states, top_files
from dpjax.files.code import IMPORTED_AT, PACKAGE, file_of, provided
from dpjax.sweep.define.experiment import Experiment

_JAX_SETTINGS = ("jax_enable_x64", "jax_threefry_partitionable", "jax_default_matmul_precision")


def file_hash(path: Path) -> str:
    """Return the hash of a file's content, which is read again only once it has changed."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file")
    try:
        return _file_hash(path.absolute(), file_states(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


@functools.cache
def _file_hash(path: Path, state: Hashable) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def input_hash(name: Path | str) -> str:
    """Return the hash of a file, or of the files at the top of the folder that a text names."""
    if isinstance(name, Path):
        return file_hash(name)
    files = top_files(Path(name).expanduser())
    return hashlib.sha256(repr([(f.name, file_hash(f)) for f in files]).encode()).hexdigest()


def code_hash(experiment: Experiment, source: Path | str) -> str:
    """Return the hash of what all of a sweep's points depend on: dpjax, JAX and the experiment."""
    definition = source_hash(source) if isinstance(source, str) else file_hash(source)
    columns = [settings.field_types(experiment.config), list(experiment.metrics)]
    draws = [jax.__version__, *(getattr(jax.config, name) for name in _JAX_SETTINGS)]
    return _digest(package_hash(), definition, columns, draws)


def package_hash() -> str:
    """Return the hash of dpjax's own files, which include our experiments."""
    files = []
    for folder, folders, names in os.walk(PACKAGE, followlinks=True):
        folders[:] = sorted(set(folders) - {"__pycache__", "conf"})  # grids count as settings
        files += [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
    # After an edit this process may run old code, so no other process may reuse its rows.
    now = time.time()
    is_edited = any(IMPORTED_AT < file.stat().st_mtime <= now for file in files)
    return _digest([file_hash(file) for file in files], IMPORTED_AT if is_edited else None)


def source_hash(name: str) -> str | None:
    """Return the hash of the file that defines `module:attr`, or None if `name` is not code."""
    if passed := provided(name):
        return passed.digest
    try:
        path = file_of(name)
    except InputError:
        return None
    return _digest(path and file_hash(path))


def definition_hash(value: object) -> str:
    """Return the hash of the file or notebook cell that defines a function or an experiment."""
    if isinstance(value, Experiment):
        stages = (value.prepare, value.load, value.data, value.trial)
        return _digest([definition_hash(stage) for stage in stages])
    if not callable(value):
        return ""
    function = inspect.unwrap(value)
    if isinstance(function, functools.partial):
        return definition_hash(function.func)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None:  # a class, or a compiled function
        return ""
    linecache.checkcache(code.co_filename)
    # The function itself counts too: it may have no file, or be older than its file.
    return _digest(linecache.getlines(code.co_filename), marshal.dumps(_without_paths(code), 2))


def _without_paths(code: CodeType) -> CodeType:
    inner = (_without_paths(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename="", co_consts=tuple(inner))


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
