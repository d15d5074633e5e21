"""Finding and importing a user's Python code."""

import contextlib
import contextvars
import importlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from dpjax.errors import InputError, unknown

PACKAGE = Path(__file__).parents[1]
IMPORTED_AT = time.time()  # about when this process began to import dpjax
PYTHON = "python:"  # before the name of a value that is passed from Python, and is no method
_folders: list[Path | None] = []  # the running commands' --config-dir
_added: list[str] = []  # to Python's path
_imported: dict[Path, tuple[bytes, ModuleType]] = {}  # by the running command, with its source
_aliases: dict[str, ModuleType] = {}  # the plain names that those were also given
_imported_earlier: set[str] = set()  # before the running command


class Provided(NamedTuple):
    """A function or other value that was passed from Python, where a command would give a name."""

    value: Any
    digest: str  # of its definition


_provided: contextvars.ContextVar[Mapping[str, Provided]] = contextvars.ContextVar("provided")


@contextlib.contextmanager
def providing(values: Mapping[str, Provided]) -> Iterator[None]:
    """Run a sweep whose settings name these values, which no file holds."""
    token = _provided.set(values)
    try:
        yield
    finally:
        _provided.reset(token)


def all_provided() -> Mapping[str, Provided]:
    """Return the values that the running sweep was given from Python, by name."""
    return _provided.get({})


def provided(name: str) -> Provided | None:
    """Return the value that was given from Python under this name, if there is one."""
    return all_provided().get(name)


def is_users(name: str) -> bool:
    """Return whether the name refers to the user's own code."""
    return ":" in name or name in all_provided()


@contextlib.contextmanager
def looking_in(folder: Path | None, tidy: bool = False) -> Iterator[None]:
    """Run a command whose code is in `folder`, in the current one, or on Python's path.

    A file that the command names is run once, as it is then. What that file imports is left to
    Python, which imports a module once in a process. `tidy` takes the folders off the path again.
    """
    if folder is not None and not folder.is_dir():
        raise InputError(
            f"--config-dir {folder} is not a folder of methods or experiment/NAME.yaml"
        )
    if not _folders:
        _begin_command()
    _folders.append(folder and folder.absolute())
    if folder:
        _add_to_path(folder.absolute())
    try:
        yield
    finally:
        _folders.pop()
        if not _folders:
            _remove_aliases()
        if tidy:
            _restore_path()


def _remove_aliases() -> None:
    """Take back the plain names that `import_file` gave, so that a later `import` is as usual."""
    for name, module in _aliases.items():
        if sys.modules.get(name) is module:
            del sys.modules[name]
    _aliases.clear()


def _begin_command() -> None:
    """Forget the files and folders of the command before."""
    _remove_aliases()
    _imported.clear()
    _imported_earlier.clear()
    _imported_earlier.update(sys.modules)
    _restore_path()
    importlib.invalidate_caches()


def function_named(target: str) -> Callable[..., Any]:
    """Return the function that `module:attr` or `FILE.py:attr` names."""
    if not callable(function := object_named(target)):
        raise InputError(f"{target} is a {type(function).__name__}, not a function")
    return function


def object_named(target: str) -> Any:
    """Return the object that `module:attr` or `FILE.py:attr` names."""
    if passed := provided(target):
        return passed.value
    path, (where, _, name) = file_of(target), target.rpartition(":")
    is_in_package = "." in where and _is_module_name(where) and not where.endswith(".py")
    if path is None or is_in_package or path.stem == "__init__":
        with _errors_as_one_line(path or Path(where)):
            module = pkgutil.resolve_name(f"{where}:")
    else:
        module = import_file(path)
    if not hasattr(module, name):
        known = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise unknown("function", name, known, where)
    return getattr(module, name)


def file_of(target: str) -> Path | None:
    """Return the source file of `module:attr`, or None if the module is compiled."""
    where, _, name = target.rpartition(":")
    if not where or not name:
        raise InputError(f"name a function as module:function or FILE.py:function, got {target}")
    # Any text may come here, and pathlib raises on a long one or an unknown ~name.
    file = os.path.expanduser(where if where.endswith(".py") else f"{where}.py")  # noqa: PTH111
    for path in (folder / file for folder in (*filter(None, _folders), Path.cwd())):
        if os.path.isfile(path):  # noqa: PTH113
            return path
    if os.path.isdir(where.partition(".")[0]):  # noqa: PTH112, a package here
        _add_to_path(Path.cwd())
    if (spec := _spec(where)) is None:
        raise InputError(f"cannot import {where}; name the folder that holds it with --config-dir")
    return Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None


def _is_module_name(text: str) -> bool:
    return all(map(str.isidentifier, text.split(".")))


def _spec(module: str) -> importlib.machinery.ModuleSpec | None:
    """Find a module as `import` would, or return None. Only the packages above it are run."""
    if not _is_module_name(module):
        return None
    parts = module.split(".")
    if parts[1:] and not getattr(_spec(".".join(parts[:-1])), "submodule_search_locations", None):
        return None
    with _errors_as_one_line(Path(*parts[:-1])):
        return importlib.util.find_spec(module)


def is_library(path: Path) -> bool:
    """Return whether the file is part of Python, or of an installed package."""
    installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    return bool(installed) or path.is_relative_to(sysconfig.get_path("stdlib"))


def import_file(path: Path) -> ModuleType:
    """Run a file as a module, with its folder on the import path. An error in it is one line."""
    source = path.read_bytes()
    if path in _imported and (_folders or _imported[path][0] == source):
        return _imported[path][1]
    _add_to_path(path.parent)
    plain = sys.modules.get(path.stem)
    is_this_file = plain is not None and getattr(plain, "__file__", None) == str(path)
    if plain and is_this_file and _folders and path.stem not in _imported_earlier:
        return plain  # the user's other code has just imported it
    # Under a name of our own, so that a file called random.py shadows nothing.
    spec = importlib.util.spec_from_file_location(f"_dpjax_user_{path.stem}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with _errors_as_one_line(path):
        # From source: cached bytecode misses an edit of equal length made within the second.
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    _imported[path] = source, module
    if path.stem not in sys.modules and getattr(_spec(path.stem), "origin", None) == str(path):
        sys.modules[path.stem] = module  # so that `import` finds the same classes
        _aliases[path.stem] = module
    return module


def _restore_path() -> None:
    sys.path[:] = [entry for entry in sys.path if entry not in _added]
    _added.clear()


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        _added.append(str(folder))
        sys.path.append(str(folder))


@contextlib.contextmanager
def _errors_as_one_line(path: Path) -> Iterator[None]:
    """Turn any error of the user's code into an `InputError` with its line in `path`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise InputError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from None
