"""Notes: what they say, what they cost, and the commands that make and ask them."""

import io
import itertools
import math

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from support import ROOT, assert_refused

from dpjax import InputError, generation, lm, privacy
from dpjax.generation import notes as notes_module
from dpjax.generation.notes import notes_from, plan_notes
from dpjax.generation.votes import split_budget, tally
from dpjax.privacy import store

KEY, FIELDS = privacy.seeded_key(0), ["It is", "Take"]
BUDGET = {"epsilon": 4, "delta": 1e-5, "adjacency": "add_remove"}
pytestmark = pytest.mark.usefixtures("plain_models")


@pytest.fixture
def write(tiny, records):
    def write(texts=records, key=KEY, **more):
        reader = generation.Reader(tiny)
        return generation.write_notes(key, texts, FIELDS, reader=reader, **BUDGET | more)

    return write


def test_notes_hold_what_many_records_say_and_nothing_else(write, tmp_path, strong_key):
    made = write(key=strong_key())
    privacy.save(tmp_path / "notes", made)
    notes = generation.load(tmp_path / "notes")
    assert notes.texts == (("flu", "tea"), ("gout", "rest"), ("=pox", ""))
    assert (notes.guarantee, notes.noise) == (made.guarantee, "exact")
    places, scores = notes.find(["bbb", "aaab", "eee", " "])
    assert places.tolist() == [1, 0, -1, -1]
    assert scores[0] == pytest.approx(1, abs=0.15)
    assert notes.as_text(places) == "It is gout. Take rest.\nIt is flu. Take tea."


def test_stored_notes_keep_opening():
    notes = generation.load(ROOT / "tests/stored/notes-1.safetensors")
    assert notes.as_text() == "It is flu. Take tea.\nIt is gout."
    assert (notes.encoder, notes.column, notes.support.tolist()) == (
        "some/model",
        "story",
        [30, 20],
    )


def test_no_records_give_no_notes(write):
    notes = write([])
    assert (notes.texts, notes.as_text(), notes.find(["aaa"])[0].tolist()) == ((), "", [-1])


def test_a_huge_record_is_cut_before_it_is_embedded(write, monkeypatch):
    sizes = []
    write([])  # which checks the encoder
    monkeypatch.setattr(lm, "embed", lambda x, _: sizes.extend(map(len, x)) or np.ones((1, 1)))
    write(["aaa " * 10**6])
    assert sizes == [8192]


def test_one_persons_rows_are_one_record(write, records):
    rows = records + ["eee. It is Private. Take care."] * 200
    assert "Private" in write(rows).as_text()
    notes = write(rows, persons=[*range(len(records)), *["ann"] * 200])
    assert "Private" not in notes.as_text()
    assert notes.guarantee.unit == "person"


def test_the_order_of_the_records_shows_nowhere(write, records, monkeypatch):
    rng = np.random.default_rng
    monkeypatch.setattr(store, "noisy", lambda _, x, std: x + std * rng(0).normal(size=x.shape))
    a, b = write(), write(records[::-1])
    assert a.texts == b.texts
    assert all(np.array_equal(x, b.saved_arrays[name]) for name, x in a.saved_arrays.items())


def test_a_fresh_key_serves_one_set_of_records(write, records, strong_key):
    write(key=(key := strong_key()))
    with pytest.raises(InputError, match="already noised"):
        write(records[1:], key=key)


@pytest.mark.parametrize("fields", [1, 2, 5])
@pytest.mark.parametrize("adjacency", ["add_remove", "replace-one"])
def test_the_worst_record_spends_the_whole_budget_and_no_more(monkeypatch, fields, adjacency):
    """The second run gets the first one's noisy sums, so each sum differs by the record alone."""
    plan, calls = plan_notes(list("abcde")[:fields], 4, 1e-5, adjacency), []
    rng = np.random.default_rng(0)
    drafts = [("x",) * fields, ("y",) * fields] * 300
    points = np.tile([[0.0, 1.0], [0.0, -1.0]], (300, 1))

    def run(draft, point, noise):
        monkeypatch.setattr(notes_module, "_noise_of", lambda *_: noise)
        notes_from(KEY, plan, [*drafts, *draft], np.vstack([points, *point]))

    def lead(totals, std):
        calls.append((totals, totals + std * rng.normal(size=totals.shape) / 100))
        return calls[-1][1]

    def spent(*record):
        squares, earlier = [], iter(calls)

        def follow(totals, std):
            before, noisy = next(earlier)
            squares.append(np.sum(np.square((totals - before) / std)))
            return noisy

        run(*record, follow)
        return np.array(squares)

    run([("x",) * fields], [[1.0, 0.0]], lead)
    if adjacency == "add_remove":
        squares = spent([], [])
    else:  # no one replacement is the worst for every sum
        others = [("x", [-1.0, 0.0]), ("y", [0.0, 1.0])]
        squares = np.max([spent([(x,) * fields], [point]) for x, point in others], 0)
    epsilon = privacy.gaussian_epsilon(1 / math.sqrt(squares.sum()), 5e-6)
    assert 3.97 < epsilon <= plan.budget.guarantee.epsilon <= 4


@pytest.mark.parametrize(("epsilon", "delta"), [(0.5, 0.05), (4, 1e-5), (20, 1e-3)])
def test_a_lone_draft_and_a_shared_one_are_both_within_delta(epsilon, delta):
    """The exact hockey-stick divergence of one vote, to which a record adds a draft."""
    budget = split_budget(epsilon, delta, "add_remove")
    std, normal = budget.count_std(1), scipy.stats.norm
    published = normal.sf(budget.threshold(std, 1), 1, std)
    shared = normal.cdf(0.5 / std - epsilon * std)
    shared -= math.exp(epsilon) * normal.cdf(-0.5 / std - epsilon * std)
    assert 0.9 * delta < published + shared <= delta
    assert (budget.guarantee.delta, budget.guarantee.mu) == (delta, None)


def test_a_lone_draft_passes_as_rarely_as_stated_under_the_exact_noise():
    budget, seeds = split_budget(1, 0.1, "add_remove"), (bytes([i]) * 32 for i in itertools.count())
    std, ballots = budget.count_std(1), [str(i) for i in range(20_000)]
    noise = lambda totals, std: store.noisy(next(seeds), totals, std)  # noqa: E731
    assert 900 < len(tally(noise, ballots, std, budget.threshold(std, 1))) < 1080


def test_what_is_published_gets_noise_without_a_vote():
    sizes = []
    passed = tally(lambda x, _: sizes.append(len(x)) or x + 5.0, ["new"], 1, 9, ["old", "older"])
    assert (sizes, passed) == ([3], {"old": 5, "older": 5})


@pytest.fixture
def release(dpjax, tiny, records):
    pd.DataFrame({"who": range(len(records)), "story": records}).to_csv("data.csv", index=False)
    words = ["data=data.csv", "text=story", "fields=[It is, Take]", f"model={tiny}", "delta=1e-5"]
    return lambda *more: dpjax("release", "notes", *words, "adjacency=add_remove", *more)


def test_the_commands_release_predict_and_write_text(release, dpjax):
    made = release("epsilon=4", "out=notes.st", "person=who")
    assert "(epsilon=4, delta=1e-05)-DP per person, add_remove" in made.out
    assert "A fact needs about 14 records" in made.err
    pd.DataFrame({"story": ["ccc, help", "eee"]}).to_csv("asked.csv", index=False)
    rows = pd.read_csv(io.StringIO(dpjax("predict", "notes.st", "asked.csv").out), dtype=str)
    assert rows[["It is", "Take", "remark"]].fillna("").to_numpy().tolist() == [
        ["'=pox", "", ""],
        ["", "", "no note fits"],
    ]
    assert dpjax("predict", "notes.st").out.startswith("It is flu. Take tea.\nIt is gout.")


def test_a_kill_spends_nothing_and_keeps_what_was_read(release, dpjax, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    read, sizes = generation.Reader._read, []

    def killed(self, texts, openings):
        sizes.append(len(texts))
        yield from itertools.islice(read(self, texts, openings), 300)
        if len(texts) > 300:
            raise KeyboardInterrupt

    monkeypatch.setattr(generation.Reader, "_read", killed)
    assert release("epsilon=4", "budget=4", "out=notes.st").status == 130
    assert release("epsilon=4", "out=notes.st").status == 0
    assert sizes == [371, 71]
    assert_refused(release("epsilon=1", "out=more.st"), "past its budget")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["epsilon=inf"], "no guarantee"),
        (["epsilon=1", "seed=0"], "no seed"),
        (["epsilon=1", "person=story"], "the same column"),
        (["epsilon=1", "method=vote"], "unknown key 'method'"),
        (["epsilon=1", "memory=0"], "memory must be above 0"),
    ],
)
def test_bad_settings_are_refused(release, words, cause):
    assert_refused(release(*words, "out=notes.st"), cause)
