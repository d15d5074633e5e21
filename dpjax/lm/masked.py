"""A RoBERTa with its head for masked tokens."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from dpjax.errors import InputError
from dpjax.lm.hub import Files
from dpjax.lm.tokenizer import Tokenizer
from dpjax.privacy.precision import matmul

DEFAULT_MASKED = "distilbert/distilroberta-base"
_PARTS = ("dense.weight", "dense.bias", "layer_norm.weight", "layer_norm.bias", "bias")


class Masked:
    def __init__(self, name: str) -> None:
        from dpjax.lm.encoder import load_encoder  # Flax is slow to import

        files = Files.of(name)
        head = files.tensors(lambda key: key.removeprefix("lm_head.") in _PARTS)
        if len(head) != len(_PARTS):
            raise InputError(f"{name} is no RoBERTa with a head for masked tokens")
        self.tokenizer, self.encoder = Tokenizer(files), load_encoder(name)
        self._head = [jnp.asarray(head[f"lm_head.{part}"], jnp.float32) for part in _PARTS]
        self.mask = int(self.tokenizer.encode("<mask>", trusted=True)[-1])

    def predictions(
        self, texts: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """For framed tokens and places in them: their index, and each token's chance there."""
        from dpjax.lm.packing import hidden_states

        table, epsilon = self.encoder.inputs.table[...], self.encoder.shape.norm_epsilon
        for index, states in hidden_states(self.encoder, [tokens for tokens, _ in texts]):
            rows = states[texts[index][1]]
            padded = np.pad(rows, ((0, -len(rows) % 32), (0, 0)))
            yield index, np.asarray(_chances(padded, table, epsilon, *self._head))[: len(rows)]


load_masked = functools.lru_cache(maxsize=1)(Masked)


@jax.jit
def _chances(x: jax.Array, table: jax.Array, epsilon: float, *head: jax.Array) -> jax.Array:
    weight, bias, scale, shift, prior = head
    x = jax.nn.gelu(matmul(x, weight.T) + bias, approximate=False)
    x = jax.nn.standardize(x, epsilon=epsilon)
    return jax.nn.softmax(matmul(x * scale + shift, table.T) + prior)
