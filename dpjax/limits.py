"""The largest sizes that our experiments and methods take, and how much memory there is."""

import contextlib
import functools
import sys
from pathlib import Path

import psutil

from dpjax.errors import InputError

_MOST = {"N": 10**9, "L": 10**8, "M": 10**7, "T": 10**6, "D": 2**16, "degree": 100}
_MOST_OTHER = 10**7
_LOWER = {
    "noisyhead": {"D": 4096, "layers": 24, "heads": 16},
    "memory": {"T": 10**4},
    "text": {"T": 10**4},
}


def check_limit(family: str, name: str, value: int) -> int:
    """Return the size `value`, unless it is past the family's limit for `name`."""
    most = (_MOST | _LOWER.get(family, {})).get(name, _MOST_OTHER)
    if value > most:
        raise InputError(f"{name} may be up to {most:,}, got {value:,}")
    return value


@functools.cache
def memory_limit() -> int:
    """Return the bytes that a device has: an accelerator's own, or else the host's."""
    import jax  # not at the top, so that a command which only reads a file starts quickly

    return int((jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or host_memory())


@functools.cache
def host_memory() -> int:
    """Return the least of the machine's memory, its container's limit and `ulimit -v`, in bytes."""
    limits = [psutil.virtual_memory().total]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    if sys.platform == "linux":
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)  # no limit is written as -1
