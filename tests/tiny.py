"""Tiny models in folders, and a chat server on loopback that can misbehave."""

import contextlib
import http.server
import json
import string
import threading
import time

import numpy as np
import safetensors.numpy

SPECIAL = ["<|im_start|>", "<|im_end|>"]  # the first is left unmarked, as some models do
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(folder):
    """A Qwen2 of one token a byte, in two shards. Then come two special rows, and padding."""
    printing = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printing]
    vocab = {chr(b): b for b in printing} | {chr(256 + i): b for i, b in enumerate(others)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    added = [{"id": 256 + i, "content": t, "special": i > 0} | flags for i, t in enumerate(SPECIAL)]
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    sizes = {"vocab_size": 260, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}

    shapes = {"model.norm.weight": (16,), "lm_head.weight": (260, 16)}
    for layer in range(2):
        parts = {
            f"self_attn.{x}_proj.weight": (n, 16)
            for x, n in zip("qkvo", (16, 8, 8, 16), strict=True)
        }
        parts |= {f"self_attn.{x}_proj.bias": (n,) for x, n in zip("qkv", (16, 8, 8), strict=True)}
        parts |= {f"mlp.{x}_proj.weight": (24, 16) for x in ("gate", "up")}
        parts |= {"mlp.down_proj.weight": (16, 24)}
        parts |= {f"{x}_layernorm.weight": (16,) for x in ("input", "post_attention")}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    rng = np.random.default_rng(0)
    shards = {
        "first.safetensors": {"model.embed_tokens.weight": (260, 16)},
        "rest.safetensors": shapes,
    }
    for file, held in shards.items():
        weights = {name: np.float32(rng.normal(size=shape) / 2) for name, shape in held.items()}
        safetensors.numpy.save_file(weights, folder / file)
    contents = {
        "tokenizer.json": {"version": "1.0", "added_tokens": added, "model": model}
        | {"pre_tokenizer": level, "decoder": level},
        "tokenizer_config.json": {"chat_template": TEMPLATE},
        "config.json": {"model_type": "qwen2", "eos_token_id": 257} | sizes,
        "model.safetensors.index.json": {
            "weight_map": {name: file for file, held in shards.items() for name in held}
        },
    }
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def write_encoder(folder, kind="bert"):
    """A random encoder of width 16, which reads lower-cased ASCII at one token a character.

    It takes 128 tokens, has no sentence-transformers files, and names its weights as `kind` does.
    """
    special = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]
    letters = string.ascii_lowercase + string.digits
    pieces = [*special, *letters, *(f"##{x}" for x in letters), *string.punctuation]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": t, "special": True} | flags for i, t in enumerate(special)
        ],
        "normalizer": {"type": "BertNormalizer", "strip_accents": None}
        | dict.fromkeys(["clean_text", "handle_chinese_chars", "lowercase"], True),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {"type": "WordPiece", "vocab": {piece: i for i, piece in enumerate(pieces)}}
        | {"unk_token": "[UNK]", "continuing_subword_prefix": "##"}
        | {"max_input_chars_per_word": 1000},
    }

    positions = 128 if kind in ("bert", "distilbert") else 130
    config = {"model_type": kind, "vocab_size": len(pieces), "pad_token_id": 1}
    config |= {"max_position_embeddings": positions}
    shapes = {"word_embeddings": (len(pieces), 16), "position_embeddings": (positions, 16)}
    shapes = {f"embeddings.{name}": shape for name, shape in shapes.items()}
    attention = [f"attention.self.{x}" for x in ("query", "key", "value")]
    attention += ["attention.output.dense", "attention.output.LayerNorm"]
    stack, mlp = "encoder", ["intermediate.dense", "output.dense", "output.LayerNorm"]
    if kind == "distilbert":
        config |= {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 4}
        attention = [*(f"attention.{x}_lin" for x in ("q", "k", "v", "out")), "sa_layer_norm"]
        stack, mlp = "transformer", ["ffn.lin1", "ffn.lin2", "output_layer_norm"]
    else:
        config |= {"hidden_size": 16, "intermediate_size": 24, "layer_norm_eps": 1e-3}
        config |= {"num_hidden_layers": 2, "num_attention_heads": 4}
    if kind == "mpnet":
        attention = [*(f"attention.attn.{x}" for x in "qkvo"), "attention.LayerNorm"]
        shapes["encoder.relative_attention_bias"] = (32, 4)
    elif kind != "distilbert":
        shapes["embeddings.token_type_embeddings"] = (2, 16)
    biased = {"embeddings.LayerNorm": (16,)}
    sizes = [*[(16, 16)] * 4, (16,), (24, 16), (16, 24), (16,)]
    for layer in range(2):
        for name, shape in zip(attention + mlp, sizes, strict=True):
            biased[f"{stack}.layer.{layer}.{name}"] = shape
    rng = np.random.default_rng(0)
    weights = {  # a norm's scale is near 1, so that texts stay apart
        f"{name}.weight": rng.normal(len(shape) == 1, 0.3, shape)
        for name, shape in (shapes | biased).items()
    }
    weights |= {f"{name}.bias": rng.normal(0, 0.1, shape[0]) for name, shape in biased.items()}

    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: np.float32(array) for name, array in weights.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@contextlib.contextmanager
def chat_server():
    """`script` lists what the next requests get: a status, seconds to stall, bytes or a reply."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.requests.append(self.raw_requestline + self.headers.as_bytes() + body)
            server.prompts.append(json.loads(body)["messages"][0]["content"])
            action = server.script.pop(0) if server.script else server.reply(server.prompts[-1])
            status, content = 200, action
            if isinstance(action, float):
                return time.sleep(action)
            if isinstance(action, tuple):
                status, content = action[0], json.dumps({"error": {"message": action[1]}}).encode()
            elif isinstance(action, int):
                said = f"over the context size, with {self.headers['Authorization']}"
                status, content = action, json.dumps({"error": {"message": said}}).encode()
            elif not isinstance(action, bytes):
                content = json.dumps({"choices": [{"message": {"content": action}}]}).encode()
            self.send_response(status)
            for header in {"Content-Type": "application/json", "Retry-After-Ms": "1"}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        def do_GET(self):
            self.send_response(200 if server.models else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"data": server.models}).encode())

        def log_message(self, *words):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.prompts, server.script, server.models = [], [], [], []
        server.reply = lambda prompt: f"reply {len(prompt)}"
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
