"""Embedding texts against transformers, from strings to unit vectors and without the cache."""

import functools
import json
import subprocess
from pathlib import Path

import numpy as np

from benchmarks import text
from benchmarks.measure import Baseline, Case, Work
from dpjax import lm
from dpjax.lm.hub import Files
from dpjax.lm.shapes import read_encoder_shape

PEER = Path(__file__).parents[1] / "encoder_peer.py"
LIMIT = 256
# Each is one token.
WORDS = ["my", "card", "has", "not", "arrived", "why", "was", "the", "payment", "late"]


def embedding(median: int, N: int) -> Work:
    """The lengths are log-normal. A median of 14 tokens is like Banking77's questions."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(median), 0.45, N), 6, LIMIT).astype(int)
    texts = [" ".join(rng.choice(WORDS, length - 2)) for length in lengths]
    shape = read_encoder_shape(Files(lm.DEFAULT_ENCODER).json("config.json"), lm.DEFAULT_ENCODER)

    def transformers() -> float:
        command = [str(text.PEER), str(PEER), lm.DEFAULT_ENCODER, str(LIMIT)]
        return float(subprocess.check_output(command, input=json.dumps(texts), text=True))

    per_token = 2 * shape.layers * shape.width * (4 * shape.width + 2 * shape.hidden + 2 * lengths)
    return Work(
        lambda: lm.embed(texts, cache=False),
        [Baseline("transformers", transformers, 1)] if text.PEER else [],
        flops=float(per_token @ lengths),
    )


CASES = {
    "sentences": Case("MiniLM, embedding {} sentences", 2000, functools.partial(embedding, 14)),
    "paragraphs": Case("MiniLM, embedding {} paragraphs", 200, functools.partial(embedding, 150)),
}
