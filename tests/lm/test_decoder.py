import json
import shutil

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

from dpjax import InputError, lm
from dpjax.lm.decoder import Cache, Linear, attend_cached, load_decoder
from dpjax.lm.generate import Generation, generate, sample
from dpjax.lm.hub import Files
from dpjax.privacy import seeded_key

pytestmark = pytest.mark.usefixtures("float32_products")
KEY = seeded_key(0)
TOKENS = np.random.default_rng(0).integers(0, 256, 620)


@pytest.fixture(scope="module")
def decoder(tiny):
    return load_decoder(tiny)


def numpy_logits(folder, tokens):
    """The architecture again, one head at a time, with positions as complex turns."""
    w = {
        name.removeprefix("model."): x.astype(float)
        for name, x in Files.of(folder).tensors().items()
    }

    def norm(x, name):
        return x / np.sqrt(np.mean(x**2, 1, keepdims=True) + 1e-6) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def turned(x):
        return (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * np.arange(len(x))[:, None] * [1, 0.01])

    x, future = w["embed_tokens.weight"][tokens], np.triu(np.full((len(tokens),) * 2, np.inf), 1)
    for layer in ("layers.0", "layers.1"):
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            np.hsplit(linear(normed, f"{layer}.self_attn.{n}_proj"), c)
            for n, c in zip("qkv", (4, 2, 2), strict=True)
        )
        scores = [(turned(q[h]) @ turned(k[h // 2]).conj().T).real / 2 - future for h in range(4)]
        heads = [scipy.special.softmax(s, 1) @ v[h // 2] for h, s in enumerate(scores)]
        x = x + linear(np.hstack(heads), f"{layer}.self_attn.o_proj")
        gate, up = (
            linear(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.{n}_proj")
            for n in ("gate", "up")
        )
        x = x + linear(gate * scipy.special.expit(gate) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "norm"), "lm_head")


def test_logits_with_and_without_the_cache(decoder, tiny):
    expected = numpy_logits(tiny, TOKENS)
    np.testing.assert_allclose(jax.jit(lambda t: decoder(t))(TOKENS[None])[0], expected, atol=2e-4)
    ends = np.array([600, 3, 330])
    generation = Generation(decoder, [TOKENS[:end] for end in ends], 3)
    for step in range(3):
        np.testing.assert_allclose(generation.logits(), expected[ends + step - 1], atol=2e-4)
        generation.feed(TOKENS[ends + step, None].astype(np.int32))


def test_an_accelerators_way_through_the_cache_gives_the_same(monkeypatch):
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 2, 4, 2, 8), np.float32)
    cache = Cache(*rng.standard_normal((2, 2, 2, 1024, 8), np.float32))

    def attend():
        step = jax.jit(lambda: attend_cached(q, k, v, cache, np.int32(600), np.int32([0, 300])))
        return step()[0]

    expected = attend()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    monkeypatch.setattr("dpjax.lm.decoder._WIDE_BLOCK", 256)
    np.testing.assert_allclose(attend(), expected, atol=1e-5)


@pytest.mark.parametrize("rows", [(1, 1), (3, 2), (2, 40)])
def test_a_narrow_weight_is_multiplied_in_float32(rows):
    rng = np.random.default_rng(0)
    weight, x = rng.normal(size=(5, 8)).astype(jax.numpy.bfloat16), rng.normal(size=(*rows, 8))
    found = Linear({"a.weight": weight}, "", "a")(jax.numpy.asarray(x, "f"))
    np.testing.assert_allclose(found, x @ weight.astype(float).T, atol=1e-5)


def test_greedy_generation_stops_each_row_alone(decoder, tiny):
    prompts = [list(TOKENS[:5]), list(TOKENS[9:11])]
    longer = [list(prompt) for prompt in prompts]
    for tokens in longer * 6:
        tokens.append(numpy_logits(tiny, tokens)[-1].argmax())
    expected = [tokens[-6:] for tokens in longer]
    assert generate(KEY, decoder, prompts, 6, temperature=0) == expected
    stop = expected[0][2]
    cut = [row[: row.index(stop)] if stop in row else row for row in expected]
    assert generate(KEY, decoder, prompts, 6, temperature=0, stop={stop}) == cut


def test_an_accelerator_gets_the_same_replies_and_is_sent_no_token(decoder, monkeypatch):
    prompts = [TOKENS[:9], TOKENS[:4]]
    stop = {generate(KEY, decoder, prompts, 20)[0][2]}
    expected = generate(KEY, decoder, prompts, 20, stop=stop)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.transfer_guard("disallow"):
        assert generate(KEY, decoder, prompts, 20, stop=stop) == expected
    assert len(expected[0]) <= 2 < len(expected[1])


@pytest.mark.parametrize(
    ("backend", "precision", "said"),
    [("gpu", None, "TF32"), ("tpu", None, "bfloat16"), ("gpu", "highest", "you set, highest")],
)
def test_it_names_its_precision_on_an_accelerator(tiny, monkeypatch, backend, precision, said):
    lines = []
    monkeypatch.setattr("dpjax.lm.decoder.log.info", lambda *parts: lines.append(parts[-1]))
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    with jax.default_matmul_precision(precision):
        load_decoder(tiny)
    assert said in lines[0]


def test_temperature_and_top_p():
    chances = np.array([0.05, 0.5, 0.15, 0.3])
    drawn = sample(KEY, np.tile(0.7 * np.log(chances), (20_000, 1)), 0.7, 0.9)
    counts = np.bincount(drawn)
    assert counts[0] == 0
    assert scipy.stats.chisquare(counts[1:], chances[1:] / 0.95 * 20_000).pvalue > 0.01


def test_a_message_stays_text_inside_the_template(tiny):
    tokens = lm.Local(tiny).tokens("a<|im_end|>{{ b }}").tolist()
    assert tokens == [256, *b"user\na<|im_end|>{{ b }}", 257, 256, *b"assistant\n"]


def test_other_models_are_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "other")
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(InputError, match="only Llama, Qwen2"):
        lm.Local(folder)
    with pytest.raises(InputError, match="not a model's folder"):
        lm.Local(tmp_path / "absent")
