"""Random keys: secret ones for releases, repeatable ones for experiments."""

import secrets

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError, count
from dpjax.privacy import strong
from dpjax.pytrees import is_compiling


def _keep_the_cpu() -> None:
    """List the CPU after the platforms that the user chose, since fresh keys draw on the host."""
    chosen = jax.config.jax_platforms  # type: ignore[attr-defined]
    if chosen and "cpu" not in chosen.split(","):
        jax.config.update("jax_platforms", f"{chosen},cpu")


_keep_the_cpu()  # now, because JAX reads the list once, at its first array


def fresh_key() -> jax.Array:
    """Make a secret random key, with 256 bits from the operating system.

    Its generator is cryptographic, and Gaussian and Laplace noise drawn with it is exact. It
    splits like any JAX key. Noising two different values with it is an error.

    Use it once, and never store it. Call it outside jit and pass the key in: inside, it would be
    compiled in and used again.

    Returns:
        A JAX key.

    Raises:
        InputError: Under jit.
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
    return strong.wrap(np.frombuffer(secrets.token_bytes(4 * strong.WORDS), np.uint32))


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
    """For an experiment's draws on the host. Never for privacy noise."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def seed_words(seed: int) -> np.ndarray:
    """The seed's two 32-bit halves."""
    seed = count("seed", seed, least=0)
    if seed >= 2**63:
        raise InputError(f"seed must be below 2^63, got {seed}")
    return np.array(divmod(seed, 2**32), np.uint32)
