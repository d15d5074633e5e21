"""A stored sweep, read one point at a time: means, intervals and slopes."""

import dataclasses
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.special

from dpjax.errors import InputError
from dpjax.sweep.define.options import PREFIX, is_option
from dpjax.sweep.define.spec import read_spec
from dpjax.sweep.store.folder import Store

log = logging.getLogger("dpjax")

AUTO = "derived"  # stands for a key's value where the user gave none
_PLAIN = ("int", "float", "bool")
_BLOCKS = 256
_RESAMPLES = 1000
_DTYPES = {"int": "Int64", "float": "float64"}


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval; NaN where the points cannot give one."""

    value: float
    low: float
    high: float


class Results:
    """A sweep's points and their trials.

    Attributes:
        points: One row for each point, indexed by its id: its keys, `options.NAME` for its
            method's options, `epsilon_certified`, `guarantee`, `trials`, and for each metric its
            mean, `METRIC_low` and `METRIC_high`.
    """

    def __init__(self, store: Store, only: Sequence[str] | None = None) -> None:
        manifest = store.manifest()
        if manifest is None:
            raise InputError(f"{store.out} is not a sweep's folder: it has no sweep.json")
        self.store, self.manifest = store, manifest
        self.spec = read_spec(manifest["spec"], str(store.out))
        self.keys: dict[str, str] = dict(manifest["keys"])
        self.method_key: str | None = manifest.get("method_key")  # if it compares a family's
        self.metrics: list[str] = manifest["metrics"]
        self.environments: list[dict[str, str]] = []
        self.not_finite, self.has_inputs = 0, bool(manifest["inputs"])
        self._blocks: dict[str, np.ndarray] = {}  # each (metric, sum or count, block)
        records, asked = {}, {}
        for point in store.ids() if only is None else only:
            if (stored := store.read(point)) is None:
                log.warning("%s.parquet is damaged or a copy, and is left out", point)
                continue
            rows, header = stored
            self.has_inputs |= bool(header["inputs"])
            config = self._with_options(header["config"])
            records[point] = config | _promise(header) | self._aggregate(point, rows)
            asked[point] = config | {key: AUTO for key in header["derived"] if key in config}
            if (
                environment := header["versions"] | {"device": header["device"]}
            ) not in self.environments:
                self.environments.append(environment)
        if not records:
            raise InputError(f"{store.out} has no finished points yet")
        names = sorted({key for config in asked.values() for key in config} - self.keys.keys())
        self.keys |= {name: _kind([c[name] for c in asked.values() if name in c]) for name in names}
        for name in names:
            for config in (*records.values(), *asked.values()):
                value = config.get(name)
                config[name] = str(value) if name in config and self.keys[name] == "str" else value
        dtypes = {key: _DTYPES[kind] for key, kind in self.keys.items() if kind in _DTYPES}
        points = pd.DataFrame(list(records.values()), list(records), dtype=object)
        points = points[[*self.keys, *(name for name in points if name not in self.keys)]]
        points = points.astype(dtypes | {"epsilon_certified": float}).infer_objects()
        self.asked = pd.DataFrame(list(asked.values()), list(asked), dtype=object)
        self.search = store.found()
        self.tuned: list[str] = self.search["tuned"] if self.search else []
        swept = [k for k in self.keys if self.asked[k].nunique() > 1 and k not in self.tuned]
        self.axes = sorted(swept, key=lambda key: (key != "method", key != self.method_key))
        self.points = points.sort_values(self.axes) if self.axes else points

    @property
    def variants(self) -> pd.Series:
        """Each point's method, with those of its options that were swept."""
        names = self.points[self.method_key or "method"].astype(str)
        for key in filter(is_option, self.axes):
            values = self.points[key].dropna().astype(str)
            names[values.index] += f", {key.removeprefix(PREFIX)}=" + values
        return names

    def rows(self, point: str | None = None) -> pd.DataFrame:
        """One row for each trial of the point with this id, or of every point."""
        stored = list(map(self.store.read, self.points.index if point is None else [point]))
        if not all(stored):
            raise InputError(f"{self.store.out} no longer has these points; load it again")
        options = self.points.filter(like=PREFIX)
        frames = [
            rows.to_pandas(ignore_metadata=True).assign(**options.loc[h["id"]])
            for rows, h in filter(None, stored)
        ]
        return pd.concat(frames, ignore_index=True)

    def arrays(self, point: str) -> dict[str, np.ndarray]:
        """The arrays that a point's trials returned, with the trial as the first axis."""
        return self.store.arrays(point, int(self.points.loc[point, "trials"]))

    def slope(self, points: Sequence[str], x: str, y: str) -> Estimate:
        """The least-squares slope of ln(mean y) on ln x over the points with these ids.

        Points share their trials' data, so the interval resamples whole trials across them.
        """
        pairs = self.points.loc[list(points), [x, y]].to_numpy(float)
        if not (pairs > 0).all() or len(set(pairs[:, 0])) < 2:
            return Estimate(np.nan, np.nan, np.nan)
        log_x = np.log(pairs[:, 0])
        contrast = (log_x - log_x.mean()) / np.sum((log_x - log_x.mean()) ** 2)
        return self.measure(points, y, lambda means: contrast @ np.log(means))

    def measure(self, points: Sequence[str], y: str, statistic: Callable[[Any], Any]) -> Estimate:
        """Any function of these points' means of y, with an interval from resampling the trials.

        The function gets an array with the points along its first axis, and reduces that axis.
        """
        sums, counts = np.zeros((2, len(points), _BLOCKS))
        for i, point in enumerate(points):
            own = self._blocks[point][self.metrics.index(y)]
            sums[i, : own.shape[1]], counts[i, : own.shape[1]] = own
        used = int(np.count_nonzero(counts.sum(0)))
        # The Bayesian bootstrap: no weight is zero, so points with fewer trials keep a mean.
        weights = np.random.default_rng(0).exponential(size=(_BLOCKS, _RESAMPLES))
        with np.errstate(invalid="ignore", divide="ignore"):
            value = float(statistic(sums.sum(1) / counts.sum(1)))
            if counts.sum(1).min() < 2:
                return Estimate(value, np.nan, np.nan)
            spread = np.std(statistic((sums @ weights) / (counts @ weights)))
        half = float(
            scipy.special.stdtrit(used - 1, 0.975) * spread * np.sqrt((used + 1) / (used - 1))
        )
        return Estimate(value, value - half, value + half)

    def _with_options(self, config: dict[str, Any]) -> dict[str, Any]:
        own = json.loads(config.pop("options") or "{}") if self.method_key else {}
        return config | {PREFIX + name: value for name, value in own.items()}

    def _aggregate(self, point: str, rows: Any) -> dict[str, Any]:
        record: dict[str, Any] = {"trials": rows.num_rows}
        blocks, size = [], min(rows.num_rows, _BLOCKS)
        for metric in self.metrics:
            present = rows[metric].is_valid().to_numpy()
            values = rows[metric].to_numpy()[present]
            self.not_finite += int(np.sum(~np.isfinite(values)))
            # Trials are independent, so sums over fixed blocks of them resample as well as they do.
            block = np.flatnonzero(present) % _BLOCKS
            blocks.append([np.bincount(block, each, size) for each in (values, None)])
            mean, half = mean_and_half_width(values)
            record |= {metric: mean, f"{metric}_low": mean - half, f"{metric}_high": mean + half}
        self._blocks[point] = np.array(blocks)
        return record


def _kind(values: list[Any]) -> str:
    kinds = {type(value).__name__ for value in values}
    return (
        "float" if kinds == {"int", "float"} else next((k for k in _PLAIN if kinds == {k}), "str")
    )


def _promise(header: dict[str, Any]) -> dict[str, Any]:
    guarantee = header["guarantee"]
    return {
        "epsilon_certified": guarantee["epsilon"] if guarantee else np.nan,
        "guarantee": f"per {guarantee['unit']}" if guarantee else "not private",
    }


def mean_and_half_width(values: np.ndarray) -> tuple[float, float]:
    """Student's 95% interval. A NaN among the trials shows in the mean."""
    n = len(values)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = float(values.mean()) if n else np.nan
        if n < 2:
            return mean, np.nan
        return mean, float(scipy.special.stdtrit(n - 1, 0.975) * values.std(ddof=1) / np.sqrt(n))
