"""Retrieval against a NumPy loop and the non-private baseline, from a large bank, and a store."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.measure import Baseline, Case, Work, fixed_key, timed
from dpjax import memory

D, M, REPEATS, T, BETA = 2, 256, 32, 7, 0.025119


def numpy_loop(bank: np.ndarray, queries: np.ndarray, z: float, gamma: float) -> np.ndarray:
    """BRACE with our shortcuts: float32, no clean path, and the certificate in closed form."""
    rng, r, columns = np.random.default_rng(0), (2 / BETA) ** 0.5, np.ascontiguousarray(bank.T)
    answers = []
    for query in np.tile(queries, (REPEATS, 1)):
        state = query
        for t, normal in enumerate(rng.standard_normal((T, D), np.float32), 1):
            offsets = columns - state[:, None]
            inside = np.einsum("dn,dn->n", offsets, offsets) <= r * r
            m = max(int(np.count_nonzero(inside)), 1)
            bound = 2 * r * max(1 / m, 2.718281828 ** (-gamma * (m - 1)))
            away = state + offsets @ inside.astype(np.float32) / m + z * bound * normal - query
            state = query + away * min(1, (t + 1) * r / float(away @ away) ** 0.5)
        answers.append(state)
    return np.array(answers)


def mnist_size(N: int) -> Work:
    rng = np.random.default_rng(0)
    bank = 1.3 * rng.standard_normal((N, D), np.float32)
    queries = bank[:M] + 3 * rng.standard_normal((M, D), np.float32)
    data, keys = jax.device_put((bank, queries)), jax.random.split(fixed_key(), REPEATS)
    options: dict[str, Any] = {"N": N, "D": D, "M": M, "T": T, "beta": BETA, "per_query": True}
    mechanisms = [
        memory.mechanism(m, epsilon=64, delta=1e-5, **options) for m in ("brace", "naive")
    ]
    brace, naive = (
        functools.partial(jax.jit(jax.vmap(m, (0, None))), keys, data) for m in mechanisms
    )

    def loop() -> None:
        answers = numpy_loop(bank, queries, *(mechanisms[0].settings[k] for k in ("z", "gamma")))
        assert abs(answers.mean() - brace().answers.mean()) < 0.05, "the sides must agree"

    baselines = [Baseline("a NumPy loop", timed(loop), 20), Baseline("`naive`", timed(naive), 0.5)]
    steps = M * REPEATS * T
    return Work(brace, baselines, flops=steps * N * (4 * D + 2), draws=steps * D)


def large_bank(N: int, D: int = 64, M: int = 100, T: int = 3) -> Work:
    bank = np.random.default_rng(0).standard_normal((N, D), np.float32)
    options: dict[str, Any] = {"r": 10, "T": T, "epsilon": 8, "delta": 1e-7}
    run = functools.partial(memory.retrieve, fixed_key(), bank, bank[:M] / 2, **options)
    naive = Baseline("`naive`", timed(functools.partial(run, method="naive")))
    return Work(run, [naive], flops=M * T * N * (4 * D + 2))


def store(N: int, D: int = 64, M: int = 100, T: int = 3) -> Work:
    """On disk, with its budgets, its exact noise and its sync."""
    bank = np.random.default_rng(0).standard_normal((N, D), np.float32)
    options: dict[str, Any] = {"r": 10, "T": T, "epsilon": 8, "delta": 1e-7}
    folder, queries = tempfile.TemporaryDirectory(), bank[:M] / 2
    opened = memory.Store(Path(folder.name, "store.db"), D=D, queries=10**6, **options)
    opened.insert(range(N), bank)
    once = timed(lambda: memory.retrieve(fixed_key(), bank, queries, **options))
    return Work(
        lambda: opened.query(queries) if folder else None,  # which keeps the folder
        [Baseline("`ratio` on a fixed bank", once)],
        flops=M * T * N * (4 * D + 2),
    )


CASES = {
    "brace": Case("`brace`, 8,192 retrievals from {} memories in D=2", 1000, mnist_size),
    "ratio": Case("`ratio`, 100 queries on {} memories in D=64", 10**5, large_bank),
    "memory_store": Case("100 queries to a store of {} memories in D=64", 20_000, store),
}
