"""Run the commands in the manual's pages of results, and write their tables and the README's.

    python scripts/write_results.py [NAME ...] [--folder DIR] [--no-run]

A table's commands are the block just above it on its page. NAME is in the comment that opens the
table; by default all are measured, which takes hours. `wording` runs nothing, and writes the tables
from the stored measurements. The commands run in DIR, which must hold the data files that they
name. Sweeps resume, so what DIR/runs already holds is not run again.
"""

import argparse
import json
import math
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from pages import DOCS, write_part
from result_tables import HEADLINES, TABLES, Cell, Grid, Headline, Rows

README, STORED = DOCS.parent / "README.md", DOCS / "results.json"
PAGES = [DOCS / "results.md", DOCS / "generation.md"]
_BLOCK = re.compile(r"```sh\n([^`]*)```\n\n<!-- written by scripts/write_results.py: (\w+) -->")


def find_commands() -> dict[str, tuple[Path, list[str]]]:
    """Return each table's page, and the commands above it."""
    return {
        name: (page, [" ".join(line.split()) for line in block.replace("\\\n", "").splitlines()])
        for page in PAGES
        for block, name in _BLOCK.findall(page.read_text("utf-8"))
    }


def output_of(command: str) -> Path:
    """Return a sweep's folder, or the file that keeps what a script prints."""
    words = shlex.split(command)
    if words[0] == "python":
        return Path("runs", f"{Path(words[1]).stem}.txt")
    settings = dict(word.split("=", 1) for word in words[2:])
    return Path(settings.get("out", f"runs/{settings['experiment']}"))


def run(command: str, folder: Path) -> None:
    program, *words = shlex.split(command)
    print(command, flush=True)
    if program == "dpjax":
        quiet = os.environ | {"WANDB_MODE": "disabled"}
        subprocess.run([sys.executable, "-m", "dpjax", *words], cwd=folder, env=quiet, check=True)
        return
    script = [sys.executable, str(DOCS.parent.resolve() / words[0]), *words[1:]]
    printed = subprocess.check_output(script, cwd=folder)
    (folder / "runs").mkdir(exist_ok=True)
    (folder / output_of(command)).write_bytes(printed)


def read_rows(name: str, outputs: list[Path]) -> Rows:
    """Return a table's cells, from what its commands left."""
    table = TABLES[name]
    if not isinstance(table, Grid):
        return table(outputs[0].read_text("utf-8"))
    points = pd.concat([pd.read_csv(out / "summary.csv").assign(out=out.name) for out in outputs])
    return {
        row: {table.corner: row}
        | {
            column: read_cell(points, f"{table.shared} {of_column} {of_row}")
            for column, of_column in table.columns.items()
        }
        for row, of_row in table.rows.items()
    }


def read_cell(points: pd.DataFrame, settings: str) -> Cell:
    """Return the metric `y` at the one point with these settings, or "" if none was run."""
    asked = dict(word.split("=") for word in settings.split())
    metric = asked.pop("y")
    for key, value in asked.items():
        is_number = pd.api.types.is_numeric_dtype(points[key])
        points = points[points[key] == (float(value) if is_number else value)]
    if len(points) > 1:
        raise ValueError(f"{len(points)} points have {settings}; use an empty folder")
    if points.empty or math.isnan(mean := points[metric].item()):
        return ""
    half = points[f"{metric}_high"].item() - mean
    return [float(f"{mean:.6g}"), float(f"{half:.3g}") if half > 1e-6 * mean else 0]


def show(cell: Cell) -> str:
    """Return a mean and half its interval, to the first digit that the interval leaves in doubt."""
    if isinstance(cell, str):
        return cell
    mean, half = cell
    if mean == 0:
        return "0"
    size = math.floor(math.log10(max(mean, half)))
    power = size if size < -3 else 0
    last = min(math.floor(math.log10(float(f"{half:.0e}"))), size - 1) if half else size - 2
    places = max(power - max(last, size - 3), 0)
    numbers = [f"{each / 10**power:.{places}f}" + (f"e{power}" if power else "") for each in cell]
    return " ± ".join(numbers if half else numbers[:1])


def outcome(ours: Cell, theirs: Cell, *, higher_wins: bool) -> str:
    """Say who wins. It is a tie if the gap is within the two intervals, added in quadrature."""
    gap = ours[0] - theirs[0]
    if abs(gap) <= math.hypot(ours[1], theirs[1]):
        return "A tie"
    return "A win" if (gap > 0) == higher_wins else "A loss"


def headline_row(line: Headline, stored: dict[str, Any]) -> dict[str, Cell]:
    rows = stored[line.table]["rows"]
    ours, theirs = (rows[row][column] for row, column in (line.ours, line.theirs))
    clear, trivial = (
        each if isinstance(each, str) else show(rows[each[0]][each[1]]).split(" ± ")[0]
        for each in (line.without_privacy, line.trivial)
    )
    return {
        "Task": line.task,
        "Ours": ours,
        "Strongest private baseline": f"{show(theirs)}, {line.baseline}",
        "Outcome": outcome(ours, theirs, higher_wins=line.higher_wins),
        "Without privacy": clear,
        "Trivial": trivial,
    }


def markdown(rows: list[dict[str, Cell]]) -> str:
    head, *lines = (
        f"| {' | '.join(map(show, cells))} |" for cells in [rows[0], *map(dict.values, rows)]
    )
    return "\n".join([head, "|---" * len(rows[0]) + "|", *lines])


def written_parts(stored: dict[str, Any]) -> Iterator[tuple[Path, str, str]]:
    """Yield each table's page, text and name."""
    for name, (page, _) in find_commands().items():
        if name in stored:
            yield page, markdown(list(stored[name]["rows"].values())), name
    if all(line.table in stored for line in HEADLINES):
        yield README, markdown([headline_row(line, stored) for line in HEADLINES]), "headlines"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    found = find_commands()
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(found))
    parser.add_argument("--folder", type=Path, default=Path(), metavar="DIR")
    parser.add_argument("--no-run", action="store_true", help="read what the commands left in DIR")
    args, stored, failed = parser.parse_args(), json.loads(STORED.read_text("utf-8")), []
    if strange := set(args.names) - {"wording", *found}:
        parser.error(f"unknown name {strange.pop()}; there are wording, {', '.join(found)}")
    for name in filter(found.__contains__, args.names):
        commands = found[name][1]
        try:
            for command in [] if args.no_run else commands:
                run(command, args.folder)
            rows = read_rows(name, [args.folder / output_of(command) for command in commands])
        except (subprocess.CalledProcessError, OSError, ValueError) as error:
            failed.append(f"{name} was left as it is: {error}")
            continue
        stored[name] = {"commands": commands, "rows": rows}
        lines = [
            f"{json.dumps(key)}: {json.dumps(stored[key], ensure_ascii=False)}"
            for key in found
            if key in stored
        ]
        STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
    for page, text, name in written_parts(stored):
        write_part(page, text, name)
    print(*failed, sep="\n", end="\n" if failed else "", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
