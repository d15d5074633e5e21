"""Associative memory on synthetic banks: rates, mode switches, the limit law and stores."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
import scipy.stats

from dpjax import memory, sweep
from dpjax.errors import InputError, count, positive
from dpjax.experiments.common import Kernel, seeded, with_baselines
from dpjax.experiments.memory import common
from dpjax.memory import brace, walk
from dpjax.memory.limit_law import regions
from dpjax.memory.problem import Retrieval
from dpjax.privacy import Mechanism
from dpjax.privacy.secure_keys import numpy_generator


def three_modes(key: jax.Array, N: int, M: int) -> tuple[jax.Array, jax.Array]:
    """Draw a bank with narrow modes at ±(1, 0) and a wide one between, and M queries."""
    mode_key, bank_key, query_key = jax.random.split(key, 3)
    side = jax.random.choice(mode_key, jnp.array([-1, 0, 1]), (N, 1), p=jnp.array([0.4, 0.2, 0.4]))
    spread = jnp.where(side == 0, 0.6, 0.25) * jax.random.normal(bank_key, (N, 2))
    return side * jnp.array([1.0, 0.0]) + spread, 0.3 * jax.random.normal(query_key, (M, 2))


def chain(N: int, D: int, T: int) -> np.ndarray | None:
    """Return the worst-case bank for r=1 and a query at 0, or None if N is too small for T.

    Its first memory decides which way the path runs, and the rest is symmetric. Each site lies at
    the edge of the next gate and outweighs all before it, so the path moves about r/2 a step.
    """
    if N < 2 ** (T + 1) - 3:
        return None
    side, state = [0.9], 0.9
    for site in range(1, T):
        side += [state + 0.99] * 2**site
        state = float(np.mean([x for x in side if abs(x - state) <= 1]))
    bank = np.zeros((N, D), np.float32)
    bank[:, 0] = 10 * T  # out of reach
    bank[: 2 * len(side) - 1, 0] = [*side, *(-x for x in side[1:])]
    return bank


def normal_path(query: np.ndarray, r: float, T: int) -> np.ndarray:
    """Return z_1 to z_T for an endless bank of standard normals.

    Φ(y) = y·(1 − F_{D+2}/F_D), where F_k is the non-central χ² distribution function at r², with k
    degrees of freedom.
    """
    path, D = [query], len(query)
    for _ in range(T):
        wider, mass = scipy.stats.ncx2.cdf(r**2, [D + 2, D], path[-1] @ path[-1])
        path.append(path[-1] * (1 - wider / mass))
    return np.array(path[1:])


# Error against the clean trajectory, on a normal bank and on the worst-case chain.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RatesConfig(common.Config):
    N: int = 1024
    D: int = 2
    M: int = 32  # queries


def prepare_rates(config: RatesConfig) -> sweep.Setup:
    """Set up the method, with the chain if N allows one."""
    setup = common.setup(config, config.N, config.D, config.M, default_r=1)
    return dataclasses.replace(setup, args=(setup.args, chain(config.N, config.D, config.T)))


def rates_data(key: jax.Array, config: RatesConfig) -> tuple[jax.Array, jax.Array]:
    """Draw a standard normal bank and queries."""
    bank_key, query_key = jax.random.split(key)
    bank = jax.random.normal(bank_key, (config.N, config.D))
    return bank, jax.random.normal(query_key, (config.M, config.D))


def rates_trial(
    key: jax.Array, drawn: common.Drawn, setting: tuple[common.Args, jax.Array | None]
) -> dict[str, jax.Array]:
    """Return the metrics on the normal bank, and the error on the chain."""
    args, worst = setting
    key, worst_key = jax.random.split(key)
    metrics = common.measure(key, drawn, args)[1]
    if worst is not None:
        on_chain = (worst * args.plan.r, jnp.zeros_like(drawn[1]))
        metrics["chain_error"] = common.measure(worst_key, on_chain, args)[1]["error"]
    return metrics


rates = sweep.Experiment(
    config=RatesConfig,
    family=common.FAMILY,
    prepare=prepare_rates,
    data=rates_data,
    data_keys=("N", "D", "M"),
    trial=rates_trial,
    metrics=(*common.METRICS, "chain_error"),
)


# Three modes, where a little noise can send a query to the wrong one.

_KEPT = 4000  # trials whose banks and paths are stored


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModeSwitchConfig(common.Config):
    N: int = 256


def prepare_mode_switch(config: ModeSwitchConfig) -> sweep.Setup:
    """Set up the method for one query in the plane."""
    return common.setup(config, config.N, 2, 1, default_r=0.8)


def mode_switch_data(key: jax.Array, config: ModeSwitchConfig) -> tuple[jax.Array, jax.Array]:
    """Draw a three-mode bank and one query."""
    return three_modes(key, config.N, 1)


def mode_switch_trial(
    key: jax.Array, drawn: common.Drawn, args: common.Args
) -> dict[str, jax.Array]:
    """Return the metrics, whether the path switched modes, and what to draw."""
    paths, metrics = common.measure(key, drawn, args)
    clean = common.clean_path(args.plan, key, drawn)
    switched = jnp.linalg.norm(paths[0, -1] - clean[0, -1]) > 1  # half the way between the modes
    return metrics | {"switched": switched, "bank": drawn[0], "path": paths[0], "clean": clean[0]}


def mode_switch_summary(results: sweep.Results) -> dict[str, object]:
    """Draw each method's path on the instance that suits BRACE best, and the first."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Circle

    from dpjax.sweep.charts import privacy_caveat
    from dpjax.sweep.style import method_label

    points = results.points.assign(method=results.variants)
    others = [key for key in results.axes if key != "method" and not key.startswith("options.")]
    for key in others:
        values = results.asked.loc[points.index, key]
        points = points[values == values.iloc[0]]
    kept = min(_KEPT, points.trials.min())
    errors = {row.method: results.rows(i).error.to_numpy()[:kept] for i, row in points.iterrows()}
    # The experiment's own grid opens with the paper's baseline, and then its method.
    baseline, subject = [*np.ravel(results.spec.grid.get("method", [])), None, None][:2]
    first = next(iter(errors.values()))
    chosen = int(np.argmax(errors.get(baseline, first) - errors.get(subject, 0)))
    instances = {f"Chosen: the best for BRACE of {kept}": chosen, "Unchosen: the first": 0}

    figure = Figure(figsize=(3.3 * max(len(points), 2), 6.2), layout="constrained")
    grid = figure.subplots(2, len(points), sharex=True, sharey=True, squeeze=False)
    for column, (point, row) in zip(grid.T, points.iterrows(), strict=True):
        arrays, caveat = results.arrays(point), privacy_caveat(points.loc[[point]])
        name = method_label(row.method) + (caveat and f"\n({caveat})")
        for axes, (title, i) in zip(column, instances.items(), strict=True):
            axes.scatter(*arrays["bank"][i].T, s=5, color="0.75")
            axes.add_patch(Circle(arrays["clean"][i, 0], row.r, fill=False, ls=":", color="0.4"))
            axes.plot(*arrays["clean"][i].T, "k.-", label="clean path")
            axes.plot(*arrays["path"][i].T, ".-", color="#d55e00", label="noisy path")
            axes.plot(*arrays["path"][i, -1], "X", color="#d55e00", ms=9, label="its end")
            axes.plot(*arrays["path"][i, 0], "*", color="#0072b2", ms=11, label="query")
            axes.set_title(f"{name}\nerror {errors[row.method][i]:.3g}", fontsize=10)
            axes.set(aspect="equal", xlim=(-2.2, 2.2), ylim=(-1.7, 1.7), ylabel=title)
            axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    where = ", ".join(f"{key}={row[key]}" for key in others)
    return {f"Trajectories over the bank{where and ' at ' + where}": figure}


mode_switch = sweep.Experiment(
    config=ModeSwitchConfig,
    family=common.FAMILY,
    prepare=prepare_mode_switch,
    data=mode_switch_data,
    data_keys=("N",),
    trial=mode_switch_trial,
    metrics=(*common.METRICS, "switched"),
    summary=mode_switch_summary,
    array_trials=_KEPT,
)


# What the activation threshold τ = r√(κT) changes, on the three-mode bank.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThresholdConfig(common.Config):
    method: str = "brace"
    N: int = 4096
    M: int = 64  # queries


def prepare_threshold(config: ThresholdConfig) -> sweep.Setup:
    """Set up the method for M queries in the plane."""
    return common.setup(config, config.N, 2, config.M, default_r=0.8)


def threshold_data(key: jax.Array, config: ThresholdConfig) -> tuple[jax.Array, jax.Array]:
    """Draw a three-mode bank and M queries."""
    return three_modes(key, config.N, config.M)


def threshold_trial(key: jax.Array, drawn: common.Drawn, args: common.Args) -> dict[str, Any]:
    """Return the error, the time of one release, and what the correction did."""
    # The first call compiles the kernel, so the second is timed.
    paths = jax.block_until_ready(common.paths_of(args.kernel(key, drawn), drawn[1]))
    start = time.perf_counter()
    jax.block_until_ready(args.kernel(key, drawn))
    metrics: dict[str, Any] = {"seconds": time.perf_counter() - start}
    if plan := walk.walk_plan(args.kernel):  # other methods have no correction to look into
        seen = jax.device_get(walk.trace(plan, key, drawn))
        metrics["fired"] = seen.fired.mean()
        metrics["displacement"] = seen.displacement.sum(1).mean()
        metrics["effective_count"] = seen.effective_count.mean()
    clean = common.clean_path(args.plan, key, drawn)
    return metrics | {"error": common.squared_error(paths[:, -1], clean[:, -1])}


threshold = sweep.Experiment(
    config=ThresholdConfig,
    family=common.FAMILY,
    prepare=prepare_threshold,
    data=threshold_data,
    data_keys=("N", "M"),
    trial=threshold_trial,
    metrics=("error", "fired", "displacement", "effective_count", "seconds"),
    jit=False,
)


# √N(Y − z) on a normal bank, whose population path z is known. The effective count is N^growth.


@dataclasses.dataclass(frozen=True, kw_only=True)
class LimitLawConfig(common.Config):
    method: str = "brace"
    N: int = 16384
    D: int = 2
    growth: float = 1.0


def prepare_limit_law(config: LimitLawConfig) -> sweep.Setup:
    """Set up the method with its count capped at N^growth, and find the true path."""
    most = config.N ** min(positive("growth", config.growth), 1)
    setup = common.setup(config, config.N, config.D, 1, default_r=1.5, max_count=most)
    query = np.eye(config.D)[0]
    truth = normal_path(query, setup.derived["r"], config.T)
    return dataclasses.replace(setup, args=(setup.args.kernel, query[None], truth[None]))


def limit_law_data(key: jax.Array, config: LimitLawConfig) -> jax.Array:
    """Draw a standard normal bank."""
    return jax.random.normal(key, (config.N, config.D))


def limit_law_trial(
    key: jax.Array, bank: jax.Array, args: tuple[Kernel, jax.Array, jax.Array]
) -> dict[str, jax.Array]:
    """Return the scaled error and, for BRACE's walk, how it compares with the law."""
    run, query, truth = args
    if (plan := walk.walk_plan(run)) is None:  # the law's covariance is that of BRACE's walk
        answer = common.paths_of(run(key, (bank, query)), query)[:, -1]
        return {"scaled_error": len(bank) * common.squared_error(answer, truth[:, -1])}
    region = regions(plan, key, (bank, query))
    gap, noise, sampling = (region.states - truth).ravel(), region.noise[0], region.sampling[0]
    last = -plan.D  # the last state's first coordinate
    return {
        "scaled_error": plan.N * jnp.mean(gap[last:] ** 2),
        "noise_share": noise[last, last] / (noise + sampling)[last, last],
        "coverage": region.contains(truth)[0],
        "standardised": gap[last]
        / jnp.sqrt(jnp.stack([noise + sampling, sampling, noise])[:, last, last]),
        "distance": region.distance(truth),
    }


def limit_law_summary(results: sweep.Results) -> dict[str, object]:
    """Draw Q-Q plots of the standardised errors, at the largest N."""
    from matplotlib.figure import Figure

    if (lawful := results.points.dropna(subset="coverage")).empty:
        return {}
    largest = lawful[lawful.N.max() == lawful.N]
    points = largest.drop_duplicates("growth").sort_values("growth", ascending=False).head(4)
    figure = Figure(figsize=(3.8 * max(len(points), 1.5), 7), layout="constrained")
    grid = figure.subplots(2, len(points), squeeze=False)
    for (one, joint), (point, row) in zip(grid.T, points.iterrows(), strict=True):
        arrays, shares = results.arrays(point), (np.arange(row.trials) + 0.5) / row.trials
        names = ("sampling and noise", "sampling alone", "noise alone")
        for name, values, size in zip(names, arrays["standardised"].T, (7, 3, 3), strict=True):
            one.plot(scipy.special.ndtri(shares), np.sort(values), ".", ms=size, label=name)
        one.set(title=f"effective count ≍ N^{row.growth:g}", xlabel="normal quantile", ylim=(-5, 5))
        expected = scipy.special.chdtri(row["T"] * row.D, 1 - shares)
        joint.plot(expected, np.sort(arrays["distance"][:, 0]), ".")
        joint.set_xlabel(f"χ²({row['T'] * row.D}) quantile")
        for axes in (one, joint):
            axes.axline((0, 0), slope=1, color="black", linewidth=0.7)
    grid[0, 0].set_ylabel("last state's error, standardised")
    grid[1, 0].set_ylabel("whole path's squared distance")
    grid[0, 0].legend(title="divided by the spread of", fontsize=8, title_fontsize=8)
    return {f"Q-Q plots at N={row.N}": figure}


limit_law = sweep.Experiment(
    config=LimitLawConfig,
    family=common.FAMILY,
    prepare=prepare_limit_law,
    data=limit_law_data,
    data_keys=("N", "D"),
    trial=limit_law_trial,
    metrics=("scaled_error", "noise_share", "coverage"),
    summary=limit_law_summary,
)


# Many queries to a bank of separate modes, all under one guarantee.


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoreConfig(sweep.Config):
    method: str = "store"
    epsilon: float = 1.0
    delta: float = 1e-5
    N: int = 50_000
    D: int = 8
    M: int = 1000  # queries
    T: int = 3
    modes: int = 50
    options: str | None = None


def store(problem: memory.Problem, *, batch: int | None = None) -> Mechanism:
    """Answer from a new `memory.Store`, which has a budget for each memory.

    Args:
        problem: The store expects its M queries.
        batch: How many queries are asked at a time; by default all.
    """
    terms = {key: getattr(problem, key) for key in ("D", "r", "T", "epsilon", "delta")}
    size = count("batch", problem.M if batch is None else batch)

    def answer(key: jax.Array, data: common.Drawn) -> Retrieval:
        bank, queries = map(np.asarray, data)
        with seeded(memory.Store(None, queries=problem.M, **terms), key) as opened:
            opened.insert(range(len(bank)), bank)
            parts = np.split(queries, range(size, len(queries), size))
            path = np.stack([queries, np.concatenate(list(map(opened.query, parts)))], axis=1)
        return Retrieval(jax.numpy.asarray(path), jax.numpy.float32(problem.r))

    with memory.Store(None, **terms) as empty:
        return Mechanism(answer, empty.guarantee)


_WITH_STORE = with_baselines(common.FAMILY, store)


def prepare_store(config: StoreConfig) -> sweep.Setup:
    """Set up the method with one guarantee for all M queries."""
    if count("modes", config.modes) > 3 ** min(config.D, 30):
        raise InputError(f"D={config.D} has room for {3**config.D} modes")
    facts = {key: getattr(config, key) for key in ("epsilon", "delta", *"NDMT")}
    mechanism = sweep.mechanism_for(_WITH_STORE, config, memory.Problem(r=1, **facts))
    return sweep.Setup(mechanism, mechanism.guarantee)


def store_data(key: jax.Array, config: StoreConfig) -> tuple[Any, ...]:
    """Draw a bank, queries and their clean answers, around modes that lie 3·r apart.

    A memory lies about 0.3·r from its mode, and a query 0.5·r.
    """
    rng, D = numpy_generator(key), config.D
    cells = rng.choice(3 ** min(D, 30), config.modes, replace=False)
    modes = 3.0 * (cells[:, None] // 3 ** np.minimum(np.arange(D), 30) % 3)
    bank, queries = (
        np.float32(rng.choice(modes, size) + rng.normal(0, spread / D**0.5, (size, D)))
        for size, spread in ((config.N, 0.3), (config.M, 0.5))
    )
    problem = memory.Problem(r=1, **{key: getattr(config, key) for key in "NDMT"})
    return bank, queries, brace.clean(problem)(key, (bank, queries)).answers


def store_trial(
    key: jax.Array, drawn: tuple[Any, ...], mechanism: Mechanism
) -> dict[str, jax.Array]:
    """Return the error against the clean answers."""
    paths = common.paths_of(mechanism(key, jax.device_put(drawn[:2])), drawn[1])
    return {"error": common.squared_error(paths[:, -1], drawn[2])}


many_queries = sweep.Experiment(
    config=StoreConfig,
    family=_WITH_STORE,
    prepare=prepare_store,
    data=store_data,
    data_keys=("N", "D", "M", "T", "modes"),
    trial=store_trial,
    metrics=("error",),
    jit=False,
)
