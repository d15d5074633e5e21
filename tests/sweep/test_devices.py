"""Every method gives the same rows on eight simulated devices as on one."""

import os
import subprocess
import sys

import pandas as pd
import pytest
from small import SMALL, methods_of, write_inputs
from support import rows_of

from dpjax.sweep.grid import read_request

pytestmark = pytest.mark.slow

EVERY_METHOD = ["noisyhead_utility", "attention_rates", "memory_rates", "text_privacy"]
OF_THEIR_OWN = {"memory_store": "method=store", "attention_intents": "method=store,slots,centroids"}


def assert_same_rows(*words):
    rows = []
    for devices in "18":
        command = [sys.executable, "-m", "dpjax", "run", *words, "epsilon=2", "wandb.mode=disabled"]
        env = os.environ | {"JAX_NUM_CPU_DEVICES": devices}
        subprocess.run([*command, f"out={devices}"], env=env, check=True)
        rows.append(rows_of(devices).filter(regex="(?<!seconds)$"))
    pd.testing.assert_frame_equal(*rows, rtol=1e-3, atol=1e-6)
    return rows[0]


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_a_familys_methods(dpjax, tiny, name):
    words = [f"experiment={name}", *SMALL[name].format(tiny=tiny).split(), "trials=8"]
    experiment = read_request(words, None).experiment
    key, methods = experiment.method_key, methods_of(experiment)
    assert set(assert_same_rows(*words, f"{key}={','.join(methods)}")[key]) == set(methods)


@pytest.mark.parametrize("name", OF_THEIR_OWN)
def test_stores_and_labels(dpjax, name):
    write_inputs()
    words = [*SMALL[name].split(), OF_THEIR_OWN[name], "trials=8"]
    assert "store" in set(assert_same_rows(f"experiment={name}", *words).method)


def test_training_a_reader(dpjax):
    assert len(
        assert_same_rows("experiment=text_policy", *SMALL["text_policy"].split(), "trials=1")
    )
