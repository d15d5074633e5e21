"""Recalling MNIST digits from corrupted codes.

A memory is the first D principal components of an image's VAE code. The VAE and the components are
fitted on 4,000 images that are treated as public; the bank comes from the other 1,000.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.tree_util import Partial
from matplotlib.figure import Figure

from dpjax import memory, privacy, sweep
from dpjax.errors import InputError, count, positive
from dpjax.experiments.common import load_mnist, with_baselines
from dpjax.experiments.memory import common
from dpjax.memory.problem import budget_of
from dpjax.privacy import Mechanism, seeded_key
from dpjax.sweep.charts import privacy_caveat
from dpjax.sweep.style import SCREEN, describe, label, method_label, method_looks

_BANK, _LATENT, _SHOWN = 1000, 10, 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.Config):
    N: int = 1000
    D: int = 2
    M: int = 256  # queries
    corruption: float = 3.0
    fresh_queries: bool = False
    epochs: int = 230  # as many updates as the paper's 15 epochs on all of MNIST


@functools.cache
def codec(epochs: int) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """Return the bank's ten components, and a function from the first few to images."""
    from dpjax.experiments.memory.vae import trained_vae  # Flax is slow to import

    images = load_mnist()[0]
    order = np.random.default_rng(0).permutation(len(images))
    bank, public = images[order[:_BANK]], images[order[_BANK:]]
    model = trained_vae(public, epochs)
    codes = np.asarray(model.encode(public)[0])
    mean = codes.mean(0)
    basis = np.linalg.svd(codes - mean, full_matrices=False)[2]

    def decode(memories: np.ndarray) -> np.ndarray:
        logits = model.decode(mean + memories @ basis[: memories.shape[-1]])
        return np.asarray(jax.nn.sigmoid(logits)).reshape(-1, 28, 28)

    return (np.asarray(model.encode(bank)[0]) - mean) @ basis.T, decode


def wiener(problem: memory.Problem, *, corruption: float, bound: float = 3.0) -> Mechanism:
    """Shrink each query towards the bank's noisy mean, as far as its noisy variance calls for.

    That is the best linear estimate for a round bank. One release serves any number of queries.

    Args:
        problem: Its radius and steps are not used.
        corruption: The standard deviation of the noise in a query.
        bound: Memories are clipped to a norm of bound·√D. A VAE's prior has a deviation of 1.
    """
    std, guarantee = privacy.calibrate(2.0, *budget_of(problem)[:2], unit=problem.unit)
    radius = positive("bound", bound) * math.sqrt(problem.D)
    return Mechanism(Partial(_shrink, radius, corruption, std), guarantee)


def _shrink(
    radius: float, corruption: float, std: float, key: jax.Array, data: common.Drawn
) -> memory.Retrieval:
    """Release the sums of the memories and of their squared norms, and shrink the queries."""
    (bank, queries), (N, D) = data, data[0].shape
    unit = privacy.clip_norm(bank / radius, 1.0)
    terms = unit / math.sqrt(2), jnp.sum(unit**2, 1) / math.sqrt(2)
    sums = privacy.noisy_sum(key, terms, bound=1.0, std=std)
    mean, square = (total * math.sqrt(2) / N for total in sums)
    variance = jnp.maximum(square - mean @ mean, 1e-6) * radius**2 / D
    answers = radius * mean + variance / (variance + corruption**2) * (queries - radius * mean)
    return memory.Retrieval(jnp.stack([queries, answers], axis=1), jnp.zeros(()))


_FAMILY = with_baselines(common.FAMILY, wiener)


def prepare(config: Config) -> sweep.Setup:
    """Check the sizes against MNIST's, and set up the method."""
    if config.N > _BANK or config.D > _LATENT:
        raise InputError(f"MNIST needs N ≤ {_BANK} and D ≤ {_LATENT}")
    count("epochs", config.epochs)
    common.check_corruption(config.corruption)
    return common.setup(config, config.N, config.D, config.M, default_r=2, family=_FAMILY)


def load(config: Config) -> np.ndarray:
    """Return the first N memories, with D components each."""
    return codec(config.epochs)[0][: config.N, : config.D]


def data(key: jax.Array, config: Config, bank: jax.Array) -> common.Recall:
    """Draw the corrupted queries: the same in every trial, unless `fresh_queries` is set."""
    key = key if config.fresh_queries else seeded_key(config.seed)
    return common.corrupt(key, bank, config.M, config.corruption)


def trial(key: jax.Array, drawn: common.Recall, args: common.Args) -> dict[str, jax.Array]:
    """Return the errors, and the first few sources, queries and answers."""
    answers, metrics = common.recall(key, drawn, args)
    assert drawn.sources is not None
    return metrics | {"shown": jnp.stack([drawn.sources, drawn.queries, answers])[:, :_SHOWN]}


# The report adds each method at its best β, and decoded digits.


def summary(results: sweep.Results) -> dict[str, object]:
    """Return each method at its best β, decoded digits, and errors over the whole grid."""
    points = results.points.assign(method=results.variants)
    others = [key for key in results.axes if key not in ("method", "beta", "r", "gamma")]
    others = [key for key in others if not key.startswith("options.")]
    best = points.loc[points.groupby(["method", *others]).mse.idxmin()]
    columns = ["method", "guarantee", *others, "beta", "mse", "mse_low", "mse_high"]
    items: dict[str, object] = {}
    if swept := [str(key) for key in ("T", "epsilon", "D") if key in others]:
        items["mse at each method's best beta"] = _best_figure(best, swept, others)
    items["Decoded digits"] = _digits(results, points)
    items["Each method at its best beta"] = best[columns].reset_index(drop=True)
    # The paper holds its methods against one that adds noise and has no guarantee.
    certified = (
        points[~points.method.isin(results.spec.baselines)]
        .groupby("method")
        .epsilon_certified.count()
    )
    for reference in certified.index[certified == 0][-1:]:
        items["Error against the clean path, over the whole grid"] = _against(
            reference, points, others
        )
    return items


def _best_figure(best: pd.DataFrame, swept: list[str], others: list[str]) -> Figure:
    """Draw the error at each method's best β, against each swept key."""
    figure = Figure(figsize=(4.2 * len(swept) + 2, 3.8), layout="constrained")
    looks = method_looks((method, method, False) for method in best.method)
    for axes, x in zip(figure.subplots(1, len(swept), squeeze=False)[0], swept, strict=True):
        fixed = {key: best[key].max() if key == "epsilon" else best[key].min() for key in others}
        del fixed[x]
        shown = best[(best[list(fixed)] == pd.Series(fixed, dtype=object)).all(axis=1)]
        for method, line in shown.sort_values(x).groupby("method"):
            half = line.mse_high - line.mse
            axes.errorbar(line[x], line.mse, half, label=_name(line), **looks[method])
        title = describe(fixed, SCREEN)
        axes.set(
            xlabel=label(x),
            ylabel="MSE",
            title=title,
            xticks=best[x].dropna().unique(),
            yscale="log",
        )
        axes.grid(alpha=0.25, which="both")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", fontsize=8)
    return figure


def _digits(results: sweep.Results, points: pd.DataFrame) -> Figure:
    """Draw decoded answers at the best β, and at a radius near the corruption.

    The best β tends to return the bank's mean, so it would show little alone.
    """
    same = ["N", "D", "M", "corruption", "fresh_queries", "epochs", "seed"]
    points = points[(points[same] == points[same].iloc[-1]).all(axis=1)]  # one bank and queries
    misfit = (points.r - points.corruption).abs()
    choices = {
        "at the best β": points,
        "at r nearest the corruption": points[misfit == misfit.min()],
    }
    decode = codec(int(points.epochs.iloc[0]))[1]
    figure = Figure(figsize=(13, 0.5 * points.method.nunique() + 1.4), layout="constrained")
    for axes, (title, chosen) in zip(figure.subplots(1, 2), choices.items(), strict=True):
        best = chosen.loc[chosen.groupby("method").mse.idxmin()]
        sources, queries, _ = results.arrays(best.index[0])["shown"][0]
        rows = {f"memory, D={best.D.iloc[0]}": sources, "corrupted query": queries}
        for point, row in best.iterrows():
            if np.array_equal(answers := results.arrays(point)["shown"][0, 2], queries):
                continue  # it is shown already
            name = f"{_name(best.loc[[point]])}\nβ={row.beta:.3g}, T={row['T']}, ε={row.epsilon:g}"
            rows[name] = answers
        pixels = np.vstack([np.hstack(list(decode(codes))) for codes in rows.values()])
        axes.imshow(pixels, "gray_r", aspect="auto")
        axes.set_yticks(28 * np.arange(len(rows)) + 14, list(rows), fontsize=8)
        axes.set(xticks=[], title=title)
    return figure


def _against(reference: str, points: pd.DataFrame, others: list[str]) -> pd.DataFrame:
    """Tabulate each method's error over the reference's, as a mean and as a median.

    The β with the largest errors rules the mean.
    """
    errors = points.pivot_table("error", ["beta", *others], "method").dropna()
    ratios = errors.div(errors[reference], axis=0)
    columns = {
        "mean error": errors.mean(),
        f"over {reference}'s": errors.mean() / errors[reference].mean(),
    }
    table = pd.DataFrame(columns | {"median ratio at a point": ratios.median()})
    methods = points.groupby("method")
    return table.rename(index={name: f"{name}{_caveat(group)}" for name, group in methods})


def _name(points: pd.DataFrame) -> str:
    """Return what a figure calls the method of these points."""
    return method_label(points.method.iloc[0]) + _caveat(points)


def _caveat(points: pd.DataFrame) -> str:
    """Return a note in brackets if these points do not give the ε that was asked."""
    caveat = privacy_caveat(points)
    return caveat and f" ({caveat})"


experiment = sweep.Experiment(
    config=Config,
    family=_FAMILY,
    prepare=prepare,
    load=load,
    data=data,
    data_keys=("N", "D", "M", "corruption", "fresh_queries", "seed", "epochs"),
    trial=trial,
    metrics=("mse", *common.METRICS),
    summary=summary,
    array_trials=1,
)
