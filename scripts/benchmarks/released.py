"""The released commit, which the benchmark runs beside today's code."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

RELEASE = "be405ca"
ROOT = Path(__file__).resolve().parents[2]
TARGETS = {"ratio": 4, "exponential": 3}  # over its own benchmark's time for the same case


def checkout() -> Path:
    """Its files, for as long as this process lives."""
    return Path(_unpacked().name, RELEASE)


@functools.cache
def _unpacked() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    archive = Path(folder.name, "release.tar")
    subprocess.run(["git", "-C", ROOT, "archive", "--output", archive, RELEASE], check=True)
    shutil.unpack_archive(archive, Path(folder.name, RELEASE))
    return folder
