"""A user's Q, K and V, from arrays or a table."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpjax import settings, sweep
from dpjax.attention.domains import Ball, Domain, as_domain
from dpjax.attention.problem import check_precision
from dpjax.errors import InputError, count
from dpjax.experiments.attention import common
from dpjax.io.cache import until_edited
from dpjax.io.tables.matrix import Matrix, Wanted, read_matrices, usable_rows
from dpjax.io.tables.table import READING_KEYS, Options, ReadingKeys

log = logging.getLogger("dpjax")

_NAMES = {"Q": ("query", "queries"), "K": ("key", "keys"), "V": ("value", "values")}
_HOW = "'columns={K: [a, b], V: [c]}'"
_FILE_KEYS = ("data", "columns", *READING_KEYS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileKeys(ReadingKeys):
    """The file and its public bounds, here and in `dpjax release`: [low, high], or a norm."""

    data: Path
    keys: str = "[0, 1]"
    values: str = "[-1, 1]"
    queries: str | None = None
    columns: str | None = None  # {K: [a, b], V: [c]}

    def read(self, names: str, *, guess: bool = True) -> list[Matrix]:
        """Read some of Q, K and V. Without `guess`, no row can sway how the others are read."""
        lists = self.chosen(names)
        wanted = [Wanted(name, _NAMES[name], lists.get(name), _HOW) for name in names]
        return read_matrices(self.data, wanted, Options(guess=guess, **self.reading()))

    def chosen(self, names: str) -> dict[str, list[str]]:
        """The columns that the user named for each."""
        chosen = settings.structure("columns", self.columns) or {}
        if not isinstance(chosen, dict) or chosen.keys() - set(names):
            raise InputError(
                f"columns must give lists for some of {', '.join(names)}, as in {_HOW}"
            )
        return {
            k: list(map(str, x)) if isinstance(x, list) else [str(x)] for k, x in chosen.items()
        }

    def bounds(self) -> dict[str, Domain]:
        texts = {"keys": self.keys, "values": self.values, "queries": self.queries or self.keys}
        bounds = {name: _domain(name, text) for name, text in texts.items()}
        for name in ("keys", "values"):  # before the rows are rounded to float32
            check_precision(name, bounds[name])
        return bounds


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(FileKeys, common.Config):
    pass


def note_clipping(name: str, rows: np.ndarray, domain: Domain) -> None:
    """Tell the data's owner when the bounds do not suit it."""
    order = 2 if isinstance(domain, Ball) else np.inf
    share = np.mean(np.linalg.norm(rows - domain.centre, order, axis=-1) > domain.half * (1 + 1e-5))
    if share > 0.01:
        log.warning(
            "%.0f%% of the %s lie outside %s; set %s= from public knowledge",
            100 * share,
            name,
            domain,
            name,
        )


def prepare(config: Config) -> sweep.Setup:
    Q, K, V = _read(_file(config))
    _note_once(_file(config, "keys", "values", "queries"))
    N, M = config.N or len(K), len(Q) if config.M is None else count("M", config.M)
    if len(K) < N or len(Q) < M or config.D not in (None, K.shape[1]):
        raise InputError(f"{config.data} has N={len(K)}, M={len(Q)} and D={K.shape[1]}")
    return common.setup(config, N, K.shape[1], V.shape[1], M, **config.bounds())


@until_edited
def load(config: Any) -> common.Data:
    """The first M queries and N rows. Only the noise differs between trials."""
    Q, K, V = map(jax.numpy.asarray, _read(_file(config)))
    return common.Data.of(Q[: config.M], K[: config.N], V[: config.N], config.scale)


def _file(config: Any, *more: str) -> FileKeys:
    return FileKeys(**{key: getattr(config, key) for key in (*_FILE_KEYS, *more)})


@until_edited
def _read(file: FileKeys) -> list[np.ndarray]:
    Q, K, V = arrays = [matrix.values for matrix in file.read("QKV")]
    if not (Q.ndim == K.ndim == V.ndim == 2 and Q.shape[1] == K.shape[1] and len(K) == len(V)):
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise InputError(
            f"{file.data}: Q, K and V must have shapes (M, D), (N, D), (N, Dv), got {shapes}"
        )
    used = usable_rows(K, V)
    return [rows.astype(np.float32) for rows in (Q[usable_rows(Q)], K[used], V[used])]


@functools.cache
def _note_once(file: FileKeys) -> None:
    arrays, bounds = _read(_file(file)), file.bounds()
    for name, rows in zip(("queries", "keys", "values"), arrays, strict=True):
        note_clipping(name, rows, bounds[name])


def _domain(name: str, text: str) -> Domain:
    value = settings.structure(name, text)
    if isinstance(value, list):
        return as_domain(name, [settings.coerce(name, end, float) for end in value])
    return Ball(settings.coerce(name, value, float))


experiment = sweep.Experiment(
    config=Config,
    family=common.FAMILY,
    prepare=prepare,
    load=load,
    data=lambda key, config, loaded: loaded,
    data_keys=(*_FILE_KEYS, "N", "M", "scale"),
    trial=common.trial,
    metrics=("rmse",),
)
