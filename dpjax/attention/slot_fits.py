"""Fitting slots privately, to labels or to numbers.

A row's gradient is residual ⊗ key, so it is clipped without being formed, and a step of gradient
descent is two matrix products.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dpjax.attention.blocks import RIGHT_RADIUS, Pair, in_steps, noisy_sum
from dpjax.attention.problem import Spec
from dpjax.privacy import secure_keys
from dpjax.privacy.arrays import as_float, matmul
from dpjax.privacy.clipping import polar
from dpjax.privacy.noise_ahead import Noise, Steps, draw_noise, in_rounds
from dpjax.pytrees import Static

_LONGEST_STEP, _MOST_MOMENTUM = 8, 0.9
_CLIP = 0.35  # of a label's residual
_LOGIT_NOISE = 1.5  # that all the steps together leave in a label's logit


class Rows(NamedTuple):
    """One head's rows, as a fit reads them."""

    code: jax.Array  # the direction of a turned key, in bytes
    length: jax.Array  # of a turned key, over the bound on keys, (N, 1)
    value: jax.Array  # a label's number, or a value
    present: jax.Array  # (N, 1)
    pass_size: Static  # how many an accelerator takes at once

    def noisy_sum(
        self, noise: Noise, factors: Callable[["Rows"], Pair], std: ArrayLike
    ) -> jax.Array:
        """Return the sum of left ⊗ right over the rows, with Gaussian noise."""
        return noisy_sum(noise, factors, self, std, self.pass_size.value)

    def cosines(self, keys: jax.Array) -> jax.Array:
        """Return each row's direction times each key, in whole numbers, which no kernel rounds."""
        step = jnp.linalg.norm(keys, axis=1) / 2**16 + 1e-30
        return matmul(self.code.astype(jnp.float32), jnp.round(keys.T / step)) * step / RIGHT_RADIUS


def with_constant(rows: jax.Array, constant: float) -> jax.Array:
    """Return the rows with one more column, which holds the constant."""
    return jnp.pad(rows, ((0, 0), (0, 1)), constant_values=constant)


class Schedule(NamedTuple):
    """How long gradient descent may run."""

    steps: int
    sharpness: float  # the most, for keys over their bound


_State = tuple[jax.Array, ...]  # the weights, their speed, the last gradient and the step size


def descend(
    key: jax.Array,
    residual: Callable[[jax.Array, Rows, jax.Array], jax.Array],
    shape: tuple[int, int],
    rows: Rows,
    std: jax.Array,
    steps: int,
    total: jax.Array,
    safe: jax.Array,
    clip: ArrayLike,
) -> jax.Array:
    """Return the weights after noisy gradient steps whose sizes add up to `total` at most.

    A step of `safe` suits any keys. Where the steps allowed fall short, momentum adds the rest.
    """
    std, first = std * math.sqrt(steps), jnp.minimum(total / steps, _LONGEST_STEP * safe)
    momentum = jnp.minimum(1 - first * steps / total, _MOST_MOMENTUM)

    def step(state: _State, noise: Noise, done: jax.Array) -> _State:
        W, speed, before, size = state

        def factors(block: Rows) -> Pair:
            left = residual(W + momentum * speed, block, done) * block.present
            norm = jnp.linalg.norm(left, axis=1, keepdims=True)
            return left / jnp.maximum(norm, clip), block.code

        now, last = rows.noisy_sum(noise, factors, std), jnp.linalg.norm(before)
        # A gradient that turns back, by more than noise can, shows a step too long for these keys.
        size = jnp.where(-jnp.vdot(now, before) > (0.3 * last + 4 * std) * last, size / 2, size)
        speed = momentum * speed + size * now
        return W + speed, speed, now, size

    zero = jnp.zeros(shape, jnp.float32)
    start: _State = zero, zero, zero, jnp.float32(first)
    done = jnp.linspace(0, 1, steps, dtype=jnp.float32)
    if not secure_keys.is_strong(key):
        each = Noise(jax.random.split(key, steps)), done
        return jax.lax.scan(lambda state, x: (step(state, *x), None), start, each)[0][0]
    key, entries = secure_keys.for_this_process(key), math.prod(shape)

    def take_steps(some: Steps, state: _State) -> _State:
        keys, whole = draw_noise(key, some, (entries,), in_steps(std))
        drawn = Noise(keys, jax.tree.map(lambda x: x.reshape(-1, *shape), whole))

        def take_step(t: jax.Array, state: _State) -> _State:
            return step(state, jax.tree.map(lambda x: x[t], drawn), done[some.first + t])

        return jax.lax.fori_loop(0, some.number, take_step, state)

    return secure_keys.sealed(key, in_rounds(take_steps, key, steps, 2 * entries, start)[0])


def fit_labels(
    schedule: Schedule, spec: Spec, key: jax.Array, rows: Rows, N: jax.Array, std: jax.Array
) -> Pair:
    """Return a key and the value e_j for each label j, fitted to the cross-entropy."""

    def residual(W: jax.Array, block: Rows, done: jax.Array) -> jax.Array:
        # Early weights are mostly noise, so they are trusted less.
        logits = block.cosines(_equalize_norms(W) * jnp.sqrt(done))
        return jax.nn.one_hot(block.value, spec.Dv, dtype=W.dtype) - jax.nn.softmax(logits)

    safe = spec.Dv / N
    total = jnp.minimum(_LOGIT_NOISE / std, schedule.sharpness * safe)
    W = descend(key, residual, (spec.Dv, spec.D), rows, std, schedule.steps, total, safe, _CLIP)
    return _equalize_norms(W), jnp.eye(spec.Dv, dtype=jnp.float32)


def _equalize_norms(W: jax.Array) -> jax.Array:
    """Rescale the labels' keys to one norm, so that frequent labels do not dominate."""
    W -= W.mean(0)
    norms = jnp.linalg.norm(W, axis=1, keepdims=True) + 1e-12
    return W * (norms.mean() / norms)


# Slots for values that are not labels: along the values' axes, or at clusters of the keys.


NARROW = 64  # keys up to this wide are clustered too: the noise on a centre grows with its width
_CLUSTERS, _ROUNDS = 128, 8
_NOISE = 0.45  # that descent leaves in an answer, as a share of the values' spread
_MEAN, _SIZES, _CHOICE = 0.08, 0.04, 0.04  # shares of μ²
_GAINS = (0, 0.3, 0.6, 1)

_Candidate = tuple[
    jax.Array, jax.Array
]  # keys for turned keys of length 1, and values less the mean


class _Sizes(NamedTuple):
    """Noisy means over the rows, with values in the unit ball."""

    away: Callable[[Rows], jax.Array]  # a block's values less their mean
    spread: jax.Array  # their L2 norm
    wide: jax.Array  # their L1 norm
    length: jax.Array  # of a turned key


def fit_values(
    schedule: Schedule, spec: Spec, key: jax.Array, rows: Rows, N: jax.Array, std: jax.Array
) -> Pair:
    """Return keys and values for numbers: the best of several fits, by a noisy comparison."""
    radius, keys = spec.values.unit_radius(spec.Dv), jax.random.split(key, 5)

    def values(block: Rows) -> jax.Array:
        return (spec.values.to_unit(as_float(block.value)) / radius).astype(jnp.float32)

    def roots(block: Rows) -> jax.Array:
        """Return the roots of a row's sizes, in which small data still stands out from noise."""
        half = (values(block) - mean) / 2
        norms = jnp.linalg.norm(half, axis=1), jnp.abs(half).sum(1) / math.sqrt(spec.Dv)
        return jnp.sqrt(jnp.stack([*norms, block.length[:, 0]], axis=1) / 3)

    mean, _ = _mean(keys[0], values, rows, std / math.sqrt(_MEAN))
    mean /= jnp.maximum(jnp.linalg.norm(mean), 1)
    found, error = _mean(keys[1], roots, rows, std / math.sqrt(_SIZES))
    two, one, length = jnp.minimum(3 * jnp.maximum(found, error + 0.01) ** 2, 1)
    sizes = _Sizes(lambda x: values(x) - mean, 2 * two, 2 * one * math.sqrt(spec.Dv), length)
    sharpness, left = schedule.sharpness * length**2, 1 - _MEAN - _SIZES - _CHOICE
    each = std / math.sqrt(left / 2 if spec.D <= NARROW else left)
    K, V = _along_axes(keys[2], spec, rows, sizes, each, schedule.steps, sharpness, N)
    copies = -(-_CLUSTERS // len(K)) if spec.D <= NARROW else 1
    K, V = jnp.tile(K, (copies, 1)), jnp.tile(V, (copies, 1))  # which changes no answer
    # Where the keys say little of the values, K is mostly noise, and is better shortened.
    tried = [(gain * K, V) for gain in _GAINS]
    if spec.D <= NARROW:
        tried.append(_at_clusters(keys[3], K.shape, rows, sizes, each, sharpness))
    K, V = _best(keys[4], tried, rows, sizes, std / math.sqrt(_CHOICE))
    return K / length, spec.values.centre + spec.values.half * radius * (mean + V)


def _along_axes(
    key: jax.Array,
    spec: Spec,
    rows: Rows,
    sizes: _Sizes,
    std: jax.Array,
    steps: int,
    sharpness: jax.Array,
    N: jax.Array,
) -> _Candidate:
    """Fit slots that have the values ±reach·e_j and the keys ±W_j.

    The loss logsumexp(±Wk) − ⟨v, Wk⟩/reach is convex, and its residual is v − answer.
    """
    spread, root = sizes.spread, math.sqrt(spec.Dv)
    reach = 2 * jnp.clip(sizes.wide, spread, spread * root)

    def residual(W: jax.Array, block: Rows, _: jax.Array) -> jax.Array:
        weight = block.length / sizes.length
        logits = block.cosines(W) * weight
        up, down = jnp.split(jax.nn.softmax(jnp.concatenate([logits, -logits], 1)), 2, axis=1)
        return (sizes.away(block) - reach * (up - down)) * weight

    # An answer moves by reach/Dv for each unit of a small logit.
    safe = spread * spec.Dv / reach / N
    total = jnp.minimum(_NOISE / root / std * N, sharpness) * safe
    W = descend(key, residual, (spec.Dv, spec.D), rows, std, steps, total, safe, spread)
    axes = reach * jnp.eye(spec.Dv, dtype=jnp.float32)
    return jnp.concatenate([W, -W]), jnp.concatenate([axes, -axes])


def _at_clusters(
    key: jax.Array,
    shape: tuple[int, ...],
    rows: Rows,
    sizes: _Sizes,
    std: jax.Array,
    sharpness: jax.Array,
) -> _Candidate:
    """Fit slots at the centres of private k-means on the keys, with each cluster's mean value."""
    (M, D), (first, last, *rounds) = shape, jax.random.split(key, 2 + _ROUNDS)
    noise, std = std * math.sqrt(_ROUNDS / 0.7), std / math.sqrt(0.3)

    def members(centres: jax.Array, block: Rows) -> jax.Array:
        return jax.nn.one_hot(block.cosines(centres).argmax(1), M, dtype="f") * block.present

    def lloyd(state: _Candidate, key: jax.Array) -> tuple[_Candidate, None]:
        keys = jax.random.split(key, 3)
        total = rows.noisy_sum(Noise(keys[0]), lambda x: (members(state[0], x), x.code), noise)
        centres, mass = polar(total)
        mass = jnp.where(mass > noise * (math.sqrt(D) + 3), mass, 0)
        # A centre that is only noise starts again beside a heavy one, and splits it.
        heavy = jax.random.categorical(keys[1], 2 * jnp.log(mass[:, 0] + 1e-9), shape=(M,))
        near = centres[heavy] + 0.2 * jax.random.normal(keys[2], shape, "f") / math.sqrt(D)
        return (jnp.where(mass > 0, centres, polar(near)[0]), jnp.where(mass > 0, centres, 0)), None

    start = polar(jax.random.normal(first, shape, "f"))[0]
    centres = jax.lax.scan(lloyd, (start, start), jnp.stack(rounds))[0][1]

    def factors(block: Rows) -> Pair:
        away = sizes.away(block)
        away /= jnp.maximum(jnp.linalg.norm(away, axis=1, keepdims=True), 1.5 * sizes.spread)
        return members(centres, block), with_constant(0.9 * away, math.sqrt(0.19))

    total = rows.noisy_sum(Noise(last), factors, std)
    count = jnp.maximum(total[:, -1:] / math.sqrt(0.19), 1)
    trust = count / (count**2 + 3 * (total.shape[1] - 1) * std**2)
    # As sharp as it takes to tell a centre from the nearest other.
    nearest = (matmul(centres, centres.T) - 2 * jnp.eye(M, dtype="f")).max(1)
    gap = jnp.nanmedian(jnp.where(centres.any(1), 1 - nearest, jnp.nan))
    sharpness = jnp.minimum(sharpness, 4 / jnp.maximum(jnp.nan_to_num(gap, nan=1), 1e-3))
    return sharpness * centres, 1.5 * sizes.spread / 0.9 * total[:, :-1] * trust


def _best(
    key: jax.Array, tried: list[_Candidate], rows: Rows, sizes: _Sizes, std: jax.Array
) -> _Candidate:
    """Return the candidate with the least squared error, by noisy sums."""
    K, V = map(jnp.stack, zip(*tried, strict=True))

    def factors(block: Rows) -> Pair:
        logits = jax.vmap(block.cosines)(K) * block.length / sizes.length
        error = (matmul(jax.nn.softmax(logits), V) - sizes.away(block)) / sizes.spread
        losses = jnp.sum(error**2, -1).T
        losses -= losses.mean(1, keepdims=True)
        norm = jnp.linalg.norm(losses, axis=1, keepdims=True)
        return losses / jnp.maximum(norm, 1), block.present.astype("f")

    best = rows.noisy_sum(Noise(key), factors, std)[:, 0].argmin()
    return K[best], V[best]


def _mean(key: jax.Array, part: Callable[[Rows], jax.Array], rows: Rows, std: jax.Array) -> Pair:
    """Return the noisy mean of `part(rows)`, vectors in the unit ball, and about its noise."""

    # The vectors are the left factor, whose grid is finer.
    def factors(block: Rows) -> Pair:
        return with_constant(0.8 * part(block), 0.6), block.present.astype("f")

    total = rows.noisy_sum(Noise(key), factors, std)[:, 0]
    count = 0.8 * jnp.maximum(total[-1], std + 0.5) / 0.6
    return total[:-1] / count, std / count
