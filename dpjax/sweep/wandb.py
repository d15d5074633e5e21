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


@contextlib.contextmanager
def wandb_run(
    out: Path, options: Mapping[str, Any], config: dict[str, Any], is_main: bool = False
) -> Iterator[Callable[..., None]]:
    """Open a run, and yield `log(values=…, images=…, tables=…)`.

    The run has a process of its own. In the caller's, even `reinit="create_new"` would fix the
    settings that W&B reads from the environment, for the caller's later runs too.

    Only a command's main run takes the id that `wandb agent` or WANDB_RUN_ID gives.
    """
    environment = dict(os.environ, WANDB_ERROR_REPORTING="false")  # it connects even when offline
    has_open_run = getattr(sys.modules.get("wandb"), "run", None) is not None
    for key in ("WANDB_SERVICE", *(_ONE_RUNS if has_open_run or not is_main else ())):
        environment.pop(key, None)
    # Under an agent W&B reads these from the environment alone.
    for key, value in options.items():
        environment.pop(variable := f"WANDB_{key.upper()}", None)
        environment |= {variable: str(value)} if value else {}
    script = [sys.executable, "-P", str(Path(__file__).with_name("wandb_process.py"))]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(script, env=environment, text=True, **pipes)

    def send(**content: object) -> None:
        print(json.dumps(content, default=as_plain), file=process.stdin, flush=True)

    try:
        with contextlib.suppress(BrokenPipeError):  # it has failed, and says why below
            send(dir=str(out), config=config)
            yield send
    finally:
        told = process.communicate()[0]
    if process.returncode:
        raise RuntimeError(told or f"its process ended with status {process.returncode}")


def as_plain(value: object) -> object:
    """Return an array or another value that JSON lacks as a list, a number or text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


@contextlib.contextmanager
def live_curves(
    out: Path, options: Mapping[str, Any], name: str, config: dict[str, Any]
) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Yield the function that logs a step. The first starts the run, and a failure ends it."""
    stack, send, working = contextlib.ExitStack(), None, options["mode"] != "disabled"
    named = {**options, "name": f"{options['name']}-{name}" if options["name"] else name}

    def add(figures: Mapping[str, float]) -> None:
        nonlocal send, working
        if working:
            working = False
            with tolerated(), contextlib.suppress(BrokenPipeError):
                send = send or stack.enter_context(wandb_run(out, named, config))
                send(values=dict(figures))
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
            named = {**options, "name": options["name"] or tracked.name}
            with wandb_run(out, named, tracked.config, is_command) as send:
                _log_content(send, tracked)
            logged.parent.mkdir(exist_ok=True)
            logged.touch()


def _log_content(send: Callable[..., None], tracked: Tracked) -> None:
    """Log each point as a step, and then the figures and tables as one more."""
    for record in tracked.tables["points"].to_dict("records"):
        send(values={key: value for key, value in record.items() if not pd.isna(value)})
    filled = {name: frame for name, frame in tracked.tables.items() if len(frame)}
    send(
        images={f"figures/{path.stem}": path for path in tracked.figures},
        tables={f"tables/{k}": [list(map(str, v)), _cells(v)] for k, v in filled.items()},
    )


def _cells(frame: pd.DataFrame) -> list[list[object]]:
    """Return a table's rows in a form that JSON can hold."""
    finite = frame.astype(object).where(frame.notna() & ~frame.isin([math.inf, -math.inf]), None)
    return list(finite.to_numpy().tolist())
