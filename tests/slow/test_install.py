"""Installed as users install it, outside the checkout, dpjax runs the README's sweep."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = os.environ.get("UV") or shutil.which("uv")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not UV, reason="needs uv; run the tests through scripts/env.py"),
]


def call(*words, cwd=ROOT, env=None):
    subprocess.run(words, cwd=cwd, env=env, check=True, timeout=500)


def run_readmes_sweep(*command, cwd, env):
    words = re.search(r"scripts/env.py dpjax (run [^#\n]*)", (ROOT / "README.md").read_text())[1]
    call(*command, *words.split(), cwd=cwd, env=env)
    (report,) = cwd.glob("runs/*/report.html")
    assert report.stat().st_size > 10_000
    assert list(report.parent.glob("wandb/offline-run-*"))
    return report.parent


@pytest.fixture
def env():
    """Nothing in it leads back to the checkout."""
    return {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}


def test_a_clone_runs_the_readmes_sweep(tmp_path, env):
    call("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    run_readmes_sweep(sys.executable, "scripts/env.py", "dpjax", cwd=tmp_path / "clone", env=env)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_readmes_sweep(tmp_path, env, source):
    package, pins = f"dpjax @ git+{ROOT.as_uri()}", tmp_path / "pins.txt"
    if source == "wheel":
        call(UV, "build", "--out-dir", tmp_path)  # by way of the sdist
        (package,) = tmp_path.glob("*.whl")
        with zipfile.ZipFile(package) as wheel:
            assert {re.split("[/-]", name)[0] for name in wheel.namelist()} == {"dpjax"}
    call(UV, "export", "--frozen", "--quiet", "--no-emit-project", "--no-hashes", "-o", pins)
    call(UV, "venv", "--python", sys.executable, tmp_path / "env")
    call(UV, "pip", "install", "--quiet", "--python", tmp_path / "env", "-c", pins, package)
    run_readmes_sweep(tmp_path / "env/bin/dpjax", cwd=tmp_path, env=env)
    call(tmp_path / "env/bin/dpjax", "list", "text_policy", cwd=tmp_path, env=env)


def test_an_unlocked_install_works_on_the_newest_python(tmp_path, env):
    """The newest releases that pyproject.toml admits are installed, as pip would pick them."""
    allowed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    newest = "3." + str(int(re.search(r"<3\.(\d+)", allowed)[1]) - 1)
    env = {name: value for name, value in env.items() if not name.startswith(("XLA_", "JAX_"))}
    python = tmp_path / "env/bin/python"
    # uv downloads this Python if there is none. pyenv's shims offer only the version named.
    call(UV, "venv", "--python", newest, tmp_path / "env", env=env | {"PYENV_VERSION": newest})
    tools = ["pytest", "pytest-xdist", "hypothesis"]
    call(UV, "pip", "install", "--quiet", "--no-config", "--python", python, ROOT, *tools)

    call(python, "-c", "from flax import nnx", cwd=tmp_path, env=env)
    run_readmes_sweep(tmp_path / "env/bin/dpjax", cwd=tmp_path, env=env)
    tests = ["tests/test_compiler.py", "tests/lm/test_loading.py", "tests/text/test_grpo.py"]
    tests += ["tests/text/test_exact_samplers.py"]
    options = ["-n0", "--optimise", "-o", f"cache_dir={tmp_path / 'cache'}"]
    call(python, "-m", "pytest", *tests, *options, env=env)


def test_a_clone_runs_uninstalled_beside_transformers_and_a_jax_that_miscompiles(tmp_path):
    python = tmp_path / "env/bin/python"
    wanted = ["transformers>=5,<6", "pytest", "pytest-xdist", "hypothesis"]
    call(UV, "venv", "--python", sys.executable, tmp_path / "env")
    call(UV, "pip", "install", "--quiet", "--python", python, "-r", "pyproject.toml", *wanted)
    call(UV, "pip", "install", "--quiet", "--no-config", "--python", python, "jax==0.10.2")
    env = {name: value for name, value in os.environ.items() if name[:4] not in ("XLA_", "JAX_")}

    sweep = ["experiment=noisyhead_low_dim", "method=zero", "N=100", "epsilon=1", "trials=2"]
    sweep += ["wandb.mode=disabled", f"out={tmp_path / 'out'}"]
    call(python, "-m", "dpjax", "run", *sweep, env=env)
    tests = ["tests/test_compiler.py", "tests/lm/test_loading.py"]
    options = ["-n0", "-m", "", "--optimise", "-o", f"cache_dir={tmp_path / 'cache'}"]
    call(python, "-m", "pytest", *tests, *options, env=env)
