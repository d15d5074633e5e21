"""Running a mechanism many times, and turning its outputs into rows of numbers.

The runs are vmapped where JAX can trace them, and made one by one where it cannot. Run i of a
stream has a key made from the seed, the stream and i alone.

On a CPU, Threefry would take three quarters of a simple mechanism's time. So the keys there hash
with SplitMix64 (Steele, Lea and Flood, 2014), which passes BigCrush. No release uses it.
"""

import copy
import dataclasses
import enum
import functools
import math
import time
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.extend.random import define_prng_impl
from jax.tree_util import Partial

from dpjax.errors import InputError
from dpjax.io.code import is_library
from dpjax.privacy import Mechanism, seeded_key
from dpjax.pytrees import intermediate_bytes

Function = Callable[[Any, Any], Any]

_BATCH_BYTES = 2**24
_LARGEST_BATCH = 2**16
_CPU_BLOCK = 2**9  # XLA hands the steps of a larger one to several threads, at twice the cost
_HOST_BATCH = 2**10
_PROBE = 1009  # a prime number of runs, which marks the arrays that grow with them

THREEFRY = "threefry2x32"
_U = np.uint64


@dataclasses.dataclass(frozen=True)
class Runner:
    """Runs one mechanism on any pair of inputs."""

    start: Callable[[Any, np.ndarray, range], Any]  # some runs on an input, from a stream's words
    finish: Callable[[Any], np.ndarray]  # waits for those on both sides: (2, runs, numbers)
    size: int  # of a batch
    place: Callable[[Sequence[Any]], Sequence[Any]] = list  # puts a pair where it will run
    on_host: bool = True
    why_on_host: str = ""
    # A longer check of a pair, for some seconds, before any accusation.
    is_faithful: Callable[[Sequence[Any], float], bool] = lambda pair, seconds: True

    def outputs(
        self, pair: Sequence[Any], seed: int, streams: tuple[int, int], runs: range
    ) -> Iterator[np.ndarray]:
        """Yield batches of (2, some runs, numbers), computing the next while one is read."""
        data, words = self.place(pair), [stream_words(seed, each) for each in streams]

        def begin(side: int, first: int) -> Any:
            try:
                return self.start(data[side], words[side], range(first, runs.stop)[: self.size])
            except (Exception, SystemExit) as error:
                raise _as_input_error(error, f"on neighbour {'AB'[side]}") from error

        firsts = runs[:: self.size]
        started = ([begin(side, first) for side in (0, 1)] for first in firsts)
        pending = next(started)
        for first in firsts:
            ready, pending = pending, next(started, [])
            yield self.finish(ready)[:, : runs.stop - first]


def make_runner(
    mechanism: Function,
    score: Callable[[Any], Any] | None,
    pair: Sequence[Any],
    most: int,
    host: bool | None,
) -> Runner:
    """Make a runner with batches of `most` runs or fewer. `pair` decides whether JAX can run it."""

    def scored(key: Any, data: Any) -> Any:
        output = mechanism(key, data)
        return output if score is None else 1.0 * score(output)

    kernel = mechanism.kernel if isinstance(mechanism, Mechanism) else mechanism
    on_host = _host_runner(scored, score is not None, min(most, _HOST_BATCH))
    if host:
        return on_host
    try:
        # A Partial hides no state, so it needs no check, and its compiled code can be kept.
        if isinstance(kernel, Partial) and score is None:
            return _compiled_runner(kernel, _to_device(pair), most)
        check_pure(scored, _to_device(pair), seeded_key(0), 8, 0.16)
        runner = _compiled_runner(Partial(scored), _to_device(pair), most)
    except Exception as error:
        if host is not None or isinstance(error, InputError):
            raise _as_input_error(error, "under jit and vmap") from error
        why = str(error) if isinstance(error, Unfaithful) else "cannot be traced by JAX"
        return dataclasses.replace(on_host, why_on_host=why)

    def is_faithful(pair: Sequence[Any], seconds: float) -> bool:
        try:
            check_pure(scored, _to_device(pair), seeded_key(0), 200, seconds)
        except Unfaithful:
            return False
        return True

    return dataclasses.replace(runner, is_faithful=is_faithful)


def _to_device(pair: Sequence[Any]) -> Sequence[Any]:
    data = jax.device_put(list(pair))
    check_cast(pair, data)
    return data


def _compiled_runner(function: Partial, data: Sequence[Any], most: int) -> Runner:
    """Make a runner that compiles the function, and maps it over a batch of keys."""

    def traced(impl: Any) -> list[jax.stages.Traced]:
        zeros = np.zeros(2, np.uint32)
        return [
            _run_batch.trace(impl, _PROBE, _PROBE, function, side, zeros, zeros) for side in data
        ]

    impl: Any = SPLITMIX if jax.default_backend() == "cpu" else THREEFRY
    try:
        traces = traced(impl)
    except InputError:
        raise
    except Exception:  # some samplers, such as Poisson's, take Threefry's keys alone
        traces = traced(impl := THREEFRY)
    if not any(leaf.size for trace in traces for leaf in jax.tree.leaves(trace.out_info)):
        raise InputError("the mechanism returned no numbers")
    size = min(_runs_that_fit(traces[0].jaxpr.jaxpr), _LARGEST_BATCH, most)
    size = 2 ** int(np.log2(size))
    block = min(size, _CPU_BLOCK) if jax.default_backend() == "cpu" else size

    def start(data: Any, words: np.ndarray, runs: range) -> Any:
        first = np.array(divmod(runs.start, 2**32), np.uint32)
        return _run_batch(impl, size, block, function, data, words, first)

    finish = functools.partial(from_batches, runs=size)
    return Runner(start, finish, size, _to_device, on_host=False)


@functools.lru_cache(maxsize=8)
def _runs_that_fit(jaxpr: Jaxpr) -> int:
    """Return how many runs a batch can hold, from the largest array that grows with them."""
    grown = (size for size in intermediate_bytes(jaxpr) if size % _PROBE == 0)
    return max(_BATCH_BYTES * _PROBE // max(grown), 1)


@functools.partial(
    jax.jit, static_argnums=(0, 1, 2), compiler_options={"xla_cpu_prefer_vector_width": 512}
)
def _run_batch(
    impl: Any,
    size: int,
    block: int,
    function: Partial,
    data: Any,
    words: jax.Array,
    first: jax.Array,
) -> Any:
    def some(keys: jax.Array) -> Any:
        return jax.vmap(function, (0, None))(keys, data)

    return jax.lax.map(some, device_keys(impl, words, first, size).reshape(-1, block))


def _host_runner(function: Function, is_scored: bool, size: int) -> Runner:
    """Make a runner that calls the function as plain Python, one run at a time."""

    def start(data: Any, words: np.ndarray, runs: range) -> np.ndarray:
        # Copies, so that a mechanism which works in place cannot change other runs.
        calls = (function(key, copy.deepcopy(data)) for key in host_keys(words, runs))
        rows = _padded([flatten(output) for output in calls])
        return rows[:, PREFIX:] if is_scored else rows

    return Runner(start, lambda sides: np.stack(pad_to_widest(sides)), size)


def _as_input_error(error: BaseException, where: str) -> InputError:
    """Turn a mechanism's error into an input error that names the line of the user's code."""
    if isinstance(error, InputError):
        return error
    frames = traceback.extract_tb(error.__traceback__)
    here = Path(__file__).parent
    own = [f for f in frames if not (is_library(file := Path(f.filename)) or file.parent == here)]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    message = next(iter(str(error).strip().splitlines()), "")
    return InputError(
        f"the mechanism or its score raised {type(error).__name__} {where}{place}: {message}"
    )


class Unfaithful(TypeError):
    """Compiled runs would not stand for real calls. The message completes the words "it ..."."""


def check_cast(neighbours: Sequence[Any], on_device: Sequence[Any]) -> None:
    """Refuse 64-bit data if JAX's rounding to 32 bits would hide or widen the neighbours' gap."""
    leaves = [jax.tree.leaves(side) for side in (*neighbours, *on_device)]
    for arrays in zip(*leaves, strict=False):
        if np.shape(arrays[0]) == np.shape(arrays[1]) and np.asarray(arrays[0]).dtype.itemsize == 8:
            a, b, cast_a, cast_b = (np.asarray(x).astype(np.clongdouble) for x in arrays)
            with np.errstate(invalid="ignore"):
                gap, error = np.abs(a - b), np.abs(a - b - cast_a + cast_b)
                if np.nanmax(error, initial=0) > 1e-3 * np.nanmax(gap, initial=0):
                    raise Unfaithful("has data that 32 bits would round")


def check_pure(
    function: Callable[..., Any],
    neighbours: Sequence[Any],
    key: jax.Array,
    traces: int,
    seconds: float,
) -> None:
    """Refuse a function with randomness that is not from its key, which jit would draw only once.

    A coin may need many traces to show, so it is traced `traces` times, or for `seconds`.
    """
    deadline = time.monotonic() + seconds
    for data in neighbours:
        first, text = _trace(function, key, data)
        if "callback" in text:
            raise Unfaithful("calls back into Python")
        if not any(first.jaxpr.invars[0] is v for step in first.jaxpr.eqns for v in step.invars):
            raise Unfaithful("does not use its key")
    texts: list[set[tuple[str | bytes, ...]]] = [set(), set()]
    for number in range(traces):
        traced, text = _trace(function, key, neighbours[number % 2])
        texts[number % 2].add((text, *map(_constant_bytes, traced.consts)))
        if len(texts[number % 2]) > 1:
            raise Unfaithful("draws random numbers from something other than its key")
        if number > 2 and time.monotonic() > deadline:
            break


def _trace(function: Callable[..., Any], key: jax.Array, data: Any) -> tuple[ClosedJaxpr, str]:
    traced = jax.make_jaxpr(lambda key, data: function(key, data))(key, data)
    return traced, str(traced)


def _constant_bytes(constant: Any) -> bytes:
    return as_numpy(constant).tobytes()


def _splitmix(state: Any, number: Any) -> Any:
    """Return SplitMix64's output `number` from `state`, in NumPy or in JAX."""
    z = state + (number + _U(1)) * _U(0x9E3779B97F4A7C15)
    z = (z ^ (z >> _U(30))) * _U(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> _U(27))) * _U(0x94D049BB133111EB)
    return z ^ (z >> _U(31))


def stream_words(seed: int, stream: int) -> np.ndarray:
    """Return the two words from which a stream's keys are made."""
    return np.random.SeedSequence([stream, seed]).generate_state(2)


def host_keys(words: np.ndarray, runs: range) -> np.ndarray:
    """Return two uint32 words for each run, which seed NumPy and are also a key to JAX."""
    hashed = _splitmix(words.view(_U), np.arange(runs.start, runs.stop, dtype=_U))
    return hashed.view(np.uint32).reshape(-1, 2)


def device_keys(impl: Any, words: jax.Array, first: jax.Array, size: int) -> jax.Array:
    """Return the JAX keys of `size` runs. `first` is the first run's number, in two words."""
    root = jax.random.fold_in(jax.random.wrap_key_data(words, impl=impl), first[0])
    return jax.vmap(jax.random.fold_in, (None, 0))(root, first[1] + _indices((size,)))


def _splitmix_words(words: jax.Array, numbers: jax.Array, dtype: str | None = None) -> jax.Array:
    with jax.enable_x64():
        z = _splitmix(jax.lax.bitcast_convert_type(words, _U), numbers.astype(_U))
        return z.astype(dtype) if dtype else jax.lax.bitcast_convert_type(z, np.uint32)


def _indices(shape: tuple[int, ...]) -> jax.Array:
    return jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape)


# As in Threefry, fold_in(key, i) is split(key)[i], so a mechanism that uses both is still caught.
SPLITMIX = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jnp.stack([seed.astype(np.uint32), np.uint32(0)]),
    split=lambda words, shape: _splitmix_words(words, _indices(shape)),
    fold_in=lambda words, number: _splitmix_words(words, jnp.asarray(number)),
    random_bits=lambda words, bits, shape: _splitmix_words(words, _indices(shape), f"uint{bits}"),
    name="splitmix64",
    tag="splitmix64",
)


_BUCKETS = 23  # that count an output's words, keys and members
PREFIX = 1 + _BUCKETS


def as_numpy(leaf: Any) -> np.ndarray:
    """Return a leaf as a NumPy array. A JAX key becomes its words."""
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def from_batches(sides: Sequence[Any], runs: int) -> np.ndarray:
    """Stack each side's pytree, whose first axes are the runs, into (2, runs, numbers)."""
    columns = [_columns(side, runs) for side in sides]
    widths = [sum(part.shape[1] for part in parts) for parts in columns]
    rows = (np.empty if widths[0] == widths[1] else np.zeros)((2, runs, max(widths)))
    for side, parts, width in zip(rows, columns, widths, strict=True):
        if parts:
            np.concatenate(parts, axis=1, out=side[:, :width], casting="unsafe")
    return rows


def _columns(outputs: Any, runs: int) -> list[np.ndarray]:
    columns = []
    for leaf in map(as_numpy, jax.tree.leaves(outputs)):
        parts = [leaf.real, leaf.imag] if leaf.dtype.kind == "c" else [leaf]
        if leaf.dtype.kind in "iu" and leaf.dtype.itemsize == 8:
            parts.append(leaf % 1024)  # a float drops the last bits of a large one
        columns += [part.reshape(runs, -1) for part in parts if part.size]
    return columns


def flatten(output: object) -> list[float]:
    """Turn an output of any length into a row: its size, its words' counts, and its values."""
    row = [0.0] * PREFIX
    if output is not None:
        _append_numbers(output, row)
    row[0] = len(row) - PREFIX
    return row


def _padded(rows: Sequence[list[float]]) -> np.ndarray:
    """Return rows of unequal length as an array, padded with zeros."""
    width = max(map(len, rows))
    return np.array([row + [0.0] * (width - len(row)) for row in rows], float)


def fit_width(rows: np.ndarray, width: int) -> np.ndarray:
    """Cut the rows, or pad them with zeros, to `width` numbers."""
    if (short := width - rows.shape[-1]) <= 0:
        return rows[..., :width]
    return np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, short)])


def pad_to_widest(parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Pad the arrays with zeros to the width of the widest."""
    width = max(part.shape[-1] for part in parts)
    return [fit_width(part, width) for part in parts]


def _append_numbers(part: object, row: list[float]) -> None:
    """Append the numbers that stand for a part of an output to the row."""
    if isinstance(part, (float, bool)) or (isinstance(part, int) and abs(part) < 2**53):
        row.append(part)
    elif isinstance(part, int):
        row += [float(max(min(part, 10**300), -(10**300))), part % 1024]
    elif part is None or isinstance(part, (str, bytes, enum.Enum)):
        row.append(_count_word(str(part), row))
    elif isinstance(part, Set):
        row += sorted(_count_word(str(member), row) for member in part)
    elif isinstance(part, Mapping):
        for name in sorted(part, key=str):
            _count_word(str(name), row)
            _append_numbers(part[name], row)
    elif isinstance(part, (list, tuple)):
        for each in part:
            if isinstance(each, (list, tuple)):
                _count_word(f"a list of {len(each)}", row)
            _append_numbers(each, row)
    elif isinstance(part, complex):
        row += [part.real, part.imag]
    elif hasattr(part, "__array__"):
        array = as_numpy(part)
        if array.dtype.kind in "fbV" and array.dtype.names is None:
            row += array.astype(float).ravel().tolist()
        else:
            _append_numbers(
                (array.view(np.int64) if array.dtype.kind in "Mm" else array).ravel().tolist(), row
            )
    elif not jax.tree_util.all_leaves([part]):
        _append_numbers(jax.tree.leaves(part), row)
    else:
        raise InputError(
            f"the output holds a value of type {type(part).__name__}; pass a score for it"
        )


def _count_word(word: str, row: list[float]) -> int:
    """Count a word in its bucket of the row, and return the number that stands for it."""
    number = zlib.crc32(word.encode(errors="replace"))
    row[1 + number % _BUCKETS] += 1
    return number
