"""What a sweep does to save time changes none of its results."""

import dataclasses
import logging
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import rows_of

from dpjax import sweep
from dpjax.sweep.compute import sharing
from dpjax.sweep.compute.compiling import is_brief
from dpjax.sweep.report import draw, write
from dpjax.sweep.store.folder import Store


@jax.jit
def descend(key, rows, scale, steps):
    """Shared and varying work in one jit, with a constant, a loop and an output of each kind."""
    gram = (rows * np.arange(1.0, 4.0)).T @ rows / len(rows)
    noise = jax.random.normal(key, (3,))
    moved = jax.lax.fori_loop(0, steps, lambda _, x: x - 0.1 * gram @ x + scale * noise, noise)
    return {"error": jnp.sum(moved**2), "trace": jnp.trace(gram), "scale": 1.0 * scale}


def trial(key, rows, args):
    return descend(key, rows, *args)


def products(function, *args):
    return str(jax.make_jaxpr(function)(*args)).count("dot_general")


def test_the_halves_of_a_trial_give_its_result_and_form_the_shared_product_once():
    key, rows = jax.random.key(0), np.random.default_rng(0).normal(size=(50, 3)).astype("f")
    points = [(0.5, 3), (2.0, 3), (2.0, 7)]
    assert sharing.differing(points[:2]) == (True, False)
    shared, own = sharing.halves(trial, sharing.differing(points))
    both = rows, shared(key, rows, points[0])
    for args in points:
        chex.assert_trees_all_close(own(key, both, args), trial(key, rows, args), rtol=1e-5)
    assert (products(shared, key, rows, points[0]), products(own, key, both, points[0])) == (1, 1)


def test_work_that_reads_a_differing_number_or_has_an_effect_is_not_shared():
    def pays(function):
        traced = jax.make_jaxpr(function)(jax.random.key(0), np.ones(2**19, "f"), 2.0)
        return sharing.pays(traced, (True,), 2**20)

    assert pays(lambda key, rows, scale: jnp.sin(rows).sum() * scale)
    assert not pays(lambda key, rows, scale: jnp.sin(rows * scale).sum())
    assert not pays(lambda key, rows, scale: (jnp.sin(rows) * scale).sum())  # too much to keep
    assert not pays(lambda key, rows, scale: jax.debug.print("") or jnp.sin(rows).sum() * scale)

    def in_place(key, rows, scale):
        total = jax.new_ref(jnp.sin(rows).sum())
        total[...] *= scale
        return total[...]

    assert not pays(jax.jit(in_place))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config):
    N: int = 100_000
    scale: float = 1.0


EXPERIMENT = sweep.Experiment(
    config=Config,
    metrics=["error", "trace", "scale_"],
    prepare=lambda config: sweep.Setup((config.scale, 3)),
    data=lambda key, config: jax.random.uniform(key, (config.N, 3)),
    data_keys=["N"],
    trial=lambda *args: dict(zip(["error", "scale_", "trace"], trial(*args).values(), strict=True)),
)


def test_points_that_share_work_get_the_rows_that_they_get_alone_and_compile_once(tmp_path, caplog):
    options = {"trials": 16, "wandb.mode": "disabled"}
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        sweep.run(EXPERIMENT, scale=[0.5, 2.0, 4.0], out=tmp_path / "all", **options)
    assert [caplog.text.count(f"Compiling jit({name})") for name in ("shared", "own")] == [1, 1]
    sweep.run(EXPERIMENT, scale=2.0, out=tmp_path / "one", **options)
    together, alone = rows_of(tmp_path / "all").query("scale == 2"), rows_of(tmp_path / "one")
    np.testing.assert_allclose(together[EXPERIMENT.metrics], alone[EXPERIMENT.metrics], rtol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's code is left unoptimised")
def test_only_a_program_with_little_to_do_is_left_unoptimised():
    traced = jax.make_jaxpr(trial)(jax.random.key(0), np.ones((1000, 3), "f"), (1.0, 3))
    assert is_brief(traced, [(1.0, 3)], 100)
    assert not is_brief(traced, [(1.0, 3)], 100_000)
    assert not is_brief(traced, [(1.0, 10**7)], 100)
    until = jax.make_jaxpr(lambda dt: jax.lax.while_loop(lambda t: t < 1, lambda t: t + dt, 0.0))
    assert not is_brief(until(1e-6), [1e-6], 1)


def test_a_sweep_runs_with_jit_turned_off(tmp_path):
    def constant(key, scale=1.0):
        return {"value": 2 * scale + 0 * jnp.sum(jax.random.key_data(key))}

    with jax.disable_jit():
        options = {"jit": True, "trials": 1, "out": tmp_path, "wandb.mode": "disabled"}
        assert sweep.run(constant, scale=3.0, **options).points["value"].tolist() == [6]


def refuse(*_, **__):
    raise AssertionError("this was done again")


@pytest.fixture
def plain(toy, toy_dir):
    """Without its summary, which would run every time."""
    source = toy_dir / "toy.py"
    source.write_text(source.read_text().replace("summary=summary,", ""))
    return toy


def test_a_finished_sweep_says_the_same_again_and_reads_and_writes_nothing(plain, monkeypatch):
    Path("shift.txt").write_text("1")
    first = plain("N=50,100", "shift=shift.txt")
    written = {path: path.stat().st_mtime_ns for path in Path("out").rglob("[!.]*")}
    monkeypatch.setattr(Store, "read", refuse)
    again = plain("N=50,100", "shift=shift.txt")
    assert (again.status, again.out) == (0, first.out)
    assert "2 are done" in again.err
    assert "not private" in again.err
    assert written == {path: path.stat().st_mtime_ns for path in Path("out").rglob("[!.]*")}


def test_whatever_changed_since_is_made_again_and_no_other_figure(plain, monkeypatch):
    def run(*words):
        assert plain("N=50,100", *words).status == 0
        return Path("out/report.html").read_text()

    page, figure = run(), Path("out/figures/error_against_N.png")
    picture = figure.read_bytes()
    figure.write_bytes(picture[:-100])
    assert (run(), figure.read_bytes()) == (page, picture)

    with monkeypatch.context() as patch:
        patch.setattr(draw, "draw", refuse)
        Path("out/report.html").unlink()
        Path("out/.finished.json").write_text("[")
        assert run() == page
        next(Path("out/points").iterdir()).write_text("damaged")
        assert run() == page

    run("trials=9")
    assert figure.read_bytes() != picture
    assert len(rows_of("out")) == 18


def test_a_users_summary_runs_again_whatever_it_reads(toy, toy_dir):
    source = toy_dir / "toy.py"
    source.write_text(
        source.read_text().replace('f"it is {least:.6f}"', 'Path("note").read_text()')
    )
    for note in ("an early note", "a later note"):
        Path("note").write_text(note)
        toy()
        assert note in Path("out/report.html").read_text()


def test_points_that_come_during_a_report_are_in_the_next(plain, monkeypatch):
    plain("N=50", out="other")
    page = write._page

    def meanwhile(*arguments):
        for path in [*Path("other").glob("arrays/*"), *Path("other").glob("points/*")]:
            path.rename(Path("out", *path.parts[1:]))
        return page(*arguments)

    monkeypatch.setattr(write, "_page", meanwhile)
    first, second = plain("N=100"), plain("N=100")
    assert (len(first.out.splitlines()), len(second.out.splitlines())) == (3, 4)


@pytest.mark.slow
@pytest.mark.guards
def test_a_finished_command_of_ours_is_answered_without_jax_until_a_file_changes(tmp_path):
    words = (
        "run experiment=noisyhead_low_dim method=zero N=16 epsilon=1 trials=2 wandb.mode=disabled"
    )
    script = "import sys; from dpjax import cli; cli.main(); print('jax' in sys.modules)"

    def run():
        command = [sys.executable, "-c", script, *words.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        return done.stdout.rsplit(maxsplit=1)

    table, _ = run()
    assert run() == [table, "False"]
    next(tmp_path.rglob("*.parquet")).unlink()
    assert run() == [table, "True"]
