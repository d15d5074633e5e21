"""Running a plan: each query's path, without noise or by BRACE's steps, and its diagnostics."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from dpjax.errors import InputError
from dpjax.limits import memory_limit
from dpjax.memory import sensitivity
from dpjax.memory.gate import gate, in_blocks, working_size
from dpjax.memory.problem import Plan, Retrieval
from dpjax.privacy import Guarantee, Mechanism, clip_norm
from dpjax.privacy.arrays import Sizes, as_float, as_pair, using
from dpjax.privacy.discrete_noise import GAUSSIAN
from dpjax.privacy.mechanism import key_for
from dpjax.privacy.noise import draws, snap, with_exact_noise
from dpjax.privacy.noise_ahead import Draws, Sums, with_draws
from dpjax.privacy.release import EXACT
from dpjax.privacy.secure_keys import is_strong, settled

Seen = TypeVar("Seen")
Reference = tuple[jax.Array | None, sensitivity.Balls | None]  # the clean state, and its balls
_Carry = tuple[Reference, jax.Array]

_HELD = 2**23  # numbers, over the queries that run at once


class Diagnostics(NamedTuple):
    """What happened in a retrieval. It is not private. Paths are (M, T + 1, D), the rest (M, T).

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


def run_plan(plan: Plan, key: jax.Array, data: object) -> Retrieval:
    """Return the retrieval for `data`, which is the bank and the queries."""
    if plan.sums is None:
        return _retrieve(plan, data, key)
    queries, sums = jax.eval_shape(_inputs, plan, data)[1], _sums(plan)
    shape = (len(queries), *jnp.shape(sums.std))
    return with_draws(Partial(_retrieve, plan, data), key, sums, shape, queries.dtype)


@jax.jit
def _sums(plan: Plan) -> Sums:
    assert plan.sums is not None
    return plan.sums(plan)


@jax.jit
def _retrieve(plan: Plan, data: object, noise: jax.Array | Draws) -> Retrieval:
    bank, queries = _inputs(plan, data)
    states, extras = plan.run(plan, noise, bank, queries)
    return Retrieval(_path(queries, states), jnp.asarray(plan.r), method=plan.method, **extras)


def mechanism_of(plan: Plan, guarantee: Guarantee | None, **settings: Any) -> Mechanism:
    """Return the mechanism that runs a plan."""
    r = float(plan.r)
    settings = {"beta": 2 / r**2, "r": r} | settings
    return Mechanism(Partial(run_plan, plan), guarantee, settings, noise=EXACT, private=bank_of)


def bank_of(data: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Return the private part of `(bank, queries)`."""
    return data[0]


def diagnose(mechanism: Mechanism, key: jax.Array, data: object) -> Diagnostics:
    """Show what happens inside a retrieval, step by step. The result is not private.

    Args:
        mechanism: Of the method `brace`, `published`, `global` or `naive`.
        key: The key of the call `mechanism(key, data)` to look into.
        data: `(bank, queries)`, of shapes (N, D) and (M, D).

    Returns:
        A named tuple. `trajectory` and the noiseless `clean` are (M, T + 1, D). `gate_count`,
        `effective_count`, `noise_std`, and the correction's `fired` and `displacement` are (M, T).
    """
    return inspect_call(trace, mechanism, key, data)


def inspect_call(
    look: Callable[..., Seen], mechanism: Mechanism, key: jax.Array, data: object
) -> Seen:
    """Return `look(plan, key, data)`, with the noise that `mechanism(key, data)` draws."""
    plan = require_walk_plan(getattr(mechanism, "kernel", None))
    with using(key, data):
        return settled(Partial(look, plan), key_for(mechanism, key, data), data)


def walk_plan(kernel: Any) -> Plan | None:
    """Return the plan of a kernel that takes BRACE's walk, or else None."""
    return (
        kernel.args[0]
        if getattr(kernel, "func", None) is run_plan and kernel.args[0].bound
        else None
    )


def require_walk_plan(kernel: Any) -> Plan:
    """Return the plan of a kernel that takes BRACE's walk, and refuse any other."""
    if (plan := walk_plan(kernel)) is None:
        raise InputError("diagnostics are for a mechanism of brace, published, global or naive")
    return plan


@jax.jit
def trace(plan: Plan, key: jax.Array, data: object) -> Diagnostics:
    """Return the diagnostics of a plan's walk."""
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


def walks(
    plan: Plan, key: jax.Array, bank: jax.Array, queries: jax.Array
) -> tuple[jax.Array, "Step"]:
    """Return every query's states and steps on BRACE's walk."""
    each = draws(key, (len(queries), plan.T), plan.D, queries.dtype)
    return over_queries(walk, plan, bank, queries, each)


def _inputs(plan: Plan, data: object) -> tuple[jax.Array, jax.Array]:
    """Return the bank and the queries as floats of one type, after checking their sizes."""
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


def over_queries(walk: Callable[..., Seen], plan: Plan, bank: jax.Array, *each: Any) -> Seen:
    """Return `walk(plan, blocks, query, ...)` for each query, running as many at once as fit."""
    size = max(1, _HELD // ((plan.K + 1) * working_size(plan.D)))
    blocks = in_blocks(bank, min(size, len(each[0])) * (plan.K + 1))
    return jax.lax.map(lambda one: walk(plan, blocks, *one), each, batch_size=size)


def _path(queries: jax.Array, states: jax.Array) -> jax.Array:
    """Return the states with each query before its own."""
    return jnp.concatenate([queries[:, None], states], axis=1)


class Step(NamedTuple):
    """A step before its noise. All of it is private."""

    move: jax.Array  # Q_t − Y_{t−1}
    sensitivity: jax.Array  # Δ_t
    size: jax.Array
    fired: jax.Array
    displacement: jax.Array  # how far the correction moved Q_t


def clean_walk(plan: Plan, blocks: jax.Array, query: jax.Array) -> jax.Array:
    """Return the noiseless states z_1 to z_T."""

    def step(state: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        state += gate(blocks, state, plan.r).shift
        return state, state

    return jax.lax.scan(step, query, length=plan.T)[1]


def first_reference(plan: Plan, query: jax.Array) -> Reference:
    """Return the clean state and its balls at the start, as far as the method needs them."""
    return (
        query if plan.corrects else None,
        sensitivity.first_balls(plan, query) if plan.K else None,
    )


def propose(
    plan: Plan,
    blocks: jax.Array,
    query: jax.Array,
    reference: Reference,
    state: jax.Array,
    t: jax.Array,
) -> tuple[Reference, Step]:
    """Return the next reference, and step t from `state` before its noise."""
    (clean, balls), here = reference, gate(blocks, state, plan.r)
    move, fired = here.shift, jnp.bool_(False)
    can_fire = (t > 1) & (plan.tau < (2 * t + 1) * plan.r)
    if clean is not None:
        clean = clean + gate(blocks, clean, plan.r).shift
        fired = can_fire & (jnp.linalg.norm(clean - state - here.shift) > plan.tau)
        move = jnp.where(fired, clip_norm(clean - state, plan.r), here.shift)

    assert plan.bound is not None
    bound = plan.bound(plan, here.size)
    if balls is not None:
        balls = sensitivity.next_balls(plan, blocks, query, balls, t)
        bounds = sensitivity.level_bounds(plan, query, balls, state, here)
        bound = jnp.where(can_fire, sensitivity.smooth_bound(plan, bounds), bound)
    displacement = jnp.linalg.norm(move - here.shift)
    return (clean, balls), Step(
        move, jnp.maximum(bound, plan.floor), here.size, fired, displacement
    )


def walk(
    plan: Plan, blocks: jax.Array, query: jax.Array, draws: jax.Array
) -> tuple[jax.Array, Step]:
    """Return one query's states, (T, D), and its steps. A draw is normals, or a secure key."""
    # Both grids are public: one that is tied to the noise's own scale would show the gate's count.
    most = plan.noise * jnp.maximum(sensitivity.mean_bound(plan, 1), plan.floor)
    grid = jnp.where(plan.noise > 0, plan.r / 256, 0)

    def step(
        carry: _Carry, now: tuple[jax.Array, jax.Array]
    ) -> tuple[_Carry, tuple[jax.Array, Step]]:
        (reference, state), (t, draw) = carry, now
        reference, made = propose(plan, blocks, query, reference, state, t)
        std = plan.noise * made.sensitivity
        if is_strong(draw):  # only now is its scale known, so it cannot be drawn ahead
            state += with_exact_noise(GAUSSIAN, draw, (made.move,), std, most)
        else:
            state += snap(made.move + std * draw, grid)
        state = query + clip_norm(state - query, (t + 1) * plan.r)
        return (reference, state), (state, made)

    steps = jnp.arange(1, plan.T + 1, dtype=query.dtype)
    return jax.lax.scan(step, (first_reference(plan, query), query), (steps, draws))[1]
