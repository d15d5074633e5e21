"""Run the benchmarks, and write their table into docs/performance.md. Use an idle machine.

Each case runs in a process of its own, at its usual size and at ten times that. The exit status is
1 if a target is missed or a case fails.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
from benchmarks import (
    attention,
    audit,
    commands,
    drafts,
    embeddings,
    encoder,
    heads,
    memory,
    noise,
    noisyhead,
    protection,
    released,
    tables,
    text,
    training,
)
from benchmarks.measure import limits, measure
from pages import DOCS, read_part, write_part

from dpjax.sweep import devices

PAGE = DOCS / "performance.md"
FAMILIES = noisyhead, heads, training, attention, embeddings, memory
CASES = {
    name: case
    for part in (*FAMILIES, noise, audit, text, protection, encoder, drafts, tables, commands)
    for name, case in part.CASES.items()
}
HEAD = [
    "| Case | Time | Peak GB | Faster than the baseline by (target) | Share of the limit "
    "| 10×: time | 10×: peak GB |",
    "|---" * 7 + "|",
]


def in_a_process(*words: object, source: Path = released.ROOT) -> dict[str, Any]:
    script = source / "scripts" / "benchmark.py"
    command = [sys.executable, str(script), *sys.argv[1:], "--child", *map(str, words)]
    quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONPATH": str(source)}
    quiet.pop("JAX_NUM_CPU_DEVICES", None)  # each case chooses its own
    with tempfile.TemporaryDirectory() as state:  # so that the user's ledger is not charged
        quiet["XDG_STATE_HOME"] = state
        done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=quiet)
    return json.loads(done.stdout.splitlines()[-1])


def child(name: str, times: str = "1") -> dict[str, Any]:
    devices.configure(CASES[name].devices if name in CASES else None)
    if jax.config.jax_num_cpu_devices < 1:  # type: ignore[attr-defined]
        raise RuntimeError("JAX's devices were chosen early, by an import or XLA_FLAGS")
    if name == "limits":
        return limits()
    return measure(CASES[name].work(CASES[name].size * int(times)), with_baselines=times == "1")


def title(name: str) -> str:
    return CASES[name].title.format(f"{CASES[name].size:,}")


def cost(result: dict[str, Any], with_peak: bool) -> list[str]:
    taken = result["seconds"]
    shown = f"{1e3 * taken:.3g} ms" if taken < 0.9995 else f"{taken:.3g} s"
    return [shown, f"{result['peak'] / 1e9:.2f}" if with_peak else ""]


def row(name: str, rates: dict[str, float]) -> tuple[str, bool]:
    """Its line of the table, and whether it missed a target."""
    usual, scales, ratios, missed = in_a_process(name, 1), bool(CASES[name].size), [], False
    if name in released.TARGETS:
        before = in_a_process(name, 1, source=released.checkout())["seconds"]
        usual["baselines"].append(
            (released.RELEASE, before / usual["seconds"], released.TARGETS[name])
        )
    for baseline, ratio, target in usual["baselines"]:
        short = target is not None and ratio < target
        goal = "" if target is None else f" ({target:.3g}×{', **missed**' if short else ''})"
        ratios.append(f"{baseline}: {ratio:.3g}×{goal}")
        missed |= short
    least = sum(usual[kind] / rate for kind, rate in rates.items())
    share = f"{least / usual['seconds']:.0%}" if least else ""
    larger = cost(in_a_process(name, 10), True) if scales else ["", ""]
    cells = [title(name), *cost(usual, scales), "; ".join(ratios), share, *larger]
    return f"| {' | '.join(cells)} |", missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="CASE", help=f"only these rows: {', '.join(CASES)}")
    add("--questions", type=Path, help="HotpotQA's JSON, for a document; by default from its hub")
    add("--peer", metavar="PYTHON", help="an interpreter that has torch and transformers")
    add("--child", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    text.QUESTIONS, text.PEER = args.questions, args.peer
    if args.child:
        print(json.dumps(child(*args.child)))
        return 0
    if strange := set(args.names) - CASES.keys():
        parser.error(f"unknown case {strange.pop()}")
    tries = [in_a_process("limits") for _ in range(3)]  # a slow spell would flatter every share
    rates, status = {kind: max(each[kind] for each in tries) for kind in tries[0]}, 0
    machine = (
        f"The machine's limits are {rates['flops'] / 1e9:.0f} GFLOP/s and "
        f"{rates['draws'] / 1e6:,.0f} million random words a second."
    )
    print(machine, *HEAD, sep="\n")
    lines = {line.split(" | ")[0][2:]: line for line in read_part(PAGE).splitlines()}
    for name in args.names or CASES:
        try:
            lines[title(name)], missed = row(name, rates)
            print(lines[title(name)], flush=True)
        except subprocess.CalledProcessError:
            missed = True
            print(f"{name} failed, and keeps its old row", file=sys.stderr)
        table = [lines[each] for each in map(title, CASES) if each in lines]
        write_part(PAGE, "\n".join([machine, "", *HEAD, *table]))
        status |= missed
    return status


if __name__ == "__main__":
    sys.exit(main())
