"""What a finished sweep printed, kept so that asking for it again reads and draws nothing.

It holds only while the request, dpjax's own files and every file in the folder stay as they were.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
from pathlib import Path
from typing import Any

from dpjax.files.atomic import write_atomic
from dpjax.files.cache import folder_state
from dpjax.files.code import PACKAGE

log = logging.getLogger("dpjax")

BY_COMMAND = "command"
_FORMAT = 1
_NAME = ".finished.json"
_UNREAD = (_NAME, ".lock", "stale", "launcher", "work", "__pycache__")


@dataclasses.dataclass(frozen=True)
class Receipt:
    printed: str
    warnings: list[str]

    def show(self, printing: bool) -> None:
        for warning in self.warnings:
            log.warning("%s", warning)
        if printing:
            print(self.printed)


def points_state(out: Path) -> Any:
    with contextlib.suppress(FileNotFoundError):  # another process's draft has just gone
        return folder_state(out / "points")


def keep(out: Path, asked: Any, receipt: Receipt, read: Any) -> None:
    """`read` is the points' state before the report read them. Another run may have added some."""
    with contextlib.suppress(OSError):  # without it, the next run only takes longer
        content = {"format": _FORMAT, "seal": _seal(_state(out), asked), **vars(receipt)}
        if read and read == points_state(out):
            write_atomic(out / _NAME, json.dumps(content).encode())


def extend(out: Path, asked: Any, command: Any) -> None:
    """Let the receipt for `asked` answer to this command too."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        content, state = json.loads((out / _NAME).read_bytes()), _state(out)
        if content["seal"] == _seal(state, asked):
            content[BY_COMMAND] = _seal(state, command)
            write_atomic(out / _NAME, json.dumps(content).encode())


def recall(out: Path, asked: Any, by: str = "seal") -> Receipt | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads((out / _NAME).read_bytes())
        if content["format"] == _FORMAT and content[by] == _seal(_state(out), asked):
            return Receipt(content["printed"], content["warnings"])
    return None


def _state(out: Path) -> list[Any]:
    logged = sorted(path.name for path in out.glob("wandb/logged-*"))
    return [logged, *(folder_state(folder, (*_UNREAD, "wandb")) for folder in (out, PACKAGE))]


def _seal(state: list[Any], asked: Any) -> str:
    return hashlib.sha256(json.dumps([asked, state], default=str).encode()).hexdigest()
