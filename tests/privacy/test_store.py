"""The stores of attention and memory: their answers, their accounts and their files."""

import concurrent.futures
import itertools
import math
import os
import pickle
import sqlite3
import subprocess
import sys
import time

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import labelled_keys

from dpjax import InputError, attention, memory, privacy
from dpjax.audit import audit
from dpjax.experiments.common import seeded
from dpjax.privacy import store as base
from dpjax.privacy.store_records import Records

KEY, BUDGET = privacy.seeded_key(0), {"epsilon": 4, "delta": 1e-5}
K, Y, Q, _ = labelled_keys(700, 12, 3, M=40)


def filled(path=None, rows=slice(None), **terms):
    store = attention.Store(path, **BUDGET | {"D": 12, "labels": range(3), "queries": 40} | terms)
    store.insert(np.arange(700)[rows], K[rows], Y[rows])
    return seeded(store, KEY)


@pytest.fixture
def totals(monkeypatch):
    """Each sum that is about to get its noise."""
    seen, noisy = [], base.noisy
    monkeypatch.setattr(base, "noisy", lambda *x: (seen.append(x[1].copy()), noisy(*x))[1])
    return seen


@pytest.mark.parametrize("kind", ["labels", "values", "memory"])
@settings(max_examples=15)
@given(st.integers(0, 10**6), st.integers(1, 30))
def test_what_a_record_ever_adds_is_within_what_it_was_charged(kind, seed, expected):
    rng, seen, noisy = np.random.default_rng(seed), [], base.noisy
    terms = {"D": 2, "queries": expected, **BUDGET}
    if kind == "memory":
        store, values = memory.Store(None, r=2, **terms), lambda: ()
    elif kind == "labels":
        store, values = attention.Store(None, labels=[0, 1], **terms), lambda: [[rng.integers(2)]]
    else:
        store, values = attention.Store(None, Dv=3, **terms), lambda: [rng.choice([-9, 9], (1, 3))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "noisy", lambda *x: (seen.append(x[1].astype(object)), noisy(*x))[1])
        for _ in range(8):
            store.insert(["ann"], rng.normal(size=(1, 2)), *values())
            store.query(rng.normal(size=(rng.integers(1, 40), 2)))
            share = store.spent().shares["ann"]
            store.delete(["ann"])
    added = sum((x**2).sum() for x in seen) / base.WHOLE
    assert 0.95 * share <= added <= share <= 1
    assert share > 0


@pytest.mark.parametrize(
    ("terms", "apart"),
    [({"labels": [0, 1]}, 2**0.5), ({"Dv": 1}, 2), ({"Dv": 1, "adjacency": "add_remove"}, 1)],
)
def test_the_noise_is_that_of_one_release_of_the_whole_budget(terms, apart):
    store = attention.Store(None, D=2, **terms, **BUDGET)
    assert store._std == pytest.approx(apart * 2**25 * privacy.gaussian_multiplier(4, 1e-5))
    drawn = base.noisy(bytes(32), np.zeros(20_000, int), store._std)
    assert drawn.std() == pytest.approx(store._std, rel=0.02)


def test_a_record_changes_no_other_records_term(totals):
    """Without the first record, each other one has another place in its block."""
    for rows in (slice(None), slice(1, None), slice(1)):
        store = filled(rows=rows)
        store.query(Q[:25]), store.query(Q[25:])
    whole, rest, first = (np.concatenate(totals[i : i + 2]) for i in (0, 2, 4))
    assert first.any()
    np.testing.assert_array_equal(whole, rest + first)


def test_a_record_votes_for_its_own_label_or_for_none(totals):
    store = attention.Store(None, D=3, labels=["a", "b"], **BUDGET)
    store.insert(range(3), np.eye(3), ["b", "other", "a"])
    store.query(np.eye(3))
    np.testing.assert_array_equal(totals[0] > 0, [[0, 1], [0, 0], [1, 0]])


def test_an_answer_is_the_mean_value_of_the_records_that_point_its_way():
    rng, group = np.random.default_rng(0), np.arange(6000) % 3
    keys, V = np.eye(12)[group] + rng.normal(0, 0.03, (6000, 12)), rng.uniform(0, 2, (6000, 2))
    V[:, 0] += group
    store = seeded(attention.Store(None, D=12, Dv=2, values=(0, 5), queries=3, **BUDGET), KEY)
    store.insert(range(6000), 3 * keys, V)
    np.testing.assert_allclose(store.query(np.eye(3, 12)), [[1, 1], [2, 1], [3, 1]], atol=0.06)
    store = seeded(attention.Store(None, D=12, labels=["a", "b", "c"], queries=3, **BUDGET), KEY)
    store.insert(range(6000), keys, np.array(["c", "a", "b"])[group])
    np.testing.assert_allclose(store.query(np.eye(3, 12)), np.eye(3)[[2, 0, 1]], atol=0.01)


@pytest.mark.slow
@pytest.mark.guards
def test_memory_has_a_tenth_of_ratios_error():
    rng = np.random.default_rng(0)
    modes = 3.0 * np.array(list(itertools.product(range(5), range(10))))
    bank, queries = (rng.choice(modes, n) + rng.normal(0, 0.2, (n, 2)) for n in (20_000, 1000))
    truth, old = (
        memory.retrieve(KEY, bank, queries, r=1, method=name, **BUDGET)
        for name in ("clean", "ratio")
    )
    store = seeded(memory.Store(None, D=2, r=1, **BUDGET), KEY)
    store.insert(range(len(bank)), bank)
    errors = [
        np.mean((x - truth.answers) ** 2) for x in (store.query(queries), old.answers, queries)
    ]
    assert errors[0] < 0.1 * min(errors[1:])
    assert store.guarantee.mu == pytest.approx(old.guarantee.mu, rel=1e-5)


@pytest.mark.parametrize("there", [False, True])
def test_only_touched_records_pay_and_spending_outlasts_a_record(tmp_path, there):
    path = tmp_path / "new" / "store.db"
    if there:
        path.parent.mkdir(), path.touch(0o644)
    with attention.Store(path, D=2, labels=["a", "b"], queries=2, **BUDGET) as store:
        store.insert([7, "far away"], [[1, 0], [-1, 0]], ["a", "b"])
        store.query([[1, 0]])
        before = store.spent().shares
        store.delete([7, "far away"])
    assert before["7"] > 0.3
    assert before["far away"] == 0
    assert b"far away" not in path.read_bytes()
    assert path.stat().st_mode & 0o777 == 0o600
    with attention.Store(path) as store:
        assert str(store.spent()) == "0 records, and 1 queries answered."
        store.insert([7.0], [[0, 1]], ["b"])
        assert store.spent().shares == {"7": before["7"]}
    with pytest.raises(InputError, match="closed"):
        store.query([[1, 0]])


def test_two_handles_and_their_threads_lose_no_charge(tmp_path):
    one, alone = filled(tmp_path / "a"), filled()
    other = attention.Store(tmp_path / "a")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda store: store.query(Q[:1]), [one, other] * 6))
    for _ in range(12):
        alone.query(Q[:1])
    assert one.spent() == other.spent() == alone.spent()
    other.delete([3])
    assert "3" not in one.spent().shares


def test_noise_never_repeats():
    stores = [memory.Store(None, D=1, r=1, T=1, **BUDGET) for _ in range(2)]
    for store in stores:
        store.insert(range(5000), np.zeros((5000, 1)))
    assert len({store.query([[0.1]] * 9).tobytes() for store in stores}) == 2


def test_a_tables_columns_are_matched_by_name(tmp_path):
    store = memory.Store(tmp_path / "a", D=2, r=1, epsilon=math.inf, delta=1e-5)
    store.insert([1, 2], pd.DataFrame({"x": [5.0, 5.0], "y": [0.5, 0.5]}))
    found = memory.Store(tmp_path / "a").query(pd.DataFrame({"y": [0.25], "x": [5.25]}))
    np.testing.assert_allclose(found, [[5, 0.5]], atol=1e-3)


def test_swamping_and_old_age_are_foretold(caplog):
    store, small = filled(), filled(rows=slice(20))
    store._warned = small._warned = False
    store.query(Q)
    assert not caplog.text
    store.query(Q), small.query(Q)
    near = filled(queries=100)
    near._warned = False
    near.query(Q + 1)
    assert "a threshold near" in caplog.text
    assert "far past" in caplog.text
    assert "there are 20. What would help" in caplog.text


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda s, path: attention.Store(path, epsilon=5), "made with epsilon=4.0"),
        (lambda s, path: attention.Store(path, labels=[2, 1, 0]), "made with labels"),
        (lambda s, path: attention.Store(path.with_name("b")), "does not exist"),
        (lambda s, path: memory.Store(path), "a store of attention"),
        (lambda s, path: attention.Store(__file__), "not a dpjax store"),
        (lambda s, path: attention.Store(None, D=2, **BUDGET), "give labels"),
        (lambda s, path: s.insert([1, "1"], K[:2], Y[:2]), "given 2 times"),
        (lambda s, path: s.insert([0.5], K[:1], Y[:1]), "whole number"),
        (lambda s, path: s.insert([1, 2], K[:1], Y[:2]), "K must have"),
        (lambda s, path: s.insert([1], K[:1] * np.nan, Y[:1]), "row 0 of K"),
        (lambda s, path: s.delete([1, "nobody"]), "nothing was deleted"),
        (lambda s, path: s.query(Q[:, :3]), "Q must have"),
        (lambda s, path: jax.jit(s.query)(Q), "under jit"),
        (lambda s, path: pickle.dumps(s), "cannot be copied"),
        (lambda s, path: memory.Store(None, D=1, r=1, **BUDGET).insert([1], [[1e9]]), "offset"),
    ],
)
def test_misuse_is_named_and_changes_nothing(tmp_path, misuse, message):
    store = filled(tmp_path / "a", slice(5))
    before = store.spent()
    with pytest.raises(InputError, match=message):
        misuse(store, tmp_path / "a")
    assert store.spent() == before
    assert [x.name for x in tmp_path.iterdir()] == ["a"]


def test_a_newer_format_is_refused(tmp_path):
    filled(tmp_path / "a", slice(5)).close()
    sqlite3.connect(tmp_path / "a").execute("PRAGMA user_version = 3")
    with pytest.raises(InputError, match="upgrade"):
        attention.Store(tmp_path / "a")


ASKER = """
import os, sys
from dpjax import attention
for _ in sys.stdin:  # importing is slow, so each victim is forked before JAX starts
    if not (child := os.fork()):
        attention.store.store.is_compiling = lambda: False
        store, said = attention.Store(sys.argv[1]), os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND)
        print(os.getpid(), flush=True)
        while True:
            store.query([[1.0, 0.0]])
            os.write(said, b".")
    os.waitpid(child, 0)
"""


@pytest.mark.slow
def test_after_100_kills_no_answer_left_uncharged(tmp_path):
    path, said, rng = tmp_path / "a", tmp_path / "said", np.random.default_rng(0)
    terms = {"D": 2, "labels": [0, 1], "queries": 10**5, **BUDGET}
    store, twin = attention.Store(path, **terms), attention.Store(None, **terms)
    for each in (store, twin):
        each.insert(range(5000), np.eye(2)[[0] * 5000], [0] * 5000)
    said.touch()
    command, pipes = [sys.executable, "-c", ASKER, path, said], {"stdin": -1, "stdout": -1}
    with subprocess.Popen(command, **pipes) as one, subprocess.Popen(command, **pipes) as other:
        for kills in range(2, 102, 2):
            for parent in (one, other):
                parent.stdin.write(b"\n"), parent.stdin.flush()
            children = [int(parent.stdout.readline()) for parent in (one, other)]
            enough = said.stat().st_size + 3
            for _ in range(6000):  # a busy machine is slow to answer
                if said.stat().st_size >= enough:
                    break
                time.sleep(0.01)
            assert said.stat().st_size >= enough  # no kill has locked the store
            for child in children:
                time.sleep(rng.uniform(0, 0.08))
                os.kill(child, 9)
            time.sleep(0.02)
            answers = said.stat().st_size
            assert answers <= store.spent().queries <= answers + kills
    for _ in range(store.spent().queries):
        twin.query([[1.0, 0.0]])
    assert store.spent() == twin.spent()


def transcripts(family, size, present, games=128):
    """Of games that share a store, and yet no record. `size` is the record's value, or offset.

    In each, the adversary asks where the record may be, moves by what it has seen, and has the
    record deleted and put in again. It sees the noisy sums, which tell more than the answers.
    """
    terms = {"queries": games, "epsilon": 1, "delta": 1e-3, "adjacency": "add_remove"}
    if family is memory:
        places, terms = 5.0 * np.arange(games)[:, None], terms | {"D": 1, "r": 1, "T": 1}
        record = [places + 0.99 * size]
    else:
        places, terms = np.eye(games), terms | {"D": games, "Dv": 1}
        record = [places, np.full((games, 1), size)]
    for seed in itertools.count(present, 2):
        seen, noisy, lean = [], base.noisy, 0
        store = seeded(family.Store(None, **terms), privacy.seeded_key(seed))
        with pytest.MonkeyPatch.context() as patch, store:
            patch.setattr(base, "noisy", lambda *x, f=noisy, y=seen: (y.append(f(*x)), y[-1])[1])
            for _ in range(36 if family is memory else 12):
                if present:
                    store.insert(range(games), *record)
                store.query(places + lean)
                lean = 0.002 * (seen[-1][:, -1:] < 0)
                store.delete(range(games * present))
        yield from np.hstack(seen) / store._std


def uncharged_count(monkeypatch, family):
    def charge(accounts, wished, clock):
        # In these games a memory is in one gate at most.
        return real(accounts, (wished - 1 / 16).clip(0) if family is memory else 0 * wished, clock)

    real = base.charge
    monkeypatch.setattr(base, "charge", charge)


def renewed_budget(monkeypatch, family):
    def remove(self, ids):
        with self.books(family.Store._dtype) as books:
            books.accounts[:] = 0
            books.asked += 1e-9  # or nothing is saved
        real(self, ids)

    real = Records.remove
    monkeypatch.setattr(Records, "remove", remove)


@pytest.mark.slow
@pytest.mark.parametrize("family", [attention, memory])
@pytest.mark.parametrize("fault", [None, uncharged_count, renewed_budget])
def test_an_adaptive_audit_catches_only_the_faults(monkeypatch, family, fault):
    if fault:
        fault(monkeypatch, family)
    found = []
    for size in (0, 1):
        games = [transcripts(family, size, present) for present in (0, 1)]
        promise = {"epsilon": 1, "delta": 1e-3, "runs": 10_000, "host": True}
        found.append(
            audit(lambda _, x, games=games: next(games[int(x)]), 0, 1, from_inside=False, **promise)
        )
    assert any(each.violated for each in found) == bool(fault), [x.lower_bound for x in found]
    assert found[1].lower_bound > 0.2  # the adversary does see the record
