"""The method `noisyhead`: the paper's descent with the slack removed."""

import math

from jax.tree_util import Partial

from dpjax.noisyhead.descent import Descent, allowance, descend, gram_pays, sensitivity
from dpjax.noisyhead.neighbours import neighbours
from dpjax.noisyhead.problem import Problem, checked_count, checked_scale, penalty
from dpjax.privacy import Mechanism, calibrate
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.release import EXACT

_MOST_DERIVED_STEPS = 1000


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
        lam: The ridge penalty λ; by default the size of the noise.
        T: The steps; by default enough to forget the start, up to 1,000.
        label_bound: Targets are clipped to ±C; by default the problem's.
        feature_bound: Each ‖Z‖ is clipped to G; by default the problem's.
        radius: Γ is projected to this norm R; by default the least that holds the optimum.
        step_size: η; by default 1/(λ + G²).
        residual_bound: Each residual is clipped to this; by default C/2 where λ is small.
        gradient_bound: Each prompt's gradient is clipped to this norm.
    """
    C, G = problem.bounds(label_bound, feature_bound)
    lam = checked_scale("lam", lam) or penalty(problem, G)
    # Both of these radii hold the optimum.
    R = checked_scale("radius", radius) or min(C * G / lam, C / math.sqrt(lam))
    eta = checked_scale("step_size", step_size) or 1 / (lam + G**2)
    T = checked_count("T", T)
    residual_bound = checked_scale("residual_bound", residual_bound)
    gradient_bound = checked_scale("gradient_bound", gradient_bound)
    if T is None:
        # Until the start is forgotten to 1/√N, if ‖Z‖ ≈ G/2 spreads over all D² directions.
        curvature = lam + (G / 2 / problem.D) ** 2
        T = math.ceil(min(0.5 * math.log(problem.N + 1) / (eta * curvature), _MOST_DERIVED_STEPS))
    if residual_bound is None and gradient_bound is None and R * G > C:
        # At a small λ the radius would set the noise, though real residuals are below C.
        residual_bound = C / 2

    use_gram = residual_bound is None and gradient_bound is None and gram_pays(problem.shape, T)
    bound = sensitivity(C, G, R, residual_bound, gradient_bound) * allowance(
        problem.shape, use_gram
    )
    std, guarantee = calibrate(bound, problem.epsilon, problem.delta, unit=problem.unit, steps=T)
    plan = Descent(
        problem.shape, C, G, R, eta, lam, T, std, residual_bound, gradient_bound, use_gram=use_gram
    )
    settings = {"lam": lam, "T": T, "label_bound": C, "feature_bound": G, "radius": R}
    clips = {"residual_bound": residual_bound, "gradient_bound": gradient_bound}
    derived = settings | {"step_size": eta} | clips
    return Mechanism(Partial(descend, plan), guarantee, derived, noise=EXACT)
