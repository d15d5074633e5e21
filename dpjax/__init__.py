"""Differential privacy inside attention and memory models.

Import the part that you need: `privacy`, `noisyhead`, `attention`, `memory`, `text`,
`generation`, `lm`, `audit`, `falsify` or `sweep`.
"""

from dpjax import compiler
from dpjax.errors import InputError

__all__ = ["InputError"]

compiler.set_flag()
