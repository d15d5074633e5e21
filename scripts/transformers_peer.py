"""The transformers side of a comparison. It runs in a Python that has torch and transformers.

python transformers_peer.py logits MODEL TOKENS.npy OUT.npy
python transformers_peer.py prompt MODEL TEXT
python transformers_peer.py speed MODEL PROMPT_TOKENS NEW_TOKENS
"""

import json
import sys
import time
from typing import Any

import numpy as np
import torch
import transformers


def load(model: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


def logits(model: str, tokens: str, out: str) -> None:
    np.save(out, load(model)(torch.from_numpy(np.load(tokens)).long()).logits.numpy())


def prompt(model: str, text: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    messages = [{"role": "user", "content": text}]
    print(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])


def speed(model: str, prompt: str, new: str) -> None:
    """Tokens a second for the prompt and for greedy generation, on a second pass."""
    decoder, tokens = load(model), torch.arange(100, 100 + int(prompt))[None]
    for _ in range(2):
        start = time.perf_counter()
        output = decoder(tokens, use_cache=True, logits_to_keep=1)
        middle = time.perf_counter()
        for _ in range(int(new)):
            output = decoder(
                output.logits[:, -1:].argmax(-1), past_key_values=output.past_key_values
            )
        rates = [int(prompt) / (middle - start), int(new) / (time.perf_counter() - middle)]
    print(json.dumps(rates))


if __name__ == "__main__":
    with torch.no_grad():
        {"logits": logits, "prompt": prompt, "speed": speed}[sys.argv[1]](*sys.argv[2:])
