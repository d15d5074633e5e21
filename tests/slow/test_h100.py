"""What each case would launch on an H100. XLA's CUDA compiler needs no device for that."""

import json
import os
import subprocess
import sys

import h100
import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        "DPJAX_CUDA_PLUGIN" not in os.environ, reason="needs DPJAX_CUDA_PLUGIN; see tests/h100.py"
    ),
]


@pytest.mark.parametrize("case", h100.CASES)
def test_few_kernels_are_launched(case):
    """In a process of its own, since JAX looks for plugins only once."""
    command = [sys.executable, h100.__file__, case]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    _, kernels, waiting_loops = h100.CASES[case]
    assert 0 < found["kernels"] <= kernels
    assert found["waiting_loops"] <= waiting_loops
    assert found["megabytes"] < 8000
