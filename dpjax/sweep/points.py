"""A sweep's points: checked, prepared, identified by hashes, and grouped into jobs.

No hash can cover all that a user's code depends on, so `reuse` also runs such points again, in
part, before their rows are kept.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
import linecache
import marshal
import os
import re
import time
import traceback
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import jax

from dpjax import settings
from dpjax.errors import InputError, count, unknown
from dpjax.io.cache import file_states, top_files
from dpjax.io.code import IMPORTED_AT, PACKAGE, file_of, provided
from dpjax.limits import check_limit
from dpjax.privacy.accounting import check_budget
from dpjax.sweep.experiment import Config, Experiment, Setup

_JAX_SETTINGS = ("jax_enable_x64", "jax_threefry_partitionable", "jax_default_matmul_precision")

_FUNCTION = re.compile(r".+:[^\W\d]\w*")  # `module:attr`, where the module may be any file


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
    """Return the code without its file names, which differ between a notebook's runs."""
    inner = (_without_paths(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename="", co_consts=tuple(inner))


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True, eq=False)
class Point:
    """One combination of settings, prepared to run. Its id is a hash of all that it depends on."""

    id: str
    asked: Config  # the config as given
    config: Config  # with the derived values filled in
    setup: Setup
    inputs: dict[str, str]  # each input file's hash, by key
    sources: dict[str, str]  # the hash of each file or passed function of the user's that it names

    @property
    def label(self) -> str:
        return label(self.asked)


@dataclasses.dataclass(frozen=True)
class Failure:
    """An error of one point, as text that another process can take."""

    point: str
    message: str
    trace: str

    @classmethod
    def of(cls, point: str, error: BaseException) -> "Failure":
        first_line = next(iter(str(error).strip().splitlines()), "")
        trace = "".join(traceback.format_exception(error))
        return cls(point, f"{type(error).__name__}: {first_line}", trace)


def prepare_points(
    experiment: Experiment, configs: Iterable[Config], code: str
) -> tuple[list[Point], list[Failure]]:
    """Prepare each distinct point. Bad input stops the sweep; another error fails one point."""
    configs = list(dict.fromkeys(configs))
    for config in configs:
        _check_shared_keys(vars(config))
        _check_limits(config)
    source_once = functools.cache(source_hash)
    points: dict[str, Point] = {}
    failures = []
    for asked in configs:
        inputs = {key: file_hash(v) for key, v in vars(asked).items() if isinstance(v, Path)}
        try:
            setup = experiment.prepare(asked) if experiment.prepare else Setup(asked)
            config = _resolve(asked, setup)
        except InputError:
            raise
        except Exception as error:
            failures.append(Failure.of(label(asked), error))
            continue
        folders = {key: name for key in setup.folders if (name := getattr(config, key))}
        inputs |= {k: input_hash(v) for k, v in folders.items() if Path(v).expanduser().is_dir()}
        hashes = {name: source_once(name) for name in code_names(config)}
        sources = {
            _source_of(name): digest for name, digest in hashes.items() if digest is not None
        }
        identity = json.dumps([code, settings.plain(config) | inputs, sources], sort_keys=True)
        name = hashlib.sha256(identity.encode()).hexdigest()[:20]
        points.setdefault(name, Point(name, asked, config, setup, inputs, sources))
    return list(points.values()), failures


def code_names(config: Config) -> list[str]:
    """Return the settings that may name a user's function."""
    texts = sorted(text for _, text in texts_of(vars(config)))
    return [text for text in texts if _FUNCTION.fullmatch(text) or provided(text)]


def _source_of(name: str) -> str:
    """Return `module:` for `module:attr`, since the functions of one file go stale together."""
    return name if provided(name) else name.rpartition(":")[0] + ":"


def texts_of(values: Mapping[str, object]) -> set[tuple[str, str]]:
    """Return each key with its value if that is text, and each text among the method's options."""
    texts = {(key, value) for key, value in values.items() if isinstance(value, str)}
    options = values.get("options")
    if isinstance(options, str):
        with contextlib.suppress(ValueError):  # without a family, it may be any text
            inner = {("options", text) for text in _texts_in(json.loads(options))}
            return (texts - {("options", options)}) | inner
    return texts


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(each)


def group_jobs(experiment: Experiment, points: Iterable[Point]) -> list[Sequence[Point]]:
    """Group the points into jobs, each of which shares a seed and a data stage."""
    jobs: dict[tuple[object, ...], list[Point]] = {}
    for point in points:
        shared = tuple(getattr(point.config, key) for key in ("seed", *experiment.data_keys))
        jobs.setdefault(shared, []).append(point)
    return list(jobs.values())


def label(config: Config) -> str:
    """Name a point by the keys that differ from the defaults, and by its method, epsilon and N."""
    usual = settings.defaults(type(config))
    return " ".join(
        f"{key}={value}"
        for key, value in vars(config).items()
        if value != usual.get(key) or (key in ("method", "epsilon", "N") and value is not None)
    )


def _check_shared_keys(values: Mapping[str, Any]) -> None:
    """Refuse a bad value of a key that means the same in every experiment."""
    given = {key: value for key, value in values.items() if value is not None}
    check_budget(given.get("epsilon", 1), given.get("delta", 0.5))
    count("seed", given["seed"], least=0)
    for key in given.keys() & {"N", "L", "D", "T"}:
        count(key, given[key])


def _check_limits(config: Config) -> None:
    """Refuse a size beyond its family's limits. Only our own experiments have such limits."""
    if ours := re.match(r"dpjax\.experiments\.([a-z]+)", type(config).__module__):
        for key, value in vars(config).items():
            if type(value) is int and key != "seed":
                check_limit(ours[1], key, value)


def _resolve(asked: Config, setup: Setup) -> Config:
    """Return the config with the values that `prepare` derived or replaced."""
    if not isinstance(setup, Setup):
        raise InputError(f"prepare must return a dpjax.sweep.Setup, got {type(setup).__name__}")
    values = dict(vars(asked))
    for key in (*setup.derived, *setup.replaced):
        if key not in values:
            raise unknown("derived key", key, values)
    values |= {key: value for key, value in setup.derived.items() if values[key] is None}
    values |= setup.replaced
    guarantee, delta = setup.guarantee, values.get("delta")
    if guarantee and delta and guarantee.delta > delta * (1 + 1e-9):
        raise InputError(
            f"{label(asked)}: the guarantee has delta={guarantee.delta:g}, over {delta:g}"
        )
    return settings.build(type(asked), values)
