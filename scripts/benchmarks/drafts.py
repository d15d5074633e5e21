"""Drafting records' answers against transformers, at its best batch size and precision."""

import json
import subprocess
from pathlib import Path

import numpy as np

from benchmarks import text
from benchmarks.measure import Baseline, Case, Work
from dpjax import generation, lm

PEER = Path(__file__).parents[1] / "transformers_peer.py"
OPENINGS = ["The diagnosis is", "The treatment is"]
WORDS = ["I", "have", "had", "a", "cough", "and", "sore", "feet", "since", "last", "week"]
SYLLABLES = ["flib", "ber", "snur", "fle", "zon", "ki", "tis", "glo", "op", "nax"]


def drafting(N: int) -> Work:
    """Records of about 70 tokens, with two invented names to copy."""
    rng, reader = np.random.default_rng(0), generation.Reader(cache=False)

    def name() -> str:
        words = ("".join(rng.choice(SYLLABLES, 3)) for _ in range(rng.integers(1, 3)))
        return " ".join(words).title()

    stories = (" ".join(rng.choice(WORDS, int(n))) for n in rng.lognormal(np.log(45), 0.4, N))
    records = [f"{x}. {OPENINGS[0]} {name()}. {OPENINGS[1]} {name()}." for x in stories]

    def transformers() -> float:
        job = {
            "prompts": [reader._prompt(record).tolist() for record in records],
            "openings": list(map(reader.encode_opening, OPENINGS)),
            "stop": reader._endings.tolist(),
        }
        command = [str(text.PEER), str(PEER), "drafts", lm.DEFAULT_MODEL]
        return float(subprocess.check_output(command, input=json.dumps(job), text=True))

    return Work(
        lambda: reader.drafts(records, OPENINGS),
        [Baseline("transformers", transformers, 2)] if text.PEER else [],
        warm_up=lambda: reader.drafts(records[:1], OPENINGS),
    )


CASES = {"drafts": Case("SmolLM2, drafting two fields from {} records", 256, drafting)}
