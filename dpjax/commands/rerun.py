"""Answering a finished `dpjax run` from its receipt, before JAX and Hydra are even imported.

That is only for a command that dpjax's own files decide: no input, code or config of the user's.
"""

import logging
import os
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpjax.files.cache import file_states
from dpjax.sweep.store import receipt
from dpjax.sweep.store.wandb_client import is_awaited

log = logging.getLogger("dpjax")


def repeat(words: Sequence[str], command: str) -> bool:
    """Whether this very command had finished, with nothing changed since. It then prints again."""
    if "jax" in sys.modules:  # the caller may have changed its settings
        return False
    given = dict(word.partition("=")[::2] for word in words)
    out = Path(given.get("out") or f"runs/{given.get('experiment')}")
    if kept := receipt.recall(out, _asked(command), receipt.BY_COMMAND):
        log.info("Nothing has changed: all points are done in %s.", out)
        kept.show(printing=True)
    return kept is not None


def remember(out: Path, command: str, asked: Any) -> None:
    """`asked` is what the sweep's own receipt is for."""
    if "$" not in command and "hydra" not in command and not is_awaited(True):
        receipt.extend(out, asked, _asked(command))


def _asked(command: str) -> list[Any]:
    prefixes = ("JAX_", "WANDB_", "PYTHONPATH")
    environment = sorted(pair for pair in os.environ.items() if pair[0].startswith(prefixes))
    libraries = Path(sysconfig.get_path("purelib"))  # installing a package changes this folder
    return [command, environment, libraries, file_states(libraries)]
