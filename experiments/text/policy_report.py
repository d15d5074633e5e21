"""The readers that a training sweep compares, and its summary: scores, ablation and curves."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dpjax import sweep


class Regime(NamedTuple):
    """How one of the compared readers is made."""

    title: str
    remembers: bool = True
    trains: bool = True
    on_noise: bool = False
    shuffled: bool = False


REGIMES = {  # each adds to the one before, but for the last, which is the control
    "chunks": Regime("chunks alone", remembers=False, trains=False),
    "untrained": Regime("untrained memory", trains=False),
    "clean": Regime("trained on clean text"),
    "noisy": Regime("trained on noisy text", on_noise=True),
    "shuffled": Regime("shuffled rewards", on_noise=True, shuffled=True),
}
_COLUMNS = {
    "sub_em_unrestored": "SubEM unrestored",
    "sub_em": "SubEM",
    "em": "EM",
    "sub_em_long": "SubEM at 8 L",
}


def summary(results: sweep.Results) -> dict[str, object]:
    """Return the scores, what each step adds, the learning curves and the policies' folders."""
    points = results.points.sort_values(
        "method", key=lambda methods: methods.map(list(REGIMES).index), kind="stable"
    )
    others = [key for key in results.axes if key not in ("method", "lam", "T")]
    others += ["T"] if points["T"].nunique() > 1 else []
    labels = {point: _label(row, others) for point, row in points.iterrows()}
    scores = pd.DataFrame(
        {"reader": label} | {title: _interval(results, [point], y) for y, title in _COLUMNS.items()}
        for point, label in labels.items()
    )
    made: dict[str, object] = {"Held-out scores": scores}
    if len(steps := _steps(results, points, others)):
        made["What each step adds to SubEM"] = steps
    if len(points) > 1:
        made["Ablation"] = _bars(points, labels)
    trained = {point: labels[point] for point in points.index[points["T"].notna()]}
    if trained:
        made["Learning curves"] = _curves(results, trained)
        made["Policies"] = pd.DataFrame(
            {"reader": label, "folder": f"work/{point}/TRIAL/policy"}
            for point, label in trained.items()
        )
    return made


def _label(row: pd.Series, keys: list[str]) -> str:
    """Return a reader's name, with the keys that tell it from others."""
    regime = REGIMES[row["method"]]
    lam = [f"λ={row['lam']:g}"] if regime.on_noise else []
    return ", ".join([regime.title, *lam, *(f"{key}={row[key]}" for key in keys)])


def _interval(results: sweep.Results, points: list[str], y: str, other: str | None = None) -> str:
    """Format a mean, or the last point's paired gain over the first, with its interval."""
    from scipy import stats

    values = results.rows(points[-1])[y]
    if len(points) > 1:
        values = values - results.rows(points[0])[other or y]
    if (values := values.dropna()).empty:
        return ""
    half = stats.sem(values) * stats.t.ppf(0.975, len(values) - 1) if len(values) > 1 else None
    sign = "+" if len(points) > 1 else ""
    return f"{values.mean():{sign}.3f}" + ("" if half is None else f" ± {half:.3f}")


def _steps(results: sweep.Results, points: pd.DataFrame, others: list[str]) -> pd.DataFrame:
    """Tabulate each reader's gain over the one before it and its control, then restoration's."""
    rows = []
    groups = points.groupby(others, dropna=False) if others else [((), points)]
    for _, group in groups:
        shuffled = np.array([REGIMES[method].shuffled for method in group["method"]])
        chain, controls = group[~shuffled], group.index[shuffled]
        links = [*itertools.pairwise(chain.index)]
        links += [(c, real) for c in controls for real in chain.index if _matches(group, c, real)]
        for before, after in links:
            names = [_label(group.loc[point], others) for point in (before, after)]
            rows.append(
                {"from": names[0], "to": names[1]}
                | {"unrestored": _interval(results, [before, after], "sub_em_unrestored")}
                | {"restored": _interval(results, [before, after], "sub_em")}
            )
        for last in chain.index[-1:]:
            gain = _interval(results, [last, last], "sub_em", "sub_em_unrestored")
            name = _label(chain.loc[last], others)
            rows.append(
                {"from": name, "to": "with restoration", "unrestored": "", "restored": gain}
            )
    return pd.DataFrame(rows)


def _matches(points: pd.DataFrame, control: str, point: str) -> bool:
    """Return whether the control was trained with the same noise and λ as the point."""
    return (
        REGIMES[points.at[point, "method"]].on_noise
        and points.at[point, "lam"] == points.at[control, "lam"]
    )


def _bars(points: pd.DataFrame, labels: dict[str, str]) -> Figure:
    """Draw each reader's SubEM, with and without restoration."""
    figure = Figure(figsize=(7, 1.2 + 0.5 * len(points)), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(points))
    for shift, y, name in ((-0.2, "sub_em_unrestored", "unrestored"), (0.2, "sub_em", "restored")):
        half = (points[f"{y}_high"] - points[y]).fillna(0)
        axes.barh(places + shift, points[y], 0.4, xerr=half, label=name)
    axes.set_yticks(places, labels.values(), parse_math=False)
    axes.set(xlim=(0, 1), xlabel="SubEM on held-out noisy examples, with 95% intervals")
    axes.invert_yaxis()
    axes.legend()
    return figure


def _curves(results: sweep.Results, labels: dict[str, str]) -> Figure:
    """Draw the two rewards against the training step."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    panels = dict(zip(("correct", "consistency"), figure.subplots(1, 2), strict=True))
    for point, label in labels.items():
        curves = results.arrays(point)
        for name, axes in panels.items():
            mean = pd.Series(curves[name].mean(0))
            smooth = mean.rolling(max(len(mean) // 20, 1), 1, center=True).mean()
            marker = "o" if len(mean) < 20 else None
            axes.plot(mean.index + 1, smooth, marker=marker, label=label.replace("$", r"\$"))
            axes.set(xlabel="step", ylabel=f"{name}, on the training rollouts")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
