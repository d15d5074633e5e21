"""A stored row is reused only while the code still gives it."""

import dataclasses
import functools
import importlib
import logging
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from support import ROOT, rows_of

from dpjax import InputError, noisyhead, privacy, sweep
from dpjax.sweep import api, points, reuse
from dpjax.sweep.grid import read_request
from dpjax.sweep.running import check

OFF = {"wandb.mode": "disabled", "out": "out", "trials": 3}
UTILITY = {"N": 16, "D": 2, "epsilon": 1}

# Ways for code to get a number from outside its own file. `set_number` changes all of them.
READERS = {
    "environment": "float(os.environ['NUMBER'])",
    "file": "float(Path('numbers/one').read_text())",
    "folder": "len(os.listdir('many'))",
    "import": "helper.C",
    "importlib": "importlib.import_module('helper').C",
    "private attribute": "helper.box._hidden",
    "module as an argument": "(lambda module: module.C)(helper)",
    "jitted helper": "helper.compiled()",
}
HEAD = "import importlib, os\nfrom pathlib import Path\nimport helper\n"
HELPER = """import types, jax
C = {0}
box = types.SimpleNamespace(_hidden={0})
compiled = jax.jit(lambda: 1.0 * C)
"""
METHOD = """
from typing import NamedTuple
import jax.numpy as jnp
from dpjax import privacy
class Constant(NamedTuple):
    c: float
    def predict(self, features):
        return self.c + 0 * jnp.sum(features.query, -1)
def constant(problem):
    return privacy.Mechanism(lambda key, prompts: Constant(jnp.float32(100 * {})), None)
"""


def readers(default, guards):
    """All of READERS: one in every test run, some among the guards, and the rest as slow tests."""
    marks = {name: [pytest.mark.slow] for name in READERS}
    marks |= {name: [pytest.mark.slow, pytest.mark.guards] for name in guards} | {default: []}
    return [pytest.param(name, marks=marks[name]) for name in READERS]


def set_number(number, monkeypatch):
    monkeypatch.setenv("NUMBER", str(number))
    for folder in ("numbers", "many"):
        Path(folder).mkdir(exist_ok=True)
    Path("numbers/one").write_text(str(number))
    Path("many", str(number)).touch()
    Path("helper.py").write_text(HELPER.format(number) + "#" * number)


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    set_number(1, monkeypatch)


@pytest.fixture
def no_report(monkeypatch):
    """Drawing is most of a small sweep's time."""
    monkeypatch.setattr(api, "publish", lambda *_, **__: 0)


def values(function, **given):
    return sweep.run(function, **OFF | given).rows().value.tolist()


def stamps():
    return {path.name: path.stat().st_mtime_ns for path in Path("out/points").iterdir()}


@pytest.mark.parametrize("jit", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("reader", readers(default="module as an argument", guards=READERS))
def test_a_function_that_reads_something_else(reader, jit, monkeypatch, no_report):
    Path("mine.py").write_text(f"{HEAD}def f(key): return 1.0 * {READERS[reader]}")
    function = importlib.import_module("mine").f
    assert values(function, jit=jit) == [1] * 3
    before = stamps()
    assert (values(function, jit=jit), stamps()) == ([1] * 3, before)
    set_number(2, monkeypatch)
    importlib.reload(sys.modules["helper"])
    assert values(function, jit=jit) == [2] * 3
    assert rows_of(next(Path("out/stale").iterdir())).value.tolist() == [1] * 3


@pytest.mark.parametrize("reader", readers(default=None, guards=["importlib"]))
def test_a_method_on_the_command_line(dpjax, reader, monkeypatch):
    def run():
        words = [f"{key}={value}" for key, value in (OFF | UTILITY).items()]
        outcome = dpjax("run", "experiment=noisyhead_utility", "method=mine:constant,zero", *words)
        return outcome.err, rows_of("out").groupby("method").test_risk.mean()["mine:constant"]

    Path("mine.py").write_text(HEAD + METHOD.format(READERS[reader]))
    assert run()[1] == pytest.approx(100**2, rel=0.05)
    assert "Reusing 1 points that ran your code" in run()[0]
    set_number(2, monkeypatch)
    told, risk = run()
    assert risk == pytest.approx(200**2, rel=0.05)
    assert "1 old points moved" in told
    assert "Reusing 1 points whose settings" in told


@pytest.mark.parametrize("file", ["my-method", "./mine", "many/mine", "my method.py"])
def test_a_file_counts_as_code_however_it_is_named(file):
    def ids(number):
        Path(f"{file.removesuffix('.py')}.py").write_text(METHOD.format(number))
        given = {key: [value] for key, value in UTILITY.items()} | {"method": [f"{file}:constant"]}
        request = read_request(given | {"experiment": "noisyhead_utility"}, None)
        return [point.id for point in check(request).points]

    assert ids(1) == ids(1) != ids(20)


@pytest.mark.parametrize("text", ["~nobody here:x", "a" * 5000 + ":x", "a\0b:x", "Note: to:me"])
def test_other_text_with_a_colon_is_not_code(text):
    assert points.source_hash(text) is None


def test_a_method_cannot_pass_for_one_of_ours():
    with pytest.raises(TypeError):
        noisyhead.FAMILY.methods["mine"] = lambda problem: None


def test_a_change_that_the_first_trial_does_not_show(no_report, monkeypatch):
    """A metric that is 0 or 1 often agrees by chance."""
    monkeypatch.setattr(reuse, "_CHECK_SECONDS", np.inf)
    draws = values(lambda key: jax.random.uniform(key), out="draws", trials=8)
    limit = [2.0]

    def f(key):
        return jax.random.uniform(key) < limit[0]

    assert values(f, trials=8) == values(f, trials=8) == [1] * 8
    assert not Path("out/stale").exists()
    limit[0] = max(draws)
    assert draws[0] < limit[0]
    assert sum(values(f, trials=8)) == 7


def test_a_slow_function_repeats_only_its_first_trial(no_report):
    calls = []

    def f(key):
        calls.append(key)
        return 1.0

    values(f, trials=8)
    calls.clear()
    values(f, trials=8)
    assert len(calls) == 2  # the other call learns the metrics' names


def test_values_that_print_alike_are_not_one_point(no_report):
    def f(key, arrays=()):
        return arrays[0].sum()

    with pytest.raises(InputError, match="print alike"):
        values(f, arrays=[(np.zeros(2000),), (np.eye(1, 2000, 500)[0],)])


@pytest.mark.slow
@pytest.mark.guards
def test_rows_of_a_module_imported_before_its_edit_do_not_outlive_the_process(monkeypatch, caplog):
    Path("mine.py").write_text(HEAD + METHOD.format("helper.C"))
    importlib.import_module("helper")
    given = OFF | UTILITY | {"method": "mine:constant"}
    sweep.run("noisyhead_utility", **given)
    set_number(2, monkeypatch)
    monkeypatch.setattr(logging.getLogger("dpjax"), "propagate", True)
    sweep.run("noisyhead_utility", **given)
    assert "helper was edited after Python imported it" in caplog.text
    words = [f"{key}={value}" for key, value in given.items()]
    command = [sys.executable, "-m", "dpjax", "run", "experiment=noisyhead_utility", *words]
    subprocess.run(command, check=True)
    assert rows_of("out").test_risk.mean() == pytest.approx(200**2, rel=0.05)


@pytest.mark.slow
@pytest.mark.guards
def test_an_edit_of_a_file_counts_for_its_methods_that_are_left_out(no_report):
    given = OFF | UTILITY
    Path("mine.py").write_text(METHOD.format(1) + "other = constant")
    sweep.run("noisyhead_utility", method=["mine:constant", "mine:other"], **given)
    Path("mine.py").write_text(METHOD.format(2) + "other = constant")
    sweep.run("noisyhead_utility", method="mine:constant", **given)
    assert set(rows_of("out").method) == {"mine:constant"}


def test_an_edit_of_its_file_counts_even_if_the_first_trial_is_the_same(no_report):
    text = "calls = []\nLATE = {}\ndef f(key):\n calls.append(1)\n return LATE * (len(calls) > 2)"
    Path("mine.py").write_text(text.format(1))
    module = importlib.import_module("mine")
    assert values(module.f) == [0, 1, 1]
    Path("mine.py").write_text(text.format(20))
    assert values(importlib.reload(module).f) == [0, 20, 20]


@pytest.mark.slow
@pytest.mark.guards
def test_closures_partials_and_objects(no_report):
    def scaled(key, by):
        return float(by[0])

    class Model:
        def __call__(self, key):
            return self._weight

    model = Model()
    for number in (1.0, 2.0):
        model._weight = number
        assert values(lambda key: number, out="closure") == [number] * 3  # noqa: B023
        assert values(functools.partial(scaled, by=[number]), out="partial") == [number] * 3
        assert values(model, out="object") == [number] * 3


def test_points_that_were_not_asked_for_or_agree_by_chance_go_too(no_report):
    scale = [1]

    def f(key, x=0, kind="a"):
        return x * scale[0]

    values(f, x=[0, 1], kind=["a", "b"])
    scale[0] = 5
    assert values(f, x=0) == [0] * 3
    assert len(sweep.load("out").points) == 1


def test_a_folder_cannot_choose_the_text_that_a_function_gets(no_report):
    seen = []

    def f(key, name="mine"):
        seen.append(name)
        return 1.0

    values(f, name="theirs")
    seen.clear()
    values(f)
    assert set(seen) == {"mine"}
    assert len(sweep.load("out").points) == 2


@pytest.mark.slow
@pytest.mark.guards
def test_times_are_not_compared_and_arrays_are(no_report):
    curve = np.zeros(4)

    def f(key):
        return {"value": np.nan, "fit_seconds": time.perf_counter(), "curve": curve}

    values(f)
    before = stamps()
    values(f)
    assert stamps() == before
    curve[2] = 1e-12
    results = sweep.run(f, **OFF)
    assert results.arrays(results.points.index[0])["curve"][0, 2] == 1e-12


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config):
    steps: int | None = None


@pytest.mark.slow
@pytest.mark.guards
def test_a_checkpoint_a_guarantee_and_a_derived_setting(no_report):
    now = {"value": 1.0, "epsilon": 1.0, "steps": 1}

    def prepare(config):
        _, guarantee = privacy.calibrate(1.0, now["epsilon"], 1e-5, unit="row")
        return sweep.Setup(None, guarantee, {"steps": now["steps"]})

    def trial(key, data, args, workspace):
        if not (saved := workspace.folder / "checkpoint").exists():
            saved.write_text(str(now["value"]))
        return {"value": float(saved.read_text())}

    stages = {"prepare": prepare, "trial": trial, "jit": False, "workspace": True}
    experiment = sweep.Experiment(config=Config, metrics=["value"], **stages)
    values(experiment)
    for key, column in (("value", "value"), ("epsilon", "epsilon_certified"), ("steps", "steps")):
        now[key] = 2
        values(experiment)
        assert rows_of("out")[column].tolist() == pytest.approx([2] * 3, rel=1e-3)


@pytest.mark.slow
@pytest.mark.guards
def test_more_trials_in_larger_batches_keep_the_first_ones(no_report):
    def f(key):
        return jax.random.normal(key, (1000,)).mean() ** 2

    first = values(f, jit=True)
    assert values(f, jit=True, trials=64)[:3] == first
    assert not Path("out/stale").exists()


@pytest.mark.slow
@pytest.mark.guards
def test_a_search_starts_again(no_report):
    best = [2]

    def f(key, N=1):
        return abs(N - best[0])

    for best[0] in (2, 3):
        assert sweep.tune(f, search={"N": [1, 2, 3]}, **OFF).points.N.tolist() == best


@pytest.mark.slow
def test_a_launchers_workers_see_an_edit(monkeypatch, no_report):
    Path("mine.py").write_text(f"{HEAD}def f(key): return 1.0 * helper.C")
    function = importlib.import_module("mine").f
    launcher = {"hydra/launcher": "joblib", "hydra.launcher.n_jobs": 2, "seed": [0, 1]}
    assert values(function, **launcher) == [1] * 6
    set_number(2, monkeypatch)
    assert values(function, **launcher) == [2] * 6


def test_the_packages_hash_follows_its_files_and_an_edit_after_import(monkeypatch):
    monkeypatch.setattr(points, "PACKAGE", Path("many"))
    edited = points.package_hash()
    os.utime("many/1", (0, 0))
    old = points.package_hash()
    Path("many/1").write_text("new")
    os.utime("many/1", (0, 0))
    assert len({edited, old, points.package_hash()}) == 3


@pytest.mark.slow
@pytest.mark.guards
def test_an_old_folder_loses_nothing(dpjax):
    stored = ROOT / "tests/released/0.1.0/sweeps/private_mean"
    shutil.copytree(stored, "out")
    words = ["experiment=private_mean", "trials=2", "out=out", "wandb.mode=disabled"]
    shutil.copytree(ROOT / "tests/released/mine", "mine")
    assert dpjax("run", "-cd", "mine", *words).status == 0
    assert sweep.load(next(Path("out/stale").iterdir())).rows().equals(sweep.load(stored).rows())
