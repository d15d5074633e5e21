"""Random keys: secret ones for releases, and repeatable ones for experiments.

A fresh key, and any that is split from it, is called strong. It has 256 bits, and SHAKE-256 draws
its random bits on the host, or for many bits a key for ChaCha20. Each use of a key hashes a purpose
of its own, so no two share a bit.

Compiled code cannot raise an error. There a key that is used again is marked as refused, which
turns all that it noises into NaN, and `settled` raises the error afterwards.
"""

import functools
import hashlib
import logging
import math
import os
import secrets
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike

from dpjax.compiler import check_sound, fast_compile_options
from dpjax.errors import InputError, count
from dpjax.privacy import audit_keys
from dpjax.pytrees import is_compiling, is_known

T = TypeVar("T")
log = logging.getLogger("dpjax")

WORDS = 8  # of 32 bits, in a key
_LONG_STREAM = 2**14  # bytes, from which ChaCha20 is several times faster than SHAKE-256
_REUSED = (
    "this key has already noised another value, or the same with other settings or rounding; "
    "take a new privacy.fresh_key(), or split the key"
)
_REFUSED = b"dpjax reused key"  # the end of such a key. Its other 128 bits stay secret
_REFUSED_WORDS = np.frombuffer(_REFUSED, "<u4")
_callback = threading.local()  # `is_running` while compiled code has called the host
_waiting: dict[object, list[str]] = {}  # the refusals during each call of `settled`
_claims: dict[bytes, bytes] = {}  # a digest of each key in use, and one of what it noised
_bound_to = functools.lru_cache(maxsize=1024)(functools.partial)  # equal callbacks share code


def _keep_the_cpu() -> None:
    """List the CPU after the platforms that the user chose, since fresh keys draw on the host."""
    chosen = jax.config.jax_platforms  # type: ignore[attr-defined]
    if chosen and "cpu" not in chosen.split(","):
        jax.config.update("jax_platforms", f"{chosen},cpu")


_keep_the_cpu()  # now, because JAX reads the list once, at its first array


def fresh_key() -> jax.Array:
    """Make a secret random key, with 256 bits from the operating system.

    Its generator is cryptographic, and Gaussian and Laplace noise drawn with it is exact. It
    splits like any JAX key. Noising two different values with it is an error. Your own jitted
    function cannot raise one, so it logs the error and gives NaN.

    Use it once, and never store it. Call it outside jit and pass the key in: inside, it would be
    compiled in and used again.

    Returns:
        A JAX key.

    Raises:
        InputError: Under jit, or if this process's jaxlib would compute sums wrongly.
    """
    if is_compiling():
        raise InputError("fresh_key() under jit would repeat its key; pass the key in instead")
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError:
        raise InputError(
            "a fresh key needs JAX's CPU device, and JAX was started without it; import "
            "dpjax.privacy before making any array, or add cpu to JAX_PLATFORMS, as in cuda,cpu"
        ) from None
    check_sound()
    return wrap(np.frombuffer(secrets.token_bytes(4 * WORDS), np.uint32))


def seeded_key(seed: int) -> jax.Array:
    """Make a repeatable random key, for experiments only.

    It keeps all of the seed. `jax.random.key` drops the upper 32 bits unless x64 is on.

    Args:
        seed: A whole number, at least 0 and below 2^63.

    Returns:
        A JAX key.
    """
    return jax.random.wrap_key_data(jnp.asarray(seed_words(seed)), impl="threefry2x32")


def numpy_generator(key: jax.Array) -> np.random.Generator:
    """Return a generator for an experiment's draws on the host. Never use it for privacy noise."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def seed_words(seed: int) -> np.ndarray:
    """Return the seed's two 32-bit halves."""
    seed = count("seed", seed, least=0)
    if seed >= 2**63:
        raise InputError(f"seed must be below 2^63, got {seed}")
    return np.array(divmod(seed, 2**32), np.uint32)


def is_strong(key: object) -> bool:
    """Say whether `key` comes from `fresh_key`, by any number of splits."""
    return is_key(key) and key.dtype in (key_dtype(), key_dtype(audited=True))


def is_audited(key: jax.Array) -> bool:
    """Say whether a strong key is an audit's. Its type tells, so this is known under jit too."""
    return key.dtype == key_dtype(audited=True)


def is_key(x: object) -> TypeGuard[jax.Array]:
    """Say whether `x` is a typed JAX key, or an array of them."""
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def wrap(words: ArrayLike, *, audited: bool = False) -> jax.Array:
    """Return the strong key that has these words."""
    return jax.random.wrap_key_data(jnp.asarray(words), impl=_AUDITED if audited else _FRESH)


def stream(seed: bytes, purpose: object, size: int) -> bytes:
    """Return `size` random bytes. A seed has a fixed length, so no two inputs run together."""
    if listener := audit_keys.listener_of(seed):
        return audit_keys.stream(listener, seed, purpose, size)
    hashed = hashlib.shake_256(seed + repr(purpose).encode())
    if size < _LONG_STREAM:
        drawn = hashed.digest(size)
    else:  # each such key makes one stream, so its nonce can be zero
        cipher = Cipher(ChaCha20(hashed.digest(32), nonce=bytes(16)), mode=None)
        drawn = cipher.encryptor().update(bytes(size))
    if is_refused(seed) and isinstance(purpose, tuple) and purpose[0] in ("split", "fold"):
        return b"".join(drawn[i : i + 16] + _REFUSED for i in range(0, size, len(seed)))
    return drawn


def random_words(seed: bytes, purpose: object, shape: tuple[int, ...]) -> np.ndarray:
    """Return an array of random words of 32 bits."""
    return np.frombuffer(stream(seed, purpose, 4 * math.prod(shape)), "<u4").reshape(shape)


def seeds_of(words: np.ndarray) -> list[bytes]:
    """Return the bytes of each key in a batch."""
    return [row.tobytes() for row in words.astype("<u4").reshape(-1, WORDS)]


def on_host(
    function: Callable[..., Any], like: Any, *arrays: Any, each: bool = False, **static: Any
) -> Any:
    """Call `function(*arrays, **static)` in NumPy, from any JAX code, for a result like `like`.

    Under vmap every array gains the same leading axes, unless `each` asks for a call apiece.
    """
    leaves, tree = jax.tree.flatten(arrays)
    if all(map(is_known, leaves)):
        return jax.tree.map(jnp.asarray, function(*jax.tree.map(np.asarray, arrays), **static))
    # A callback's thread does not see `jax.enable_x64`, and would round 64 bits to 32.
    leaves = [jax.lax.stop_gradient(jnp.asarray(leaf)) for leaf in leaves]
    call = _bound_to(_in_words, function, tree, tuple(x.dtype for x in leaves), **static)
    shapes = jax.eval_shape(lambda results: jax.tree.map(_as_words, results), like)
    method = "sequential" if each else "broadcast_all"
    results = jax.pure_callback(call, shapes, *map(_as_words, leaves), vmap_method=method)
    return jax.tree.map(lambda x, to: jax.lax.bitcast_convert_type(x, to.dtype), results, like)


def bind(key: jax.Array, *values: object, label: str = "") -> jax.Array:
    """Derive a key for noising `values` alone. Binding a strong key to others later is an error.

    A seeded key is returned as it is.
    """
    if not is_strong(key):
        return key
    arrays = [x if isinstance(x, jax.Array) else _as_jit_would(x) for x in jax.tree.leaves(values)]
    arrays = [jax.random.key_data(x) if is_key(x) else x for x in arrays]
    words = jax.random.key_data(key)
    like = jax.ShapeDtypeStruct(words.shape, words.dtype)
    return wrap(on_host(_bind, like, words, arrays, label=label), audited=is_audited(key))


def for_this_process(key: jax.Array) -> jax.Array:
    """Derive a key for noise that is drawn before its values are known. `sealed` must follow.

    That refuses a second use here. Another process cannot know of it, and gets other noise.
    """
    words = jax.random.key_data(key)
    like = jax.ShapeDtypeStruct(words.shape, words.dtype)
    return wrap(on_host(_bind_to_process, like, words), audited=is_audited(key))


def sealed(key: jax.Array, release: T) -> T:
    """Return `release`, after checking that this strong key has given no other."""
    leaves, tree = jax.tree.flatten(release)
    words = jax.random.key_data(bind(jax.random.fold_in(key, 0x5EA1ED), leaves))
    if is_known(words):
        return release
    refused = (words[-len(_REFUSED_WORDS) :] == _REFUSED_WORDS).all()
    leaves = [
        x if is_known(x) or is_key(x) else _dpjax_blank_if_refused(x, refused) for x in leaves
    ]
    return jax.tree.unflatten(tree, leaves)


@jax.jit
def _dpjax_blank_if_refused(value: jax.Array, refused: jax.Array) -> jax.Array:
    """Return `value`, or in its place NaN, or zero where its type has no NaN.

    The call shows in a jaxpr under this name, which `exactness` looks for.
    """
    blank = jnp.nan if jnp.issubdtype(value.dtype, jnp.inexact) else 0
    return jnp.where(refused, jnp.full_like(value, blank), value)


def is_refused(seed: bytes) -> bool:
    """Say whether a key's bytes come from a use that was refused."""
    return seed.endswith(_REFUSED)


def refuse(message: str) -> None:
    """Raise an `InputError`. In a call from compiled code, leave that to `settled`, or log it."""
    if not getattr(_callback, "is_running", False):
        raise InputError(message)
    waiting = list(_waiting.values())
    for refusals in waiting:
        refusals.append(message)
    if not waiting:
        log.error("%s", message)


def claim(words: np.ndarray, arrays: list[np.ndarray], label: str) -> list[bytes]:
    """Record each key's use in a batch, and return a new seed for each, as `bind` does."""
    batch, bound = words.shape[:-1], []
    label += repr([(x.shape[len(batch) :], x.dtype.name) for x in arrays])
    rows = [x.reshape(math.prod(batch), x.size // max(math.prod(batch), 1)) for x in arrays]
    for i, seed in enumerate(seeds_of(words)):
        if audit_keys.listener_of(seed):  # an audit runs one key on both neighbours
            bound.append(seed)
            continue
        digest = hashlib.sha256(label.encode())
        for row in rows:
            digest.update(np.ascontiguousarray(row[i]).view(np.uint8).data)
        # The new seed depends on the values, so even another process's noise would not cancel.
        drawn = stream(seed, ("bind", digest.digest()), 48)
        is_reused = _claims.setdefault(stream(seed, "name", 16), drawn[32:]) != drawn[32:]
        if is_reused:
            refuse(_REUSED)
        bound.append(drawn[:16] + _REFUSED if is_reused or is_refused(seed) else drawn[:32])
    return bound


def settled(function: Callable[..., T], key: jax.Array, *args: Any) -> T:
    """Return `function(key, *args)`, and raise what compiled code refused while it ran."""
    if not is_strong(key):
        return function(key, *args)
    _waiting[call := object()] = []
    try:
        result = function(key, *args)
        # Asked to wait, a tracer searches its whole trace for the words of an error.
        jax.block_until_ready(list(filter(is_known, jax.tree.leaves(result))))
    finally:
        # It comes first, since any other error may only follow from the NaN.
        if refusals := _waiting.pop(call):
            raise InputError(refusals[0]) from None
    return result


def for_one_run(function: Callable[..., T]) -> Callable[..., T]:
    """Jit a light function. With a strong key it makes one release, so it compiles the fast way."""
    usual, hasty = jax.jit(function), jax.jit(function, compiler_options=fast_compile_options())

    @functools.wraps(function)
    def call(*args: Any) -> T:
        leaves = jax.tree.leaves(args)
        once = all(map(is_known, leaves)) and any(map(is_strong, leaves)) and not is_compiling()
        small = max(getattr(x, "size", 1) for x in leaves) < 2**25
        return (hasty if once and small and jax.default_backend() == "cpu" else usual)(*args)

    return call


@functools.cache
def _process_secret(process: int) -> str:
    """Return a secret of the process with this id. A fork has another id, and so makes its own."""
    return secrets.token_hex(32)


def _bind_to_process(words: np.ndarray) -> np.ndarray:
    return _bind(words, [], _process_secret(os.getpid()))


def _is_wide(dtype: np.dtype) -> bool:
    return dtype.kind in "fiu" and dtype.itemsize == 8


def _as_words(x: jax.Array) -> jax.Array:
    """Return a 64-bit array as pairs of 32-bit words, and any other as it is."""
    return jax.lax.bitcast_convert_type(x, jnp.uint32) if _is_wide(x.dtype) else x


def _in_words(
    function: Callable[..., Any],
    tree: jax.tree_util.PyTreeDef,
    dtypes: tuple[np.dtype, ...],
    /,
    *leaves: np.ndarray,
    **static: Any,
) -> Any:
    """Call a function on the host, with 64-bit arrays coming and going as pairs of words."""
    arrays = (
        np.ascontiguousarray(x).view(dtype)[..., 0] if _is_wide(dtype) else np.asarray(x)
        for x, dtype in zip(leaves, dtypes, strict=True)
    )
    _callback.is_running = True
    try:
        results = function(*jax.tree.unflatten(tree, arrays), **static)
    finally:
        _callback.is_running = False
    return jax.tree.map(
        lambda x: np.ascontiguousarray(x[..., None]).view(np.uint32) if _is_wide(x.dtype) else x,
        results,
    )


def _as_jit_would(value: object) -> np.ndarray:
    """Round a value as jit would, so that both give one digest. A non-number counts as text."""
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        return np.frombuffer(repr(array.tolist()).encode(), np.uint8)
    with np.errstate(over="ignore"):
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def _bind(words: np.ndarray, arrays: list[np.ndarray], label: str) -> np.ndarray:
    return np.frombuffer(b"".join(claim(words, arrays, label)), "<u4").reshape(words.shape)


def _draw(
    words: np.ndarray, *data: np.ndarray, purpose: str, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    """Draw an array of random bits for each key in a batch, on the host."""
    seeds, size = seeds_of(words), math.prod(shape) * dtype.itemsize
    numbers = data[0].ravel().tolist() if data else [0] * len(seeds)
    drawn = (stream(s, (purpose, n), size) for s, n in zip(seeds, numbers, strict=True))
    return np.frombuffer(b"".join(drawn), dtype).reshape((*words.shape[:-1], *shape))


def _drawn(purpose: str, shape: tuple[int, ...], bits: int, *arrays: ArrayLike) -> jax.Array:
    like = jax.ShapeDtypeStruct(shape, np.dtype(f"uint{bits}"))
    return on_host(_draw, like, *arrays, purpose=purpose, shape=like.shape, dtype=like.dtype)


def _split(words: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _drawn("split", (*shape, WORDS), 32, words)


def _fold_in(words: jax.Array, data: ArrayLike) -> jax.Array:
    return _drawn("fold", (WORDS,), 32, words, data)


def _random_bits(words: jax.Array, bits: int, shape: tuple[int, ...]) -> jax.Array:
    return _drawn("bits", shape, bits, words)


def _seed(seed: ArrayLike) -> NoReturn:
    raise InputError("a strong key has no seed; call privacy.fresh_key()")


_FRESH, _AUDITED = (
    define_prng_impl(
        key_shape=(WORDS,),
        seed=_seed,
        split=_split,
        random_bits=_random_bits,
        fold_in=_fold_in,
        name=name,
        tag=name,
    )
    for name in ("shake256", "audited")
)


@functools.cache
def key_dtype(*, audited: bool = False) -> Any:
    """Return the dtype of a fresh key, or of an audit's."""
    words = np.zeros(WORDS, np.uint32)
    return jax.eval_shape(functools.partial(wrap, audited=audited), words).dtype
