"""The method `published`: the descent with the constants that the authors ran."""

import math

from jax.tree_util import Partial

from dpjax.errors import InputError
from dpjax.noisyhead.descent import Descent, allowance, descend, gram_pays, sensitivity
from dpjax.noisyhead.neighbours import after_one_step
from dpjax.noisyhead.problem import Problem, checked_count, checked_scale
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.mechanism import Mechanism, certify
from dpjax.privacy.release import EXACT

_MOST_DERIVED_STEPS = 100_000


def paper_label_bound(N: int, L: int) -> float:
    """C = √(2 ln NL)."""
    return math.sqrt(2 * math.log(max(N * L, 2)))


@with_neighbours(after_one_step)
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
    use_gram = gram_pays(problem.shape, T)
    # The noise is the paper's, so the allowance for rounding comes out of the guarantee.
    margin = allowance(problem.shape, use_gram)
    std, guarantee = certify(
        sensitivity(C, G, R) * margin,
        multiplier / margin,
        problem.delta,
        unit=problem.unit,
        steps=T,
    )
    plan = Descent(
        problem.shape, C, G, R, eta, 2 * lam, T, std, as_published=True, use_gram=use_gram
    )
    settings = {"lam": lam, "T": T, "label_bound": C, "feature_bound": G, "radius": R}
    settings |= {"step_size": eta, "step_factor": f}
    return Mechanism(Partial(descend, plan), guarantee, settings, noise=EXACT)


def _paper_steps(N: int, contraction: float) -> int:
    if contraction >= 1:
        raise InputError(f"the paper's T needs step_size·lam < 1, got {contraction:g}; give T")
    steps = 2.5 * math.log(N) / -math.log1p(-contraction)
    if steps > _MOST_DERIVED_STEPS:
        raise InputError(f"at this lam the paper's rule asks for {steps:.2g} steps; give T")
    return max(1, math.floor(steps))
