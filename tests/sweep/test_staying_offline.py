"""Statistics of a user's data go to W&B only if the command itself asks. W&B is a stand-in here."""

import contextlib
import dataclasses
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import ROOT

from dpjax import sweep
from dpjax.sweep import wandb

OURS = ["experiment=noisyhead_utility", "N=16", "D=2", "epsilon=1", "trials=2", "out=out"]
FILE = ["experiment=memory_file", "data=bank.npy", "method=naive", "T=1", "trials=2", "out=out"]
METHOD = "from dpjax import noisyhead\ndef zero(p): return noisyhead.FAMILY.methods['zero'](p)\n"


@pytest.fixture
def modes(dpjax, monkeypatch):
    """The mode of each W&B run that would have started."""
    started = []

    def start(out, options, *_):
        started.append(options["mode"])
        return contextlib.nullcontext(mock.Mock())

    monkeypatch.setattr(wandb, "wandb_run", start)
    monkeypatch.setenv("WANDB_MODE", "online")
    np.save("bank.npy", np.random.default_rng(0).normal(size=(40, 2)) / 4)
    Path("offline_method.py").write_text(METHOD)
    return started


def test_a_file_goes_online_only_if_that_is_typed(dpjax, modes):
    assert "give wandb.mode=online" in dpjax("run", *FILE, "epsilon=1", "r=1").err
    assert dpjax("run", *FILE, "epsilon=1", "r=1", "wandb.mode=online").status == 0
    assert modes == ["offline", "online"]


def test_synthetic_data_follows_the_variable_until_a_users_code_joins_its_folder(dpjax, modes):
    for method in ("zero", "offline_method:zero"):
        assert dpjax("run", *OURS, f"method={method}").status == 0
    assert dpjax("run", *OURS, "method=zero", "wandb.name=again").status == 0
    assert modes == ["online", "offline", "offline"]


def test_a_config_file_cannot_ask_for_it(dpjax, modes, toy_dir, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    (toy_dir / "experiment/hosted.yaml").write_text(
        "# @package _global_\nwandb: {mode: online}\nexperiment: {trials: 1}\n"
    )
    assert dpjax("run", "-cd", toy_dir, "experiment=hosted").status == 0
    assert modes == ["offline"]


@pytest.mark.slow
@pytest.mark.guards
def test_python_and_both_searches(modes):
    def error(key, N=1):
        return 1 / N

    sweep.run(error, trials=2)
    sweep.tune(error, search={"N": [1, 2]}, trials=2)
    sweep.solve(error, "N", at_most=0.5, between=(1, 3), trials=2)
    sweep.run(error, trials=2, wandb={"mode": "online"})
    assert modes == ["offline", "offline", "offline", "online"]


def test_live_curves(modes):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(sweep.Config):
        pass

    def trial(key, data, config, workspace):
        workspace.log({"loss": 1.0})
        return {"loss": 1.0}

    parts = {"config": Config, "metrics": ["loss"], "trial": trial}
    sweep.run(sweep.Experiment(**parts, jit=False, workspace=True), trials=1)
    assert modes == ["offline", "offline"]


@pytest.mark.slow
@pytest.mark.guards
def test_a_users_claim(dpjax, modes):
    shutil.copytree(ROOT / "tests/released/mine", "mine")
    assert "stays offline" in dpjax("falsify", "-cd", "mine", "mean.rate", "trials=4").err
    assert modes == ["offline"]
