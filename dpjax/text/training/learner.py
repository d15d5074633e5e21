"""A decoder under training: its gradient over micro-batches and devices, and Adam's step."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dpjax.lm.decoder import Decoder, Linear, reply_log_probs

_FAR = 20.0  # a log-ratio is cut here, so that its exponential stays finite
_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99))


class Turn(NamedTuple):
    """One memory update or answer. The loss counts every token of the reply, and no other."""

    prompt: Sequence[int]
    reply: Sequence[int]
    advantage: float = 1.0  # with 1 and no KL, the loss has the likelihood's gradient


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """All that a gradient is compiled for."""

    prompt_tokens: int
    reply_tokens: int
    micro_batch: int  # turns in one pass, over all the devices
    temperature: float = 1.0
    clip: float = 0.2
    kl: float = 0.0
    remat: bool = False


class _Batch(NamedTuple):
    prompts: np.ndarray
    lengths: np.ndarray
    replies: np.ndarray
    generated: np.ndarray
    advantage: np.ndarray


class Learner:
    """Trains every weight in float32, or with a `rank` only LoRA adapters on the layers.

    The reference is the model that it starts from. Each device holds all the weights, and takes
    a share of each batch.
    """

    def __init__(
        self, decoder: Decoder, objective: Objective, rank: int, rng: np.random.Generator
    ) -> None:
        decoder = nnx.clone(decoder)
        for _, module in list(nnx.iter_modules(decoder.layers)) if rank else ():
            if isinstance(module, Linear):
                module.adapt(rng, rank)
        devices = jax.local_devices()[: objective.micro_batch]
        mesh = Mesh(np.array(devices), ("batch",))
        self.sharding = NamedSharding(mesh, PartitionSpec("batch"))
        self._everywhere = NamedSharding(mesh, PartitionSpec())
        self.objective = dataclasses.replace(
            objective, micro_batch=self.padded(objective.micro_batch)
        )
        self._graph = nnx.graphdef(decoder)
        trained, frozen = nnx.state(decoder, nnx.LoRAParam if rank else nnx.Param, ...)
        trained = jax.tree.map(lambda x: np.asarray(x, np.float32), trained)
        self._reference, self._frozen = jax.device_put((trained, frozen), self._everywhere)
        self._zeros = jax.device_put(jax.tree.map(np.zeros_like, trained), self._everywhere)
        self._trained, self._moments = self._reference, _ADAM.init(self._reference)
        self.restore(self.state())

    def padded(self, rows: int) -> int:
        """The least batch of at least this size that the devices share evenly."""
        return rows + -rows % self.sharding.num_devices

    def decoder(self) -> Decoder:
        return nnx.merge(self._graph, self._trained, self._frozen)

    def state(self) -> list[jax.Array]:
        """All that a step changes."""
        return jax.tree.leaves((self._trained, self._moments))

    def restore(self, state: Sequence[Any]) -> None:
        tree = jax.tree.structure((self._trained, self._moments))
        placed = jax.device_put(list(state), self._everywhere)
        self._trained, self._moments = jax.tree.unflatten(tree, placed)

    def log_probs(self, turns: Sequence[Turn]) -> np.ndarray:
        """Of each whole reply."""
        sums = (
            np.where(batch.generated, self._log_probs(self._trained, batch), 0).sum(1)
            for batch in self._batches(turns)
        )
        return np.concatenate(list(sums))[: len(turns)]

    def learn(self, turns: Sequence[Turn], lr: float, updates: int = 1) -> dict[str, float]:
        """Steps on the mean loss of a generated token. The ratio is against the present weights."""
        batches = self._batches(turns)
        tokens = np.float32(max(sum(len(turn.reply) for turn in turns), 1))
        blank = jax.device_put(np.zeros(batches[0].replies.shape, np.float32), self.sharding)
        references = [
            self._log_probs(self._reference, batch) if self.objective.kl else blank
            for batch in batches
        ]
        count, rate, first, later = jax.device_put((tokens, lr, True, False), self._everywhere)
        accumulate = _compiled(self._graph, self.objective, self.sharding)[1]
        trained, moments, olds, norms = self._trained, self._moments, [blank] * len(batches), []
        for is_first in [first] + [later] * (updates - 1):
            total, divergences = self._zeros, []
            for i, batch in enumerate(batches):
                total, olds[i], kl = accumulate(
                    total, trained, self._frozen, batch, references[i], olds[i], is_first
                )
                divergences.append(jax.block_until_ready(kl))  # which bounds the memory in use
            trained, moments, norm = _step(total, count, trained, moments, rate)
            norms.append(norm)
        divergences, norms = jax.device_get((divergences, norms))
        if not np.isfinite(norms).all():
            raise FloatingPointError("the gradient is not finite; lower lr")
        self._trained, self._moments = trained, moments
        return {
            "kl": sum(map(float, divergences)) / float(tokens),
            "gradient_norm": float(norms[-1]),
        }

    def _log_probs(self, trained: Any, batch: _Batch) -> jax.Array:
        return _compiled(self._graph, self.objective, self.sharding)[0](
            trained, self._frozen, batch
        )

    def _batches(self, turns: Sequence[Turn]) -> list[_Batch]:
        """Of one shape, so that nothing recompiles. Rows of padding have no generated token."""
        objective, size = self.objective, self.objective.micro_batch
        rows = max(len(turns) + -len(turns) % size, size)
        prompts = np.zeros((rows, objective.prompt_tokens), np.int32)
        replies = np.zeros((rows, objective.reply_tokens), np.int32)
        lengths, generated = np.ones(rows, np.int32), np.zeros(replies.shape, bool)
        advantage = np.zeros(rows, np.float32)
        for i, (prompt, reply, advantage[i]) in enumerate(turns):
            prompts[i, : len(prompt)], lengths[i] = prompt, len(prompt)
            replies[i, : len(reply)], generated[i, : len(reply)] = reply, True
        whole = (prompts, lengths, replies, generated, advantage)
        batches = [_Batch(*(part[i : i + size] for part in whole)) for i in range(0, rows, size)]
        return list(jax.device_put(batches, self.sharding))


def token_losses(
    now: jax.Array,
    old: jax.Array,
    reference: jax.Array,
    advantage: jax.Array,
    generated: jax.Array,
    *,
    clip: float,
    kl: float,
) -> tuple[jax.Array, jax.Array]:
    """−min(ρA, clip(ρ)·A) + kl·(e^d − d − 1), and the second bracket alone, for each token.

    The first three are (rows, tokens) log-probabilities, ρ = e^(now − old) and d = reference − now.
    Both results are zero wherever `generated` is false, whatever the inputs hold there.
    """
    log_ratio, d = (
        jnp.minimum(jnp.where(generated, gap, 0), _FAR) for gap in (now - old, reference - now)
    )
    ratio, A = jnp.exp(log_ratio), jnp.where(generated, advantage[:, None], 0)
    divergence = jnp.expm1(d) - d
    gain = jnp.minimum(ratio * A, jnp.clip(ratio, 1 - clip, 1 + clip) * A)
    return kl * divergence - gain, divergence


@functools.lru_cache(maxsize=4)
def _compiled(graph: Any, objective: Objective, rows: NamedSharding) -> tuple[Any, Any]:
    """A micro-batch's log-probabilities, and its gradient added to a total."""

    def log_probs(trained: Any, frozen: Any, batch: Any) -> jax.Array:
        options: dict[str, Any] = {"temperature": objective.temperature, "remat": objective.remat}
        return reply_log_probs(nnx.merge(graph, trained, frozen), *batch[:3], **options)

    def loss(trained: Any, frozen: Any, batch: Any, reference: Any, old: Any, first: Any) -> Any:
        now = log_probs(trained, frozen, batch)
        old = jnp.where(first, jax.lax.stop_gradient(now), old)
        weights = {"clip": objective.clip, "kl": objective.kl}
        reference = reference if objective.kl else old
        losses, kl = token_losses(now, old, reference, batch.advantage, batch.generated, **weights)
        return losses.sum(), (old, kl.sum())

    def accumulate(total: Any, *arguments: Any) -> Any:
        gradient, (old, kl) = jax.grad(loss, has_aux=True)(*arguments)
        return optax.tree.add(total, gradient), old, kl

    each = NamedSharding(rows.mesh, PartitionSpec())
    return (
        jax.jit(log_probs, in_shardings=(each, each, rows), out_shardings=rows),
        jax.jit(
            accumulate,
            in_shardings=(each, each, each, rows, rows, rows, each),
            out_shardings=(each, rows, each),
        ),
    )


@jax.jit
def _step(total: Any, tokens: jax.Array, trained: Any, moments: Any, lr: jax.Array) -> Any:
    gradient = optax.tree.scale(1 / tokens, total)
    direction, moments = _ADAM.update(gradient, moments)
    return optax.tree.add_scale(trained, -lr, direction), moments, optax.tree.norm(gradient)
