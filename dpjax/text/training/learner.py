"""A decoder under training: GRPO's loss, its gradient over micro-batches and devices, and Adam."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from dpjax.lm.decoder import Decoder, reply_log_probs

_LARGEST_LOG_RATIO = 20.0  # a log-ratio is cut here, so that its exponential stays finite
_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99))


class Turn(NamedTuple):
    """One memory update or answer. The loss counts every token of the reply, and no other."""

    prompt: Sequence[int]
    reply: Sequence[int]
    advantage: float = 1.0  # with 1 and no KL, the loss has the likelihood's gradient


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """The sizes and constants that a gradient is compiled for."""

    prompt_tokens: int
    reply_tokens: int
    micro_batch: int  # turns in one pass, over all the devices
    temperature: float = 1.0
    clip: float = 0.2
    kl: float = 0.0
    remat: bool = False


class _Batch(NamedTuple):
    """One micro-batch of turns, padded on the right."""

    prompts: jax.Array
    lengths: jax.Array
    replies: jax.Array
    generated: jax.Array
    advantage: jax.Array


class Learner:
    """Trains every weight in float32, or with a `rank` only LoRA adapters on the layers.

    The reference is the model that it starts from. Each device holds all the weights, and takes
    a share of each batch.
    """

    def __init__(
        self, decoder: Decoder, objective: Objective, rank: int, rng: np.random.Generator
    ) -> None:
        decoder = decoder.with_adapters(rank, rng) if rank else nnx.clone(decoder)
        devices = jax.local_devices()[: objective.micro_batch]
        mesh = Mesh(np.array(devices), ("batch",))
        self.sharding = NamedSharding(mesh, PartitionSpec("batch"))
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self.objective = dataclasses.replace(
            objective, micro_batch=self.padded(objective.micro_batch)
        )
        self._graph = nnx.graphdef(decoder)
        self._log_probs, self._accumulate = _compiled(self._graph, self.objective, self.sharding)
        trained, frozen = nnx.state(decoder, nnx.LoRAParam if rank else nnx.Param, ...)
        trained = jax.tree.map(lambda x: np.asarray(x, np.float32), trained)
        self._reference, self._frozen = jax.device_put((trained, frozen), self._replicated)
        self._zeros = jax.device_put(jax.tree.map(np.zeros_like, trained), self._replicated)
        self._trained, self._moments = self._reference, _ADAM.init(self._reference)
        self.restore(self.state())

    def padded(self, rows: int) -> int:
        """Return the least batch size from `rows` up that the devices share evenly."""
        return rows + -rows % self.sharding.num_devices

    def decoder(self) -> Decoder:
        """Return the decoder with the present weights."""
        return nnx.merge(self._graph, self._trained, self._frozen)

    def state(self) -> list[jax.Array]:
        """Return every array that a step changes."""
        return jax.tree.leaves((self._trained, self._moments))

    def restore(self, state: Sequence[ArrayLike]) -> None:
        """Set the weights and Adam's moments from what `state` returned."""
        tree = jax.tree.structure((self._trained, self._moments))
        placed = jax.device_put(list(state), self._replicated)
        self._trained, self._moments = jax.tree.unflatten(tree, placed)

    def log_probs(self, turns: Sequence[Turn]) -> np.ndarray:
        """Return the log-probability of each turn's whole reply."""
        sums = (
            np.where(batch.generated, self._log_probs(self._trained, self._frozen, batch), 0).sum(1)
            for batch in self._batches(turns)
        )
        return np.concatenate(list(sums))[: len(turns)]

    def learn(self, turns: Sequence[Turn], lr: float, updates: int = 1) -> dict[str, float]:
        """Take `updates` steps on the mean loss per token, and return the KL and gradient norm.

        The probability ratio is against the weights before the first of these steps.
        """
        batches = self._batches(turns)
        tokens = np.float32(max(sum(len(turn.reply) for turn in turns), 1))
        blank = jax.device_put(np.zeros(batches[0].replies.shape, np.float32), self.sharding)
        references = [
            self._log_probs(self._reference, self._frozen, batch) if self.objective.kl else blank
            for batch in batches
        ]
        count, rate, first, later = jax.device_put((tokens, lr, True, False), self._replicated)
        trained, moments, olds, norms = self._trained, self._moments, [blank] * len(batches), []
        for is_first in [first] + [later] * (updates - 1):
            total, divergences = self._zeros, []
            for i, batch in enumerate(batches):
                total, olds[i], kl = self._accumulate(
                    total, trained, self._frozen, batch, references[i], olds[i], is_first
                )
                divergences.append(jax.block_until_ready(kl))  # which bounds the memory in use
            trained, moments, norm = _adam_step(total, count, trained, moments, rate)
            norms.append(norm)
        divergences, norms = jax.device_get((divergences, norms))
        if not np.isfinite(norms).all():
            raise FloatingPointError("the gradient is not finite; lower lr")
        self._trained, self._moments = trained, moments
        return {
            "kl": sum(map(float, divergences)) / float(tokens),
            "gradient_norm": float(norms[-1]),
        }

    def _batches(self, turns: Sequence[Turn]) -> list[_Batch]:
        """Return the turns in micro-batches of one shape, so that nothing recompiles."""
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
        batches = [[part[i : i + size] for part in whole] for i in range(0, rows, size)]
        return [_Batch(*batch) for batch in jax.device_put(batches, self.sharding)]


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
    """Return each token's loss, −min(ρA, clip(ρ)·A) + kl·(e^d − d − 1), and the last bracket.

    The first three are (rows, tokens) log-probabilities, ρ = e^(now − old) and d = reference − now.
    Both results are zero wherever `generated` is false, whatever the inputs hold there.
    """
    log_ratio, d = (
        jnp.minimum(jnp.where(generated, gap, 0), _LARGEST_LOG_RATIO)
        for gap in (now - old, reference - now)
    )
    ratio, A = jnp.exp(log_ratio), jnp.where(generated, advantage[:, None], 0)
    divergence = jnp.expm1(d) - d
    gain = jnp.minimum(ratio * A, jnp.clip(ratio, 1 - clip, 1 + clip) * A)
    return kl * divergence - gain, divergence


@functools.lru_cache(maxsize=4)
def _compiled(
    graph: nnx.GraphDef[Decoder], objective: Objective, rows: NamedSharding
) -> tuple[Callable[..., jax.Array], Callable[..., tuple[nnx.State, jax.Array, jax.Array]]]:
    """Return two compiled functions of a micro-batch.

    One gives its log-probabilities, and the other adds its gradient to a total.
    """

    def log_probs(trained: nnx.State, frozen: nnx.State, batch: _Batch) -> jax.Array:
        return reply_log_probs(
            nnx.merge(graph, trained, frozen),
            batch.prompts,
            batch.lengths,
            batch.replies,
            temperature=objective.temperature,
            remat=objective.remat,
        )

    def accumulate(
        total: nnx.State,
        trained: nnx.State,
        frozen: nnx.State,
        batch: _Batch,
        reference: jax.Array,
        old: jax.Array,
        is_first_update: jax.Array,
    ) -> tuple[nnx.State, jax.Array, jax.Array]:
        def loss(trained: nnx.State) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            now = log_probs(trained, frozen, batch)
            before = jnp.where(is_first_update, jax.lax.stop_gradient(now), old)
            losses, kl = token_losses(
                now,
                before,
                reference if objective.kl else before,
                batch.advantage,
                batch.generated,
                clip=objective.clip,
                kl=objective.kl,
            )
            return losses.sum(), (before, kl.sum())

        gradient, (before, kl) = jax.grad(loss, has_aux=True)(trained)
        return optax.tree.add(total, gradient), before, kl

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
def _adam_step(
    total: nnx.State, tokens: jax.Array, trained: nnx.State, moments: optax.OptState, lr: jax.Array
) -> tuple[nnx.State, optax.OptState, jax.Array]:
    """Return the new weights and moments, and the norm of the mean gradient."""
    gradient = optax.tree.scale(1 / tokens, total)
    direction, moments = _ADAM.update(gradient, moments)
    return optax.tree.add_scale(trained, -lr, direction), moments, optax.tree.norm(gradient)
