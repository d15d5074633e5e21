"""One W&B run, in a process of its own. It reads lines of JSON: the run's settings, then steps.

It is run as a file, and imports nothing of dpjax.
"""

import json
import os
import sys
from typing import Any

import wandb


def _start(**described: Any) -> wandb.Run:
    quiet = wandb.Settings(
        host="dpjax",  # not this machine's name
        program="dpjax",  # nor the script's path
        silent=True,
        console="off",
        disable_git=True,
        save_code=False,
        x_disable_meta=True,  # the command line
        x_disable_stats=True,
        x_save_requirements=False,
        init_timeout=60,
    )
    return wandb.init(**described, settings=quiet)


def _log(run: wandb.Run, step: dict[str, Any]) -> None:
    values = step.get("values", {})
    values |= {key: wandb.Image(path) for key, path in step.get("images", {}).items()}
    for key, (columns, rows) in step.get("tables", {}).items():
        values[key] = table = wandb.Table(columns, rows, allow_mixed_types=True)
        if run.offline:  # into the run's folder, and not an artifact staged in the home folder
            table.bind_to_run(run, key, run.step)
    run.log(values)


if __name__ == "__main__":
    try:
        with _start(**json.loads(sys.stdin.readline())) as started:
            for line in sys.stdin:
                _log(started, json.loads(line))
    except Exception as error:
        os.write(1, f"{type(error).__name__}: {error}".encode(errors="replace")[:2000])
        sys.exit(1)
