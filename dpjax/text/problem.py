"""What is public about perturbing a text, and the checks that all its mechanisms share."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.errors import InputError, positive
from dpjax.privacy import Guarantee, Mechanism, Neighbours
from dpjax.privacy.arrays import Sizes
from dpjax.privacy.exactness import mark_exact
from dpjax.privacy.guarantee import METRIC
from dpjax.privacy.release import EXACT
from dpjax.privacy.secure_keys import is_strong
from dpjax.pytrees import is_known
from dpjax.text.vocabulary import Table, Vocabulary, make_table


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Problem:
    """What is public about perturbing a text.

    A mechanism for it takes a key and a vector of tokens, and returns as many noisy tokens.

    Attributes:
        table: The embeddings: `rows`, (V, D), and `drawable`, which is False for special tokens.
            It may be given as a vocabulary or a matrix.
        epsilon: The budget for each unit of distance between rows. `inf` asks for no noise.
        delta: Always 0.
    """

    table: Any
    epsilon: float
    delta: float = dataclasses.field(default=0.0, init=False)

    def __post_init__(self) -> None:
        table = self.table.table if isinstance(self.table, Vocabulary) else self.table
        epsilon = positive("epsilon", self.epsilon, allow_inf=True)
        if epsilon < math.inf and not 1e-9 <= epsilon <= 1e9:
            raise InputError(f"epsilon must be from 1e-9 to 1e9, got {epsilon:g}")
        vars(self).update(
            epsilon=epsilon, table=table if isinstance(table, Table) else make_table(table)
        )

    @property
    def V(self) -> int:
        """The number of tokens."""
        return int(self.table.rows.shape[0])

    @property
    def D(self) -> int:
        """The width of an embedding."""
        return int(self.table.rows.shape[1])

    @property
    def guarantee(self) -> Guarantee | None:
        """The metric guarantee that is asked for, or None at ε=inf."""
        if self.epsilon == math.inf:
            return None
        return Guarantee(self.epsilon, 0.0, "unit of embedding distance", METRIC)


def neighbours(epsilon: float, delta: float) -> dict[str, Neighbours]:
    """Return the hardest pair of texts: one has a lone token, and the other its neighbour."""
    # That step goes towards a crowd, so it lowers the lone token's weight and raises their sum.
    places = np.r_[0, 1, 2 + np.arange(30) / 100]
    problem = Problem(table=np.stack([places, np.zeros_like(places)], axis=1), epsilon=epsilon)
    pair = Neighbours(problem, np.array([0, 5]), np.array([1, 5]), 1.0, options={"cap": 2})
    return {"a step towards a crowd": pair}


def perturbing(
    problem: Problem, perturb: Callable[..., jax.Array], *more: ArrayLike, **settings: float
) -> Mechanism:
    """Make a mechanism of `perturb(table, epsilon, *more, key, tokens, progress)`.

    With a fresh key, `perturb` must draw from its law exactly.
    """
    step = (
        Partial(perturb, problem.table, rounded_down(problem.epsilon), *more)
        if problem.guarantee
        else Partial(_unchanged)
    )
    return Mechanism(Partial(_run, step, problem.table), problem.guarantee, settings, noise=EXACT)


def rounded_down(value: float) -> np.float32:
    """Return a float32 just below a positive number."""
    return np.nextafter(np.float32(value), np.float32(0))


def perturbation_of(mechanism: Mechanism) -> Partial | None:
    """Return the `perturb` that `perturbing` bound, or None for any other mechanism."""
    kernel = mechanism.kernel
    return kernel.args[0] if isinstance(kernel, Partial) and kernel.func is _run else None


def checked_tokens(tokens: ArrayLike, V: int, name: str = "tokens") -> np.ndarray | jax.Array:
    """Return the tokens as a vector, refusing any that are not whole numbers below V."""
    clean = Sizes().check(name, tokens, "length")
    clean = np.asarray(clean) if is_known(clean) else clean
    if clean.dtype.kind not in "iu":
        raise InputError(f"{name} must hold whole numbers, one for each token, got {clean.dtype}")
    if is_known(clean) and not 0 <= clean.min() <= clean.max() < V:
        raise InputError(f"{name} must hold token numbers from 0 to {V - 1}")
    return clean


def _run(
    perturb: Partial,
    table: Table,
    key: jax.Array,
    tokens: ArrayLike,
    *progress: Callable[[int], None],
) -> jax.Array:
    """Check the tokens, and return their perturbation."""
    clean = jnp.asarray(checked_tokens(tokens, len(table.rows)), jnp.int32)
    noisy = perturb(key, jnp.clip(clean, 0, len(table.rows) - 1), *progress)
    if perturb.func is _unchanged or not is_strong(key):
        return noisy
    return mark_exact(noisy, key, 1.0, clean)  # so that a method built on ours earns the label


def _unchanged(key: jax.Array, tokens: jax.Array, *progress: Callable[[int], None]) -> jax.Array:
    return tokens
