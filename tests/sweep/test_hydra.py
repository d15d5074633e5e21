"""Hydra's habits: each works, or is refused."""

import io
import os
import subprocess
import sys
import time
from pathlib import Path

import argcomplete
import pytest
import yaml
from support import assert_refused, rows_of

from dpjax.cli.flags import make_parser
from dpjax.cli.listing import complete
from dpjax.overrides import parse_values


@pytest.fixture
def cfg(dpjax, toy_dir):
    def run(*words):
        outcome = dpjax("run", "-cd", toy_dir, "experiment=toy", "--cfg", "job", *words)
        return yaml.safe_load(outcome.out) if outcome.status == 0 else outcome

    return run


@pytest.mark.parametrize(
    ("text", "kind", "values"),
    [
        ("range(0.1,0.4,0.1)", float, [0.1, 0.2, 0.3]),
        ("sort(range(1.3,0,-0.5))", float, [0.3, 0.8, 1.3]),
        ("sort(range(10,0,-4))", int, [2, 6, 10]),
        ("sort(range(1,8,3),reverse=true)", int, [7, 4, 1]),
        ("range(3)", int, [0, 1, 2]),
        ("range(start=1,stop=4,step=2)", int, [1, 3]),
        ("choice(10)", int, [10]),
        ("choice(moments)", str, ["moments"]),
        ("choice(mine:fit, 007)", str, ["mine:fit", "007"]),
        ("choice('a, b')", str, ["a, b"]),
        ("sort(b,a)", str, ["a", "b"]),
    ],
)
def test_sweep_syntax(text, kind, values):
    assert parse_values("key", text, kind) == values


def test_cfg_prints_what_would_run_and_runs_nothing(cfg):
    shown = cfg("-m", "N=1e3,2e3", "+hydra.sweeper.params.epsilon=range(0.1,0.4,0.1)")
    assert (shown["N"], shown["epsilon"], shown["L"]) == ([1000, 2000], [0.1, 0.2, 0.3], None)
    assert cfg("+hydra.sweeper.params={N:10}")["N"] == 10
    assert not Path("runs").exists()


def test_folders_and_interpolation(cfg, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/big disk")
    assert cfg("hydra.run.dir=é/${now:%Y}")["out"] == time.strftime("é/%Y")
    assert (
        cfg("hydra.sweep.dir=${oc.env:SCRATCH}/${experiment}-${N}", "N=5")["out"]
        == "/big disk/toy-5"
    )
    assert cfg("seed=${now:%Y}")["seed"] == int(time.strftime("%Y"))
    assert cfg("out=${experiment}", "label=${oc.env:SCRATCH")["label"] == "${oc.env:SCRATCH"
    assert cfg(r"out=\${x}")["out"] == "${x}"


def test_a_sweep_goes_where_hydras_folder_says(dpjax, toy_dir):
    words = (
        "experiment=toy",
        "wandb.mode=disabled",
        "hydra.job.chdir=False",
        "hydra.sweep.dir=there",
    )
    assert dpjax("run", "--multirun", "-cd", toy_dir, *words).status == 0
    assert len(rows_of("there")) == 8


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("out=a hydra.run.dir=b", "give one of them"),
        ("out=${nothing}", "nothing"),
        ("hydra.job.chdir=true", "no effect"),
        ("hydra.verbose=true", "no effect"),
        ("hydra.sweeper.max_batch_size=2", "no effect"),
        ("hydra/sweeper=optuna +hydra.sweeper.storage=x", "no effect"),
        ("hydra/sweeper=ax", "ax"),
        ("hydra.job.name=mine", "needs a launcher"),
        ("hydra/launcher=joblib hydra.sweep.subdir=a", "no effect"),
        ("launch.tasks=2", "needs a launcher"),
        ("N=5 +hydra.sweeper.params.N=10", "given twice"),
        ("+hydra.sweeper.params.n=10", "did you mean 'N'"),
        ("N=range(1,1e9)", "too many"),
        ("N=range(1,5,0)", "cannot read"),
    ],
)
def test_no_setting_is_ignored(cfg, words, cause):
    assert_refused(cfg(*words.split()), cause)


def test_wandbs_variables_and_an_agents_flags(cfg, monkeypatch):
    assert cfg()["wandb"] == {"mode": "offline", "project": "dpjax", "entity": None, "name": None}
    for name in ("PROJECT", "ENTITY", "NAME"):
        monkeypatch.setenv(f"WANDB_{name}", name.lower())
    monkeypatch.setenv("WANDB_MODE", "disabled")
    shown = cfg("wandb.entity=null", "--N=10", "--L=None", "--delta=1e-06", "--wandb.name=given")
    assert shown["wandb"] == {
        "mode": "disabled",
        "project": "project",
        "entity": None,
        "name": "given",
    }
    assert (shown["N"], shown["L"], shown["delta"]) == (10, None, 1e-6)
    monkeypatch.setenv("WANDB_MODE", "onlin")
    assert_refused(cfg(), "WANDB_MODE", "did you mean 'online'")


class Finder(argcomplete.CompletionFinder):
    def _init_debug_stream(self):
        """Leave alone the file descriptor 9, which is pytest's here."""


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("dpjax tu", ["tune"]),
        ("dpjax run experiment=noisyhead_ut", ["noisyhead_utility"]),
        ("dpjax run experiment=noisyhead_utility eps", ["epsilon="]),
        ("dpjax run experiment=noisyhead_utility method=zero,mi", ["zero,mixed"]),
        ("dpjax run experiment=nothing eps", []),
        ("dpjax report out --style ", ["screen", "paper"]),
    ],
)
def test_completion(monkeypatch, line, words):
    asking = {"_ARGCOMPLETE": "1", "_ARGCOMPLETE_COMP_WORDBREAKS": " =:", "_ARGCOMPLETE_IFS": " "}
    monkeypatch.setattr(
        os, "environ", {**os.environ, **asking} | {"COMP_LINE": line, "COMP_POINT": str(len(line))}
    )
    offered = io.StringIO()
    Finder()(make_parser(), exit_method=int, output_stream=offered, default_completer=complete)
    assert offered.getvalue().split() == words


@pytest.mark.slow
def test_bash_takes_the_script():
    script = """eval "$(dpjax run -sc install=bash)"; COMP_LINE="dpjax sol"; COMP_POINT=9
    _python_argcomplete dpjax; echo "[${COMPREPLY[*]}]"; complete -p dpjax"""
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    told = subprocess.check_output(["bash", "-c", script], env=os.environ | path, text=True)
    assert told.startswith("[solve ]\ncomplete ")
