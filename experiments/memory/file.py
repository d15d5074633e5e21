"""A user's bank and queries. Without queries, corrupted memories stand in for them."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpjax import memory, settings, sweep
from dpjax.errors import InputError, count
from dpjax.experiments.memory import common
from dpjax.io.cache import until_edited
from dpjax.io.tables.matrix import Wanted, aligned, read_matrix, usable_rows
from dpjax.io.tables.table import Options, ReadingKeys
from dpjax.memory.queries import is_too_coarse
from dpjax.privacy import seeded_key

log = logging.getLogger("dpjax")

_BANK = Wanted("bank", ("x", "memories", "memory", "patterns"))
_QUERIES = Wanted("queries", ("q", "query"))
_FAR = 100  # from 0; nearer points are left where they are


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileKeys(ReadingKeys):
    """The files, here and in `dpjax release`."""

    data: Path
    queries: Path | None = None
    columns: str | None = None
    header: bool | None = None

    def read(self, *, guess: bool = True) -> tuple[np.ndarray, np.ndarray | None]:
        """Read the bank, and any queries. A release, without `guess`, keeps every row."""
        bank, queries = _read(_files(self), guess)
        return bank[usable_rows(bank)] if guess else bank, queries


_FILE_KEYS = tuple(field.name for field in dataclasses.fields(FileKeys))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(FileKeys, common.Config):
    N: int | None = None
    D: int | None = None
    M: int | None = None  # queries
    corruption: float | None = None


def note_radius(bank: np.ndarray, queries: np.ndarray, r: float) -> None:
    """Tell the data's owner when the radius does not suit it."""
    sample = queries[:: -(-len(queries) // 32)]
    bank, sample = bank - sample[0], sample - sample[0]  # the probe runs in float32
    probe = memory.mechanism(
        "naive", N=len(bank), D=bank.shape[1], M=len(sample), r=r, T=1, epsilon=np.inf, delta=0.5
    )
    if np.median(memory.diagnose(probe, seeded_key(0), (bank, sample)).gate_count) < 1:
        log.warning("most queries have no memory within r=%g; set r= from public knowledge", r)


def prepare(config: Config) -> sweep.Setup:
    bank, queries = config.read()
    N, D = config.N or len(bank), bank.shape[1]
    M = (256 if queries is None else len(queries)) if config.M is None else count("M", config.M)
    if len(bank) < N or config.D not in (None, D):
        raise InputError(f"{config.data} has N={len(bank)} and D={D}")
    if queries is not None and (len(queries) < M or config.corruption is not None):
        raise InputError(f"there are M={len(queries)} queries, which are not corrupted any further")
    setup, corruption = common.setup(config, N, D, M, default_r=1), config.corruption
    points = bank if queries is None else queries
    if is_too_coarse(np.median(np.abs(points - _centre(points)), axis=0), setup.derived["r"]):
        raise InputError("an experiment runs in float32, which is too coarse here; raise r")
    if queries is not None:
        _note_once(_files(config), setup.derived["r"])
    else:
        corruption = float(bank.std(0).mean()) / 2 if corruption is None else corruption
        common.check_corruption(corruption)
    sizes = {"N": N, "D": D, "M": M, "corruption": corruption}
    return dataclasses.replace(setup, derived={**setup.derived, **sizes})


def load(config: Any) -> common.Recall:
    """The first N memories and M queries."""
    bank, queries = _files(config).read()
    centre = _centre(bank if queries is None else queries)
    bank = (bank[: config.N] - centre).astype(np.float32)
    queries = None if queries is None else (queries[: config.M] - centre).astype(np.float32)
    return common.Recall(bank, queries, None)  # type: ignore[arg-type]


def _centre(points: np.ndarray) -> np.ndarray:
    """Return an origin near the points. It changes no error, but what rounding adds."""
    middle = np.median(points, axis=0)
    return np.where(np.abs(middle) > _FAR, middle, 0)


def data(key: jax.Array, config: Any, loaded: common.Recall) -> common.Recall:
    if loaded.queries is not None:
        return loaded
    return common.corrupt(key, loaded.bank, config.M, config.corruption)


def _files(config: Any) -> FileKeys:
    return FileKeys(**{key: getattr(config, key) for key in _FILE_KEYS})


@until_edited
def _read(files: FileKeys, guess: bool) -> tuple[np.ndarray, np.ndarray | None]:
    columns = settings.names("columns", files.columns)
    options = Options(header=files.header, guess=guess, **files.reading())
    bank, queries = read_matrix(files.data, _BANK._replace(columns=columns), options, _QUERIES)
    if files.queries is not None:
        wanted = _QUERIES._replace(columns=columns, like=bank.columns)
        public = dataclasses.replace(options, footer=None, guess=True)  # the footer is the bank's
        queries, _ = read_matrix(files.queries, wanted, public)
    if bank.values.ndim != 2 or (queries and queries.values.ndim != 2):
        shapes = " and ".join(str(each.values.shape) for each in (bank, queries) if each)
        raise InputError(f"give matrices with a row for each memory or query, got {shapes}")
    if queries is None:
        return bank.values, None
    asked = aligned(queries, bank.columns, "the bank's")
    if (width := asked.shape[1]) != (D := bank.values.shape[1]):
        hint = "; save a vector of numbers as one column" if len(bank.values) == 1 else ""
        raise InputError(f"the queries have {width} columns, and need the bank's D={D}{hint}")
    return bank.values, asked


@functools.cache
def _note_once(files: FileKeys, r: float) -> None:
    bank, queries = files.read()
    assert queries is not None
    note_radius(bank, queries, r)


experiment = sweep.Experiment(
    config=Config,
    family=common.FAMILY,
    prepare=prepare,
    load=load,
    data=data,
    data_keys=(*_FILE_KEYS, "N", "M", "corruption"),
    trial=lambda key, drawn, args: common.recall(key, drawn, args)[1],
    metrics=("mse", *common.METRICS),
)
