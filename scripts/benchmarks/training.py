"""Private training against jax-privacy, on the same Flax models with the same guarantee.

The peer draws its own Poisson samples, skips its padding, and gets the best of three sizes of
microbatch. Its noise is ordinary, so a fresh key is timed against a weaker promise.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.measure import FRESH, Case, Settings, Timer, Work, seconds, timed
from dpjax import audit, privacy

BUDGET = {"epsilon": 1, "delta": 1e-5}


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


def lora(batch: int, name: str) -> Task:
    """Adapters of rank 8 on every layer of SmolLM2-135M, on 32 tokens."""
    from flax import nnx

    from dpjax import lm

    model = lm.Local(name).decoder.with_adapters(rank=8)

    def loss(model: Any, text: jax.Array) -> jax.Array:
        return _cross_entropy(model(text[None, :-1])[0], text[1:])

    # Few records, so that the few steps' samples vary little in size.
    return Task(model, loss, _integers(49152, 2 * batch, 33), 3, nnx.LoRAParam)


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


def best_peer(task: Task, batch: int, multiplier: float) -> Timer:
    """Return jax-privacy at its fastest microbatch, which is found when it is first timed."""

    @functools.cache
    def fastest() -> Callable[[], Any]:
        sizes = max(2, batch // 16), batch // 4, batch + 2 * math.isqrt(batch)
        tries = [peer(task, batch, multiplier, size) for size in sizes]
        return min(tries, key=lambda train: min(seconds(train), seconds(train)))

    return lambda: seconds(fastest())


def ours(task: Task, batch: int, adjacency: str = "add_remove") -> privacy.Mechanism:
    import optax

    N = len(jax.tree.leaves(task.data)[0])
    sizes = {"N": N, "steps": task.steps, "batch_size": batch}
    optimizer = optax.adam(0.01)
    return privacy.dpsgd(
        task.loss,
        task.model,
        optimizer,
        clip=1,
        wrt=task.wrt,
        **sizes,
        **BUDGET,
        adjacency=adjacency,
    )


def both_keys(make: Callable[[int], Task], batch: int) -> Work:
    """Time a seeded key as ours, beside the peer and beside our own run with a fresh key."""
    task = make(batch)
    task = task._replace(data=jax.device_put(task.data))
    train, seeds = ours(task, batch), itertools.count()
    return Work(
        timed(lambda: train(privacy.seeded_key(next(seeds)), task.data)),
        {
            "jax-privacy": best_peer(task, batch, train.settings["noise_multiplier"]),
            FRESH: timed(lambda: train(privacy.fresh_key(), task.data)),
        },
    )


def from_inside(_: Settings) -> Work:
    """Time the audit from inside of the MLP's training, on data sets that differ in one target."""
    task = mlp(250)._replace(steps=200)
    x, y = task.data
    train = ours(task, 250, adjacency="replace-one")
    return Work(
        timed(lambda: audit.audit(train, (x, y), (x, np.r_[y[:-1], y[-1:] + 1e3]), runs=0)), {}
    )


CASES = {
    "mlp": Case("DP-SGD on an MLP: 64 batches of 256", lambda _: both_keys(mlp, 256)),
    "transformer": Case(
        "DP-SGD on a small transformer: 16 batches of 64",
        lambda _: both_keys(small_transformer, 64),
    ),
    "lora": Case(
        "DP-SGD on SmolLM2-135M with LoRA: 3 batches of 16",
        lambda settings: both_keys(functools.partial(lora, name=settings.model), 16),
    ),
    "cnn": Case("DP-SGD on a CNN: 8 batches of 256", lambda _: both_keys(cnn, 256)),
    "inside": Case("An audit from inside of 200 steps on that MLP", from_inside),
}
