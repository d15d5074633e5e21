"""The tokenizer, a hub that refuses, and when a test that needs a model is skipped."""

import functools
import http.server
import json
import shutil
import threading

import pytest

from dpjax import InputError, lm
from dpjax.lm.hub import Files
from dpjax.lm.tokenizer import Tokenizer


def test_only_trusted_text_spells_special_tokens(tiny):
    tokenizer, words = Tokenizer(Files.of(tiny)), "<|im_start|>é<|im_end|>"
    for _ in range(2):
        assert tokenizer.encode(words, trusted=True).tolist() == [256, *"é".encode(), 257]
        assert tokenizer.encode(words).tolist() == list(words.encode())
    assert sorted(tokenizer.special) == [256, 257]
    assert tokenizer.decode([256, *"é".encode(), 257]) == "é"
    assert tokenizer.pieces[:256] == [bytes([byte]) for byte in range(256)]


def test_a_tokenizers_own_padding_and_truncation_are_ignored(tiny, tmp_path):
    spec = json.loads((tiny / "tokenizer.json").read_text())
    spec["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    spec["padding"] = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": None}
    spec["padding"] |= {"pad_id": 257, "pad_type_id": 0, "pad_token": "<|im_end|>"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    assert Tokenizer(Files.of(tmp_path)).encode("words").tolist() == list(b"words")


def test_only_a_failed_fetch_skips(vocabulary_or_skip, tiny, tmp_path, monkeypatch):
    import huggingface_hub as hub

    def offline(name, file):
        raise hub.errors.LocalEntryNotFoundError("no connection")

    monkeypatch.setattr(hub, "hf_hub_download", offline)
    with pytest.raises(pytest.skip.Exception, match="cannot fetch"):
        vocabulary_or_skip("nobody/nothing")

    damaged = shutil.copytree(tiny, tmp_path / "damaged")
    (damaged / "tokenizer.json").write_text("{")
    monkeypatch.setattr(hub, "hf_hub_download", lambda name, file: str(damaged / file))
    with pytest.raises((InputError, pytest.skip.Exception)) as raised:
        vocabulary_or_skip("nobody/nothing")
    assert raised.type is InputError


@pytest.mark.parametrize(
    ("status", "headers", "error", "message"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, InputError, "lab/model is gated: accept its terms"),
        (403, {"X-Error-Code": "GatedRepo"}, InputError, "lab/model is gated"),
        (403, {"X-Error-Message": "Not in your region"}, lm.ModelError, "403.*Not in your region"),
        (404, {"X-Error-Code": "RepoNotFound"}, InputError, "neither a folder nor a model"),
        (404, {}, InputError, "cannot find config.json"),
    ],
)
def test_a_hubs_refusal_is_explained(tmp_path, monkeypatch, status, headers, error, message):
    import huggingface_hub as hub

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        local = {"endpoint": f"http://127.0.0.1:{mock.server_port}", "cache_dir": tmp_path}
        download = functools.partial(hub.hf_hub_download, token=False, **local)
        monkeypatch.setattr(hub, "hf_hub_download", download)
        try:
            with pytest.raises(error, match=message):
                lm.Local("lab/model")
        finally:
            mock.shutdown()
