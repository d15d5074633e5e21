"""Audits of a private sum: on a given pair against a Python loop, by search, and in one run."""

from typing import Any

import jax
import numpy as np
import optax
from jax.tree_util import Partial

from benchmarks.measure import Baseline, Case, Work, fixed_key, timed
from dpjax import audit, privacy

SAMPLE, ROWS, WIDTH = 5000, 100, 256


def noisy_sum() -> privacy.Mechanism:
    """Return a private sum that keeps its promise."""
    std, guarantee = privacy.calibrate(2, epsilon=1, delta=1e-5, unit="row")

    @jax.jit
    def release(key: jax.Array, rows: jax.Array) -> jax.Array:
        return privacy.noisy_sum(key, rows, bound=1.0, std=std)

    return privacy.Mechanism(Partial(release), guarantee)


def private_sum(runs: int) -> Work:
    """Time an audit, beside a loop that calls the mechanism and does no scoring."""
    mechanism, pair = noisy_sum(), [jax.numpy.zeros(ROWS).at[0].set(x) for x in (-1, 1)]

    def loop() -> np.ndarray:
        keys = jax.random.split(fixed_key(), SAMPLE)
        return np.array([[float(mechanism.kernel(key, rows)) for rows in pair] for key in keys])

    baseline = Baseline("a loop", timed(loop, runs / SAMPLE), 100)
    # Each run needs a key of two words, and a normal.
    return Work(
        lambda: audit.audit(mechanism, *pair, runs=runs, from_inside=False),
        [baseline],
        draws=2 * runs * 3,
    )


def search(runs: int) -> Work:
    """Time a search that spends all its runs, with the start of its workers."""
    mechanism, example = noisy_sum(), np.linspace(-1, 1, ROWS, dtype=np.float32)

    def run() -> None:
        found = audit.search(
            mechanism, example, runs=runs, seconds=3600, out=None, from_inside=False
        )
        assert found.runs > runs / 2, "the search must spend its runs"

    return Work(run, draws=2 * runs * 3, warm_up=lambda: None)


def canaries(N: int) -> Work:
    """Time an audit of unit vectors, scored by their product with the noisy sum."""
    how: dict[str, Any] = {"epsilon": 4, "delta": 1e-8}
    std, _ = privacy.calibrate(1, unit="row", adjacency="add_remove", **how)
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((N, WIDTH), np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)

    def release(key: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return np.asarray(privacy.noisy_sum(key, rows, bound=1.0, std=std))

    return Work(lambda: audit.audit_canaries(release, rows, rows.dot, **how))


def from_inside(steps: int) -> Work:
    """Time the audit from inside of DP-SGD on an MLP of 784, 128 and 1 units."""
    rng, N = np.random.default_rng(0), 5000
    params = rng.normal(0, 0.03, (784, 128)), rng.normal(0, 0.1, 128)

    def loss(params: tuple[jax.Array, jax.Array], record: tuple[jax.Array, jax.Array]) -> jax.Array:
        return (jax.nn.relu(record[0] @ params[0]) @ params[1] - record[1]) ** 2

    sizes: dict[str, Any] = {"N": N, "steps": steps, "batch_size": 250}
    train = privacy.dpsgd(loss, params, optax.adam(1e-3), **sizes, clip=1, epsilon=1, delta=1e-5)
    x = rng.standard_normal((N, 784), np.float32)
    pair = (x, x[:, 0]), (x, np.r_[x[:-1, 0], np.float32(1e3)])
    return Work(lambda: audit.audit(train, *pair, runs=0))


CASES = {
    "inside": Case("An audit from inside of {} steps of DP-SGD", 200, from_inside),
    "audit": Case("An audit, {} runs on each neighbour", 10**6, private_sum),
    "search": Case("A search for the worst neighbours, {} runs on each side", 10**6, search),
    "canaries": Case("An audit of one run, with {} canaries", 10_000, canaries),
}
