"""The largest sizes that our experiments and methods take, and how much memory there is."""

import contextlib
import functools
import math
import sys
from pathlib import Path

import psutil
import yaml

from dpjax.errors import InputError

_MOST = {"N": 10**9, "L": 10**8, "M": 10**7, "T": 10**6, "D": 2**16, "degree": 100}
_MOST_OTHER = 10**7
_MOST_YAML_LEVELS, _MOST_YAML_VALUES = 32, 100_000
_LOWER = {
    "sweep": {"candidates": 10**4},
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


def check_yaml(source: str, text: str | bytes) -> None:
    """Refuse YAML that is nested too deeply, or whose aliases multiply it, before it is loaded."""
    sizes: dict[str | None, float] = {}  # the values that each anchor stands for
    unclosed: list[tuple[str | None, float]] = []  # each one's anchor, and the values before it
    values = 0.0
    with contextlib.suppress(yaml.YAMLError):  # whoever loads it will say what is wrong
        for event in yaml.parse(text, yaml.BaseLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                unclosed.append((event.anchor, values))
                sizes[event.anchor] = math.inf  # within itself, an alias has no end
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = unclosed.pop()
                sizes[anchor] = values - before
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if len(unclosed) > _MOST_YAML_LEVELS:
                raise InputError(f"{source} is nested too deeply: over {_MOST_YAML_LEVELS} levels")
            if values > _MOST_YAML_VALUES:
                raise InputError(
                    f"{source} has over {_MOST_YAML_VALUES:,} values, with its aliases written out"
                )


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
