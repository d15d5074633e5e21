"""Fresh keys where the user has named an accelerator as JAX's only platform."""

import os
import subprocess
import sys

import jax
import pytest


def run(code, platforms):
    environment = os.environ | {"JAX_PLATFORMS": platforms}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_the_cpu_is_listed_after_the_users_platform():
    code = "import jax, dpjax.privacy; print(jax.config.jax_platforms)"
    assert run(code, "tpu").stdout.strip() == "tpu,cpu"


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
def test_a_release_is_made_on_a_gpu_alone():
    code = """
import numpy as np
from dpjax import memory, privacy
made = memory.retrieve(privacy.fresh_key(), np.ones((999, 1)), [[.8]], r=1, epsilon=4, delta=1e-5)
print(round(made.answers.item(), 1))
"""
    assert run(code, "cuda").stdout.strip() == "1.0"
    late = run(f"import jax; jax.numpy.ones(1)\n{code}", "cuda")
    assert "add cpu to JAX_PLATFORMS" in late.stderr
