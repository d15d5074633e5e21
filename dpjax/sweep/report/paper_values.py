"""A paper's values, matched to the points that ran at the paper's settings."""

import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING

import pandas as pd

from dpjax.sweep.define.spec import AUTO

if TYPE_CHECKING:
    from dpjax.sweep.report.results import Results


def matched_reference(results: "Results") -> pd.DataFrame:
    """Return a row for each paper value that has a point: `point`, `metric` and `paper`.

    A key that the paper's entry does not name must be at the experiment's default.
    """
    usual = {k: AUTO if v is None else v for k, v in results.manifest["defaults"].items()}
    del usual["seed"]
    found, points = [], results.points

    @functools.cache
    def having(key: str, value: Hashable, named: bool) -> set[str]:
        column = (points if named else results.asked)[key]
        return set(column.index[(column == value).fillna(False)])

    for entry in results.spec.reference:
        wanted = usual | entry
        sets = (having(key, wanted[key], key in entry) for key in results.keys if key in wanted)
        match = points.index[points.index.isin(set(points.index).intersection(*sets))]
        metrics = [metric for metric in results.metrics if metric in entry]
        found += [(point, name, entry[name]) for point in match for name in metrics]
    return pd.DataFrame(found, columns=["point", "metric", "paper"])


def beside_paper(results: "Results", reference: pd.DataFrame) -> pd.DataFrame:
    """Tabulate the paper's values beside ours."""
    named = [key for key in results.keys if any(key in entry for entry in results.spec.reference)]
    records = []
    for point, metric, paper in reference.itertuples(index=False):
        row = results.points.loc[point]
        records.append(
            {key: row[key] for key in dict.fromkeys([*results.axes, *named])}
            | {"guarantee": row["guarantee"], "metric": metric, "paper": paper, "ours": row[metric]}
            | {"low": row[f"{metric}_low"], "high": row[f"{metric}_high"]}
            | {"ours / paper": row[metric] / paper if paper else float("nan")}
        )
    return pd.DataFrame(records)
