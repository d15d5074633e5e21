from pathlib import Path

import pytest
from support import blocks

WRAPPERS = """
import functools

import dpjax.attention.sums
from dpjax import attention, memory, noisyhead, text

head = functools.partial(noisyhead.FAMILY.methods["noisyhead"])
sketch = functools.partial(attention.FAMILY.methods["sketch"])
tree = functools.partial(dpjax.attention.sums.FAMILY.methods["range_tree"])
brace = functools.partial(memory.FAMILY.methods["brace"])
exponential = functools.partial(text.FAMILY.methods["exponential"])
"""


@pytest.fixture
def mine(dpjax):
    """The manual's methods, each in the module of its name, and `wrap`, which wraps ours."""
    Path("my code").mkdir()
    (scalar,) = blocks("docs/extending.md", "python", "Add a method")
    _, *others = blocks("docs/extending.md", "python", "What a method gets and returns")
    for name, code in zip(
        ("head", "attend", "recall", "noise", "thrifty"), (scalar, *others), strict=True
    ):
        assert sum(map(bool, code.splitlines())) < 20
        Path(f"my code/{name}.py").write_text(code)
    Path("my code/wrap.py").write_text(WRAPPERS)

    def run(command, *words):
        more = ["out=out", "wandb.mode=disabled"] if command in ("run", "falsify") else []
        return dpjax(command, "--config-dir", "my code", *words, *more)

    return run
