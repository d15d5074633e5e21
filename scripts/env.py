"""Run a command in the project's locked environment, which is set up on first use.

    python3 scripts/env.py dpjax list

It needs only Python: uv is installed into .uv, and it installs uv.lock into .venv. A sweep on
synthetic data gets only the packages that it needs, and any other command gets them all. Nothing
is ever removed.
"""

import os
import re
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ROOT / ".uv" / ("Scripts" if os.name == "nt" else "bin")
UV = "uv>=0.9,<0.14"

SYNTHETIC = {
    *("attention_clipping", "attention_rates", "attention_tree"),
    *("memory_limit_law", "memory_mode_switch", "memory_rates", "memory_threshold"),
    *("noisyhead_early_stopping", "noisyhead_high_dim", "noisyhead_low_dim"),
    *("noisyhead_poisoning", "noisyhead_rates", "noisyhead_utility"),
}
# What their sweeps never import. The packages that only these need are left out with them.
LEFT_OUT = {
    *("huggingface-hub", "openai", "tokenizers"),  # language models
    *("inscriptis", "mlxtend", "phonenumbers", "python-calamine", "python-stdnum"),  # real data
    *("orbax-checkpoint", "tensorstore"),  # checkpoints, for which Flax asks too
    *("markdown-it-py", "pygments"),  # rich asks for them, and its progress bar uses neither
    *("dp-accounting", "hydra-joblib-launcher", "optuna"),
}
# Your own code and Hydra's plugins may import anything, and a transformer needs dp-accounting.
_BEYOND = re.compile(r":|^--c(?!andidates|fg)|^-cd|hydra[/.]|transformer")
_STORED = re.compile(r'"experiment": "(.*?)"')  # a damaged file is for dpjax to name


def left_out(words: list[str]) -> set[str]:
    """The packages that this command is known to do without."""
    program, command, *rest = [*words, ""]
    if program != "dpjax" or any(map(_BEYOND.search, rest)):
        return set()
    if command in ("run", "tune", "solve", "list"):
        named = [word.partition("=")[2] for word in rest if "experiment=" in word]
        named += rest[:-1] if command == "list" else []
    elif command == "report":
        stored = [path for word in rest if (path := Path(word, "sweep.json")).is_file()]
        named = [x for path in stored for x in _STORED.findall(path.read_text("utf-8", "replace"))]
    elif command in ("compare", "--help", "--version", ""):
        named = []
    else:
        return set()
    if not SYNTHETIC.issuperset(named):
        return set()
    return LEFT_OUT - {"optuna"} if command == "tune" else LEFT_OUT


def install_without(uv: str, packages: set[str]) -> int:
    project = ["--project", str(ROOT), "--frozen", "--no-dev"]

    def locked(*flags: str) -> set[str]:
        listing = subprocess.check_output([uv, "export", *project, *flags], text=True)
        return set(re.findall(r"^([\w.-]+)==", listing, re.MULTILINE))

    skipped = locked() - locked(*(f"--prune={name}" for name in packages))
    flags = [f"--no-install-package={name}" for name in skipped]
    return subprocess.call([uv, "sync", *project, "--inexact", *flags])


def main() -> int:
    if not (words := sys.argv[1:]):
        sys.exit(__doc__)
    if not list(TOOLS.glob("uv*")):
        venv.create(TOOLS.parent, with_pip=True)
        if status := subprocess.call([TOOLS / "python", "-m", "pip", "install", "--quiet", UV]):
            return status
    uv, how = str(TOOLS / "uv"), "--compile-bytecode"
    if packages := left_out(words):
        if status := install_without(uv, packages):
            return status
        # Compiling every file takes longer than the sweep, so Python keeps what it imports.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        how = "--no-sync"
    command = [uv, "run", "--project", str(ROOT), "--frozen", how, *words]
    if os.name != "nt":
        os.execv(uv, command)  # so that Ctrl-C reaches the command alone
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main())
