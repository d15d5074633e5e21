"""Every way of spreading a sweep gives the rows of one process, also after a kill."""

import contextlib
import os
import subprocess
import sys
import time
import types
from pathlib import Path

import jax
import local_slurm
import numpy as np
import pandas as pd
import psutil
import pytest
import submitit  # noqa: F401  (a first import during a test would close pytest's stderr)
from support import assert_refused, rows_of

from dpjax import sweep
from dpjax.sweep import devices
from dpjax.sweep.launch import pack
from dpjax.sweep.storage import Store

GRID = ("N=20,30", "epsilon=1,2,3", "trials=21")
POINTS = 6


@pytest.fixture
def alone(toy):
    """The rows to match. Later runs stop after their first point, until `assert_halfway`."""
    toy(*GRID, out="alone")
    Path("hold").touch()


@pytest.fixture
def start(toy_dir, dpjax):
    started = []

    def run(*words, grid=("experiment=toy", *GRID), **environment):
        command = [sys.executable, "-m", "dpjax", "run", "--config-dir", toy_dir, "out=out"]
        words = ["wandb.mode=disabled", *grid, *words]
        started.append(psutil.Popen([*command, *words], env=os.environ | environment))
        return started[-1]

    yield run
    for process in started:
        kill(process)


def kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*process.children(recursive=True), process]:
            each.kill()
    process.wait()


def saved():
    return len(list(Path("out").glob("points/*.parquet")))


def assert_halfway():
    assert 0 < saved() < POINTS
    Path("hold").unlink()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_same_rows():
    pd.testing.assert_frame_equal(rows_of("out"), rows_of("alone"), rtol=1e-3, atol=1e-7)
    ours, theirs = Store(Path("out")), Store(Path("alone"))
    for point in theirs.ids():
        np.testing.assert_array_equal(
            ours.arrays(point, 21)["head"], theirs.arrays(point, 21)["head"]
        )


@pytest.mark.slow
def test_eight_devices(start, alone):
    process = start(JAX_NUM_CPU_DEVICES="8")
    wait_for(saved)
    kill(process)
    assert_halfway()
    assert start(JAX_NUM_CPU_DEVICES="8").wait(120) == 0
    assert_same_rows()


@pytest.mark.slow
def test_joblib(start, toy, alone):
    launcher = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    process = start(*launcher)
    wait_for(saved)
    max(process.children(), key=lambda child: child.memory_info().rss).kill()
    assert process.wait(120) == 1
    assert_halfway()
    assert toy(*GRID, *launcher).status == 0
    assert_same_rows()


@pytest.mark.slow
@pytest.mark.parametrize("detected", [False, True])
def test_two_hosts(start, alone, detected):
    def both():
        flags = ["--coordinator", f"127.0.0.1:{local_slurm.free_port()}", "--hosts", "2"]
        flags += ["--distributed"] if detected else []
        return [start(*flags, "--host", host) for host in "01"]

    first, second = both()
    wait_for(saved)
    kill(second)
    if detected:
        kill(first)  # JAX would first wait for the other's heartbeat
    assert_halfway()
    assert detected or first.wait(120) == 1
    assert [host.wait(120) for host in both()] == [0, 0]
    assert_same_rows()


@pytest.mark.slow
@pytest.mark.skipif(local_slurm.missing(), reason="needs slurmctld, slurmd, slurm-client and munge")
def test_slurm_requeues_an_array_task_that_is_pre_empted(start, alone):
    launcher = ["hydra/launcher=slurm_gpu", "launch.tasks=2"]
    launcher += [
        f"hydra.launcher.{s}" for s in ("gpus_per_node=null", "cpus_per_task=1", "mem_gb=1")
    ]
    with local_slurm.cluster() as variables:

        def slurm(*words):
            return subprocess.check_output(words, env=os.environ | variables, text=True).split()

        process = start(*launcher, **variables)
        wait_for(saved)
        assert slurm("squeue", "--noheader", "--array", "--sort=i", "--format=%K") == ["0", "1"]
        slurm("sbatch", "--partition=urgent", "--cpus-per-task=2", "--wait", "--wrap=true")
        assert_halfway()
        requeued = slurm("squeue", "--noheader", "--array", "--states=pending", "--format=%i")
        assert requeued
        for task in requeued:  # Slurm would hold them for two minutes
            slurm("scontrol", "update", f"JobId={task}", "StartTime=now")
        assert process.wait(180) == 0
    assert_same_rows()


@pytest.mark.slow
def test_an_interrupted_host_stops_the_other_which_saves(start):
    flags = ["--coordinator", f"127.0.0.1:{local_slurm.free_port()}", "--hosts", "2", "--host"]
    first = start(*flags, "0", grid=["experiment=hosted", "trials=8"], RECORD_PID="")
    second = start(
        *flags, "1", grid=["experiment=hosted", "trials=8"], INTERRUPT_AT="3", RECORD_PID=""
    )
    assert (first.wait(240), second.wait(60)) == (1, 130)
    assert rows_of("out").pid.tolist() == [first.pid, second.pid] * 2


@pytest.mark.slow
def test_a_dead_submitit_task_is_named_and_the_others_finish(toy):
    outcome = toy(
        "N=1,2",
        "scale=-1,1",
        "launch.tasks=2",
        "hydra/launcher=submitit_local",
        experiment="hosted",
    )
    assert outcome.status == 1
    assert "failed: task 0, of 2 points from N=1 scale=-1" in outcome.err
    assert rows_of("out").groupby("N").size().to_dict() == {2: 8}


@pytest.mark.parametrize("tasks", [1, 2, 3, 4, 7, 50])
def test_packing_loses_no_point_and_splits_jobs_only_when_it_must(tasks):
    jobs = [list("abcde"), list("f"), list("ghi")]
    packed = pack(jobs, tasks)
    assert sorted(point for task in packed for point in task) == list("abcdefghi")
    assert all(packed)
    assert len(packed) == min(tasks, 9)
    assert all(any(set(job) <= set(task) for task in packed) for job in jobs) == (tasks <= 3)


def pretend_gpus(monkeypatch, *numbers):
    cards = [types.SimpleNamespace(platform="gpu", local_hardware_id=n) for n in numbers]
    monkeypatch.setattr(devices, "jax", types.SimpleNamespace(local_devices=lambda: cards))


def test_cards_keep_the_names_that_the_user_gave(monkeypatch):
    pretend_gpus(monkeypatch, 0, 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.gpu_cards() == ["0", "2"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6, GPU-1f")
    assert devices.gpu_cards() == ["5", "GPU-1f"]


@pytest.mark.slow
def test_each_of_joblibs_workers_is_shown_one_card(dpjax, monkeypatch):
    """The cards are pretended, so this checks the workers' environment and no more."""

    caller = os.getpid()

    def seen(key):
        Path(f"started-{os.getpid()}").touch()
        while os.getpid() != caller and len(list(Path().glob("started-*"))) < 4:
            time.sleep(0.05)  # for the caller and all three workers
        card = os.environ["CUDA_VISIBLE_DEVICES"]
        return {"card": -1 if "," in card else int(card), "pid": os.getpid()}

    pretend_gpus(monkeypatch, 0, 1, 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    given = {"hydra/launcher": "joblib", "wandb.mode": "disabled"}
    points = sweep.run(seen, seed=range(6), trials=1, **given).points
    assert sorted(points.drop_duplicates(["pid", "card"]).card) == [4, 5, 7]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5,7"


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_workers_are_refused_on_a_tpu(toy, monkeypatch, launcher):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert_refused(toy(f"hydra/launcher={launcher}"), "cannot share a TPU")
    assert not Path("out").exists()


def test_our_compile_cache_leaves_xlas_autotune_cache_off(monkeypatch):
    """JAX turns that on with any cache folder, unless this setting names no cache of XLA's."""
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES")
    folder, caches = "jax_compilation_cache_dir", "jax_persistent_cache_enable_xla_caches"
    before = {name: jax.config.values[name] for name in (folder, caches)}
    try:
        jax.config.update(folder, None)
        jax.config.update(caches, "xla_gpu_per_fusion_autotune_cache_dir")
        devices.configure()
        assert jax.config.values[folder]
        assert jax.config.values[caches] == "none"
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("launch.tasks=0",), "launch.tasks must be"),
        (("--hosts", "2", "--host", "2"), "counts from 0 to 1"),
        (("--coordinator", "localhost"), "HOST:PORT"),
        (("--hosts", "2"), "together"),
        (("hydra/launcher=joblib", "hydra.launcher.backend=threading"), "no effect"),
        (("--distributed", "hydra/launcher=joblib"), "choose one"),
    ],
)
def test_bad_engines(toy, words, cause):
    assert_refused(toy(*words), cause)


def test_slurm_gets_one_array_with_the_launchers_settings(toy, monkeypatch):
    """A stand-in for sbatch keeps the script, and refuses it."""
    for name in ("sbatch", "srun"):
        Path(name).write_text('#!/bin/sh\ncp "$1" submitted.sh\nexit 1\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    launcher = ("hydra/launcher=slurm_gpu", "hydra.launcher.partition=gpu", "hydra.job.name=mine")
    assert toy("N=20,30", *launcher).status == 1
    asked = {
        line.removeprefix("#SBATCH --") for line in Path("submitted.sh").read_text().split("\n")
    }
    assert asked >= {"array=0-1%2", "partition=gpu", "job-name=mine", "requeue", "time=240"}
    assert asked >= {"gpus-per-node=1", "cpus-per-task=8", "mem=32GB", "signal=USR2@120"}
