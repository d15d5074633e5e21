"""The perturbations against NumPy and a bare product, and the decoder against its peers."""

import functools
import json
import os
import subprocess
from pathlib import Path

import jax
import llama_server
import numpy as np
from compare_decoder import peer

from benchmarks.measure import Baseline, Case, Work, fixed_key, timed
from dpjax import lm, text
from dpjax.experiments.text.common import Example
from dpjax.experiments.text.questions import haystack_example, read_questions
from dpjax.lm.generate import Generation
from dpjax.lm.shapes import Shape
from dpjax.privacy.arrays import einsum

EPSILON, SAMPLE, PROMPT = 7, 300, 512
QUESTIONS: Path | None = None  # both are set from the command line
PEER: str | None = None


def haystack(L: int) -> Example:
    source, rng = read_questions(QUESTIONS), np.random.default_rng(0)
    return haystack_example(rng, source, source.questions[0], L, lm.DEFAULT_MODEL)


def exponential(L: int) -> Work:
    vocabulary, tokens, rng = text.load_vocabulary(), haystack(L).tokens, np.random.default_rng(0)
    rows, squares, _ = map(np.asarray, vocabulary.table)

    def loop() -> None:
        for token in tokens[:SAMPLE]:
            gaps = np.sqrt(np.maximum(squares + squares[token] - 2 * (rows @ rows[token]), 0))
            cdf = np.cumsum(np.exp(-EPSILON / 2 * gaps), dtype=float)
            np.searchsorted(cdf, rng.random() * cdf[-1])

    run = functools.partial(text.sanitize, fixed_key(), vocabulary=vocabulary, epsilon=EPSILON)
    return Work(
        lambda: run(tokens),
        [Baseline("a NumPy row for each token", timed(loop, L / SAMPLE), 150)],
        flops=2 * len(np.unique(tokens)) * rows.size,
        draws=2 * L,
        warm_up=lambda: run(tokens[:1000]),
    )


def laplace(L: int) -> Work:
    vocabulary, tokens = text.load_vocabulary(), haystack(L + 1000).tokens[:L]
    rows, product = vocabulary.table.rows, jax.jit(lambda a, b: einsum("td,vd->tv", a, b))
    bare = timed(lambda: [product(block, rows)[0, 0] for block in [rows[:512]] * (L // 512)])
    run = functools.partial(
        text.sanitize, fixed_key(), vocabulary=vocabulary, epsilon=EPSILON, method="laplace"
    )
    return Work(
        lambda: run(tokens),
        [Baseline("its bare product", bare, 1 / 1.5)],
        flops=2 * L * rows.size,
        draws=L * rows.shape[1],
        warm_up=lambda: run(tokens[:1024]),
    )


def whole_path(L: int) -> Work:
    vocabulary, example = text.load_vocabulary(), haystack(L)
    document = vocabulary.tokenizer.decode(example.tokens.tolist())

    def run(document: str = document) -> str:
        release = text.sanitize(fixed_key(), document, vocabulary, epsilon=EPSILON)
        answer = text.read(release, example.question, text.ExtractiveReader())
        return text.restore(answer, release, document)

    flops = 2 * len(np.unique(example.tokens)) * vocabulary.table.rows.size
    return Work(run, flops=flops, warm_up=lambda: run(document[:5000]))


def prompt(L: int) -> Work:
    decoder = lm.Local().decoder

    def run(length: int = L) -> jax.Array:
        return Generation(decoder, [np.arange(100, 100 + length)], L - length + 1).logits()

    return Work(run, _peers(L, 0), flops=_flops(decoder.shape, 0, L), warm_up=lambda: run(256))


def generation(new: int) -> Work:
    """Each round goes on from the one before, so its context is a little longer than the peers'."""
    decoder = lm.Local().decoder
    shape, going = decoder.shape, Generation(decoder, [np.arange(100, 100 + PROMPT)], 1500)

    def run(tokens: int = new) -> None:
        for _ in range(tokens):
            going.feed(np.asarray(going.logits()).argmax(-1).astype(np.int32)[:, None])

    flops = _flops(shape, PROMPT, new) + 2 * new * shape.width * shape.vocabulary
    return Work(run, _peers(PROMPT, new), flops=flops, warm_up=lambda: run(2))


def _flops(shape: Shape, before: int, new: int) -> float:
    weights = shape.width * (2 * (shape.heads + shape.kv_heads) * shape.depth + 3 * shape.hidden)
    return 2 * shape.layers * new * (weights + 2 * (before + new / 2) * shape.heads * shape.depth)


def _peers(length: int, new: int) -> list[Baseline]:
    """Each times itself, on a second pass: the prompt, or the `new` tokens after it."""

    def transformers() -> float:
        rates = json.loads(peer(str(PEER), "speed", lm.DEFAULT_MODEL, length, max(new, 1)))
        return (new or length) / rates[bool(new)]

    def llama() -> float:
        sizes = ["-p", 0, "-n", new, "-d", length] if new else ["-p", length, "-n", 0]
        words = [bench, "-m", llama_server.converted(), "-t", os.cpu_count(), "-r", 1, "-o", "json"]
        output = subprocess.run(list(map(str, words + sizes)), check=True, capture_output=True)
        return (new or length) / json.loads(output.stdout)[0]["avg_ts"]

    bench = llama_server.program("llama-bench")
    found = [Baseline("transformers", transformers, 1)] if PEER else []
    return found + ([Baseline("llama.cpp", llama)] if bench else [])


CASES = {
    "exponential": Case("`exponential`, {} tokens", 10**6, exponential),
    "laplace": Case("`laplace`, {} tokens", 4096, laplace),
    "reading": Case("Perturbing, extractive reading and restoring {} tokens", 180_000, whole_path),
    "prompt": Case("SmolLM2-135M, a prompt of {} tokens", PROMPT, prompt),
    "generation": Case("SmolLM2-135M, generating {} tokens after it", 64, generation),
}
