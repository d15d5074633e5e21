"""scripts/check_device.py. Where there is no accelerator, a second CPU device stands in for one."""

import json
import math

import check_device
import jax
import jax.numpy as jnp
import numpy as np
import pytest


@pytest.fixture
def check(tmp_path, capsys):
    def run(*families):
        out = tmp_path / "new" / "timings.json"
        status = check_device.main([*families, "--out", str(out)])
        return status, json.loads(out.read_text()), capsys.readouterr().out

    return run


def plant(monkeypatch, second, fresh=lambda: jnp.full(3, 1.02)):
    """A family of one method. It gives ones on the CPU, and `second()` on the other device.

    Noise from a seeded key adds 0.01, and a fresh key gives `fresh()`.
    """
    results = iter([lambda: jnp.full(3, 1.01)] * 2 + [lambda: jnp.ones(3), second, fresh])

    def prepare(method, epsilon):
        result = next(results)
        return lambda key: result()

    monkeypatch.setattr(check_device, "FAMILIES", {"toy": (["only"], prepare)})


@pytest.mark.slow
def test_every_method_agrees(check, monkeypatch):
    monkeypatch.setattr(check_device, "SECONDS", math.inf)  # a busy machine is no failure
    status, report, _ = check()
    assert status == 0
    assert {row["family"] for row in report["cases"]} == set(check_device.FAMILIES)


def test_timings_are_written_and_a_missing_accelerator_is_named(check, monkeypatch):
    plant(monkeypatch, lambda: jnp.ones(3) + 1e-6)
    status, report, said = check()
    assert status == 0
    assert report["cases"][0]["seconds"]["device"]["best"] > 0
    absent = jax.default_backend() == "cpu"
    assert ("no accelerator" in said) == (report["accelerator"] is None) == absent


@pytest.mark.parametrize(
    ("second", "verdict"),
    [
        (lambda: jnp.ones(3).at[1].set(1.01), "mismatch"),
        (lambda: jnp.ones(3) + 2**-12, "mismatch"),  # as TF32 rounds
        (lambda: jnp.ones(3) * math.nan, "mismatch"),
        (lambda: jnp.ones(1), "mismatch"),
        (lambda: 1 / 0, "error"),
        (lambda: jax.device_put(np.ones(3), jax.devices("cpu")[0]), "error"),
    ],
)
def test_a_wrong_result_fails(check, monkeypatch, second, verdict):
    plant(monkeypatch, second)
    status, report, _ = check()
    assert (status, report["cases"][1]["status"]) == (1, verdict)


@pytest.mark.parametrize("value", [1.0, 2.0], ids=["no noise", "too much"])
def test_a_fresh_key_with_the_wrong_noise_fails(check, monkeypatch, value):
    plant(monkeypatch, lambda: jnp.ones(3), fresh=lambda: jnp.full(3, value))
    assert [row["status"] for row in check()[1]["cases"]] == ["ok", "ok", "mismatch"]


def test_running_out_of_time_fails(check, monkeypatch):
    monkeypatch.setattr(check_device, "SECONDS", 0)
    status, report, _ = check("text")
    assert (status, report["cases"][0]["status"]) == (1, "not run")
