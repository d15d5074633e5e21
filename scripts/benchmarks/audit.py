"""Audits of a private sum: on a given pair against a Python loop, by search, and in one run."""

from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from benchmarks.measure import Baseline, Case, Work, fixed_key, timed
from dpjax import audit, privacy

SAMPLE, ROWS, WIDTH = 5000, 100, 256


def noisy_sum() -> privacy.Mechanism:
    std, guarantee = privacy.calibrate(2, epsilon=1, delta=1e-5, unit="row")

    @jax.jit
    def release(key: jax.Array, rows: jax.Array) -> jax.Array:
        return privacy.add_gaussian_noise(key, privacy.clip_value(rows, 1).sum(), std)

    return privacy.Mechanism(Partial(release), guarantee)


def private_sum(runs: int) -> Work:
    """The loop calls the compiled mechanism for a sample of the runs, and does no scoring."""
    mechanism, pair = noisy_sum(), [jax.numpy.zeros(ROWS).at[0].set(x) for x in (-1, 1)]

    def loop() -> np.ndarray:
        keys = jax.random.split(fixed_key(), SAMPLE)
        return np.array([[float(mechanism.kernel(key, rows)) for rows in pair] for key in keys])

    baseline = Baseline("a loop", timed(loop, runs / SAMPLE), 100)
    # Each run needs a key of two words, and a normal.
    return Work(lambda: audit.audit(mechanism, *pair, runs=runs), [baseline], draws=2 * runs * 3)


def search(runs: int) -> Work:
    """The sum keeps its promise, so the search spends its runs. It starts its own workers."""
    mechanism, example = noisy_sum(), np.linspace(-1, 1, ROWS, dtype=np.float32)

    def run() -> None:
        found = audit.search(mechanism, example, runs=runs, seconds=3600, out=None)
        assert found.runs > runs / 2, "the search must spend its runs"

    return Work(run, draws=2 * runs * 3, warm_up=lambda: None)


def canaries(N: int) -> Work:
    """Unit vectors, scored by their product with the noisy sum."""
    how: dict[str, Any] = {"epsilon": 4, "delta": 1e-8}
    std, _ = privacy.calibrate(1, unit="row", adjacency="add_remove", **how)
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((N, WIDTH), np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)

    def release(key: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return rows.sum(0) + np.random.default_rng(key).normal(0, std, WIDTH).astype(np.float32)

    return Work(lambda: audit.audit_canaries(release, rows, rows.dot, **how))


CASES = {
    "audit": Case("An audit, {} runs on each neighbour", 10**6, private_sum),
    "search": Case("A search for the worst neighbours, {} runs on each side", 10**6, search),
    "canaries": Case("An audit of one run, with {} canaries", 10_000, canaries),
}
