"""A stored sweep's results: its rows, means, intervals and slopes, with a plot and a table."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.special
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from dpjax.errors import InputError, as_path
from dpjax.sweep import paper, tables
from dpjax.sweep.charts import build_chart, custom_plot, matched_reference, nameable
from dpjax.sweep.grid import AUTO, PREFIX, is_option, read_spec
from dpjax.sweep.intervals import Estimate, mean_and_half_width
from dpjax.sweep.plots import draw
from dpjax.sweep.storage import Store
from dpjax.sweep.style import Style

log = logging.getLogger("dpjax")

_Rows = dict[str, dict[str, Any]]  # by point

_PLAIN = ("int", "float", "bool")
_BLOCKS = 256
_RESAMPLES = 1000
_DTYPES = {"int": "Int64", "float": "float64"}
NOT_PRIVATE = "These results are not private: an experiment also reads your files without noise."


class Results:
    """What `run`, `load`, `tune` and `solve` return, and what a summary stage is given.

    Args:
        folder: The sweep's `out`.
        only: The ids of the points to read; by default all.

    Attributes:
        points: One row for each point, indexed by its id: its keys, `options.NAME` for its
            method's options, `epsilon_certified`, `guarantee`, `trials`, and for each metric its
            mean, `METRIC_low` and `METRIC_high`. `rows()` has one for each trial.
    """

    points: pd.DataFrame

    def __init__(self, folder: str | os.PathLike[str], only: Iterable[str] | None = None) -> None:
        self.store = Store(as_path("folder", folder))
        manifest = self.store.manifest()
        if manifest is None and (self.store.out / "search").is_dir():
            raise InputError(f"the search in {folder} is unfinished; the same command resumes it")
        if manifest is None:
            raise InputError(f"{folder} is not a sweep's folder: it has no sweep.json")
        self.manifest = manifest
        self.spec = read_spec(manifest["spec"], str(folder))
        self.keys: dict[str, str] = dict(manifest["keys"])  # each with the name of its type
        self.method_key: str | None = manifest.get("method_key")  # if it compares a family's
        self.metrics: list[str] = manifest["metrics"]
        self.environments: list[dict[str, str]] = []
        self.not_finite, self.has_inputs = 0, bool(manifest["inputs"])
        # For each point, with the axes metric, sum or count, and block of trials.
        self._blocks: dict[str, np.ndarray] = {}

        records, asked = self._read(self.store.ids() if only is None else only)
        self._add_option_keys(records, asked)
        dtypes = {key: _DTYPES[kind] for key, kind in self.keys.items() if kind in _DTYPES}
        points = pd.DataFrame(list(records.values()), list(records), dtype=object)
        points = points[[*self.keys, *(name for name in points if name not in self.keys)]]
        points = points.astype(dtypes | {"epsilon_certified": float}).infer_objects()
        self.asked = pd.DataFrame(list(asked.values()), list(asked), dtype=object)

        self.search = self.store.found()
        self.tuned: list[str] = self.search["tuned"] if self.search else []
        swept = [k for k in self.keys if self.asked[k].nunique() > 1 and k not in self.tuned]
        self.axes = sorted(swept, key=lambda key: (key != "method", key != self.method_key))
        self.points = points.sort_values(self.axes) if self.axes else points

    @property
    def variants(self) -> pd.Series:
        """Return each point's method, with those of its options that were swept."""
        names = self.points[self.method_key or "method"].astype(str)
        for key in filter(is_option, self.axes):
            values = self.points[key].dropna().astype(str)
            names[values.index] += f", {key.removeprefix(PREFIX)}=" + values
        return names

    def rows(self, point: str | None = None) -> pd.DataFrame:
        """Read the trials.

        Args:
            point: An id from the index of `points`; by default all points.

        Returns:
            A row for each trial, with its keys and metrics.
        """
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
        """Read the arrays that a point's trials returned.

        Args:
            point: An id from the index of `points`.

        Returns:
            The arrays by name, with the trial as the first axis.
        """
        return self.store.arrays(point, int(self.points.loc[point, "trials"]))

    def slope(self, points: Sequence[str], x: str, y: str) -> Estimate:
        """Fit the slope of ln(mean y) on ln x by least squares.

        Points share their trials' data, so the interval resamples whole trials across them.

        Args:
            points: Ids from the index of `points`.
            x: A key.
            y: A metric.

        Returns:
            The slope's `value`, and the `low` and `high` ends of its 95% interval.
        """
        pairs = self.points.loc[list(points), [x, y]].to_numpy(float)
        if not (pairs > 0).all() or len(set(pairs[:, 0])) < 2:
            return Estimate(np.nan, np.nan, np.nan)
        log_x = np.log(pairs[:, 0])
        contrast = (log_x - log_x.mean()) / np.sum((log_x - log_x.mean()) ** 2)
        return self.measure(points, y, lambda means: contrast @ np.log(means))

    def measure(
        self, points: Sequence[str], y: str, statistic: Callable[[np.ndarray], ArrayLike]
    ) -> Estimate:
        """Estimate any function of these points' means of y, by resampling the trials.

        Args:
            points: Ids from the index of `points`.
            y: A metric.
            statistic: Gets an array with the points along its first axis, and reduces that axis.

        Returns:
            Its `value`, and the `low` and `high` ends of its 95% interval.
        """
        sums, counts = np.zeros((2, len(points), _BLOCKS))
        for i, point in enumerate(points):
            own = self._blocks[point][self.metrics.index(y)]
            sums[i, : own.shape[1]], counts[i, : own.shape[1]] = own
        used = int(np.count_nonzero(counts.sum(0)))
        # The Bayesian bootstrap: no weight is zero, so points with fewer trials keep a mean.
        weights = np.random.default_rng(0).exponential(size=(_BLOCKS, _RESAMPLES))
        with np.errstate(invalid="ignore", divide="ignore"):
            value = float(np.asarray(statistic(sums.sum(1) / counts.sum(1))))
            if counts.sum(1).min() < 2:
                return Estimate(value, np.nan, np.nan)
            spread = np.std(np.asarray(statistic((sums @ weights) / (counts @ weights))))
        half = float(
            scipy.special.stdtrit(used - 1, 0.975) * spread * np.sqrt((used + 1) / (used - 1))
        )
        return Estimate(value, value - half, value + half)

    @property
    def found(self) -> pd.DataFrame:
        """Return the answers of `tune` or `solve`, a row for each method and setting."""
        if self.search is None:
            raise InputError(f"{self.store.out} holds a sweep, and no answers of tune or solve")
        rows = [a["row"] for a in self.search["answers"] if a["point"] in self.points.index]
        return pd.DataFrame(rows)

    def plot(
        self,
        x: str | None = None,
        y: str | None = None,
        by: str | None = None,
        *,
        style: str = "screen",
        width: str | None = None,
        names: Mapping[str, str] | None = None,
        save: paper.Target | None = None,
    ) -> Figure:
        """Draw a metric's means against a key, with 95% intervals.

        Args:
            x: A key; by default that of the report's first plot.
            y: A metric.
            by: The key that tells the lines apart. Other swept keys get panels.
            style: "screen" or "paper".
            width: In the paper style, "column" or "page". By default one panel takes a column.
            names: What to call methods, keys or metrics, as in `{"mine:fit": "Ours"}`.
            save: A .pdf, .png, .svg or .eps file. The plot's data go beside it, as .csv.

        Returns:
            A matplotlib figure.
        """
        chosen = Style(style, width, names or {})
        chosen.check_names(nameable(self))
        chart = build_chart(self, custom_plot(self, x, y, by))
        if not chart.lines:
            raise InputError(f"no point has a finite {chart.plot.x} and {chart.plot.y} to draw")
        if chart.left_out:
            log.warning("%d points are zero, infinite or NaN here, and not drawn", chart.left_out)
        figure = draw(chart, matched_reference(self), chosen)
        if save is not None:
            paper.save_plot(figure, save, chart)
        return figure

    def table(
        self,
        x: str | None = None,
        y: str | None = None,
        *,
        width: str | None = None,
        names: Mapping[str, str] | None = None,
        save: paper.Target | None = None,
    ) -> pd.DataFrame:
        """Tabulate a metric as mean ± half its 95% interval. `points` has the plain numbers.

        Args:
            x: The key whose values are the columns; by default that of the report's first plot.
            y: A metric.
            width: "column" or "page". By default it takes a column if it fits.
            names: What to call methods, keys or metrics, as in `{"mine:fit": "Ours"}`.
            save: A .tex file, for a booktabs `tabular`, or a .csv file.

        Returns:
            The table, as text.
        """
        style = Style("paper", width, names or {})
        style.check_names(nameable(self))
        table = paper.means_table(self, custom_plot(self, x, y, None), style)
        if save is not None:
            paper.save_table(table, save, width)
        return table.frame

    def _read(self, points: Iterable[str]) -> tuple[_Rows, _Rows]:
        """Return each point's row of `points`, and its settings as they were asked."""
        records, asked = {}, {}
        for point in points:
            if (stored := self.store.read(point)) is None:
                log.warning("%s.parquet is damaged or a copy, and is left out", point)
                continue
            rows, header = stored
            self.has_inputs |= bool(header["inputs"])
            config = self._with_options(header["config"])
            records[point] = config | _guarantee_columns(header) | self._aggregate(point, rows)
            asked[point] = config | {key: AUTO for key in header["derived"] if key in config}
            environment = header["versions"] | {"device": header["device"]}
            if environment not in self.environments:
                self.environments.append(environment)
        if not records:
            raise InputError(f"{self.store.out} has no finished points yet")
        return records, asked

    def _add_option_keys(self, records: _Rows, asked: _Rows) -> None:
        """Make a key of each method's options, which is None at the points that lack it."""
        names = sorted({key for config in asked.values() for key in config} - self.keys.keys())
        for name in names:
            self.keys[name] = _kind([config[name] for config in asked.values() if name in config])
            for config in (*records.values(), *asked.values()):
                value = config.get(name)
                config[name] = str(value) if name in config and self.keys[name] == "str" else value

    def _with_options(self, config: dict[str, Any]) -> dict[str, Any]:
        own = json.loads(config.pop("options") or "{}") if self.method_key else {}
        return config | {PREFIX + name: value for name, value in own.items()}

    def _aggregate(self, point: str, rows: pa.Table) -> dict[str, Any]:
        """Return a point's means and intervals, and keep the sums that `measure` resamples."""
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

    def _notes(self) -> list[str]:
        head = f"{self.manifest['experiment']}: {len(self.points)} points in {self.store.out}."
        return [
            head,
            *(self.search["notes"] if self.search else []),
            *([NOT_PRIVATE] if self.has_inputs else []),
        ]

    def _shown(self) -> pd.DataFrame:
        return self.found if self.search else tables.varying(self, derived=False)

    def __repr__(self) -> str:
        return "\n".join([*self._notes(), tables.aligned(self._shown(), tables.MOST_SHOWN)])

    def _repr_html_(self) -> str:
        return tables.for_notebook(self._shown(), self._notes())


def _kind(values: list[object]) -> str:
    """Return the name of the type of an option's column."""
    kinds = {type(value).__name__ for value in values}
    if kinds == {"int", "float"}:
        return "float"
    return next((kind for kind in _PLAIN if kinds == {kind}), "str")


def _guarantee_columns(header: dict[str, Any]) -> dict[str, Any]:
    guarantee = header["guarantee"]
    return {
        "epsilon_certified": guarantee["epsilon"] if guarantee else np.nan,
        "guarantee": f"per {guarantee['unit']}" if guarantee else "not private",
    }
