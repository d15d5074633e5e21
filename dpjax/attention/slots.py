"""The methods `slots` and `centroids`: a few keys and values that stand for many rows."""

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

from dpjax.attention.blocks import (
    BLOCK,
    Pair,
    check_size,
    encode_directions,
    noisy_sum,
    rows_per_pass,
)
from dpjax.attention.problem import (
    Context,
    Problem,
    Spec,
    budget_of,
    check_context,
    check_outside,
    check_queries,
    from_unit,
    labelled_neighbours,
    spec_of,
)
from dpjax.attention.slot_fits import NARROW, Rows, Schedule, fit_labels, fit_values, with_constant
from dpjax.errors import InputError, count, positive
from dpjax.limits import check_limit
from dpjax.privacy import Mechanism, Neighbours, calibrate
from dpjax.privacy.accounting import check_sampling
from dpjax.privacy.arrays import as_array, as_float, as_pair, einsum, matmul
from dpjax.privacy.clipping import polar
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.mechanism import low_signal_warning
from dpjax.privacy.noise_ahead import Noise
from dpjax.privacy.release import EXACT, LAYOUT, UNSTATED, Facts, Release
from dpjax.privacy.row_blocks import pad_rows
from dpjax.privacy.sampling import ADD_REMOVE, REPLACE
from dpjax.pytrees import Static, static_field

CENTRING = 0.02  # the share of μ² for the keys' mean and their number
_COUNT = 0.4  # the length of a row's count, beside its direction
_MOST_WIDTH = 2**16
_MOST_STD = 2**30  # in rows, so that a step's noise fits a `Total`


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slots(Release):
    """A few keys and values, for any attention code: the answers are softmax(scale·QKᵀ)V.

    Attributes:
        K: The keys, (slots, D). With heads they are (batch..., slots, heads, D).
        V: The values, in the same shape with the width Dv.
        rows: A noisy count of the rows in a context, which came with the fit.
        spec: The public sizes, bounds and scale.
        columns: The names of the keys' columns, if they had any.
        labels: The label that each coordinate of an answer stands for, if the values were labels.
        text: If the keys were texts, their column, the model that embedded them, and any prompt.
        guarantee: What the release promises, or None.
        noise: How its noise was made.
    """

    family = "attention"

    K: jax.Array
    V: jax.Array
    rows: jax.Array
    spec: Spec = static_field()
    columns: tuple[str, ...] | None = static_field(None)
    labels: tuple[str, ...] | None = static_field(None)
    text: tuple[str, ...] | None = static_field(None)

    @property
    def is_batch(self) -> bool:
        """Whether it holds several draws from vmap."""
        return jnp.ndim(self.rows) > 0

    @property
    def public_facts(self) -> Facts:
        """The spec, the names, and the kind of release."""
        return super().public_facts | {"slots": {"format": LAYOUT}}

    @property
    def scale(self) -> float:
        """The scale of the logits that K was made for."""
        return self.spec.scale

    def attend(self, Q: ArrayLike, *, outside: str = "error") -> jax.Array:
        """Answer queries, as `attention.attend` does.

        Args:
            Q: The queries, (..., D). With heads they are (batch..., length, heads, D).
            outside: Either value will do, since no query is out of range.

        Returns:
            The answers, (..., Dv), within the bound on the values.
        """
        check_outside(outside)
        return _attend(self, check_queries(self.spec, Q))


@jax.jit
def _attend(release: Slots, Q: jax.Array) -> jax.Array:
    """Return softmax attention over the slots, clipped to the bound on the values."""
    K, V, values = release.K * release.scale, release.V, release.spec.values
    if K.ndim == 2:
        answers = matmul(jax.nn.softmax(matmul(Q, K.T)), V)
    else:
        batch, heads = K.shape[:-3], K.shape[-2]
        if Q.ndim < 3 or Q.shape[-2] != heads or (batch and Q.shape[:-3] != batch):
            wanted = ", ".join(map(str, [*(batch or ["batch..."]), "length", heads, K.shape[-1]]))
            raise InputError(f"Q must have shape ({wanted}), got {Q.shape}")
        weights = jax.nn.softmax(einsum("...qhd,...mhd->...qhm", Q, K))
        answers = einsum("...qhm,...mhv->...qhv", weights, V)
    return from_unit(values, (answers - values.centre) / values.half)


Fit = Callable[..., Pair]
"""A function of `(spec, key, rows, count, std)` that returns the slots' keys and values.

Its keys are for the rows as `_one_head` turns them: shortened along their mean, over their bound.
With a noise of `std`, one `noisy_sum` would spend all that is left of the budget.
"""


def _slots_mechanism(problem: Problem, fit: Fit, adjacency: str, **settings: Any) -> Mechanism:
    """Return a mechanism that centres the keys privately, and spends the rest on `fit`."""
    spec, budget = spec_of(problem), budget_of(problem)
    adjacency = check_sampling(1, adjacency, budget.delta)[1]
    if problem.labels and problem.heads:
        raise InputError("labels are for one head, with K of shape (N, D)")
    if max(spec.D, spec.Dv) > _MOST_WIDTH:
        raise InputError(f"keys and values may have up to {_MOST_WIDTH:,} coordinates")
    size = 2 * spec.Dv * (spec.D + spec.Dv) * (problem.heads or 1)
    check_size("the slots", size, "use narrower values, or fewer labels")
    # The last factor covers the rounding of each step's share.
    bound = (1 if adjacency == ADD_REMOVE else 2) * budget.group * (1 + 2.0**-18)
    how: dict[str, Any] = {"unit": budget.unit, "steps": problem.heads or 1, "adjacency": adjacency}
    std, guarantee = calibrate(bound, *budget[:2], **how)
    if std * math.sqrt(settings.get("steps", 1)) > _MOST_STD:
        raise InputError(
            f"epsilon={budget.epsilon:g} is too small: it needs noise of {std:.2g} rows"
        )
    settings |= {"adjacency": adjacency, "noise_std": float(std), "scale": spec.scale}
    if problem.N:
        # Each slot rests on about N/Dv rows, and needs a few times its noise.
        helps = "fewer labels" if problem.labels else "narrower values"
        helps += "" if adjacency == ADD_REMOVE else ", or adjacency=add_remove"
        least = 4 * spec.Dv if problem.labels else 4 * math.sqrt(spec.Dv * spec.D)
        settings |= low_signal_warning(least * float(std), problem.N, helps)
    kernel = Partial(_build, spec, Static((fit, problem.labels, problem.heads, adjacency)), std)
    # With a batch the rows are not on the first axis, where the check of a hidden count looks.
    expected = UNSTATED if problem.heads and adjacency == ADD_REMOVE else EXACT
    return Mechanism(kernel, guarantee, settings, noise=expected)


@jax.jit
def _build(spec: Spec, how: Static, std: ArrayLike, key: jax.Array, data: object) -> Slots:
    """Release the slots of `(K, V)` or `(K, V, mask)`."""
    fit, labels, heads, adjacency = how.value
    K, V, *rest = as_pair(data, "(K, V)", or_more=True)
    K, V = check_context(spec, K, V, heads)
    V = jnp.where(V.max(1) > 0.5, V.argmax(1), -1) if labels else V
    shape = K.shape[:-2] if heads else K.shape[:1]
    mask = as_array("mask", rest[0]) if rest and rest[0] is not None else jnp.ones(shape, bool)
    if jnp.shape(mask) != shape:
        raise InputError(f"the padding mask must have shape {shape}, got {jnp.shape(mask)}")
    mask = mask.astype(bool) & (V >= 0) if labels else mask.astype(bool)
    # Gradients through K and V would be computed from the rows themselves, without noise.
    K, V = jax.lax.stop_gradient((K, V))

    # Heads already fill an accelerator, and padding each to a long pass would fill its memory.
    pass_size = BLOCK if heads else rows_per_pass(spec.D, spec.Dv)

    def one(key: jax.Array, K: jax.Array, V: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
        if adjacency == ADD_REMOVE:  # every loop over rows needs two turns; `row_blocks` says why
            turn = BLOCK if jax.default_backend() == "cpu" else pass_size
            K, V, mask = pad_rows((K, V, mask), turn + 1)
        usable = jnp.isfinite(K).all(-1) & jnp.isfinite(V.reshape(len(V), -1)).all(-1)
        return _one_head(spec, fit, pass_size, std, key, K, V, (mask & usable)[:, None])

    if heads:
        key, one = (
            jax.random.split(key, (*shape[:-1], heads)),
            jax.vmap(one, (0, 1, 1, None), (1, 1, 0)),
        )
        for _ in shape[:-1]:
            one = jax.vmap(one)
    K, V, counts = one(key, K, V, mask)
    return Slots(K, V, counts.mean(), spec)


def _one_head(
    spec: Spec,
    fit: Fit,
    pass_size: int,
    std: ArrayLike,
    key: jax.Array,
    K: jax.Array,
    V: jax.Array,
    present: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return one head's slots and noisy count, fitted to keys whose mean direction is shortened.

    Embeddings share a direction, which tells no two apart. To subtract the mean would take a bias
    for each slot, and plain attention has none.
    """
    (first, second), rest = jax.random.split(key), math.sqrt(1 - _COUNT**2)

    def factors(block: Pair) -> Pair:
        direction = rest * polar(as_float(block[0]))[0]
        return block[1].astype(jnp.float32), with_constant(direction, _COUNT)

    noise = std / math.sqrt(CENTRING)
    total = noisy_sum(Noise(first), factors, (K, present), noise, pass_size)[0]
    count = jnp.maximum(total[-1] / _COUNT, jnp.maximum(noise / _COUNT, 1))
    axis, length = polar(total[:-1])
    square = jnp.maximum(length**2 - spec.D * noise**2, 0) / (rest * count) ** 2
    lost = 1 - jax.lax.rsqrt(1 + square * spec.D / 2)  # it ends about as long as any other axis
    bound = spec.keys.largest_norm(spec.D, 2)

    def turn(keys: jax.Array) -> jax.Array:
        return (keys - lost * jnp.sum(keys * axis, -1, keepdims=True) * axis) / bound

    code, length = encode_directions(K, turn, pass_size)
    rows = Rows(code, jnp.minimum(length, 1), V, present, Static(pass_size))
    keys, values = fit(spec, second, rows, count, std / math.sqrt(1 - CENTRING))
    return turn(keys) / spec.scale, values, count


_scheduled = functools.cache(functools.partial)  # equal settings share their compiled code


def _slots_neighbours(
    epsilon: float, delta: float, N: int = 4, D: int | None = None, Dv: int | None = None
) -> dict[str, Neighbours]:
    """Return pairs with labels, and one with values, whose wide keys skip slow clustering."""
    pairs, wide = labelled_neighbours(epsilon, delta, N, D or 2, Dv or 2), D or NARROW + 1
    problem = dataclasses.replace(pairs["opposite keys"].problem, D=wide, Dv=Dv or 1, labels=False)
    K, V = np.eye(N, 1) * np.eye(1, wide), 1e3 * np.eye(N, 1) * np.ones(problem.Dv)
    a, b = (Context.of(K, sign * V, K[:1]) for sign in (1, -1))
    return pairs | {"opposite values": pairs["opposite keys"]._replace(problem=problem, a=a, b=b)}


@with_neighbours(_slots_neighbours)
def slots(
    problem: Problem,
    *,
    adjacency: str = REPLACE,
    steps: int | None = None,
    sharpness: float | None = None,
) -> Mechanism:
    """Release a few keys and values, fitted so that attention gives each row's value at its key.

    It suits keys of any width, such as embeddings. Labels get a slot each, and other values at
    least two for each coordinate. The step size follows from the noise.

    Args:
        problem: The public sizes, bounds and budget.
        adjacency: "replace-one" or "add_remove", which halves the noise.
        steps: Of gradient descent, each on all the rows; by default 100 for narrow values and
            few labels, falling to 30 for many.
        sharpness: Stop early, where the slots match attention at this scale to first order. By
            default they go as far as the noise allows.
    """
    steps = min(max(1600 // problem.Dv, 30), 100) if steps is None else steps
    steps = check_limit("attention", "T", count("steps", steps))
    most = math.inf if sharpness is None else positive("sharpness", sharpness)
    schedule = Schedule(steps, most * problem.keys.largest_norm(problem.D, 2) ** 2)
    fit = _scheduled(fit_labels if problem.labels else fit_values, schedule)
    return _slots_mechanism(problem, fit, adjacency, steps=steps)


_SHARPNESS = 20.0  # it shapes the probabilities, and never changes which label wins


@with_neighbours(labelled_neighbours)
def centroids(problem: Problem, *, adjacency: str = REPLACE) -> Mechanism:
    """Release one slot for each label, whose key is the noisy mean of its centred keys.

    Args:
        problem: The public sizes, bounds and budget. Its values must be labels.
        adjacency: "replace-one" or "add_remove", which halves the noise.
    """
    if not problem.labels:
        raise InputError("method centroids is for labels; give labels=, or use the method slots")
    return _slots_mechanism(problem, _fit_means, adjacency)


def _fit_means(spec: Spec, key: jax.Array, rows: Rows, count: jax.Array, std: jax.Array) -> Pair:
    """Return each label's noisy mean direction as its key, and e_j as its value."""

    def factors(block: Rows) -> Pair:
        return jax.nn.one_hot(block.value, spec.Dv, dtype=jnp.float32) * block.present, block.code

    means = polar(rows.noisy_sum(Noise(key), factors, std))[0]
    return _SHARPNESS * means, jnp.eye(spec.Dv, dtype=jnp.float32)
