"""One sweep over several hosts, through `jax.distributed`.

Every host runs the same command. Each takes a share of every batch of trials, and the first keeps
the store. Trials need nothing from each other, so only their results cross the network.
"""

import contextlib
import dataclasses
import io
import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

# JAX's key-value store has no public name. The public `process_allgather` cannot replace it: on a
# CPU it gives up on a host that is busy for long, and needs a port of its own on every host.
from jax._src import distributed

from dpjax.errors import InputError, count
from dpjax.io.arrays import npz_bytes

T = TypeVar("T")
Arrays = Mapping[str, np.ndarray]
_ERROR = "dpjax error"
_STOPPED = "dpjax/stopped"
_SILENCE = 40  # seconds after which a host counts as lost, and the others stop
_rounds = itertools.count()


class _Abandoned(SystemExit):
    """Another host has stopped. No point has failed: a job saves its trials, and stops."""


@dataclasses.dataclass(frozen=True)
class Cluster:
    """Where the hosts are. With `detect`, JAX finds the rest on Slurm, Open MPI and TPU pods."""

    coordinator: str | None = None
    hosts: int | None = None
    host: int | None = None
    detect: bool = False


@contextlib.contextmanager
def joined(cluster: Cluster | None) -> Iterator[None]:
    """Connect to the other hosts for as long as the block runs."""
    if cluster is None:
        yield
        return
    if cluster.hosts is not None and not 0 <= (cluster.host or 0) < count("hosts", cluster.hosts):
        raise InputError(f"--host counts from 0 to {cluster.hosts - 1}, got {cluster.host}")
    address = cluster.coordinator or ""
    if address and not address.rpartition(":")[2].isdigit():
        raise InputError(f"--coordinator must be HOST:PORT, got {address}")
    is_loopback = address.startswith(("127.", "localhost:"))
    named = (cluster.coordinator, cluster.hosts, cluster.host)
    if None in named and not cluster.detect:
        raise InputError("give --coordinator, --hosts and --host together, or else --distributed")
    jax.config.update("jax_cpu_collectives_implementation", None)  # they would open more ports
    try:
        jax.distributed.initialize(
            *named,
            cluster_detection_method=None if cluster.detect else "deactivate",
            heartbeat_timeout_seconds=_SILENCE,
            coordinator_bind_address=address if is_loopback else None,
        )
    except ValueError as error:
        raise InputError(
            f"found no cluster; give --coordinator, --hosts and --host ({error})"
        ) from None
    try:
        yield
    except _Abandoned:
        raise OSError("another host has stopped; run the same command to continue") from None
    except BaseException:
        _client().key_value_set(f"{_STOPPED}/{number()}", "")  # or the others would wait for it
        raise
    finally:
        jax.distributed.shutdown()


def number() -> int:
    """Return this host's number, from 0."""
    return jax.process_index() if jax.distributed.is_initialized() else 0


def total() -> int:
    """Return how many hosts there are."""
    return jax.process_count() if jax.distributed.is_initialized() else 1


def together(work: Callable[[], Arrays]) -> list[Arrays]:
    """Run `work` on each host, and return all results. If it fails on one, it fails on all."""
    if total() == 1:
        return [work()]
    try:
        mine = npz_bytes(work())
    except Exception as error:
        told = [type(error).__name__, str(error), traceback.format_exc()]
        _exchange(npz_bytes({_ERROR: np.array(told)}))
        raise
    results = [dict(np.load(io.BytesIO(each), allow_pickle=False)) for each in _exchange(mine)]
    for host, result in enumerate(results):
        if _ERROR in result:
            kind, message, trace = result[_ERROR].tolist()
            if kind == InputError.__name__:
                raise InputError(f"on host {host}: {message}")
            raise RuntimeError(f"on host {host}: {kind}: {message}\n{trace}")
    return list(results)


def on_each(work: Callable[[], T]) -> T:
    """Run `work` on each host as `together` does, and return this host's own result."""
    results = []

    def keep_result() -> Arrays:
        results.append(work())
        return {}

    together(keep_result)
    return results[0]


def from_first(work: Callable[[], list[int]]) -> list[int]:
    """Run `work` on the first host alone, and return its numbers on every host."""
    return together(lambda: {} if number() else {"all": np.array(work())})[0]["all"].tolist()


def _exchange(mine: bytes) -> list[bytes]:
    """Publish this host's bytes, and return those of all hosts once they have come."""
    client, now = _client(), next(_rounds)
    client.key_value_set_bytes(f"dpjax/{now}/{number()}", mine)
    found: list[bytes] = []
    while len(found) < total():
        try:  # in short waits, so that Ctrl-C is heard
            found.append(client.blocking_key_value_get_bytes(f"dpjax/{now}/{len(found)}", 1000))
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
            if client.key_value_dir_get(_STOPPED):
                raise _Abandoned from None
    client.key_value_delete(f"dpjax/{now - 1}/{number()}")  # all have gone past it
    return found


def _client() -> Any:
    return distributed.global_state.client
