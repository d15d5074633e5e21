"""Runs in Weights & Biases. It is offline unless asked, and its failure costs no result."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import math
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

log = logging.getLogger("dpjax")


Process = subprocess.Popen[str]

_ONE_RUNS = ("WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH")


def is_address(value: object) -> bool:
    """Return whether a value is a path or a URL. A hub's `owner/name` is neither."""
    if not isinstance(value, str) or not re.search(r"[/\\]", value):
        return False
    return not re.fullmatch(r"[\w-]{1,96}/[\w.-]{1,96}", value) or Path(value).parent.exists()


def may_name_users_data(config: Mapping[str, Any]) -> bool:
    """Return whether a setting is a path or a URL, such as that of a user's own model."""
    texts = [str(value) for value in config.values() if isinstance(value, (str, Path))]
    return any(is_address(text) or os.path.lexists(text) for text in texts)


def warn_if_kept_offline(asked: Mapping[str, Any], used: Mapping[str, Any]) -> None:
    if asked["mode"] != used["mode"]:
        log.warning(
            "W&B stays offline, since these results come from your own files or code and are not "
            "private; give wandb.mode=online to upload them"
        )


@contextlib.contextmanager
def tolerated() -> Iterator[None]:
    """Turn any error in the block into a warning."""
    try:
        yield
    except Exception as error:
        log.warning("W&B failed, and the results are safe: %s", " ".join(str(error).split()))


def launch(options: Mapping[str, Any], name: str, is_main: bool = False) -> Process:
    """Start a process for one run.

    In the caller's own process, even a run with `reinit="create_new"` would fix the settings that
    W&B reads from the environment, for the caller's later runs too.

    Only a command's main run takes the id that `wandb agent` or WANDB_RUN_ID gives.
    """
    environment = dict(os.environ, WANDB_ERROR_REPORTING="false")  # it connects even when offline
    has_open_run = getattr(sys.modules.get("wandb"), "run", None) is not None
    for key in ("WANDB_SERVICE", *(_ONE_RUNS if has_open_run or not is_main else ())):
        environment.pop(key, None)
    # Under an agent W&B reads these from the environment alone.
    for key, value in {**options, "name": name}.items():
        environment.pop(variable := f"WANDB_{key.upper()}", None)
        environment |= {variable: str(value)} if value else {}
    script = [sys.executable, "-P", str(Path(__file__).with_name("wandb_process.py"))]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(script, env=environment, text=True, **pipes)


@contextlib.contextmanager
def wandb_run(process: Process, out: Path, config: dict[str, Any]) -> Iterator[Callable[..., None]]:
    """Open a run in this process, and yield `log(values, images, tables)`."""

    def send(**content: object) -> None:
        print(json.dumps(content, default=_plain), file=process.stdin, flush=True)

    def add(
        values: Mapping[str, Any],
        images: Mapping[str, Path] | None = None,
        tables: Mapping[str, object] | None = None,
    ) -> None:
        send(values=dict(values), images=images or {}, tables=tables or {})

    try:
        with contextlib.suppress(BrokenPipeError):  # it has failed, and says why below
            send(dir=str(out), config=config)
            yield add
    finally:
        told = process.communicate()[0]
    if process.returncode:
        raise RuntimeError(told or f"its process ended with status {process.returncode}")


def _plain(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


@contextlib.contextmanager
def live_curves(
    out: Path, options: Mapping[str, Any], name: str, config: dict[str, Any]
) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Yield the function that logs a step. The first starts the run, and a failure ends it."""
    stack, send, working = contextlib.ExitStack(), None, options["mode"] != "disabled"
    name = f"{options['name']}-{name}" if options["name"] else name

    def add(figures: Mapping[str, float]) -> None:
        nonlocal send, working
        if working:
            working = False
            with tolerated(), contextlib.suppress(BrokenPipeError):
                send = send or stack.enter_context(wandb_run(launch(options, name), out, config))
                send(figures)
                working = True

    try:
        yield add
    finally:
        with tolerated():
            stack.close()


@dataclasses.dataclass(frozen=True)
class Tracked:
    """What one W&B run gets. Each row of the table `points` is also logged as a step."""

    name: str
    config: dict[str, Any]
    figures: list[Path]
    tables: dict[str, pd.DataFrame]


def track(
    out: Path,
    options: Mapping[str, Any],
    is_new: bool,
    content: Callable[[], Tracked],
    is_command: bool = True,
) -> None:
    """Log a run to W&B, unless the same results were logged before. A failure is only a warning."""
    if options["mode"] == "disabled":
        return
    awaited = is_command and "WANDB_RUN_ID" in os.environ  # by wandb agent, or by the user
    if awaited and "WANDB_SWEEP_ID" in os.environ and options["mode"] == "offline":
        log.warning("this run is offline, so wandb agent cannot see it; give wandb.mode=online")
    with tolerated():
        tracked = content()
        # Asking for other points, or under another name, is another run.
        asked = json.dumps([options, tracked.config], default=str).encode()
        logged = out / "wandb" / f"logged-{hashlib.sha256(asked).hexdigest()[:16]}"
        if is_new or awaited or not logged.exists():
            logged.unlink(missing_ok=True)  # so that a failure is tried again
            process = launch(options, options["name"] or tracked.name, is_command)
            _log_run(process, out, tracked)
            logged.parent.mkdir(exist_ok=True)
            logged.touch()


def _log_run(process: Process, out: Path, tracked: Tracked) -> None:
    with wandb_run(process, out, tracked.config) as add:
        for record in tracked.tables["points"].to_dict("records"):
            add({key: value for key, value in record.items() if not pd.isna(value)})
        images = {f"figures/{path.stem}": path for path in tracked.figures}
        filled = {name: frame for name, frame in tracked.tables.items() if len(frame)}
        add({}, images, {f"tables/{k}": [list(map(str, v)), _cells(v)] for k, v in filled.items()})


def _cells(frame: pd.DataFrame) -> list[list[object]]:
    """Return a table's rows in a form that JSON can hold."""
    finite = frame.astype(object).where(frame.notna() & ~frame.isin([math.inf, -math.inf]), None)
    return list(finite.to_numpy().tolist())
