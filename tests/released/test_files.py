"""Files that the release wrote still open, and say the same."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from released import files
from released.record import FOLDER, assert_none, changes, plain, recorded, slow_but, succeed

from dpjax import sweep, text
from dpjax.experiments.memory.synthetic import mode_switch_summary
from dpjax.sweep.style import label

OLD = recorded("files")


@pytest.fixture
def user(dpjax, tiny):
    files.set_up(tiny)
    return dpjax


def trials_in(folder, under=""):
    paths = [*Path(folder).glob(f"{under}points/*"), *Path(folder).glob(f"{under}arrays/*")]
    return {path.name: path.read_bytes() for path in paths}


def as_shown(title):
    """A plot's title has the names of its axes now, where it had their keys."""
    found = re.fullmatch(r"(\w+) against (\w+)", title)
    return " against ".join(map(label, found.groups())) if found else title


@pytest.mark.parametrize("name", OLD["releases"])
@pytest.mark.slow
@pytest.mark.guards
def test_a_release_answers_as_before(tiny, name):
    said = files.read_release(FOLDER / "releases" / f"{name}.safetensors", tiny)
    assert_none(changes(OLD["releases"][name], plain(said)))


@pytest.mark.parametrize("name", slow_but(OLD["sweeps"], "private_mean"))
def test_a_sweep_reports_as_before(user, name):
    stored, old = FOLDER / "sweeps" / name, OLD["sweeps"][name]
    new = files.read_report(user, shutil.copytree(stored, "old"))
    titles = [as_shown(title) for title in old["titles"] if title != "Fitted slopes"]
    assert [title for title in new["titles"] if title in titles] == titles
    assert set(old["figures"]) <= set(new["figures"])
    # These grids have two points a line, to which only `Results.slope` still fits one.
    tables = dict(old["tables"])
    for row in pd.DataFrame(tables.pop("slopes", {})).itertuples():
        results = sweep.load("old")
        points = results.points.query("method == @row.line") if row.line else results.points
        assert results.slope(points.index, row.x, row.y).value == pytest.approx(row.slope, abs=1e-9)
    assert_none(changes(tables, new["tables"], zero=1e-12))
    assert trials_in("old") == trials_in(stored) != {}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["private_mean", "attention_rates"])
def test_a_sweep_runs_again_in_its_folder(user, name):
    """Changed code sets the old points aside. None is lost, and none is counted twice."""
    stored = FOLDER / "sweeps" / name
    files.run_sweep(user, name, shutil.copytree(stored, "old"))
    kept = [*trials_in("old").values(), *trials_in("old", "stale/*/").values()]
    assert set(trials_in(stored).values()) <= set(kept)
    old = OLD["sweeps"][name]["tables"]["summary"]
    means = {key: old[key] for key in old if not key.endswith(("_low", "_high", "seconds"))}
    new = files.read_report(user, "old")["tables"]["summary"]
    assert_none(changes(means, new, rel=1e-3, zero=1e-12))


@pytest.mark.slow
def test_a_policy_reads_as_before():
    assert_none(changes(OLD["policy"], plain(files.read_policy(FOLDER / "trained"))))


def test_a_ledger_finds_its_release_and_counts_its_draw(user):
    ledger = Path(shutil.copytree(FOLDER / "state", "state/dpjax"), "ledger.json")
    before = ledger.read_bytes()
    assert succeed(user, *files.ASK, *files.NOISE) == OLD["answer"]
    assert ledger.read_bytes() == before  # nothing was drawn
    status, _, err = user("sanitize", "note.txt", *files.NOISE)
    assert status == 0
    assert "draw 2" in err
    assert "epsilon is 24" in err


def test_an_interrupted_reading_resumes(tiny, tmp_path):
    path = FOLDER / "releases" / "text-exponential.safetensors"
    release = text.load(path, text.load_vocabulary(tiny))
    journal = shutil.copytree(FOLDER / "journal", tmp_path / "journal")
    assert files.read_in_three(release, journal, patience=1) == release.text


def test_verdicts_stay_when_a_claim_is_added(user):
    stored = Path(__file__).parents[1] / "stored" / "verdicts-1.json"
    Path("old").mkdir()
    shutil.copy(stored, "old/verdicts.json")
    judged_again = {name: entry | {"format": 2} for name, entry in OLD["verdicts"].items()}
    expected = files.by_claim(stored) | judged_again
    assert_none(changes(expected, files.judge(user, "old"), rel=1e-4))
    page = Path("old/report.html").read_text("utf-8")
    assert all(f"{name}: {entry['verdict']}" in page for name, entry in expected.items())


@pytest.mark.slow
def test_an_audits_file_keeps_its_entries(dpjax):
    old, new = OLD["audit"], files.audit(dpjax)
    assert old.keys() <= new.keys()
    assert_none(changes(*(each["audits"]["opposite targets"] for each in (old, new))))


@pytest.mark.slow
def test_trajectories_say_which_methods_do_not_keep_the_budget():
    results = sweep.load(FOLDER / "sweeps" / "memory_mode_switch")
    (figure,) = mode_switch_summary(results).values()
    titles = {axes.get_title().rpartition("\n")[0] for axes in figure.axes}
    assert titles == {"As published\n(over the asked epsilon)", "Naive\n(not private)"}


@pytest.mark.slow
def test_a_grid_that_is_gone_gets_the_summary_of_its_experiment(user):
    manifest = Path(shutil.copytree(FOLDER / "sweeps" / "text_policy", "old"), "sweep.json")
    renamed = json.loads(manifest.read_text()) | {"experiment": "text_policy_ablation"}
    manifest.write_text(json.dumps(renamed))
    assert "Held-out scores" in files.read_report(user, "old")["titles"]
