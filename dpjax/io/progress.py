"""A progress bar with the time left; plain lines where stderr is no terminal."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

_LINE_EVERY = 10.0  # seconds


@contextlib.contextmanager
def progress_bar(
    title: str, total: int | None, unit: str = "trials", lazy: bool = False, transient: bool = False
) -> Iterator[Callable[[int], None]]:
    """Show a bar, and yield the function to call with each number of units done.

    A `lazy` bar appears at the first call, so that an error before it is a single line. A
    `transient` one leaves nothing behind, and so shows on a terminal alone.
    """
    console = Console(stderr=True, force_jupyter=False)  # a notebook's bar would need ipywidgets
    if transient and not console.is_terminal:
        yield lambda _: None
        return
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn(f"{unit},"),
        progress.TimeElapsedColumn(),
        progress.TextColumn("gone,"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=console,
        transient=transient,
        redirect_stdout=not transient,
        speed_estimate_period=600,
        refresh_per_second=4,
    )
    task = bar.add_task(title, total=total)
    last_line, done = time.monotonic(), 0
    first: tuple[float, int] | None = None  # the time before it is mostly compiling

    def advance(more: int) -> None:
        nonlocal done, last_line, first
        done, now = done + more, time.monotonic()
        start, before = first = first or (now, done)
        bar.start()
        bar.update(task, completed=done)
        due = done > before and now > max(last_line, start) + _LINE_EVERY
        if due and total and not console.is_terminal:
            left = datetime.timedelta(
                seconds=round((now - start) * (total - done) / (done - before))
            )
            console.out(f"{title} {done}/{total} {unit}, {left} left", highlight=False)
            last_line = now

    try:
        if not lazy:
            bar.start()
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
