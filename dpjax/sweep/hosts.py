"""One sweep over several hosts.

Every host runs the same command. Each takes a share of every batch of trials, and the first keeps
the store. Trials need nothing from each other, so only their results cross the network. They go
over one socket to the first host, since JAX's collectives give up on a host that is busy for long.
"""

import contextlib
import dataclasses
import io
import socket
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from dpjax.errors import InputError, count
from dpjax.io.arrays import npz_bytes

T = TypeVar("T")
Arrays = Mapping[str, np.ndarray]
_ERROR = "dpjax error"
_PATIENCE = 300  # seconds for all the hosts to start


class _Abandoned(SystemExit):
    """Another host has stopped. No point has failed: a job saves its trials, and stops."""


@dataclasses.dataclass
class Cluster:
    """This host's place among the others."""

    number: int = 0
    total: int = 1
    links: list[socket.socket] = dataclasses.field(default_factory=list)  # the first has several


cluster = Cluster()


@contextlib.contextmanager
def joined(
    coordinator: str | None, total: int | None, number: int | None, detect: bool
) -> Iterator[None]:
    """Connect to the other hosts for as long as the block runs. With `detect`, JAX finds them."""
    if total is not None and not 0 <= (number or 0) < count("hosts", total):
        raise InputError(f"--host counts from 0 to {total - 1}, got {number}")
    name, _, port = (coordinator or ":0").rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise InputError(f"--coordinator must be HOST:PORT, got {coordinator}")
    if None in (coordinator, total, number) and not detect:
        raise InputError("give --coordinator, --hosts and --host together, or else --distributed")
    with contextlib.ExitStack() as stack:
        if detect:
            try:
                jax.distributed.initialize(coordinator, total, number)
            except ValueError as error:
                hint = "give --coordinator, --hosts and --host"
                raise InputError(f"found no cluster; {hint} ({error})") from None
            stack.callback(jax.distributed.shutdown)
            number, total, port = jax.process_index(), jax.process_count(), "0"  # any free port
        stack.callback(_leave)
        cluster.number, cluster.total = number or 0, total or 1
        if not number:
            interface = name if name.startswith(("127.", "localhost")) else ""
            server = stack.enter_context(socket.create_server((interface, int(port))))
            name, port = name or socket.gethostname(), str(server.getsockname()[1])
        if detect:
            address = np.frombuffer(f"{name} {port}".encode().ljust(512), np.uint8)
            name, port = multihost_utils.broadcast_one_to_all(address).tobytes().decode().split()
        cluster.links = [_connect(name, int(port))] if number else _accept(server)
        try:
            yield
        except _Abandoned:
            raise OSError("another host has stopped; run the same command to continue") from None


def together(work: Callable[[], Arrays]) -> list[Arrays]:
    """Run `work` on each host, and return all results. If it fails on one, it fails on all."""
    if cluster.total == 1:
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
    results = together(lambda: {} if cluster.number else {"all": np.array(work())})
    return results[0]["all"].tolist()


def _accept(server: socket.socket) -> list[socket.socket]:
    """Wait for the other hosts, and return the links to them in their order."""
    server.settimeout(_PATIENCE)
    awaited = {f"{n} of {cluster.total}".encode(): n for n in range(1, cluster.total)}
    links = {}
    while awaited:
        try:
            link = _tuned(server.accept()[0])
        except TimeoutError:
            raise OSError(f"host {min(awaited.values())} has not joined in {_PATIENCE} s") from None
        if (greeting := _receive(link)) not in awaited:
            raise InputError("give every host the same --hosts, and a --host of its own")
        links[awaited.pop(greeting)] = link
    return [links[number] for number in sorted(links)]


def _connect(name: str, port: int) -> socket.socket:
    """Return a link to the first host, which may start later than this one."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionRefusedError):
            link = _tuned(socket.create_connection((name, port)))
            _send(link, f"{cluster.number} of {cluster.total}".encode())
            return link
        time.sleep(0.2)
    raise OSError(f"host 0 has not started at {name}:{port} in {_PATIENCE} s")


def _tuned(link: socket.socket) -> socket.socket:
    """Return the link, set to send at once, and to notice in the end if a machine has vanished."""
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return link


def _leave() -> None:
    """Close the links, which tells the other hosts that this one has stopped."""
    for link in cluster.links:
        link.close()
    cluster.number, cluster.total, cluster.links = 0, 1, []


def _exchange(mine: bytes) -> list[bytes]:
    """Send this host's bytes, and return those of all hosts once they have come."""
    try:
        if cluster.number:
            _send(cluster.links[0], mine)
            return [_receive(cluster.links[0]) for _ in range(cluster.total)]
        found = [mine, *map(_receive, cluster.links)]
        for link in cluster.links:
            for message in found:
                _send(link, message)
        return found
    except OSError:
        raise _Abandoned from None


def _send(link: socket.socket, message: bytes) -> None:
    link.sendall(len(message).to_bytes(8) + message)


def _receive(link: socket.socket) -> bytes:
    def read(size: int) -> bytes:
        content = bytearray()
        while len(content) < size:
            if not (part := link.recv(min(size - len(content), 2**20))):
                raise ConnectionError("another host has stopped")
            content += part
        return bytes(content)

    return read(int.from_bytes(read(8)))
