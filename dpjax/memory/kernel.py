"""Running a plan over a batch of queries: the release, and apart from it the diagnostics."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from dpjax.errors import InputError
from dpjax.limits import memory_limit
from dpjax.memory.blocks import in_blocks, working_size
from dpjax.memory.plan import Plan, Retrieval
from dpjax.memory.walk import clean_walk, walk
from dpjax.privacy import Guarantee, Mechanism
from dpjax.privacy.arrays import Sizes, as_float, as_pair, using
from dpjax.privacy.mechanism import key_for
from dpjax.privacy.noise import draws
from dpjax.privacy.release import EXACT
from dpjax.privacy.secure_keys import settled

T = TypeVar("T")

_HELD = 2**23  # numbers, over the queries that run at once


class Diagnostics(NamedTuple):
    """Not private. The paths are (M, T + 1, D), and the rest (M, T).

    Attributes:
        trajectory: What the same key releases.
        clean: The noiseless path.
        gate_count: The memories in each step's gate.
        effective_count: 2r/Δ.
        noise_std: z·Δ.
        fired: Whether the correction fired.
        displacement: How far it moved the step.
    """

    trajectory: jax.Array
    clean: jax.Array
    gate_count: jax.Array
    effective_count: jax.Array
    noise_std: jax.Array
    fired: jax.Array
    displacement: jax.Array


@jax.jit
def run(plan: Plan, key: jax.Array, data: Any) -> Retrieval:
    """`data` is the bank and the queries."""
    bank, queries = _inputs(plan, data)
    states, extras = plan.run(plan, key, bank, queries)
    return Retrieval(_path(queries, states), jnp.asarray(plan.r), method=plan.method, **extras)


def planned(plan: Plan, guarantee: Guarantee | None, **settings: Any) -> Mechanism:
    r = float(plan.r)
    settings = {"beta": 2 / r**2, "r": r} | settings
    return Mechanism(Partial(run, plan), guarantee, settings, noise=EXACT, private=bank_of)


def bank_of(data: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Return the private part of `(bank, queries)`."""
    return data[0]


def diagnose(mechanism: Mechanism, key: jax.Array, data: Any) -> Diagnostics:
    """Show what happens inside a retrieval, step by step. The result is not private.

    Args:
        mechanism: Of the method `brace`, `published`, `global` or `naive`.
        key: The key of the call `mechanism(key, data)` to look into.
        data: `(bank, queries)`, of shapes (N, D) and (M, D).

    Returns:
        A named tuple. `trajectory` and the noiseless `clean` are (M, T + 1, D). `gate_count`,
        `effective_count`, `noise_std`, and the correction's `fired` and `displacement` are (M, T).
    """
    return looked_into(trace, mechanism, key, data)


def looked_into(look: Callable[..., T], mechanism: Mechanism, key: jax.Array, data: Any) -> T:
    """`look(plan, key, data)`, with the noise that `mechanism(key, data)` draws."""
    plan = plan_of(getattr(mechanism, "kernel", None))
    with using(key, data):
        return settled(Partial(look, plan), key_for(mechanism, key, data), data)


def walk_of(kernel: Any) -> Plan | None:
    """The plan of a kernel that takes BRACE's walk. Only those have diagnostics."""
    return kernel.args[0] if getattr(kernel, "func", None) is run and kernel.args[0].bound else None


def plan_of(kernel: Any) -> Plan:
    if (plan := walk_of(kernel)) is None:
        raise InputError("diagnostics are for a mechanism of brace, published, global or naive")
    return plan


@jax.jit
def trace(plan: Plan, key: jax.Array, data: Any) -> Diagnostics:
    bank, queries = _inputs(plan, data)
    states, steps = walks(plan, key, bank, queries)
    return Diagnostics(
        _path(queries, states),
        _path(queries, over_queries(clean_walk, plan, bank, queries)),
        steps.size,
        2 * plan.r / steps.sensitivity,
        plan.noise * steps.sensitivity,
        steps.fired,
        steps.displacement,
    )


def walks(plan: Plan, key: jax.Array, bank: jax.Array, queries: jax.Array) -> Any:
    each = draws(key, (len(queries), plan.T), plan.D, queries.dtype)
    return over_queries(walk, plan, bank, queries, each)


def _inputs(plan: Plan, data: Any) -> tuple[jax.Array, jax.Array]:
    (bank, queries), sizes = as_pair(data, "the pair (bank, queries)"), Sizes(N=plan.N, D=plan.D)
    pair = sizes.check("bank", bank, "N D"), sizes.check("queries", queries, "M D")
    # A gradient, even with respect to a query, would read the bank without noise.
    bank, queries = jax.lax.stop_gradient(tuple(map(as_float, pair)))
    if len(queries) > plan.M:
        raise InputError(f"{len(queries)} queries were asked, and the budget covers M={plan.M}")
    if (need := 32 * len(queries) * plan.T * plan.D) > memory_limit():
        raise InputError(f"the paths cannot fit in memory: they need {need / 2**30:,.0f} GiB")
    dtype = jnp.result_type(bank, queries)
    return bank.astype(dtype), queries.astype(dtype)


def over_queries(walk: Callable[..., Any], plan: Plan, bank: jax.Array, *each: jax.Array) -> Any:
    blocks, size = in_blocks(bank), max(1, _HELD // ((plan.K + 1) * working_size(plan.D)))
    return jax.lax.map(lambda one: walk(plan, blocks, *one), each, batch_size=size)


def _path(queries: jax.Array, states: jax.Array) -> jax.Array:
    return jnp.concatenate([queries[:, None], states], axis=1)
