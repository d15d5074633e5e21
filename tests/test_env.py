"""Which commands scripts/env.py gives its small install. tests/slow/test_install.py runs them."""

import shlex
import tomllib
from pathlib import Path

import pytest
import yaml
from env import LEFT_OUT, SYNTHETIC, left_out
from support import ROOT

RUN = "dpjax run experiment=noisyhead_utility"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"{RUN} quick=true", LEFT_OUT),
        ("dpjax list", LEFT_OUT),
        ("dpjax report noisyhead_rates --style paper", LEFT_OUT),
        ("dpjax tune experiment=memory_rates --candidates 5", LEFT_OUT - {"optuna"}),
        ("dpjax run experiment=text_niah", set()),
        ("dpjax run --experiment=memory_mnist", set()),
        ("dpjax list text_niah", set()),
        ("dpjax report text_niah", set()),
        (f"{RUN} method=mine:fit", set()),
        (f"{RUN} method=moments,transformer", set()),
        (f"{RUN} --config-dir .", set()),
        (f"{RUN} -cd .", set()),
        (f"{RUN} hydra/launcher=joblib", set()),
        ("dpjax release memory", set()),
        ("pytest", set()),
    ],
)
def test_what_a_command_does_without(command, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("noisyhead_rates", "text_niah"):
        Path(name).mkdir()
        Path(name, "sweep.json").write_text(f'{{"experiment": "{name}"}}')
    assert left_out(shlex.split(command)) == expected


def test_its_lists_are_true():
    locked = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    assert LEFT_OUT.issubset(package["name"] for package in locked)
    for name in SYNTHETIC:
        spec = yaml.safe_load((ROOT / f"conf/experiment/{name}.yaml").read_bytes())
        assert "transformer" not in str([spec.get(key) for key in ("grid", "vary", "quick")])
