"""A CSV file to a release, as one command with its start-up."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.measure import Case, Work

FEATURES = [f"x{i}" for i in range(8)]
TASK, PART = 20, 100_000  # rows


def write_table(path: Path, rows: int) -> None:
    """A linear task for every TASK rows. It is written in parts, to stay out of the peak."""
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for first in range(0, rows, PART):
            x = rng.uniform(-1, 1, (min(PART, rows - first) // TASK, TASK, len(FEATURES)))
            y = (x * rng.uniform(0, 1, x[:, :1].shape)).sum(2).ravel().round(4)
            columns = dict(zip(FEATURES, x.reshape(len(y), -1).T.round(4), strict=True))
            table = pa.table({"task": (first + np.arange(len(y))) // TASK, **columns, "y": y})
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=not first))


def release(rows: int) -> Work:
    folder = tempfile.TemporaryDirectory()
    write_table(Path(folder.name, "table.csv"), rows)
    bounds = ", ".join([*(f"{name}: [-1, 1]" for name in FEATURES), "y: [-4, 4]"])
    words = ["task=task", "target=y", f"features=[{', '.join(FEATURES)}]", f"bounds={{{bounds}}}"]

    def run() -> None:
        """With a ledger of its own, so that the user's is not charged."""
        with tempfile.TemporaryDirectory() as own:
            files = [f"data={folder.name}/table.csv", f"out={own}/head.safetensors"]
            command = ["dpjax", "release", "noisyhead", *files, *words, "epsilon=1", "delta=1e-6"]
            state = os.environ | {"XDG_STATE_HOME": own}
            subprocess.run(
                [sys.executable, "-m", *command], check=True, capture_output=True, env=state
            )

    return Work(run, warm_up=lambda: None)  # a user's one run has none either


CASES = {
    "csv": Case("`dpjax release noisyhead` on a CSV of {} rows and ten columns", 10**5, release)
}
