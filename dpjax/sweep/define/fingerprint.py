"""Hashes of the code and the files that a point's rows depend on."""

import ast
import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from dpjax.errors import InputError
from dpjax.files.cache import file_states, top_files
from dpjax.files.code import PACKAGE, file_of, is_library, module_files, provided
from dpjax.sweep.define.experiment import Experiment

READERS = "the readers of files"
_SWEEP, _READERS = PACKAGE / "sweep", (PACKAGE / "files", PACKAGE / "tables")
_TOOLS = (_SWEEP, PACKAGE / "falsify", *_READERS)
_REFLECTION = {"globals", "vars", "eval", "exec", "modules", "__getattr__", "import_module"}
_PURE = re.compile(r"\b(jit|dataclass|register_dataclass|cache|lru_cache|brings)\b")


def file_hash(path: Path) -> str:
    """It is read again only once it has changed."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file")
    try:
        return _file_hash(path.absolute(), file_states(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


@functools.cache
def _file_hash(path: Path, state: Any) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def input_hash(name: Path | str) -> str:
    """Of a file, or of the folder that a text names."""
    if isinstance(name, Path):
        return file_hash(name)
    files = top_files(Path(name).expanduser())
    return hashlib.sha256(repr([(f.name, file_hash(f)) for f in files]).encode()).hexdigest()


def code_hash(experiment: Experiment, source: Path | str) -> str:
    """Covers the experiment's file, what it imports but for libraries, and JAX's draws.

    Comments, docstrings, layout, the summary function and a claim's text change no row, and do not
    count.
    """
    options = ("jax_enable_x64", "jax_threefry_partitionable")
    draws = [jax.__version__, *(str(getattr(jax.config, name, None)) for name in options)]
    trials = _SWEEP / "compute" / "trials.py"
    if isinstance(source, str):
        return _digest([str(source_hash(source)), *_texts({}, trials), *draws])
    unread = [getattr(experiment.summary, "__name__", None)]
    unread += ["claim"] if source.parent.name == "claims" else []
    tree = ast.parse(source.read_bytes())
    tree.body = [node for node in tree.body if _defines(node) not in unread]
    return _digest(_texts({source: tree}, trials) + draws)


def module_hash(path: Path) -> str:
    """Of a file and all that it imports, but for libraries."""
    return _digest(_texts({}, path))


def source_hash(name: str) -> str | None:
    """Of code that only some points use: `READERS`, or a method. None if it cannot be found.

    Of a method's own file only what it uses counts, so that its neighbours there may be edited.
    """
    if passed := provided(name):
        return passed.digest
    if name == READERS:
        files = sorted(file for folder in _READERS for file in folder.glob("*.py"))
        return _digest([_read_ours(file, file.read_bytes())[0] for file in files])
    try:
        if (path := file_of(name)) is None:
            return None
        tree = ast.parse(path.read_bytes())
        tree.body = _used_by(name.rpartition(":")[2], tree.body)
        return _digest(_texts({path: tree}))
    except (InputError, SyntaxError):
        return None


def _digest(texts: list[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def _texts(trees: dict[Path, ast.Module], *more: Path) -> list[str]:
    """These files and all that they import, but for libraries and our own tools."""
    texts: dict[Path, str] = {}
    waiting = [*trees, *more]
    while waiting:
        if (path := waiting.pop()) not in texts:
            if path not in trees and path.is_relative_to(PACKAGE):
                texts[path], found = _read_ours(path, path.read_bytes())
            else:
                texts[path], found = _read(path, trees.get(path) or ast.parse(path.read_bytes()))
            waiting += set(found)
    return sorted(texts.values())


def _read(path: Path, tree: ast.Module) -> tuple[str, list[Path]]:
    found = [file for file in _imported(tree, path) if not _is_tool(file)]
    return ast.unparse(_without_docstrings(tree)), found


@functools.cache
def _is_tool(path: Path) -> bool:
    return any(map(path.is_relative_to, _TOOLS))


@functools.cache
def _read_ours(path: Path, content: bytes) -> tuple[str, list[Path]]:
    return _read(path, ast.parse(content))


def _defines(node: ast.stmt) -> str:
    if isinstance(node, ast.Assign):
        return getattr(node.targets[0], "id", "")
    return getattr(node, "name", "")


def _used_by(name: str, body: list[ast.stmt]) -> list[ast.stmt]:
    """The statements, less the plain definitions and imports that nothing leads to from `name`."""
    mentions = {
        node: {getattr(each, "id", None) or getattr(each, "attr", "") for each in ast.walk(node)}
        for node in body
    }
    if any(names & _REFLECTION for names in mentions.values()):
        return body
    kept = {node for node in body if not _binds(node)}
    while True:
        wanted = {name}.union(*(mentions[node] for node in kept))
        if not (new := {node for node in body if node not in kept and _binds(node) & wanted}):
            return [node for node in body if node in kept]
        kept |= new


def _binds(node: ast.stmt) -> set[str]:
    """The names that a statement defines, if it can do nothing else."""
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        return {(each.asname or each.name).partition(".")[0] for each in node.names} - {"*"}
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        marks = [ast.unparse(each) for each in node.decorator_list]
        return {node.name} if all(_PURE.search(mark) for mark in marks) else set()
    if isinstance(node, ast.Assign) and len(node.targets) == 1:
        calls = any(isinstance(each, ast.Call) for each in ast.walk(node))
        return set() if calls else {_defines(node)} - {""}
    return set()


def _imported(tree: ast.Module, path: Path) -> Iterator[Path]:
    for node in _statements(tree):
        if isinstance(node, ast.Import):
            names, level = [alias.name for alias in node.names], 0
        elif isinstance(node, ast.ImportFrom):
            names, level = [f"{node.module or ''}.{alias.name}" for alias in node.names], node.level
        else:
            continue
        for name in (name.strip(".") for name in names):
            if level or name.partition(".")[0] == "dpjax":
                root, parts = path.parents[level - 1] if level else PACKAGE.parent, name.split(".")
                for base in (root.joinpath(*parts[: end + 1]) for end in range(len(parts))):
                    yield from filter(Path.is_file, (base.with_suffix(".py"), base / "__init__.py"))
            elif not path.is_relative_to(PACKAGE):
                files = [*module_files(name, [str(path.parent)]), *module_files(name)]
                # A method that is itself installed counts with the rest of its package.
                own = name.partition(".")[0] in path.parts
                yield from (file for file in files if file and (own or not is_library(file)))


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """`ast.walk` without the expressions, which are most of a tree."""
    yield node
    for part in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, part, ()):
            yield from _statements(child)


def _without_docstrings(tree: ast.Module) -> ast.Module:
    for node in _statements(tree):
        kinds = (ast.Module, ast.ClassDef, ast.FunctionDef)
        if isinstance(node, kinds) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return tree
