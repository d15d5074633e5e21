import json
import logging
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from support import assert_refused, rows_of

from dpjax.privacy import seeded_key


def stamps(out="out"):
    return {path.name: path.stat().st_mtime_ns for path in Path(out).glob("points/*")}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_rows_hold_every_key_and_metric_under_one_schema(toy):
    assert toy("method=exact,gaussian", "epsilon=1,1.0,inf").status == 0
    rows = rows_of("out")
    assert len(rows) == 2 * 2 * 8
    assert set(rows.L) == {10}
    private = (rows.method == "gaussian") & (rows.epsilon == 1)
    assert rows.epsilon_certified[private].between(0.9999, 1).all()
    assert rows.epsilon_certified[~private].isna().all()
    assert rows.error.isna().tolist() == (rows.method == "exact").tolist()
    schemas = [pq.read_schema(path) for path in Path("out/points").iterdir()]
    assert all(schema.equals(schemas[0]) for schema in schemas)
    header = json.loads(schemas[0].metadata[b"dpjax"])
    assert (header["format"], header["versions"]["jax"]) == (1, jax.__version__)


def test_a_trials_data_comes_from_the_seed_and_its_number(toy):
    seed = 2**40 + 1
    toy("method=exact,gaussian", f"seed={seed}", "trials=5")
    keys = [jax.random.split(jax.random.fold_in(seeded_key(seed), i))[0] for i in range(5)]
    expected = [jax.random.uniform(key, (100,)).mean() for key in keys]
    np.testing.assert_allclose(rows_of("out")["mean"], expected * 2, rtol=1e-6)


def test_a_job_draws_its_data_once(toy):
    assert toy("N=2,3", "scale=1,2,3", experiment="hosted").status == 0
    calls = sys.modules["_dpjax_user_hosted"].CALLS
    assert (calls.count("data"), calls.count("trial")) == (2 * 4, 6 * 4)


def test_a_sweep_over_epsilon_compiles_once(toy, caplog):
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        toy("epsilon=0.5,1,2,4", "seed=0,1")
    assert sum("Compiling jit(trial)" in message for message in caplog.messages) == 1


@pytest.mark.slow
@pytest.mark.guards
def test_resuming_adds_only_what_is_missing(toy):
    toy("trials=3")
    before = stamps()
    assert "1 are done" in toy("trials=2", "epsilon=1.0,2", "L=10").err
    assert stamps().items() >= before.items()
    toy("trials=37", "epsilon=1,2")
    toy("trials=37", "epsilon=1,2", out="at once")
    pd.testing.assert_frame_equal(rows_of("out"), rows_of("at once"), rtol=1e-4)
    for path in Path("out/arrays").iterdir():
        np.testing.assert_array_equal(
            np.load(path)["head"], np.load(f"at once/arrays/{path.name}")["head"]
        )


def test_arrays_can_be_kept_for_the_first_trials_only(toy):
    for trials in (2, 5, 6):
        toy("N=2", f"trials={trials}", experiment="hosted")
    values = np.load(next(Path("out/arrays").iterdir()))["values"]
    np.testing.assert_allclose(values.sum(1), rows_of("out").total[:3])


def test_dry_run_shows_what_is_done_and_writes_nothing(toy):
    assert "0/3" in toy("--dry-run", "quick=true").out
    assert not Path("out").exists()
    toy("trials=2")
    lines = toy("epsilon=1,2", "--dry-run").out.splitlines()
    assert [line.split()[0] for line in lines[:2]] == ["2/8", "0/8"]


def test_an_edited_input_never_resumes_stale_rows(toy):
    Path("shift.txt").write_text("10")
    toy("shift=shift.txt", "epsilon=1,2")
    old = rows_of("out")
    Path("shift.txt").write_text("20")
    assert "2 old points moved" in toy(f"shift={Path('shift.txt').absolute()}").err
    assert rows_of("out")["mean"].between(20, 21).all()
    pd.testing.assert_frame_equal(rows_of(next(Path("out/stale").iterdir())), old)


@pytest.mark.parametrize("folder", ["points", "arrays"])
def test_a_damaged_file_is_named_and_recomputed(toy, folder):
    toy()
    before, path = rows_of("out"), next(Path("out", folder).iterdir())
    path.write_bytes(path.read_bytes()[:200])
    assert path.stem in toy().err
    pd.testing.assert_frame_equal(rows_of("out"), before)


def test_failures_are_all_listed_and_stop_nothing(toy):
    outcome = toy("method=broken1,gaussian,unprepared,broken2")
    assert outcome.status == 1
    for cause in ("broken1 on purpose", "broken2 on purpose", "no setup"):
        assert cause in outcome.err
    assert set(rows_of("out").method) == {"gaussian"}
    assert "broken1 on purpose" in Path("out/report.html").read_text()
    assert "toy.py" in Path("out/failures.log").read_text()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('data_keys=("N", "shift")', 'data_keys=("shift",)', "add it to data_keys"),
        ('{"error":', '{"eror":', "did you mean 'error'"),
        ("L: int | None", "L: list", "must be int, float"),
        ("import jax\n", "import jaxx\n", "line 7"),
    ],
)
def test_mistakes_in_a_users_experiment_are_explained(toy, toy_dir, old, new, cause):
    edit(toy_dir / "toy.py", old, new)
    outcome = toy()
    assert outcome.status
    assert cause in outcome.err


def test_a_folder_holds_one_experiment_and_nothing_is_overwritten(toy):
    toy()
    assert_refused(toy(experiment="hosted"), "holds toy")
    Path("mine").mkdir()
    Path("mine/report.html").write_text("precious")
    assert_refused(toy(out="mine"), "report.html")
    assert_refused(toy(out="mine/report.html"), "is a file")


def test_a_newer_format_is_refused_untouched(toy, dpjax):
    toy()
    edit(Path("out/sweep.json"), '"format": 1', '"format": 2')
    before = {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")}
    assert_refused(toy("trials=9"), "newer format")
    assert_refused(dpjax("report", "out"), "newer format")
    assert {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")} == before


def test_derived_values_never_replace_given_ones(toy, toy_dir):
    code = toy_dir / "toy.py"
    code.write_text(code.read_text().replace("config.L or config.N // 10", "config.N // 10"))
    assert toy("method=exact", "N=100", "epsilon=1", "L=null,3", "trials=1").status == 0
    assert sorted(rows_of("out").L) == [3, 10]


def test_a_copy_of_a_points_file_is_not_counted(toy, dpjax):
    assert toy("method=exact", "N=100", "epsilon=1", "trials=1").status == 0
    (point,) = Path("out/points").iterdir()
    point.with_stem(f"{point.stem} (1)").write_bytes(point.read_bytes())
    assert "a copy, and is left out" in dpjax("report", "out").err
    assert len(Path("out/summary.csv").read_text().splitlines()) == 2
