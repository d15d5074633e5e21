"""The family, and the short ways to use its methods."""

from typing import Any

import jax

from dpjax.errors import InputError
from dpjax.noisyhead.head import Head
from dpjax.noisyhead.methods.baselines import least_squares, ridge, zero
from dpjax.noisyhead.methods.dpsgd import dpsgd
from dpjax.noisyhead.methods.mixed import mixed, pooled
from dpjax.noisyhead.methods.noisyhead import noisyhead
from dpjax.noisyhead.methods.published import published
from dpjax.noisyhead.methods.scalar import scalar, shrunk
from dpjax.noisyhead.methods.transformer import transformer
from dpjax.noisyhead.neighbours import neighbours
from dpjax.noisyhead.problem import Problem
from dpjax.noisyhead.prompts import Features, Prompts, checked
from dpjax.privacy import Family, Mechanism, Method
from dpjax.privacy.ledger import check_delta
from dpjax.privacy.mechanism import make_release
from dpjax.privacy.sampling import ADD_REMOVE
from dpjax.privacy.secure_keys import is_strong

_PRIVATE = (shrunk, noisyhead, transformer, mixed, scalar, pooled, dpsgd, published)

FAMILY = Family(
    name="noisyhead",
    problem=Problem,
    methods={each.__name__: each for each in (*_PRIVATE, ridge, least_squares, zero)},
    neighbours=neighbours,
)
"""Its problem, methods and hardest neighbours."""


def mechanism(
    method: str | Method = "shrunk",
    *,
    N: int,
    L: int | None,
    D: int,
    epsilon: float,
    delta: float,
    unit: str = "prompt",
    **options: Any,
) -> Mechanism:
    """Set up private training of a head, from public values alone.

    The guarantee protects one prompt, with its examples, query and target (arXiv 2504.16000). The
    prompts must have this N and D. L only chooses defaults; the guarantee holds at any length.
    Options left out or None are derived, and one that the method does not have is an error.

    Args:
        method: A name in `FAMILY.methods`, `module:attr`, or a function of your own.
        N: The number of prompts.
        L: Their length, or None if that is not public.
        D: Their dimension.
        epsilon: The budget. `inf` means no noise and no guarantee.
        delta: Between 0 and 1.
        unit: What the guarantee calls one prompt.
        **options: `lam` (λ), `T`, `label_bound` (C), `feature_bound` (G), `radius` (R),
            `step_size` (η), `step_factor` (f), `residual_bound`, `gradient_bound`, and for
            `transformer` also `layers`, `heads`, `attention`, `batch_size` and `adjacency`.

    Returns:
        A mechanism: call it with a key and prompts to get a `Head`. Its `guarantee` is None for a
        method that is not private, such as `ridge`.

    Examples:
        >>> from dpjax import noisyhead
        >>> train = noisyhead.mechanism("dpsgd", N=1000, L=10, D=2, epsilon=1, delta=1e-5, T=20)
        >>> print(train.settings["T"], train.guarantee)
        20 (epsilon=1, delta=1e-05)-DP per prompt, replace-one
    """
    problem = Problem(N=N, L=L, D=D, epsilon=epsilon, delta=delta, unit=unit)
    return FAMILY.build(method, problem, **options)


def fit(
    key: jax.Array,
    prompts: Prompts | Features,
    *,
    epsilon: float,
    delta: float,
    method: str | Method = "shrunk",
    L: int | None = None,
    N: int | None = None,
    **options: Any,
) -> Head:
    """Train a linear attention head, or another method's model, on private prompts.

    It builds `mechanism` for the prompts' sizes, which are public, and calls it once. Under jit,
    every argument but the key and the prompts is static.

    Args:
        key: `dpjax.privacy.fresh_key()`, for a head that will be published.
        prompts: N prompts in D dimensions, with their targets.
        epsilon: The budget, for one prompt. `inf` means no noise and no guarantee.
        delta: Between 0 and 1.
        method: As for `mechanism`.
        L: The public length; by default the prompts' own. Prompts with a mask have none unless
            it is given here.
        N: Only with `adjacency="add_remove"`, which hides their number: a public estimate of it.
        **options: As for `mechanism`.

    Returns:
        The head, with its guarantee. A release of your own type comes in an `OwnRelease`.

    Examples:
        Each prompt's labels are y = w·x, for a w of its own.

        >>> import numpy as np
        >>> from dpjax import noisyhead, privacy
        >>> rng = np.random.default_rng(0)
        >>> x = rng.choice([-1.0, 1.0], (2000, 5, 1))
        >>> y = rng.normal(size=(2000, 1)) * x[..., 0]
        >>> prompts = noisyhead.Prompts(x[:, 1:], y[:, 1:], query=x[:, 0], target=y[:, 0])
        >>> head = noisyhead.fit(privacy.seeded_key(0), prompts, epsilon=1, delta=1e-5)
        >>> print(head.guarantee)
        (epsilon=1, delta=1e-05)-DP per prompt, replace-one
        >>> abs(head.gamma.item() - 1) < 0.1  # the best head here is Γ = 1
        True
    """
    prompts, (size, length, D) = checked(prompts)
    if not (N or size) * D:
        raise InputError(f"prompts is empty: it has N={size} and D={D}")
    L = length if L is None else L
    sizes: dict[str, Any] = {"N": size if N is None else N, "L": L, "D": D}
    built = mechanism(method, **sizes, epsilon=epsilon, delta=delta, **options)
    check_public_size(built, N, size)
    if is_strong(key):
        check_delta(built.guarantee, size)
    return make_release(built, key, prompts, FAMILY.name)


def check_public_size(built: Mechanism, given: int | None, size: int) -> None:
    """Settings that follow from the true N would show whether someone was added."""
    if built.guarantee and built.guarantee.adjacency == ADD_REMOVE:
        if given is None:
            raise InputError("add_remove hides how many there are; give N, a public estimate")
    elif built.guarantee and given not in (None, size):
        raise InputError(f"N={given:,} is for adjacency=add_remove; the data has {size:,}")
