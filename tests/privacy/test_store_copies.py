"""Whatever happens to a store's file, no budget is spent twice and no deleted record stays."""

import concurrent.futures
import contextlib
import itertools
import os
import re
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dpjax import InputError, attention, memory, privacy
from dpjax.privacy import store_file, store_witness

STORED = Path(__file__).parents[1] / "stored"
TERMS = {"D": 2, "r": 5, "T": 1, "epsilon": 4, "delta": 1e-6, "queries": 20}
BANK, QUERY = np.random.default_rng(0).normal(size=(500, 2)), [[0.0, 0.0]]


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """Goes to the machine of that name. They differ in their state folders."""

    def go_to(name):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / name))
        return privacy.store_address()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    go_to("home")
    return go_to


def used(path="a", size=20):
    store = memory.Store(path, **TERMS)
    store.insert(range(size), BANK[:size])
    store.query(QUERY)
    return store


def answers(path):
    try:
        memory.Store(path).query(QUERY)
    except InputError:
        return False
    return True


def assert_refuses(store, reason):
    """No edit makes it answer, and the owner can still see and delete its records."""
    before = store.spent()
    store.delete([3])
    assert "3" not in store.spent().shares
    store.insert([3], BANK[:1])
    with pytest.raises(InputError, match=reason):
        store.query(QUERY)
    assert store.spent() == before
    assert before.shares["3"] > 0


@pytest.mark.parametrize("restore", [shutil.copyfile, os.replace])  # in place, or a new inode
@pytest.mark.parametrize("change", [lambda s: s.query(QUERY), lambda s: s.delete([1])])
def test_a_restored_backup_refuses(machine, restore, change):
    store = used()
    shutil.copy("a", "backup")
    change(store)
    shutil.copy("a", "newest")
    restore("backup", "a")
    for handle in (store, memory.Store("a"), memory.Store("a", **TERMS)):
        assert_refuses(handle, "restored backup")
    with pytest.raises(InputError, match="restored backup"):
        store.take_up()
    with pytest.raises(InputError, match="restored backup"):
        store.hand_over(privacy.store_address())
    restore("newest", "a")
    store.query(QUERY)


def test_a_copy_refuses_whichever_is_used_first(caplog):
    store = used()
    copy = memory.Store(shutil.copy("a", "b"))
    assert_refuses(copy, "is a copy of")
    assert "only b was changed" in caplog.text
    store.query(QUERY)
    assert_refuses(copy, "old copy")
    assert answers("a")


def test_a_copy_that_is_taken_up_answers_in_the_originals_place():
    store = used()
    copy = memory.Store(shutil.copy("a", "b"))
    copy.take_up()
    assert_refuses(store, "is a copy of")
    copy.query(QUERY)
    with pytest.raises(InputError, match="old copy"):
        store.take_up()
    assert copy.spent().queries == 2


def test_a_renamed_or_linked_store_goes_on():
    store = used()
    Path("folder").mkdir()
    Path("a").rename("folder/b ?#%é")
    with pytest.raises(InputError, match="open its new path"):
        store.query(QUERY)
    Path("link").symlink_to("folder/b ?#%é")
    assert answers("folder/b ?#%é")
    assert answers("link")
    assert memory.Store("link").spent().queries == 3


def test_another_store_in_its_place_is_noticed():
    store = used()
    used("b")
    shutil.copyfile("b", "a")
    with pytest.raises(InputError, match="replaced by another store"):
        store.query(QUERY)


def test_a_copy_refuses_on_another_machine(machine):
    store = used()
    machine("away")
    assert_refuses(store, "not known to the state folder")
    with pytest.raises(InputError, match="not known to the state folder"):
        store.take_up()


def test_a_damaged_witness_stops_queries_alone():
    store = used()
    (file,) = Path("home/dpjax/stores").glob("*.json")
    file.write_bytes(file.read_bytes()[:30])
    assert_refuses(store, "witness of this store, is damaged")


def test_a_store_is_handed_over_and_back_and_answers_in_one_place(machine):
    away, _, home = machine("away"), machine("third"), machine("home")
    store = used()
    spent = store.spent()
    shutil.copy("a", "before")
    with pytest.raises(InputError, match="not an address"):
        store.hand_over(away[1:])
    store.hand_over(away)
    shutil.copy("a", "sent"), shutil.copy("a", "sent twice")

    def refused(*paths):
        for path in paths:
            assert not answers(path)
            with pytest.raises(InputError, match="cannot be taken up"):
                memory.Store(path).take_up()
            with pytest.raises(InputError, match="cannot be handed over"):
                memory.Store(path).hand_over(home)

    refused("a", "before")
    machine("third")
    refused("sent")
    machine("away")
    sent = memory.Store("sent")
    assert_refuses(sent, "take_up")
    sent.take_up()
    assert sent.spent() == spent
    assert not answers("sent twice")
    assert answers("sent")
    refused("sent twice", "before")
    sent.hand_over(home)
    assert not answers("sent")
    machine("home")
    sent.take_up()
    assert answers("sent")
    refused("a", "before", "sent twice")
    assert sent.spent().queries == 3


def test_of_copies_that_race_to_answer_no_charge_is_lost():
    used()
    paths = [shutil.copy("a", f"copy {i}") for i in range(4)]

    def race(path):
        store, answered = memory.Store(path), 0
        for _ in range(3):
            with contextlib.suppress(InputError):
                store.take_up()
                answered += len(store.query(QUERY))
        return answered

    before = memory.Store("a").spent().queries
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        answered = sum(pool.map(race, paths))
    (newest,) = filter(answers, paths)
    assert memory.Store(newest).spent().queries == before + answered + 1


class Killed(BaseException):
    pass


def killed_at(step, action):
    """Stops `action` just before or after one of its writes. Says whether it had that many."""
    steps = itertools.count()

    def mortal(write):
        def wrapper(*args, **kwargs):
            if next(steps) == step:
                raise Killed
            write(*args, **kwargs)
            if next(steps) == step:
                raise Killed

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store_witness, "write", mortal(store_witness.write))
        patch.setattr(store_file, "write_head", mortal(store_file.write_head))
        try:
            action()
        except Killed:
            return True
    return False


@pytest.mark.parametrize("step", range(4))
def test_kills_in_a_query_neither_refund_nor_lock_out(step):
    store = used()
    shutil.copy("a", "before")
    for _ in range(3):
        assert killed_at(step, lambda: store.query(QUERY))
    shutil.copy("a", "killed")
    store.query(QUERY)
    assert store.spent().queries == (2 if step < 2 else 5)
    for backup in ("before", "killed"):
        shutil.copyfile(backup, "a")
        assert not answers("a")


@pytest.mark.parametrize("step", range(8))
def test_a_kill_while_a_store_is_made_is_made_good(step):
    assert killed_at(step, lambda: memory.Store("a", **TERMS))
    assert used().spent().queries == 1


@pytest.mark.parametrize("step", range(4))
def test_a_kill_in_a_move_leaves_one_store(machine, step):
    away, _ = machine("away"), machine("home")
    store = used()
    shutil.copy("a", "before")
    assert killed_at(step, lambda: store.hand_over(away))
    store.hand_over(away)
    machine("away")
    assert killed_at(step, store.take_up)
    store.take_up()
    assert answers("a")
    machine("home")
    assert not answers("a")
    shutil.copyfile("before", "a")
    assert not answers("a")


def outcome(content):
    """What a file at the store's own path shows, once a deleted record is back, or None."""
    Path("a").write_bytes(content)
    try:
        store = memory.Store("a", **TERMS)
        store.insert([0], BANK[:1])
        with store._records.books(float) as books:
            return books.ids, books.rows.tobytes(), books.accounts.tobytes(), books.asked
    except (InputError, OSError):
        return None


@pytest.mark.parametrize("stride", [1009, pytest.param(7, marks=pytest.mark.slow)])
def test_a_cut_or_damaged_file_refuses_or_is_unharmed(monkeypatch, stride):
    used(size=300).delete([0])
    monkeypatch.setattr(store_witness, "write", lambda *_: None)  # so that each case starts alike
    whole = Path("a").read_bytes()
    expected, refused = outcome(whole), 0
    assert expected
    for place in range(0, len(whole), stride):
        assert outcome(whole[:place]) is None
        found = outcome(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        assert found in (None, expected), place
        refused += found is None
    assert refused


def test_a_write_that_lost_its_journal_refuses_or_is_whole():
    store = used(size=300)
    old = Path("a").read_bytes()
    store.query(QUERY)
    new, spent = Path("a").read_bytes(), store.spent()
    pages = [slice(first, first + 4096) for first in range(0, len(new), 4096)]
    changed = [page for page in pages[1:] if old[page] != new[page]]
    assert len(changed) > 1
    for page in changed:
        torn = bytearray(new)
        torn[page] = old[page]
        Path("a").write_bytes(torn)
        assert not answers("a")
    Path("a").write_bytes(new)
    assert store.spent() == spent


def test_no_byte_of_a_deleted_or_replaced_record_stays():
    """Edits in this pattern make SQLite move rows of changing size between its pages."""
    rng, store = np.random.default_rng(0), memory.Store("a", **TERMS | {"D": 80, "r": 1024})
    names = np.array([f"id{i:04}" + "x" * (i * 7919 % 30) for i in range(400)])
    marks, rows = itertools.count(0x15A000), {}  # a row's mark fills it, in whole steps
    for top in range(40, 401, 40):
        for name in (chosen := rng.choice(names[:top], rng.integers(top), replace=False)):
            rows[name] = next(marks)
        store.insert(chosen, np.outer([rows[name] for name in chosen], np.ones(80)))
        store.delete(gone := rng.choice(list(rows), len(rows) // 2, replace=False))
        rows = {name: mark for name, mark in rows.items() if name not in gone}
        content = b"".join(file.read_bytes() for file in Path().glob("a*"))
        assert set(re.findall(rb"id\d{4}", content)) == {name[:6].encode() for name in rows}
        found = re.findall(rb"(..\x15\x00)\1", content, re.DOTALL)
        assert {int.from_bytes(mark, "little") for mark in found} == set(rows.values())


def test_a_store_of_version_1_opens_whole_and_answers_once_taken_up(machine):
    """The numbers are those that dpjax 0.1.0 gave, before it deleted every third record."""
    for name in "ab":
        shutil.copy(STORED / "store-1-memory.db", name)
    store = memory.Store("a")
    assert store.spent().queries == 10
    assert sum(store.spent().shares.values()) == pytest.approx(136.92057512386012, rel=1e-12)
    with pytest.raises(InputError, match="take_up"):
        store.query(QUERY)
    store.insert([f"person {i}" for i in range(0, 300, 3)], BANK[:100])
    assert store.spent().shares["person 0"] == 0.573720358494139
    assert sum(store.spent().shares.values()) == pytest.approx(204.48129882374403, rel=1e-12)
    store.take_up()
    far = store.query(pd.DataFrame({"y": [50.0], "x": [90.0]}))
    np.testing.assert_allclose(far, [[90, 50]], atol=2.1)
    with pytest.raises(InputError, match="old copy"):
        memory.Store("b").take_up()
    machine("away")
    with pytest.raises(InputError, match="not known"):
        store.take_up()


def test_a_read_only_store_of_version_1_opens_unchanged(monkeypatch):
    old = Path(shutil.copy(STORED / "store-1-memory.db", "a")).read_bytes()
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write whatever the mode
    store = memory.Store("a")
    with pytest.raises(OSError, match="read-only"):
        store.delete(["person 1"])
    assert store.spent().shares["person 1"] == 0.6897671068668094
    assert Path("a").read_bytes() == old


def test_the_migration_keeps_every_row():
    with contextlib.closing(sqlite3.connect(shutil.copy(STORED / "store-1-memory.db", "a"))) as db:
        rows = dict(db.execute("SELECT id, row FROM records WHERE id NOTNULL"))
    with memory.Store("a")._records.books(np.int32, charge=False) as books:
        assert dict(zip(books.ids, map(np.ndarray.tobytes, books.rows), strict=True)) == rows


def test_an_attention_store_of_version_1_opens():
    with attention.Store(shutil.copy(STORED / "store-1.db", "a")) as store:
        assert (store.labels, store.guarantee.adjacency) == (("no", "yes"), "replace-one")
        store.insert(["gone"], [[1, 0]], ["no"])
        shares = store.spent().shares
        assert shares["gone"] == shares["near"] > shares["far"] == 0
        store.take_up()
        assert store.query([[1, 0]]).sum() == pytest.approx(1)


@pytest.mark.parametrize("lost", [1, 2000, 4096])
def test_a_store_of_version_1_that_was_cut_short_is_refused(lost):
    Path("a").write_bytes((STORED / "store-1-memory.db").read_bytes()[:-lost])
    with pytest.raises(InputError, match="damaged"):
        memory.Store("a")
