"""A tiny random checkpoint of each kind of decoder, with its config as publishers write it."""

import json

import numpy as np
import safetensors.numpy

TOKENS = np.random.default_rng(0).integers(0, 40, 310)
PLACES = np.array([2, 3, 4, 40, 41, 42, 299, 300, 301])  # whose logits are recorded

_SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_SIZES |= {"max_position_embeddings": 512}
_GEMMA = _SIZES | {"model_type": "gemma3_text", "query_pre_attn_scalar": 5, "sliding_window": 7}
_STRETCHED = {"rope_type": "linear", "factor": 8.0}
_LLAMA_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
CONFIGS = {
    "llama": _SIZES | {"model_type": "llama", "rope_parameters": _LLAMA_ROPE},
    "qwen3": _SIZES | {"model_type": "qwen3", "rope_theta": 500.0, "tie_word_embeddings": True},
    "gemma3": _GEMMA
    | {
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_parameters": {
            "full_attention": _STRETCHED | {"rope_theta": 900.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
    "gemma3 with images": {
        "model_type": "gemma3",
        "text_config": _GEMMA | {"sliding_window_pattern": 2, "rope_scaling": _STRETCHED},
        "vision_config": _VISION,
        "mm_tokens_per_image": 4,
    },
}


def write_decoder(folder, kind):
    norms = {"input_layernorm": 16, "post_attention_layernorm": 16}
    if kind != "llama":
        norms |= {"self_attn.q_norm": 8, "self_attn.k_norm": 8}
    if kind.startswith("gemma"):
        norms |= {"pre_feedforward_layernorm": 16, "post_feedforward_layernorm": 16}
    parts = {f"self_attn.{x}_proj": (n, 16) for x, n in zip("qkv", (32, 16, 16), strict=True)}
    parts |= {"self_attn.o_proj": (16, 32), "mlp.down_proj": (16, 24)}
    parts |= {"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16)} | norms
    shapes = {f"model.layers.{i}.{name}": size for i in range(3) for name, size in parts.items()}
    shapes |= {"model.embed_tokens": (40, 16), "model.norm": 16}
    if kind == "llama":
        shapes["lm_head"] = (40, 16)
    if kind.endswith("images"):
        shapes = {f"language_model.{name}": size for name, size in shapes.items()}
        shapes["multi_modal_projector.mm_soft_emb_norm"] = 8
    rng = np.random.default_rng(0)
    weights = {f"{name}.weight": np.float32(rng.normal(0, 0.5, n)) for name, n in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIGS[kind]))
    return folder
