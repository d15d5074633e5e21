"""Servers as they really behave."""

import json

import pytest

from dpjax import lm, text
from dpjax.lm.hub import ModelError


def said(content, ending="stop", read=None, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": ending}
    return json.dumps({"choices": [choice], "usage": {"prompt_tokens": read}}).encode()


@pytest.fixture
def chat(server):
    return lm.Server(server.url, "m")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (said("The answer is", "length"), "cut off at its limit of 256"),
        (said(None, "length"), "cut off"),
        (said(None, refusal="I cannot"), "refused to answer: I cannot"),
        (said("", "content_filter"), "content filter"),
    ],
)
def test_a_failed_reply_is_named_at_once(server, chat, reply, cause):
    server.script = [reply]
    with pytest.raises(ModelError, match=cause):
        text.ModelReader(chat).answer("Who?", "notes")
    assert len(server.requests) == 1


def test_a_memory_that_is_cut_off_is_kept_unless_it_is_all_thought(server, chat):
    server.script = [said("Ann went", "length"), said("<think>Let me", "length")]
    assert text.ModelReader(chat).update("Who?", "", "text") == "Ann went"
    with pytest.raises(ModelError, match="cut off"):
        text.ModelReader(chat).update("Who?", "", "text")


@pytest.mark.parametrize("reply", ["<think>\\boxed{Bo}?</think>\nAnn", "hm</think> Ann", "Ann"])
def test_thought_is_left_out(server, chat, reply):
    server.script = [reply]
    assert text.ModelReader(chat).answer("Who?", "notes") == "Ann"


def test_a_model_that_takes_only_its_default_temperature(server, chat):
    server.script = [(400, "Unsupported value: 'temperature'"), (400, "'top_p' is not supported")]
    chat.reply("a", 5), chat.reply("b", 5)
    bodies = [json.loads(request[request.index(b"{") :]) for request in server.requests]
    assert [len(body.keys() & {"temperature", "top_p"}) for body in bodies] == [2, 1, 0, 0]


@pytest.mark.parametrize(("limit", "cut"), [(4096, True), (3000, True), (10**6, False)])
def test_a_prompt_that_the_server_cuts(server, chat, limit, cut):
    server.reply = lambda prompt: said("fine", read=min(len(prompt.split()), limit))
    if cut:
        with pytest.raises(ModelError, match=f"read only {limit:,} tokens"):
            chat.reply("word " * 4200, 5)
    else:  # it is just as long as a usual limit
        assert chat.reply("word " * 4096, 5) == "fine"
