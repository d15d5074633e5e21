"""`sweep.run` and `sweep.load`, with functions that no file holds."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import hydra
import jax
import numpy as np
import pytest
from hydra.core.global_hydra import GlobalHydra
from support import rows_of

from dpjax import InputError, noisyhead, privacy, sweep
from dpjax.io.code import looking_in
from dpjax.limits import memory_limit

OFF = {"wandb": {"mode": "disabled"}}
CELL = """
import dataclasses, jax, numpy as np
SHIFT, TABLE, LOG = 1.0, np.zeros(3000), []

@dataclasses.dataclass
class Scale:
    by: float = 2.0
    def apply(self, x):
        return self.by * x

@jax.jit
def helper(x):
    return x + SHIFT + TABLE[1500]

def mine(key, N=2, offset=0.0):
    LOG.append(N)
    if N > 0:
        N = abs(N)
    return {"total": Scale().apply(helper(N)) + offset}
"""


def cell(text=CELL):
    scope = {"__name__": "__main__"}
    exec(compile(text, "<cell>", "exec"), scope)
    return scope


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.guards
def test_arguments_arrive_as_they_were_given_and_a_file_is_an_input():
    def size(key, widths=(1,), path="none", rate=0):
        return len(widths) + len(Path(path + "").read_text()) + rate

    Path("secret.txt").write_text("abcd")
    results = sweep.run(size, widths=[(1, 2), (1, 2, 3)], path="secret.txt", rate=0.5, trials=1)
    assert results.points.value.tolist() in ([6.5, 7.5], [7.5, 6.5])
    assert "not private" in repr(results)
    (sent,) = Path("runs/size/wandb").glob("offline-run-*/*.wandb")
    assert b"secret" not in sent.read_bytes()
    Path("secret.txt").write_text("")
    assert sweep.run(size, path="secret.txt", trials=1, **OFF).points.value.tolist() == [1]
    with pytest.raises(InputError, match="load it again"):
        results.rows()


@pytest.mark.slow
@pytest.mark.guards
def test_a_function_is_an_experiment_and_editing_it_makes_its_rows_stale():
    scope = cell(CELL.replace("= 1.0,", "= 7.0,"))
    scope["mine"](None)  # compiled before the sweep, and then edited
    scope["SHIFT"] = 1.0
    results = sweep.run(scope["mine"], N=np.array([1, 2]), trials=2, **OFF)
    assert results.points.set_index("N").total.to_dict() == {1: 4, 2: 6}
    assert "<td>6 ± 0</td>" in results._repr_html_()
    scope["LOG"].clear()
    again = sweep.run(scope["mine"], N=[2, 3], trials=2, **OFF)
    assert scope["LOG"] == [2, 2, 1, 3, 3]  # for the metrics' names, two checks, and two trials
    assert (again.points.N.tolist(), sweep.load("runs/mine").points.N.tolist()) == (
        [2, 3],
        [1, 2, 3],
    )

    scope["SHIFT"] = 10.0  # which `helper` has compiled in
    assert sweep.run(scope["mine"], N=2, trials=2, **OFF).rows().total.tolist() == [24, 24]
    assert len(sweep.load("runs/mine").points) == 1
    assert len(list(Path("runs/mine/stale").glob("*/points/*"))) == 3


@pytest.mark.slow
@pytest.mark.guards
def test_python_gives_the_commands_rows(toy, toy_dir):
    with looking_in(None):  # forgets what earlier commands added
        path = list(sys.path)
    results = sweep.run("toy", config_dir=toy_dir, N=[20, 50], out="python", **OFF)
    assert sys.path == path
    toy("N=20,50")
    assert rows_of("python").equals(rows_of("out"))
    assert results.table().iloc[0, 0] == "Gaussian"


@pytest.mark.slow
@pytest.mark.guards
def test_a_function_is_a_method_beside_ours():
    def zero(problem, *, share: float = 1.0):
        smaller = dataclasses.replace(problem, epsilon=share * problem.epsilon)
        return noisyhead.FAMILY.methods["scalar"](smaller)

    small = {"N": 60, "D": 2, "epsilon": 1, "trials": 2, **OFF}
    methods = [noisyhead.FAMILY.methods["scalar"], zero]
    results = sweep.run("noisyhead_utility", method=methods, options={"share": [0.5, 1]}, **small)
    risks = results.points.test_risk.set_axis(results.variants)
    assert risks["scalar"] == pytest.approx(risks["my_zero, share=1.0"], rel=1e-4)
    assert risks["scalar"] != pytest.approx(risks["my_zero, share=0.5"], rel=1e-4)
    assert "For my_zero it is what" in Path("runs/noisyhead_utility/report.html").read_text()


@pytest.mark.slow
@pytest.mark.guards
def test_a_failed_point_is_raised_and_the_others_are_kept():
    def inverse(key, N=1):
        return 1 / (N - 1)

    with pytest.raises(RuntimeError, match="N=1: ZeroDivisionError"):
        sweep.run(inverse, N=[5, 1], trials=2, out="out", **OFF)
    assert sweep.load("out").points.value.tolist() == [0.25]


@pytest.mark.parametrize(
    ("experiment", "given", "words"),
    [
        (lambda N=1: N, {}, "first argument is its random key"),
        (lambda key, N=1: N, {"n": 2}, "did you mean 'N'"),
        (lambda key: jax.random.normal(key, (2**20, 2**20)).sum(), {"jit": True}, "cannot fit"),
        (lambda key, N=1: None, {}, "returns a number"),
        (lambda key, N=1: N, {"N": []}, "N lists no values"),
        ("noisyhead_utility", {"method": [lambda p: p, lambda p: 1]}, "two functions are called"),
        ("noisyhead_utility", {"jit": True}, "jit is for"),
        ("noisyhead_utility", {"options": 3}, "options must be a dict"),
        ("noisyhead_utility", {"N": object()}, "N takes numbers"),
        ("noisyhead_utility", {"method": "zero", "options": {"lam": 1}}, "zero has no option lam"),
        ("noisyhead_utility", {"method": ["zero", "scalar"], "T": 3}, "has no option T"),
        ("noisyhead_utility", {"method": lambda p: p, "options": {"x": 1}}, "takes no options"),
        (3, {}, "an experiment is"),
    ],
)
def test_bad_input(experiment, given, words):
    with pytest.raises(InputError, match=words):
        sweep.run(experiment, **given)
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.guards
def test_the_callers_hydra_is_left_alone():
    anew = {"hydra.verbose": "False"}  # no other test has composed this
    with hydra.initialize(version_base="1.2"):
        theirs = GlobalHydra.instance()
        sweep.run(lambda key: 1.0, trials=1, **anew, **OFF)
        assert GlobalHydra.instance() is theirs
        assert str(hydra.version.getbase()) == "1.2"


CALLER = """
import logging, os, sys, warnings
import jax, matplotlib, optuna, wandb
from dpjax import sweep
sweep.run

def state():
    return (dict(os.environ), dict(jax.config.values), list(sys.path), os.getcwd(),
            dict.copy(matplotlib.rcParams), jax.device_count(), optuna.logging.get_verbosity(),
            logging.getLogger().handlers[:], sys.unraisablehook, wandb.run)

def error(key, scale=1.0):
    return jax.random.normal(key) ** 2 * scale

run = wandb.init(dir=".")
before = state()
sweep.run(error, scale=[1, 2], trials=4, jit=True).plot(style="paper", save="a.pdf")
sweep.tune(error, search={"scale": (1, 2)}, trials=2, candidates=2)
assert state() == before
run.log({"mine": 1})
assert set(run.summary.keys()) - {"_step", "_runtime", "_timestamp"} <= {"mine"}
run.finish()
"""


@pytest.mark.slow
@pytest.mark.guards
def test_the_callers_process_and_run_are_left_as_they_were():
    own = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "PJRT_", "XLA_"))}
    own |= {"WANDB_MODE": "offline", "WANDB_RUN_ID": "theirs", "WANDB_ERROR_REPORTING": "false"}
    done = subprocess.run([sys.executable, "-c", CALLER], env=own, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ours = [path.stem for path in Path("runs").glob("*/wandb/offline-run-*/*.wandb")]
    assert len(ours) == 2
    assert "run-theirs" not in ours


@pytest.mark.slow
def test_a_launcher_takes_a_notebooks_function():
    scope = cell()
    launcher = {"hydra/launcher": "joblib", "hydra.launcher.n_jobs": 2}
    results = sweep.run(scope["mine"], N=[1, 2], seed=[0, 1], trials=2, **launcher, **OFF)
    assert results.points.groupby("N").total.mean().to_dict() == {1: 4, 2: 6}


@pytest.mark.slow
def test_an_experiment_as_a_value():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(sweep.Config):
        epsilon: float = 1.0

    def prepare(config):
        return sweep.Setup(*privacy.calibrate(1.0, config.epsilon, 1e-5, unit="row"))

    def trial(key, data, std):
        return {"error": (std * jax.random.normal(key)) ** 2}

    experiment = sweep.Experiment(config=Config, metrics=["error"], prepare=prepare, trial=trial)
    point = sweep.run(experiment, trials=2000, out="out", **OFF).points.iloc[0]
    assert point.error_low < privacy.gaussian_multiplier(1, 1e-5) ** 2 < point.error_high


def test_a_trial_that_is_too_large_to_compile_is_refused(tmp_path, monkeypatch):
    def fail(*_):  # as a GPU's compiler does
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(jax.stages.Lowered, "compile", fail)
    shape = 2**16, memory_limit() // 2**16
    with pytest.raises(InputError, match="cannot fit in memory"):
        sweep.run(lambda key: jax.random.normal(key, shape).sum(), jit=True, out=tmp_path / "out")
