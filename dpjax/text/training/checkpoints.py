"""The loop of a training run, which continues from its last whole checkpoint."""

import json
import logging
import shutil
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from dpjax.errors import InputError
from dpjax.io.atomic import DRAFTS, new_folder
from dpjax.text.training.learner import Learner

log = logging.getLogger("dpjax")

SAVE_EVERY = 15.0  # seconds of work that a kill can cost
_FORMAT = 1
_FILE = Path("run/run.npz")  # in a folder named by the step; a zip file has checksums
_KEPT = 2  # checkpoints
_DAMAGE = (zipfile.BadZipFile, EOFError, KeyError, NotImplementedError, ValueError)
Figures = dict[str, float]


def run_steps(
    learner: Learner,
    steps: int,
    step: Callable[[int], Figures],
    folder: Path,
    show: Callable[[Figures], None],
) -> list[Figures]:
    """Run the steps that are left, and return every step's figures, which `show` also gets.

    A step must depend only on its number and the learner's state, so that resuming changes nothing.
    """
    for draft in folder.glob(f"*/{DRAFTS}"):  # left by a kill
        shutil.rmtree(draft.parent)
    history = _restore(folder, learner)
    for figures in history:
        show(figures)
    saved = time.monotonic()
    while len(history) < steps:
        history.append(step(len(history)))
        show(history[-1])
        if len(history) in (1, steps) or time.monotonic() > saved + SAVE_EVERY:
            _save(folder, learner, history)
            saved = time.monotonic()
            log.info("step %d of %d: reward %.3f", len(history), steps, history[-1]["reward"])
    return history


def _newest_first(folder: Path) -> list[Path]:
    """Return the folders of the checkpoints, from the latest step back."""
    found = (path for path in folder.glob("*") if path.name.isdigit())
    return sorted(found, key=lambda path: -int(path.name))


def _save(folder: Path, learner: Learner, history: list[Figures]) -> None:
    """Write a checkpoint, and then delete all but the latest few."""
    path = folder / str(len(history)) / _FILE
    with new_folder(path.parent) as draft:
        np.savez(draft / path.name, *learner.state(), format=_FORMAT, history=json.dumps(history))
    for old in _newest_first(folder)[_KEPT:]:
        shutil.rmtree(old)


def _restore(folder: Path, learner: Learner) -> list[Figures]:
    """Load the latest whole checkpoint and return its figures. A damaged one is moved aside."""
    for checkpoint in _newest_first(folder):
        try:
            with np.load(checkpoint / _FILE, allow_pickle=False) as saved:
                if (version := saved["format"]) > _FORMAT:
                    raise InputError(f"{checkpoint} has the newer format {version}; upgrade dpjax")
                state = [saved[f"arr_{i}"] for i in range(len(learner.state()))]
                history: list[Figures] = json.loads(saved["history"].item())
        except InputError:
            raise
        except (FileNotFoundError, *_DAMAGE) as error:
            aside = folder.with_name(f"damaged-{checkpoint.name}-{time.time_ns()}")
            checkpoint.rename(aside)
            message = "the checkpoint of step %s is damaged, and moved to %s: %s"
            log.warning(message, checkpoint.name, aside, error)
        else:
            learner.restore(state)
            log.info("continuing from step %s", checkpoint.name)
            return history
    return []
