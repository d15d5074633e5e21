"""Compiling in threads while other work goes on, and knowing when not to optimise."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params

from dpjax.memory_limit import variable_bytes
from dpjax.sweep.compute.batching import shapes_of

_THREADS = min(os.cpu_count() or 1, 8)  # each compilation holds a few hundred megabytes
_BYTES_AN_EQUATION = 2**23  # unoptimised code takes as long for these as optimising one does
_LEAST_STEPS = 100  # that a loop of unknown length is taken to run


class Compiler:
    """Compiles in its pool. Tracing runs users' code, so it stays on the caller's thread."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self.pool = pool
        self.started: dict[Any, tuple[Callable[..., Any], Any]] = {}
        self.by_text: dict[int, Future[Any]] = {}

    def start(self, function: Any, *args: Any) -> tuple[Callable[..., Any], Any]:
        """What to call in place of the jitted function, and the shapes that it returns."""
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return function, None
        if (call := (function, *shapes_of(args))) not in self.started:
            try:
                lowered = function.lower(*jax.tree.unflatten(*call[1:]))
            except Exception:
                return function, None  # the call meets the error again, and fails its own points
            future = self._submit(lowered)
            self.started[call] = (lambda *args: future.result()(*args)), lowered.out_info
        return self.started[call]

    def pending(self) -> set[Future[Any]]:
        return {future for future in self.by_text.values() if not future.done()}

    def has_room_before(self, futures: Collection[Future[Any]]) -> bool:
        """Wait until a thread is about to be idle, or else until these are done."""
        while len(pending := self.pending()) > _THREADS:
            if not pending.intersection(futures):
                return False
            wait(pending, return_when=FIRST_COMPLETED)
        return True

    def _submit(self, lowered: Any) -> Future[Any]:
        """The same code under other static values waits, and then finds it in the disk cache."""
        text = _digest(lowered.compiler_ir())
        earlier = [self.by_text[text]] if text in self.by_text else []

        def compiled() -> Any:
            wait(earlier)
            return lowered.compile()

        self.by_text[text] = future = self.pool.submit(compiled)
        return future


@functools.lru_cache(maxsize=64)
def _digest(module: Any) -> int:
    return hash(str(module))


@contextlib.contextmanager
def compiling() -> Iterator[Compiler]:
    pool = ThreadPoolExecutor(_THREADS, "compile")
    try:
        yield Compiler(pool)
    finally:
        pool.shutdown(cancel_futures=True)


def is_brief(traced: ClosedJaxpr | None, points_args: Sequence[Any], trials: int) -> bool:
    """Whether optimising it on a CPU would take longer than these trials would then gain."""
    if traced is None or jax.default_backend() != "cpu":
        return False
    work = 0.0
    for args in points_args:  # a whole number among them may be a loop's length
        counts = [leaf for leaf in jax.tree.leaves(args) if type(leaf) is int]
        equations, size = _work(traced.jaxpr, max([_LEAST_STEPS, *counts]))
        work += trials * size
    return work < equations * _BYTES_AN_EQUATION


def _work(jaxpr: Jaxpr, steps: int) -> tuple[int, float]:
    """Its equations, and the bytes that they write if each outermost `while` takes these steps."""
    equations, size = len(jaxpr.eqns), 0.0
    for equation in jaxpr.eqns:
        size += sum(map(variable_bytes, equation.outvars))
        is_while = equation.primitive.name == "while"
        if is_while and _compares_floats(equation.params["cond_jaxpr"].jaxpr):
            return equations, math.inf  # nothing tells how long it runs
        times = steps if is_while else equation.params.get("length", 1)
        for inner in jaxprs_in_params(equation.params):
            more, each = _work(inner, 1 if is_while else steps)
            equations, size = equations + more, size + times * each
    return equations, size


def _compares_floats(condition: Jaxpr) -> bool:
    read = (each.aval for equation in condition.eqns for each in equation.invars)
    return any(jnp.issubdtype(getattr(each, "dtype", int), jnp.floating) for each in read)
