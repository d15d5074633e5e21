"""The hook through which an audit watches a mechanism's noise, and replaces it.

It belongs to a key, and is no switch. An audit's key runs the same code as a fresh key, but ends
with a mark of 128 bits, which the keys derived from it keep. A fresh key never has that mark, so
its noise is never seen or changed. A marked key is refused once its audit has ended.

It also has a type of its own, for which noise is not drawn ahead, but at each sum.
"""

import contextlib
import hashlib
import inspect
import itertools
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from dpjax.errors import InputError

# A key's 32 bytes are its variant, its name, its listener's number, and the mark.
NAME_BYTES = 12
_MARK = b"dpjax audit key."
_DERIVES_KEYS = ("split", "fold", "leaf")
_NOISE_MODULES = ("dpjax.privacy.noise", "dpjax.privacy.noise_ahead", __name__)


class Listener(Protocol):
    """What an audit is told. A `name` stands for a key, and is the same in every variant."""

    def noise(
        self, name: bytes, law: str, value: np.ndarray, scale: np.ndarray, site: str, smooth: bool
    ) -> np.ndarray:
        """Return the noisy value. `smooth` says that the scale may depend on private data."""

    def sample(self, name: bytes, rate: float, chosen: np.ndarray) -> np.ndarray:
        """Return the mask of a Poisson sample, in place of the one that was drawn."""

    def other_draw(self, size: int) -> None:
        """Note that `size` random bytes were drawn for something else."""


_listeners: dict[bytes, Listener] = {}


@contextlib.contextmanager
def listening(listener: Listener, name: bytes, variant: int) -> Iterator[np.ndarray]:
    """Yield the words of a key that reports to `listener` until the block ends.

    Keys of one name and two variants give their noise the same names, and draw other random bits.
    """
    numbers = (n.to_bytes(3) for n in itertools.count())
    number = next(n for n in numbers if _listeners.setdefault(n, listener) is listener)
    try:
        yield np.frombuffer(bytes([variant]) + name + number + _MARK, "<u4")
    finally:
        del _listeners[number]


def listener_of(seed: bytes) -> Listener | None:
    """Return the audit that a key's bytes report to, or None for any other key."""
    if not seed.endswith(_MARK):
        return None
    listener = _listeners.get(seed[NAME_BYTES + 1 : -len(_MARK)])
    if listener is None:
        raise InputError("this key belongs to an audit that has ended; take a privacy.fresh_key()")
    return listener


def stream(listener: Listener, seed: bytes, purpose: object, size: int) -> bytes:
    """Return random bytes for an audit's key. Where they are new keys, those keep its mark."""
    label = repr(purpose).encode()
    if not (isinstance(purpose, tuple) and purpose[0] in _DERIVES_KEYS):
        listener.other_draw(size)
        return hashlib.shake_256(seed + label).digest(size)
    names, head, tail = hashlib.shake_256(name_of(seed) + label), seed[:1], seed[1 + NAME_BYTES :]
    rows = np.frombuffer(names.digest(size // len(seed) * NAME_BYTES), f"V{NAME_BYTES}")
    return b"".join(head + row.tobytes() + tail for row in rows)


def name_of(seed: bytes) -> bytes:
    """Return the part of an audit's key that tells it from the others."""
    return seed[1 : 1 + NAME_BYTES]


def watched_samples(words: np.ndarray, rates: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Return the masks of Poisson samples as they are, or for an audit's keys as it chooses."""
    masks = chosen.copy()
    for place in np.ndindex(words.shape[:-1]):
        seed = words[place].astype("<u4").tobytes()
        if listener := listener_of(seed):
            masks[place] = listener.sample(name_of(seed), float(rates[place]), chosen[place])
    return masks


def call_site() -> str:
    """Return the line that asks for noise, as in "total (mine.py, line 7)"."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        is_plumbing = module in _NOISE_MODULES or module.partition(".")[0] in ("jax", "contextlib")
        if not is_plumbing and frame.f_code.co_name != "settled":
            # Code that was copied to a worker has lost its file's name, and its module has not.
            file = Path(frame.f_globals.get("__file__") or frame.f_code.co_filename)
            return f"{frame.f_code.co_name} ({file.name}, line {line})"
    return ""
