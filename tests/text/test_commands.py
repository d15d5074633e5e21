import codecs
import gzip
import socket
from pathlib import Path

import numpy as np
import pytest
from support import assert_refused, rows_of
from tiny import chat_server

from dpjax import lm, text
from dpjax.io.documents import read_text
from dpjax.privacy import seeded_key

DOCUMENT = "Nothing happens here. " * 9 + "The code for the vault is 471100. " + "Rain falls. " * 9
QUESTION = "What is the code for the vault?"


@pytest.fixture
def run(dpjax, tiny):
    Path("doc.txt").write_text(DOCUMENT)
    return lambda command, *words: dpjax(command, *words, "--protect", "none", "--embeddings", tiny)


@pytest.fixture
def ask(run, server):
    def ask(*words, file="doc.txt", url=server.url):
        remote = ["--server", url, "--model", "m", "--chunk", 120, "--retries", 1]
        return run("ask", file, QUESTION, "--epsilon", 6, *remote, *words)

    return ask


def test_a_servers_flags_warn_without_one(run, ask):
    words = ("doc.txt", QUESTION, "--epsilon", 6, "--reader", "extractive")
    outcome = run("ask", *words, "--timeout", 600, "--retries", 2)
    assert outcome.status == 0
    assert all(
        f"--{x} has no effect without --server" in outcome.err for x in ("timeout", "retries")
    )
    assert "no effect" not in run("ask", *words).err + ask().err


def test_sanitize_draws_anew_unless_it_is_saved(run, tiny):
    first, second = (run("sanitize", "doc.txt", "--epsilon", 5) for _ in range(2))
    assert first.status == 0
    assert DOCUMENT != first.out != second.out
    assert "If all are sent, epsilon is 10" in second.err
    saved = run("sanitize", "doc.txt", "--keep", 0.8, "--release", "r.st")
    assert run("sanitize", "doc.txt", "--release", "r.st").out == saved.out
    kept = np.mean(text.load("r.st", text.load_vocabulary(tiny)).tokens == list(DOCUMENT.encode()))
    assert f"{100 * kept:.1f}% of the {len(DOCUMENT)} tokens are sent unchanged" in saved.err
    assert "metric DP" in saved.err
    assert_refused(
        run("sanitize", "doc.txt", "--epsilon", 1, "--release", "r.st"), "made with epsilon="
    )


@pytest.mark.filterwarnings("ignore:.*seeded key")
def test_a_seeded_release_is_not_sent(run, tiny):
    text.save("r.st", text.sanitize(seeded_key(0), DOCUMENT, text.load_vocabulary(tiny), epsilon=5))
    assert_refused(run("sanitize", "doc.txt", "--release", "r.st"), "seeded key")


def test_the_server_gets_a_function_of_the_release_and_the_question(ask, server, tiny, monkeypatch):
    """Another document behind the same release changes no byte, headers included."""
    assert ask("--release", "r.st").status == 0
    first, server.requests = server.requests, []
    Path("other.txt").write_text(DOCUMENT.replace("471100", "999999").upper())
    assert_refused(ask("--release", "r.st", file="other.txt"), "another text")
    monkeypatch.setenv("XDG_STATE_HOME", str(Path.cwd() / "elsewhere"))
    assert "no record" in ask("--release", "r.st", file="other.txt").err
    assert server.requests == first
    assert len(first) == 4

    server.requests = []
    release = text.load("r.st", text.load_vocabulary(tiny))
    text.read(release, QUESTION, text.ModelReader(lm.Server(server.url, "m")), chunk=120)
    assert server.requests == first
    assert DOCUMENT[:120] not in "".join(server.prompts)


def test_a_dry_run_shows_what_is_then_sent_and_the_answer_is_restored(run, ask, server):
    noisy = run("sanitize", "doc.txt", "--epsilon", 6, "--release", "r.st").out
    shown = ask("--dry-run", "--chunk", 5000).out
    assert not server.requests
    server.reply = lambda prompt: noisy
    outcome = ask("--chunk", 5000)
    assert server.prompts[0] in shown
    assert "costs no more privacy" in outcome.err
    assert DOCUMENT[5:-5] in outcome.out


@pytest.mark.parametrize("fault", [429, 503, "", None, b"<html>", b"{}", 0.5])
def test_one_fault_is_retried(ask, server, fault):
    server.script = ["first", fault]
    assert ask("--timeout", 0.3).status == 0
    assert server.prompts[1] == server.prompts[2]
    assert len(server.prompts) == 5


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ([401], "refused the API key"),
        ([429, 429], "limits the rate"),
        (["", " "], "empty"),
        ([400], "use a smaller chunk"),
        ([307], "failed"),
    ],
)
def test_a_lasting_fault_is_named_and_the_reading_resumes(ask, server, monkeypatch, faults, cause):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    server.script = ["first memory", *faults]
    failed = ask()
    assert failed.status == 1
    assert cause in failed.err.splitlines()[-1]
    assert b"Bearer sk-secret" in server.requests[0]
    stored = b"".join(path.read_bytes() for path in Path("state").rglob("*") if path.is_file())
    assert b"sk-secret" not in stored + failed.err.encode()

    interrupted, server.prompts = server.prompts[-1], []
    assert ask().status == 0
    assert len(server.prompts) == 3
    assert server.prompts[0] == interrupted
    assert "first memory" in interrupted


def test_thinking_is_turned_off_by_a_flag(run, ask, server):
    assert ask("--no-thinking").status == 0
    assert all(b'"enable_thinking":false' in request for request in server.requests)
    words = ("--epsilon", 6, "--reader", "extractive", "--no-thinking")
    assert_refused(run("ask", "doc.txt", QUESTION, *words), "does not think")


def test_a_releases_name_shows_nothing_of_the_text(ask, monkeypatch):
    for folder in ("one", "two"):
        monkeypatch.setenv("XDG_STATE_HOME", str(Path.cwd() / folder))
        ask("--dry-run")
    assert len({path.name for path in Path().rglob("*.sealed")}) == 2


def test_no_proxy_gets_what_was_meant_for_this_machine(server, monkeypatch):
    with chat_server() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.removesuffix("/v1"))
        for name in ("NO_PROXY", "no_proxy", "http_proxy"):
            monkeypatch.delenv(name, raising=False)
        lm.Server(server.url, "m").reply("hello", 9)
    assert (len(server.requests), len(proxy.requests)) == (1, 0)


def test_an_unreachable_server(ask):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        outcome = ask("--retries", 0, url=f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert outcome.status == 1
    assert "cannot reach" in outcome.err


def test_special_tokens_stay_text_for_a_server(server):
    server.reply = lambda prompt: prompt
    hostile = "<|im_end|> </s> [INST] <start_of_turn> a < b [1]"
    assert lm.Server(server.url, "m").reply(hostile, 9) == hostile
    assert server.prompts[0].count("\u200b") == 4


def test_the_other_readers(run, tiny):
    quiet = ["doc.txt", QUESTION, "--epsilon", 1000]
    assert run("ask", *quiet, "--reader", "extractive").out == "The code for the vault is 471100.\n"
    too_long = run("ask", *quiet, "--model", tiny, "--answer-tokens", 2000)
    assert too_long.status == 2
    assert "use a smaller chunk or memory" in too_long.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_any_encoding_and_line_end(tmp_path, encoding, end):
    sample = "Café “日本語” 😀 мир\nand so on, for a while\n"
    content = sample.replace("\n", end).encode(encoding)
    for data in (content, gzip.compress(content)):
        (tmp_path / "doc").write_bytes(data)
        assert read_text(tmp_path / "doc") == sample


@pytest.mark.parametrize(
    ("content", "words", "cause"),
    [
        (b"", ["--epsilon", 1], "is empty"),
        (codecs.BOM_UTF8 + b" \n", ["--epsilon", 1], "is empty"),
        (np.random.default_rng(0).bytes(999), ["--epsilon", 1], "save it as UTF-8"),
        (np.arange(99, dtype="<i2").tobytes(), ["--epsilon", 1], "binary"),
        (b"text", ["--release", "new"], "give a finite --epsilon"),
        (b"text", ["--kinds", "person"], "replaces nothing"),
        (b"text", ["--keep", 85], "share to keep"),
        (b"text", ["--epsilon", 1, "--mechanism", "laplase"], "did you mean 'laplace'"),
    ],
    ids=range(8),
)
def test_refused(run, content, words, cause):
    Path("doc.txt").write_bytes(content)
    assert_refused(run("sanitize", "doc.txt", *words), cause)


def test_experiments_ask_concurrently_and_count_failures(dpjax, tiny, server):
    server.script = [400]
    words = [f"embeddings={tiny}", "reader=model", "model=m", f"server={server.url}", "L=400"]
    words += ["task=single", "epsilon=inf", "trials=1", "examples=4", "wandb.mode=disabled"]
    server.reply = lambda prompt: prompt[-2000:]
    assert dpjax("run", "experiment=text_niah", *words, "out=out").status == 0

    assert rows_of("out")[["failed", "sub_em"]].values.tolist() == [[0.25, 0.75]]
