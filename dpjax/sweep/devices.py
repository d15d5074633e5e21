"""Setting JAX up for a command or a launcher's worker. Importing dpjax never does this."""

import contextlib
import hashlib
import itertools
import os
import platform
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import filelock
import jax

from dpjax.io.cache import cache_folder

_held_locks: list[filelock.BaseFileLock] = []  # a lock is released when nothing refers to it


def configure(cpu_devices: int | None = None) -> None:
    """Make each core a device, so that trials spread over them, and cache compiled code on disk.

    What the user has set is left alone.
    """
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    forced = re.search(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    chosen = int(os.environ.get("JAX_NUM_CPU_DEVICES") or (forced[1] if forced else 0))
    # A batched LAPACK or FFT call blocks its thread while it waits for others in the same pool.
    # With only a thread for each device, they all block and the sweep hangs.
    os.environ.setdefault("PJRT_NPROC", str(max(cores, chosen) * 4))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers may share a GPU
    if not chosen:
        with contextlib.suppress(RuntimeError):  # JAX has started, and keeps its devices
            jax.config.update("jax_num_cpu_devices", cpu_devices or cores)
    cache_compiled_code()


def cache_compiled_code() -> None:
    """Keep compiled code on disk, unless the user has chosen a folder for that."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / processor()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # JAX would also turn on XLA's autotune cache, where a failed write ends the program.
        if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
            jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    # A cut-off or unwritable entry costs one compilation and nothing else.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def usable() -> int:
    """Return how many devices a sweep may use. Several on a CPU need the threads of `configure`."""
    on_cpu = jax.default_backend() == "cpu"
    return 1 if on_cpu and "PJRT_NPROC" not in os.environ else jax.local_device_count()


def processor() -> str:
    """Return a name for this CPU's instructions, since machines may share a home folder's cache."""
    info = Path("/proc/cpuinfo")
    features = re.search(r"^(flags|Features).*", info.read_text() if info.exists() else "", re.M)
    described = features[0] if features else platform.machine()
    return hashlib.sha256(described.encode()).hexdigest()[:12]


def gpu_cards() -> list[str]:
    """Return this process's GPUs, each as CUDA_VISIBLE_DEVICES would name it."""
    numbers = [d.local_hardware_id for d in jax.local_devices() if d.platform == "gpu"]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):  # CUDA numbers these from 0
        return [visible.split(",")[number].strip() for number in numbers]
    return [str(number) for number in numbers]


def start_worker(cards: Sequence[str], folder: Path) -> None:
    """Set up a new worker process, with one of the cards. It must come before JAX starts.

    Workers number themselves by the first lock in `folder` that is free, so one that replaces
    another takes over its card.
    """
    if cards:
        os.environ["CUDA_VISIBLE_DEVICES"] = cards[_lock_a_number(folder) % len(cards)]
    configure(cpu_devices=1)  # the launcher spreads the work over the cores


def _lock_a_number(folder: Path) -> int:
    for number in itertools.count():
        lock = filelock.FileLock(folder / f"worker-{number}.lock")
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(blocking=False)
            _held_locks.append(lock)
            break
    return number
