"""What several test files share."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[1]


def read_page(page, section=None):
    """A page of the manual, or its part under one heading of the second level."""
    text = (ROOT / page).read_text("utf-8")
    if section is None:
        return text
    (part,) = [part for part in text.split("\n## ") if part.startswith(f"{section}\n")]
    return part


def blocks(page, language, section=None):
    """A page's examples."""
    return re.findall(rf"```{language}\n(.*?)```", read_page(page, section), re.DOTALL)


def commands(page, section=None):
    """The arguments of each `dpjax` command on a page."""
    return [words[1:] for block in blocks(page, "sh", section) for words in shell_lines(block)]


def shell_lines(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]


def rows_of(out):
    """A sweep's rows as a user reads them, in a fixed order."""
    rows = pd.read_parquet(f"{out}/points")
    return rows.sort_values(list(rows.columns[: list(rows).index("trial") + 1]), ignore_index=True)


def assert_refused(outcome, *words):
    """Bad input: status 2 and one line that names the cause."""
    assert outcome.status == 2, outcome
    assert len(outcome.err.splitlines()) == 1, outcome.err
    for word in words:
        assert word in outcome.err


def visits(tasks=60, seed=0):
    """Patients with 4 to 29 visits, each with a level and slopes of their own."""
    rng = np.random.default_rng(seed)
    task = np.repeat(np.arange(tasks), rng.integers(4, 30, tasks))
    x = rng.normal(size=(len(task), 2))
    y = 3 * rng.normal(size=tasks)[task] + np.sum(x * rng.normal(size=(tasks, 2))[task], axis=1)
    columns = {"age": 50 + 10 * x[:, 0], "dose": x[:, 1], "pressure": 120 + 5 * y}
    return pd.DataFrame({"patient": [f"p{i}" for i in task]} | columns).round(2)


def labelled_keys(N, D, labels, M=500):
    """Unit keys and their labels, then queries and theirs. A few directions carry most noise."""
    rng = np.random.default_rng(0)
    y, spread = rng.integers(labels, size=N + M), np.where(np.arange(D) < 4, 6, 1)
    X = 1 + 0.7 * rng.normal(size=(labels, D))[y] + spread * rng.normal(size=(N + M, D))
    X = np.float32(X / np.linalg.norm(X, axis=1, keepdims=True))
    return X[M:], y[M:], X[:M], y[:M]
