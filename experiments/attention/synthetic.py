"""Private attention and its building blocks, on synthetic rows."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpjax import sweep
from dpjax.attention import sums
from dpjax.attention.ranges import cover
from dpjax.errors import count
from dpjax.experiments.attention import common
from dpjax.experiments.common import Kernel, setup_of
from dpjax.privacy.release import required_attribute

# The reference workload: K and Q uniform on [0, 1], V = clip(2K − 1 + 0.25·normal, ±1).


@dataclasses.dataclass(frozen=True, kw_only=True)
class RatesConfig(common.Config):
    N: int = 2**14
    D: int = 4
    M: int = 256


def prepare_rates(config: RatesConfig) -> sweep.Setup:
    """Set up the method for keys in [0, 1] and values in [−1, 1]."""
    return common.setup(config, config.N, config.D, config.D, count("M", config.M))


def rates_data(key: jax.Array, config: RatesConfig) -> common.Data:
    """Draw the reference workload."""
    query_key, key_key, value_key = jax.random.split(key, 3)
    K = jax.random.uniform(key_key, (config.N, config.D))
    V = jnp.clip(2 * K - 1 + 0.25 * jax.random.normal(value_key, K.shape), -1, 1)
    return common.Data.of(jax.random.uniform(query_key, (config.M, config.D)), K, V, config.scale)


rates = sweep.Experiment(
    config=RatesConfig,
    family=common.FAMILY,
    prepare=prepare_rates,
    data=rates_data,
    data_keys=("N", "D", "M", "scale"),
    trial=common.trial,
    metrics=("rmse",),
)


# The paper's building blocks: range sums and weighted distances over N points in N cells. Points
# are uniform on [0, 1]^D, and weights on [−1, 1]. Ranges use the first coordinate.

_BLOCKS = dataclasses.replace(
    sums.FAMILY,
    methods={
        "tree": sums.range_tree,
        "gaussian_tree": functools.partial(sums.range_tree, noise="gaussian"),
        "matrix": sums.range_matrix,
        "distance_p1": sums.distance,
        "distance_p2": functools.partial(sums.distance, p=2),
    },
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeConfig(sweep.Config):
    method: str = "tree"
    epsilon: float = 1.0
    delta: float = 1e-5
    N: int = 4096
    D: int = 1
    M: int = 256  # queries
    options: str | None = None


class TreeData(NamedTuple):
    """Weighted points, the ends of M ranges, and M points to measure distances from."""

    x: jax.Array
    w: jax.Array
    ends: jax.Array
    y: jax.Array


def prepare_tree(config: TreeConfig) -> sweep.Setup:
    """Set up the structure, and note its nodes' variance if it states one."""
    count("M", config.M)
    facts = {key: getattr(config, key) for key in ("N", "D", "epsilon", "delta")}
    mechanism = sweep.mechanism_for(_BLOCKS, config, sums.Problem(cells=config.N, **facts))
    setup = setup_of(_BLOCKS, config, mechanism)
    return dataclasses.replace(setup, args=(setup.args, mechanism.settings.get("variance")))


def tree_data(key: jax.Array, config: TreeConfig) -> TreeData:
    """Draw the points, their weights and the queries."""
    keys, N = jax.random.split(key, 4), config.N
    x = jax.random.uniform(keys[0], (N, config.D))
    ends = jnp.sort(jax.random.randint(keys[1], (2, config.M), 0, N + 1), axis=0)
    w = jax.random.uniform(keys[2], (N,), minval=-1)
    y = jax.random.uniform(keys[3], (config.M, config.D))
    return TreeData(x, w, ends, y)


def tree_trial(
    key: jax.Array, data: TreeData, args: tuple[Kernel, float | None]
) -> dict[str, jax.Array]:
    """Return the error of the distances or of the range sums, whichever the release has."""
    (kernel, variance), N = args, len(data.w)
    release = kernel(key, (data.x, data.w))
    if hasattr(release, "distances"):
        exact = jax.lax.map(lambda y: data.w @ jnp.sum(jnp.abs(y - data.x) ** release.p, 1), data.y)
        return {"distance_rmse": common.rmse(release.distances(data.y), exact)}
    prefixes = jnp.zeros(N + 1).at[sums.cell_of(data.x, N) + 1].add(data.w).cumsum()
    answers = required_attribute(release, "between")(*data.ends)
    metrics = {"rmse": common.rmse(answers, prefixes[data.ends[1]] - prefixes[data.ends[0]])}
    if variance is not None and getattr(release, "is_tree", False):
        nodes = jnp.stack([used for _, used in cover(N, *data.ends)]).sum(0)
        metrics["variance_over_formula"] = metrics["rmse"] ** 2 / (variance * nodes.mean())
    return metrics


tree = sweep.Experiment(
    config=TreeConfig,
    family=_BLOCKS,
    prepare=prepare_tree,
    data=tree_data,
    data_keys=("N", "D", "M"),
    trial=tree_trial,
    metrics=("rmse", "distance_rmse", "variance_over_formula"),
)
