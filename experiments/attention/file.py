"""Private attention's error on a user's Q, K and V, from arrays or a table."""

import dataclasses
import functools

import jax
import numpy as np

from dpjax import sweep
from dpjax.attention.files import FileKeys, note_clipping
from dpjax.errors import InputError, count
from dpjax.experiments.attention import common
from dpjax.io.cache import until_edited
from dpjax.io.tables.matrix import usable_rows
from dpjax.io.tables.table import READING_KEYS

_FILE_KEYS = ("data", "columns", *READING_KEYS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(FileKeys, common.Config):
    """The keys of the file, and those of every attention experiment."""


def prepare(config: Config) -> sweep.Setup:
    """Set up the method for the file's shapes and the given bounds."""
    Q, K, V = _read(_file(config))
    _note_once(_file(config, "keys", "values", "queries"))
    N, M = config.N or len(K), len(Q) if config.M is None else count("M", config.M)
    if len(K) < N or len(Q) < M or config.D not in (None, K.shape[1]):
        raise InputError(f"{config.data} has N={len(K)}, M={len(Q)} and D={K.shape[1]}")
    return common.setup(config, N, K.shape[1], V.shape[1], M, **config.bounds())


@until_edited
def load(config: Config) -> common.Data:
    """Return the first M queries and N rows. Only the noise differs between trials."""
    Q, K, V = map(jax.numpy.asarray, _read(_file(config)))
    return common.Data.of(Q[: config.M], K[: config.N], V[: config.N], config.scale)


def _file(config: FileKeys, *more: str) -> FileKeys:
    """Return the keys that say how to read the file, and any `more`."""
    return FileKeys(**{key: getattr(config, key) for key in (*_FILE_KEYS, *more)})


@until_edited
def _read(file: FileKeys) -> list[np.ndarray]:
    """Return the usable rows of Q, K and V."""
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
    """Warn of rows outside their bounds, once for all points."""
    arrays, bounds = _read(_file(file)), file.bounds()
    for name, rows in zip(("queries", "keys", "values"), arrays, strict=True):
        note_clipping(name, rows, bounds[name])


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
