"""The method `per_query`: noise on each query's own numerator and normaliser, for any head size."""

import math
import threading
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.attention.blocks import Pair, fold_rows
from dpjax.attention.problem import (
    Box,
    Problem,
    Spec,
    as_domain,
    budget_of,
    check_context,
    check_queries,
    from_unit,
    neighbours,
    require_plain_rows,
    spec_of,
)
from dpjax.attention.sketch import FLOAT_BLOCK, ROUNDING
from dpjax.errors import InputError, count
from dpjax.privacy import Mechanism, calibrate
from dpjax.privacy.arrays import Sizes, as_float, as_pair, check_key, einsum
from dpjax.privacy.exact_sum import Split, add_exactly, in_blocks, sum_of_products
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.mechanism import low_signal_warning, warn
from dpjax.privacy.noise import with_gaussian_noise
from dpjax.privacy.release import EXACT
from dpjax.pytrees import Static, is_compiling, is_known

_NO_RELEASE = "per_query answers given queries and has no release; use attention.Session"


@with_neighbours(neighbours, "opposite values among many")
def per_query(
    problem: Problem,
    *,
    max_queries: int | None = None,
    logits: Box | tuple[float, float] | None = None,
) -> Mechanism:
    """Add Gaussian noise to each query's own numerator and normaliser, for heads of any size.

    Call it with a key and `(Q, K, V)`, for the answers. A weight is exp(logit − its bound).

    Args:
        problem: The public sizes, bounds and budget.
        max_queries: How many queries the budget covers; by default the problem's M.
        logits: They are clipped to this range; by default all that the bounds allow each query.
    """
    require_plain_rows(problem, "per_query")
    if max_queries is None and problem.M is None:
        raise InputError(f"{_NO_RELEASE}, for which the mechanism needs max_queries")
    spec, budget = spec_of(problem), budget_of(problem)
    max_queries = count("max_queries", problem.M if max_queries is None else max_queries)
    bound = spec.row_sensitivity(1, 0) * ROUNDING * budget.group
    std, guarantee = calibrate(bound, *budget[:2], unit=budget.unit, steps=max_queries)
    kernel = Partial(
        _answer, spec, Static((max_queries, _logit_range(spec, logits), logits is None)), std
    )
    settings = {"max_queries": max_queries, "noise_std": float(std)}
    settings |= _advice(spec, float(std), problem.N) if problem.N else {}
    return Mechanism(kernel, guarantee, settings, noise=EXACT, private=_context)


def _context(data: Any) -> Any:
    """Return K and V. The queries are public."""
    return data[-2:]


def _advice(spec: Spec, std: float, N: int) -> dict[str, Any]:
    """Return a warning if even N rows of the greatest weight would not outweigh the noise."""
    needed = std * math.sqrt(spec.Dv) / spec.values.unit_radius(spec.Dv)
    return low_signal_warning(needed, N, "fewer queries, or a store")


class Session:
    """Answers queries as they come, with a `per_query` mechanism, until its budget is used.

    It holds the private rows and the key, so it stays with their owner. It cannot be copied or
    pickled. Threads may share one.

    Args:
        key: `dpjax.privacy.fresh_key()`, for answers that will be published.
        mechanism: From `mechanism("per_query", max_queries=...)`.
        K: The private keys, (N, D).
        V: The private values, (N, Dv).

    Attributes:
        guarantee: Of all its answers together, or None.

    Examples:
        >>> import numpy as np
        >>> from dpjax import attention, privacy
        >>> K, V = np.zeros((2000, 1)), np.full((2000, 1), 0.5)
        >>> built = attention.mechanism(
        ...     "per_query", D=1, Dv=1, epsilon=4, delta=1e-5, max_queries=3
        ... )
        >>> session = attention.Session(privacy.seeded_key(0), built, K, V)
        >>> round(session.attend([[0.3]]).item(), 1), session.queries_left
        (0.5, 2)
    """

    def __init__(self, key: jax.Array, mechanism: Mechanism, K: ArrayLike, V: ArrayLike) -> None:
        if getattr(mechanism.kernel, "func", None) is not _answer:
            raise InputError("a session needs a mechanism of the method per_query")
        check_key(key)
        spec = mechanism.kernel.args[0]  # type: ignore[attr-defined]
        rows = check_context(spec, K, V)
        warn(_advice(spec, mechanism.settings["noise_std"], len(rows[0])))
        self.guarantee, self._lock = mechanism.guarantee, threading.Lock()
        self._key, self._mechanism, self._rows = key, mechanism, rows
        self._left: int = mechanism.settings["max_queries"]

    @property
    def queries_left(self) -> int:
        """How many more queries the budget covers."""
        return self._left

    def attend(self, Q: ArrayLike) -> jax.Array:
        """Answer some queries, and count them against the budget.

        Args:
            Q: The queries, (M, D). They may depend on earlier answers.

        Returns:
            The noisy softmax(scale·QKᵀ)V, (M, Dv).

        Raises:
            InputError: If M is above `queries_left`, or under jit or vmap.
        """
        if is_compiling() or not is_known(Q):
            raise InputError("a session counts its queries, which it cannot do under jit or vmap")
        Q = Sizes().check("Q", Q, "M D", allow_empty=True)
        asked = jnp.shape(Q)[0]
        with self._lock:  # or two threads would both pass the check, and draw the same noise
            if asked > self._left:
                raise InputError(f"{asked} queries were asked; the budget covers {self._left} more")
            self._key, key = jax.random.split(self._key)
            answers: jax.Array = self._mechanism(key, (Q, *self._rows))
            self._left -= asked
        return answers

    def __reduce__(self) -> NoReturn:
        raise InputError("a copy of a session would spend its budget twice, with the same noise")


def weighted_sums(
    spec: Spec, logits: Box, highest: jax.Array, Q: jax.Array, K: jax.Array, V: jax.Array
) -> Split:
    """Return Σ weight·[v, 1] for each query, as two floats. Its `highest` logit has weight 1."""

    def step(total: Split, block: Pair, is_new: jax.Array) -> Split:
        scores = spec.scale * einsum("qd,bdn->bqn", Q, in_blocks(as_float(block[0])))
        # Never the data's own maximum, which one row could move for all the others.
        below = logits.to_unit(scores) * logits.half - (highest - logits.centre)
        weights = jnp.minimum(jnp.exp(below), 1)
        values = jnp.pad(
            spec.values.to_unit(as_float(block[1])), ((0, 0), (0, 1)), constant_values=1
        )
        return add_exactly(total, sum_of_products(weights, in_blocks(values * is_new[:, None])))

    zero = jnp.zeros((len(Q), spec.Dv + 1), jnp.result_type(Q, as_float(K[:1]), as_float(V[:1])))
    return fold_rows(step, (zero, zero), (K, V), min(FLOAT_BLOCK, 2**24 // max(len(Q), 1)))


def _highest_logits(spec: Spec, logits: Box, Q: jax.Array) -> jax.Array:
    """Return the highest logit that the bound on keys allows each query, (M, 1)."""
    highest = spec.scale * spec.keys.centre * Q.sum(1, keepdims=True) + spec.reach_of(Q)
    return jnp.clip(jnp.nan_to_num(highest), logits.low, logits.high)


@jax.jit
def _answer(spec: Spec, layout: Static, std: ArrayLike, key: jax.Array, data: Any) -> jax.Array:
    """Return the noisy answers to the queries in `data`."""
    if hasattr(data, "Q"):
        data = (data.Q, *data)
    if len(as_pair(data, "(Q, K, V)", or_more=True)) != 3:
        raise InputError(_NO_RELEASE)
    (max_queries, logits, from_bounds), (K, V) = layout.value, check_context(spec, *data[1:])
    Q = check_queries(spec, data[0], "M D")
    if len(Q) > max_queries:
        raise InputError(
            f"{len(Q)} queries were asked, and the budget covers max_queries={max_queries}"
        )
    # A gradient, even with respect to Q, would read the rows without noise.
    Q, K, V = jax.lax.stop_gradient((Q, K, V))
    highest = (
        _highest_logits(spec, logits, Q)
        if from_bounds
        else jnp.full((len(Q), 1), logits.high, Q.dtype)
    )
    exact = weighted_sums(spec, logits, highest, Q, K, V)
    sums = with_gaussian_noise(key, exact, std)
    least = jnp.maximum(len(K) * jnp.exp(logits.low - highest), 1e-9)
    answers = from_unit(spec.values, sums[:, :-1] / jnp.maximum(sums[:, -1:], least))
    return jnp.where(jnp.isfinite(Q).all(-1, keepdims=True), answers, jnp.nan)


def _logit_range(spec: Spec, logits: Box | tuple[float, float] | None) -> Box:
    """Return the given range of logits, or else all that the bounds allow."""
    if logits is not None:
        given = as_domain("logits", logits)
        return Box(given.centre - given.half, given.centre + given.half)
    if isinstance(spec.keys, Box) and isinstance(spec.queries, Box):
        ends = [
            q * k
            for q in (spec.queries.low, spec.queries.high)
            for k in (spec.keys.low, spec.keys.high)
        ]
        return Box(spec.scale * spec.D * min(ends), spec.scale * spec.D * max(ends))
    most = spec.scale * spec.keys.largest_norm(spec.D, 2) * spec.queries.largest_norm(spec.D, 2)
    return Box(-most, most)
