"""How a batch is run changes no trial's numbers."""

import jax
import numpy as np
import pytest

from dpjax.sweep.batches import batched, choose_batching, trial_keys


def stage(key, own, shared):
    return {"x": jax.random.normal(key, (3,)) * own + shared}


@pytest.mark.parametrize("in_turn", [False, True])
def test_a_batch_gives_what_each_trial_gives_alone(in_turn):
    devices = jax.local_device_count()
    keys, own = trial_keys(0, 0, 3 * devices)[0], np.arange(3.0 * devices, dtype="f")
    alone = [stage(key, value, 2.0)["x"] for key, value in zip(keys, own, strict=True)]
    together = batched(stage, devices, in_turn)(keys, own, np.float32(2))
    np.testing.assert_allclose(together["x"], alone, atol=1e-5)


def test_only_large_trials_on_a_cpu_are_drawn_in_turn():
    assert choose_batching(2**22, 500).draws_in_turn == (jax.default_backend() == "cpu")
    assert not choose_batching(2**10, 500).draws_in_turn
