"""Every command's flags and help."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from dpjax.errors import InputError
from dpjax.version import version

SWEEPS = ("run", "tune", "solve")

_RELEASE_HELP = """\
examples:
  dpjax release noisyhead data=visits.csv task=patient target=pressure \\
      'bounds={age: [0, 100], pressure: [60, 220]}' epsilon=1 delta=1e-6 out=head.safetensors
  dpjax release attention data=context.npz 'keys=[0, 1]' values=1 epsilon=1 delta=1e-6 out=kv.st
  dpjax release attention data=train.csv text=text label=category 'labels=[billing, fraud]' \\
      epsilon=4 delta=1e-6 out=intents.safetensors
  dpjax release memory data=bank.npy queries=queries.npy r=2 epsilon=1 delta=1e-6 out=answers.st
  dpjax release notes data=records.csv text=text 'fields=[The diagnosis is, The treatment is]' \\
      epsilon=4 delta=1e-5 adjacency=add_remove out=notes.safetensors

noisyhead also takes method, features, categories, ids, L, lam, T and the method's options.
attention also takes method, queries, scale, degree, group, heads, cells, noise, adaptive, columns,
adjacency and model. labels is a list, a file with one on each line, or private.
memory also takes method, beta (in place of r), T, kappa, gamma, columns, header and public_queries.
notes also takes person, model, encoder, record_tokens, answer_tokens and memory, and no method.
All take sheet, encoding, decimal, footer, multiline and check_totals, to settle a doubt.
method=module:attr is your own, and options.NAME=VALUE sets a method's option.
Each release is charged to its file, which is known by its path and content, and to dataset=NAME.
With budget=E, this and later releases are refused if they would pass epsilon=E in all. delta may
be at most 1/N, or 1e-5 where N is not public. See dpjax budget."""

_PREDICT_HELP = """\
examples:
  dpjax predict intents.safetensors new.csv --out answers.csv
  dpjax predict head.safetensors visits.csv
  dpjax predict notes.safetensors questions.csv
  dpjax predict notes.safetensors > notes.txt

It writes CSV, with a line for each row. It spends no budget, and does not protect FILE.
With no FILE, it writes all of a release's notes as text, for a model's prompt."""

_STORE_HELP = """\
examples:
  dpjax store add clinic.db data=records.csv id=patient text=text epsilon=4 delta=1e-5 queries=300
  dpjax store ask clinic.db 'question=I sneeze glitter.' 'opening=The diagnosis is'
  dpjax store ask clinic.db data=questions.csv 'opening=The diagnosis is' > answers.csv
  dpjax store delete clinic.db 'id=[Ann Lee, Bo Berg]'
  dpjax store show clinic.db
  dpjax store add intents.db data=train.csv id=id text=text label=category \\
      'labels=[billing, fraud]' epsilon=4 delta=1e-5
  dpjax store add bank.db data=bank.csv id=id 'columns=[x, y]' r=2 epsilon=4 delta=1e-5

The first add makes the store, and charges its one epsilon, which covers all that it ever answers.
It also takes adjacency, queries, dataset and budget; for texts votes, model and encoder; for labels
columns (in place of text), encoder and threshold; and for vectors T.
ask also takes text or columns, to choose from the file, and memory, in gigabytes."""

_AUDIT_HELP = """\
examples:
  dpjax audit mine:release --epsilon 1 --like data.npy --adjacency replace --bounds 0 100
  dpjax audit memory.ratio --seconds 30
  dpjax audit noisyhead.dpsgd N=1000 L=10 D=5 --runs 0
  dpjax audit noisyhead method=mine:fit options.clip=2 --config-dir .
  dpjax audit mine:release --epsilon 1 --delta 1e-5 --neighbours A.npy B.npy

Without a name it lists our mechanisms. A method is audited on its family's hardest neighbours.
Any other function(key, data), named as module:function or FILE.py:function, needs two of yours,
or one ordinary input for --like to search from. --seconds adds a search to a method's audit.
Noise from dpjax.privacy is first audited from inside, which finds an excess of 0.2 percent.
The exit status is 1 if the promise is violated."""

_FALSIFY_HELP = """\
examples:
  dpjax falsify noisyhead.feature_norm out=runs/claims
  dpjax falsify memory attention.adaptive seed=1
  dpjax falsify memory.published_private control=true out=runs/controls

Without a claim or family it runs them all. It takes out, seed, trials, quick, control, wandb.mode,
hydra/launcher and the claims' own keys. A refuted claim is a result, so the exit status is 0."""


_SANITIZE_HELP = """\
examples:
  dpjax sanitize report.txt > safe.txt
  dpjax sanitize report.txt --protect terms.txt --kinds no-date --dry-run
  dpjax sanitize report.txt --epsilon 7 > noisy.txt
  dpjax sanitize report.txt --protect none --keep 0.8 --release report.safetensors

Names, numbers and secrets get stand-ins, unless you give --protect none. --epsilon adds noise to
the rest. Each run draws new noise and spends epsilon again, unless --release names a saved one.
The kinds are person, organisation, place, name, address, postcode, email, url, ip, username, phone,
card, iban, id, secret, date, year and weekday."""

_ASK_HELP = """\
examples:
  dpjax ask report.txt "Who signed it?" --reader span
  dpjax ask report.txt "Who signed it?" --server http://localhost:8080/v1 --model NAME --dry-run
  dpjax ask report.txt "Who signed it?" --epsilon 7

Names, numbers and secrets get stand-ins, in the question too, unless you give --protect none.
--epsilon adds noise to the rest of the text, and none to the question. That draw is used again for
the same file and settings, so more questions cost no more epsilon. An interrupted reading resumes.
A server's API key is read from OPENAI_API_KEY."""


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, like those of any other bad input."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


class _ForServer(argparse.Action):
    """Stores a flag's value, and notes that it was given."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        args: argparse.Namespace,
        value: object,
        flag: str | None = None,
    ) -> None:
        setattr(args, self.dest, value)
        args.for_server += (f"--{self.dest}",)


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of every command."""
    parser = _Parser(prog="dpjax", description="Differential privacy inside attention, in JAX.")
    parser.add_argument("--version", action="version", version=version())
    _completion_flag(parser.add_argument)
    parser.set_defaults(config_dir=None)
    commands = parser.add_subparsers(dest="command", title="commands")

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        raw = argparse.RawDescriptionHelpFormatter
        return commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=epilog,
            formatter_class=raw,
            allow_abbrev=name not in SWEEPS,  # there `wandb agent`'s --r=1 sets the key r
        )

    listing = command(
        "list", "list the experiments, one's keys and methods, or module:attr's options"
    )
    listing.add_argument("name", nargs="?", metavar="NAME")
    _add_sweep_commands(command)
    falsify = command("falsify", "test the papers' claims by Monte Carlo", _FALSIFY_HELP)
    falsify.add_argument("settings", nargs="*", metavar="CLAIM | FAMILY | KEY=VALUE")
    falsify.add_argument("--list", action="store_true", help="print the claims and their keys")
    _audit_flags(command("audit", "find a lower bound on a mechanism's epsilon", _AUDIT_HELP))
    _sanitize_flags(
        command("sanitize", "print a text with stand-ins, and any noise", _SANITIZE_HELP)
    )
    _ask_flags(command("ask", "ask about a text, hiding its names and numbers", _ASK_HELP))
    release = command("release", "make one private release from your data", _RELEASE_HELP)
    release.add_argument("family", metavar="FAMILY", help="noisyhead, attention, memory or notes")
    release.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    _predict_flags(command("predict", "answer a file's rows from a release", _PREDICT_HELP))
    store = command("store", "keep records that answer questions under one epsilon", _STORE_HELP)
    store.add_argument("action", choices=("add", "ask", "delete", "show"))
    store.add_argument("file", type=Path, metavar="STORE", help="of texts, labels or vectors")
    store.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    budget = command("budget", "show what each data set has spent on its releases")
    budget.add_argument("name", nargs="?", metavar="DATASET", help="list this one's releases")
    for name, sub in commands.choices.items():
        if name not in ("compare", "reproduce", "store"):
            about = "your methods, experiments or claims"
            sub.add_argument("--config-dir", "-cd", type=Path, metavar="DIR", help=about)
    return parser


def _audit_flags(audit: argparse.ArgumentParser) -> None:
    add = audit.add_argument
    add("name", nargs="?", metavar="NAME | FAMILY | module:function")
    add("settings", nargs="*", metavar="method=NAME | options.NAME=VALUE | N=SIZE")
    add("--epsilon", type=float, metavar="E", help="the promise; for ours, 1 by default")
    add("--delta", type=float, metavar="D", help="by default 0 for yours, and 1e-5 for ours")
    add("--neighbours", "--neighbors", nargs=2, type=Path, metavar=("A", "B"), help="npy or npz")
    add("--like", type=Path, metavar="DATA", help="search for neighbours like this npy or npz")
    add("--adjacency", metavar="NAME", help="replace, add_remove, l1 or linf; any checks no pair")
    add("--seconds", type=float, metavar="T", help="stop then, or at a violation (60 for --like)")
    pairs: dict[str, Any] = {"nargs": 2, "type": float, "action": "append"}
    add("--bounds", **pairs, metavar=("LOW", "HIGH"), help="once, or for each column or array")
    add("--inside", action="store_true", help="search only within the bounds, without NaN")
    add("--keep-going", action="store_true", help="search on past a violation, for a higher bound")
    add("--workers", type=int, metavar="N", help="a search's processes (one for each core)")
    add("--no-last-bits", action="store_true", help="overlook a leak through floats' rounding")
    add("--distance", type=float, metavar="d", help="between them, if the promise is epsilon*d")
    add("--runs", type=float, metavar="N", help="on each side (1e6); 0 audits only from inside")
    add("--black-box", action="store_true", help="skip the audit from inside")
    add("--seed", type=int, default=0, metavar="S")
    add("--confidence", type=float, default=0.95, metavar="C", help="of the bound (0.95)")
    add("--score", metavar="module:function", help="from one output to one number")
    add("--gaussian", action="store_true", help="a tighter bound, for Gaussian mechanisms only")
    add("--host", action="store_const", const=True, help="run as plain Python, without jit")
    add("--out", type=Path, metavar="DIR", help="for the curve and audit.json (runs/audit/NAME)")


def _predict_flags(predict: argparse.ArgumentParser) -> None:
    add = predict.add_argument
    add("release", type=Path, metavar="RELEASE", help="of attention, noisyhead or notes")
    add("file", type=Path, nargs="?", metavar="FILE", help="with the columns that it was made from")
    add("--out", type=Path, metavar="CSV", help="a new file, in place of printing")
    add("--text", metavar="COLUMN", help="if the texts' column has another name here")
    add("--model", metavar="NAME", help="the release's encoder, if that was a folder")
    add("--min-score", type=float, metavar="S", help="under this score, no label or note fits")
    add("--id-column", metavar="COLUMN", help="to print with each row; by default the file's ids")
    add("--sheet", metavar="NAME", help="if several sheets could be the table")
    add("--encoding", metavar="NAME", help="if the file is not Unicode, such as cp1252")
    add("--decimal", choices=("point", "comma"), help="if the file does not show which it uses")
    add("--footer", type=int, metavar="N", help="the file's last N lines are notes")
    add("--multiline", choices=("true", "false"), help="whether a quoted cell may span lines")
    add("--check-totals", choices=("true", "false"), help="false if no row sums up others")
    add("--ids", choices=("text", "number"), help="whether the tasks 007 and 7 differ")


def _noise_flags(command: argparse.ArgumentParser) -> None:
    add, budget = command.add_argument, command.add_mutually_exclusive_group()
    add("file", type=Path, metavar="FILE", help="plain text, PDF, docx, HTML or eml")
    budget.add_argument("--epsilon", type=float, metavar="E", help="add noise (none by default)")
    budget.add_argument("--keep", type=float, metavar="SHARE", help="of the tokens, to set epsilon")
    add(
        "--mechanism",
        metavar="NAME",
        help="exponential (the default), laplace, truncated, module:attr",
    )
    add("--cap", type=float, metavar="d", help="truncated: the largest distance that counts")
    add("--embeddings", metavar="NAME", help="a Hugging Face name or a folder (SmolLM2-135M)")
    add("--release", type=Path, metavar="PATH", help="save the noisy text here, or use it again")
    add("--dataset", metavar="NAME", help="what a new draw is charged to (the file's path)")
    add("--budget", type=float, metavar="E", help="refuse draws that take it past this epsilon")
    about = "a file of your own terms to hide as well; or none, for no stand-ins (auto)"
    add("--protect", action="append", default=[], metavar="FILE|none", help=about)
    add(
        "--kinds", metavar="LIST", help="to look for, such as person,email or no-date or none (all)"
    )
    add("--tagger", metavar="NAME", help="the model that finds names (dslim/bert-base-NER)")


def _sanitize_flags(sanitize: argparse.ArgumentParser) -> None:
    _noise_flags(sanitize)
    add = sanitize.add_argument
    add("--dry-run", action="store_true", help="list what is replaced, and what may be missed")
    add("--attack", action="store_true", help="also say what a language model recovers of it")


def _ask_flags(ask: argparse.ArgumentParser) -> None:
    _noise_flags(ask)
    add = ask.add_argument
    add("question", metavar="QUESTION")
    add("--reader", choices=("model", "extractive", "span"), default="model")
    add("--model", metavar="NAME", help="on the server; or a Hugging Face name or a folder")
    add("--server", metavar="URL", help="OpenAI-compatible; without it the model runs here")
    add("--top", type=int, metavar="K", help="read only the K chunks that match the question best")
    add("--chunk", type=int, metavar="TOKENS", help="(5000, or a trained policy's own)")
    add("--memory-tokens", type=int, metavar="TOKENS", help="(1024, or a trained policy's own)")
    add("--answer-tokens", type=int, metavar="TOKENS", help="(256, or a trained policy's own)")
    add("--no-thinking", dest="thinking", action="store_false", help="for a model that thinks")
    ask.set_defaults(for_server=())
    noted: dict[str, Any] = {"action": _ForServer, "help": "of a request to --server (%(default)s)"}
    add("--timeout", **noted, type=float, default=600, metavar="SECONDS")
    add("--retries", **noted, type=int, default=5, metavar="N")
    add("--dry-run", action="store_true", help="print what would be sent, and send nothing")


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
has its real-valued options searched, far from their defaults too.
Run the same command again to resume."""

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


def _add_sweep_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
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
    add("--candidates", type=int, metavar="K", help="for each method and point (40 an option)")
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


def _completion_flag(add: Callable[..., object]) -> None:
    shells = [f"install={shell}" for shell in ("bash", "zsh", "fish")]
    about = "print the script for tab completion in bash, zsh or fish"
    add("-sc", "--shell-completion", choices=shells, metavar="install=SHELL", help=about)


def _hydras_flags(add: Callable[..., object]) -> None:
    _completion_flag(add)
    add("-c", "--cfg", choices=("job", "hydra", "all"), help="print the settings, and run nothing")
    add("--resolve", action="store_true", help="as in Hydra; --cfg always fills in ${...}")
    add("-m", "--multirun", action="store_true", help="as in Hydra; lists are swept without it too")


def _style_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--style", choices=("screen", "paper"), default="screen", help="paper: ready to print")
    add("--width", choices=("column", "page"), help="of a paper's figures (a column, if it fits)")
    add(
        "--name",
        action="append",
        default=[],
        metavar="METHOD=TEXT",
        help="what figures and tables call a method, key or metric; give it once for each",
    )


def _host_flags(add: Callable[..., object]) -> None:
    add("--distributed", action="store_true", help="find the others, under srun or on a TPU pod")
    add("--coordinator", metavar="HOST:PORT", help="or else give the first host's address,")
    add("--hosts", type=int, metavar="N", help="how many there are,")
    add("--host", type=int, metavar="I", help="and which this is, from 0")
