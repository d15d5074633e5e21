"""The sketch against exact attention, vmapped tree queries against a loop, and memory at N=2^24.

Run it on an idle machine: `python scripts/benchmark_attention.py`.
"""

import resource
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import psutil
from timing import Row, medians, seconds, show

from dpjax import attention
from dpjax.attention.exact import exact_attention
from dpjax.privacy import seeded_key

KEY, QUERIES = seeded_key(0), 4096
BUDGET: dict[str, Any] = {"epsilon": 1, "delta": 1e-5}


def context(N: int) -> tuple[jax.Array, jax.Array]:
    rng = np.random.default_rng(0)
    K = rng.random((N, 4), np.float32)
    V = np.clip(2 * K - 1 + rng.standard_normal(K.shape, np.float32) / 4, -1, 1)
    return jax.block_until_ready(jax.device_put((K, V)))


def memory() -> Row:
    """The process's peak, less its size at the start and the input. Making the input counts."""
    before = psutil.Process().memory_info().rss
    K, V = context(2**24)
    before += K.nbytes + V.nbytes
    taken = seconds(lambda: attention.release(KEY, K, V, degree=3, **BUDGET))
    extra = (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e9
    figures = f"at most {extra:.2f} GB beyond the input (target 2 GB); {taken:.1f} s with compiling"
    return "build at N=2^24", figures, extra <= 2


def sketch() -> Iterator[Row]:
    (K, V), Q = context(2**20), context(QUERIES)[0]

    def private() -> jax.Array:
        return attention.attend(attention.release(KEY, K, V, degree=3, **BUDGET), Q)

    first = seconds(private)
    seconds(lambda: exact_attention(Q, K, V, 0.25))
    fast, slow = medians(private, lambda: exact_attention(Q, K, V, 0.25), rounds=3)
    figures = f"{1e3 * fast:.1f} ms, exact {slow:.2f} s: {slow / fast:.0f}x (target 100x)"
    yield (
        "build and query at N=2^20",
        f"{figures}; compiling {first - fast:.1f} s",
        slow >= 100 * fast,
    )

    small, large = (
        attention.release(KEY, K[:N], V[:N], degree=3, **BUDGET) for N in (2**10, 2**20)
    )
    low, high = medians(
        lambda: attention.attend(small, Q), lambda: attention.attend(large, Q), rounds=99
    )
    yield "query at N=2^10 and 2^20", f"{1e3 * low:.2f} and {1e3 * high:.2f} ms", high < 1.2 * low


def tree(cells: int = 2**20) -> Row:
    """The loop calls the same compiled query, once for each range."""
    rng = np.random.default_rng(0)
    mechanism = attention.range_mechanism(cells=cells, weight_bound=1, **BUDGET)
    release = mechanism(KEY, (rng.integers(0, cells, cells), rng.uniform(-1, 1, cells)))
    starts, stops = np.sort(rng.integers(0, cells + 1, (2, QUERIES), np.int32), axis=0)
    works = (
        lambda: attention.range_query(release, starts, stops),
        lambda: [attention.range_query(release, *ends) for ends in zip(starts, stops, strict=True)],
    )
    medians(*works, rounds=1)
    fast, slow = medians(*works, rounds=9)
    figures = f"{1e3 * fast:.2f} ms, loop {1e3 * slow:.0f} ms: {slow / fast:.0f}x (target 50x)"
    return f"{QUERIES} tree queries", figures, slow >= 50 * fast


def rows() -> Iterator[Row]:
    yield memory()
    yield from sketch()
    yield tree()


if __name__ == "__main__":
    sys.exit(show(rows()))
