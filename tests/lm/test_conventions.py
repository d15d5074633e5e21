"""Models load as transformers loads them."""

import datetime
import json
import re
import shutil
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest

from dpjax import lm, text
from dpjax.lm import generate
from dpjax.lm.decoder import empty_caches, load_decoder
from dpjax.lm.hub import documents_of
from dpjax.lm.shapes import read_shape


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def test_a_cached_sharded_model_needs_no_hub(tiny, monkeypatch):
    def cached(name, file):
        return str(tiny / file) if (tiny / file).exists() else None

    def offline(*_):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    assert lm.Local("lab/model").decoder.shape.layers == 2
    assert "tokenizer.json" in documents_of("lab/model", {})


def test_the_templates_own_file_comes_first_and_has_transformers_names(folder):
    (folder / "chat_template.jinja").write_text(
        "{{ strftime_now('%Y') }}{% if tools is not none %}tools{% endif %}"
        "{% generation %}:{% endgeneration %}{{ messages[0].content }}"
    )
    assert (
        bytes(lm.Local(folder).tokens("hi").tolist()).decode() == f"{datetime.date.today().year}:hi"
    )


def test_a_thought_does_not_stop_a_reply_and_is_left_out(folder, monkeypatch):
    def with_marks(spec):
        marks = enumerate(["<think>", "</think>"], 258)
        spec["added_tokens"] += [
            spec["added_tokens"][0] | {"id": i, "content": m} for i, m in marks
        ]
        return spec

    edit(folder / "tokenizer.json", with_marks)
    monkeypatch.setattr(generate, "generate", lambda *_, **__: [[258, *b"hm", 259, *b"Ann"]])
    model = lm.Local(folder)
    assert (model.stop, model.reply("Who?", 9)) == ({256, 257}, "Ann")


@pytest.mark.parametrize(
    ("ending", "thinking", "not_thinking"),
    [
        ("{% if enable_thinking is false %}!{% endif %}", "hi", "hi!"),
        ("<think>", "hi<think>", "hi<think>\n</think>\n\n"),
    ],
)
def test_thinking_can_be_turned_off(folder, ending, thinking, not_thinking):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}" + ending)
    prompts = [lm.Local(folder, thinking=on).tokens("hi").tolist() for on in (True, False)]
    assert [bytes(tokens).decode() for tokens in prompts] == [thinking, not_thinking]


def test_a_thought_that_the_template_opened_is_no_memory(folder, monkeypatch):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<think>")
    monkeypatch.setattr(generate, "generate", lambda *_, **__: [list(b"Let me")])
    with pytest.raises(lm.ModelError, match="still thinking"):
        text.ModelReader(lm.Local(folder), memory_tokens=6).update("Who?", "", "Ann")


def test_a_greedy_reply_takes_the_likeliest_tokens(tiny):
    model = lm.Local(tiny)
    tokens = model.tokens("hi").tolist()
    likeliest = int(generate.Generation(model.decoder, [tokens], 1).logits().argmax())
    assert model.reply("hi", 1, greedy=True) == model.tokenizer.decode([likeliest])
    assert model.may_fit("hi", model.window - len(tokens))
    assert not model.may_fit("hi", model.window - len(tokens) + 1)


def test_a_head_that_differs_is_kept(folder, tiny):
    edit(folder / "config.json", lambda config: config | {"tie_word_embeddings": True})
    heads = [load_decoder(each).weights()["lm_head.weight"] for each in (folder, tiny)]
    np.testing.assert_array_equal(*heads)


def test_rope_scaling_wins(tiny):
    config = json.loads((tiny / "config.json").read_text())
    config |= {
        "rope_scaling": {"type": "linear", "factor": 4},
        "rope_parameters": {"rope_type": "default"},
    }
    assert read_shape(config, "").frequencies[0] == 0.25


def test_restoring_gives_back_carriage_returns_and_form_feeds(tiny):
    vocabulary, document = text.load_vocabulary(tiny), "one\r\ntwo\fthree"
    for noisy in (document, document.replace("w", "x")):
        release = text.Release(vocabulary.encode(noisy), vocabulary, "none", None)
        assert text.restore(release.text, release, document) == document


def test_the_7b_run_fits_a_card_of_80_gb():
    """From Qwen2.5-7B's published sizes, with weights in bfloat16 and all else in float32."""
    manual = "".join(
        p.read_text("utf-8") for p in (Path(__file__).parents[2] / "docs").glob("*.md")
    )
    (command,) = re.findall(r"model=Qwen/Qwen2.5-7B-Instruct(?:.*\\\n)*.*", manual)
    run = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)\b", command)}
    sizes = {"vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944}
    sizes |= {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
    shape = read_shape(sizes | {"model_type": "qwen2", "max_position_embeddings": 32768}, "")
    length, weights = 8192, 2 * 7.62e9
    assert 1.1 * (run["chunk"] + run["memory_tokens"]) + 300 + run["memory_tokens"] <= length
    caches = jax.eval_shape(lambda: empty_caches(shape, run["rollout_batch"], length))
    cache = sum(4 * leaf.size for leaf in jax.tree.leaves(caches))
    # Adapters: the weights, the reference, two moments, the gradient and its zeros.
    adapters = 6 * 4 * shape.layers * run["rank"] * (6 * shape.width + 3 * shape.hidden + 1024)
    # An update holds a stacked copy of the layers, their inputs, and one layer's scores thrice.
    scores, inputs = 3 * shape.heads * length**2, shape.layers * length * shape.width
    layer, logits = 6 * length * shape.hidden, 3 * run["memory_tokens"] * shape.vocabulary
    update = weights + 4 * run["micro_batch"] * (scores + inputs + layer + logits)
    assert cache == 14 * 2**30
    assert weights + adapters + max(cache, update) < 0.85 * 80e9
