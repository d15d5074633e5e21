"""Kills, Ctrl-C, a full disk and other processes lose nothing and repeat nothing."""

import errno
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import rows_of

GRID = ("N=1,2,3,4", "scale=1,2")


@pytest.fixture
def undisturbed(toy):
    toy(*GRID, experiment="hosted", out="alone")
    return rows_of("alone").drop(columns="pid")


@pytest.fixture
def start(toy_dir, dpjax):
    def run(*words, **environment):
        command = [sys.executable, "-m", "dpjax", "run", "--config-dir", toy_dir, "out=out"]
        words = ["experiment=hosted", "wandb.mode=disabled", *words]
        return subprocess.Popen([*command, *words], env=os.environ | environment)

    return run


def assert_resumes_to(toy, expected):
    assert toy(*GRID, experiment="hosted").status == 0
    pd.testing.assert_frame_equal(rows_of("out").drop(columns="pid"), expected, check_exact=True)


def test_a_stop_before_any_one_rename(toy, undisturbed, monkeypatch):
    """Renames are the only moments at which the folder changes. The draft is left, as by a kill."""

    class Killed(BaseException):
        pass

    for moment in range(5):
        calls, replace = itertools.count(), Path.replace

        def dying(draft, path, moment=moment, calls=calls, replace=replace):
            if next(calls) == moment:
                draft.with_name(".left.draft").write_bytes(b"PAR1")
                raise Killed
            return replace(draft, path)

        with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
            patch.setattr(Path, "replace", dying)
            toy(*GRID, experiment="hosted")
    assert_resumes_to(toy, undisturbed)
    assert not list(Path("out").glob("*/*.draft"))


def test_ctrl_c_keeps_even_unfinished_points(toy, undisturbed, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("INTERRUPT_AT", "12")
        assert toy(*GRID, experiment="hosted").status == 130
    assert len(rows_of("out")) == 11
    assert_resumes_to(toy, undisturbed)


def test_a_full_disk(toy, undisturbed, monkeypatch):
    calls = itertools.count()

    def filling(_):
        if next(calls) >= 7:  # the manifest, then three points' arrays and rows
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        outcome = toy(*GRID, experiment="hosted")
    assert outcome.status == 1
    assert "No space left on device: out" in outcome.err
    assert len(rows_of("out")) == 3 * 4
    assert_resumes_to(toy, undisturbed)


@pytest.mark.slow
def test_two_processes_share_a_folder(start, undisturbed):
    processes = [start(*GRID, f"trials={trials}", TRIAL_SECONDS="0.05") for trials in (3, 4)]
    assert [process.wait(120) for process in processes] == [0, 0]
    pd.testing.assert_frame_equal(rows_of("out").drop(columns="pid"), undisturbed)


def test_a_launcher_lists_every_failed_job(toy):
    launcher = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=1")
    outcome = toy("method=broken", "N=10,20", *launcher)
    assert outcome.status == 1
    assert outcome.err.count("broken on purpose") == 2


def test_a_launchers_variables_reach_its_tasks_alone(toy):
    launcher = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=1")
    toy(*launcher, "+hydra.job.env_set.RECORD_PID=1", experiment="hosted")
    assert set(rows_of("out").pid) == {os.getpid()}
    assert "RECORD_PID" not in os.environ


@pytest.mark.slow
def test_batched_lapack_on_every_device_does_not_hang():
    script = """
from dpjax.sweep import batches, devices
import jax
devices.configure()
def solve(key, *_):
    z = jax.random.normal(key, (200, 25))
    return jax.numpy.linalg.eigh(z.T @ z)[0]
count = jax.local_device_count()
keys, _ = batches.trial_keys(0, 0, 16 * count)
for _ in range(100):
    batches.batched(solve, count)(keys, None, None).block_until_ready()
"""
    environment = {name: value for name, value in os.environ.items() if name != "PJRT_NPROC"}
    assert (
        subprocess.run([sys.executable, "-c", script], env=environment, timeout=120).returncode == 0
    )
