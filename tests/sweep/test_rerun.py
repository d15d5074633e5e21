"""Running a finished sweep again computes nothing, and writes its report afresh."""

from pathlib import Path

import jax
import jax.numpy as jnp

from dpjax import sweep


def test_a_finished_sweep_says_the_same_again_and_mends_its_report(toy, figures):
    first, figure = toy("N=50,100"), Path("out/figures/error_against_N.png")
    picture = figure.read_bytes()
    written = {path: path.stat().st_mtime_ns for path in Path("out/points").iterdir()}
    figure.write_bytes(picture[:-100])
    again = toy("N=50,100")
    assert (again.status, again.out, figure.read_bytes()) == (0, first.out, picture)
    assert "2 are done" in again.err
    assert written == {path: path.stat().st_mtime_ns for path in Path("out/points").iterdir()}


def test_a_users_summary_runs_again_whatever_it_reads(toy, toy_dir):
    source = toy_dir / "toy.py"
    source.write_text(
        source.read_text().replace('f"it is {least:.6f}"', 'Path("note").read_text()')
    )
    for note in ("an early note", "a later note"):
        Path("note").write_text(note)
        toy()
        assert note in Path("out/report.html").read_text()


def test_a_sweep_runs_with_jit_turned_off(tmp_path):
    def constant(key, scale=1.0):
        return {"value": 2 * scale + 0 * jnp.sum(jax.random.key_data(key))}

    with jax.disable_jit():
        options = {"jit": True, "trials": 1, "out": tmp_path, "wandb.mode": "disabled"}
        assert sweep.run(constant, scale=3.0, **options).points["value"].tolist() == [6]
