"""How much memory there is."""

import contextlib
import functools
from pathlib import Path

import jax
import psutil


@functools.cache
def memory_limit() -> int:
    """The bytes that a device has: an accelerator's own, or the least of the host's limits."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    limits = [psutil.virtual_memory().total]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return int(min(limits))
