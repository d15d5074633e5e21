"""Each kind of decoder against transformers, whose logits record_decoder.py keeps."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special
from tiny_decoders import CONFIGS, PLACES, TOKENS, write_decoder

from dpjax import InputError
from dpjax.lm.decoder import Decoder, load_decoder, reply_log_probs
from dpjax.lm.generate import Generation

pytestmark = pytest.mark.usefixtures("float32_products")
REFERENCE = np.load(Path(__file__).with_name("decoder_reference.npz"))


@pytest.mark.parametrize("kind", CONFIGS)
def test_logits_are_those_of_transformers(kind, tmp_path):
    decoder = load_decoder(write_decoder(tmp_path, kind))
    found = jax.jit(lambda tokens: decoder(tokens))(TOKENS[None])[0, PLACES]
    np.testing.assert_allclose(found, REFERENCE[kind], atol=2e-4)


@pytest.mark.parametrize("kind", ["qwen3", "gemma3"])
def test_the_cache_gives_them_too(kind, tmp_path):
    decoder, ends = load_decoder(write_decoder(tmp_path, kind)), PLACES[::3] + 1
    generation = Generation(decoder, [TOKENS[:end] for end in ends], 3)
    for step in range(3):
        np.testing.assert_allclose(generation.logits(), REFERENCE[kind][step::3], atol=2e-4)
        generation.feed(TOKENS[ends + step, None].astype(np.int32))


def test_gemma_is_written_back_whole_and_scores_replies_layer_by_layer(tmp_path):
    loaded = load_decoder(write_decoder(tmp_path, "gemma3"))
    decoder = Decoder(loaded.shape, loaded.weights(), tied=True)
    prompt, reply = TOKENS[None, :41], TOKENS[None, 41:44]
    found = jax.jit(lambda: reply_log_probs(decoder, prompt, np.array([41]), reply, remat=True))()
    expected = scipy.special.log_softmax(REFERENCE["gemma3"][3:6], -1)[range(3), reply[0]]
    np.testing.assert_allclose(found[0], expected, atol=2e-4)


@pytest.mark.parametrize("key", ["final_logit_softcapping", "use_bidirectional_attention"])
def test_what_gemma_cannot_do_here_is_refused(key, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["gemma3"] | {key: 30}))
    with pytest.raises(InputError, match=key):
        load_decoder(tmp_path)
