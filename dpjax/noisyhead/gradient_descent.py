"""Noisy projected gradient descent on the ridge objective: `noisyhead` and `published`."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.errors import InputError
from dpjax.noisyhead.problem import (
    Problem,
    allowed_drift,
    checked_count,
    checked_scale,
    default_clip,
    default_penalty,
    gradient_noise,
    neighbours,
    one_step_neighbours,
)
from dpjax.noisyhead.prompts import (
    Features,
    Head,
    Prompts,
    Shape,
    clip_features,
    second_moments,
    training_features,
)
from dpjax.privacy import Mechanism, calibrate, clip_norm, clip_value
from dpjax.privacy.arrays import einsum, matmul, norm_margin
from dpjax.privacy.exact_sum import in_blocks, rounding_allowance, sum_of_products
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.mechanism import certify
from dpjax.privacy.noise import standard_normal
from dpjax.privacy.noise_ahead import (
    Draws,
    Steps,
    Sums,
    add_noise,
    draw_for,
    from_normals,
    in_rounds,
)
from dpjax.privacy.release import EXACT
from dpjax.privacy.secure_keys import for_this_process, is_strong, sealed
from dpjax.pytrees import static_field

_MOST_DERIVED_STEPS = 1000

_MOST_PAPER_STEPS = 100_000

_RUN = 16  # steps that an accelerator takes while its host does not wait


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Descent:
    """One descent's public values. The numbers are traced, so they never recompile."""

    shape: Shape

    label_bound: ArrayLike  # C
    feature_bound: ArrayLike  # G
    radius: ArrayLike  # R
    step_size: ArrayLike  # η
    penalty: ArrayLike  # its gradient is penalty·Γ
    steps: ArrayLike
    noise: Sums  # on the sum of the gradients
    residual_bound: ArrayLike | None = None
    gradient_bound: ArrayLike | None = None
    as_published: bool = static_field(False)
    use_gram: bool = static_field(False)


def sensitivity(
    C: float,
    G: float,
    R: float,
    residual_bound: float | None = None,
    gradient_bound: float | None = None,
) -> float:
    """Return how far replacing one prompt can move the sum of the gradients, while ‖Γ‖ ≤ R."""
    gradient = G * min(C + R * G, residual_bound or float("inf"))
    return 2 * min(gradient, gradient_bound or float("inf"))


def prefers_gram(shape: Shape, T: int) -> bool:
    """Return whether forming ZᵀZ once is cheaper than a pass at each step, and rounds little."""
    return max(T, 36) >= shape.D**2 and rounding_factor(shape, use_gram=True) < 1.01


def rounding_factor(shape: Shape, use_gram: bool) -> float:
    """Return the factor on the sensitivity that covers rounding. ZᵀZ·Γ adds D² operations."""
    return rounding_allowance(shape.N, shape.D**2 + 1 if use_gram else 0)


def descend(plan: Descent, key: jax.Array, prompts: Prompts | Features) -> Head:
    """Return the head after T steps of Γ ← Proj_R(Γ − η[(Σ(⟨Γ,Z⟩ − y)Z + noise)/N + penalty·Γ])."""
    return Head((_descend_exactly if is_strong(key) else _descend)(plan, key, prompts))


@jax.jit
def _descend(plan: Descent, key: jax.Array, prompts: Prompts | Features) -> jax.Array:
    """Return Γ, with a seeded key."""
    key, start_key = jax.random.split(key)
    total, start = _prepare(plan, start_key, prompts)
    next_draws = Partial(_next_normals, plan.noise.std, start)
    return _take_steps(plan, total, next_draws, plan.steps, key, start)


def _descend_exactly(plan: Descent, key: jax.Array, prompts: Prompts | Features) -> jax.Array:
    """Return Γ, with a fresh key."""
    key, start_key, entries = for_this_process(key), None, plan.shape.D**2
    if plan.as_published:  # the start need not be secret, so the device may draw it
        words = jax.random.bits(key, (2,), jnp.uint32)
        start_key = jax.random.wrap_key_data(words, impl="threefry2x32")
    total, start = _prepare(plan, start_key, prompts)

    def take_steps(steps: Steps, gamma: jax.Array) -> jax.Array:
        next_draws = Partial(_next_rows, draw_for(key, steps, (entries,), plan.noise))
        return _take_steps(plan, total, next_draws, steps.number, 0, gamma)

    return sealed(key, in_rounds(take_steps, key, plan.steps, 2 * entries, start))


@jax.jit
def _prepare(plan: Descent, key: Any, prompts: Prompts | Features) -> tuple[Partial, jax.Array]:
    """Return the sum of the gradients as a function of Γ, and the first Γ."""
    features = training_features(
        prompts, plan.shape, plan.label_bound if plan.as_published else None
    )
    features = clip_features(features, plan.label_bound, plan.feature_bound, not plan.as_published)
    shape, dtype = (plan.shape.D, plan.shape.D), features.query.dtype
    start = jnp.zeros(shape, dtype)
    if plan.as_published:
        start = clip_norm(0.1 * jax.random.normal(key, shape, dtype), plan.radius, axis=None)
    return gradient_sum(plan, features), start


def _next_normals(
    std: ArrayLike, like: jax.Array, key: jax.Array, number: int
) -> tuple[jax.Array, Draws]:
    """Return the next seeded key, and the draws for so many steps."""

    def split(key: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        key, own = jax.random.split(key)
        return key, jax.random.split(own, 1)[0]

    key, keys = jax.lax.scan(split, key, length=number)
    normals = jax.vmap(lambda own: standard_normal(own, (like.size,), like.dtype))(keys)
    return key, from_normals(normals, std)


def _next_rows(draws: Draws, first: jax.Array, number: int) -> tuple[jax.Array, Draws]:
    """Return the next row that is unused, and the draws for so many steps."""
    return first + number, draws[first + jnp.arange(number)]


@jax.jit
def _take_steps(
    plan: Descent, total: Partial, next_draws: Partial, steps: Any, place: Any, gamma: jax.Array
) -> jax.Array:
    """Return Γ after these steps. `next_draws` gives their noise, from `place` on."""

    def step(gamma: jax.Array, draw: Draws) -> tuple[jax.Array, None]:
        noisy = add_noise(draw, (total(gamma).ravel(),)).reshape(gamma.shape)
        gradient = noisy / plan.shape.N + plan.penalty * gamma
        moved = (gamma - plan.step_size * gradient).astype(gamma.dtype)
        return clip_norm(moved, plan.radius, axis=None), None

    def take_run(length: int, _: jax.Array, state: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        place, draws = next_draws(state[0], length)
        return place, jax.lax.scan(step, state[1], draws)[0]

    # A GPU's host waits at each turn of a loop whose length was not compiled in.
    one, run = (functools.partial(take_run, length) for length in (1, _RUN))
    loop, start = functools.partial(jax.lax.fori_loop, 0), (place, gamma)
    return jax.lax.platform_dependent(
        cpu=lambda: loop(steps, one, start)[1],
        default=lambda: loop(steps % _RUN, one, loop(steps // _RUN, run, start))[1],
    )


def gradient_sum(plan: Descent, clipped: Features) -> Partial:
    """Return the function Γ ↦ Σ(⟨Γ,Z⟩ − y)Z, with each term clipped as the plan says."""
    if plan.use_gram:
        return Partial(_sum_from_moments, *second_moments(clipped))

    # With the prompt index last, a step on a CPU is two to three times as fast.
    query, context, target = map(
        in_blocks, (clipped.query, clipped.context, clipped.target[:, None])
    )
    limit = plan.residual_bound
    if plan.gradient_bound is not None:
        norm = jnp.maximum(jnp.linalg.norm(context, axis=1, keepdims=True), 1e-15)  # ‖query‖ ≤ 1
        own = plan.gradient_bound * norm_margin(plan.shape.D, norm.dtype) / norm
        limit = own if limit is None else jnp.minimum(own, limit)
    return Partial(_sum_over_blocks, query, context, target, limit)


def _sum_from_moments(second: jax.Array, cross: jax.Array, gamma: jax.Array) -> jax.Array:
    return matmul(second, gamma.ravel()).reshape(gamma.shape) - cross


def _sum_over_blocks(
    query: jax.Array,
    context: jax.Array,
    target: jax.Array,
    limit: ArrayLike | None,
    gamma: jax.Array,
) -> jax.Array:
    moved = einsum("bij,bjn->bin", jnp.broadcast_to(gamma, (len(query), *gamma.shape)), context)
    residual = jnp.sum(moved * query, axis=1, keepdims=True) - target
    if limit is not None:
        residual = clip_value(residual, limit)
    return sum_of_products(query * residual, context)


@with_neighbours(neighbours, "opposite targets", "clipped residuals")
def noisyhead(
    problem: Problem,
    *,
    lam: float | None = None,
    T: int | None = None,
    label_bound: float | None = None,
    feature_bound: float | None = None,
    radius: float | None = None,
    step_size: float | None = None,
    residual_bound: float | None = None,
    gradient_bound: float | None = None,
) -> Mechanism:
    """Noisy gradient descent on the ridge objective, with no more noise than the budget needs.

    Γ ← Proj_R(Γ − η[(Σ(⟨Γ, Z⟩ − y)Z + noise)/N + λΓ]), T times from Γ = 0. It is the algorithm of
    arXiv 2504.16000, with the steps' Gaussian noise composed exactly.

    Args:
        problem: The public sizes and budget.
        lam: The ridge penalty λ; by default next to none, since stopping early does its work.
        T: The steps; by default until more would add mostly noise, and at most 1,000.
        label_bound: Targets are clipped to ±C; by default the problem's.
        feature_bound: Each ‖Z‖ is clipped to G; by default the problem's.
        radius: Γ is projected to this norm R; by default the least that holds the optimum.
        step_size: η; by default 1/(λ + G²), or 1/(λ + G²/4) if gradients are clipped.
        residual_bound: Each residual is clipped to this.
        gradient_bound: Each prompt's gradient is clipped to this norm; by default CG/8, if λ is
            small and there is no `residual_bound`.
    """
    C, G = problem.bounds(label_bound, feature_bound)
    lam = checked_scale("lam", lam) or default_penalty(G)
    # Both of these radii hold the optimum.
    R = checked_scale("radius", radius) or min(C * G / lam, C / math.sqrt(lam))
    residual_bound = checked_scale("residual_bound", residual_bound)
    gradient_bound = checked_scale("gradient_bound", gradient_bound)
    if residual_bound is None and gradient_bound is None and R * G > C:
        # At a small λ the radius would set the noise, though real gradients are far smaller.
        gradient_bound = default_clip(C, G)
    # Clipped gradients cannot diverge, so their step may suit the usual ‖Z‖ and not the largest.
    eta = checked_scale("step_size", step_size) or 1 / (lam + (G / 2 if gradient_bound else G) ** 2)
    gradient = sensitivity(C, G, R, residual_bound, gradient_bound) / 2
    # The usual ‖Z‖ spreads over D² directions, but clipping may flatten that curvature.
    curvature = lam if gradient_bound else lam + (G / 2 / problem.D) ** 2
    unit = (C / 3) / (G / 2)
    T = checked_count("T", T) or _default_steps(problem, eta * curvature, eta * gradient, unit)

    use_gram = residual_bound is None and gradient_bound is None and prefers_gram(problem.shape, T)
    bound = 2 * gradient * rounding_factor(problem.shape, use_gram)
    std, guarantee = calibrate(bound, problem.epsilon, problem.delta, unit=problem.unit, steps=T)
    noise = Sums(std, gradient, problem.N)
    plan = Descent(
        problem.shape,
        C,
        G,
        R,
        eta,
        lam,
        T,
        noise,
        residual_bound,
        gradient_bound,
        use_gram=use_gram,
    )
    settings = {"lam": lam, "T": T, "label_bound": C, "feature_bound": G, "radius": R}
    clips = {"residual_bound": residual_bound, "gradient_bound": gradient_bound}
    derived = settings | {"step_size": eta} | clips
    return Mechanism(Partial(descend, plan), guarantee, derived, noise=EXACT)


def _default_steps(
    problem: Problem, contraction: float, longest_step: float, head_unit: float
) -> int:
    """Return the steps until the start is forgotten, or until noise has carried Γ far enough.

    Args:
        problem: The public sizes and budget.
        contraction: The share of the start that a step forgets. It is forgotten to 1/√N.
        longest_step: The step size times the bound on one prompt's gradient.
        head_unit: The usual target over the usual ‖Z‖.
    """
    steps = min(0.5 * math.log(problem.N + 1) / contraction, _MOST_DERIVED_STEPS)
    if noise := gradient_noise(problem):
        # Γ starts at zero, so it must move some way however large the noise is.
        drift = max(allowed_drift(problem), 0.3) * head_unit
        steps = min(steps, drift / (longest_step * noise))
    return math.ceil(steps)


def paper_label_bound(N: int, L: int) -> float:
    """Return the paper's bound on the labels, C = √(2 ln NL)."""
    return math.sqrt(2 * math.log(max(N * L, 2)))


@with_neighbours(one_step_neighbours)
def published(
    problem: Problem,
    *,
    lam: float | None = None,
    T: int | None = None,
    label_bound: float | None = None,
    feature_bound: float | None = None,
    radius: float | None = None,
    step_size: float | None = None,
    step_factor: float | None = None,
) -> Mechanism:
    """The descent of arXiv 2504.16000, with the noise and the constants that its authors ran.

    Its guarantee is what that noise really gives, which is usually far below the asked ε. An
    option that is left out follows the paper's rule.

    Args:
        problem: The public sizes and budget.
        lam: The ridge penalty λ; 5 by default.
        T: The steps; by default 2.5·ln N/−ln(1 − ηλ).
        label_bound: All labels are clipped to ±C; by default √(2 ln NL).
        feature_bound: Each ‖Z‖ is clipped to G; by default (C/√L)(1 + (ln N/D²)^¼).
        radius: Γ is projected to this norm R; by default C²√(N/L)/λ.
        step_size: η; by default f·2λ/(3(λ + G²)²).
        step_factor: That f; 0.95 by default.
    """
    N, L, D = problem.N, problem.L, problem.D
    if L is None:
        raise InputError("method published takes its constants from a public length; give L")
    lam = checked_scale("lam", lam) or 5.0
    f = checked_scale("step_factor", step_factor) or 0.95
    C = checked_scale("label_bound", label_bound) or paper_label_bound(N, L)
    usual_G = C / math.sqrt(L) * (1 + (math.log(N) / D**2) ** 0.25)
    G = checked_scale("feature_bound", feature_bound) or usual_G
    R = checked_scale("radius", radius) or C**2 * math.sqrt(N / L) / lam
    eta = checked_scale("step_size", step_size) or f * 2 * lam / (3 * (lam + G**2) ** 2)
    T = checked_count("T", T) or _paper_steps(N, eta * lam)

    multiplier = T * math.sqrt(2 * math.log(1.25 * T / problem.delta)) / problem.epsilon
    use_gram = prefers_gram(problem.shape, T)
    # The noise is the paper's, so the allowance for rounding comes out of the guarantee.
    margin = rounding_factor(problem.shape, use_gram)
    std, guarantee = certify(
        sensitivity(C, G, R) * margin,
        multiplier / margin,
        problem.delta,
        unit=problem.unit,
        steps=T,
    )
    noise = Sums(std, sensitivity(C, G, R) / 2, N)
    plan = Descent(
        problem.shape, C, G, R, eta, 2 * lam, T, noise, as_published=True, use_gram=use_gram
    )
    settings = {"lam": lam, "T": T, "label_bound": C, "feature_bound": G, "radius": R}
    settings |= {"step_size": eta, "step_factor": f}
    return Mechanism(Partial(descend, plan), guarantee, settings, noise=EXACT)


def _paper_steps(N: int, contraction: float) -> int:
    """Return the paper's T, for steps that each forget this share of the start."""
    if contraction >= 1:
        raise InputError(f"the paper's T needs step_size·lam < 1, got {contraction:g}; give T")
    steps = 2.5 * math.log(N) / -math.log1p(-contraction)
    if steps > _MOST_PAPER_STEPS:
        raise InputError(f"at this lam the paper's rule asks for {steps:.2g} steps; give T")
    return max(1, math.floor(steps))
