"""Checking that this machine embeds each record alike, whichever others are beside it."""

import functools

import numpy as np

from dpjax import lm
from dpjax.errors import InputError


@functools.cache
def check_encoder(name: str) -> None:
    """Refuse an encoder, or a machine, on which one text could change a bit of another's vector."""
    texts = [" ".join("abcdefg"[i * size % 7] for i in range(size)) for size in range(1, 49)]
    among_all, among_few = (lm.embed(each, name, cache=False) for each in (texts, texts[2::3]))
    if not np.array_equal(among_all[2::3], among_few):
        raise InputError(
            f"on this machine, how {name} rounds one record depends on the others; "
            "try another device, such as JAX_PLATFORMS=cpu"
        )
