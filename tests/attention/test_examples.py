"""From a file of texts and labels to answers, on the command line."""

import io
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from support import labelled_keys, visits
from tiny import write_encoder

from dpjax import InputError, attention, lm, noisyhead, privacy
from dpjax.attention.files import Layout, cells
from dpjax.attention.labels import release_label_set
from dpjax.io.tables.read import read_table
from dpjax.io.tables.table import Options

RELEASE = ["release", "attention", "epsilon=8", "delta=1e-5", "out=r.st"]
BANKING = Path(__file__).parents[3] / "shared/data"


@pytest.fixture
def texts(dpjax, tmp_path):
    write_encoder(tmp_path / "encoder")
    rows = [("aaaa aa", "=007"), ("zzz, zzzz", "no")] * 150 + [("", "no"), ("mmm", "secret")]
    pd.DataFrame(rows, columns=["body", "kind"]).to_csv("train.csv", index=False)
    return ["data=train.csv", "text=body", "label=kind", "model=encoder"]


def table(outcome):
    assert outcome.status == 0, outcome.err
    return pd.read_csv(io.StringIO(outcome.out))


@pytest.mark.parametrize("labels", ["[=007, no]", "set.txt", "private"])
def test_from_texts_to_labels(dpjax, texts, labels):
    Path("set.txt").write_bytes("=007\r\n\r\nno\r\n".encode("utf-16"))
    made = dpjax(*RELEASE, *texts, f"labels={labels}")
    assert made.status == 0, made.err
    assert "1 with no body" in made.err
    assert "2 of 302 rows are not used" in made.err
    assert b"secret" not in Path("r.st").read_bytes()
    assert "attention slots" in dpjax("budget", "train.csv").out
    Path("new.csv").write_text('id,note\n1,"zzz, zzzz"\n2,\n3,aaaa aa\n')
    assert b"encoder" not in Path("r.st").read_bytes()  # a folder's path is private
    assert "give it as --model" in dpjax("predict", "r.st", "new.csv", "--text", "note").err
    found = table(dpjax("predict", "r.st", "new.csv", "--text", "note", "--model", "encoder"))
    assert found.prediction.fillna("").tolist() == ["no", "", "'=007"]  # and so no formula


@pytest.mark.parametrize(
    ("made_with", "asked_with", "prompt"),
    [("e5-small", "encoder", "query: "), ("encoder", "e5-small", "")],
)
def test_queries_get_the_prompt_that_the_keys_got(dpjax, texts, made_with, asked_with, prompt):
    """The folders differ only in their names. The second case is a release that has no prompt."""
    shutil.copytree("encoder", "e5-small")
    words = [word for word in texts if not word.startswith("model=")]
    assert dpjax(*RELEASE, *words, f"model={made_with}", "labels=[no, b]").status == 0
    Path("new.csv").write_text("body\naaaa aa\n")
    with mock.patch.object(lm, "embed", wraps=lm.embed) as embed:
        assert dpjax("predict", "r.st", "new.csv", "--model", asked_with).status == 0
    assert embed.call_args.kwargs == {"prompt": prompt, "truncate": bool(prompt)}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give both"),
        (["labels=train.csv"], "are private"),
        (["labels=[a, b]"], "no row's kind"),
        (["labels=absent.txt"], "no file"),
        (["labels=[a, b]", "values=1"], "no bound"),
        (["labels=[a, b]", "columns={K: [a]}"], "give one"),
        (["labels=[no, b]", "degree=1"], "slots has no option degree"),
    ],
)
def test_a_bad_release_saves_nothing(dpjax, texts, words, message):
    outcome = dpjax(*RELEASE, *texts, *words)
    assert outcome.status == 2
    assert message in outcome.err
    assert not Path("r.st").exists()


@pytest.mark.slow
def test_embeddings_in_a_file_a_sweep_and_a_release(dpjax):
    K, y, Q, truth = labelled_keys(1500, 24, 6)
    for name, keys, labels in (("train", K, y), ("test", Q, truth)):
        pd.DataFrame({"embedding": list(keys), "label": labels}).to_parquet(f"{name}.parquet")
    assert dpjax(*RELEASE, "data=train.parquet", "label=label", "labels=private").status == 0
    assert np.mean(table(dpjax("predict", "r.st", "test.parquet")).prediction == truth) > 0.7
    words = ["experiment=attention_intents", "data=train.parquet", "text=null", "quick=true"]
    assert dpjax("run", *words, "wandb.mode=disabled", "out=out").status == 0
    best = pd.read_csv("out/summary.csv").groupby("method").accuracy.max()
    assert best["slots"] > best["centroids"] > 2 * best["mean"] < best["store"]


@pytest.mark.slow
def test_arrays_that_the_sketch_refuses_get_slots(dpjax):
    K, _, Q, _ = labelled_keys(1500, 24, 6)
    np.savez("kv.npz", K=K, V=K[:, :2]), np.save("q.npy", Q)
    assert dpjax(*RELEASE, "data=kv.npz", "keys=1", "scale=30", "method=sketch").status == 2
    assert "so slots does" in dpjax(*RELEASE, "data=kv.npz", "keys=1", "scale=30").err
    found = table(dpjax("predict", "r.st", "q.npy"))[["v0", "v1"]]
    np.testing.assert_allclose(found, attention.attend(attention.load("r.st"), Q), rtol=1e-6)


def test_predict_serves_a_head_and_refuses_the_rest(dpjax):
    stored = Path(__file__).parents[1] / "stored"
    visits().to_csv("visits.csv", index=False)
    words = ["data=visits.csv", "task=patient", "target=pressure", "method=scalar"]
    assert dpjax("release", "noisyhead", *RELEASE[2:], *words).status == 0
    assert dpjax("predict", "r.st", "visits.csv", "--out", "p.csv").status == 0
    expected = noisyhead.predict_table(noisyhead.load("r.st"), "visits.csv")
    np.testing.assert_allclose(pd.read_csv("p.csv").prediction, expected)
    for message, *words in [
        ("never overwritten", "r.st", "visits.csv", "--out", "p.csv"),
        ("release of texts", "r.st", "visits.csv", "--text", "patient"),
        ("not a dpjax release", "visits.csv", "r.st"),
        ("answers no new rows", stored / "memory-1.safetensors", "visits.csv"),
    ]:
        outcome = dpjax("predict", *words)
        assert outcome.status == 2
        assert message in outcome.err


@pytest.mark.slow
def test_banking77(dpjax):
    if not (BANKING / "banking77-train.csv.gz").exists():
        pytest.skip("Banking77 is not in ../shared/data")
    files = [
        f"{key}={BANKING}/banking77-{x}.csv.gz"
        for key, x in [("data", "train"), ("queries", "test")]
    ]
    words = [*files, "label=category", "wandb.mode=disabled", "trials=10", "N=null"]
    grid = ["method=slots,centroids", "epsilon=1,4", "adjacency=add_remove,replace-one", "M=null"]
    assert dpjax("run", "experiment=attention_intents", *words, *grid, "out=a").status == 0
    found = pd.read_csv("a/summary.csv").set_index(["method", "adjacency", "epsilon"]).accuracy
    assert (found.sort_index()["slots"] >= [0.82, 0.89, 0.74, 0.86]).all()
    assert (found["slots"] > found["centroids"]).all()
    grid = ["method=store", "epsilon=4", "adjacency=add_remove", "M=100,1000"]
    assert dpjax("run", "experiment=attention_intents", *words, *grid, "out=b").status == 0
    assert (pd.read_csv("b/summary.csv").sort_values("M").accuracy >= [0.83, 0.78]).all()


AWKWARD = ["#1 problem", "", "---", "text", "a; text; b", 'Hi,\nit, which is "new", broke.\nThanks']
AWKWARD += ["Re: this", "Note that", "Subject: that too"]


@pytest.mark.parametrize("others", [{}, {"label": ""}, {"label": "x", "comment": ""}])
@pytest.mark.parametrize("form", ["csv", "tsv", "jsonl", "parquet"])
def test_no_text_passes_for_a_header_or_a_note(tmp_path, others, form):
    frame, path = pd.DataFrame({"text": AWKWARD} | others), tmp_path / f"a.{form}"
    if form.endswith("sv"):
        frame.to_csv(path, index=False, sep="," if form == "csv" else "\t")
    else:
        frame.to_parquet(path) if form == "parquet" else frame.to_json(
            path, orient="records", lines=True
        )
    assert cells(Layout(text="text").table(path), "text") == AWKWARD


def test_a_lone_column_keeps_its_commas_and_a_stray_quote_is_refused(tmp_path):
    (path := tmp_path / "a.csv").write_text("text\nlost\nHello, where is it\n\n")
    assert cells(Layout(text="text").table(path), "text") == ["lost", "Hello, where is it"]
    for rest in ("", 'say "hi" now,c\n'):
        path.write_text(f'text,label\n"lost,a\nfound,b\n{rest}')
        with pytest.raises(InputError, match="line 2: a quote"):
            Layout(text="text").table(path)


@pytest.mark.parametrize("usual", [(1, 2), (True, False), (1.0, 2.5)])
def test_one_row_does_not_respell_the_others_labels(tmp_path, usual):
    found = set()
    for last in (usual[0], 3.5, "x", None):
        rows = [{"text": "a", "label": x} for x in (*usual * 200, last)]
        (tmp_path / "a.json").write_text(json.dumps(rows))
        labels = cells(Layout(text="text").table(tmp_path / "a.json"), "label")
        asked = privacy.Guarantee(8, 1e-5, "row")
        found.add(release_label_set(privacy.seeded_key(0), labels, asked, 1)[0])
    assert [len(names) for names in found] == [2]


def test_records_that_look_like_notes_stop_a_release(tmp_path):
    (path := tmp_path / "a.csv").write_text("who,x,remark\n" + "Ward: A,1,\nWard: B,2,\n" * 5)
    with pytest.raises(InputError, match="a note or a record"):
        read_table(path, Options(["who", "x"], guess=False))
