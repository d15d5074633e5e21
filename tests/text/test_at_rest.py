"""What `dpjax ask` keeps in the state folder cannot be read without the document."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from released import files
from released.record import FOLDER

from dpjax import InputError, text
from dpjax.io.sealed import read_sealed, write_sealed

DOCUMENT = "Nothing happens here. " * 9 + "The code for the vault is 471100. " + "Rain falls. " * 9
STATE = Path("state/dpjax")


def shows(words):
    """Whether the state folder has them as text, or as tokens in an array or in JSON."""
    stored = b"".join(path.read_bytes() for path in STATE.rglob("*") if path.is_file())
    tokens = list(words.encode())
    arrays = [np.array(tokens, kind).tobytes() for kind in ("u1", "<i4", "<i8")]
    return any(form in stored for form in (*arrays, json.dumps(tokens)[1:-1].encode()))


@pytest.fixture
def ask(dpjax, tiny, server):
    Path("doc.txt").write_text(DOCUMENT)
    words = ["--embeddings", tiny, "--server", server.url, "--model", "m", "--chunk", 120]
    words += ["--protect", "none"]
    return lambda file="doc.txt": dpjax("ask", file, "What is it?", "--epsilon", 1e6, *words)


def test_a_draw_and_a_memory_are_unreadable_and_yet_used_again(ask, server):
    server.script = ["I remember the vault", 401]
    assert ask().status == 1
    assert len(list(STATE.glob("*.sealed"))) == 2
    assert not shows("vault")
    interrupted, server.prompts = server.prompts[-1], []
    assert "471100" in interrupted
    Path("doc.txt").rename("renamed.txt")
    assert "costs no more privacy" in ask("renamed.txt").err
    assert server.prompts[0] == interrupted
    assert len(list(STATE.glob("*.sealed"))) == 1


def test_nothing_in_the_ledger_is_the_key_or_part_of_it(ask, monkeypatch):
    keys = []
    monkeypatch.setattr(
        "dpjax.cli.text_noise.write_sealed",
        lambda path, key, content: (keys.append(key), write_sealed(path, key, content)),
    )
    Path("other.txt").write_text(DOCUMENT + ".")
    ask(), ask("other.txt")
    assert len(set(keys)) == 2
    assert not any(shows(key.hex()[:16]) for key in keys)


def test_a_damaged_draw_is_not_silently_drawn_again(ask):
    ask()
    (draw,) = STATE.glob("*.sealed")
    draw.write_bytes(draw.read_bytes()[:-1])
    outcome = ask()
    assert outcome.status == 2
    assert "delete it to draw again" in outcome.err


@pytest.mark.parametrize("command", [files.ASK, ["sanitize", "note.txt"]])
def test_old_files_are_sealed_when_their_document_is_seen(dpjax, tiny, command):
    files.set_up(tiny)
    shutil.copytree(FOLDER / "state", STATE)
    shutil.copytree(FOLDER / "journal", STATE, dirs_exist_ok=True)
    Path("other.txt").write_text("Another text.")
    assert shows("for the gate")
    assert "readable draws of other" in dpjax("sanitize", "other.txt", *files.NOISE).err
    outcome = dpjax(*command, *files.NOISE)
    assert outcome.status == 0
    assert "readable" not in outcome.err
    assert not shows("for the gate")
    assert "costs no more privacy" in dpjax(*files.ASK, *files.NOISE).err

    # The journal is of another reading, and was sealed without its text.
    path = FOLDER / "releases" / "text-exponential.safetensors"
    release = text.load(path, text.load_vocabulary(tiny))
    assert files.read_in_three(release, STATE, patience=1) == release.text


def test_a_sealed_file_opens_only_whole_and_with_its_key(tmp_path):
    path, key = tmp_path / "a", bytes(32)
    write_sealed(path, key, {"memory": "é"})
    whole = path.read_bytes()
    assert read_sealed(path, key) == {"memory": "é"}
    with pytest.raises(InputError):
        read_sealed(path, b"\1" * 32)
    for place in range(len(whole)):
        flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for content in (whole[:place], flipped):
            path.write_bytes(content)
            with pytest.raises(InputError, match="damaged"):
                read_sealed(path, key)
