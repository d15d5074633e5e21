"""Compiled code gives what NumPy gives, on patterns that releases of jaxlib got wrong."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from packaging.requirements import Requirement

from dpjax import InputError, compiler, privacy

AFFECTED = compiler.miscompiles(compiler.jaxlib_release())
COUNT = "--xla_force_host_platform_device_count=3"
SAY = "print(right())"
RELEASE = """
import jax
from dpjax import InputError, privacy
from dpjax.sweep.batches import trial_keys
jitted = jax.jit(lambda x: privacy.Mechanism(lambda key, x: x, None)(privacy.seeded_key(0), x))
for call in (lambda: jitted(1.0), privacy.fresh_key, lambda: trial_keys(0, 0, 1)):
    try:
        call()
        print("made")
    except InputError:
        print("refused")
"""
CASE = """
def right():
    import jax, numpy as np
    a = np.random.default_rng(0).normal(size=(500, 31)).astype("f")
    return np.allclose(jax.jit(form)(a), a.sum(-1) ** 2, atol=1e-2)

def form(a):
    import jax
    return (jax.numpy.matmul(a, jax.numpy.ones((31, 31)), precision="highest") * a).sum(-1)
"""


@pytest.mark.parametrize("shape", [(500, 31), (3, 1200, 34)])
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_product_with_a_constant_and_then_a_sum(shape, value):
    a, b = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)

    def form(a, b, module=jnp):
        return (a @ module.full(2 * shape[-1:], value) * b).sum(-1)

    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(jax.jit(form)(a, b), form(a, b, np), atol=1e-3)


def in_a_new_process(code, flags=""):
    """Return the words that `code` prints, in a process that inherits no flag and no cache."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    env |= {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    script = f"import os, subprocess, sys\n{CASE}\n{code}"
    root = Path(__file__).parents[1]
    said = subprocess.check_output([sys.executable, "-c", script], env=env, cwd=root, text=True)
    return said.split()


@pytest.mark.slow
def test_without_the_flag_the_sum_is_wrong_on_just_the_listed_releases():
    assert in_a_new_process(SAY) == [str(not AFFECTED)]


@pytest.mark.skipif(not AFFECTED, reason="this jaxlib needs no flag")
@pytest.mark.parametrize(
    ("code", "flags"),
    [
        ("import dpjax; assert 'jax' not in sys.modules", ""),
        ("import jax, dpjax; assert jax.device_count() == 3", COUNT),
        ("import dpjax", f"{compiler.FLAG}dot,reduce"),
    ],
    ids=["first", "other flags", "fusions asked for"],
)
def test_a_flag_in_time_gives_right_sums_and_releases(code, flags):
    assert in_a_new_process(f"{code}\n{SAY}\n{RELEASE}", flags) == ["True", "made", "made", "made"]


@pytest.mark.skipif(not AFFECTED, reason="this jaxlib needs no flag")
@pytest.mark.parametrize("code", ["right()", "import dpjax; os.environ['XLA_FLAGS'] = ''"])
def test_a_flag_that_is_late_or_replaced_gives_no_release(code):
    assert in_a_new_process(f"{code}\n{RELEASE}") == ["refused"] * 3


def test_nothing_runs_with_the_faulty_pass_on(monkeypatch):
    monkeypatch.setattr("jaxlib.version.__version__", "0.11.2")
    monkeypatch.setattr(compiler, "_fuses", lambda: True)
    mechanism = privacy.Mechanism(lambda key, x: x, None)
    for call in (privacy.fresh_key, lambda: mechanism(privacy.seeded_key(0), 1.0)):
        with pytest.raises(InputError, match=r"jaxlib 0\.11\.2 computes some sums wrongly"):
            call()


@pytest.mark.parametrize("version", ["0.10.1", "0.10.2", "0.11.0", "0.11.2", "0.12.0", "0.12.1"])
def test_an_install_admits_just_the_sound_releases(version):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    (wanted,) = (x for x in map(Requirement, project["project"]["dependencies"]) if x.name == "jax")
    is_faulty = compiler.miscompiles(tuple(map(int, version.split("."))))
    assert wanted.specifier.contains(version) != is_faulty


@pytest.mark.parametrize(
    ("version", "before", "after"),
    [
        *((sound, COUNT, COUNT) for sound in ("0.10.1", "0.12.1", "0.12.2", "1.0.0")),
        *((broken, "", compiler.FLAG) for broken in ("0.10.2", "0.11.1", "0.12.0", "0.12.0.1")),
        ("0.11.2", COUNT, f"{COUNT} {compiler.FLAG}"),
        ("0.11.2", "flags.txt", "flags.txt"),
    ],
)
def test_the_flag_is_added_once_and_only_where_needed(monkeypatch, version, before, after):
    monkeypatch.setattr("jaxlib.version.__version__", version)
    monkeypatch.setenv("XLA_FLAGS", before)
    compiler.set_flag()
    compiler.set_flag()
    assert os.environ["XLA_FLAGS"] == after
