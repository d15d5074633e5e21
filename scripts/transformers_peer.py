"""The transformers side of a comparison. It runs in a Python that has torch and transformers.

python transformers_peer.py logits MODEL TOKENS.npy OUT.npy
python transformers_peer.py prompt MODEL TEXT
python transformers_peer.py speed MODEL PROMPT_TOKENS NEW_TOKENS
python transformers_peer.py drafts MODEL < JOB.json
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


def drafts(model: str) -> None:
    """The least seconds, over precisions and batch sizes, to continue prompts after each opening.

    Prompts are sorted by length, and each is read once for all the openings.
    """
    job, times = json.load(sys.stdin), []
    prompts, stop = sorted(job["prompts"], key=len), torch.tensor(job["stop"])
    for dtype, size in [*((torch.bfloat16, n) for n in (16, 32, 64, 128)), (torch.float32, 32)]:
        decoder = load(model).to(dtype)
        _continue(decoder, prompts[:size], job["openings"][:1], stop)
        start = time.perf_counter()
        for first in range(0, len(prompts), size):
            _continue(decoder, prompts[first : first + size], job["openings"], stop)
        times.append(time.perf_counter() - start)
        print(dtype, size, f"{times[-1]:.1f} s", file=sys.stderr)
    print(min(times))


def _continue(decoder: Any, prompts: list[list[int]], openings: list[list[int]], stop: Any) -> None:
    width = len(prompts[-1])
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    seen = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    cache = decoder(tokens, attention_mask=seen, logits_to_keep=1).past_key_values
    for opening in openings:
        fed, mask = torch.tensor([opening] * len(prompts)), seen
        done = torch.zeros(len(prompts), dtype=torch.bool)
        while not done.all() and mask.shape[1] < width + len(opening) + 31:
            mask = torch.cat([mask, torch.ones_like(fed)], 1)
            output = decoder(fed, attention_mask=mask, past_key_values=cache, logits_to_keep=1)
            fed = output.logits.argmax(-1)
            done |= torch.isin(fed[:, 0], stop)
        cache.crop(width - mask.shape[1])


if __name__ == "__main__":
    with torch.no_grad():
        jobs = {"logits": logits, "prompt": prompt, "speed": speed, "drafts": drafts}
        jobs[sys.argv[1]](*sys.argv[2:])
