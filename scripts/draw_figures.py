"""Run the sweeps behind the manual's pictures and verdicts, and write them again.

    python scripts/draw_figures.py [NAME ...] [--out runs/figures]

NAME is `utility`, the README's picture; `claims`, which runs every claim and its control; one
claim's name; or `wording`, which runs nothing and writes docs/claims.md from the claims' present
words and their stored measurements. Sweeps resume, so what OUT already holds is not run again.
"""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from pages import DOCS, write_part
from PIL import Image

from dpjax import cli
from dpjax.falsify import verdicts
from dpjax.falsify.claim import CONTROL, PUBLISHED, REFUTED
from dpjax.falsify.run import Case, find_cases

UTILITY = "experiment=noisyhead_utility N=1000,4000,16000 epsilon=1 tasks=anisotropic trials=20"
LINES = {  # each method's label, colour and style
    "zero": ("predicting zero", "#777777", ":"),
    "mine:scalar": ("your own method, in 20 lines", "#D55E00", "o-"),
    "noisyhead": ("the paper's algorithm", "#0072B2", "s-"),
    "dpsgd": ("DP-SGD", "#CC79A7", "v-"),
    "shrunk": ("ours, shrunk", "#009E73", "^-"),
    "ridge": ("without privacy", "#222222", "--"),
}
MEASURED = DOCS / "claims" / "measured.json"


def copy(figure: Path, target: Path) -> None:
    """Copy a figure with few colours, so that the repository stays small."""
    Image.open(figure).convert("RGB").quantize(96).save(target, optimize=True)


def run(out: Path, *words: str) -> None:
    if status := cli.main([*words, f"out={out}", "wandb.mode=disabled"]):
        sys.exit(status)


def draw_utility(out: Path) -> None:
    """Draw the manual's own example of a method, beside ours."""
    page = (DOCS / "extending.md").read_text("utf-8")
    method = re.findall(r"```python\n(.*?)```", page, re.S)[0]
    out.mkdir(parents=True, exist_ok=True)
    (out / "mine.py").write_text(method, "utf-8")
    methods = f"method={','.join(LINES)}"
    run(out / "sweep", "run", "--config-dir", str(out), methods, *UTILITY.split())

    points = pd.read_csv(out / "sweep" / "summary.csv").sort_values("N")
    figure = Figure(figsize=(7.2, 2.6), layout="constrained")
    axes = figure.subplots()
    for name, (label, colour, style) in LINES.items():
        line = points[points.method == name]
        axes.loglog(line.N, line.test_risk, style, color=colour, label=label)
        axes.fill_between(line.N, line.test_risk_low, line.test_risk_high, color=colour, alpha=0.1)
    figure.legend(loc="outside right center", frameon=False)
    axes.set_xticks(line.N, [f"{N:,}" for N in line.N])
    axes.set_yticks([0.03, 0.1, 0.3, 1], ["0.03", "0.1", "0.3", "1"])
    axes.set(xlabel="private training prompts, at ε=1", ylabel="squared error", xmargin=0.02)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "utility.png", dpi=110)


def measure(name: str, out: Path) -> None:
    """Run a claim and its control, and store its figure and its measurement."""
    run(out, "falsify", name)
    run(out, "falsify", name, "control=true")
    entries = {entry["claim"]: entry for entry in verdicts.read(out)}
    copy(out / "figures" / f"{name}.png", DOCS / "claims" / f"{name}.png")
    stored = json.loads(MEASURED.read_text("utf-8"))
    stored[name] = {
        "verdict": entries[name]["verdict"],
        "statistic": entries[name]["statistic"],
        "measured": verdicts.measurement(entries[name]),
        "allowed": verdicts.allowed(entries[name]),
        "flipped": entries[name + CONTROL]["flipped"],
    }
    MEASURED.write_text(json.dumps(stored, indent=1, ensure_ascii=False) + "\n", "utf-8")


def table_row(case: Case, found: dict[str, Any]) -> str:
    """Return a claim's line of the table, with all that its verdict must be read with."""
    claim = case.claim
    verdict = (
        f"[**{REFUTED}**](#{case.name.replace('.', '')})"
        if found["verdict"] == REFUTED
        else found["verdict"]
    )
    notes = [claim.caveat]
    if found["verdict"] != REFUTED and not claim.caveat:
        notes = [claim.limits]
    if not found["flipped"]:
        notes.append("**Its control fails to get the opposite verdict.**")
    cells = [
        f"`{case.name}`: {claim.statement} ({claim.source})",
        claim.kind,
        verdict,
        f"[{found['statistic']}](claims/{case.name}.png): {found['measured']}",
        found["allowed"],
        " ".join(notes),
    ]
    return f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |"


def write_claims(cases: list[Case]) -> None:
    """Write the table of verdicts, published claims first, and then why each refuted one fails."""
    stored = json.loads(MEASURED.read_text("utf-8"))
    cases = sorted(cases, key=lambda case: case.claim.kind != PUBLISHED)
    table = ["| Claim | Kind | Verdict | Measured | Needs | Read it with |", "|---" * 6 + "|"]
    table += [table_row(case, stored[case.name]) for case in cases]
    parts = ["\n".join(table), "## The refuted claims"]
    for case in cases:
        if stored[case.name]["verdict"] == REFUTED:
            claim = case.claim
            parts += [f"### {case.name}", f"> {claim.statement}", f"{claim.caveat} {claim.limits}"]
            parts.append(f"**The test.** {claim.rule}")
    write_part(DOCS / "claims.md", "\n\n".join(parts))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", default=["utility", "claims"])
    parser.add_argument("--out", type=Path, default=Path("runs/figures"), help="for the sweeps")
    args, cases = parser.parse_args(), find_cases([], None)
    if strange := set(args.names) - {"utility", "claims", "wording", *(c.name for c in cases)}:
        parser.error(f"unknown name {strange.pop()}")
    if "utility" in args.names:
        draw_utility(args.out / "utility")
    for case in cases:
        if {"claims", case.name} & set(args.names):
            measure(case.name, args.out / "claims")
    write_claims(cases)


if __name__ == "__main__":
    main()
