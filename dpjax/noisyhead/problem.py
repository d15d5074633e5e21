"""The public facts that every method starts from, and the hardest neighbours for its audit."""

import dataclasses
import functools
import math

import numpy as np

from dpjax.errors import InputError, count, positive
from dpjax.limits import check_limit
from dpjax.noisyhead.prompts import Prompts, Shape
from dpjax.privacy import Neighbours, gaussian_multiplier
from dpjax.privacy.accounting import check_budget

# Small steps, so that no step is forgotten or projected, and a radius that leaves C to rule.
_TIGHT = {"label_bound": 1, "feature_bound": 1, "radius": 0.01, "step_size": 1e-4, "lam": 1, "T": 3}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """What is public about learning from N prompts.

    A mechanism for it takes a key and `Prompts` or `Features`; `featurize` turns either into
    `Features`. Its release has `predict(features)`, which returns one answer a prompt.

    Attributes:
        N: The number of prompts.
        L: Their length, or None if that is not public.
        D: Their dimension.
        epsilon: The budget. `inf` asks for no noise.
        delta: Between 0 and 1.
        unit: What the guarantee calls one prompt.
        label_bound: A bound that suits the targets, if one is known; see `bounds`.
        feature_bound: The same for ‖Z‖.
        input_norm: The usual ‖x‖.
        bounded: For a table, which features and whether the target are known to be about 1.
    """

    N: int
    L: int | None
    D: int
    epsilon: float
    delta: float
    unit: str = "prompt"
    label_bound: float | None = None
    feature_bound: float | None = None
    input_norm: float = 1.0
    bounded: tuple[bool, ...] = ()

    def __post_init__(self) -> None:
        epsilon, delta = check_budget(self.epsilon, self.delta)
        L = None if self.L is None else count("L", self.L)
        N, D = count("N", self.N), count("D", self.D)
        vars(self).update(N=N, L=L, D=D, epsilon=epsilon, delta=delta)

    @property
    def shape(self) -> Shape:
        """The N and D that the training prompts must have."""
        return Shape(self.N, self.D)

    def bounds(
        self, label_bound: float | None = None, feature_bound: float | None = None
    ) -> tuple[float, float]:
        """Return the bounds to clip the targets and ‖Z‖ to. The data may pass them.

        Where none is known they suit the paper's model, at three and two times the typical size.
        There E y² = 1 and E‖Z‖² = (1 − 1/L)/D + 1/L.

        Args:
            label_bound: A C to use in place of the problem's.
            feature_bound: A G to use in place of the problem's.

        Returns:
            C and G.
        """
        inverse_length = 1 / self.L if self.L else 0
        typical = math.sqrt((1 - inverse_length) / self.D + inverse_length)
        return (
            checked_scale("label_bound", label_bound) or self.label_bound or 3.0,
            checked_scale("feature_bound", feature_bound) or self.feature_bound or 2 * typical,
        )


def checked_scale(name: str, value: float | None) -> float | None:
    """Return an option that is a positive number, or None if it was left out."""
    if value is None:
        return None
    number, low, high = positive(name, value), 1e-12, 1e12  # squares must fit float32
    if not low <= number <= high:
        raise InputError(f"{name} must be from {low:g} to {high:g}, got {value}")
    return number


def checked_count(name: str, value: int | None) -> int | None:
    """Return an option that is a whole number, or None if it was left out."""
    return None if value is None else check_limit("noisyhead", name, count(name, value))


def default_penalty(feature_bound: float) -> float:
    """Return a λ that keeps the objective strictly convex, and is too small to bias the head."""
    return 1e-5 * feature_bound**2


def default_clip(label_bound: float, feature_bound: float) -> float:
    """Return a bound on one prompt's gradient, a little under its usual norm at Γ = 0.

    That norm is (C/3)(G/2). A looser bound adds noise for the sake of a few prompts, and a much
    tighter one fits the targets' median in place of their mean.
    """
    return label_bound * feature_bound / 8


def gradient_noise(problem: Problem) -> float:
    """Return the noise on a mean of gradients of norm 1, if one release took the whole budget."""
    return 2 * gaussian_multiplier(problem.epsilon, problem.delta) / problem.N


def allowed_drift(problem: Problem) -> float:
    """Return how far noise may carry an entry of Γ in a whole descent, for Z and y of size 1.

    A longer descent learns weaker directions, and gathers more noise. With a drift of τ, each of
    the D² directions adds about τ·`gradient_noise` to the risk. This holds their sum to a twentieth
    of the targets' variance, and stops at a few times the best head's entries, which are about √D.
    """
    most = 4 * math.sqrt(problem.D)
    return 0.05 / max(gradient_noise(problem) * problem.D**2, 0.05 / most)


def neighbours(
    epsilon: float, delta: float, N: int = 8, L: int = 1, D: int = 2
) -> dict[str, Neighbours]:
    """Return pairs in which the planted prompt's target, query or examples change."""
    prompts = functools.partial(_planted_prompts, N, L, D)

    def pair(other: Prompts, **options: float) -> Neighbours:
        problem = Problem(N=N, L=L, D=D, epsilon=epsilon, delta=delta)
        return Neighbours(problem, prompts(), other, options=options)

    return {
        "opposite targets": pair(prompts(target=-1), **_TIGHT),
        # The angle at which ZᵀZ and Zᵀy move most, together.
        "turned features": pair(prompts(math.acos(0.25), target=-1)),
        "opposite examples": pair(prompts(example=-1)),
        "clipped residuals": pair(
            prompts(target=-1), **_TIGHT | {"radius": 10, "residual_bound": 0.5}
        ),
    }


def one_step_neighbours(
    epsilon: float, delta: float, N: int = 8, L: int = 1, D: int = 2
) -> dict[str, Neighbours]:
    """Return a pair for a descent from a random start, which one step at a large λ forgets."""
    pair = neighbours(epsilon, delta, N, L, D)["opposite targets"]
    return {"opposite targets": pair._replace(options=_TIGHT | {"lam": 5000, "T": 1})}


def crowded_neighbours(
    epsilon: float, delta: float, N: int = 128, L: int = 2, D: int = 2
) -> dict[str, Neighbours]:
    """Return pairs among ordinary prompts, as a method that shrinks gives zero among empty ones."""
    rng = np.random.default_rng(0)
    x = rng.choice([-1.0, 1.0], (N, L + 1, D)) / math.sqrt(D)
    y = x.sum(-1) + np.einsum("nld,nd->nl", x, rng.normal(size=(N, D))) / 2
    problem = Problem(N=N, L=L, D=D, epsilon=epsilon, delta=delta)

    def planted(example: float, target: float) -> Prompts:
        x[0], y[0] = 1e3, [*[example] * L, target]
        return Prompts(*(part.copy() for part in (x[:, :L], y[:, :L], x[:, L], y[:, L])))

    return {
        "opposite targets": Neighbours(problem, planted(1e3, 3e9), planted(1e3, -3e9)),
        "opposite examples": Neighbours(problem, planted(1e6, 3e12), planted(-1e6, 3e12)),
    }


def canary_neighbours(
    epsilon: float, delta: float, N: int = 8, L: int = 1, D: int = 2
) -> dict[str, Neighbours]:
    """Return pairs for DP-SGD, whose planted prompt has its gradient clipped at every step."""

    def pair(T: int) -> Neighbours:
        # Steps large enough to stand out from the random start.
        options = {"T": T, "batch_size": max(N // 2, 1), "step_size": 0.4 / T, "layers": 1}
        problem = Problem(N=N, L=L, D=D, epsilon=epsilon, delta=delta)
        return Neighbours(
            problem,
            _planted_prompts(N, L, D),
            _planted_prompts(N, L, D, target=-1),
            options=options,
        )

    return {"a canary in one step": pair(1), "a canary in four": pair(4)}


def _planted_prompts(
    N: int, L: int, D: int, angle: float = 0, target: int = 1, example: int = 1
) -> Prompts:
    """Return empty prompts but for the first, whose query lies at `angle` to its examples."""
    x, y, query, targets = np.zeros((N, L, D)), np.zeros((N, L)), np.zeros((N, D)), np.zeros(N)
    x[0, :, 0], y[0], targets[0] = 1e3, example * 1e3, target * 1e9
    query[0, :2] = [math.cos(angle), math.sin(angle)][:D]
    return Prompts(x, y, query, targets)
