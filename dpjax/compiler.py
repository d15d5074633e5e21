"""Keeping clear of the releases of jaxlib that compute some sums wrongly on a CPU.

They miscompile a product with a constant matrix that is followed by a sum, and say nothing: a head
of zeros predicts 1e31. The fault is in XLA's YNNPACK fusions. An install never picks those
releases, but a machine may bring one. There a flag turns the fusions off. XLA reads its flags once,
at JAX's first operation, so `check_sound` finds out whether the flag came in time.
"""

import concurrent.futures
import functools
import os
import re

from dpjax.errors import InputError

FLAG = "--xla_cpu_experimental_ynn_fusion_type="
_BROKEN_IN, _FIXED_IN = (0, 10, 2), (0, 12, 1)


def jaxlib_release() -> tuple[int, ...]:
    """Return the first three numbers of jaxlib's version, without loading jax or XLA."""
    from jaxlib.version import __version__

    return tuple(map(int, re.findall(r"\d+", __version__)[:3]))


def miscompiles(release: tuple[int, ...]) -> bool:
    """Say whether a release of jaxlib has the fault."""
    return _BROKEN_IN <= release < _FIXED_IN


def fast_compile_options() -> dict[str, int | bool]:
    """Return options for code that runs once on a CPU: it compiles sooner, and runs slower."""
    options: dict[str, int | bool] = {"xla_backend_optimization_level": 0}
    options |= {
        "xla_llvm_disable_expensive_passes": True,
        "xla_cpu_parallel_codegen_split_count": 1,
    }
    if jaxlib_release() < (0, 11, 1):  # later ones abort on it
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def set_flag() -> None:
    """Add the flag to XLA_FLAGS, here and for child processes, if this jaxlib needs it."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    names_a_file = flags and not flags.startswith("--")
    if miscompiles(jaxlib_release()) and not names_a_file and FLAG not in flags.split():
        os.environ["XLA_FLAGS"] = f"{flags} {FLAG}".strip()


def check_sound() -> None:
    """Refuse to go on in a process that has the faulty fusions on."""
    if miscompiles(release := jaxlib_release()) and _fuses():
        raise InputError(
            f"jaxlib {'.'.join(map(str, release))} computes some sums wrongly on a CPU, and JAX "
            f"was started without {FLAG} in XLA_FLAGS. Start again, importing dpjax after you set "
            "XLA_FLAGS and before you use JAX; or install jax 0.10.1 or 0.12.1"
        )


@functools.cache
def _fuses() -> bool:
    """Compile the case that goes wrong, and say whether it is fused or its result is wrong."""
    import jax
    import numpy as np

    def squared_sums(rows: jax.Array) -> jax.Array:
        return (jax.numpy.matmul(rows, jax.numpy.ones((31, 31), rows.dtype)) * rows).sum(-1)

    def is_faulty() -> bool:
        try:
            cpu = jax.local_devices(backend="cpu")[0]
        except RuntimeError:  # then nothing is compiled for a CPU
            return False
        rows = np.random.default_rng(0).normal(size=(500, 31)).astype(np.float32)
        placed = jax.device_put(rows, cpu)
        compiled = jax.jit(squared_sums).lower(placed).compile()
        is_right = np.allclose(compiled(placed), rows.sum(-1) ** 2, atol=1e-2)
        return "ynn_fusion" in (compiled.as_text() or "") or not is_right

    # The caller may be under jit or a mesh, and another thread is under neither.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(is_faulty).result()
