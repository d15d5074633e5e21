"""Budgets on the command line, and a ledger that no crash leaves behind its releases."""

import errno
import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest

from dpjax import InputError, attention, generation, memory, noisyhead, privacy, text
from dpjax.privacy import ledger, release

STORED = Path(__file__).parents[1] / "stored"
MEMORY = ["release", "memory", "data=bank.npy", "queries=queries.npy", "r=1", "T=1", "delta=1e-5"]
ATTENTION = ["release", "attention", "data=kv.npz", "keys=[0, 1]", "values=1", "delta=1e-5"]


@pytest.fixture(autouse=True)
def _data(dpjax):
    rows = np.random.default_rng(0).random((50, 1), np.float32)
    np.save("bank.npy", rows)
    np.save("queries.npy", np.float32([[0.5]]))
    np.savez("kv.npz", K=rows, V=rows)


def memory_of(name):
    return [word.replace("bank", name) for word in MEMORY]


def charges():
    with ledger.open_ledger() as opened:
        return opened.charges


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_families_share_a_budget_composed_tightly(dpjax):
    """Gaussian releases at ε=1 cost 1, 1.47, 1.84 and then 2.15."""
    shared = ["epsilon=1", "dataset=ward"]
    assert dpjax(*MEMORY, *shared, "budget=2", "out=a").status == 0
    assert dpjax(*ATTENTION, *shared, "out=b").status == 0
    assert dpjax(*MEMORY, *shared, "budget=2", "out=c").status == 0
    for budget in (["budget=2"], []):
        refused = dpjax(*ATTENTION, *shared, *budget, "out=d")
        assert refused.status == 2
        assert "epsilon=2.155" in refused.err
    assert not Path("d").exists()
    assert "take ward to" in dpjax(*MEMORY, "epsilon=1", "out=other").err
    np.save("other.npy", np.ones((50, 1)))
    assert dpjax(*memory_of("other"), "epsilon=1", "out=other").status == 0
    ward, other = dpjax("budget").out.splitlines()
    assert "budget of epsilon=2, and has spent in 3 releases: (epsilon=1.835" in ward
    assert other.startswith(f"{Path('other.npy').resolve()} has no budget")
    assert dpjax("budget", "ward").out.count("\n") == 4
    assert "did you mean 'ward'" in dpjax("budget", "wards").err
    assert dpjax(*ATTENTION, *shared, "budget=inf", "out=d").status == 0
    assert "ward has no budget" in dpjax("budget").out


def test_a_lax_delta_does_not_lower_the_total(dpjax):
    assert dpjax(*MEMORY, "epsilon=1", "budget=1.2", "out=a").status == 0
    assert "past its budget" in dpjax(*MEMORY[:-1], "delta=0.01", "epsilon=0.5", "out=b").err


@pytest.mark.parametrize(
    "fault", ["epsilon=9", "epsilon=x", "colour=red", "seed=1", "out=queries.npy"]
)
def test_a_budget_outlasts_the_refusal_of_its_release(dpjax, fault):
    words = dict(word.split("=") for word in ["epsilon=1", "out=a", fault, "budget=1"])
    assert dpjax(*MEMORY, *map("=".join, words.items())).status == 2
    assert "budget of epsilon=1, and has spent nothing" in dpjax("budget", "bank.npy").out
    assert "past its budget" in dpjax(*MEMORY, "epsilon=2", "out=a").err


@pytest.mark.parametrize("named", [[], ["dataset=ward"]])
@pytest.mark.parametrize("move", [shutil.copy, shutil.move])
def test_a_budget_follows_its_file(dpjax, move, named):
    assert dpjax(*MEMORY, "epsilon=1", "budget=1.5", *named, "out=a").status == 0
    move("bank.npy", "moved.npy")
    assert dpjax(*memory_of("moved"), "epsilon=1", "out=b").status == 0
    np.save("moved.npy", np.ones((50, 1)))
    assert "past its budget" in dpjax(*memory_of("moved"), "epsilon=1", "out=c").err


def test_a_budget_follows_its_file_through_gzip(dpjax):
    Path("packed.npy").write_bytes(gzip.compress(Path("bank.npy").read_bytes()))
    assert dpjax(*MEMORY, "epsilon=1", "budget=1.2", "out=a").status == 0
    assert "past its budget" in dpjax(*memory_of("packed"), "epsilon=1", "out=b").err


def test_a_pipe_needs_a_name_to_be_charged_to(dpjax):
    def piped(*words):
        end, start = os.pipe()
        os.write(start, Path("bank.npy").read_bytes()), os.close(start)
        with os.fdopen(end):
            asked = [word.replace("bank.npy", f"/dev/fd/{end}") for word in MEMORY]
            return dpjax(*asked, "epsilon=1", "budget=1.2", *words)

    assert "dataset=NAME" in piped("out=a").err
    assert piped("dataset=ward", "out=a").status == 0
    assert "past its budget" in piped("dataset=ward", "out=b").err


def test_the_ledger_does_not_move_with_the_working_folder(dpjax, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "~/state")  # as a Dockerfile leaves it
    assert "XDG_STATE_HOME" in dpjax(*MEMORY, "epsilon=1", "out=a").err
    assert not Path("a").exists()


def test_a_charge_takes_numpys_numbers_and_checks_its_size():
    guarantee = privacy.Guarantee(np.float32(0.5), np.float32(0), "row")
    with pytest.raises(InputError, match="N must be"):
        privacy.charge(privacy.Guarantee(1, 0.01, "row"), dataset="ward", N=-1)
    privacy.charge(guarantee, dataset="ward", N=np.int64(10))
    assert [charge.guarantee for charge in charges()] == [guarantee]


def test_a_name_that_comes_later_takes_over_the_budget(dpjax):
    assert dpjax(*MEMORY, "epsilon=1", "budget=1.5", "out=a").status == 0
    assert dpjax(*MEMORY, "epsilon=1", "dataset=ward", "out=b").status == 0
    assert "past its budget" in dpjax(*ATTENTION, "epsilon=1", "dataset=ward", "out=c").err
    (line,) = dpjax("budget").out.splitlines()
    assert line.startswith("ward has a budget of epsilon=1.5, and has spent in 2 releases")


def test_a_second_name_escapes_no_budget(dpjax):
    assert dpjax(*MEMORY, "epsilon=1", "budget=1.5", "dataset=ward", "out=a").status == 0
    assert dpjax(*MEMORY, "epsilon=1", "dataset=other", "out=b").status == 0
    refused = dpjax(*MEMORY, "epsilon=1", "dataset=third", "budget=9", "out=c")
    assert "take ward to (epsilon=1.835" in refused.err


@pytest.mark.parametrize(("delta", "status"), [(0.9, 2), (0.0021, 2), (0.002, 0)])
def test_delta_is_at_most_one_over_the_records(dpjax, delta, status):
    np.save("bank.npy", np.ones((500, 1)))
    assert dpjax(*MEMORY[:-1], f"delta={delta}", "epsilon=1", "budget=1", "out=a").status == status
    assert len(charges()) == (status == 0)


def test_python_refuses_a_large_delta_too(tiny):
    rows, lax = np.linspace(0, 1, 500)[:, None], {"epsilon": 1, "delta": 0.003}
    prompts = noisyhead.Prompts(rows[:, None], rows, rows, rows[:, 0])
    hidden = {"epsilon": 1, "delta": 1e-4, "method": "slots", "adjacency": "add_remove"}
    plan = {"N": 500, "steps": 1, "batch_size": 10, "clip": 1}
    train = privacy.dpsgd(lambda w, x: w @ x, np.zeros(1), optax.sgd(1), **plan, **lax)
    empty = privacy.Guarantee(1, 0.9, "row")
    for call in (
        lambda key: train(key, rows),
        lambda key: privacy.Mechanism(lambda key, x: x, empty)(key, rows),
        lambda key: jax.jit(privacy.Mechanism(lambda key, x: x, empty).__call__)(key, rows),
        lambda key: memory.mechanism(N=500, D=1, r=1, **lax)(key, (rows, rows[:1])),
        lambda key: noisyhead.mechanism(N=500, L=1, D=1, **lax)(key, prompts),
        lambda key: generation.write_notes(key, ["a"], ["It is"], **lax),
        lambda key: generation.answer(key, ["a"], "It is", reader=generation.Reader(tiny), **lax),
        lambda _: privacy.save("a", privacy.OwnRelease(rows, family="memory", guarantee=empty)),
        lambda key: noisyhead.fit(key, prompts, **lax),
        lambda key: memory.retrieve(key, rows, [[2.0]], r=1, **lax),
        lambda key: attention.release(key, rows, rows, **lax),
        lambda key: attention.release(key, rows, ["a"] * 500, labels="private", **lax),
        lambda key: attention.release(key, rows, rows, **hidden),
    ):
        with pytest.raises(InputError, match="choose a smaller delta"):
            call(privacy.fresh_key())


def test_a_budget_limits_the_total_delta():
    each = privacy.Guarantee(0.1, 4e-4, "row")
    for _ in range(2):
        privacy.charge(each, dataset="ward", budget=1, N=1000)
    with pytest.raises(InputError, match=r"delta=0\.0012, which is over 0\.001"):
        privacy.charge(each, dataset="ward", N=1000)


def test_python_shares_the_commands_ledger(dpjax):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"who": np.arange(60) // 3, "x": rng.random(60), "y": rng.random(60)})
    table.to_csv("visits.csv", index=False)
    asked = {"task": "who", "target": "y", "epsilon": 1, "delta": 1e-5, "method": "scalar"}
    noisyhead.fit_table(privacy.seeded_key(0), "visits.csv", **asked)
    assert not charges()
    noisyhead.fit_table(privacy.fresh_key(), "visits.csv", budget=1.2, **asked)
    words = [f"{key}={value}" for key, value in asked.items()]
    refused = dpjax("release", "noisyhead", "data=visits.csv", *words, "out=a")
    assert "past its budget" in refused.err
    with pytest.raises(InputError, match="past its budget"):
        noisyhead.fit_table(privacy.fresh_key(), Path("visits.csv"), **asked)
    with pytest.raises(InputError, match="needs dataset"):
        noisyhead.fit_table(privacy.fresh_key(), table, budget=1, **asked)
    noisyhead.fit_table(privacy.fresh_key(), table, dataset="clinic", **asked)
    assert "clinic has no budget, and has spent in 1 release" in dpjax("budget").out


def test_a_file_keeps_its_charges_through_edits_and_links(dpjax):
    assert dpjax(*MEMORY, "epsilon=1", "budget=1", "out=a").status == 0
    np.save("bank.npy", np.ones((50, 1)))
    Path("link.npy").symlink_to("bank.npy")
    linked = [word.replace("bank", "link") for word in MEMORY]
    assert "past its budget" in dpjax(*linked, "epsilon=1", "out=b").err
    assert "in 1 release:" in dpjax("budget", "link.npy").out


@pytest.mark.parametrize("bad", ["budget=0", "budget=-1", "budget=nan", "dataset=' '"])
def test_bad_keys_are_named(dpjax, bad):
    outcome = dpjax(*MEMORY, "epsilon=1", bad, "out=a")
    assert outcome.status == 2
    assert bad.split("=")[0] in outcome.err
    assert not charges()


def test_adjacencies_are_kept_apart():
    one, other = (privacy.Guarantee(1, 0, "row", each) for each in ("replace-one", "add_remove"))
    for guarantee in (one, other, one):
        privacy.charge(guarantee, dataset="ward")
    assert [total.epsilon for total in ledger.totals(charges())] == [2, 1]
    with pytest.raises(InputError, match="do not add up"):
        privacy.charge(other, dataset="ward", budget=100)


def test_no_release_without_its_charge(dpjax, monkeypatch, tiny):
    Path("a.txt").write_text("Ann met Ben")
    monkeypatch.setattr(ledger, "write_atomic", full_disk)
    sanitize = ["sanitize", "a.txt", "--protect", "none", "--epsilon", 3, "--embeddings", tiny]
    for words in ([*MEMORY, "epsilon=1", "out=a"], sanitize, [*sanitize, "--release", "a"]):
        outcome = dpjax(*words)
        assert (outcome.status, outcome.out) == (1, "")
        assert not Path("a").exists()


def test_a_release_that_cannot_be_written_costs_nothing(dpjax, monkeypatch):
    monkeypatch.setattr(release, "write_new", full_disk)
    assert dpjax(*MEMORY, "epsilon=1", "out=a").status == 1
    assert not charges()


def test_text_has_a_budget_too(dpjax, tiny):
    Path("a.txt").write_text("Ann met Ben")
    sanitize = [
        "sanitize",
        "a.txt",
        "--protect",
        "none",
        "--epsilon",
        3,
        "--embeddings",
        tiny,
        "--budget",
        7,
    ]
    saved = [*sanitize, "--release", "a"]
    assert [dpjax(*words).status for words in (saved, sanitize, sanitize, saved)] == [0, 0, 2, 0]
    shutil.copy("a.txt", "copy.txt")
    assert "past its budget" in dpjax("sanitize", "copy.txt", *sanitize[2:-2]).err
    assert "in 2 releases: metric DP, with epsilon=6 " in dpjax("budget").out


def test_a_budget_given_with_a_reused_draw_holds(dpjax, tiny):
    Path("a.txt").write_text("Ann met Ben")
    sanitize = ["sanitize", "a.txt", "--protect", "none", "--epsilon", 3, "--embeddings", tiny]
    assert dpjax(*sanitize, "--release", "a").status == 0
    assert dpjax(*sanitize, "--release", "a", "--budget", 4).status == 0
    assert "past its budget" in dpjax(*sanitize).err


def test_a_draw_from_python_is_charged_when_a_command_first_sends_it(dpjax, tiny):
    Path("a.txt").write_text("Ann met Ben")
    vocabulary = text.load_vocabulary(tiny)
    text.save("a", text.sanitize(privacy.fresh_key(), "Ann met Ben", vocabulary, epsilon=3))
    sanitize = ["sanitize", "a.txt", "--protect", "none", "--release", "a", "--embeddings", tiny]
    assert "past its budget" in dpjax(*sanitize, "--budget", 2).err
    assert [dpjax(*sanitize, "--budget", 3).status for _ in range(2)] == [0, 0]
    assert [charge.guarantee.epsilon for charge in charges()] == [3]


def test_text_without_noise_is_recorded(dpjax, tiny):
    Path("a.txt").write_text("Ann met Ben")
    Path("terms.txt").write_text("Ann")
    sanitize = ["sanitize", "a.txt", "--embeddings", tiny, "--protect", "terms.txt"]
    sanitize += ["--kinds", "none", "--epsilon"]
    assert dpjax(*sanitize, "inf", "--dry-run").status == 0
    assert not charges()
    assert dpjax(*sanitize, "inf").status == 0
    assert "1 release: text without noise" in dpjax("budget").out
    assert "without noise before" in dpjax(*sanitize, 1, "--budget", 5).err
    assert "without noise is past it" in dpjax(*sanitize, "inf").err


def test_the_first_format_opens_and_its_draws_count(dpjax):
    path = ledger.state_folder() / "ledger.json"
    shutil.copy(STORED / "ledger-1.json", path)
    before = json.loads(path.read_text())
    assert "in 1 release: metric DP, with epsilon=7 " in dpjax("budget").out
    assert dpjax(*MEMORY, "epsilon=1", "out=a").status == 0
    after = json.loads(path.read_text())
    assert (after["format"], after["secret"], after["draws"]) == (
        3,
        before["secret"],
        before["draws"],
    )
    ledger.set_budget(ledger.Origin("memo", None, (np.int32([1, 2, 3]).tobytes(),)), 9)
    assert "epsilon=9, and has spent in 1 release" in dpjax("budget", "memo").out


def test_the_second_format_opens_and_its_budgets_hold(dpjax):
    shutil.copy(STORED / "ledger-2.json", ledger.state_folder() / "ledger.json")
    before = dpjax("budget").out
    assert before.count("has spent in 1 release: (epsilon=1, delta=1e-05)") == 2
    _, one = privacy.calibrate(1, 1, 1e-5, unit="memory")
    with pytest.raises(InputError, match=r"past its budget of epsilon=1\. "):
        privacy.charge(one, file="/data/other.npy", dataset="renamed")
    privacy.charge(one, file="/data/bank.npy")
    with pytest.raises(InputError, match=r"take ward to \(epsilon=1.835"):
        privacy.charge(one, dataset="ward")
    assert dpjax("budget").out.splitlines()[1] == before.splitlines()[1]


def test_a_budget_of_the_second_format_follows_a_copy(dpjax):
    stored = (STORED / "ledger-2.json").read_text().replace("/data", str(Path.cwd()))
    (ledger.state_folder() / "ledger.json").write_text(stored)
    shutil.copy("bank.npy", "copy.npy")
    assert "take ward to" in dpjax(*memory_of("copy"), "epsilon=2", "out=a").err


@pytest.mark.parametrize("content", ["", "[]", '{"format": 2}'])
def test_a_damaged_ledger_stops_releases(dpjax, content):
    (path := ledger.state_folder() / "ledger.json").write_text(content)
    assert "is damaged" in dpjax(*MEMORY, "epsilon=1", "out=a").err
    assert (path.read_text(), Path("a").exists()) == (content, False)


def start(*words, code="pass"):
    program = f"{code}\nfrom dpjax import cli\nraise SystemExit(cli.main())"
    return subprocess.Popen([sys.executable, "-c", program, *words], stderr=subprocess.DEVNULL)


@pytest.mark.slow
def test_eight_at_once():
    running = [start(*MEMORY, "epsilon=1", "budget=2", f"out=made/{i}") for i in range(8)]
    assert sorted(each.wait() for each in running) == [0] * 3 + [2] * 5
    assert {Path(charge.path) for charge in charges()} == set(Path("made").absolute().iterdir())


# Real releases, without the start-up and the arithmetic, so that every kill lands among the writes.
KILLED = """
import itertools, numpy, os, random, signal, sys, time
from dpjax import cli, memory, privacy

made = memory.retrieve(privacy.fresh_key(), [[0.0]], [[0.5]], r=1, epsilon=1, delta=1e-5)
memory.retrieve = lambda *_, **__: made
from dpjax.cli import release
release.fresh_key = release.memory_file.note_radius = lambda *_: None
for number in range(100):
    bank = max(number, 19)  # the first twenty reach their budget
    numpy.save(f"bank{bank}.npy", numpy.full((50, 1), bank))
    words = [word.replace("bank", f"bank{bank}") for word in sys.argv[1:]]
    ready, tell = os.pipe()
    if not (child := os.fork()):
        for i in itertools.count():
            cli.main([*words, f"out=made/{number} {i}"])
            os.write(tell, b".")
    os.read(ready, 1)
    time.sleep(random.Random(number).uniform(0, 0.05))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
"""


@pytest.mark.slow
def test_a_hundred_kills():
    words = [*MEMORY, "epsilon=1", "budget=4"]
    subprocess.run([sys.executable, "-c", KILLED, *words], check=True, timeout=200)
    with ledger.open_ledger() as opened:
        paths = {Path(charge.path) for charge in opened.charges}
        totals = [ledger.totals(opened.charges_of(name))[0].epsilon for name in opened.datasets]
    saved = set(Path("made").absolute().glob("[0-9]*"))
    assert saved < paths  # some kills fell between a charge and its release
    assert 3.7 < max(totals) <= 4
