"""Whole commands, with their start-up, report and W&B."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.measure import Case, Work
from benchmarks.released import ROOT

TINY = ["experiment=noisyhead_low_dim", "method=noisyhead", "N=16", "T=1", "trials=2"]


def dpjax(*words: str) -> None:
    subprocess.run([sys.executable, "-m", "dpjax", *words], check=True, capture_output=True)


def runner(source: Path, fresh: list[str]) -> Callable[..., None]:
    """`dpjax run` from this source, in a folder of its own, after deleting the `fresh` ones."""
    folder = tempfile.TemporaryDirectory()
    places = {"PYTHONPATH": str(source), "XDG_CACHE_HOME": f"{folder.name}/cache"}
    fonts = {"MPLCONFIGDIR": f"{folder.name}/fonts", "PYTHONDONTWRITEBYTECODE": ""}

    def run(*words: str) -> None:
        for name in fresh:
            shutil.rmtree(Path(folder.name, name), ignore_errors=True)
        command = [sys.executable, "-m", "dpjax", "run", *words, "out=out"]
        environment = os.environ | places | fonts
        subprocess.run(command, check=True, capture_output=True, cwd=folder.name, env=environment)

    return run


def work(words: list[str], fresh: list[str]) -> Work:
    run = runner(ROOT, fresh)
    warm_up = functools.partial(run, *(TINY if fresh else words))
    return Work(functools.partial(run, *words), warm_up=warm_up, least_rounds=1)


def tiny(key: str, points: int, fresh: list[str]) -> Work:
    grid = [f"{key}=range(1,{points + 1})", *(["epsilon=1"] if key == "seed" else [])]
    return work([*TINY, *grid], fresh)


def first_run(name: str) -> Case:
    words = [f"experiment={name}", "quick=true"]
    title = f"`{name} quick=true`, with nothing cached"
    return Case(title, 0, lambda _: work(words, ["out", "cache"]))


def again(points: int) -> Case:
    title = f"Running a finished sweep of {points:,} points again"
    return Case(title, 0, lambda _: tiny("epsilon", points, []))


CASES = {
    "first_utility": first_run("noisyhead_utility"),
    "first_low_dim": first_run("noisyhead_low_dim"),
    "points": Case("A sweep of {} points in one job", 200, lambda n: tiny("epsilon", n, ["out"])),
    "jobs": Case("A sweep of {} points, each a job", 200, lambda n: tiny("seed", n, ["out"])),
    "resume": again(200),
    "help": Case("`dpjax --help`", 0, lambda _: Work(lambda: dpjax("--help"))),
    "list": Case("`dpjax list`", 0, lambda _: Work(lambda: dpjax("list"))),
}
