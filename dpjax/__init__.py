"""Differential privacy inside attention and memory models.

Import the part you need: `dpjax.privacy`, `dpjax.noisyhead`, `dpjax.attention` or `dpjax.sweep`.
"""

from dpjax.errors import InputError

__all__ = ["InputError"]
