import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import assert_refused

from dpjax import cli

LOW = ("run", "experiment=noisyhead_low_dim")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((*LOW, "epsilon=1,0"), "epsilon must be above 0"),
        ((*LOW, "epsilon=-1"), "epsilon must be above 0"),
        ((*LOW, "epsilon=nan"), "epsilon must be above 0"),
        ((*LOW, "delta=1"), "delta must be between 0 and 1"),
        ((*LOW, "epsilom=1"), "did you mean 'epsilon'"),
        ((*LOW, "n=10"), "did you mean 'N'"),
        ((*LOW, "N=0"), "N must be a whole number"),
        ((*LOW, "N=10", "N=20"), "given twice"),
        ((*LOW, "N=10,", "20"), "expected key=value"),
        ((*LOW, "trials=0"), "trials must be"),
        ((*LOW, "seed=-1"), "seed must be"),
        ((*LOW, "method=publised"), "did you mean 'published'"),
        ((*LOW, "wandb.mode=onlin"), "did you mean 'online'"),
        ((*LOW, "hydra/launcher=jolib"), "jolib"),
        ((*LOW, "--fast"), "--fast"),
        ((*LOW, "N=1e12", "L=10", "method=zero"), "N may be up to 1,000,000,000"),
        ((*LOW, "N=1e9", "L=10", "method=zero"), "cannot fit in memory"),
        (("run", "experiment=noisyhead_lowdim"), "did you mean 'noisyhead_low_dim'"),
        (("run", "experiment=noisyhead_table"), "missing data=... task=... target=..."),
        (("run",), "missing experiment"),
        (("report", "nowhere"), "nowhere"),
        (("list", "--config-dir", "nowhere"), "experiment/NAME.yaml"),
        (("release", "noisyhed"), "did you mean 'noisyhead'"),
    ],
)
def test_bad_input_is_one_line_before_any_work(dpjax, words, cause):
    assert_refused(dpjax(*words), cause)
    assert not list(Path().iterdir())


def test_list_shows_experiments_and_their_keys(dpjax, toy_dir):
    listing = dpjax("list", "--config-dir", toy_dir).out
    first, *_, last = listing.split("\n\n")
    assert "arXiv 2504.16000" in first.splitlines()[0]
    assert all(line.startswith("  noisyhead_") for line in first.splitlines()[1:])
    assert last.startswith("Your own")
    assert "A private mean" in last
    assert "0.2,0.4,0.6,0.8,1" in dpjax("list", "noisyhead_low_dim").out


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "import dpjax.noisyhead, jax; assert not jax.config.x64_enabled",
            "hydra wandb pandas matplotlib",
        ),
        ("import dpjax.cli; dpjax.cli.main(['list'])", "jax hydra pandas"),
    ],
)
@pytest.mark.slow
@pytest.mark.guards
def test_imports_stay_light(code, absent):
    script = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not set(absent.split()) & set(loaded.stdout.split())


def test_ctrl_c_in_a_place_that_drops_exceptions_still_stops(dpjax, monkeypatch):
    class Dropped:
        def __del__(self):
            raise KeyboardInterrupt

    def work(_):
        Dropped()
        for _ in range(500):
            time.sleep(0.01)
        return 0

    monkeypatch.setattr(cli.command, "_dispatch", work)
    assert dpjax("list").status == 130


def test_any_negative_number_is_a_value(dpjax, monkeypatch):
    seen = []
    monkeypatch.setattr("dpjax.cli.audit.audit_command", lambda args, _: seen.extend(args.bounds))
    words = ["audit", "mine:f", "--bounds", "-1e3", "1e3", "--bounds", "-inf", "-.5"]
    dpjax(*words)
    assert seen == [[-1000, 1000], [float("-inf"), -0.5]]


@pytest.mark.parametrize("users", [{}, {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}])
def test_a_command_reserves_no_gpu_memory_unless_asked(dpjax, monkeypatch, users):
    name, seen = "XLA_PYTHON_CLIENT_PREALLOCATE", []
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != name} | users)
    monkeypatch.setattr("dpjax.cli.release.release", lambda *_: seen.append(os.environ[name]))
    dpjax("release", "memory")
    assert seen == [users.get(name, "false")]


def test_a_missing_package_is_named(dpjax, monkeypatch):
    monkeypatch.setattr("dpjax.cli.budget.budget", lambda _: __import__("left_out"))
    outcome = dpjax("budget")
    assert outcome.status == 1
    assert "'left_out'; install it" in outcome.err
