"""Each family's main work, the exact noise and the audit, beside the plain way to do the same."""

import functools
import os
import subprocess
import sys
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from benchmarks import numpy_noisyhead
from benchmarks.measure import Case, Settings, Work, fixed_key, timed
from dpjax import attention, audit, memory, privacy, sweep, text
from dpjax.attention.blocks import exact_attention
from dpjax.experiments.text.questions import haystack_example, read_questions
from dpjax.sweep.grid import read_request
from dpjax.sweep.points import prepare_points

BUDGET: dict[str, Any] = {"epsilon": 4, "delta": 1e-7}


def first_command(_: Settings) -> Work:
    """Time the README's first command, with no compiled code kept."""
    words = ["run", "experiment=noisyhead_utility", "quick=true", "tasks=anisotropic"]

    def run() -> None:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "dpjax", *words, f"out={folder}/out"]
            environment = os.environ | {"XDG_CACHE_HOME": folder}
            subprocess.run(command, check=True, capture_output=True, env=environment)

    return Work(timed(run), {})


def noisyhead_sweep(_: Settings, trials: int = 500, sample: int = 8) -> Work:
    """Time a sweep with its report. NumPy draws new prompts for each ε, where ours shares them."""
    keys: dict[str, Any] = {"method": "published", "N": 4000, "L": 63, "options": {"T": 39}}
    words = ["experiment=noisyhead_low_dim", "method=published", "N=4000", "L=63", "options.T=39"]
    request, rng = read_request(words, None), np.random.default_rng(0)
    points = prepare_points(request.experiment, request.configs(), "benchmark")[0]

    def ours() -> None:
        with tempfile.TemporaryDirectory() as out:
            sweep.run(
                "noisyhead_low_dim", **keys, trials=trials, out=out, wandb={"mode": "disabled"}
            )

    def theirs() -> None:
        for point in points * sample:
            numpy_noisyhead.trial(rng, vars(point.config))

    return Work(timed(ours), {"NumPy": timed(theirs, trials / sample)})


def sketch(_: Settings, N: int = 2**20, M: int = 4096, D: int = 4) -> Work:
    rng = np.random.default_rng(0)
    keys = rng.random((N, D), np.float32)
    values = np.clip(2 * keys - 1 + rng.standard_normal((N, D), np.float32) / 4, -1, 1)
    Q, K, V = jax.device_put((keys[:M], keys, values))
    return Work(
        timed(
            lambda: attention.attend(attention.release(fixed_key(), K, V, degree=3, **BUDGET), Q)
        ),
        {"exact attention": timed(lambda: exact_attention(Q, K, V, 1 / D))},
    )


def slots(_: Settings, N: int = 10_000, D: int = 384, labels: int = 77, steps: int = 30) -> Work:
    """Time slots at Banking77's sizes. The peer takes as many steps, in its fastest batches."""
    import jax_privacy

    rng = np.random.default_rng(0)
    K, y = (
        rng.standard_normal((N, D), np.float32) * np.float32(D**-0.5),
        rng.integers(labels, size=N),
    )

    def loss(W: jax.Array, row: tuple[jax.Array, jax.Array]) -> jax.Array:
        return -jax.nn.log_softmax(W @ row[0])[row[1]]

    microbatch = 1000 if jax.default_backend() == "cpu" else None
    clipped = jax_privacy.clipped_grad(
        loss, l2_clip_norm=0.35, keep_batch_dim=False, microbatch_size=microbatch
    )

    @jax.jit
    def fit(key: jax.Array, data: tuple[jax.Array, jax.Array]) -> jax.Array:
        def step(W: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
            return W - 0.06 * (clipped(W, data) + 4 * jax.random.normal(key, W.shape)), None

        return jax.lax.scan(step, jnp.zeros((labels, D)), jax.random.split(key, steps))[0]

    data, public = jax.device_put((K, y)), BUDGET | {"method": "slots", "labels": range(labels)}
    return Work(
        timed(lambda: attention.release(fixed_key(), K, y, **public)),
        {"jax-privacy": timed(lambda: fit(fixed_key(), data))},
    )


def retrieval(_: Settings, N: int = 10**5, D: int = 64, M: int = 100) -> Work:
    """Time the default method, beside the same steps with no noise and float sums."""
    bank, r, steps = np.random.default_rng(0).standard_normal((N, D), np.float32), 10, 3
    queries = bank[:M] / 2

    def plain(xp: Any, bank: Any, states: Any) -> Any:
        squares = xp.einsum("nd,nd->n", bank, bank)
        for _ in range(steps):
            near = 2 * states @ bank.T - squares >= (states**2).sum(1, keepdims=True) - r * r
            states = near.astype("f4") @ bank / near.sum(1, keepdims=True).clip(1).astype("f4")
        return states

    data, compiled = jax.device_put((bank, queries)), jax.jit(functools.partial(plain, jnp))
    return Work(
        timed(lambda: memory.retrieve(fixed_key(), *data, r=r, T=steps, **BUDGET)),
        {
            "NumPy, without privacy": timed(lambda: plain(np, bank, queries)),
            "JAX, without privacy": timed(lambda: compiled(*data)),
        },
    )


def noisy_text(settings: Settings, L: int = 10**6, sample: int = 300, epsilon: float = 7) -> Work:
    """Time a document made of HotpotQA's passages. The peer works out a row for each token."""
    source, rng = read_questions(settings.questions), np.random.default_rng(0)
    tokens = haystack_example(rng, source, source.questions[0], L, settings.model).tokens
    vocabulary = text.load_vocabulary(settings.model)
    rows, squares = (np.asarray(part) for part in vocabulary.table[:2])

    def loop() -> None:
        for token in tokens[:sample]:
            gaps = np.sqrt(np.maximum(squares + squares[token] - 2 * (rows @ rows[token]), 0))
            cdf = np.cumsum(np.exp(-epsilon / 2 * gaps), dtype=float)
            np.searchsorted(cdf, rng.random() * cdf[-1])

    ours = timed(lambda: text.sanitize(fixed_key(), tokens, vocabulary, epsilon=epsilon))
    return Work(ours, {"NumPy": timed(loop, L / sample)})


def exact_noise(_: Settings, size: int = 10**6, sample: int = 10**5) -> Work:
    """Time a fresh key's noise. OpenDP draws integers, at the scale in steps that we use."""
    import opendp.prelude as dp

    dp.enable_features("contrib")
    space = dp.vector_domain(dp.atom_domain(T="i64")), dp.l2_distance(T="i64")
    theirs, value = dp.m.make_gaussian(*space, scale=2.0**19), jnp.linspace(0, 1, size)
    return Work(
        timed(lambda: privacy.add_gaussian_noise(privacy.fresh_key(), value, 1.0)),
        {"OpenDP": timed(lambda: len(theirs([0] * sample)), size / sample)},
    )


def statistical_audit(_: Settings, runs: int = 10**6, sample: int = 5000) -> Work:
    """Time the audit of a private sum, beside a loop that calls it and does no scoring."""
    std, guarantee = privacy.calibrate(2, epsilon=1, delta=1e-5, unit="row")
    kernel = jax.jit(functools.partial(privacy.noisy_sum, bound=1.0, std=std))
    mechanism = privacy.Mechanism(Partial(kernel), guarantee)
    pair = [jnp.zeros(100).at[0].set(x) for x in (-1, 1)]

    def loop() -> np.ndarray:
        keys = jax.random.split(fixed_key(), sample)
        return np.array([[float(kernel(key, rows)) for rows in pair] for key in keys])

    return Work(
        timed(lambda: audit.audit(mechanism, *pair, runs=runs, from_inside=False)),
        {"a Python loop": timed(loop, runs / sample)},
    )


CASES = {
    "first_command": Case("The README's first command, with compiling", first_command),
    "sweep": Case("NoisyHead: 500 trials at five ε, on 4,000 prompts", noisyhead_sweep, None),
    "sketch": Case("`sketch` of 2²⁰ rows in D=4, and 4,096 queries", sketch),
    "slots": Case("`slots` on 10,000 rows in D=384, with 77 labels", slots),
    "retrieve": Case("`memory.retrieve`: 100 queries, 100,000 memories in D=64", retrieval),
    "noisy_text": Case("`text.sanitize` of a million tokens", noisy_text),
    "noise": Case("Exact Gaussian noise on a million values", exact_noise),
    "audit": Case("A statistical audit, with a million runs on each neighbour", statistical_audit),
}
