"""Rules that turn the logits of many records into one token: the methods of this family."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.errors import InputError, count, fraction, positive, real
from dpjax.privacy import Family, Guarantee, Mechanism, Neighbours, calibrate
from dpjax.privacy.accounting import check_budget, check_sampling
from dpjax.privacy.noise import noisy_sums
from dpjax.privacy.release import EXACT, FLOATS
from dpjax.privacy.sampling import ADD_REMOVE, REPLACE
from dpjax.privacy.store import FALSE_ANSWERS

UNIT = "record"
ABSTAIN = -1
"""What a rule returns in place of a token, when too few records agree."""
_STEPS = 2**10  # of a whole vote. Whole numbers add up exactly, in any order
_LARGEST_EPSILON = 1e6  # stands for no privacy, in a rule that samples


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """What is public about choosing tokens.

    A mechanism for it takes a key and `Logits`, and returns one token, or −1 to abstain. Its
    guarantee must cover `tokens` such calls together.

    Attributes:
        V: The size of the vocabulary.
        epsilon: The budget of all the calls. `inf` asks for no privacy.
        delta: Likewise.
        tokens: The most calls that one record takes part in.
        crowd: About how many records are expected in a call. It is never their real number.
    """

    V: int
    epsilon: float
    delta: float
    tokens: int = 1
    crowd: int = 50

    def __post_init__(self) -> None:
        epsilon, delta = check_budget(self.epsilon, self.delta)
        sizes = {name: count(name, getattr(self, name)) for name in ("V", "tokens", "crowd")}
        vars(self).update(sizes, epsilon=epsilon, delta=delta)


class Logits(NamedTuple):
    """What the model says of the next token.

    Attributes:
        records: With each record in its prompt, (N, V). They are private, and N may be 0.
        public: With no record, (V,).
    """

    records: ArrayLike
    public: ArrayLike


def vote(
    problem: Problem,
    *,
    adjacency: str = REPLACE,
    temperature: float = 0.5,
    false_tokens: float = FALSE_ANSWERS,
) -> Mechanism:
    """Add up the records' probabilities with Gaussian noise, and take a token that stands out.

    Args:
        problem: The public sizes and budget.
        adjacency: "replace-one" or "add_remove", which needs √2 times less noise.
        temperature: Of each record's softmax. A lower one makes its vote more decided.
        false_tokens: The chance that noise alone makes some token stand out.
    """
    adjacency = check_sampling(1, adjacency, problem.delta)[1]
    apart = 1 if adjacency == ADD_REMOVE else math.sqrt(2)  # no probability is negative
    std, guarantee = calibrate(
        apart * _STEPS,
        problem.epsilon,
        problem.delta,
        unit=UNIT,
        steps=problem.tokens,
        adjacency=adjacency,
    )
    least = -std * scipy.special.ndtri(fraction("false_tokens", false_tokens) / problem.V)
    kernel = Partial(_vote, *_floats(std, least, positive("temperature", temperature)))
    settings = {"records_needed": least / _STEPS}
    return Mechanism(kernel, guarantee, settings, noise=EXACT, private=_records)


def dp_rag(problem: Problem, *, public_weight: float = 0.01) -> Mechanism:
    """Sample from the records' probabilities, each over its largest (DP-RAG, arXiv 2412.19291).

    Args:
        problem: The public sizes and budget.
        public_weight: Of the logits with no record, ω.
    """
    spread, guarantee = _spread_for(problem)
    kernel = Partial(_dp_rag, *_floats(spread, real("public_weight", public_weight)))
    return Mechanism(kernel, guarantee, {"epsilon_token": spread}, noise=FLOATS, private=_records)


def invisible_ink(problem: Problem, *, temperature: float = 1.0, top_k: int = 100) -> Mechanism:
    """Sample from public logits, moved by the records' clipped ones (arXiv 2507.02974).

    Args:
        problem: The public sizes and budget. The records' sum is divided by its `crowd`.
        temperature: Of the sampling, τ.
        top_k: Only tokens that records could lift among the likeliest `top_k` public ones.
    """
    spread, guarantee = _spread_for(problem)
    clip = spread * problem.crowd * positive("temperature", temperature) / 2
    rank = min(count("top_k", top_k), problem.V)
    numbers = _floats(spread, clip, temperature, 2 * clip / problem.crowd)
    kernel = Partial(_invisible_ink, *numbers, np.int32(rank))
    return Mechanism(kernel, guarantee, {"clip": clip}, noise=FLOATS, private=_records)


def _spread_for(problem: Problem) -> tuple[float, Guarantee | None]:
    """Return how far one record may move the tokens' scores apart, and the guarantee of that.

    Sampling from their softmax is then spread-DP and (spread²/8)-zCDP (arXiv 2004.07223). This
    takes the better of the two over all the tokens, with the conversion of arXiv 2004.00010.
    """
    epsilon, delta = problem.epsilon, problem.delta
    if epsilon > _LARGEST_EPSILON:
        return _LARGEST_EPSILON, None
    orders = 1 + np.geomspace(1e-3, 1e6, 2000)
    rhos = (epsilon - np.log1p(-1 / orders) + np.log(orders * delta) / (orders - 1)) / orders
    spread = max(epsilon / problem.tokens, math.sqrt(8 * max(rhos.max(), 0) / problem.tokens))
    return spread * (1 - 1e-5), Guarantee(epsilon, delta, UNIT, ADD_REMOVE)


def _floats(*numbers: float | np.floating) -> list[np.float32]:
    return [np.float32(number) for number in numbers]


def _records(data: Logits) -> ArrayLike:
    return data[0]


def _total(ballot: Callable[[jax.Array], jax.Array], records: ArrayLike) -> jax.Array:
    """Return the sum of the records' ballots, from 0 to 1 for each token, in whole steps.

    One record is handled at a time, so that no rounding depends on how many there are.
    """

    def add(total: jax.Array, logits: jax.Array) -> tuple[jax.Array, None]:
        steps = jnp.floor(jnp.clip(ballot(logits), 0, 1) * _STEPS)
        return total + jnp.where(jnp.isnan(steps).any(), 0, steps).astype(jnp.int32), None

    rows = jnp.asarray(records, jnp.float32)
    # The compiler would remove a loop of one turn. A row of NaN casts no ballot.
    rows = jnp.pad(rows, [(0, max(2 - len(rows), 0)), (0, 0)], constant_values=jnp.nan)
    return jax.lax.scan(add, jnp.zeros(rows.shape[1], jnp.int32), rows)[0]


@jax.jit
def _vote(
    std: jax.Array, least: jax.Array, temperature: jax.Array, key: jax.Array, data: Logits
) -> jax.Array:
    # Rounded down, a ballot's steps add up to _STEPS at most, which bounds its norm too.
    total = _total(lambda logits: jax.nn.softmax(logits / temperature), data[0])
    noisy = noisy_sums(key, total, std)
    return jnp.where(noisy.max() > least, noisy.argmax(), ABSTAIN)


@jax.jit
def _dp_rag(spread: jax.Array, weight: jax.Array, key: jax.Array, data: Logits) -> jax.Array:
    # The paper also centres each ballot, which no softmax can notice.
    total = _total(lambda logits: jnp.exp(logits - logits.max()), data[0])
    return _sample(key, weight * jnp.asarray(data[1]) + _scores(total, spread))


@jax.jit
def _invisible_ink(
    spread: jax.Array,
    clip: jax.Array,
    temperature: jax.Array,
    margin: jax.Array,
    rank: jax.Array,
    key: jax.Array,
    data: Logits,
) -> jax.Array:
    public = jnp.asarray(data[1], jnp.float32)
    total = _total(lambda logits: (logits - public) / (2 * clip) + 0.5, data[0])
    allowed = public >= jnp.sort(public)[-rank] - margin
    return _sample(key, jnp.where(allowed, public / temperature + _scores(total, spread), -jnp.inf))


def _scores(total: jax.Array, spread: jax.Array) -> jax.Array:
    return (total - total.max()) * (spread / _STEPS)  # the leaders keep all their digits


_sample = functools.partial(jax.random.categorical, mode="high")


def neighbours(epsilon: float, delta: float, N: int = 3, V: int = 2) -> dict[str, Neighbours]:
    """Return records that are sure of their tokens, of which one changes its mind."""
    if V < 2:
        raise InputError("the neighbours need V=2 or more")
    sure = np.float32(1e4) * (2 * np.eye(V, dtype=np.float32) - 1)
    problem, public = Problem(V=V, epsilon=epsilon, delta=delta), np.zeros(V, np.float32)

    def among(others: list[int]) -> Neighbours:
        a, b = (Logits(sure[[token, *others]], public) for token in (0, 1))
        # With the usual threshold, so few records would nearly always abstain.
        return Neighbours(problem, a, b, options={"false_tokens": 0.99})

    # A rule that takes its candidates from the records fails on the second pair alone.
    tied, agreed = [i % 2 for i in range(N - 1)], [0] * (N - 1)
    return {"a changed vote": among(tied), "a lone vote": among(agreed)}


FAMILY = Family(
    name="generation",
    problem=Problem,
    methods={each.__name__: each for each in (vote, dp_rag, invisible_ink)},
    neighbours=neighbours,
)
"""Its problem, token rules and hardest neighbours."""
