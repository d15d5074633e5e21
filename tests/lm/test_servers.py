"""Servers as they really behave."""

import json

import pytest

from dpjax import lm, text
from dpjax.lm.hub import ModelError
from dpjax.privacy import fresh_key


def said(content, ending="stop", read=None, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": ending}
    return json.dumps({"choices": [choice], "usage": {"prompt_tokens": read}}).encode()


def bodies(server):
    return [json.loads(request[request.index(b"{") :]) for request in server.requests]


@pytest.fixture
def chat(server):
    return lm.Server(server.url, "m")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (said("The answer is", "length"), "cut off at its limit of 256"),
        (said(None, "length"), "cut off"),
        (said(None, refusal="I cannot"), "refused to answer: I cannot"),
        (said([{"type": "refusal", "refusal": "No"}]), "refused to answer: No"),
        (said("", "content_filter"), "content filter"),
    ],
)
def test_a_failed_reply_is_named_at_once(server, chat, reply, cause):
    server.script = [reply]
    with pytest.raises(ModelError, match=cause):
        text.ModelReader(chat).answer("Who?", "notes")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "script",
    [
        [said("Ann went", "length"), said("Two")],  # asked, the model shows no thought
        [said("hm</think>Ann went", "length")],
        [said("Ann went", "length", reasoning_content="hm")],
    ],
)
def test_a_memory_that_is_cut_off_is_kept(server, chat, script):
    server.script = list(script)
    assert text.ModelReader(chat).update("Who?", "", "text") == "Ann went"
    assert len(server.requests) == len(script)


@pytest.mark.parametrize(
    "script",
    [
        [said("<think>Let me", "length")],
        [said(None, "length", reasoning="Let me")],
        [said([{"type": "thinking", "thinking": "Let me"}], "length")],
        # The server's template opened the thought, so only a whole reply shows it.
        [said("Let me", "length"), said("Easy.</think>Two")],
        [said("Let me", "length"), said("Two", reasoning_content="Easy.")],
        [said("Let me", "length"), said("Let me", "length")],
    ],
)
def test_a_thought_that_is_cut_off_is_never_the_memory(server, chat, script):
    server.script = list(script)
    with pytest.raises(ModelError, match=r"cut off.*turn its thinking off"):
        text.ModelReader(chat).update("Who?", "", "text")


def test_content_may_be_a_list_of_parts(server, chat):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "The memo says."}]}
    texts = [{"type": "text", "text": part} for part in ("The door ", "is green.")]
    server.script = [said([thought, {"type": "reasoning", "text": "Hm."}, *texts])]
    assert chat.reply("Which colour?", 9) == "The door is green."


@pytest.mark.parametrize("ending", ["abort", "error"])
def test_an_aborted_reply_is_asked_for_again_and_never_used(server, ending):
    chat = lm.Server(server.url, "m", retries=1)
    server.script = [said("The rent is 16", ending), said("The rent is 1600")]
    assert chat.reply("How much?", 9) == "The rent is 1600"
    server.reply = lambda prompt: said("The rent is 16", ending)
    with pytest.raises(ModelError, match=f"unfinished reply .finish_reason={ending}"):
        text.ModelReader(chat).update("How much?", "", "text")


def test_thinking_is_turned_off_in_the_way_that_the_server_takes(server, chat, caplog):
    chat.reply("a", 5)
    chat = lm.Server(server.url, "m", thinking=False)
    server.script = [(400, "Unknown parameter: 'chat_template_kwargs'"), "A", "hm</think>B"]
    assert chat.reply("a", 5) == "A"
    switches = [(b.get("chat_template_kwargs"), b.get("reasoning_effort")) for b in bodies(server)]
    assert switches == [(None, None), ({"enable_thinking": False}, "none"), (None, "none")]
    assert "still thinks" not in caplog.text
    assert chat.reply("b", 5) == "B"
    assert "still thinks" in caplog.text
    server.script = [(400, "reasoning_effort cannot be none")]
    with pytest.raises(ModelError, match="no way to turn thinking off"):
        chat.reply("c", 5)


def test_a_403_shows_its_reason_without_the_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    server.script = [(403, "sk-secret has no access to m in this region")]
    with pytest.raises(ModelError, match=r"\*\*\* has no access to m in this region"):
        lm.Server(server.url, "m").reply("a", 5)


def test_the_organisation_is_told_to_openai_alone(server, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-clinic")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj-clinic")
    lm.Server(server.url, "m").reply("a", 5)
    assert b"clinic" not in server.requests[0]

    def told(host):  # no request is made
        return str(lm.Server(f"https://{host}", "m")._client.default_headers).count("clinic")

    hosts = ["api.openai.com", "eu.api.openai.com", "api.openai.com.invalid"]
    assert list(map(told, hosts)) == [2, 2, 0]


@pytest.mark.parametrize("reply", ["<think>\\boxed{Bo}?</think>\nAnn", "hm</think> Ann", "Ann"])
def test_thought_is_left_out(server, chat, reply):
    server.script = [reply]
    assert text.ModelReader(chat).answer("Who?", "notes") == "Ann"


def test_a_model_that_takes_only_its_default_temperature(server, chat):
    server.script = [(400, "Unsupported value: 'temperature'"), (400, "'top_p' is not supported")]
    chat.reply("a", 5), chat.reply("b", 5)
    assert [len(body.keys() & {"temperature", "top_p"}) for body in bodies(server)] == [2, 1, 0, 0]


@pytest.mark.parametrize(("limit", "cut"), [(4096, True), (3000, True), (10**6, False)])
def test_a_prompt_that_the_server_cuts(server, chat, limit, cut):
    server.reply = lambda prompt: said("fine", read=min(len(prompt.split()), limit))
    if cut:
        with pytest.raises(ModelError, match=f"read only {limit:,} tokens"):
            chat.reply("word " * 4200, 5)
    else:  # it is just as long as a usual limit
        assert chat.reply("word " * 4096, 5) == "fine"


@pytest.fixture
def read(server, chat, tiny):
    """Reads a text of so many tokens, and returns each request's temperature."""
    vocabulary = text.load_vocabulary(tiny)

    def read(length, **options):
        document = "Rain ends." * (length // 10)
        release = text.sanitize(fresh_key(), document, vocabulary, epsilon=float("inf"))
        assert text.read(release, "What {ends}?", text.ModelReader(chat), **options)
        assert all("What {ends}?" in prompt for prompt in server.prompts)
        assert "".join(server.prompts).count("Rain ends.") >= length // 10
        return [body["temperature"] for body in bodies(server)]

    return read


def test_one_chunk_is_asked_about_directly_and_greedily(read):
    assert read(5000) == [0]


DIRECT, BY_MEMORY = [0], [0.7] * 3


@pytest.mark.parametrize(
    ("models", "options", "expected"),
    [
        ([{"id": "other", "max_model_len": 99}, {"id": "m", "max_model_len": 8192}], {}, DIRECT),
        ([{"id": "m.gguf", "meta": {"n_ctx": 8192}}], {}, DIRECT),
        ([{"id": "m.gguf", "meta": {"n_ctx": 512, "n_ctx_train": 8192}}], {}, BY_MEMORY),
        ([{"id": "m.gguf", "meta": {"n_ctx_train": 8192}}], {}, BY_MEMORY),
        ([{"id": "m"}], {}, BY_MEMORY),
        ([], {}, BY_MEMORY),
        ([{"id": "m", "max_model_len": 8192}], {"chunk": 5000}, BY_MEMORY),
    ],
)
def test_a_longer_text_goes_whole_only_into_a_known_context(
    server, read, models, options, expected
):
    server.models = models
    assert read(6000, **options) == expected


@pytest.mark.parametrize("refusal", [400, said("It", "length")])
def test_a_text_that_proves_too_long_is_read_in_chunks(server, read, refusal):
    server.models, server.script = [{"id": "m", "max_model_len": 5900}], [refusal]
    assert read(6000) == DIRECT + BY_MEMORY
