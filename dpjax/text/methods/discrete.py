"""The mechanisms `exponential` and `truncated`: P(y | x) ∝ exp(−ε·min(d(x, y), cap)/2).

A row of weights is computed for each distinct token, and drawn from by its inverse CDF.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.errors import positive
from dpjax.privacy import Mechanism, strong
from dpjax.privacy.mechanism import EXACT
from dpjax.pytrees import is_compiling, is_known
from dpjax.text import inversion
from dpjax.text.problem import Problem, perturbation_of, perturbing
from dpjax.text.rows import LEAST_BLOCK, Law, block_size, draw_tokens
from dpjax.text.table import Table, by_product, distances, is_own, typical_distance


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


def _weighted(problem: Problem, most: float, /, **settings: Any) -> Mechanism:
    # The weights are float32. Only distances up to a few times 1/ε carry any.
    reach = min(min(problem.epsilon, 1e9) * math.sqrt(np.asarray(problem.table.squares).max()), 256)
    width = max(1, problem.table.rows.shape[1] / 256)  # a longer product rounds more
    delta = problem.V * inversion.ERROR + 2.0**-20 * (1 + width * reach)
    return perturbing(problem, perturb, np.float32(most), delta=delta, noise=EXACT, **settings)


def law_of(mechanism: Mechanism) -> Callable[[Any], jax.Array] | None:
    """From tokens to their rows of `weights`, or None for a mechanism of another kind."""
    step = perturbation_of(mechanism)
    return functools.partial(weights, *step.args) if step and step.func is perturb else None


@jax.jit
def weights(table: Table, epsilon: ArrayLike, cap: ArrayLike, tokens: jax.Array) -> jax.Array:
    """Each token's row, scaled so that its largest weight is 1."""
    capped = jnp.where(table.drawable, jnp.minimum(distances(table, tokens), cap), jnp.inf)
    return jnp.exp((capped.min(1, keepdims=True) - capped) * epsilon / 2)


def quick_weights(table: Table, epsilon: ArrayLike, cap: ArrayLike, tokens: jax.Array) -> jax.Array:
    """`weights` in one pass. A token that is not drawable, or has a near twin, gets an inf."""
    squares, margins = by_product(table, tokens)
    rows = jnp.exp(jnp.minimum(jnp.sqrt(squares), cap) * (epsilon / -2))
    others = jnp.where(table.drawable, jnp.where(margins > 0, rows, jnp.inf), 0)
    return jnp.where(is_own(table, tokens), jnp.where(table.drawable, 1, jnp.inf), others)


@functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
def _written_over(spare: jax.Array, *arguments: Any) -> jax.Array:
    return quick_weights(*arguments)


def _quick_law(table: Table, epsilon: ArrayLike, cap: ArrayLike) -> Law:
    """A block lasts until the third call after it, which reuses its memory: new pages are slow."""
    blocks: list[jax.Array] = []

    def law(tokens: np.ndarray) -> jax.Array:
        shape = len(tokens), len(table.rows)
        spare = blocks.pop(0) if len(blocks) == 3 else jnp.empty(shape, jnp.float32)
        blocks.append(_written_over(spare, table, epsilon, cap, tokens))
        return blocks[-1]

    return law


def perturb(
    table: Table,
    epsilon: ArrayLike,
    cap: ArrayLike,
    key: jax.Array,
    tokens: jax.Array,
    progress: Callable[[int], None] = lambda _: None,
) -> jax.Array:
    traced = not all(map(is_known, (key, tokens, epsilon, table.rows))) or is_compiling()
    laws: list[Law] = [functools.partial(weights, table, epsilon, cap)]
    rounding = ""
    if not traced and block_size(len(table.rows), len(tokens)) > LEAST_BLOCK:
        laws.insert(0, _quick_law(table, epsilon, cap))
        rounding = "in one pass"
    if strong.is_strong(key):
        # Weights that round in another way could draw other tokens, so they need another key.
        source = jax.random.key_data(strong.bind(key, tokens, epsilon, cap, label=rounding))
    else:
        source = jax.random.bits(key, (len(tokens), 2), jnp.uint32)
    if not traced:
        arrays = map(np.asarray, (source, tokens, table.drawable))
        return jnp.asarray(draw_tokens(laws, progress, *arrays))
    # Under jit the distinct tokens are not known, so each position gets a row.
    rows = weights(table, epsilon, cap, tokens)
    if not strong.is_strong(key):
        return inversion.compiled(rows, source)
    like = jax.ShapeDtypeStruct(tokens.shape, jnp.int32)
    return strong.on_host(_from_rows, like, source, tokens, table.drawable, rows, each=True)


def _from_rows(
    words: np.ndarray, clean: np.ndarray, drawable: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    distinct, firsts = np.unique(clean, return_index=True)

    def law(tokens: np.ndarray) -> np.ndarray:
        return rows[firsts[np.searchsorted(distinct, tokens)]]

    return draw_tokens([law], lambda _: None, words, clean, drawable)
