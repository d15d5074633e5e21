"""A long trial's own folder, and its live curves."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import filelock

from dpjax.sweep.define.experiment import Workspace
from dpjax.sweep.define.points import Point
from dpjax.sweep.store.folder import Store
from dpjax.sweep.store.wandb_client import is_address, live_curves


@contextlib.contextmanager
def open_workspace(
    store: Store, point: Point, trial: int, name: str, wandb: Mapping[str, Any]
) -> Iterator[Workspace]:
    """Lock a trial's folder and yield its workspace. Another process waits for its turn."""
    folder = store.work_path(point.id) / str(trial)
    folder.mkdir(parents=True, exist_ok=True)
    # Text and paths may be the user's data.
    config = {
        key: value
        for key, value in vars(point.config).items()
        if (key == "method" and not is_address(value)) or isinstance(value, (int, float))
    }
    title = f"{name}-{point.id[:6]}-{trial}"
    with filelock.FileLock(folder / ".lock"), live_curves(store.out, wandb, title, config) as log:
        yield Workspace(folder, log)
