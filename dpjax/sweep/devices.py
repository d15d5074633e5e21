"""Setting JAX up for sweeps. Only the command line does this, never an import."""

import contextlib
import hashlib
import os
import platform
import re
import warnings
from pathlib import Path

import jax

from dpjax.io.cache import cache_folder


def configure(cpu_devices: int | None = None) -> None:
    """One CPU device a core, so that trials spread over them, and a disk cache of compiled code.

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
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / processor()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A cut-off or unwritable entry costs one compilation and nothing else.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def usable() -> int:
    """How many devices a sweep may use. Several on a CPU need the threads of `configure`."""
    on_cpu = jax.default_backend() == "cpu"
    return 1 if on_cpu and "PJRT_NPROC" not in os.environ else jax.local_device_count()


def processor() -> str:
    """Machines that share a home folder must not run code compiled for another's instructions."""
    info = Path("/proc/cpuinfo")
    features = re.search(r"^(flags|Features).*", info.read_text() if info.exists() else "", re.M)
    return hashlib.sha256((features[0] if features else platform.machine()).encode()).hexdigest()[
        :12
    ]
