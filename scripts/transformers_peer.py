"""The transformers side of a comparison. It runs in a Python that has torch and transformers.

python transformers_peer.py logits MODEL TOKENS.npy OUT.npy
python transformers_peer.py prompt MODEL TEXT
python transformers_peer.py reading|writing|drafts|embedding MODEL < JOB.json

The last four print their least seconds in float32 or bfloat16, on a GPU if there is one.
"""

import functools
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
tensor = functools.partial(torch.tensor, device=DEVICE)


def in_each_precision(model: str, kind: Any = transformers.AutoModelForCausalLM) -> Iterator[Any]:
    for dtype in (torch.float32, torch.bfloat16):
        yield kind.from_pretrained(model, dtype=dtype).to(DEVICE).eval()


def seconds(work: Callable[..., object], *arguments: object) -> float:
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work(*arguments)
    wait()
    return time.perf_counter() - start


def logits(model: str, tokens: str, out: str) -> None:
    np.save(
        out, next(in_each_precision(model))(tensor(np.load(tokens)).long()).logits.cpu().numpy()
    )


def prompt(model: str, text: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    messages = [{"role": "user", "content": text}]
    print(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])


def _read(decoder: Any, tokens: list[int]) -> Any:
    return decoder(tensor([tokens]), use_cache=True, logits_to_keep=1)


def reading(model: str) -> None:
    tokens = json.load(sys.stdin)
    print(min(seconds(_read, each, tokens) for each in in_each_precision(model) for _ in range(4)))


def writing(model: str) -> None:
    job = json.load(sys.stdin)

    def write(decoder: Any, output: Any) -> None:
        for _ in range(job["new"]):
            token = output.logits[:, -1:].argmax(-1)
            output = decoder(token, past_key_values=output.past_key_values)

    decoders = (each for each in in_each_precision(model) for _ in range(2))
    print(min(seconds(write, each, _read(each, job["prompt"])) for each in decoders))


def drafts(model: str) -> None:
    """Continue prompts after each opening. They are sorted by length, and each is read once."""
    job, times = json.load(sys.stdin), []
    prompts, stop = sorted(job["prompts"], key=len), tensor(job["stop"])

    def continue_all(decoder: Any, size: int) -> None:
        for first in range(0, len(prompts), size):
            _continue(decoder, prompts[first : first + size], job["openings"], stop)

    tried = [(32,), (16, 32, 64, 128)] if DEVICE == "cpu" else [(256,), (128, 256)]
    for decoder, sizes in zip(in_each_precision(model), tried, strict=True):
        _continue(decoder, prompts[:16], job["openings"][:1], stop)
        times += [seconds(continue_all, decoder, size) for size in sizes]
    print(min(times))


def _continue(decoder: Any, prompts: list[list[int]], openings: list[list[int]], stop: Any) -> None:
    width = len(prompts[-1])
    tokens = tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    seen = tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    cache = decoder(tokens, attention_mask=seen, logits_to_keep=1).past_key_values
    for opening in openings:
        fed, mask, done = tensor([opening] * len(prompts)), seen, tensor([False] * len(prompts))
        while not done.all() and mask.shape[1] < width + len(opening) + 31:
            mask = torch.cat([mask, torch.ones_like(fed)], 1)
            output = decoder(fed, attention_mask=mask, past_key_values=cache, logits_to_keep=1)
            fed = output.logits.argmax(-1)
            done |= torch.isin(fed[:, 0], stop)
        cache.crop(width - mask.shape[1])


def embedding(model: str) -> None:
    """Embed texts in batches. Sorting them by tokens leaves the least padding."""
    texts, tokenizer = json.load(sys.stdin), transformers.AutoTokenizer.from_pretrained(model)

    def embed(encoder: Any, size: int) -> None:
        rows = sorted(tokenizer(texts, truncation=True, max_length=256).input_ids, key=len)
        for i in range(0, len(rows), size):
            batch = tokenizer.pad({"input_ids": rows[i : i + size]}, return_tensors="pt").to(DEVICE)
            states = encoder(**batch).last_hidden_state
            torch.nn.functional.normalize((states * batch["attention_mask"][..., None]).sum(1))

    encoders = in_each_precision(model, transformers.AutoModel)
    sizes = (128, 32, 128) if DEVICE == "cpu" else (128, 512, 2048) * 2
    print(min(seconds(embed, each, size) for each in encoders for size in sizes))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    tasks: dict[str, Callable[..., None]] = {
        task.__name__: task for task in (logits, prompt, reading, writing, drafts, embedding)
    }
    with torch.no_grad():
        tasks[sys.argv[1]](*sys.argv[2:])
