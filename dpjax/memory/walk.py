"""One query's path: without noise, and by BRACE (arXiv 2610.11218) for any bound Δ."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpjax.memory import certificate
from dpjax.memory.gate import gate
from dpjax.memory.plan import Plan
from dpjax.privacy import clip_norm
from dpjax.privacy.discrete_noise import GAUSSIAN
from dpjax.privacy.noise import snap, with_exact_noise
from dpjax.privacy.secure_keys import is_strong


class Step(NamedTuple):
    """A step before its noise. All of it is private."""

    move: jax.Array  # Q_t − Y_{t−1}
    sensitivity: jax.Array  # Δ_t
    size: jax.Array
    fired: jax.Array
    displacement: jax.Array  # how far the correction moved Q_t


def clean_walk(plan: Plan, blocks: jax.Array, query: jax.Array) -> jax.Array:
    """z_1 to z_T."""

    def step(state: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        state += gate(blocks, state, plan.r).shift
        return state, state

    return jax.lax.scan(step, query, length=plan.T)[1]


def first_reference(plan: Plan, query: jax.Array) -> Any:
    """The clean state and its balls, as far as the method needs them."""
    return (
        query if plan.corrects else None,
        certificate.first_balls(plan, query) if plan.K else None,
    )


def propose(
    plan: Plan, blocks: jax.Array, query: jax.Array, reference: Any, state: jax.Array, t: jax.Array
) -> tuple[Any, Step]:
    """Step t from `state`, and the next reference."""
    (clean, balls), here = reference, gate(blocks, state, plan.r)
    move, fired = here.shift, jnp.bool_(False)
    can_fire = (t > 1) & (plan.tau < (2 * t + 1) * plan.r)
    if plan.corrects:
        clean = clean + gate(blocks, clean, plan.r).shift
        fired = can_fire & (jnp.linalg.norm(clean - state - here.shift) > plan.tau)
        move = jnp.where(fired, clip_norm(clean - state, plan.r), here.shift)

    assert plan.bound is not None
    bound = plan.bound(plan, here.size)
    if plan.K:
        balls = certificate.next_balls(plan, blocks, query, balls, t)
        bounds = certificate.level_bounds(plan, query, balls, state, here)
        bound = jnp.where(can_fire, certificate.smooth_bound(plan, bounds), bound)
    displacement = jnp.linalg.norm(move - here.shift)
    return (clean, balls), Step(
        move, jnp.maximum(bound, plan.floor), here.size, fired, displacement
    )


def walk(
    plan: Plan, blocks: jax.Array, query: jax.Array, draws: jax.Array
) -> tuple[jax.Array, Step]:
    """One query's states, (T, D), and its steps. A step draws normals, or has a strong key."""
    # Both grids are public: one that is tied to the noise's own scale would show the gate's count.
    most = plan.noise * jnp.maximum(certificate.mean_bound(plan, 1), plan.floor)
    grid = jnp.where(plan.noise > 0, plan.r / 256, 0)

    def step(carry: Any, now: tuple[jax.Array, jax.Array]) -> Any:
        (reference, state), (t, draw) = carry, now
        reference, made = propose(plan, blocks, query, reference, state, t)
        std = plan.noise * made.sensitivity
        if is_strong(draw):
            state += with_exact_noise(GAUSSIAN, draw, (made.move,), std, most)
        else:
            state += snap(made.move + std * draw, grid)
        state = query + clip_norm(state - query, (t + 1) * plan.r)
        return (reference, state), (state, made)

    steps = jnp.arange(1, plan.T + 1, dtype=query.dtype)
    return jax.lax.scan(step, (first_reference(plan, query), query), (steps, draws))[1]
