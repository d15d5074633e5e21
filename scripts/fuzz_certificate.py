"""Search neighbouring banks for a failure of BRACE's certificate, in float32.

    python scripts/fuzz_certificate.py [PAIRS] [SEED]

Memories sit on the edges of the gates, to the last bit, and τ sits at the length of a correction.
"""

import dataclasses
import functools
import sys
from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpjax import memory
from dpjax.memory import sensitivity, walk
from dpjax.memory.gate import gate, in_blocks

T = 4
# N, D and γ. A large γ leaves the bound on one level exposed, and a small one the deep levels.
SHAPES = [(1, 2, 0.25), (3, 1, 1.0), (12, 2, 2.0), (60, 1, 0.05), (60, 2, 1.0), (200, 3, 0.25)]
SHAPES += [(1100, 1, 0.5), (80, 40, 1.0)]
WORST = ("change / Δ", "change / B_0", "B_k / B'_k+1", "ln(Δ/Δ') / γ")


def draw_case(rng: np.random.Generator, N: int, D: int) -> tuple[np.ndarray, ...]:
    """Two banks, the query, the state before each step, r and τ."""

    def towards(size: int = 1) -> np.ndarray:
        directions = rng.normal(size=(size, D))
        return directions / np.linalg.norm(directions, axis=1, keepdims=True)

    def mean_near(point: np.ndarray) -> np.ndarray:
        inside = np.linalg.norm(bank - point, axis=1) <= 1
        return bank[inside].mean(0) if inside.any() else point

    def on_edge(size: int) -> np.ndarray:
        centres = np.vstack([clean, states])[rng.integers(0, 2 * T + 1, size)]
        return centres + towards(size) * (
            1 + rng.choice([0, 1e-7, 1e-5]) * rng.normal(size=(size, 1))
        )

    clusters = towards(3) * rng.uniform(0, [[0.8], [1.6], [2.5]])
    spread = rng.choice([0, 0.02, 0.1, 0.4]) / np.sqrt(D)
    weights = rng.dirichlet([2, 1, 1])
    bank = clusters[rng.choice(3, N, p=weights)] + spread * rng.normal(size=(N, D))
    states = clusters[rng.integers(0, 3, T)] + towards(T) * rng.uniform(0, 1, (T, 1))
    lengths = np.linalg.norm(states, axis=1, keepdims=True)
    states *= np.minimum(1, np.array([0, *range(2, T + 1)])[:, None] / lengths)  # as projected
    for edges in (0, min(N, rng.choice([0, 1, 3, N // 4]))):
        clean = np.zeros((T + 1, D))
        for t in range(T):
            clean[t + 1] = mean_near(clean[t])
        bank[:edges] = on_edge(edges)

    other, row = bank.copy(), rng.choice([0, rng.integers(N)])
    kinds = [on_edge(1)[0], clusters[rng.integers(3)], 2 * states[-1] - bank[row], 1e9, np.nan]
    other[row] = kinds[rng.choice(5, p=[0.55, 0.15, 0.15, 0.1, 0.05])]
    t = rng.integers(1, T)
    correction = np.linalg.norm(clean[t + 1] - mean_near(states[t]))
    tau = rng.choice([correction * (1 + rng.normal() / N / 4), correction, 0, rng.uniform(0, 1), 6])
    r = rng.choice([1, rng.uniform(0.01, 100)])
    origin = rng.choice([0, 0, 10, 1e4]) * towards()[0]
    placed = [r * (origin + x) for x in (bank, other, np.zeros(D), states)]
    return tuple(np.asarray(x, np.float32) for x in (*placed, r, r * abs(tau)))


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.vmap, in_axes=(None, None, 0))
def steps_of(propose: Any, plan: Any, case: tuple[jax.Array, ...]) -> Any:
    """Each bank's steps from the same states, with its level bounds."""
    *banks, query, states, r, tau = case
    plan = dataclasses.replace(plan, r=r, tau=tau, floor=2 * r / plan.N)

    def along(bank: jax.Array) -> Any:
        def step(reference: Any, now: Any) -> Any:
            reference, made = propose(plan, blocks, query, reference, *now)
            here = gate(blocks, now[0], r)
            bounds = sensitivity.level_bounds(plan, query, reference[1], now[0], here)
            return reference, (made, bounds)

        blocks, times = in_blocks(bank), jnp.arange(1.0, T + 1, dtype=query.dtype)
        return jax.lax.scan(step, walk.first_reference(plan, query), (states, times))[1]

    return jax.vmap(along)(jnp.stack(banks))


def search(
    rng: np.random.Generator, pairs: int, N: int, D: int, gamma: float, propose: Any = walk.propose
) -> tuple[dict[str, float], Counter[str]]:
    """The largest of each ratio that must stay at or under 1, and the kinds of step met."""
    options = {"r": 1, "T": T, "kappa": 0, "gamma": gamma, "epsilon": 1, "delta": 1e-5}
    plan = walk.require_walk_plan(memory.mechanism("published", N=N, D=D, **options).kernel)
    cases = [
        np.stack(part) for part in zip(*(draw_case(rng, N, D) for _ in range(pairs)), strict=True)
    ]
    made, bounds = jax.tree.map(lambda x: np.asarray(x, float), steps_of(propose, plan, cases))
    change, delta = np.linalg.norm(made.move[:, 0] - made.move[:, 1], axis=-1), made.sensitivity
    later = bounds[:, :, 1:]  # the first step is never corrected
    ratios = (
        change / delta.min(1),
        change[:, 1:] / later[..., 0].min(1),
        later[..., :-1] / later[:, ::-1, :, 1:],
        np.abs(np.log(delta[:, 0] / delta[:, 1])) / gamma,
    )
    fired, small = made.fired.sum(1), delta.max(1) < cases[4][:, None]
    met = {"both fire": fired == 2, "one fires": fired == 1, "fires, Δ < r": (fired > 0) & small}
    worst = {name: float(x.max(initial=0)) for name, x in zip(WORST, ratios, strict=True)}
    return worst, Counter({name: int(x.sum()) for name, x in met.items()})


def main(pairs: int = 100_000, seed: int = 0) -> int:
    rng, batch = np.random.default_rng(seed), 500
    found, kinds = [], Counter[str]()
    for number in range(-(-pairs // batch)):
        worst, met = search(rng, batch, *SHAPES[number % len(SHAPES)])
        found.append(list(worst.values()))
        kinds += met
    print(f"{len(found) * batch:,} pairs of {T} steps; steps met: {dict(kinds)}")
    for name, value in zip(WORST, np.max(found, axis=0), strict=True):
        print(f"largest {name}: {value:.7f}")
    return int(not np.max(found) <= 1)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
