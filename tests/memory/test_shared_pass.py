"""The pass that many queries share, against the direct routine and against float64."""

import jax
import numpy as np
import pytest

from dpjax import memory
from dpjax.memory import shared_pass
from dpjax.memory.gate import in_blocks, squared_distances
from dpjax.privacy import seeded_key

N, D, M, R, STEP = shared_pass.SPAN + 500, 8, 7, 3, 2.0**-19


@jax.jit
def shared_and_direct(bank, centres):
    gates = shared_pass.shared_gates(bank, centres, jax.numpy.asarray(R, bank.dtype))
    squares = jax.vmap(jax.vmap(squared_distances, (0, None)), (None, 0))(in_blocks(bank), centres)
    return gates(centres), squares.reshape(M, -1)[:, :N] <= R * R


def check_gates(offset, spread, dtype):
    """Half the bank is on a gate's edge, and some rows are not numbers or are huge."""
    rng = np.random.default_rng(0)
    centres = np.round((offset + spread * rng.normal(size=(M, D))) / STEP) * STEP
    centres, away = centres.astype(dtype), rng.normal(size=(N, D))
    away[::2] *= R / np.linalg.norm(away[::2], axis=1, keepdims=True)
    bank = (centres[np.arange(N) % M] + away).astype(dtype)
    bank[[1, 3, 600, 601, -1], 0] = np.nan, np.inf, 3e38, -1e19, np.nan
    found, inside = jax.device_get(shared_and_direct(bank, centres))
    np.testing.assert_array_equal(found.size, inside.sum(1))
    assert found.size.min() > N / M / 2
    steps = np.rint(np.where(inside[..., None], bank, centres[:, None]) / np.float64(STEP))
    totals = (steps - centres[:, None].astype(float) / STEP).sum(1) * STEP
    np.testing.assert_allclose(np.sum(found.total, 0, float), totals, 0, (dtype is float) * 1e-4)


@pytest.mark.parametrize(("offset", "spread"), [(0, 1), (4096, 1), (0, 1e4), (-1e6, 1)])
def test_the_members_are_the_direct_routines_and_the_sums_exact(offset, spread):
    """At 4,096 the steps wrap round in an int32."""
    check_gates(offset, spread, np.float32)


@pytest.mark.slow
def test_in_float64():
    with jax.enable_x64():
        check_gates(1e9, 1, float)
        check_gates(0, 1, np.float32)


@pytest.mark.slow
def test_ratio_is_the_same_by_either_route(monkeypatch, strong_key):
    """With queries for two passes."""
    rng = np.random.default_rng(0)
    data = rng.standard_normal((N, 40), np.float32), rng.standard_normal((175, 40), np.float32) / 2
    built, made = memory.mechanism(N=N, D=40, M=175, r=8, epsilon=100, delta=1e-5), []
    for shared in (False, True):
        monkeypatch.setattr(shared_pass, "pays", lambda *_, shared=shared: shared)
        memory.walk.run_plan.clear_cache()
        made.append(built(seeded_key(0), data).trajectory)
    fresh = built(strong_key(), data).trajectory
    answers = jax.jit(lambda key, data: built(key, data).answers)
    exported = jax.export.export(answers, platforms=["cuda", "tpu"])(seeded_key(0), data)
    memory.walk.run_plan.clear_cache()
    assert np.median(np.abs(made[0] - made[1])[:, 1:]) < 1e-5
    np.testing.assert_allclose(*made, atol=2e-3)  # a memory on an edge may change sides
    np.testing.assert_allclose(fresh, made[0], atol=0.1)
    assert "f64" not in exported.mlir_module()
