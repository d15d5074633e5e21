"""Private training against jax-privacy, on the same Flax models with the same guarantee.

The peer draws its own Poisson samples, skips its padding, and gets the best of three sizes of
microbatch. Its noise is ordinary, so a fresh key is timed against a weaker promise.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.measure import Baseline, Case, Work, fixed_key, seconds
from dpjax import noisyhead, privacy

BUDGET = {"epsilon": 1, "delta": 1e-5, "adjacency": "add_remove"}


class Task(NamedTuple):
    model: Any
    loss: Callable[[Any, Any], jax.Array]
    data: Any
    steps: int
    wrt: Any = None


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _integers(limit: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(limit, size=shape, dtype=np.int32)


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    import optax

    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def mlp(batch: int) -> Task:
    """784, 128 and 1 units."""
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(784, 128, rngs=rngs), nnx.relu, nnx.Linear(128, 1, rngs=rngs))
    data = _normal(40 * batch, 784), _normal(40 * batch)
    return Task(model, lambda model, record: (model(record[0])[0] - record[1]) ** 2, data, 64)


def cnn(batch: int) -> Task:
    """Two convolutions and two dense layers, on 28×28 images."""
    from flax import nnx

    rngs = nnx.Rngs(0)
    pool = functools.partial(nnx.avg_pool, window_shape=(2, 2), strides=(2, 2))
    model = nnx.Sequential(
        *(nnx.Conv(1, 16, (3, 3), rngs=rngs), nnx.relu, pool),
        *(nnx.Conv(16, 32, (3, 3), rngs=rngs), nnx.relu, pool, jnp.ravel),
        *(nnx.Linear(32 * 7 * 7, 32, rngs=rngs), nnx.relu, nnx.Linear(32, 10, rngs=rngs)),
    )
    data = _normal(40 * batch, 28, 28, 1), _integers(10, 40 * batch)
    return Task(model, lambda model, record: _cross_entropy(model(record[0]), record[1]), data, 8)


def small_transformer(batch: int) -> Task:
    """A language model of two layers and width 128, on 32 of 2,048 tokens, with tied weights."""
    from flax import nnx

    rngs, width, length, vocabulary = nnx.Rngs(0), 128, 32, 2048

    class Layer(nnx.Module):
        def __init__(self) -> None:
            self.norms = nnx.List(nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
            self.attend = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs, keep_rngs=False)
            self.up = nnx.Linear(width, 4 * width, rngs=rngs)
            self.down = nnx.Linear(4 * width, width, rngs=rngs)

        def __call__(self, x: jax.Array) -> jax.Array:
            x += self.attend(self.norms[0](x), mask=np.tri(length, dtype=bool)[None])
            return x + self.down(nnx.gelu(self.up(self.norms[1](x))))

    class Model(nnx.Module):
        def __init__(self) -> None:
            self.embed = nnx.Embed(vocabulary, width, rngs=rngs)
            self.positions = nnx.Param(0.02 * jnp.asarray(_normal(length, width)))
            self.layers = nnx.Sequential(Layer(), Layer(), nnx.LayerNorm(width, rngs=rngs))

        def __call__(self, tokens: jax.Array) -> jax.Array:
            return self.embed.attend(self.layers(self.embed(tokens) + self.positions[...]))

    data = _integers(vocabulary, 40 * batch, length + 1)
    return Task(Model(), lambda model, text: _cross_entropy(model(text[:-1]), text[1:]), data, 16)


def lora(batch: int) -> Task:
    """Adapters of rank 8 on every layer of SmolLM2-135M, on 32 tokens."""
    from flax import nnx

    from dpjax import lm

    model = lm.Local().decoder.with_adapters(rank=8)

    def loss(model: Any, text: jax.Array) -> jax.Array:
        return _cross_entropy(model(text[None, :-1])[0], text[1:])

    # Few records, so that the few steps' samples vary little in size.
    return Task(model, loss, _integers(49152, 2 * batch, 33), 3, nnx.LoRAParam)


def linear_attention(prompts: noisyhead.Prompts, steps: int) -> Task:
    """Three layers on every token of a prompt, which `transformer` takes a shortcut for."""
    from flax import nnx

    D = prompts.query.shape[1]

    class Layers(nnx.Module):
        def __init__(self) -> None:
            self.weights = nnx.Param(0.05 * jnp.asarray(_normal(3, 2, D + 1, D + 1)))

        def __call__(self, x: jax.Array, y: jax.Array, query: jax.Array, mask: Any) -> jax.Array:
            z = jnp.column_stack([jnp.vstack([x, query]) * D**0.5, jnp.append(y, 0)])
            for P, Q in self.weights[...]:
                z += z @ (P @ (z[:-1].T @ z[:-1] / len(y)) @ Q).T
            return -z[-1, -1]

    data = prompts.x, prompts.y, prompts.query, prompts.target
    return Task(Layers(), lambda model, p: (model(*p[:3], None) - p[3]) ** 2, data, steps)


def peer(task: Task, batch: int, multiplier: float, microbatch: int) -> Callable[[], Any]:
    """Return a function that trains with jax-privacy, and gives the model."""
    import jax_privacy
    import optax
    from flax import nnx
    from jax_privacy import batch_selection

    graph, start, frozen = nnx.split(task.model, task.wrt or nnx.Param, ...)
    N, rng = len(jax.tree.leaves(task.data)[0]), np.random.default_rng(0)
    capacity = microbatch * math.ceil(min(N, batch + 6 * math.sqrt(batch)) / microbatch)
    clipped = jax_privacy.clipped_grad(
        lambda params, record, frozen: task.loss(nnx.merge(graph, params, frozen), record),
        l2_clip_norm=1.0,
        keep_batch_dim=False,
        normalize_by=batch,
        microbatch_size=microbatch,
    )

    @jax.jit
    def run(key: jax.Array, params: Any, frozen: Any, data: Any, samples: jax.Array) -> Any:
        noise = jax_privacy.noise_addition.gaussian_privatizer(
            stddev=multiplier / batch, prng_key=key
        )
        optimizer = optax.chain(noise, optax.adam(0.01))

        def step(state: Any, sample: jax.Array) -> Any:
            params, memory = state
            records = jax.tree.map(lambda x: x[sample], data)
            gradient = clipped(params, records, frozen, is_padding_example=sample < 0)
            updates, memory = optimizer.update(gradient, memory, params)
            return (optax.apply_updates(params, updates), memory), None

        return jax.lax.scan(step, (params, optimizer.init(params)), samples)[0][0]

    def train() -> Any:
        sampling = batch_selection.CyclicPoissonSampling(batch / N, task.steps, capacity)
        samples = [
            batch_selection.split_and_pad_global_batch(sample, capacity, microbatch)[0]
            for sample in sampling.batch_iterator(N, rng)
        ]
        key = privacy.seeded_key(int(rng.integers(2**31)))
        return nnx.merge(graph, run(key, start, frozen, task.data, np.stack(samples)), frozen)

    return train


def best_peer(task: Task, batch: int, multiplier: float, target: float | None) -> Baseline:
    """Return jax-privacy at its fastest microbatch, which is found when it is first timed."""

    @functools.cache
    def fastest() -> Callable[[], Any]:
        sizes = max(2, batch // 16), batch // 4, batch + 2 * math.isqrt(batch)
        tries = [peer(task, batch, multiplier, size) for size in sizes]
        return min(tries, key=lambda train: min(seconds(train), seconds(train)))

    return Baseline("jax-privacy", lambda: seconds(fastest()), target)


def ours(task: Task, batch: int) -> privacy.Mechanism:
    import optax

    N = len(jax.tree.leaves(task.data)[0])
    sizes = {"N": N, "steps": task.steps, "batch_size": batch}
    optimizer = optax.adam(0.01)
    return privacy.dpsgd(task.loss, task.model, optimizer, clip=1, wrt=task.wrt, **sizes, **BUDGET)


def _any_loss(make: Callable[[int], Task], fresh: bool, target: float | None, batch: int) -> Work:
    task = make(batch)
    task = task._replace(data=jax.device_put(task.data))
    train, seeds = ours(task, batch), iter(range(2**31))
    baseline = best_peer(task, batch, train.settings["noise_multiplier"], target)

    def run() -> Any:
        return train(privacy.fresh_key() if fresh else privacy.seeded_key(next(seeds)), task.data)

    return Work(run, [baseline], least_rounds=3)


def _on_prompts(shortcut: bool, L: int, target: float, steps: int) -> Work:
    N, D, batch = 16000, 5, 512
    prompts = noisyhead.sample_prompts(fixed_key(), N, L, D)
    problem = noisyhead.Problem(N=N, L=L, D=D, epsilon=1, delta=1e-5)
    task = linear_attention(prompts, steps)
    if shortcut:
        train = noisyhead.FAMILY.build("transformer", problem, T=steps, batch_size=batch)
    else:
        train = noisyhead.train(problem, task.model, T=steps, batch_size=batch)
    return Work(lambda: train(fixed_key(), prompts), [best_peer(task, batch, 5.85, target)])


def _both_keys(
    make: Callable[[int], Task], title: str, batch: int, *targets: float | None
) -> dict[str, Case]:
    return {
        f"dpsgd_{make.__name__}_{key}": Case(
            f"DP-SGD, {title}, batches of {{}}, a {key} key",
            batch,
            functools.partial(_any_loss, make, key == "fresh", target),
        )
        for key, target in zip(("seeded", "fresh"), targets, strict=True)
    }


def _case(title: str, *arguments: Any) -> Case:
    return Case(f"DP-SGD, {{}} steps: {title}", 600, functools.partial(_on_prompts, *arguments))


CASES = {
    **_both_keys(mlp, "64 steps of an MLP", 256, 8, 3),
    **_both_keys(small_transformer, "16 steps of a small transformer", 64, 1.5, 1.5),
    **_both_keys(lora, "3 steps of LoRA on SmolLM2-135M", 16, 1.5, 1.5),
    **_both_keys(cnn, "8 steps of a CNN", 256, 1, None),
    "flax_model": _case("a Flax model at L=20", False, 20, 1),
    "transformer": _case("`transformer` at L=20", True, 20, 3),
    "transformer_long": _case("`transformer` at L=100", True, 100, 5),
}
