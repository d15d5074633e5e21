"""A user's bank and queries. Without queries, corrupted memories stand in for them."""

import dataclasses
import functools

import jax
import numpy as np

from dpjax import sweep
from dpjax.errors import InputError, count
from dpjax.experiments.memory import common
from dpjax.memory.api import is_too_coarse
from dpjax.memory.files import FILE_KEYS, FileKeys, file_keys, note_radius

_FAR = 100  # from 0; nearer points are left where they are


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(FileKeys, common.Config):
    N: int | None = None
    D: int | None = None
    M: int | None = None  # queries
    corruption: float | None = None


def prepare(config: Config) -> sweep.Setup:
    """Set up the method for the files' shapes, and derive the corruption if it is needed."""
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
        _note_once(file_keys(config), setup.derived["r"])
    else:
        corruption = float(bank.std(0).mean()) / 2 if corruption is None else corruption
        common.check_corruption(corruption)
    sizes = {"N": N, "D": D, "M": M, "corruption": corruption}
    return dataclasses.replace(setup, derived={**setup.derived, **sizes})


def load(config: Config) -> common.Recall:
    """Return the first N memories and M queries, moved near the origin."""
    bank, queries = file_keys(config).read()
    centre = _centre(bank if queries is None else queries)
    bank = (bank[: config.N] - centre).astype(np.float32)
    queries = None if queries is None else (queries[: config.M] - centre).astype(np.float32)
    return common.Recall(bank, queries, None)  # type: ignore[arg-type]


def _centre(points: np.ndarray) -> np.ndarray:
    """Return an origin near the points. It changes no error, but what rounding adds."""
    middle = np.median(points, axis=0)
    return np.where(np.abs(middle) > _FAR, middle, 0)


def data(key: jax.Array, config: Config, loaded: common.Recall) -> common.Recall:
    """Return the given queries, or else draw corrupted memories."""
    if loaded.queries is not None:
        return loaded
    return common.corrupt(key, loaded.bank, config.M, config.corruption)


@functools.cache
def _note_once(files: FileKeys, r: float) -> None:
    """Warn if the radius does not suit the bank, once for all points."""
    bank, queries = files.read()
    assert queries is not None
    note_radius(bank, queries, r)


experiment = sweep.Experiment(
    config=Config,
    family=common.FAMILY,
    prepare=prepare,
    load=load,
    data=data,
    data_keys=(*FILE_KEYS, "N", "M", "corruption"),
    trial=lambda key, drawn, args: common.recall(key, drawn, args)[1],
    metrics=("mse", *common.METRICS),
)
