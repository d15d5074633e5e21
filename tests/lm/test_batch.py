"""Many prompts side by side: the right numbers, and none that depends on a neighbour."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx
from tiny_decoders import PLACES, TOKENS, write_decoder

from dpjax import InputError, lm
from dpjax.lm import lanes as lanes_module
from dpjax.lm.batch import Together, complete, score
from dpjax.lm.decoder import Decoder, load_decoder
from dpjax.lm.lanes import Lanes, lanes_within

LENGTH = 120
RNG = np.random.default_rng(0)
# Few distinct tokens, so that guesses are often made, and are sometimes right.
PROMPTS = [RNG.integers(1, 9, size) for size in [1, 2, 7, 8, 9, 100, *RNG.integers(1, 70, 70)]]
OPENINGS = [[3, 4], [], [5] * 9]


@pytest.fixture(scope="module")
def decoder(tiny):
    return load_decoder(tiny)


@pytest.fixture(scope="module")
def plain(decoder):
    """The logits at every position, with no cache and no batch."""
    whole = jax.jit(lambda tokens: decoder(tokens))
    return lambda tokens: np.asarray(whole(np.resize(tokens, (1, LENGTH))))[0, : len(tokens)]


def in_bfloat16(decoder):
    weights = {name: x.astype(jnp.bfloat16) for name, x in decoder.weights().items()}
    return Decoder(decoder.shape, weights, tied=False)


def logits_seen(lanes, prompts, openings=OPENINGS):
    """Every logit that each prompt's continuations were chosen from."""
    seen = [[] for _ in prompts]

    def choose(i, logits):
        seen[i].append(logits.tobytes())
        return int(logits[1:9].argmax()) + 1

    list(complete(lanes, prompts, openings, 6, lambda reply: reply[-1] == 2, choose))
    return seen


@pytest.mark.usefixtures("float32_products")
def test_scores_are_those_of_the_plain_decoder(decoder, plain):
    replies = [RNG.integers(0, 256, i % 12) for i in range(len(PROMPTS))]
    found = score(Lanes(decoder, LENGTH), PROMPTS, replies)
    for prompt, reply, scores in zip(PROMPTS, replies, found, strict=True):
        expected = scipy.special.log_softmax(plain(np.r_[prompt, reply])[len(prompt) - 1 : -1], -1)
        np.testing.assert_allclose(scores, expected[range(len(reply)), reply], atol=2e-4)


@pytest.mark.usefixtures("float32_products")
def test_guessing_ahead_changes_no_continuation(decoder, plain):
    def choose(_, logits):
        return int(logits[1:9].argmax()) + 1

    lanes = Lanes(decoder, LENGTH)
    found = dict(complete(lanes, PROMPTS, OPENINGS, 6, lambda reply: reply[-1] == 2, choose))
    for i, prompt in enumerate(PROMPTS):
        for opening, reply in zip(OPENINGS, found[i], strict=True):
            logits = plain([*prompt, *opening, *reply])[-len(reply) - 1 : -1]
            assert reply == [choose(i, each) for each in logits]
            assert 2 not in reply[:-1]
            assert reply[-1] == 2 or len(reply) == 6


@pytest.mark.parametrize("convert", [nnx.clone, in_bfloat16])
def test_no_bit_of_a_prompts_logits_depends_on_the_other_prompts(decoder, convert):
    lanes = Lanes(convert(decoder), LENGTH)
    together = logits_seen(lanes, PROMPTS)
    assert lanes.size < len(PROMPTS) - 1  # so the twin takes some, and none of the lone prompt
    assert logits_seen(lanes, PROMPTS[:5] + PROMPTS[6:]) == together[:5] + together[6:]
    assert logits_seen(lanes, PROMPTS[::-1]) == together[::-1]
    assert logits_seen(lanes, PROMPTS[20:21]) == together[20:21]
    for alone, last in zip(logits_seen(lanes, PROMPTS, OPENINGS[2:]), together, strict=True):
        assert alone == last[-len(alone) :]


def test_bfloat16_scores_are_close_to_those_in_float32(decoder):
    narrow, replies = in_bfloat16(decoder), [[3, 200, 7]] * len(PROMPTS)
    wide = {name: x.astype(np.float32) for name, x in narrow.weights().items()}
    expected = score(Lanes(Decoder(decoder.shape, wide, tied=False), LENGTH), PROMPTS, replies)
    errors = np.subtract(score(Lanes(narrow, LENGTH), PROMPTS, replies), expected)
    assert 0 < np.abs(errors).max() < 0.1 * np.std(expected)


def test_a_second_set_of_lanes_is_made_only_where_it_fits(decoder):
    for memory in (2.001, 2.003, 2.01):
        lanes = Lanes(decoder, LENGTH, memory)
        assert lanes.size * (2 if lanes.twin else 1) <= lanes_within(decoder, LENGTH, memory)
    assert lanes.twin


def test_a_prompt_that_gives_nan_spoils_no_later_one_in_its_lane(decoder):
    weights = dict(decoder.weights())
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"].copy()
    weights["model.embed_tokens.weight"][200] = np.nan
    lanes = Lanes(Decoder(decoder.shape, weights, tied=False), LENGTH)
    before = score(lanes, PROMPTS[:4], [[1]] * 4)
    assert np.isnan(score(lanes, [[200] * 100] * 4, [[1]] * 4)).all()
    assert np.array_equal(score(lanes, PROMPTS[:4], [[1]] * 4), before)


@pytest.mark.usefixtures("float32_products")
def test_prompts_step_together_and_each_as_if_alone(decoder, plain):
    many, one = (Together(decoder, prompts, LENGTH) for prompts in (PROMPTS, PROMPTS[40:41]))
    for more in ([], [7], [7, 30]):
        expected = [plain([*prompt, *more])[-1] for prompt in PROMPTS]
        np.testing.assert_allclose(many.logits, expected, atol=2e-4)
        assert np.array_equal(many.logits[40], one.logits[0])
        for together in (many, one):
            together.feed(30 if more else 7)
    assert Together(decoder, [], LENGTH).logits.shape == (0, 260)


@pytest.mark.usefixtures("float32_products")
def test_sliding_windows_give_the_logits_of_transformers(tmp_path):
    reference = np.load(Path(__file__).with_name("decoder_reference.npz"))["gemma3"]
    decoder, prompts = (
        load_decoder(write_decoder(tmp_path, "gemma3")),
        [TOKENS[: i + 1] for i in PLACES],
    )
    np.testing.assert_allclose(Together(decoder, prompts, len(TOKENS)).logits, reference, atol=2e-4)


def test_a_machine_that_rounds_one_lane_differently_is_refused(decoder, monkeypatch):
    exact = lanes_module._logits

    def uneven(*arguments):
        logits = np.array(exact(*arguments))
        logits[-1] = np.nextafter(logits[-1], np.inf)
        return logits

    monkeypatch.setattr(lanes_module, "_logits", uneven)
    monkeypatch.setattr(lanes_module, "_checked", set())
    with pytest.raises(InputError, match="rounds the rows of a batch differently"):
        Lanes(decoder, LENGTH)


def test_prompts_run_on_the_device_whose_lanes_were_checked(decoder, monkeypatch):
    """Other threads feed the lanes, and JAX's settings belong to a thread."""
    extend, places = lanes_module._extend, []

    def watched(*arguments):
        x, cache = extend(*arguments)
        places.append((x.device, jax.enable_x64.value))
        return x, cache

    Lanes(decoder, LENGTH)  # a check on the usual device says nothing of another
    monkeypatch.setattr(lanes_module, "_extend", watched)
    with jax.default_device(other := jax.devices("cpu")[-1]), jax.enable_x64(True):
        lanes = Lanes(decoder, LENGTH)
        checked = len(places)
        score(lanes, PROMPTS[:1], [[1]])
    assert 0 < checked < len(places)
    assert set(places) == {(other, True)}


def test_limits_are_refused_by_name(decoder):
    assert lanes_within(decoder, LENGTH, 2.001) < lanes_within(decoder, LENGTH, 2.002)
    with pytest.raises(InputError, match=r"needs memory=2\.1 or more"):
        Lanes(decoder, LENGTH, memory=0.5)
    with pytest.raises(InputError, match=f"only {lanes_within(decoder, LENGTH, 2.001)} prompts"):
        Together(decoder, PROMPTS, LENGTH, memory=2.001)
    with pytest.raises(InputError, match="limited to 120 tokens"):
        score(Lanes(decoder, LENGTH), [[1] * 100], [[1] * 21])


def test_a_model_answers_and_scores_many_texts_as_it_would_one(tiny, plain):
    model, prompts, answers = lm.Local(tiny), ["a", "What is it?"], ["yes", ""]
    assert model.replies(prompts, 6) == [model.reply(each, 6, greedy=True) for each in prompts]
    tokens = np.r_[model.tokens("a"), list(b"yes")]
    expected = scipy.special.log_softmax(plain(tokens)[-4:-1], -1)[range(3), tokens[-3:]].sum()
    np.testing.assert_allclose(model.log_probs(prompts, answers), [expected, 0], atol=1e-3)
    with pytest.raises(InputError, match="prompts must be a list"):
        model.replies("one text", 6)
