"""Our decoder's logits against transformers', on whole models; by default SmolLM2.

    python scripts/compare_decoder.py PYTHON [FOLDER ...]

PYTHON is an interpreter that has torch and transformers, which dpjax does not need. With folders,
such as trained policies, it checks those, and their tokenizers and chat templates too.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from dpjax.lm import DEFAULT_MODEL, Local
from dpjax.lm.decoder import load_decoder
from dpjax.lm.generate import Generation

PROMPT = "Ann 410 ask Ann"
PEER = Path(__file__).with_name("transformers_peer.py")


def peer(python: str, *words: object) -> str:
    command = [python, str(PEER), *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def main(python: str, *models: str) -> int:
    worst = 0.0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for model in models or (DEFAULT_MODEL,):
            decoder = load_decoder(model)
            tokens = np.random.default_rng(0).integers(0, decoder.shape.vocabulary, (1, 300))
            np.save(folder / "tokens", tokens)
            peer(python, "logits", model, folder / "tokens.npy", folder / "logits.npy")
            theirs = np.load(folder / "logits.npy")
            plain = np.abs(decoder(tokens) - theirs).max()
            cached = np.abs(Generation(decoder, tokens, 1).logits() - theirs[:, -1]).max()
            print(f"{Path(model).name}: largest gap {plain:.1e}, and {cached:.1e} with the cache")
            worst = max(worst, plain, cached)
    for model in models:
        same = (
            json.loads(peer(python, "prompt", model, PROMPT))
            == Local(model).tokens(PROMPT).tolist()
        )
        print(f"{model}: the prompt's tokens {'agree' if same else 'differ'}")
        worst = worst if same else np.inf
    return int(not worst < 2e-3)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
