"""Slots and the store, at Banking77's sizes. Their time does not depend on the keys' values."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.measure import Baseline, Case, Work, fixed_key, timed
from dpjax import attention
from dpjax.attention.blocks import exact_attention

D, LABELS, STEPS, MICROBATCH = 384, 77, 30, 1000
BUDGET: dict[str, Any] = {"epsilon": 4, "delta": 1e-5, "labels": range(LABELS)}


def examples(N: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    K = rng.standard_normal((N, D), np.float32)
    K *= D**-0.5
    return K, rng.integers(LABELS, size=N)


def peer(K: np.ndarray, y: np.ndarray) -> Any:
    """The same steps with a gradient for each row, in the batches that were fastest for it."""
    import jax_privacy

    def loss(W: jax.Array, row: Any) -> jax.Array:
        return -jax.nn.log_softmax(W @ row[0])[row[1]]

    clipped = jax_privacy.clipped_grad(
        loss, l2_clip_norm=0.35, keep_batch_dim=False, microbatch_size=MICROBATCH
    )

    @jax.jit
    def fit(key: jax.Array, data: Any) -> jax.Array:
        def step(W: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
            return W - 0.06 * (clipped(W, data) + 4 * jax.random.normal(key, W.shape)), None

        return jax.lax.scan(step, jnp.zeros((LABELS, D)), jax.random.split(key, STEPS))[0]

    data = jax.device_put((K, y))
    return lambda: fit(fixed_key(), data)


def slots(N: int, with_peer: bool = True) -> Work:
    K, y = examples(N)
    peers = [Baseline("jax-privacy", timed(peer(K, y)), 3)] if with_peer else []
    return Work(
        lambda: attention.release(fixed_key(), K, y, method="slots", **BUDGET),
        peers,
        flops=4 * N * D * LABELS * STEPS,
    )


def store(M: int, N: int = 10_000) -> Work:
    """On disk, with its exact noise and its sync."""
    (K, y), Q, folder = examples(N), examples(M)[0], tempfile.TemporaryDirectory()
    opened = attention.Store(Path(folder.name, "store.db"), D=D, queries=10**6, **BUDGET)
    opened.insert(range(N), K, y)
    arrays = jax.device_put((Q, K, np.eye(LABELS, dtype=np.float32)[y]))
    return Work(
        lambda: opened.query(Q) if folder else None,  # which keeps the folder
        [Baseline("exact attention", timed(lambda: exact_attention(*arrays, 30.0)), 0.5)],
        flops=2 * M * N * (D + LABELS),
    )


CASES = {
    "slots": Case("`slots` on {} rows in D=384, with 77 labels", 10_000, slots),
    "slots_large": Case("The same on {} rows", 100_000, lambda N: slots(N, with_peer=False)),
    "store": Case("{} queries to a store of 10,000 such rows", 1000, store),
}
