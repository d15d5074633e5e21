"""Private training of three linear attention layers, against jax-privacy on the same Flax model.

The peer gets batches of a fixed size, so it pays nothing for sampling or padding.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.measure import Baseline, Case, Work, fixed_key, timed
from dpjax import noisyhead

N, D, BATCH = 16000, 5, 512


def flax_model() -> Any:
    from flax import nnx

    class Layers(nnx.Module):
        def __init__(self) -> None:
            self.weights = nnx.Param(0.05 * jax.random.normal(fixed_key(), (3, 2, D + 1, D + 1)))

        def __call__(self, x: jax.Array, y: jax.Array, query: jax.Array, mask: Any) -> jax.Array:
            z = jnp.column_stack([jnp.vstack([x, query]) * D**0.5, jnp.append(y, 0)])
            for P, Q in self.weights[...]:
                z += z @ (P @ (z[:-1].T @ z[:-1] / len(y)) @ Q).T
            return -z[-1, -1]

    return Layers()


def peer(prompts: noisyhead.Prompts, steps: int) -> Any:
    import jax_privacy
    import optax
    from flax import nnx

    graph, start = nnx.split(flax_model())

    def loss(params: Any, prompt: Any) -> jax.Array:
        x, y, query, target = prompt
        return (nnx.merge(graph, params)(x, y, query, None) - target) ** 2

    clipped = jax_privacy.clipped_grad(
        loss, l2_clip_norm=1.0, keep_batch_dim=False, normalize_by=BATCH
    )
    noise = jax_privacy.noise_addition.gaussian_privatizer(
        stddev=5.85 / BATCH, prng_key=fixed_key()
    )
    optimizer = optax.chain(noise, optax.adam(optax.cosine_decay_schedule(0.03, steps)))

    @jax.jit
    def train(key: jax.Array, data: Any) -> Any:
        def step(state: Any, key: jax.Array) -> Any:
            params, memory = state
            some = jax.random.randint(key, (BATCH,), 0, N)
            gradient = clipped(params, jax.tree.map(lambda x: x[some], data))
            updates, memory = optimizer.update(gradient, memory, params)
            return (optax.apply_updates(params, updates), memory), None

        return jax.lax.scan(step, (start, optimizer.init(start)), jax.random.split(key, steps))[0]

    return lambda: train(fixed_key(), (prompts.x, prompts.y, prompts.query, prompts.target))


def training(shortcut: bool, L: int, target: float, steps: int) -> Work:
    prompts = noisyhead.sample_prompts(fixed_key(), N, L, D)
    problem = noisyhead.Problem(N=N, L=L, D=D, epsilon=1, delta=1e-5)
    if shortcut:
        ours = noisyhead.FAMILY.build("transformer", problem, T=steps, batch_size=BATCH)
    else:
        ours = noisyhead.train(problem, flax_model())
    baseline = Baseline("jax-privacy", timed(peer(prompts, steps)), target)
    return Work(lambda: ours(fixed_key(), prompts), [baseline])


def _case(title: str, *arguments: Any) -> Case:
    return Case(f"DP-SGD, {{}} steps: {title}", 600, functools.partial(training, *arguments))


CASES = {
    "flax_model": _case("a Flax model at L=20", False, 20, 1),
    "transformer": _case("`transformer` at L=20", True, 20, 3),
    "transformer_long": _case("`transformer` at L=100", True, 100, 5),
}
