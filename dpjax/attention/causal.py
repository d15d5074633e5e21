"""Attention over a growing context: S is a running sum, released by the matrix mechanism."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.attention.blocks import check_size
from dpjax.attention.problem import (
    Problem,
    Spec,
    budget_of,
    check_context,
    neighbours,
    require_plain_rows,
    required_count,
)
from dpjax.attention.ranges import exact_prefix_sums, matrix_gain, prefix_noise
from dpjax.attention.sketch import (
    ROUNDING,
    Sketch,
    feature_bounds,
    feature_count,
    key_gain,
    polynomial_spec,
    row_factors,
    sketch_sensitivity,
)
from dpjax.errors import InputError
from dpjax.privacy import Guarantee, Mechanism, calibrate
from dpjax.privacy.arrays import as_pair, check_key
from dpjax.privacy.exact_sum import from_grid, step_for_sum, to_grid
from dpjax.privacy.exactness import mark_exact
from dpjax.privacy.family import with_neighbours
from dpjax.privacy.mechanism import bind_key
from dpjax.privacy.noise import with_noise
from dpjax.privacy.release import EXACT, SEEDED
from dpjax.privacy.secure_keys import is_strong, settled, wrap
from dpjax.pytrees import Static, is_known, static_field


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Stream:
    """A context that grows. It is secret, as it holds the exact sum and each position's noise.

    With a strong key it holds the key's `words` and each row's `terms`, and `noise` is Cx + z.
    """

    total: jax.Array
    noise: jax.Array
    std: jax.Array
    length: jax.Array
    spec: Spec
    guarantee: Guarantee | None = static_field(None)
    words: jax.Array | None = None
    terms: jax.Array | None = None


@with_neighbours(neighbours, "opposite values")
def causal(
    problem: Problem,
    *,
    degree: int | None = None,
    tolerance: float = 0.01,
    max_length: int | None = None,
) -> Mechanism:
    """Release a sketch for each position, of the rows up to and including it.

    Args:
        problem: The public sizes, bounds and budget.
        degree: Of the polynomial that stands for exp; by default the least within `tolerance`.
        tolerance: The polynomial's relative error.
        max_length: The longest context; by default the problem's N.
    """
    require_plain_rows(problem, "causal")
    (spec, settings), budget = polynomial_spec(problem, degree, tolerance), budget_of(problem)
    max_length = required_count(
        "max_length", problem.N if max_length is None else max_length, "causal"
    )
    entries = feature_count(spec) * (spec.Dv + 1)
    check_size(f"a stream of {max_length:,} rows", 2 * max_length * entries, "lower max_length")
    # Each of two rows is rounded to the grid, by half a step an entry.
    row = sketch_sensitivity(spec) / _unit(spec) * ROUNDING + step_for_sum(max_length) * math.sqrt(
        entries
    )
    bound = row * matrix_gain(max_length) * budget.group
    std, guarantee = calibrate(bound, *budget[:2], unit=budget.unit)
    return Mechanism(
        Partial(_build, spec, Static(max_length), std),
        guarantee,
        settings | {"max_length": max_length},
        noise=EXACT,
    )


def open_stream(key: jax.Array, mechanism: Mechanism) -> Stream:
    """Start an empty private context, which `append` grows.

    One guarantee covers all that it will release.

    Args:
        key: `dpjax.privacy.fresh_key()`, for releases that will be published.
        mechanism: From `mechanism("causal", max_length=...)`.

    Returns:
        The stream. Keep it secret: it holds exact sums, and what their noise is drawn from.
    """
    if getattr(mechanism.kernel, "func", None) is not _build:
        raise InputError("a stream needs a mechanism of the method causal")
    check_key(key)
    stream = _open(*mechanism.kernel.args, bind_key(mechanism, key, None))  # type: ignore[attr-defined]
    return dataclasses.replace(stream, guarantee=mechanism.guarantee)


def append(stream: Stream, K: ArrayLike, V: ArrayLike) -> tuple[Stream, Sketch]:
    """Add rows to a stream, and release the context as it stands at each of them.

    Go on from the stream that is returned. Appending to the old one again would reuse its noise:
    with a fresh key that is an error.

    Args:
        stream: From `open_stream`, or from the last `append`.
        K: The new private keys, (n, D).
        V: Their values, (n, Dv).

    Returns:
        The longer stream, and a release for the n new positions: `attend` to it with one query
        each, (n, D).

    Raises:
        InputError: If the context would pass `max_length`. Under jit it releases NaN there.
    """
    K, V = check_context(stream.spec, K, V)
    most, new = len(stream.noise), len(K)
    if new + (int(stream.length) if is_known(stream.length) else 0) > most:
        raise InputError(f"the context would pass max_length={most}, which the budget covers")
    key = None if stream.words is None else wrap(stream.words)
    return settled(lambda _: _append(stream, K, V), key)  # type: ignore[arg-type]


def _unit(spec: Spec) -> float:
    """Return the largest size of an entry in a row's P(k)[v, 1]ᵀ."""
    return float(feature_bounds(spec.D, spec.degree, key_gain(spec)).max())


@jax.jit
def _open(spec: Spec, max_length: Static, std: ArrayLike, key: jax.Array) -> Stream:
    """Return an empty stream, with all its noise drawn ahead if the key is seeded."""
    shape = (feature_count(spec), spec.Dv + 1)
    total, whole = jnp.zeros(shape, jnp.int32), (max_length.value, *shape)
    rest = (jnp.asarray(std), jnp.int32(0), spec)
    if is_strong(key):
        terms = jnp.zeros(whole, jnp.int32)
        return Stream(
            total, jnp.zeros(whole, jnp.float32), *rest, words=jax.random.key_data(key), terms=terms
        )
    return Stream(total, prefix_noise(key, whole), *rest)


@jax.jit
def _append(stream: Stream, K: jax.Array, V: jax.Array) -> tuple[Stream, Sketch]:
    """Return the longer stream, and the noisy sums at the new positions."""
    spec, most = stream.spec, len(stream.noise)
    step, unit = step_for_sum(most), _unit(spec)
    features, values = row_factors(spec, *jax.lax.stop_gradient((K, V)))
    terms = to_grid(features.T[:, :, None] * values.T[:, None] / unit, step)
    totals = stream.total + jnp.cumsum(terms, axis=0, dtype=jnp.int32)
    positions = stream.length + jnp.arange(len(K), dtype=jnp.int32)
    if stream.words is None or stream.terms is None:
        noise = stream.noise.at[positions].get(mode="fill", fill_value=jnp.nan)
        sums, made = with_noise(from_grid(totals, step), noise, stream.std), SEEDED
    else:
        kept, made = stream.terms.at[positions].set(terms, mode="drop"), EXACT
        key = wrap(stream.words)
        rows, sums = exact_prefix_sums(
            key, kept, stream.noise, stream.length, len(K), step, stream.std
        )
        sums = mark_exact(sums, key, stream.std, kept)
        noisy = stream.noise.at[positions].set(rows, mode="drop")
        stream = dataclasses.replace(stream, terms=kept, noise=noisy)
    longer = dataclasses.replace(
        stream, total=totals[-1], length=jnp.minimum(positions[-1] + 1, most)
    )
    release = Sketch(
        sums * unit, positions + 1.0, spec, "causal", guarantee=stream.guarantee, noise=made
    )
    return longer, release


def _build(spec: Spec, max_length: Static, std: ArrayLike, key: jax.Array, data: object) -> Sketch:
    """Release all the positions of a context at once."""
    return append(_open(spec, max_length, std, key), *as_pair(data, "(K, V)"))[1]
