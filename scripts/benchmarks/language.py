"""The decoder and the encoder beside transformers, and beside llama.cpp where it can be had.

Those peers run in processes of their own and time themselves, so each is asked once.
"""

import functools
import json
import os
import subprocess
from pathlib import Path

import jax
import llama_server
import numpy as np

from benchmarks.measure import Case, Settings, Timer, Work, fixed_key, seconds, timed
from dpjax import generation, lm
from dpjax.lm.generate import Generation

PEER = Path(__file__).parents[1] / "transformers_peer.py"
PROMPT, NEW = np.arange(100, 612), 64
OPENINGS = ["The diagnosis is", "The treatment is"]
WORDS = ["I", "have", "had", "a", "cough", "and", "sore", "feet", "since", "last", "week"]
SYLLABLES = ["flib", "ber", "snur", "fle", "zon", "ki", "tis", "glo", "op", "nax"]


def _transformers(settings: Settings, task: str, model: str, job: object) -> dict[str, Timer]:
    """Return transformers as a peer, if there is an interpreter for it."""
    command = [str(settings.peer), str(PEER), task, model]

    @functools.cache
    def least() -> float:
        return float(subprocess.check_output(command, input=json.dumps(job), text=True))

    return {"transformers": least} if settings.peer else {}


def _llama_cpp(settings: Settings, tokens: int, sizes: list[object]) -> dict[str, Timer]:
    """Return llama.cpp in float16 as a peer on a CPU, if it can be had."""
    if jax.default_backend() != "cpu" or not (bench := llama_server.program("llama-bench")):
        return {}

    @functools.cache
    def mean() -> float:
        words = [bench, "-m", llama_server.converted(settings.model), "-t", os.cpu_count()]
        output = subprocess.check_output(list(map(str, [*words, "-r", 3, "-o", "json", *sizes])))
        return tokens / json.loads(output)[0]["avg_ts"]

    return {"llama.cpp": mean}


def reading(settings: Settings) -> Work:
    decoder = lm.Local(settings.model).decoder
    peers = _transformers(settings, "reading", settings.model, PROMPT.tolist())
    peers |= _llama_cpp(settings, len(PROMPT), ["-p", len(PROMPT), "-n", 0])
    return Work(timed(lambda: Generation(decoder, [PROMPT], 1).logits()), peers)


def writing(settings: Settings) -> Work:
    decoder, job = lm.Local(settings.model).decoder, {"prompt": PROMPT.tolist(), "new": NEW}

    def ours() -> float:
        going = Generation(decoder, [PROMPT], NEW)
        jax.block_until_ready(going.logits())
        return seconds(lambda: going.replies(fixed_key(), 0.0, 1.0, ()))

    peers = _transformers(settings, "writing", settings.model, job)
    return Work(ours, peers | _llama_cpp(settings, NEW, ["-p", 0, "-n", NEW, "-d", len(PROMPT)]))


def drafting(settings: Settings, N: int = 256) -> Work:
    """Time records of about 70 tokens, with two invented names to copy."""
    rng, reader = np.random.default_rng(0), generation.Reader(settings.model, cache=False)

    def name() -> str:
        words = ("".join(rng.choice(SYLLABLES, 3)) for _ in range(rng.integers(1, 3)))
        return " ".join(words).title()

    stories = (" ".join(rng.choice(WORDS, int(n))) for n in rng.lognormal(np.log(45), 0.4, N))
    records = [f"{x}. {OPENINGS[0]} {name()}. {OPENINGS[1]} {name()}." for x in stories]
    job = {
        "prompts": [reader._prompt(record).tolist() for record in records],
        "openings": list(map(reader.encode_opening, OPENINGS)),
        "stop": reader._endings.tolist(),
    }
    ours = timed(lambda: reader.drafts(records, OPENINGS))
    return Work(ours, _transformers(settings, "drafts", settings.model, job))


def embedding(settings: Settings, N: int = 2000) -> Work:
    """Time texts as long as Banking77's, from strings to unit vectors and without the cache."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(12), 0.45, N), 4, 254).astype(int)
    texts = [" ".join(rng.choice(WORDS, length)) for length in lengths]
    ours = timed(lambda: lm.embed(texts, cache=False))
    return Work(ours, _transformers(settings, "embedding", lm.DEFAULT_ENCODER, texts))


CASES = {
    "reading": Case("SmolLM2-135M reads a prompt of 512 tokens", reading),
    "writing": Case("It then writes 64 tokens", writing),
    "drafts": Case("It drafts two fields of a note from each of 256 records", drafting),
    "embedding": Case("MiniLM embeds 2,000 sentences", embedding),
}
