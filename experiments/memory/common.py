"""The keys and stages that the memory experiments share. Their ε is for each query."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from dpjax import memory, sweep
from dpjax.errors import InputError
from dpjax.experiments.common import Kernel, setup_of, with_baselines
from dpjax.memory import walk
from dpjax.memory.brace import clean as clean_method
from dpjax.memory.problem import Plan, Retrieval, radius
from dpjax.privacy import Family, Mechanism
from dpjax.privacy.mechanism import traceable
from dpjax.privacy.release import required_attribute

Drawn = tuple[jax.Array, jax.Array]  # a bank and its queries

METRICS = ("error", "coverage", "path_coverage")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config):
    method: str = "ratio"
    epsilon: float = 1.0
    delta: float = 1e-5
    beta: float | None = None
    r: float | None = None
    T: int = 3
    # The options that have a column in the results.
    kappa: float = 128.0
    gamma: float | None = None
    options: str | None = None

    def gate_radius(self, default_r: float) -> float:
        """Return the gate's radius, from `beta` or `r`, or else the default."""
        if self.beta is not None and self.r is not None:
            raise InputError("beta and r both set the gate; turn one off with beta=null or r=null")
        return radius(self.beta, default_r if self.beta is None and self.r is None else self.r)


class Args(NamedTuple):
    """The method's kernel, and the plan of the clean path that it is measured against."""

    kernel: Kernel
    plan: Plan  # of the clean path


def mean(problem: memory.Problem) -> Mechanism:
    """Answer with the bank's mean, without noise."""
    return Mechanism(Partial(_in_one_step, 1.0), None)


def query(problem: memory.Problem) -> Mechanism:
    """Answer with the query itself."""
    return Mechanism(Partial(_in_one_step, 0.0), None)


def _in_one_step(share: float, key: jax.Array, data: Drawn) -> Retrieval:
    """Move each query this share of the way to the bank's mean."""
    bank, queries = data
    answers = (1 - share) * queries + share * bank.mean(0)
    return Retrieval(jnp.stack([queries, answers], axis=1), jnp.zeros(()))


FAMILY = with_baselines(memory.FAMILY, mean, query)


def setup(
    config: Config,
    N: int,
    D: int,
    M: int,
    default_r: float,
    family: Family = FAMILY,
    **defaults: Any,
) -> sweep.Setup:
    """Set up the point's method so that each of the M queries has the whole ε."""
    r, facts = config.gate_radius(default_r), {"epsilon": config.epsilon, "delta": config.delta}
    single = memory.Problem(N=N, D=D, r=r, T=config.T, **facts)  # type: ignore[arg-type]
    many = dataclasses.replace(single, M=M, per_query=True)
    one, batch = (
        sweep.mechanism_for(family, config, problem, defaults=defaults)
        for problem in (single, many)
    )
    run = traceable(batch)
    shared = (
        one.guarantee
        and batch.guarantee
        and batch.guarantee.epsilon / 1.001 <= one.guarantee.epsilon
    )
    if shared and M > 1:  # the method spreads one ε over the queries, where ours get one for each
        run = Partial(_each_alone, traceable(one))
    made = setup_of(family, config, one, beta=2 / r**2, r=r)
    return dataclasses.replace(made, args=Args(run, clean_method(many).kernel.args[0]))  # type: ignore[attr-defined]


def _each_alone(run: Kernel, key: jax.Array, data: Drawn) -> Retrieval:
    """Run a one-query kernel on each query, with a key of its own."""
    bank, queries = data

    def one(own: tuple[jax.Array, jax.Array]) -> jax.Array:
        return paths_of(run(own[0], (bank, own[1][None])), own[1][None])[0]

    paths = jax.lax.map(one, (jax.random.split(key, len(queries)), queries), batch_size=32)
    return Retrieval(paths, jnp.zeros(()))


def paths_of(release: object, queries: jax.Array) -> jax.Array:
    """Return the paths, of shape (M, states, D). A user's release has two states."""
    if isinstance(release, Retrieval):
        return release.trajectory
    if jnp.shape(answers := required_attribute(release, "answers")) != queries.shape:
        raise InputError(f"answers must have shape {queries.shape}, got {jnp.shape(answers)}")
    return jnp.stack([queries, answers], axis=1)


def clean_path(plan: Plan, key: jax.Array, data: Drawn) -> jax.Array:
    """Return the trajectories of a plan without noise."""
    return walk.run_plan(plan, key, data).trajectory


def measure(key: jax.Array, data: Drawn, args: Args) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Return the trajectories and `METRICS`. Only a release with error bars has a coverage."""
    release, clean = args.kernel(key, data), clean_path(args.plan, key, data)
    paths = paths_of(release, data[1])
    has_bars = isinstance(release, Retrieval) and release.sums is not None
    metrics = _coverage(args.plan, key, data[0], release, clean) if has_bars else {}
    return paths, metrics | {"error": squared_error(paths[:, -1], clean[:, -1])}


def squared_error(estimate: jax.Array, truth: jax.Array) -> jax.Array:
    """Return the mean squared error for each coordinate."""
    return jnp.mean((estimate - truth) ** 2)


def _coverage(
    plan: Plan, key: jax.Array, bank: jax.Array, retrieval: Retrieval, clean: jax.Array
) -> dict[str, jax.Array]:
    """Return how often the last state's 95% error bars hold the clean step, and path."""
    before = retrieval.trajectory[:, -2]
    step = clean_path(dataclasses.replace(plan, T=1), key, (bank, before))[:, -1]
    shares = {}
    for name, of, target in (("coverage", "step", step), ("path_coverage", "path", clean[:, -1])):
        low, high = (end[:, -1] for end in memory.error_bars(retrieval, of=of))
        shares[name] = jnp.mean((low <= target) & (target <= high))
    return shares


class Recall(NamedTuple):
    """A bank and its queries."""

    bank: jax.Array
    queries: jax.Array
    sources: jax.Array | None  # the memories that the queries were made from


def check_corruption(corruption: float) -> None:
    """Refuse a standard deviation that is negative or infinite."""
    if not 0 <= corruption < math.inf:
        raise InputError(f"corruption must be at least 0 and finite, got {corruption}")


def corrupt(key: jax.Array, bank: jax.Array, M: int, corruption: float) -> Recall:
    """Draw M memories as queries, each with normal noise of this standard deviation."""
    choice_key, noise_key = jax.random.split(key)
    sources = jax.random.choice(choice_key, bank, (M,), replace=len(bank) < M)
    return Recall(bank, sources + corruption * jax.random.normal(noise_key, sources.shape), sources)


def recall(key: jax.Array, drawn: Recall, args: Args) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Return the answers, and `METRICS` with `mse` against the queries' sources."""
    paths, metrics = measure(key, drawn[:2], args)
    if drawn.sources is not None:
        metrics["mse"] = squared_error(paths[:, -1], drawn.sources)
    return paths[:, -1], metrics
