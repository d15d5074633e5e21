"""The flags and help of the commands that run sweeps and show their results."""

import argparse
import contextlib
import io
import re
from collections.abc import Callable
from pathlib import Path

_RUN_HELP = """\
examples:
  dpjax run experiment=noisyhead_low_dim quick=true
  dpjax run experiment=noisyhead_low_dim method=published epsilon=0.2,1 N=1000,4000 trials=100
  dpjax run experiment=noisyhead_table data=visits.csv task=patient target=pressure
  dpjax run --config-dir . experiment=noisyhead_mnist method=noisyhead,mine:fit options.clip=1,2
  dpjax run experiment=noisyhead_low_dim hydra/launcher=slurm_gpu launch.tasks=16

Every run takes experiment, trials, seed, out, quick, wandb.mode, hydra/launcher and launch.tasks.
`dpjax list NAME` shows an experiment's own keys. Run the same command again to resume."""

_TUNE_HELP = """\
examples:
  dpjax tune experiment=noisyhead_utility method=noisyhead,mine:fit N=4000 epsilon=1
  dpjax tune experiment=noisyhead_utility method=noisyhead,dpsgd N=4000 epsilon=1,4 \\
      'options.lam=tag(log,interval(1e-4,1))' options.T=10,30,100

It takes the settings of dpjax run. An interval is searched, and so is a list for an option. Other
lists are a grid, and each method is tuned at each of its points. A method that reads none of these
has its real-valued options searched about their defaults. Run the same command again to resume."""

_SOLVE_HELP = """\
examples:
  dpjax solve experiment=noisyhead_utility method=shrunk epsilon=1 --for N --at-most 0.1
  dpjax solve experiment=noisyhead_utility method=shrunk,scalar N=4000 \\
      'epsilon=interval(0.05,20)' --metric test_risk --at-most 0.2

It takes the settings of dpjax run, and solves at each point of their grid. Without an interval it
looks from 1/16 to 8 times the experiment's values. Run the same command again to resume."""

_COMPARE_HELP = """\
examples:
  dpjax compare runs/before runs/after
  dpjax compare runs/noisyhead_utility mine:fit noisyhead"""

_REPRODUCE_HELP = """\
examples:
  dpjax reproduce quick=true
  dpjax reproduce noisyhead memory out=runs/papers

The papers are noisyhead, attention, memory and text. It takes out, quick, trials, seed, wandb.mode
and hydra/launcher, and data=FILE for HotpotQA's questions. Run the same command again to resume."""

_SETTINGS = "KEY=VALUE[,VALUE...]"
_METRIC = "by default that of the experiment's first plot"


def add_sweep_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    run = command("run", "run or resume a sweep, and write its report", _RUN_HELP)
    add = run.add_argument
    add("settings", nargs="*", metavar=_SETTINGS)
    add("--dry-run", action="store_true", help="print the points and what is done")
    _hydras_flags(add)
    _host_flags(
        run.add_argument_group("several hosts, each of which runs this command").add_argument
    )

    add = command(
        "tune", "search each method's options, with equal effort", _TUNE_HELP
    ).add_argument
    add("settings", nargs="*", metavar=_SETTINGS)
    add("--metric", help=_METRIC)
    add(
        "--maximize",
        action="store_const",
        const=True,
        help="the default for accuracy, f1 and so on",
    )
    add("--minimize", dest="maximize", action="store_const", const=False)
    _hydras_flags(add)
    add("--candidates", type=int, metavar="K", help="for each method and point (20)")
    add("--search-trials", type=int, metavar="N", help="for each candidate (as many as trials)")

    add = command(
        "solve", "find the least N or epsilon that meets a target", _SOLVE_HELP
    ).add_argument
    add("settings", nargs="*", metavar=_SETTINGS)
    _hydras_flags(add)
    add("--for", dest="key", metavar="KEY", help="by default the key that is given as an interval")
    add("--metric", help=_METRIC)
    add("--at-most", type=float, metavar="TARGET", help="for the mean of an error")
    add("--at-least", type=float, metavar="TARGET", help="for the mean of a score")
    add("--resolution", type=float, default=0.05, metavar="R", help="its relative step (0.05)")

    compare = command("compare", "pair the trials of two sweeps or two methods", _COMPARE_HELP)
    compare.add_argument("folder", type=Path, metavar="FOLDER")
    compare.add_argument("settings", nargs="*", metavar="FOLDER | METHOD METHOD")
    compare.add_argument("--metric", help="by default those that the experiment plots")
    compare.add_argument("--out", type=Path, metavar="DIR", help="(runs/compare/NAME)")
    _style_flags(compare)

    report = command("report", "write a stored sweep's report again, or its figures for a paper")
    report.add_argument("out", type=Path, metavar="OUT", help="the sweep's folder")
    report.add_argument("--x", metavar="KEY", help="the key on the horizontal axis")
    report.add_argument("--y", metavar="METRIC", help="the metric on the vertical axis")
    report.add_argument("--by", metavar="KEY", help="the key that tells the lines apart")
    _style_flags(report)

    reproduce = command("reproduce", "redraw the four papers' figures on one page", _REPRODUCE_HELP)
    reproduce.add_argument("settings", nargs="*", metavar="PAPER | KEY=VALUE")


def commands_in(parser: argparse.ArgumentParser) -> list[str]:
    """Return the names of the commands, which argparse lists only in its help."""
    return re.findall(r"\{(.*?)\}", parser.format_usage())[0].split(",")


def flags_of(parser: argparse.ArgumentParser, command: str) -> dict[str, list[str] | None]:
    """Return a command's flags, each with its choices, or with None if it takes no value."""
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        parser.parse_args([command, "--help"])
    flags: dict[str, list[str] | None] = {}
    # Each is on a line such as "  -c {job,all}, --cfg {job,all}  print the settings".
    for line in re.findall(r"^  (-\S+(?: \S+)*)", shown.getvalue(), re.MULTILINE):
        last = line.split()[-1]
        choices = last.strip("{}").split(",") if last.startswith("{") else []
        names = [word.rstrip(",") for word in line.split() if word.startswith("-")]
        flags |= dict.fromkeys(names, None if last.startswith("-") else choices)
    return flags


def agents_settings(words: list[str], flags: list[str]) -> list[str]:
    """Translate the words of `wandb agent`, which writes N=10 as --N=10, and null as None."""

    def plain(word: str) -> str:
        if not (found := re.fullmatch(r"--([\w./]+)=(.*)", word, re.DOTALL)):
            return word
        name, value = found.groups()
        if f"--{name}" in flags or (name[2:] and any(f.startswith(f"--{name}") for f in flags)):
            return word
        return f"{name}={'null' if value == 'None' else value}"

    return list(map(plain, words))


def _hydras_flags(add: Callable[..., object]) -> None:
    add("-c", "--cfg", choices=("job", "hydra", "all"), help="print the settings, and run nothing")
    add("--resolve", action="store_true", help="as in Hydra; --cfg always fills in ${...}")
    add("-m", "--multirun", action="store_true", help="as in Hydra; lists are swept without it too")


def _style_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--style", choices=("screen", "paper"), default="screen", help="paper: ready to print")
    add("--width", choices=("column", "page"), help="of a paper's figures (a column, if it fits)")


def _host_flags(add: Callable[..., object]) -> None:
    add("--distributed", action="store_true", help="find the others, under srun or on a TPU pod")
    add("--coordinator", metavar="HOST:PORT", help="or else give the first host's address,")
    add("--hosts", type=int, metavar="N", help="how many there are,")
    add("--host", type=int, metavar="I", help="and which this is, from 0")
