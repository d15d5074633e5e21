"""The store of texts, and the command for all three kinds of store."""

import io
import math

import numpy as np
import pandas as pd
import pytest
from support import assert_refused

from dpjax import InputError, attention, generation, memory, privacy
from dpjax.experiments.common import seeded
from dpjax.privacy import store as base

KEY, BUDGET = privacy.seeded_key(0), {"epsilon": 4, "delta": 1e-5, "adjacency": "add_remove"}
LOAD = generation.Reader.load  # as it is before `plain_models` replaces it
pytestmark = pytest.mark.usefixtures("plain_models")


@pytest.fixture
def filled(tiny, records):
    def make(path=None, texts=records, **terms):
        store = generation.Store(path, model=tiny, **BUDGET | {"votes": 5} | terms)
        store.insert(range(len(texts)), texts)
        return seeded(store, KEY)

    return make


def test_it_answers_what_many_say_until_their_budgets_are_gone(filled):
    store = filled()
    assert [store.ask("aaa", "It is") for _ in range(6)] == ["flu"] * 4 + [None] * 2
    assert store.ask("bbb", "Take") == "rest"
    assert store.ask("ccc", "Take") is None  # they all disagree
    shares = store.spent().shares
    assert 0.8 < shares["0"] <= 1
    assert shares["370"] == 0  # no question came near


def test_a_fact_of_one_record_is_never_said(filled):
    for _ in range(3):
        store = filled(texts=["ddd. It is Lonely."])
        assert [store.ask("ddd", "It is") for _ in range(5)] == [None] * 5


def test_an_earlier_answer_needs_fewer_records_and_outlasts_closing(filled, records, tmp_path):
    texts = records[:150] + ["eee. It is flu."] * 11 + ["ddd. It is new."] * 11
    with filled(tmp_path / "s.db", texts, votes=7) as store:
        assert store.ask("aaa", "It is") == "flu"
    with generation.Store(tmp_path / "s.db") as store:
        store._add_noise = lambda totals, std: totals + (totals.sum() > 0) * (std > 5) * 100
        assert store.records_needed > 11
        assert (store.ask("eee", "It is"), store.ask("ddd", "It is")) == ("flu", None)


@pytest.mark.parametrize(("adjacency", "apart"), [("add_remove", 1), ("replace-one", 2**0.5)])
@pytest.mark.parametrize("votes", [2, 3, 11])
def test_all_that_a_record_ever_adds_is_within_its_budget(
    filled, monkeypatch, adjacency, apart, votes
):
    store, calls = filled(texts=[], votes=votes, adjacency=adjacency), []
    rng = np.random.default_rng(0)

    def noisy(_, totals, std):
        calls.append((totals.sum() / std) ** 2)
        return totals + (len(totals) == 1 and std > 2 * store._std and rng.random() < 0.4) * 1e3

    monkeypatch.setattr(base, "noisy", noisy)
    for i in range(30):  # it leaves and comes back with other words, and keeps its account
        store.insert(["ann"], [f"aaa. It is word {i}."])
        store.ask("aaa", "It is")
        share = store.spent().shares["ann"]
        store.delete(["ann"])
    whole = 1 / privacy.gaussian_multiplier(store.guarantee.epsilon, 5e-6) ** 2
    assert apart**2 * sum(calls) == pytest.approx(share * whole, rel=1e-4)
    assert 0.4 < share <= 1


def test_texts_of_any_length_come_back_whole_and_deleting_erases_them(
    filled, tmp_path, monkeypatch
):
    texts, seen = ["aaa é", "aaa " + "long " * 999 + "Secret", "aaa 12", " "], []
    monkeypatch.setattr(generation.Reader, "drafts", lambda _, x, __: seen.extend(x) or [])
    store = filled(tmp_path / "s.db", texts)
    store._add_noise = lambda totals, std: totals + 99
    store.ask("aaa")
    assert seen == texts[:3]
    assert b"Secret" in (tmp_path / "s.db").read_bytes()
    store.delete([1])
    assert b"Secret" not in (tmp_path / "s.db").read_bytes()


def test_a_bad_question_costs_nothing(filled):
    store = filled()
    for question, opening in [(" ", None), ("aaa", ""), ("aaa " * 99, None)]:
        with pytest.raises(InputError):
            store.ask(question, opening)
    assert store.spent().queries == 0


def test_empty_stores_of_every_kind_withhold_their_answers(filled):
    Q = np.random.default_rng(0).normal(size=(4000, 2))
    labels = seeded(attention.Store(None, D=2, labels=["no", "yes"], **BUDGET), KEY)
    others = [attention.Store(None, D=2, Dv=1, **BUDGET), memory.Store(None, D=2, r=1, **BUDGET)]
    assert np.mean(labels.query(Q).max(1) > 0.6) < 0.003
    for store in (labels, *(seeded(each, KEY) for each in others)):
        assert sum(answer is not None for answer in store.ask(Q)) < 12
    assert filled(texts=[]).ask("aaa") is None


def answers(outcome):
    assert outcome.status == 0, outcome.err
    return (
        pd.read_csv(io.StringIO(outcome.out), dtype=str)
        .fillna("")[["answer", "remark"]]
        .to_numpy()
        .tolist()
    )


TERMS = ["data=data.csv", "id=who", "epsilon=4", "delta=1e-5", "adjacency=add_remove", "queries=4"]


@pytest.fixture
def table(dpjax, records):
    frame = pd.DataFrame({"who": [f"P{i}" for i in range(371)], "text": records})
    frame = frame.assign(kind=["a"] * 150 + ["b"] * 221, x=[3.0] * 150 + [-3.0] * 221, y=1.0)
    frame.to_csv("data.csv", index=False)
    pd.DataFrame({"text": ["aaa", "eee"]}).to_csv("asked.csv", index=False)


def test_the_command_adds_asks_deletes_and_shows_texts(dpjax, table, tiny):
    added = dpjax("store", "add", "s.db", *TERMS, "text=text", f"model={tiny}")
    assert "(epsilon=4, delta=1e-05)-DP per record, add_remove" in added.out
    asked = dpjax("store", "ask", "s.db", "data=asked.csv", "opening=It is")
    assert answers(asked) == [["flu", ""], ["", "too few records agree"]]
    assert dpjax("store", "ask", "s.db", "question=bbb, sadly", "opening=Take").out == "rest\n"
    assert dpjax("store", "delete", "s.db", "id=[P0, P1]").status == 0
    assert "369 records, and 3 queries answered" in dpjax("store", "show", "s.db").out
    assert_refused(dpjax("store", "add", "s.db", *TERMS, "r=1"), "store of texts", "no r=")
    assert_refused(dpjax("store", "ask", "other.db", "question=a"), "no store other.db")
    # The table's own budget sees the store.
    notes = ["data=data.csv", "fields=Take", "epsilon=1", "delta=1e-6", "adjacency=add_remove"]
    assert_refused(dpjax("release", "notes", *notes, "budget=4.5", "out=n.st"), "past its budget")


def test_the_command_keeps_labels_and_vectors(dpjax, table, monkeypatch):
    seeds = (bytes([i]) * 32 for i in range(99))
    monkeypatch.setattr(base.Store, "_seed", lambda _: next(seeds))
    dpjax("store", "add", "l.db", *TERMS, "text=text", "label=kind", "labels=[a, b]")
    asked = dpjax("store", "ask", "l.db", "data=asked.csv")
    assert answers(asked) == [["a", ""], ["", "too few records agree"]]

    dpjax("store", "add", "v.db", *TERMS, "columns=[x, y]", "r=1")
    pd.DataFrame({"y": [1.2, 50], "x": [2.6, 50]}).to_csv("points.csv", index=False)
    (near, _), far = answers(dpjax("store", "ask", "v.db", "data=points.csv"))
    assert math.dist(map(float, near.split()), (3, 1)) < 0.2
    assert far == ["", "too few records agree"]


def test_a_reader_that_cannot_run_is_refused_whether_or_not_a_record_is_near(filled, monkeypatch):
    monkeypatch.setattr(generation.Reader, "load", LOAD)
    store = filled(texts=["aaa. It is Lonely."], memory=0.5)
    for question in ("aaa", "bbb"):
        with pytest.raises(InputError, match="needs memory="):
            store.ask(question, "It is")


def test_a_store_that_could_never_answer_is_not_made_or_charged(
    dpjax, table, tiny, encoder, monkeypatch
):
    add = ["store", "add", "s.db", *TERMS, "text=text", "budget=4"]
    with monkeypatch.context() as patch:
        patch.setattr(generation.Reader, "load", LOAD)
        assert_refused(dpjax(*add, f"model={encoder}"), "bert")
    assert dpjax(*add, f"model={tiny}").status == 0


def test_a_file_with_a_question_that_is_too_long_costs_nothing(dpjax, table, tiny):
    dpjax("store", "add", "s.db", *TERMS, "text=text", f"model={tiny}")
    pd.DataFrame({"text": ["aaa", "aaa " * 99]}).to_csv("asked.csv", index=False)
    assert_refused(dpjax("store", "ask", "s.db", "data=asked.csv"), "question 2", "opening")
    assert "0 queries answered" in dpjax("store", "show", "s.db").out


def test_a_person_in_the_store_gets_no_second_account_from_a_table(dpjax, table, tiny):
    dpjax("store", "add", "s.db", *TERMS, "text=text", f"model={tiny}")
    with generation.Store("s.db") as store:
        store.insert(["Ann Lee", "007"], ["aaa", "bbb"])
    pd.DataFrame({"who": ["Ann Lee", "7"], "text": "ccc"}).to_csv("more.csv", index=False)
    add = ["store", "add", "s.db", "data=more.csv", "id=who"]
    assert_refused(dpjax(*add), "'7'", "'007'", "ids=number")
    assert "2 of them in place of earlier ones" in dpjax(*add, "ids=number").out
    assert "374 records" in dpjax(*add, "ids=text").out
