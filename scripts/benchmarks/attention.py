"""Private attention against exact attention, and tree queries against a loop."""

from typing import Any

import jax
import numpy as np

from benchmarks.measure import Baseline, Case, Work, fixed_key, timed
from dpjax import attention
from dpjax.attention.blocks import exact_attention

QUERIES, FEATURES = 4096, 35  # at D=4 and degree 3
BUDGET: dict[str, Any] = {"epsilon": 1, "delta": 1e-5}


def context(N: int, D: int = 4) -> tuple[jax.Array, jax.Array]:
    rng = np.random.default_rng(0)
    K = rng.random((N, D), np.float32)
    V = np.clip(2 * K - 1 + rng.standard_normal(K.shape, np.float32) / 4, -1, 1)
    return jax.block_until_ready(jax.device_put((K, V)))


def sketch(N: int) -> Work:
    (K, V), Q = context(N), context(QUERIES)[0]
    return Work(
        lambda: attention.attend(attention.release(fixed_key(), K, V, degree=3, **BUDGET), Q),
        [Baseline("exact attention", timed(lambda: exact_attention(Q, K, V, 0.25)), 100)],
        flops=(N + QUERIES) * FEATURES * (1 + 2 * 5),
    )


def per_query(N: int, M: int = 256, D: int = 64) -> Work:
    (K, V), Q = context(N, D), context(M, D)[0]
    mechanism = attention.mechanism("per_query", D=D, Dv=D, max_queries=M, **BUDGET)
    return Work(
        lambda: mechanism(fixed_key(), (Q, K, V)),
        [Baseline("exact attention", timed(lambda: exact_attention(Q, K, V, 1 / D)))],
        flops=2 * M * N * (2 * D + 1),
    )


def tree(M: int, cells: int = 2**20) -> Work:
    """The loop calls the same compiled query, once for each range."""
    rng = np.random.default_rng(0)
    mechanism = attention.range_mechanism(cells=cells, weight_bound=1, **BUDGET)
    release = mechanism(fixed_key(), (rng.integers(0, cells, cells), rng.uniform(-1, 1, cells)))
    ends = np.sort(rng.integers(0, cells + 1, (2, M), np.int32), axis=0)
    loop = timed(lambda: [attention.range_query(release, *pair) for pair in ends.T])
    return Work(lambda: attention.range_query(release, *ends), [Baseline("a loop", loop, 50)])


CASES = {
    "sketch": Case("`sketch` of {} rows in D=4, and 4,096 queries", 2**20, sketch),
    "per_query": Case("`per_query`, 256 queries on {} rows in D=64", 2**16, per_query),
    "tree": Case("{} range queries on a tree of 2²⁰ cells", QUERIES, tree),
}
