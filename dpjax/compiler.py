"""The cure for the releases of jaxlib that compute some sums wrongly on a CPU.

They miscompile a product with a constant matrix that is followed by a sum, and say nothing: a head
of zeros predicts 1e31. The fault is in XLA's YNNPACK fusions, so those are turned off.
tests/test_compiler.py has the case.
"""

import functools
import os
import re
import sys
from typing import Any

_OPTION = "xla_cpu_experimental_ynn_fusion_type"
FLAG = f"--{_OPTION}="
_BROKEN_IN, _FIXED_IN = (0, 10, 2), (0, 12, 1)


def jaxlib_release() -> tuple[int, ...]:
    """The first three numbers of jaxlib's version. Neither jax nor XLA is loaded to read them."""
    from jaxlib.version import __version__

    return tuple(map(int, re.findall(r"\d+", __version__)[:3]))


def miscompiles(release: tuple[int, ...]) -> bool:
    """Whether this release of jaxlib needs the cure."""
    return _BROKEN_IN <= release < _FIXED_IN


def fast_compile_options() -> dict[str, Any]:
    """For code that runs once on a CPU: it compiles in a sixth of the time, and runs slower."""
    options: dict[str, Any] = {"xla_backend_optimization_level": 0}
    options |= {
        "xla_llvm_disable_expensive_passes": True,
        "xla_cpu_parallel_codegen_split_count": 1,
    }
    if jaxlib_release() < (0, 11, 1):  # later ones abort on it
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def cure() -> None:
    """Keep jaxlib from miscompiling, here and in child processes. A sound release is left alone.

    It never imports jax, and may be called again once jax is imported.
    """
    if not miscompiles(jaxlib_release()):
        return
    flags = os.environ.get("XLA_FLAGS", "").strip()
    names_a_file = flags and not flags.startswith("--")
    if not names_a_file and FLAG not in flags.split():
        os.environ["XLA_FLAGS"] = f"{flags} {FLAG}".strip()
    if "jax" in sys.modules:
        _cure_each_compilation()


@functools.cache
def _cure_each_compilation() -> None:
    """XLA reads XLA_FLAGS once. It may have done so already, or the user may yet replace them.

    JAX has no public way to set an option for every compilation. The private one that is used here
    is the same in all of the releases that need it.
    """
    import jax
    from jax._src import compiler

    original = compiler.get_compile_options

    @functools.wraps(original)
    def cured(*args: Any, **options: Any) -> Any:
        if getattr(options.get("backend"), "platform", None) == "cpu":
            given = options.get("env_options_overrides") or {}
            options["env_options_overrides"] = {**given, _OPTION: ""}
        return original(*args, **options)

    compiler.get_compile_options = cured
    jax.clear_caches()  # of what was compiled without the cure
