"""Run a command in the project's locked environment, which is set up on first use.

    python3 scripts/env.py dpjax list

It needs only Python: uv is installed into .uv, and it installs uv.lock into .venv.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ROOT / ".uv" / ("Scripts" if os.name == "nt" else "bin")
UV = "uv>=0.9,<0.14"


def main() -> int:
    if not (words := sys.argv[1:]):
        sys.exit(__doc__)
    if not list(TOOLS.glob("uv*")):
        venv.create(TOOLS.parent, with_pip=True)
        if status := subprocess.call([TOOLS / "python", "-m", "pip", "install", "--quiet", UV]):
            return status
    uv = str(TOOLS / "uv")
    command = [uv, "run", "--project", str(ROOT), "--frozen", "--compile-bytecode", *words]
    if os.name != "nt":
        os.execv(uv, command)  # so that Ctrl-C reaches the command alone
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main())
