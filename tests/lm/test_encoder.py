"""The encoder and `embed`, against the values from transformers that record_encoder.py keeps."""

import concurrent.futures
import json
import os
import shutil
import stat
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import safetensors.numpy
from tiny import write_encoder

from dpjax import InputError, attention, lm
from dpjax.lm import embedding, encoder
from dpjax.lm.encoder import load_encoder
from dpjax.lm.hub import Files
from dpjax.lm.tokenizer import Tokenizer

pytestmark = pytest.mark.usefixtures("float32_products")
REFERENCE = dict(np.load(Path(__file__).with_name("encoder_reference.npz")))
TOKENS, MASK = REFERENCE.pop("tokens").astype(np.int32), REFERENCE.pop("mask")
REAL_TEXTS = json.loads(REFERENCE.pop("texts").item())
TEXTS = ["lost card", "", "Où? 我", "lost card", "late \ud800"]
states = jax.jit(lambda model, tokens, mask: model(tokens, mask))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def folder(bert, tmp_path):
    """A copy that the test may edit."""
    return shutil.copytree(bert, tmp_path / "model")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/dpjax/embeddings"


@pytest.fixture
def computed(monkeypatch):
    """How many texts each pass through the encoder had."""
    counts, run = [], encoder.hidden_states
    monkeypatch.setattr(encoder, "hidden_states", lambda e, t: counts.append(len(t)) or run(e, t))
    return counts


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def edit_weights(folder, change):
    safetensors.numpy.save_file(change(Files.of(folder).tensors()), folder / "model.safetensors")


def add_modules(folder, pooling, *more):
    kinds = ["Transformer", "Pooling", *more]
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in kinds]
    listed[0]["path"] = ""
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "Pooling").mkdir()
    edit(folder / "Pooling/config.json", **pooling)


def padded_states(folder, rows):
    """Through the plain forward pass, in the one shape that the tests compile for it."""
    tokens = np.ones_like(TOKENS)
    for i, row in enumerate(rows):
        tokens[i, : len(row)] = row
    found = np.asarray(states(load_encoder(folder), tokens, tokens != 1))
    return [found[i, : len(row)] for i, row in enumerate(rows)]


def unit(x):
    return x / np.linalg.norm(x)


def check_against_transformers(folder, name):
    found = np.asarray(states(load_encoder(folder), TOKENS, MASK))
    np.testing.assert_allclose(found[MASK][::8], REFERENCE[name], atol=2e-5)


@pytest.mark.parametrize("name", [name for name in REFERENCE if "/" not in name])
def test_hidden_states_are_those_of_transformers(name, tmp_path):
    kind, *activation = name.split()
    write_encoder(tmp_path, kind)
    if activation:
        edit(tmp_path / "config.json", hidden_act=activation[0])
    check_against_transformers(tmp_path, name)


def test_an_old_checkpoint_with_a_head(folder):
    def old(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    edit_weights(folder, lambda w: {old(k): x for k, x in w.items()} | {"cls.bias": np.ones(3)})
    check_against_transformers(folder, "bert")


def test_more_tokens_than_positions_are_refused(bert):
    with pytest.raises(InputError, match="at most 128 tokens"):
        load_encoder(bert)(np.ones((1, 129), int), np.ones((1, 129)))


@pytest.mark.parametrize("kind", ["bert", "mpnet"])
def test_packed_texts_get_the_states_of_padded_ones(kind, tmp_path):
    rows = [TOKENS[0, :16], TOKENS[0, 5:7], TOKENS[0, 20:37]]
    expected = padded_states(write_encoder(tmp_path, kind), rows)
    found = dict(encoder.hidden_states(load_encoder(tmp_path), rows * 60))  # one block is mixed
    for i in range(180):
        np.testing.assert_allclose(found[i], expected[i % 3], atol=2e-5)
    few = dict(encoder.hidden_states(load_encoder(tmp_path), rows * 4, isolated=False))
    for i in range(12):
        np.testing.assert_allclose(few[i], expected[i % 3], atol=2e-5)


def test_a_vector_is_the_mean_over_the_framed_text(bert):
    found = lm.embed(["Ab", "", "[SEP]"], bert)
    spelt = [99, 23, 45, 56, 101]  # [ s ##e ##p ]
    rows = padded_states(bert, [[2, 5, 42, 3], [2, 3], [2, *spelt, 3]])
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, [unit(row.mean(0)) for row in rows], atol=1e-5)


@pytest.mark.parametrize("pooling", [{"pooling_mode_cls_token": True}, {"pooling_mode": "cls"}])
def test_sentence_transformers_files_are_followed(folder, pooling, caplog):
    plain = lm.embed(["abc", "ab", "abc"], folder)
    add_modules(folder, pooling | {"pooling_mode_mean_tokens": False}, "Normalize")
    edit(folder / "sentence_bert_config.json", max_seq_length=4)
    expected = unit(padded_states(folder, [[2, 5, 42, 3]])[0][0])
    assert not np.allclose(plain[1], expected, atol=0.01)
    for _ in ("computed", "cached"):
        caplog.clear()
        np.testing.assert_allclose(
            lm.embed(["abc", "ab", "abc"], folder), [expected] * 3, atol=1e-5
        )
        assert caplog.messages == [f"2 of 3 texts were cut to the 4 tokens that {folder} reads"]


@pytest.mark.parametrize(("include_prompt", "first"), [(True, 0), (False, 2)])
def test_a_saved_prompt_and_truncate_dim_are_obeyed(folder, include_prompt, first):
    plain = lm.embed(["ab"], folder)
    add_modules(folder, {"pooling_mode": "mean", "include_prompt": include_prompt})
    saved = {"prompts": {"x": "a ", "y": "b "}, "default_prompt_name": "x", "truncate_dim": 6}
    edit(folder / "config_sentence_transformers.json", **saved)
    (states,) = padded_states(folder, [[2, 5, 5, 42, 3]])
    expected = unit(states[first:, :6].mean(0))
    np.testing.assert_allclose(lm.embed(["ab"], folder), [expected], atol=1e-5)
    np.testing.assert_array_equal(lm.embed(["ab"], folder, prompt="", truncate=False), plain)


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("e5-small-v2", "query: "),
        ("models--intfloat--multilingual-e5-base/snapshots/0a1b", "query: "),
        ("multilingual-e5-large-instruct", ""),
        ("e5-small-v2/another", ""),
    ],
)
def test_e5_gets_its_prefix_once(bert, tmp_path, name, prefix):
    found = lm.embed(["ab", "passage: ab"], shutil.copytree(bert, tmp_path / name))
    np.testing.assert_array_equal(found, lm.embed([f"{prefix}ab", "passage: ab"], bert))


def test_a_special_token_that_is_also_a_piece_stays_text(tmp_path):
    special = ["<s>", "<unk>"]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": i, "content": t, "special": True} | flags for i, t in enumerate(special)]
    vocab = [[t, 0.0] for t in special] + [[t, -1.0] for t in "<s>"]
    model = {"type": "Unigram", "unk_id": 1, "vocab": vocab}
    edit(tmp_path / "tokenizer.json", version="1.0", added_tokens=added, model=model)
    tokenizer = Tokenizer(Files.of(tmp_path))
    assert tokenizer.encode("s<s>?").tolist() == [3, 2, 3, 4, 1]
    assert tokenizer.encode("s<s>?", trusted=True).tolist() == [3, 0, 1]


def check_neighbours_change_no_bit(model, texts):
    together = lm.embed(texts, model, cache=False)
    assert len(np.unique(together, axis=0)) == len(set(texts))
    for chosen in (slice(1), slice(-1, None), slice(1, None), slice(None, None, -3)):
        np.testing.assert_array_equal(lm.embed(texts[chosen], model, cache=False), together[chosen])


def test_neighbours_change_no_bit(bert):
    check_neighbours_change_no_bit(bert, [f"{i} " + "x" * (i % 25) for i in range(300)])


@pytest.mark.parametrize(
    "column",
    [tuple, iter, np.array, pa.array, lambda x: pa.chunked_array([x]), pd.Series],
)
def test_any_column_of_strings(bert, column):
    np.testing.assert_array_equal(lm.embed(column(TEXTS[:4]), bert), lm.embed(TEXTS, bert)[:4])


def test_no_texts(bert):
    assert lm.embed([], bert).shape == (0, 16)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ("secret", "got str"),
        (None, "got NoneType"),
        ({"secret"}, "got set"),
        (pd.DataFrame({"a": ["secret"]}), "one column of strings, got DataFrame"),
        (["a", b"secret"], r"texts\[1\] is bytes"),
        (pd.Series(["a", None]), r"texts\[1\] is float.*missing"),
        (pa.array([None, "a"]), r"texts\[0\] is NoneType"),
    ],
)
def test_what_is_not_text_is_refused(bert, texts, message):
    with pytest.raises(InputError, match=message) as raised:
        lm.embed(texts, bert)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "deberta"}, "is a deberta model"),
        ("config.json", {"hidden_act": "silu"}, "activation silu"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key positions"),
        ("config.json", {"is_decoder": True}, "is a decoder"),
        ("config.json", {"num_hidden_layers": 3}, "lack 'encoder.layer.2"),
        ("config.json", {"max_position_embeddings": 512}, "sizes in its config"),
        ("tokenizer.json", {"post_processor": None}, "start and end"),
        ("Pooling/config.json", {"pooling_mode_max_tokens": True}, "by mean and max_tokens"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "no such prompt"),
        ("config_sentence_transformers.json", {"truncate_dim": 0}, "truncate_dim"),
    ],
)
def test_what_cannot_be_followed_is_refused(folder, file, changes, message):
    add_modules(folder, {"pooling_mode_mean_tokens": True})
    edit(folder / file, **changes)
    with pytest.raises(InputError, match=message):
        lm.embed(TEXTS, folder)


def test_other_modules_and_broken_weights_are_refused(folder):
    edit_weights(folder, lambda w: w | {"embeddings.LayerNorm.bias": np.full(16, np.nan, "f")})
    with pytest.raises(InputError, match="NaN"):
        lm.embed(TEXTS, folder)
    add_modules(folder, {}, "Dense")
    with pytest.raises(InputError, match="Transformer, Pooling, Dense"):
        lm.embed(TEXTS, folder)


def test_the_cache_follows_the_texts_and_the_weights(folder, cache, computed):
    first = lm.embed(TEXTS, folder, cache=False)
    assert not cache.exists()
    lm.embed(TEXTS, folder)
    np.testing.assert_array_equal(lm.embed(TEXTS[::-1], folder), first[::-1])
    assert computed == [4, 4]
    assert not np.allclose(lm.embed([*TEXTS[:-1], "late"], folder)[-1], first[-1])
    edit_weights(folder, lambda w: w | {"embeddings.LayerNorm.bias": np.ones(16, "f")})
    assert not np.allclose(lm.embed(TEXTS, folder), first)


def test_an_edit_spares_most_of_the_cache(bert, computed, monkeypatch):
    monkeypatch.setattr(embedding, "_TEXTS_PER_FILE", 8)
    texts = [str(i) for i in range(60)]
    first = lm.embed(texts, bert)
    computed.clear()
    np.testing.assert_array_equal(lm.embed(["new", *texts], bert)[1:], first)
    assert 0 < sum(computed) < 20


@pytest.mark.skipif(os.name != "posix", reason="permissions are POSIX's")
def test_only_its_owner_can_read_the_cache(bert, cache):
    usual = os.umask(0)
    try:
        for text in "ab":
            lm.embed([text], bert)
            assert stat.S_IMODE(cache.stat().st_mode) == 0o700
            cache.chmod(0o755)
    finally:
        os.umask(usual)
    assert [stat.S_IMODE(file.stat().st_mode) for file in cache.iterdir()] == [0o600] * 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:40] + b[:39:-1]])
def test_a_damaged_cache_is_made_again(bert, cache, damage):
    first = lm.embed(TEXTS, bert)
    (file,) = cache.iterdir()
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    np.testing.assert_array_equal(lm.embed(TEXTS, bert), first)
    assert file.read_bytes() == whole


def test_writers_at_once_and_killed_ones(bert, cache):
    expected = lm.embed(TEXTS, bert, cache=False)
    cache.mkdir(parents=True)
    for name in (".killed.draft", ".busy.draft"):
        (cache / name).write_bytes(b"half")
    os.utime(cache / ".killed.draft", (0, 0))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: lm.embed(TEXTS, bert), range(8)):
            np.testing.assert_array_equal(found, expected)
    assert [file.name for file in cache.glob(".*")] == [".busy.draft"]


def test_a_cache_that_cannot_be_made_costs_a_warning(bert, cache, caplog):
    cache.parents[1].touch()
    assert lm.embed(TEXTS, bert).shape == (5, 16)
    assert "nothing is cached" in caplog.text


def test_only_a_terminal_shows_progress(bert, capsys, monkeypatch):
    for terminal in "01":
        monkeypatch.setenv("TTY_COMPATIBLE", terminal)
        monkeypatch.setenv("TERM", "xterm")
        lm.embed(TEXTS, bert, cache=False)
        out, err = capsys.readouterr()
        assert not out
        assert "4/4" in err if terminal == "1" else not err


def fetch_or_skip(name):
    try:
        absent = [f for f in ("tokenizer.json", "model.safetensors") if not Files(name).find(f)]
    except lm.ModelError as error:
        pytest.skip(str(error))
    if absent:
        pytest.skip(f"the hub does not deliver {absent[0]} of {name}")
    return name


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in REFERENCE if "/" in name])
def test_real_models_give_the_vectors_of_sentence_transformers(name):
    found = lm.embed(REAL_TEXTS, fetch_or_skip(name), prompt="")  # they add no prefix to E5
    np.testing.assert_allclose(found[:, :32], REFERENCE[name], atol=1e-5)


@pytest.mark.slow
def test_neighbours_change_no_bit_of_the_default_model():
    texts = [f"{i} " + "card " * (i % 25 if i % 8 else 2 * i) for i in range(120)]
    check_neighbours_change_no_bit(fetch_or_skip(lm.DEFAULT_ENCODER), texts)


@pytest.mark.parametrize("edit", [False, True])
def test_a_record_that_leaves_a_store_leaves_the_cache(bert, cache, tmp_path, edit):
    vectors = lm.embed(TEXTS, bert)
    keys, ids, labels = vectors - vectors.mean(0), range(len(TEXTS)), [0] * len(TEXTS)

    def is_cached():
        return any(vectors[0].tobytes() in file.read_bytes() for file in cache.iterdir())

    with attention.Store(tmp_path / "a", D=16, labels=[0, 1], epsilon=1, delta=1e-6) as store:
        store.insert(ids, keys, labels)
        store.insert(ids, keys, labels)  # the same again is no edit
        assert is_cached()
        store.insert([0], keys[1:2], [0]) if edit else store.delete([0])
    assert not is_cached()
    np.testing.assert_array_equal(lm.embed(TEXTS[1:], bert), vectors[1:])
