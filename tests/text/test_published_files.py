"""No file that is meant to be published names a folder of the machine that wrote it."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from dpjax import InputError, text
from dpjax.lm import hub
from dpjax.lm.hub import documents_of, write_model


@pytest.mark.parametrize("absolute", [True, False])
def test_a_release_names_no_folder(tiny, tmp_path, monkeypatch, strong_key, absolute):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(tiny, Path("clinic/ward"))  # which looks like a Hugging Face name
    vocabulary = text.load_vocabulary(folder.absolute() if absolute else folder)
    release = text.sanitize(strong_key(), "A lamp.", vocabulary, epsilon=7)
    text.save("release", dataclasses.replace(release, method="clinic/ward/mine.py:noise"))
    assert b"clinic" not in Path("release").read_bytes()
    assert b"ward" not in Path("release").read_bytes()
    with pytest.raises(InputError, match="--embeddings FOLDER"):
        text.load("release")
    opened = text.load("release", text.load_vocabulary(tiny))
    assert (opened.text, opened.method) == (release.text, "mine.py:noise")


def test_a_release_finds_a_hugging_face_model_by_itself(tiny, tmp_path, monkeypatch, strong_key):
    files = {path.name: path for path in Path(tiny).iterdir()}
    monkeypatch.setattr(hub, "_download", lambda name, file: files.get(file))
    release = text.sanitize(strong_key(), "A lamp.", text.load_vocabulary("lab/tiny"), epsilon=7)
    text.save(tmp_path / "release", release)
    assert text.load(tmp_path / "release").vocabulary.name == "lab/tiny"


def test_an_exported_model_names_no_folder(tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "clinic")
    for name in ("config.json", "tokenizer_config.json"):
        paths = {"_name_or_path": str(source), "inner": {"vocab_file": f"{source}/vocab.json"}}
        (source / name).write_text(json.dumps(json.loads((source / name).read_text()) | paths))
    write_model(tmp_path / "out", hub.Files.of(source).tensors(), documents_of(str(source), {}))
    assert not [path for path in (tmp_path / "out").iterdir() if b"clinic" in path.read_bytes()]
    written = json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    assert written == json.loads(Path(tiny, "tokenizer_config.json").read_text()) | {"inner": {}}
