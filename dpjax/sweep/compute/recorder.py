"""A point's trials as the rows, arrays and header that the store keeps."""

import functools
import importlib.metadata
import platform
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from dpjax import settings
from dpjax.errors import unknown
from dpjax.privacy.guarantee import as_json
from dpjax.sweep.define.experiment import Experiment
from dpjax.sweep.define.points import Point
from dpjax.sweep.store.folder import Store
from dpjax.version import version

_TYPES = {
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    str: pa.string(),
    Path: pa.string(),
}
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "scipy")


class Recorder:
    """Holds a point's finished trials until they are saved. Without a store it drops them."""

    def __init__(
        self, experiment: Experiment, point: Point, code: str, done: int, store: Store | None
    ) -> None:
        self.experiment, self.point, self.code, self.store = experiment, point, code, store
        self.saved = done
        self.batches: list[tuple[int, dict[str, np.ndarray]]] = []  # the trials done, the outputs

    @property
    def done(self) -> int:
        return self.batches[-1][0] if self.batches else self.saved

    def add(self, outputs: Mapping[str, np.ndarray], first: int, stop: int) -> None:
        """Take the trials that are new from a batch that starts at trial `first`."""
        if stop <= self.done:
            return
        limit = self.experiment.array_trials
        kept = {}
        for name, values in outputs.items():
            end = stop if limit is None or name in self.experiment.metrics else min(stop, limit)
            kept[name] = values[self.done - first : max(end, self.done) - first].copy()
        self.batches.append((stop, kept))

    def save(self) -> None:
        if self.batches and self.store:
            self.store.append(self._header(), self._rows(), self._arrays())
        self.saved, self.batches = self.done, []

    def _rows(self) -> pa.Table:
        size, guarantee = self.done - self.saved, self.point.setup.guarantee
        kinds = settings.field_types(self.experiment.config)
        columns = {
            key: pa.repeat(pa.scalar(value, _TYPES[kinds[key][0]]), size)
            for key, value in settings.plain(self.point.config).items()
        }
        certified = pa.scalar(float(guarantee.epsilon) if guarantee else None, pa.float64())
        columns["epsilon_certified"] = pa.repeat(certified, size)
        columns["trial"] = pa.array(np.arange(self.saved, self.done), pa.int64())
        starts = [self.saved, *(stop for stop, _ in self.batches)]
        for name in self.experiment.metrics:
            columns[name] = pa.concat_arrays(
                [
                    pa.array(batch[name].astype(float))
                    if name in batch
                    else pa.nulls(stop - start, pa.float64())
                    for start, (stop, batch) in zip(starts, self.batches, strict=False)
                ]
            )
        return pa.table(columns)

    def _arrays(self) -> dict[str, np.ndarray]:
        names = [name for name in self.batches[0][1] if name not in self.experiment.metrics]
        return {name: np.concatenate([batch[name] for _, batch in self.batches]) for name in names}

    def _header(self) -> dict[str, Any]:
        point, guarantee = self.point, self.point.setup.guarantee
        return {
            "id": point.id,
            "code": self.code,
            "config": settings.plain(point.config),
            "asked": settings.plain(point.asked),
            "derived": [key for key, value in vars(point.asked).items() if value is None],
            "inputs": input_hashes([point]),
            "sources": point.sources,
            "guarantee": guarantee and as_json(guarantee),
            **_environment(),
        }


def check_outputs(experiment: Experiment, outputs: object) -> None:
    """Refuse a batch's outputs unless metrics have one number a trial, and arrays more."""
    if not isinstance(outputs, Mapping):
        raise TypeError(f"a trial must return a dict, got {type(outputs).__name__}")
    for name, values in outputs.items():
        if name in experiment.metrics and values.ndim != 1:
            raise TypeError(f"metric {name} must be a scalar, got shape {values.shape[1:]}")
        if name not in experiment.metrics and values.ndim == 1:
            raise unknown("metric", name, experiment.metrics)
        if values.dtype.kind in "OUSc":
            raise TypeError(f"{name} must hold real numbers, got {values.dtype}")


def input_hashes(points: Iterable[Point]) -> dict[str, str]:
    """Return each input's hash under its path, both as typed and in full.

    The next command may name the file either way.
    """
    files = {(getattr(p.config, key), digest) for p in points for key, digest in p.inputs.items()}
    return {
        str(name): digest
        for path, digest in files
        for name in (path, Path(path).expanduser().resolve())
    }


@functools.cache
def _environment() -> dict[str, Any]:
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {
        "versions": {"python": platform.python_version(), "dpjax": version()} | versions,
        "device": jax.local_devices()[0].device_kind,
    }
