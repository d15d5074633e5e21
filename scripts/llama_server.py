"""Serve a Llama-layout model with llama.cpp, on loopback.

    python scripts/llama_server.py [MODEL] [PORT]

It needs llama-server on the PATH, or else micromamba, which installs conda-forge's into the cache.
"""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from dpjax.io.cache import cache_folder
from dpjax.lm import DEFAULT_MODEL
from dpjax.lm.hub import Files


def program(name: str) -> Path | None:
    """Return the path of one of llama.cpp's programs, or None if it cannot be had."""
    if found := shutil.which(name):
        return Path(found)
    prefix = cache_folder() / "llama.cpp"
    if not (prefix / "bin" / name).exists() and shutil.which("micromamba"):
        create = ["micromamba", "create", "-y", "-q", "-p", str(prefix), "-c", "conda-forge"]
        subprocess.run([*create, "llama.cpp=*=cpu*"], check=True)
    return prefix / "bin" / name if (prefix / "bin" / name).exists() else None


def converted(model: str = DEFAULT_MODEL) -> Path:
    """Return the model as a GGUF file of float16. It must have SmolLM2's kind of tokenizer."""
    path, files = cache_folder() / f"{model.replace('/', '--')}.gguf", Files.of(model)
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    config, draft = files.json("config.json"), path.with_suffix(".draft")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(draft, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _add_tokenizer(writer, files, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in files.tensors().items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp turns neighbours, and not halves
            weight = (
                weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
            )
        dtype = np.float32 if weight.ndim == 1 else np.float16
        writer.add_tensor(
            str(names.get_name(name, [".weight"])), weight.astype(np.float32).astype(dtype)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return draft.replace(path)


def quantised(model: str) -> Path:
    """Return the model as a GGUF file of 8 bits a weight, which runs faster on a CPU."""
    whole = converted(model)
    path, draft = whole.with_suffix(".q8_0.gguf"), whole.with_suffix(".draft")
    if not path.exists():
        command = [str(program("llama-quantize")), whole, draft, "Q8_0"]
        subprocess.run(command, check=True, capture_output=True)
        draft.replace(path)
    return path


@contextlib.contextmanager
def serving(
    model: str = DEFAULT_MODEL, port: int = 0, context: int = 8192, threads: int = -1
) -> Iterator[str]:
    """Run the server, and yield its API's address. With -1 threads, it chooses how many."""
    if (server := program("llama-server")) is None:
        raise FileNotFoundError("neither llama-server nor micromamba is on the PATH")
    with socket.create_server(("127.0.0.1", port)) as probe:
        port = probe.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "--log-disable"]
    options += ["--ctx-size", str(context), "--threads", str(threads)]
    with subprocess.Popen([server, "--model", quantised(model), *options]) as process:
        try:
            while not _is_ready(port):
                if process.poll() is not None:
                    raise OSError(f"llama-server stopped with status {process.returncode}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


def _add_tokenizer(writer: gguf.GGUFWriter, files: Files, config: dict[str, int]) -> None:
    tokenizer = files.json("tokenizer.json")
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    vocabulary, kinds = tokenizer["model"]["vocab"], (gguf.TokenType.NORMAL, gguf.TokenType.CONTROL)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([kinds[i in special] for i in range(len(vocabulary))])
    writer.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(files.json("tokenizer_config.json")["chat_template"])


def _is_ready(port: int) -> bool:
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=2) as response:
            return bool(json.load(response)["status"] == "ok")
    except OSError:
        return False


def main(model: str = DEFAULT_MODEL, port: str = "8080") -> None:
    with serving(model, int(port)) as url, contextlib.suppress(KeyboardInterrupt):
        print(f"Serving {model} at {url}; Ctrl-C stops it.", flush=True)
        while True:
            time.sleep(3600)


if __name__ == "__main__":
    main(*sys.argv[1:])
