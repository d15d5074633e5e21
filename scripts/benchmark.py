"""Time dpjax beside its peers, and write the table into docs/performance.md. Use an idle machine.

Each case runs in a process of its own. The page has one table for a CPU and one for a GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import families, language, training
from benchmarks.measure import FRESH, OURS, Settings, medians, warm_up
from pages import DOCS, read_part, write_part

from dpjax import lm
from dpjax.sweep import devices

PAGE = DOCS / "performance.md"
CASES = families.CASES | training.CASES | language.CASES
HEAD = ["| Work | dpjax | Peer | Peer's time over ours |", "|---|---|---|---|"]


def shown(seconds: float) -> str:
    return f"{1e3 * seconds:.3g} ms" if seconds < 0.9995 else f"{float(f'{seconds:.3g}'):,g} s"


def write_row(name: str, platform: str, times: dict[str, float]) -> str:
    """Put a case's times into the platform's table, and return its row."""
    ours = [times[side] for side in (OURS, FRESH) if side in times]
    peers = {side: taken for side, taken in times.items() if side not in (OURS, FRESH)}
    ratios = (" / ".join(f"{float(f'{x / own:.2g}'):g}×" for own in ours) for x in peers.values())
    named = (f"{side}: {shown(taken)}" for side, taken in peers.items())
    cells = [CASES[name].title, " / ".join(map(shown, ours)), "; ".join(named), "; ".join(ratios)]
    rows = {line.split(" | ")[0][2:]: line for line in read_part(PAGE, platform).splitlines()}
    rows[cells[0]] = f"| {' | '.join(cells)} |"
    table = [rows[case.title] for case in CASES.values() if case.title in rows]
    write_part(PAGE, "\n".join(HEAD + table), platform)
    return rows[cells[0]]


def measure(name: str, settings: Settings) -> None:
    """Time one case in this process, and print its platform and times."""
    import jax

    devices.configure(CASES[name].devices)
    work = CASES[name].work(settings)
    warm_up(work)
    print(json.dumps([jax.default_backend(), medians(work)]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="CASE", help=f"only these rows: {', '.join(CASES)}")
    add("--questions", type=Path, help="HotpotQA's JSON, for a document; by default from its hub")
    add("--peer", metavar="PYTHON", help="an interpreter that has torch and transformers")
    add("--model", default=lm.DEFAULT_MODEL, help="a folder that holds SmolLM2-135M")
    add("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if strange := set(args.names) - CASES.keys():
        parser.error(f"unknown case {strange.pop()}")
    if args.child:
        measure(args.child, Settings(args.model, args.peer, args.questions))
        return 0
    status = 0
    for name in args.names or CASES:
        command = [sys.executable, __file__, *sys.argv[1:], "--child", name]
        with tempfile.TemporaryDirectory() as state:  # so that the user's ledger is not charged
            environment = os.environ | {"XDG_STATE_HOME": state, "TF_CPP_MIN_LOG_LEVEL": "3"}
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment)
        if done.returncode:
            print(f"{name} failed, and keeps its old row", file=sys.stderr)
            status = 1
        else:
            print(write_row(name, *json.loads(done.stdout.splitlines()[-1])), flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
