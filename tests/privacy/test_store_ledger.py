"""A store is charged to the ledger once, when it is made or taken up."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest

from dpjax import InputError, attention, memory, privacy
from dpjax.privacy.ledger import open_ledger

pytestmark = pytest.mark.usefixtures("dpjax")  # for an empty folder and an empty ledger

OLD = Path(__file__).parents[1] / "stored" / "store-1.db"
TERMS = {"D": 2, "r": 1, "epsilon": 1, "delta": 1e-6}


def charges(name=None):
    with open_ledger() as ledger:
        found = ledger.charges if name is None else ledger.charges_of(name)
    return [charge.guarantee for charge in found]


def test_a_store_is_charged_once_wherever_it_goes(dpjax):
    store = memory.Store("a", **TERMS)
    store.insert([1], [[0, 0]]), store.query([[0, 0]])
    memory.Store("a", **TERMS).query([[0, 0]])
    memory.Store(shutil.copy("a", "b")).take_up()
    assert charges() == [store.guarantee]
    assert "memory store" in dpjax("budget", "b").out


def test_a_new_store_at_the_same_path_is_the_same_data_set():
    memory.Store("a", **TERMS, budget=1.2)
    memory.Store("a", **TERMS, budget=1.2).query([[0, 0]])  # the same program, run again
    Path("a").unlink()
    with pytest.raises(InputError, match="past its budget"):
        memory.Store("a", **TERMS)
    assert not Path("a").exists()


def test_a_budget_holds_though_its_store_is_refused():
    with pytest.raises(InputError, match="past its budget"):
        memory.Store("a", **TERMS, dataset="ward", budget=0.5)
    with pytest.raises(InputError, match="past its budget"):
        attention.Store("b", D=2, Dv=1, epsilon=1, delta=1e-6, dataset="ward")
    assert charges() == []


def test_a_store_counts_in_a_data_set_that_is_named_later():
    guarantee = memory.Store("a", **TERMS).guarantee
    Path("a").rename("b")
    memory.Store("b", dataset="ward")
    assert charges("ward") == charges() == [guarantee]
    with pytest.raises(InputError, match="past its budget"):
        privacy.charge(guarantee, dataset="ward", budget=1.2)


@pytest.mark.parametrize("budget", [None, 0.5])
def test_a_store_cannot_join_a_data_set_that_has_no_room_for_it(budget):
    memory.Store("a", **TERMS)
    privacy.charge(earlier := privacy.Guarantee(0.1, 0, "row"), dataset="ward", budget=0.5)
    with pytest.raises(InputError, match="past its budget"):
        memory.Store("a", dataset="ward", budget=budget)
    assert charges("ward") == [earlier]


@pytest.fixture
def add(dpjax):
    """Return `dpjax store add`, for one of two tables."""
    for number in (1, 2):
        Path(f"{number}.csv").write_text(f"who,k0\na,0.{number}\nb,0.5\n")

    def run(store, table, *words):
        terms = ["id=who", "r=1", "epsilon=1", "delta=1e-6"]
        return dpjax("store", "add", store, f"data={table}.csv", *terms, *words)

    return run


@pytest.mark.parametrize("named", [[], ["dataset=other"]])
@pytest.mark.parametrize("store", ["old", "new"])
def test_a_tables_budget_holds_whichever_store_it_goes_into(add, store, named):
    assert add("old", 1).status == 0
    privacy.charge(privacy.Guarantee(0.1, 0, "row"), file="2.csv", dataset="ward", budget=0.5)
    assert "past its budget" in add(store, 2, *named).err
    assert len(charges("ward")) == 1
    assert memory.Store("old").spent().shares.keys() == {"a", "b"}
    assert not Path("new").exists()


@pytest.mark.parametrize("named", [[], ["dataset=clinic"]])
def test_a_stores_charge_stays_with_each_of_its_tables(add, named):
    assert [add("a", table, *named).status for table in (1, 2, 2)] == [0, 0, 0]
    assert len(charges()) == 1
    for table in (1, 2):
        copy, cost = shutil.copy(f"{table}.csv", f"copy{table}"), privacy.Guarantee(0.5, 0, "row")
        with pytest.raises(InputError, match="past its budget"):
            privacy.charge(cost, file=copy, dataset=f"ward{table}", budget=1.2)


@pytest.mark.parametrize("fault", ["colour=red", "columns=[absent]"])
def test_a_budget_outlasts_the_refusal_of_its_table(add, fault):
    assert add("a", 1, "budget=0.5", fault).status == 2
    assert "past its budget" in add("a", 1).err


@pytest.mark.parametrize("path", ["a", None])
def test_a_large_delta_is_refused(path):
    with pytest.raises(InputError, match="over 1e-05"):
        memory.Store(path, **TERMS | {"delta": 2e-5}, dataset="ward")
    assert not Path("a").exists()


def test_an_old_store_is_charged_when_it_is_taken_up():
    store = attention.Store(shutil.copy(OLD, "a"))
    with pytest.raises(InputError, match="past its budget"):
        store.take_up(dataset="ward", budget=0.5)
    with pytest.raises(InputError, match="take_up"):
        store.query([[1, 0]])
    assert charges() == []
    store.take_up(budget=1), store.take_up()
    assert charges("ward") == [store.guarantee]


def test_an_old_store_with_a_large_delta_opens_and_is_not_taken_up():
    with contextlib.closing(sqlite3.connect(shutil.copy(OLD, "a"))) as db, db:
        db.execute("UPDATE store SET terms = replace(terms, '1e-05', '0.001')")
    store = attention.Store("a")
    with pytest.raises(InputError, match="over 1e-05"):
        store.take_up()
    assert store.spent().shares["near"] > 0


def test_a_store_is_charged_on_the_machine_that_it_moves_to(monkeypatch, tmp_path):
    with monkeypatch.context() as away:
        away.setenv("XDG_STATE_HOME", str(tmp_path / "away"))
        store = memory.Store("a", **TERMS)
    address = privacy.store_address()
    with monkeypatch.context() as away:
        away.setenv("XDG_STATE_HOME", str(tmp_path / "away"))
        store.hand_over(address)
    assert charges() == []
    store.take_up()
    assert charges() == [store.guarantee]


def test_a_store_in_memory_leaves_nothing_unless_a_data_set_is_named():
    with memory.Store(None, **TERMS | {"delta": 1e-3}) as store:
        store.insert([1], [[0, 0]]), store.query([[0, 0]]), store.delete([1])
    assert not Path("state").exists()
    assert charges() == []
    assert [memory.Store(None, **TERMS, dataset="ward").guarantee] == charges("ward")
    with pytest.raises(InputError, match="needs dataset"):
        memory.Store(None, **TERMS, budget=1)


def test_a_store_without_noise_has_no_data_set():
    with pytest.raises(InputError, match="no guarantee"):
        memory.Store("a", **TERMS | {"epsilon": float("inf")}, dataset="ward")
    assert not Path("a").exists()
