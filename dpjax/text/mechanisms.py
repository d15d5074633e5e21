"""The public problem, and three ways to replace a token: `exponential`, `truncated`, `laplace`.

The first two draw y with a chance proportional to exp(−ε·min(d(x, y), cap)/2). `laplace` adds noise
of density ∝ exp(−ε‖z‖) to the embedding, and takes the nearest token. A fresh key draws exactly, by
`exact_samplers`. A seeded key, which is for experiments, draws in float32.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.errors import InputError, positive
from dpjax.privacy import Guarantee, Mechanism, Neighbours, noise, secure_keys
from dpjax.privacy.arrays import Sizes, einsum
from dpjax.privacy.exactness import mark_exact
from dpjax.privacy.guarantee import METRIC
from dpjax.privacy.release import EXACT
from dpjax.pytrees import is_compiling, is_known
from dpjax.text import exact_samplers, sampling
from dpjax.text.sampling import LEAST_BLOCK, Law, block_size, draw_tokens
from dpjax.text.vocabulary import (
    Table,
    Vocabulary,
    distances,
    is_own,
    make_table,
    squares_by_product,
    to_host,
    typical_distance,
)

_LAPLACE_BLOCK = 512  # tokens at once
_ROWS_AT_ONCE = 2048  # rows at once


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

    table: Any  # a Table, once it is built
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


def exponential(problem: Problem) -> Mechanism:
    """Replace each token x by y with a chance proportional to exp(−ε·d(x, y)/2)."""
    return _weighted(problem, np.inf)


def truncated(problem: Problem, *, cap: float | None = None) -> Mechanism:
    """Like `exponential`, with all far tokens equally likely.

    Args:
        problem: The public embeddings and budget.
        cap: A distance counts up to this; by default the vocabulary's median distance.
    """
    cap = typical_distance(problem.table) if cap is None else positive("cap", cap)
    return _weighted(problem, cap, cap=cap)


def _weighted(problem: Problem, most: float, /, **settings: float) -> Mechanism:
    """Return the mechanism that draws by weights, counting a distance up to `most`."""
    # A special token is not its own nearest, so float64 must be able to tell which token is.
    if problem.guarantee and not np.asarray(problem.table.drawable).all():
        diameter = 2 * math.sqrt(np.asarray(problem.table.squares).max())
        if problem.epsilon * diameter * exact_samplers.rounding_error(problem.D) > 1:
            raise InputError(f"epsilon={problem.epsilon:g} is too large for embeddings this long")
    return _mechanism_of(problem, perturb_by_weights, _rounded_down(most), **settings)


def law_of(mechanism: Mechanism) -> Law | None:
    """Return the function from tokens to their `weights`, or None for another kind of mechanism."""
    step = perturbation_of(mechanism)
    return (
        functools.partial(weights, *step.args) if step and step.func is perturb_by_weights else None
    )


@jax.jit
def weights(table: Table, epsilon: ArrayLike, cap: ArrayLike, tokens: jax.Array) -> jax.Array:
    """Return each token's row of weights, scaled so that the largest is 1."""
    capped = jnp.where(table.drawable, jnp.minimum(distances(table, tokens), cap), jnp.inf)
    return jnp.exp((capped.min(1, keepdims=True) - capped) * epsilon / 2)


@jax.jit
def quick_weights(table: Table, epsilon: ArrayLike, cap: ArrayLike, tokens: jax.Array) -> jax.Array:
    """Return `weights` in one pass, with an inf for a special token or one with a near twin."""
    squares, margins = squares_by_product(table, tokens)
    rows = jnp.exp(jnp.minimum(jnp.sqrt(squares), cap) * (epsilon / -2))
    others = jnp.where(table.drawable, jnp.where(margins > 0, rows, jnp.inf), 0)
    return jnp.where(is_own(table, tokens), jnp.where(table.drawable, 1, jnp.inf), others)


@jax.jit
def device_bounds(table: Table, epsilon: ArrayLike, cap: ArrayLike, tokens: jax.Array) -> jax.Array:
    """Bound each token's weights from above, on the device."""
    products = einsum("td,vd->tv", table.rows[tokens], table.rows)
    return exact_samplers.rough_bounds(table, epsilon, cap, tokens, products)


def perturb_by_weights(
    table: Table,
    epsilon: ArrayLike,
    cap: ArrayLike,
    key: jax.Array,
    tokens: jax.Array,
    progress: Callable[[int], None] = lambda _: None,
) -> jax.Array:
    """Replace each token by one that is drawn by its weights."""
    traced = not all(map(is_known, (key, tokens, epsilon, table.rows))) or is_compiling()
    long = not traced and block_size(len(table.rows), len(tokens)) > LEAST_BLOCK
    if secure_keys.is_strong(key):
        # Bounds that round in another way could draw other tokens, so they need another key.
        label = "on the device" if long else "on the host"
        key = secure_keys.bind(
            key, tokens, epsilon, cap, table.squares, table.drawable, label=label
        )
        arrays = table, epsilon, cap, jax.random.key_data(key), tokens
        if traced:
            like = jax.ShapeDtypeStruct(tokens.shape, jnp.int32)
            return secure_keys.on_host(_draw_by_rejection, like, *arrays, each=True)
        rough = functools.partial(device_bounds, table, epsilon, cap) if long else None
        draw_now = functools.partial(_draw_by_rejection, rough=rough, progress=progress)
        return jnp.asarray(draw_now(*jax.tree.map(np.asarray, arrays)))

    bits = jax.random.bits(key, (len(tokens), 2), jnp.uint32)
    if traced:  # the distinct tokens are not known, so each position gets a row
        # With no callback to the host, an audit can compile its many runs together.
        return sampling.draw_under_jit(weights(table, epsilon, cap, tokens), bits)
    laws: list[Law] = [functools.partial(weights, table, epsilon, cap)]
    if long:
        laws.insert(0, functools.partial(quick_weights, table, epsilon, cap))
    draw = functools.partial(_draw_seeded, np.asarray(bits))
    return jnp.asarray(draw_tokens(laws, draw, np.asarray(tokens), len(table.rows), progress))


def _draw_by_rejection(
    table: Table,
    epsilon: np.ndarray,
    cap: np.ndarray,
    words: np.ndarray,
    tokens: np.ndarray,
    rough: Law | None = None,
    progress: Callable[[int], None] = lambda _: None,
) -> np.ndarray:
    """Return exact draws on the host, from the key's `words`."""
    (seed,) = secure_keys.seeds_of(words)
    sampler = exact_samplers.Sampler(to_host(table), float(epsilon), float(cap), seed)
    laws = [rough or sampler.rough_bounds, sampler.tight_bounds]
    return draw_tokens(laws, sampler.draw, tokens, len(table.rows), progress)


def _draw_seeded(
    bits: np.ndarray,
    tokens: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
    which: np.ndarray,
    places: np.ndarray,
) -> np.ndarray:
    """Return a seeded key's draws for one block of rows."""
    return sampling.draw_on_host(rows, sums, which, bits[places])


def laplace(problem: Problem) -> Mechanism:
    """Add noise to each token's embedding, and send the nearest token (arXiv 2610.13132)."""
    return _mechanism_of(problem, perturb_by_laplace)


def unit_noise(key: jax.Array, size: int, dim: int) -> jax.Array:
    """Return noise for ε=1: a uniform direction times a radius from Gamma(dim)."""
    direction_key, radius_key = jax.random.split(key)
    normal = noise.standard_normal(direction_key, (size, dim), jnp.float32)
    radius = noise.exponential(radius_key, (size, dim), jnp.float32).sum(1, keepdims=True)
    return normal * radius / jnp.maximum(jnp.linalg.norm(normal, axis=1, keepdims=True), 1e-20)


def nearest(table: Table, points: jax.Array) -> jax.Array:
    """Return the token nearest to each point, scoring the table in parts that fit the cache."""
    offsets = jnp.where(table.drawable, table.squares / 2, jnp.inf)
    V, size = len(offsets), min(len(offsets), _ROWS_AT_ONCE)

    def best_of(first: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows, shift = (jax.lax.dynamic_slice_in_dim(x, first, size) for x in (table.rows, offsets))
        scores = einsum("td,vd->tv", points, rows) - shift
        top = scores.max(1)
        # A maximum and a search vectorise on a CPU, and argmax does not.
        return top, first + jnp.where(scores >= top[:, None], jnp.arange(size), size - 1).min(1)

    tops, tokens = jax.lax.map(best_of, jnp.minimum(jnp.arange(0, V, size), V - size))
    return jnp.take_along_axis(tokens, tops.argmax(0)[None], 0)[0].astype(jnp.int32)


def perturb_by_laplace(
    table: Table,
    epsilon: ArrayLike,
    key: jax.Array,
    tokens: jax.Array,
    progress: Callable[[int], None] = lambda _: None,
) -> jax.Array:
    """Replace each token by the one nearest to its noisy embedding."""
    if secure_keys.is_strong(key):
        key = secure_keys.bind(key, tokens, epsilon, table.squares, table.drawable, label="laplace")
        arrays = table, epsilon, jax.random.key_data(key), tokens
        if all(map(is_known, jax.tree.leaves(arrays))):
            draw_now = functools.partial(_draw_nearest_exactly, progress=progress)
            return jnp.asarray(draw_now(*jax.tree.map(np.asarray, arrays)))
        like = jax.ShapeDtypeStruct(tokens.shape, jnp.int32)
        return secure_keys.on_host(_draw_nearest_exactly, like, *arrays, each=True)

    size, parts = min(len(tokens), _LAPLACE_BLOCK), []
    blocks = jnp.pad(tokens, (0, -len(tokens) % size)).reshape(-1, size)
    for number, block_key in enumerate(jax.random.split(key, len(blocks))):
        parts.append(
            jax.block_until_ready(_laplace_block(table, epsilon, block_key, blocks[number]))
        )
        progress(min(size, len(tokens) - number * size))
    return jnp.concatenate(parts)[: len(tokens)]


def _draw_nearest_exactly(
    table: Table,
    epsilon: np.ndarray,
    words: np.ndarray,
    tokens: np.ndarray,
    progress: Callable[[int], None] = lambda _: None,
) -> np.ndarray:
    """Return exact draws on the host, from the key's `words`."""
    parts = []
    for first in range(0, len(tokens), _LAPLACE_BLOCK):
        seed = secure_keys.stream(secure_keys.seeds_of(words)[0], ("block", first), 32)
        block = tokens[first : first + _LAPLACE_BLOCK]
        parts.append(exact_samplers.draw_nearest(to_host(table), float(epsilon), seed, block))
        progress(len(block))
    return np.concatenate(parts)


@jax.jit
def _laplace_block(
    table: Table, epsilon: ArrayLike, key: jax.Array, tokens: jax.Array
) -> jax.Array:
    shift = unit_noise(key, len(tokens), table.rows.shape[1])
    return nearest(table, table.rows[tokens] + shift / epsilon)


# What all three share.


def _mechanism_of(
    problem: Problem, perturb: Callable[..., jax.Array], *more: ArrayLike, **settings: float
) -> Mechanism:
    """Make a mechanism of `perturb(table, epsilon, *more, key, tokens, progress)`.

    With a fresh key, `perturb` must draw from its law exactly.
    """
    step = (
        Partial(perturb, problem.table, _rounded_down(problem.epsilon), *more)
        if problem.guarantee
        else Partial(_unchanged)
    )
    return Mechanism(Partial(_run, step, problem.table), problem.guarantee, settings, noise=EXACT)


def _rounded_down(value: float) -> np.float32:
    """Return a float32 just below a positive number."""
    return np.nextafter(np.float32(value), np.float32(0))


def perturbation_of(mechanism: Mechanism) -> Partial | None:
    """Return the `perturb` of one of our mechanisms, or None for any other mechanism."""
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
    if perturb.func is _unchanged or not secure_keys.is_strong(key):
        return noisy
    return mark_exact(noisy, key, 1.0, clean)  # so that a method built on ours earns the label


def _unchanged(key: jax.Array, tokens: jax.Array, *progress: Callable[[int], None]) -> jax.Array:
    return tokens
