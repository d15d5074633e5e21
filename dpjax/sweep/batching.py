"""How many trials run at once, from the memory that one needs."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.extend.core import Jaxpr, jaxprs_in_params

from dpjax.errors import InputError
from dpjax.sweep.experiment import Experiment
from dpjax.sweep.points import Point
from dpjax.sweep.trials import freeze, stages

_CPU_SHARE = 2**25  # bytes a core: larger batches fall out of cache and run no faster
_CPU_TOTAL = 2**31
_MOST_TRIALS = 4096  # on a device


@dataclasses.dataclass(frozen=True)
class Batching:
    devices: int = 1
    per_device: int = 1

    @property
    def size(self) -> int:
        return self.devices * self.per_device


def choose_batching(need: int, trials: int) -> Batching:
    """Free memory plays no part, so that a resumed sweep batches and rounds as it did before."""
    devices, limit = min(jax.local_device_count(), trials), memory_limit()
    if jax.default_backend() == "cpu":
        devices, share = max(1, min(devices, min(_CPU_TOTAL, limit // 2) // need)), _CPU_SHARE
    else:
        share = limit // 4
    # Four batches or more, so that little is padded and the progress bar moves.
    wanted = min(share // need, trials // (4 * devices), _MOST_TRIALS)
    return Batching(devices, 2 ** int(math.log2(max(wanted, 1))))


def trial_bytes(experiment: Experiment, job: Sequence[Point], data_args: Any) -> int:
    """About the most that one trial of the job holds at once. Refuses one that cannot fit.

    A stage that cannot be traced counts for nothing here; it fails its points when it runs.
    """
    if not experiment.jit:
        return 1
    data_stage, trial_stage = stages(experiment)
    key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
    need, data = _stage_bytes(job[0], data_stage, key, None, data_args)
    seen = set()
    for point in job if need else ():
        args = freeze(point.setup.args)
        if (shape := signature(args)) not in seen:
            seen.add(shape)
            need = max(need, _stage_bytes(point, trial_stage, key, data, args)[0])
    return max(need, 1)


def signature(args: Any) -> Any:
    """Equal for arguments that share compiled code."""
    leaves, tree = jax.tree.flatten(args)
    return tree, tuple((getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves)


def memory_limit() -> int:
    """The bytes that a device has: an accelerator's own, or the least of the host's limits."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    limits = [psutil.virtual_memory().total]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return int(min(limits))


def _stage_bytes(point: Point, stage: Callable[..., Any], *args: Any) -> tuple[int, Any]:
    try:
        traced = stage.trace(*args)  # type: ignore[attr-defined]
    except InputError:
        raise
    except Exception:
        return 0, None
    jaxpr, limit = traced.jaxpr.jaxpr, memory_limit()
    held = sum(map(_bytes, [*jaxpr.invars, *jaxpr.outvars]))
    largest = max(_intermediates(jaxpr), default=0)
    need = 1 + held + 4 * largest
    if limit / 8 < need < 64 * limit:  # near enough to ask the compiler, which knows what it fuses
        usage = traced.lower().compile().memory_analysis()
        need = held + usage.temp_size_in_bytes if usage else need
    if need > 0.9 * limit:
        raise InputError(
            f"{point.label} cannot fit in memory: one trial needs about {need / 2**30:,.0f} GiB, "
            f"and the device has {limit / 2**30:,.0f} GiB"
        )
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), traced.out_info)
    return need, shapes


def _intermediates(jaxpr: Jaxpr) -> Iterator[int]:
    for equation in jaxpr.eqns:
        yield from map(_bytes, equation.outvars)
        for inner in jaxprs_in_params(equation.params):
            yield from _intermediates(inner)


def _bytes(variable: Any) -> int:
    aval = variable.aval
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0
